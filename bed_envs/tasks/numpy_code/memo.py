"""What a slow function has given so far, by the draw and the set of items that it got."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bed_envs.core.functions import map_tensors

_MAX_BYTES, _BYTES_PER_ENTRY = 1 << 26, 130  # in each of two generations; and beside an entry's key and numbers


class Memo:
    """Numbers by a key, both as bytes. It keeps what was used lately, within a fixed size. A pickle of it is empty."""

    def __init__(self) -> None:
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: bytes) -> bytes:
        """The numbers under a key, or none."""
        if key not in self._recent and key in self._older:
            self.put(key, self._older[key])
        return self._recent.get(key, b"")

    def put(self, key: bytes, numbers: bytes) -> None:
        """Keep these numbers."""
        if self._size > _MAX_BYTES:
            self._older, self._recent, self._size = self._recent, {}, 0
        self._recent[key] = numbers
        self._size += _BYTES_PER_ENTRY + len(key) + len(numbers)


class Distinct(NamedTuple):
    """The U distinct draws or items among those `(B, N, ...)` of some problems, in rising order."""

    values: Any  # (U, ...) on the CPU, or a dict of such tensors
    keys: list[bytes]
    which: np.ndarray  # (B, N), which of them each is

    @classmethod
    def of(cls, given: Any) -> Self:
        """Find them in a tensor, or in a dict of tensors."""
        shape = tensors_of(given)[0].shape[:2]
        listed = map_tensors(lambda each: each.detach().cpu().flatten(0, 1), given)
        columns = [each.numpy().reshape(shape.numel(), -1) for each in tensors_of(listed)]
        numbers, rows, index = np.unique(np.hstack(columns, dtype=float), True, True, axis=0)
        return cls(rows_of(listed, torch.from_numpy(rows)), [row.tobytes() for row in numbers], index.reshape(shape))


class ItemSets(NamedTuple):
    """The sets in which a function gets the items `(B, Q, ...)`, and for which its values are remembered."""

    items: Distinct
    sets: list[tuple[int, ...]]  # of the distinct items
    which: np.ndarray  # (B, Q), the set that each item is found in
    place: np.ndarray  # (B, Q), and its place there

    @classmethod
    def singly(cls, items: Distinct) -> Self:
        """Each item by itself."""
        return cls(items, [(each,) for each in range(len(items.keys))], items.which, np.zeros_like(items.which))

    @classmethod
    def by_problem(cls, items: Distinct) -> Self:
        """All the items of each problem together."""
        rows = items.which.tolist()
        of_problems = [tuple(sorted(set(row))) for row in rows]
        numbers = {members: number for number, members in enumerate(dict.fromkeys(of_problems))}
        which = np.array([[numbers[members]] for members in of_problems]).repeat(items.which.shape[1], 1)
        place = np.array(list(map(np.searchsorted, of_problems, rows)))
        return cls(items, list(numbers), which, place)

    @classmethod
    def within(cls, pool: Distinct, items: Distinct) -> Self | None:
        """The whole `pool` as one set; None if it lacks any of the items."""
        places = {key: place for place, key in enumerate(pool.keys)}
        if not all(key in places for key in items.keys):
            return None
        place = np.array([places[key] for key in items.keys])[items.which]
        return cls(pool, [tuple(range(len(places)))], np.zeros_like(place), place)

    def keys(self) -> list[bytes]:
        """A key for each set. A function's values depend on the floating type too."""
        dtype = str(self.items.values.dtype).encode()
        return [dtype + b"".join(self.items.keys[member] for member in members) for members in self.sets]


def tensors_of(given: Any) -> list[Tensor]:
    """The parameters' tensors, whether or not they have names."""
    return list(given.values()) if isinstance(given, dict) else [given]


def rows_of(given: Any, rows: Any) -> Any:
    """Some rows of each of the parameters' tensors."""
    return map_tensors(lambda each: each[rows], given)
