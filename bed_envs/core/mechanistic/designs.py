"""A model's design space, which turns a design as a `State` holds it, in float32, back into the user's own numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NoReturn

import torch
from torch import Tensor

from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.rounding import LARGEST_WHOLE, NARROW_RANGE, SMALLEST_NORMAL, is_narrow, needs_float64
from bed_envs.support.errors import BedError

_FLOAT32_DIGITS = 7


@dataclass(frozen=True, eq=False)
class Box:
    """Designs within `bounds (D, 2)`. A state holds actions in [-1, 1], perhaps followed by their exact values."""

    bounds: Tensor

    @cached_property
    def needs_float64(self) -> bool:
        """Whether float32 would make designs equal that differ."""
        size = self.bounds.abs().amax(1)
        out_of_range = (size > LARGEST_WHOLE) | (size < SMALLEST_NORMAL / NARROW_RANGE)
        return bool((is_narrow(self.bounds.T) | out_of_range).any())

    def has_exact_values(self, x: Tensor) -> bool:
        """Whether `x` is `(..., 2 D)`: actions, and then the values that a user gave, or NaN where none was given."""
        return x.shape[-1] > self.bounds.shape[0]

    def design(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The designs `(..., D)` in the user's units, for `x (..., D or 2 D)`."""
        if not self.has_exact_values(x):
            low, high = self.bounds.to(x.device, dtype).unbind(1)
            return torch.lerp(low, high, (x.to(dtype) + 1) / 2)
        action, exact = x.split(len(self.bounds), -1)
        return self.design(action, dtype).where(exact.isnan(), exact.to(dtype))

    def action(self, design: Tensor) -> Tensor:
        """The action in [-1, 1]^D that is nearest to `design (..., D)`."""
        low, high = self.bounds.to(design).unbind(1)
        return (2 * (design - low) / (high - low) - 1).clamp(-1, 1)

    def encode(self, design: Tensor) -> Tensor:
        """The inverse of `design`, which loses no digit: the action and the `design (..., D)` itself, `(..., 2 D)`."""
        return torch.cat([self.action(design.double()).float().double(), design.double()], -1)


@dataclass(frozen=True, eq=False)
class Pool:
    """The designs `rows (N, D)` in float64. A state holds the `candidates`, by which their digits are looked up."""

    rows: Tensor
    bounds: ClassVar[None] = None

    @cached_property
    def needs_float64(self) -> bool:
        """Whether float32 would change a whole number, or make designs equal that differ."""
        return needs_float64(self.rows)

    @cached_property
    def candidates(self) -> Tensor:
        """The rows in float32. Numbers that it would make equal are moved apart, in order and by the least steps."""
        if not self.needs_float64:
            return self.rows.float()
        return torch.stack([_distinct_in_float32(column) for column in self.rows.T], 1)

    def has_exact_values(self, x: Tensor) -> bool:
        """Never: a row's digits are looked up, so a state need not carry them."""
        return False

    def design(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The designs in the user's numbers, for `x (..., D)`. A number that no candidate has stands for itself."""
        if dtype == torch.float32 and not self.needs_float64:
            return x.float()
        rounded, exact = (each.to(x.device) for each in self._sorted_columns)
        columns = x.reshape(-1, x.shape[-1]).T
        places = torch.searchsorted(rounded, columns.float().contiguous()).clamp_max(rounded.shape[1] - 1)
        found = exact.gather(1, places).where(rounded.gather(1, places) == columns, columns)
        return found.T.reshape(x.shape).to(dtype)

    def encode(self, design: Tensor) -> Tensor:
        """The inverse of `design`, which loses no digit of `design (..., D)`, whether or not that is a row."""
        rounded, exact = self._sorted_columns
        columns = design.double().reshape(-1, design.shape[-1]).T.contiguous()
        places = torch.searchsorted(exact, columns).clamp_max(rounded.shape[1] - 1)
        return columns.where(exact.gather(1, places) != columns, rounded.gather(1, places)).T.reshape(design.shape)

    @cached_property
    def _sorted_columns(self) -> tuple[Tensor, Tensor]:
        """Each column of the candidates and of the rows in rising order, `(D, N)` each."""
        exact, order = self.rows.T.contiguous().sort(1)
        return self.candidates.T.gather(1, order), exact


@dataclass(frozen=True, eq=False)
class WithCovariates:
    """The designs of a `chosen` space, each followed by a subject's covariates in the user's own units.

    Attributes:
        known: the covariates `(N, V)` of a table or of a sample, by which their digits are looked up.
    """

    chosen: Box | Pool
    known: Pool

    @property
    def bounds(self) -> Tensor | None:
        """The ends `(D, 2)` of the chosen columns, if those are a box."""
        return self.chosen.bounds

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would make designs or subjects equal that differ."""
        return self.chosen.needs_float64 or self.known.needs_float64

    def has_exact_values(self, x: Tensor) -> bool:
        """Whether `x` is `(..., 2 (D + V))`: all columns in float32, and then the values that a user gave, or NaN."""
        return x.shape[-1] > self._n_chosen + self.known.rows.shape[1]

    def design(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The designs `(..., D + V)` in the user's units."""
        if self.has_exact_values(x):
            rounded, exact = x.chunk(2, -1)
            return self.design(rounded, dtype).where(exact.isnan(), exact.to(dtype))
        chosen, covariates = x.tensor_split([self._n_chosen], -1)
        covariates = self.known.design(covariates, dtype)
        if dtype == torch.float64 and not self.known.needs_float64:
            covariates = _short_decimals(covariates)
        return torch.cat([self.chosen.design(chosen, dtype), covariates], -1)

    def encode(self, design: Tensor) -> NoReturn:
        """Not available: a design that is fixed beforehand has no subject."""
        raise BedError("A fixed list of designs has no covariates, which this model needs. Give an agent instead.")

    @property
    def _n_chosen(self) -> int:
        return len(self.chosen.bounds) if isinstance(self.chosen, Box) else self.chosen.rows.shape[1]


def _short_decimals(values: Tensor) -> Tensor:
    """Each of `values` that is the float32 of a short decimal as that decimal, so that a threshold of 0.7 takes 0.7."""
    scale = 10 ** (_FLOAT32_DIGITS - 1 - values.abs().clamp_min(SMALLEST_NORMAL).log10().floor()).clamp_min(0)
    decimals = (values * scale).round() / scale
    return decimals.where(decimals.float() == values, values)


def _distinct_in_float32(column: Tensor) -> Tensor:
    """A column in float32, within the observations' range, and with as many distinct numbers as it had."""
    distinct, places = column.unique(return_inverse=True)
    rounded = distinct.clamp(-MAX_MAGNITUDE / 2, MAX_MAGNITUDE / 2).float()
    steps = rounded.sign().long() * rounded.abs().view(torch.int32)  # from 0; neighbouring floats differ by 1
    ranks = torch.arange(len(steps), device=steps.device)
    steps = (steps - ranks).cummax(0).values + ranks
    return steps.abs().int().view(torch.float32).copysign(steps)[places]
