"""Converting between a user's designs, results and decisions, and the tensors of one problem."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bed_agents.experiment.live.lookup import LabelIndex, NumberIndex, rounding_slack
from bed_envs.core.course import Course
from bed_envs.core.draws import Draws
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.protocols import Predictor, pays
from bed_envs.core.state import Belief, State
from bed_envs.core.task import Task
from bed_envs.core.utility import EXCLUDED, Utility
from bed_envs.core.vocabulary import Unknowns, column_names, vocabulary_of
from bed_envs.data.tables import plain
from bed_envs.data.words import NO, YES
from bed_envs.support.errors import BedError, unknown_name_message
from bed_envs.support.numbers import as_typed, format_number, in_order
from bed_envs.utilities.parameters import Choice
from bed_envs.utilities.ranking import BestPoint

_YES_AND_NO = dict.fromkeys(YES, 1) | dict.fromkeys(NO, 0)
_MAX_SUGGESTED = 1000  # designs among which an error looks for a likely spelling


class Codec:
    """Encodes what a user tells, and decodes what a task answers, by the task's `Vocabulary`.

    A design or a result that lies outside the task raises `BedError`.

    Attributes:
        rows: what each row of the pool is called; empty for a box.
        has_labels: whether those names are text.
        low, high: the ends `(D,)` of a box, in the user's units.
        design_columns: a name for each number of a design, or one for its label.
        covariate_columns: a name for each of a subject's covariates; none if the task has no subjects.
        result_columns: a name for each number of a result.
        decision_rule: the predictor of an agent that decides by a rule of its own, such as 3+3, or None.
    """

    decision_rule: Predictor | None = None

    def __init__(self, task: Task) -> None:
        layout, vocabulary = task.layout, vocabulary_of(task)
        self.task, self.vocabulary = task, vocabulary
        self.rows: list[Any] = list(range(layout.n_candidates) if vocabulary.rows is None else vocabulary.rows)
        self.has_labels = any(isinstance(row, str) for row in self.rows)
        bounds = vocabulary.bounds
        ends = np.tile([-1.0, 1.0], (layout.design_dim, 1)) if bounds is None else as_typed(bounds).numpy()
        self.low, self.high = ends.T
        width = np.size(self.rows[0]) if self.rows else layout.design_dim
        self.design_columns = column_names(vocabulary.design, "design", width)
        self.covariate_columns = column_names(vocabulary.covariates, "covariate", layout.covariate_dim)
        self.result_columns = column_names(vocabulary.result, "result", int(np.prod(layout.result_shape)))
        self._index = LabelIndex(self.rows) if self.has_labels else NumberIndex(self.rows, width)
        self._alias_indexes = {plain(heading): LabelIndex(labels) for heading, labels in vocabulary.aliases.items()}

    def use_agents_rule(self, predictor: Predictor | None) -> None:
        """Decide as an agent with this `predictor` does, if that is a rule. A network only imitates the posterior."""
        is_agents_own = predictor is not None and predictor is not self.task.predictor
        if is_agents_own and pays(self.task.utility) and not hasattr(predictor, "network"):
            self.decision_rule = predictor

    def is_alias(self, heading: str) -> bool:
        """Whether the task's own table has other names for its rows under this heading, such as "item_id"."""
        return plain(heading) in self._alias_indexes

    def find_rows(self, design: Any) -> list[int]:
        """The rows of the pool that a design names. One given under the heading of an alias is sought there alone."""
        named = dict(design.items()) if isinstance(design, Mapping | pd.Series) else None
        heading = plain(next(iter(named))) if named and len(named) == 1 else None
        if named and heading in self._alias_indexes:
            (design,) = named.values()
            rows = self._alias_indexes[heading].rows(design)
        elif isinstance(self._index, LabelIndex):
            label = design if named is None else named.get(self.design_columns[0])
            rows = self._index.rows(label) or self._rows_by_any_alias(label)
        else:
            is_word = isinstance(design, str) and not design.isdecimal()
            rows = self._rows_by_any_alias(design) if is_word else []
            rows = rows or self._index.rows(as_numbers("design", design, self.design_columns))
        if not rows:
            raise BedError(
                "the design is outside the task. " + unknown_name_message("design", design, self.rows[:_MAX_SUGGESTED])
            )
        return rows

    def encode_design(self, design: Any, used: Collection[int] = ()) -> Tensor:
        """A user's design as an action: a row `()` of the pool that is not `used` up, or a point of the box.

        A point is `(2 D,)` in float64: the nearest action, then the design as told, or NaN if the action gives that.
        """
        if not self.rows:
            return self._encode_point(design)
        rows = [row for row in self.find_rows(design) if self.task.layout.repeats or row not in used]
        if not rows:
            raise BedError(f"the design {design!r} has its result already, and can't be run twice. Correct that row.")
        return torch.tensor(rows[0])

    def decode_design(self, action: Tensor) -> Any:
        """An action as a label, a number, or several numbers, which are by name if the task has names for them."""
        values = self.rows[int(action)] if self.rows else self._decode_point(action).tolist()
        if len(self.design_columns) == 1:
            return np.ravel(values)[0].item()
        return dict(zip(self.design_columns, values, strict=True)) if self.vocabulary.design else list(values)

    def encode_result(self, action: Tensor, result: Any) -> tuple[Any, Tensor]:
        """The `result` of `action` as plain Python, and as a `State` holds it."""
        measure, possible = self.vocabulary.measure, self.vocabulary.outcomes
        dtype = torch.float64 if self.vocabulary.exact else torch.float32
        if measure:
            result = np.asarray(result).tolist()
            if result is None or isinstance(result, list):
                raise BedError(f"the result must be one value, not {result!r}.")
            return result, torch.tensor(measure(int(action) if self.rows else -1, result), dtype=dtype)
        values = as_numbers("result", result, self.result_columns)
        if not (abs(values) <= MAX_MAGNITUDE).all():
            raise BedError(f"the result {result!r} is not a finite number up to 1e15.")
        if possible is not None and not np.isin(values, possible).all():
            raise BedError(f"the result {result!r} is impossible. It must be {' or '.join(map(str, possible))}.")
        values = values.reshape(self.task.layout.result_shape)
        return values.tolist(), torch.tensor(values, dtype=dtype)

    def checked_known(self, known: Mapping[Any, Any]) -> dict[Any, Any]:
        """The results that are known before the study, checked, and in the task's own spelling."""
        if known and self.vocabulary.start is None:
            raise BedError(f"{self.task.env_id} takes nothing as known beforehand. Tell earlier results like others.")
        free = list(self.vocabulary.free)
        checked, used = {}, set[int]()
        for name, value in known.items():
            try:
                action = self.encode_design(name, used)
                design = self.decode_design(action)
                if free and design not in free:
                    raise BedError(f"it is not free, as {free} are. Tell it like any other result.")
                checked[design], _ = self.encode_result(action, value)
                used.add(int(action))
            except BedError as error:
                raise BedError(f"What is known of {name!r}: {error}") from error
        return checked

    def decode_decision(self, course: Course) -> tuple[Any, float]:
        """The decision in the user's terms, and its expected utility; or None and NaN if too little is measured."""
        decision, expected = course.decision, course.expected_utility
        if self.decision_rule is not None:
            decision, expected = _decide_by(self.decision_rule, course)
        utility = float(expected)
        if utility < EXCLUDED / 2:
            return None, math.nan
        if type(self.task.utility).decide is BestPoint.decide and self.vocabulary.bounds is not None:
            return self._best_point_as_told(course.state)
        if self.vocabulary.decision:
            return self.vocabulary.decision(decision[0]), utility
        return self.task.report(decision)[0].tolist(), utility

    def decode_belief(self, course: Course) -> Unknowns:
        """The posterior of each quantity that the study learns about: the task's own, or else the belief's targets."""
        state, belief = course.state, course.belief
        if self.vocabulary.unknowns:
            return self.vocabulary.unknowns(state, belief)
        mean, sd = belief.mean[0, :, None], belief.var[0, :, None].sqrt()
        names = [f"target[{index}]" for index in range(len(mean))]
        return Unknowns.of_quantiles(names, lambda levels: mean + sd * torch.special.ndtri(levels).to(mean))

    def _rows_by_any_alias(self, label: Any) -> list[int]:
        return next(filter(None, (index.rows(label) for index in self._alias_indexes.values())), [])

    def _encode_point(self, design: Any) -> Tensor:
        values = as_numbers("design", design, self.design_columns)
        inside, span = values.clip(self.low, self.high), self.high - self.low
        is_outside = abs(values - inside) > rounding_slack(inside, span)
        if is_outside.any():
            axis = int(is_outside.argmax())
            name, ends = (
                self.design_columns[axis],
                f"{format_number(self.low[axis])} to {format_number(self.high[axis])}",
            )
            raise BedError(f"{name} = {format_number(values[axis])} is outside the task's bounds, {ends}.")
        action = torch.tensor(2 * (inside - self.low) / span - 1, dtype=torch.float32).clamp(-1, 1)
        as_told = np.full_like(inside, np.nan) if np.array_equal(self._decode_point(action), inside) else inside
        return torch.cat([action, torch.tensor(as_told)])

    def _decode_point(self, action: Tensor) -> np.ndarray:
        """The design `(D,)` for a point of the box: an agent's `(D,)`, or one `(2 D,)` from `encode_design`."""
        nearest, as_told = np.split(action.double().numpy(), [len(self.low)])
        if as_told.size and not np.isnan(as_told).any():
            return as_told
        share = (nearest + 1) / 2
        return self.low * (1 - share) + self.high * share

    def _best_point_as_told(self, state: State) -> tuple[list[float], float]:
        """The point of the box with the best result, and that result, with all their digits."""
        x, y = state.exact_history()
        best, slot = y[0].masked_fill(~state.history_mask[0], -math.inf).max(0)
        return self._decode_point(x[0, slot]).tolist(), float(best)


def _decide_by(rule: Predictor, course: Course) -> tuple[Tensor, Tensor]:
    """The decision that a `rule` makes, and its expected utility under the study's own posterior."""
    utility = course.task.utility
    rules_belief = utility.believe(course.state, rule)
    chosen = _expected_payoffs(utility, rules_belief).argmax(1, keepdim=True)
    decision, _ = utility.decide(course.state, rules_belief)
    return decision, _expected_payoffs(utility, course.belief).gather(1, chosen)


def _expected_payoffs(utility: Utility, belief: Belief) -> Tensor:
    """Each of K decisions' expected payoff, `(B, K)`."""
    if isinstance(utility, Choice) and isinstance(belief, Draws):
        return utility.expected_payoffs(belief)
    return belief.mean


def as_numbers(what: str, given: Any, columns: Sequence[str]) -> np.ndarray:
    """A finite number for each of `columns`, which are `given` in order or by name. Yes is 1 and no is 0."""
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
        values = np.array([_YES_AND_NO.get(plain(cell), cell) for cell in cells], float)
    except (TypeError, ValueError) as error:
        advice = " If it is missing, leave it blank: the design then stays pending." * (what == "result")
        raise BedError(f"the {what} {given!r} is not a number, or a list of them.{advice}") from error
    if len(values) != len(columns):
        raise BedError(f"the {what} {given!r} has the length {len(values)}, and must have the length {len(columns)}.")
    if not np.isfinite(values).all():
        raise BedError(f"the {what} {given!r} is not a finite number.")
    return values
