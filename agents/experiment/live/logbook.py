"""A live study's rows: their ledger, and the `Progress` that they give."""

import json
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

from bed_agents.experiment.live.progress import Listed, Progress, Step, Told, check_room, is_skip
from bed_agents.experiment.records.ledger import Ledger, Row
from bed_agents.experiment.records.merging import NOT_SAVED, merge
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.files import PathLike
from bed_envs.support.values import NotStorable, decode, encode

Stored = list[Any]  # a design and its result, as JSON data


def stored(design: Any, result: Any) -> Stored:
    """A row as JSON data. A result that no file can hold, such as a member of an Enum, becomes its text."""
    return encode([design, str(result) if _is_object(result) else result])


@dataclass(kw_only=True)
class RowLedger(Ledger[int, Stored]):
    """Rows at the places 0, 1, 2 and so on. A removed row keeps its place, and has no number."""

    def rows(self) -> dict[str, Stored]:
        """The rows that were not removed, by their identity, in order."""
        return {entry.identity: entry.value for entry in self.entries.values() if entry.value is not None}

    def append(self, step: Step) -> str:
        """Add a row, and return its identity."""
        place = len(self.entries)
        self.record(place, stored(step.design, step.result))
        return self.entries[place].identity

    def contents(self) -> Counter[Hashable]:
        """Each row. A removal counts too, since a study that lacks it may bring the row back."""
        return Counter(json.dumps(entry.value) for entry in self.entries.values())

    def describe_conflict(self, place: int, value: Stored | None) -> str:
        """How a saved row differs from a copy's `value` for it."""
        saved = self.entries[place].value
        there = "removed" if saved is None else f"changed to {_in_words(saved)}"
        here = "removed" if value is None else _in_words(value)
        number = sum(self.entries[earlier].value is not None for earlier in range(place))
        return f"row {number} has been {there} there, and is {here} here"

    def merged_with(self, saved: Self, path: PathLike) -> Self | None:
        """The saved rows and then this copy's new ones; or None if it can replace the file, as in `merge`."""
        merged = merge(self, saved, path)
        if merged is None:
            return None
        if not merged.only_saved:  # such as an earlier backup, whose order should not become this study's
            both = self.copy()
            for place, saved_place in merged.shared.items():
                both.put(place, merged.ledger.entries[saved_place])
            return both
        for place in merged.only_own:
            merged.ledger.put(len(merged.ledger.entries), self.entries[place])
        return merged.ledger


class Logbook:
    """Keeps a ledger and a `Progress` in step. Neither changes unless both can."""

    def __init__(self, start: Progress) -> None:
        self.ledger, self.progress = RowLedger(), start
        self._numbered: list[str] | None = None  # the rows as the user has counted them, once a merge has moved some

    def tell(self, row: Told) -> Row:
        """Add a row, and return its number."""
        if not is_skip(row.result):
            check_room(self.progress.results + 1)
        self.progress = self.progress.told([row])
        identity = self.ledger.append(self.progress.steps[-1])
        if self._numbered is not None:
            self._numbered.append(identity)
        return Row.marked(len(self.progress.steps) - 1, identity)

    def correct(self, row: int, design: Any, result: Any) -> None:
        """Replace a row's result, and its design unless that is None. A result of None removes the row."""
        identities = list(self.ledger.rows())
        number = self._number_of(row, identities)
        rows: list[Told | Step] = list(self.progress.steps)
        if result is None:
            del rows[number]
        else:
            rows[number] = Told(rows[number].design if design is None else design, result)
        self.progress = self._within_the_limit(self.progress.replaced(rows))
        step = None if result is None else self.progress.steps[number]
        self.ledger.record(self.ledger.places()[identities[number]], step and stored(step.design, step.result))
        if self._numbered is not None and result is None:
            self._numbered = [each for each in self._numbered if each != identities[number]]

    def listed(self) -> list[Listed]:
        """Each row with the decision after it. From now on, a number means a place in this list."""
        self.progress, self._numbered = self.progress.with_all_standings(), None
        return self.progress.listed()

    def known(self) -> list[Stored]:
        """What was known before the study, as JSON data."""
        return [stored(*pair) for pair in self.progress.start.known.items()]

    def adopt(self, ledger: RowLedger) -> None:
        """Start from a file's rows. They are all taken, even past the limit, which earlier releases didn't hold to."""
        self.progress, self.ledger = self._progress_of(ledger), ledger

    def take_in(self, saved: RowLedger, path: PathLike) -> None:
        """Merge with the ledger at `path`, or raise if saving over it would lose anything."""
        both = self.ledger.merged_with(saved, path)
        if both is None:
            return
        try:
            progress = self._within_the_limit(self._progress_of(both))
        except BedError as error:
            raise BedError(f"This copy's rows can't follow those saved in {path}. {error} {NOT_SAVED}") from error
        if self._numbered is None:
            self._numbered = list(self.ledger.rows())
        self.progress, self.ledger = progress, both

    def check_storable(self) -> None:
        """Refuse a result of which a file can hold only the text, if the task would read that text otherwise."""
        translator, start = self.progress.translator, self.progress.start
        known = [(translator.action(name), value) for name, value in start.known.items() if _is_object(value)]
        told = [(step.action, step.result) for step in self.progress.steps if _is_object(step.result)]
        for action, result in known + told:
            try:
                is_same = translator.result(action, str(result))[1].equal(translator.result(action, result)[1])
            except Exception:  # a task's own `measure` may raise anything
                is_same = False
            if not is_same:
                raise BedError(f"No file can hold the result {result!r}. Correct it to a number, a date or text.")

    def _progress_of(self, ledger: RowLedger) -> Progress:
        """The rows that this study has already are not read again."""
        own = self.ledger.rows()
        steps = dict(zip(own, self.progress.steps, strict=True))
        rows = ledger.rows().items()
        return self.progress.replaced([steps[key] if own.get(key) == row else Told(*decode(row)) for key, row in rows])

    def _within_the_limit(self, progress: Progress) -> Progress:
        if progress.results > self.progress.results:
            check_room(progress.results)
        return progress

    def _number_of(self, row: int, identities: list[str]) -> int:
        """Where the row that a user means is now. What `tell` returned finds its row wherever that has moved."""
        if isinstance(row, Row) and row.mark in self.ledger.places():
            if row.mark not in identities:
                raise BedError(f"What was row {int(row)} has been removed. Tell it again if it should count.")
            return identities.index(row.mark)
        count = len(identities)
        if not -count <= check_int("row", row, -(2**62)) < count:
            raise BedError(f"The study has no row {row}. It has {count} rows, which count from 0.")
        numbered = self._numbered or []
        if -len(numbered) <= row < len(numbered) and numbered[row] != identities[row]:
            raise BedError(
                f"Row {row} is no longer the row that it was, since a save took in what another copy had done. "
                "Look at frame() for the new numbers."
            )
        return row % count


def _is_object(result: Any) -> bool:
    """Whether no file can hold it."""
    try:
        encode(result)
    except NotStorable:
        return True
    return False


def _in_words(row: Stored) -> str:
    told = Told(*decode(row))
    return f"{told.result!r} at the design {told.design!r}"
