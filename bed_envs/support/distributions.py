"""What `torch.distributions` lacks: censoring, a seed, a device, and sampling from noise that was drawn earlier."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, Transform, constraints

from bed_envs.support.errors import BedError
from bed_envs.support.seeding import integers

_TAIL = -12.0  # below this, erfc leaves float32


class Censored(Distribution):
    """What an instrument reads when `base` is clipped to [low, high]. Each end holds all the mass beyond it."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, base: Distribution, low: float = -math.inf, high: float = math.inf) -> None:
        if not low < high:
            raise BedError(f"Censored needs low < high, not low={low} and high={high}.")
        self.base, self.low, self.high, self.has_rsample = base, low, high, base.has_rsample
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """The closed interval."""
        return constraints.interval(self.low, self.high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Censored":
        """The same over a larger batch."""
        return Censored(self.base.expand(batch_shape), self.low, self.high)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Clipped draws of the base."""
        return self.base.rsample(sample_shape).clamp(self.low, self.high)

    def icdf(self, value: Tensor) -> Tensor:
        """Clipped quantiles of the base."""
        return self.base.icdf(value).clamp(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        """The base's log density inside, and the log of the mass beyond at an end."""
        log_prob = self.base.log_prob(value)
        for end, side in ((self.low, 1), (self.high, -1)):
            if (clipped := side * value <= side * end).any():
                log_prob = torch.where(clipped, self._log_mass(end, side, value), log_prob)
        return log_prob

    def _log_mass(self, end: float, side: int, like: Tensor) -> Tensor:
        """The log of the base's mass below `end` if `side` is 1, and above it if -1."""
        if isinstance(self.base, Normal):
            return log_normal_cdf(side * (end - self.base.loc) / self.base.scale)
        below = self.base.cdf(like.new_full((), end))
        return (below if side > 0 else 1 - below).clamp_min(1e-37).log()


def log_normal_cdf(z: Tensor) -> Tensor:
    """ln Phi(z), to a relative 1e-5 in the far tail. It is vectorised, which `torch.special.log_ndtr` is not."""
    near, far = z.clamp(_TAIL, 8), z.clamp_max(_TAIL)
    beyond = 0.5 * (_TAIL**2 - far.square()) - (far / _TAIL).log()
    return (0.5 * torch.erfc(near * -math.sqrt(0.5))).log() + beyond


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


def on_device(part: Any, device: torch.device) -> Any:
    """A copy of a distribution with its tensors in float32 on `device`, and without its argument checks."""
    if isinstance(part, Tensor):
        return part.to(device, torch.float32 if part.is_floating_point() else part.dtype)
    if isinstance(part, list):
        return [on_device(each, device) for each in part]
    if not isinstance(part, Distribution | Transform):
        return part
    clone = copy.copy(part)
    vars(clone).update({name: on_device(value, device) for name, value in vars(part).items()}, _validate_args=False)
    return clone


def quantile(distribution: Distribution, level: Tensor) -> Tensor:
    """The value at which the distribution function passes `level`; `NotImplementedError` if torch can't tell."""
    if distribution.support is constraints.boolean:
        return (level > distribution.log_prob(torch.zeros_like(level)).exp()).to(level.dtype)
    return distribution.icdf(level)


def log_prob_of_jumps(distribution: Distribution, value: Tensor) -> Tensor:
    """The log chance of what no gradient can pass through: a discrete value itself, or whether it was censored."""
    if not distribution.has_rsample:
        return distribution.log_prob(value)
    if not isinstance(distribution, Censored):
        return torch.zeros_like(value)
    ends = [end for end in (distribution.low, distribution.high) if math.isfinite(end)]
    inside = 1 - sum((distribution.log_prob(torch.full_like(value, end)).exp() for end in ends), 0 * value)
    clipped = (value <= distribution.low) | (value >= distribution.high)
    return torch.where(clipped, distribution.log_prob(value), inside.clamp_min(1e-6).log())


def sample_at(distribution: Distribution, level: Tensor) -> Tensor:
    """Draws that share their noise: the quantiles at `level` where torch can tell them, and else seeded draws."""
    try:
        return quantile(distribution, level.clamp(1e-6, 1 - 1e-6)).float()
    except NotImplementedError:
        with seeded(int(level.flatten()[0] * 2**24), level.device):
            return distribution.sample().float()
