"""One run of a stored baseline, and its way into the package.

A finished run is a small file in the folder cells/, to be committed. Once a task has all its seeds, they move into the
baseline's file, which ships. A row that is being measured again moves only when it is whole, so it is never a mixture.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bed_agents import Unsupported, make_agent
from bed_agents.core.external import as_agent
from bed_envs.adapters.registry import make_env, make_task, task_of
from bed_envs.core.fingerprint import fingerprint
from bed_envs.support.errors import BedError
from bed_envs.support.files import write_atomically
from bed_train.study.cells import CellResult
from bed_train.study.grid import read_grid
from bed_train.study.learners import validation_score
from bed_train.study.planning import plan_cells
from bed_train.study.stored import Baseline, path_of
from bed_train.study.suites import SEEDS
from bed_train.supervisor import net_utility
from results.board.rows import Row
from results.board.tuning import best_setting

FOLDER = Path(__file__).parent / "cells"
WORK = Path(__file__).parents[2] / "runs" / "results"  # checkpoints and logs, which are not committed
_BY_SEED = ("access", "learning", "realised")  # the entries of a stored run that are lists, with an item for each seed


@dataclass(frozen=True)
class Run:
    """One seed of a row on one task. An agent that needs no training has one run, whose seed is None."""

    row: Row
    task: str
    seed: int | None

    def __str__(self) -> str:
        return f"{self.row.suite.name} {self.row.name} on {self.task}" + (
            "" if self.seed is None else f", seed {self.seed}"
        )

    @property
    def path(self) -> Path:
        """Where its result waits for the others of its task."""
        return FOLDER / f"{self.row.suite.name}.{self.row.name}.r{self.row.revision}.{self.task}.{self.seed}.npz"

    def run(self) -> Baseline:
        """Train and play, as `bed-study` does. Returns a baseline of this one run."""
        row, table = self.row, self.row.suite.tasks[self.task]
        agent, env = row.agent(self.task, best_setting(row)), make_env(table.id, **table.env_kwargs)
        about: dict[str, Any] = {"agent": agent, "fingerprint": fingerprint(task_of(env)), "revision": row.revision}
        if isinstance(agent, str):
            try:
                built = make_agent(agent, env)
            except Unsupported as refusal:
                return Baseline(cant_play={self.task: str(refusal)})
            if row.is_anchor(self.task):
                held_out, episodes = make_task(table.id, **table.env_kwargs).validation(), row.suite.validation_episodes
                about["validation"] = validation_score(
                    as_agent(built, held_out), held_out, episodes, None, table.by_posterior
                )
        result = self._result(agent)
        (curves,) = (each.curves for each in result.comparison.agents.values())
        about["access"], about["realised"] = [result.access.model_dump()], [net_utility(curves)[:, -1].mean()]
        about["learning"] = [result.learning] if result.learning else []
        return Baseline({self.task: net_utility(curves, table.by_posterior)[None, :, -1]}, {self.task: about})

    def keep(self, result: Baseline) -> None:
        """Write its result, and store whatever of its row is then ready."""
        result.write(self.path)
        store_finished(self.row)

    def _result(self, agent: str | dict[str, Any]) -> CellResult:
        suite, name = self.row.suite, self.row.name
        study = {"suite": suite.name, "tasks": [self.task], "seeds": [self.seed or 0]}
        study |= {"agents": [agent]} if isinstance(agent, str) else {"agents": [name], "train": {name: agent}}
        if not suite.has_tracks:  # the first suites store no learning curves
            study["validation_episodes"] = 0
        out = WORK / suite.name / f"revision-{self.row.revision}"
        cells, failures = plan_cells(read_grid(study), out, [os.getcwd()], {})
        content = cells[0].run() if cells else " ".join(failures.values())
        if isinstance(content, str):
            raise BedError(content)
        write_atomically(cells[0].result, content)
        return CellResult.read(cells[0].result)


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
    return {task: [Run(row, task, seed) for seed in ([None] if row.options is None else SEEDS)] for task in tasks}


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
            baseline.scores[task] = np.concatenate([part.scores[task] for part in parts])
            by_seed = {name: [item for part in parts for item in part.runs[task][name]] for name in _BY_SEED}
            baseline.runs[task] = parts[0].runs[task] | by_seed
    baseline.write(path_of(row.suite, row.name))
    for runs in finished.values():
        for run in runs:
            run.path.unlink()
