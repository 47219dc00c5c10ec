"""Any distribution as a function of independent standard normal scores, and back (Rosenblatt 1952).

For a normal that is loc + scale z, the non-centred form. For most others it is the quantile at Phi(z).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution
from torch.special import ndtri

from bed_envs.support.densities import DEFINING_METHODS, inherits, log_tail, support_of, uses_torch_sampler
from bed_envs.support.distributions import quantile

MAX_SCORE = 8.0  # beyond which float64 can't tell Phi(z) from 1
_BISECTIONS = 40


def from_scores(distribution: Any, scores: Tensor) -> Tensor:
    """The values that `scores (*batch, ...)` stand for. `NotImplementedError` if the distribution has no quantiles."""
    if _is(distribution, td.Independent):
        return from_scores(distribution.base_dist, scores)
    if _is(distribution, td.Normal):
        return distribution.loc + distribution.scale * scores
    if _is(distribution, td.MultivariateNormal):
        return distribution.loc + (distribution.scale_tril * scores[..., None, :]).sum(-1)
    if _is(distribution, td.Dirichlet):
        amounts = from_scores(_gammas(distribution), scores)
        return amounts / amounts.sum(-1, keepdim=True)
    if _is_bijection_of_another(distribution):
        return td.ComposeTransform(distribution.transforms)(from_scores(distribution.base_dist, scores))
    if _is(distribution, td.MixtureSameFamily) and not distribution.event_shape:
        return _mixture_quantile(distribution, scores)
    if distribution.event_shape:
        raise NotImplementedError(f"{type(distribution).__name__} ties several numbers together")
    return quantile(distribution, _levels(scores))


def to_scores(distribution: Any, values: Tensor) -> Tensor:
    """The inverse of `from_scores`. Where many scores give one value, as for a count, it is a middling one."""
    if _is(distribution, td.Independent):
        return to_scores(distribution.base_dist, values)
    if _is(distribution, td.Normal):
        return (values - distribution.loc) / distribution.scale
    if _is(distribution, td.MultivariateNormal):
        offsets = (values - distribution.loc)[..., None]
        return torch.linalg.solve_triangular(distribution.scale_tril, offsets, upper=False)[..., 0]
    if _is(distribution, td.Dirichlet):
        return to_scores(_gammas(distribution), values * distribution.concentration.sum(-1, keepdim=True))
    if _is_bijection_of_another(distribution):
        return to_scores(distribution.base_dist, td.ComposeTransform(distribution.transforms).inv(values))
    if support_of(distribution).is_discrete:
        ends = torch.full_like(values, -MAX_SCORE), torch.full_like(values, MAX_SCORE)
        first = _bisected(lambda scores: from_scores(distribution, scores) >= values, *ends)
        last = _bisected(lambda scores: from_scores(distribution, scores) > values, *ends)
        return ndtri((_levels(first) + _levels(last)) / 2)
    log_below = log_tail(distribution, values, 1).double()
    below, above = log_below.exp(), -log_below.expm1()
    return torch.where(below < above, ndtri(below), -ndtri(above))


def _is(distribution: Distribution, family: type) -> bool:
    return inherits(distribution, family, *DEFINING_METHODS)


def _is_bijection_of_another(distribution: Any) -> bool:
    is_transformed = isinstance(distribution, td.TransformedDistribution) and uses_torch_sampler(distribution)
    return is_transformed and all(each.bijective for each in distribution.transforms)


def _gammas(dirichlet: td.Dirichlet) -> td.Gamma:
    """The amounts whose shares follow the `dirichlet`."""
    return td.Gamma(dirichlet.concentration, torch.ones_like(dirichlet.concentration), validate_args=False)


def _levels(scores: Tensor) -> Tensor:
    return torch.special.log_ndtr(scores.clamp(-MAX_SCORE, MAX_SCORE)).exp()


def _mixture_quantile(mixture: td.MixtureSameFamily, scores: Tensor) -> Tensor:
    """It lies between the components' own quantiles at the same level."""
    components = mixture.component_distribution
    each = from_scores(components, scores[..., None].expand(components.batch_shape))
    log_levels = _levels(scores).log()
    found = _bisected(lambda values: log_tail(mixture, values, 1) >= log_levels, each.amin(-1), each.amax(-1))
    return found.round() if support_of(mixture).is_discrete else found


@torch.no_grad()
def _bisected(is_past: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """The least points from `low` to `high` at which `is_past` holds."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        past = is_past(middle)
        low, high = low.where(past, middle), middle.where(past, high)
    return high
