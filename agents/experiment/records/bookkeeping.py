"""The half of an `Experiment` that needs no model: taking in results, spending the budget, saving and loading."""

import math
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bed_agents.core.registry import agent_names
from bed_agents.experiment.records import recording, storage
from bed_agents.experiment.records.merging import SharedFiles
from bed_agents.experiment.records.recording import Outcome, Run
from bed_agents.experiment.records.setup import Setup
from bed_agents.experiment.records.storage import Options
from bed_agents.experiment.records.table_ledger import FAILED, Entered, TableLedger, merge_tables
from bed_envs.core.layout import MAX_HISTORY
from bed_envs.data.tables import Table
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.files import PathLike, real_path, validated
from bed_envs.support.memory import LastCall


class _Seen(NamedTuple):
    """What a file held beside the results, when this copy last read or wrote it."""

    pending: list[int]
    options: dict[str, Any]  # whose budget is spent along with this copy's, so that only a new budget differs


class Bookkeeping:
    """A setup, a ledger and the options. Each change makes a new ledger, which is kept only if it is sound.

    Attributes:
        agent_name, seed, budget, price, tolerance, same: as `Experiment` takes them. They may be changed.
    """

    agent_name: str
    seed: int
    budget: float | None
    price: float | None
    tolerance: float | None
    same: list[str]

    def __init__(self, setup: Setup, ledger: TableLedger, options: Options) -> None:
        self.setup, self.ledger, self._notes = setup, ledger, list(options.notes)
        vars(self).update(options.model_dump(exclude={"notes"}))
        self._files = SharedFiles()
        self._agent_folders = [Path.cwd()]  # from which a relative `agent_name` may start
        self._seen: dict[Path, _Seen] = {}
        self._costs = LastCall(_costs_of)
        _check_counts(ledger)

    @property
    def table(self) -> Table:
        """The table as it was read, with the rows that were added since."""
        return self.ledger.table

    @property
    def outcome(self) -> str:
        """The main outcome, as the table spells it."""
        return self.setup.goal.outcome

    @property
    def y(self) -> np.ndarray:
        """The main outcome's results `(n,)`, NaN where there is none."""
        return self.ledger.results[self.outcome]

    @property
    def failed(self) -> set[int]:
        """The rows whose run failed."""
        return set(np.flatnonzero(self.ledger.failed).tolist())

    @property
    def pending(self) -> list[int]:
        """The rows that were asked for and have no result yet. Remove one to have it suggested again."""
        return self.ledger.pending

    @pending.setter
    def pending(self, rows: list[int]) -> None:
        self.ledger.pending = list(rows)

    def tell(self, run: Run, outcome: Outcome, new: bool = False) -> int:
        """Record a result, or a mapping of several, and return its row.

        A replicate adds a row to the table. So do conditions from outside it, with a warning unless they are `new`.
        """
        given = recording.checked_results(self.setup, self.ledger, run, outcome)
        told = {name: value for name, value in given.items() if not math.isnan(value)}
        if not told.keys() & self.ledger.results.keys():
            raise BedError("The run has no result. Give a number, or use fail() for a failed run.")
        return self._record(run, told, new)

    def fail(self, run: Run) -> None:
        """Mark a run as failed. It is never read as a result, and the search keeps away from runs like it."""
        self._record(run, {FAILED: 1.0}, False)

    def correct(self, run: Run, outcome: Outcome | None) -> int:
        """Replace a mistyped result, or remove it with None, and return its row. It spends nothing."""
        row = recording.row_to_correct(self.setup, self.ledger, run)
        told, ledger = recording.checked_results(self.setup, self.ledger, run, outcome), self.ledger.copy()
        recording.refuse_conditions(recording.changed_conditions(ledger, row, told))
        ledger.enter(row, told)
        self.ledger = ledger
        return ledger.handle(row)

    def frame(self) -> pd.DataFrame:
        """The table as it stands: cells as text, and outcomes as numbers, or as "failed" for a failed run."""
        results = {name: self.ledger.results[name].copy() for name in self.setup.outcomes}
        marked = ["failed" if failed else value for failed, value in zip(self.ledger.failed, self.y, strict=True)]
        return self.table.cells.assign(**results | {self.outcome: marked})

    def save(self, path: PathLike) -> None:
        """Write the whole experiment as JSON, atomically. It replaces a saved experiment, and no other file.

        What another copy has saved there since is taken in first. If it can't be, nothing is saved.
        """
        self._files.save(path, partial(self._take_in, path), partial(self._serialise, path))
        self._remember(path)

    def _serialise(self, path: PathLike) -> bytes:
        """A run folder that was named by a relative path is stored relative to the file, so the two can move."""
        options, place, folder = self._options(), Path(self._agent_place()), real_path(path).parent
        if str(place) != options.agent_name and place.anchor == folder.anchor:
            options.agent_name = f"./{Path(os.path.relpath(place, folder)).as_posix()}"
        return storage.serialise(self.setup, self.ledger, options)

    def _agent_place(self) -> str:
        """Where the agent's run folder or zip is, whatever the working folder is now; or else the agent's name."""
        name = self.agent_name
        places = [] if name in agent_names() else [folder / name for folder in [*self._agent_folders, Path.cwd()]]
        found = [place for place in places if os.path.exists(place) or os.path.exists(f"{place}.zip")]
        return os.path.normpath(found[0]) if found else name

    def _find_agent_from(self, path: PathLike) -> None:
        """The agent is the one that this file names. Older files give its path from a working folder, often nearby."""
        folder = real_path(path).parent
        self._agent_folders = [folder, Path.cwd(), *folder.parents[:2]]

    def _remember(self, path: PathLike) -> None:
        self._seen[real_path(path)] = _Seen(list(self.pending), self._options().model_dump(exclude={"notes"}))

    def _options(self) -> Options:
        kept = {name: getattr(self, name) for name in Options.model_fields if name != "notes"}
        return validated(Options, kept | {"notes": self._notes}, "The experiment", "Nothing was saved.")

    def _take_in(self, path: PathLike, content: bytes) -> None:
        """Merge with the file. An option is the file's unless this copy changed it, and a budget pays for both."""
        saved = storage.parse(content, f"{path}, which would be overwritten,")
        own, seen = self._options().model_dump(), self._seen.get(real_path(path), _Seen([], {}))
        if merge := merge_tables(self.ledger, saved.ledger, seen.pending, path):
            theirs = {name: getattr(saved.options, name) for name, value in seen.options.items() if own[name] == value}
            own_cost = self._cost(merge.own, merge.ledger)
            self._adopt(merge.ledger, merge.saved)
            vars(self).update(theirs)
            if "agent_name" in theirs:
                self._find_agent_from(path)
            if "budget" in theirs:
                self.budget = self._less(self.budget, own_cost)
            seen.options.update({name: getattr(self, name) for name in theirs})  # in case the writing fails

    def _record(self, run: Run, told: dict[str, float], new: bool) -> int:
        ledger = self.ledger.copy()
        row, note = recording.place(self.setup, ledger, run, told, new)
        if not (FAILED in told and ledger.failed[row]):
            ledger.enter(row, told)
            self._adopt(ledger, {row: list(told)})
        if {FAILED, self.outcome, self.setup.cheap} & told.keys():
            ledger.settle(row)
        if note:
            self._notes.append(note)
            warnings.warn(note, stacklevel=3)
        return ledger.handle(row)

    def _adopt(self, ledger: TableLedger, entered: Entered) -> None:
        """Make `ledger` the record, and pay for the runs that were `entered`. If it isn't sound, nothing changes."""
        _check_counts(ledger)
        cost = self._cost(entered, ledger)
        self.setup, self.ledger, self.budget = self._covering(ledger), ledger, self._less(self.budget, cost)
        for seen in self._seen.values():
            seen.options["budget"] = self._less(seen.options["budget"], cost)

    def _covering(self, ledger: TableLedger) -> Setup:
        return self.setup if ledger.table is self.table else self.setup.covering(ledger.table)

    def _cost(self, entered: Entered, ledger: TableLedger) -> float:
        """What it cost to get these results. Further outcomes of a run are free."""
        costs, total = self._costs(self._covering(ledger), ledger.table), 0.0
        for row, names in entered.items():
            asked = self.setup.cheap if row in self.ledger.screening else self.outcome
            assays = [asked] if FAILED in names else names
            total += costs[row] * (self.outcome in assays) + (self.setup.cheap_cost or 0) * (self.setup.cheap in assays)
        return total

    def _less(self, budget: float | None, cost: float) -> float | None:
        if budget is None:
            return None
        left = max(budget - cost, 0)
        return float(f"{left:.12g}") if self.setup.costed else int(left)


def _costs_of(setup: Setup, table: Table) -> np.ndarray:
    """Each row's cost. A row that is no valid run is refused."""
    return setup.runs_of(table).costs


def _check_counts(ledger: TableLedger) -> None:
    for values in ledger.results.values():
        check_int("the number of results", int((~np.isnan(values)).sum()), 0, MAX_HISTORY)
