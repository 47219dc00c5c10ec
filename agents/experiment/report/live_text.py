"""A `Live` study's answer in sentences, for the terminal and the page, and as JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pandas as pd

from bed_agents.core.agent import Unsupported
from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.report.phrases import counted, estimate, note_lines, shown
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_MAX_UNKNOWNS = 20  # in the text
_MAX_OPTIONS = 20  # in the text and on the page
_ROUNDING = 1e-6  # of a worth: a smaller error is none


class NextRuns(NamedTuple):
    """What a study should run next.

    Attributes:
        designs: each by its columns; none if it should stop.
        subjects: the covariates of each, by their columns, if the task has any.
        size: how many were asked for. It is 0 if the task has covariates, and no subject is waiting.
    """

    designs: list[dict[str, Any]]
    subjects: Sequence[Mapping[str, Any]] = ()
    size: int = 1

    @classmethod
    def of(
        cls, live: "Live", columns: Sequence[str], size: int | None = None, subjects: Sequence[Mapping[str, Any]] = ()
    ) -> Self:
        """A batch of `size`. With none, all that is free and still unknown, or else one design."""
        if live.codec.covariate_columns and not subjects:
            return cls([], (), 0)
        covariates = [list(subject.values()) for subject in subjects]
        if size is not None and size > 1:
            designs = live.propose(size, covariates or None)
        else:
            designs = live.free_designs[:size] or [live.ask(covariates=covariates[0] if covariates else None)]
        by_column = [dict(zip(columns, _parts(each), strict=True)) for each in designs if each is not None]
        return cls(by_column, subjects[: len(by_column)], size or 1)


def as_text(live: "Live", runs: NextRuns, notes: list[str]) -> str:
    """The `outlook`, the options, the posterior and the notes."""
    posterior = live.posterior()
    if len(posterior) > _MAX_UNKNOWNS:
        more = f"These are the {_MAX_UNKNOWNS} largest of {len(posterior):,} unknowns. --json lists them all."
        posterior, notes = posterior.nlargest(_MAX_UNKNOWNS, "mean"), [*notes, more]
    lines = outlook(live, runs)
    options, n_unlisted = leading_options(live)
    if n_unlisted:
        notes = [*notes, f"{n_unlisted:,} more options are not shown. --json lists them all."]
    for title, table in ("options", options), ("posterior", posterior):
        if len(table):
            text = table.to_string(float_format=partial(format_number, digits=4))
            lines += ["", f"The {title}, with 95% intervals:", text]
    return "\n".join(lines + note_lines(notes))


def as_json(live: "Live", runs: NextRuns, notes: list[str]) -> str:
    """The next and the pending designs, the fields of the `Verdict`, the worth, the two tables and the notes."""
    verdict = asdict(live.decide())
    if verdict["advice"] and runs.size > 1:
        verdict["advice"] = GO_ON if runs.designs else STOP
    if math.isnan(verdict["expected_utility"]):
        verdict["expected_utility"] = None
    posterior, worth = live.posterior().rename(index=str).to_dict("index"), _worth(live)
    going_on = {"worth": worth, "worth_se": None if worth is None else live.worth_se()}
    table = _options(live)
    options = [{"name": name, **row} for name, row in zip(table.index.tolist(), table.to_dict("records"), strict=True)]
    tables = {"options": options, "posterior": posterior}
    subjects = {"covariates": list(runs.subjects)} if live.codec.covariate_columns else {}
    return json.dumps(
        {"next": runs.designs, **subjects, "pending": live.pending, **verdict, **going_on, **tables, "notes": notes}
    )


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
    elif (worth := _worth(live)) is not None and worth > 0:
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
