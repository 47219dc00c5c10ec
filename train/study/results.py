"""The results of a study, as DataFrames and as files."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.files import PathLike, guard_text, write_atomically
from bed_eval import seeds
from bed_eval.comparison import Comparison
from bed_eval.seeds import Runs
from bed_eval.statistics import Estimate
from bed_train.study import report
from bed_train.study.cells import CellResult
from bed_train.study.figures import write_figures
from bed_train.study.grid import Grid, Place
from bed_train.supervisor import net_utility

POOLED = "all tasks"
LEARNING_COLUMNS = ["env", "agent", "seed", "steps", "score"]


@dataclass
class StudyResults:
    """What `run_study` returns. Printing it gives the Markdown report. A score is a run's mean final net utility.

    Attributes:
        grid: the study.
        outcomes: each finished cell, by (env, agent, seed). The seed of a ready agent is None.
        failures: the error of each cell that failed.
    """

    grid: Grid
    outcomes: dict[Place, CellResult]
    failures: dict[Place, str]
    _TABLES: ClassVar[tuple[str, ...]] = "scores", "summary", "pairs", "learning"

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A row for each env, agent and seed. A ready agent plays once, and has that score for every seed."""
        rows = [
            (place.env, place.agent, seed, self._values(place)[:, -1].mean())
            for place in self.outcomes
            for seed in (self.grid.seeds if place.seed is None else [place.seed])
        ]
        return pd.DataFrame(rows, columns=["env", "agent", "seed", "score"])

    @cached_property
    def summary(self) -> pd.DataFrame:
        """Each agent's mean and interquartile mean, with 95% intervals over seeds and problems."""
        rows = [
            (
                env,
                agent,
                sum(len(each.values) for each in runs),
                *estimate_cells(seeds.mean(runs)),
                *estimate_cells(seeds.interquartile_mean(runs)),
            )
            for env, agents in self._runs_by_task()
            for agent, runs in agents.items()
        ]
        return pd.DataFrame(rows, columns=["env", "agent", "runs", *estimate_columns("mean"), *estimate_columns("iqm")])

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """Each agent against each one before it: its mean minus the other's, and the chance that it does better."""
        return paired_table(
            (env, agent, other, agents[agent], agents[other])
            for env, agents in self._runs_by_task()
            for other, agent in combinations(agents, 2)
        )

    @cached_property
    def learning(self) -> pd.DataFrame:
        """The validation score of each trained run, by the steps that it had trained on."""
        rows = [(*place, *point) for place, outcome in self.outcomes.items() for point in outcome.learning]
        return pd.DataFrame(rows, columns=LEARNING_COLUMNS)

    def values(self, env: str, agent: str) -> np.ndarray:
        """The net utility `(seeds, episodes, T + 1)` of an agent's finished runs."""
        runs = [self._values(place) for place in self.outcomes if place[:2] == (env, agent)]
        if not runs:
            raise BedError(f"This study has no finished run of {agent!r} on {env!r}.")
        return np.stack(runs)

    def comparison(self, env: str, seed: int) -> Comparison:
        """One seed of every agent on a task, with all scores and each episode's designs."""
        check_choice("env", env, dict.fromkeys(place.env for place in self.outcomes))
        check_choice("seed", seed, self.grid.seeds)
        on_task = {place: each.comparison for place, each in self.outcomes.items() if place.env == env}
        agents = {
            place.agent: each.agents[place.agent] for place, each in on_task.items() if place.seed in (seed, None)
        }
        first = next(iter(on_task.values()))
        return Comparison(first.settings, first.data_sets, agents)

    def markdown(self) -> str:
        """The summary, the pairs and any failures."""
        failures = {str(place): reason for place, reason in self.failures.items()}
        return report.markdown(self._note(), self._report_tables(), failures)

    def latex(self) -> str:
        """The summary and the pairs, as two booktabs tables."""
        return report.latex(self._report_tables())

    def save(self, folder: PathLike) -> None:
        """Write the tables as CSV, Markdown and LaTeX, and the figures as PNG and PDF."""
        folder = Path(folder).expanduser()
        failures = [(*place, why) for place, why in self.failures.items()]
        tables = {name: getattr(self, name) for name in self._TABLES}
        tables["failures"] = pd.DataFrame(failures, columns=["env", "agent", "seed", "error"], dtype=object)
        for name, table in tables.items():
            guarded = table.map(lambda cell: guard_text(cell) if isinstance(cell, str) else cell)
            write_atomically(folder / f"{name}.csv", guarded.to_csv(index=False, lineterminator="\n"))
        write_atomically(folder / "report.md", self.markdown())
        write_atomically(folder / "tables.tex", self.latex())
        values = {place[:2]: self.values(*place[:2]) for place in self.outcomes}
        write_figures(folder, self.summary, self.scores, values, *self._learning_curves())

    def __str__(self) -> str:
        return self.markdown()

    def _values(self, place: Place) -> np.ndarray:
        """One run's score for each episode and step, `(episodes, T + 1)`."""
        return net_utility(
            self.outcomes[place].comparison.agents[place.agent].curves, self.grid.by_posterior(place.env)
        )

    def _learning_curves(self) -> tuple[pd.DataFrame, bool]:
        """The curves to draw, as in `learning`, and whether their scores are scaled."""
        return self.learning, False

    def _note(self) -> str:
        return (
            "A score is the mean final net utility. Brackets hold 95% intervals over seeds and problems; "
            "for one run on a task, they cover the problems alone."
        )

    def _report_tables(self) -> list[pd.DataFrame]:
        return [report.readable(self.summary), report.readable(self.pairs)]

    def _runs_by_task(self) -> Iterator[tuple[str, dict[str, list[Runs]]]]:
        """Each task's agents with their runs; and then those that ran on all, with their scaled runs on each."""
        for env, agents in self._final_scores.items():
            yield env, {agent: [runs] for agent, runs in agents.items()}
        yield POOLED, self._pooled()

    @cached_property
    def _final_scores(self) -> dict[str, dict[str, Runs]]:
        finals: dict[str, dict[str, Runs]] = {}
        for (env, agent), each in {place[:2]: each for place, each in self.outcomes.items()}.items():
            finals.setdefault(env, {})[agent] = Runs(self.values(env, agent)[:, :, -1], each.comparison.data_sets)
        return finals

    def _pooled(self) -> dict[str, list[Runs]]:
        pooled: dict[str, list[Runs]] = {}
        for env, agents in self._final_scores.items():
            low, high = self.grid.table(env).scale
            for agent, runs in agents.items():
                pooled.setdefault(agent, []).append(Runs((runs.values - low) / (high - low), runs.groups))
        return {agent: runs for agent, runs in pooled.items() if len(runs) == len(self.grid.envs) > 1}


def paired_table(pairs: Iterable[tuple[str, str, str, list[Runs], list[Runs]]]) -> pd.DataFrame:
    """For each (task, agent, other, runs, runs): agent minus other, and the chance that the agent does better."""
    rows = [
        (
            env,
            agent,
            other,
            *estimate_cells(seeds.difference(ours, theirs)),
            *estimate_cells(seeds.probability_of_improvement(ours, theirs)),
        )
        for env, agent, other, ours, theirs in pairs
    ]
    columns = ["env", "agent", "other", *estimate_columns("difference"), *estimate_columns("improvement")]
    return pd.DataFrame(rows, columns=columns)


def estimate_cells(estimate: Estimate) -> tuple[Any, ...]:
    """An estimate and its interval, as cells of a row."""
    return float(estimate.mean), float(estimate.low), float(estimate.high)


def estimate_columns(name: str) -> list[str]:
    """The names of the columns that `estimate_cells` fills."""
    return [name, f"{name}_low", f"{name}_high"]
