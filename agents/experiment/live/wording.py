"""A live study's answer in sentences, for the terminal and the report."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bed_agents.core.agent import Unsupported
from bed_agents.experiment.live.adviser import is_over
from bed_agents.experiment.output.wording import counted
from bed_envs.support.numbers import written

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_LISTED = 20  # items of a list, at most
_TYPED = 13  # characters; a longer number was computed


def shown(value: Any) -> str:
    """A design, a result or a decision, with numbers as they were typed, or else to six digits."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name} = {shown(part)}" for name, part in value.items())
    if isinstance(value, list | tuple):
        return ", ".join([*map(shown, value[:_LISTED]), *["..."] * (len(value) > _LISTED)]) or "none"
    if isinstance(value, float):
        return written(value) if len(repr(value)) <= _TYPED else written(value, 6)
    return "none" if value is None else str(value)


def as_cell(value: Any) -> str:
    """A part of a design for the log, with all its digits, so that it gives the same point again."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def by_column(design: Any, columns: Sequence[str]) -> dict[str, Any]:
    """What `Live.ask` gave, under these names."""
    parts = list(design.values()) if isinstance(design, Mapping) else design if isinstance(design, list) else [design]
    return dict(zip(columns, parts, strict=True))


def worth_of(live: "Live") -> float | None:
    """What going on is worth; or None if the task has no price, or no agent can tell."""
    with suppress(Unsupported):
        return live.worth() if live.task.layout.can_stop else None
    return None


def answer(live: "Live", columns: Sequence[str]) -> list[str]:
    """The next design, under the names `columns`; the decision; and whether going on is worth its price."""
    design, verdict = live.ask(), live.decide()
    results = counted(sum(step.number is not None for step in live.progress.steps), "result")
    utility = f"Expected utility: {written(verdict.expected_utility, 4)}."
    if math.isnan(verdict.expected_utility):
        standing = f"There is no decision after {results}."
    elif verdict.decision is None:
        standing = f"After {results}. {utility}"
    else:
        standing = f"Decision after {results}: {shown(verdict.decision)}. {utility}"
    if design is None:
        over = "the horizon, the budget or the rule leaves nothing to run"
        return [f"Stop: {over if is_over(live.task, live.state) else 'going on is not worth its price'}.", standing]
    lines = [f"Next: {shown(by_column(design, columns))}", standing]
    if live.progress.unasked:
        lines.append(f"These cost nothing, and come first: {shown(live.progress.unasked)}.")
    elif (worth := worth_of(live)) is not None and worth > 0:
        gain = written(worth, 3) + (f" ± {written(error, 1)}" if (error := live.worth_se()) else "")
        lines.append(f"Going on is worth its price: it is expected to gain {gain} more than it costs.")
    elif worth is not None:
        lines.append("This agent goes on, but looking ahead finds no plan that is worth its price.")
    return lines
