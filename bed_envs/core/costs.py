"""Which designs are open, and on what terms: costs, budgets, prices, restrictions and the stop action."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.layout import MAX_MAGNITUDE, Layout, Price
from bed_envs.core.state import Problem, State, take
from bed_envs.core.task import Brief, Task
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import written
from bed_envs.support.seeding import sobol, uniform

_ROUNDING = 1 + 1e-6  # so that ten costs of 0.1 fit a budget of 1
_FEW_POINTS, _MANY_POINTS = 16, 1024  # of a box, on which a rule is tried first, and then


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
    """The state for the step after the one that gave `told`, which has ended unless it `goes_on (B,)`.

    Such an episode also ends when its rule allows nothing. A real study has no `goes_on`, and may be told more.
    """
    steps_left = (told.steps_left - 1).clamp_min(0)
    state = reopened(task, told.but(steps_left=steps_left if goes_on is None else steps_left * goes_on))
    if task.layout.restricted and goes_on is not None:
        is_open = rule_leaves_a_design(task, state) if task.layout.continuous else state.action_mask.any(1)
        state = state.but(steps_left=state.steps_left * is_open)
    return within_budget(task, state, budget, spent) if task.layout.costed else state


def cost_of_action(task: Brief, state: State, design: Tensor) -> Tensor:
    """The costs `(B,)` of rows `(B,)` or points `(B, D)`, which are 0 on a task without costs."""
    if not task.layout.costed:
        return state.history_x.new_zeros(len(state))
    return costs_of_actions(task, state, design.unsqueeze(1)).squeeze(1)


def costs_of_actions(task: Brief, state: State, designs: Tensor) -> Tensor:
    """The same for several, `(B, P)`, of rows `(B, P)` or points `(B, P, D)`."""
    if not task.layout.costed:
        return state.history_x.new_zeros(designs.shape[:2])
    if designs.dim() == 3:
        return task.cost_of(designs)
    return state.costs.gather(1, designs) if task.row_costs is None else task.row_costs.to(designs.device)[designs]


def rule_leaves_a_design(task: Brief, state: State) -> Tensor:
    """Whether the task's rule still allows something, `(B,)`. In a box, that is one of the `points_to_try`."""
    if not task.layout.restricted:
        return torch.ones_like(state.steps_left, dtype=torch.bool)
    if not task.layout.continuous:
        return reopened(task, state).action_mask.any(1)
    few = _spread(task.layout.design_dim)[:_FEW_POINTS].to(state.history_x.device)
    found = task.allowed(state, few.expand(len(state), -1, -1)).any(1)
    if len(rest := (~found).nonzero()[:, 0]):
        found = found.index_put((rest,), task.allowed(state[rest], points_to_try(state[rest])).any(1))
    return found


def points_to_try(state: State) -> Tensor:
    """Points `(B, P, D)` that a rule may allow: those that were run, even ones, and some near the last."""
    size, slots, dim = state.history_x.shape
    spread = _spread(dim).to(state.history_x.device)
    known = pad(state.history_x, (0, 0, 1, 0), value=-1.0)
    places = torch.arange(1, slots + 1, device=spread.device) * state.history_mask
    last = take(known, pad(places, (1, 0)).amax(1, keepdim=True))
    near = spread * torch.logspace(-5, 0, len(spread), dtype=spread.dtype, device=spread.device)[:, None]
    return torch.cat([known, spread.expand(size, -1, -1), (last + near).clamp(-1, 1)], 1)


@lru_cache(8)
@torch.inference_mode(False)
def _spread(dim: int) -> Tensor:
    """The box's lowest corner, its centre and its highest corner, and then even points, some of them on its faces."""
    marks = torch.tensor([[-1.0], [0.0], [1.0]], dtype=torch.float64, device="cpu").expand(-1, dim)
    return torch.cat([marks, (2.4 * sobol(_MANY_POINTS, dim) - 1.2).clamp(-1, 1)]).float()


def check_allowed(task: Brief, state: State) -> None:
    """Refuse an episode whose rule allows no first design. One that allows no later design ends there."""
    if task.layout.restricted and not (state.history_mask.any(1) | rule_leaves_a_design(task, state)).all():
        raise BedError(
            f"The rule `allowed` of {task.env_id} allows no design for row 0 of the study, so an episode can't start. "
            "Let it allow one when there are no results."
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
    if layout.restricted and not layout.continuous:
        goes_on = goes_on | ~state.action_mask.any(1)  # it is the rule that leaves nothing, which `moved_on` sees to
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
        raise BedError(
            f"budget={written(task.layout.budget)} is below the cheapest design of a problem. Raise the budget."
        )


def with_terms(task: Brief, price: Price = None, budget: float | None = None) -> None:
    """Give a new task a price or a budget, and check those that it has."""
    terms = {name: value for name, value in (("price", price), ("budget", budget)) if value is not None}
    task.layout = layout = replace(task.layout, **terms)  # type: ignore[arg-type]
    if layout.can_stop and not task.can_stop:
        raise BedError(f"{task.env_id} can't stop early, so it takes no price. Use budget= or horizon= instead.")
    if layout.budget is not None and layout.budget * _ROUNDING < task.cheapest:
        raise BedError(
            f"budget={written(layout.budget)} is below the cheapest design, which costs {written(task.cheapest, 6)}. "
            "Raise the budget."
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
