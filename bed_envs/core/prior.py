"""A user's prior, seen as a density over points of R^P, where Metropolis moves and networks need no bounds."""

import math
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from bed_envs.support.distributions import on_device, seeded
from bed_envs.support.errors import BedError, check_int

MAX_PARAMETERS, MAX_EXCHANGEABLE = 50, 4
FAR = 25.0  # a fall in log density, after which the prior has next to no mass and a likelihood may overflow
_CPU = torch.device("cpu")


class Prior:
    """One distribution, or independent ones by name. `constrain` turns points into what the user's functions take.

    Attributes:
        dim: P.
        blocks: `(blocks, P)`, the coordinates that belong together: a name, an exchangeable part, or else each alone.
        relabellings: `(R, P)`, the orders of the coordinates that change nothing. The first is the identity.
        mean: `(P,)`, of the points.
        sd: `(P,)`, likewise.
        floor: a log density that fewer than one draw in a million million falls below.
    """

    def __init__(self, prior: Distribution | Mapping[str, Distribution], exchangeable: bool = False) -> None:
        self.names = list(prior) if isinstance(prior, Mapping) else None
        parts = list(prior.values()) if isinstance(prior, Mapping) else [prior]
        if not parts or not all(isinstance(part, Distribution) for part in parts):
            raise BedError(f"prior must be a torch distribution, or a dict of them by name, not {prior!r}.")
        self._copies = {_CPU: on_device(parts, _CPU)}
        with seeded(0, _CPU), _CPU:
            self._shapes = [_bijection(part).inv(part.sample()).shape for part in self._copies[_CPU]]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.dim = check_int("the number of parameters", sum(self._sizes), 1, MAX_PARAMETERS)
        sizes = self._sizes if len(parts) > 1 else [1] * self.dim
        self.relabellings = torch.arange(self.dim, device=_CPU)[None]
        if exchangeable:
            if len(parts) > 1 or not self._shapes[0]:
                raise BedError("exchangeable=True needs one distribution whose first axis lists the parts.")
            count = check_int("the number of exchangeable parts", self._shapes[0][0], 1, MAX_EXCHANGEABLE)
            sizes, rows = [self.dim // count] * count, self.relabellings.view(count, -1)
            self.relabellings = torch.stack([rows[list(order)].flatten() for order in permutations(range(count))])
        self.blocks = torch.block_diag(*(torch.ones(1, size, device=_CPU) for size in sizes))
        points = self.sample(4096, torch.Generator(_CPU).manual_seed(0))
        if not (points.isfinite().all() and self.log_density(points).isfinite().all()):
            raise BedError("The prior gives draws or densities that are not finite in float32. Narrow it.")
        self.mean, self.sd = points.mean(0), points.std(0)
        self.floor = float(self.log_density(points).amin()) - FAR

    def sample(self, count: int, rng: torch.Generator) -> Tensor:
        """Points `(count, P)` on the generator's device."""
        with seeded(rng, _CPU), _CPU:
            points = [_bijection(part).inv(part.sample((count,))).reshape(count, -1) for part in self._copies[_CPU]]
        return by_coordinate(torch.cat(points, 1).to(rng.device))

    def constrain(self, points: Tensor) -> Any:
        """The parameters at `points (..., P)`: a tensor `(..., *shape)`, or a dict of them if the prior has names."""
        values = [_bijection(part)(free) for part, free in self._split(points)]
        return values[0] if self.names is None else dict(zip(self.names, values, strict=True))

    def log_density(self, points: Tensor) -> Tensor:
        """The log density `(...)` of `points (..., P)`, with the Jacobian of `constrain`."""
        total = torch.zeros_like(points[..., 0])
        for part, free in self._split(points):
            bijection = _bijection(part)
            value = bijection(free)
            for term in (part.log_prob(value), bijection.log_abs_det_jacobian(free, value)):
                total = total + term[..., None].sum(list(range(total.dim(), term.dim() + 1)))
        return total

    def _split(self, points: Tensor) -> list[tuple[Distribution, Tensor]]:
        if points.device not in self._copies:
            self._copies[points.device] = on_device(self._copies[_CPU], points.device)
        pieces = zip(points.split(self._sizes, -1), self._shapes, strict=True)
        shaped = [piece.unflatten(-1, shape) if shape else piece[..., 0] for piece, shape in pieces]
        return list(zip(self._copies[points.device], shaped, strict=True))


def by_coordinate(points: Tensor) -> Tensor:
    """The same `points (..., N, P)`, stored so that each coordinate is contiguous: a CPU then vectorises over N."""
    return points.mT.contiguous().mT


def _bijection(part: Distribution) -> Any:
    try:
        return biject_to(part.support)
    except NotImplementedError as error:
        raise BedError(
            f"The prior's {type(part).__name__} is not continuous. Threshold a continuous parameter in the likelihood, "
            "or use Diagnosis-v0 for a finite set of hidden states."
        ) from error
