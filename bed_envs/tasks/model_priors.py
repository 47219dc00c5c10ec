"""How a `ModelTask` reads the tables in its prior: as draws of a smooth prior, or as the only possible truths."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent

from bed_envs.core.draws import systematic_resample
from bed_envs.core.mechanistic.continuous import ContinuousPart, Float64Part
from bed_envs.core.mechanistic.discrete import TablePart, checked_draws
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.mechanistic.prior import UNNAMED, Prior, is_dataframe
from bed_envs.core.rounding import LARGEST_WHOLE
from bed_envs.predictors.learned.draws import DrawTable, check_cells
from bed_envs.predictors.learned.prior import LearnedPrior, learned_from
from bed_envs.predictors.learned.weights import weights_column, weights_in
from bed_envs.support.densities import on_device
from bed_envs.support.errors import BedError, check_flag
from bed_envs.support.scipy_distributions import from_scipy
from bed_envs.support.seeding import stream

MIN_ROWS_TO_LEARN = 500  # distinct rows, below which a table is enumerated by default
_SURE_DIGITS = 6  # float32 keeps any number of so many digits


class _UnweightedDraws(TablePart):
    """A table as a fingerprint sees it. Rows are drawn evenly, as in stored ones; the weights show in the density."""

    def sample(self, count: int) -> Tensor:
        """Draw rows with equal chances."""
        return TablePart(self.columns).sample(count)


@dataclass(frozen=True, eq=False)
class ParsedPrior:
    """A user's prior, in which each table has been replaced by a `PriorPart`: its rows, or a smooth fit to them.

    Attributes:
        prior: what `Prior` takes. A table's part stands under each of its names.
        for_fingerprint: the same with each table's rows in the place of its fit, if it was learned or has weights.
        is_learned: whether any table was replaced by a fit.
        left_out: the columns that are no parameters.
        held_out: rows that the prior has not seen, by name, in a random order.
    """

    prior: Any
    for_fingerprint: Any = None
    is_learned: bool = False
    left_out: tuple[Any, ...] = ()
    held_out: NamedValues | None = None

    @classmethod
    def of(cls, prior: Any, enumerate_prior: bool | None, held_out: Any) -> Self:
        """Read `ModelTask`'s arguments of these names."""
        if enumerate_prior is not None:
            check_flag("enumerate_prior", enumerate_prior)
        if isinstance(prior, LearnedPrior) and prior.table.is_named:
            parsed = cls._of_table(prior.table, enumerate_prior or False)
            return parsed._with_held_out(held_out, list(prior.table.columns))
        prior = from_scipy(prior)
        is_named = is_dataframe(prior) or isinstance(prior, Mapping)
        if not (is_named or isinstance(prior, Distribution | LearnedPrior) or hasattr(prior, "__array__")):
            return cls(prior)  # which `Prior` refuses
        if is_named and len(set(prior)) < len(list(prior)):
            raise BedError(f"The table of draws has two columns of one name: {list(prior)}.")
        entries = {name: from_scipy(entry) for name, entry in prior.items()} if is_named else {UNNAMED: prior}
        for name, entry in entries.items():
            _check_digits(name, entry)
        parsed = cls._of_entries(entries, enumerate_prior, held_out)
        if is_named:
            return parsed
        return replace(
            parsed,
            prior=parsed.prior[UNNAMED],
            for_fingerprint=parsed.for_fingerprint and parsed.for_fingerprint[UNNAMED],
        )

    @classmethod
    def _of_entries(cls, entries: dict[Any, Any], enumerate_prior: bool | None, held_out: Any) -> Self:
        """Parse named entries, each a distribution, a function, a learned prior or a column of one table."""
        columns = {name: each for name, each in entries.items() if _is_column(each)}
        tables = [_named(name, each) for name, each in entries.items() if isinstance(each, LearnedPrior)]
        parsed_tables = [cls._of_table(table, enumerate_prior or False) for table in tables]
        if isinstance(held_out, float):
            if len(columns) < len(entries):
                raise BedError("held_out as a share needs a prior that is one table. Give the rows themselves.")
            table, held_out = _split(DrawTable.read(columns), held_out)
            parsed_tables.append(cls._of_table(table, enumerate_prior))
        elif columns:
            parsed_tables.append(cls._of_columns(columns, enumerate_prior))
        elif enumerate_prior and not tables:
            raise BedError("enumerate_prior=True is for a table of draws, and this prior has none.")
        left_out = tuple(name for parsed in parsed_tables for name in parsed.left_out)
        prior = for_fingerprint = {name: each for name, each in entries.items() if name not in left_out}
        for parsed in parsed_tables:
            prior, for_fingerprint = prior | parsed.prior, for_fingerprint | (parsed.for_fingerprint or parsed.prior)
        has_own_fingerprint = any(parsed.for_fingerprint for parsed in parsed_tables)
        whole = cls(
            prior,
            for_fingerprint if has_own_fingerprint else None,
            any(each.is_learned for each in parsed_tables),
            left_out,
        )
        return whole._with_held_out(held_out, list(prior))

    @classmethod
    def _of_columns(cls, columns: dict[Any, Any], enumerate_prior: bool | None) -> Self:
        """Parse a table that is given as columns. If it is enumerated, every column but the weights is a parameter."""
        if not enumerate_prior:
            table = DrawTable.read(columns)
            if enumerate_prior is False or table.distinct_rows >= MIN_ROWS_TO_LEARN:
                return cls._of_table(table, False)
        check_cells(columns)
        weighed_by = weights_column(columns)
        left_out = () if weighed_by is None else (weighed_by,)
        kept = checked_draws({name: cells for name, cells in columns.items() if name not in left_out})
        return cls._of_rows(kept, weights_in(columns, weighed_by), left_out)

    @classmethod
    def _of_table(cls, table: DrawTable, enumerate_prior: bool | None) -> Self:
        """Parse a table that has been read: enumerate its rows, or learn a smooth prior from them."""
        weights = None if len(table.weights.unique()) == 1 else table.weights
        if enumerate_prior or (enumerate_prior is None and table.distinct_rows < MIN_ROWS_TO_LEARN):
            return cls._of_rows(table.columns, weights, table.left_out)
        learned, for_fingerprint = learned_from(table).part, _UnweightedDraws(table.columns, _row_distribution(weights))
        return cls(
            dict.fromkeys(table.columns, learned), dict.fromkeys(table.columns, for_fingerprint), True, table.left_out
        )

    @classmethod
    def _of_rows(cls, columns: NamedValues, weights: Tensor | None, left_out: tuple[Any, ...]) -> Self:
        """The prior under which the table's rows are the only possible truths."""
        for_fingerprint = (
            None if weights is None else dict.fromkeys(columns, _UnweightedDraws(columns, _row_distribution(weights)))
        )
        return cls(
            dict.fromkeys(columns, TablePart(columns, _row_distribution(weights))), for_fingerprint, False, left_out
        )

    def _with_held_out(self, held_out: Any, names: list[Any]) -> Self:
        """With the `held_out` rows, resampled by their weights and shuffled."""
        if held_out is None:
            return self
        if isinstance(held_out, int):
            raise BedError(
                f"held_out is a share of the table, such as 0.2, or other rows like its own, not {held_out}."
            )
        if isinstance(held_out, float):
            raise BedError("held_out as a share needs the table, and not a prior that has learned all of its rows.")
        table = held_out if isinstance(held_out, DrawTable) else DrawTable.read(held_out, names=names)
        rows = systematic_resample(table.weights[None], len(table.weights), 0.5)[0]
        rows = rows[torch.randperm(len(rows), generator=stream(0, "held-out rows"))]
        return replace(self, held_out={name: table.columns[name][rows] for name in names})


def single_precision_prior(prior: Prior) -> Prior:
    """The same prior with float32 values, whose coordinates are measured from 0."""
    if not any(example.dtype == torch.float64 for example in prior.example_draw.values()):
        return prior
    by_name: dict[str, Any] = {}
    for part, _ in prior.parts():
        if isinstance(part, TablePart):
            rows = copy(part)
            rows.columns = {name: _as_float32(cells) for name, cells in part.columns.items()}
            by_name |= dict.fromkeys(rows.columns, rows)
        elif isinstance(part, Float64Part):
            by_name[part.name] = ContinuousPart(
                part.name, on_device(part.distribution, torch.device("cpu"), torch.float32)
            )
        else:
            by_name[part.name] = part
    return Prior(prior.as_argument(by_name))


def _is_column(entry: Any) -> bool:
    return not (isinstance(entry, Distribution | LearnedPrior) or callable(entry))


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
        if digits > _SURE_DIGITS + (abs(value) <= LARGEST_WHOLE):
            raise BedError(
                f"Torch has rounded the centre of the prior's {name!r} to {value:.10g}, which may be off by more than "
                "its scale. Give it as torch.tensor(..., dtype=torch.float64)."
            )


def _as_float32(cells: Tensor) -> Tensor:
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


def _row_distribution(weights: Tensor | None) -> Categorical | None:
    """The chance of each row, or None if the rows have no weights."""
    return None if weights is None else Categorical(logits=(weights / weights.sum()).log().float())
