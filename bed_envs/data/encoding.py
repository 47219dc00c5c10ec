"""The one encoder from a table's columns to designs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from bed_envs.core.layout import MAX_CELLS, MAX_COLUMNS
from bed_envs.data.tables import Table, plain
from bed_envs.support.errors import BedError, check_int

_ID_NAME = re.compile(
    r"(.*[ _.-])?(id|index|entry|row|run|sample|patient|subject|exp|experiment|no\.?|nr\.?|#)|unnamed: \d+|column 1"
)
_BOOLEANS = {"true", "false", "yes", "no"}
Names = str | int | Iterable[str | int]


@dataclass(frozen=True)
class Column:
    """A numeric column, scaled from `low`..`high` to 0..1, or a categorical one with `levels`, one-hot."""

    name: str
    levels: list[str] = field(default_factory=list)
    low: float = 0.0
    high: float = 1.0

    def encode(self, table: Table, if_blank: str = "Fill it in, or ignore the column.") -> np.ndarray:
        """The column's share `(n, width)` of the designs."""
        name = table.find(self.name)
        text = table.cells[name]
        for row in np.flatnonzero(text == ""):
            raise table.fault(row, name, f"the cell is blank. {if_blank}")
        if self.levels:
            codes = pd.Index(self.levels).get_indexer(_labels(table, name, self.levels))
            for row in np.flatnonzero(codes < 0):
                raise table.fault(row, name, f"{text[row]!r} is not among the known values, {self.levels[:20]}.")
            return np.eye(len(self.levels), dtype=np.float32)[codes]
        values = table.numbers(name)
        for row in np.flatnonzero(np.isnan(values)):
            raise table.fault(row, name, f"{text[row]!r} is not a number. Mend it, or mark the column as categorical.")
        return ((values - self.low) / (self.high - self.low or 1.0))[:, None].astype(np.float32)


@dataclass(frozen=True)
class Encoding:
    """Input columns, and perhaps a treatment column, which comes last in a design."""

    inputs: list[Column]
    treatment: Column | None = None

    @classmethod
    def fit(
        cls, table: Table, skip: Iterable[str], keep: Names = (), categorical: Names = (), treatment: str | None = None
    ) -> tuple["Encoding", list[str]]:
        """Encode every column but those in `skip`. Also returns notes on the columns that it left out by itself."""
        used, kept, forced = {*skip, treatment}, select(table, keep), select(table, categorical)
        names, notes = [name for name in table.cells.columns if name not in used], []
        constant = [name for name in names if table.cells[name].nunique() == 1]
        ids = [name for name in names if name not in kept + forced + constant and _is_id(table, name)]
        if len(ids) + len(constant) == len(names):  # the only varying input is not a label
            ids = [name for name in ids if np.isnan(table.numbers(name)).any() or _has_id_name(name)]
        notes += [
            f"Column {name!r} looks like an id, so it is not used. To use it, name it under keep." for name in ids
        ]
        notes += [f"Column {name!r} is the same in every row, so it is not used." for name in constant]
        inputs = [_column(table, name, name in forced) for name in names if name not in ids + constant]
        if not inputs and treatment is None:
            raise BedError(" ".join(["The table has no input column that varies between rows.", *notes]))
        notes += [
            f"Column {column.name!r} {doubt}."
            for column in inputs
            if column.name not in kept + forced and (doubt := _doubt(table, column))
        ]
        arms = None if treatment is None else _column(table, treatment, True)
        if arms is not None and not 2 <= len(set(map(plain, arms.levels))) == len(arms.levels) <= 32:
            raise BedError(
                f"The decision column {arms.name!r} has the values {arms.levels[:33]}. "
                "It needs from 2 to 32, which differ by more than letter case."
            )
        return cls(inputs, arms), notes

    @staticmethod
    def informative(table: Table, skip: Sequence[str | None]) -> list[str]:
        """The columns outside `skip` that vary and don't look like ids."""
        return [
            name
            for name, cells in table.cells.items()
            if name not in skip and cells.nunique() > 1 and not _is_id(table, name)
        ]

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Encoding":
        """The inverse of `to_dict`."""
        return cls(
            [Column(**each) for each in content["inputs"]], content["treatment"] and Column(**content["treatment"])
        )

    def to_dict(self) -> dict[str, Any]:
        """The encoding as JSON data."""
        return asdict(self)

    def with_levels_of(self, table: Table) -> "Encoding":
        """The encoding with any new levels of a table's categorical inputs added."""

        def grown(column: Column) -> Column:
            labels = set(_labels(table, table.find(column.name), column.levels)) - {""} if column.levels else set()
            return replace(column, levels=column.levels + sorted(labels - set(column.levels)))

        return replace(self, inputs=[grown(column) for column in self.inputs])

    @property
    def n_arms(self) -> int:
        """K, or 0 without a treatment."""
        return len(self.treatment.levels) if self.treatment else 0

    def covariates(self, table: Table) -> np.ndarray:
        """The inputs `(n, G)`. Two levels of a category are as far apart as the two ends of a number."""
        widths = [len(column.levels) or 1 for column in self.inputs]
        if sum(widths) > MAX_COLUMNS:
            widest = self.inputs[int(np.argmax(widths))].name
            raise BedError(
                f"The inputs need {sum(widths):,} columns, above the limit of {MAX_COLUMNS:,}. Ignore {widest!r}."
            )
        check_int("rows x encoded columns", len(table) * sum(widths), 0, MAX_CELLS)
        parts = [column.encode(table) * np.float32(0.5**0.5 if column.levels else 1) for column in self.inputs]
        return np.hstack(parts or [np.zeros((len(table), 1), np.float32)])

    def designs(self, table: Table) -> np.ndarray:
        """The inputs and then the treatment, `(n, D)`."""
        advice = "Give a candidate one row for each treatment that it could get."
        return np.hstack([self.covariates(table), *([self.treatment.encode(table, advice)] if self.treatment else [])])


def select(table: Table, names: Names) -> list[str]:
    """The columns for one name or several. A name may be a pattern, such as "metric_*"."""
    found = []
    for name in [names] if isinstance(names, str | int) else names:
        matches = [
            column for column in table.cells.columns if "*" in str(name) and fnmatchcase(plain(column), plain(name))
        ]
        found += matches or [table.find(name)]
    return found


def _labels(table: Table, name: str, levels: Sequence[str] = ()) -> pd.Series:
    """Cells as category labels: booleans in lower case, and whole numbers without a ".0"."""
    text = table.cells[name]
    lower = text.str.casefold()
    if set(levels or lower[lower != ""]) <= _BOOLEANS:
        return lower
    return text.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)


def _column(table: Table, name: str, categorical: bool) -> Column:
    filled = table.cells[name] != ""
    if not categorical and np.isfinite(values := table.numbers(name)).sum() > filled.sum() / 2:
        return Column(name, low=float(np.nanmin(values)), high=float(np.nanmax(values)))
    levels = sorted(set(_labels(table, name)[filled]))
    numeric = pd.to_numeric(pd.Series(levels, dtype=str), errors="coerce").notna().all()
    return Column(name, levels=sorted(levels, key=float) if numeric else levels)


def _has_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(plain(name))) or name.endswith(("ID", "Id"))


def _is_id(table: Table, name: str) -> bool:
    """Nearly all cells differ, and they are text, a count of the rows, or whole numbers under a name like "id"."""
    count = table.cells[name].nunique()
    if count < 0.9 * len(table):
        return False
    values = table.numbers(name)
    if np.isnan(values).all():
        return _has_id_name(name) or count >= 5
    counts_rows = count >= 8 and np.ptp(values) < 1.1 * count and (count == len(table) or (np.diff(values) >= 0).all())
    return bool((values % 1 == 0).all() and (_has_id_name(name) or counts_rows))


def _doubt(table: Table, column: Column) -> str | None:
    """What the user should check about a column that is used."""
    if len({plain(level).rstrip(".") for level in column.levels}) < len(column.levels):
        return "has values that differ only in letter case or a full stop. They count as different"
    if sum(level[:1].isdigit() and not re.search(r"[A-Za-z]{4}", level) for level in column.levels) > 1:
        return "is read as labels with no order. If it holds amounts, write them as plain numbers"
    if not column.levels and len(table) >= 8 and ((values := table.numbers(column.name)) % 1 == 0).all():
        return "rises with the row, as an id would. Ignore it if it is one" if (np.diff(values) > 0).all() else None
    return None
