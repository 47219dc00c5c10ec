"""What has been run and what it gave, and how two copies of that record are merged."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import uuid4

import numpy as np

from bed_envs.data.tables import Table
from bed_envs.support.errors import BedError

FAILED = ""  # the name under which a failure is kept, as a result of 1
Cell = tuple[int, str]  # a row and an outcome
Stamp = tuple[str, ...]  # a mark for a result, and then one for each correction of it


def new_mark() -> str:
    """A name that no other process will give."""
    return uuid4().hex[:16]


@dataclass
class Ledger:
    """A table and its results. Rows are only ever added, so a row's number stays.

    Attributes:
        results: each outcome `(n,)`, the main one first, with NaN where there is none; and the failures.
        pending: rows that were asked for and have no result yet.
        screening: those of them that were asked for under the cheap assay.
        stamps: what tells a result from a replicate or a correction in another copy. The table's own results need none.
        lineage: shared by all the copies that descend from one experiment.
    """

    table: Table
    results: dict[str, np.ndarray]
    pending: list[int] = field(default_factory=list)
    screening: set[int] = field(default_factory=set)
    stamps: dict[Cell, Stamp] = field(default_factory=dict)
    lineage: str = field(default_factory=new_mark)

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

    def add(self, records: Sequence[Mapping[str, str]]) -> list[int]:
        """Add blank rows, and return their numbers."""
        first, self.table = len(self), self.table.with_rows(records)
        blank = np.full(len(records), np.nan)
        self.results = {name: np.concatenate([values, blank]) for name, values in self.results.items()}
        return list(range(first, len(self)))

    def enter(self, row: int, values: Mapping[str, float]) -> None:
        """Set some of a row's results; NaN removes one."""
        for name, value in values.items():
            before = self._stamp((row, name))
            if before or not np.isnan(value):
                self.stamps[row, name], self.results[name][row] = (*before, new_mark()), value

    def settle(self, row: int) -> None:
        """Take a row off the pending list."""
        self.pending = [each for each in self.pending if each != row]
        self.screening.discard(row)

    def holds_all_of(self, other: "Ledger") -> bool:
        """Whether each of the results of `other` is here too, with the same conditions and the same value."""
        return not other._contents() - self._contents()

    def merge(self, other: "Ledger") -> list[tuple[int, list[str]]]:
        """Take in what another copy has and this one lacks. Returns each run that is new here: its row and outcomes."""
        known, home = {stamp[0]: cell for cell, stamp in self._entries()}, {}
        unseen: dict[int, list[str]] = {}
        for (row, name), stamp in other._entries():
            if stamp[0] in known:
                home[row] = known[stamp[0]][0]
                self._reconcile(known[stamp[0]], stamp, other.results[name][row])
            else:
                unseen.setdefault(row, []).append(name)
        runs = []
        for row, names in unseen.items():
            own = self._row_for(other.conditions(row), names, home.get(row, row))
            for name in names:
                self.stamps[own, name], self.results[name][own] = other._stamp((row, name)), other.results[name][row]
            self.settle(own)
            runs.append((own, names))
        for row in other.pending:
            same = self.rows_with(other.conditions(row)).tolist() or self.add([other.conditions(row)])
            own = row if row in same else same[0]
            if own not in self.pending and self.has_room([FAILED])[own] and self._count(own) == other._count(row):
                self.pending.append(own)
                self.screening |= {own} if row in other.screening else set()
        return runs

    def _stamp(self, cell: Cell) -> Stamp:
        row, name = cell
        return self.stamps.get(cell, () if np.isnan(self.results[name][row]) else (f"{row} {name}",))

    def _count(self, row: int) -> int:
        return sum(bool(self._stamp((row, name))) for name in self.results)

    def _filled(self) -> list[Cell]:
        return [(row, name) for name, y in self.results.items() for row in np.flatnonzero(~np.isnan(y)).tolist()]

    def _entries(self) -> Iterator[tuple[Cell, Stamp]]:
        return ((cell, self._stamp(cell)) for cell in sorted({*self._filled(), *self.stamps}))

    def _contents(self) -> Counter[object]:
        def canonical(row: int) -> frozenset[tuple[str, object]]:
            numbers = {name: self.table.fields[name].values[row] for name in self.conditions(row)}
            cells = self.conditions(row).items()
            return frozenset((name, cell if np.isnan(numbers[name]) else numbers[name]) for name, cell in cells)

        return Counter((canonical(row), name, self.results[name][row]) for row, name in self._filled())

    def _reconcile(self, cell: Cell, stamp: Stamp, value: float) -> None:
        """Keep the later of two versions of one result, or raise if neither came from the other."""
        (row, name), own = cell, self._stamp(cell)
        if np.array_equal(self.results[name][row], value, equal_nan=True) or own[: len(stamp)] == stamp != own:
            self.stamps[cell] = max(own, stamp, key=len)
        elif stamp[: len(own)] == own != stamp:
            self.stamps[cell], self.results[name][row] = stamp, value
        else:
            here = self.results[name][row]
            raise BedError(f"row {row}'s {name or 'failure'} has been changed to {value:g} there, and is {here:g} here")

    def _row_for(self, conditions: Mapping[str, str], names: list[str], preferred: int) -> int:
        room = self.has_room(names)
        rows = [row for row in self.rows_with(conditions).tolist() if room[row]]
        rows = [row for row in rows if not any((row, name) in self.stamps for name in names)]
        return preferred if preferred in rows else (rows or self.add([conditions]))[0]
