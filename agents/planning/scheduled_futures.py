"""`Futures` of a study whose results come late or in batches, or whose subjects differ. They wrap any predictor's own.

Every pending result comes before the decision. So a design x is worth what it adds to those, and not to the history h:

    EDUG(x) = E[U(h, pending results, result of x)] - E[U(h, pending results)]

The outer mean is over K fantasies of the pending results, as with BoTorch's `X_pending`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.limits import WORK, clamped
from bed_agents.planning.quantiles import EDGE, sobol_columns, stratified
from bed_agents.planning.schedule import Columns, Schedule
from bed_envs.core.batch import take
from bed_envs.core.futures import Futures, Shortlist, once, parent_index
from bed_envs.core.protocols import Results
from bed_envs.core.weighted import KEPT_DRAWS

_MAX_ROOT_FANTASIES = 64  # that are sampled in the real state, if they are affordable
_PATH_FANTASIES = 4  # and on an imagined path
_LISTED_PER_SAMPLED = 4  # every combination of results is listed, if that takes at most this many times as many
_FANTASY_NUMBERS = 8000  # that the root's fantasies hold for one design, roughly
_OFFSET_SEEDS = 1 << 20


class _Pending(NamedTuple):
    """A design that every path has run, and whose result no choice may use yet."""

    column: Tensor  # (B, W)
    outcome: Tensor | None  # (B, W, ...); None on paths that are tied to no world, where it never arrives


class _Worlds(NamedTuple):
    """Which of `count` worlds each path is in. The copies of a world meet the same subjects."""

    index: Tensor  # (B, W)
    count: int
    seed: int

    def quantiles(self, purpose: str, step: int) -> Tensor:
        """A quantile `(B, W)` for each path, stratified over the worlds."""
        return stratified(self.count, self.index.device, purpose, self.seed, step)[self.index]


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
        queue = tuple(_Pending(column[:, None], None) for column in columns.pending.unbind(1))
        return cls(chosen, columns, schedule, posterior, posterior, queue)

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

    def typical_results(self) -> Tensor:
        """One fantasy `(B, Q, ...)` of the root's pending results. The first is a median, and the others vary."""
        futures, outcomes = self.known, []
        for place, pending in enumerate(self.queue):
            level = torch.full_like(pending.column, 0.5 + 0.618034 * place, dtype=torch.float64) % 1
            outcomes.append(futures.draw(pending.column, level))
            futures = futures.told(pending.column, outcomes[-1])
        return torch.cat(outcomes, 1)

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

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """One step later: `picks (B, W)` are pending with these `outcomes`, and any results that are due have come."""
        column, known = self.column_of(picks), self.known
        if self.worlds_of_paths is None:
            return replace(self, queue=(*self.queue, _Pending(column, None)), steps_taken=self.steps_taken + 1)
        queue = (*self.queue, _Pending(column, outcomes))
        n_due = max(len(queue) - self.schedule.delay, 0) if self.ends_batch(1) else 0
        for pending in queue[:n_due]:
            assert pending.outcome is not None
            known = known.told(pending.column, pending.outcome)
        complete = self.complete.told(column, outcomes)
        return replace(self, known=known, complete=complete, queue=queue[n_due:], steps_taken=self.steps_taken + 1)

    def decision(self) -> Tensor:
        """The decision `(B, W, ...)` that each path makes if it stops now, for held-out worlds to score."""
        return self.complete.decision()  # type: ignore[attr-defined]

    # Making paths.

    def paths(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`."""
        queue = tuple(
            _Pending(column.gather(1, index), None if outcome is None else take(outcome, index))
            for column, outcome in self.queue
        )
        worlds = self.worlds_of_paths
        return replace(
            self,
            known=self.known.paths(index),
            complete=self.complete.paths(index),
            queue=queue,
            n_paths=index.shape[1],
            worlds_of_paths=worlds and worlds._replace(index=worlds.index.gather(1, index)),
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
        for column, level in paths._pending_quantiles():
            outcomes = worlds.draw_runs(column, level[..., None])
            worlds, complete = worlds.told_runs(column, outcomes), complete.told(column, outcomes[:, :, 0])
            queue.append(_Pending(column, outcomes[:, :, 0]))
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
        subject = (self.worlds_of_paths.quantiles("subject", self.steps_taken) * n_subjects).long()
        return take(choices, 1 + subject)

    def _of_choices(self, of_columns: Tensor) -> Tensor:
        """Values for each column `(B, W, C)`, as values for each design to choose among `(B, W, P)`."""
        return of_columns.gather(2, self._choices.expand(*of_columns.shape[:2], -1))

    # Pending results.

    def _numbered(self, count: int, seed: int) -> Self:
        """`count` copies of the root, as the worlds 0 to `count` - 1."""
        index = torch.arange(count, device=self.shortlist.rows.device).expand(len(self.shortlist.rows), -1)
        return replace(self.paths(torch.zeros_like(index)), worlds_of_paths=_Worlds(index, count, seed))

    def _pending_quantiles(self) -> list[tuple[Tensor, Tensor]]:
        """Each pending design's column, and the quantile of its result in each world, `(B, W)` each."""
        worlds = self.worlds_of_paths
        assert worlds is not None
        return [(each.column, worlds.quantiles("pending", place)) for place, each in enumerate(self.queue)]

    def _in_own_worlds(self, complete: Futures, count: int, seed: int) -> Self:
        """The root on the `count` paths of `complete`, whose worlds give the pending results."""
        paths, queue = self._numbered(count, seed), []
        for column, level in paths._pending_quantiles():
            queue.append(_Pending(column, outcome := complete.draw(column, level)))
            complete = complete.told(column, outcome)
        return replace(paths, complete=complete, queue=tuple(queue))

    @cached_property
    def _fantasies(self) -> _Fantasies:
        """Many for the real state, and a few for each of many paths."""
        if self.n_paths > 1:
            return self._fantasize(_PATH_FANTASIES)
        work = self.known.work * self.columns.shortlist.rows.shape[1]
        return self._fantasize(clamped(WORK // work, _PATH_FANTASIES, _MAX_ROOT_FANTASIES))

    def _fantasize(self, count: int) -> _Fantasies:
        """Every combination of the pending results if there are few, and else a sample of `count`."""
        if self._n_combinations(len(self.queue), count):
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
        for pending in self.queue:
            column = pending.column.repeat_interleave(chances.shape[2], 1)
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
        levels = sobol_columns(count, len(self.queue), rows.device)
        for place, pending in enumerate(self.queue):
            shift = 0 * chances[..., :1] if worlds is None else worlds.quantiles("fantasy", place)[..., None]
            column, level = pending.column.repeat_interleave(count, 1), (levels[:, place] + shift).flatten(1) % 1
            futures = futures.told(column, futures.draw(column, level.clamp(EDGE, 1 - EDGE)))
        return _Fantasies(futures, chances)


def _seed_of(offset: float) -> int:
    return 1 + int(offset * _OFFSET_SEEDS)
