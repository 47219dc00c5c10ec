"""The sentences on an `Experiment` that its text and its page share."""

from typing import TYPE_CHECKING

import numpy as np

from bed_agents.experiment.answers import STOP, Choice, Decision, Prospect, Suggestion
from bed_agents.experiment.report.phrases import chance, counted, rounded
from bed_envs.support.numbers import format_number

if TYPE_CHECKING:
    from bed_agents.experiment.experiment import Experiment

NO_DECISION = "There is no decision yet, since no row that could be named has a result."


def status(experiment: "Experiment") -> str:
    """Such as "10 results in 24 rows; higher yield is better, with size at most 80."."""
    goal, n_results = experiment.setup.goal, int((~np.isnan(experiment.y)).sum())
    limits = "".join(f", with {limit}" for limit in goal.limits + goal.condition_limits)
    progress = counted(n_results, "result")
    if experiment.setup.space is None:  # a space's table grows with each suggestion, and so is not the user's file
        progress += f" in {counted(len(experiment.table), 'row')}"
    return f"{progress}; {'lower' if goal.minimize else 'higher'} {goal.label} is better{limits}."


def feasibility(run: Choice | Suggestion) -> str:
    """A run's chance of meeting the limits, which is 0% or 100% only if its results have settled that."""
    if run.probability_feasible is None:
        return ""
    is_settled = isinstance(run, Choice) and run.results and run.probability_feasible in (0, 1)
    return f"{run.probability_feasible:.0%}, as measured" if is_settled else chance(run.probability_feasible)


def basis(choice: Choice) -> str:
    """Where a choice's estimate comes from, such as "mean of 3 results" or "predicted, not yet measured"."""
    if choice.row is None:
        return f"from {counted(choice.results, 'result')}"
    if not choice.results:
        return "predicted, not yet measured"
    if choice.measured is None:
        return "in part predicted"
    measured = "measured" if choice.results == 1 else f"mean of {choice.results} results"
    if choice.mean == choice.measured:
        return measured
    return f"the model's estimate; {measured}: {format_number(choice.measured, 6)}"


def outlook(experiment: "Experiment", decision: Decision) -> list[str]:
    """Sentences on how sure the decision is, what more runs would bring, and whether they are worth their price."""
    prospect, score = decision.prospect, experiment.setup.goal.label
    if prospect is None:
        reason = "The budget is spent." if decision.advice == STOP else "There are too few results to judge by."
        return [f"Advice: {decision.advice}. {reason}"] if decision.advice else []
    margin = f", or within {format_number(prospect.tolerance, 6)} {score} of the best," if prospect.tolerance else ""
    lines = [f"The chance that this decision is right{margin} is {chance(prospect.probability_right)}."]
    if prospect.gains:
        runs = _runs_ahead(prospect, experiment.budget)
        lines.append(f"{runs} would bring an expected gain of {rounded(prospect.expected_gain)} in {score}.")
    if decision.advice == STOP:
        lines.append(f"Advice: stop. {_reason_to_stop(prospect, experiment.setup.costed)}")
    elif decision.advice and prospect.price is not None and (n_runs := prospect.worthwhile_runs):
        gain, price = rounded(prospect.gains[n_runs - 1], 3), rounded(prospect.price * prospect.costs[n_runs - 1], 3)
        lines.append(f"Advice: go on. About {counted(n_runs, 'more run')} should gain {gain}, for a price of {price}.")
    return lines


def _runs_ahead(prospect: Prospect, budget: float | None) -> str:
    """The runs that the prospect looks at: by their number, or as the budget if that covers no more."""
    n_runs = len(prospect.gains)
    cost_with_one_more = prospect.costs[-1] * (n_runs + 1) / n_runs
    if budget is not None and cost_with_one_more > budget:
        return f"The remaining budget of {format_number(budget, 6)}"
    return f"A further {counted(n_runs, 'run')}"


def _reason_to_stop(prospect: Prospect, costed: bool) -> str:
    if not prospect.gains:
        return "No run is left that the budget covers."
    price, each = format_number(prospect.price or 0.0, 6), "each unit of cost" if costed else "each"
    return f"No number of further runs is expected to gain its price, at {price} for {each}."
