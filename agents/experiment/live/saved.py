"""A live study's file: what was told, and what is needed to build the task and the agent again."""

import json
import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from bed_envs.adapters.registry import make_task
from bed_envs.core.fingerprint import changed
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, exclusive, read_document, real_path, to_json, write_atomically

KIND, VERSION = "bed-envs live study", 1


class Fingerprint(BaseModel):
    """What `core.fingerprint` gives."""

    sizes: dict[str, int]
    parts: dict[str, list[float]]


class Saved(BaseModel):
    """`task` and `agent` are None if they were objects that a name can't stand for."""

    task: str | None
    options: dict[str, Any]
    fingerprint: Fingerprint | None
    agent: str | None
    seed: NonNegativeInt
    replayed: NonNegativeInt | None  # the seed of the simulated episode that the study took over
    known: list[tuple[Any, Any]]
    rows: list[tuple[Any, Any]]  # each a design and its result


def read(path: PathLike) -> Saved:
    """The content of a file."""
    return read_document(path, KIND, VERSION, Saved)


def task_in(study: Saved, path: PathLike) -> Task:
    """The task of the study that `path` holds, which must still do what it did."""
    try:
        task = make_task(str(study.task), **study.options)
    except BedError as error:
        raise BedError(f"{path}: {error} Import the module that registers the task, or pass env=.") from error
    if study.fingerprint and (part := changed(study.fingerprint.model_dump(), task)):
        raise BedError(f"{study.task} has changed in its {part} since {path} was saved. To go on with it, pass env=.")
    return task


def write(path: PathLike, study: Saved, last_seen: Saved | None, overwrite: bool) -> None:
    """Replace `path` only if that loses no result: it is as it was `last_seen`, or an earlier stage of `study`."""
    with exclusive(path):
        found = read(path) if real_path(path).exists() and not overwrite else study
        is_earlier = found.known == study.known and found.rows == study.rows[: len(found.rows)]
        if found != last_seen and not is_earlier:
            raise BedError(
                f"{path} holds results that this study lacks, so nothing was saved. "
                "Load it and tell it yours, name another file, or pass overwrite=True."
            )
        write_atomically(path, to_json(KIND, VERSION, study.model_dump()))


def as_json(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """A task's options as JSON data, or None if one of them is an object such as a DataFrame."""
    try:
        return json.loads(json.dumps(dict(options), default=os.fspath))
    except TypeError:
        return None
