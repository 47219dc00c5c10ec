"""Which designs are open, and on what terms: costs, budgets, prices, restrictions and the stop action."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.layout import MAX_MAGNITUDE, Layout, Price
from bed_envs.core.state import Problem, State
from bed_envs.core.task import Brief, Task
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import uniform

_ROUNDING = 1 + 1e-6  # so that ten costs of 0.1 fit a budget of 1


def funded(task: Brief, state: State) -> State:
    """A first state with its costs, its budget and its rule. With no budget, it gets enough for the dearest plan."""
    layout = task.layout
    if state.budget_left.shape[1]:
        return state
    if not layout.costed:
        return reopened(task, state)
    costs = state.costs if state.costs.shape[1] else task.cost_of(state.candidates)
    costs = costs.float().where(state.action_mask | (state.runs() > 0), 0.0)
    if layout.budget is not None:
        budget = costs.new_full((len(state), 1), layout.budget)
    elif layout.continuous and layout.has_costs:  # the dearest point of a box is not known
        budget = costs.new_full((len(state), 1), MAX_MAGNITUDE / 2)
    else:
        dearest = costs.amax(1, keepdim=True) if costs.shape[1] else costs.new_ones(len(state), 1)
        budget = layout.horizon * dearest
    state = reopened(task, state.but(costs=costs, budget_left=budget))
    return within_budget(task, state, budget, torch.zeros_like(budget))


def price_of(layout: Layout, state: State) -> Tensor:
    """Each problem's price `(B, 1)`, which is 0 if the task has none."""
    if not isinstance(layout.price, tuple):
        return state.history_x.new_full((len(state), 1), layout.price or 0.0)
    if not state.price.shape[1]:
        raise BedError(f"This task's price varies within {layout.price}, and this problem has none. Give one price.")
    return state.price


def reopened(task: Brief, state: State) -> State:
    """The state with the pool's costs and open rows as its history makes them, before any budget."""
    if task.layout.continuous:
        return state
    if task.layout.shares_costs:
        untried, done = state.untried(), state.runs() > 0  # the other rows are absent, and stay so at a cost of 0
        state = state.but(costs=task.costs_after(done) * (untried | done), action_mask=untried)
    if task.layout.restricted:
        unused = (state.runs() == 0) | task.layout.repeats
        state = state.but(action_mask=unused & task.allowed(state, state.candidates))
    return state


def moved_on(task: Brief, told: State, budget: Tensor, spent: Tensor, goes_on: Tensor | None = None) -> State:
    """The state for the step after the one that gave `told`, which has ended unless it `goes_on (B,)`."""
    steps_left = (told.steps_left - 1).clamp_min(0)
    state = reopened(task, told.but(steps_left=steps_left if goes_on is None else steps_left * goes_on))
    return within_budget(task, state, budget, spent) if task.layout.costed else state


def cost_of_action(task: Brief, state: State, design: Tensor) -> Tensor:
    """The costs `(B,)` of rows `(B,)` or points `(B, D)`, which are 0 on a task without costs."""
    if not task.layout.costed:
        return state.history_x.new_zeros(len(state))
    chosen = design.unsqueeze(1)
    return (state.costs.gather(1, chosen) if design.dim() == 1 else task.cost_of(chosen)).squeeze(1)


def check_allowed(task: Brief, state: State) -> None:
    """Refuse a pool whose rule leaves nothing to do. With a price, it may leave only stop once there is a result."""
    if not task.layout.restricted or task.layout.continuous:
        return
    results = state.history_mask.sum(1)
    must_go_on = results == 0 if task.layout.can_stop else state.steps_left > 0
    for problem in (must_go_on & ~reopened(task, state).action_mask.any(1)).nonzero()[:1, 0].tolist():
        count = int(results[problem])
        raise BedError(
            f"The rule `allowed` of {task.env_id} allows no design for row {count} of the study, after {count} "
            "results. Let it allow one. To end a study early by a rule, give the task a price, which may be 0."
        )


def affordable(cost: Tensor, budget: Tensor, spent: Tensor) -> Tensor:
    """Whether `cost` can be added to what was `spent` of a `budget`."""
    return spent + cost <= budget * _ROUNDING


def within_budget(task: Brief, state: State, budget: Tensor, spent: Tensor) -> State:
    """The state after `spent (B, 1)` of `budget (B, 1)`: dearer rows are masked, and with none left it has ended."""
    layout, available = task.layout, state.action_mask
    if layout.budget is not None:  # the budget of the dearest plan never binds
        available = available & affordable(state.costs, budget, spent)
    if layout.continuous:
        goes_on = affordable(torch.full_like(spent, task.cheapest), budget, spent)[:, 0]
    else:
        goes_on = available.any(1)
    if layout.restricted and not (layout.continuous or layout.can_stop):
        goes_on = goes_on | ~state.action_mask.any(1)  # the rule is at fault, which `check_allowed` will say
    left = (budget - spent).clamp_min(0).float()
    return state.but(action_mask=available, budget_left=left, steps_left=state.steps_left * goes_on)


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
    """Refuse first states whose costs or rule make no sense. It waits for the host."""
    check_allowed(task, state)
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


def with_terms(task: Brief, price: Price = None, budget: float | None = None) -> None:
    """Give a new task a price or a budget, and check those that it has."""
    terms = {name: value for name, value in (("price", price), ("budget", budget)) if value is not None}
    task.layout = layout = replace(task.layout, **terms)  # type: ignore[arg-type]
    if layout.can_stop and not task.can_stop:
        raise BedError(f"{task.env_id} can't stop early, so it takes no price. Use budget= or horizon= instead.")
    if layout.budget is not None and layout.budget * _ROUNDING < task.cheapest:
        raise BedError(
            f"budget={layout.budget:g} is below the cheapest design, which costs {task.cheapest:g}. Raise the budget."
        )
    if layout.price_range and isinstance(task, Task):
        for name in ("sample", "sample_training", "cases"):
            setattr(task, name, partial(_with_prices, getattr(task, name), layout.price_range))


def _with_prices(draw: Callable[..., Problem], ends: tuple[float, float], *arguments: Any, **keywords: Any) -> Problem:
    """The problems that `draw` gives, each with a log-uniform price from the same generator."""
    state, truth = draw(*arguments, **keywords)
    if state.price.shape[1]:
        return Problem(state, truth)
    rng = next(each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Generator))
    log_price = uniform(rng, len(state), 1, low=math.log(ends[0]), high=math.log(ends[1]))
    return Problem(state.but(price=log_price.exp().clamp(*ends).to(state.history_x.device)), truth)
