"""Choosing points of a space: evenly while nothing is known, and then where a score is highest."""

import math
from collections.abc import Callable

import numpy as np
import torch

from bed_envs.data.space.factors import Levels, Single
from bed_envs.data.space.space import Fixed, Space, distinct

Judge = Callable[[np.ndarray], np.ndarray]  # points (n, W) to a verdict or a score for each
_TRIES = 128  # points among which each run of a first plan is chosen
_ROOM, _CROWDING = 0.2, 4.0  # the distance that a run keeps to itself, and the power of the penalty inside it
_REACHES = (0.3, 0.15, 0.07, 0.03, 0.01)
_PARENTS, _CHILDREN, _KEPT = 6, 192, 512


def plan_size(space: Space) -> int:
    """The runs of a first plan: two more than there are columns, and six at least, in whole rounds of the levels."""
    levels = max((column.count for column in space.columns if isinstance(column, Levels)), default=1)
    return math.ceil(max(len(space.columns) + 2, 6) / levels) * levels


def even_point(
    space: Space, taken: np.ndarray, size: int, allowed: Judge, rng: np.random.Generator, fixed: Fixed
) -> np.ndarray | None:
    """The next point `(W,)` of a plan of `size` runs that has `taken (n, W)`, or None if `allowed` leaves none.

    It takes each factor's least used level, or the least used of `size` parts of its range, so the plan is a Latin
    hypercube as far as the rules allow. Of such points it is the farthest from those taken.
    """
    shares, counted = rng.random((_TRIES, len(space.columns))), []
    for place, column in enumerate(space.columns):
        if column in space.factors:  # a mixture's parts are spread by distance alone
            parts = int(column.count if isinstance(column, Levels) else min(column.count, size))
            uses = np.bincount(_part(column, taken[:, place], parts), minlength=parts)
            least = rng.choice(np.flatnonzero(uses == uses.min()), _TRIES)
            shares[:, place] = (least + shares[:, place]) / parts
            counted.append((place, column, uses))
    points = np.vstack([space.draw(shares, fixed), space.sample(8 * _TRIES, rng, fixed)])
    points = points[allowed(points)]
    if not len(points):
        return None
    overuse = np.zeros(len(points))
    for place, column, uses in counted:
        weight = len(counted) if isinstance(column, Levels) else 1
        overuse += weight * uses[_part(column, points[:, place], len(uses))]
    return points[np.lexsort((-_distances(space, points, taken), overuse))[0]]


def crowding(space: Space, points: np.ndarray, under_way: np.ndarray) -> np.ndarray:
    """What the log score of each of `points (n, W)` loses for lying near a run that is `under_way (m, W)`.

    A model expects a gain from noise alone, and so would fill a plate with what are replicates in all but name.
    """
    return -_CROWDING * np.log((_distances(space, points, under_way) / _ROOM).clip(1e-9, 1))


def climb(
    space: Space, score: Judge, starts: np.ndarray, rng: np.random.Generator, fixed: Fixed, rough: bool
) -> tuple[np.ndarray | None, np.ndarray]:
    """The best point `(W,)` that ever shorter random moves from the best of `starts` find; None if all score -inf.

    Also returns the starts that are worth trying for the next run of the batch. A `rough` climb makes fewer moves.
    """
    points, scores = starts, score(starts)
    promising = starts[np.argsort(-scores, kind="stable")[:_KEPT]]
    for reach in _REACHES[1:3] if rough else _REACHES:
        parents = points[np.argsort(-scores, kind="stable")[:_PARENTS]]
        children = distinct(space.near(np.resize(parents, (_CHILDREN, parents.shape[1])), reach, rng, fixed))
        if len(children):
            points, scores = np.vstack([points, children]), np.concatenate([scores, score(children)])
    return points[scores.argmax()] if np.isfinite(scores.max()) else None, promising


def _distances(space: Space, points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each point to the nearest of `others`, where a factor's whole range is 1."""
    first, second = (torch.tensor(space.encode(each)).double() for each in (points, others))
    return torch.cdist(first, second).numpy().min(1, initial=math.inf)


def _part(column: Single, values: np.ndarray, parts: int) -> np.ndarray:
    return (column.share(values) * parts).astype(int).clip(0, parts - 1)
