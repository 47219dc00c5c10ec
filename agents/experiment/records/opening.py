"""From a user's table and options to the setup and the ledger of a new experiment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.goal import Goal, Limit
from bed_agents.experiment.records.ledger import FAILED, Ledger
from bed_agents.experiment.records.matching import read_case
from bed_agents.experiment.setup import Setup, choose_encoding
from bed_agents.experiment.space.schema import place_of
from bed_agents.experiment.space.space import Space
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Names, Table, listed, plain
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, real_path


@dataclass(frozen=True, kw_only=True)
class Request:
    """`Experiment`'s arguments, with columns as the user spelled them."""

    source: pd.DataFrame | PathLike | None
    sheet: str | None
    goal: Goal
    top: int
    space: Space | None
    cost: str | None
    cheap: str | None
    cheap_cost: float | None
    decision: str | None
    target: Any
    ignore: Names
    keep: Names
    categorical: Names
    failed: list[Any]
    agent: str | None

    def __post_init__(self) -> None:
        if (self.decision is None) != (self.target is None):
            raise BedError("Choosing a treatment needs both the decision column and the target case.")
        if (self.cheap is None) != (self.cheap_cost is None):
            raise BedError("A cheap assay needs both its column, cheap, and what it costs, cheap_cost.")
        if self.decision is not None and (self.space or self.cheap or len(self.goal.columns) > 1 or self.goal.limits):
            raise BedError("A choice of treatment takes one outcome and a table: no space, require, weigh or cheap.")
        if self.space and self.cheap:
            raise BedError("A cheap assay screens a list of candidates. Give a table of them, and no space.")
        if self.source is None and not self.space:
            raise BedError("Give a table of candidates, or a space of factors.")

    def open(self) -> tuple[Setup, Ledger, list[str]]:
        """The setup, the ledger, and notes on how the table was read."""
        table = self._table()
        goal, cheap, cost = self._goal(table), *(name and table.find(name) for name in (self.cheap, self.cost))
        if cheap in goal.columns or cost == goal.outcome or (cost and cost == cheap):
            raise BedError("The outcome, the cheap assay and the cost each need a column of their own.")
        outcomes = goal.columns + ([cheap] if cheap else [])
        columns = {name: table.results(name, self.failed) for name in outcomes}
        failed = np.any([each.failed for each in columns.values()], 0) & np.isnan(columns[goal.outcome].values)
        results = {name: each.values for name, each in columns.items()} | {FAILED: np.where(failed, 1.0, np.nan)}

        encoding, notes = self._encoding(table, outcomes, cost)
        target = None if self.target is None else read_case(self.target, encoding.inputs, table, "The target", False)
        options: dict[str, Any] = {"top": self.top, "space": self.space, "cheap_cost": self.cheap_cost}
        setup = Setup(goal=goal, encoding=encoding, target=target, cost=cost, cheap=cheap, **options)
        return setup, Ledger(table, results), notes + [note for each in columns.values() for note in each.notes]

    def _table(self) -> Table:
        space, source, as_text = self.space, self.source, [*listed(self.ignore), *listed(self.categorical)]
        if space is None:
            assert source is not None
            return Table.read(source, [self.goal.outcome], as_text, sheet=self.sheet)
        labelled = [column.name for column in space.encoding.inputs if column.levels]
        for name in {*map(plain, self.goal.columns)} & {*map(plain, space.names)}:
            raise BedError(f"{name!r} is a factor of the space, so it is no outcome. To limit it, narrow its range.")
        if (
            self.cost
            and not space.prices
            and plain(self.cost) not in {*map(plain, space.names)} - {*map(plain, labelled)}
        ):
            raise BedError(f"The cost {self.cost!r} of a new run is not known. Add [costs] to the space.")
        if self.cost and not space.prices and space.encoding.inputs[place_of(space.columns, self.cost)].low < 0:
            raise BedError(f"The cost {self.cost!r} can be negative. Raise its low.")
        is_new = source is None or (
            len(source.columns) == 0 if isinstance(source, pd.DataFrame) else not real_path(source).exists()
        )
        if is_new and self.sheet is None:
            names = {plain(name): name for name in [*space.names, *filter(None, [self.cost]), *self.goal.columns]}
            names |= {plain(name): name for name in space.names}
            return Table(pd.DataFrame(columns=list(names.values())), as_text=labelled)
        source = pd.DataFrame() if source is None else source
        return Table.read(source, [self.goal.outcome], [*as_text, *labelled], allow_empty=True, sheet=self.sheet)

    def _goal(self, table: Table) -> Goal:
        """The goal in the table's spelling. A limit on a column that has a number for each run to come is a screen."""
        outcome = table.find(self.goal.outcome)
        weights: Mapping[str, float] = {table.find(name): weight for name, weight in self.goal.weights.items()}
        if outcome in weights:
            raise BedError(f"The outcome {outcome!r} has the weight 1. Weigh the other columns against it.")
        to_come = np.isnan(table.fields[outcome].values).any()
        limits: list[Limit] = []
        screens: list[Limit] = []
        for limit in self.goal.limits:
            try:
                name = table.find(limit.column)
            except BedError as error:
                raise BedError(f"The limit on {limit.column!r}: {error}") from error
            known = to_come and not self.space and np.isfinite(table.fields[name].values).all()
            (screens if known and name not in weights else limits).append(replace(limit, column=name))
        return Goal(outcome, self.goal.minimize, weights, limits, screens)

    def _encoding(self, table: Table, outcomes: list[str], cost: str | None) -> tuple[Encoding, list[str]]:
        skip = [*outcomes, *table.select(self.ignore)]
        if self.space:
            used = [*skip, cost, *map(table.find, self.space.names)]
            unused = [
                f"Column {name!r} is not in the space, so it is not used." for name in table.fields if name not in used
            ]
            return self.space.encoding, table.notes + unused
        skip += [cost] if cost and cost not in table.select(self.keep) else []
        treatment = None if self.decision is None else table.find(self.decision)
        return choose_encoding(table, skip, self.keep, self.categorical, treatment, self.agent)
