"""Finding the rows of a pool that a user means, by a label or by numbers."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from bed_envs.data.tables import plain

ROUNDING = 1e-5  # a design that was copied to six digits is still that design
NEAR = 1e-3  # but only within this share of the range of its column


class ByLabel:
    """Rows by their `labels`: as spelled, or else in any letter case, or else as a number, so that 3.0 is "003"."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self.labels = labels
        self._indexes: dict[Callable[[Any], Hashable], dict[Hashable, list[int]]] = {}

    def rows(self, label: Any) -> list[int]:
        """The rows with this label. A number that two unlike labels spell means neither."""
        if rows := self._rows(str, label) or self._rows(plain, label):
            return rows
        rows = [] if _as_number(label) is None else self._rows(_as_number, label)
        return rows if len({self.labels[row] for row in rows}) == 1 else []

    def _rows(self, key: Callable[[Any], Hashable], label: Any) -> list[int]:
        if key not in self._indexes:
            self._indexes[key] = _index(map(key, self.labels))
        return self._indexes[key].get(key(label), [])


class ByNumbers:
    """Rows of a `table (N, D)` by their numbers, which may have been rounded."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table
        self._exact: dict[Hashable, list[int]] | None = None

    def rows(self, numbers: np.ndarray) -> list[int]:
        """The rows that equal `numbers (D,)`, or else the nearest if it is within rounding."""
        if self._exact is None:
            self._exact = _index(row.tobytes() for row in self.table)
        if rows := self._exact.get(numbers.tobytes()):
            return rows
        gaps, span = abs(self.table - numbers), np.ptp(self.table, axis=0)
        slack = np.minimum(ROUNDING * abs(self.table), np.where(span > 0, NEAR * span, np.inf))
        is_another_whole = (self.table % 1 == 0) & (numbers % 1 == 0) & (gaps > 0)
        near, distance = ((gaps <= slack) & ~is_another_whole).all(1), gaps.sum(1)
        return np.flatnonzero(near & (distance == distance.min(where=near, initial=np.inf))).tolist()


def _index(keys: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return dict(rows)


def _as_number(label: Any) -> float | None:
    """The number that a label spells, if float64 holds all of it."""
    try:
        number = float(label)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) and abs(number) < 2**53 else None
