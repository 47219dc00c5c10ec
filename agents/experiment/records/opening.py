"""From a user's table and options to the setup and the ledger of a new experiment."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.core.registry import agent_names
from bed_agents.experiment.records.goal import Goal, as_shown, parse_limits
from bed_agents.experiment.records.matching import read_case
from bed_agents.experiment.records.setup import Setup
from bed_agents.experiment.records.table_ledger import FAILED, TableLedger
from bed_envs.data.encoding import Encoding
from bed_envs.data.space.space import Space
from bed_envs.data.tables import Names, Table, listed, plain
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, real_path


@dataclass(frozen=True, kw_only=True)
class Request:
    """`Experiment`'s arguments, with columns as the user spelled them."""

    source: pd.DataFrame | PathLike | None
    sheet: str | None
    outcome: str
    minimize: bool
    weights: dict[str, float]
    require: list[str]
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
        if self.decision is not None and (self.space or self.cheap or self.weights or self.require):
            raise BedError("A choice of treatment takes one outcome and a table: no space, require, weigh or cheap.")
        if self.space and self.cheap:
            raise BedError("A cheap assay screens a list of candidates. Give a table of them, and no space.")
        if self.source is None and not self.space:
            raise BedError("Give a table of candidates, or a space of factors.")

    def open(self) -> tuple[Setup, TableLedger, list[str]]:
        """The setup, the ledger, and notes on how the table was read."""
        named = [*self.weights, *(limit.column for limit in parse_limits(self.require))]
        table = self._table(named)
        cheap, cost = (name and table.find(name) for name in (self.cheap, self.cost))
        goal, remarks = self._goal(table, [*map(table.find, named)], cost)
        if cheap in goal.columns + goal.conditions or cost == goal.outcome or (cost and cost == cheap):
            raise BedError("The outcome, the cheap assay and the cost each need a column of their own.")
        outcomes = goal.columns + ([cheap] if cheap else [])
        columns = {name: table.results(name, self.failed) for name in outcomes}
        failed = np.any([each.failed for each in columns.values()], 0) & np.isnan(columns[goal.outcome].values)
        results = {name: each.values for name, each in columns.items()} | {FAILED: np.where(failed, 1.0, np.nan)}

        encoding, notes = self._encoding(table, outcomes, cost)
        target = None if self.target is None else read_case(self.target, encoding.inputs, table, "The target", False)
        options: dict[str, Any] = {"top": self.top, "space": self.space, "cheap_cost": self.cheap_cost}
        setup = Setup(goal=goal, encoding=encoding, target=target, cost=cost, cheap=cheap, **options)
        return (
            setup,
            TableLedger(table, results),
            notes + remarks + [n for each in columns.values() for n in each.notes],
        )

    def _table(self, named: list[str]) -> Table:
        space, source, as_text = self.space, self.source, [*listed(self.ignore), *listed(self.categorical)]
        if space is None:
            assert source is not None
            return Table.read(source, [self.outcome], as_text, sheet=self.sheet)
        labelled = [column.name for column in space.encoding.inputs if column.levels]
        lowest = {plain(column.name): column.low for column in space.encoding.inputs if not column.levels}
        if plain(self.outcome) in map(plain, space.names):
            raise BedError(f"{self.outcome!r} is a factor of the space, so it is no outcome.")
        for name in {*map(plain, named)} & {*map(plain, labelled)}:
            raise BedError(f"{name!r} holds labels, so it takes no limit or weight. Use an [[exclude]] rule.")
        if self.cost and not space.prices and plain(self.cost) not in lowest:
            raise BedError(f"The cost {self.cost!r} of a new run is not known. Add [costs] to the space.")
        if self.cost and not space.prices and lowest[plain(self.cost)] < 0:
            raise BedError(f"The cost {self.cost!r} can be negative. Raise its low.")
        is_new = source is None or (
            len(source.columns) == 0 if isinstance(source, pd.DataFrame) else not real_path(source).exists()
        )
        if is_new and self.sheet is None:
            names: dict[str, str] = {}
            for name in [*space.names, *filter(None, [self.cost]), self.outcome, *named]:
                names.setdefault(plain(name), name)
            return Table(pd.DataFrame(columns=list(names.values())), as_text=labelled)
        source = pd.DataFrame() if source is None else source
        return Table.read(source, [self.outcome], [*as_text, *labelled], allow_empty=True, sheet=self.sheet)

    def _goal(self, table: Table, named: list[str], cost: str | None) -> tuple[Goal, list[str]]:
        """The goal in the table's spelling and units, and notes on the columns whose kind the table leaves open."""
        outcome = table.find(self.outcome)
        weights = {table.find(name): weight for name, weight in self.weights.items()}
        if outcome in weights:
            raise BedError(f"The outcome {outcome!r} has the weight 1. Weigh the other columns against it.")
        limits = parse_limits(self.require, partial(self._limit_value, table))
        limits = [replace(limit, column=table.find(limit.column)) for limit in limits]
        kept = [name for name in listed(self.keep) if "*" not in str(name)]
        stated = [cost, *map(table.find, self.space.names if self.space else kept)]
        open_ones = [] if self.space else [name for name in dict.fromkeys(named) if name not in [outcome, *stated]]
        found, notes = self._conditions(table, outcome, open_ones)
        known = {*stated, *found} - {outcome}
        goal = Goal(
            outcome=outcome,
            minimize=self.minimize,
            weights={name: weight for name, weight in weights.items() if name not in known},
            offsets={name: weight for name, weight in weights.items() if name in known},
            limits=[limit for limit in limits if limit.column not in known],
            screens=[limit for limit in limits if limit.column in known],
        )
        return goal, notes

    def _limit_value(self, table: Table, column: str, typed: str) -> float:
        """A limit's number in its column's units. A mixture's part is in the space's, whatever its cells hold."""
        whole, number = self.space and self.space.whole_of(column), float(typed.rstrip("% "))
        if not whole:
            return as_shown(table, column, typed)
        return round(number * whole / 100, 12) if typed.endswith("%") or number > whole else number

    def _conditions(self, table: Table, outcome: str, names: list[str]) -> tuple[list[str], list[str]]:
        """Those of `names` that are set before a run: the rows to come have them, or they tell rows apart."""
        if not names:
            return [], []
        results, ignored = table.results(outcome, self.failed), table.select(self.ignore)
        to_come = np.isnan(results.values) & ~results.failed
        inputs = Encoding.informative(table, [outcome, *ignored, self.cheap and table.find(self.cheap)])
        found: list[str] = []
        for name in sorted(names, key=lambda each: np.isnan(table.fields[each].values).any()):
            values, others = table.fields[name].values, [each for each in inputs if each in found or each not in names]
            alike = table.cells.groupby(others).ngroup() if others else pd.Series(0, table.cells.index)
            filled, scatter = np.isfinite(values), _scatter(values, alike)
            in_advance = filled[to_come].mean() if to_come.any() else 1.0
            if name in ignored:
                is_set = filled.all() and to_come.any()
            elif filled.all():  # unless it varies as little between replicates as the outcome does
                is_set = to_come.any() or not (0 < scatter < 0.05 and _scatter(results.values, alike) < 0.25)
            else:  # then the gap is a slip, and is refused
                is_set = (in_advance > 0.5 and scatter > 0.5) or (in_advance >= 0.8 and to_come.sum() >= 5)
            found += [name] * bool(is_set)
        note = "Every row has {!r}, so it is read as a condition. If it is measured, name it under ignore."
        return found, [] if to_come.any() else [note.format(name) for name in found]

    def _encoding(self, table: Table, outcomes: list[str], cost: str | None) -> tuple[Encoding, list[str]]:
        """The space's encoding, or the one that the agent was trained with, or else one fitted to the table."""
        skip = [*outcomes, *table.select(self.ignore)]
        if self.space:
            used = [*skip, cost, *map(table.find, self.space.names)]
            unused = [
                f"Column {name!r} is not in the space, so it is not used." for name in table.fields if name not in used
            ]
            return self.space.encoding, table.notes + unused
        skip += [cost] if cost and cost not in table.select(self.keep) else []
        treatment = None if self.decision is None else table.find(self.decision)
        saved = self.agent and card_of(self.agent).get("identity", {}).get("column encoding")
        if not saved:  # the order of the columns in a file should not matter
            encoding, notes = Encoding.fit(table, skip, self.keep, self.categorical, treatment)
            return replace(encoding, inputs=sorted(encoding.inputs, key=lambda column: plain(column.name))), notes
        encoding = Encoding.from_dict(saved)
        if unseen := Encoding.informative(table, [*skip, treatment, *(table.find(c.name) for c in encoding.inputs)]):
            raise BedError(
                f"{self.agent} was trained without the columns {unseen}, which vary here. "
                "Keep the rows of one value, ignore those columns, or choose another agent."
            )
        if bool(encoding.treatment) != bool(treatment):
            purpose = "rank rows" if treatment else "choose a treatment"
            raise BedError(f"{self.agent} was trained to {purpose}. Choose another agent.")
        return encoding, list(table.notes)


def card_of(agent: str) -> dict[str, Any]:
    """The card of the trained model whose path is `agent`; empty for any other agent."""
    if agent in agent_names() or not (Path(agent).exists() or Path(f"{agent}.zip").exists()):
        return {}
    from bed_agents.tndp import storage

    return storage.read(agent)[0]


def _scatter(values: np.ndarray, groups: pd.Series) -> float:
    """The variance of `values (n,)` within the `groups`, as a share of all of it; NaN if no group has two."""
    column = pd.Series(values).where(np.isfinite(values))
    return float(column.groupby(groups).var().mean() / (column.var() or np.nan))
