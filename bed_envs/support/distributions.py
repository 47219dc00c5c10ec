"""What `torch.distributions` lacks: censoring, a seed, lists of results, and sampling from noise drawn earlier."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    Binomial,
    Categorical,
    Distribution,
    Independent,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
    constraints,
)

from bed_envs.support.densities import (
    DEFINING_METHODS,
    LOG_DENSITY_FORMULAS,
    bounds_of,
    by_scipy,
    dtype_of,
    inherits,
    is_transformed_discrete,
    log_density,
    log_tail,
    matches_sampler,
    nudged_inside,
    on_device,
    support_of,
    uses_torch_sampler,
)
from bed_envs.support.dtypes import TORCH_SETTINGS, default_dtype
from bed_envs.support.errors import BedError
from bed_envs.support.scipy_distributions import from_scipy
from bed_envs.support.seeding import integers

_TAIL_DEVIATIONS = 8  # deviations, and as many units again, beyond which a count's tail is not listed
_ROUNDING_STEPS = 4  # of a floating type, by which a reading may miss an end and still be at it


class Censored(Distribution):
    """What an instrument reads when `base` is clipped to [low, high]. Each end holds all the mass beyond it.

    An end may be a tensor that broadcasts with the base, as when the design is how long to wait.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, base: Distribution, low: Any = -math.inf, high: Any = math.inf) -> None:
        base = from_scipy(base)
        low, high = (torch.tensor(end) if isinstance(end, np.ndarray) else end for end in (low, high))
        ordered = low < high
        if not (ordered.all() if torch.is_tensor(ordered) else ordered):
            raise BedError(f"Censored needs low < high, not low={low} and high={high}.")
        if base.event_shape:
            raise BedError("Censored takes a distribution of one number. For several: Independent(Censored(...), 1).")
        if torch.is_tensor(ordered):
            base = expanded(base, torch.broadcast_shapes(base.batch_shape, ordered.shape))
        self.base, self.low, self.high, self.has_rsample = base, low, high, base.has_rsample
        super().__init__(base.batch_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """The closed interval [low, high]."""
        return constraints.interval(self.low, self.high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Censored":
        """This distribution over a larger batch."""
        return Censored(expanded(self.base, torch.Size(batch_shape)), self.low, self.high)

    def clip(self, value: Tensor) -> Tensor:
        """`value` clipped to [low, high], which is what the instrument reads."""
        return value.to(dtype_of(self)).clamp(min=self.low).clamp(max=self.high)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Clipped draws of the base."""
        return self.clip(self.base.sample(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Clipped draws of the base, with gradients."""
        return self.clip(self.base.rsample(sample_shape))

    def icdf(self, value: Tensor) -> Tensor:
        """Clipped quantiles of the base."""
        return self.clip(self.base.icdf(value))

    def log_prob(self, value: Tensor) -> Tensor:
        """The base's log density inside, and the log of the mass beyond at an end."""
        log_prob = log_density(self.base, value)
        at_low, at_high = _is_at(value, self.low), _is_at(value, self.high)
        ends: list[tuple[Tensor, Any]] = [(at_low, 1), (at_high, -1)]
        if inherits(self.base, Normal, *DEFINING_METHODS):  # by symmetry, both tails take one pass
            ends = [(at_low | at_high, 1 - 2 * at_high.float())]
        for clipped, side in ends:
            if clipped.any():
                log_prob = torch.where(clipped, log_tail(self.base, value, side), log_prob)
        outside = ((value < self.low) & ~at_low) | ((value > self.high) & ~at_high)
        return log_prob.masked_fill(outside, -math.inf) if outside.any() else log_prob


class _Repeated(Distribution):
    """Independent copies of `base` over a larger batch, for a distribution that has no `expand` of its own."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, base: Distribution, batch_shape: torch.Size) -> None:
        self.base = base
        super().__init__(batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return support_of(self.base)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Independent draws: each position in the batch gets its own draw of the matching position of the base."""
        shape, base_shape = torch.Size(sample_shape) + self.batch_shape, self.base.batch_shape
        draws = self.base.sample(torch.Size([shape.numel() // base_shape.numel()]))
        positions = torch.arange(base_shape.numel(), device=draws.device).view(base_shape).expand(shape)
        by_position = draws.reshape(len(draws), base_shape.numel(), -1).transpose(0, 1).flatten(0, 1)
        return by_position[positions.flatten().argsort(stable=True).argsort()].reshape(shape + self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = log_density(self.base, value)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    def cdf(self, value: Tensor) -> Tensor:
        return log_tail(self.base, value, 1).exp()


LOG_DENSITY_FORMULAS.update({Censored: Censored.log_prob, _Repeated: _Repeated.log_prob})


def expanded(distribution: Distribution, batch_shape: torch.Size) -> Distribution:
    """A distribution over a larger batch. Torch's `expand` refuses a subclass, or drops what that has added."""
    if distribution.batch_shape == batch_shape:
        return distribution
    if "expand" in vars(type(distribution)) or type(distribution).__init__.__module__.startswith("torch."):
        with suppress(NotImplementedError):
            return distribution.expand(batch_shape)
    return _Repeated(distribution, batch_shape)


def draw(distribution: Distribution, device: torch.device) -> Tensor:
    """One draw by the distribution's own `sample`, from torch's global generator."""
    dtype = dtype_of(distribution)
    with default_dtype(dtype):
        return on_device(distribution, device, dtype).sample().to(dtype)


@contextmanager
def seeded(seed: int | torch.Generator, device: torch.device) -> Iterator[None]:
    """Seed the generator that `Distribution.sample` reads, by a number or from a stream, and restore it afterwards."""
    seed = int(integers(seed, 2**62)) if isinstance(seed, torch.Generator) else seed
    on_gpu = device.type == "cuda"
    with TORCH_SETTINGS, torch.random.fork_rng(devices=[device] if on_gpu else []):
        index = (torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None
        (torch.default_generator if index is None else torch.cuda.default_generators[index]).manual_seed(seed)
        yield


@contextmanager
def validation(enabled: bool) -> Iterator[None]:
    """Switch the argument checks of the distributions that are made inside."""
    with TORCH_SETTINGS:
        before = Distribution._validate_args
        Distribution.set_default_validate_args(enabled)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(before)


def enumerate_values(distribution: Distribution, most: int = 64) -> Tensor | None:
    """Enumerate the values `(Z, *event)` that any of a batch may take, but for a tiny tail; None above `most`."""
    if not matches_sampler(distribution, "support") and support_of(distribution) is not constraints.boolean:
        return None
    if isinstance(distribution, Independent):
        each, count = enumerate_values(distribution.base_dist, most), distribution.event_shape.numel()
        if each is None or each.dim() > 1 or len(each) ** count > most:
            return None
        return torch.cartesian_prod(*[each] * count).view(-1, *distribution.event_shape)
    if isinstance(distribution, Censored):
        if torch.is_tensor(distribution.low) or torch.is_tensor(distribution.high):
            return None
        each = _possible_counts(distribution.base, most, distribution.high)
        return None if each is None else distribution.clip(each).unique()
    if support_of(distribution) is constraints.one_hot:
        return distribution.enumerate_support(expand=False).flatten(1).float()
    return _possible_counts(distribution, most, math.inf)


def _possible_counts(distribution: Distribution, most: int, cap: float) -> Tensor | None:
    """The whole numbers `(Z,)` that a distribution may give, as far as `cap`."""
    support = support_of(distribution)
    if distribution.event_shape or not support.is_discrete or _has_transformed_counts(distribution):
        return None
    low, high = bounds_of(support)
    low = float(low.amin() if torch.is_tensor(low) else low)
    high = float(high.amax() if torch.is_tensor(high) else high)
    if high > most and not matches_sampler(distribution, "mean", "variance"):
        return None
    try:
        centre = distribution.mean
        tail_end = float((centre + _TAIL_DEVIATIONS * (distribution.stddev + 1)).amax()) if high > most else high
    except NotImplementedError:
        return None
    high = min(high, cap + 1, tail_end)  # a Categorical's mean is NaN, which `min` passes over
    return torch.arange(low, math.floor(high) + 1, device=centre.device).float() if high - low < most else None


def _has_transformed_counts(distribution: Distribution) -> bool:
    return is_transformed_discrete(getattr(distribution, "component_distribution", distribution))


def quantile(distribution: Distribution, level: Tensor, thorough: bool = True) -> Tensor:
    """The inverse distribution function at `level (..., *event)`; `NotImplementedError` if there is none.

    Unless `thorough`, it doesn't ask SciPy, which takes some microseconds for each.
    """
    if not matches_sampler(distribution, "icdf"):
        raise NotImplementedError(f"{type(distribution).__name__} has its own draws, and no icdf of its own")
    if not (uses_torch_sampler(distribution) or type(distribution) is Censored):
        return distribution.icdf(level)
    if isinstance(distribution, Independent):
        return quantile(distribution.base_dist, level, thorough)
    if isinstance(distribution, Censored):
        return distribution.clip(quantile(distribution.base, level, thorough))
    if isinstance(distribution, MultivariateNormal):
        return distribution.loc + (distribution.scale_tril * torch.special.ndtri(level)[..., None, :]).sum(-1)
    if support_of(distribution) is constraints.boolean:
        return (level > log_density(distribution, torch.zeros_like(level)).exp()).to(level.dtype)
    if isinstance(distribution, Categorical):
        return (level[..., None] > distribution.probs.cumsum(-1)[..., :-1]).sum(-1).to(level.dtype)
    if isinstance(distribution, Binomial) and (counts := enumerate_values(distribution, 16)) is not None:
        counts = counts.view(-1, *[1] * max(len(distribution.batch_shape), level.dim()))
        passed = level > log_density(distribution, counts).exp().cumsum(0)
        return passed.sum(0).minimum(distribution.total_count).to(level.dtype)
    if isinstance(distribution, TransformedDistribution) and not uses_torch_sampler(distribution.base_dist):
        raise NotImplementedError(f"{type(distribution.base_dist).__name__} has its own draws")
    try:
        values = distribution.icdf(level)
    except NotImplementedError:
        if not thorough:
            raise
        values = by_scipy("ppf", distribution, level)
    return nudged_inside(values, support_of(distribution))


def _is_at(value: Tensor, end: Any) -> Tensor:
    """Where a reading is at an end. One that the likelihood works out may differ from it by rounding."""
    if not torch.is_tensor(end):
        return value == end if value.dtype != torch.float64 else (value == end) | (value == float(np.float32(end)))
    if not end.is_floating_point():
        return value == end
    slack = _ROUNDING_STEPS * torch.finfo(end.dtype).eps * end.abs().nan_to_num(posinf=0.0)
    return ((value - end).abs() <= slack) | (value == end.float())  # an observation shows it in float32


def log_prob_of_jumps(distribution: Distribution, value: Tensor) -> Tensor:
    """The log probability of a result's non-differentiable part, for a score-function gradient.

    That part is a discrete value itself, or whether a continuous one was censored.
    """
    if not distribution.has_rsample:
        return distribution.log_prob(value)
    if isinstance(distribution, Independent):
        return log_prob_of_jumps(distribution.base_dist, value).sum(-1)
    if not isinstance(distribution, Censored):
        return value.new_zeros(value.shape[: value.dim() - len(distribution.event_shape)])
    ends = [end for end in (distribution.low, distribution.high) if torch.is_tensor(end) or math.isfinite(end)]
    inside = 1 - sum((distribution.log_prob(torch.zeros_like(value) + end).exp() for end in ends), 0 * value)
    clipped = (value <= distribution.low) | (value >= distribution.high)
    return torch.where(clipped, distribution.log_prob(value), inside.clamp_min(1e-6).log())


def sample_at(distribution: Distribution, level: Tensor) -> Tensor:
    """Draws with common random numbers: the quantiles at `level (..., *event)` if quick, and else seeded draws."""
    try:
        return quantile(distribution, level.clamp(1e-6, 1 - 1e-6), thorough=False).to(dtype_of(distribution))
    except NotImplementedError:
        with seeded(int(level.flatten()[0] * 2**24), level.device):
            return draw(distribution, level.device)
