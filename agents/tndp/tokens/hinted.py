"""A row's features from the planner's hints. They have no unit, and mean the same on every task."""

import torch
from torch import Tensor

from bed_agents.planning.hints import Hints, hints
from bed_envs.core.costs import price_of
from bed_envs.core.state import State
from bed_envs.core.task import Brief

FEATURES, SHORTLIST = 10, 12


def read(task: Brief, state: State, whole: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Rows `(B, P)`, their features `(B, P, F)`, and the anchor `(B, P, 4)`, whose logit is a simple rule's."""
    rows, gain, promise, mean, spread = hints(task, state) if whole else _of_a_shortlist(task, state)
    is_open, one = state.action_mask.gather(1, rows), torch.ones_like(gain)
    shift, scale = state.outcome_scale() if task.layout.unknown_scale else (0.0, 1.0)
    spread, costs = spread.maximum(1e-4 * scale * one), state.costs.gather(1, rows) if task.layout.costed else one
    dearest = state.costs.amax(1, keepdim=True).clamp_min(1e-30) if task.layout.costed else 1.0
    cost = (costs / dearest).clamp_min(1e-3)
    affords = state.budget_left / dearest + 1e-5 if task.layout.budget is not None else 0 * one + 0.5 + cost
    price = price_of(task.layout, state) * costs

    def behind(merit: Tensor) -> Tensor:
        """The log of a row's share of the best open row's merit, down to -4."""
        best = (merit * is_open).amax(1, keepdim=True).clamp_min(1e-30)
        return (merit / best).clamp(1e-30, 1).log().clamp_min(-4)

    features = [
        behind(gain) / 2,
        behind(promise) / 2,
        behind(promise / cost) / 2,
        (30 * gain / scale).asinh() / 2,
        (gain / price.clamp_min(1e-30)).clamp(0, 30).asinh() * (price > 0),
        ((mean - shift) / scale).asinh(),
        ((mean + 2 * spread - shift) / scale).asinh(),
        (spread / scale).log() / 2,
        cost.log(),
        affords.floor() - (affords - cost).floor(),  # 1 if the budget would cover one of the dearest rows fewer
    ]
    logit = behind(gain)
    if task.layout.has_costs and task.layout.budget:
        # The greedy rule is a trap here, since no single cheap result pays. So it starts by learning cheaply.
        logit = 4 * logit.lerp(behind(promise / cost**2), state.budget_left / task.layout.budget)
    return rows, torch.stack(features, 2).clamp(-8, 8).float(), torch.stack([mean, spread, logit, gain], 2).float()


def _of_a_shortlist(task: Brief, state: State) -> Hints:
    """Budgets end episodes far apart. On a CPU, those that have ended take a neighbour's hints, at no cost."""
    live = (state.steps_left > 0) | state.history_mask[:, -1:].any(1)
    if not live.is_cpu or live.all() or not live.any():
        return hints(task, state, SHORTLIST)
    return Hints(*(part[(live.cumsum(0) - 1).clamp_min(0)] for part in hints(task, state[live], SHORTLIST)))
