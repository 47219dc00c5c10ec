"""Writing files so that a kill loses nothing, and reading the project's versioned JSON."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bed_envs.support.errors import BedError, MissingFile

PathLike = str | os.PathLike[str]
LOCK, _PARTIAL = ".lock", ".bed-envs-partial"


def write_atomically(path: PathLike, content: bytes | str) -> None:
    """Replace `path` in one step: a reader sees the old file or the new one, never a part."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BedError(f"Can't write {path}: {error.strerror}. Choose a writable place with free space.") from error


def read_bytes(path: PathLike, advice: str = "") -> bytes:
    """A file's content. `advice` is added to the error when it is missing."""
    try:
        return Path(path).read_bytes()
    except FileNotFoundError as error:
        raise MissingFile(f"{path} does not exist. {advice}".strip()) from error
    except OSError as error:
        raise BedError(f"Can't read {path}: {error.strerror}. {advice}".strip()) from error


def to_json(kind: str, version: int, content: Mapping[str, Any]) -> str:
    """A versioned JSON document. Arrays become lists, and anything else that JSON lacks becomes text."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps({"format": kind, "version": version, **content}, indent=1, default=plain) + "\n"


def from_json(text: bytes | str, kind: str, version: int, source: object) -> dict[str, Any]:
    """Parse a document written by `to_json`, refusing another kind or a newer version."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise BedError(f"{source} is damaged ({error}). Restore it from a copy.") from error
    if not isinstance(content, dict) or content.get("format") != kind or not isinstance(content.get("version"), int):
        raise BedError(f"{source} is not a {kind} file.")
    if content["version"] > version:
        raise BedError(f"{source} has format version {content['version']}, and this release reads {version}. Upgrade.")
    return content


@contextmanager
def claim(folder: PathLike) -> Iterator[Path]:
    """Create `folder` and keep other runs out of it. The lock dies with the process."""
    folder = Path(folder)
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise BedError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise BedError(f"Can't write to {folder}: {error.strerror}. Choose a writable folder.") from error
    try:
        for leftover in folder.glob(f".*{_PARTIAL}"):  # from a write that was killed
            leftover.unlink()
        yield folder
    finally:
        lock.release()
