"""Tuning a learner: every setting trains once on every task, and each task then uses its best.

The settings share the steps of one run. They train with a seed that the suite doesn't use, and are scored on validation
problems. tuning.csv has every try.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from bed_agents.core.external import as_agent
from bed_envs.adapters.registry import make_task
from bed_envs.support.files import write_atomically
from bed_train.study.learners import Training, validation_score
from results.board.rows import Options, Row

RECORD = Path(__file__).parent / "tuning.csv"
SEED = 100
Key = tuple[str, str, int, str, str]  # the suite, the agent, its revision, the task, and the setting as JSON


@dataclass(frozen=True)
class Try:
    """One setting of a row on one task."""

    row: Row
    task: str
    setting: Options

    def __str__(self) -> str:
        return f"{self.row.suite.name} {self.row.name} on {self.task}, tuning {json.dumps(self.setting)}"

    @property
    def key(self) -> Key:
        """Its entry in the record."""
        return self.row.suite.name, self.row.name, self.row.revision, self.task, json.dumps(self.setting)

    def run(self) -> float:
        """Train, and return the validation score."""
        suite, table = self.row.suite, self.row.suite.tasks[self.task]
        options = {**self.row.options, **self.setting, "steps": suite.steps // len(self.row.settings)}
        rest = {"seed": SEED, "validation_episodes": 0, "device": "cpu", "threads": 1}
        with TemporaryDirectory() as folder:
            trained, _ = Training.of(table.id, table.env_kwargs, options, **rest).run(Path(folder))
        held_out = make_task(table.id, **table.env_kwargs).validation()
        agent = as_agent(trained, held_out)
        return validation_score(agent, held_out, suite.validation_episodes, None, table.by_posterior)

    def keep(self, score: float) -> None:
        """Add its score to the record."""
        record = pd.read_csv(RECORD)
        record.loc[len(record)] = *self.key, float(f"{score:.5g}")
        write_atomically(RECORD, record.to_csv(index=False, lineterminator="\n"))


def tries(row: Row) -> list[Try]:
    """All the tuning of a row."""
    return [Try(row, task, setting) for task in row.suite.tasks for setting in row.settings]


def recorded() -> dict[Key, float]:
    """The validation score of every try that has been made."""
    return {entry[:-1]: entry[-1] for entry in pd.read_csv(RECORD).itertuples(index=False)}


def best_setting(row: Row, task: str) -> Options | None:
    """The first setting with the best validation score on a task, or None while a try is missing."""
    scores = recorded()
    found = [scores.get(Try(row, task, setting).key) for setting in row.settings]
    if None in found:
        return None
    return row.settings[found.index(max(found))] if found else {}
