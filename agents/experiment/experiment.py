"""Ask and tell on your own table, or in a space of factors."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from bed_agents.experiment import explaining
from bed_agents.experiment.answers import GO_ON, STOP, Decision, Suggestion
from bed_agents.experiment.campaign import Campaign
from bed_agents.experiment.decision import deciding
from bed_agents.experiment.goal import Goal, parse_limits
from bed_agents.experiment.records import recording, sheets, storage
from bed_agents.experiment.records.ledger import FAILED
from bed_agents.experiment.records.opening import Request
from bed_agents.experiment.records.recording import Outcome, Run
from bed_agents.experiment.space.space import Space
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.data.tables import Names, Table, listed
from bed_envs.support.errors import BedError, check_flag, check_int, check_number
from bed_envs.support.files import PathLike, exclusive, read_bytes, real_path, write_atomically

MAX_BATCH = 1_000


class Experiment(Campaign):
    """Chooses experiments from a table whose rows with an outcome are the history, and whose blank ones are candidates.

    Rows count from 0, whatever the DataFrame's index. The table that you pass is never changed.

    Args:
        table: a DataFrame, or the path of a CSV, TSV or xlsx file. With a space, it may be empty or absent.
        outcome: the column of results.
        top: how many best rows the decision names.
        minimize: smaller outcomes are better.
        budget: what is left to spend: runs, or money if they have costs. Each `tell` or `fail` spends from it.
        agent: a name as in `make_agent`, or a run folder trained on Table-v0.
        decision: a column of treatments. The decision is then the best treatment for `target`.
        target: the new case: a mapping, a Series, or a table of one row.
        ignore: columns that are not inputs.
        keep: columns to use although they look like ids.
        categorical: numeric columns whose values are labels.
        failed: a word in the outcome column that marks a failed run, or several.
        seed: for first plans, and for agents that draw at random.
        space: a TOML file or a dict of factors, from which new runs are made.
        require: limits on other outcomes, such as "diameter<=120".
        weigh: other outcomes and their weights. The score is the outcome plus each of them times its weight.
        cost: the column of each run's cost.
        price: what one unit of cost, or else one run, is worth in the outcome's units. The decision then has advice.
        tolerance: a decision this near to the best counts as right; by default 5% of the range of the results.
        same: columns whose setting all the runs of a batch share.
        cheap: the column of a cheap assay, which points the same way as the outcome.
        cheap_cost: what that costs, where a run of the outcome costs its `cost`, or else 1.
        sheet: the title of the sheet to read, in a workbook that has the outcome on several.
    """

    def __init__(
        self,
        table: pd.DataFrame | PathLike | None = None,
        outcome: str | None = None,
        *,
        top: int = 1,
        minimize: bool = False,
        budget: float | None = None,
        agent: PathLike | None = None,
        decision: str | None = None,
        target: Any = None,
        ignore: Names = (),
        keep: Names = (),
        categorical: Names = (),
        failed: str | Iterable[str] | None = None,
        seed: int = 0,
        space: PathLike | Mapping[str, Any] | None = None,
        require: str | Iterable[str] = (),
        weigh: Mapping[str, float] | None = None,
        cost: str | None = None,
        price: float | None = None,
        tolerance: float | None = None,
        same: Names = (),
        cheap: str | None = None,
        cheap_cost: float | None = None,
        sheet: str | None = None,
    ) -> None:
        if not isinstance(outcome, str | int):
            raise BedError(f"outcome must name one column, not {outcome!r}. Name others under require or weigh.")
        weights = {name: check_number(f"The weight of {name}", value) for name, value in dict(weigh or {}).items()}
        setup, ledger, notes = Request(
            source=table,
            sheet=sheet,
            goal=Goal(outcome, check_flag("minimize", minimize), weights, parse_limits(listed(require))),
            top=check_int("top", top, 1),
            space=None if space is None else Space.read(space),
            cost=cost,
            cheap=cheap,
            cheap_cost=None if cheap_cost is None else check_number("cheap_cost", cheap_cost, 1e-9, MAX_MAGNITUDE),
            decision=decision,
            target=target,
            ignore=ignore,
            keep=keep,
            categorical=categorical,
            failed=listed(failed),
            agent=None if agent is None else str(agent),
        ).open()
        super().__init__(setup, ledger, notes)
        if budget is not None:
            self.budget = check_number("budget", budget, 0) if setup.costed else check_int("budget", budget, 0)
        self.price, self.tolerance = (
            None if value is None else check_number(name, value, 0)
            for name, value in (("price", price), ("tolerance", tolerance))
        )
        self.seed, self.same = check_int("seed", seed, 0), self._shared(same)
        self.agent_name = str(agent or self._default_agent())
        self._check()

    @torch.no_grad()
    def ask(self, n: int = 1, same: Names | None = None) -> list[Suggestion]:
        """Up to `n` different runs; fewer if the rows or the budget run out. They stay pending until told or failed.

        `same` replaces the experiment's own for this batch. In a space, each new run becomes a row of the table.
        """
        knowledge, shared = self.knowledge, self.same if same is None else self._shared(same)
        planned = self._picks(check_int("n", n, 1, MAX_BATCH), shared)
        picks = list(tqdm(planned, "Choosing runs", n, leave=False, delay=1, disable=None))
        ledger, points = self.ledger.copy(), [pick.point for pick in picks if pick.point is not None]
        added = iter(ledger.add([self.setup.record(ledger.table, point) for point in points]) if points else [])
        rows = [next(added) if pick.row is None else pick.row for pick in picks]
        ledger.pending += rows
        ledger.screening |= {
            row for row, pick in zip(rows, picks, strict=True) if pick.assay and pick.assay != self.outcome
        }
        found = explaining.suggestions(knowledge, picks, rows, ledger)
        self.ledger = ledger
        self._shortfall = self._why_fewer(len(found), n, shared)
        return found

    def tell(self, run: Run, outcome: Outcome, new: bool = False) -> int:
        """Record a result, or a mapping of several, and return its row.

        A replicate adds a row to the table. So do conditions from outside it, with a warning unless they are `new`.
        """
        given = recording.checked_results(self.setup, self.ledger, run, outcome)
        results = {name: value for name, value in given.items() if not np.isnan(value)}
        if not results:
            raise BedError("The run has no result. Give a number, or use fail() for a failed run.")
        return self._record(run, results, new)

    def fail(self, run: Run) -> None:
        """Mark a run as failed. It is never read as a result, and the search keeps away from runs like it."""
        self._record(run, {FAILED: 1.0}, False)

    def correct(self, run: Run, outcome: Outcome | None) -> int:
        """Replace a mistyped result, or remove it with None, and return its row. It spends nothing."""
        row = recording.row_to_correct(self.setup, self.ledger, run)
        results, ledger = recording.checked_results(self.setup, self.ledger, run, outcome), self.ledger.copy()
        ledger.enter(row, results | ({FAILED: np.nan} if self.outcome in results else {}))
        self.ledger = ledger
        return row

    @torch.no_grad()
    def decide(self) -> Decision:
        """The decision on the results so far, how sure it is, and what the rest of the budget would bring."""
        knowledge = self.knowledge
        choices = deciding.choices(knowledge) if len(knowledge.score.rows) else []
        if not choices or not knowledge.informed:
            return Decision(choices, advice=None if self.price is None else STOP if self.budget == 0 else GO_ON)
        prospect = deciding.prospect(knowledge, choices, self.budget, self.price, self.tolerance)
        return Decision(choices, prospect, None if self.price is None else GO_ON if prospect.worthwhile_runs else STOP)

    @torch.no_grad()
    def predict(self, cases: pd.DataFrame | PathLike | None = None) -> pd.DataFrame:
        """What a run of each row, or of each of `cases`, would give: `mean`, `sd`, and `low` to `high` for 90%.

        With several outcomes there are such columns for each, as "diameter mean", and `probability_feasible`.
        """
        inputs = [column.name for column in self.encoding.inputs]
        table = self.table if cases is None else Table.read(cases, inputs)
        frame = explaining.predictions(self.knowledge, torch.tensor(self.setup.designs(table)))
        return frame.set_axis(table.index) if cases is not None and table.index else frame

    @torch.no_grad()
    def importance(self) -> pd.Series:
        """Each factor's share of the variation in the predictions, largest first. The shares sum to 1."""
        return explaining.importance(self.knowledge)

    @torch.no_grad()
    def cross_validate(self) -> pd.DataFrame:
        """For each row with a result, what was `measured` beside what all the other results predict for it."""
        return explaining.cross_validation(self.knowledge)

    def frame(self) -> pd.DataFrame:
        """The table as it stands: cells as text, and outcomes as numbers, or as "failed" for a failed run."""
        results = {name: self.ledger.results[name].copy() for name in self.setup.outcomes}
        marked = ["failed" if failed else value for failed, value in zip(self.ledger.failed, self.y, strict=True)]
        return self.table.cells.assign(**results | {self.outcome: marked})

    def write(self, path: PathLike, runs: Sequence[Suggestion], overwrite: bool = False) -> None:
        """Write runs as a new .csv, .tsv or .xlsx file, with the table's columns and the outcomes left blank."""
        extra = ["assay to run"] if self.setup.cheap else []
        records = [each.values | dict.fromkeys(extra, each.assay or "") for each in runs]
        sheets.write_runs(path, self.table, records, overwrite, extra)

    def report(self, path: PathLike, runs: Sequence[Suggestion] = (), overwrite: bool = False) -> None:
        """Write one self-contained HTML page on the campaign. Its next plan is `runs`, or else those pending."""
        from bed_agents.experiment.output.page import render

        sheets.check_new(path, [".html", ".htm"], overwrite)
        write_atomically(path, render(self, list(runs) or self._pending_runs(), self.decide()))

    def save(self, path: PathLike) -> None:
        """Write the whole experiment as JSON, atomically. It replaces a saved experiment, and no other file.

        Results that another copy has saved there since are taken in first. If they can't be, nothing is saved.
        """
        with exclusive(path):
            if real_path(path).exists() and (found := read_bytes(path)) != self._on_disk:
                theirs = storage.parse(found, f"{path}, which would be overwritten,").ledger
                self._adopt(*storage.merged(self.ledger, theirs, path))
            content = storage.serialise(self.setup, self.ledger, self._options())
            write_atomically(path, content)
            self._on_disk = content

    @classmethod
    def load(cls, path: PathLike, agent: PathLike | None = None) -> Self:
        """Read what `save` wrote. The experiment makes the same next pick, unless you name another `agent`."""
        content, experiment = read_bytes(path), cls.__new__(cls)
        setup, ledger, options = storage.parse(content, path)
        Campaign.__init__(experiment, setup, ledger, options.notes)
        vars(experiment).update(options.model_dump(exclude={"notes"}), _on_disk=content)
        experiment.agent_name = str(agent or options.agent_name)
        try:
            experiment.pool  # noqa: B018
        except BedError as error:
            raise BedError(f"{path} is not valid. {error}") from error
        return experiment

    def _record(self, run: Run, results: dict[str, float], new: bool) -> int:
        ledger = self.ledger.copy()
        row, note = recording.place(self.setup, ledger, run, list(results), new)
        if FAILED in results and ledger.failed[row]:
            return row
        ledger.enter(row, ({FAILED: np.nan} if self.outcome in results else {}) | results)
        self._adopt(ledger, [(row, list(results))])
        if note:
            self._notes.append(note)
            warnings.warn(note, stacklevel=3)
        return row
