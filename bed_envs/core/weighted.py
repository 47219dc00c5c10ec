"""A posterior of S weighted draws, which takes a result in by reweighting. A finite model is the exact case."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bed_envs.core.futures import Futures, at, once, passed
from bed_envs.core.model import systematic
from bed_envs.core.protocols import Results
from bed_envs.core.state import take

KEPT_DRAWS = 512  # on sampled paths; more are thinned
_KEPT_DECISIONS = 16  # likewise
_TINY = 1e-30


@dataclass(frozen=True)
class Weighted(Futures, ABC):
    """Draws, and the chance of each result under each. A subclass says what is at stake.

    Attributes:
        weights: `(B, W, S)`, which sum to 1.
        table: P(result | draw, design), `(B, S, P, Z)`.
        outcomes: the results themselves, `(B, P, Z)` or `(B, P, Z, R)`. Any other counts as the nearest.
        stakes: what the decision needs to know of each draw, `(B, S, K)`.
        harms: `(B, S, P)`, if designs do harm.
        sampled: the draws are a random sample, and not all that there are.
        world: the draw `(B, W)` that each sampled path takes as the truth.
    """

    weights: Tensor
    table: Tensor
    outcomes: Tensor
    stakes: Tensor
    harms: Tensor | None = None
    sampled: bool = False
    world: Tensor | None = None
    products: dict[str, Tensor] = field(default_factory=dict)  # that all later paths share

    per_path = ("weights",)
    steady = True
    divides_results: ClassVar[bool] = True  # the table must sum to 1 over Z, even for a result with no fixed list

    @abstractmethod
    def features(self) -> Tensor:
        """Numbers `(B, S, F)` that tell apart the draws which call for different decisions."""

    def ordering(self) -> Tensor:
        """A number `(B, S)` along which to stratify the draws: the first principal component of the stakes."""
        return _main_directions(self.stakes, self.weights[:, 0], 1)[..., 0]

    @property
    def work(self) -> float:
        """A matrix product is about 16 times cheaper than other operations."""
        _, draws, designs, results = self.table.shape
        draws, columns = min(draws, KEPT_DRAWS), min(self.stakes.shape[2], _KEPT_DECISIONS) + 1
        return results * columns * (2 + draws / 32) + 2 * draws / designs

    @property
    def size(self) -> float:
        """A design's part of the table, and of the stakes."""
        _, draws, _, results = self.table.shape
        return results * (draws + self.stakes.shape[2]) + self.stakes[0].numel() / 16

    def results(self, picks: Tensor) -> Results:
        """The table's results, with their chances under the weights."""
        chances = (self.weights[:, :, None] @ take(self.table.transpose(1, 2), picks))[:, :, 0]
        return Results(take(self.outcomes, picks), chances / chances.sum(2, keepdim=True))

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Multiply each draw's weight by its chance of the result."""
        listed = take(self.outcomes, picks)
        nearest = (listed - outcomes[:, :, None]).abs().view(*listed.shape[:3], -1).sum(3).argmin(2)
        if "rows" not in self.products:
            self.products["rows"] = self.table.flatten(2).mT.clamp_min(1e-18).contiguous()
        weights = take(self.products["rows"], picks * self.table.shape[3] + nearest).mul_(self.weights)
        weights = weights.div_(weights.sum(2, keepdim=True)).clamp_min_(1e-18)  # a denormal number is slow
        return replace(self, weights=weights)

    def paths(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`, with their worlds."""
        world = None if self.world is None else self.world.gather(1, index)
        return replace(self, weights=take(self.weights, index), world=world)

    def worlds(self, count: int) -> Self:
        """Paths whose worlds are a stratified sample of the draws, on at most `KEPT_DRAWS` draws in float32."""
        weights = self.weights[:, 0].float()
        order = self.ordering().argsort(dim=1, stable=True)
        weights = weights.gather(1, order)
        if weights.shape[1] > KEPT_DRAWS:
            order = order.gather(1, systematic(weights, KEPT_DRAWS, 0.5))
            weights = torch.full_like(weights[:, :KEPT_DRAWS], 1 / KEPT_DRAWS)
        kept: dict[str, Any] = {name: getattr(self, name) for name in ("table", "stakes", "harms")}
        kept = {name: take(part, order).float() for name, part in kept.items() if part is not None}
        world = systematic(weights, count, 0.5)
        return replace(self, weights=weights[:, None].expand(-1, count, -1), world=world, products={}, **kept)

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """What the design gives in the path's world."""
        if self.world is None:
            return super().draw(picks, levels)
        chances = take(self.table.flatten(1, 2), self.world * self.table.shape[2] + picks)
        return at(take(self.outcomes, picks), passed(chances, levels))

    def promise(self) -> Tensor:
        """The expected squared move of the features' mean."""
        if "features" not in self.products:
            features = self.features()
            self.products["features"] = features - self.weights[:, :1] @ features
        return self.squared_move("features by result", self.products["features"])

    def harm(self) -> Tensor | None:
        """The draws' mean harm."""
        return None if self.harms is None else self.weights @ self.harms

    def chances(self) -> Tensor:
        """Of each result, `(B, W, P, Z)`."""
        return (self.weights @ self.table.flatten(2)).unflatten(2, self.table.shape[2:])

    def joint(self, name: str, numbers: Tensor) -> Tensor:
        """The mean of `numbers (B, S, K)` after each result, times that result's chance: `(B, W, K, Z, P)`."""
        table = self.table.mT.flatten(2)
        if self.weights.shape[1] < 8:
            joint = (self.weights[:, :, None] * numbers.mT[:, None]).flatten(1, 2) @ table
        else:
            if name not in self.products:
                self.products[name] = (numbers[..., None] * table[:, :, None]).flatten(2)
            joint = self.weights @ self.products[name]
        return joint.view(*self.weights.shape[:2], numbers.shape[2], self.table.shape[3], -1)

    def squared_move(self, name: str, numbers: Tensor) -> Tensor:
        """The expected squared move `(B, W, P)` of the mean of `numbers (B, S, K)`."""
        joint = self.joint(name, torch.cat([torch.ones_like(numbers[..., :1]), numbers], 2))
        chances, mean = joint[:, :, :1], (self.weights @ numbers)[..., None, None]
        moves = joint[:, :, 1:].addcmul(mean, chances, value=-1)
        return (moves.square_().sum(2) / chances[:, :, 0].clamp_min(_TINY)).sum(2)

    def error_of(self, earned: Tensor) -> Tensor:
        """The standard error `(B, 1, P)` of a gain to which each draw and result adds `earned (B, S, P, Z)`."""
        each = (self.table * earned).sum(3)
        return (self.weights.square() @ (each - self.weights @ each).square()).sqrt()


@dataclass(frozen=True)
class Choosing(Weighted):
    """The stakes are the payoffs of K decisions."""

    def value(self) -> Tensor:
        """Minus the least expected regret."""
        return (self.weights @ self._regrets()).amin(2).neg()

    def gains(self) -> Tensor:
        """What changing the decision saves, summed over results. It is exactly 0 if no result changes it."""
        regrets = self._regrets()
        joint, leader = self.joint("regrets by result", regrets), (self.weights @ regrets).argmin(2)
        gains = (at(joint, leader) - joint.amin(2)).sum(2)
        rounding = 8 * torch.finfo(gains.dtype).eps * at(joint, leader).sum(2)
        return gains.where(gains > rounding, 0.0)

    def features(self) -> Tensor:
        """Which decision is best, one-hot; among many decisions, the payoffs along their main directions."""
        if self.stakes.shape[2] > _KEPT_DECISIONS // 2:
            return self._contrasts(4)
        best = self._regrets() == 0
        shares = best.to(self.weights.dtype) / best.sum(2, keepdim=True)
        return shares[..., :1] if shares.shape[2] == 2 else shares

    def ordering(self) -> Tensor:
        """The main way in which the payoffs differ from one another."""
        return self._contrasts(1)[..., 0]

    def worlds(self, count: int) -> Self:
        """As any draws, with many decisions cut to those that are best for some share of the worlds."""
        spread = super().worlds(count)
        if self.stakes.shape[2] <= _KEPT_DECISIONS:
            return spread
        weights, payoffs = spread.weights[:, :1], spread.stakes
        share = weights.cumsum(2) - weights / 2
        votes = one_hot((weights @ payoffs).argmax(2), payoffs.shape[2]).sum(1) * 100
        for parts in (2, 5, _KEPT_DECISIONS - 4):  # the draws are in order, so each part is a narrower posterior
            inside = (share * parts).long() == torch.arange(parts, device=share.device)[:, None]
            votes = votes + one_hot(((weights * inside) @ payoffs).argmax(2), payoffs.shape[2]).sum(1)
        kept = votes.argsort(dim=1, descending=True, stable=True)[:, :_KEPT_DECISIONS]
        return replace(spread, stakes=take(payoffs.mT, kept).mT)

    def error(self) -> Tensor | None:
        """From how much each draw adds to the gain."""
        if not self.sampled:
            return None
        regrets = self._regrets()
        chosen = self.joint("regrets by result", regrets)[:, 0].argmin(1).mT  # (B, P, Z)
        before = take(regrets.mT, (self.weights @ regrets).argmin(2)).mT
        return self.error_of((before - take(regrets.mT, chosen.flatten(1)).mT).view_as(self.table))

    def _contrasts(self, count: int) -> Tensor:
        return _main_directions(self.stakes - self.stakes.mean(2, keepdim=True), self.weights[:, 0], count)

    def _regrets(self) -> Tensor:
        if "regrets" not in self.products:
            self.products["regrets"] = self.stakes.amax(2, keepdim=True) - self.stakes
        return self.products["regrets"]


@dataclass(frozen=True)
class Estimating(Weighted):
    """The stakes are K quantities, which are estimated under the mean squared error."""

    def value(self) -> Tensor:
        """Minus their mean variance."""
        centred = self.features()
        return (self.weights @ centred).square().sum(2) - (self.weights @ centred.square()).sum(2)

    @once
    def gains(self) -> Tensor:
        """The expected squared move of the estimate."""
        return self.squared_move("features by result", self.features())

    def promise(self) -> Tensor:
        """The gain itself, which is never flat."""
        return self.gains()

    def features(self) -> Tensor:
        """The quantities, less a constant, and scaled so that their squares add up to the loss."""
        if "features" not in self.products:
            centred = self.stakes - self.weights[:, :1] @ self.stakes
            self.products["features"] = centred / self.stakes.shape[2] ** 0.5
        return self.products["features"]

    def error(self) -> Tensor | None:
        """From how much each draw adds to the gain."""
        if not self.sampled:
            return None
        centred = self.features()
        moves = self.joint("quantities", centred)[:, 0].mT / self.chances().clamp_min(_TINY)  # (B, K, P, Z)
        return self.error_of(2 * (centred @ moves.flatten(2)).view_as(self.table) - moves.square().sum(1)[:, None])


@dataclass(frozen=True)
class Learning(Weighted):
    """The utility is information about the draw itself. The stakes only say which draws are alike."""

    divides_results = False  # Z results can carry only ln Z nats, so each is an exact result with a chance

    def value(self) -> Tensor:
        """Minus the entropy of the weights."""
        return -torch.special.entr(self.weights).sum(2)

    @once
    def gains(self) -> Tensor:
        """The mutual information of the result and the draw."""
        if "entropy" not in self.products:
            self.products["entropy"] = -(self.table * self.table.clamp_min(_TINY).log()).sum(3)
        chances = self.chances()
        information = torch.special.entr(chances).sum(3) - self.weights @ self.products["entropy"]
        return (information / chances.sum(3).clamp_min(_TINY)).clamp_min(0)

    def promise(self) -> Tensor:
        """The gain itself, which is never flat."""
        return self.gains()

    def features(self) -> Tensor:
        """The stakes."""
        return self.stakes


def _main_directions(numbers: Tensor, weights: Tensor, count: int) -> Tensor:
    """The scores `(B, S, count)` of `numbers (B, S, K)` on their first principal components, by power iteration."""
    rest, scores = numbers - weights[:, None] @ numbers, []
    for _ in range(count):
        direction = take(rest, (weights * rest.square().sum(2)).argmax(1, keepdim=True)).mT
        for _ in range(3):
            direction = rest.mT @ (weights[..., None] * (rest @ _unit(direction)))
        scores.append(rest @ _unit(direction))
        rest = rest - scores[-1] * _unit(direction).mT
    return torch.cat(scores, 2)


def _unit(direction: Tensor) -> Tensor:
    return torch.nn.functional.normalize(direction, dim=1, eps=_TINY)
