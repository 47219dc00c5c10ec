"""A task's options as they were when a study began, whatever happens to their paths and tables later."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bed_envs.support.files import PathLike, real_path
from bed_envs.support.values import MAX_CELLS, FileName

_NAMES_A_PATH = re.compile("data|path|file|folder|dir")  # an option whose value may be a bare name, such as "hpob"


def pinned(value: Any, option: str = "") -> Any:
    """An option as it is now, whatever happens later: its paths are made absolute, and its tables are copied."""
    if isinstance(value, os.PathLike):
        return _absolute(value)
    if isinstance(value, str):
        return FileName(_absolute(value)) if may_be_path(value, option) and _exists(value) else value
    if isinstance(value, Mapping):
        return {key: pinned(part, option or str(key)) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(pinned(part, option) for part in value)
    is_table = isinstance(value, pd.DataFrame | pd.Series | np.ndarray)
    return value.copy() if is_table and value.size <= MAX_CELLS else value


def may_be_path(text: str, option: str) -> bool:
    """Whether an option's `text` is a path if something has that name. A word such as "train" is none."""
    has_marks = len(text) > 1 and any(mark in text for mark in (".", "/", os.sep))  # one alone may be a separator
    return has_marks or bool(text and _NAMES_A_PATH.search(option))


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))


def _absolute(path: PathLike) -> Path:
    """A link keeps its own name, whose suffix says what the file holds."""
    whole = Path(os.path.expanduser(path)).absolute()
    return real_path(whole.parent) / whole.name
