"""Rules that need no model."""

from typing import Any

import torch
from torch import Tensor

from bed_agents.core.agent import Agent, PoolAgent, best_row
from bed_agents.core.needs import POOL, TARGET, Need
from bed_agents.planning.boxes import allowed_points
from bed_envs.core.model import Mechanistic
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.support.seeding import uniform


class Random(Agent):
    """A uniform choice among the available rows, or in the box. It is random even when `deterministic` is set.

    On a model it follows the task's own distribution of points, so that the figures match the published ones.
    """

    def __init__(self, task: Brief) -> None:
        self.task = task

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """Rows `(B,)` or points `(B, D)`."""
        if self.task.layout.continuous:
            return self._points(state)
        return best_row(uniform(self.rng, *state.action_mask.shape).to(state.context.device), state)

    def _points(self, state: State) -> Tensor:
        """A point that the task forbids is drawn again, among those that it allows."""
        task, device = self.task, state.context.device
        if isinstance(task, Mechanistic):
            points = task.random_designs(len(state), self.rng).to(device)
        else:
            points = uniform(self.rng, len(state), task.layout.design_dim, low=-1).to(device)
        if not task.layout.restricted:
            return points
        others, allowed = allowed_points(task, state)
        again = (uniform(self.rng, *allowed.shape).to(device) + allowed).argmax(1, keepdim=True)
        return points.where(task.allowed(state, points[:, None]), take(others, again)[:, 0])


class Nearest(PoolAgent):
    """The row nearest to x*, taking the treatments in turn."""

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
    """Routes in the order in which their planners ranked them. Other agents are never shown that order."""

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
