"""The discrete parts of a prior: whole numbers, and the rows of a table of draws."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Categorical, Distribution, constraints

from bed_envs.core.mechanistic.parts import NamedValues, PriorPart
from bed_envs.support.densities import bounds_of, is_transformed_discrete, log_density, support_of
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.numbers import numbers_of

MAX_ROWS = 100_000  # of a table of draws
_JITTER = 0.98  # the width around a whole number over which a draw's coordinate is spread
_CPU = torch.device("cpu")


class DiscretePart(PriorPart):
    """A distribution of whole numbers. Each spreads its chance over the unit interval around it, to give a density."""

    discrete = True

    def __init__(self, name: str, distribution: Distribution) -> None:
        self.name, self.distribution, self.shape = name, distribution, distribution.batch_shape
        ends = bounds_of(support_of(distribution))
        self.low, self.high = (torch.as_tensor(end).float().expand(self.shape) for end in ends)
        self.n_states = math.prod((self.high - self.low + 1).flatten().tolist())
        with seeded(0, _CPU):
            self.dtype = distribution.sample().dtype

    def sample(self, count: int) -> Tensor:
        """Random coordinates `(count, *shape)`, which rounding can't carry to a neighbour."""
        return self.distribution.sample((count,)) + _JITTER * (torch.rand(count, *self.shape) - 0.5)

    def values(self, coordinates: Tensor) -> NamedValues:
        """The parameter, in the type of the distribution's own draws."""
        return {self.name: coordinates.round().clamp(self.low, self.high).to(self.dtype)}

    def log_density(self, coordinates: Tensor) -> Tensor:
        """The log chance of the nearest whole numbers."""
        return self._sum_over_coordinates(log_density(self.distribution, coordinates.round()), coordinates)

    def nearest(self, values: NamedValues) -> Tensor:
        """The values themselves, which must be among the distribution's."""
        value = values[self.name].float()
        wrong = (value != value.round()) | (value < self.low) | (value > self.high)
        if wrong.any():
            ends = f"{float(self.low.amin()):g} to {float(self.high.amax()):g}"
            raise BedError(f"{self.name} is a whole number from {ends}, so it can't be {float(value[wrong][0]):g}.")
        return value

    def atoms(self) -> Tensor:
        """Every combination of its whole numbers, `(n_states, *shape)`."""
        ends = zip(self.low.flatten().tolist(), self.high.flatten().tolist(), strict=True)
        return torch.cartesian_prod(*(torch.arange(low, high + 1) for low, high in ends)).view(-1, *self.shape)


class ShiftedCountPart(DiscretePart):
    """A count that is shifted or scaled, such as 1 + Poisson. Its coordinates are the count's."""

    def __init__(self, name: str, distribution: td.TransformedDistribution) -> None:
        super().__init__(name, distribution.base_dist)
        self.transforms = distribution.transforms

    def values(self, coordinates: Tensor) -> NamedValues:
        """The count, shifted or scaled."""
        return {self.name: td.ComposeTransform(self.transforms)(super().values(coordinates)[self.name])}

    def nearest(self, values: NamedValues) -> Tensor:
        """The counts behind the values, which must be among the distribution's."""
        counts = td.ComposeTransform(self.transforms).inv(values[self.name].double())
        wrong = ((counts - counts.round()).abs() > 1e-3) | (counts < self.low - 0.5) | (counts > self.high + 0.5)
        if wrong.any():
            raise BedError(f"The prior never gives {self.name} the value {float(values[self.name][wrong][0]):g}.")
        return counts.round()


class TablePart(DiscretePart):
    """A table of N draws, as `columns (N, ...)` by name. Its one coordinate is the number of a row."""

    def __init__(self, columns: NamedValues, chances: Categorical | None = None) -> None:
        count = len(next(iter(columns.values())))
        super().__init__("row", Categorical(torch.ones(count)) if chances is None else chances)
        self.columns = columns

    def values(self, coordinates: Tensor) -> NamedValues:
        """The cells of the rows that the coordinates name."""
        rows = super().values(coordinates)["row"]
        return {name: column[rows] for name, column in self.columns.items()}

    def nearest(self, values: NamedValues) -> Tensor:
        """The number of the row that differs least from each of the values, in deviations of each column."""
        table = torch.cat([column.reshape(len(column), -1).double() for column in self.columns.values()], 1)
        wanted = torch.cat([values[name].reshape(len(values[name]), -1).double() for name in self.columns], 1)
        distinct, places = wanted.view(-1, table.shape[1]).unique(dim=0, return_inverse=True)
        scale = table.std(0, correction=0).clamp_min(1e-20)
        rows = torch.stack([((table - each) / scale).square().sum(1).argmin() for each in distinct])
        return rows[places].view(-1, *self.shape).float()


def discrete_part(name: str, distribution: Any) -> DiscretePart:
    """The part for a user's discrete distribution, which is on the CPU and not wrapped in `Independent`."""
    if support_of(distribution) is constraints.one_hot:
        return TablePart({name: torch.eye(distribution.event_shape[0])}, Categorical(distribution.probs))
    if distribution.event_shape:
        kind = type(distribution).__name__
        raise BedError(f"The prior's {kind} ties several counts together. Give a table of its draws.")
    return (
        ShiftedCountPart(name, distribution)
        if is_transformed_discrete(distribution)
        else DiscretePart(name, distribution)
    )


def checked_draws(columns: Mapping[str, Any]) -> NamedValues:
    """A user's columns of draws as tensors `(N, ...)`, which must hold finite numbers and be of one length."""
    table = {name: numbers_of(f"The column {name!r} of the table of draws", cells) for name, cells in columns.items()}
    if not table:
        raise BedError("The table of draws has no parameters.")
    lengths = {name: len(column) if column.dim() else 0 for name, column in table.items()}
    if constants := [name for name, column in table.items() if not column.dim()]:
        raise BedError(f"The prior's {constants[0]!r} is one number. Put a constant in your functions instead.")
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise BedError(f"A table of draws needs columns of one length, with a row for each draw, not of {lengths}.")
    check_int("the number of draws in the table", max(lengths.values()), 1, MAX_ROWS)
    return table
