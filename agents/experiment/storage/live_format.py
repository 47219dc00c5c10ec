"""The JSON format of a saved `Live` study, in every version."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from bed_agents.experiment.ledger.base import Entry, mark_from
from bed_agents.experiment.ledger.sequence import SequenceLedger, has_result, json_row
from bed_agents.experiment.storage.paths import first_existing, may_be_path
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, from_json, real_path, to_json, validated
from bed_envs.support.values import FileName, decode, encode

KIND, VERSION = "bed-envs live study", 3
_LAST_PLAIN = 2  # the version before pending designs and covariates. A study that has neither is still written in it
_Pair = Annotated[list[Any], Field(min_length=2, max_length=2)]  # a design and its result
_Row = Annotated[list[Any], Field(min_length=2, max_length=3)]  # the same, or None while pending, and any covariates
_Summaries = dict[str, Annotated[list[float], Field(min_length=5, max_length=5)]]


class _Fingerprint(BaseModel):
    """A task's fingerprint, as `bed_envs.core.fingerprint` gives it."""

    sizes: dict[str, int]
    parts: _Summaries
    details: _Summaries = {}


class TaskSpec(BaseModel):
    """A task's id, options and fingerprint. `task` is None if it was an object that no id gives."""

    task: str | None = None
    options: dict[str, Any] = {}
    fingerprint: _Fingerprint | None = None


class _Version1(TaskSpec):
    agent: str | dict[str, Any] | None  # a name or a path; None if it was an object
    seed: NonNegativeInt
    replayed: NonNegativeInt | None  # the seed of the simulated episode that the study took over
    known: list[_Pair]
    rows: list[_Pair]


class LiveDocument(_Version1):
    """The content of a saved study, with values as `values.encode` gives them. Paths are relative to the file."""

    rows: list[_Row]
    folders: list[str]  # where else they may start from, such as where the file was when it was saved
    marks: list[str]  # each row's edit history, with spaces between its ids
    removed: dict[NonNegativeInt, str]  # the same for each removed row, by its place among all that there ever were
    lineage: str
    is_of_version_1: bool = Field(False, exclude=True)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.marks) != len(self.rows):
            raise ValueError(f"marks has {len(self.marks)} entries for {len(self.rows)} rows")
        if max(self.removed, default=-1) >= len(self.rows) + len(self.removed):
            raise ValueError(f"removed names the place {max(self.removed)}, which is beyond the rows")
        identities = [marks.partition(" ")[0] for marks in [*self.marks, *self.removed.values()]]
        if len(set(identities)) < len(identities):
            raise ValueError("two rows have one mark")
        try:
            decode([self.options, self.agent, self.known, self.rows])
        except (ArithmeticError, LookupError, TypeError) as error:
            raise ValueError(f"a value can't be read: {error!r}") from error
        return self

    @property
    def task_spec(self) -> TaskSpec:
        """The fields that describe the task."""
        return TaskSpec(task=self.task, options=self.options, fingerprint=self.fingerprint)

    def known_results(self) -> dict[Any, Any]:
        """What was known before the study, as `Live` takes it."""
        return {tuple(name) if isinstance(name, list) else name: value for name, value in decode(self.known)}

    def search_folders(self, path: PathLike) -> list[Path]:
        """The folders from which a stored path may start, if the study is now at `path`. The file's own is first."""
        return [real_path(path).parent, *map(Path, self.folders)]

    def locate_agent(self, path: PathLike) -> str | None:
        """The agent's name, or where its run folder is, if the study is now at `path`."""
        return decode(self.agent, partial(first_existing, self.search_folders(path)))

    def ledger(self, pool: Sequence[Any]) -> SequenceLedger:
        """The rows, with those that were removed. `pool` has the name of each of the task's designs."""
        rows = self.rows
        labels = {place: name for place, name in enumerate(pool) if isinstance(name, str)}
        if self.is_of_version_1 and labels:  # it named an item bank's rows by their place
            rows = [[labels.get(design, design), result] for design, result in rows]
        ledger, kept = SequenceLedger(lineage=self.lineage), zip(self.marks, rows, strict=True)
        for place in range(len(self.rows) + len(self.removed)):
            marks, row = (self.removed[place], None) if place in self.removed else next(kept)
            ledger.put(place, Entry(tuple(marks.split(" ")), row))
        return ledger


def serialise(ledger: SequenceLedger, **header: Any) -> bytes:
    """The file's content. The `header` has the fields of `LiveDocument` that are not the ledger's."""
    marks = {place: " ".join(entry.marks) for place, entry in ledger.entries.items()}
    removed = {place: marks.pop(place) for place, entry in ledger.entries.items() if entry.value is None}
    rows = {"rows": list(ledger.events().values()), "marks": list(marks.values()), "removed": removed}
    is_plain = all(len(row) == 2 and has_result(row) for row in ledger.events().values())
    return to_json(KIND, _LAST_PLAIN if is_plain else VERSION, {**header, **rows, "lineage": ledger.lineage}).encode()


def parse(content: bytes, path: PathLike) -> LiveDocument:
    """The inverse of `serialise`, for a file of any version."""
    document = from_json(content, KIND, VERSION, path)
    version = document["version"]
    if version == 1:
        document = _from_version_1(validated(_Version1, document, path), real_path(path))
    study = validated(LiveDocument, document, path)
    if version <= _LAST_PLAIN and not all(map(has_result, study.rows)):
        raise BedError(f"{path} is not valid. One of its rows has no result.")
    return study


def _from_version_1(study: _Version1, path: Path) -> dict[str, Any]:
    """Convert a document of version 1. It had no ids, so every copy that reads it derives the same ones.

    Its relative paths start from a working folder that it didn't record: the present one, or one near the file.
    """
    folders = [Path.cwd(), *path.parents[:3]]
    options = encode(study.options)
    for name, value in study.options.items():
        is_relative = isinstance(value, str) and may_be_path(value, name) and not os.path.isabs(value)
        if is_relative and os.path.exists(first_existing(folders, value)):
            options[name] = encode(FileName(path.parent / value), path.parent)
    lineage = mark_from([str(path), study.known, study.rows])
    return study.model_dump() | {
        "options": options,
        "known": [json_row(*pair) for pair in study.known],
        "rows": [json_row(*pair) for pair in study.rows],
        "folders": list(map(str, folders)),
        "marks": [f"{lineage}-{row}" for row in range(len(study.rows))],
        "removed": {},
        "lineage": lineage,
        "is_of_version_1": True,
    }
