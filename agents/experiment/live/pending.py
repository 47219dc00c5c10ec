"""The pending designs of a live study: those that were started, and that no later row answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from bed_agents.experiment.live.codec import Codec
from bed_agents.experiment.live.course import LiveCourse
from bed_agents.experiment.live.progress import Progress
from bed_agents.experiment.live.steps import Step
from bed_agents.experiment.live.subjects import Subject, read_subject
from bed_envs.support.errors import BedError

_NEAR = 2e-3  # of an action's range of 2: a result that near to a pending point is that point's, rounded
_COVARIATE_ROUNDING = 1e-5  # relative


class Started(NamedTuple):
    """A design that was run or is being run, with its subject if the task has covariates."""

    design: Any  # in the task's own spelling
    action: Tensor
    subject: Subject | None

    @classmethod
    def read(cls, codec: Codec, design: Any, covariates: Any) -> Self:
        """Check a user's design and covariates."""
        action = codec.encode_design(design)
        return cls(codec.decode_design(action), action, read_subject(codec, covariates))

    @property
    def covariates(self) -> Any:
        """The subject's, or None."""
        return None if self.subject is None else self.subject.covariates


@dataclass(frozen=True)
class Pending:
    """The designs that wait for a result, oldest first, by the identity of their entry in the ledger."""

    codec: Codec
    designs: Mapping[str, Started] = field(default_factory=dict)

    def with_design(self, identity: str, started: Started) -> Self:
        """The same, and one more."""
        return replace(self, designs={**self.designs, identity: started})

    def without(self, *identities: str) -> Self:
        """The same, but for these."""
        return replace(self, designs={key: each for key, each in self.designs.items() if key not in identities})

    def after(self, step: Step) -> Self:
        """What is left once a row is told. A result answers the oldest like it, and a skip all of its design."""
        matches = self.matches(step.design, step.action, step.subject)
        return self.without(*(matches if step.is_skipped else matches[:1])) if matches else self

    def matches(self, design: Any, action: Tensor, subject: Subject | None) -> list[str]:
        """Those that have this design, and this `subject` if one is given. Exact ones go before rounded ones."""
        of_subject = {key: each for key, each in self.designs.items() if _is_same(each.subject, subject)}
        exact = [key for key, each in of_subject.items() if each.design == design]
        if exact or self.codec.rows:
            return exact
        dim = self.codec.task.layout.design_dim
        gaps = {key: float((each.action - action)[:dim].abs().max()) for key, each in of_subject.items()}
        return sorted((key for key, gap in gaps.items() if gap <= _NEAR), key=gaps.__getitem__)

    def placed(self, progress: Progress) -> dict[str, Tensor]:
        """The action of each that can still be run: not skipped, and with a row of its own if rows are used once."""
        codec, layout = self.codec, self.codec.task.layout
        if layout.continuous:
            return {key: each.action[: layout.design_dim].float() for key, each in self.designs.items()}
        closed, actions = set(progress.skipped), {}
        told_free = [name for name in codec.vocabulary.free if name in progress.known]
        if not layout.repeats:
            closed.update(progress.now.state.history_row[0].tolist())
        for key, each in self.designs.items():
            rows = [row for row in codec.find_rows(each.design) if row not in closed]
            if rows and each.design not in told_free:
                actions[key] = each.action.new_tensor(rows[0])
                closed.update(() if layout.repeats else rows[:1])
        return actions

    def check_new(self, progress: Progress, started: Started) -> None:
        """Refuse a design that can't be run beside those that are pending."""
        rivals = type(self)(self.codec) if self.codec.task.layout.actions.reusable else self
        if "new" not in rivals.with_design("new", started).placed(progress):
            raise BedError(f"the design {started.design!r} is pending, skipped or run already, and can't be run again.")

    def settled(self, progress: Progress) -> Self:
        """Only those that can still be run, as after a merge with a copy that ran the same row."""
        return self.without(*(self.designs.keys() - self.placed(progress).keys())) if self.designs else self

    def course(self, progress: Progress) -> LiveCourse:
        """The study with these designs pending. What costs nothing, such as a patient's age, takes no step."""
        course = progress.now
        for key, action in self.placed(progress).items() if self.designs else ():
            started = self.designs[key]
            if started.design not in self.codec.vocabulary.free:
                course = course.for_subject(started.subject).with_pending(action[None])
        return course


def _is_same(pending: Subject | None, told: Subject | None) -> bool:
    if pending is None or told is None or pending.values == told.values:
        return True
    return bool(np.allclose(pending.values, told.values, rtol=_COVARIATE_ROUNDING, atol=0))
