"""`Futures`: a posterior that can be conditioned on imagined results without refitting, as by BoTorch's `fantasize`.

Shapes: B problems, W fantasy paths of each, P shortlisted designs, Z results of a design. *Picks* are positions on the
shortlist, and *levels* are uniform random numbers that are turned into results by an inverse cdf.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from bed_envs.core.batch import take
from bed_envs.core.protocols import Results
from bed_envs.core.state import State
from bed_envs.core.utility import Utility


class Shortlist(NamedTuple):
    """The P designs of each problem that a plan may use."""

    designs: Tensor  # (B, P, D)
    rows: Tensor  # (B, P), their rows in the pool, or -1 in a box

    @classmethod
    def of_rows(cls, state: State, rows: Tensor) -> "Shortlist":
        """The pool's `rows (B, P)`."""
        return cls(take(state.candidates, rows), rows)

    @classmethod
    def of_points(cls, points: Tensor) -> "Shortlist":
        """The `points (B, P, D)` of a box."""
        return cls(points, torch.full_like(points[..., 0], -1, dtype=torch.long))

    def only(self, picks: Tensor) -> "Shortlist":
        """The designs at the positions `picks (B, Q)`."""
        return Shortlist(take(self.designs, picks), self.rows.gather(1, picks))


@dataclass(frozen=True)
class Futures(ABC):
    """A posterior on each of W fantasy paths. It starts as the root: one path, with no imagined result.

    A subclass gives `value`, `results` and `told`, and names its `per_path` fields. The other methods follow from
    those, and a subclass overrides them where it has a closed form.
    """

    shortlist: Shortlist

    per_path: ClassVar[tuple[str, ...]] = ()  # the fields whose shape is (B, W, ...)
    steady: ClassVar[bool] = False  # whether `value` is minus an expected regret, which varies little among paths

    @abstractmethod
    def value(self) -> Tensor:
        """The expected utility `(B, W)` of deciding now. It may be off by anything that no result moves on average."""

    @abstractmethod
    def results(self, picks: Tensor) -> Results:
        """The predictive distribution of the designs `picks (B, W)`: Z results and their chances, `(B, W, Z)`."""

    @abstractmethod
    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The posterior conditioned on `picks (B, W)` having given `outcomes (B, W)`."""

    @property
    def work(self) -> float:
        """About how many numbers `gains` touches for one design on one path. It sizes the searches."""
        return 100.0

    @property
    def size(self) -> float:
        """About how many numbers are held for one design of one problem."""
        return 1000.0

    @property
    def n_results(self) -> int:
        """Z, the number of results that `results` lists for one design; 0 if it lists none."""
        first = self.shortlist.rows.new_zeros(len(self.shortlist.rows), 1)
        return self.paths(first).results(first).weights.shape[2]

    @property
    def informed(self) -> "Futures":
        """The posterior with every result of a path. It is this one, unless choices see some results only later."""
        return self

    def column_of(self, picks: Tensor) -> Tensor:
        """The picks `(B, W)` of the `informed` posterior that stand for these `picks`."""
        return picks

    def ends_batch(self, n_steps: int) -> bool:
        """Whether a path may stop after so many more steps."""
        return True

    def paths(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`, which may repeat."""
        kept: dict[str, Any] = {name: take(getattr(self, name), index) for name in self.per_path}
        return replace(self, **kept)

    def worlds(self, count: int) -> Self:
        """`count` copies of the root. Each may be tied to a world, a draw of the truth that then gives its results."""
        return self.paths(self.shortlist.rows.new_zeros(len(self.shortlist.rows), count))

    def fresh_worlds(self, count: int, offset: float) -> tuple[Self, Tensor]:
        """Like `worlds`, but with other draws of the truth, and with each one's weight `(B, W)`.

        Another `offset`, from 0 to 1, gives other worlds.
        """
        copies = self.shortlist.rows.new_zeros(len(self.shortlist.rows), count)
        return self.paths(copies), torch.full_like(copies, 1 / count, dtype=torch.float64)

    def reduced(self, draws: int) -> Self:
        """The root in a form that is cheap to copy to many paths: on at most so many `draws`, if it has draws."""
        return self

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """One outcome `(B, W)` of each of `picks (B, W)`, as a function of uniform `levels (B, W)`."""
        outcomes, chances = self.results(picks)
        return at(outcomes, passed(chances, levels))

    def gains(self) -> Tensor:
        """Each design's expected Decision Utility Gain, `(B, W, P)`."""
        now, gains = self.value(), []
        for place in range(self.shortlist.rows.shape[1]):
            picks = torch.full_like(now, place, dtype=torch.long)
            outcomes, chances = self.results(picks)
            after = torch.stack([self.told(picks, outcome).value() for outcome in outcomes.unbind(2)], 2)
            gains.append((chances * (after - now[..., None])).sum(2))
        return torch.stack(gains, 2)

    def gain_since(self, before: Self) -> Tensor:
        """What the results since `before` have gained `(B, W)`, by any measure with the mean of the rise in `value`."""
        return self.value() - before.value()

    def informativeness(self) -> Tensor:
        """How much each design tells about which decision is best, `(B, W, P)`, in any unit and at least 0.

        Rollouts follow it, so it should tell designs apart even where no single result can change the decision.
        """
        return self.gains().clamp_min(0)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and deviation `(B, P)` of each design's result, or of its first number, at the root."""
        places = torch.arange(self.shortlist.rows.shape[1], device=self.shortlist.rows.device).expand_as(
            self.shortlist.rows
        )
        outcomes, chances = self.paths(0 * places).results(places)
        outcomes = outcomes[..., 0] if outcomes.dim() > 3 else outcomes
        mean = (chances * outcomes).sum(2)
        return mean, (chances * (outcomes - mean[..., None]).square()).sum(2).sqrt()

    def harm(self) -> Tensor | None:
        """Each design's expected harm `(B, W, P)`, or None if this posterior doesn't update it."""
        return None


@runtime_checkable
class Repeats(Protocol):
    """A posterior that takes in many runs of one design for little more than the work of one."""

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)`, as a function of uniform `levels (B, W, n)`."""

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The posterior once n runs of `picks (B, W)` gave `outcomes (B, W, n, ...)`."""


@runtime_checkable
class Foresees(Protocol):
    """A predictor that can take in imagined results without refitting. Any other is called on imagined states."""

    def foresee(self, utility: Utility, state: State, shortlist: Shortlist) -> Futures | None:
        """The posterior of this state, as a root; None for a utility that it can't value."""


@runtime_checkable
class Shortlists(Protocol):
    """A predictor that can tell cheaply which rows of a large pool are worth valuing."""

    def shortlist(self, utility: Utility, state: State, count: int) -> Tensor:
        """Up to `count` distinct rows `(B, P)`, best first, with the rows that are not available last."""


def draw_runs(futures: Futures, picks: Tensor, levels: Tensor) -> Tensor:
    """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)`, at the quantiles `levels (B, W, n)`."""
    if levels.shape[2] == 1:
        return futures.draw(picks, levels[..., 0])[:, :, None]
    assert isinstance(futures, Repeats)
    return futures.draw_runs(picks, levels)


def tell_runs(futures: Futures, picks: Tensor, outcomes: Tensor) -> Futures:
    """The posterior once n runs of `picks (B, W)` gave `outcomes (B, W, n, ...)`."""
    if outcomes.shape[2] == 1:
        return futures.told(picks, outcomes[:, :, 0])
    assert isinstance(futures, Repeats)
    return futures.told_runs(picks, outcomes)


def once(method: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """Cache a method of `Futures` that takes no argument. A posterior never changes, so the answer stays true."""
    name = f"_kept_{method.__qualname__}"

    @wraps(method)
    def kept(self: Any) -> Tensor:
        if name not in vars(self):
            vars(self)[name] = method(self)
        return vars(self)[name]

    return kept


def at(values: Tensor, picks: Tensor) -> Tensor:
    """The entry `picks (B, W)` of each path's `values (B, W, P, ...)`, as `(B, W, ...)`."""
    if values.dim() == 3:
        return values.expand(*picks.shape, -1).gather(2, picks.unsqueeze(2)).squeeze(2)
    index = picks.view(*picks.shape, *[1] * (values.dim() - 2)).expand(-1, -1, 1, *values.shape[3:])
    return values.expand(*picks.shape, *values.shape[2:]).gather(2, index).squeeze(2)


def parent_index(chances: Tensor) -> Tensor:
    """The parent `(B, W Z)` of each child, when W paths branch into results with these `chances (B, W, Z)`."""
    n_problems, n_paths, n_results = chances.shape
    return torch.arange(n_paths, device=chances.device).repeat_interleave(n_results).expand(n_problems, -1)


def passed(chances: Tensor, levels: Tensor) -> Tensor:
    """The inverse cdf: the first of `chances (..., Z)` at which their cumulative share passes `levels (...)`."""
    total = chances.cumsum(-1)
    return (total[..., :-1] <= levels[..., None] * total[..., -1:]).sum(-1)


def in_turn(orders: Sequence[Tensor], count: int) -> Tensor:
    """Interleave rankings: `count` distinct positions `(B, count)`, as each of the scores `(B, P)` picks in turn."""
    count = min(count, orders[0].shape[1])
    turns = torch.full_like(orders[0], torch.inf, dtype=torch.float64)
    for turn, scores in enumerate(orders):
        values, places = (part[:, :count] for part in scores.sort(dim=1, descending=True, stable=True))
        ranks = turn + len(orders) * torch.arange(count, device=scores.device, dtype=turns.dtype)
        turns = turns.scatter_reduce(1, places, ranks.where(values > -torch.inf, torch.inf), "amin")
    return turns.argsort(dim=1, stable=True)[:, :count]
