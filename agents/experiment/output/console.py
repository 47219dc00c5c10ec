"""What `bed-suggest` prints and draws."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bed_agents.experiment.answers import STOP, Choice, Decision, Suggestion
from bed_agents.experiment.output import wording
from bed_envs.support.numbers import written

if TYPE_CHECKING:
    from bed_agents.experiment.experiment import Experiment

_ONLY_IF_SET = {"outcomes", "probability_feasible", "cost", "assay", "label", "measured"}


def as_json(experiment: "Experiment", suggestions: list[Suggestion], decision: Decision) -> str:
    """`next` lists the rows to run; `decision` has `rows` or `treatment`, the `choices` behind it, and its prospect."""
    verdict: dict[str, Any] = {"treatment": decision.treatment} if experiment.setup.target else {"rows": decision.rows}
    other_kind = ("row", "values") if experiment.setup.target else ("treatment", "probability_best")
    verdict["choices"] = [_fields(choice, other_kind) for choice in decision.choices]
    if prospect := decision.prospect:
        verdict |= {name: getattr(prospect, name) for name in ("probability_right", "tolerance", "expected_gain")}
        verdict["runs_ahead"] = len(prospect.gains)
    if decision.advice:
        verdict |= {"advice": decision.advice, "worthwhile_runs": prospect and prospect.worthwhile_runs}
    content = {"next": [_fields(each) for each in suggestions], "decision": verdict, "agent": experiment.agent_name}
    return json.dumps({"version": 1, **content, "notes": experiment.notes}, indent=1, default=str)


def as_text(experiment: "Experiment", suggestions: list[Suggestion], decision: Decision) -> str:
    """The same for a person."""
    name, lines = experiment.setup.goal.label, [wording.aim(experiment)]
    lines += [f"Note: {note}" for note in experiment.notes]
    informed = any(each.mean is not None for each in suggestions)
    chooser = f"chosen by {experiment.agent_name}" if informed else "spread out, since no two results differ yet"
    heading = f"Run next{', if you want more all the same' * (decision.advice == STOP)} ({chooser}):"
    lines += ["", heading if suggestions else "No candidate is left to run."]
    for each in suggestions:
        lines.append(_described(experiment, each))
        details = [f"measure {each.assay}"] if each.assay else []
        if each.mean is not None:
            details.append(f"predicted {each.assay or name} {wording.estimate(each.mean, each.sd)}")
        details += _other_outcomes(each, name)
        if each.expected_gain is not None:
            target, top = experiment.setup.target, experiment.setup.top
            aim = " in the chance of the right treatment" if target else f" in the top {top}'s total {name}" * (top > 1)
            details.append(f"expected gain {written(each.expected_gain, 3)}{aim}")
        details += [] if each.cost is None else [f"cost {written(each.cost, 6)}"]
        lines += [f"    {'; '.join(details)}"] * bool(details)
    if not decision.choices:
        lines += ["", "There is no decision yet, since no row that could be named has a result."]
    else:
        verdict = f"treatment {decision.treatment}" if experiment.setup.target else f"the top {experiment.setup.top}"
        lines += ["", f"The decision as it stands is {verdict} (± one standard deviation):"]
    for choice in decision.choices:
        estimate = f"{name} {wording.estimate(choice.mean, choice.sd)}"
        if choice.row is None:
            chance = f"best with probability {choice.probability_best:.2f}"
            lines.append(f"  {choice.treatment}: {chance}; {estimate}; {wording.basis(choice)}")
        else:
            details = [f"{estimate} ({wording.basis(choice)})", *_other_outcomes(choice, name)]
            lines += [_described(experiment, choice), f"    {'; '.join(details)}"]
    outlook = wording.outlook(experiment, decision)
    return "\n".join(lines + [""] * bool(outlook) + outlook)


def plot(experiment: "Experiment", suggestions: list[Suggestion], decision: Decision, path: Path) -> None:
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


def _fields(answer: Suggestion | Choice, dropped: tuple[str, ...] = ()) -> dict[str, Any]:
    fields = {name: value for name, value in asdict(answer).items() if name not in dropped}
    return {name: value for name, value in fields.items() if name not in _ONLY_IF_SET or value not in (None, {})}


def _described(experiment: "Experiment", run: Suggestion | Choice) -> str:
    lines = experiment.table.lines
    place = f" (line {lines[run.row]})" if lines and run.row is not None else ""
    return f"  row {run.row}{place}: " + ", ".join(f"{name}={cell}" for name, cell in run.values.items() if cell)


def _other_outcomes(run: Suggestion | Choice, score: str) -> list[str]:
    details = [f"{name} {wording.estimate(each.mean, each.sd)}" for name, each in run.outcomes.items() if name != score]
    if run.probability_feasible is not None:
        details.append(f"chance of meeting the limits {wording.feasibility(run)}")
    return details
