"""An experiment's ledger: a table of runs, whose results lie in its cells."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from bed_agents.experiment.records.ledger import Entry, Ledger, Row, new_mark
from bed_agents.experiment.records.merging import merge
from bed_envs.data.tables import Table
from bed_envs.support.files import PathLike

FAILED = ""  # the name under which a failure is kept, as a result of 1
Cell = tuple[int, str]  # a row and an outcome
Entered = dict[int, list[str]]  # rows, and the outcomes that were entered in each


@dataclass
class TableLedger(Ledger[Cell, float]):
    """A table and its results. Rows are only ever added, so a saved row's number stays.

    Attributes:
        results: the entries' values as columns `(n,)`, with NaN where there is none: the main outcome first, and the
            failures last. A result that has no entry at the start came with the table, and is known by its cell.
        pending: rows that were asked for and have no result yet.
        screening: those of them that were asked for under the cheap assay.
        handles: the row of each `Row` that this copy gave out. Those that a merge moved are also in `moved`.
        renumbered: the new number of each row that a merge moved in this copy.
    """

    table: Table
    results: dict[str, np.ndarray]
    pending: list[int] = field(default_factory=list)
    screening: set[int] = field(default_factory=set)
    moved: dict[str, int] = field(default_factory=dict)
    handles: dict[str, int] = field(default_factory=dict)
    renumbered: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, values in self.results.items():
            for row in np.flatnonzero(~np.isnan(values)).tolist():
                self.entries.setdefault((row, name), Entry(_marks_in_the_table((row, name)), float(values[row])))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def failed(self) -> np.ndarray:
        """Whether each row's run failed, `(n,)`."""
        return ~np.isnan(self.results[FAILED])

    @property
    def stamps(self) -> dict[Cell, tuple[str, ...]]:
        """The marks of the results that were told or corrected since the table was read, in order."""
        return {cell: entry.marks for cell, entry in self.entries.items() if entry.marks != _marks_in_the_table(cell)}

    def copy(self) -> Self:
        """A ledger that can change while this one stays."""
        other = super().copy()
        other.results = {name: values.copy() for name, values in self.results.items()}
        other.pending, other.screening = list(self.pending), set(self.screening)
        return other

    def is_copy_of(self, other: Self) -> bool:
        """Whether both descend from one experiment, and have the same columns."""
        same_columns = [*self.results] == [*other.results] and [*self.table.fields] == [*other.table.fields]
        return super().is_copy_of(other) and same_columns

    def put(self, place: Cell, entry: Entry[float]) -> None:
        """Hold `entry` in a cell."""
        super().put(place, entry)
        row, name = place
        self.results[name][row] = np.nan if entry.value is None else entry.value

    def contents(self) -> Counter[Hashable]:
        """Each result with its conditions, however their numbers are written."""

        def canonical(row: int) -> frozenset[tuple[str, object]]:
            numbers = {name: self.table.fields[name].values[row] for name in self.conditions(row)}
            cells = self.conditions(row).items()
            return frozenset((name, cell if np.isnan(numbers[name]) else numbers[name]) for name, cell in cells)

        kept = {cell: entry.value for cell, entry in self.entries.items() if entry.value is not None}
        return Counter((canonical(row), name, value) for (row, name), value in kept.items())

    def describe_conflict(self, place: Cell, value: float | None) -> str:
        """How a saved cell differs from a copy's `value` for it."""
        (row, name), saved = place, self.entries[place].value
        there = "removed" if saved is None else f"changed to {saved:g}"
        here = "removed" if value is None else f"{value:g}"
        return f"row {row}'s {name or 'failure'} has been {there} there, and is {here} here"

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
        told = {name: values[name] for name in self.results if name in values}
        if next(iter(self.results)) in told:
            told[FAILED] = np.nan
        for name, value in told.items():
            self.record((row, name), None if np.isnan(value) else value)

    def settle(self, row: int) -> None:
        """Take a row off the pending list."""
        self.pending = [each for each in self.pending if each != row]
        self.screening.discard(row)

    def handle(self, row: int) -> Row:
        """A row's number, to give to the user."""
        handle = Row.marked(row, new_mark())
        self.handles[handle.mark] = int(row)
        return handle


def _marks_in_the_table(cell: Cell) -> tuple[str]:
    """The marks of a result that came with the table. Every copy gives it the same, so no file need hold them."""
    row, name = cell
    return (f"{row} {name}",)


class MergedTables(NamedTuple):
    """The ledger of both copies, and the runs in it that only one of them had."""

    ledger: TableLedger
    own: Entered
    saved: Entered


def merge_tables(own: TableLedger, saved: TableLedger, was_pending: list[int], path: PathLike) -> MergedTables | None:
    """Both ledgers, with the saved rows where they are; or None if `own` can replace the one at `path`, as in `merge`.

    `was_pending` is what the file listed when `own` last read or wrote it.
    """
    merged = merge(own, saved, path)
    if merged is None:
        return None
    both, new, apart = merged.ledger, _by_row(merged.only_own), _apart(own, saved)
    home = {row: saved_row for (row, _), (saved_row, _) in sorted(merged.shared.items())}
    entered = {}
    for row in sorted({*new, *apart - home.keys()}):
        names = new.get(row, [])
        taken = {*home.values(), *new.keys() - apart} - {home.get(row, row)}
        place = _row_for(both, own.conditions(row), names, home.get(row, row), taken)
        for name in names:
            both.put((place, name), own.entries[row, name])
        home.setdefault(row, place)
        entered[place] = names

    moves = {row: place for row, place in home.items() if row != place}
    both.handles = {mark: moves.get(row, row) for mark, row in own.handles.items()}
    both.moved = own.moved | saved.moved | {mark: moves[row] for mark, row in own.handles.items() if row in moves}
    both.renumbered = own.renumbered | moves
    for row in {*was_pending} - {*own.pending} | {row for row, names in entered.items() if names}:
        both.settle(row)
    for row in own.pending:
        place = moves.get(row, row)
        if row not in was_pending and place not in both.pending and _told(both, place) == _told(own, row):
            both.pending.append(place)
            both.screening |= {place} if row in own.screening else set()
    both.pending = [both.handle(row) for row in both.pending]
    return MergedTables(both, entered, _by_row(merged.only_saved))


def _by_row(cells: Iterable[Cell]) -> Entered:
    rows: Entered = {}
    for row, name in sorted(cells):
        rows.setdefault(row, []).append(name)
    return rows


def _told(ledger: TableLedger, row: int) -> list[str]:
    return [name for name, y in ledger.results.items() if not np.isnan(y[row])]


def _apart(own: TableLedger, saved: TableLedger) -> set[int]:
    """The rows of `own` under whose number `saved` has other conditions, or no row."""
    shared, names = min(len(own), len(saved)), own.table.fields.keys() - own.results.keys()
    differ = [own.table.fields[name].text[:shared] != saved.table.fields[name].text[:shared] for name in names]
    return {*np.flatnonzero(np.any(differ, 0)).tolist(), *range(shared, len(own))}


def _row_for(ledger: TableLedger, conditions: dict[str, str], names: list[str], preferred: int, taken: set[int]) -> int:
    """A row with these conditions that never had a result under `names`, which is added if there is none."""
    room = ledger.has_room(names or [FAILED])
    rows = [row for row in ledger.rows_with(conditions).tolist() if room[row] and row not in taken]
    rows = [row for row in rows if not any((row, name) in ledger.entries for name in names)]
    return preferred if preferred in rows else (rows or ledger.add([conditions]))[0]
