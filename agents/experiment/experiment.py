"""Ask and tell on your own table, or in a space of factors."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from bed_agents.core.agent import Agent
from bed_agents.core.registry import make_agent
from bed_agents.experiment.advice import explaining
from bed_agents.experiment.advice.assays import AssayStudy
from bed_agents.experiment.advice.backtest import MAX_RUNS, replay_campaigns
from bed_agents.experiment.advice.batch import Batch, Pick
from bed_agents.experiment.advice.budget import within_budget
from bed_agents.experiment.advice.decision import choices
from bed_agents.experiment.advice.prospect import prospect
from bed_agents.experiment.answers import GO_ON, STOP, Backtest, Decision, Suggestion, Trust
from bed_agents.experiment.beliefs.model import CampaignModel
from bed_agents.experiment.beliefs.past import trust_of
from bed_agents.experiment.beliefs.pool import DesignPool
from bed_agents.experiment.campaign.campaign import Campaign, Options
from bed_agents.experiment.campaign.history import Target
from bed_agents.experiment.campaign.past_tables import Sources
from bed_agents.experiment.campaign.reading import CampaignReader
from bed_agents.experiment.campaign.results import Outcome, Run
from bed_agents.experiment.campaign.setup import Setup
from bed_agents.experiment.ledger.table import TableLedger
from bed_agents.experiment.sheet.plan import Plan
from bed_agents.experiment.storage import experiment_format
from bed_agents.experiment.storage.experiment_store import ExperimentStore
from bed_agents.experiment.storage.store import blaming_file
from bed_agents.experiment.trained import model_card
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.data.space.schema import column_index
from bed_envs.data.space.space import Space
from bed_envs.data.tables import Names, Table, as_list
from bed_envs.support.errors import BedError, check_flag, check_int, check_number
from bed_envs.support.files import PathLike, read_bytes
from bed_envs.support.memory import LastCall

MAX_BATCH = 1_000


def _option(name: str) -> Any:
    """A property of `Experiment` that reads and sets one of its campaign's `Options`."""
    return property(
        lambda experiment: getattr(experiment._campaign.options, name),
        lambda experiment, value: experiment._campaign.set_option(name, value),
    )


class Experiment:
    """Chooses experiments from a table whose rows with an outcome have been run, and whose blank ones are candidates.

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
        ignore: columns that are not inputs. One that is limited or weighed is then measured.
        keep: columns that are inputs, although they look like ids or results.
        categorical: numeric columns whose values are labels.
        failed: a word in the outcome column that marks a failed run, or several.
        seed: for first plans, and for agents that draw at random.
        space: a TOML file or a dict of factors, from which new runs are made.
        require: limits on other outcomes or on conditions, such as "diameter<=120".
        weigh: other columns and their weights. The score is the outcome plus each of them times its weight.
        cost: the column of each run's cost.
        price: what one unit of cost, or else one run, is worth in the outcome's units. The decision then has advice.
        tolerance: a decision this near to the best counts as right; by default 5% of the range of the results.
        same: columns whose setting all the runs of a batch share.
        cheap: the column of a cheap assay, which points the same way as the outcome.
        cheap_cost: what that costs, where a run of the outcome costs its `cost`, or else 1.
        sheet: the title of the sheet to read, in a workbook that has the outcome on several.
        history: past campaigns to learn from: a table or a path, or a list or a dict of them.
        campaign: the history's column that names them. Without it, each table or sheet is one.

    `agent_name`, `seed`, `budget`, `price`, `tolerance` and `same` are attributes too, and may be changed.
    """

    agent_name: str = _option("agent_name")
    seed: int = _option("seed")
    budget: float | None = _option("budget")
    price: float | None = _option("price")
    tolerance: float | None = _option("tolerance")
    same: list[str] = _option("same")
    _last_batch: tuple[TableLedger | None, list[str]]  # the ledger after it, and why it was short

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
        history: Sources | None = None,
        campaign: str | None = None,
    ) -> None:
        if not isinstance(outcome, str | int):
            raise BedError(f"outcome must name one column, not {outcome!r}. Name others under require or weigh.")
        weights = {name: check_number(f"The weight of {name}", value) for name, value in dict(weigh or {}).items()}
        setup, ledger, notes = CampaignReader(
            source=table,
            sheet=sheet,
            outcome=outcome,
            minimize=check_flag("minimize", minimize),
            weights=weights,
            require=as_list(require),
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
            failed=as_list(failed),
            agent=None if agent is None else str(agent),
            history=history,
            campaign=campaign,
        ).read()
        budget = None if budget is None else (check_number if setup.costed else check_int)("budget", budget, 0)
        options = Options(
            agent_name=str(agent or _default_agent(setup, budget)),
            seed=check_int("seed", seed, 0),
            budget=budget,
            price=None if price is None else check_number("price", price, 0),
            tolerance=None if tolerance is None else check_number("tolerance", tolerance, 0),
            notes=notes,
        )
        self._start(Campaign(setup, ledger, options))
        self.same = self._checked_same(same)
        cheapest = min(self.pool.runs.costs.min(), setup.cheap_cost or np.inf)
        if setup.costed and self.budget and not within_budget(np.array([cheapest]), self.budget)[0]:
            raise BedError(f"budget={self.budget:g} is below the cheapest run, which costs {cheapest:g}. Raise it.")
        self.agent  # noqa: B018  # refuse now what the first `ask` would

    @classmethod
    def load(cls, path: PathLike, agent: PathLike | None = None) -> Self:
        """Read what `save` wrote. The experiment makes the same next pick, unless you name another `agent`."""
        content = read_bytes(path)
        campaign = experiment_format.parse(content, path)
        experiment = cls.__new__(cls)
        with blaming_file(path):
            experiment._start(campaign)
        experiment._store.loaded_from(path, content, agent)
        return experiment

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the whole experiment as JSON, atomically. It replaces a saved experiment, and no other file.

        What another copy has saved there since is taken in first. If it can't be, nothing is saved. `overwrite`
        replaces the file whatever it holds.
        """
        self._store.save(path, overwrite)

    @property
    def setup(self) -> Setup:
        """The goal, the space and the encoding of the inputs."""
        return self._campaign.setup

    @property
    def ledger(self) -> TableLedger:
        """The record of the runs and their results."""
        return self._campaign.ledger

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

    @property
    def pool(self) -> DesignPool:
        """The table's distinct designs, as the problem that models and agents work on."""
        return self._pool(self.setup, self.table)

    @property
    def model(self) -> CampaignModel:
        """The models of the results so far."""
        return self._model_of(self.ledger)

    @property
    def agent(self) -> Agent:
        """The agent. It is built when it is needed, so results open even if its run folder has moved."""
        name = self._store.locate_agent()
        card = model_card(name)
        pool = self.pool.with_past(Target.of_score(self.setup.goal, with_conditions=True))
        task = AssayStudy(self.model, self.model.total_score, self.budget) if self.setup.cheap else copy(pool)
        if card.get("env_id") == "Table-v1" and not self.setup.cheap:
            task.env_id = "Table-v1"  # the two versions have the same designs
        if not card and len(Path(name.partition(":")[0]).parts) > 1:
            raise BedError(f"The agent's run folder {name} is not there. Name its new place as the agent.")
        agent = make_agent(name, task)
        if not hasattr(agent, "act"):
            raise BedError(f"{name} is not a bed_agents.Agent, which an Experiment needs.")
        return agent

    @property
    @torch.no_grad()
    def notes(self) -> list[str]:
        """Remarks on how the table was read, on the results, and on the last batch."""
        ledger, why_fewer = self._last_batch
        notes = [*self._campaign.options.notes, *explaining.remarks(self.model)]
        return notes + why_fewer if ledger is self.ledger else notes

    @torch.no_grad()
    def ask(self, n: int = 1, same: Names | None = None) -> list[Suggestion]:
        """Up to `n` different runs; fewer if the rows or the budget run out. They stay pending until told or failed.

        `same` replaces the experiment's own for this batch. In a space, each new run becomes a row of the table.
        """
        model, n = self.model, check_int("n", n, 1, MAX_BATCH)
        same = self.same if same is None else self._checked_same(same)
        batch = Batch(model, self.agent, self.seed, self.budget, same)
        batch.pay(sum(map(model.cost_of, self.pending)))
        cheap = self.setup.cheap
        planned = AssayStudy(model, model.total_score, self.budget).picks(batch, n) if cheap else batch.picks(n)
        picks = list(tqdm(planned, "Choosing runs", n, leave=False, delay=1, disable=None))

        ledger, rows = self._with_pending(picks)
        why_fewer = batch.why_fewer(len(rows), n)
        suggestions = explaining.suggestions(self._model_of(ledger), rows)
        self._campaign.ledger, self._last_batch = ledger, (ledger, why_fewer)
        return suggestions

    def tell(self, run: Run, outcome: Outcome, new: bool = False) -> int:
        """Record a result, or a mapping of several, and return its row.

        A replicate adds a row to the table. So do conditions from outside it, with a warning unless they are `new`.
        """
        return self._campaign.tell(run, outcome, new)

    def fail(self, run: Run) -> None:
        """Mark a run as failed. It is never read as a result, and the search keeps away from runs like it."""
        self._campaign.fail(run)

    def correct(self, run: Run, outcome: Outcome | None) -> int:
        """Replace a mistyped result, or remove it with None, and return its row. It spends nothing."""
        return self._campaign.correct(run, outcome)

    def frame(self) -> pd.DataFrame:
        """The table as it stands: cells as text, and outcomes as numbers, or as "failed" for a failed run."""
        results = {name: self.ledger.results[name].copy() for name in self.setup.outcomes}
        marked = ["failed" if failed else value for failed, value in zip(self.ledger.failed, self.y, strict=True)]
        return self.table.cells.assign(**results | {self.outcome: marked})

    @torch.no_grad()
    def decide(self) -> Decision:
        """The decision on the results so far, how sure it is, and what the rest of the budget would bring."""
        chosen = choices(self.model)
        ahead = None
        if chosen and self.model.can_predict:
            ahead = prospect(self.model, self.budget, self.price, self.tolerance)
        if self.price is None:
            return Decision(chosen, ahead)
        goes_on = ahead.worthwhile_runs if ahead else self.budget != 0
        return Decision(chosen, ahead, GO_ON if goes_on else STOP)

    @torch.no_grad()
    def predict(self, cases: pd.DataFrame | PathLike | None = None, sheet: str | None = None) -> pd.DataFrame:
        """What a run of each row, or of each of `cases`, would give: `mean`, `sd`, and `low` to `high` for 90%.

        With several outcomes there are such columns for each, as "diameter mean", and `probability_feasible`.
        """
        if cases is None:
            return explaining.predictions(self.model, self.pool.rows)
        table = Table.read(cases, [column.name for column in self.setup.encoding.inputs], sheet=sheet)
        frame = explaining.predictions(self.model, self.setup.runs_of(table, priced=False))
        return frame.set_axis(table.index) if table.index else frame

    @torch.no_grad()
    def importance(self) -> pd.Series:
        """Each factor's share of the variation in the predictions, largest first. The shares sum to 1."""
        return explaining.importance(self.model)

    @torch.no_grad()
    def cross_validate(self) -> pd.DataFrame:
        """For each row with a result, what was `measured` beside what all the other results predict for it."""
        return explaining.cross_validation(self.model)

    @torch.no_grad()
    def trust(self) -> Trust | None:
        """How far the model leans on the history, and which past campaigns are most alike; None without a history."""
        return None if self.setup.history is None else trust_of(self.model.guide.posterior)

    def backtest(self, runs: int = 20) -> Backtest:
        """Replay each past campaign as the new one for so many `runs`, with and without the others."""
        setup, runs = self.setup, check_int("runs", runs, 1, MAX_RUNS)
        if setup.history is None:
            raise BedError("A backtest replays past campaigns. Give them as history.")
        campaigns, widths, _ = setup.history.encoded(Target.of_goal(setup.goal), setup.encoding, setup.space)
        return replay_campaigns(campaigns, widths, runs)

    def write(self, path: PathLike, runs: Sequence[Suggestion], overwrite: bool = False) -> None:
        """Write runs as a new .csv, .tsv or .xlsx file, with the table's columns and the outcomes left blank."""
        extra = ["assay to run"] if self.setup.cheap else []
        cells = [run.values | dict.fromkeys(extra, run.assay or "") for run in runs]
        Plan(self.table, cells, extra).write(path, overwrite)

    @torch.no_grad()
    def report(
        self, path: PathLike, runs: Sequence[Suggestion] = (), overwrite: bool = False, backtest: Backtest | None = None
    ) -> None:
        """Write one self-contained HTML page on the campaign, with a section on the `backtest` if one is given.

        Its next plan is `runs`, or else those pending.
        """
        from bed_agents.experiment.report import campaign_page, page  # they load matplotlib

        plan = list(runs) or explaining.suggestions(self.model, self.pending)
        page.write_page(path, overwrite, partial(campaign_page.build, self, plan, backtest))

    def __copy__(self) -> Self:
        """A copy with results and options of its own. It shares only the setup, which never changes."""
        return deepcopy(self, {id(self.setup): self.setup})

    def _start(self, campaign: Campaign) -> None:
        self._campaign, self._store = campaign, ExperimentStore(campaign)
        self._pool, self._model = LastCall(DesignPool), LastCall(CampaignModel, _results_key)
        self._last_batch = None, []
        self.pool  # noqa: B018  # refuse now a table that gives no valid pool

    def _with_pending(self, picks: list[Pick]) -> tuple[TableLedger, list[int]]:
        """A copy of the ledger in which `picks` are pending, and their rows. A new point of the space gets one."""
        ledger = self.ledger.copy()
        new_runs = [self.setup.cells_at(ledger.table, pick.point) for pick in picks if pick.point is not None]
        new_rows = iter(ledger.add(new_runs) if new_runs else [])
        rows: list[int] = [ledger.handle(next(new_rows) if pick.row is None else pick.row) for pick in picks]
        ledger.pending += rows
        ledger.screening |= {row for row, pick in zip(rows, picks, strict=True) if pick.is_cheap}
        return ledger, rows

    def _model_of(self, ledger: TableLedger) -> CampaignModel:
        model = self._model(self.setup, ledger, self._pool(self.setup, ledger.table))
        model.ledger = ledger  # the same results, and perhaps other pending rows
        return model

    def _checked_same(self, same: Names) -> list[str]:
        """The columns that a batch is to share, in the table's spelling."""
        names = self.table.select(same)
        for name in names:
            if name in self.setup.outcomes:
                raise BedError(f"{name!r} is an outcome, so a batch can't be made to share it.")
            if self.setup.space:
                column_index(self.setup.space.columns, name)  # refuses what is not a factor
        return names


def _default_agent(setup: Setup, budget: float | None) -> str:
    if setup.target is None:
        return "funnel:optimism=2" if setup.cheap else "table-ei"
    return "binoculars" if (budget or 0) > 1 and not setup.costed else "gp-deig"


def _results_key(setup: Setup, ledger: TableLedger, pool: DesignPool) -> list[object]:
    """What a `CampaignModel` depends on. The pending rows are no part of it, so asking fits nothing again."""
    return [pool, torch.tensor(np.array(list(ledger.results.values()))).nan_to_num(torch.inf)]
