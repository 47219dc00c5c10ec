"""What designs cost, and what the budget still covers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.charges import affordable
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.core.task import Brief


@dataclass(frozen=True)
class CostModel:
    """The costs and the budget of a pool. `CostModel.of(task)` picks this, `BoxCosts` or `NoCosts`.

    `actions` are P for each problem: rows `(B, P)` or points `(B, P, D)`, without stop. `budget (B, 1)` is each
    episode's whole budget, and `spent (B, 1)` is how much of it is gone.
    """

    task: Brief

    @staticmethod
    def of(task: Brief) -> "CostModel":
        """The cost model of any task, so that callers need not ask whether it counts costs."""
        if not task.layout.costed:
            return NoCosts(task)
        return BoxCosts(task) if task.layout.continuous else CostModel(task)

    def costs(self, state: State, actions: Tensor) -> Tensor:
        """The costs `(B, P)` of `actions`, as an agent sees them."""
        return self.task.cost_of(state.for_subject(actions)) if actions.dim() == 3 else state.costs.gather(1, actions)

    def spending(self, state: State, actions: Tensor) -> Tensor:
        """What `actions` add to an episode's `spent`, `(B, P)`, with all their digits."""
        if actions.dim() == 2 and self.task.row_costs is not None:
            return self.task.row_costs.to(actions.device)[actions]
        return self.costs(state, actions)

    def covers(self, costs: Tensor, budget: Tensor, spent: Tensor | float = 0.0) -> Tensor:
        """Whether the budget covers each of the `costs (B, P)`."""
        return affordable(costs, budget, spent)

    def budget_left(self, state: State) -> Tensor:
        """What each episode may still spend, `(B, 1)`, which is infinite if the task has no budget."""
        if self.task.layout.budget is None:
            return state.history_x.new_full((len(state), 1), math.inf)
        return state.budget_left

    def start(self, state: State) -> State:
        """A first state with its `costs` and its `budget_left` filled in."""
        costs = state.costs if state.costs.shape[1] else self.task.cost_of(state.candidates)
        is_real = state.action_mask | (state.runs() > 0)  # the other rows are padding
        costs = costs.float().where(is_real, 0.0)
        limit = self.task.layout.budget
        budget = self._ample_budget(costs) if limit is None else costs.new_full((len(state), 1), limit)
        return state.but(costs=costs, budget_left=budget)

    def within_budget(self, state: State, budget: Tensor, spent: Tensor) -> State:
        """Mask the rows that cost more than is left, and end the episodes that can afford nothing."""
        mask = state.action_mask
        if self.task.layout.budget is not None:
            mask = mask & affordable(state.costs, budget, spent)
        steps_left = state.steps_left * self._budget_lasts(state, mask, budget, spent)
        return state.but(action_mask=mask, budget_left=(budget - spent).clamp_min_(0).float(), steps_left=steps_left)

    def _ample_budget(self, costs: Tensor) -> Tensor:
        """A budget `(B, 1)` that never binds, for a task that has none: enough to run the dearest row at every step."""
        dearest = costs.amax(1, keepdim=True) if costs.shape[1] else costs.new_ones(len(costs), 1)
        return self.task.layout.horizon * dearest

    def _budget_lasts(self, state: State, affordable_rows: Tensor, budget: Tensor, spent: Tensor) -> Tensor:
        """Whether the budget lets each episode go on, `(B,)`: some open row is affordable."""
        lasts = affordable_rows.any(1)
        if self.task.layout.restricted:  # where the rule has closed every row, the budget is not what ends the episode
            return lasts | ~state.action_mask.any(1)
        return lasts


class BoxCosts(CostModel):
    """The costs and the budget of a box, whose points can't be listed."""

    def _ample_budget(self, costs: Tensor) -> Tensor:
        """Where points differ in cost the dearest is not known, so the budget is as large as an observation allows."""
        if self.task.layout.has_costs:
            return costs.new_full((len(costs), 1), MAX_MAGNITUDE / 2)
        return super()._ample_budget(costs)

    def _budget_lasts(self, state: State, affordable_rows: Tensor, budget: Tensor, spent: Tensor) -> Tensor:
        """It lasts while the task's cheapest design is affordable."""
        return affordable(torch.full_like(spent, self.task.cheapest), budget, spent)[:, 0]


class NoCosts(CostModel):
    """The cost model of a task with no costs, no price and no budget. Its states have no columns for them."""

    def costs(self, state: State, actions: Tensor) -> Tensor:
        """Ones, `(B, P)`."""
        return state.history_x.new_ones(actions.shape[:2])

    def spending(self, state: State, actions: Tensor) -> Tensor:
        """Zeros, `(B, P)`."""
        return state.history_x.new_zeros(actions.shape[:2])

    def covers(self, costs: Tensor, budget: Tensor, spent: Tensor | float = 0.0) -> Tensor:
        """True for all, `(B, P)`."""
        return torch.ones_like(costs, dtype=torch.bool)

    def start(self, state: State) -> State:
        """The same state."""
        return state

    def within_budget(self, state: State, budget: Tensor, spent: Tensor) -> State:
        """The same state."""
        return state
