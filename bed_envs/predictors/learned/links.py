"""Relations among a table's columns. Each replaces some columns by what is free in them, and can put them back.

A column that others determine is replaced by a constant. Columns are float64 tensors of one shape, in a list.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Columns = list[Tensor]
Changes = dict[int, Tensor]  # new columns, by their places

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "itself": torch.positive,
    "log": torch.log,
    "logit": torch.logit,
    "product": torch.mul,
    "ratio": torch.div,
}
INVERSES = {"itself": torch.positive, "log": torch.exp, "logit": torch.sigmoid}


class Link(Protocol):
    """One relation."""

    def freed(self, columns: Columns) -> Changes:
        """What is free in the columns that it sets."""

    def restored(self, columns: Columns) -> Changes:
        """Those columns, from what is free in them."""

    def log_jacobian(self, columns: Columns) -> Tensor | float:
        """The log of the volume that `restored` gives to a unit of what is free, at the restored `columns`."""


class Term(NamedTuple):
    """One of the `OPERATIONS`, of the columns at some places."""

    operation: str
    places: tuple[int, ...]

    def of(self, columns: Columns) -> Tensor:
        """Its values."""
        return OPERATIONS[self.operation](*(columns[place] for place in self.places))


class _KeepsVolume:
    def log_jacobian(self, columns: Columns) -> Tensor | float:
        return 0.0


@dataclass(frozen=True)
class Formula(_KeepsVolume):
    """The `target`, which is a column or its log or logit, is exactly a constant plus a weighted sum of `terms`."""

    target: Term
    terms: tuple[Term, ...]
    coefficients: tuple[float, ...]
    constant: float

    def freed(self, columns: Columns) -> Changes:
        """Nothing is free."""
        return {self.target.places[0]: torch.zeros_like(columns[0])}

    def restored(self, columns: Columns) -> Changes:
        """By the formula."""
        parts = (factor * term.of(columns) for factor, term in zip(self.coefficients, self.terms, strict=True))
        return {self.target.places[0]: INVERSES[self.target.operation](reduce(torch.add, parts) + self.constant)}


@dataclass(frozen=True, eq=False)
class Steps(_KeepsVolume):
    """A column's level is set by where another, its `source`, lies among some thresholds."""

    place: int
    source: int
    thresholds: Tensor  # (L - 1,)
    levels: Tensor  # (L,)

    def freed(self, columns: Columns) -> Changes:
        """Nothing is free."""
        return {self.place: torch.zeros_like(columns[0])}

    def restored(self, columns: Columns) -> Changes:
        """By the thresholds."""
        source = columns[self.source].detach().contiguous()
        return {self.place: self.levels.to(source)[torch.bucketize(source, self.thresholds.to(source))]}


@dataclass(frozen=True, eq=False)
class Linear(_KeepsVolume):
    """The columns at `places` are linear in the `sources`, but for a residual, which is what is free."""

    places: list[int]
    sources: list[int]
    coefficients: Tensor  # (sources, places)
    bounds: Tensor  # (2, places)
    whole: Tensor  # (places,), which are rounded

    def freed(self, columns: Columns) -> Changes:
        """The residuals."""
        residuals = torch.stack([columns[place] for place in self.places], -1) - self._explained(columns)
        return dict(zip(self.places, residuals.unbind(-1), strict=True))

    def restored(self, columns: Columns) -> Changes:
        """The sums."""
        sums = torch.stack([columns[place] for place in self.places], -1) + self._explained(columns)
        sums = sums.round().where(self.whole.to(sums.device), sums).clamp(*self.bounds.to(sums))
        return dict(zip(self.places, sums.unbind(-1), strict=True))

    def _explained(self, columns: Columns) -> Tensor:
        return torch.stack([columns[source] for source in self.sources], -1) @ self.coefficients.to(columns[0])


@dataclass(frozen=True)
class Shares:
    """Columns that are at least 0 and, times their `factors`, add up to a `total`.

    What is free in each is its fraction of what the earlier ones have left (stick breaking).
    """

    places: list[int]
    factors: list[float]
    total: float
    whole: bool

    def freed(self, columns: Columns) -> Changes:
        """The fractions. Where nothing is left any will do, so those of other rows stand in."""
        fractions = {}
        for place, part, rest in zip(self.places[:-1], *self._parts_and_rests(columns), strict=False):
            known = (part / rest)[rest > 0]
            stand_ins = known[torch.arange(len(part)) % len(known)] if len(known) else 0.0
            fractions[place] = (part / rest).where(rest > 0, stand_ins)
        return fractions | {self.places[-1]: torch.ones_like(columns[0])}

    def restored(self, columns: Columns) -> Changes:
        """The shares."""
        shares, rest = {}, torch.full_like(columns[0], self.total)
        for place, factor in zip(self.places, self.factors, strict=True):
            part = rest * columns[place]
            part = part.round() if self.whole else part
            shares[place], rest = part / factor, rest - part
        return shares

    def log_jacobian(self, columns: Columns) -> Tensor | float:
        """Of all but the last share."""
        rests = self._parts_and_rests(columns)[1][:-1]
        return sum((rest / factor).where(rest > 0, 1.0).log() for rest, factor in zip(rests, self.factors))  # noqa: B905

    def _parts_and_rests(self, columns: Columns) -> tuple[Tensor, Tensor]:
        parts = torch.stack([columns[place] * factor for place, factor in zip(self.places, self.factors, strict=True)])
        return parts, parts.flip(0).cumsum(0).flip(0)


@dataclass(frozen=True)
class Gap:
    """A column is never below its `anchors`, or with a `sign` of -1 never above them.

    What is free is the gap to the nearest. If the column has a `limit`, it is the gap's fraction of the room.
    """

    place: int
    anchors: list[int]
    sign: int
    limit: float | None
    whole: bool

    def freed(self, columns: Columns) -> Changes:
        """The gap, or its fraction."""
        nearest, unit = self._nearest_and_unit(columns)
        return {self.place: ((columns[self.place] - nearest) / unit).nan_to_num(0.0, 0.0, 0.0) + 0.0}

    def restored(self, columns: Columns) -> Changes:
        """The column, and its anchors within its limit."""
        ends = (None, self.limit) if self.sign > 0 else (self.limit, None)
        anchors = {} if self.limit is None else {each: columns[each].clamp(*ends) for each in self.anchors}
        nearest, unit = self._nearest_and_unit(changed(columns, anchors))
        value = nearest + unit * columns[self.place]
        return anchors | {self.place: value.round() if self.whole else value}

    def log_jacobian(self, columns: Columns) -> Tensor | float:
        """Of the room."""
        unit = self._nearest_and_unit(columns)[1].abs()
        return unit.where(unit > 0, 1.0).log()

    def _nearest_and_unit(self, columns: Columns) -> tuple[Tensor, Tensor]:
        nearest = reduce(torch.maximum if self.sign > 0 else torch.minimum, (columns[each] for each in self.anchors))
        if self.limit is None:
            return nearest, torch.full_like(nearest, self.sign)
        return nearest, self.sign * (self.sign * (self.limit - nearest)).clamp_min(0)


def changed(columns: Columns, changes: Changes) -> Columns:
    """A new list with the `changes` made."""
    return [changes.get(place, column) for place, column in enumerate(columns)]
