"""What stays the same through a campaign: its goal, and what is known of a run before it is made."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bed_agents.experiment.records.goal import Goal
from bed_envs.data.encoding import Column, Encoding
from bed_envs.data.space.schema import place_of
from bed_envs.data.space.space import Space
from bed_envs.data.tables import Table


class Runs(NamedTuple):
    """What is known of P runs before they are made."""

    x: np.ndarray  # (P, D), as models see them
    points: np.ndarray  # (P, W), in the space; with no columns if there is none
    costs: np.ndarray
    offsets: np.ndarray  # the weighed conditions' part of the score
    allowed: np.ndarray  # within the space, and within the limits on conditions

    def only(self, index: np.ndarray | list[int]) -> "Runs":
        """Some of the runs."""
        return Runs(*(part[index] for part in self))

    def joined(self, other: "Runs") -> "Runs":
        """These runs, and then the `other` ones."""
        return Runs(*map(np.concatenate, zip(self, other, strict=True)))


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

    def covariates(self) -> np.ndarray | None:
        """The target case `(1, G)`, if there is one."""
        return None if self.target is None else self.encoding.covariates(Table(pd.DataFrame([self.target])))

    def runs_of(self, table: Table, priced: bool = True) -> Runs:
        """A table's rows. Unless they are `priced`, they need no cost or limited column but those that are inputs."""
        if self.space:
            return self.runs_at(self.space.points(table))
        x, names = self.encoding.designs(table), self.goal.conditions if priced else self.goal.offsets
        costs = table.costs(self.cost) if self.cost and priced else np.ones(len(table))
        for name in names:
            Column(name, unit=table.fields[table.find(name)].unit).encode(table)  # it refuses what is not a number
        known = {name: table.numbers(table.find(name)) for name in names}
        return self._judged(Runs(x, x[:, :0], costs, 0 * costs, costs >= 0), known)

    def runs_at(self, points: np.ndarray) -> Runs:
        """Points of the space. They cost what its [costs] say, or else the factor that `cost` names."""
        space = self.space
        assert space is not None
        priced = {self.cost: space.costs(points)} if self.cost and space.prices else {}
        factors = {*self.goal.conditions, *filter(None, [self.cost])} - priced.keys()
        known = priced | {name: points[:, place_of(space.columns, name)] for name in factors}
        costs = known[self.cost] if self.cost else np.ones(len(points))
        return self._judged(Runs(space.encode(points), points, costs, 0 * costs, space.contains(points)), known)

    def record(self, table: Table, point: np.ndarray) -> dict[str, str]:
        """The cells of a new row of `table` for a point of the space."""
        assert self.space is not None
        cost = {self.cost: f"{self.runs_at(point[None]).costs[0]:.6g}"} if self.cost else {}
        return cost | {table.find(name): cell for name, cell in self.space.record(point).items()}

    def covering(self, table: Table) -> Self:
        """The setup for a table that has grown, perhaps by new levels."""
        return self if self.space else replace(self, encoding=self.encoding.with_levels_of(table))

    def _judged(self, runs: Runs, known: dict[str, np.ndarray]) -> Runs:
        """The runs with the weights and the limits on the conditions that are `known`."""
        offsets = sum((weight * known[name] for name, weight in self.goal.offsets.items()), runs.offsets)
        meets = [screen.holds(known[screen.column]) for screen in self.goal.screens if screen.column in known]
        return runs._replace(offsets=offsets, allowed=np.all([runs.allowed, *meets], 0))
