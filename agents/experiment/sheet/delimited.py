"""Rows as the lines of a .csv or .tsv file, with its own separator, decimal marks and line ends."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

import numpy as np

from bed_envs.data.numerals import spelled
from bed_envs.data.sheets import records
from bed_envs.data.tables import Table
from bed_envs.support.files import guard_text

SEPARATORS = {".csv": ",", ".tsv": "\t"}
_LINE_END = "(\r\n|\r|\n)"


def numeric_columns(table: Table) -> list[str]:
    """The columns that hold numbers, perhaps with a unit."""
    return [name for name, field in table.fields.items() if field.numeric and not (field.as_text or field.fault)]


def new_file(table: Table, separator: str) -> bytes:
    """The content of a file that holds `table`."""
    header = [guard_text(name) for name in table.fields]
    text = _lines([header, *_cells(table, 0, {}, separator)], separator, "\r\n")
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the byte order mark


def with_new_rows(text: str, table: Table, grown: Table) -> str:
    """The `text` that `table` was read from, with the further rows of `grown` after its last."""
    origin, separator = table.origin, table.separator
    assert origin is not None and separator is not None
    decimal_marks = {name: table.fields[name].mark for name in numeric_columns(table)}
    rows = []
    for cells in _cells(grown, len(table), decimal_marks, separator):
        by_place = dict(zip(origin.places, cells, strict=True))
        rows.append([by_place.get(place, "") for place in range(origin.width)])

    above, below = _split_after(text, table.lines[-1] if table.lines else origin.end, separator)
    found = re.search(rf"{_LINE_END}\Z", above[-2:]) or re.search(_LINE_END, text)
    line_end = found[0] if found else "\n"
    return above.removesuffix(line_end) + line_end + _lines(rows, separator, line_end) + below


def with_filled_cells(text: str, table: Table, filled: Table, cells: Mapping[int, Collection[str]]) -> str:
    """The `text` that `table` was read from, with some `cells` of some rows as they are in `filled`."""
    origin, separator = table.origin, table.separator
    assert origin is not None and separator is not None and table.lines is not None
    decimal_marks = {name: table.fields[name].mark for name in numeric_columns(table)}
    rows = _cells(filled, 0, decimal_marks, separator)
    for row, names in cells.items():
        above, rest = _split_after(text, table.lines[row] - 1, separator)
        line, below = _split_after(rest, 1, separator)
        record = next(records(io.StringIO(line, newline=""), separator, strict=False))
        record += [""] * (origin.width - len(record))
        for name, place, cell in zip(table.fields, origin.places, rows[row], strict=True):
            record[place] = cell if name in names else record[place]
        line_end = re.search(rf"{_LINE_END}\Z", line[-2:])
        text = above + _lines([record], separator, line_end[0] if line_end else "") + below
    return text


def _split_after(text: str, n_records: int, separator: str) -> tuple[str, str]:
    """The first records of `text`, of which one may span several lines, and the rest."""
    file = io.StringIO(text, newline="")
    for _ in islice(records(file, separator, strict=False), n_records):
        pass
    return text[: file.tell()], text[file.tell() :]


def _cells(table: Table, first_row: int, decimal_marks: Mapping[str, str], separator: str) -> list[tuple[str, ...]]:
    """The rows from `first_row` on, as text for a file whose numeric columns have shown these `decimal_marks`."""
    marks_in_use = set(decimal_marks.values()) - {""} or {"," if separator == ";" else "."}
    usual_mark = "." if "." in marks_in_use else max(marks_in_use)
    may_be_misread = "," in marks_in_use or separator == ";"  # there, 1.250 may be taken for 1,250
    numeric, columns = numeric_columns(table), []
    for name, field in table.fields.items():
        mark = decimal_marks.get(name) or usual_mark
        columns.append(
            [
                spelled(cell, mark, unambiguous=may_be_misread)
                if name in numeric and np.isfinite(value)
                else guard_text(cell)
                for cell, value in zip(field.text[first_row:], field.values[first_row:], strict=True)
            ]
        )
    return list(zip(*columns, strict=True))


def _lines(rows: Sequence[Sequence[str]], separator: str, line_end: str) -> str:
    lines = []
    for row in rows:
        line = io.StringIO()
        csv.writer(line, delimiter=separator).writerow(row)  # with its own line end, it quotes both CR and LF
        lines.append(line.getvalue().removesuffix("\r\n") + line_end)
    return "".join(lines)
