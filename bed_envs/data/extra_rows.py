"""Cleaning: the rows of a table that are not data, such as a second header or a line of totals."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bed_envs.data.numerals import UNIT
from bed_envs.data.sheets import plain
from bed_envs.data.units import is_known_unit

_SUMMIT_TYPES = {"TYPE", "DATA", "METADATA", ""}
_TOTAL = re.compile(r"(grand |sub)?totals?:?")
_STATISTIC = re.compile(r"(sum|mean|average|avg|median|sd|std|stdev|min|max|count)\.?:?")
_DIGITS = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")


class ExtraRows(NamedTuple):
    """The rows of a table that are not data, and what they say about its columns.

    Attributes:
        rows: what each row that is not data is, by its index.
        metadata: the columns that a row of types marks as no inputs.
        units: each column's entry in a row of units.
    """

    rows: dict[int, str]
    metadata: list[str]
    units: dict[str, str]


def find_extra_rows(names: list[str], cells: np.ndarray, labels: Collection[str] = ()) -> ExtraRows:
    """Find the extra rows in stripped `cells (n, columns)` under `names`. A row that starts with a label is data."""
    if not len(cells):
        return ExtraRows({}, [], {})
    rows, metadata, units = {}, [], {}
    spellings = set(map(plain, labels))

    def is_data(row: int) -> bool:
        return plain(next(filter(None, cells[row]), "")) in spellings

    if "DATA" in cells[0] and set(cells[0]) <= _SUMMIT_TYPES:
        rows[0] = "Summit's row of types"
        metadata = [name for name, kind in zip(names, cells[0], strict=True) if kind in ("TYPE", "METADATA")]
    elif _holds_units(cells) and not is_data(0):
        rows[0] = "a row of units"
        units = {name: cell.strip("()[] ") for name, cell in zip(names, cells[0], strict=True) if cell.strip("-")}
    if len(names) > 1 and not all(map(_DIGITS.fullmatch, names)):
        alone = np.flatnonzero((cells[:, 1:] == "").all(1)).tolist()
        rows |= {row: "a comment" for row in alone if cells[row, 0].startswith("# ") and not is_data(row)}
        rows |= {row: "the end of a block of code" for row in alone if cells[row, 0] == "```"}
        rows |= dict.fromkeys(np.flatnonzero((cells == np.array(names, object)).all(1)).tolist(), "the header again")
    for last in range(len(cells) - 1, 1, -1):
        if last not in rows and (is_data(last) or not _is_summary_row(names, cells[:last], cells[last])):
            break
        rows.setdefault(last, "a summary of the rows above")
    return ExtraRows(rows, metadata, units)


def _holds_units(cells: np.ndarray) -> bool:
    """Whether the first row has only units, dashes or words in brackets, with one of them above a number."""
    filled = np.flatnonzero(cells[0] != "")
    return all(map(_is_unit, cells[0, filled])) and any(map(_DIGITS.fullmatch, cells[1:2, filled].ravel()))


def _is_unit(cell: str) -> bool:
    is_known = len(cell) > 1 and is_known_unit(cell)  # a letter may be a label, such as M or F
    return is_known or bool(UNIT.fullmatch(cell) or re.fullmatch(r"-|[(\[]\D.*[)\]]", cell))


def _is_summary_row(names: list[str], above: np.ndarray, row: np.ndarray) -> bool:
    """Whether a row starts with "Total", or with a word such as "Mean" or "Mean age" in a column of numbers or ids.

    Elsewhere "mean" may be a setting, as of a pooling layer.
    """
    first_filled = int((row != "").argmax())
    label, column = plain(row[first_filled]), above[:, first_filled]
    word, _, rest = label.removesuffix(":").partition(" ")
    names_a_column = (_TOTAL.fullmatch(word) or _STATISTIC.fullmatch(word)) and rest in map(plain, names)
    if not (_TOTAL.fullmatch(label) or _STATISTIC.fullmatch(label) or names_a_column):
        return False
    if label in map(plain, column):
        return False
    numbered = sum(bool(re.search(r"\d", cell)) for cell in column) > (column != "").sum() / 2
    return bool(_TOTAL.fullmatch(label)) or (numbered and row[first_filled][0].isupper())
