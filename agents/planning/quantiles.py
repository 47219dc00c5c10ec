"""Fixed sets of uniform numbers, from which fantasized results are made by inverting a cdf."""

from functools import lru_cache

import torch
from torch import Tensor

from bed_envs.support.seeding import sobol, stream, uniform

EDGE = 1e-9  # quantiles keep this far from 0 and 1
_MAX_SOBOL_COLUMNS = 1000


@lru_cache(maxsize=64)
def sobol_columns(n_worlds: int, count: int, device: torch.device) -> Tensor:
    """Quasi-random quantiles `(n_worlds, count)`. Past Sobol's last column, the columns come again with a shift."""
    points = sobol(n_worlds, min(count, _MAX_SOBOL_COLUMNS)).to(device)
    columns = torch.arange(count, device=device)
    shifts = 0.618034 * (columns // _MAX_SOBOL_COLUMNS)
    return ((points[:, columns % _MAX_SOBOL_COLUMNS] + shifts) % 1).clamp(EDGE, 1 - EDGE)


@lru_cache(maxsize=256)
def latin_hypercube(n_worlds: int, count: int, device: torch.device, purpose: str, *indices: int) -> Tensor:
    """Quantiles `(n_worlds, count)`. Each column has one from each of equal strata, in an order of its own."""
    order, within = uniform(stream(0, purpose, *indices), 2, n_worlds, count).double()
    return ((order.argsort(0) + within) / n_worlds).clamp(EDGE, 1 - EDGE).to(device)
