"""How a `ModelTask` reads the tables in its prior: as draws of a smooth prior, or as the only possible truths."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent

from bed_envs.core.model import systematic
from bed_envs.core.parts import Continuous, Precise, Rows, Values, table_of
from bed_envs.core.prior import UNNAMED, Prior, is_frame
from bed_envs.predictors.learned.draws import DrawTable, check_cells
from bed_envs.predictors.learned.prior import LearnedPrior, learned_from
from bed_envs.predictors.learned.weights import weights_column, weights_in
from bed_envs.support.densities import on_device
from bed_envs.support.errors import BedError, check_flag
from bed_envs.support.seeding import stream

LEARNED_FROM = 500  # distinct rows
_SURE_DIGITS, _LARGEST_WHOLE = 6, 2**24  # float32 keeps any number of so many digits, and any whole one up to that


class _Listed(Rows):
    """A table as a fingerprint sees it. Rows are drawn evenly, as in stored ones; the weights show in the density."""

    def sample(self, count: int) -> Tensor:
        """Rows of equal chance."""
        return Rows(self.columns).sample(count)


@dataclass(frozen=True, eq=False)
class PriorReading:
    """A user's prior, with a part in the place of each table.

    Attributes:
        prior: what `Prior` takes. A table's part stands under each of its names.
        listed: the same with each table's rows in the place of its fit, if it was learned or has weights.
        left_out: the columns that are no parameters.
        held_out: rows that the prior has not seen, by name, in a random order.
    """

    prior: Any
    listed: Any = None
    is_learned: bool = False
    left_out: tuple[Any, ...] = ()
    held_out: Values | None = None

    @classmethod
    def of(cls, prior: Any, enumerate_prior: bool | None, held_out: Any) -> Self:
        """From the arguments of these names."""
        if enumerate_prior is not None:
            check_flag("enumerate_prior", enumerate_prior)
        if isinstance(prior, LearnedPrior) and prior.table.is_named:
            reading = cls._of_table(prior.table, enumerate_prior or False)
            return reading._with_held_out(held_out, list(prior.table.columns))
        is_named = is_frame(prior) or isinstance(prior, Mapping)
        if not (is_named or isinstance(prior, Distribution | LearnedPrior) or hasattr(prior, "__array__")):
            return cls(prior)  # which `Prior` refuses
        if is_named and len(set(prior)) < len(list(prior)):
            raise BedError(f"The table of draws has two columns of one name: {list(prior)}.")
        entries = dict(prior.items()) if is_named else {UNNAMED: prior}
        for name, entry in entries.items():
            _check_digits(name, entry)
        reading = cls._of_entries(entries, enumerate_prior, held_out)
        if is_named:
            return reading
        return replace(reading, prior=reading.prior[UNNAMED], listed=reading.listed and reading.listed[UNNAMED])

    @classmethod
    def _of_entries(cls, entries: dict[Any, Any], enumerate_prior: bool | None, held_out: Any) -> Self:
        columns = {name: each for name, each in entries.items() if not isinstance(each, Distribution | LearnedPrior)}
        tables = [_named(name, each) for name, each in entries.items() if isinstance(each, LearnedPrior)]
        readings = [cls._of_table(table, enumerate_prior or False) for table in tables]
        if isinstance(held_out, float):
            if len(columns) < len(entries):
                raise BedError("held_out as a share needs a prior that is one table. Give the rows themselves.")
            table, held_out = _split(DrawTable.read(columns), held_out)
            readings.append(cls._of_table(table, enumerate_prior))
        elif columns:
            readings.append(cls._of_columns(columns, enumerate_prior))
        elif enumerate_prior and not tables:
            raise BedError("enumerate_prior=True is for a table of draws, and this prior has none.")
        left_out = tuple(name for reading in readings for name in reading.left_out)
        prior = listed = {name: each for name, each in entries.items() if name not in left_out}
        for reading in readings:
            prior, listed = prior | reading.prior, listed | (reading.listed or reading.prior)
        has_listing = any(reading.listed for reading in readings)
        whole = cls(prior, listed if has_listing else None, any(each.is_learned for each in readings), left_out)
        return whole._with_held_out(held_out, list(prior))

    @classmethod
    def _of_columns(cls, columns: dict[Any, Any], enumerate_prior: bool | None) -> Self:
        """Rows that are enumerated keep every column but their weights."""
        if not enumerate_prior:
            table = DrawTable.read(columns)
            if enumerate_prior is False or table.distinct_rows >= LEARNED_FROM:
                return cls._of_table(table, False)
        check_cells(columns)
        weighed_by = weights_column(columns)
        left_out = () if weighed_by is None else (weighed_by,)
        kept = table_of({name: cells for name, cells in columns.items() if name not in left_out})
        return cls._of_rows(kept, weights_in(columns, weighed_by), left_out)

    @classmethod
    def _of_table(cls, table: DrawTable, enumerate_prior: bool | None) -> Self:
        weights = None if len(table.weights.unique()) == 1 else table.weights
        if enumerate_prior or (enumerate_prior is None and table.distinct_rows < LEARNED_FROM):
            return cls._of_rows(table.columns, weights, table.left_out)
        learned, listed = learned_from(table).part, _Listed(table.columns, _chances(weights))
        return cls(dict.fromkeys(table.columns, learned), dict.fromkeys(table.columns, listed), True, table.left_out)

    @classmethod
    def _of_rows(cls, columns: Values, weights: Tensor | None, left_out: tuple[Any, ...]) -> Self:
        listed = None if weights is None else dict.fromkeys(columns, _Listed(columns, _chances(weights)))
        return cls(dict.fromkeys(columns, Rows(columns, _chances(weights))), listed, False, left_out)

    def _with_held_out(self, held_out: Any, names: list[Any]) -> Self:
        if held_out is None:
            return self
        if isinstance(held_out, int):
            raise BedError(
                f"held_out is a share of the table, such as 0.2, or other rows like its own, not {held_out}."
            )
        if isinstance(held_out, float):
            raise BedError("held_out as a share needs the table, and not a prior that has learned all of its rows.")
        table = held_out if isinstance(held_out, DrawTable) else DrawTable.read(held_out, names=names)
        rows = systematic(table.weights[None], len(table.weights), 0.5)[0]
        rows = rows[torch.randperm(len(rows), generator=stream(0, "held-out rows"))]
        return replace(self, held_out={name: table.columns[name][rows] for name in names})


def rounded_prior(prior: Prior) -> Prior:
    """The same prior with float32 values, whose coordinates are measured from 0."""
    if not any(form.dtype == torch.float64 for form in prior.forms.values()):
        return prior
    by_name: dict[str, Any] = {}
    for part, _ in prior.parts():
        if isinstance(part, Rows):
            rows = copy(part)
            rows.columns = {name: _rounded(cells) for name, cells in part.columns.items()}
            by_name |= dict.fromkeys(rows.columns, rows)
        elif isinstance(part, Precise):
            by_name[part.name] = Continuous(part.name, on_device(part.distribution, torch.device("cpu"), torch.float32))
        else:
            by_name[part.name] = part
    return Prior(prior.in_form(by_name))


def _check_digits(name: Any, entry: Any) -> None:
    """Refuse a prior whose centre torch has rounded by more than its scale, as in `Normal(9192631770.0, 2.0)`."""
    while isinstance(entry, Independent):
        entry = entry.base_dist
    centre, scale = getattr(entry, "loc", None), getattr(entry, "scale", None)
    if not (isinstance(centre, Tensor) and isinstance(scale, Tensor) and centre.dtype == torch.float32):
        return
    is_coarse = centre.abs() * torch.finfo(torch.float32).eps > scale
    for value in centre.expand_as(is_coarse)[is_coarse].numpy(force=True):
        digits = len(np.format_float_scientific(abs(value)).partition("e")[0].replace(".", ""))
        if digits > _SURE_DIGITS + (abs(value) <= _LARGEST_WHOLE):
            raise BedError(
                f"Torch has rounded the centre of the prior's {name!r} to {value:.10g}, which may be off by more than "
                "its scale. Give it as torch.tensor(..., dtype=torch.float64)."
            )


def _rounded(cells: Tensor) -> Tensor:
    return cells.float() if cells.is_floating_point() else cells


def _named(name: Any, prior: LearnedPrior) -> DrawTable:
    """The table of a prior that was learned from one array, under the `name` that it has in a dict."""
    if prior.table.is_named:
        raise BedError(f"The prior's {name!r} was learned from named columns. Give those columns beside the others.")
    return replace(prior.table, columns={name: prior.table.columns[UNNAMED]}, is_named=True)


def _split(table: DrawTable, share: float) -> tuple[DrawTable, DrawTable]:
    """The rows to learn from, and that `share` of them to hold out."""
    is_held = table.held_out(share) if 0 < share < 1 else torch.tensor(False)
    if is_held.all() or not is_held.any():
        raise BedError(f"held_out={share} must be a share, between 0 and 1, that leaves rows on both sides.")
    return table.only(~is_held), table.only(is_held)


def _chances(weights: Tensor | None) -> Categorical | None:
    return None if weights is None else Categorical(logits=(weights / weights.sum()).log().float())
