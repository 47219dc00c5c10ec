"""Costs, budgets and the stop action."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError

_ROUNDING = 1 + 1e-6  # so that ten costs of 0.1 fit a budget of 1


def funded(task: Brief, state: State) -> State:
    """A first state with its costs and its budget. With no budget, it gets enough for the dearest plan."""
    layout = task.layout
    if not layout.costed or state.budget_left.shape[1]:
        return state
    costs = state.costs if state.costs.shape[1] else task.cost_of(state.candidates)
    costs = costs.float().where(state.action_mask | state.observed()[0], 0.0)
    if layout.budget is not None:
        budget = costs.new_full((len(state), 1), layout.budget)
    elif layout.continuous and layout.has_costs:  # the dearest point of a box is not known
        budget = costs.new_full((len(state), 1), MAX_MAGNITUDE / 2)
    else:
        dearest = costs.amax(1, keepdim=True) if costs.shape[1] else costs.new_ones(len(state), 1)
        budget = layout.horizon * dearest
    return within_budget(task, replace(state, costs=costs), budget, torch.zeros_like(budget))


def affordable(cost: Tensor, budget: Tensor, spent: Tensor) -> Tensor:
    """Whether `cost` can be added to what was `spent` of a `budget`."""
    return spent + cost <= budget * _ROUNDING


def within_budget(task: Brief, state: State, budget: Tensor, spent: Tensor) -> State:
    """The state after `spent (B, 1)` of `budget (B, 1)`: dearer rows are masked, and with none left it has ended."""
    available = state.action_mask & affordable(state.costs, budget, spent)
    in_a_box = available.shape[1] == 0
    goes_on = affordable(torch.full_like(spent, task.cheapest), budget, spent)[:, 0] if in_a_box else available.any(1)
    left = (budget - spent).clamp_min(0).float()
    return replace(state, action_mask=available, budget_left=left, steps_left=state.steps_left * goes_on)


def split_stop(action: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """Actions as rows `(B,)` or points `(B, D)`, and whether each is stop `(B,)`."""
    if action.dim() == 1:
        count = state.action_mask.shape[1]
        return action.clamp_max(count - 1), action == count
    dim = state.history_x.shape[2]
    return action[:, :dim], (action[:, dim:] > 0).any(1)


def or_stop(design: Tensor, goes_on: Tensor, state: State) -> Tensor:
    """The inverse of `split_stop`: the rows or points where `goes_on (B,)` holds, and stop elsewhere."""
    if design.dim() == 1:
        return design.where(goes_on, state.action_mask.shape[1])
    return torch.cat([design, torch.where(goes_on, -1.0, 1.0)[:, None].to(design)], 1)


def open_actions(state: State, can_stop: bool) -> Tensor:
    """The action mask, with a last place for stop if there is one: `(B, N)` or `(B, N + 1)`."""
    return pad(state.action_mask, (0, 1), value=True) if can_stop else state.action_mask


def check_costs(task: Brief, state: State) -> None:
    """Refuse first states whose costs make no sense. It waits for the host."""
    if not task.layout.costed:
        if state.costs.shape[1]:
            raise BedError(f"{task.env_id} gives costs, but its Layout lacks has_costs=True.")
        return
    state = funded(task, state)
    wrong = ~((state.costs >= 0) & (state.costs <= MAX_MAGNITUDE))
    for problem, row in wrong.nonzero()[:1].tolist():
        raise BedError(f"Design {row} costs {float(state.costs[problem, row])}. A cost must be a number of at least 0.")
    if task.layout.budget is not None and not state.steps_left.all():
        raise BedError(f"budget={task.layout.budget:g} is below the cheapest design of a problem. Raise the budget.")


def with_terms(task: Brief, price: float | None = None, budget: float | None = None) -> None:
    """Give a new task a price or a budget, and check those that it has."""
    terms = {name: value for name, value in (("price", price), ("budget", budget)) if value is not None}
    task.layout = layout = replace(task.layout, **terms)  # type: ignore[arg-type]
    if layout.can_stop and not task.can_stop:
        raise BedError(f"{task.env_id} can't stop early, so it takes no price. Use budget= or horizon= instead.")
    if layout.budget is not None and layout.budget * _ROUNDING < task.cheapest:
        raise BedError(
            f"budget={layout.budget:g} is below the cheapest design, which costs {task.cheapest:g}. Raise the budget."
        )
