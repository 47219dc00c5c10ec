"""`Futures` of a study whose results come late or in batches, or whose subjects differ. They wrap any predictor's own.

Every pending result comes before the decision. So a design x is worth what it adds to those, and not to the history h:

    EDUG(x) = E[U(h, pending results, result of x)] - E[U(h, pending results)]

The outer mean is over K fantasies of the pending results, as with BoTorch's `X_pending`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.limits import WORK, clamped
from bed_agents.planning.quantiles import EDGE, latin_hypercube, sobol_columns
from bed_agents.planning.schedule import Columns, Schedule
from bed_envs.core.batch import take
from bed_envs.core.futures import Futures, Repeats, Shortlist, draw_runs, once, parent_index, tell_runs
from bed_envs.core.protocols import Results
from bed_envs.core.weighted import KEPT_DRAWS, Weighted

_MAX_ROOT_FANTASIES = 64  # that are sampled in the real state, if they are affordable
_PATH_FANTASIES = 4  # and on an imagined path
_LISTED_PER_SAMPLED = 4  # every combination of results is listed, if that takes at most this many times as many
_FANTASY_NUMBERS = 8000  # that the root's fantasies hold for one design, roughly
_FEW_PENDING = 8  # of more designs than this, equal ones are taken in together
_OFFSET_SEEDS = 1 << 20


class _Pending(NamedTuple):
    """n runs of a design on every path, whose results no choice may use yet."""

    column: Tensor  # (B, W)
    n_runs: int
    outcomes: Tensor | None = None  # (B, W, n, ...); None on paths that are tied to no world, where they never arrive


class _Worlds(NamedTuple):
    """Which of some worlds each path is in. The copies of a world meet the same subjects."""

    number: Tensor  # (B, W)
    n_worlds: int
    seed: int

    def quantiles(self, count: int, purpose: str, step: int) -> Tensor:
        """`count` quantiles `(B, W, count)` for each path, stratified over the worlds."""
        return latin_hypercube(self.n_worlds, count, self.number.device, purpose, self.seed, step)[self.number]


class _Fantasies(NamedTuple):
    """The posteriors once the pending results have come: K for each of W paths."""

    futures: Futures  # on W K paths
    chances: Tensor  # (B, W, K)

    def mean(self, values: Tensor) -> Tensor:
        """The mean `(B, W, ...)` of `values (B, W K, ...)`."""
        values = values.unflatten(1, self.chances.shape[1:])
        return (values * self.chances.view(*self.chances.shape, *[1] * (values.dim() - 3)).to(values)).sum(2)


@dataclass(frozen=True)
class ScheduledFutures(Futures):
    """A choice sees only the results that have arrived, and each later step has another subject.

    Attributes:
        known: the posterior of the results that have arrived, over all the `columns`. It is tied to no world.
        complete: the same with the pending results too. It draws each result, and measures what a plan gains.
        queue: the pending designs, oldest first.
        worlds_of_paths: None until the paths are tied to worlds.
    """

    columns: Columns
    schedule: Schedule
    known: Futures
    complete: Futures
    queue: tuple[_Pending, ...]
    n_paths: int = 1
    steps_taken: int = 0
    worlds_of_paths: _Worlds | None = None

    @classmethod
    def of(cls, chosen: Shortlist, columns: Columns, schedule: Schedule, posterior: Futures) -> Self:
        """The root for a choice among `chosen`, from the `posterior` over the `columns`."""
        return cls(chosen, columns, schedule, posterior, posterior, _first_queue(columns.pending, schedule, posterior))

    # What a choice may know.

    def value(self) -> Tensor:
        """The expected utility `(B, W)` of stopping now, and deciding once the pending results have come."""
        return self._fantasies.mean(self._fantasies.futures.value())

    @once
    def gains(self) -> Tensor:
        """What each design is expected to add to the pending results, `(B, W, P)`."""
        return self._of_choices(self._fantasies.mean(self._fantasies.futures.gains()))

    def informativeness(self) -> Tensor:
        """Each design's mean informativeness `(B, W, P)`, once the pending results have come."""
        return self._of_choices(self._fantasies.mean(self._fantasies.futures.informativeness()))

    def harm(self) -> Tensor | None:
        """Each design's expected harm `(B, W, P)`, on the results that have arrived."""
        harm = self.known.harm()
        return None if harm is None else self._of_choices(harm)

    def results(self, picks: Tensor) -> Results:
        """The predictive distribution of `picks (B, W)`, on the results that have arrived."""
        return self.known.results(self.column_of(picks))

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and deviation `(B, P)` of each design's result, on the results that have arrived."""
        mean, sd = (each.gather(1, self.columns.choices[:, 0]) for each in self.known.moments())
        return mean, sd

    def pending_gain(self, count: int) -> Tensor:
        """What the root's pending results are expected to gain, `(B,)`, from about `count` fantasies."""
        fantasies = self._fantasize(count)
        before = self.known.paths(torch.zeros_like(fantasies.chances, dtype=torch.long).flatten(1))
        return fantasies.mean(fantasies.futures.gain_since(before))[:, 0].double()

    def believed_results(self, levels: Sequence[float]) -> Tensor:
        """One fantasy `(B, Q, ...)` of the root's Q pending results, at these quantiles."""
        futures, outcomes = self.known, []
        for column, level in zip(self.columns.pending.split(1, 1), levels, strict=True):
            outcomes.append(futures.draw(column, torch.full_like(column, level, dtype=torch.float64)))
            futures = futures.told(column, outcomes[-1])
        return torch.cat(outcomes, 1)

    def unrelated(self) -> Self:
        """The root of weighted draws, under their permutation null: whatever results then seem to gain is noise."""
        assert isinstance(self.known, Weighted)
        null = self.known.unrelated()
        return replace(self, known=null, complete=null)

    # What happens on a path.

    @property
    def informed(self) -> Futures:
        """The posterior with every result so far, arrived or not."""
        return self.complete

    def column_of(self, picks: Tensor) -> Tensor:
        """Where the designs `picks (B, W)` are among the columns, for each path's present subject."""
        return self._choices.expand(*picks.shape, -1).gather(2, picks[..., None])[..., 0]

    def ends_batch(self, n_steps: int) -> bool:
        """Whether a batch is complete after so many more steps."""
        return self.schedule.ends_batch(self.steps_taken + n_steps)

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """One outcome `(B, W)` of each of `picks (B, W)`, which agrees with the pending ones."""
        return self.complete.draw(self.column_of(picks), levels)

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)`, if the posterior that is wrapped `Repeats`."""
        return draw_runs(self.complete, self.column_of(picks), levels)

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """One step later: `picks (B, W)` are pending with these `outcomes`, and any results that are due have come."""
        return self.told_runs(picks, outcomes[:, :, None])

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The same for n runs with `outcomes (B, W, n, ...)`. Results come only if the last run ends a batch."""
        column, n_runs = self.column_of(picks), outcomes.shape[2]
        later = replace(self, steps_taken=self.steps_taken + n_runs)
        if self.worlds_of_paths is None:
            return replace(later, queue=(*self.queue, _Pending(column, n_runs)))
        queue = (*self.queue, _Pending(column, n_runs, outcomes))
        later = replace(later, complete=tell_runs(self.complete, column, outcomes), queue=queue)
        return later._with_due_results() if self.ends_batch(n_runs) else later

    def decision(self) -> Tensor:
        """The decision `(B, W, ...)` that each path makes if it stops now, for held-out worlds to score."""
        return self.complete.decision()  # type: ignore[attr-defined]

    # Making paths.

    def paths(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`."""
        queue = tuple(
            _Pending(column.gather(1, index), n_runs, None if outcomes is None else take(outcomes, index))
            for column, n_runs, outcomes in self.queue
        )
        worlds = self.worlds_of_paths
        return replace(
            self,
            known=self.known.paths(index),
            complete=self.complete.paths(index),
            queue=queue,
            n_paths=index.shape[1],
            worlds_of_paths=worlds and worlds._replace(number=worlds.number.gather(1, index)),
        )

    def reduced(self, draws: int) -> Self:
        """The root with its posterior in the form that is cheap to copy."""
        posterior = self.known.reduced(draws)
        return replace(self, known=posterior, complete=posterior)

    def worlds(self, count: int) -> Self:
        """`count` paths, each in a world that has given the pending results."""
        return self.reduced(KEPT_DRAWS)._in_own_worlds(self.complete.worlds(count), count, seed=0)

    def fresh_worlds(self, count: int, offset: float) -> tuple[Self, Tensor]:
        """Like `worlds`, with other draws of the truth, other subjects, and each world's weight `(B, W)`."""
        complete, weights = self.complete.fresh_worlds(count, offset)
        return self._in_own_worlds(complete, count, _seed_of(offset)), weights

    def in_held_out(self, worlds: Any, count: int, offset: float) -> tuple[Self, Any]:
        """`count` paths whose pending results come from so many held-out `worlds`, and those once they are told."""
        paths, queue = self._numbered(count, _seed_of(offset)), []
        complete = paths.complete
        for pending, levels in paths._pending_quantiles():
            outcomes = worlds.draw_runs(pending.column, levels)
            worlds, complete = worlds.told_runs(pending.column, outcomes), tell_runs(complete, pending.column, outcomes)
            queue.append(pending._replace(outcomes=outcomes))
        return replace(paths, complete=complete, queue=tuple(queue)), worlds

    # Sizes.

    @property
    def steady(self) -> bool:  # type: ignore[override]
        """As for the posterior that is wrapped."""
        return self.known.steady

    @property
    def work(self) -> float:
        """The work of one design's gain on one path, for all its fantasies and all the columns."""
        n_pending = self.schedule.most_pending
        n_fantasies = self._n_combinations(n_pending, _PATH_FANTASIES) or _PATH_FANTASIES
        return self.complete.work * self._columns_per_design * (1 + n_fantasies)

    @property
    def size(self) -> float:
        """The numbers held for one design, in all its columns."""
        return self.known.size * self._columns_per_design + _FANTASY_NUMBERS

    @property
    def _columns_per_design(self) -> float:
        return self.columns.shortlist.rows.shape[1] / self.shortlist.rows.shape[1]

    # Subjects.

    @cached_property
    def _choices(self) -> Tensor:
        """Where the designs to choose among are, `(B, W or 1, P)`, for the subject whom each path has now."""
        choices = self.columns.choices
        n_subjects = choices.shape[1] - 1
        if self.worlds_of_paths is None or not (self.steps_taken and n_subjects):
            return choices[:, :1]
        subject = (self.worlds_of_paths.quantiles(1, "subject", self.steps_taken)[..., 0] * n_subjects).long()
        return take(choices, 1 + subject)

    def _of_choices(self, of_columns: Tensor) -> Tensor:
        """Values for each column `(B, W, C)`, as values for each design to choose among `(B, W, P)`."""
        return of_columns.gather(2, self._choices.expand(*of_columns.shape[:2], -1))

    # Pending results.

    def _numbered(self, count: int, seed: int) -> Self:
        """`count` copies of the root, as the worlds 0 to `count` - 1."""
        index = torch.arange(count, device=self.shortlist.rows.device).expand(len(self.shortlist.rows), -1)
        return replace(self.paths(torch.zeros_like(index)), worlds_of_paths=_Worlds(index, count, seed))

    def _pending_quantiles(self) -> list[tuple[_Pending, Tensor]]:
        """Each entry of the queue, and the quantiles `(B, W, n)` of its results in each world."""
        worlds = self.worlds_of_paths
        assert worlds is not None
        return [(each, worlds.quantiles(each.n_runs, "pending", place)) for place, each in enumerate(self.queue)]

    def _in_own_worlds(self, complete: Futures, count: int, seed: int) -> Self:
        """The root on the `count` paths of `complete`, whose worlds give the pending results."""
        paths, queue = self._numbered(count, seed), []
        for pending, levels in paths._pending_quantiles():
            outcomes = draw_runs(complete, pending.column, levels)
            complete = tell_runs(complete, pending.column, outcomes)
            queue.append(pending._replace(outcomes=outcomes))
        return replace(paths, complete=complete, queue=tuple(queue))

    @property
    def _n_pending(self) -> int:
        return sum(pending.n_runs for pending in self.queue)

    def _with_due_results(self) -> Self:
        """The paths once all results have arrived but those of the last `delay` runs."""
        known, queue, n_due = self.known, [], self._n_pending - self.schedule.delay
        for column, n_runs, outcomes in self.queue:
            assert outcomes is not None
            n_arriving = min(max(n_due, 0), n_runs)
            if n_arriving:
                known = tell_runs(known, column, outcomes[:, :, :n_arriving])
            if n_arriving < n_runs:
                queue.append(_Pending(column, n_runs - n_arriving, outcomes[:, :, n_arriving:]))
            n_due -= n_runs
        return replace(self, known=known, queue=tuple(queue))

    @cached_property
    def _fantasies(self) -> _Fantasies:
        """Many for the real state, and a few for each of many paths."""
        if self.n_paths > 1:
            return self._fantasize(_PATH_FANTASIES)
        work = self.known.work * self.columns.shortlist.rows.shape[1]
        return self._fantasize(clamped(WORK // work, _PATH_FANTASIES, _MAX_ROOT_FANTASIES))

    def _fantasize(self, count: int) -> _Fantasies:
        """Every combination of the pending results if there are few, and else a sample of `count`."""
        if self._n_combinations(self._n_pending, count):
            return self._listed_fantasies()
        return self._sampled_fantasies(count)

    def _n_combinations(self, n_pending: int, n_sampled: int) -> int | None:
        """How many combinations of results so many designs have; None if they are too many to list."""
        if not n_pending:
            return 1
        n_combinations = self.known.n_results**n_pending
        return n_combinations if 0 < n_combinations <= _LISTED_PER_SAMPLED * n_sampled else None

    def _listed_fantasies(self) -> _Fantasies:
        futures = self.known
        chances = self.shortlist.rows.new_ones(len(self.shortlist.rows), self.n_paths, 1, dtype=torch.float64)
        for own_column in [pending.column for pending in self.queue for _ in range(pending.n_runs)]:
            column = own_column.repeat_interleave(chances.shape[2], 1)
            outcomes, result_chances = futures.results(column)
            parents = parent_index(result_chances)
            futures = futures.paths(parents).told(column.gather(1, parents), outcomes.flatten(1, 2))
            chances = (chances.flatten(1)[..., None] * result_chances).view(*chances.shape[:2], -1)
        return _Fantasies(futures, chances)

    def _sampled_fantasies(self, count: int) -> _Fantasies:
        """Quasi-random fantasies. Each world shifts them by its own amount, so that their error averages out."""
        rows, worlds = self.shortlist.rows, self.worlds_of_paths
        chances = rows.new_ones(len(rows), self.n_paths, count, dtype=torch.float64) / count
        futures = self.known.paths(parent_index(chances))
        levels = sobol_columns(count, self._n_pending, rows.device).split([each.n_runs for each in self.queue], 1)
        for place, (pending, own_levels) in enumerate(zip(self.queue, levels, strict=True)):
            shift = 0 * chances[..., :1] if worlds is None else worlds.quantiles(1, "fantasy", place)
            shifted = ((own_levels + shift[..., None]).flatten(1, 2) % 1).clamp(EDGE, 1 - EDGE)
            column = pending.column.repeat_interleave(count, 1)
            futures = tell_runs(futures, column, draw_runs(futures, column, shifted))
        return _Fantasies(futures, chances)


def _first_queue(pending: Tensor, schedule: Schedule, posterior: Futures) -> tuple[_Pending, ...]:
    """The queue of the `pending (B, Q)` columns. One study's many runs of a design are one entry, if they can be."""
    if len(pending) > 1 or pending.shape[1] <= _FEW_PENDING or not isinstance(posterior, Repeats):
        return tuple(_Pending(column, 1) for column in pending.split(1, 1) if column.numel())
    n_due_first = max(pending.shape[1] - schedule.delay, 0)  # they arrive together, so their order doesn't matter
    in_order = torch.cat([pending[0, :n_due_first].sort().values, pending[0, n_due_first:]])
    columns, counts = in_order.unique_consecutive(return_counts=True)
    return tuple(_Pending(column.view(1, 1), count) for column, count in zip(columns, counts.tolist(), strict=True))


def _seed_of(offset: float) -> int:
    return 1 + int(offset * _OFFSET_SEEDS)
