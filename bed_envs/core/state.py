"""What an agent may know (`State`), what it may not (`Truth`), and what it concludes (`Belief`).

In the notation of Huang et al. (2024), a `State` holds the history h_{1:t} of designs and outcomes, and the designs
that can be queried. A `Belief` is the predictive distribution p(y | h_{1:t}) of the outcomes that the decision needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.batch import Batch, mean_and_deviation, take
from bed_envs.core.rounding import is_narrow

if TYPE_CHECKING:
    from bed_envs.core.layout import Layout

_EMPTY: Any = None  # the default of a field that most tasks don't use; it becomes a tensor with no columns
_PENDING = ("pending_x", "pending_row", "pending_mask")
_OPTIONAL = ("costs", "budget_left", "price", "exact_x", "exact_y", "covariates", *_PENDING)


@dataclass(frozen=True)
class State(Batch):
    """All that an agent may know of a batch of problems: the history, the candidates, the context and what is left.

    The history grows by one slot a step, so that all problems keep one shape. Where a step gave no result, as when a
    used row is picked again, the slot is masked and holds zeros. A state is never changed: its methods return another.

    Attributes:
        history_x: the designs that were run, `(B, C, D)`. With covariates, each is followed by its subject's V.
        history_y: their results, `(B, C)`; or `(B, C, R)` if a result is several numbers.
        history_mask: which slots hold a result, `(B, C)`.
        history_row: each result's row in the pool, or -1, `(B, C)`.
        candidates: the pool of designs, `(B, N, D)`, each followed by any `covariates`. A box has none.
        action_mask: which rows of the pool can be queried now, `(B, N)`.
        context: what else is known of the problem, such as the patient x* to decide for, `(B, G)`.
        steps_left: how many more experiments may be run, `(B,)`. It is 0 once the episode has ended.
        costs: what each row costs, `(B, N)`, if the task counts costs.
        budget_left: what may still be spent, `(B, 1)`, if the task counts costs.
        price: the utility of one unit of cost, `(B, 1)`, if each problem has its own.
        exact_x: the points of a box in the user's units and in float64, `(B, C, D)`, once a user has given one so.
            It is NaN for the others.
        exact_y: the results in float64, `(B, C, R)`, if they have digits that float32 lacks.
        covariates: those of the subject who gets the next design, `(B, V)`, if the task has subjects.
        pending_x: the designs that were run and have no result yet, `(B, Q, D)`, oldest first.
        pending_row: their rows in the pool, or -1, `(B, Q)`.
        pending_mask: which of those slots hold a design, `(B, Q)`.
    """

    history_x: Tensor
    history_y: Tensor
    history_mask: Tensor
    history_row: Tensor
    candidates: Tensor
    action_mask: Tensor
    context: Tensor
    steps_left: Tensor
    costs: Tensor = _EMPTY
    budget_left: Tensor = _EMPTY
    price: Tensor = _EMPTY
    exact_x: Tensor = _EMPTY
    exact_y: Tensor = _EMPTY
    covariates: Tensor = _EMPTY
    pending_x: Tensor = _EMPTY
    pending_row: Tensor = _EMPTY
    pending_mask: Tensor = _EMPTY

    def __post_init__(self) -> None:
        absent = self.history_x.new_empty(self.history_x.shape[0], 0)
        vars(self).update({name: absent for name in _OPTIONAL if vars(self)[name] is None})

    @classmethod
    def start(
        cls,
        candidates: Tensor,
        horizon: int,
        *,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        costs: Tensor = _EMPTY,
        result_shape: Sequence[int] = (),
    ) -> State:
        """A state with no results, over `candidates (B, N, D)`, of which `mask (B, N)` marks those that are real."""
        size, n_rows, dim = candidates.shape
        zeros = candidates.new_zeros
        return cls(
            history_x=zeros(size, 0, dim),
            history_y=zeros(size, 0, *result_shape),
            history_mask=zeros(size, 0, dtype=torch.bool),
            history_row=zeros(size, 0, dtype=torch.long),
            candidates=candidates,
            action_mask=candidates.new_ones(size, n_rows, dtype=torch.bool) if mask is None else mask,
            context=zeros(size, 0) if context is None else context,
            steps_left=zeros(size, dtype=torch.long) + horizon,
            costs=costs,
        )

    # Adding results to the history.

    def with_results(self, x: Tensor, y: Tensor, mask: Tensor | None = None, rows: Tensor | None = None) -> State:
        """The state with P more slots of history.

        Args:
            x: the designs, `(B, P, D)`. Points of a box may be `(B, P, 2 D)`: each action, and then the design's exact
                value in the user's units, which goes to `exact_x`.
            y: their results, `(B, P)` or `(B, P, R)`.
            mask: which of them count, `(B, P)`; by default all.
            rows: their rows in the pool, `(B, P)`, if they have any.
        """
        mask = y.new_ones(y.shape[:2], dtype=torch.bool) if mask is None else mask
        rows = torch.full_like(mask, -1, dtype=torch.long) if rows is None else rows.where(mask, -1)
        column_mask = mask.unsqueeze(2)
        dim = self.history_x.shape[2]
        exact = {}
        if x.shape[2] > dim or self.exact_x.dim() == 3:
            exact["exact_x"] = self._extended_exact_x(x)
            x = x[..., :dim].float()
        if self.exact_y.dim() == 3:
            exact["exact_y"] = torch.cat([self.exact_y, torch.atleast_3d(y) * column_mask], 1)
            y = y.float()
        return self.but(
            history_x=torch.cat([self.history_x, x * column_mask], 1),
            history_y=torch.cat([self.history_y, y * (column_mask if y.dim() == 3 else mask)], 1),
            history_mask=torch.cat([self.history_mask, mask], 1),
            history_row=torch.cat([self.history_row, rows], 1),
            **exact,
        )

    def with_row_results(self, rows: Tensor, y: Tensor, again: bool = False) -> State:
        """The state with the results `y (B, P, ...)` of distinct pool `rows (B, P)`. A masked row gives no result.

        The rows are then masked, unless they may be run `again`.
        """
        state = self.with_results(take(self.candidates, rows), y, self.action_mask.gather(1, rows), rows)
        return state if again else state.but(action_mask=self.action_mask.scatter(1, rows, False))

    def with_rows(self, rows: Tensor, outcomes: Tensor, again: bool = False) -> State:
        """`with_row_results`, with the results looked up in the `outcomes (B, N, ...)` of the whole pool."""
        return self.with_row_results(rows, take(outcomes, rows), again)

    # Subjects.

    @property
    def design_dim(self) -> int:
        """D, the columns of a design that the agent chooses. Any covariates follow them."""
        return self.history_x.shape[2] - self.covariates.shape[1]

    def with_subject(self, covariates: Tensor) -> State:
        """The state in which the next design is for a subject with these `covariates (B, V)`."""
        state = self.but(covariates=covariates)
        return state.but(candidates=state.for_subject(self.candidates))

    def for_subject(self, designs: Tensor) -> Tensor:
        """`designs (B, P, D)` followed by the present subject's covariates, in the place of any that they have.

        Those that carry their exact values, as in `with_results`, are complete already.
        """
        if not self.covariates.shape[1] or designs.shape[2] > self.history_x.shape[2]:
            return designs
        covariates = self.covariates[:, None].expand(-1, designs.shape[1], -1)
        return torch.cat([designs[..., : self.design_dim], covariates.to(designs)], 2)

    # Pending designs. The three fields have no columns while there are no slots.

    def n_pending(self) -> Tensor:
        """How many designs wait for their results, `(B,)`."""
        return self.pending_mask.count_nonzero(1)

    def pending_runs(self) -> Tensor:
        """How many pending designs each pool row has, `(B, N)`."""
        return self._sum_by_row(self.pending_mask.long(), self.pending_row.long())

    def with_last_pending(self) -> State:
        """The state in which the history's last slot has moved to the end of the pending ones, without its result."""
        last = [self.history_x[:, -1:], self.history_row[:, -1:], self.history_mask[:, -1:]]
        if self.pending_mask.shape[1]:
            last = [torch.cat([vars(self)[name], new], 1) for name, new in zip(_PENDING, last, strict=True)]
        return self._resized(self.history_mask.shape[1] - 1).but(**dict(zip(_PENDING, last, strict=True)))

    def with_pending_slots(self, n_slots: int) -> State:
        """The same state with `n_slots` pending slots. Empty ones are added before the oldest, or those are cut."""
        extra = n_slots - self.pending_mask.shape[1]
        if not extra:
            return self
        if not n_slots:
            return self.but(**dict.fromkeys(_PENDING, self.history_x.new_empty(len(self), 0)))
        x = self.pending_x.reshape(*self.pending_mask.shape, self.history_x.shape[2])
        return self.but(
            pending_x=pad(x, (0, 0, extra, 0)),
            pending_row=pad(self.pending_row.long(), (extra, 0), value=-1),
            pending_mask=pad(self.pending_mask.bool(), (extra, 0)),
        )

    def with_pending_packed(self) -> State:
        """The same state with any empty pending slots before the designs, which keep their order."""
        order = self.pending_mask.byte().argsort(dim=1, stable=True)
        return self.but(**{name: take(vars(self)[name], order) for name in _PENDING})

    def with_pending_results(self, y: Tensor) -> State:
        """The state in which the oldest P pending slots have joined the history, with the results `y (B, P, ...)`."""
        count = y.shape[1]
        state = self.with_results(
            self.pending_x[:, :count], y, self.pending_mask[:, :count], self.pending_row[:, :count]
        )
        return state.with_pending_slots(self.pending_mask.shape[1] - count)

    def blank_results(self, count: int) -> Tensor:
        """Zeros in the place of `count` results of each problem, `(B, count, ...)`."""
        results = self.exact_history()[1]
        return results.new_zeros(len(self), count, *results.shape[2:])

    # Reading the history.

    def runs(self) -> Tensor:
        """How many results each pool row has, `(B, N)`."""
        return self._sum_by_row(self.history_mask.long(), self.history_row)

    def started(self) -> Tensor:
        """How often each pool row has been run, whether or not the result has come, `(B, N)`."""
        return self.runs() + self.pending_runs() if self.pending_mask.shape[1] else self.runs()

    def observed(self) -> tuple[Tensor, Tensor]:
        """For each pool row, whether it has a result `(B, N)`, and the mean of its one-number results `(B, N)`."""
        count = self.runs()
        return count > 0, self._sum_by_row(self.history_y, self.history_row) / count.clamp_min(1)

    def untried(self) -> Tensor:
        """The rows `(B, N)` that are not padding and have no result, though they may be pending or too dear."""
        untried = self.action_mask | (self.pending_runs() > 0) if self.pending_mask.shape[1] else self.action_mask
        if not self.costs.shape[1]:
            return untried
        too_dear = self.costs > self.budget_left
        return untried | (too_dear & (self.runs() == 0))

    def dearest_cost(self) -> Tensor:
        """The highest cost in the pool, `(B, 1)`, to measure costs in. It is above 0, and 1 if rows have no costs."""
        if not self.costs.shape[1]:
            return self.costs.new_ones(len(self), 1)
        return self.costs.amax(1, keepdim=True).clamp_min(1e-30)

    def outcome_scale(self) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation `(B, 1)` of the results so far; the deviation is 1 until two differ."""
        return mean_and_deviation(self.history_y, self.history_mask)

    def kth_best(self, k: int) -> Tensor:
        """The k-th best result `(B, 1)`: the worst when there are fewer, and 0 when there is none."""
        results = self.history_y.masked_fill(~self.history_mask, -math.inf)
        if k == 1 and results.shape[1]:
            return results.amax(1, keepdim=True).where(self.history_mask.any(1, keepdim=True), 0.0)
        best_first = pad(results.sort(1, descending=True).values, (0, 1))  # the padding serves an empty history
        count = self.history_mask.sum(1, keepdim=True)
        return best_first.gather(1, count.clamp(1, k) - 1).where(count > 0, 0.0)

    def _sum_by_row(self, values: Tensor, rows: Tensor) -> Tensor:
        """The sum `(B, N)` of the `values (B, C)` that belong to each pool row, by their `rows (B, C)`."""
        sums = values.new_zeros(len(self), 1 + self.action_mask.shape[1])  # the first column collects row -1
        return sums.scatter_add(1, rows + 1, values)[:, 1:]

    # Changing the number of slots.

    def padded(self, capacity: int) -> State:
        """The same state with masked history slots added up to `capacity`."""
        return self._resized(max(capacity, self.history_y.shape[1]))

    def _resized(self, n_slots: int) -> State:
        """The same state with `n_slots` slots of history: masked ones are added at the end, or the last are cut."""
        extra = n_slots - self.history_y.shape[1]
        if not extra:
            return self
        return self.but(
            history_x=pad(self.history_x, (0, 0, 0, extra)),
            history_y=pad(self.history_y, (0, 0) * (self.history_y.dim() - 2) + (0, extra)),
            history_mask=pad(self.history_mask, (0, extra)),
            history_row=pad(self.history_row, (0, extra), value=-1),
            **{name: pad(values, (0, 0, 0, extra)) for name, values in self._exact_fields().items()},
        )

    def packed(self, width: int) -> State:
        """The same state with its results moved to the start of a history of `width` slots, which must hold them."""
        mask = self.history_mask
        if mask.is_cpu and not (mask[:, 1:] > mask[:, :-1]).any():  # they are there already; a GPU would wait to know
            return self._resized(width)
        order = mask.byte().argsort(dim=1, descending=True, stable=True)[:, :width]
        size, n_slots, dim = self.history_x.shape
        flat_order = order + n_slots * torch.arange(size, device=order.device)[:, None]
        designs = self.history_x.flatten(0, 1).index_select(0, flat_order.flatten())  # several times faster than `take`
        return self.but(
            history_x=designs.view(*order.shape, dim),
            history_y=take(self.history_y, order),
            history_mask=take(self.history_mask, order),
            history_row=take(self.history_row, order),
            **{name: take(values, order) for name, values in self._exact_fields().items()},
        ).padded(width)

    # Digits beyond float32. `exact_x` and `exact_y` have three axes when they are in use, and two when not.

    def keeping_digits(self) -> State:
        """The same state, which from now on also keeps its results in float64, in `exact_y`."""
        if self.exact_y.dim() == 3:
            return self
        return self.but(exact_y=torch.atleast_3d(self.history_y).double())

    def exact_history(self) -> tuple[Tensor, Tensor]:
        """The designs and the results with all the digits that are known, in the form that `with_results` takes."""
        x, y = self.history_x, self.history_y
        if self.exact_x.dim() == 3:
            x = torch.cat([x, self.exact_x], 2)
        if self.exact_y.dim() == 3:
            y = self.exact_y.reshape(y.shape)
        return x, y

    def blurs_results(self) -> bool:
        """Whether `history_y` has lost digits that matter: some results differ by very little of their size."""
        if self.exact_y.dim() != 3:
            return False
        histories = (results[mask] for results, mask in zip(self.exact_y, self.history_mask, strict=True))
        return any((each.float() != each).any() and is_narrow(each).any() for each in histories)

    def _extended_exact_x(self, x: Tensor) -> Tensor:
        """`exact_x` with the points `x (B, P, D or 2 D)` appended. It stays unused until a point has an exact value."""
        dim = self.history_x.shape[2]
        exact = x[..., dim:] if x.shape[2] > dim else _nans_like(x)
        if self.exact_x.dim() == 3:
            return torch.cat([self.exact_x, exact], 1)
        return self.exact_x if exact.isnan().all() else torch.cat([_nans_like(self.history_x), exact], 1)

    def _exact_fields(self) -> dict[str, Tensor]:
        """Those of `exact_x` and `exact_y` that are in use, by name."""
        return {name: vars(self)[name] for name in ("exact_x", "exact_y") if vars(self)[name].dim() == 3}


def _nans_like(x: Tensor) -> Tensor:
    return torch.full_like(x, math.nan, dtype=torch.float64)


@lru_cache(8)
@torch.inference_mode(False)
def one_hot_start(layout: Layout, size: int, device: torch.device) -> State:
    """The first state of a pool of one-hot rows. It is always the same object, which an env need assess only once."""
    rows = torch.eye(layout.n_candidates, layout.design_dim, dtype=torch.float32, device=device)
    return State.start(rows.expand(size, -1, -1), layout.horizon)


@dataclass(frozen=True)
class Truth(Batch):
    """The hidden side of a batch of problems. It gives results, scores and training labels, and no policy sees it.

    Noise is drawn with the problem, so that two agents who run the same design get the same result.

    Attributes:
        outcomes: what each pool row would return, noise included, `(B, N)`.
        values: the true values of the utility's targets, `(B, M)`.
        group: the number of the data set that each problem comes from, or -1, `(B,)`.
        parameters: whatever else the task needs, such as a function's coefficients, `(B, P)`.
        repeats: what the first R runs of each row would return, `(B, N, R)`, if rows can be run again.
        seed: the seed of each problem's noise, `(B, 1)`, if that is drawn as the experiments are run.
        subjects: the covariates of K subjects for each step, `(B, T, K, V)`, if the task has any. The step is given to
            the first of them for whom a design is open.
    """

    outcomes: Tensor
    values: Tensor
    group: Tensor
    parameters: Tensor
    repeats: Tensor = _EMPTY
    seed: Tensor = _EMPTY
    subjects: Tensor = _EMPTY

    def __post_init__(self) -> None:
        for name in ("repeats", "seed", "subjects"):
            if vars(self)[name] is None:
                vars(self)[name] = self.outcomes[:, :0]

    @classmethod
    def of(
        cls,
        outcomes: Tensor,
        values: Tensor,
        *,
        group: Tensor | None = None,
        parameters: Tensor | None = None,
        repeats: Tensor = _EMPTY,
    ) -> Truth:
        """A truth with no group and no parameters unless they are given."""
        group = values.new_full((len(values),), -1, dtype=torch.long) if group is None else group
        parameters = values[:, :0] if parameters is None else parameters
        return cls(outcomes, values, group, parameters, repeats)


class Problem(NamedTuple):
    """A batch of problems at their first step: what the agent sees, and what it doesn't."""

    state: State
    truth: Truth


@dataclass(frozen=True)
class Belief(Batch):
    """A predictive distribution: independent Gaussians about M targets.

    Attributes:
        mean: each target's posterior mean, `(B, M)`.
        var: its posterior variance, `(B, M)`.
        noise: the variance that a measurement of it adds, `(B, M)`.
    """

    mean: Tensor
    var: Tensor
    noise: Tensor

    def log_density(self, values: Tensor) -> Tensor:
        """The log density `(B, M)` of measuring `values (B, M)`, under N(`mean`, `var` + `noise`)."""
        var = self.var + self.noise
        return -0.5 * ((values - self.mean).square() / var + (2 * math.pi * var).log())
