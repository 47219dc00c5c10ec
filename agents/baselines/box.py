"""The myopic rules in a box: a sweep of raw points, then gradient ascent from the best of them."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bed_agents.acquisition.ascent import ascend
from bed_agents.baselines.gp import EI, PI, UCB, Pointwise, Uncertainty
from bed_agents.core.agent import Agent
from bed_agents.core.needs import BOX, HAS_GP, Need
from bed_agents.core.registry import make_agent
from bed_envs.core.costs import affordable, or_stop, split_stop
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.support.seeding import sobol
from bed_envs.utilities.ranking import BestPoint

RAW_POINTS, STARTS, STEPS = 512, 4, 25

# Improvement is a gain in utility only if the utility decides by the best result, so the method itself is compared.
BEST_POINT = Need("the best point found as the decision", lambda task: type(task.utility).decide is BestPoint.decide)
FROM_BELIEF = Need(
    "a decision that rests on the GP's belief about some targets",
    lambda task: task.utility.needs_belief and not task.layout.ranks,
)


def raw_points(state: State) -> Tensor:
    """Points `(B, P, D)` to start from: a Sobol set that changes each step, and a cloud around the best results."""
    size, count, dim = state.history_x.shape
    points = (2 * sobol(RAW_POINTS, dim, seed=count) - 1).to(state.context.device)
    if not count:
        return points.expand(size, -1, -1)
    best = take(
        state.history_x, state.history_y.masked_fill(~state.history_mask, -torch.inf).topk(min(count, 4)).indices
    )
    cloud = points[:32] * torch.logspace(-2, -0.5, 32, device=points.device)[:, None]
    return torch.cat([points.expand(size, -1, -1), (best[:, :, None] + cloud).flatten(1, 2).clamp(-1, 1)], 1)


def maximise(rule: Callable[[Tensor], Tensor], state: State) -> Tensor:
    """The point `(B, D)` that maximises `rule: (B, P, D) -> (B, P)`."""
    points = raw_points(state)
    return ascend(rule, take(points, rule(points).topk(STARTS).indices), STEPS, 0.05)[0].float()


class InBox(Pointwise):
    """A pointwise rule, maximised over the box. As in the BINOCULARS paper, the GP is refitted at each step."""

    needs: tuple[Need, ...] = (BOX, HAS_GP)
    default_surrogate = "ard"

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best point, `(B, D)`."""
        return maximise(lambda x: self.pointwise(state, x), state)


class BoxEI(InBox, EI):
    """Expected improvement."""


class BoxUCB(InBox, UCB):
    """The upper confidence bound."""


class BoxPI(InBox, PI):
    """The probability of improvement."""


class BoxUncertainty(InBox, Uncertainty):
    """The largest predictive variance."""


class BoxEDUG(BoxEI):
    """`edug` when the decision is the best point found: its expected gain is then expected improvement."""

    needs = (BOX, HAS_GP, BEST_POINT)

    def __init__(self, task: Brief, surrogate: str | None = None) -> None:
        super().__init__(task, surrogate)
        self.task = task

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best point `(B, D)`; with a price, stop where its gain doesn't pay for it."""
        point, price = super().act(state), self.task.layout.price
        if price is None:
            return point
        gain, cost = self.pointwise(state, point[:, None]).exp(), self.task.cost_of(point[:, None])
        return or_stop(point, (gain > price * cost)[:, 0], state)


class SampledEDUG(Agent):
    """`edug` in a box for any other decision: the pool's rule, on points that are drawn anew for each step."""

    needs = (BOX, HAS_GP, FROM_BELIEF)
    rule = "edug"

    def __init__(self, task: Brief, **options: Any) -> None:
        pooled = copy(task)
        pooled.layout = replace(task.layout, n_candidates=RAW_POINTS, repeats=True)
        self.task, self.on_pool = task, make_agent(self.rule, pooled, **options)
        self.predictor = self.on_pool.predictor

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The point `(B, D)` that the pool's rule picks, or its stop."""
        points = raw_points(state).float()
        pool = replace(state, candidates=points, action_mask=torch.ones_like(points[..., 0], dtype=torch.bool))
        if self.task.layout.costed:
            costs = self.task.cost_of(points)
            pool = replace(pool, costs=costs, action_mask=affordable(costs, state.budget_left, torch.zeros_like(costs)))
        self.on_pool.reseed(self.rng)
        rows, stops = split_stop(self.on_pool.act(pool, deterministic), pool)
        point = take(points, rows[:, None])[:, 0]
        return or_stop(point, ~stops, state) if self.task.layout.can_stop else point


class SampledBinoculars(SampledEDUG):
    """`binoculars` likewise, so that batches are valued by the task's own utility."""

    rule = "binoculars"
