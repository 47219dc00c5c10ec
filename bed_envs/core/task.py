"""What an agent needs to know of a problem (`Brief`), and what a simulator needs besides (`Task`)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bed_envs.core.layout import Layout
from bed_envs.core.protocols import Predictor
from bed_envs.core.sketch import draw_outcomes
from bed_envs.core.state import Problem, State, Truth, take
from bed_envs.core.utility import Utility

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Brief:
    """A design problem as its agents know it. It has no truth, so a user's real study is one too."""

    layout: Layout
    utility: Utility
    predictor: Predictor  # the default; it never sees what drew the problem
    env_id = "unregistered"
    options: Mapping[str, Any] = {}  # the keywords that built the task
    identity: Mapping[str, Any] = {}  # JSON that trained weights must match, such as an HPO space
    can_stop = True  # a decision can be made at any step, so the task takes a price
    cheapest = 1.0  # the least budget with which every problem can afford a design

    def cost_of(self, designs: Tensor) -> Tensor:
        """The costs `(B, P)` of `designs (B, P, D)`. A pool whose costs are not a function of it sets `State.costs`."""
        return torch.ones_like(designs[..., 0])


class Task(Brief, ABC):
    """A distribution over design problems. A subclass sets `layout`, `utility` and `predictor`, and gives `sample`."""

    remake: Callable[..., Task]  # the same task with some options changed; the registry sets it
    groups: Sequence[str] = ()  # the names of the data sets that `Truth.group` counts
    n_cases: int | None = None  # the size of a fixed evaluation set, if the task has one

    @abstractmethod
    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw `size` problems on the generator's device."""

    def sample_training(self, size: int, rng: torch.Generator, pool: int | None) -> Problem:
        """Draw pool problems to learn from. A task may cut the pool to about `pool` rows, and may augment."""
        return self.sample(size, rng)

    def cases(self, start: int, size: int, rng: torch.Generator) -> Problem:
        """Evaluation problems `start` to `start + size`. Measured tasks visit their data sets in turn."""
        return self.sample(size, rng)

    def validation(self) -> Task:
        """The task on which to choose among models: this one, unless it has held-out data."""
        return self

    def observe(self, state: State, truth: Truth, action: Tensor) -> State:
        """Run the experiments `action (B,)`, and return the state with their results."""
        row = action[:, None]
        if not self.layout.repeats:
            return state.with_rows(row, truth.outcomes)
        earlier = (state.history_row == row).sum(1, keepdim=True).clamp_max(truth.repeats.shape[2] - 1)
        result = take(truth.repeats, row)[:, 0].gather(1, earlier)
        return state.with_rows(row, result.expand_as(state.action_mask), again=True)

    def metrics(self, decision: Tensor, state: State, truth: Truth) -> dict[str, Tensor]:
        """Further scores `(B,)` for `info` and comparisons."""
        return {}

    def report(self, decision: Tensor) -> Tensor:
        """The decision as `info` shows it."""
        return decision

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Draw the first problem of a batch: by default, outcomes against the first design column."""
        draw_outcomes(axes, self.layout, state, truth)
