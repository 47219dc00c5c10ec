"""Which designs are open, and when an episode ends: the horizon, the budget, and the task's rule `allowed`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.box_points import few_points, points_to_try
from bed_envs.core.costs import CostModel
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number


@dataclass(frozen=True)
class Constraints(ABC):
    """Keeps a state's `action_mask`, `costs`, `budget_left` and `steps_left` true. `Constraints.of(task)` makes one."""

    task: Brief
    cost_model: CostModel

    @staticmethod
    def of(task: Brief) -> "Constraints":
        """The constraints of a task, be its designs a pool or a box."""
        kind = BoxConstraints if task.layout.continuous else PoolConstraints
        return kind(task, CostModel.of(task))

    def start(self, state: State) -> State:
        """A task's first state with its costs, its budget and its rule applied. One that has a budget is left alone."""
        if state.budget_left.shape[1]:
            return state
        state = self.cost_model.start(state)
        if not state.pending_mask.shape[1]:
            state = state.with_pending_slots(self.task.layout.delay)
        return self.applied(state, state.budget_left, spent=torch.zeros_like(state.budget_left))

    def applied(self, state: State, budget: Tensor, spent: Tensor) -> State:
        """The state with the costs and the open designs that its history, its subject and the `spent` lead to."""
        return self.cost_model.within_budget(self._refreshed(state), budget, spent)

    def after_step(self, state: State, budget: Tensor, spent: Tensor, goes_on: Tensor | None = None) -> State:
        """Count a step whose result `state` already holds, and close what is no longer open.

        Args:
            budget: each episode's whole budget, `(B, 1)`.
            spent: how much of it is gone, this step included, `(B, 1)`.
            goes_on: which episodes `(B,)` have not stopped. These also end when the rule allows nothing. A real study
                gives None, since it may be told of designs that the rule forbids.
        """
        steps_left = (state.steps_left - 1).clamp_min_(0)
        state = self._refreshed(state.but(steps_left=steps_left if goes_on is None else steps_left * goes_on))
        if goes_on is not None and self.task.layout.restricted:
            state = state.but(steps_left=state.steps_left * self.any_open(state))
        return self.cost_model.within_budget(state, budget, spent)

    @abstractmethod
    def is_open(self, state: State, actions: Tensor) -> Tensor:
        """Which rows `(B, P)` or points `(B, P, D)` can be run now, `(B, P)`: allowed, affordable and not used up."""

    @abstractmethod
    def any_open(self, state: State) -> Tensor:
        """Whether each problem has a design left to run, `(B,)`. The horizon plays no part."""

    def check_allowed(self, state: State) -> None:
        """Refuse first states in which the rule allows no design. An episode whose rule closes later ends there."""
        if not self.task.layout.restricted:
            return
        if not (state.history_mask.any(1) | self.any_open(self._refreshed(state))).all():
            raise BedError(
                f"The rule `allowed` of {self.task.env_id} allows no design for row 0 of the study, so an episode "
                "can't start. Let it allow one when there are no results."
            )

    def check_costs(self, state: State) -> None:
        """Refuse first states whose costs make no sense. On a GPU it waits for the device."""
        if not self.task.layout.costed:
            if state.costs.shape[1]:
                raise BedError(f"{self.task.env_id} gives costs, but its Layout lacks has_costs=True.")
            return
        state, budget = self.start(state), self.task.layout.budget
        is_valid = (state.costs >= 0) & (state.costs <= MAX_MAGNITUDE)
        if not is_valid.all():
            problem, row = (~is_valid).nonzero()[0].tolist()
            cost = float(state.costs[problem, row])
            raise BedError(f"Design {row} costs {cost}. A cost must be a number of at least 0.")
        if budget is not None and not state.steps_left.all():
            raise BedError(
                f"budget={format_number(budget)} is below the cheapest design of a problem. Raise the budget."
            )

    def _refreshed(self, state: State) -> State:
        """The state with the costs and the open rows that its history leads to, before the budget is applied."""
        return state


class PoolConstraints(Constraints):
    """The constraints on the rows of a pool, which all end up in `State.action_mask`."""

    def is_open(self, state: State, actions: Tensor) -> Tensor:
        """The action mask at the rows `actions (B, P)`."""
        return state.action_mask.gather(1, actions)

    def any_open(self, state: State) -> Tensor:
        """Whether any row is unmasked, `(B,)`."""
        return state.action_mask.any(1)

    def _refreshed(self, state: State) -> State:
        """Set the costs that depend on earlier rows or on the subject, and mask the rows that the rule forbids."""
        task, layout = self.task, self.task.layout
        if layout.shares_costs:
            untried, done = state.untried(), state.started() > 0  # the other rows are absent, and keep a cost of 0
            is_open = untried & (~done | layout.actions.reusable)
            state = state.but(costs=task.costs_after(done) * (untried | done), action_mask=is_open)
        if layout.covariate_dim and layout.has_costs:
            state = state.but(costs=task.cost_of(state.candidates).float())
        if layout.restricted or layout.covariate_dim:
            unused = (state.started() == 0) | layout.actions.reusable
            state = state.but(action_mask=unused & task.permits(state, state.candidates))
        return state


class BoxConstraints(Constraints):
    """The constraints on the points of a box. No mask can hold them, so each point is checked when it is proposed."""

    def is_open(self, state: State, actions: Tensor) -> Tensor:
        """Which points `actions (B, P, D)` the rule allows and the budget covers, `(B, P)`."""
        costs = self.cost_model.costs(state, actions).double()
        return self.task.permits(state, actions) & self.cost_model.covers(costs, state.budget_left)

    def any_open(self, state: State) -> Tensor:
        """Whether the rule allows one of the `points_to_try`, `(B,)`. A few of those usually settle it."""
        found = self.task.permits(state, few_points(state)).any(1)
        unsettled = (~found).nonzero()[:, 0]
        if not len(unsettled):
            return found
        rest = state[unsettled]
        return found.index_put((unsettled,), self.task.permits(rest, points_to_try(rest)).any(1))
