"""Writing planned runs to a spreadsheet. The new bytes are read back first, and kept only if they mean the same."""

import gzip
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bed_agents.experiment.new_files import PLAN_SUFFIXES, check_new
from bed_agents.experiment.sheet import delimited, workbook
from bed_envs.data.sheets import decode, parse_sheet
from bed_envs.data.tables import Table, plain
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, exclusive, read_bytes, real_path, write_atomically, writing

_ROUNDING = 1e-14  # relative; what a number may lose on its way through a file


def is_unstarted(source: pd.DataFrame | PathLike) -> bool:
    """Whether a table is yet to be made: a file that doesn't exist, or a DataFrame with no columns."""
    return source.columns.empty if isinstance(source, pd.DataFrame) else not real_path(source).exists()


def empty_table(columns: Iterable[str], as_text: Sequence[str], labels: Sequence[str] = ()) -> Table:
    """A table with no rows, for a first plan. Names that differ only in case or spaces are one column."""
    names: dict[str, str] = {}
    for name in columns:
        names.setdefault(plain(name), name)
    return Table(pd.DataFrame(columns=list(names.values())), as_text=as_text, labels=labels)


@dataclass(frozen=True)
class Plan:
    """Runs to make, as new rows of a user's table.

    Attributes:
        table: gives the columns, and the style of their numbers.
        runs: each run's cells by column. Those that it lacks, such as its outcomes, are left blank.
        extra_columns: what a new file has after the table's own.
    """

    table: Table
    runs: Sequence[Mapping[str, str]]
    extra_columns: Sequence[str] = ()

    def write(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the runs alone as a .csv, .tsv or .xlsx file. All but their numbers stay text."""
        check_new(path, PLAN_SUFFIXES, overwrite)
        header = [*self.table.fields, *self.extra_columns]
        numeric = delimited.numeric_columns(self.table.with_rows(self.runs))
        as_text = [name for name in header if name not in numeric]
        rows = Table(pd.DataFrame(columns=header), as_text=as_text, labels=self.table.labels).with_rows(self.runs)
        if separator := delimited.SEPARATORS.get(Path(path).suffix.lower()):
            content = delimited.new_file(rows, separator)
        else:
            with writing(path):  # openpyxl works in temporary files
                content = workbook.new_file(rows, numeric, self.table)
        if problem := _misreading(content, path, header[:1], rows):
            raise BedError(f"{path} was not written, since {problem}. Choose another format.")
        write_atomically(path, content)

    def append(self, path: PathLike) -> None:
        """Add the runs to the text file that the table was read from, in its own style, and above any totals."""
        grown = self.table.with_rows(self.runs)
        self._edit(path, grown, lambda text: delimited.with_new_rows(text, self.table, grown), earlier=self.table)

    def fill(self, path: PathLike, rows: Sequence[int]) -> None:
        """Write the runs into blank cells of these `rows` of that file, one for each."""
        cells = dict(zip(rows, self.runs, strict=True))
        filled = self.table.with_cells(cells)
        self._edit(path, filled, lambda text: delimited.with_filled_cells(text, self.table, filled, cells))

    def _edit(self, path: PathLike, meant: Table, edit: Callable[[str], str], earlier: Table | None = None) -> None:
        """Replace the file's text by its `edit`, if that is read as `meant`."""
        table = self.table
        if table.separator is None or table.origin is None:
            raise BedError(f"--append adds to a .csv or .tsv file. For {path}, use --write and paste the rows in.")
        if not self.runs:
            return
        if not os.access(real_path(path), os.W_OK):
            raise BedError(f"{path} is read-only. Make it writable, or use --write.")
        anchors = table.origin.anchors
        with exclusive(path):
            before = read_bytes(path)
            if _misreading(before, path, anchors, table):
                raise BedError(f"{path} has changed since it was read, so nothing was added. Run this again.")
            content = edit(decode(before, Path(path))).encode()
            if Path(path).suffix == ".gz":
                content = gzip.compress(content)
            if problem := _misreading(content, path, anchors, meant, earlier):
                raise BedError(
                    f"{path} is unchanged, since with the new runs {problem}. Use --write, and paste them in."
                )
            write_atomically(path, content)


def _misreading(
    content: bytes, path: PathLike, anchors: Sequence[str | int], meant: Table, earlier: Table | None = None
) -> str:
    """In words, how a file with this `content` would be read otherwise than `meant`; empty if it wouldn't.

    `earlier` is the table before rows were added, whose cells must also be read as they were.
    """
    try:
        as_text = [name for name, field in meant.fields.items() if field.as_text]
        found = Table.of_sheet(parse_sheet(content, Path(path), anchors), as_text, meant.labels)
    except BedError as error:
        return f"it would not open ({error})"
    if list(found.fields) != list(meant.fields) or len(found) != len(meant):
        return f"it would be read as {len(found)} rows of the columns {list(found.fields)}"
    tables = [meant] if earlier is None else [meant, earlier]
    for name, field in found.fields.items():
        if field.fault and not tables[-1].fields[name].fault:
            return f"column {name!r} would not be read ({field.fault[1]})"
        for table in tables:
            expected, rows = table.fields[name], slice(len(table))
            is_same = field.text[rows] == expected.text
            if not expected.as_text:
                is_same |= np.isclose(field.values[rows], expected.values, rtol=_ROUNDING, atol=0)
            if not is_same.all():
                row = is_same.argmin()
                return f"{expected.text[row]!r} in column {name!r} would be read as {field.text[row]!r}"
    return ""
