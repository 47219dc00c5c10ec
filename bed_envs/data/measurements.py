"""Cleaning: measurements as a laboratory reports them, in several units and with limits such as "<0.01"."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.data.numerals import UNIT, Numeral, decimal_marks, numeral_in, same_unit
from bed_envs.data.tables import Table
from bed_envs.data.units import FRACTION, converted, is_known_unit
from bed_envs.data.words import ABOVE_RANGE, BELOW_RANGE, NO, NOT_MEASURED, SPOILT, YES

NO_RESULT = NOT_MEASURED | SPOILT | {"unknown", "."}
_BOUND = re.compile(r"(<=|>=|=<|=>|[<>≤≥]|less than|greater than|more than)? *(.*)", re.IGNORECASE | re.DOTALL)
_SIDES = {"<": -np.inf, "less than": -np.inf, ">": np.inf, "greater than": np.inf, "more than": np.inf}
_RATIO = re.compile(r"\s*[^\W\d]*/[^\W\d].*|\s+\S+/[^\W\d].*")  # as in mL/min/1.73m2, and not as in 120/80
_WORD = re.compile(r"\s+[^\W\d]\D*")
_UNIT_OF_HEADING = re.compile(r".*[(\[]\s*(.+?)\s*[)\]]|.*[ _](\S+/\S+)")


class Measurement(NamedTuple):
    """One cell, such as "<0.01 ng/mL", in parts. The number is as Python writes it."""

    bound: str
    number: str
    unit: str

    def __str__(self) -> str:
        return f"{self.bound}{self.number} {self.unit}".strip()


def measurements_in(table: Table, column: str, unit: str = "") -> dict[str, Measurement]:
    """A column's distinct cells that are measurements, by their text as it was typed. `unit` is one to expect."""
    field, found = table.fields[column], _numerals(table, column, unit)
    marks, problem = decimal_marks({cell: numeral for cell, (_, numeral) in found.items()}, field.dialect)
    if problem:
        raise table.fault(field.typed.tolist().index(problem[0]), column, problem[1])
    return {
        cell: Measurement(bound, numeral.number(marks[cell]), numeral.unit) for cell, (bound, numeral) in found.items()
    }


def holds_measurements(table: Table, column: str) -> bool:
    """Whether a column holds numbers, rather than labels such as the bands "<40", "40-60" and ">60"."""
    field = table.fields[column]
    filled = ~field.says(NO_RESULT)
    if np.isfinite(field.values).sum() > filled.sum() / 2:
        return True
    found = _numerals(table, column, "")
    numbers = [cell for cell, (bound, _) in found.items() if not bound]
    words = set(field.typed[filled & ~field.says(BELOW_RANGE | ABOVE_RANGE)]) - found.keys()
    return len(numbers) > 2 * len(words)


def unit_of(table: Table, column: str) -> str:
    """The unit that a column's heading names, as in "glucose (mg/dL)"; or else that of most of its cells; or ""."""
    field = table.fields[column]
    if field.shares:
        return FRACTION
    match = _UNIT_OF_HEADING.fullmatch(column)
    named = table.units.get(column) or ((match[1] or match[2]) if match else "")
    if is_known_unit(named) or _is_plain(table, column):
        return named
    found = _numerals(table, column, named)
    counts = Counter(found[cell][1].unit for cell in field.typed if cell in found and found[cell][1].unit)
    return counts.most_common(1)[0][0] if counts else named


def read_measurements(table: Table, column: str, unit: str) -> np.ndarray:
    """A column's values `(n,)` in `unit`, NaN where there is no result.

    They are right in their order: "<0.01" is the float just below 0.01, and "not detected" is below all others.
    """
    field = table.fields[column]
    if _is_plain(table, column) and not field.shares:
        return table.results(column, failed=NO_RESULT).values
    found = measurements_in(table, column, unit)
    if field.shares:
        found = {cell: each._replace(unit=each.unit or FRACTION) for cell, each in found.items()}
    _check_bare_numbers(table, column, found)
    value_of = {}
    for cell, each in found.items():
        value_of[cell] = _value(each, unit)
        if value_of[cell] is None:
            raise table.fault(field.typed.tolist().index(cell), column, _wrong_unit(cell, unit))
    values = np.array([value_of.get(cell, np.nan) for cell in field.typed], float)
    if set(value_of.values()) <= {0, 1}:
        values[field.says(YES)], values[field.says(NO)] = 1, 0
    values[field.says(BELOW_RANGE)], values[field.says(ABOVE_RANGE)] = -MAX_MAGNITUDE, MAX_MAGNITUDE
    for row in np.flatnonzero(~(abs(values) <= MAX_MAGNITUDE) & ~field.says(NO_RESULT)):
        problem = "is not a number up to 1e15. Enter the result, or leave the cell blank."
        raise table.fault(row, column, f"{field.typed[row]!r} {problem}")
    return values


def _is_plain(table: Table, column: str) -> bool:
    """Whether a column has only bare numbers and gaps. Most have, and the table has read those already."""
    field = table.fields[column]
    return not (field.unit or field.fault) and bool((np.isfinite(field.values) | field.says(NO_RESULT)).all())


def _numerals(table: Table, column: str, unit: str) -> dict[str, tuple[str, Numeral]]:
    """The bound and the numeral of each distinct cell that has a number, and after it nothing but a unit."""
    found = {}
    for cell in dict.fromkeys(table.fields[column].typed):
        match = _BOUND.fullmatch(cell)
        if match and (numeral := numeral_in(match[2])):
            found[cell] = (match[1] or "").casefold(), numeral
    words = {numeral.unit.casefold().removesuffix("s") for _, numeral in found.values() if numeral.unit}
    has_one_word = len(words) == 1 and len(found) > 1

    def is_measurement(numeral: Numeral) -> bool:
        if not numeral.unit or UNIT.fullmatch(numeral.unit) or same_unit(numeral.unit.casefold(), unit.casefold()):
            return True
        if _RATIO.fullmatch(numeral.after) or (has_one_word and _WORD.fullmatch(numeral.after)):
            return True
        return len(numeral.after) > 1 and is_known_unit(numeral.unit)  # 1f and 2u are labels

    return {cell: parts for cell, parts in found.items() if is_measurement(parts[1])}


def _value(measurement: Measurement, unit: str) -> float | None:
    """The number in `unit`, moved by one float to the side of its bound; or None if it can't be converted."""
    value = converted(float(measurement.number), measurement.unit or unit, unit)
    if value is None or measurement.bound not in _SIDES:
        return value
    return float(np.nextafter(value, _SIDES[measurement.bound]))


def _wrong_unit(cell: str, unit: str) -> str:
    if unit:
        return f"{cell!r} is in a unit that can't be converted to {unit}, as the column has it. Give it in {unit}."
    return (
        f"{cell!r} has a unit, and the column's numbers have none. Give the number alone, in the column's own unit; "
        'or name that in the heading, as in "glucose (mg/dL)".'
    )


def _check_bare_numbers(table: Table, column: str, found: Mapping[str, Measurement]) -> None:
    """Refuse a number with no unit, where neither the heading nor the other cells settle which it is in."""
    match = _UNIT_OF_HEADING.fullmatch(column)
    if column in table.units or (match and is_known_unit(match[1] or match[2])):
        return
    exact = {cell: each for cell, each in found.items() if not each.bound and float(each.number)}
    bare = [cell for cell, each in exact.items() if not each.unit]
    given = list(dict.fromkeys(each.unit for each in exact.values() if each.unit))
    if not given:
        return
    if given == ["%"]:
        bare = [cell for cell in bare if abs(float(exact[cell].number)) <= 1]  # a share, or a percentage
    elif all(converted(1, each, given[0]) == 1 for each in given) and len(bare) <= len(exact) / 2:
        return
    for cell in bare:
        advice = 'Add it, or name it in the heading, as in "glucose (mg/dL)".'
        problem = f"{cell!r} has no unit, beside cells in {' and '.join(given)}. {advice}"
        raise table.fault(table.fields[column].typed.tolist().index(cell), column, problem)
