"""How sure the decision is, and what further runs would bring: the rest of the campaign, played in imagined worlds.

One run seldom pays for itself where ten would, so a single step's gain stops far too early.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bed_envs.core.costs import affordable
from bed_envs.predictors.table.outcomes import Tempering
from bed_envs.support.seeding import normal
from bed_envs.utilities.best_arm import normal_cdf

WORLDS = 192
HORIZON, MOST_RUNS = 20, 48  # runs that are looked at with no budget, and at most
# Chosen on the tuning tables of docs/campaigns.md. A model is too sure of some tables and too unsure of others, so each
# world scales its spread by a log-normal factor. And a real campaign, whose model is never right, gains less.
LOG_SCALE, DOUBT, REALISED = -0.1, 0.55, 0.45


@dataclass(frozen=True)
class Gaussian:
    """A joint belief about one outcome of R designs. A run shows a design's value, plus noise of variance `noise`."""

    mean: Tensor  # (R,)
    cov: Tensor  # (R, R)
    noise: float

    def draws(self, rng: torch.Generator) -> Tensor:
        """Values `(S, R)`, in mirrored pairs."""
        var = self.cov.diagonal()
        root = torch.linalg.cholesky_ex(self.cov + (1e-6 * var + 1e-12 * var.max() + 1e-30).diag()).L
        z = normal(rng, WORLDS // 2, len(var)).double()
        levels = torch.special.ndtri((torch.arange(WORLDS // 2) + 0.5) / (WORLDS // 2))
        moves = (LOG_SCALE + DOUBT * levels).exp()[:, None] * (z @ root.T) * (var > 0)
        return (self.mean + torch.cat([moves, -moves])).float()


class Learner:
    """The belief about one outcome in each of S worlds, as runs are made there. Each result updates it by rank one."""

    def __init__(self, prior: Gaussian, steps: int, rng: torch.Generator) -> None:
        self.truth, self.cov, self.noise, self.rng = prior.draws(rng), prior.cov.float(), prior.noise, rng
        self.mean, self.var = prior.mean.float().repeat(WORLDS, 1), self.cov.diagonal().repeat(WORLDS, 1)
        self.factors, self.count = torch.zeros(WORLDS, steps, len(prior.mean)), 0

    @property
    def sd(self) -> Tensor:
        """`(S, R)`."""
        return self.var.clamp_min(1e-12).sqrt()

    def run(self, rows: Tensor, made: Tensor) -> None:
        """Learn from design `rows (S,)` in the worlds where a run was `made (S,)`."""
        worlds, earlier = torch.arange(WORLDS), self.factors[:, : self.count]
        cov = self.cov[rows] - (earlier[worlds, :, rows][:, None] @ earlier)[:, 0]
        sd = (self.var[worlds, rows] + self.noise).clamp_min(1e-8).sqrt()
        result = self.truth[worlds, rows] + math.sqrt(self.noise) * normal(self.rng, WORLDS)
        factor = cov * (made / sd)[:, None]
        self.mean += factor * ((result - self.mean[worlds, rows]) / sd)[:, None]
        self.var -= factor.square()
        self.factors[:, self.count], self.count = factor, self.count + 1


class Played(NamedTuple):
    """What the worlds show, standardised."""

    shortfalls: Tensor  # (S,), of today's decision from the best one
    gains: list[float]  # the mean gain in utility after each further run
    costs: list[float]  # the mean of what was spent by then


@dataclass(frozen=True)
class Ranking:
    """The choice of the best few of R designs, of which the first `top` are today's decision."""

    score: Gaussian  # tempered by `warp`
    warp: Tempering
    bounds: tuple[float, float]
    limits: list[tuple[Gaussian, Tensor]]  # each with its two ends
    floor: float
    top: int
    open: Tensor  # (R,), the designs that can still be run
    costs: Tensor  # (R,)

    def play(self, budget: float | None, rng: torch.Generator) -> Played:
        """Run the default rule in each world until the budget ends, and score its decision after each run."""
        cheapest = float(self.costs[self.open].min()) if self.open.any() else math.inf
        wanted = HORIZON if budget is None else budget / max(cheapest, 1e-30) + 1e-6
        steps = int(min(wanted, MOST_RUNS, int(self.open.sum())))
        score = Learner(self.score, steps, rng)
        limits = [(Learner(prior, steps, rng), ends.float()) for prior, ends in self.limits]
        worth = self._above_floor(score.truth)
        for learner, (low, high) in limits:
            worth = worth * ((low <= learner.truth) & (learner.truth <= high))
        today = worth[:, : self.top].sum(1)

        still_open, spent, gains, costs = self.open.repeat(WORLDS, 1), torch.zeros(WORLDS, 1), [], []
        chance = _chance_within(limits)
        for _ in range(steps):
            offered = still_open & affordable(self.costs, torch.tensor(math.inf if budget is None else budget), spent)
            made = offered.any(1)
            if not made.any():
                break
            merit = self._improvement(score, chance, ~still_open) * chance / self.costs.clamp_min(1e-30)
            rows = merit.masked_fill(~offered, -1).argmax(1)
            for learner in (score, *(each for each, _ in limits)):
                learner.run(rows, made)
            still_open[made, rows[made]] = False
            spent, chance = spent + (self.costs[rows] * made)[:, None], _chance_within(limits)
            decision = (self._above_floor(score.mean) * chance).topk(self.top).indices
            gains.append(REALISED * float((worth.gather(1, decision).sum(1) - today).mean()))
            costs.append(float(spent.mean()))
        return Played(worth.topk(self.top).values.sum(1) - today, _rising(gains), costs)

    def _above_floor(self, tempered: Tensor) -> Tensor:
        return (self.warp.inverse(tempered).clamp(*self.bounds).float() - self.floor).clamp_min(0)

    def _improvement(self, score: Learner, chance: Tensor | float, known: Tensor) -> Tensor:
        floor = float(self.warp(torch.tensor([[self.floor]])))
        bar = score.mean.where(known & (chance >= 0.5), floor).topk(self.top).values[:, -1:]
        z = ((score.mean - bar) / score.sd).clamp(-5, 1e4)
        return score.sd * (z * normal_cdf(z) + (-0.5 * z.square().clamp_max(100)).exp() / math.sqrt(2 * math.pi))


@dataclass(frozen=True)
class Treatments:
    """The choice among K treatments, which are the first designs of `belief`. The others can be run."""

    belief: Gaussian
    arms: int
    chosen: int
    costs: Tensor  # (R - K,)

    def play(self, budget: float | None, rng: torch.Generator) -> Played:
        """Plan the runs that tell most about the treatments still in question, and value each start of that plan.

        The runs move a treatment's mean by a Gaussian whose variance is the variance that they remove.
        """
        arms, cov, mean = self.arms, self.belief.cov.clone(), self.belief.mean[: self.arms]
        before, z = cov.diagonal()[:arms].clone(), normal(rng, 8 * WORLDS, arms).double()
        z = torch.cat([z, -z])
        truth = mean + z * before.sqrt()
        chance = torch.bincount(truth.argmax(1), minlength=arms) / len(z)
        in_question, still_open = chance * (1 - chance) + 1e-3, torch.ones_like(self.costs, dtype=torch.bool)
        gains, costs, spent = [], [], torch.zeros(())
        for _ in range(HORIZON if budget is None else MOST_RUNS):
            still_open &= affordable(self.costs, torch.tensor(math.inf if budget is None else budget), spent)
            if not still_open.any():
                break
            spread = cov.diagonal()[arms:] + self.belief.noise
            merit = in_question.double() @ cov[:arms, arms:].square() / spread / self.costs.clamp_min(1e-30)
            row = int(merit.masked_fill(~still_open, -1).argmax())
            cov -= torch.outer(cov[arms + row], cov[arms + row]) / spread[row]
            still_open[row], spent = False, spent + self.costs[row]
            later = mean + z * (before - cov.diagonal()[:arms]).clamp_min(0).sqrt()
            gains.append(float(later.amax(1).mean() - mean.max()))
            costs.append(float(spent))
        return Played(truth.amax(1) - truth[:, self.chosen], _rising(gains), costs)


def _chance_within(limits: list[tuple[Learner, Tensor]]) -> Tensor:
    chance = torch.ones(())
    for learner, (low, high) in limits:
        chance = chance * (
            normal_cdf((high - learner.mean) / learner.sd) - normal_cdf((low - learner.mean) / learner.sd)
        )
    return chance


def _rising(gains: list[float]) -> list[float]:
    """A run can be ignored, so it never lowers the expected gain. Where the worlds say so, that is their chance."""
    return torch.tensor([0.0, *gains]).cummax(0).values[1:].tolist()
