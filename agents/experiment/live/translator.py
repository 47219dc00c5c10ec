"""Between a user's designs, results and decisions, and the tensors of one problem."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bed_agents.experiment.live.lookup import NEAR, ROUNDING, ByLabel, ByNumbers
from bed_envs.core.course import Course
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.model import Draws
from bed_envs.core.protocols import Predictor, pays
from bed_envs.core.state import Belief, State
from bed_envs.core.task import Task
from bed_envs.core.utility import EXCLUDED, Utility
from bed_envs.core.vocabulary import Speaks, Unknowns, Vocabulary, column_names
from bed_envs.data.tables import plain
from bed_envs.data.words import NO, YES
from bed_envs.support.errors import BedError, unknown
from bed_envs.support.numbers import as_typed, in_order, written
from bed_envs.utilities.parameters import Choice
from bed_envs.utilities.ranking import BestPoint

_ANSWERS = dict.fromkeys(YES, 1) | dict.fromkeys(NO, 0)


class Translator:
    """Applies a task's `Vocabulary`. Whatever lies outside the task is a `BedError`.

    Attributes:
        design_columns: a name for each number of a design, or one for its label.
        result_columns: a name for each number of a result.
        rule: the predictor of an agent that decides by a rule of its own, such as 3+3, or None.
    """

    rule: Predictor | None = None

    def __init__(self, task: Task) -> None:
        self.task, layout = task, task.layout
        self.words = words = task.vocabulary() if isinstance(task, Speaks) else Vocabulary()
        self.rows: list[Any] = list(range(layout.n_candidates) if words.rows is None else words.rows)
        self.has_labels = any(isinstance(row, str) for row in self.rows)
        ends = np.tile([-1.0, 1.0], (layout.design_dim, 1)) if words.bounds is None else as_typed(words.bounds).numpy()
        self.low, self.high = ends.T
        width = np.size(self.rows[0]) if self.rows else layout.design_dim
        self.design_columns = column_names(words.design, "design", width)
        self.result_columns = column_names(words.result, "result", int(np.prod(layout.result_shape)))
        self._by_name = (
            ByLabel(self.rows) if self.has_labels else ByNumbers(np.array(self.rows, float).reshape(-1, width))
        )
        self._by_alias = {plain(heading): ByLabel(labels) for heading, labels in words.aliases.items()}

    def design(self, action: Tensor) -> Any:
        """A row `()` or a point `(D,)` as a label, a number, or several: by name if the task has names for them."""
        values = self.rows[int(action)] if self.rows else self._point(action).tolist()
        if len(self.design_columns) == 1:
            return np.ravel(values)[0].item()
        return dict(zip(self.design_columns, values, strict=True)) if self.words.design else list(values)

    def action(self, design: Any, used: Collection[int] = ()) -> Tensor:
        """The inverse of `design`. Unless rows can be repeated, those `used` are closed.

        A point is `(2 D,)` in float64: the nearest action, then the design as told, or NaN if the action gives that.
        """
        if self.rows:
            rows = self.rows_like(design)
            free = [row for row in rows if self.task.layout.repeats or row not in used]
            if not free:
                raise BedError(
                    f"the design {design!r} has its result already, and can't be run twice. Correct that row."
                )
            return torch.tensor(free[0])
        values = _numbers("design", design, self.design_columns)
        inside, span = values.clip(self.low, self.high), self.high - self.low
        for place in np.flatnonzero(abs(values - inside) > np.minimum(ROUNDING * abs(inside), NEAR * span)):
            name, ends = self.design_columns[place], f"{written(self.low[place])} to {written(self.high[place])}"
            raise BedError(f"{name} = {written(values[place])} is outside the task's bounds, {ends}.")
        action = torch.tensor(2 * (inside - self.low) / span - 1, dtype=torch.float32).clamp(-1, 1)
        told = np.full_like(inside, np.nan) if np.array_equal(self._point(action), inside) else inside
        return torch.cat([action, torch.tensor(told)])

    def result(self, action: Tensor, result: Any) -> tuple[Any, Tensor]:
        """The `result` of `action` as plain Python, and as a `State` holds it."""
        dtype = torch.float64 if self.words.exact else torch.float32
        if self.words.measure:
            result = np.asarray(result).tolist()
            if result is None or isinstance(result, list):
                raise BedError(f"the result must be one value, not {result!r}.")
            return result, torch.tensor(self.words.measure(int(action) if self.rows else -1, result), dtype=dtype)
        values, outcomes = _numbers("result", result, self.result_columns), self.words.outcomes
        if not (abs(values) <= MAX_MAGNITUDE).all():
            raise BedError(f"the result {result!r} is not a finite number up to 1e15.")
        if outcomes is not None and not np.isin(values, outcomes).all():
            raise BedError(f"the result {result!r} is impossible. It must be {' or '.join(map(str, outcomes))}.")
        values = values.reshape(self.task.layout.result_shape)
        return values.tolist(), torch.tensor(values, dtype=dtype)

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

    def adopt_rule(self, predictor: Predictor | None) -> None:
        """Decide as an agent with this `predictor` does, if that is a rule. A network only imitates the posterior."""
        is_own = predictor is not None and predictor is not self.task.predictor
        if is_own and pays(self.task.utility) and not hasattr(predictor, "network"):
            self.rule = predictor

    def standing(self, course: Course) -> tuple[Any, float]:
        """The decision in the user's words, and its expected utility; or None and NaN if too little is measured."""
        decision, expected = course.decision, course.expected_utility
        if self.rule is not None:
            decision, expected = _decision_by(self.rule, course)
        utility = float(expected)
        if utility < EXCLUDED / 2:
            return None, math.nan
        if type(self.task.utility).decide is BestPoint.decide and self.words.bounds is not None:
            return self._best_as_told(course.state)
        if self.words.decision:
            return self.words.decision(decision[0]), utility
        return self.task.report(decision)[0].tolist(), utility

    def unknowns(self, course: Course) -> Unknowns:
        """What the study learns about."""
        state, belief = course.state, course.belief
        if self.words.unknowns:
            return self.words.unknowns(state, belief)
        mean, sd = belief.mean[0, :, None], belief.var[0, :, None].sqrt()
        names = [f"target[{place}]" for place in range(len(mean))]
        return Unknowns.of_quantiles(names, lambda levels: mean + sd * torch.special.ndtri(levels).to(mean))

    def _best_as_told(self, state: State) -> tuple[list[float], float]:
        """The point of the box with the best result, and that result, with all their digits."""
        x, y = state.exact_history()
        best, slot = y[0].masked_fill(~state.history_mask[0], -math.inf).max(0)
        return self._point(x[0, slot]).tolist(), float(best)

    def _point(self, action: Tensor) -> np.ndarray:
        """The design `(D,)` for a point of the box, as an agent or `action` gives it."""
        nearest, told = np.split(action.double().numpy(), [len(self.low)])
        if told.size and not np.isnan(told).any():
            return told
        share = (nearest + 1) / 2
        return self.low * (1 - share) + self.high * share

    def rows_like(self, design: Any) -> list[int]:
        """The rows that a design names. One that comes under the heading of an alias is sought there alone."""
        named = dict(design.items()) if isinstance(design, Mapping | pd.Series) else None
        heading = plain(next(iter(named))) if named and len(named) == 1 else None
        if named and heading in self._by_alias:
            rows = self._by_alias[heading].rows(*named.values())
        elif isinstance(self._by_name, ByLabel):
            label = design if named is None else named.get(self.design_columns[0])
            rows = self._by_name.rows(label) or self._rows_of_alias(label)
        elif isinstance(design, str) and (rows := self._rows_of_alias(design)) and not design.isdecimal():
            return rows
        else:
            rows = self._by_name.rows(_numbers("design", design, self.design_columns))
        if not rows:
            raise BedError("the design is outside the task. " + unknown("design", design, self.rows[:1000]))
        return rows

    def _rows_of_alias(self, label: Any) -> list[int]:
        return next(filter(None, (lookup.rows(label) for lookup in self._by_alias.values())), [])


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


def _decision_by(rule: Predictor, course: Course) -> tuple[Tensor, Tensor]:
    """The decision that a `rule` makes, and what the study's own posterior expects it to earn."""
    utility, belief = course.task.utility, course.belief
    theirs = utility.believe(course.state, rule)
    chosen = _payoffs(utility, theirs).argmax(1, keepdim=True)
    return utility.decide(course.state, theirs)[0], _payoffs(utility, belief).gather(1, chosen)


def _payoffs(utility: Utility, belief: Belief) -> Tensor:
    """Each decision's expected payoff, `(B, K)`."""
    return (
        utility.expected_payoffs(belief) if isinstance(utility, Choice) and isinstance(belief, Draws) else belief.mean
    )


def _numbers(what: str, given: Any, columns: Sequence[str]) -> np.ndarray:
    """A number for each of `columns`, which are `given` in order or by name. Yes is 1 and no is 0."""
    if given is None:
        raise BedError(f"the {what} is None. Tell only what was run, once it has its result.")
    if isinstance(given, pd.DataFrame) and len(given) == 1:
        given = {name: cells.iloc[0] for name, cells in given.items()}
    elif set(fields := getattr(given, "_fields", ())) & set(columns):  # a named tuple, as from itertuples
        given = {name: cell for name, cell in zip(fields, given, strict=True) if name != "Index"}
    if isinstance(given, Mapping | pd.Series | pd.DataFrame):
        given = in_order(f"the {what}", {str(name): cell for name, cell in given.items()}, columns)
    try:
        cells = np.array(given.tolist() if isinstance(given, Tensor) else given, object).ravel()
        values = np.array([_ANSWERS.get(plain(cell), cell) for cell in cells], float)
    except (TypeError, ValueError) as error:
        raise BedError(f"the {what} {given!r} is not a number, or a list of them.") from error
    if len(values) != len(columns):
        raise BedError(f"the {what} {given!r} has the length {len(values)}, and must have the length {len(columns)}.")
    if not np.isfinite(values).all():
        raise BedError(f"the {what} {given!r} is not a finite number.")
    return values
