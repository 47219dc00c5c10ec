"""How wrong the table model's own error bars may be. Every stated chance is averaged over this.

On real tables the model's deviations are about right on average, but too small on some tables and too large on others.
A Gaussian that takes them as known is too sure in its tails. So the real error is the model's times an unknown factor,
the doubt, which is log-normal. Its constants were fitted on the tuning tables; docs/campaigns.md has the method.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

_MEDIAN, _LOG_DEVIATION = 1.15, 0.5


def doubt(levels: Tensor) -> Tensor:
    """The factor on the model's deviations, at these quantile `levels`."""
    return _MEDIAN * (_LOG_DEVIATION * torch.special.ndtri(levels)).exp()


@cache
def doubt_nodes(count: int) -> tuple[Tensor, Tensor]:
    """Factors `(count,)` and their weights, to average a smooth function over the doubt: Gauss-Hermite quadrature."""
    z, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(count))
    return _MEDIAN * (_LOG_DEVIATION * z).exp(), weights / weights.sum()


def deviations(cov: Tensor, z: Tensor) -> Tensor:
    """Standard normal draws `z (B, W, R)` as errors with the covariances `cov (B, R, R)`, which may be singular."""
    var = cov.diagonal(dim1=1, dim2=2)
    jitter = 1e-6 * var + 1e-12 * var.amax(1, keepdim=True) + 1e-30
    root = torch.linalg.cholesky_ex(cov + jitter.diag_embed()).L
    return z @ root.mT * (var > 0)[:, None]


def even_levels(count: int) -> Tensor:
    """Quantile levels `(count,)` that each stand for an equal share of a distribution."""
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count
