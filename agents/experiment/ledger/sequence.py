"""The ledger of a `Live` study: pairs of a design and its result, in the order in which they were told.

A pair whose result is None records that its design was started. It stays, and a later row like it is its result.
"""

import json
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

from bed_agents.experiment.ledger.base import Ledger
from bed_envs.data.tables import plain
from bed_envs.support.files import PathLike
from bed_envs.support.values import NotStorable, decode, encode

SKIPPED = "skipped"  # the result of a design that can't be run
JsonRow = list[Any]  # a design, its result and any covariates, as JSON data


def is_skip(result: Any) -> bool:
    """Whether a result says that its design can't be run."""
    return isinstance(result, str) and plain(result) in ("skip", SKIPPED, "unavailable")


def is_storable(value: Any) -> bool:
    """Whether a value can be written as JSON and read back as it was."""
    try:
        encode(value)
    except NotStorable:
        return False
    return True


def json_row(design: Any, result: Any, covariates: Any = None) -> JsonRow:
    """A row as JSON data. A result that no file can hold, such as a member of an Enum, becomes its text."""
    row = [design, result if is_storable(result) else str(result)]
    return encode(row if covariates is None else [*row, covariates])


def has_result(row: JsonRow | None) -> bool:
    """Whether an entry is a row of the study: one that was neither removed, nor only started."""
    return row is not None and row[1] is not None


@dataclass(kw_only=True)
class SequenceLedger(Ledger[int, JsonRow]):
    """Rows at the places 0, 1, 2 and so on. Those that were removed or only started have no number."""

    def rows(self) -> dict[str, JsonRow]:
        """The rows that have a result, by their identity, in order."""
        return {identity: row for identity, row in self.events().items() if has_result(row)}

    def events(self) -> dict[str, JsonRow]:
        """The same, and among them the designs that were started."""
        return {entry.identity: entry.value for entry in self.entries.values() if entry.value is not None}

    def append(self, row: JsonRow) -> str:
        """Add a row, and return its identity."""
        place = len(self.entries)
        self.record(place, row)
        return self.entries[place].identity

    def contents(self) -> Counter[Hashable]:
        """Each row as text. A removal counts too, since a study that lacks it may bring the row back."""
        return Counter(json.dumps(entry.value) for entry in self.entries.values())

    def describe_place(self, place: int) -> str:
        """The row's number, which doesn't count removed rows."""
        return f"row {sum(has_result(self.entries[earlier].value) for earlier in range(place))}"

    def describe_value(self, value: JsonRow) -> str:
        """The result and its design."""
        design, result, *_ = decode(value)
        return f"{result!r} at the design {design!r}"

    def merged_with(self, saved: Self, path: PathLike) -> Self | None:
        """The saved rows and then this copy's new ones; or None if the file can be replaced, as in `compare`."""
        comparison = self.compare(saved, path)
        if comparison is None:
            return None
        if comparison.only_saved:
            merged = comparison.ledger
            for place in comparison.only_own:
                merged.put(len(merged.entries), self.entries[place])
        else:  # such as an earlier backup, whose order should not become this study's
            merged = self.copy()
            for place, saved_place in comparison.shared.items():
                merged.put(place, comparison.ledger.entries[saved_place])
        return merged
