"""Cleaning: the rows of a table that are not data, such as a second header or a line of totals."""

import re
from typing import NamedTuple

import numpy as np

from bed_envs.data.numerals import UNIT
from bed_envs.data.sheets import plain

_SUMMIT_TYPES = {"TYPE", "DATA", "METADATA", ""}
_TOTAL = re.compile(r"(grand |sub)?totals?:?")
_STATISTIC = re.compile(r"(sum|mean|average|avg|median|sd|std|stdev|min|max|count)\.?:?")
_DIGITS = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")


class Margins(NamedTuple):
    """What each row that is not data is, by its place; and the columns that a row of types marks as no inputs."""

    rows: dict[int, str]
    metadata: list[str]


def find_margins(names: list[str], cells: np.ndarray) -> Margins:
    """The margins of stripped `cells (n, columns)` under the header `names`."""
    if not len(cells):
        return Margins({}, [])
    rows, metadata = {}, []
    if "DATA" in cells[0] and set(cells[0]) <= _SUMMIT_TYPES:
        rows[0] = "Summit's row of types"
        metadata = [name for name, kind in zip(names, cells[0], strict=True) if kind in ("TYPE", "METADATA")]
    elif _holds_units(cells):
        rows[0] = "a row of units"
    if len(names) > 1 and not all(map(_DIGITS.fullmatch, names)):
        alone = (cells[:, 1:] == "").all(1)
        rows |= {row: "a comment" for row in np.flatnonzero(alone).tolist() if cells[row, 0].startswith("# ")}
        rows |= dict.fromkeys(np.flatnonzero((cells == np.array(names, object)).all(1)).tolist(), "the header again")
    for last in range(len(cells) - 1, 1, -1):
        if last not in rows and not _sums_up(cells[:last], cells[last]):
            break
        rows.setdefault(last, "a summary of the rows above")
    return Margins(rows, metadata)


def _holds_units(cells: np.ndarray) -> bool:
    """Whether the first row has only units, dashes or words in brackets, with one of them above a number."""
    filled = np.flatnonzero(cells[0] != "")
    units = all(UNIT.fullmatch(cell) or re.fullmatch(r"-|[(\[]\D.*[)\]]", cell) for cell in cells[0, filled])
    return units and any(map(_DIGITS.fullmatch, cells[1:2, filled].ravel()))


def _sums_up(above: np.ndarray, row: np.ndarray) -> bool:
    """Whether a row starts with "Total", or with a word such as "Mean" in a column of numbers or of ids.

    Elsewhere "mean" may be a setting, as of a pooling layer.
    """
    place = int((row != "").argmax())
    label, column = plain(row[place]), above[:, place]
    if not _TOTAL.fullmatch(label) and not _STATISTIC.fullmatch(label):
        return False
    if label in map(plain, column):
        return False
    numbered = sum(bool(re.search(r"\d", cell)) for cell in column) > (column != "").sum() / 2
    return bool(_TOTAL.fullmatch(label)) or (numbered and row[place][0].isupper())
