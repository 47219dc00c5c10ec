"""What stays the same through a campaign: its goal, and how its table's rows become designs and costs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bed_agents.core.registry import agent_names
from bed_agents.experiment.goal import Goal
from bed_agents.experiment.space.schema import place_of
from bed_agents.experiment.space.space import Space
from bed_agents.tndp import storage
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Names, Table, plain
from bed_envs.support.errors import BedError


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Columns are spelled as the table spells them. `Experiment` describes the fields."""

    goal: Goal
    encoding: Encoding
    top: int = 1
    target: dict[str, str] | None = None
    space: Space | None = None
    cost: str | None = None
    cheap: str | None = None
    cheap_cost: float | None = None

    @property
    def outcomes(self) -> list[str]:
        """Every column of results, the main one first."""
        return self.goal.columns + ([self.cheap] if self.cheap else [])

    @property
    def costed(self) -> bool:
        """Whether runs differ in cost, so that a budget is in money."""
        return bool(self.cost or self.cheap)

    def designs(self, table: Table) -> np.ndarray:
        """The rows as models see them, `(n, D)`."""
        return self.space.encode(self.space.points(table)) if self.space else self.encoding.designs(table)

    def covariates(self) -> np.ndarray | None:
        """The target case `(1, G)`, if there is one."""
        return None if self.target is None else self.encoding.covariates(Table(pd.DataFrame([self.target])))

    def costs(self, table: Table) -> np.ndarray:
        """What each row's run costs, `(n,)`."""
        if self.cost is None:
            return np.ones(len(table))
        return self.point_costs(self.space.points(table)) if self.space else table.costs(self.cost)

    def point_costs(self, points: np.ndarray) -> np.ndarray:
        """The same for points of the space: by its [costs], or else the factor that `cost` names."""
        assert self.space is not None
        if self.cost is None:
            return np.ones(len(points))
        return self.space.costs(points) if self.space.prices else points[:, place_of(self.space.columns, self.cost)]

    def record(self, table: Table, point: np.ndarray) -> dict[str, str]:
        """The cells of a new row of `table` for a point of the space."""
        assert self.space is not None
        cost = {self.cost: f"{self.point_costs(point[None])[0]:.6g}"} if self.cost else {}
        return cost | {table.find(name): cell for name, cell in self.space.record(point).items()}

    def covering(self, table: Table) -> Self:
        """The setup for a table that has grown, perhaps by new levels."""
        return self if self.space else replace(self, encoding=self.encoding.with_levels_of(table))


def is_run_folder(agent: str) -> bool:
    """Whether `agent` is the path of a trained model."""
    return agent not in agent_names() and (Path(agent).exists() or Path(f"{agent}.zip").exists())


def choose_encoding(
    table: Table, skip: list[str], keep: Names, categorical: Names, treatment: str | None, agent: str | None
) -> tuple[Encoding, list[str]]:
    """The encoding that `agent` was trained with, or else one fitted to the table; and notes on it."""
    saved = agent and is_run_folder(agent) and storage.read(agent)[0]["identity"].get("column encoding")
    if not saved:  # the order of the columns in a file should not matter
        encoding, notes = Encoding.fit(table, skip, keep, categorical, treatment)
        return replace(encoding, inputs=sorted(encoding.inputs, key=lambda column: plain(column.name))), notes
    encoding = Encoding.from_dict(saved)
    known = [*skip, treatment, *(table.find(column.name) for column in encoding.inputs)]
    if unseen := Encoding.informative(table, known):
        raise BedError(
            f"{agent} was trained without the columns {unseen}, which vary here. "
            "Keep the rows of one value, ignore those columns, or choose another agent."
        )
    if bool(encoding.treatment) != bool(treatment):
        purpose = "rank rows" if treatment else "choose a treatment"
        raise BedError(f"{agent} was trained to {purpose}. Choose another agent.")
    return encoding, list(table.notes)
