"""What has been run and what it gave."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import uuid4

import numpy as np

from bed_envs.data.tables import Table

FAILED = ""  # the name under which a failure is kept, as a result of 1
Cell = tuple[int, str]  # a row and an outcome
Stamp = tuple[str, ...]  # a mark for a result, and then one for each correction of it


def new_mark() -> str:
    """A name that no other process will give."""
    return uuid4().hex[:16]


class Row(int):
    """A row's number that still finds its run if, before it was saved, another copy saved a run under that number."""

    mark = ""


@dataclass
class Ledger:
    """A table and its results. Rows are only ever added, so a saved row's number stays.

    Attributes:
        results: each outcome `(n,)`, the main one first, with NaN where there is none; and the failures.
        pending: rows that were asked for and have no result yet.
        screening: those of them that were asked for under the cheap assay.
        stamps: what tells a result from a replicate or a correction in another copy. The table's own results need none.
        lineage: shared by all the copies that descend from one experiment.
        handles: the row of each `Row` that this copy gave out. Those that a merge moved are also in `moved`.
        renumbered: the new number of each row that a merge moved in this copy.
    """

    table: Table
    results: dict[str, np.ndarray]
    pending: list[int] = field(default_factory=list)
    screening: set[int] = field(default_factory=set)
    stamps: dict[Cell, Stamp] = field(default_factory=dict)
    lineage: str = field(default_factory=new_mark)
    moved: dict[str, int] = field(default_factory=dict)
    handles: dict[str, int] = field(default_factory=dict)
    renumbered: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table)

    def copy(self) -> Self:
        """A ledger that can change while this one stays."""
        other = copy(self)
        other.results = {name: values.copy() for name, values in self.results.items()}
        other.pending, other.screening, other.stamps = list(self.pending), set(self.screening), dict(self.stamps)
        return other

    @property
    def failed(self) -> np.ndarray:
        """Whether each row's run failed, `(n,)`."""
        return ~np.isnan(self.results[FAILED])

    def conditions(self, row: int) -> dict[str, str]:
        """A row's cells, less its outcomes."""
        return {name: cell for name, cell in self.table.record(row).items() if name not in self.results}

    def label(self, row: int) -> Any:
        """A row's label in the user's DataFrame, if that is not its number."""
        return self.table.index[row] if self.table.index else None

    def rows_with(self, conditions: Mapping[str, str]) -> np.ndarray:
        """The rows that have exactly these cells."""
        return np.flatnonzero(np.all([self.table.fields[name].text == cell for name, cell in conditions.items()], 0))

    def has_room(self, columns: Iterable[str]) -> np.ndarray:
        """The rows `(n,)` that haven't failed, and are blank in `columns`. A failure needs a blank main outcome."""
        names = [next(iter(self.results)) if name == FAILED else name for name in columns]
        return np.all([np.isnan(self.results[name]) for name in [FAILED, *names]], axis=0)

    def add(self, records: Sequence[Mapping[str, Any]]) -> list[int]:
        """Add blank rows, and return their numbers."""
        first, self.table = len(self), self.table.with_rows(records)
        blank = np.full(len(records), np.nan)
        self.results = {name: np.concatenate([values, blank]) for name, values in self.results.items()}
        return list(range(first, len(self)))

    def enter(self, row: int, values: Mapping[str, float]) -> None:
        """Set some of a row's results; NaN removes one. The main outcome replaces a failure."""
        entries = {name: values[name] for name in self.results if name in values}
        for name, value in (entries | ({FAILED: np.nan} if next(iter(self.results)) in entries else {})).items():
            before = self.stamp((row, name))
            if before or not np.isnan(value):
                self.stamps[row, name], self.results[name][row] = (*before, new_mark()), value

    def settle(self, row: int) -> None:
        """Take a row off the pending list."""
        self.pending = [each for each in self.pending if each != row]
        self.screening.discard(row)

    def stamp(self, cell: Cell) -> Stamp:
        """The marks of a cell's result; none if it never had one."""
        row, name = cell
        return self.stamps.get(cell, () if np.isnan(self.results[name][row]) else (f"{row} {name}",))

    def handle(self, row: int) -> Row:
        """A row's number, to give to the user."""
        handle = Row(row)
        handle.mark = new_mark()
        self.handles[handle.mark] = int(row)
        return handle
