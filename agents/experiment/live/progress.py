"""A snapshot of a live study: the simulator's own transition, applied to the rows that the user has told."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, NamedTuple, Self

from bed_agents.experiment.ledger.sequence import is_skip
from bed_agents.experiment.live.codec import Codec
from bed_agents.experiment.live.course import LiveCourse, Run
from bed_agents.experiment.live.marginals import Marginals
from bed_agents.experiment.live.steps import RawRow, RowChecker, Step
from bed_envs.core.state import State
from bed_envs.predictors.sampled.particles import CollapseWarning
from bed_envs.support.errors import BedError


class HistoryRow(NamedTuple):
    """A row in the user's terms, and the decision after it. These are the columns of `Live.frame`."""

    design: Any
    result: Any
    decision: Any
    expected_utility: float


@dataclass(frozen=True, eq=False)
class Progress:
    """A study after some rows. It is immutable, so an error leaves the study as it was.

    Attributes:
        first: the course before any experiment, with all that is `known`.
        now: the course after the last row. None between the two is kept, so memory grows linearly.
        known: what the start takes as known, or `SKIPPED`. A result that costs nothing is added here.
        skipped: the rows of the pool that can't be run.
        steps: the rows.
        decisions: the decision and its expected utility after each row; None where several were taken in at once.
        origin: the study before its first row, unless this is that.
    """

    codec: Codec
    first: LiveCourse
    now: LiveCourse
    known: Mapping[Any, Any]
    skipped: frozenset[int] = frozenset()
    steps: tuple[Step, ...] = ()
    decisions: tuple[tuple[Any, float] | None, ...] = ()
    origin: Self | None = None

    @property
    def start(self) -> Self:
        """The study before its first row."""
        return self.origin or self

    @property
    def free_designs(self) -> list[str]:
        """The designs that cost nothing, such as a patient's age, and have not been told yet."""
        return [name for name in self.codec.vocabulary.free if name not in self.known]

    @property
    def n_results(self) -> int:
        """How many results the study has, with those that were known."""
        return int(self.now.state.history_mask.sum())

    def marginals(self) -> Marginals:
        """The posterior of each unknown."""
        return Marginals(self.codec.decode_belief(self.now))

    def extended(self, rows: Sequence[RawRow | Step]) -> Self:
        """The study with more rows. The posterior is computed once; if that fails, bisection finds the row at fault."""
        checker = RowChecker(self.codec, self.now.state, self.known, self.skipped)
        steps: list[Step] = []
        try:
            for row in rows:
                steps.append(checker.check(row))
        except BedError as error:
            raise BedError(f"Row {len(self.steps) + len(steps)} of the study: {error}") from error
        try:
            return self._after(steps, checker) if steps else self
        except (BedError, CollapseWarning) as error:
            if len(steps) == 1:
                raise BedError(f"Row {len(self.steps)} of the study: {error}") from error
        half = len(steps) // 2
        return self.extended(steps[:half]).extended(steps[half:])

    def with_rows(self, rows: Sequence[RawRow | Step]) -> Self:
        """The study with these rows in place of its own. What was computed for their common start is kept."""
        changed = (index for index, (new, old) in enumerate(zip(rows, self.steps, strict=False)) if new is not old)
        n_same = next(changed, min(len(rows), len(self.steps)))
        if n_same == len(self.steps):
            return self.extended(rows[n_same:])
        progress = self.start.extended(rows)
        return replace(progress, decisions=self.decisions[:n_same] + progress.decisions[n_same:])

    def with_all_decisions(self) -> Self:
        """The same study, with the decision after every row computed."""
        missing = [index for index, decision in enumerate(self.decisions) if decision is None]
        if not missing:
            return self
        begin, end = missing[0], missing[-1] + 1
        replayed = self.start.extended(self.steps[:begin])
        for step in self.steps[begin:end]:
            replayed = replayed.extended([step])
        return replace(self, decisions=self.decisions[:begin] + replayed.decisions[begin:] + self.decisions[end:])

    def history(self) -> list[HistoryRow]:
        """Each row, with the decision after it."""
        pairs = zip(self.steps, self.with_all_decisions().decisions, strict=True)
        return [HistoryRow(step.design, step.result, *decision) for step, decision in pairs if decision is not None]

    def continues(self, earlier: Self) -> bool:
        """Whether this study is `earlier`, then an experiment, and then any rows that leave the start as it is."""
        n_earlier = len(earlier.steps)
        has_its_rows = self.first is earlier.first and all(map(is_, earlier.steps, self.steps))
        return has_its_rows and len(self.steps) > n_earlier and self.steps[n_earlier].is_run

    def states(self, since: Self | None = None) -> Iterator[State]:
        """The state in which each experiment was chosen; or only those after a study that this one `continues`."""
        course, skipped = (self.first, set[int]()) if since is None else (since.now, set(since.skipped))
        for step in self.steps[0 if since is None else len(since.steps) :]:
            if step.is_run:
                course = course.without_rows(frozenset(skipped)).for_subject(step.subject)
                if since is None or course.n_runs > since.now.n_runs:
                    yield course.state
                course = course.with_history(_runs([step]))
            elif not step.is_free:
                skipped.update(self.codec.find_rows(step.design))

    def _after(self, steps: Sequence[Step], checker: RowChecker) -> Self:
        """The study after further `steps`, which the `checker` has passed."""
        all_steps = (*self.steps, *steps)
        if any(step.is_free for step in steps):  # all the experiments again, from a start that knows more
            first = self._first_knowing(checker.known)
            now = first.after(_runs(all_steps))
        else:
            first, now = self.first, self.now.after(_runs(steps))
        now = now.without_rows(frozenset(checker.skipped))
        not_computed = [None] * (len(steps) - 1)
        return replace(
            self,
            first=first,
            now=now,
            known=checker.known,
            skipped=frozenset(checker.skipped),
            steps=all_steps,
            decisions=(*self.decisions, *not_computed, self.codec.decode_decision(now)),
            origin=self.start,
        )

    def _first_knowing(self, known: Mapping[Any, Any]) -> LiveCourse:
        start = self.codec.vocabulary.start
        assert start is not None
        state = start({name: value for name, value in known.items() if not is_skip(value)})
        return LiveCourse(self.first.task, state, self.first.given_predictor)


def _runs(steps: Sequence[Step]) -> list[Run]:
    return [
        Run(step.action, step.observation, step.subject)
        for step in steps
        if step.observation is not None and not step.is_free
    ]
