"""Writing runs as a spreadsheet, in which the user's text stays text."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from bed_envs.data.tables import Table
from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.files import PathLike, guard_text, read_bytes, real_path, write_atomically

SEPARATORS = {".csv": ",", ".tsv": "\t"}
Runs = Sequence[Mapping[str, str]]


def check_new(path: PathLike, suffixes: Collection[str], overwrite: bool) -> None:
    """Raise unless `path` has one of `suffixes`, and is free or may be replaced."""
    check_choice(f"ending of {path},", Path(path).suffix.lower(), suffixes)
    if not overwrite and real_path(path).exists():
        raise BedError(f"{path} exists. Name another file, or pass --overwrite (overwrite=True in Python).")


def numeric_columns(table: Table) -> list[str]:
    """The columns that hold plain numbers."""
    return [
        name
        for name, field in table.fields.items()
        if not (field.as_text or field.unit) and np.isfinite(field.values[field.text != ""]).all()
    ]


def write_runs(path: PathLike, header: Sequence[str], runs: Runs, numeric: Collection[str], overwrite: bool) -> None:
    """A new .csv, .tsv or .xlsx file. Cells of the `numeric` columns are numbers, and all others are text."""
    check_new(path, [*SEPARATORS, ".xlsx"], overwrite)
    separator = SEPARATORS.get(Path(path).suffix.lower())
    if separator is None:
        return write_atomically(path, _workbook(header, runs, numeric))
    text = _lines([list(map(guard_text, header)), *_cells(header, runs, numeric)], separator, "\r\n")
    write_atomically(path, text.encode("utf-8" if text.isascii() else "utf-8-sig"))  # Excel needs the mark


def append_runs(path: PathLike, table: Table, runs: Runs, numeric: Collection[str]) -> None:
    """Add lines to the text file that `table` was read from, and leave what it holds as it is."""
    if Path(path).suffix.lower() not in SEPARATORS or table.separator is None:
        raise BedError(f"--append adds to a .csv or .tsv file. For {path}, use --write and paste the rows in.")
    content, header = read_bytes(path), list(table.cells.columns)
    text = io.StringIO(content.decode("utf-8-sig", "replace"), newline="")
    lines = list(csv.reader(text, delimiter=table.separator))
    if list(map(guard_text, header)) not in ([" ".join(cell.split()) for cell in line] for line in lines):
        raise BedError(f"--append needs a plain header, with a name in each cell. For {path}, use --write.")
    rows = _cells(header, runs, numeric)
    cells = (cell for line in lines for name, cell in zip(header, line, strict=False) if name in numeric)
    marks = {found[1] for cell in cells if (found := re.fullmatch(r"-?\d+([.,])\d+", cell.strip()))}
    if marks == {","} or (not marks and table.separator == ";"):
        rows = [[c.replace(".", ",") if n in numeric else c for n, c in zip(header, row, strict=True)] for row in rows]
    end = "\r\n" if b"\r\n" in content else "\n"
    added = end * (not content.endswith(b"\n")) + _lines(rows, table.separator, end)
    write_atomically(path, content + added.encode())


def _cells(header: Sequence[str], runs: Runs, numeric: Collection[str]) -> list[list[str]]:
    return [
        [run.get(name, "") if name in numeric else guard_text(run.get(name, "")) for name in header] for run in runs
    ]


def _lines(rows: Sequence[Sequence[str]], separator: str, end: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows(rows)
    return text.getvalue()


def _workbook(header: Sequence[str], runs: Runs, numeric: Collection[str]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.utils.exceptions import IllegalCharacterError

    book, buffer = Workbook(), io.BytesIO()
    sheet = book.active
    sheet.title, sheet.freeze_panes = "runs", "A2"
    for place, name in enumerate(header, 1):
        texts = [name, *(run.get(name, "") for run in runs)]
        for line, text in enumerate(texts, 1):
            if text and line > 1 and name in numeric:
                sheet.cell(line, place, float(text))
            elif text:
                try:
                    cell = sheet.cell(line, place, text)
                except IllegalCharacterError as error:
                    raise BedError(f"{text!r} has a control character, which a workbook can't hold.") from error
                cell.data_type, cell.number_format = "s", "@"  # neither a formula now, nor a date once edited
        sheet.column_dimensions[sheet.cell(1, place).column_letter].width = min(max(map(len, texts)) + 3, 50)
    book.save(buffer)
    return buffer.getvalue()
