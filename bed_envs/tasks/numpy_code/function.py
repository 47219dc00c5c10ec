"""A user's NumPy or SciPy function, behind the interface of one that is written in torch."""

from collections import defaultdict
from collections.abc import Callable
from functools import update_wrapper
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bed_envs.core.functions import map_tensors
from bed_envs.support.densities import unbroadcast
from bed_envs.support.errors import BedError
from bed_envs.support.progress import CallCounter
from bed_envs.support.stacking import as_tensors, leaves_of, stacked, structure_of
from bed_envs.tasks.numpy_code.calls import Batching, Convention, Reader, Returned

_DRAWS_PER_CALL = 64  # of a function that loops over them itself, so that progress shows
_MEMO_BYTES, _BYTES_PER_ENTRY = 1 << 26, 130  # in each of the memo's two generations; and beside an entry's numbers


class CountedFunction:
    """A function that is called as it is. Long work shows progress."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function, self._counter = function, CallCounter(function)

    def __call__(self, parameters: Any, items: Tensor) -> Returned:
        """The function's own answer."""
        with self._counter.calling():
            return self.function(parameters, items)


class NumpyFunction(CountedFunction):
    """A function that takes whole batches by some `convention`, and whose values `read` makes torch's."""

    def __init__(self, function: Callable[..., Any], convention: Convention, read: Reader) -> None:
        super().__init__(function)
        self.convention, self.read = convention, read

    def __call__(self, parameters: Any, items: Tensor) -> Returned:
        """The function of `parameters (B or 1, 1, S, ...)` and `items (B or 1, Q, 1, ...)`, with a batch of those."""
        leading = torch.broadcast_shapes(_tensors(parameters)[0].shape[:3], items.shape[:3])
        returned = super().__call__(*self.convention.converted((parameters, items)))
        return _beside(items, self.read(returned, leading))


class SlowFunction(NumpyFunction):
    """A function that takes Python's time for each draw. It is called once for each distinct draw and item.

    What it gave is remembered, so a particle that has not moved costs nothing at a design that it has met.

    Args:
        example: one draw `(1, ...)` and one item `(1, ...)`, which show what it returns.

    Attributes:
        is_separable: whether an item's value is the same whatever others come with it. An adaptive solver's isn't, so
            its values are remembered for whole sets of items, and never depend on what was asked earlier.
    """

    is_slow = True
    is_separable = True

    def __init__(
        self, function: Callable[..., Any], convention: Convention, read: Reader, example: tuple[Any, Tensor]
    ) -> None:
        super().__init__(function, convention, read)
        self._n_leading = len(convention.leading(1, 1))
        self._template = read(function(*convention.arguments(*example)), convention.leading(1, 1))
        self._structure = structure_of(self._template)
        self._tails = [self._tail(leaf.shape) for leaf in as_tensors(leaves_of(self._template))]
        self.forget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_memo": {}, "_older_memo": {}, "_memo_bytes": 0}

    def __call__(self, parameters: Any, items: Tensor) -> Returned:
        """The function of `parameters (B or 1, 1, S, ...)` and `items (B or 1, Q, 1, ...)`, with a batch of those."""
        n_problems = max(len(items), len(_tensors(parameters)[0]))
        draws = map_tensors(lambda each: each.detach().cpu().expand(n_problems, *each.shape[1:])[:, 0], parameters)
        listed = items.detach().cpu().expand(n_problems, *items.shape[1:])[:, :, 0]
        tables = [self.table(_rows(draws, problem), listed[problem]) for problem in range(n_problems)]
        numbers = torch.from_numpy(np.stack(tables))
        columns = numbers.split([tail.numel() for tail in self._tails], 3)
        leaves = [each.reshape(numbers.shape[:3] + tail) for each, tail in zip(columns, self._tails, strict=True)]
        if items.dtype == torch.float32:
            leaves = [leaf.float() for leaf in leaves]
        return _beside(items, stacked(self._template, leaves, numbers.shape[:3], self._n_leading))

    def forget(self) -> None:
        """Empty the memo."""
        self._memo: dict[bytes, bytes] = {}
        self._older_memo: dict[bytes, bytes] = {}
        self._memo_bytes = 0

    def table(self, draws: Any, items: Tensor) -> np.ndarray:
        """All the numbers `(Q, S, L)` in what the function returns, for `draws (S, ...)` and `items (Q, ...)`."""
        draw_keys, draw_rows, draw_places = _distinct(draws)
        item_keys, item_rows, item_places = _distinct(items)
        draws, items = _rows(draws, draw_rows), items[item_rows]
        everything = list(range(len(items)))
        groups = [[place] for place in everything] if self.is_separable else [everything]
        group_keys = [b"".join(item_keys[place] for place in group) + str(items.dtype).encode() for group in groups]

        cells = [[self._recalled(draw_key + group_key) for group_key in group_keys] for draw_key in draw_keys]
        draws_lacking: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the groups that they lack
        for draw, row in enumerate(cells):
            draws_lacking[tuple(group for group, cell in enumerate(row) if not cell)].append(draw)

        calls = [call for lacking, some in draws_lacking.items() if lacking for call in self._calls(some, lacking)]
        for n_made, (some_draws, some_groups) in enumerate(calls, 1):
            some_items = items[[place for group in some_groups for place in groups[group]]]
            with self._counter.calling(n_waiting=len(calls) - n_made):
                numbers = self._numbers(_rows(draws, some_draws), some_items)
            by_cell = numbers.reshape(len(some_draws) * len(some_groups), -1)
            for (draw, group), cell in zip(product(some_draws, some_groups), by_cell, strict=True):
                cells[draw][group] = self._remembered(draw_keys[draw] + group_keys[group], cell.tobytes())

        table = np.frombuffer(b"".join(chain.from_iterable(cells))).reshape(len(draw_keys), len(items), -1)
        return table[draw_places][:, item_places].swapaxes(0, 1)

    def _calls(self, draws: list[int], groups: tuple[int, ...]) -> list[tuple[list[int], tuple[int, ...]]]:
        """The draws and the groups of items of each call that it takes to pair all of them."""
        batching = self.convention.batching
        if batching is Batching.PAIR:
            return [([draw], (group,)) for draw in draws for group in groups]
        size = _DRAWS_PER_CALL if batching is Batching.ALL else 1
        return [(draws[start : start + size], groups) for start in range(0, len(draws), size)]

    def _numbers(self, draws: Any, items: Tensor) -> np.ndarray:
        """The numbers `(S, Q, L)` from one call."""
        n_items, n_draws = len(items), len(_tensors(draws)[0])
        leading = self.convention.leading(n_items, n_draws)
        try:
            returned = self.read(self.function(*self.convention.arguments(draws, items)), leading)
        except Exception as error:
            if n_draws > 1:
                raise
            where = map_tensors(lambda each: each[0].tolist(), draws)
            raise BedError(f"{error!r:.150}, for the parameters {where} at {items.squeeze(0).tolist()}") from error
        if structure_of(returned) != self._structure:
            raise BedError("it returns different kinds of distribution for different parameters or designs")
        leaves = zip(leaves_of(returned), self._tails, strict=True)
        columns = [
            np.broadcast_to(_as_array(leaf), (*leading, *tail)).reshape(n_items, n_draws, -1) for leaf, tail in leaves
        ]
        return np.concatenate(columns, 2, dtype=float).swapaxes(0, 1)

    def _tail(self, shape: torch.Size) -> torch.Size:
        """The axes of one of the template's leaves that follow the leading ones. A constant may have only those."""
        return shape[self._n_leading :] if shape[: self._n_leading] == (1,) * self._n_leading else shape

    def _recalled(self, key: bytes) -> bytes:
        """The numbers that are remembered under a key, or none."""
        if key in self._memo:
            return self._memo[key]
        return self._remembered(key, self._older_memo[key]) if key in self._older_memo else b""

    def _remembered(self, key: bytes, numbers: bytes) -> bytes:
        if self._memo_bytes > _MEMO_BYTES:
            self._older_memo, self._memo, self._memo_bytes = self._memo, {}, 0
        self._memo[key] = numbers
        self._memo_bytes += _BYTES_PER_ENTRY + len(key) + len(numbers)
        return numbers


def _distinct(given: Any) -> tuple[list[bytes], Tensor, np.ndarray]:
    """A key for each distinct row of some tensors `(N, ...)`, in rising order; where each is; and which each row is."""
    flat = np.concatenate([_as_array(each).reshape(len(each), -1) for each in _tensors(given)], 1, dtype=float)
    distinct, rows, places = np.unique(flat, axis=0, return_index=True, return_inverse=True)
    return [row.tobytes() for row in distinct], torch.from_numpy(rows), places.ravel()


def _tensors(given: Any) -> list[Tensor]:
    return list(given.values()) if isinstance(given, dict) else [given]


def _rows(given: Any, rows: Any) -> Any:
    return map_tensors(lambda each: each[rows], given)


def _as_array(leaf: Any) -> Any:
    return leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf


def _beside(items: Tensor, returned: Returned) -> Returned:
    """Numbers on the device of the `items`. A model moves its distributions itself."""
    return unbroadcast(returned).to(items.device).expand(returned.shape) if isinstance(returned, Tensor) else returned
