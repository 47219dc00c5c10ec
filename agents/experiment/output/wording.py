"""The numbers and sentences that the console and the HTML report share."""

import math
from typing import TYPE_CHECKING

import numpy as np

from bed_agents.experiment.answers import STOP, Choice, Decision, Suggestion
from bed_envs.support.numbers import written

if TYPE_CHECKING:
    from bed_agents.experiment.experiment import Experiment


def estimate(mean: float | None, sd: float | None) -> str:
    """A mean to the digits that its deviation leaves."""
    if mean is None:
        return "unknown"
    if not sd:
        return written(mean, 6)
    return f"{round(mean, 1 - math.floor(math.log10(sd))) + 0:.12g} ± {amount(sd)}"


def amount(value: float, digits: int = 2) -> str:
    """A number to a few digits, with no exponent where it can do without."""
    return f"{float(f'{value:.{digits}g}'):.12g}"


def chance(probability: float) -> str:
    """A probability in percent. A model is never certain."""
    return "over 99%" if probability > 0.99 else "under 1%" if probability < 0.01 else f"{probability:.0%}"


def feasibility(run: Choice | Suggestion) -> str:
    """A run's chance of meeting the limits, unless its results have settled that."""
    if run.probability_feasible is None:
        return ""
    settled = isinstance(run, Choice) and run.results and run.probability_feasible in (0, 1)
    return f"{run.probability_feasible:.0%}, as measured" if settled else chance(run.probability_feasible)


def counted(count: int, noun: str) -> str:
    """Such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def aim(experiment: "Experiment") -> str:
    """How far the campaign is, and what it is after."""
    goal, results = experiment.setup.goal, int((~np.isnan(experiment.y)).sum())
    limits = "".join(f", with {limit}" for limit in goal.limits + goal.screens)
    progress = f"{counted(results, 'result')} in {counted(len(experiment.table), 'row')}"
    return f"{progress}; {'lower' if goal.minimize else 'higher'} {goal.label} is better{limits}."


def basis(choice: Choice) -> str:
    """What a choice's estimate rests on."""
    if choice.row is None:
        return f"from {counted(choice.results, 'result')}"
    if not choice.results:
        return "predicted, not yet measured"
    if choice.measured is None:
        return "in part predicted"
    measured = "measured" if choice.results == 1 else f"mean of {choice.results} results"
    return (
        measured
        if choice.mean == choice.measured
        else f"the model's estimate; {measured}: {written(choice.measured, 6)}"
    )


def outlook(experiment: "Experiment", decision: Decision) -> list[str]:
    """How sure the decision is, what more runs would bring, and whether they are worth their price."""
    prospect, name = decision.prospect, experiment.setup.goal.label
    if prospect is None:
        reason = "The budget is spent." if decision.advice == STOP else "There are too few results to judge by."
        return [f"Advice: {decision.advice}. {reason}"] if decision.advice else []
    margin = f", or within {written(prospect.tolerance, 6)} {name} of the best," if prospect.tolerance else ""
    lines = [f"The chance that this decision is right{margin} is {chance(prospect.probability_right)}."]
    runs = len(prospect.gains)
    if runs:
        budget, one_more = experiment.budget, prospect.costs[-1] * (runs + 1) / runs
        means = f"A further {counted(runs, 'run')}"
        if budget is not None and one_more > budget:
            means = f"The remaining budget of {written(budget, 6)}"
        lines.append(f"{means} would bring an expected gain of {amount(prospect.expected_gain)} in {name}.")
    if decision.advice == STOP:
        each = written(prospect.price or 0.0, 6)
        reason = f"No number of further runs is expected to gain its price, at {each} for each"
        reason += " unit of cost." if experiment.setup.costed else "."
        lines.append(f"Advice: stop. {reason if runs else 'No run is left that the budget covers.'}")
    elif decision.advice and prospect.price is not None and (best := prospect.worthwhile_runs):
        gain, price = amount(prospect.gains[best - 1], 3), amount(prospect.price * prospect.costs[best - 1], 3)
        lines.append(f"Advice: go on. About {counted(best, 'more run')} should gain {gain}, for a price of {price}.")
    return lines
