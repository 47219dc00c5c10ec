"""Where a live study stands: the simulator's own transition, applied to what the user has told."""

import warnings
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.experiment.live.translator import Translator
from bed_envs.core.course import Course
from bed_envs.data.tables import plain
from bed_envs.predictors.particles import CollapseWarning
from bed_envs.support.errors import BedError

SKIPPED = "skipped"


class Row(NamedTuple):
    """An experiment in the user's terms, and the decision after it."""

    design: Any
    result: Any
    decision: Any
    expected_utility: float


class _Step(NamedTuple):
    """An experiment as the task sees it. A row of the pool that can't be run has no result."""

    action: Tensor
    result: Tensor | None


def is_skip(result: Any) -> bool:
    """Whether a result says that its design can't be run."""
    return isinstance(result, str) and plain(result) in ("skip", SKIPPED, "unavailable")


@dataclass(frozen=True, eq=False)
class Progress:
    """A study after some rows. It never changes, so an error leaves the study as it was.

    Attributes:
        courses: the study at its start, and after each experiment that was run.
        known: what the start takes as known, or `SKIPPED`. A result that costs nothing is added here.
    """

    translator: Translator
    courses: tuple[Course, ...]
    known: Mapping[Any, Any] = field(default_factory=dict)
    rows: tuple[Row, ...] = ()
    steps: tuple[_Step, ...] = ()

    @property
    def now(self) -> Course:
        """The study after its last row."""
        return self.courses[-1]

    @property
    def unasked(self) -> list[str]:
        """What costs nothing, such as a patient's age, and has not been told yet."""
        return [name for name in self.translator.words.free if name not in self.known]

    @property
    def closed(self) -> list[int]:
        """The rows of the pool that were skipped."""
        return [int(step.action) for step in self.steps if step.result is None]

    def told(self, design: Any, result: Any) -> Self:
        """The study with one more row."""
        translator = self.translator
        try:
            action = translator.action(design, self.now.state.history_row[0].tolist())
            design = translator.design(action)
            result, number = (SKIPPED, None) if is_skip(result) else translator.result(action, result)
            if design in translator.words.free:
                later = self._knowing(design, result)
            else:
                later = self._after(_Step(action, number))
        except (BedError, CollapseWarning) as error:
            raise BedError(f"Row {len(self.rows)} of the study: {error}") from error
        row = Row(design, result, *translator.standing(later.now))
        return replace(later, rows=(*self.rows, row))

    def _after(self, step: _Step) -> Self:
        later, course = replace(self, steps=(*self.steps, step)), copy(self.now)
        if step.result is None:
            if course.task.layout.continuous:
                raise BedError("a point of a box can't be skipped. Run one near it, and tell that.")
            return replace(later, courses=(*self.courses[:-1], _without(course, later.closed)))
        if self.closed and int(step.action) in self.closed:
            raise BedError("an earlier row says that this design was skipped. Correct that row.")
        with warnings.catch_warnings(action="error", category=CollapseWarning):  # a real decision rests on it
            course.record(step.action[None], step.result[None])
        return replace(later, courses=(*self.courses, _without(course, self.closed)))

    def _knowing(self, name: str, result: Any) -> Self:
        """The same experiments from a start that knows one more thing."""
        start, known = self.translator.words.start, {**self.known, name: result}
        assert start is not None
        if name in self.known:
            raise BedError(f"an earlier row has {name!r} already. Correct that row.")
        state = start({name: value for name, value in known.items() if value != SKIPPED})
        first = Course(self.now.task, state, self.now.predictor)
        progress = replace(self, known=known, courses=(first,), steps=())
        for step in self.steps:
            progress = progress._after(step)
        return progress


def _without(course: Course, rows: list[int]) -> Course:
    """`course`, which is changed so that no agent picks these rows of the pool."""
    if rows:
        state, places = course.state, torch.tensor(rows)
        course.state = state.but(action_mask=state.action_mask.index_fill(1, places, False))
        if course.task.layout.shares_costs:  # there, a row that is absent costs 0
            course.state = course.state.but(costs=state.costs.index_fill(1, places, 0.0))
    return course
