"""Scores that take long to measure. Each finished part is kept in results/scores/, and `--resume` reuses those."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bed_envs.support.files import write_atomically
from bed_eval.statistics import Estimate, estimate
from bed_eval.tables import with_error, with_interval
from results import page

FOLDER = page.ROOT / "results" / "scores"

Scores = dict[str, Any]  # a list with a score for each test problem, by name, and any notes


def stored(name: str, measure: Callable[[], Scores] | None = None) -> Scores:
    """The scores of that name. Given `measure`, they are measured again, unless `--resume` finds them."""
    path = FOLDER / f"{name}.json"
    if measure is not None and not (page.RESUME and path.exists()):
        write_atomically(path, json.dumps(measure(), separators=(",", ":")))
    return json.loads(path.read_text())


def mean_of(scores: Any) -> str:
    """The mean of a list of scores, and its standard error."""
    return with_error(estimate(np.array(scores)))


def to_its_error(score: Estimate) -> str:
    """A mean and its standard error, with as many decimals as that error needs, and at least three."""
    digits = max(math.ceil(-math.log10(score.se)), 3)
    return f"{score.mean:.{digits}f} ± {score.se:.{digits}f}"


def paired_difference(scores: Any, other: Any) -> str:
    """The mean of `scores` less `other` on the problems that both played, and its 95% interval."""
    count = min(len(scores), len(other))
    return with_interval(estimate(np.array(scores[:count]) - other[:count]))
