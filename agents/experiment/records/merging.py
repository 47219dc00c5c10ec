"""Saving a ledger beside other copies of it: under a lock, on top of what they have saved since."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from bed_agents.experiment.records.ledger import Entry, Ledger
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, exclusive, read_bytes, real_path, write_atomically

AnyLedger = TypeVar("AnyLedger", bound=Ledger[Any, Any])
NOT_SAVED = "Nothing was saved. Load that file and tell it your results, or save under another name."


class Merge(NamedTuple, Generic[AnyLedger]):
    """The saved ledger with one copy's corrections. The caller finds places in it for that copy's new results."""

    ledger: AnyLedger
    shared: dict[Any, Any]  # for each result that both have, from its place in the copy to its place in `ledger`
    only_own: list[Any]  # places in the copy
    only_saved: list[Any]  # places in `ledger`


def merge(own: AnyLedger, saved: AnyLedger, path: PathLike) -> Merge[AnyLedger] | None:
    """Compare a copy with the ledger `saved` at `path`. None means that it is no copy, but can replace it with no loss.

    Raises:
        BedError: if a result would be lost, or both have changed one result in different ways.
    """
    if not own.is_copy_of(saved):
        if saved.contents() - own.contents():
            raise BedError(f"{path} holds results that this study hasn't seen, which would be lost. {NOT_SAVED}")
        return None
    both, unmatched = saved.copy(), saved.places()
    shared, only_own = {}, []
    for place, entry in own.entries.items():
        if entry.identity not in unmatched:
            only_own.append(place)
            continue
        home = shared[place] = unmatched.pop(entry.identity)
        later = _later(entry, saved.entries[home])
        if later is None:
            conflict = saved.describe_conflict(home, entry.value)
            raise BedError(f"{path} has changed since it was read: {conflict}. {NOT_SAVED}")
        both.put(home, later)
    return Merge(both, shared, only_own, list(unmatched.values()))


def _later(own: Entry[Any], saved: Entry[Any]) -> Entry[Any] | None:
    """The later of two versions of one result; or None if they disagree, and neither came from the other."""
    if own.value == saved.value:
        return Entry(tuple(dict.fromkeys(saved.marks + own.marks)), saved.value)
    if own.descends_from(saved):
        return own
    return saved if saved.descends_from(own) else None


class SharedFiles:
    """The files that one copy of a study has read or written, to which other processes may save too."""

    def __init__(self) -> None:
        self._digests: dict[Path, bytes] = {}

    def remember(self, path: PathLike, content: bytes) -> None:
        """Note that this copy has all that is in `content`, which `path` holds."""
        self._digests[real_path(path)] = _digest(content)

    def has_seen(self, path: PathLike) -> bool:
        """Whether this copy has read or written `path`."""
        return real_path(path) in self._digests

    def save(self, path: PathLike, take_in: Callable[[bytes], None] | None, serialise: Callable[[], bytes]) -> None:
        """Write `serialise()` atomically. A file that has changed goes first to `take_in`, which may refuse."""
        with exclusive(path):
            if take_in is not None and real_path(path).exists():
                found = read_bytes(path)
                if _digest(found) != self._digests.get(real_path(path)):
                    take_in(found)
            content = serialise()
            write_atomically(path, content)
            self.remember(path, content)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
