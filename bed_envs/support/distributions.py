"""What `torch.distributions` lacks: censoring, a seed, lists of results, and sampling from noise drawn earlier."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import (
    Binomial,
    Categorical,
    Distribution,
    Independent,
    MultivariateNormal,
    Normal,
    constraints,
)

from bed_envs.support.densities import OWN_FORMULAS, by_scipy, ends_of, log_density, log_tail, on_device, support_of
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import integers

_REACH = 8  # deviations, and as many units again, beyond which a count's tail is not listed


class Censored(Distribution):
    """What an instrument reads when `base` is clipped to [low, high]. Each end holds all the mass beyond it.

    An end may be a tensor that broadcasts with the base, as when the design is how long to wait.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, base: Distribution, low: Any = -math.inf, high: Any = math.inf) -> None:
        ordered = low < high
        if not (ordered.all() if torch.is_tensor(ordered) else ordered):
            raise BedError(f"Censored needs low < high, not low={low} and high={high}.")
        if base.event_shape:
            raise BedError("Censored takes a distribution of one number. For several: Independent(Censored(...), 1).")
        if torch.is_tensor(ordered):
            base = base.expand(torch.broadcast_shapes(base.batch_shape, ordered.shape))
        self.base, self.low, self.high, self.has_rsample = base, low, high, base.has_rsample
        super().__init__(base.batch_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """The closed interval."""
        return constraints.interval(self.low, self.high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Censored":
        """The same over a larger batch."""
        return Censored(self.base.expand(batch_shape), self.low, self.high)

    def clip(self, value: Tensor) -> Tensor:
        """What the instrument reads."""
        return value.float().clamp(min=self.low).clamp(max=self.high)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Clipped draws of the base."""
        return self.clip(self.base.sample(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """The same, with gradients."""
        return self.clip(self.base.rsample(sample_shape))

    def icdf(self, value: Tensor) -> Tensor:
        """Clipped quantiles of the base."""
        return self.clip(self.base.icdf(value))

    def log_prob(self, value: Tensor) -> Tensor:
        """The base's log density inside, and the log of the mass beyond at an end."""
        log_prob = log_density(self.base, value)
        at_low, at_high = value == self.low, value == self.high
        ends = [(at_low, 1), (at_high, -1)]
        if isinstance(self.base, Normal):  # by symmetry, both tails take one pass
            ends = [(at_low | at_high, 1 - 2.0 * at_high)]
        for clipped, side in ends:
            if clipped.any():
                log_prob = torch.where(clipped, log_tail(self.base, value, side), log_prob)
        outside = (value < self.low) | (value > self.high)
        return log_prob.masked_fill(outside, -math.inf) if outside.any() else log_prob


OWN_FORMULAS[Censored] = Censored.log_prob


@contextmanager
def seeded(seed: int | torch.Generator, device: torch.device) -> Iterator[None]:
    """Seed the generator that `Distribution.sample` reads, by a number or from a stream, and restore it afterwards."""
    seed = int(integers(seed, 2**62)) if isinstance(seed, torch.Generator) else seed
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        index = (torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None
        (torch.default_generator if index is None else torch.cuda.default_generators[index]).manual_seed(seed)
        yield


@contextmanager
def validation(enabled: bool) -> Iterator[None]:
    """Switch the argument checks of the distributions that are made inside."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(enabled)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def listed(distribution: Distribution, most: int = 64) -> Tensor | None:
    """The values `(Z, *event)` that any of a batch may take, if they are at most `most` but for a negligible tail."""
    if isinstance(distribution, Independent):
        each, count = listed(distribution.base_dist, most), distribution.event_shape.numel()
        if each is None or each.dim() > 1 or len(each) ** count > most:
            return None
        return torch.cartesian_prod(*[each] * count).view(-1, *distribution.event_shape)
    if isinstance(distribution, Censored):
        if torch.is_tensor(distribution.low) or torch.is_tensor(distribution.high):
            return None
        each = _counts(distribution.base, most, distribution.high)
        return None if each is None else distribution.clip(each).unique()
    if distribution.support is constraints.one_hot:
        return distribution.enumerate_support(expand=False).flatten(1).float()
    return _counts(distribution, most, math.inf)


def _counts(distribution: Distribution, most: int, cap: float) -> Tensor | None:
    """The whole numbers `(Z,)` that a distribution may give, as far as `cap`."""
    support = support_of(distribution)
    if distribution.event_shape or not support.is_discrete:
        return None
    low, high = ends_of(support)
    low, high = (
        float(low.amin() if torch.is_tensor(low) else low),
        float(high.amax() if torch.is_tensor(high) else high),
    )
    try:
        centre = distribution.mean
        reach = float((centre + _REACH * (distribution.stddev + 1)).amax()) if high > most else high
    except NotImplementedError:
        return None
    high = min(high, cap + 1, reach)  # a Categorical's mean is NaN, which `min` passes over
    return torch.arange(low, math.floor(high) + 1, device=centre.device).float() if high - low < most else None


def quantile(distribution: Distribution, level: Tensor, thorough: bool = True) -> Tensor:
    """The values at uniform `level (..., *event)`; `NotImplementedError` if they can't be told.

    Unless `thorough`, it doesn't ask SciPy, which takes some microseconds for each.
    """
    if isinstance(distribution, Independent):
        return quantile(distribution.base_dist, level, thorough)
    if isinstance(distribution, Censored):
        return distribution.clip(quantile(distribution.base, level, thorough))
    if isinstance(distribution, MultivariateNormal):
        return distribution.loc + (distribution.scale_tril * torch.special.ndtri(level)[..., None, :]).sum(-1)
    if distribution.support is constraints.boolean:
        return (level > log_density(distribution, torch.zeros_like(level)).exp()).to(level.dtype)
    if isinstance(distribution, Categorical):
        return (level[..., None] > distribution.probs.cumsum(-1)[..., :-1]).sum(-1).to(level.dtype)
    if isinstance(distribution, Binomial) and (counts := listed(distribution, 16)) is not None:
        counts = counts.view(-1, *[1] * max(len(distribution.batch_shape), level.dim()))
        passed = level > log_density(distribution, counts).exp().cumsum(0)
        return passed.sum(0).minimum(distribution.total_count).to(level.dtype)
    try:
        return distribution.icdf(level)
    except NotImplementedError:
        if not thorough:
            raise
        return by_scipy("ppf", distribution, level)


def log_prob_of_jumps(distribution: Distribution, value: Tensor) -> Tensor:
    """The log chance of what no gradient can pass through: a discrete value itself, or whether it was censored."""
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
    """Draws that share their noise: the quantiles at `level (..., *event)` if they are quick, and else seeded draws."""
    try:
        return quantile(distribution, level.clamp(1e-6, 1 - 1e-6), thorough=False).float()
    except NotImplementedError:
        with seeded(int(level.flatten()[0] * 2**24), level.device):
            return on_device(distribution, level.device).sample().float()
