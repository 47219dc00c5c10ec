"""Between a user's designs, results and decisions, and the tensors of one problem."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bed_envs.core.course import Course
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.task import Task
from bed_envs.core.utility import EXCLUDED
from bed_envs.core.vocabulary import Speaks, Unknowns, Vocabulary
from bed_envs.data.tables import plain
from bed_envs.support.errors import BedError, unknown

_ANSWERS = {"yes": 1, "true": 1, "no": 0, "false": 0}
_ROUNDING = 1e-5  # a design that was copied to six digits is still that design


class Translator:
    """Applies a task's `Vocabulary`. Whatever lies outside the task is a `BedError`.

    Attributes:
        design_columns: a name for each number of a design, or one for its label.
        result_columns: a name for each number of a result.
    """

    def __init__(self, task: Task) -> None:
        self.task, layout = task, task.layout
        self.words = words = task.vocabulary() if isinstance(task, Speaks) else Vocabulary()
        self.rows: list[Any] = list(range(layout.n_candidates) if words.rows is None else words.rows)
        self.has_labels = any(isinstance(row, str) for row in self.rows)
        ends = np.tile([-1, 1], (layout.design_dim, 1)) if words.bounds is None else words.bounds.numpy(force=True)
        self.low, self.high = ends.astype(str).astype(float).T  # through text, float32's 0.1 is the user's 0.1
        self.design_columns = _names(words.design, "design", np.size(self.rows[0]) if self.rows else layout.design_dim)
        self.result_columns = _names(words.result, "result", int(np.prod(layout.result_shape)))
        self._table = None if self.has_labels else np.array(self.rows, float).reshape(-1, len(self.design_columns))

    def design(self, action: Tensor) -> Any:
        """A row `()` or a point `(D,)` as a label, a number, or several: by name if the task has names for them."""
        if self.rows:
            values = self.rows[int(action)]
        else:
            share = (action.double().numpy() + 1) / 2
            values = (self.low * (1 - share) + self.high * share).tolist()
        if len(self.design_columns) == 1:
            return np.ravel(values)[0].item()
        return dict(zip(self.design_columns, values, strict=True)) if self.words.design else list(values)

    def action(self, design: Any, used: Sequence[int] = ()) -> Tensor:
        """The inverse of `design`. Unless rows can be repeated, those `used` are closed."""
        if self.rows:
            rows = self._rows_like(design)
            free = [row for row in rows if self.task.layout.repeats or row not in used]
            if not free:
                raise BedError(
                    f"the design {design!r} has its result already, and can't be run twice. Correct that row."
                )
            return torch.tensor(free[0])
        values = _numbers("design", design, self.design_columns)
        slack = _ROUNDING * np.maximum(abs(self.low), abs(self.high))
        for place in np.flatnonzero((values < self.low - slack) | (values > self.high + slack)):
            name, ends = self.design_columns[place], f"{self.low[place]:g} to {self.high[place]:g}"
            raise BedError(f"{name} = {values[place]:g} is outside the task's bounds, {ends}.")
        return torch.tensor(2 * (values - self.low) / (self.high - self.low) - 1, dtype=torch.float32).clamp(-1, 1)

    def result(self, action: Tensor, result: Any) -> tuple[Any, Tensor]:
        """The `result` of `action` as plain Python, and as a `State` holds it."""
        if self.words.measure:
            result = np.asarray(result).tolist()
            if result is None or isinstance(result, list):
                raise BedError(f"the result must be one value, not {result!r}.")
            return result, torch.tensor(float(self.words.measure(int(action) if self.rows else -1, result)))
        values, outcomes = _numbers("result", result, self.result_columns), self.words.outcomes
        if outcomes is not None and not np.isin(values, outcomes).all():
            raise BedError(f"the result {result!r} is impossible. It must be {' or '.join(map(str, outcomes))}.")
        values = values.reshape(self.task.layout.result_shape)
        return values.tolist(), torch.tensor(values, dtype=torch.float32)

    def known(self, known: Mapping[Any, Any]) -> dict[Any, Any]:
        """What is known before the study, checked, and in the task's own spelling."""
        if known and self.words.start is None:
            raise BedError(f"{self.task.env_id} takes nothing as known beforehand. Tell earlier results like others.")
        found, used = {}, list[int]()
        for name, value in known.items():
            try:
                action = self.action(name, used)
                if self.words.free and self.design(action) not in self.words.free:
                    raise BedError(f"it is not free, as {list(self.words.free)} are. Tell it like any other result.")
                found[self.design(action)] = self.result(action, value)[0]
                used.append(int(action))
            except BedError as error:
                raise BedError(f"What is known of {name!r}: {error}") from error
        return found

    def standing(self, course: Course) -> tuple[Any, float]:
        """The decision in the user's words, and its expected utility; or None and NaN if too little is measured."""
        utility = float(course.expected_utility)
        if utility < EXCLUDED / 2:
            return None, math.nan
        if self.words.decision:
            return self.words.decision(course.decision[0]), utility
        return self.task.report(course.decision)[0].tolist(), utility

    def unknowns(self, course: Course) -> Unknowns:
        """What the study learns about."""
        state, belief = course.state, course.belief
        if self.words.unknowns:
            return self.words.unknowns(state, belief)
        mean, sd = belief.mean[0, :, None], belief.var[0, :, None].sqrt()
        names = [f"target[{place}]" for place in range(len(mean))]
        return Unknowns.of_quantiles(names, lambda levels: mean + sd * torch.special.ndtri(levels).to(mean))

    def _rows_like(self, design: Any) -> list[int]:
        if self._table is None:
            label = design.get(self.design_columns[0]) if isinstance(design, Mapping) else design
            rows = [row for row, name in enumerate(self.rows) if str(name) == str(label)]
            rows = rows or [row for row, name in enumerate(self.rows) if plain(name) == plain(label)]
        else:
            gaps = abs(self._table - _numbers("design", design, self.design_columns))
            near, distance = (gaps <= _ROUNDING * abs(self._table)).all(1), gaps.sum(1)
            rows = np.flatnonzero(near & (distance == distance.min(where=near, initial=np.inf))).tolist()
        if not rows:
            raise BedError("the design is outside the task. " + unknown("design", design, self.rows[:1000]))
        return rows


def summary(unknowns: Unknowns, level: float) -> pd.DataFrame:
    """Each unknown's `mean` and `sd`, and the central interval from `low` to `high` that holds `level` of it."""
    shape = len(unknowns.names), unknowns.values.shape[1]
    values, weights = (part.double().cpu().expand(shape) for part in (unknowns.values, unknowns.weights))
    weights = weights / weights.sum(1, keepdim=True)
    mean = (weights * values).sum(1)
    variance = (weights * (values - mean[:, None]).square()).sum(1)
    ordered, order = values.sort(1)
    tails = torch.tensor([1 - level, 1 + level], dtype=torch.float64).div(2).repeat(len(values), 1)
    places = torch.searchsorted(weights.gather(1, order).cumsum(1), tails).clamp_max(shape[1] - 1)
    low, high = ordered.gather(1, places).T
    columns = {"mean": mean, "sd": variance.sqrt(), "low": low, "high": high}
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()}, index=list(unknowns.names))


def _names(given: Sequence[str], stem: str, count: int) -> list[str]:
    return list(given or ([stem] if count == 1 else [f"{stem}_{place + 1}" for place in range(count)]))


def _numbers(what: str, given: Any, columns: Sequence[str]) -> np.ndarray:
    """A number for each of `columns`, which are `given` in order or by name. Yes is 1 and no is 0."""
    if given is None:
        raise BedError(f"the {what} is None. Tell only what was run, once it has its result.")
    if isinstance(given, Mapping | pd.Series):
        if set(given.keys()) != set(columns):
            raise BedError(f"the {what} has the names {list(given.keys())}, and must have {list(columns)}.")
        given = [given[name] for name in columns]
    try:
        cells = np.array(given.tolist() if isinstance(given, Tensor) else given, object).ravel()
        values = np.array([_ANSWERS.get(plain(cell), cell) for cell in cells], float)
    except (TypeError, ValueError) as error:
        raise BedError(f"the {what} {given!r} is not a number, or a list of them.") from error
    if len(values) != len(columns):
        raise BedError(f"the {what} {given!r} has the length {len(values)}, and must have the length {len(columns)}.")
    if not (abs(values) <= MAX_MAGNITUDE).all():
        raise BedError(f"the {what} {given!r} is not a finite number up to 1e15.")
    return values
