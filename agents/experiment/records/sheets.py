"""Writing runs to a spreadsheet. The new bytes are read back first, and written only if they say what was meant."""

import csv
import gzip
import io
import os
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd

from bed_envs.data.inputs import has_id_name
from bed_envs.data.numerals import Field, spelled
from bed_envs.data.sheets import decode, parse_sheet, records
from bed_envs.data.tables import Table
from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.files import PathLike, exclusive, guard_text, read_bytes, real_path, write_atomically, writing

SEPARATORS = {".csv": ",", ".tsv": "\t"}
Runs = Sequence[Mapping[str, str]]
_CODE = re.compile(r"\+.*|-?0\d.*|-?\d{12,}")  # digits that a spreadsheet would not show again as they were typed


def check_new(path: PathLike, suffixes: Collection[str], overwrite: bool) -> None:
    """Raise unless `path` has one of `suffixes`, and is free or may be replaced."""
    check_choice(f"ending of {path},", Path(path).suffix.lower(), suffixes)
    if not overwrite and real_path(path).exists():
        raise BedError(f"{path} exists. Name another file, or pass --overwrite (overwrite=True in Python).")


def write_runs(path: PathLike, table: Table, runs: Runs, overwrite: bool, extra: Sequence[str] = ()) -> None:
    """A new .csv, .tsv or .xlsx file with the columns of `table`, and `extra` ones. All but its numbers stay text."""
    check_new(path, [*SEPARATORS, ".xlsx"], overwrite)
    header, numeric = [*table.fields, *extra], _numeric(table.with_rows(runs))
    empty = Table(
        pd.DataFrame(columns=header), as_text=[name for name in header if name not in numeric], labels=table.labels
    )
    plan = empty.with_rows(runs)
    if separator := SEPARATORS.get(Path(path).suffix.lower()):
        text = _lines([list(map(guard_text, header)), *_cells(plan, 0, {}, separator)], separator, "\r\n")
        content = text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the mark
    else:
        with writing(path):  # openpyxl works in temporary files
            content = _workbook(plan, [name for name in numeric if _holds_amounts(name, table.fields[name])], table)
    if problem := _misreading(content, path, header[:1], plan):
        raise BedError(f"{path} was not written, since {problem}. Choose another format.")
    write_atomically(path, content)


def append_runs(path: PathLike, table: Table, runs: Runs) -> None:
    """Add lines in the file's own style to the text file that `table` was read from, above any totals."""
    if table.separator is None or table.origin is None:
        raise BedError(f"--append adds to a .csv or .tsv file. For {path}, use --write and paste the rows in.")
    if not runs:
        return
    if not os.access(real_path(path), os.W_OK):
        raise BedError(f"{path} is read-only. Make it writable, or use --write.")
    plan, anchors = table.with_rows(runs), table.origin.anchors
    with exclusive(path):
        before = read_bytes(path)
        if _misreading(before, path, anchors, table):
            raise BedError(f"{path} has changed since it was read, so nothing was added. Run this again.")
        content = _with_lines(decode(before, Path(path)), table, plan).encode()
        content = gzip.compress(content) if Path(path).suffix == ".gz" else content
        if problem := _misreading(content, path, anchors, plan, table):
            raise BedError(f"{path} is unchanged, since with the new runs {problem}. Use --write, and paste them in.")
        write_atomically(path, content)


def _with_lines(text: str, table: Table, plan: Table) -> str:
    """The `text` of `table`, with the further rows of `plan` after its last."""
    origin, separator = table.origin, table.separator
    assert origin is not None and separator is not None
    rows = []
    for cells in _cells(plan, len(table), {name: table.fields[name].mark for name in _numeric(table)}, separator):
        placed = dict(zip(origin.places, cells, strict=True))
        rows.append([placed.get(place, "") for place in range(origin.width)])
    file = io.StringIO(text, newline="")
    for _ in islice(records(file, separator, strict=False), table.lines[-1] if table.lines else origin.end):
        pass
    above, below = text[: file.tell()], text[file.tell() :]
    ending = re.search(r"(\r\n|\r|\n)\Z", above[-2:]) or re.search(r"\r\n|\r|\n", text)
    end = ending[0] if ending else "\n"
    return above + end * (not above.endswith(end)) + _lines(rows, separator, end) + below


def _numeric(table: Table) -> list[str]:
    """The columns that hold numbers, perhaps with a unit."""
    return [name for name, field in table.fields.items() if field.numeric and not (field.as_text or field.fault)]


def _cells(plan: Table, start: int, marks: Mapping[str, str], separator: str) -> list[tuple[str, ...]]:
    """The rows from `start` on, for a text file in which the numeric columns have shown these decimal `marks`."""
    shown = set(marks.values()) - {""} or {"," if separator == ";" else "."}
    numeric, columns = _numeric(plan), []
    for name, field in plan.fields.items():
        mark = marks.get(name) or max(shown)  # the point, if the file has both
        columns.append(
            [
                spelled(cell, mark, beyond_doubt="," in shown or separator == ";")
                if name in numeric and np.isfinite(value)
                else guard_text(cell)
                for cell, value in zip(field.text[start:], field.values[start:], strict=True)
            ]
        )
    return list(zip(*columns, strict=True))


def _lines(rows: Sequence[Sequence[str]], separator: str, end: str) -> str:
    lines = []
    for row in rows:
        line = io.StringIO()
        csv.writer(line, delimiter=separator).writerow(row)  # with its own line end, it quotes both CR and LF
        lines.append(line.getvalue().removesuffix("\r\n") + end)
    return "".join(lines)


def _misreading(content: bytes, path: PathLike, anchors: Sequence[str | int], *meant: Table) -> str:
    """How a file with this `content` would differ from the first table that is `meant`, or from the start of others."""
    plan = meant[0]
    try:
        as_text = [name for name, field in plan.fields.items() if field.as_text]
        found = Table.of_sheet(parse_sheet(content, Path(path), anchors), as_text, plan.labels)
    except BedError as error:
        return f"it would not open ({error})"
    if list(found.fields) != list(plan.fields) or len(found) != len(plan):
        return f"it would be read as {len(found)} rows of the columns {list(found.fields)}"
    for name, field in found.fields.items():
        if field.fault and not meant[-1].fields[name].fault:
            return f"column {name!r} would not be read ({field.fault[1]})"
        for table in meant:
            due, rows = table.fields[name], slice(len(table))
            same_number = np.isclose(field.values[rows], due.values, rtol=1e-14, atol=0) & (not due.as_text)
            for row in np.flatnonzero((field.text[rows] != due.text) & ~same_number):
                return f"{due.text[row]!r} in column {name!r} would be read as {field.text[row]!r}"
    return ""


def _holds_amounts(name: str, field: Field) -> bool:
    """Whether a numeric column can go into a workbook as numbers: 0042, a barcode or the id 1.10 would change."""
    written = field.text[np.isfinite(field.values)]
    is_code = any(map(_CODE.fullmatch, written)) or (has_id_name(name) and not all(map(str.isdecimal, written)))
    return not is_code


def _workbook(plan: Table, amounts: Collection[str], source: Table) -> bytes:
    from openpyxl import Workbook
    from openpyxl.utils.exceptions import IllegalCharacterError
    from openpyxl.writer.excel import ExcelWriter

    book, buffer = Workbook(), io.BytesIO()
    sheet = book.active
    sheet.title, sheet.freeze_panes = "runs", "A2"
    for place, (name, field) in enumerate(plan.fields.items(), 1):
        texts, is_amount = [name, *field.text], name in amounts and not field.unit
        for line, (text, value) in enumerate(zip(texts, [np.nan, *field.values], strict=True), 1):
            cell = sheet.cell(line, place)
            if is_amount and np.isfinite(value):
                cell.value = value
            elif text:
                try:
                    cell.value = text
                except IllegalCharacterError as error:
                    raise BedError(f"{text!r} has a control character, which a workbook can't hold.") from error
                cell.data_type, cell.number_format = "s", "@"  # neither a formula now, nor a date once edited
            if name in source.shown_as_percent and cell.data_type == "n":
                cell.number_format = "0.0#%"
        sheet.column_dimensions[sheet.cell(1, place).column_letter].width = min(max(map(len, texts)) + 3, 50)
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:  # `book.save` leaves its own open after a failure
        ExcelWriter(book, archive).write_data()
    return buffer.getvalue()
