"""The independent parts of a prior. Each maps some free real coordinates to the values of its named parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Categorical, Distribution, Independent, VonMises, biject_to, constraints
from torch.nn.functional import logsigmoid

from bed_envs.support.densities import ends_of, is_moved_count, log_density, on_device, support_of
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.numbers import numbers_of

MAX_ROWS = 100_000
_BEYOND_FLOAT32 = 1e5  # values that are so many times their range have only a hundred float32 numbers to take
_EDGE = 17.0  # a free coordinate at which float32 can't tell a value from the end of its range
_CPU = torch.device("cpu")

Values = dict[str, Tensor]  # by name, each `(..., *shape)`


class Part:
    """Free coordinates `(..., *shape)` with a density, and the parameters that they stand for.

    Attributes:
        states: how many values it can take, which is infinite for a continuous part.
    """

    name: str
    shape: torch.Size
    states: float = math.inf
    discrete = False

    def sample(self, count: int) -> Tensor:
        """Free coordinates `(count, *shape)`, from torch's global generator."""
        raise NotImplementedError

    def values(self, free: Tensor) -> Values:
        """The parameters at any finite `free (..., *shape)`."""
        raise NotImplementedError

    def log_density(self, free: Tensor) -> Tensor:
        """The log density `(...)` of `free (..., *shape)`."""
        raise NotImplementedError

    def nearest(self, values: Values) -> Tensor:
        """The free coordinates `(B, *shape)` whose parameters are nearest to `values (B, ...)`."""
        raise NotImplementedError

    def atoms(self) -> Tensor:
        """The free coordinates `(states, *shape)` of each state of a finite part."""
        raise NotImplementedError

    def shaped(self, flat: Tensor) -> Tensor:
        """Coordinates `(..., count)` as `(..., *shape)`."""
        return flat.unflatten(-1, self.shape) if self.shape else flat[..., 0]

    def to(self, device: torch.device) -> "Part":
        """A copy on `device`."""
        moved = object.__new__(type(self))
        for name, value in vars(self).items():
            if isinstance(value, dict):
                vars(moved)[name] = {key: column.to(device) for key, column in value.items()}
            else:
                vars(moved)[name] = on_device(value, device, None)
        return moved

    def _total(self, terms: Tensor, free: Tensor) -> Tensor:
        """`terms`, summed over the axes that follow the leading ones of `free`."""
        leading = free.dim() - len(self.shape)
        return terms.flatten(leading).sum(-1) if terms.dim() > leading else terms


class Continuous(Part):
    """A distribution with a density, whose support is mapped to the whole space."""

    def __init__(self, name: str, distribution: Distribution) -> None:
        self.name, self.distribution = name, distribution
        support = constraints.interval(-math.pi, math.pi) if _is_angle(distribution) else support_of(distribution)
        try:
            self.bijection = biject_to(support)
            self.shape = self.bijection.inverse_shape(distribution.batch_shape + distribution.event_shape)
            with seeded(0, _CPU):
                self.log_density(self.sample(1))
        except NotImplementedError as error:
            kind = type(distribution).__name__
            raise BedError(
                f"The prior's {kind} has no density over a known range. Give a table of its draws."
            ) from error
        self.low, self.high = ends_of(support)

    def sample(self, count: int) -> Tensor:
        """Free coordinates `(count, *shape)`."""
        return self._free(self.distribution.sample((count,)))

    def values(self, free: Tensor) -> Values:
        """The parameter."""
        return {self.name: self.bijection(free)}

    def log_density(self, free: Tensor) -> Tensor:
        """With the Jacobian. Near the end of a range, only float64 tells a value from the end itself."""
        if formula := _FREE_DENSITIES.get(type(self.distribution)):
            return self._total(formula(self.distribution, free), free)
        value = self.bijection(wide := free.double())
        stretch = self.bijection.log_abs_det_jacobian(wide, value)
        return (self._total(log_density(self.distribution, value), free) + self._total(stretch, free)).float()

    def nearest(self, values: Values) -> Tensor:
        """Just inside the support, for a value outside it."""
        return self._free(values[self.name].clamp(min=self.low).clamp(max=self.high))

    def _free(self, value: Tensor) -> Tensor:
        return self.bijection.inv(value).nan_to_num(0.0, _EDGE, -_EDGE)


class Precise(Continuous):
    """A distribution that is too narrow for float32 where it lies. Its coordinates are measured from one draw."""

    def __init__(self, name: str, distribution: Distribution) -> None:
        self.centre = torch.zeros((), dtype=torch.float64)
        super().__init__(name, distribution)
        with seeded(0, _CPU):
            self.centre = self.bijection.inv(distribution.sample())

    def values(self, free: Tensor) -> Values:
        """The parameter, in float64."""
        return super().values(free.double() + self.centre)

    def log_density(self, free: Tensor) -> Tensor:
        """With the Jacobian."""
        return super().log_density(free.double() + self.centre).float()

    def _free(self, value: Tensor) -> Tensor:
        return (super()._free(value.double()) - self.centre).float()


class Shares(Continuous):
    """A Dirichlet. It has torch's stick-breaking coordinates, and keeps each share contiguous, which is faster."""

    distribution: td.Dirichlet

    def __init__(self, name: str, distribution: td.Dirichlet) -> None:
        self.is_sharp = bool(distribution.concentration.amax() > 1000)
        super().__init__(name, distribution)

    def values(self, free: Tensor) -> Values:
        """The shares."""
        return {self.name: self._shares(free)}

    def log_density(self, free: Tensor) -> Tensor:
        """The Jacobian is the product of the shares. Large counts need float64."""
        counts = self.distribution.concentration.double()
        constant = counts.sum(-1).lgamma().sum() - counts.lgamma().sum()
        logs = self._shares(free.double() if self.is_sharp else free).log()
        return (self._total(counts.to(logs) * logs, free) + constant).float()

    @staticmethod
    def _shares(free: Tensor) -> Tensor:
        """`(..., K)` for `free (..., K - 1)`. None is 0."""
        shares, rest = [], free.new_ones(())
        for place, coordinate in enumerate(free.unbind(-1)):
            odds = coordinate - math.log(free.shape[-1] - place)
            shares.append(rest * odds.sigmoid())
            rest = rest * (-odds).sigmoid()
        return torch.stack([*shares, rest]).clamp_min(1e-37).movedim(0, -1)


class Discrete(Part):
    """Whole numbers. Each spreads its chance evenly over the unit interval around it, and so has a density too."""

    discrete = True

    def __init__(self, name: str, distribution: Distribution) -> None:
        self.name, self.distribution, self.shape = name, distribution, distribution.batch_shape
        ends = ends_of(support_of(distribution))
        self.low, self.high = (torch.as_tensor(end).float().expand(self.shape) for end in ends)
        self.states = math.prod((self.high - self.low + 1).flatten().tolist())
        with seeded(0, _CPU):
            self.dtype = distribution.sample().dtype

    def sample(self, count: int) -> Tensor:
        """Free coordinates `(count, *shape)`, which rounding can't carry to a neighbour."""
        return self.distribution.sample((count,)) + 0.98 * (torch.rand(count, *self.shape) - 0.5)

    def values(self, free: Tensor) -> Values:
        """The parameter, in the type of the distribution's own draws."""
        return {self.name: free.round().clamp(self.low, self.high).to(self.dtype)}

    def log_density(self, free: Tensor) -> Tensor:
        """The log chance of the nearest whole numbers."""
        return self._total(log_density(self.distribution, free.round()), free)

    def nearest(self, values: Values) -> Tensor:
        """The values themselves, which must be among the distribution's."""
        value = values[self.name].float()
        if (wrong := (value != value.round()) | (value < self.low) | (value > self.high)).any():
            ends = f"{float(self.low.amin()):g} to {float(self.high.amax()):g}"
            raise BedError(f"{self.name} is a whole number from {ends}, so it can't be {float(value[wrong][0]):g}.")
        return value

    def atoms(self) -> Tensor:
        """Every combination."""
        ends = zip(self.low.flatten().tolist(), self.high.flatten().tolist(), strict=True)
        return torch.cartesian_prod(*(torch.arange(low, high + 1) for low, high in ends)).view(-1, *self.shape)


class MovedCount(Discrete):
    """A count that is shifted or scaled, such as 1 + Poisson. Its coordinates are the count's."""

    def __init__(self, name: str, distribution: td.TransformedDistribution) -> None:
        super().__init__(name, distribution.base_dist)
        self.transforms = distribution.transforms

    def values(self, free: Tensor) -> Values:
        """The count, transformed."""
        return {self.name: td.ComposeTransform(self.transforms)(super().values(free)[self.name])}

    def nearest(self, values: Values) -> Tensor:
        """The counts behind the values, which must be among the distribution's."""
        counts = td.ComposeTransform(self.transforms).inv(values[self.name].double())
        if (
            wrong := ((counts - counts.round()).abs() > 1e-3) | (counts < self.low - 0.5) | (counts > self.high + 0.5)
        ).any():
            raise BedError(f"The prior never gives {self.name} the value {float(values[self.name][wrong][0]):g}.")
        return counts.round()


class Rows(Discrete):
    """A table of N draws, as `columns (N, ...)` by name. Its one coordinate is the number of a row."""

    def __init__(self, columns: Values, chances: Categorical | None = None) -> None:
        count = len(next(iter(columns.values())))
        super().__init__("row", Categorical(torch.ones(count)) if chances is None else chances)
        self.columns = columns

    def values(self, free: Tensor) -> Values:
        """The row's cells."""
        rows = super().values(free)["row"]
        return {name: column[rows] for name, column in self.columns.items()}

    def nearest(self, values: Values) -> Tensor:
        """The row that differs least, in deviations of each column."""
        table = torch.cat([column.reshape(len(column), -1).double() for column in self.columns.values()], 1)
        wanted = torch.cat([values[name].reshape(len(values[name]), -1).double() for name in self.columns], 1)
        distinct, places = wanted.view(-1, table.shape[1]).unique(dim=0, return_inverse=True)
        scale = table.std(0, correction=0).clamp_min(1e-20)
        rows = torch.stack([((table - each) / scale).square().sum(1).argmin() for each in distinct])
        return rows[places].view(-1, *self.shape).float()


def part_of(name: str, distribution: Distribution) -> Part:
    """The part for one of a user's distributions."""
    if _is_beyond_float32(distribution):
        return Precise(name, on_device(distribution, _CPU, torch.float64))
    inner = distribution = on_device(distribution, _CPU)
    while isinstance(inner, Independent):
        inner = inner.base_dist
    support = support_of(inner)
    if support is constraints.one_hot:
        return Rows({name: torch.eye(inner.event_shape[0])}, Categorical(inner.probs))
    if not support.is_discrete:
        return Shares(name, distribution) if type(distribution) is td.Dirichlet else Continuous(name, distribution)
    if inner.event_shape:
        raise BedError(f"The prior's {type(inner).__name__} ties several counts together. Give a table of its draws.")
    return MovedCount(name, inner) if is_moved_count(inner) else Discrete(name, inner)


def _is_beyond_float32(distribution: Distribution) -> bool:
    support = support_of(distribution)
    if support.is_discrete or support is constraints.simplex:
        return False
    with seeded(0, _CPU):
        draws = on_device(distribution, _CPU).sample((64,))
        if not (is_narrow := draws.abs().amin(0) > _BEYOND_FLOAT32 * (draws.amax(0) - draws.amin(0))).any():
            return False
        draws = on_device(distribution, _CPU, torch.float64).sample((64,))
    return bool((is_narrow & (draws.amax(0) > draws.amin(0))).any())  # a constant needs no more digits


def table_of(columns: Mapping[str, Any]) -> Values:
    """A user's columns of draws as tensors `(N, ...)`."""
    table = {name: numbers_of(f"The column {name!r} of the table of draws", cells) for name, cells in columns.items()}
    if not table:
        raise BedError("The table of draws has no parameters.")
    lengths = {name: len(column) if column.dim() else 0 for name, column in table.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise BedError(f"A table of draws needs columns of one length, with a row for each draw, not of {lengths}.")
    check_int("the number of draws in the table", max(lengths.values()), 1, MAX_ROWS)
    return table


def _log_half_normal(distribution: td.HalfNormal, free: Tensor) -> Tensor:
    scaled = free - distribution.scale.log()
    return scaled - (2 * scaled).exp() / 2 + math.log(2 / math.pi) / 2


# The log density of the free coordinates, where it has a closed form: several times faster than the general way.
_FREE_DENSITIES: dict[type, Callable[[Any, Tensor], Tensor]] = {
    td.Normal: log_density,
    td.LogNormal: lambda distribution, free: log_density(distribution.base_dist, free),
    td.Uniform: lambda _, free: 2 * logsigmoid(free) - free,
    td.HalfNormal: _log_half_normal,
}


def _is_angle(distribution: Distribution) -> bool:
    """Whether it draws from -pi to pi, though torch gives it a density on the whole line."""
    inner = getattr(
        distribution, "base_dist" if isinstance(distribution, Independent) else "component_distribution", None
    )
    return isinstance(distribution, VonMises) if inner is None else _is_angle(inner)
