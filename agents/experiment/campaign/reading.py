"""Reading a user's table and arguments into the setup and the ledger of a new experiment."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.campaign.conditions import find_conditions, rows_to_run
from bed_agents.experiment.campaign.goal import Goal
from bed_agents.experiment.campaign.history import History
from bed_agents.experiment.campaign.history_reading import HistoryReader
from bed_agents.experiment.campaign.ids import inputs_among_ids
from bed_agents.experiment.campaign.limits import in_column_units, parse_limits
from bed_agents.experiment.campaign.matching import read_case
from bed_agents.experiment.campaign.past_tables import PastTable, Sources, read_past_tables
from bed_agents.experiment.campaign.setup import Setup
from bed_agents.experiment.ledger.table import FAILED, TableLedger
from bed_agents.experiment.sheet.plan import empty_table, is_unstarted
from bed_agents.experiment.trained import model_card
from bed_envs.data.encoding import Encoding
from bed_envs.data.space.space import Space
from bed_envs.data.tables import Names, Table, as_list, plain
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike


@dataclass(frozen=True, kw_only=True)
class CampaignReader:
    """The arguments of `Experiment` that say how to read its table, with columns as the user spelled them."""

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
    history: Sources | None
    campaign: str | None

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
        if not isinstance(self.campaign, str | int | None):
            raise BedError(f"campaign must name one column, not {self.campaign!r:.80}. Join several into one.")
        if self.history is None and self.campaign is not None:
            raise BedError("campaign names a column of the history. Give the past campaigns too, as history.")
        if self.history is not None and (self.decision is not None or self.cheap):
            remedy = "Leave out the history or the cheap assay."
            if self.decision is not None:
                remedy = "To use past cases, add them to the table as rows."
            raise BedError(f"A history serves a search for the best runs, with no treatment or cheap assay. {remedy}")

    def read(self) -> tuple[Setup, TableLedger, list[str]]:
        """The setup, the ledger, and notes on how the table was read."""
        if self.history is None:
            return self._read([], [])
        past = read_past_tables(self.history, str(self.outcome), self.campaign, self.failed)
        past_columns = {name for each in past for name in each.table.fields}
        own_columns = replace(self, ignore=())._table().fields if as_list(self.ignore) else {}
        in_past = {name: _matching(past_columns, name) for name in as_list(self.ignore)}
        ignore = [name for name, found in in_past.items() if _matching(own_columns, name) or not found]
        return replace(self, ignore=ignore)._read(past, [name for found in in_past.values() for name in found])

    def _read(self, past: list[PastTable], ignored_in_past: list[str]) -> tuple[Setup, TableLedger, list[str]]:
        """`read`, once `ignore` names no column that only the `past` has."""
        table, goal_columns = self._table(), self._goal_columns()
        cheap, cost = (name and table.find(name) for name in (self.cheap, self.cost))
        goal, goal_notes = self._goal(table, [*map(table.find, goal_columns)], cost)
        if cheap in goal.columns + goal.conditions or cost == goal.outcome or (cost and cost == cheap):
            raise BedError("The outcome, the cheap assay and the cost each need a column of their own.")
        outcomes = goal.columns + ([cheap] if cheap else [])
        ledger, result_notes = self._ledger(table, outcomes)
        encoding, input_notes = self._encoding(table, outcomes, cost, past)
        history, history_notes = self._history(past, ignored_in_past, ledger, goal, encoding)
        target = None
        if self.target is not None:
            target = read_case(self.target, encoding.inputs, table, "The target", new_levels=False)
        setup = Setup(
            goal=goal,
            encoding=encoding,
            top=self.top,
            target=target,
            space=self.space,
            cost=cost,
            cheap=cheap,
            cheap_cost=self.cheap_cost,
            history=history,
        )
        return setup, ledger, input_notes + goal_notes + result_notes + history_notes

    def _goal_columns(self) -> list[str]:
        """The columns that are weighed or limited."""
        return [*self.weights, *(limit.column for limit in parse_limits(self.require))]

    def _table(self) -> Table:
        """The user's table. With a space it may have no rows, and is made up if there is none yet."""
        goal_columns = self._goal_columns()
        space, as_text = self.space, [*as_list(self.ignore), *as_list(self.categorical)]
        source = pd.DataFrame() if self.source is None else self.source
        if space is None:
            return Table.read(source, [self.outcome], as_text, sheet=self.sheet)
        self._check_against_space(space, goal_columns)
        categorical = [column.name for column in space.encoding.inputs if column.levels]
        if is_unstarted(source) and self.sheet is None:
            return empty_table([*space.names, *filter(None, [self.cost]), self.outcome, *goal_columns], categorical)
        return Table.read(source, [self.outcome], [*as_text, *categorical], allow_empty=True, sheet=self.sheet)

    def _check_against_space(self, space: Space, goal_columns: list[str]) -> None:
        if plain(self.outcome) in map(plain, space.names):
            raise BedError(f"{self.outcome!r} is a factor of the space, so it is no outcome.")
        categorical = {plain(column.name) for column in space.encoding.inputs if column.levels}
        if misused := categorical & set(map(plain, goal_columns)):
            raise BedError(f"{min(misused)!r} holds labels, so it takes no limit or weight. Use an [[exclude]] rule.")
        if self.cost and not space.prices:
            lowest = {plain(column.name): column.low for column in space.encoding.inputs if not column.levels}
            if plain(self.cost) not in lowest:
                raise BedError(f"The cost {self.cost!r} of a new run is not known. Add [costs] to the space.")
            if lowest[plain(self.cost)] < 0:
                raise BedError(f"The cost {self.cost!r} can be negative. Raise its low.")

    def _goal(self, table: Table, goal_columns: list[str], cost: str | None) -> tuple[Goal, list[str]]:
        """The goal in the table's spelling and units, and notes on the columns whose kind had to be guessed."""
        outcome = table.find(self.outcome)
        weights = {table.find(name): weight for name, weight in self.weights.items()}
        if outcome in weights:
            raise BedError(f"The outcome {outcome!r} has the weight 1. Weigh the other columns against it.")
        limits = parse_limits(self.require, partial(in_column_units, table, self.space))
        limits = [replace(limit, column=table.find(limit.column)) for limit in limits]

        kept = [name for name in as_list(self.keep) if "*" not in str(name)]
        stated = [cost, *map(table.find, self.space.names if self.space else kept)]
        in_doubt = [name for name in dict.fromkeys(goal_columns) if name not in [outcome, *stated]]
        guessed, notes = self._guess_conditions(table, outcome, in_doubt) if in_doubt and not self.space else ([], [])
        conditions = {*stated, *guessed} - {outcome}
        goal = Goal(
            outcome=outcome,
            minimize=self.minimize,
            weights={name: weight for name, weight in weights.items() if name not in conditions},
            condition_weights={name: weight for name, weight in weights.items() if name in conditions},
            limits=[limit for limit in limits if limit.column not in conditions],
            condition_limits=[limit for limit in limits if limit.column in conditions],
        )
        return goal, notes

    def _guess_conditions(self, table: Table, outcome: str, names: list[str]) -> tuple[list[str], list[str]]:
        """Those of `names` that are conditions, with a note on each if the table has no blank row to show it."""
        results, ignored = table.results(outcome, self.failed), table.select(self.ignore)
        inputs = Encoding.informative(table, [outcome, *ignored, self.cheap and table.find(self.cheap)])
        conditions = find_conditions(table, names, results, inputs, ignored)
        note = "Every row has {!r}, so it is read as a condition. If it is measured, name it under ignore."
        return conditions, [] if rows_to_run(results).any() else [note.format(name) for name in conditions]

    def _ledger(self, table: Table, outcomes: list[str]) -> tuple[TableLedger, list[str]]:
        """The results that the table has, and notes on them. A run with its main outcome has not failed."""
        columns = [table.results(name, self.failed) for name in outcomes]
        results = {name: column.values for name, column in zip(outcomes, columns, strict=True)}
        has_failed = np.any([column.failed for column in columns], axis=0) & np.isnan(columns[0].values)
        results[FAILED] = np.where(has_failed, 1.0, np.nan)
        return TableLedger(table, results), [note for column in columns for note in column.notes]

    def _encoding(
        self, table: Table, outcomes: list[str], cost: str | None, past: list[PastTable]
    ) -> tuple[Encoding, list[str]]:
        """The space's encoding, or the one that the agent was trained with, or else one fitted to the table."""
        skipped = [*outcomes, *table.select(self.ignore), *_matching(table.fields, self.campaign)]
        if self.space:
            used = [*skipped, cost, *map(table.find, self.space.names)]
            unused = [name for name in table.fields if name not in used]
            notes = [f"Column {name!r} is not in the space, so it is not used." for name in unused]
            return self.space.encoding, table.notes + notes
        if cost and cost not in table.select(self.keep):
            skipped.append(cost)
        treatment = None if self.decision is None else table.find(self.decision)
        if self.agent and (trained := model_card(self.agent).get("identity", {}).get("column encoding")):
            encoding = Encoding.from_dict(trained)
            self._check_trained_for(encoding, table, skipped, treatment)
            return encoding, list(table.notes)
        kept = table.select(self.keep)
        if treatment is None:
            kept += inputs_among_ids(table, skipped, kept + table.select(self.categorical), past)
        encoding, notes = Encoding.fit(table, skipped, kept, self.categorical, treatment)
        inputs = sorted(encoding.inputs, key=lambda column: plain(column.name))  # whatever their order in the file
        return replace(encoding, inputs=inputs), notes

    def _history(
        self, past: list[PastTable], ignored: list[str], ledger: TableLedger, goal: Goal, encoding: Encoding
    ) -> tuple[History | None, list[str]]:
        """The past's runs in the table's terms, if there are any, and notes on what didn't match."""
        if not past:
            return None, []
        reader = HistoryReader(
            past=past,
            campaign=self.campaign,
            ledger=ledger,
            goal=goal,
            encoding=encoding,
            space=self.space,
            ignored={plain(name) for name in [*ledger.table.select(self.ignore), *ignored]},
            failed=self.failed,
        )
        return reader.read(), reader.notes

    def _check_trained_for(self, encoding: Encoding, table: Table, skipped: list[str], treatment: str | None) -> None:
        """Raise unless an agent that was trained with this `encoding` sees all the inputs, and makes this decision."""
        seen = [table.find(column.name) for column in encoding.inputs]
        if unseen := Encoding.informative(table, [*skipped, treatment, *seen]):
            raise BedError(
                f"{self.agent} was trained without the columns {unseen}, which vary here. "
                "Keep the rows of one value, ignore those columns, or choose another agent."
            )
        if bool(encoding.treatment) != bool(treatment):
            purpose = "rank rows" if treatment else "choose a treatment"
            raise BedError(f"{self.agent} was trained to {purpose}. Choose another agent.")


def _matching(columns: Iterable[str], name: str | int | None) -> list[str]:
    """The `columns` that have this name, in any letter case, or that fit it if it is a pattern."""
    if name is None:
        return []
    wanted = plain(name)
    return [each for each in columns if plain(each) == wanted or ("*" in wanted and fnmatchcase(plain(each), wanted))]
