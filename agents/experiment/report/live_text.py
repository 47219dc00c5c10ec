"""A `Live` study's answer in sentences, for the terminal and the page, and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from bed_agents.core.agent import Unsupported
from bed_agents.experiment.report.phrases import counted, estimate, note_lines, shown
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_MAX_UNKNOWNS = 20  # in the text
_MAX_OPTIONS = 20  # in the text and on the page
_ROUNDING = 1e-6  # of a worth: a smaller error is none


def as_text(live: "Live", columns: Sequence[str], notes: list[str]) -> str:
    """The `outlook`, the options, the posterior and the notes. `columns` name the parts of a design."""
    posterior = live.posterior()
    if len(posterior) > _MAX_UNKNOWNS:
        more = f"These are the {_MAX_UNKNOWNS} largest of {len(posterior):,} unknowns. --json lists them all."
        posterior, notes = posterior.nlargest(_MAX_UNKNOWNS, "mean"), [*notes, more]
    lines = outlook(live, columns)
    options, n_unlisted = leading_options(live)
    if n_unlisted:
        notes = [*notes, f"{n_unlisted:,} more options are not shown. --json lists them all."]
    for title, table in ("options", options), ("posterior", posterior):
        if len(table):
            text = table.to_string(float_format=partial(format_number, digits=4))
            lines += ["", f"The {title}, with 95% intervals:", text]
    return "\n".join(lines + note_lines(notes))


def as_json(live: "Live", columns: Sequence[str], notes: list[str]) -> str:
    """The next designs, the fields of the `Verdict`, the worth of going on, the two tables and the notes."""
    designs, verdict = next_designs(live, columns), asdict(live.decide())
    if math.isnan(verdict["expected_utility"]):
        verdict["expected_utility"] = None
    posterior, worth = live.posterior().rename(index=str).to_dict("index"), _worth(live)
    going_on = {"worth": worth, "worth_se": None if worth is None else live.worth_se()}
    table = _options(live)
    options = [{"name": name, **row} for name, row in zip(table.index.tolist(), table.to_dict("records"), strict=True)]
    tables = {"options": options, "posterior": posterior}
    return json.dumps({"next": designs, **verdict, **going_on, **tables, "notes": notes})


def leading_options(live: "Live") -> tuple[pd.DataFrame, int]:
    """The options to show, the best first, and how many more there are. None that the posterior's table repeats."""
    options = _options(live)
    if "chance_best" in options:
        options = options.sort_values("expected_utility", ascending=False, kind="stable")
    elif options.equals(live.posterior()):
        options = options[:0]
    return options[:_MAX_OPTIONS], max(len(options) - _MAX_OPTIONS, 0)


def value_of_going_on(live: "Live") -> list[str]:
    """A sentence on what the rest of the study is worth, with its error; none if no agent can tell."""
    if live.progress.now.is_over:
        return ["Nothing is left to run, so going on is worth 0."]
    with suppress(BedError):
        worth, error = live.worth(), live.worth_se()
        gain = f"{format_number(worth, 4)} ± 0 (no Monte Carlo error)"
        if error > _ROUNDING * abs(worth):
            gain = f"{estimate(worth, error)} (one Monte Carlo standard error)"
        net = ", net of its price" if live.task.layout.can_stop else ""
        return [f"Going on by the best plan that was found is expected to gain {gain} over deciding now{net}."]
    return []


def next_designs(live: "Live", columns: Sequence[str]) -> list[dict[str, Any]]:
    """What to run next, by column: all that is free and still unknown, or else the agent's design, or nothing."""
    designs = live.progress.free_designs or [live.ask()]
    return [dict(zip(columns, _parts(design), strict=True)) for design in designs if design is not None]


def outlook(live: "Live", columns: Sequence[str]) -> list[str]:
    """Sentences on the next design, the decision, and whether going on is worth its price."""
    designs, progress = next_designs(live, columns), live.progress
    if not designs:
        exhausted = "the horizon, the budget or the rule leaves nothing to run"
        return [f"Stop: {exhausted if progress.now.is_over else 'going on is not worth its price'}.", _decision(live)]
    lines = [f"Next: {shown(designs[0])}", _decision(live)]
    if progress.free_designs:
        lines.append(f"These cost nothing, and come first: {shown(progress.free_designs)}.")
    elif (worth := _worth(live)) is not None and worth > 0:
        gain = format_number(worth, 3) + (f" ± {format_number(error, 1)}" if (error := live.worth_se()) else "")
        lines.append(f"Going on is worth its price: it is expected to gain {gain} more than it costs.")
    elif worth is not None:
        lines.append("This agent goes on, but looking ahead finds no plan that is worth its price.")
    return lines


def _decision(live: "Live") -> str:
    verdict = live.decide()
    results = counted(sum(not step.is_skipped for step in live.progress.steps), "result")
    if math.isnan(verdict.expected_utility):
        return f"There is no decision after {results}."
    utility = f"Expected utility: {format_number(verdict.expected_utility, 4)}."
    if verdict.decision is None:
        return f"After {results}. {utility}"
    return f"Decision after {results}: {shown(verdict.decision)}. {utility}"


def _options(live: "Live") -> pd.DataFrame:
    """The options; or no rows, if a user's own utility can't list them."""
    with suppress(BedError):
        return live.options()
    return pd.DataFrame()


def _worth(live: "Live") -> float | None:
    """What going on is worth; or None if the task has no price, or no agent can tell."""
    with suppress(Unsupported):
        return live.worth() if live.task.layout.can_stop else None
    return None


def _parts(design: Any) -> list[Any]:
    if isinstance(design, Mapping):
        return list(design.values())
    return design if isinstance(design, list) else [design]
