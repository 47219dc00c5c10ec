"""The episodes of a `ModelTask`: truths, results, costs, harms, and the designs that are allowed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bed_envs.core.batch import take
from bed_envs.core.constraints import Constraints
from bed_envs.core.covariates import subjects_per_step, with_eligible_subject
from bed_envs.core.draws import Draws
from bed_envs.core.functions import Precision, checked_call, name_of, required_precision, tolerance_along
from bed_envs.core.mechanistic.model import chunk_size
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.mechanistic.probes import ModelProbes
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number
from bed_envs.support.seeding import stream, uniform
from bed_envs.tasks.model_covariates import GivenCovariates
from bed_envs.utilities.parameters import (
    Labelled,
    ParameterUtility,
    collapse_shared,
    weights_in,
)

MAX_RUNS = 200_000  # of a pool's rows together, up to which each run's noise is drawn beforehand
_SCRAMBLE = 2**20  # multiplies two uniform levels, so that their mix is as good as a third
_NEGLIGIBLE_COST = 1e-5  # an error; money keeps its cents


class History(NamedTuple):
    """What a rule `allowed` sees, in the user's units. The results come first and in order; C may be 0."""

    designs: Tensor  # (B, C, D)
    results: Tensor  # (B, C), or (B, C, R)
    mask: Tensor  # (B, C), false after an episode's last result, where the other two hold zeros


class ModelSimulation(Mechanistic):
    """The part of a `ModelTask` that calls the user's functions as a study runs. `ModelTask` sets its attributes."""

    utility: ParameterUtility
    cost: Callable[[Tensor], Tensor] | None
    rule: Callable[[History, Tensor], Tensor] | None
    covariates: GivenCovariates | None = None
    precision: Precision | None = None
    _precisions: dict[str, Precision]  # the floating types of the cost, the harm and the rule
    _max_runs: int  # how often one design can be run
    _test_designs: Tensor  # (7, 13, D), on which the functions are tried

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw parameters, and the noise of every experiment: uniform levels for each step, or each run of a row.

        The truth's `values` are the prior's points, its `parameters` the user's numbers, and its `repeats` the levels.
        """
        prior, shape = self.model.prior, self.layout.result_shape
        points = prior.sample(size, rng).contiguous()
        rows = max(self.layout.n_candidates, 1)
        n_runs = rows * self._max_runs
        noise = uniform(rng, size, n_runs if n_runs <= MAX_RUNS else rows + self._max_runs, *shape)
        candidates = self.with_covariates(self.candidates).to(rng.device).expand(size, -1, -1)
        state = State.start(candidates, self.layout.horizon, result_shape=shape)
        state = state.keeping_digits() if self.model.precision is Precision.DOUBLE else state
        parameters = prior.flatten(prior.values(points))
        problem = Problem(state, Truth.of(points[:, :0], points, parameters=parameters, repeats=noise))
        return problem if self.covariates is None else self._with_subjects(problem, self.covariates, rng)

    def typical_subjects(self, count: int) -> Tensor:
        """A stratified sample `(count, V)` of the covariates."""
        return (
            torch.empty(count, 0, dtype=torch.float32, device="cpu")
            if self.covariates is None
            else self.covariates.typical(count)
        )

    def sample_training(self, size: int, rng: torch.Generator, pool: int | None) -> Problem:
        """Draw problems whose results need not be paired, which a `seed` marks. A simulator then runs once a batch."""
        state, truth = self.sample(size, rng)
        return Problem(state, truth.but(seed=torch.zeros_like(truth.group)[:, None]))

    def parameters(self, truth: Truth) -> NamedValues:
        """The true parameters `(B, ...)` by name, in the user's units. A prior with no names has one, "theta"."""
        is_double = Precision.DOUBLE in (self.model.precision, *self._precisions.values())
        if is_double or (isinstance(self.utility, Labelled) and self.utility.dtype == torch.float64):
            return self.model.true_values(truth.parameters)
        return self.model.prior.unflatten(truth.parameters)

    def observe(self, state: State, truth: Truth, action: Tensor) -> State:
        """Run the rows `action (B,)`, or the points `action (B, D)`."""
        chosen = action[:, None]
        x, noise = self.layout.actions.designs(state, chosen), self._noise(state, truth, chosen)
        y = self.model.results(self.parameters(truth), x, noise, separately=not truth.seed.shape[1])
        return self.layout.actions.record(state, chosen, y)

    def readable_points(self, points: Tensor) -> Tensor:
        """The points whole: a model's functions get a design's exact value, where a live study has given it."""
        return points

    def allowed(self, state: State, designs: Tensor) -> Tensor:
        """Which of `designs (B, P, D)` the user's rule permits, `(B, P)`."""
        if self.rule is None:
            return super().allowed(state, designs)
        if not state.history_mask.all():
            state = state.packed(int(state.history_mask.sum(1).amax()))
        (x, y), mask = state.exact_history(), state.history_mask
        dtype = self.model.dtype(x, self._precisions["allowed"])
        history = History(self.model.design(x, dtype) * mask[..., None], y, mask)
        return (
            checked_call(
                self.rule, dtype, designs.shape[:2], history, self.model.design(designs, dtype), broadcast=True
            )
            > 0
        )

    def harms(self, points: Tensor, designs: Tensor) -> Tensor:
        """What running each of `designs (B, P, D)` loses under each of `points (B or 1, S, P)`, `(B, P, S)`."""
        return self._harms_of_values(self.model.prior.values(collapse_shared(points)), designs)

    def harm(self, truth: Truth, designs: Tensor) -> Tensor:
        """What `designs (B, P, D)` really lose, `(B, P)`."""
        return self._harms_of_values(self.utility.true_values(truth), designs)[..., 0]

    def expected_harm(self, state: State, belief: Belief, designs: Tensor) -> Tensor:
        """The posterior mean `(B, P)` of the harm of `designs (B, P, D)`."""
        draws = self._posterior_draws(state, belief)
        parts = designs.split(chunk_size(draws.weights.numel(), designs.device), 1)
        weights = weights_in(self.model.dtype(designs, self._precisions["harm"]), draws)
        return torch.cat([(self.harms(draws.points, part) * weights[:, None]).sum(2) for part in parts], 1)

    def cost_of(self, designs: Tensor) -> Tensor:
        """The costs `(B, P)` of `designs (B, P, D)`."""
        if self.cost is None:
            return super().cost_of(designs)
        dtype = self.model.dtype(designs, self._precisions["cost"])
        costs = checked_call(self.cost, dtype, designs.shape[:2], self.model.design(designs, dtype))
        if (costs < 0).any():
            raise BedError(
                f"{name_of(self.cost)} returned {format_number(float(costs.amin()), 6)}. A cost must be at least 0."
            )
        return costs

    def fingerprint_probes(self) -> ModelProbes:
        """A model is fingerprinted by calling its functions, and not by playing episodes."""
        return ModelProbes(self)

    def _with_subjects(self, problem: Problem, covariates: GivenCovariates, rng: torch.Generator) -> Problem:
        """The problems with subjects for every step, and the first step's in their state."""
        (state, truth), constraints = problem, Constraints.of(self)
        shape = len(state), self.layout.horizon, subjects_per_step(self.layout)
        subjects = covariates.sample(math.prod(shape), rng).unflatten(0, shape)
        state = with_eligible_subject(
            state, subjects[:, 0], lambda tried: constraints.any_open(constraints.start(tried))
        )
        return Problem(state, truth.but(subjects=subjects))

    def _noise(self, state: State, truth: Truth, chosen: Tensor) -> Tensor:
        """The uniform level that was drawn for this experiment: for the step in a box, and for the row's run in a pool.

        A large pool has too many runs to draw a level for each, so it mixes one for the row and one for the run.
        """
        rows, last = self.layout.n_candidates, self._max_runs - 1
        if not rows:
            return take(truth.repeats, state.history_mask.sum(1, keepdim=True).clamp_max(last))
        run = (state.history_row == chosen).sum(1, keepdim=True).clamp_max(last)
        if rows * self._max_runs <= MAX_RUNS:
            return take(truth.repeats, chosen * self._max_runs + run)
        first, second = (take(truth.repeats, place).double() for place in (chosen, rows + run))
        return (first + second + _SCRAMBLE * first * second).frac().float()

    def _posterior_draws(self, state: State, belief: Belief | None) -> Draws:
        """The belief if it has draws of the parameters, and else the task's own."""
        draws = belief if isinstance(belief, Draws) else self.predictor(state, state.history_x[:, :0])
        assert isinstance(draws, Draws)
        return draws

    def _harms_of_values(self, values: NamedValues, designs: Tensor) -> Tensor:
        """The harms `(B, P, S)` of `designs (B, P, D)` under the parameters `values (B or 1, S, ...)`."""
        shape = *designs.shape[:2], next(iter(values.values())).shape[1]
        if self.harm_function is None:
            return designs.new_zeros(()).expand(shape)
        parameters = self.model.prior.as_argument({name: value[:, None] for name, value in values.items()})
        dtype = self.model.dtype(designs, self._precisions["harm"])
        return checked_call(
            self.harm_function, dtype, shape, parameters, self.model.design(designs, dtype)[:, :, None], broadcast=True
        )

    def _needed_precisions(self) -> dict[str, Precision]:
        """The floating types of the cost, the harm and the rule. A rule reads the results, so it needs theirs too."""
        found = dict.fromkeys(("cost", "harm", "allowed"), self.precision or Precision.SINGLE)
        if self.precision:
            return found
        model, rng, is_needed = self.model, stream(0, "precision"), self.model.space.needs_float64
        x, prior = self._test_designs, model.prior
        designs, points = model.design(x, torch.float64), prior.sample(len(x) * 11, rng).view(len(x), 1, 11, -1)
        if self.cost is not None:
            found["cost"] = required_precision(self.cost, [designs], lambda _: _NEGLIGIBLE_COST, is_needed)
        if self.harm_function is not None:
            arguments = prior.constrain(points), designs[:, :, None]
            found["harm"] = required_precision(self.harm_function, arguments, tolerance_along(1, 2), is_needed)
        if self.rule is not None:
            y = model.sample(points[:, 0, 0], x[:, :3], rng)
            history = History(designs[:, :3], y, torch.ones_like(x[:, :3, 0], dtype=torch.bool))
            found["allowed"] = required_precision(self.rule, [history, designs], lambda _: _NEGLIGIBLE_COST, is_needed)
            if found["allowed"] is Precision.EITHER and model.precision is Precision.DOUBLE:
                found["allowed"] = Precision.DOUBLE
        return found
