"""Plans that are made on some draws, and can be scored on others: a tree of results, and a rule that is played out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bed_agents.planning.foresight import WORK, Offers
from bed_agents.planning.paths import Paths
from bed_agents.planning.rollout import Judge, Rule, follow, fresh_luck, optimal_worths
from bed_agents.planning.stopping import StoppingRule, Totals, totals_of
from bed_envs.core.state import Batch, take
from bed_envs.core.weighted import Weighted

_VALUING_WORK = 60 * WORK  # of all the rounds of one plan
_GOLDEN = 0.6180339887
FEWEST_WORLDS = 32  # in a round
_MOST_ROUNDS, _FEWEST_ROUNDS = 12, 4
FITTING = 0  # the round whose worlds a plan is fitted to; the later ones are fresh


@dataclass(frozen=True)
class Score(Batch):
    """A Monte Carlo estimate of what a plan is worth, `(B,)` each."""

    net: Tensor  # the gain less the charges
    gain: Tensor
    error: Tensor  # the standard error of `net`

    @classmethod
    def pooled(cls, scores: list[Self]) -> Self:
        """The mean of independent rounds. Its error is what their own errors say, or their spread if that is more."""
        nets, gains, errors = (torch.stack([vars(each)[name] for each in scores]) for name in ("net", "gain", "error"))
        variance = errors.square().mean(0)
        if len(scores) > 2:
            variance = variance.maximum(nets.var(0))
        return cls(nets.mean(0), gains.mean(0), (variance / len(scores)).sqrt())


def offset_of(number: int) -> float:
    """Where the systematic samples of the round with this `number` start."""
    return (0.5 + number * _GOLDEN) % 1


class Plan(ABC):
    """A first design, and what is to follow it."""

    @property
    @abstractmethod
    def first(self) -> Offers:
        """That design, `(B, 1)`."""

    @property
    def rounds(self) -> int:
        """The most rounds that may value it."""
        return _MOST_ROUNDS

    @abstractmethod
    def score(self, number: int) -> Score:
        """What it earns in the round with this `number`, on draws that no other round has."""


@dataclass(frozen=True, eq=False)
class Known(Plan):
    """A plan whose net `worth (B,)` is exact."""

    design: Offers
    worth: Tensor

    def __getitem__(self, rows: Tensor) -> "Known":
        """Some of the problems."""
        return Known(self.design[rows], self.worth[rows])

    @property
    def first(self) -> Offers:
        """The design."""
        return self.design

    def score(self, number: int) -> Score:
        """The same in every round."""
        return Score(self.worth, self.worth + self.design.charges[:, 0], torch.zeros_like(self.worth))


@dataclass(frozen=True, eq=False)
class Tree(Plan):
    """The menu's first design, and then what is best for the posterior of `paths`, for `depth` steps in all.

    Attributes:
        judges: gives a round's own draws, as a posterior of the same results.
    """

    paths: Paths
    depth: int
    judges: Callable[[int], Weighted]

    @property
    def first(self) -> Offers:
        """The menu's first."""
        return self.paths.offers.first

    def score(self, number: int) -> Score:
        """Summed over every result, so the only error is that of the judge's draws."""
        paths, judge = self.paths, self.judges(number)
        weights, picks = judge.weights[:, 0].double(), torch.zeros_like(paths.runs[..., 0])
        chances, gains, charges = torch.ones_like(paths.spent), 0 * weights, 0 * weights
        for steps_left in range(self.depth, 0, -1):
            charge = paths.of_picks(paths.charges - paths.harm, picks)[..., None]
            if judge.harms is not None:
                charge = charge + take(judge.harms.mT, picks)
            charges = charges + (chances[..., None] * judge.weights * charge).sum(1)

            outcomes, branches = judge.results(picks)
            parents = torch.arange(picks.shape[1], device=picks.device).repeat_interleave(branches.shape[2])
            parents = parents.expand(len(picks), -1)
            old, picks, outcomes = judge.adopted(paths.futures), picks.gather(1, parents), outcomes.flatten(1, 2)
            paths, judge = paths.only(parents).after(picks, outcomes), judge.paths(parents).told(picks, outcomes)
            chances = (chances[..., None] * branches).flatten(1)
            saved = judge.earnings(judge.adopted(paths.futures)) - judge.earnings(take(old, parents))
            gains = gains + (chances[..., None] * judge.weights * saved).sum(1)

            if steps_left > 1:
                worth, picks = optimal_worths(paths, steps_left - 1).masked_fill(~paths.open, -torch.inf).max(2)
                chances = chances * (worth > (0 if paths.task.layout.can_stop else -torch.inf))
        net = (gains - charges).sum(1)
        return Score(net, gains.sum(1), (gains - charges - weights * net[:, None]).norm(dim=1))


@dataclass(frozen=True, eq=False)
class Played(Plan):
    """A `rule` that is followed for some `strides`, and stopped by a rule that is fitted to worlds of its own.

    Attributes:
        worlds: in one round.
        stops: a path may stop before the last stride.
        judges: gives a round's worlds and their shares `(B, W)`. With none, the posterior of `paths` is the true one.
    """

    paths: Paths
    rule: Rule
    strides: list[int]
    worlds: int
    stops: bool
    judges: Callable[[int], tuple[Judge, Tensor]] | None = None

    @cached_property
    def first(self) -> Offers:
        """The rule's own."""
        futures = self.paths.futures
        return self.paths.offers.only(self.rule(self.paths, futures.gains(), futures.promise()))

    @property
    def rounds(self) -> int:
        """Fewer if each is dear."""
        work = self.worlds * len(self.strides) * work_of_a_look(self.paths)
        return int(min(max(_VALUING_WORK // work, _FEWEST_ROUNDS), _MOST_ROUNDS))

    @property
    def hoped(self) -> Score:
        """What it earns by its own posterior, in the worlds that it was fitted to."""
        return self._fitted[1]

    def score(self, number: int) -> Score:
        """The mean over the round's worlds."""
        if self.judges is None:
            judge, (paths, shares) = None, self.paths.fresh_worlds(self.worlds, offset_of(number))
        else:
            judge, shares = self.judges(number)
            paths = self.paths.copies(shares.shape[1])
        luck = fresh_luck(shares.shape[1], sum(self.strides), number, shares.device)
        stopping = self._fitted[0] if self.stops else None
        return mean_of(totals_of(follow(paths, self.rule, self.strides, luck, judge), stopping), shares)

    @cached_property
    def _fitted(self) -> tuple[StoppingRule | None, Score]:
        paths, shares = self.paths.fresh_worlds(self.worlds, offset_of(FITTING))
        luck = fresh_luck(self.worlds, sum(self.strides), FITTING, shares.device)
        steps = list(follow(paths, self.rule, self.strides, luck))
        stopping = StoppingRule.fitted(steps, shares)[0] if self.stops else None
        return stopping, mean_of(totals_of(steps, stopping), shares)


def worlds_within(work: float, paths: Paths, looks: int, least: int = FEWEST_WORLDS, most: int = 256) -> int:
    """How many worlds can be played out for so many `looks` with this much `work`."""
    return int(min(max(work // (looks * work_of_a_look(paths)), least), most))


def work_of_a_look(paths: Paths) -> float:
    """About how many numbers are touched to value the menu once on one path."""
    return paths.runs.shape[2] * paths.futures.fresh_worlds(1, 0.5)[0].work


def mean_of(totals: Totals, shares: Tensor) -> Score:
    """The mean of the `totals` under `shares (B, W)`, less what their control variate explains."""

    def mean(values: Tensor) -> Tensor:
        return (shares * values).sum(1, keepdim=True)

    control, earned = (shares * (part - mean(part)) for part in (totals.control, totals.earned))
    slope = (control * earned).sum(1, keepdim=True) / control.square().sum(1, keepdim=True).clamp_min(1e-300)
    net = (mean(totals.earned) - slope * mean(totals.control))[:, 0]
    return Score(net, net + mean(totals.charge)[:, 0], (earned - slope * control).norm(dim=1))
