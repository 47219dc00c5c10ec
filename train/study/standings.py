"""The results of a suite: scaled scores, one number for each agent, and where it stands among the stored baselines."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from bed_envs.support.files import PathLike
from bed_eval import seeds
from bed_eval.seeds import Runs
from bed_eval.tables import number
from bed_train.study import report
from bed_train.study.access import MODEL_FREE, TRACKS, Access
from bed_train.study.figures import profile_figure, write_figure
from bed_train.study.results import (
    LEARNING_COLUMNS,
    POOLED,
    StudyResults,
    estimate_cells,
    estimate_columns,
    paired_table,
)
from bed_train.study.stored import Baseline, stored_baselines, validation_scale
from bed_train.study.suites import SEEDS, Suite, suite_named

STORED, DREW_TRUTHS = " (stored)", " (drawn truths)"
CALL_HEADINGS = {"training_calls": "Calls in training", "playing_calls": "Calls a problem"}
_ACCESS_COLUMNS = ("track", "drew_truths", *CALL_HEADINGS)
_THRESHOLDS = np.arange(-50, 126) / 100
_N_BLOCKS = 100  # the problems are resampled in this many blocks, which is faster and has the same variance
ByTask = dict[str, Runs]


def scaled(scores: np.ndarray, zero: np.ndarray, one: np.ndarray) -> np.ndarray:
    """`scores (seeds, problems)`, normalised so that the mean is 0 for the anchor `zero (problems,)` and 1 for `one`.

    A run's scaled score is a ratio of two means over the same problems. Each value is the run's score plus that
    problem's first-order effect on the ratio, so the noise that a run shares with the anchors widens no interval.
    """
    gains, span = scores.astype(np.float32).astype(float) - zero, one.astype(float) - zero
    ratio = gains.mean(1, keepdims=True) / span.mean()
    return ratio + (gains - ratio * span) / span.mean()


class SuiteResults(StudyResults):
    """What `run_study` returns for a suite. Its tables of all tasks are in scaled scores."""

    _TABLES = (*StudyResults._TABLES, "standings", "baselines", "profile", "stored_learning")

    @cached_property
    def suite(self) -> Suite:
        """The tasks, the budget and the anchors."""
        return suite_named(str(self.grid.suite))

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each task, agent and seed, with its score before and after scaling.

        Where a suite scores by the posterior, the realised score stands beside them.
        """
        places = [place for place in self.outcomes for _ in (self.grid.seeds if place.seed is None else [place.seed])]
        by_run = [self._scaled(place.env, self._values(place)[None, :, -1], 1).values.mean() for place in places]
        table = super().scores.assign(scaled=np.round(by_run, 12))
        if not any(task.by_posterior for task in self.suite.tasks.values()):
            return table
        return table.assign(
            realised=[self.outcomes[each].comparison.values(each.agent)[:, -1].mean() for each in places]
        )

    @cached_property
    def learning(self) -> pd.DataFrame:
        """The validation score of each trained run, by the steps that it had trained on, before and after scaling."""
        return self._with_scaled(super().learning, self.grid.validation_episodes)

    @cached_property
    def stored_learning(self) -> pd.DataFrame:
        """The same for the stored baselines."""
        rows = [
            (env, name + STORED, seed, *point)
            for env in self.grid.envs
            for name, each in self._stored.items()
            for seed, curve in zip(SEEDS, each.runs.get(env, {}).get("learning", []), strict=False)
            for point in curve
        ]
        return self._with_scaled(pd.DataFrame(rows, columns=LEARNING_COLUMNS), self.suite.validation_episodes)

    @cached_property
    def access(self) -> dict[str, Access]:
        """Each agent's and baseline's use of the model: its runs' mean calls, and all that any run used."""
        runs: dict[str, list[Access]] = defaultdict(list)
        for place, outcome in self.outcomes.items():
            runs[place.agent].append(outcome.access or Access())
        for name, baseline in self._stored.items():
            stored = [baseline.runs[env] for env in self.grid.envs if env in baseline.runs]
            runs[name + STORED] = [Access(**each) for run in stored for each in run.get("access", [])]
        return {agent: Access.mean(each) for agent, each in runs.items() if each}

    @cached_property
    def standings(self) -> pd.DataFrame:
        """Each agent and baseline, best first: its interquartile mean with the 95% interval, and each task's mean.

        In a suite with tracks, the model-free agents come first, and further columns give each one's `Access`.
        """
        rows = []
        for agent, runs in (self._study_runs | self.stored_runs).items():
            complete = self._on_all_tasks(runs)
            overall = estimate_cells(seeds.interquartile_mean(complete)) if complete else [np.nan] * 3
            by_task = [runs[env].values.mean() if env in runs else np.nan for env in self.grid.envs]
            rows.append([agent, *overall, *by_task])
        table = pd.DataFrame(rows, columns=["agent", *estimate_columns("iqm"), *self.grid.envs]).round(12)
        table = table.sort_values("iqm", ascending=False, kind="stable", ignore_index=True)
        if not self.suite.has_tracks:
            return table
        for column in _ACCESS_COLUMNS:
            table[column] = [getattr(self.access[agent], column) for agent in table["agent"]]
        return table.sort_values("track", key=lambda tracks: tracks.map(TRACKS.index), kind="stable", ignore_index=True)

    @cached_property
    def baselines(self) -> pd.DataFrame:
        """Each agent minus each stored baseline on the same problems, in scaled scores: by task, and over all."""
        return paired_table(self._against_baselines())

    @cached_property
    def profile(self) -> pd.DataFrame:
        """The performance profile: for each agent and threshold, the share of its runs that score at least that."""
        rows = []
        for agent, runs in (self._study_runs | self.stored_runs).items():
            if complete := self._on_all_tasks(runs):
                scores = np.concatenate([each.values.mean(1) for each in complete]).round(12)
                rows += [(agent, threshold, np.mean(scores >= threshold)) for threshold in _THRESHOLDS]
        return pd.DataFrame(rows, columns=["agent", "threshold", "share"])

    def save(self, folder: PathLike) -> None:
        """Write what any study does, and the standings, the differences from the baselines and the profile."""
        super().save(folder)
        ranked = self.standings.dropna(subset="iqm")
        agents = [*self.summary["agent"], *self.stored_learning["agent"]]  # in the order of the other figures' styles
        figure = profile_figure(ranked, self.profile, agents) if len(ranked) else None
        write_figure(Path(folder).expanduser(), "profile", figure)

    def _note(self) -> str:
        note = (
            f"Suite {self.suite.name}, with {self.suite.steps:,} steps of training. A task's score is 0 for "
            f"{self.suite.zero}, and 1 for the optimum or the best known. "
            "Brackets hold 95% intervals over seeds and problems."
        )
        is_official = len(self.grid.envs) == len(self.suite.tasks) and sorted(self.grid.seeds) == list(SEEDS)
        if is_official:
            return note
        return f"{note} This is not the suite's score, which takes every task and seeds 0 to 2."

    def _report_tables(self) -> list[pd.DataFrame]:
        standings = self.standings
        text = report.readable(standings).join(standings[self.grid.envs].map(number))
        rankings = [text]
        if self.suite.has_tracks:
            calls = standings[list(CALL_HEADINGS)].map(report.count).rename(columns=CALL_HEADINGS)
            is_free = standings["track"] == MODEL_FREE
            text["Agent"] += np.where(standings["drew_truths"] & is_free, DREW_TRUTHS, "")
            free, with_access = text[is_free], text.join(calls)[~is_free]
            rankings = [
                free.rename(columns={"Agent": "Model-free"}),
                with_access.rename(columns={"Agent": "Model-access"}),
            ]
        differences = [table[table["env"] == POOLED].drop(columns="env") for table in (self.pairs, self.baselines)]
        return [*rankings, *map(report.readable, differences)]

    def _learning_curves(self) -> tuple[pd.DataFrame, bool]:
        if not len(self.learning):
            return self.learning, True
        curves = pd.concat([each for each in (self.learning, self.stored_learning) if len(each)])
        return curves.assign(score=curves["scaled"]), True

    def _with_scaled(self, learning: pd.DataFrame, episodes: int) -> pd.DataFrame:
        """Learning curves, each point of which is of so many `episodes`, with a column of scaled scores."""
        scales = {env: validation_scale(self.suite, env, episodes) for env in learning["env"].unique()}
        zero, one = np.array([scales[env] for env in learning["env"]]).reshape(-1, 2).T
        return learning.assign(scaled=(learning["score"] - zero) / (one - zero))

    def _pooled(self) -> dict[str, list[Runs]]:
        return {agent: complete for agent, runs in self._study_runs.items() if (complete := self._on_all_tasks(runs))}

    def _against_baselines(self) -> Iterator[tuple[str, str, str, list[Runs], list[Runs]]]:
        for agent, ours in self._study_runs.items():
            for other in self.standings["agent"][self.standings["agent"].isin(self.stored_runs)]:
                theirs = self.stored_runs[other]
                yield from ((env, agent, other, [ours[env]], [theirs[env]]) for env in ours if env in theirs)
                if self._on_all_tasks(ours) and self._on_all_tasks(theirs):
                    yield POOLED, agent, other, self._on_all_tasks(ours), self._on_all_tasks(theirs)

    def _on_all_tasks(self, runs: ByTask) -> list[Runs]:
        """The runs on every task, or none if a task lacks them."""
        return [runs[env] for env in self.grid.envs] if len(runs) == len(self.grid.envs) else []

    @cached_property
    def _study_runs(self) -> dict[str, ByTask]:
        """The study's agents. A task on which a seed failed is left out, since the seeds that are left may flatter."""
        agents: dict[str, ByTask] = {}
        failed = {place[:2] for place in self.failures}
        for env, finals in self._final_scores.items():
            for agent, runs in finals.items():
                if (env, agent) not in failed:
                    agents.setdefault(agent, {})[env] = self._scaled(env, runs.values, len(self.grid.seeds))
        return agents

    @cached_property
    def stored_runs(self) -> dict[str, ByTask]:
        """The scaled scores of each stored baseline, on the tasks that it has been run on."""
        return {
            name + STORED: {
                env: self._scaled(env, each.scores[env], len(SEEDS)) for env in self.grid.envs if env in each.scores
            }
            for name, each in self._stored.items()
            if each.scores.keys() & self.grid.envs
        }

    @cached_property
    def _stored(self) -> dict[str, Baseline]:
        return stored_baselines(self.suite)

    def _scaled(self, env: str, scores: np.ndarray, runs: int) -> Runs:
        """One task's `scores`, scaled to its anchors.

        An agent that played once counts as all of the `runs`, so that an interquartile mean trims alike for all.
        """
        zero, one = (self._stored[name].scores[env].mean(0) for name in (self.suite.zero, self.suite.tasks[env].best))
        values = np.repeat(scaled(scores, zero, one), runs // len(scores), 0)
        return Runs(values, [str(problem % _N_BLOCKS) for problem in range(values.shape[1])])
