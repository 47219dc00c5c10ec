"""A posterior of S weighted draws, which takes a result in by reweighting. A finite model is the exact case."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from bed_envs.core.batch import take
from bed_envs.core.draws import systematic_resample
from bed_envs.core.futures import Futures, at, passed
from bed_envs.core.protocols import Results

KEPT_DRAWS = 512  # on the paths of a rollout; more are thinned
KEPT_DECISIONS = 16  # likewise
_OUTLYING = 5.0  # times the mean loss, beyond which a draw is sampled more often than its weight says
_MIN_WEIGHT = 1e-18  # since a denormal number is slow
_LATER_DIGITS = 2**20
TINY = 1e-30


@dataclass(frozen=True)
class Weighted(Futures, ABC):
    """Weighted draws, with a table of each result's likelihood under each. A subclass adds the utility.

    Attributes:
        weights: `(B, W, S)`, which sum to 1.
        table: P(result | draw, design), `(B, S, P, Z)`.
        outcomes: the results themselves, `(B, P, Z)` or `(B, P, Z, R)`. Any other counts as the nearest.
        stakes: each draw's payoffs for K decisions, or its K quantities to estimate, `(B, S, K)`.
        harms: `(B, S, P)`, if designs do harm.
        world: the draw `(B, W)` that each sampled path takes as the truth.
    """

    weights: Tensor
    table: Tensor
    outcomes: Tensor
    stakes: Tensor
    harms: Tensor | None = None
    world: Tensor | None = None
    cache: dict[str, Tensor] = field(default_factory=dict)  # of tables that all later paths share

    per_path = ("weights",)
    steady = True
    divides_results: ClassVar[bool] = True  # the table must sum to 1 over Z, even for a result with no fixed list

    @abstractmethod
    def features(self) -> Tensor:
        """Numbers `(B, S, F)` that tell apart the draws which call for different decisions."""

    @abstractmethod
    def decision(self) -> Tensor:
        """The best decision `(B, W, ...)` on each path."""

    @abstractmethod
    def earnings(self, decision: Tensor) -> Tensor:
        """What each path's `decision` earns under each draw, `(B, W, S)`, give or take a number for each draw."""

    def adopted(self, belief: Any) -> Tensor:
        """The decision that another posterior `belief` makes, in the form that `earnings` takes."""
        return belief.decision()

    def value_of(self, decision: Tensor) -> Tensor:
        """What each path's `decision` is expected to earn, `(B, W)`."""
        return (self.weights * self.earnings(decision)).sum(2)

    def gain_since(self, before: Self) -> Tensor:
        """How much more the best decision now earns than the one that was best `before`."""
        return self.value_of(self.decision()) - self.value_of(before.decision())

    def losses(self) -> Tensor:
        """Each draw's losses `(B, S, F)`, at least 0. `importance` keeps the draws where one is large."""
        return self.stakes[..., :0]

    def ordering(self) -> Tensor:
        """A number `(B, S)` along which to stratify the draws: the first principal component of the stakes."""
        return principal_components(self.stakes, self.weights[:, 0], 1)[..., 0]

    def importance(self) -> Tensor:
        """The chances `(B, S)` by which to sample the draws: their weights, but more for a rare, large loss."""
        weights, losses = self.weights[:, 0], self.losses()
        if self.harms is not None:
            losses = torch.cat([losses, self.harms.abs().amax(2, keepdim=True).to(losses)], 2)
        if not losses.shape[2]:
            return weights
        outlying_loss = _OUTLYING * (weights[:, None] @ losses)
        raised = weights * (losses / outlying_loss.clamp_min(TINY)).amax(2).clamp_min(1)
        return raised / raised.sum(1, keepdim=True)

    def sample(self, count: int, offset: float = 0.5, stratified: bool = True) -> tuple[Tensor, Tensor]:
        """The rows `(B, count)` of a systematic sample of the draws by their `importance`, and each one's weight."""
        chances = self.importance()
        if stratified:
            order = self.ordering().argsort(dim=1, stable=True)
            rows = order.gather(1, systematic_resample(chances.gather(1, order), count, offset))
        else:
            rows = systematic_resample(chances, count, offset)
        weights = self.weights[:, 0].gather(1, rows) / chances.gather(1, rows).clamp_min(TINY)
        return rows, weights / weights.sum(1, keepdim=True)

    def unrelated(self) -> Self:
        """A permutation null: each draw gets another's likelihoods. What results still seem to tell is noise."""
        return replace(self, table=self.table.roll(self.table.shape[1] // 2, 1), cache={})

    def only(self, rows: Tensor, weights: Tensor) -> Self:
        """The root on only the draws `rows (B, R)`, with these `weights (B, R)`, in float32."""
        kept: dict[str, Any] = {name: getattr(self, name) for name in ("table", "stakes", "harms")}
        kept = {name: take(part, rows).float() for name, part in kept.items() if part is not None}
        return replace(self, weights=weights[:, None].float(), cache={}, **kept)

    @property
    def work(self) -> float:
        """The work of one design's gain on one path. A matrix product counts a sixteenth of other operations."""
        _, draws, designs, results = self.table.shape
        draws = min(draws, KEPT_DRAWS) if self.world is None else draws
        columns = min(self.stakes.shape[2], KEPT_DECISIONS) + 1
        return results * columns * (2 + draws / 32) + 2 * draws / designs

    @property
    def size(self) -> float:
        """The numbers held for one design: its part of the table, and of the stakes."""
        _, draws, _, results = self.table.shape
        return results * (draws + self.stakes.shape[2]) + self.stakes[0].numel() / 16

    def results(self, picks: Tensor) -> Results:
        """The table's results, with their chances under the weights."""
        chances = (self.weights[:, :, None] @ take(self.table.transpose(1, 2), picks))[:, :, 0]
        return Results(take(self.outcomes, picks), chances / chances.sum(2, keepdim=True))

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Multiply each draw's weight by its chance of the result."""
        rows = self._rows_of(picks, outcomes[:, :, None])[..., 0]
        weights = take(self._likelihoods(), rows).mul_(self.weights)
        return replace(self, weights=weights.div_(weights.sum(2, keepdim=True)).clamp_min_(_MIN_WEIGHT))

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Multiply by the chance of all the results, which depends only on how often each came."""
        if outcomes.shape[2] == 1:
            return self.told(picks, outcomes[:, :, 0])
        if "log likelihoods" not in self.cache:
            logs = self._likelihoods().log()
            self.cache["log likelihoods"] = logs - logs.amax(2, keepdim=True)
        logs, rows = self.cache["log likelihoods"], self._rows_of(picks, outcomes)
        counts = logs.new_zeros(*picks.shape, logs.shape[1]).scatter_add_(2, rows, torch.ones_like(rows).to(logs))
        log_weights = torch.baddbmm(self.weights.log(), counts, logs)
        weights = (log_weights - log_weights.amax(2, keepdim=True)).clamp_min_(math.log(_MIN_WEIGHT)).exp_()
        return replace(self, weights=weights.div_(weights.sum(2, keepdim=True)))

    def paths(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`, with their worlds."""
        world = None if self.world is None else self.world.gather(1, index)
        return replace(self, weights=take(self.weights, index), world=world)

    def reduced(self, draws: int) -> Self:
        """The root with its draws sorted, in float32, and thinned by `importance` to at most `draws`."""
        if self.weights.shape[2] > draws:
            return self.only(*self.sample(draws))
        order = self.ordering().argsort(dim=1, stable=True)
        return self.only(order, self.weights[:, 0].gather(1, order))

    def worlds(self, count: int) -> Self:
        """Paths on at most `KEPT_DRAWS` draws, whose worlds are a stratified sample of those."""
        few = self.reduced(KEPT_DRAWS)
        return few._in_worlds(systematic_resample(few.weights[:, 0], count, 0.5))

    def fresh_worlds(self, count: int, offset: float) -> tuple[Self, Tensor]:
        """Worlds that are sampled by `importance`. They are stratified if the draws are in order."""
        world, shares = self.sample(count, offset, stratified=False)
        return self._in_worlds(world), shares.double()

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """One outcome `(B, W)` of `picks (B, W)`: from the path's world if it has one, else from the predictive."""
        if self.world is None:
            return super().draw(picks, levels)
        return at(take(self.outcomes, picks), passed(self._chances_in_world(picks), levels))

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)` in the path's world.

        On a path that has none, the first level picks one by the weights, and its later digits serve the first run.
        """
        if self.world is None:
            first = levels[..., 0]
            levels = torch.cat([(first[..., None] * _LATER_DIGITS) % 1, levels[..., 1:]], 2)
            return replace(self, world=passed(self.weights, first)).draw_runs(picks, levels)
        total = self._chances_in_world(picks).cumsum(2)
        places = torch.searchsorted(total[..., :-1].contiguous(), levels.to(total) * total[..., -1:], right=True)
        rows = picks[..., None] * total.shape[2] + places
        return take(self.outcomes.flatten(1, 2), rows.flatten(1)).unflatten(1, levels.shape[1:])

    def informativeness(self) -> Tensor:
        """The expected squared move `(B, W, P)` of the features' mean, on seeing each design's result."""
        if "features" not in self.cache:
            features = self.features()
            self.cache["features"] = features - self.weights[:, :1] @ features
        return self.squared_move("features by result", self.cache["features"])

    def feature_variance(self) -> Tensor:
        """The total variance `(B, W)` of the features, which is the informativeness of learning the draw itself."""
        features = self.features()
        centred = features - self.weights[:, :1] @ features
        return (self.weights @ centred.square() - (self.weights @ centred).square()).sum(2)

    def harm(self) -> Tensor | None:
        """Each design's harm `(B, W, P)`, averaged over the draws."""
        return None if self.harms is None else self.weights @ self.harms

    def chances(self) -> Tensor:
        """The predictive chance of each result of each design, `(B, W, P, Z)`."""
        return (self.weights @ self.table.flatten(2)).unflatten(2, self.table.shape[2:])

    def joint(self, name: str, numbers: Tensor) -> Tensor:
        """The mean of `numbers (B, S, K)` after each result, times that result's chance: `(B, W, K, Z, P)`.

        With many paths, the product of the numbers and the table is cached under this `name`.
        """
        if self.weights.shape[1] < 8:
            joint = (self.weights[:, :, None] * numbers.mT[:, None]).flatten(1, 2) @ self.table.mT.flatten(2)
        else:
            if name not in self.cache:
                self.cache[name] = (numbers[..., None] * self.table.mT.flatten(2)[:, :, None]).flatten(2)
            joint = self.weights @ self.cache[name]
        return joint.view(*self.weights.shape[:2], numbers.shape[2], self.table.shape[3], -1)

    def squared_move(self, name: str, numbers: Tensor) -> Tensor:
        """The expected squared move `(B, W, P)` of the mean of `numbers (B, S, K)`."""
        joint = self.joint(name, torch.cat([torch.ones_like(numbers[..., :1]), numbers], 2))
        chances, mean = joint[:, :, :1], (self.weights @ numbers)[..., None, None]
        moves = joint[:, :, 1:].addcmul(mean, chances, value=-1)
        return (moves.square_().sum(2) / chances[:, :, 0].clamp_min(TINY)).sum(2)

    def _in_worlds(self, world: Tensor) -> Self:
        return replace(self, weights=self.weights.expand(-1, world.shape[1], -1), world=world)

    def _chances_in_world(self, picks: Tensor) -> Tensor:
        """The chance `(B, W, Z)` of each result of `picks (B, W)` in the path's world."""
        assert self.world is not None
        return self.table[torch.arange(len(picks), device=picks.device)[:, None], self.world, picks]

    def _likelihoods(self) -> Tensor:
        """The table with a row for each design and result, `(B, P Z, S)`."""
        if "likelihoods" not in self.cache:
            self.cache["likelihoods"] = self.table.flatten(2).mT.clamp_min(_MIN_WEIGHT).contiguous()
        return self.cache["likelihoods"]

    def _rows_of(self, picks: Tensor, outcomes: Tensor) -> Tensor:
        """The rows `(B, W, n)` of `_likelihoods` for n `outcomes (B, W, n, ...)` of `picks (B, W)`."""
        distances = (take(self.outcomes, picks)[:, :, None] - outcomes[:, :, :, None]).abs_()
        nearest = (distances.sum(4) if distances.dim() > 4 else distances).argmin(3)
        return picks[..., None] * self.table.shape[3] + nearest


def principal_components(numbers: Tensor, weights: Tensor, count: int) -> Tensor:
    """The scores `(B, S, count)` of `numbers (B, S, K)` on their first principal components, in no fixed unit."""
    rest, scores = numbers - weights[:, None] @ numbers, []
    rest = rest / rest.abs().amax((1, 2), keepdim=True).clamp_min(TINY)  # power iteration takes fourth powers
    for _ in range(count):
        direction = take(rest, (weights * rest.square().sum(2)).argmax(1, keepdim=True)).mT
        for _ in range(3):
            direction = rest.mT @ (weights[..., None] * (rest @ _unit(direction)))
        scores.append(rest @ _unit(direction))
        rest = rest - scores[-1] * _unit(direction).mT
    return torch.cat(scores, 2)


def _unit(direction: Tensor) -> Tensor:
    return torch.nn.functional.normalize(direction, dim=1, eps=TINY)
