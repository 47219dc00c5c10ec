"""Reading a user's table as people save it: CSV, TSV or xlsx, with a title, empty rows or decimal commas."""

import csv
import gzip
import io
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bed_envs.core.layout import MAX_COLUMNS, MAX_MAGNITUDE, MAX_POOL
from bed_envs.support.errors import BedError, MissingFile, unknown
from bed_envs.support.files import PathLike

MAX_BYTES = 200_000_000
_HEADER_LINES = 50
_DECIMAL = r"[+-]?\d*%s\d+(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}%s\d{3}"  # 1,234 or 1.234: a thousands mark or a decimal one


def plain(name: object) -> str:
    """A column's name without regard to letter case or stray spaces."""
    return " ".join(str(name).split()).casefold()


class Table:
    """A table as stripped text, "" where blank. Rows count from 0; `lines` has each one's line in its file."""

    def __init__(self, frame: pd.DataFrame, lines: Sequence[int] | None = None, separator: str | None = None) -> None:
        _check_size(len(frame), len(frame.columns), "The table")
        if frame.empty:
            raise BedError("The table has no data rows. Add one row for each candidate.")
        names = [" ".join(str(name).split()) for name in frame.columns]
        for name in names:
            if names.count(name) > 1:
                raise BedError(f"Two columns are called {name!r}. Rename one.")
        text = frame.astype(object).where(frame.notna(), "").set_axis(names, axis=1).reset_index(drop=True)
        self.cells = text.apply(lambda column: column.astype(str).str.strip().str.normalize("NFC"))
        self.lines, self.separator = lines, separator
        self._settled: set[str] = set()

    @classmethod
    def read(cls, source: "PathLike | pd.DataFrame | Table", anchors: Sequence[str | int]) -> "Table":
        """Read a file or take a DataFrame. The header is the line that names one of `anchors`.

        A whole number as the anchor means that the file has no header, and its columns are called 0, 1, and so on.
        """
        if isinstance(source, Table | pd.DataFrame):
            return source if isinstance(source, Table) else cls(source)
        path = Path(str(source)).expanduser()
        if not path.is_file():
            raise MissingFile(f"{path} is not a file. Give a .csv, .tsv or .xlsx table.")
        if path.stat().st_size > MAX_BYTES:
            raise BedError(f"{path} is above the limit of {MAX_BYTES // 10**6} MB. Keep fewer rows or columns.")
        wanted = {plain(anchor) for anchor in anchors if isinstance(anchor, str)}
        separator, rows = _read_sheet(path, wanted) if path.suffix.lower() == ".xlsx" else _read_text(path, wanted)
        filled = [(line, row) for line, row in enumerate(rows, 1) if any(cell.strip() for cell in row)]
        if not filled:
            raise BedError(f"{path} is empty. Add a header, and one row for each candidate.")
        start = _find_header([row for _, row in filled[:_HEADER_LINES]], wanted)[1]
        header = [cell.strip() for cell in filled[start][1]]
        if wanted and not wanted & set(map(plain, header)):
            raise BedError(f"{path}: " + unknown("column", anchors[0], filter(None, header)))
        width, body = max(place for place, cell in enumerate(header, 1) if cell), filled[start + bool(wanted) :]
        _check_size(len(body), width, path)
        for line, row in body:
            if any(cell.strip() for cell in row[width:]):
                raise BedError(
                    f"{path}, line {line}, has more cells than the header. Name that column, or quote the cell."
                )
        names = [cell or f"column {i + 1}" for i, cell in enumerate(header[:width])] if wanted else range(width)
        frame = pd.DataFrame([row[:width] + [""] * (width - len(row)) for _, row in body], columns=names)
        unused = [
            name for name, cell in zip(names, header, strict=False) if not cell and not "".join(frame[name]).strip()
        ]
        return cls(frame.drop(columns=unused), [line for line, _ in body], separator)

    def __len__(self) -> int:
        return len(self.cells)

    def find(self, name: str | int) -> str:
        """The table's own spelling of a column's name. A whole number that names no column is a position."""
        columns = list(self.cells.columns)
        matches = [str(name)] if str(name) in columns else [each for each in columns if plain(each) == plain(name)]
        if len(matches) > 1:
            raise BedError(f"{name!r} could be any of the columns {matches}. Rename one.")
        if not matches and isinstance(name, int) and -len(columns) <= name < len(columns):
            return columns[name]
        if not matches:
            raise BedError(unknown("column", name, columns))
        return matches[0]

    def fault(self, row: int | np.integer, column: str, problem: str) -> BedError:
        """An error that names a cell."""
        line = f" (line {self.lines[int(row)]})" if self.lines else ""
        return BedError(f"Row {row}{line}, column {column!r}: {problem}")

    def numbers(self, column: str) -> np.ndarray:
        """A column as floats `(n,)`, NaN where a cell is not a number. A numeric column is rewritten with points."""
        text = self.cells[column]
        commas = text.str.fullmatch(_DECIMAL % ",")
        text = text.where(~commas, text.str.replace(",", ".")).str.replace("\N{MINUS SIGN}", "-")
        values = np.array(pd.to_numeric(text, errors="coerce"), float)
        if column not in self._settled and np.isfinite(values).sum() > (text != "").sum() / 2:
            self._check_marks(column, commas)
            self.cells[column] = text
            self._settled.add(column)
        for row in np.flatnonzero(abs(values) > MAX_MAGNITUDE):
            raise self.fault(row, column, f"{text[row]} is above the limit of 1e15. Use larger units.")
        return values

    def outcomes(self, column: str, missing: Iterable[str] = ()) -> np.ndarray:
        """A column of results `(n,)`, with NaN for blank cells and the words in `missing`. Other text is an error."""
        values, text = self.numbers(column), self.cells[column]
        for row in np.flatnonzero(np.isnan(values) & ~text.str.casefold().isin(["", *map(plain, missing)])):
            raise self.fault(row, column, f"{text[row]!r} is not a number. Enter the result, or leave the cell blank.")
        return values

    def with_row(self, record: dict[str, str]) -> "Table":
        """A copy with one more row."""
        return Table(pd.concat([self.cells, pd.DataFrame([record])]))

    def record(self, row: int) -> dict[str, Any]:
        """One row's cells by column."""
        return self.cells.iloc[row].to_dict()

    def _check_marks(self, column: str, commas: pd.Series) -> None:
        """Refuse to guess whether 1,234 or 1.234 has a decimal mark, unless the rest of the table shows it."""
        text, advice = self.cells[column], "Save the numbers with one decimal mark, and none for thousands."
        if not commas.any() and self.separator != ";":
            return
        points, decimal = text.str.fullmatch(_DECIMAL % r"\."), self._decimal_marks
        if commas.any() and points.any():
            row = int(commas.idxmax())
            raise self.fault(row, column, f"{text[row]!r} has a comma where other cells have a point. {advice}")
        for cells, mark in ((commas, ","), (points, r"\.")):
            if cells.any() and text[cells].str.fullmatch(_GROUPED % mark).all() and decimal != {mark}:
                row = int(cells.idxmax())
                raise self.fault(row, column, f"the mark in {text[row]!r} may be decimal or for thousands. {advice}")

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that some cell shows to be decimal. With no such cell, semicolons imply commas."""
        cells = pd.Series(pd.unique(self.cells.to_numpy().ravel()), dtype=str)
        clear = {
            m for m in (",", r"\.") if (cells.str.fullmatch(_DECIMAL % m) & ~cells.str.fullmatch(_GROUPED % m)).any()
        }
        return clear or ({","} if self.separator == ";" else set())


def _check_size(rows: int, columns: int, source: object) -> None:
    if rows > MAX_POOL or columns > MAX_COLUMNS:
        raise BedError(f"{source} is above the limit of {MAX_POOL:,} rows and {MAX_COLUMNS:,} columns. Keep fewer.")


def _find_header(rows: Sequence[Sequence[str]], wanted: set[str]) -> tuple[tuple[bool, int], int]:
    """The merit and place of the likeliest header: the first of the widest rows that name a wanted column."""
    merits = [(bool(wanted & set(map(plain, row))), sum(bool(cell.strip()) for cell in row)) for row in rows]
    best = max(merits, default=(False, 0))
    return best, merits.index(best) if merits else 0


def _read_text(path: Path, wanted: set[str]) -> tuple[str, list[list[str]]]:
    rows: list[list[str]] = []
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise BedError(f"{path} unpacks to more than {MAX_BYTES // 10**6} MB. Keep fewer rows or columns.")
        start = text[:1_000_000].splitlines()[:_HEADER_LINES]
        separator = max(",;\t|", key=lambda each: _find_header(list(csv.reader(start, delimiter=each)), wanted)[0])
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=separator != "\t", strict=True
        )
        filled = 0
        for row in reader:
            rows.append(row)
            filled += any(row)
            if filled > MAX_POOL + _HEADER_LINES:
                _check_size(filled, 0, path)
        return separator, rows
    except UnicodeDecodeError as error:
        raise BedError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from error
    except csv.Error as error:
        raise BedError(f"{path}, row {len(rows) + 1}: {error}. Look there for a quote that is not closed.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BedError(f"Can't read {path}: {error}. Save it again as CSV.") from error


def _read_sheet(path: Path, wanted: set[str]) -> tuple[None, list[list[str]]]:
    """The one sheet that names a wanted column, or else the first."""

    from openpyxl import load_workbook  # pandas would turn an error cell, such as #DIV/0!, into a blank

    def rows(sheet: Any, count: int) -> list[list[str]]:
        return [["" if cell is None else str(cell) for cell in row] for row in islice(sheet.values, count)]

    try:
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            found = [sheet for sheet in book.worksheets if _find_header(rows(sheet, _HEADER_LINES), wanted)[0][0]]
            if len(found) > 1:
                names = [sheet.title for sheet in found]
                raise BedError(f"{path} has the column in several sheets: {names}. Save the one to use on its own.")
            sheet = (found or book.worksheets)[0]
            _check_size((sheet.max_row or 0) - _HEADER_LINES, 0, f"{path} (counting formatted empty rows)")
            return None, rows(sheet, MAX_POOL + 2 * _HEADER_LINES)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError) as error:
        raise BedError(f"{path} is not a readable .xlsx workbook ({error}). Save it again.") from error
