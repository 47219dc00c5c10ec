"""One run of a stored baseline, and its way into the package.

A finished run is a small file in the folder cells/, to be committed. Once a task has all its runs, they move into the
baseline's file, which ships. A row that is being measured again moves only when it is whole, so it is never a mixture.
"""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bed_agents import Unsupported, make_agent
from bed_envs.adapters.registry import make_env, make_task, task_of
from bed_envs.core.fingerprint import fingerprint
from bed_envs.support.errors import BedError
from bed_envs.support.files import write_atomically
from bed_eval.playing import Curves
from bed_train.study.access import Access, metered
from bed_train.study.cells import CellResult, play_batches
from bed_train.study.grid import read_grid
from bed_train.study.learners import validation_score
from bed_train.study.planning import plan_cells
from bed_train.study.stored import Baseline, path_of
from bed_train.study.suites import PROBLEM_SEED, SEEDS
from bed_train.supervisor import net_utility
from results.board.rows import Options, Row
from results.board.tuning import best_setting

FOLDER = Path(__file__).parent / "cells"
WORK = Path(__file__).parents[2] / "runs" / "results"  # checkpoints and logs, which are not committed
Entry = dict[str, Any]  # one task's, in `Baseline.runs`


@dataclass(frozen=True)
class Run(ABC):
    """One of the runs that make up a row's scores on one task."""

    row: Row
    task: str
    number: int

    def __str__(self) -> str:
        return f"{self.row.suite.name} {self.row.name} on {self.task}, run {self.number}"

    @property
    def path(self) -> Path:
        """Where its result waits for the others of its task."""
        return FOLDER / f"{self.row.suite.name}.{self.row.name}.r{self.row.revision}.{self.task}.{self.number}.npz"

    @abstractmethod
    def run(self) -> Baseline:
        """A baseline of this one run."""

    @classmethod
    @abstractmethod
    def joined(cls, scores: list[np.ndarray], entries: list[Entry]) -> tuple[np.ndarray, Entry]:
        """A task's scores and its entry in `Baseline.runs`, from those of all its runs."""

    def keep(self, result: Baseline) -> None:
        """Write its result, and store whatever of its row is then ready."""
        result.write(self.path)
        store_finished(self.row)

    def _baseline(self, agent: str | Options, curves: Curves, access: Access, **more: Any) -> Baseline:
        table = self.row.suite.tasks[self.task]
        entry = {
            "agent": agent,
            "revision": self.row.revision,
            "fingerprint": fingerprint(make_task(table.id, **table.env_kwargs)),
            "access": [access.model_dump()],
            "realised": [net_utility(curves)[:, -1].mean()],
        }
        return Baseline({self.task: net_utility(curves, table.by_posterior)[None, :, -1]}, {self.task: entry | more})


class Seed(Run):
    """One seed of a learner, which is a cell of a study as `bed-study` runs it."""

    def run(self) -> Baseline:
        """Train with the tuned setting, and play."""
        suite, name = self.row.suite, self.row.name
        options = self.row.agent(self.task, best_setting(self.row, self.task))
        study = {"suite": suite.name, "tasks": [self.task], "seeds": [self.number]}
        study |= {"agents": [name], "train": {name: options}}
        if not suite.has_tracks:  # the first suites store no learning curves
            study["validation_episodes"] = 0
        out = WORK / suite.name / f"revision-{self.row.revision}"
        cells, failures = plan_cells(read_grid(study), out, [os.getcwd()], {})
        content = cells[0].run() if cells else " ".join(failures.values())
        if isinstance(content, str):
            raise BedError(content)
        write_atomically(cells[0].result, content)
        comparison, learning, access = CellResult.read(cells[0].result)
        return self._baseline(options, comparison.agents[name].curves, access, learning=[learning])

    @classmethod
    def joined(cls, scores: list[np.ndarray], entries: list[Entry]) -> tuple[np.ndarray, Entry]:
        """A row of scores for each seed, and an item for each in the entry's lists."""
        by_seed = {name: [entry[name][0] for entry in entries] for name in ("access", "learning", "realised")}
        return np.concatenate(scores), entries[0] | by_seed


class Part(Run):
    """An agent that needs no training, on an equal part of the test problems: by default, on all."""

    def run(self) -> Baseline:
        """Play, or find that the agent can't. An anchor also plays the validation problems."""
        suite, name = self.row.suite, self.row.agent(self.task, {})
        table = suite.tasks[self.task]
        env = make_env(table.id, **table.env_kwargs)
        task = task_of(env)
        try:
            with metered(task) as tuning:
                agent = make_agent(name, env, PROBLEM_SEED)
        except Unsupported as refusal:
            return Baseline(cant_play={self.task: str(refusal)})
        parts = np.split(np.arange(0, table.episodes, table.batch), self.row.parts.get(self.task, 1))
        with metered(task) as playing:
            curves = play_batches(env, agent, table, parts[self.number].tolist())
        access = tuning.as_training() | playing.as_playing(len(curves["utility"])) | Access.of_agent(agent)
        if not self.row.is_anchor(self.task):
            return self._baseline(name, curves, access)
        score = validation_score(agent, task.validation(), suite.validation_episodes, None, table.by_posterior)
        return self._baseline(name, curves, access, validation=score)

    @classmethod
    def joined(cls, scores: list[np.ndarray], entries: list[Entry]) -> tuple[np.ndarray, Entry]:
        """One row of scores, and the means of the parts' figures."""
        access = Access.mean([Access(**entry["access"][0]) for entry in entries])
        realised = np.mean([entry["realised"] for entry in entries])
        return np.concatenate(scores, 1), entries[0] | {"access": [access.model_dump()], "realised": [realised]}


def stored(row: Row) -> Baseline:
    """What the package holds of a row, of whatever revision."""
    path = path_of(row.suite, row.name)
    return Baseline.read(path) if path.exists() else Baseline()


def is_outdated(row: Row) -> bool:
    """Whether the package holds scores of an earlier revision of a row's agent."""
    return any(run.get("revision", 0) != row.revision for run in stored(row).runs.values())


def missing_runs(row: Row) -> list[Run]:
    """The runs of a row that are neither stored nor waiting to be."""
    return [run for runs in _unstored(row).values() for run in runs if not run.path.exists()]


def _unstored(row: Row) -> dict[str, list[Run]]:
    """The runs of each task that the package lacks, at the row's revision."""
    baseline = Baseline() if is_outdated(row) else stored(row)
    tasks = [task for task in row.suite.tasks if task not in baseline.scores | baseline.cant_play]
    if row.options is None:
        return {task: [Part(row, task, part) for part in range(row.parts.get(task, 1))] for task in tasks}
    return {task: [Seed(row, task, seed) for seed in SEEDS] for task in tasks}


def store_finished(row: Row) -> None:
    """Move the waiting runs of a row into its baseline, where they are all there."""
    unstored, replaces = _unstored(row), is_outdated(row)
    finished = {task: runs for task, runs in unstored.items() if all(run.path.exists() for run in runs)}
    if not finished or (replaces and finished.keys() != unstored.keys()):
        return
    baseline = Baseline() if replaces else stored(row)
    for task, runs in finished.items():
        parts = [Baseline.read(run.path) for run in runs]
        baseline.cant_play |= parts[0].cant_play
        if task not in baseline.cant_play:
            scores, entries = [part.scores[task] for part in parts], [part.runs[task] for part in parts]
            baseline.scores[task], baseline.runs[task] = runs[0].joined(scores, entries)
    baseline.write(path_of(row.suite, row.name))
    for runs in finished.values():
        for run in runs:
            run.path.unlink()
