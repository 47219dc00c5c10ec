"""Reading: from a file or a DataFrame to a header and rows of text."""

import csv
import gzip
import io
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from bed_envs.core.layout import MAX_COLUMNS, MAX_POOL
from bed_envs.data import workbooks
from bed_envs.support.errors import BedError, MissingFile, unknown
from bed_envs.support.files import PathLike

MAX_BYTES = 200_000_000
_HEADER_LINES = 50
_BLOCK = 256  # rows that fit the cache
Rows = Sequence[Sequence[str]]


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table as it was saved: its cells, each row's line in the file, the file's separator, and remarks."""

    frame: pd.DataFrame
    lines: Sequence[int] | None = None
    separator: str | None = None
    notes: tuple[str, ...] = ()


def plain(name: object) -> str:
    """A column's name without regard to letter case or stray spaces."""
    return " ".join(str(name).split()).casefold()


def check_size(rows: int, columns: int, source: object) -> None:
    """Refuse a table that is past the limits."""
    if rows > MAX_POOL or columns > MAX_COLUMNS:
        raise BedError(f"{source} is above the limit of {MAX_POOL:,} rows and {MAX_COLUMNS:,} columns. Keep fewer.")


def read_sheet(source: PathLike, anchors: Sequence[str | int]) -> Sheet:
    """The table in a file. Its header is the line that names one of `anchors`; with no name among them, it has none."""
    path = Path(str(source)).expanduser()
    if not path.is_file():
        raise MissingFile(f"{path} is not a file. Give a .csv, .tsv or .xlsx table.")
    if path.stat().st_size > MAX_BYTES:
        raise BedError(f"{path} is above the limit of {MAX_BYTES // 10**6} MB. Keep fewer rows or columns.")
    names = [anchor for anchor in anchors if isinstance(anchor, str)]
    if path.suffix.lower() in workbooks.SUFFIXES:
        sheets, notes = workbooks.read_workbook(path, MAX_BYTES)
        frame, lines = _below_header(path, _choose_sheet(path, sheets, names), names)
        return Sheet(frame, lines, notes=notes)
    text = _read_text(path)
    start = text[:1_000_000].splitlines()[:_HEADER_LINES]
    separator = max(",;\t|", key=lambda each: max(_merits(_split(path, "\n".join(start), each, False), names)))
    frame, lines = _below_header(path, _split(path, text, separator, True), names)
    return Sheet(frame, lines, separator)


def _merits(rows: Rows, names: Sequence[str]) -> list[tuple[bool, int]]:
    """How like a header each of the first rows is: whether it has one of `names`, and then how many cells it fills."""
    wanted = set(map(plain, names))
    cells = [[name for name in map(plain, row) if name] for row in rows[:_HEADER_LINES] or [[]]]
    return [(not wanted.isdisjoint(row), len(row)) for row in cells]


def _choose_sheet(path: Path, sheets: dict[str, Rows], names: Sequence[str]) -> Rows:
    """The one sheet that has one of `names`, or else the first."""
    found = [title for title, rows in sheets.items() if max(_merits(rows, names))[0]]
    if len(found) > 1:
        raise BedError(f"{path} has the column in several sheets: {found}. Save the one to use on its own.")
    return sheets[found[0]] if found else next(iter(sheets.values()), [])


def _below_header(path: Path, rows: Rows, names: Sequence[str]) -> tuple[pd.DataFrame, list[int]]:
    """The rows that aren't empty below the likeliest header, and their lines."""
    filled = [(line, row) for line, row in enumerate(rows, 1) if any(map(str.strip, row))]
    if not filled:
        raise BedError(f"{path} is empty. Add a header, and one row for each candidate.")
    merits = _merits([row for _, row in filled[:_HEADER_LINES]], names)
    start = merits.index(max(merits))
    header = [cell.strip() for cell in filled[start][1]]
    if names and not merits[start][0]:
        raise BedError(f"{path}: " + unknown("column", names[0], filter(None, header)))
    body = filled[start + 1 :] if names else filled[start:]
    width = max(place for place, cell in enumerate(header, 1) if cell)
    check_size(len(body), width, path)
    for line, row in body:
        if any(map(str.strip, row[width:])):
            raise BedError(f"{path}, line {line}, has more cells than the header. Name that column, or quote the cell.")
    cells = _by_column([row for _, row in body], width)
    used = [place for place in range(width) if header[place] or "".join(cells[place]).strip()]
    columns = [header[place] or f"column {place + 1}" for place in used] if names else used
    return pd.DataFrame(cells[used].T, columns=columns, dtype=object, copy=False), [line for line, _ in body]


def _by_column(rows: Rows, width: int) -> np.ndarray:
    """The cells `(width, n)` of rows that may be short or long.

    Joining and splitting them again lays each column's strings side by side in memory. Every later pass goes down a
    column, and on a large table this halves their time.
    """
    cells = np.full((width, len(rows)), "", object)
    for start in range(0, len(rows), _BLOCK):
        columns = zip_longest(*rows[start : start + _BLOCK], fillvalue="")
        for place, column in zip(range(width), columns, strict=False):
            cells[place, start : start + _BLOCK] = "\0".join(column).split("\0")
    return cells


def _read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError as error:
        raise BedError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from error
    except (OSError, EOFError, zlib.error) as error:
        raise BedError(f"Can't read {path}: {error}. Save it again as CSV.") from error
    if len(text) > MAX_BYTES:
        raise BedError(f"{path} unpacks to more than {MAX_BYTES // 10**6} MB. Keep fewer rows or columns.")
    return text.replace("\0", "")


def _split(path: Path, text: str, separator: str, strict: bool) -> Rows:
    file, rows, filled = io.StringIO(text, newline=""), [], 0
    try:
        for row in csv.reader(file, delimiter=separator, skipinitialspace=separator != "\t", strict=strict):
            rows.append(row)
            filled += any(row)
            check_size(filled - _HEADER_LINES, 0, path)
    except csv.Error as error:
        raise BedError(f"{path}, row {len(rows) + 1}: {error}. Look there for a quote that is not closed.") from error
    return rows
