"""Ask and tell on your own table."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from bed_agents.core.agent import best_row
from bed_agents.core.registry import agent_names, make_agent
from bed_agents.experiment.answers import Decision, Reader, Suggestion, Units
from bed_agents.experiment.study import Study
from bed_agents.tndp import storage
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.data.encoding import Encoding, Names, select
from bed_envs.data.tables import Table, plain
from bed_envs.support.errors import BedError, check_flag, check_int, check_number
from bed_envs.support.files import PathLike, from_json, read_bytes, to_json, write_atomically
from bed_envs.support.seeding import stream

KIND, VERSION = "bed-envs experiment", 1
# The default agent, by (the decision is a treatment, a budget asks for looking ahead).
DEFAULT_AGENTS = {(False, False): "edug", (False, True): "tndp", (True, False): "gp-deig", (True, True): "binoculars"}
DEFAULT_BUDGET = 10  # what agents that look ahead assume when no budget is given


class Experiment:
    """Chooses experiments from a table whose rows with an outcome are the history, and whose blank ones are candidates.

    Rows count from 0, whatever the DataFrame's index. The table that you pass is never changed.

    Args:
        table: a DataFrame, or the path of a CSV, TSV or xlsx file.
        outcome: the column of results.
        top: how many best rows the decision names.
        minimize: smaller outcomes are better.
        budget: the experiments left, for agents that look ahead. Each `tell` or `fail` spends one.
        agent: a name as in `make_agent`, or a run folder trained on Table-v0.
        decision: a column of treatments. The decision is then the best treatment for `target`.
        target: the new case: a mapping, a Series, or a table of one row.
        ignore: columns that are not inputs.
        keep: columns to use although they look like ids.
        categorical: numeric columns whose values are labels.
        failed: a word in the outcome column that marks a failed run.
        seed: for agents that draw at random.

    Attributes:
        notes: remarks on how the table was read, such as an id column that was left out.
        pending: rows that were asked for and have no result yet.
    """

    def __init__(
        self,
        table: pd.DataFrame | PathLike,
        outcome: str,
        *,
        top: int = 1,
        minimize: bool = False,
        budget: int | None = None,
        agent: PathLike | None = None,
        decision: str | None = None,
        target: Any = None,
        ignore: Names = (),
        keep: Names = (),
        categorical: Names = (),
        failed: str | None = None,
        seed: int = 0,
    ) -> None:
        if (decision is None) != (target is None):
            raise BedError("Choosing a treatment needs both the decision column and the target case.")
        self.table = Table.read(table, [outcome])
        self.outcome, self.top = self.table.find(outcome), check_int("top", top, 1)
        self.minimize, self.seed = check_flag("minimize", minimize), check_int("seed", seed, 0)
        self.budget = None if budget is None else check_int("budget", budget, 0)
        self.agent_name = str(agent or DEFAULT_AGENTS[decision is not None, (self.budget or 0) > 1])
        words = [] if failed is None else [plain(failed)]
        self.y = self.table.outcomes(self.outcome, missing=words)
        marked = self.table.cells[self.outcome].map(plain).isin(words) | np.isin(
            self.y, pd.to_numeric(words, errors="coerce")
        )
        self.failed = set(np.flatnonzero(marked).tolist())
        self.y[list(self.failed)] = np.nan  # the word may be a number, such as -999
        self.pending: list[int] = []
        treatment, skip = (
            None if decision is None else self.table.find(decision),
            [self.outcome, *select(self.table, ignore)],
        )
        saved = _saved_encoding(self.agent_name)
        self.encoding, self.notes = saved or Encoding.fit(self.table, skip, keep, categorical, treatment)
        if not saved:  # the GP's fixed draws treat columns unequally, and their order in a file should not matter
            self.encoding = replace(self.encoding, inputs=sorted(self.encoding.inputs, key=lambda c: plain(c.name)))
        else:
            known = [*skip, treatment, *(self.table.find(column.name) for column in self.encoding.inputs)]
            if unseen := Encoding.informative(self.table, known):
                raise BedError(
                    f"{self.agent_name} was trained without the columns {unseen}, which vary here. "
                    "Keep the rows of one value, ignore those columns, or choose another agent."
                )
        if bool(self.encoding.treatment) != bool(treatment):
            purpose = "rank rows" if treatment else "choose a treatment"
            raise BedError(f"{self.agent_name} was trained to {purpose}. Choose another agent.")
        self.target = None if target is None else self._case(target, "The target")
        self._build()

    def ask(self, n: int = 1) -> list[Suggestion]:
        """Up to `n` different rows to run next; fewer if the pool runs out. They stay pending until told or failed."""
        chosen = []
        for _ in range(check_int("n", n, 1, 1000)):
            open_rows = self._open_rows()
            if not len(open_rows):
                break
            state = self.study.believing(
                self._state(np.isin(np.arange(self._size), self.study.design_of[open_rows])), self.pending
            )
            design = self._choose(state)
            self.pending.append(int(open_rows[self.study.design_of[open_rows] == design][0]))
            chosen.append(self._reader().suggestion(state, self.pending[-1]))
        return chosen

    def tell(self, run: int | Suggestion | Mapping[str, Any], outcome: float) -> int:
        """Record a result, and return its row. A replicate, or inputs from outside the pool, add a row to the table."""
        value = check_number("The outcome (use fail() for a failed run)", outcome, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        row = None if isinstance(run, Mapping | pd.Series) else self._row(run)
        if row is None or not np.isnan(self.y[row]):
            row = self._place(self._case(run, "The run", treatment=True) if row is None else self.table.record(row))
        self.y[row] = value
        self.failed.discard(row)
        self._spend(row)
        return row

    def fail(self, run: int | Suggestion) -> None:
        """Mark a run as failed. It is never read as a result, and its design is not suggested again."""
        if not np.isnan(self.y[row := self._row(run)]):
            raise BedError(f"Row {row} has a result already, so it can't be marked as failed.")
        self.failed.add(row)
        self._spend(row)

    def decide(self) -> Decision:
        """The decision on the results so far. A measured design stands at the mean of its results."""
        if np.isnan(self.y).all():
            return Decision([])
        state = self._state(~np.isin(np.arange(self._size), self.study.design_of[list(self.failed)]))
        return self._reader().decision(state, getattr(self.agent, "predictor", None) or self.study.predictor)

    def frame(self) -> pd.DataFrame:
        """The table as it stands: cells as text, and the outcome as numbers, or as "failed" for a failed run."""
        outcomes = ["failed" if row in self.failed else value for row, value in enumerate(self.y)]
        return self.table.cells.assign(**{self.outcome: outcomes})

    def save(self, path: PathLike) -> None:
        """Write the whole experiment as JSON, atomically. It replaces a saved experiment, and no other file."""
        if Path(path).exists():
            from_json(read_bytes(path), KIND, VERSION, f"{path}, which would be overwritten,")
        content = {name: getattr(self, name) for name in _SAVED} | {
            "columns": {name: list(cells) for name, cells in self.table.cells.items()},
            "results": [None if np.isnan(value) else value for value in self.y.tolist()],
            "failed": sorted(self.failed),
            "encoding": self.encoding.to_dict(),
        }
        write_atomically(path, to_json(KIND, VERSION, content))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote. The experiment makes the same next pick."""
        content, experiment = from_json(read_bytes(path), KIND, VERSION, path), cls.__new__(cls)
        try:
            vars(experiment).update({name: content[name] for name in _SAVED})
            experiment.table = Table(pd.DataFrame(content["columns"]))
            experiment.y, experiment.failed = np.array(content["results"], float), set(content["failed"])
            experiment.encoding = Encoding.from_dict(content["encoding"])
        except (KeyError, TypeError) as error:
            raise BedError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
        experiment._build()
        return experiment

    def _build(self) -> None:
        target = None if self.target is None else self.encoding.covariates(Table(pd.DataFrame([self.target])))
        self.study = Study(self.encoding.designs(self.table), self.encoding, target, self.top, self.minimize)
        self.agent, self._size = make_agent(self.agent_name, self.study, self.seed), self.study.layout.n_candidates

    def _case(self, source: Any, what: str, treatment: bool = False) -> dict[str, str]:
        """One row's cells under the table's own column names, with its inputs checked."""
        columns = self.encoding.inputs + ([self.encoding.treatment] if treatment and self.encoding.treatment else [])
        if not columns:  # every case is alike
            return dict.fromkeys(self.table.cells.columns, "")
        try:
            source = pd.DataFrame([dict(source)]) if isinstance(source, Mapping | pd.Series) else source
            case = Table.read(source, [column.name for column in columns])
            if len(case) != 1:
                raise BedError(f"it has {len(case)} rows, and must have one.")
            for column in columns:
                case.find(column.name)
                if not (treatment and column.levels):  # a run may bring a new level
                    column.encode(case)
        except BedError as error:
            raise BedError(f"{what}: {error}") from error
        cells = {plain(name): value for name, value in case.record(0).items()}
        return {name: cells.get(plain(name), "") for name in self.table.cells.columns}

    def _place(self, record: dict[str, str]) -> int:
        """The row for a result with these cells: a blank one that has them, pending first, or else a new one."""
        same = np.isnan(self.y)
        for name, cell in record.items():
            if cell and name != self.outcome:
                column = self.table.cells[name]
                equal = pd.to_numeric(column, errors="coerce") == pd.to_numeric(cell, errors="coerce")
                same &= (equal | (column == cell)).to_numpy()
        if rows := [row for row in np.flatnonzero(same).tolist() if row not in self.failed]:
            return min(rows, key=lambda row: row not in self.pending)
        before, encoding = dict(vars(self)), self.encoding.with_levels_of(Table(pd.DataFrame([record])))
        try:
            self.table, self.encoding, self.y = self.table.with_row(record), encoding, np.append(self.y, np.nan)
            self._build()
        except BedError:
            vars(self).update(before)
            raise
        return len(self.y) - 1

    def _row(self, run: Any) -> int:
        row = run.row if isinstance(run, Suggestion) else run
        if isinstance(row, bool) or not isinstance(row, Integral) or not 0 <= int(row) < len(self.y):
            raise BedError(f"Expected a suggestion, or a row from 0 to {len(self.y) - 1}, not {run!r}.")
        return int(row)

    def _spend(self, row: int) -> None:
        self.pending = [each for each in self.pending if each != row]
        self.budget = self.budget and self.budget - 1

    def _open_rows(self) -> np.ndarray:
        """The blank rows that may be suggested. A ranking gets replicates only once no untried design is left."""
        design, tried = self.study.design_of, ~np.isnan(self.y)
        tried[self.pending] = True
        blank = ~tried & ~np.isin(design, design[list(self.failed)])
        untried = blank & ~np.isin(design, design[tried])
        return np.flatnonzero(untried if untried.any() and self.target is None else blank)

    def _reader(self) -> Reader:
        return Reader(self.study, self.encoding, self.table, self.outcome, self.y, Units.of(self.y, self.minimize))

    def _state(self, available: np.ndarray) -> State:
        rows = np.flatnonzero(~np.isnan(self.y))
        y = Units.of(self.y, self.minimize).standardised(self.y[rows])
        return self.study.state(
            rows.tolist(), y, available, DEFAULT_BUDGET if self.budget is None else max(self.budget, 1)
        )

    @torch.no_grad()
    def _choose(self, state: State) -> int:
        if (
            self.study.layout.ranks
            and not Units.of(self.y, self.minimize).scale
            and not _saved_encoding(self.agent_name)
        ):
            # Nothing tells good rows from bad yet, so start at the centre and spread out.
            pool = state.candidates[0]
            spread = self.study.predictor(state, state.candidates).var
            return int(best_row(spread if state.history_y.numel() else -(pool - pool.mean(0)).norm(dim=1)[None], state))
        if not hasattr(self.agent, "act"):
            raise BedError(f"{self.agent_name} is not a bed_agents.Agent, which an Experiment needs.")
        self.agent.reseed(stream(self.seed, "agent", state.history_y.shape[1] + len(self.failed)))
        return int(self.agent.act(state, deterministic=True))


_SAVED = ("outcome", "top", "minimize", "budget", "agent_name", "seed", "target", "pending", "notes")


def _saved_encoding(agent: str) -> tuple[Encoding, list[str]] | None:
    """The column encoding of a TNDP that was trained on a table, if `agent` is the path of one."""
    if agent in agent_names() or not (Path(agent).exists() or Path(f"{agent}.zip").exists()):
        return None
    encoding = storage.read(agent)[0]["identity"].get("column encoding")
    return encoding and (Encoding.from_dict(encoding), [])
