"""The state that an `Experiment` keeps, and what follows from it: the models, the agent and the budget."""

from collections.abc import Iterator
from copy import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bed_agents.core.agent import Agent
from bed_agents.core.registry import make_agent
from bed_agents.experiment import explaining
from bed_agents.experiment.answers import Suggestion
from bed_agents.experiment.beliefs.knowledge import Knowledge, Pool
from bed_agents.experiment.choosing.assays import AssayStudy
from bed_agents.experiment.choosing.planning import Pick, Planner, covered
from bed_agents.experiment.records.ledger import FAILED, Ledger
from bed_agents.experiment.records.storage import Options
from bed_agents.experiment.setup import Setup, is_run_folder
from bed_agents.experiment.space.schema import place_of
from bed_agents.experiment.study import Study
from bed_agents.tndp.storage import read
from bed_envs.core.layout import MAX_HISTORY
from bed_envs.core.task import Brief
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Names, Table
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.files import validated
from bed_envs.support.memory import LastCall

RANKING_RULE, ASSAY_AGENT = "table-ei", "funnel:optimism=2"
# The default agent, by (the decision is a treatment, a budget asks for looking ahead).
DEFAULT_AGENTS = {
    (False, False): RANKING_RULE,
    (False, True): RANKING_RULE,
    (True, False): "gp-deig",
    (True, True): "binoculars",
}


class Campaign:
    """A setup and a ledger. Each change makes a new ledger, which is kept only if it is sound.

    Attributes:
        agent_name, seed, budget, price, tolerance, same: as `Experiment` takes them. They may be changed.
    """

    _pool: LastCall[Pool]
    _knowledge: LastCall[Knowledge]
    _agent: LastCall[Agent]

    def __init__(self, setup: Setup, ledger: Ledger, notes: list[str]) -> None:
        self.setup, self.ledger, self._notes = setup, ledger, notes
        self.agent_name, self.seed = RANKING_RULE, 0
        self.budget: float | None = None
        self.price: float | None = None
        self.tolerance: float | None = None
        self.same: list[str] = []
        self._shortfall: list[str] = []  # why the last batch was short
        self._on_disk = b""  # the file as this object last read or wrote it
        vars(self).update(_memories())

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | _memories()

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
    def top(self) -> int:
        """How many rows the decision names."""
        return self.setup.top

    @property
    def minimize(self) -> bool:
        """Whether smaller outcomes are better."""
        return self.setup.goal.minimize

    @property
    def target(self) -> dict[str, str] | None:
        """The case for which a treatment is chosen."""
        return self.setup.target

    @property
    def encoding(self) -> Encoding:
        """The input columns."""
        return self.setup.encoding

    @property
    @torch.no_grad()
    def notes(self) -> list[str]:
        """Remarks on how the table was read, on the results, and on the last batch."""
        return [*self._notes, *explaining.remarks(self.knowledge), *self._shortfall]

    @property
    def pool(self) -> Pool:
        """The designs."""
        return self._pool(self.setup, self.table)

    @property
    def study(self) -> Study:
        """The problem as agents know it."""
        return self.pool.study

    @property
    def knowledge(self) -> Knowledge:
        """The models of the results so far."""
        knowledge = self._knowledge(self.setup, self.ledger, self.pool)
        knowledge.ledger = self.ledger  # the same results, and perhaps other pending rows
        return knowledge

    @property
    def agent(self) -> Agent:
        """The agent. It is built when it is first needed, so results open even if its run folder has moved."""
        return self._agent(self.agent_name, AssayStudy(self.knowledge, self.budget) if self.setup.cheap else self.study)

    def _default_agent(self) -> str:
        looks_ahead = (self.budget or 0) > 1 and not self.setup.costed
        return ASSAY_AGENT if self.setup.cheap else DEFAULT_AGENTS[self.target is not None, looks_ahead]

    def _check(self) -> None:
        """Refuse now what the first `ask` would."""
        _check_counts(self.ledger)
        if self.agent_name != RANKING_RULE or self.target or self.setup.cheap:
            self.agent  # noqa: B018
        cheapest = min(self.pool.costs.min(), self.setup.cheap_cost or np.inf)
        if self.setup.costed and self.budget and not covered(np.array([cheapest]), self.budget)[0]:
            raise BedError(f"budget={self.budget:g} is below the cheapest run, which costs {cheapest:g}. Raise it.")

    def _shared(self, same: Names) -> list[str]:
        names, space = self.table.select(same), self.setup.space
        for name in names:
            if name in self.setup.outcomes:
                raise BedError(f"{name!r} is an outcome, so a batch can't be made to share it.")
            if space:
                place_of(space.columns, name)
        return names

    def _cost(self, row: int, names: list[str], costs: np.ndarray) -> float:
        """What it cost to get these results of a row. Further outcomes of a run are free."""
        if FAILED in names:
            return self._pending_cost(row, costs)
        return float(costs[row]) * (self.outcome in names) + (self.setup.cheap_cost or 0) * (self.setup.cheap in names)

    def _pending_cost(self, row: int, costs: np.ndarray) -> float:
        return (self.setup.cheap_cost or 0) if row in self.ledger.screening else float(costs[row])

    def _uncommitted(self) -> float | None:
        """The budget, less the cost of the pending runs."""
        committed = sum(self._pending_cost(row, self.pool.row_costs) for row in self.pending)
        return None if self.budget is None else max(self.budget - committed, 0)

    def _picks(self, n: int, same: list[str]) -> Iterator[Pick]:
        if self.setup.cheap:
            return AssayStudy(self.knowledge, self.budget).picks(n, self.agent, self.seed, self._uncommitted(), same)
        agent = None if self.agent_name == RANKING_RULE and not self.target else self.agent
        return Planner(self.knowledge, agent, self.seed, self._uncommitted(), same).picks(n)

    def _why_fewer(self, found: int, wanted: int, same: list[str]) -> list[str]:
        if found == wanted:
            return []
        untried = np.ones(len(self.pool), bool) if self.setup.space else self.pool.marks(self._waiting())
        costs = np.minimum(self.pool.costs[untried], self.setup.cheap_cost or np.inf)
        if len(costs) and not covered(costs, self._uncommitted()).any():
            return [f"The budget covers {found} of the {wanted} runs, counting those that are pending."]
        shared = f" with the same {' and '.join(same)}" if same else ""
        return [f"Only {found} of the {wanted} runs are left to choose{shared}."] if found else []

    def _waiting(self) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(self.ledger.has_room([self.outcome]) & self.pool.allowed), self.pending)

    @torch.no_grad()
    def _pending_runs(self) -> list[Suggestion]:
        assay = {True: self.setup.cheap, False: self.setup.cheap and self.outcome}
        cost = partial(self._pending_cost, costs=self.pool.row_costs)
        picks = [Pick(row, cost(row), assay=assay[row in self.ledger.screening]) for row in self.pending]
        return explaining.suggestions(self.knowledge, picks, self.pending, self.ledger)

    def _adopt(self, ledger: Ledger, runs: list[tuple[int, list[str]]]) -> None:
        """Make `ledger` the record, and pay for its new `runs`. If it isn't sound, nothing changes."""
        setup = self.setup if ledger.table is self.table else self.setup.covering(ledger.table)
        costs = self._pool(setup, ledger.table).row_costs
        _check_counts(ledger)
        spent = sum(self._cost(row, names, costs) for row, names in runs)
        for row, names in runs:
            if {FAILED, self.outcome, self.setup.cheap} & {*names}:
                ledger.settle(row)
        self.setup, self.ledger, self._shortfall = setup, ledger, []
        if self.budget is not None:
            left = max(self.budget - spent, 0)
            self.budget = float(f"{left:.12g}") if setup.costed else int(left)

    def _options(self) -> Options:
        kept = {name: getattr(self, name) for name in Options.model_fields if name != "notes"}
        return validated(Options, kept | {"notes": self._notes}, "The experiment", "Nothing was saved.")


def _memories() -> dict[str, object]:
    """Empty ones, for what is slow to work out. A copy or a pickle starts with these too."""
    return {"_pool": LastCall(Pool), "_knowledge": LastCall(Knowledge, _results_key), "_agent": LastCall(_agent_for)}


def _check_counts(ledger: Ledger) -> None:
    for values in ledger.results.values():
        check_int("the number of results", int((~np.isnan(values)).sum()), 0, MAX_HISTORY)


def _results_key(setup: Setup, ledger: Ledger, pool: Pool) -> list[object]:
    return [pool, torch.tensor(np.array(list(ledger.results.values()))).nan_to_num(torch.inf)]


def _agent_for(name: str, study: Brief) -> Agent:
    if isinstance(study, Study) and is_run_folder(name) and read(name)[0]["env_id"] == "Table-v1":
        study = copy(study)
        study.env_id = "Table-v1"  # the two versions have the same designs
    try:
        agent = make_agent(name, study)
    except BedError as error:
        if len(Path(name).parts) == 1 or is_run_folder(name):
            raise
        raise BedError(f"The agent's run folder {name} is not there. Name its new place as the agent.") from error
    if not hasattr(agent, "act"):
        raise BedError(f"{name} is not a bed_agents.Agent, which an Experiment needs.")
    return agent
