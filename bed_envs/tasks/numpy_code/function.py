"""A user's NumPy or SciPy function, behind the interface of one that is written in torch."""

from collections import defaultdict
from collections.abc import Callable
from functools import update_wrapper
from itertools import groupby, product
from operator import itemgetter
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
from bed_envs.tasks.numpy_code.memo import Distinct, ItemSets, Memo, rows_of, tensors_of

_DRAWS_PER_CALL = 64  # of a function that loops over them itself, so that progress shows
_Cell = tuple[int, int]  # a distinct draw, and a set of items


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
        leading = torch.broadcast_shapes(tensors_of(parameters)[0].shape[:3], items.shape[:3])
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
        pool: all the items `(N, ...)` that there are, if each call is to take them all because one solve serves many.
    """

    is_slow = True
    is_separable = True
    pool: Tensor | None = None

    def __init__(
        self, function: Callable[..., Any], convention: Convention, read: Reader, example: tuple[Any, Tensor]
    ) -> None:
        super().__init__(function, convention, read)
        self._n_leading = len(convention.leading(1, 1))
        self._template = read(function(*convention.arguments(*example)), convention.leading(1, 1))
        self._structure = structure_of(self._template)
        self._tails = [self._tail(leaf.shape) for leaf in as_tensors(leaves_of(self._template))]
        self.memo = Memo()

    def __call__(self, parameters: Any, items: Tensor) -> Returned:
        """The function of `parameters (B or 1, 1, S, ...)` and `items (B or 1, Q, 1, ...)`, with a batch of those."""
        numbers = torch.from_numpy(self.table(map_tensors(lambda each: each[:, 0], parameters), items[:, :, 0]))
        columns = numbers.split([tail.numel() for tail in self._tails], 3)
        leaves = [each.reshape(numbers.shape[:3] + tail) for each, tail in zip(columns, self._tails, strict=True)]
        if items.dtype == torch.float32:
            leaves = [leaf.float() for leaf in leaves]
        return _beside(items, stacked(self._template, leaves, numbers.shape[:3], self._n_leading))

    def table(self, draws: Any, items: Tensor) -> np.ndarray:
        """All L numbers that it returns, `(B, Q, S, L)`, for `draws (B, S, ...)` and `items (B, Q, ...)`."""
        distinct, sets = Distinct.of(draws), self._sets_of(items)
        pairs = distinct.which[:, None] * len(sets.sets) + sets.which[:, :, None]
        cells, cell_index = np.unique(pairs, return_inverse=True)
        draw_of_cell, set_of_cell = np.divmod(cells, len(sets.sets))
        found = self._cells(distinct, sets, list(zip(draw_of_cell.tolist(), set_of_cell.tolist(), strict=True)))
        sizes = np.array([len(members) for members in sets.sets])[set_of_cell]
        rows = np.frombuffer(b"".join(found)).reshape(sizes.sum(), -1)
        starts = sizes.cumsum() - sizes
        return rows[starts[cell_index.reshape(pairs.shape)] + sets.place[:, :, None]]

    def _sets_of(self, items: Tensor) -> ItemSets:
        distinct = Distinct.of(items)
        if self.pool is not None and (whole := ItemSets.within(Distinct.of(self.pool[None].to(items.dtype)), distinct)):
            return whole
        return ItemSets.singly(distinct) if self.is_separable else ItemSets.by_problem(distinct)

    def _cells(self, draws: Distinct, sets: ItemSets, cells: list[_Cell]) -> list[bytes]:
        """The numbers of each cell: from the memo, or else from as few calls as it takes."""
        set_keys = sets.keys()
        found = {(draw, each): self.memo.get(draws.keys[draw] + set_keys[each]) for draw, each in cells}
        calls = self._calls([cell for cell, numbers in found.items() if not numbers])
        for n_made, (some_draws, some_sets) in enumerate(calls, 1):
            items = sets.items.values[[member for each in some_sets for member in sets.sets[each]]]
            with self._counter.calling(n_waiting=len(calls) - n_made):
                numbers = self._numbers(rows_of(draws.values, some_draws), items)
            by_cell = numbers.reshape(len(some_draws) * len(some_sets), -1)
            for (draw, each), of_cell in zip(product(some_draws, some_sets), by_cell, strict=True):
                found[draw, each] = of_cell.tobytes()
                self.memo.put(draws.keys[draw] + set_keys[each], found[draw, each])
        return list(found.values())

    def _calls(self, cells: list[_Cell]) -> list[tuple[list[int], tuple[int, ...]]]:
        """The draws and the sets of items of each call. The `cells` are in order, and no call goes beyond them."""
        batching = self.convention.batching
        joins_sets = self.is_separable and batching is not Batching.PAIR
        draws_by_sets: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for draw, own in groupby(cells, itemgetter(0)):
            wanted = tuple(each for _, each in own)
            for some_sets in [wanted] if joins_sets else zip(wanted, strict=True):
                draws_by_sets[some_sets].append(draw)
        size = _DRAWS_PER_CALL if batching is Batching.ALL else 1
        return [
            (draws[start : start + size], some_sets)
            for some_sets, draws in draws_by_sets.items()
            for start in range(0, len(draws), size)
        ]

    def _numbers(self, draws: Any, items: Tensor) -> np.ndarray:
        """The numbers `(S, Q, L)` from one call."""
        n_items, n_draws = len(items), len(tensors_of(draws)[0])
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


def _as_array(leaf: Any) -> Any:
    return leaf.numpy(force=True) if isinstance(leaf, Tensor) else leaf


def _beside(items: Tensor, returned: Returned) -> Returned:
    """Numbers on the device of the `items`. A model moves its distributions itself."""
    return unbroadcast(returned).to(items.device).expand(returned.shape) if isinstance(returned, Tensor) else returned
