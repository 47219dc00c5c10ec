"""The leaderboard, from the stored baselines. It plays nothing, and shows only the rows that are complete."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from bed_eval import seeds
from bed_train.study import report
from bed_train.study.access import MODEL_FREE, TRACKS
from bed_train.study.figures import learning_figure
from bed_train.study.grid import read_grid
from bed_train.study.standings import CALL_HEADINGS, DREW_TRUTHS, STORED, SuiteResults
from bed_train.study.stored import stored_baselines
from bed_train.study.suites import PLANNING_2, SUITES, Suite
from results import page
from results.board.cells import is_outdated
from results.board.rows import ROWS

Table = tuple[list[str], list[list[str]]]  # the header, and the rows
SOLVED = 0.5  # the scaled score below which a task counts as unsolved


def redraw(data: Path | None = None) -> None:
    """Rewrite the leaderboard: its first paragraph, every suite's tables, and the learning curves."""
    for name, (header, rows) in tables().items():
        page.table(name, header, rows)
    page.text("unsolved", unsolved(PLANNING_2))
    _draw_learning_curves(PLANNING_2)


def tables() -> dict[str, Table]:
    """Every table, by its name in the page."""
    every = {}
    for suite in SUITES:
        if suite.has_tracks:
            every |= {f"{suite.name}-{track}": table(suite, track) for track in TRACKS}
            every[f"{suite.name}-realised"] = realised_table(suite)
        else:
            every[suite.name] = table(suite)
    return every


def table(suite: Suite, track: str | None = None) -> Table:
    """Each complete baseline, of one track or of all, with the best first. A suite's first table has its scales."""
    results = _results(suite.name)
    call_headings = CALL_HEADINGS if track and track != MODEL_FREE else {}
    rows = []
    for row in _complete(results, track).itertuples():
        runs = results.stored_runs[row.agent]
        overall = "n/a" if np.isnan(row.iqm) else f"**{row.iqm:z.2f}** [{row.iqm_low:z.2f}, {row.iqm_high:z.2f}]"
        by_task = [_with_error(runs[task]) if task in runs else "n/a" for task in suite.tasks]
        calls = [report.count(getattr(row, column)) for column in call_headings]
        rows.append([_label(suite, row), overall, *by_task, *calls])
    if track in (None, MODEL_FREE):
        rows += _ends_of_scales(suite)
    return ["Agent", "IQM", *_task_headings(suite), *call_headings.values()], rows


def _ends_of_scales(suite: Suite) -> list[list[str]]:
    """The two rows that give each task's unscaled score at 0 and at 1."""
    stored = stored_baselines(suite)
    zeros = [stored[suite.zero].scores[name] for name in suite.tasks]
    ones = [stored[task.best].scores[name] for name, task in suite.tasks.items()]
    return [
        [label, "", *(f"{each.mean(dtype=float):#.3g}" for each in ends)]
        for label, ends in (("Score at 0", zeros), ("Score at 1", ones))
    ]


def realised_table(suite: Suite) -> Table:
    """The mean realised net utility of each complete baseline, unscaled."""
    stored, rows = stored_baselines(suite), []
    for row in _complete(_results(suite.name)).itertuples():
        runs = stored[row.agent.removesuffix(STORED)].runs
        means = [f"{np.mean(runs[task]['realised']):.3f}" if task in runs else "n/a" for task in suite.tasks]
        rows.append([_label(suite, row), *means])
    return ["Agent", *_task_headings(suite)], rows


def unsolved(suite: Suite) -> str:
    """What no complete row of the model-free track has solved."""
    complete = _complete(_results(suite.name))
    learners = [row.name + STORED for row in ROWS if row.suite is suite and row.options is not None]
    model_free = complete[(complete["track"] == MODEL_FREE) & complete["agent"].isin(learners)]
    by_all = _unsolved_by(model_free, list(suite.tasks))
    by_rewards = _unsolved_by(model_free[~model_free["drew_truths"]], [t for t in suite.tasks if t not in by_all])
    return (
        f"**Unsolved:** in `{suite.name}`, the best model-free learner stays under {SOLVED} on {_scored(by_all)}.\n"
        f"From observations and rewards alone, with no drawn truths, {_scored(by_rewards)} are unsolved too."
        " On each, an agent that has the model reaches 1."
    )


def _unsolved_by(standings: pd.DataFrame, tasks: list[str]) -> pd.Series:
    """The best score of these agents on each of the tasks that none of them has solved."""
    best = standings[tasks].max()
    return best[best < SOLVED]


def _scored(best: pd.Series) -> str:
    return _in_words([f"`{task}` ({score:z.2f})" for task, score in best.items()])


def _draw_learning_curves(suite: Suite) -> None:
    """Draw the curves of the complete rows."""
    results = _results(suite.name)
    curves = results.stored_learning[results.stored_learning["agent"].isin(_complete(results)["agent"])]
    figure = learning_figure(curves.assign(score=curves["scaled"]), is_scaled=True)
    page.publish(figure, suite.name, legend=False)


@cache
def _results(suite: str) -> SuiteResults:
    """A study of no agent's runs, which holds the stored baselines as they were at the first call."""
    return SuiteResults(read_grid({"suite": suite, "agents": ["random"]}), {}, {})


def _complete(results: SuiteResults, track: str | None = None) -> pd.DataFrame:
    """The standings of the baselines that have played every task that they can."""
    stored = stored_baselines(results.suite)
    complete = [name + STORED for name, baseline in stored.items() if baseline.is_complete(results.suite)]
    standings = results.standings[results.standings["agent"].isin(complete)]
    return standings if track is None else standings[standings["track"] == track]


def _label(suite: Suite, row: tuple) -> str:
    name = row.agent.removesuffix(STORED)
    is_old = any(each.suite is suite and each.name == name and is_outdated(each) for each in ROWS)
    is_marked = suite.has_tracks and row.track == MODEL_FREE and row.drew_truths
    return f"`{name}`" + DREW_TRUTHS * is_marked + " (an earlier recipe)" * is_old


def _task_headings(suite: Suite) -> list[str]:
    return [f"[{name}](envs/{task.id}.md)" + " (hard)" * task.hard for name, task in suite.tasks.items()]


def _with_error(runs: seeds.Runs) -> str:
    score = seeds.mean([runs])
    return f"{score.mean:z.2f}±{score.se:.2f}" if score.se > 1e-6 else f"{score.mean:z.0f}"


def _in_words(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]])) or "no task"
