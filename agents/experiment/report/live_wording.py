"""Sentences on a live study, which the terminal and the page share."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING

from bed_agents.core.agent import Unsupported
from bed_agents.experiment.answers import STOP
from bed_agents.experiment.report.next_runs import NextRuns
from bed_agents.experiment.report.phrases import counted, estimate, shown
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_ROUNDING = 1e-6  # of a worth: a smaller error is none


def value_of_going_on(live: "Live") -> list[str]:
    """A sentence on what the rest of the study is worth, with its error; none if no agent can tell."""
    if live.course.is_over:
        return ["Nothing is left to run, so going on is worth 0."]
    with suppress(BedError):
        worth, error = live.worth(), live.worth_se()
        gain = f"{format_number(worth, 4)} ± 0 (no Monte Carlo error)"
        if error > _ROUNDING * abs(worth):
            gain = f"{estimate(worth, error)} (one Monte Carlo standard error)"
        net = ", net of its price" if live.task.layout.can_stop else ""
        stopping = "waiting for the pending results" if live.pending else "deciding now"
        said = f"Going on by the best plan that was found is expected to gain {gain} over {stopping}{net}."
        if steps := live.steps_valued():
            said += f" This agent plans only {counted(steps, 'step')} ahead, so the whole study may be worth far more."
        return [said]
    return []


def outlook(live: "Live", runs: NextRuns) -> list[str]:
    """Sentences on the next designs, the decision, and whether going on is worth its price."""
    lines = [*_next(live, runs), *_waiting(live), _decision(live)]
    if not runs.designs or runs.size > 1:  # the worth is that of single steps
        return lines
    if live.free_designs:
        lines.append(f"These cost nothing, and come first: {shown(live.free_designs)}.")
    elif (worth := priced_worth(live)) is not None and worth > 0:
        gain = format_number(worth, 3) + (f" ± {format_number(error, 1)}" if (error := live.worth_se()) else "")
        lines.append(f"Going on is worth its price: it is expected to gain {gain} more than it costs.")
    elif worth is not None:
        lines.append("This agent goes on, but looking ahead finds no plan that is worth its price.")
    return lines


def _next(live: "Live", runs: NextRuns) -> list[str]:
    """A line for each design to run, or one that says why there is none."""
    if runs.subjects:
        pairs = zip(runs.designs, runs.subjects, strict=True)
        return [f"Next: {shown(design)}, for {shown(subject)}" for design, subject in pairs]
    if runs.designs:
        return [f"Next: {shown(design)}" for design in runs.designs[: runs.size]]
    if live.course.is_over:
        return [f"{'Wait' if live.pending else 'Stop'}: the horizon, the budget or the rule leaves nothing to run."]
    if not runs.size and live.decide().advice != STOP:
        return [f"Next: give the {shown(live.codec.covariate_columns)} of each new subject, to get a design for each."]
    going_on = f"a batch of {runs.size}" if runs.size > 1 else "going on"
    return [f"{'Wait' if live.pending else 'Stop'}: {going_on} is not worth its price."]


def _waiting(live: "Live") -> list[str]:
    if not live.pending:
        return []
    return [f"Still to come: {counted(len(live.pending), 'result')}, which the decision below doesn't have."]


def _decision(live: "Live") -> str:
    verdict = live.decide()
    results = counted(sum(not step.is_skipped for step in live.progress.steps), "result")
    if math.isnan(verdict.expected_utility):
        return f"There is no decision after {results}."
    utility = f"Expected utility: {format_number(verdict.expected_utility, 4)}."
    if verdict.decision is None:
        return f"After {results}. {utility}"
    return f"Decision after {results}: {shown(verdict.decision)}. {utility}"


def priced_worth(live: "Live") -> float | None:
    """What going on is worth; or None if the task has no price, or no agent can tell."""
    with suppress(Unsupported):
        return live.worth() if live.task.layout.can_stop else None
    return None
