"""What `bed-suggest` prints and draws."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bed_agents.experiment.answers import Decision, Suggestion
from bed_agents.experiment.experiment import Experiment


def as_json(experiment: Experiment, suggestions: list[Suggestion], decision: Decision) -> str:
    """`next` lists the rows to run; `decision` has `rows` or `treatment`, and the `choices` behind it."""
    verdict = {"treatment": decision.treatment} if experiment.target else {"rows": decision.rows}
    other_kind = ("row", "values") if experiment.target else ("treatment", "probability_best")
    choices = [{k: v for k, v in asdict(choice).items() if k not in other_kind} for choice in decision.choices]
    return json.dumps(
        {
            "version": 1,
            "next": [asdict(suggestion) for suggestion in suggestions],
            "decision": verdict | {"choices": choices},
            "agent": experiment.agent_name,
            "notes": experiment.notes,
        },
        indent=1,
    )


def as_text(experiment: Experiment, suggestions: list[Suggestion], decision: Decision) -> str:
    """The same for a person."""
    name, table = experiment.outcome, experiment.table

    def describe(row: int, values: dict[str, str]) -> str:
        line = f" (line {table.lines[row]})" if table.lines else ""
        return f"  row {row}{line}: " + ", ".join(f"{key}={value}" for key, value in values.items())

    count = int((~np.isnan(experiment.y)).sum())
    lines = [
        f"{count:,} results in {len(table):,} rows; {'lower' if experiment.minimize else 'higher'} {name} is better."
    ]
    lines += [f"Note: {note}" for note in experiment.notes]
    lines += ["", f"Run next (chosen by {experiment.agent_name}):" if suggestions else "No candidate is left to run."]
    for each in suggestions:
        lines.append(describe(each.row, each.values))
        if each.expected_gain is None:
            lines.append("    an exploring run: there is no prediction until two results differ")
        else:
            aim = "chance of the right treatment" if experiment.target else f"top {experiment.top}'s total {name}"
            gain = f"expected gain {each.expected_gain:.3g} in the {aim}"
            lines.append(f"    predicted {name} {_estimate(each.mean, each.sd)}; {gain}")
    if not decision.choices:
        return "\n".join([*lines, "", "There is no decision yet, since there are no results."])
    verdict = f"treatment {decision.treatment}" if experiment.target else f"the top {experiment.top}"
    lines += ["", f"The decision as it stands is {verdict} (± one standard deviation):"]
    for choice in decision.choices:
        estimate = f"{name} {_estimate(choice.mean, choice.sd)}"
        if choice.row is None:
            chance = f"best with probability {choice.probability_best:.2f}"
            lines.append(f"  {choice.treatment}: {chance}; {estimate}; from {choice.results} results")
        else:
            source = {0: "predicted, not yet measured", 1: "measured"}.get(
                choice.results, f"mean of {choice.results} results"
            )
            lines += [describe(choice.row, choice.values), f"    {estimate} ({source})"]
    return "\n".join(lines)


def plot(experiment: Experiment, suggestions: list[Suggestion], decision: Decision, path: Path) -> None:
    """The decision and the next rows with their uncertainty, beside the results so far."""
    from matplotlib.figure import Figure

    from bed_envs.support.figures import COLOURS, literal, save_figure

    shown = [(choice.treatment or f"row {choice.row}", choice.mean, choice.sd, 0) for choice in decision.choices[:32]]
    shown += [(f"row {each.row}", each.mean, each.sd, 1) for each in suggestions[:20]]
    figure = Figure((7, 1.8 + 0.32 * len(shown)), layout="constrained")
    axes, results = figure.subplots(), experiment.y[~np.isnan(experiment.y)]
    axes.plot(results, np.full(len(results), len(shown)), "|", color="grey", markersize=12)
    for kind, label in enumerate(["decision", "run next"]):
        points = [
            (mean, place, 2 * (sd or 0))
            for place, (_, mean, sd, of) in enumerate(shown)
            if of == kind and mean is not None
        ]
        if points:
            x, y, error = zip(*points, strict=True)
            axes.errorbar(x, y, xerr=error, fmt="os"[kind], color=COLOURS[kind], capsize=3, label=label)
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    axes.set_yticks(range(len(shown) + 1), [*(literal(each[0]) for each in shown), "all results"])
    axes.set(ylim=(len(shown) + 0.6, -0.6), xlabel=literal(f"{experiment.outcome} (bars: two standard deviations)"))
    save_figure(figure, path)


def _estimate(mean: float | None, sd: float | None) -> str:
    return (
        "unknown"
        if mean is None
        else f"{mean:.6g}"
        if not sd
        else f"{round(mean, 1 - math.floor(math.log10(sd))):.12g} ± {float(f'{sd:.2g}'):.12g}"
    )
