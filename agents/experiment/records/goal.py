"""What a campaign is after: an outcome, perhaps weighed with others, within limits."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bed_envs.data.tables import Table, plain
from bed_envs.support.errors import BedError, check_number

_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*%?)\s*"
PERCENT_NAME = re.compile(r"%|per ?cent|(?<![a-z])pct(?![a-z])", re.IGNORECASE)
_STRICT = 1e-14  # how far a strict limit lies inside its number
_SIGN = "(<=|>=|<|>)"
_LIMIT = re.compile(rf"(?:{_NUMBER}{_SIGN})?(.+?)(?:{_SIGN}{_NUMBER})?", re.DOTALL)


@dataclass(frozen=True)
class Limit:
    """A column must lie from `low` to `high`."""

    column: str
    low: float = -math.inf
    high: float = math.inf

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Whether each value is within the limit."""
        return (self.low <= values) & (values <= self.high)

    def __str__(self) -> str:
        ends = [("at least", self.low), ("at most", self.high)]
        return f"{self.column} " + " and ".join(f"{words} {end + 0:.12g}" for words, end in ends if math.isfinite(end))


def parse_limits(texts: Iterable[str], read: Callable[[str, str], float] | None = None) -> list[Limit]:
    """One limit for each column, from texts such as "diameter<=120", "yield>50%" or "6.5<=pH<=7.5".

    `read` takes a column's name and a number as it was typed, and gives that number in the column's units.
    """
    limits: dict[str, Limit] = {}
    for text in texts:
        found = _LIMIT.fullmatch(str(text).replace("≤", "<=").replace("≥", ">="))
        if not found or not (found[2] or found[4]):
            raise BedError(f'Can\'t read the limit {text!r}. Write it as "diameter<=120" or "6.5<=pH<=7.5".')
        before = limits.get(plain(found[3]), Limit(found[3].strip()))
        low, high = before.low, before.high
        for number, sign, lower in ((found[1], found[2], "<"), (found[5], found[4], ">")):
            if sign:
                value = read(before.column, number.strip()) if read else float(number.rstrip("% "))
                bound, is_lower = check_number(f"The limit in {text!r}", value), sign[0] == lower
                if "=" not in sign:
                    bound += (1 if is_lower else -1) * (_STRICT * abs(bound) or _STRICT)
                low, high = (max(low, bound), high) if is_lower else (low, min(high, bound))
        if low >= high:
            raise BedError(f"The limits on {before.column!r} contradict each other: they leave no range of values.")
        limits[plain(found[3])] = Limit(before.column, low, high)
    return list(limits.values())


def as_shown(table: Table, column: str, typed: str) -> float:
    """The value in a column's cells that a limit's number stands for. 5% is 5 or 0.05, as the column holds it."""
    name, number, in_percent = table.find(column), float(typed.rstrip("% ")), typed.endswith("%")
    field, share = table.fields[name], float(f"{number / 100:.15g}")
    sizes = abs(field.values[np.isfinite(field.values)])
    if field.percent == 1:
        if in_percent or abs(number) > sizes.max(initial=1):
            return share
    elif not in_percent or field.percent or PERCENT_NAME.search(name) or not 0 < sizes.max(initial=0) <= 1:
        return number
    near = {each for each in (number, share) if sizes.min(initial=1) / 2 <= abs(each) <= 2 * sizes.max(initial=0)}
    if len(near) != 1 and number:
        choices = f"{number:g}% or {100 * number:g}%" if field.percent else f"{share:g} or {number:g}"
        raise BedError(f"The limit of {typed} on {name!r} could be read in two ways. Write it as {choices}.")
    return min(near, default=0.0)


@dataclass(frozen=True)
class Goal:
    """The score is the outcome plus each weighed column times its weight. A run outside the limits is worth nothing.

    `weights` and `limits` are on outcomes, which are predicted until they are measured. `offsets` and `screens` are
    the same on conditions, which are known before a run.
    """

    outcome: str
    minimize: bool = False
    weights: Mapping[str, float] = field(default_factory=dict)
    limits: list[Limit] = field(default_factory=list)
    screens: list[Limit] = field(default_factory=list)
    offsets: Mapping[str, float] = field(default_factory=dict)

    @property
    def terms(self) -> dict[str, float]:
        """The score's outcomes and their weights."""
        return {self.outcome: 1.0, **self.weights}

    @property
    def columns(self) -> list[str]:
        """Every outcome that matters, the main one first."""
        return list(dict.fromkeys([*self.terms, *(limit.column for limit in self.limits)]))

    @property
    def conditions(self) -> list[str]:
        """Every condition that matters."""
        return [*self.offsets, *(screen.column for screen in self.screens)]

    @property
    def label(self) -> str:
        """The score in words."""
        weighed = {**self.weights, **self.offsets}
        others = (f"{'-' if weight < 0 else '+'} {abs(weight):g} {name}" for name, weight in weighed.items())
        return " ".join([self.outcome, *others])
