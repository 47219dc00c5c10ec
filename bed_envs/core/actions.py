"""A task's action space: the rows of a pool, or the points of a box. With a price, stopping is an action too.

`layout.actions` is one of the two classes here, so that code which serves both need not ask which it has.
One action for each problem is rows `(B,)` or points `(B, D)`, and P for each are `(B, P)` or `(B, P, D)`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.batch import take
from bed_envs.core.state import State
from bed_envs.support.seeding import uniform

if TYPE_CHECKING:
    from bed_envs.core.task import Brief


@dataclass(frozen=True)
class ActionSpace(ABC):
    """What actions look like, and how they become designs. A pool's size is read from each state, so it may vary.

    Attributes:
        size: the number of actions in a pool, or of coordinates in a box. Stop counts as one.
        can_stop: whether there is a stop action.
        reusable: whether a design can be run again.
    """

    size: int
    can_stop: bool
    reusable: bool

    @property
    @abstractmethod
    def description(self) -> str:
        """What an action must be, for error messages."""

    @abstractmethod
    def select(self, rows: Tensor, designs: Tensor) -> Tensor:
        """The actions for designs that are known both as pool `rows (...)` and as `designs (..., D)`."""

    @staticmethod
    @abstractmethod
    def designs(state: State, actions: Tensor) -> Tensor:
        """The designs `(B, P, D)` that P `actions` of each problem run, with any covariates of the present subject."""

    @staticmethod
    @abstractmethod
    def differ(first: Tensor, second: Tensor) -> Tensor:
        """Whether two sets of actions differ, place by place, `(B, P)`. Either set may have P = 1."""

    @staticmethod
    @abstractmethod
    def random(task: Brief, state: State, rng: torch.Generator) -> Tensor:
        """One random action for each problem, never stop: an open row, or one of the task's `random_designs`."""

    @abstractmethod
    def record(self, state: State, actions: Tensor, results: Tensor) -> State:
        """The state with the `results (B, P, ...)` of P `actions` appended to its history."""

    @abstractmethod
    def or_stop(self, action: Tensor, goes_on: Tensor, state: State) -> Tensor:
        """`action` where `goes_on (B,)` holds, and stop elsewhere. With no stop action it is just `action`."""

    @staticmethod
    @abstractmethod
    def split_stop(action: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """The inverse of `or_stop`: a valid row or point for each problem, and which problems stop `(B,)`."""

    def mask(self, state: State) -> Tensor:
        """Which actions are open: `state.action_mask (B, N)`, with one more place for stop if there is one."""
        return pad(state.action_mask, (0, 1), value=True) if self.can_stop else state.action_mask


class PoolActions(ActionSpace):
    """An action is the number of a row among N candidates, and N is stop."""

    @property
    def description(self) -> str:
        """What an action must be, for error messages."""
        n_rows = self.size - self.can_stop
        stop = f", or {n_rows} to stop" if self.can_stop else ""
        return f"one row of the pool, from 0 to {n_rows - 1}{stop}"

    def select(self, rows: Tensor, designs: Tensor) -> Tensor:
        """The rows."""
        return rows

    @staticmethod
    def designs(state: State, actions: Tensor) -> Tensor:
        """The candidates `(B, P, D)` in the rows `actions (B, P)`."""
        return take(state.candidates, actions)

    @staticmethod
    def differ(first: Tensor, second: Tensor) -> Tensor:
        """Whether the rows differ, `(B, P)`."""
        return first != second

    @staticmethod
    def random(task: Brief, state: State, rng: torch.Generator) -> Tensor:
        """A uniform choice `(B,)` among the open rows, and row 0 if there is none."""
        scores = uniform(rng, *state.action_mask.shape).to(state.action_mask.device)
        return scores.masked_fill(~state.action_mask, -torch.inf).argmax(1)

    def record(self, state: State, actions: Tensor, results: Tensor) -> State:
        """Append the results of the rows `actions (B, P)`, which are then used up unless they are `reusable`."""
        return state.with_row_results(actions, results, self.reusable)

    def or_stop(self, action: Tensor, goes_on: Tensor, state: State) -> Tensor:
        """The rows `(B,)` where `goes_on (B,)` holds, and N elsewhere."""
        return action.where(goes_on, state.action_mask.shape[1]) if self.can_stop else action

    @staticmethod
    def split_stop(action: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """The rows `(B,)`, with the last row in the place of stop, and which problems stop `(B,)`."""
        n_rows = state.action_mask.shape[1]
        return action.clamp_max(n_rows - 1), action == n_rows


class BoxActions(ActionSpace):
    """An action is a point of [-1, 1]^D, and an extra last coordinate above 0 is stop."""

    @property
    def description(self) -> str:
        """What an action must be, for error messages."""
        stop = " (the last means stop if above 0)" if self.can_stop else ""
        return f"{self.size} numbers from -1 to 1{stop}"

    def select(self, rows: Tensor, designs: Tensor) -> Tensor:
        """The designs, without any covariates."""
        return designs[..., : self.size - self.can_stop]

    @staticmethod
    def designs(state: State, actions: Tensor) -> Tensor:
        """The points themselves."""
        return state.for_subject(actions)

    @staticmethod
    def differ(first: Tensor, second: Tensor) -> Tensor:
        """Whether the points differ in any coordinate, `(B, P)`."""
        return (first != second).any(2)

    @staticmethod
    def random(task: Brief, state: State, rng: torch.Generator) -> Tensor:
        """Points `(B, D)` from the task's `random_designs`. Its rule `allowed` may forbid them."""
        return task.random_designs(len(state), rng).to(state.history_x.device)

    def record(self, state: State, actions: Tensor, results: Tensor) -> State:
        """Append the results of the points `actions (B, P, D)`."""
        return state.with_results(state.for_subject(actions), results)

    def or_stop(self, action: Tensor, goes_on: Tensor, state: State) -> Tensor:
        """The points with a last coordinate, `(B, D + 1)`, which is -1 where `goes_on (B,)` holds and 1 elsewhere."""
        if not self.can_stop:
            return action
        stop_coordinate = torch.where(goes_on, -1.0, 1.0)[:, None].to(action)
        return torch.cat([action, stop_coordinate], 1)

    @staticmethod
    def split_stop(action: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """The points `(B, D)` without any stop coordinate, and which problems stop `(B,)`."""
        dim = state.design_dim
        return action[:, :dim], (action[:, dim:] > 0).any(1)
