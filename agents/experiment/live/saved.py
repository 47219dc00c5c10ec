"""A live study's file, in every version: its ledger, and what builds the task and the agent again."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from bed_agents.experiment.live.logbook import RowLedger, stored
from bed_agents.experiment.live.pinning import may_be_path
from bed_agents.experiment.live.translator import Translator
from bed_agents.experiment.records.ledger import Entry
from bed_envs.adapters.registry import make_task
from bed_envs.core.fingerprint import changed, is_costly
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, from_json, real_path, to_json, validated
from bed_envs.support.values import FileName, decode, encode

KIND, VERSION = "bed-envs live study", 2
Pair = Annotated[list[Any], Field(min_length=2, max_length=2)]  # a design and its result
_Summaries = dict[str, Annotated[list[float], Field(min_length=5, max_length=5)]]


class _Fingerprint(BaseModel):
    """What `core.fingerprint` gives."""

    sizes: dict[str, int]
    parts: _Summaries
    details: _Summaries = {}


class Model(BaseModel):
    """What builds a study's task again. `task` is None if that was an object that a name can't stand for."""

    task: str | None = None
    options: dict[str, Any] = {}
    fingerprint: _Fingerprint | None = None


class _Common(Model):
    agent: str | dict[str, Any] | None  # a name or a path; None if it was an object
    seed: NonNegativeInt
    replayed: NonNegativeInt | None  # the seed of the simulated episode that the study took over
    known: list[Pair]
    rows: list[Pair]


class Saved(_Common):
    """A study as JSON data, as `values.encode` gives it. Paths are relative to the file's folder."""

    folders: list[str]  # where else they may start from, such as where the file was when it was saved
    marks: list[str]  # of each row, with spaces between
    removed: dict[NonNegativeInt, str]  # the marks of each removed row, by its place among all that there ever were
    lineage: str
    is_of_version_1: bool = Field(False, exclude=True)

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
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
    def model(self) -> Model:
        """What it says of the task."""
        return Model(task=self.task, options=self.options, fingerprint=self.fingerprint)

    def ledger(self, translator: Translator) -> RowLedger:
        """Its rows, with those that were removed."""
        rows = self.rows
        if self.is_of_version_1 and translator.has_labels:  # it named an item bank's rows by their place
            labels = {place: label for place, label in enumerate(translator.rows) if isinstance(label, str)}
            rows = [[labels.get(design, design), result] for design, result in rows]
        ledger, kept = RowLedger(lineage=self.lineage), zip(self.marks, rows, strict=True)
        for place in range(len(self.rows) + len(self.removed)):
            marks, row = (self.removed[place], None) if place in self.removed else next(kept)
            ledger.put(place, Entry(tuple(marks.split(" ")), row))
        return ledger


def serialise(ledger: RowLedger, **header: Any) -> bytes:
    """The file's content. The `header` has the other fields of `Saved`."""
    marks = {place: " ".join(entry.marks) for place, entry in ledger.entries.items()}
    removed = {place: marks.pop(place) for place, entry in ledger.entries.items() if entry.value is None}
    rows = {"rows": list(ledger.rows().values()), "marks": list(marks.values()), "removed": removed}
    return to_json(KIND, VERSION, {**header, **rows, "lineage": ledger.lineage}).encode()


def parse(content: bytes, path: PathLike) -> Saved:
    """The inverse of `serialise`, for a file of any version."""
    document = from_json(content, KIND, VERSION, path)
    if document["version"] == 1:
        document = _from_version_1(validated(_Common, document, path), real_path(path))
    return validated(Saved, document, path)


def task_in(study: Saved, path: PathLike) -> Task:
    """The task of the study that `path` holds, from the first files of its options with which it does what it did."""
    faults, tried = [], []
    for locate in _locators(study, path):
        files: list[Path] = []
        options = decode(study.options, partial(_noting, locate, files))
        if files in tried:
            continue
        tried.append(files)
        try:
            return _checked_task(study, options, files, path)
        except BedError as error:
            faults.append(error)
    raise faults[0]


def agent_in(study: Saved, path: PathLike) -> str | None:
    """The name of the study's agent, or where its run folder is now."""
    return decode(study.agent, next(_locators(study, path)))


def _locators(study: Saved, path: PathLike) -> Iterator[Callable[[str], Path]]:
    """Ways to find a stored path: each tries another folder first, and the first tries the file's own."""
    folders = [real_path(path).parent, *map(Path, study.folders)]
    for first in folders:
        yield partial(_first_found, [first, *folders])


def _first_found(folders: list[Path], relative: str) -> Path:
    places = [Path(os.path.normpath(folder / relative)) for folder in folders]
    return next(filter(os.path.exists, places), places[0])


def _noting(locate: Callable[[str], Path], files: list[Path], relative: str) -> Path:
    files.append(locate(relative))
    return files[-1]


def _checked_task(study: Saved, options: dict[str, Any], files: list[Path], path: PathLike) -> Task:
    for file in files:
        if not file.exists():
            raise BedError(f"{path} needs {file}, which is not there. Put it back, or pass env=.")
    try:
        task = make_task(str(study.task), **options)
    except BedError as error:
        raise BedError(f"{path}: {error} Import the module that registers the task, or pass env=.") from error
    if study.fingerprint and not is_costly(task) and (part := changed(study.fingerprint.model_dump(), task)):
        raise BedError(f"{study.task} has changed in its {part} since {path} was saved. To go on with it, pass env=.")
    return task


def _from_version_1(study: _Common, path: Path) -> dict[str, Any]:
    """Version 1 had no marks, so every copy that reads a file derives the same ones from it.

    Its relative paths start from a working folder that it didn't record: the present one, or one near the file.
    """
    folders = [Path.cwd(), *path.parents[:3]]
    options = encode(study.options)
    for name, value in study.options.items():
        is_relative = isinstance(value, str) and may_be_path(value, name) and not os.path.isabs(value)
        if is_relative and os.path.exists(_first_found(folders, value)):
            options[name] = encode(FileName(path.parent / value), path.parent)
    lineage = hashlib.sha256(json.dumps([str(path), study.known, study.rows]).encode()).hexdigest()[:16]
    return study.model_dump() | {
        "options": options,
        "known": [stored(*pair) for pair in study.known],
        "rows": [stored(*pair) for pair in study.rows],
        "folders": list(map(str, folders)),
        "marks": [f"{lineage}-{row}" for row in range(len(study.rows))],
        "removed": {},
        "lineage": lineage,
        "is_of_version_1": True,
    }
