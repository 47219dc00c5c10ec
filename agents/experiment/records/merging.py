"""Saving beside other copies: what this copy has done since goes on top of the file, whose rows stay as they are."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from bed_agents.experiment.records.ledger import FAILED, Cell, Ledger, Stamp
from bed_envs.support.errors import BedError

Entered = dict[int, list[str]]  # rows, and the outcomes that were entered in each
_ADVICE = "Nothing was saved. Load that file and tell it your results, or save under another name."


class Merge(NamedTuple):
    """The ledger of both copies, and the runs in it that only one of them had."""

    ledger: Ledger
    own: Entered
    saved: Entered


def merged(own: Ledger, saved: Ledger, was_pending: list[int], path: object) -> Merge | None:
    """Both ledgers, or None if `own` is another experiment that can replace the one at `path` with no loss.

    `was_pending` is what the file listed when `own` last read or wrote it.
    """
    if (own.lineage, [*own.results], [*own.table.fields]) != (saved.lineage, [*saved.results], [*saved.table.fields]):
        if _contents(saved) - _contents(own):
            raise BedError(f"{path} holds results that this experiment hasn't seen, which would be lost. {_ADVICE}")
        return None
    both, cells, home = saved.copy(), {stamp[0]: cell for cell, stamp in _entries(saved).items()}, {}
    for (row, name), stamp in _entries(own).items():
        if stamp[0] in cells:
            home[row] = cells[stamp[0]][0]
            _reconcile(both, cells[stamp[0]], stamp, own.results[name][row], path)

    new, apart, entered = _unseen(own, saved), _apart(own, saved), {}
    for row in sorted({*new, *apart - home.keys()}):
        names = new.get(row, [])
        taken = {*home.values(), *new.keys() - apart} - {home.get(row, row)}
        place = _row_for(both, own.conditions(row), names, home.get(row, row), taken)
        for name in names:
            both.stamps[place, name], both.results[name][place] = own.stamp((row, name)), own.results[name][row]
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
    return Merge(both, entered, _unseen(saved, own))


def _filled(ledger: Ledger) -> list[Cell]:
    return [(row, name) for name, y in ledger.results.items() for row in np.flatnonzero(~np.isnan(y)).tolist()]


def _entries(ledger: Ledger) -> dict[Cell, Stamp]:
    """Each cell that has a result, or had one."""
    return {cell: ledger.stamp(cell) for cell in sorted({*_filled(ledger), *ledger.stamps})}


def _told(ledger: Ledger, row: int) -> list[str]:
    return [name for name, y in ledger.results.items() if not np.isnan(y[row])]


def _unseen(ledger: Ledger, other: Ledger) -> Entered:
    """The results of `ledger` that the `other` has never had."""
    known = {stamp[0] for stamp in _entries(other).values()}
    unseen: Entered = {}
    for (row, name), stamp in _entries(ledger).items():
        if stamp[0] not in known:
            unseen.setdefault(row, []).append(name)
    return unseen


def _apart(own: Ledger, saved: Ledger) -> set[int]:
    """The rows of `own` under whose number `saved` has other conditions, or no row."""
    shared, names = min(len(own), len(saved)), own.table.fields.keys() - own.results.keys()
    differ = [own.table.fields[name].text[:shared] != saved.table.fields[name].text[:shared] for name in names]
    return {*np.flatnonzero(np.any(differ, 0)).tolist(), *range(shared, len(own))}


def _row_for(ledger: Ledger, conditions: dict[str, str], names: list[str], preferred: int, taken: set[int]) -> int:
    """A row with these conditions that never had a result under `names`, which is added if there is none."""
    room = ledger.has_room(names or [FAILED])
    rows = [row for row in ledger.rows_with(conditions).tolist() if room[row] and row not in taken]
    rows = [row for row in rows if not any((row, name) in ledger.stamps for name in names)]
    return preferred if preferred in rows else (rows or ledger.add([conditions]))[0]


def _reconcile(ledger: Ledger, cell: Cell, stamp: Stamp, value: float, path: object) -> None:
    """Keep the later of two versions of one result, or raise if neither came from the other."""
    (row, name), saved = cell, ledger.stamp(cell)
    if np.array_equal(ledger.results[name][row], value, equal_nan=True) or saved[: len(stamp)] == stamp != saved:
        if len(stamp) > len(saved):
            ledger.stamps[cell] = stamp
    elif stamp[: len(saved)] == saved != stamp:
        ledger.stamps[cell], ledger.results[name][row] = stamp, value
    else:
        change = f"row {row}'s {name or 'failure'} has been changed to {ledger.results[name][row]:g} there"
        raise BedError(f"{path} has changed since it was read: {change}, and is {value:g} here. {_ADVICE}")


def _contents(ledger: Ledger) -> Counter[object]:
    """Each result with its conditions, however their numbers are written."""

    def canonical(row: int) -> frozenset[tuple[str, object]]:
        numbers = {name: ledger.table.fields[name].values[row] for name in ledger.conditions(row)}
        cells = ledger.conditions(row).items()
        return frozenset((name, cell if np.isnan(numbers[name]) else numbers[name]) for name, cell in cells)

    return Counter((canonical(row), name, ledger.results[name][row]) for row, name in _filled(ledger))
