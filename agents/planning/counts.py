"""Exact look-ahead under late results or batches, where a few designs with a few results each can be run many times.

The posterior then depends only on how often each design gave each result. So the Bellman equation is solved on those
counts, which are far fewer than the leaves of a tree. A *level* has the counts of one number of results.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.acquisition import Acquisition, ModelAcquisition
from bed_agents.planning.limits import WORK
from bed_agents.planning.policies import splits_budget
from bed_agents.planning.schedule import Schedule
from bed_envs.core.charges import price_of
from bed_envs.core.costs import CostModel
from bed_envs.core.futures import Futures
from bed_envs.core.state import State

Rows = tuple[int, ...]  # of the pool

_MAX_CELLS = 16  # designs x results
_MAX_LEVELS = 100
_MAX_PASSES = 4000  # over a level, each for one design's result
_KEY_BITS = 62  # that hold one set of counts
_TIE_DECIMALS = 11  # worths that agree to so many decimals of the largest are tied


class _Lattice(NamedTuple):
    """The W sets of counts of one level. Result z of design p is the cell p Z + z."""

    keys: Tensor  # (W,), whose digits are the counts
    parents: Tensor  # (W,), for each a set of the level before that leads to it
    cells: Tensor  # (W,), and by which result
    successors: Tensor  # (W before, P Z), where each result leads from the level before


class _Level(NamedTuple):
    """What is known at the W sets of counts of one level."""

    utility: Tensor  # (B, W), of deciding there
    chances: Tensor  # (B, W, P, Z), of the next result
    charges: Tensor  # (B, W or 1, P), and infinite for a design that is closed


@dataclass(frozen=True)
class CountSearch:
    """Optimal play for `n_steps` more steps, in problems that have as many pending designs."""

    state: State
    schedule: Schedule
    can_stop: bool
    n_steps: int
    levels: list[_Level]
    _values: dict[tuple[int, Rows], Tensor] = field(default_factory=dict)
    _stop_values: dict[tuple[int, Rows], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, acquisition: Acquisition, state: State, fewest: int, most: int) -> Self | None:
        """The deepest affordable search of whole batches, from `fewest` to `most` steps; None if there is none."""
        task, layout, schedule = acquisition.task, acquisition.task.layout, acquisition.schedule
        has_fixed_terms = not (
            layout.restricted or layout.shares_costs or layout.covariate_dim or splits_budget(layout)
        )
        has_fixed_results = isinstance(acquisition, ModelAcquisition) or getattr(task.predictor, "exact", False)
        if not (layout.repeats and has_fixed_terms and has_fixed_results) or 2 * layout.n_candidates > _MAX_CELLS:
            return None
        futures, n_pending = acquisition.posterior(state, acquisition.shortlist(state)), int(state.n_pending().max())
        depths = [most, *reversed(range(fewest, min(most, _MAX_LEVELS), schedule.batch_size))]
        n_steps = next((each for each in depths if _is_affordable(futures, schedule, n_pending + each)), None)
        if n_steps is None:
            return None
        priced = price_of(layout, state).double() * CostModel.of(task).costs(state, futures.shortlist.rows)
        levels = _levels(futures, priced.masked_fill(~state.action_mask, torch.inf), n_pending + n_steps)
        return cls(state, schedule, layout.can_stop, n_steps, levels)

    def best_batch(self, size: int) -> tuple[Tensor, Tensor]:
        """The best rows `(B, size)` to run now, and what they are worth `(B,)` over stopping, if play then goes on.

        Of equally good batches, it is the one that spreads the pending designs most evenly.
        """
        batches, state = self._batches(size), self.state.with_pending_packed()
        n_pending = len(self.levels) - 1 - self.n_steps
        queues = list(map(tuple, state.with_pending_slots(n_pending).pending_row.tolist()))
        by_queue = {queue: self._worths(queue, batches) for queue in set(queues)}
        worths = torch.stack([by_queue[queue][problem] for problem, queue in enumerate(queues)])
        scale = worths.nan_to_num(neginf=0.0).abs().amax(1, keepdim=True).clamp_min(1e-300)
        rounded = (worths / scale).round(decimals=_TIE_DECIMALS)
        crowding = worths.new_tensor([[_crowding(queue + batch) for batch in batches] for queue in queues])
        best = crowding.where(rounded == rounded.amax(1, keepdim=True), torch.inf).argmin(1)
        return torch.tensor(batches, device=best.device)[best], worths.gather(1, best[:, None])[:, 0]

    def _worths(self, pending: Rows, batches: list[Rows]) -> Tensor:
        """The worth `(B, batches)` of each batch now, if these rows are `pending`."""
        return torch.cat([self._running(0, pending, batch) for batch in batches], 1) - self._stopping(0, pending)

    def _batches(self, size: int) -> list[Rows]:
        """Every batch of this `size`."""
        return list(combinations_with_replacement(range(self.state.action_mask.shape[1]), size))

    def _value(self, level: int, pending: Rows) -> Tensor:
        """The expected net utility `(B, W)` of optimal play, from each set of counts with these rows `pending`."""
        if (level, pending) not in self._values:
            size = min(self.schedule.batch_size, len(self.levels) - 1 - level - len(pending))
            choices = [self._running(level, pending, batch) for batch in self._batches(size)] if size else []
            if self.can_stop or not size:
                choices.append(self._stopping(level, pending))
            self._values[level, pending] = torch.stack(choices).amax(0)
        return self._values[level, pending]

    def _running(self, level: int, pending: Rows, batch: Rows) -> Tensor:
        """The same, if this `batch` is run first."""
        queue = pending + batch
        n_due = max(len(queue) - self.schedule.delay, 0)
        value = self._value(level + n_due, queue[n_due:])
        for place in reversed(range(n_due)):
            value = self._before_result(level + place, queue[place], value)
        return value - self.levels[level].charges[..., list(batch)].sum(2)

    def _stopping(self, level: int, pending: Rows) -> Tensor:
        """The expected utility `(B, W)` of deciding once the `pending` results have come."""
        pending = tuple(sorted(pending))
        if not pending:
            return self.levels[level].utility
        if (level, pending) not in self._stop_values:
            later = self._stopping(level + 1, pending[1:])
            self._stop_values[level, pending] = self._before_result(level, pending[0], later)
        return self._stop_values[level, pending]

    def _before_result(self, level: int, row: int, later: Tensor) -> Tensor:
        """The mean `(B, W)` of the next level's values `later`, over the result of a `row`."""
        chances = self.levels[level].chances
        n_rows, n_results = chances.shape[2:]
        successors = _lattice(n_rows * n_results, level + 1, later.device).successors.view(-1, n_rows, n_results)
        return (chances[:, :, row] * later[:, successors[:, row]]).sum(2)


def _crowding(rows: Rows) -> int:
    """The sum of the squares of the rows' counts."""
    return sum(map(rows.count, rows))


def _is_affordable(futures: Futures, schedule: Schedule, depth: int) -> bool:
    """Whether the counts of up to `depth` results can be listed, and searched within the limits on work."""
    n_rows, n_results = futures.shortlist.rows.shape[1], futures.n_results
    n_cells = n_rows * n_results
    if n_cells > _MAX_CELLS or depth > _MAX_LEVELS or depth >= 2 ** (_KEY_BITS // n_cells):
        return False
    passes_a_level = n_rows ** min(schedule.delay, depth) * math.comb(n_rows + schedule.batch_size - 1, n_rows - 1)
    work_of_a_set = n_rows * futures.fresh_worlds(1, 0.5)[0].work + 2 * n_results * passes_a_level
    return depth * passes_a_level <= _MAX_PASSES and math.comb(depth + n_cells, n_cells) * work_of_a_set <= WORK


def _levels(root: Futures, priced: Tensor, depth: int) -> list[_Level]:
    """The levels of 0 to `depth` results. `priced (B, P)` is each row's price x cost."""
    rows = root.shortlist.rows
    outcomes = root.paths(0 * rows).results(rows).outcomes  # (B, P, Z, ...)
    (n_problems, n_rows, n_results), futures, levels = outcomes.shape[:3], root, []
    for level in range(depth + 1):
        if level:
            lattice = _lattice(n_rows * n_results, level, rows.device)
            parents, picks = (each.expand(n_problems, -1) for each in (lattice.parents, lattice.cells // n_results))
            futures = futures.paths(parents).told(picks, outcomes.flatten(1, 2)[:, lattice.cells])
        utility, harm = futures.value().double(), futures.harm()
        each_row = (torch.full_like(utility, row, dtype=torch.long) for row in range(n_rows))
        chances = torch.stack([futures.results(picks).weights.double() for picks in each_row], 2)
        levels.append(_Level(utility, chances, priced[:, None] + (0.0 if harm is None else harm)))
    return levels


@lru_cache(maxsize=4 * _MAX_LEVELS)
def _lattice(n_cells: int, level: int, device: torch.device) -> _Lattice:
    """The ways in which `level` results, at least one, can fall into `n_cells`."""
    before = _lattice(n_cells, level - 1, device).keys if level > 1 else torch.zeros(1, dtype=torch.long, device=device)
    place_values = 1 << (_KEY_BITS // n_cells * torch.arange(n_cells, device=device))
    keys, successors = (before[:, None] + place_values).unique(return_inverse=True)
    moves = torch.arange(successors.numel(), device=device)
    a_move = torch.zeros_like(keys).scatter_reduce(0, successors.flatten(), moves, "amax")
    return _Lattice(keys, a_move // n_cells, a_move % n_cells, successors)
