"""The record of results behind `Experiment` and `Live`, in which each result has an identity and a history."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar
from uuid import uuid4

Place = TypeVar("Place", bound=Hashable)
Value = TypeVar("Value")


def new_mark() -> str:
    """A name that no other process will give."""
    return uuid4().hex[:16]


class Row(int):
    """A row's number that still finds its run after the row has moved, as when another copy saved its own first."""

    mark = ""

    @classmethod
    def marked(cls, number: int, mark: str) -> Self:
        """The row `number`, which can be found again by `mark`."""
        row = cls(number)
        row.mark = mark
        return row


class Entry(NamedTuple, Generic[Value]):
    """One result. A removed one keeps its entry, so that an older copy of the ledger can't bring it back."""

    marks: tuple[str, ...]  # one for the result itself, and one for each correction or removal of it
    value: Value | None  # None once it is removed

    @property
    def identity(self) -> str:
        """What tells this result from an equal one, in every copy."""
        return self.marks[0]

    def descends_from(self, other: Self) -> bool:
        """Whether this is `other` after further corrections."""
        return set(self.marks) > set(other.marks)


@dataclass(kw_only=True)
class Ledger(ABC, Generic[Place, Value]):
    """Results by their place, such as a row or a cell of a table.

    Attributes:
        entries: every result that was ever entered, in order.
        lineage: shared by all the copies that descend from one study. Only those can be merged.
    """

    entries: dict[Place, Entry[Value]] = field(default_factory=dict)
    lineage: str = field(default_factory=new_mark)

    @abstractmethod
    def contents(self) -> Counter[Hashable]:
        """The results without their identities, to compare with those of a study that is no copy of this one."""

    @abstractmethod
    def describe_conflict(self, place: Place, value: Value | None) -> str:
        """In words, how the result at `place` in this saved ledger differs from a copy's `value` for it."""

    def copy(self) -> Self:
        """A ledger that can change while this one stays."""
        other = copy(self)
        other.entries = dict(self.entries)
        return other

    def is_copy_of(self, other: Self) -> bool:
        """Whether both descend from one study."""
        return self.lineage == other.lineage

    def record(self, place: Place, value: Value | None) -> None:
        """Enter a result, correct it, or remove it with None."""
        earlier = self.entries[place].marks if place in self.entries else ()
        if earlier or value is not None:
            self.put(place, Entry((*earlier, new_mark()), value))

    def put(self, place: Place, entry: Entry[Value]) -> None:
        """Hold `entry` at `place`, with its marks as they are."""
        self.entries[place] = entry

    def places(self) -> dict[str, Place]:
        """Where each result is, by its identity."""
        return {entry.identity: place for place, entry in self.entries.items()}
