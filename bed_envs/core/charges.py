"""What experiments are charged, in units of utility: the price of their cost, and their harm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from bed_envs.core.layout import Layout, Price
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.core.task import Brief, Task
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number
from bed_envs.support.seeding import uniform

Costs = TypeVar("Costs")  # a tensor, or an array on the fast path
BUDGET_ROUNDING = 1 + 1e-6  # so that ten costs of 0.1 fit a budget of 1


@dataclass(frozen=True)
class Charges:
    """What a task takes off the reward. Every method answers on every task, so callers need not ask what it charges."""

    task: Brief

    def priced(self, state: State, cost: Tensor) -> Tensor:
        """Price x `cost (B,)`, in units of utility. A fixed price keeps its double precision."""
        price = self.task.layout.price
        return cost * (price_of(self.task.layout, state)[:, 0] if isinstance(price, tuple) else price or 0.0)

    def expected_harm(self, before: State, belief: Belief, after: State) -> Tensor | None:
        """The harm `(B,)` that the step from `before` to `after` was expected to do; None on a harmless task."""
        if not self.task.layout.has_harm:
            return None
        return self.task.expected_harm(before, belief, self._last_design(after))[:, 0] * after.history_mask[:, -1]

    def true_harm(self, truth: Truth, after: State) -> Tensor | None:
        """The harm `(B,)` that the step which led to `after` really did; None on a harmless task."""
        if not self.task.layout.has_harm:
            return None
        assert isinstance(self.task, Task)
        return self.task.harm(truth, self._last_design(after))[:, 0] * after.history_mask[:, -1]

    def _last_design(self, state: State) -> Tensor:
        """The last slot's design `(B, 1, D)`. A masked slot's zeros may be no row of a pool, so row 0 stands in."""
        if not state.candidates.shape[1]:
            return self.task.readable_points(state.for_subject(state.exact_history()[0][:, -1:]))
        return state.history_x[:, -1:].where(state.history_mask[:, -1:, None], state.candidates[:, :1])


def price_of(layout: Layout, state: State) -> Tensor:
    """Each problem's price `(B, 1)`, which is 0 if the task has none."""
    if not isinstance(layout.price, tuple):
        return state.history_x.new_full((len(state), 1), layout.price or 0.0)
    if not state.price.shape[1]:
        raise BedError(f"This task's price varies within {layout.price}, and this problem has none. Give one price.")
    return state.price


def affordable(cost: Costs, budget: Any, spent: Any = 0.0) -> Costs:
    """Whether `cost` can be added to what was `spent` of a `budget`, allowing for rounding."""
    return spent + cost <= budget * BUDGET_ROUNDING


def set_price_and_budget(task: Brief, price: Price = None, budget: float | None = None) -> None:
    """Give a new task a price or a budget, and check those that it has."""
    given: dict[str, Any] = {name: value for name, value in (("price", price), ("budget", budget)) if value is not None}
    task.layout = layout = replace(task.layout, **given)
    if layout.can_stop and not task.can_stop:
        raise BedError(f"{task.env_id} can't stop early, so it takes no price. Use budget= or horizon= instead.")
    if layout.budget is not None and layout.budget * BUDGET_ROUNDING < task.cheapest:
        raise BedError(
            f"budget={format_number(layout.budget)} is below the cheapest design, "
            f"which costs {format_number(task.cheapest, 6)}. "
            "Raise the budget."
        )
    if layout.price_range and isinstance(task, Task):
        for name in ("sample", "sample_training", "cases"):
            setattr(task, name, partial(_with_prices, getattr(task, name), layout.price_range))


def _with_prices(
    draw: Callable[..., Problem], price_range: tuple[float, float], *arguments: Any, **keywords: Any
) -> Problem:
    """The problems that `draw` gives, each with a log-uniform price from the same generator."""
    state, truth = draw(*arguments, **keywords)
    if state.price.shape[1]:
        return Problem(state, truth)
    rng = next(each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Generator))
    low, high = price_range
    prices = uniform(rng, len(state), 1, low=math.log(low), high=math.log(high)).exp().clamp(low, high)
    return Problem(state.but(price=prices.to(state.history_x.device)), truth)
