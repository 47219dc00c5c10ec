"""A table beside a twin that differs from it by rounding alone. A relation is exact if it holds as well as that."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from bed_envs.predictors.learned.links import Columns, Link, changed
from bed_envs.predictors.learned.margins import has_levels, is_whole
from bed_envs.support.seeding import stream, uniform

SLACK = 2.0  # times what rounding explains
MOST_MISSED = 0.1  # of a column's deviation, however coarsely it was rounded
_ARITHMETIC = 1e-13  # the relative error of a column that was worked out in float64
_MOST_DIGITS, _LOOKED_AT = 12, 200


@dataclass
class Search:
    """The columns `(N,)` that are left after the `links` found so far, and their `twins`."""

    columns: Columns
    twins: Columns
    links: list[Link] = field(default_factory=list)

    @classmethod
    def of(cls, table: Tensor) -> Self:
        """The start, for a `table (N, V)`."""
        columns, rng = list(table.T.contiguous()), stream(0, "rounding")
        noises = [last_digit(each) * uniform(rng, len(each), low=-0.5, high=0.5) for each in columns]
        return cls(columns, [each + noise for each, noise in zip(columns, noises, strict=True)])

    @property
    def varying(self) -> list[int]:
        """The places of the columns that are not constant."""
        return [place for place, column in enumerate(self.columns) if column.amin() < column.amax()]

    def add(self, link: Link, constants: dict[int, float] | None = None) -> None:
        """Take a link out of the columns. Some that it leaves may be `constants` but for rounding."""
        fixed = {place: torch.full_like(self.columns[0], value) for place, value in (constants or {}).items()}
        self.links.append(link)
        self.columns = changed(self.columns, link.freed(self.columns) | fixed)
        self.twins = changed(self.twins, link.freed(self.twins) | fixed)


def is_exact(misses: Tensor, twin_misses: Tensor, spread: Tensor) -> Tensor:
    """Whether `misses (N, ...)` of a column with this `spread` vary no more than rounding makes them."""
    rounding = (twin_misses - misses).nan_to_num(0.0, 0.0, 0.0).square().mean(0).sqrt()
    return misses.std(0) <= torch.minimum(SLACK * rounding, MOST_MISSED * spread)


def last_digit(column: Tensor) -> Tensor:
    """The step to which each cell was rounded: to decimals, to significant digits or to float32."""
    step, some = _ARITHMETIC * column.abs().clamp_min(column.std()), column[:: max(len(column) // _LOOKED_AT, 1)]
    if has_levels(column) or is_whole(column):
        return step
    if (column.float() == column).all():
        return 4 * torch.finfo(torch.float32).eps * column.abs()  # with a few operations in it
    digits = torch.arange(_MOST_DIGITS + 1, dtype=torch.float64)
    for sizes, all_sizes in ((torch.ones_like(some), torch.ones_like(column)), (_size(some), _size(column))):
        scaled = (some / sizes)[:, None] * 10**digits
        is_rounded = ((scaled - scaled.round()).abs() < 1e-3).all(0) & (scaled.abs().amax(0) < 10**_MOST_DIGITS)
        if is_rounded.any():
            step = step.maximum(all_sizes / 10 ** digits[is_rounded][0])
    return step


def _size(values: Tensor) -> Tensor:
    """The power of ten of each value's first digit."""
    return 10 ** values.abs().clamp_min(1e-300).log10().floor()


def shortened(numbers: Tensor) -> Tensor:
    """`numbers` to three significant digits, as a relation's coefficients often are."""
    return torch.tensor([float(f"{each:.3g}") for each in numbers.flatten().tolist()], dtype=numbers.dtype).view_as(
        numbers
    )
