"""Plans whose worth can be estimated: an exactly known one, a tree of results, and a policy that is rolled out.

A plan is valued in numbered rounds. Each round has draws of its own, which had no part in making the plan.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bed_agents.planning.break_even import Calibration
from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.limits import WORK, clamped
from bed_agents.planning.policies import Policy
from bed_agents.planning.rollout import HeldOutWorlds, fresh_noise, rollout
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_agents.planning.stopping import Returns, StoppingRule, path_returns
from bed_agents.planning.tree import best_continuation
from bed_envs.core.batch import Batch, take
from bed_envs.core.futures import at, parent_index
from bed_envs.core.weighted import Weighted

TRAINING_ROUND = 0  # a plan's stopping rule is fitted in this round; the later ones are held out
MIN_WORLDS, MAX_WORLDS = 32, 256  # in one round, by default
_MIN_ROUNDS, _MAX_ROUNDS = 4, 12
_WORK_OF_ALL_ROUNDS = 60 * WORK
_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over [0, 1)


@dataclass(frozen=True)
class Estimate(Batch):
    """A Monte Carlo estimate of what a plan is worth, `(B,)` each."""

    worth: Tensor  # the gain less the charges
    gain: Tensor
    error: Tensor  # the standard error of the worth

    @classmethod
    def of_returns(cls, returns: Returns, weights: Tensor) -> Self:
        """The mean of the paths' `returns` under `weights (B, W)`, corrected by their control variate."""

        def mean(values: Tensor) -> Tensor:
            return (weights * values).sum(1, keepdim=True)

        control = weights * (returns.control - mean(returns.control))
        reward = weights * (returns.reward - mean(returns.reward))
        slope = (control * reward).sum(1, keepdim=True) / control.square().sum(1, keepdim=True).clamp_min(1e-300)
        worth = (mean(returns.reward) - slope * mean(returns.control))[:, 0]
        return cls(worth, gain=worth + mean(returns.charge)[:, 0], error=(reward - slope * control).norm(dim=1))

    @classmethod
    def pooled(cls, rounds: list[Self], has_shared_error: bool = False) -> Self:
        """The mean of independent `rounds`. Its error follows from theirs, or from their spread if that is more.

        If a round `has_shared_error` among its worlds, only the spread shows that. From a few rounds the spread is
        itself uncertain, so that part is widened to the variance of Student's t.
        """
        worths = torch.stack([each.worth for each in rounds])
        gains = torch.stack([each.gain for each in rounds])
        variance = torch.stack([each.error for each in rounds]).square().mean(0)
        if len(rounds) > 2:
            widening = (len(rounds) - 1) / (len(rounds) - 3) if has_shared_error and len(rounds) > 3 else 1.0
            variance = variance + widening * (worths.var(0) - variance).clamp_min(0)
        return cls(worths.mean(0), gains.mean(0), (variance / len(rounds)).sqrt())


def sampling_offset(round_index: int) -> float:
    """Where a round's systematic samples start, from 0 to 1."""
    return (0.5 + round_index * _GOLDEN_RATIO) % 1


class Plan(ABC):
    """A first design, and a way to go on from its result."""

    @property
    @abstractmethod
    def first(self) -> ScoredDesigns:
        """The design that the plan runs now, `(B, 1)`."""

    @property
    def max_rounds(self) -> int:
        """The most rounds that may be spent on valuing it."""
        return _MAX_ROUNDS

    @property
    def has_shared_error(self) -> bool:
        """Whether all of a round's worlds share an error, which the round's own standard error leaves out."""
        return False

    @abstractmethod
    def estimate(self, round_index: int) -> Estimate:
        """What it earns on the draws of one round."""


@dataclass(frozen=True, eq=False)
class ExactPlan(Plan):
    """A plan that starts with `design (B, 1)`, and whose `worth (B,)` is known exactly."""

    design: ScoredDesigns
    worth: Tensor

    def __getitem__(self, problems: Tensor) -> "ExactPlan":
        """The plan for only some of the problems."""
        return ExactPlan(self.design[problems], self.worth[problems])

    @property
    def first(self) -> ScoredDesigns:
        """The given design."""
        return self.design

    def estimate(self, round_index: int) -> Estimate:
        """The exact worth, with no error."""
        return Estimate(self.worth, self.worth + self.design.charges[:, 0], torch.zeros_like(self.worth))


@dataclass(frozen=True, eq=False)
class TreePlan(Plan):
    """Run the shortlist's first design, and then play optimally for the posterior of `root`, for `depth` steps in all.

    Attributes:
        held_out: gives a round's own draws, as a posterior that lists the same results.
        calibration: that those draws were given, if any. It takes away a part of their error.
    """

    root: FantasyPaths
    depth: int
    held_out: Callable[[int], Weighted]
    calibration: Calibration | None = None

    @property
    def first(self) -> ScoredDesigns:
        """The shortlist's first design."""
        return self.root.scored.first

    def estimate(self, round_index: int) -> Estimate:
        """The sum over every path of results, so that the only error is that of the round's draws."""
        paths = self.root
        held_out = draws = self.held_out(round_index)
        weights = held_out.weights[:, 0].double()
        gains, charges = torch.zeros_like(weights), torch.zeros_like(weights)  # each draw's part, (B, S)
        picks, chances = torch.zeros_like(paths.run_counts[..., 0]), torch.ones_like(paths.spent)  # (B, W)
        for steps_left in range(self.depth, 0, -1):
            charge = at(paths.charges - paths.harm, picks)[..., None]
            if held_out.harms is not None:
                charge = charge + take(held_out.harms.mT, picks)
            charges = charges + (chances[..., None] * held_out.weights * charge).sum(1)

            outcomes, result_chances = held_out.results(picks)
            parents = parent_index(result_chances)
            old_decision = take(held_out.adopted(paths.futures), parents)
            picks, outcomes = picks.gather(1, parents), outcomes.flatten(1, 2)
            paths = paths.select(parents).fantasize(picks, outcomes)
            held_out = held_out.paths(parents).told(picks, outcomes)
            chances = (chances[..., None] * result_chances).flatten(1)

            improvement = held_out.earnings(held_out.adopted(paths.futures)) - held_out.earnings(old_decision)
            gains = gains + (chances[..., None] * held_out.weights * improvement).sum(1)

            if steps_left > 1:
                _, picks, goes_on = best_continuation(paths, steps_left - 1)
                chances = chances * goes_on
        worth = (gains - charges).sum(1)
        errors = gains - charges - weights * worth[:, None]
        if self.calibration is not None:
            errors = self.calibration.residuals(draws, errors)
        return Estimate(worth, gains.sum(1), errors.norm(dim=1))


@dataclass(frozen=True, eq=False)
class RolloutPlan(Plan):
    """Follow a `policy` from the `root` for some `strides`.

    Attributes:
        n_worlds: in one round.
        may_stop: whether paths stop early if the task lets them, by a `StoppingRule` fitted in the training round.
        held_out: gives a round's worlds and their weights `(B, W)`. With None, the root's posterior is the true one.
    """

    root: FantasyPaths
    policy: Policy
    strides: list[int]
    n_worlds: int
    may_stop: bool = True
    held_out: Callable[[int], tuple[HeldOutWorlds, Tensor]] | None = None

    @cached_property
    def first(self) -> ScoredDesigns:
        """The design that the policy picks at the root."""
        futures = self.root.futures
        return self.root.scored.select(self.policy(self.root, futures.gains(), futures.informativeness()))

    @property
    def max_rounds(self) -> int:
        """Fewer rounds if each takes much work."""
        work_of_a_round = self.n_worlds * len(self.strides) * work_per_stride(self.root)
        return clamped(_WORK_OF_ALL_ROUNDS // work_of_a_round, _MIN_ROUNDS, _MAX_ROUNDS)

    @property
    def has_shared_error(self) -> bool:
        """True on held-out particles, since all of a round's worlds are drawn from the same few."""
        return self.held_out is not None

    @property
    def in_sample(self) -> Estimate:
        """What it earns in the training round, as its own posterior sees it."""
        return self._training[1]

    def estimate(self, round_index: int) -> Estimate:
        """The mean return over the round's worlds."""
        if self.held_out is None:
            worlds = None
            paths, weights = self.root.in_fresh_worlds(self.n_worlds, sampling_offset(round_index))
        else:
            worlds, weights = self.held_out(round_index)
            paths, worlds = self.root.in_held_out(worlds, weights.shape[1], sampling_offset(round_index))
        noise = fresh_noise(weights.shape[1], sum(self.strides), round_index, weights.device)
        steps = rollout(paths, self.policy, self.strides, noise, worlds)
        stopping = self._training[0] if self._stops_early else None
        return Estimate.of_returns(path_returns(steps, stopping), weights)

    @property
    def _stops_early(self) -> bool:
        return self.may_stop and self.root.task.layout.can_stop

    @cached_property
    def _training(self) -> tuple[StoppingRule | None, Estimate]:
        paths, weights = self.root.in_fresh_worlds(self.n_worlds, sampling_offset(TRAINING_ROUND))
        noise = fresh_noise(self.n_worlds, sum(self.strides), TRAINING_ROUND, weights.device)
        steps = list(rollout(paths, self.policy, self.strides, noise))
        stopping = StoppingRule.fit(steps, weights)[0] if self._stops_early else None
        return stopping, Estimate.of_returns(path_returns(steps, stopping), weights)


def affordable_worlds(
    work: float, root: FantasyPaths, n_strides: int, least: int = MIN_WORLDS, most: int = MAX_WORLDS
) -> int:
    """How many worlds can be rolled out for `n_strides` with this much `work`."""
    return clamped(work // (n_strides * work_per_stride(root)), least, most)


def work_per_stride(root: FantasyPaths) -> float:
    """About how many numbers are touched to score the shortlist once on one path."""
    in_a_world, _ = root.futures.fresh_worlds(1, 0.5)
    return root.n_designs * in_a_world.work
