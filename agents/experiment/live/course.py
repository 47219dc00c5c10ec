"""A `Course` of one real study, which can take in thousands of stored results and compute the posterior once."""

import warnings
from collections.abc import Collection, Sequence
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.experiment.live.subjects import Subject
from bed_envs.core.course import Course
from bed_envs.core.protocols import Follows, Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.sampled.particles import CollapseWarning

_MAX_INCREMENTAL = 100  # up to so many runs, a GP that updates its fit takes them in turn, and rounds as in an episode
_N_TYPICAL = 64  # subjects; if nothing is open to any of them, the study is over


class Run(NamedTuple):
    """An experiment that has its result."""

    action: Tensor  # a row `()`, or a point `(2 D,)` with its exact value
    result: Tensor
    subject: Subject | None

    def design(self) -> Tensor:
        """The action as `Course.record` takes it: each half of a point is followed by the covariates."""
        if self.subject is None or not self.action.dim():
            return self.action
        (nearest, exact), covariates = self.action.chunk(2), self.subject.encoded.double()
        return torch.cat([nearest, covariates, exact, torch.full_like(covariates, torch.nan)])


class LiveCourse(Course):
    """A batch of one, whose methods return a new course. It keeps no account of rewards or harm.

    Attributes:
        given_predictor: the predictor as it was given, or the task's, with no fit of its own yet.
        n_runs: how many experiments it has taken in.
        skipped: the rows of the pool that can't be run.
    """

    def __init__(self, task: Brief, state: State, predictor: Predictor | None) -> None:
        super().__init__(task, state, predictor)
        self.given_predictor = task.predictor if predictor is None else predictor
        self.n_runs = 0
        self.skipped: Collection[int] = ()

    @property
    def is_over(self) -> bool:
        """Whether the horizon, the budget, the pool or the task's rule leaves nothing to run, for any subject."""
        return bool(self.for_typical_subjects().is_exhausted().all())

    def for_subject(self, subject: Subject | None) -> Self:
        """The course whose next design is for this `subject`, if the task has subjects."""
        return self if subject is None else self.with_subject(subject.encoded[None])

    def for_typical_subjects(self) -> Self:
        """A batch of the study, with each of many subjects who may come next; or itself, if it has none."""
        if not self.task.layout.covariate_dim:
            return self
        subjects = self.task.typical_subjects(_N_TYPICAL)
        return self[torch.zeros_like(subjects[:, 0], dtype=torch.long)].with_subject(subjects)

    def with_subject(self, covariates: Tensor) -> Self:
        """As in `Course`, and the skipped rows stay closed."""
        return super().with_subject(covariates).without_rows(self.skipped)

    def with_pending(self, design: Tensor) -> Self:
        """As in `Course`, and the skipped rows stay closed."""
        return super().with_pending(design).without_rows(self.skipped)

    def after(self, runs: Sequence[Run]) -> Self:
        """The course after more experiments. A real decision rests on it, so collapsed particles raise."""
        is_incremental = isinstance(self.given_predictor, Follows) and len(runs) <= _MAX_INCREMENTAL
        with warnings.catch_warnings(action="error", category=CollapseWarning):
            if len(runs) > 1 and not is_incremental:
                course = self.with_history(runs)
                course.belief, course.decision, course.expected_utility = course._assess(course.state)
                return course
            course = copy(self)
            for run in runs:
                course = course.for_subject(run.subject)
                course.record(run.design()[None], run.result[None])
        course.n_runs += len(runs)
        return course

    def with_history(self, runs: Sequence[Run]) -> Self:
        """The course with the state and the spending after more experiments, but its belief and decision stale."""
        course = copy(self)
        one_by_one = self.task.layout.shares_costs or self.task.layout.covariate_dim  # then each run has its own costs
        for group in [[run] for run in runs] if one_by_one else [runs]:
            course = course.for_subject(group[0].subject)
            designs, results = torch.stack([run.design() for run in group]), torch.stack([run.result for run in group])
            observed, costs = course._with_results(designs[None], results[None])
            course.spent = course.spent + costs.double().sum(1)
            before_last_step = observed.but(steps_left=observed.steps_left - (len(group) - 1))
            course.state = self.constraints.after_step(before_last_step, course.budget, course.spent[:, None])
        course.n_runs += len(runs)
        return course

    def without_rows(self, rows: Collection[int]) -> Self:
        """The course in which no agent picks these rows of the pool."""
        if not rows:
            return self
        course, index = copy(self), torch.tensor(list(rows))
        course.state = self.state.but(action_mask=self.state.action_mask.index_fill(1, index, False))
        course.skipped = rows
        if self.task.layout.shares_costs:  # there, a row that is absent costs 0
            course.state = course.state.but(costs=self.state.costs.index_fill(1, index, 0.0))
        return course
