"""Cleaning: `Table`, whose cells are parsed once, as text and as numbers, and which never changes afterwards."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.data.appearance.common import UNCOMPUTED
from bed_envs.data.extra_rows import find_extra_rows
from bed_envs.data.numerals import PYTHON, Dialect, read_fields
from bed_envs.data.sheets import Origin, Sheet, check_size, read_sheet
from bed_envs.data.sheets import plain as plain
from bed_envs.data.words import NOT_MEASURED
from bed_envs.support.errors import BedError, unknown_name_message
from bed_envs.support.files import PathLike, unguard_text

Names = str | int | Iterable[str | int]
_INVISIBLE = re.compile(r"[\u200b\u200e\u200f\u2060\ufeff]")


class CellError(BedError):
    """A cell that can't be read. `problem` is the message without the cell's location."""

    problem = ""


class Results(NamedTuple):
    """A column of results: `values (n,)`, NaN where there is none, the runs that `failed (n,)`, and remarks."""

    values: np.ndarray
    failed: np.ndarray
    notes: list[str]


class Table:
    """A cleaned table. Rows count from 0. The columns in `as_text` keep their text even if it looks like numbers.

    A row that starts with one of `labels` is data, even if it looks like a comment or a total.

    Attributes:
        fields: each column, by its name.
        lines: each row's line in its file, or None.
        index: each row's label in its DataFrame, or None if the labels only count the rows.
        categorical: the columns that a DataFrame gave the category dtype.
        metadata: the columns that the table itself marks as no inputs.
        units: what a row of units below the header says of each column.
        notes: remarks on how it was read.
        shown_as_percent: the columns that a workbook shows as percentages, though they hold shares such as 0.08.
        origin: where it lies in its file, or None.
    """

    origin: Origin | None = None

    def __init__(
        self,
        frame: pd.DataFrame,
        lines: Sequence[int] | None = None,
        separator: str | None = None,
        as_text: Names = (),
        notes: Iterable[str] = (),
        shown_as_percent: Iterable[str] = (),
        labels: Collection[str] = (),
    ) -> None:
        check_size(len(frame), len(frame.columns), "The table")
        if frame.columns.empty:
            raise BedError("The table has no columns. Add a header, and one row for each candidate.")
        names, metadata = _header(frame.columns)
        cells = [_text(column) for _, column in frame.items()]
        extra = find_extra_rows(names, np.array(cells, object).T, labels)
        rows = [row for row in range(len(frame)) if row not in extra.rows]
        cells = [[column[row] for row in rows] for column in cells] if extra.rows else cells
        columns = dict(zip(names, cells, strict=True))
        saved_with = separator or (None if lines is None else "")
        self.fields = read_fields(columns, Dialect(saved_with), _select(names, as_text))
        self._show_as_percent(shown_as_percent)
        self.lines = None if lines is None else [lines[row] for row in rows]
        index = frame.index[rows].tolist()
        self.index = None if lines is not None or index == list(range(len(rows))) else index
        self.labels, self.units = labels, extra.units
        self.separator, self.metadata = separator, metadata + extra.metadata
        self.categorical = [name for name, kind in zip(names, frame.dtypes, strict=True) if kind == "category"]
        self.notes = [*notes]
        for row, what in sorted(extra.rows.items())[:10]:
            where = f"Line {lines[row]}" if lines else f"The row at position {row}"
            self.notes.append(f"{where} is {what}, so it is left out.")
        if named := [name for name in frame.index.names if name is not None]:
            self.notes.append(f"The index {named} is not an input. To make it one, call reset_index().")

    @classmethod
    def read(
        cls,
        source: "PathLike | pd.DataFrame | Table",
        anchors: Sequence[str | int],
        as_text: Names = (),
        allow_empty: bool = False,
        sheet: str | None = None,
        labels: Collection[str] = (),
    ) -> "Table":
        """Read a file or take a DataFrame. The header is the line that names one of `anchors`, which may be patterns.

        A whole number as the anchor means that the file has no header, and its columns are called 0, 1, and so on.
        `sheet` is the title of the one to read, in a workbook.
        """
        if sheet is not None and isinstance(source, Table | pd.DataFrame):
            raise BedError(f"The table is not a workbook's file, so it has no sheet {sheet!r}. Leave the sheet out.")
        if isinstance(source, pd.DataFrame):
            source = cls(source, as_text=as_text, labels=labels)
        elif not isinstance(source, Table):
            source = cls.of_sheet(read_sheet(source, anchors, sheet), as_text, labels)
        if not len(source) and not allow_empty:
            raise BedError("The table has no data rows. Add one row for each candidate.")
        return source

    @classmethod
    def of_sheet(cls, sheet: Sheet, as_text: Names = (), labels: Collection[str] = ()) -> "Table":
        """Clean a table that was read from a file."""
        table = cls(sheet.frame, sheet.lines, sheet.separator, as_text, sheet.notes, labels=labels)
        names, table.origin = list(table.fields), sheet.origin
        table._show_as_percent(names[index] for index in sheet.shown_as_percent)
        return table

    @classmethod
    def of_cell(cls, column: str, cell: object, dialect: Dialect = PYTHON) -> "Table":
        """One value that a user gave, to be read as a file's cell would be. Text is read in the `dialect`."""
        table = cls(pd.DataFrame({column: [0]}))
        cells = {column: _text(pd.Series([cell], dtype=object))}
        table.fields = read_fields(cells, dialect if isinstance(cell, str) else PYTHON, ())
        return table

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())).text)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The text of every cell, "" where blank."""
        return pd.DataFrame({name: field.text for name, field in self.fields.items()}, dtype=str)

    def find(self, name: str | int) -> str:
        """The table's own spelling of a column's name. A whole number that names no column is a position."""
        return _find(list(self.fields), name)

    def select(self, names: Names) -> list[str]:
        """The columns for one name or several. A name may be a pattern, such as "metric_*"."""
        return _select(list(self.fields), names)

    def record(self, row: int) -> dict[str, Any]:
        """One row's cells by column."""
        return {name: field.text[row] for name, field in self.fields.items()}

    def fault(self, row: int | np.integer, column: str, problem: str) -> CellError:
        """A `CellError` to raise, whose message names the cell and its `problem`."""
        location = f" (line {self.lines[int(row)]})" if self.lines else ""
        location = f" (index {self.index[int(row)]!r})" if self.index else location
        if self.fields[column].text[row] == UNCOMPUTED:
            problem = "the formula has no stored value. Open the workbook in a spreadsheet program, and save it."
        error = CellError(f"Row {row}{location}, column {column!r}: {problem}")
        error.problem = problem
        return error

    def numbers(self, column: str) -> np.ndarray:
        """A column as floats `(n,)`, NaN where a cell is not a number. Doubtful marks or units are an error."""
        field = self.fields[column]
        if field.fault:
            raise self.fault(field.fault[0], column, field.fault[1])
        return field.values.copy()

    def results(self, column: str, failed: str | float | Iterable[str | float] | None = None) -> Results:
        """A column of results, in which each of the words or numbers in `failed` marks a failed run.

        A blank, or a word such as NA or PENDING, is a run that is not measured. Other text is an error.
        """
        field, values = self.fields[column], self.numbers(column)
        words = [plain(word) for word in as_list(failed)]
        codes = read_fields({"": words}, PYTHON, ())[""].values  # a word may be a number, such as -999
        has_failed = field.says(words) | np.isin(values, codes)
        unmeasured = field.says(NOT_MEASURED) & ~has_failed
        values[has_failed] = np.nan
        advice = (
            "Mend it." if failed is None else "Enter the result, leave the cell blank, or name the word under failed."
        )
        for row in np.flatnonzero(~np.isfinite(values) & ~has_failed & ~unmeasured):
            kind = "a number" if np.isnan(values[row]) else "finite"
            raise self.fault(row, column, f"{field.text[row]!r} is not {kind}. {advice}")
        for row in np.flatnonzero(abs(values) > MAX_MAGNITUDE):
            raise self.fault(row, column, f"{field.text[row]} is above the limit of 1e15. Use larger units.")
        notes = [f"Column {column!r} {field.note}."] if field.note else []
        if seen := sorted(set(field.text[unmeasured]) - {""}):
            notes.append(f"In column {column!r}, {' or '.join(map(repr, seen))} is read as not measured.")
        return Results(values, has_failed, notes)

    def outcomes(self, column: str, missing: Iterable[str] | None = None) -> np.ndarray:
        """A column's results `(n,)`, with NaN for unmeasured runs and for the words in `missing`."""
        return self.results(column, missing).values

    def costs(self, column: str) -> np.ndarray:
        """A column of costs `(n,)`. Every row needs one, and none may be negative."""
        field, values = self.fields[column], self.numbers(column)
        for row in np.flatnonzero(field.says(NOT_MEASURED)):
            raise self.fault(row, column, "the cost is missing. Give every row its cost.")
        for row in np.flatnonzero(~((values >= 0) & (values <= MAX_MAGNITUDE))):
            problem = "is negative" if values[row] < 0 else "is not a number from 0 to 1e15"
            raise self.fault(row, column, f"the cost {field.text[row]!r} {problem}. Mend it.")
        return values

    def with_rows(self, records: Sequence[Mapping[str, Any]]) -> "Table":
        """A copy with more rows, which have no line, and None as their label. A cell that a record lacks is blank."""
        check_size(len(self) + len(records), 0, "The table")
        added = pd.DataFrame(list(records), columns=list(self.fields), dtype=object)
        columns = {name: [*field.text, *field.written(_text(added[name]))] for name, field in self.fields.items()}
        longer = self._with_text(columns)
        longer.lines, longer.index = None, self.index and self.index + [None] * len(records)
        return longer

    def with_cells(self, records: Mapping[int, Mapping[str, Any]]) -> "Table":
        """A copy in which some cells of some rows are replaced."""
        columns = {name: list(field.text) for name, field in self.fields.items()}
        for row, record in records.items():
            for name, cell in record.items():
                (columns[name][row],) = self.fields[name].written(_text(pd.Series([cell], dtype=object)))
        return self._with_text(columns)

    def _with_text(self, columns: Mapping[str, list[str]]) -> "Table":
        """A copy whose `columns` have this text."""
        other = copy(self)
        vars(other).pop("cells", None)
        other.fields = read_fields(columns, PYTHON, [name for name, field in self.fields.items() if field.as_text])
        other._show_as_percent(self.shown_as_percent)
        return other

    def _show_as_percent(self, columns: Iterable[str]) -> None:
        self.shown_as_percent = list(columns)
        self.fields |= {name: replace(self.fields[name], shares=True) for name in self.shown_as_percent}


def as_list(names: Any) -> list[Any]:
    """None, one name or several, as a list."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _header(columns: pd.Index) -> tuple[list[str], list[str]]:
    """The columns' names, and those that a second level of the header calls METADATA, as Summit's does."""
    levels = [each if isinstance(each, tuple) else (each,) for each in columns]
    words = [
        " ".join(str(part) for part in each if len(each) == 1 or part not in ("DATA", "METADATA")) for each in levels
    ]
    names = [" ".join(name.split()) for name in _text(pd.Series(words))]
    for name in names:
        if names.count(name) > 1:
            raise BedError(f"Two columns are called {name!r}. Rename one.")
    return names, [name for name, each in zip(names, levels, strict=True) if "METADATA" in each[1:]]


def _text(column: pd.Series) -> list[str]:
    """Cells as stripped text, "" where there is nothing."""
    try:  # a file's cells are all text, and this is five times as fast
        cells = list(map(str.strip, column.to_numpy(object)))
    except TypeError:
        cells = [str(cell).strip() for cell in column.to_numpy(object, na_value="").tolist()]
    joined = "".join(cells)
    if joined.isascii() and "'" not in joined:
        return cells
    return [unicodedata.normalize("NFC", unguard_text(_INVISIBLE.sub("", cell).strip())) for cell in cells]


def _find(columns: list[str], name: str | int) -> str:
    matches = [str(name)] if str(name) in columns else [each for each in columns if plain(each) == plain(name)]
    if len(matches) > 1:
        raise BedError(f"{name!r} could be any of the columns {matches}. Rename one.")
    if not matches and isinstance(name, int) and -len(columns) <= name < len(columns):
        return columns[name]
    if not matches:
        raise BedError(unknown_name_message("column", name, columns))
    return matches[0]


def _select(columns: list[str], names: Names) -> list[str]:
    found = []
    for name in as_list(names):
        matches = [column for column in columns if "*" in str(name) and fnmatchcase(plain(column), plain(name))]
        found += matches or [_find(columns, name)]
    return found
