"""Posteriors of recent histories, so that a state which follows one of them costs a single update."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from bed_envs.core.state import Batch, State

Form = tuple[torch.device, int, torch.dtype]  # of histories: their device, bytes for each result, and results' type
Kept = TypeVar("Kept", bound=Batch)
_CALLS = 3  # whose answers are kept at least; more are, while they hold fewer episodes than two of the largest batch


class Recall(Generic[Kept]):
    """Works each episode up from the longest part of its history that is kept, one result at a time.

    Args:
        start: the posterior of no results on a device, as a batch of one.
        update: from posteriors of G episodes, and their designs `(G, C, D)` and results, to those after the last
            result. It must leave its arguments as they are.
    """

    def __init__(self, start: Callable[[torch.device], Kept], update: Callable[[Kept, Tensor, Tensor], Kept]) -> None:
        self.start, self.update = start, update
        self._first: dict[torch.device, Kept] = {}
        self._calls: deque[tuple[Form, dict[bytes, int], Kept]] = deque()
        self._capacity = 0

    def __call__(self, state: State) -> Kept:
        """The posterior of each episode. Nothing is kept of a call that raises."""
        counts, device = state.history_mask.sum(1).tolist(), state.history_x.device
        if not state.history_mask.all():
            state = state.packed(max(counts))
        x, y = state.exact_history()
        numbers = torch.cat([x, torch.atleast_3d(y)], 2).cpu().numpy()
        width = numbers.shape[2] * numbers.itemsize
        histories = [each.tobytes()[: count * width] for each, count in zip(numbers, counts, strict=True)]
        form = device, width, y.dtype
        kept, taken = self._longest_kept(histories, form)
        for count in range(min(taken) + 1, max(counts) + 1):
            due = [row for row in range(len(state)) if taken[row] < count <= counts[row]]
            if len(due) == len(state):
                kept = self.update(kept, x[:, :count], y[:, :count])
            elif due:
                rows = torch.tensor(due, device=device)
                kept = kept.put(rows, self.update(kept[rows], x[rows, :count], y[rows, :count]))
        if taken != counts:
            self._keep(form, histories, kept)
        return kept

    def _longest_kept(self, histories: list[bytes], form: Form) -> tuple[Kept, list[int]]:
        """For each history, the posterior of its longest start that is kept, and how many results that has."""
        device, width, _ = form
        if device not in self._first:
            self._first[device] = self.start(device)
        calls = [(rows, kept) for theirs, rows, kept in self._calls if theirs == form]
        calls.append(({b"": 0}, self._first[device]))

        def find(history: bytes) -> tuple[int, int, int]:
            starts = (history[:length] for length in range(len(history), -1, -width))
            return next(
                (len(s) // width, call, rows[s]) for s in starts for call, (rows, _) in enumerate(calls) if s in rows
            )

        taken, sources, places = map(list, zip(*map(find, histories), strict=True))
        if len(set(sources)) == 1:
            kept = calls[sources[0]][1]
            return kept if places == list(range(len(kept))) else kept[torch.tensor(places, device=device)], taken
        source, place = torch.tensor([sources, places], device=device)
        parts = [calls[call][1][place[source == call]] for call in sorted(set(sources))]
        return type(parts[0]).cat(parts)[source.argsort(stable=True).argsort()], taken

    def _keep(self, form: Form, histories: list[bytes], kept: Kept) -> None:
        self._calls.appendleft((form, {history: row for row, history in enumerate(histories)}, kept))
        self._capacity = max(self._capacity, 2 * len(kept) + 4)
        while len(self._calls) > _CALLS and (
            sum(len(c[2]) for c in self._calls) > self._capacity or len(self._calls) > 32
        ):
            self._calls.pop()
