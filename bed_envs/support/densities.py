"""Supports, log densities and tails of torch's distributions, right where torch's own are wrong, coarse or missing."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import _InverseTransform

from bed_envs.support.dtypes import default_dtype

# The methods by which a subclass can be another distribution.
DEFINING_METHODS = "sample", "rsample", "log_prob", "cdf", "icdf"
_ASYMPTOTIC_BELOW = -12.0  # below this, erfc leaves float32
_MIN_LOG_MASS = -700.0  # of a tail, below which float64 can't tell
_FLOAT32 = torch.finfo(torch.float32)
_COUNT_TOLERANCE = 1e-3  # what rounding may leave of a count that was scaled and shifted, and back


def unbroadcast(values: Tensor) -> Tensor:
    """`values` with each axis that was only broadcast cut to length 1, so that nothing is computed twice."""
    if 0 not in values.stride():
        return values
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def on_device(part: Any, device: torch.device, dtype: torch.dtype | None = torch.float32) -> Any:
    """A copy of a distribution on `device`, without its argument checks. Its real tensors get `dtype`, unless None."""
    if isinstance(part, Tensor):
        return (
            unbroadcast(part).to(device, dtype if dtype and part.is_floating_point() else part.dtype).expand(part.shape)
        )
    if isinstance(part, list):
        return [on_device(each, device, dtype) for each in part]
    if not isinstance(part, Distribution | Transform):
        return part
    if type(part) is td.MixtureSameFamily and part.mixture_distribution.batch_shape != part.batch_shape:
        choices = part.mixture_distribution.expand(part.batch_shape)  # or it can't sample
        part = td.MixtureSameFamily(choices, part.component_distribution, validate_args=False)
    clone = object.__new__(type(part))
    fields = vars(part) | {"_validate_args": False}
    if isinstance(part, Transform) and not isinstance(part, _InverseTransform):
        fields["_inv"] = None  # its inverse points back at it, and is made again when asked for
    vars(clone).update({name: on_device(value, device, dtype) for name, value in fields.items()})
    return clone


def dtype_of(part: Any) -> torch.dtype:
    """float64 if any tensor of a distribution has it, and else float32."""
    return torch.float64 if _has_float64(part) else torch.float32


def _has_float64(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.dtype == torch.float64
    if isinstance(part, Distribution | _InverseTransform):
        part = list(vars(part).values())
    elif isinstance(part, Transform):
        part = [each for name, each in vars(part).items() if name != "_inv"]  # which points back
    return isinstance(part, list) and any(map(_has_float64, part))


def inherits(distribution: Distribution, family: Any, *methods: str) -> bool:
    """Whether a distribution is of `family` and overrides none of its `methods`, so that its formulas apply."""
    kind = type(distribution)
    return issubclass(kind, family) and all(getattr(kind, name) is getattr(family, name) for name in methods)


def matches_sampler(distribution: Distribution, *names: str) -> bool:
    """Whether attributes such as "icdf" match the distribution's sampler, and not just a parent class's."""
    for kind in type(distribution).__mro__:
        names = tuple(name for name in names if name not in vars(kind))
        if not names or kind.__module__.startswith("torch."):
            return True
        if "sample" in vars(kind) or "rsample" in vars(kind):
            return False
    return True


def uses_torch_sampler(distribution: Distribution) -> bool:
    """Whether a distribution samples by the code of one of torch's own classes."""
    return all(getattr(type(distribution), name).__module__.startswith("torch.") for name in ("sample", "rsample"))


def is_transformed_discrete(distribution: Distribution) -> bool:
    """Whether a distribution is a transformed discrete one, such as 1 + Poisson."""
    return isinstance(distribution, td.TransformedDistribution) and support_of(distribution.base_dist).is_discrete


def support_of(distribution: Distribution) -> Constraint:
    """A distribution's true support. Torch gives the whole line for a shifted or scaled one, and some give none."""
    if isinstance(distribution, td.Independent):
        return constraints.independent(support_of(distribution.base_dist), distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, td.MixtureSameFamily):
        return _mixture_support(support_of(distribution.component_distribution))
    if type(distribution).support is td.TransformedDistribution.support:  # a subclass that names its own is right
        return _transformed_support(distribution)
    if isinstance(distribution, td.GeneralizedPareto) and (distribution.concentration >= 0).all():
        return constraints.greater_than_eq(distribution.loc)  # torch names an interval up to infinity
    try:
        support = distribution.support
    except NotImplementedError:
        support = None
    return support or constraints.independent(constraints.real, len(distribution.event_shape))


def bounds_of(support: Constraint) -> tuple[Any, Any]:
    """The least and the greatest value of each number of a `support`, which may be infinite."""
    if isinstance(support, constraints.independent):
        return bounds_of(support.base_constraint)
    if support is constraints.boolean:
        return 0, 1
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def nudged_inside(values: Tensor, support: Constraint) -> Tensor:
    """`values`, off the ends of a continuous support, where rounding may put them and the density may be infinite.

    They stay off 0 and 1 in float32 too, in which an observation shows them.
    """
    if support.is_discrete:
        return values
    low, high = bounds_of(support)
    if torch.is_tensor(low) or math.isfinite(low):
        low = torch.as_tensor(low).to(values)
        values = values.maximum(low.nextafter(low.new_tensor(math.inf)).where(low != 0, _FLOAT32.tiny))
    if torch.is_tensor(high) or math.isfinite(high):
        high = torch.as_tensor(high).to(values)
        values = values.minimum(high.nextafter(high.new_tensor(-math.inf)).where(high != 1, 1 - _FLOAT32.eps / 2))
    return values


def log_density(distribution: Distribution, value: Tensor) -> Tensor:
    """The log density or chance of `value` in float32, which is minus infinity where it is impossible."""
    if value.dtype == torch.float64:  # digits that the distribution lacks would set a value beside an end of it
        value = value.to(dtype_of(distribution))
    return LOG_DENSITY_FORMULAS.get(type(distribution), _generic_log_density)(distribution, value).float()


def log_tail(distribution: Any, end: Tensor, side: Any) -> Tensor:
    """The log of the mass at or below `end` if `side` is 1, and at or above it if -1."""
    if inherits(distribution, td.Normal, *DEFINING_METHODS):
        return log_normal_cdf(side * (end - distribution.loc) / distribution.scale)
    if inherits(distribution, td.Exponential, *DEFINING_METHODS):
        beyond = -distribution.rate * end.clamp_min(0)
        return beyond if side < 0 else (-beyond.expm1()).log().clamp_min(_MIN_LOG_MASS)
    if inherits(distribution, td.MixtureSameFamily, *DEFINING_METHODS):
        each = log_tail(distribution.component_distribution, end[..., None], side)
        return (each + distribution.mixture_distribution.logits).logsumexp(-1)
    if any(inherits(distribution, family, *DEFINING_METHODS) for family in (td.LogNormal, td.Weibull)):
        for transform in reversed(distribution.transforms):
            end = transform.inv(end.clamp_min(1e-37))
        return log_tail(distribution.base_dist, end, side)
    if is_transformed_discrete(distribution) and inherits(distribution, td.TransformedDistribution, *DEFINING_METHODS):
        side = side * math.prod(int(torch.as_tensor(each.sign).flatten()[0]) for each in distribution.transforms)
        return log_tail(distribution.base_dist, _base_count(distribution, end), side)
    if not matches_sampler(distribution, "cdf"):
        raise NotImplementedError(f"{type(distribution).__name__} has its own draws, and no cdf of its own")
    end = end.ceil() - 1 if side < 0 and support_of(distribution).is_discrete else end
    if type(distribution).cdf is Distribution.cdf:
        return by_scipy("logcdf" if side > 0 else "logsf", distribution, end).clamp_min(_MIN_LOG_MASS)
    below = _call_in_float64("cdf", distribution, end)
    return (below if side > 0 else 1 - below).clamp_min(math.exp(_MIN_LOG_MASS)).log().float()


def log_normal_cdf(z: Tensor) -> Tensor:
    """ln Phi(z), to a relative 1e-5 in the far tail. It is vectorised, which `torch.special.log_ndtr` is not."""
    near, far = z.clamp(_ASYMPTOTIC_BELOW, 8), z.clamp_max(_ASYMPTOTIC_BELOW)
    beyond = 0.5 * (_ASYMPTOTIC_BELOW**2 - far.square()) - (far / _ASYMPTOTIC_BELOW).log()
    return (0.5 * torch.erfc(near * -math.sqrt(0.5))).log() + beyond


def by_scipy(method: str, distribution: Distribution, value: Tensor) -> Tensor:
    """SciPy's `method`, such as "ppf", of the same distribution at `value`; `NotImplementedError` if it has none."""
    from scipy import stats

    match distribution if uses_torch_sampler(distribution) else None:
        case td.Poisson(rate=rate):
            family, arguments = stats.poisson, [rate]
        case td.Binomial(total_count=count, probs=chance):
            family, arguments = stats.binom, [count, chance]
        case td.NegativeBinomial(total_count=count, logits=logits):
            family, arguments = stats.nbinom, [count, (-logits.double()).sigmoid()]
        case td.Geometric(probs=chance):
            family, arguments = stats.nbinom, [torch.ones_like(chance), chance]
        case td.Gamma(concentration=shape, rate=rate):
            family, arguments = stats.gamma, [shape, torch.zeros_like(rate), 1 / rate]
        case td.Beta(concentration1=first, concentration0=second):
            family, arguments = stats.beta, [first, second]
        case td.StudentT(df=freedom, loc=centre, scale=scale):
            family, arguments = stats.t, [freedom, centre, scale]
        case _:
            raise NotImplementedError(f"{type(distribution).__name__} has no distribution function")
    arrays = [each.double().numpy(force=True) for each in (value, *arguments)]
    return torch.as_tensor(getattr(family, method)(*arrays), dtype=dtype_of(distribution), device=value.device)


class _Lattice(Constraint):
    """Separate values from `lower_bound` to `upper_bound`, which need not be whole."""

    is_discrete = True

    def __init__(self, lower_bound: Tensor, upper_bound: Tensor) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (self.lower_bound <= value) & (value <= self.upper_bound)


def _mixture_support(support: Constraint) -> Constraint:
    """One support that holds those of a mixture's components, which lie along the last axis."""
    low, high = bounds_of(support)
    if not (torch.is_tensor(low) or torch.is_tensor(high)):
        return support
    axis = -1 - support.event_dim
    low = low.amin(axis) if torch.is_tensor(low) and low.dim() > support.event_dim else low
    high = high.amax(axis) if torch.is_tensor(high) and high.dim() > support.event_dim else high
    discrete = _Lattice if isinstance(support, _Lattice) else constraints.integer_interval
    hull = discrete(low, high) if support.is_discrete else interval_between(low, high)
    return constraints.independent(hull, support.event_dim) if support.event_dim else hull


def _transformed_support(distribution: Any) -> Constraint:
    """The support of a `TransformedDistribution`: monotone transforms take ends to ends."""
    inner, transforms = support_of(distribution.base_dist), distribution.transforms
    if inner is constraints.simplex or not all(each.bijective and not each.domain.event_dim for each in transforms):
        return distribution.support
    ends = [
        end if torch.is_tensor(end) else torch.tensor(end, dtype=dtype_of(distribution), device="cpu")
        for end in bounds_of(inner)
    ]
    for transform in transforms:
        ends = [transform(end) for end in ends]
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    support = _Lattice(low, high) if inner.is_discrete else interval_between(low, high)
    return constraints.independent(support, len(distribution.event_shape)) if distribution.event_shape else support


def interval_between(low: Any, high: Any) -> Constraint:
    """The support from `low` to `high`, either of which may be infinite."""
    below, above = (end.isfinite().all() if torch.is_tensor(end) else math.isfinite(end) for end in (low, high))
    if below and above:
        return constraints.interval(low, high)
    if below:
        return constraints.greater_than_eq(low)
    return constraints.less_than(high) if above else constraints.real


def _generic_log_density(distribution: Any, value: Tensor) -> Tensor:
    """The distribution's own log density in float64: in float32, torch's formulas fail for counts above 1e4."""
    if is_transformed_discrete(distribution) and inherits(distribution, td.TransformedDistribution, "log_prob"):
        return log_density(distribution.base_dist, _base_count(distribution, value))
    log_prob = _call_in_float64("log_prob", distribution, value).float()
    if matches_sampler(distribution, "support"):
        return log_prob.where(support_of(distribution).check(value), -math.inf)
    return log_prob.masked_fill(log_prob.isnan(), -math.inf)  # its draws may lie outside the support that it inherits


def _call_in_float64(method: str, distribution: Distribution, value: Tensor) -> Tensor:
    """The distribution's own `method` in float64, or in float32 if that is all that it was written for."""

    def in_type(dtype: torch.dtype) -> Tensor:
        return getattr(on_device(distribution, value.device, dtype), method)(value.to(dtype))

    with suppress(RuntimeError):
        return in_type(torch.float64)
    with suppress(RuntimeError), default_dtype(torch.float64):  # its constants may clash with float64
        return in_type(torch.float64)
    with default_dtype(torch.float32):
        return in_type(torch.float32)


def _base_count(distribution: Any, value: Tensor) -> Tensor:
    """The base distribution's count that the transforms take to `value`. Its probability has no Jacobian."""
    for transform in reversed(distribution.transforms):
        value = transform.inv(value)
    return value.round().where((value - value.round()).abs() < _COUNT_TOLERANCE, value)


def _normal_log_density(normal: td.Normal, value: Tensor) -> Tensor:
    scale = unbroadcast(normal.scale)
    z = (value - normal.loc) / scale
    return torch.addcmul(-(scale * math.sqrt(2 * math.pi)).log(), z, z, value=-0.5)


def _bernoulli_log_density(bernoulli: td.Bernoulli, value: Tensor) -> Tensor:
    """The exact Bernoulli log density. Torch clamps a probability of 0 to 1e-7, here and in the next two."""
    sign, neither = 2 * value - 1, ((value == 0) | (value == 1)).float().log()
    if "logits" in vars(bernoulli):
        return torch.nn.functional.logsigmoid(sign * bernoulli.logits) + neither
    return torch.addcmul(1 - value + neither, sign, bernoulli.probs).clamp_(0, 1).log()


def _binomial_log_density(binomial: td.Binomial, value: Tensor) -> Tensor:
    count, hits = unbroadcast(binomial.total_count).double(), value.double()
    misses = count - hits
    log_ways = (count + 1).lgamma() - (hits + 1).lgamma() - (misses + 1).lgamma()
    log_ways = log_ways.where((hits >= 0) & (misses >= 0) & (hits % 1 == 0), -math.inf)
    if "logits" in vars(binomial):
        logits = binomial.logits.double()
        return (log_ways + hits * logits - count * torch.nn.functional.softplus(logits, threshold=40)).float()
    chance = binomial.probs.double().clamp(0, 1)
    return (log_ways + torch.xlogy(hits.clamp_min(0), chance) + torch.xlogy(misses.clamp_min(0), 1 - chance)).float()


def _categorical_log_density(categorical: td.Categorical, value: Tensor) -> Tensor:
    logits = categorical.logits if "logits" in vars(categorical) else categorical.probs.log()
    rows = value.long().clamp(0, logits.shape[-1] - 1)
    shape = torch.broadcast_shapes(rows.shape, logits.shape[:-1])
    log_prob = logits.expand(*shape, -1).gather(-1, rows.expand(shape)[..., None])[..., 0]
    return log_prob.float().where(rows == value, -math.inf)


def _independent_log_density(independent: td.Independent, value: Tensor) -> Tensor:
    each, axes = log_density(independent.base_dist, value), independent.reinterpreted_batch_ndims
    return each.flatten(-axes).sum(-1) if axes else each


def _mixture_log_density(mixture: td.MixtureSameFamily, value: Tensor) -> Tensor:
    each = log_density(mixture.component_distribution, value.unsqueeze(-1 - len(mixture.event_shape)))
    return (each + mixture.mixture_distribution.logits).logsumexp(-1).float()


LOG_DENSITY_FORMULAS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    td.Normal: _normal_log_density,
    td.Bernoulli: _bernoulli_log_density,
    td.Binomial: _binomial_log_density,
    td.Categorical: _categorical_log_density,
    td.Independent: _independent_log_density,
    td.MixtureSameFamily: _mixture_log_density,
}
