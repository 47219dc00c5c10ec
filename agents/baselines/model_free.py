"""Rules that need no model."""

from typing import Any

import torch
from torch import Tensor

from bed_agents.core.agent import Agent, PoolAgent
from bed_agents.core.needs import POOL, TARGET, Need
from bed_envs.core.batch import take
from bed_envs.core.box_points import N_EVEN_POINTS, points_to_try
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.seeding import uniform


class Random(Agent):
    """`random`: a uniform choice among the open rows, or in the box. It is random even when `deterministic` is set.

    On a model it follows the task's own distribution of points, so that the figures match the published ones.
    """

    reads_pending = True  # in the mask, which is all that it reads

    def __init__(self, task: Brief) -> None:
        self.task = task

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """Rows `(B,)` or points `(B, D)`. A point that the task forbids is drawn again, among those that it allows."""
        task, layout = self.task, self.task.layout
        actions = layout.actions.random(task, state, self.rng)
        if not (layout.continuous and layout.restricted):
            return actions
        substitutes = points_to_try(state)
        is_allowed = task.permits(state, substitutes)
        priorities = uniform(self.rng, *is_allowed.shape).to(actions.device) + is_allowed
        priorities[:, :N_EVEN_POINTS] += is_allowed[:, :N_EVEN_POINTS]  # the rest crowd around the last design
        substitute = take(substitutes, priorities.argmax(1, keepdim=True))[:, 0]
        return actions.where(task.permits(state, actions[:, None]), substitute)


class Nearest(PoolAgent):
    """`nearest`: the row nearest to the target x*, taking the treatments in turn."""

    needs = (POOL, TARGET)

    def __init__(self, task: Brief) -> None:
        self.layout = task.layout

    def score(self, state: State) -> Tensor:
        """Closeness from 0 to 1, plus 1 for the treatment whose turn it is, `(B, N)`."""
        width, n_arms = self.layout.context_dim, self.layout.n_arms
        closeness = 1 / (1 + (state.candidates[..., :width] - state.context[:, None]).double().norm(dim=2))
        if not n_arms:
            return closeness
        turn = (state.history_mask.sum(1) - self.layout.n_initial) % n_arms
        return closeness + (state.candidates[..., width:].argmax(2) == turn[:, None])


def _has_order(task: Any) -> bool:
    return hasattr(task, "pools") and all(len(pool.rank) for pool in task.pools)


class PlannerOrder(PoolAgent):
    """`planner`: synthesis routes in the order in which their planners ranked them. No other agent sees that order."""

    needs = (Need("routes with a planner's order", _has_order),)

    def __init__(self, task: Any) -> None:
        self.ranks = {(pool.context.tobytes(), pool.x[0].tobytes()): pool.rank for pool in task.pools}

    def score(self, state: State) -> Tensor:
        """Minus each route's rank, `(B, N)`."""
        scores = torch.zeros_like(state.candidates[..., 0])
        for row, context, routes in zip(scores, state.context.cpu(), state.candidates.cpu(), strict=True):
            rank = self.ranks[context.numpy().tobytes(), routes[0].numpy().tobytes()]
            row[: len(rank)] = -torch.from_numpy(rank)
        return scores
