"""A live study's data, and how it changes: designs are started, and rows are told, corrected or merged."""

import warnings
from collections.abc import Sequence
from typing import Any

from bed_agents.experiment.ledger.base import NOT_SAVED, Row, check_result_count
from bed_agents.experiment.ledger.sequence import JsonRow, SequenceLedger, has_result, is_skip, is_storable, json_row
from bed_agents.experiment.live.course import LiveCourse
from bed_agents.experiment.live.pending import Pending, Started
from bed_agents.experiment.live.progress import HistoryRow, Progress
from bed_agents.experiment.live.steps import RawRow, Step
from bed_agents.experiment.live.subjects import read_subject
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.files import PathLike
from bed_envs.support.memory import LastCall
from bed_envs.support.values import decode

_ANY_NEGATIVE = -(2**62)  # as a lower bound


class Logbook:
    """A ledger, the `Progress` that its rows lead to, and what is `Pending`. None changes unless all can."""

    def __init__(self, start: Progress) -> None:
        self.ledger, self.progress, self.pending = SequenceLedger(), start, Pending(start.codec)
        self._course = LastCall(Pending.course, key=_pending_and_results)
        self._users_order: list[str] | None = None  # the rows' ids as the user has counted them, after a merge

    @property
    def course(self) -> LiveCourse:
        """The study with its pending designs, which have taken their steps and their part of the budget."""
        return self._course(self.pending, self.progress)

    def start(self, designs: Sequence[Started]) -> None:
        """Record designs as pending."""
        check_result_count(self.progress.n_results + len(self.pending.designs) + len(designs))
        for started in designs:
            identity = self.ledger.append(json_row(started.design, None, started.covariates))
            self.pending = self.pending.with_design(identity, started)

    def withdraw(self, design: Any, covariates: Any) -> None:
        """Remove the newest pending design like this one. `covariates` are needed only to tell subjects apart."""
        codec = self.progress.codec
        action, subject = codec.encode_design(design), None if covariates is None else read_subject(codec, covariates)
        matches = self.pending.matches(codec.decode_design(action), action, subject)
        if not matches:
            whose = "" if subject is None else f" for the covariates {subject.covariates!r}"
            raise BedError(f"the design {design!r} is not pending{whose}. `pending` lists those that are.")
        if len({repr(self.pending.designs[key].covariates) for key in matches}) > 1 and subject is None:
            raise BedError(f"the design {design!r} is pending for several subjects. Say whose, with covariates=.")
        alike = [key for key in matches if self.pending.designs[key].design == self.pending.designs[matches[0]].design]
        self.ledger.record(self.ledger.places()[alike[-1]], None)
        self.pending = self.pending.without(alike[-1])

    def tell(self, design: Any, result: Any, covariates: Any) -> Row:
        """Add a row, and return its number."""
        if not is_skip(result):
            check_result_count(self.progress.n_results + 1)
        progress = self.progress.extended([RawRow(design, result, covariates)])
        step = progress.steps[-1]
        self._check_against_pending(step)
        self.progress = progress
        identity = self.ledger.append(json_row(step.design, step.result, step.covariates))
        self.pending = self.pending.after(step)
        if self._users_order is not None:
            self._users_order.append(identity)
        return Row.marked(len(self.progress.steps) - 1, identity)

    def correct(self, row: int, design: Any, result: Any, covariates: Any) -> None:
        """Replace a row's result, and its design and covariates unless None. A result of None removes the row."""
        identities = list(self.ledger.rows())
        number = self._present_number(row, identities)
        place, rows = self.ledger.places()[identities[number]], list[RawRow | Step](self.progress.steps)
        if result is None:
            del rows[number]
            self.progress = self.progress.with_rows(rows)
            self.ledger.record(place, None)
            if self._users_order is not None:
                self._users_order = [each for each in self._users_order if each != identities[number]]
        else:
            old = rows[number]
            covariates = old.covariates if covariates is None else covariates
            rows[number] = RawRow(old.design if design is None else design, result, covariates)
            self.progress = self._checked_size(self.progress.with_rows(rows))
            step = self.progress.steps[number]
            self.ledger.record(place, json_row(step.design, step.result, step.covariates))
        self.pending = _pending_of(self.ledger, self.progress)

    def history(self) -> list[HistoryRow]:
        """Each row with the decision after it, to show to the user. From now on, a row's number is its place here."""
        self.progress, self._users_order = self.progress.with_all_decisions(), None
        return self.progress.history()

    def known(self) -> list[JsonRow]:
        """What was known before the study, as JSON data."""
        return [json_row(design, result) for design, result in self.progress.start.known.items()]

    def adopt(self, ledger: SequenceLedger) -> None:
        """Start from a file's rows. They are all taken, even past the limit, which earlier releases didn't hold to."""
        progress = self._progress_of(ledger)
        self.progress, self.ledger, self.pending = progress, ledger, _pending_of(ledger, progress)

    def merge(self, saved: SequenceLedger, path: PathLike) -> None:
        """Merge with the ledger `saved` at `path`, or raise if saving over it would lose anything."""
        merged = self.ledger.merged_with(saved, path)
        if merged is None:
            return
        try:
            progress = self._checked_size(self._progress_of(merged))
            pending = _pending_of(merged, progress)
        except BedError as error:
            raise BedError(f"This copy's rows can't follow those saved in {path}. {error} {NOT_SAVED}") from error
        if self._users_order is None:
            self._users_order = list(self.ledger.rows())
        self.progress, self.ledger, self.pending = progress, merged, pending

    def check_storable(self) -> None:
        """Refuse a result of which a file can hold only the text, if the task would read that text otherwise."""
        codec, known = self.progress.codec, self.progress.start.known
        objects = [(codec.encode_design(name), value) for name, value in known.items() if not is_storable(value)]
        objects += [(step.action, step.result) for step in self.progress.steps if not is_storable(step.result)]
        for action, result in objects:
            try:
                is_same = codec.encode_result(action, str(result))[1].equal(codec.encode_result(action, result)[1])
            except Exception:  # a task's own `measure` may raise anything
                is_same = False
            if not is_same:
                raise BedError(f"No file can hold the result {result!r}. Correct it to a number, a date or text.")

    def _check_against_pending(self, step: Step) -> None:
        """Refuse a skip that would drop pending runs, and warn of a subject's result that may have missed its own."""
        matches = self.pending.matches(step.design, step.action, step.subject)
        if step.is_skipped and matches and self.progress.codec.task.layout.repeats:
            raise BedError(
                f"A skip closes the design {step.design!r} for good, but {len(matches)} of its runs are pending. "
                "Tell or withdraw those first. A run whose result is lost stays pending."
            )
        if step.subject is not None and self.pending.designs and not matches:
            warnings.warn(
                f"The design {step.design!r} is not pending for the covariates {step.covariates!r}, so this result is "
                "a further run. If it was meant for a pending one, withdraw that.",
                stacklevel=4,
            )

    def _progress_of(self, ledger: SequenceLedger) -> Progress:
        """The study with another ledger's rows. Those that this one has too are not encoded again."""
        own_rows = self.ledger.rows()
        own_steps = dict(zip(own_rows, self.progress.steps, strict=True))
        rows = [
            own_steps[key] if own_rows.get(key) == row else RawRow(*decode(row)) for key, row in ledger.rows().items()
        ]
        return self.progress.with_rows(rows)

    def _checked_size(self, progress: Progress) -> Progress:
        if progress.n_results > self.progress.n_results:
            check_result_count(progress.n_results)
        return progress

    def _present_number(self, row: int, identities: list[str]) -> int:
        """The number that the `row` which a user means has now. What `tell` returned is found wherever it has moved."""
        if isinstance(row, Row) and row.mark in self.ledger.places():
            if row.mark not in identities:
                raise BedError(f"What was row {int(row)} has been removed. Tell it again if it should count.")
            return identities.index(row.mark)
        n_rows = len(identities)
        if not -n_rows <= check_int("row", row, _ANY_NEGATIVE) < n_rows:
            raise BedError(f"The study has no row {row}. It has {n_rows} rows, which count from 0.")
        counted = self._users_order or []
        if -len(counted) <= row < len(counted) and counted[row] != identities[row]:
            raise BedError(
                f"Row {row} is no longer the row that it was, since a save took in what another copy had done. "
                "Look at frame() for the new numbers."
            )
        return row % n_rows


def _pending_and_results(pending: Pending, progress: Progress) -> list[Any]:
    return [pending, progress.now]


def _pending_of(ledger: SequenceLedger, progress: Progress) -> Pending:
    """What is pending after all of a `ledger`, whose rows led to this `progress`."""
    pending, steps = Pending(progress.codec), iter(progress.steps)
    for identity, row in ledger.events().items():
        if has_result(row):
            pending = pending.after(next(steps))
            continue
        design, _, covariates = RawRow(*decode(row))
        try:
            pending = pending.with_design(identity, Started.read(progress.codec, design, covariates))
        except BedError as error:
            raise BedError(f"A design that was started: {error}") from error
    return pending.settled(progress)
