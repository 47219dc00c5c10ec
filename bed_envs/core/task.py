"""What an agent needs to know of a problem (`Brief`), and what a simulator needs besides (`Task`)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from bed_envs.core.default_plot import draw_outcomes
from bed_envs.core.layout import Layout
from bed_envs.core.probes import Probes
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.core.utility import Utility
from bed_envs.support.dtypes import hold_dtype
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import uniform

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Brief:
    """A design problem as its agents know it: its sizes, utility, predictor, costs and rule.

    It has no truth and can't be simulated, so a user's real study is one too. `Task` adds the simulation.
    """

    layout: Layout
    utility: Utility
    predictor: Predictor  # the default; it never sees what drew the problem
    env_id = "unregistered"
    options: Mapping[str, Any] = {}  # the keywords that built the task
    identity: Mapping[str, Any] = {}  # JSON that trained weights must match, such as an HPO space
    can_stop = True  # a decision can be made at any step, so the task takes a price
    cheapest = 1.0  # the least budget with which every problem can afford a design
    row_costs: Tensor | None = None  # (N,) in float64, if a pool's costs have digits that `State.costs` lacks

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        hold_dtype(cls)

    def cost_of(self, designs: Tensor) -> Tensor:
        """The costs `(B, P)` of `designs (B, P, D)`. A pool whose costs are not a function of it sets `State.costs`."""
        return torch.ones_like(designs[..., 0])

    def costs_after(self, done: Tensor) -> Tensor:
        """The pool's costs `(..., N)` once the rows `done (..., N)` have been run, if `layout.shares_costs`."""
        raise NotImplementedError

    def allowed(self, state: State, designs: Tensor) -> Tensor:
        """Which of `designs (B, P, D)` the history permits, `(B, P)`. Overriding it needs `layout.restricted`."""
        return torch.ones_like(designs[..., 0], dtype=torch.bool)

    def permits(self, state: State, designs: Tensor) -> Tensor:
        """Which of `designs (B, P, D)` the rule `allowed` lets the present subject have, `(B, P)`.

        While designs are pending, it must allow one both on the results so far, and with the pending designs added to
        the history at a result of 0. So a limit on runs counts them, and no unknown result opens a design.
        """
        designs, n_slots = state.for_subject(designs), state.pending_mask.shape[1]
        is_allowed = self.allowed(state, designs)
        if not n_slots:
            return is_allowed
        return is_allowed & self.allowed(state.with_pending_results(state.blank_results(n_slots)), designs)

    def typical_subjects(self, count: int) -> Tensor:
        """The covariates `(count, V)` of subjects who stand for all that may come, if `layout.covariate_dim`."""
        raise NotImplementedError

    def expected_harm(self, state: State, belief: Belief, designs: Tensor) -> Tensor:
        """The utility `(B, P)` that running `designs (B, P, D)` is expected to lose, if `layout.has_harm`."""
        return torch.zeros_like(designs[..., 0])

    def random_designs(self, size: int, rng: torch.Generator) -> Tensor:
        """The `random` agent's points `(size, D)` of the action box: uniform, unless a subclass says otherwise."""
        return uniform(rng, size, self.layout.design_dim, low=-1)

    def readable_points(self, points: Tensor) -> Tensor:
        """Points `(B, P, D or 2 D)` as the task's methods take them: by default, without the exact values."""
        dim = self.layout.n_columns
        return points if points.shape[2] == dim else points[..., :dim].float()


@runtime_checkable
class Adopts(Protocol):
    """A predictor that was made for one task, as a trained head is."""

    def adopt(self, task: Brief) -> Predictor:
        """The predictor, ready for `task`. It raises `BedError` if it was made for another."""


def predictor_for(task: Brief, predictor: Any) -> Predictor | None:
    """A user's choice of predictor, checked against the task and made ready for it. None stays None."""
    if predictor is not None and not callable(predictor):
        raise BedError(f"predictor must be a GP, a TNDP's .predictor or another Predictor, not {predictor!r}.")
    return predictor.adopt(task) if isinstance(predictor, Adopts) else predictor


class Task(Brief, ABC):
    """A distribution over design problems. A subclass sets `layout`, `utility` and `predictor`, and gives `sample`."""

    remake: Callable[..., Task]  # the same task with some options changed; the registry sets it
    groups: Sequence[str] = ()  # the names of the data sets that `Truth.group` counts
    well_specified = True  # false if the problems are drawn from another prior than the predictor's, on purpose
    n_cases: int | None = None  # the size of a fixed evaluation set, if the task has one
    is_costly = False  # simulating it calls a user's function, which may be a real experiment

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
        row = action.unsqueeze(1)
        if not self.layout.repeats:
            return state.with_rows(row, truth.outcomes)
        max_runs = truth.repeats.shape[2]
        earlier_runs = (state.history_row == row).sum(1, keepdim=True).clamp_max(max_runs - 1)
        result = truth.repeats.flatten(1).gather(1, earlier_runs.add(row, alpha=max_runs))
        return state.with_row_results(row, result, again=True)

    def harm(self, truth: Truth, designs: Tensor) -> Tensor:
        """The utility `(B, P)` that running `designs (B, P, D)` really loses, if `layout.has_harm`."""
        return torch.zeros_like(designs[..., 0])

    def with_parameters(self, problem: Problem, parameters: Any, rng: torch.Generator) -> Problem:
        """The same problems with another truth: `parameters` in the prior's own form, or a distribution of them."""
        raise BedError(f"{self.env_id} has no parameters to fix. A ModelTask, Trial-v0 and Diagnosis-v0 have.")

    def parameters(self, truth: Truth) -> dict[str, Tensor]:
        """The true parameters `(B, ...)` by name, as `with_parameters` fixes them, for a comparison's records."""
        return {}

    def metrics(self, decision: Tensor, state: State, truth: Truth) -> dict[str, Tensor]:
        """Further scores `(B,)` for `info` and comparisons."""
        return {}

    def report(self, decision: Tensor) -> Tensor:
        """The decision as `info` shows it."""
        return decision

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Draw the first problem of a batch: by default, outcomes against the first design column."""
        draw_outcomes(axes, self.layout, state, truth)

    def stand_in(self) -> Task:
        """The task to fingerprint in this one's place. By default it is this one.

        Where the problems come from a fit, which another machine or release may round or improve, the stand-in rests
        on the data instead.
        """
        return self

    def in_single_precision(self) -> Task:
        """The task as the earliest fingerprints knew it, with all its numbers in float32. It is not for playing."""
        return self

    def fingerprint_probes(self) -> Probes:
        """The measurements that the task's fingerprint is made of."""
        return Probes(self)
