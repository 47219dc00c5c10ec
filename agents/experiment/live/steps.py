"""The rows of a live study, and the checking of each new one against those before it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from bed_agents.experiment.ledger.sequence import SKIPPED, is_skip
from bed_agents.experiment.live.codec import Codec
from bed_agents.experiment.live.subjects import Subject, read_subject
from bed_envs.core.state import State
from bed_envs.support.errors import BedError


class RawRow(NamedTuple):
    """A row as the user or a file gives it, not yet checked."""

    design: Any
    result: Any
    covariates: Any = None


class Step(NamedTuple):
    """A checked row: its `design` and `result` in the task's own spelling, and the same as tensors."""

    design: Any
    result: Any
    action: Tensor
    observation: Tensor | None  # None if the design was skipped
    is_free: bool  # it costs nothing, such as a patient's age, and changes where the study starts
    subject: Subject | None = None  # if the task has covariates

    @property
    def covariates(self) -> Any:
        """The subject's, in the task's own spelling; or None."""
        return None if self.subject is None else self.subject.covariates

    @property
    def is_skipped(self) -> bool:
        """Whether its design can't be run."""
        return self.observation is None

    @property
    def is_run(self) -> bool:
        """Whether it is an experiment, which takes a step of the horizon."""
        return not self.is_skipped and not self.is_free


class RowChecker:
    """Checks further rows of a study in turn, starting from its `state`.

    Attributes:
        known: the free results so far, by their design.
        skipped: the rows of the pool that can't be run.
        used: the rows of the pool that were run, and can't be run again.
    """

    def __init__(self, codec: Codec, state: State, known: Mapping[Any, Any], skipped: Collection[int]) -> None:
        self.codec, self.layout = codec, codec.task.layout
        self.known, self.skipped = dict(known), set(skipped)
        self.used = set() if self.layout.actions.reusable else set(state.history_row[0].tolist())

    def check(self, row: RawRow | Step) -> Step:
        """The next row as a `Step`, or a `BedError` if it conflicts with an earlier one."""
        step = self._encoded(row)
        if step.is_free:
            if step.design in self.known:
                raise BedError(f"an earlier row has {step.design!r} already. Correct that row.")
            self.known[step.design] = step.result
        elif self.layout.continuous:
            if step.is_skipped:
                raise BedError("a point of a box can't be skipped. Run one near it, and tell that.")
        elif step.is_skipped:
            self.skipped.update(self.codec.find_rows(step.design))
        elif int(step.action) in self.skipped:
            raise BedError("an earlier row says that this design was skipped. Correct that row.")
        elif not self.layout.repeats:
            self.used.add(int(step.action))
        return step

    def _encoded(self, row: RawRow | Step) -> Step:
        """A row that was checked before is encoded again only if its row of the pool has been used since."""
        if isinstance(row, Step) and (self.layout.actions.reusable or int(row.action) not in self.used):
            return row
        if is_skip(row.result) and row.covariates is not None:
            raise BedError(
                f"{row.result!r} closes a design for all subjects, so it takes no covariates. If only this subject's "
                "result is missing, leave it pending, with a blank result."
            )
        action = self.codec.encode_design(row.design, self.used)
        design = self.codec.decode_design(action)
        result, observation = (SKIPPED, None) if is_skip(row.result) else self.codec.encode_result(action, row.result)
        subject = None if observation is None else read_subject(self.codec, row.covariates)
        return Step(design, result, action, observation, design in self.codec.vocabulary.free, subject)
