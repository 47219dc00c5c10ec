"""What the parts of a prior share. The parts themselves are in `continuous`, `discrete` and `conditional`."""

import math

import torch
from torch import Tensor

from bed_envs.support.densities import on_device

NamedValues = dict[str, Tensor]  # parameters by name, each `(..., *shape)`


class PriorPart:
    """One factor of a prior: a density over unconstrained coordinates of its own, and their map to its parameters.

    Attributes:
        shape: the shape of one draw's coordinates.
        n_states: how many values the part can take, which is infinite for a continuous part.
    """

    name: str
    shape: torch.Size
    n_states: float = math.inf
    discrete = False

    def sample(self, count: int) -> Tensor:
        """Random coordinates `(count, *shape)`, from torch's global generator."""
        raise NotImplementedError

    def values(self, coordinates: Tensor) -> NamedValues:
        """The parameters that any finite `coordinates (..., *shape)` stand for."""
        raise NotImplementedError

    def values_given(self, coordinates: Tensor, earlier: NamedValues) -> NamedValues:
        """The same, given the values of the `earlier` parts. Only a level of a hierarchy depends on those."""
        return self.values(coordinates)

    def log_density(self, coordinates: Tensor) -> Tensor:
        """The log density `(...)` of `coordinates (..., *shape)`."""
        raise NotImplementedError

    def nearest(self, values: NamedValues) -> Tensor:
        """The coordinates `(B, *shape)` whose parameters are nearest to `values (B, ...)`."""
        raise NotImplementedError

    def atoms(self) -> Tensor:
        """The coordinates `(n_states, *shape)` of each state of a finite part."""
        raise NotImplementedError

    def shaped(self, flat: Tensor) -> Tensor:
        """Flat coordinates `(..., count)` in the part's own shape, `(..., *shape)`."""
        return flat.unflatten(-1, self.shape) if self.shape else flat[..., 0]

    def to(self, device: torch.device) -> "PriorPart":
        """A copy on `device`."""
        moved = object.__new__(type(self))
        for name, value in vars(self).items():
            if isinstance(value, dict):
                vars(moved)[name] = {key: column.to(device) for key, column in value.items()}
            else:
                vars(moved)[name] = on_device(value, device, None)
        return moved

    def _sum_over_coordinates(self, terms: Tensor, coordinates: Tensor) -> Tensor:
        """`terms`, summed over the axes that follow the leading ones of `coordinates`."""
        leading = coordinates.dim() - len(self.shape)
        return terms.flatten(leading).sum(-1) if terms.dim() > leading else terms
