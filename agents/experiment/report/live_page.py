"""The HTML report on a `Live` study: its outlook, its options, the prior and the posterior, and its rows."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bed_agents.experiment.report import charts
from bed_agents.experiment.report.live_text import leading_options
from bed_agents.experiment.report.live_wording import outlook, value_of_going_on
from bed_agents.experiment.report.next_runs import NextRuns
from bed_agents.experiment.report.page import Block, html
from bed_agents.experiment.report.phrases import shown
from bed_envs.support.numbers import format_number

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live
    from bed_agents.experiment.live.marginals import Marginals

_MAX_CHARTS, _MAX_CHANCES = 12, 20
_TINY = 1e-30  # stands for a prior deviation of 0
_CHANCES = {"chance_best": "Chance of being best", "chance_top": "Chance of the top k"}


def build(
    live: "Live", derived: "tuple[Marginals | None, Marginals] | None" = None, runs: NextRuns | None = None
) -> Block:
    """The whole page, perhaps with the prior and the posterior of `derived` quantities, or a batch of next `runs`."""
    runs = NextRuns.of(live, live.codec.design_columns) if runs is None else runs
    beliefs = [] if derived is None else _prior_and_posterior("Derived quantities", *derived, "live.posterior(of=...)")
    unknowns = live.progress.start.marginals(), live.progress.marginals()
    beliefs += _prior_and_posterior("The prior and the posterior", *unknowns, "--json")
    history = _history(live)
    known, env_id = live.progress.known, live.task.env_id
    blocks = [html.aside(["Known at the start: ", html.isolated(shown(known))])] if known else []
    blocks += [
        html.callout(outlook(live, runs)),
        *_options(live),
        *_going_on(live),
        *beliefs,
        *history,
        *_pending(live),
    ]
    return html.document(f"Live study: {env_id}", ["Live study of ", html.isolated(env_id)], blocks)


def _options(live: "Live") -> list[Block]:
    """A table of the leading decisions, or of the quantities that are estimated."""
    options, n_unlisted = leading_options(live)
    if not len(options):
        return []
    chances = [column for column in _CHANCES if column in options]
    centre, *headings = (
        ("expected_utility", "Decision", "Expected utility") if chances else ("mean", "Estimate", "Mean")
    )
    rows = []
    for name, option in options.iterrows():
        mean, low, high = (format_number(option[column], 4) for column in (centre, "low", "high"))
        numbers = [mean, f"{low} to {high}", *(f"{option[column]:.1%}" for column in chances)]
        rows.append([html.cell(html.isolated(shown(name))), *map(html.number, numbers)])
    headings += ["95% interval", *(_CHANCES[column] for column in chances)]
    return [html.heading("The options"), html.table(headings, rows), *_unlisted(n_unlisted, "--json")]


def _going_on(live: "Live") -> list[Block]:
    sentences = value_of_going_on(live)
    return [html.heading("The value of going on"), *map(html.paragraph, sentences)] if sentences else []


def _unlisted(count: int, source: str) -> list[Block]:
    return [html.aside([f"{count:,} more are not shown. ", html.code(source), " lists them all."])] if count else []


def _prior_and_posterior(heading: str, prior: "Marginals | None", posterior: "Marginals", source: str) -> list[Block]:
    """Charts of the unknowns that have moved most, and a table of the likeliest of those that are true or false."""
    before, now = (prior or posterior).summary(), posterior.summary()
    is_binary = posterior.is_binary()
    shift = abs(now["mean"] - before["mean"]) / before["sd"].clip(_TINY)
    charted, listed = _largest(shift, ~is_binary, _MAX_CHARTS), _largest(now["mean"], is_binary, _MAX_CHANCES)

    figures, rows = [], []
    for each in charted:
        chart = charts.marginal(prior.of(each) if prior else None, posterior.of(each))
        figures.append(_figure(now.iloc[each], chart))
    for each in listed:
        rows.append(_chance_row(now.index[each], before["mean"].iloc[each] if prior else None, now["mean"].iloc[each]))
    return [
        html.heading(heading),
        html.side_by_side(figures),
        html.table(["Chance of", "Prior", "Posterior", ""], rows, shares=True),
        *_unlisted(len(now) - len(charted) - len(listed), source),
    ]


def _largest(values: pd.Series, eligible: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest `eligible` values, in their own order."""
    descending = np.argsort(-values.to_numpy(), kind="stable")
    return np.sort(descending[eligible[descending]][:count])


def _figure(unknown: pd.Series, chart: str) -> Block:
    mean, low, high = (format_number(unknown[name], 4) for name in ("mean", "low", "high"))
    title = [html.bold(html.isolated(unknown.name)), f": mean {mean}, 95% interval {low} to {high}"]
    return html.figure(chart, "The prior and the posterior", title=title)


def _chance_row(name: object, prior: float | None, posterior: float) -> list[Block]:
    chances = [html.cell("" if chance is None else f"{chance:.1%}") for chance in (prior, posterior)]
    return [html.cell(html.isolated(name)), *chances, html.bar(posterior)]


def _history(live: "Live") -> list[Block]:
    _, initial_utility = live.codec.decode_decision(live.progress.start.now)
    chart = charts.expected_utilities([initial_utility, *live.frame()["expected_utility"]])
    rows = []
    for step, row in zip(live.progress.steps, live.progress.history(), strict=True):
        cells = _cells(live, step.covariates, row.design, row.result, row.decision)
        rows.append([*cells, html.number(format_number(row.expected_utility, 4))])
    return [
        html.heading("The decision so far"),
        html.figure(chart, "The expected utility after each result"),
        html.table([*_subject_heading(live), "Design", "Result", "Decision after it", "Expected utility"], rows),
    ]


def _pending(live: "Live") -> list[Block]:
    if not live.pending:
        return []
    rows = [_cells(live, *pair) for pair in zip(live.pending_covariates, live.pending, strict=True)]
    return [html.heading("Pending"), html.table([*_subject_heading(live), "Design"], rows)]


def _subject_heading(live: "Live") -> list[str]:
    return ["Covariates"] if live.codec.covariate_columns else []


def _cells(live: "Live", covariates: object, *values: object) -> list[Block]:
    """A row of a table. It starts with the `covariates`, if the task has any."""
    if live.codec.covariate_columns:
        values = "" if covariates is None else covariates, *values
    return [html.cell(html.isolated(shown(value))) for value in values]
