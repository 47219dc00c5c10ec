"""What a live study should run next, by columns, as a log and a report show it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live


class NextRuns(NamedTuple):
    """What a study should run next.

    Attributes:
        designs: each by its columns; none if it should stop.
        subjects: the covariates of each, by their columns, if the task has any.
        size: how many were asked for. It is 0 if the task has covariates, and no subject is waiting.
    """

    designs: list[dict[str, Any]]
    subjects: Sequence[Mapping[str, Any]] = ()
    size: int = 1

    @classmethod
    def of(
        cls, live: "Live", columns: Sequence[str], size: int | None = None, subjects: Sequence[Mapping[str, Any]] = ()
    ) -> Self:
        """A batch of `size`. With none, all that is free and still unknown, or else one design."""
        if live.codec.covariate_columns and not subjects:
            return cls([], (), 0)
        covariates = [list(subject.values()) for subject in subjects]
        if size is not None and size > 1:
            designs = live.propose(size, covariates or None)
        else:
            designs = live.free_designs[:size] or [live.ask(covariates=covariates[0] if covariates else None)]
        by_column = [dict(zip(columns, _parts(each), strict=True)) for each in designs if each is not None]
        return cls(by_column, subjects[: len(by_column)], size or 1)


def _parts(design: Any) -> list[Any]:
    if isinstance(design, Mapping):
        return list(design.values())
    return design if isinstance(design, list) else [design]
