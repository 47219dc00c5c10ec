"""A mechanistic model: a prior over parameters, and a likelihood or a simulator of each design's result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bed_envs.core.batch import take
from bed_envs.core.functions import Precision, broadcasts_to, call_in_dtype, name_of, required_precision
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.mechanistic.designs import Box, Pool, WithCovariates
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.mechanistic.prior import Prior
from bed_envs.core.rounding import is_narrow
from bed_envs.support.densities import dtype_of, log_density, on_device
from bed_envs.support.distributions import draw, expanded, quantile, seeded, validation
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import as_typed, format_number
from bed_envs.support.seeding import stream, uniform

Likelihood = Callable[[Any, Tensor], Distribution]
Run = Callable[[Any, Tensor, torch.Generator], Tensor]
CPU_ELEMENTS = 1 << 18  # in one call of a likelihood: more would leave the cache
_GPU_FACTOR = 128  # times as many in a call on a GPU
_BLURRED_SHARE = 1e-5  # of a number, which is about 100 steps of float32
_NEGLIGIBLE_NATS = 1e-3  # an error in the log likelihood of one result
_LIKELIHOOD_ADVICE = (
    "The parameters and the design come with three leading axes that broadcast: index from the end, as in "
    "design[..., 0]. For a result of several numbers, put them last and return Independent(distribution, 1)."
)
_SIMULATOR_ADVICE = (
    "It gets n parameters, n designs (n, D) and a torch.Generator, and returns n results, (n,) or (n, R)."
)
_RANGE_ADVICE = (
    "Check it for a log, root or scale that is zero or negative, for any design and any parameters of the prior."
)


def chunk_size(elements: int, device: torch.device) -> int:
    """How many items to put through a likelihood at once, if each makes so many `elements`."""
    return max(CPU_ELEMENTS * (1 if device.type == "cpu" else _GPU_FACTOR) // max(elements, 1), 1)


@dataclass(frozen=True, eq=False)
class Model:
    """The joint model p(theta) p(y | theta, design): it calls the user's functions on batches, and checks them.

    Shapes: B problems, Q designs of each, S draws of the parameters, and P coordinates of a draw (a "point").
    Designs `x` are as a `State` holds them, in its `history_x` or its `exact_history`; `space` gives the user's units.
    Results `y` end in `result_shape`, which the shapes below leave out.

    Attributes:
        likelihood: the user's function from parameters and designs to a distribution; None if there is only `run`.
        run: the user's simulator, for a model that has no likelihood.
        precision: the floating type in which the likelihood or the simulator is called.
        fixed_precision: the type of all the task's functions, if it states one. Otherwise each is tried in both.
    """

    prior: Prior
    likelihood: Likelihood | None
    space: Box | Pool | WithCovariates
    run: Run | None = None
    result_shape: tuple[int, ...] = ()
    precision: Precision = Precision.SINGLE
    fixed_precision: Precision | None = None

    @property
    def bounds(self) -> Tensor | None:
        """The ends `(D, 2)` of a box of designs, or None for a pool."""
        return self.space.bounds

    def inspected(self, x: Tensor, rng: torch.Generator) -> "Model":
        """The model with its `precision` and its `result_shape` filled in, by calling it at `x (B, Q, D)`."""
        values = self.prior.values(self.prior.sample(len(x), rng))
        model = replace(self, precision=self.fixed_precision or self._needed_precision(values, x))
        if self.likelihood is None:
            shape = model._call_simulator(values, x, rng).shape[2:]
        else:
            shape = model._call_likelihood(_with_axes(values, 2), x, validate=True).event_shape
        if len(shape) > 1:
            raise self.error(f"gives results of shape {tuple(shape)}. A result is one number, or one row of them.")
        return replace(model, result_shape=tuple(shape))

    def needs_exact_results(self, x: Tensor) -> bool:
        """Whether the results at `x (B, Q, D)` differ by so little of their size that float32 would lose that."""
        if self.precision is not Precision.DOUBLE:
            return False
        rng = stream(0, "precision")
        first, second = (self.sample(self.prior.sample(len(x), rng), x, rng).flatten(0, 1) for _ in range(2))
        return bool(((first - second).abs().mean(0) < _BLURRED_SHARE * first.abs().mean(0)).any())

    def dtype(self, x: Tensor, precision: Precision | None = None) -> torch.dtype:
        """The type in which the likelihood, or a function of another `precision`, gets the designs `x`."""
        return (precision or self.precision).dtype(self.space.has_exact_values(x))

    def design(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The designs `x` in the user's own units: as the likelihood gets them, unless a `dtype` is given."""
        return self.space.design(x, dtype or self.dtype(x))

    def action(self, design: Tensor) -> Tensor:
        """The nearest point of the action box to `design (..., D)`."""
        assert self.bounds is not None
        return Box(self.bounds).action(design)

    def true_values(self, flat: Tensor) -> NamedValues:
        """A truth's `parameters (..., V)` by name. The real ones stay in float64."""
        return self.prior.unflatten(flat, keep_digits=True)

    def outcomes(self, points: Tensor, x: Tensor, validate: bool = False) -> Distribution:
        """The distribution `(B, Q, S)` of the results of `x (B, Q, D)` under `points (B or 1, S, P)`."""
        return self._distribution(self.prior.values(points[:, None]), x, points.shape[1], validate)

    def log_prob(self, outcomes: Distribution, y: Tensor) -> Tensor:
        """The log density of results `y`, which is minus infinity where they are impossible and never NaN."""
        try:
            with validation(False):
                log_prob = log_density(outcomes, y)
        except NotImplementedError as error:
            raise self.error(f"has no density that we can work out: {error}. Give it as simulate=.") from error
        if not log_prob.amax().item() < math.inf:
            value = "NaN" if log_prob.isnan().any() else "infinity"
            raise self.error(f"gave a log density of {value}. {_RANGE_ADVICE}")
        return log_prob

    def log_likelihood(self, points: Tensor, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """The log likelihood `(B, S)` of results `y (B, C)` at `x (B, C, D)`, for `points (B or 1, S, P)`."""
        return self.log_likelihood_of(self.prior.values(points), x, y, mask)

    def log_likelihood_of(self, values: NamedValues, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """The log likelihood `(B, S)` for parameters `values (B or 1, S, ...)`, which may lie outside the prior."""
        count = next(iter(values.values())).shape[1]
        if not y.shape[1]:
            return y.new_zeros(len(y), count, dtype=torch.float32)
        if mask is None or mask.all():
            return self._log_likelihood_of_each(values, x, y, count).sum(1)

        # A masked slot holds zeros, which the likelihood may not accept. It gets the problem's first result instead.
        total, has_results = y.new_zeros(len(y), count, dtype=torch.float32), mask.any(1)
        if has_results.any():
            x, y, mask = x[has_results], y[has_results], mask[has_results]
            values = {name: value[has_results] if len(value) > 1 else value for name, value in values.items()}
            slots = torch.arange(y.shape[1], device=y.device).where(mask, mask.byte().argmax(1, keepdim=True))
            each = self._log_likelihood_of_each(values, take(x, slots), take(y, slots), count)
            total[has_results] = each.where(mask[..., None], 0.0).sum(1)
        return total

    def simulate(self, points: Tensor, x: Tensor, noise: Tensor) -> Tensor:
        """The results `(B, Q)` of `x (B, Q, D)` under `points (B, P)`, as a function of uniform `noise` like them."""
        return self.results(self.prior.values(points), x, noise)

    def sample(self, points: Tensor, x: Tensor, rng: torch.Generator) -> Tensor:
        """Random results `(B, Q)` of `x (B, Q, D)` under `points (B, P)`."""
        noise = uniform(rng, *x.shape[:2], *self.result_shape).to(x.device)
        return self.results(self.prior.values(points), x, noise, separately=False)

    def results(self, values: NamedValues, x: Tensor, noise: Tensor, separately: bool = True) -> Tensor:
        """The results of `x (B, Q, D)` under the parameters `values (B, ...)`: their quantiles at `noise`.

        Where there are no quantiles the noise is a seed. Each result is then drawn `separately`, so that it can't
        depend on the others; or else all at once, which is far faster.
        """
        y = self._quantiles(values, x, noise)
        if y is None and not separately:
            y = self._seeded_results(values, x, noise)
        elif y is None:
            y = torch.empty_like(noise, dtype=self.dtype(x))
            for row, column in product(*map(range, x.shape[:2])):
                one = {name: value[row, None] for name, value in values.items()}
                place = row, column, None, None
                y[row, column] = self._seeded_results(one, x[place], noise[place])[0, 0]
        if not (y.abs() <= MAX_MAGNITUDE).all():
            raise self.error(f"gave a result that is NaN or beyond 1e15. {_RANGE_ADVICE}")
        return y

    def error(self, what: str) -> BedError:
        """An error that names the user's function."""
        if self.likelihood is None:
            return BedError(f"The simulator {name_of(self.run)} {what}")
        return BedError(f"The likelihood {name_of(self.likelihood)} {what}")

    def impossible_result(self, x: Tensor, y: Tensor, among: str) -> BedError:
        """The error for the last of the results `y (C,)` at `x (C, D)`, which none `among` the draws explains."""
        last = (as_typed(each).flatten().tolist() for each in (y[-1], self.design(x[-1])))
        result, design = (", ".join(map(format_number, numbers)) for numbers in last)
        return self.error(
            f"gives the result {result} at the design [{design}] no chance under any of {among}"
            f"{' that fit the earlier results' * (len(y) > 1)}, so it is impossible. "
            "Check the result, or widen the prior or the noise."
        )

    def _log_likelihood_of_each(self, values: NamedValues, x: Tensor, y: Tensor, count: int) -> Tensor:
        """The log likelihood `(B, C, S)` of each result."""
        return self.log_prob(self._distribution(_with_axes(values, 1), x, count), y[:, :, None])

    def _quantiles(self, values: NamedValues, x: Tensor, noise: Tensor) -> Tensor | None:
        """The likelihood's quantiles `(B, Q)` at the levels `noise`, or None if it has no quantile function."""
        if self.likelihood is None:
            return None
        outcomes = self._distribution(_with_axes(values, 2), x, 1, validate=True)
        try:
            return quantile(outcomes, noise[:, :, None].clamp(1e-7, 1 - 1e-7))[:, :, 0].to(self.dtype(x))
        except NotImplementedError:
            return None

    def _seeded_results(self, values: NamedValues, x: Tensor, noise: Tensor) -> Tensor:
        """Results that are drawn all at once, from the seed that their `noise` makes."""
        seed = int(noise.double().sum() * 2**24)
        with seeded(seed, x.device):  # for those who call `Distribution.sample`
            if self.likelihood is not None:
                return draw(self._distribution(_with_axes(values, 2), x, 1), x.device)[:, :, 0].to(self.dtype(x))
            y = self._call_simulator(values, x, stream(seed, "simulator", device=x.device))
        if y.shape != noise.shape:
            raise self.error(f"gave results of shape {tuple(y.shape[2:])}, and earlier of {self.result_shape}.")
        return y

    def _call_simulator(self, values: NamedValues, x: Tensor, rng: torch.Generator) -> Tensor:
        """The simulator's results `(B, Q)`. It gets one leading axis, along which parameters and designs pair up."""
        assert self.run is not None
        each = {name: value.repeat_interleave(x.shape[1], 0) for name, value in values.items()}
        designs = self.design(x).flatten(0, 1).clone()
        try:
            y = call_in_dtype(self.run, designs.dtype, self.prior.as_argument(each), designs, rng)
            y = torch.as_tensor(y, dtype=designs.dtype, device=x.device)
        except Exception as error:
            raise self.error(f"failed: {error!r:.400}. {_SIMULATOR_ADVICE}") from error
        if y.shape[:1] != designs.shape[:1]:
            raise self.error(f"returned shape {tuple(y.shape)} for {len(designs)} designs. {_SIMULATOR_ADVICE}")
        return y.unflatten(0, x.shape[:2])

    def _distribution(self, values: NamedValues, x: Tensor, count: int, validate: bool = False) -> Distribution:
        """The distribution `(B, Q, S)` under `values (B or 1, 1, S, ...)`, where S is `count`."""
        outcomes, shape = self._call_likelihood(values, x, validate), (len(x), x.shape[1], count)
        given = tuple(outcomes.batch_shape)
        if outcomes.event_shape != self.result_shape or not broadcasts_to(given, shape) or given[2] != count:
            whole, due = (*given, *outcomes.event_shape), shape + self.result_shape
            raise self.error(f"returned a distribution of shape {whole}, where {due} was due. {_LIKELIHOOD_ADVICE}")
        if given == shape:
            return outcomes
        with validation(False):
            return expanded(outcomes, torch.Size(shape))

    def _call_likelihood(self, values: NamedValues, x: Tensor, validate: bool) -> Distribution:
        """The distribution that the user's likelihood returns, on the device and in the type of the designs."""
        if self.likelihood is None:
            raise self.error("has no likelihood, which this needs. Use `random`, or a TNDP from bed-train.")
        design = self.design(x)[:, :, None]
        try:
            with validation(validate):
                outcomes = call_in_dtype(self.likelihood, design.dtype, self.prior.as_argument(values), design)
        except Exception as error:
            raise self.error(f"failed: {error!r:.400}. {_LIKELIHOOD_ADVICE}") from error
        if not isinstance(outcomes, Distribution):
            raise self.error(f"returned a {type(outcomes).__name__}. Return a torch distribution, such as a Normal.")
        if design.is_cpu and dtype_of(outcomes).itemsize <= design.dtype.itemsize:
            return outcomes
        return on_device(outcomes, x.device, design.dtype)  # its constants may be float64, or on the CPU

    def _needed_precision(self, values: NamedValues, x: Tensor) -> Precision:
        """The type that the model needs, judged by what float32 does to some log densities or simulated results."""
        double = replace(self, precision=Precision.DOUBLE)
        try:
            with seeded(0, x.device):
                if self.likelihood is None:
                    y = double._call_simulator(values, x, stream(0, "precision"))
                else:
                    y = draw(double._call_likelihood(_with_axes(values, 2), x, validate=False), x.device)
        except Exception:  # a later call says why, if it fails in float32 too
            return Precision.SINGLE
        if self.likelihood is not None:
            arguments = self.prior.as_argument(_with_axes(values, 2)), double.design(x)[:, :, None], y
            return required_precision(
                self._log_density, arguments, lambda _: _NEGLIGIBLE_NATS, self.space.needs_float64
            )
        try:
            with seeded(0, x.device):
                self._call_simulator(values, x, stream(0, "precision"))
        except BedError:
            return Precision.DOUBLE
        is_needed = self.space.needs_float64 or is_narrow(y.flatten(0, 1)).any()
        return Precision.DOUBLE if is_needed else Precision.SINGLE

    def _log_density(self, parameters: Any, design: Tensor, y: Tensor) -> Tensor:
        """The log density of results `y`, with everything in the type of the `design`."""
        assert self.likelihood is not None
        with validation(False):
            return log_density(on_device(self.likelihood(parameters, design), design.device, design.dtype), y)


def _with_axes(values: NamedValues, count: int) -> NamedValues:
    """The `values (B, ...)` with `count` axes of length 1 after the first."""
    return {name: value[(slice(None), *[None] * count)] for name, value in values.items()}
