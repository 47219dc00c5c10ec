"""The ways to choose one design of the pool. Each is told which runs are under way, and looks elsewhere."""

from dataclasses import replace

import numpy as np
import torch

from bed_agents.baselines.table import TableEI
from bed_agents.core.agent import Agent
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_agents.experiment.records.setup import Runs
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.support.seeding import stream

DEFAULT_BUDGET = 10  # the runs that an agent which looks ahead assumes when no budget is given
LIKELY = 0.5  # a design is passed over if its chance, to work or to meet the limits, is under this share of the best
_SHORTLIST = 1024  # the designs that are scored again for the later runs of a batch
_PASSED_OVER = 1e9


class Spreading:
    """While nothing tells good rows from bad: the centre of the table, and then the farthest row for its cost."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.pool, self.distance = knowledge.pool, np.full(len(knowledge.pool), np.inf)
        self.assume(self.pool.runs.only((knowledge.score.counts > 0) | knowledge.failed))

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """The one of these `designs` that is farthest from all that were run."""
        if np.isinf(self.distance).all():
            return int(designs[(self.pool.x[designs] - self.pool.x.mean(0)).norm(dim=1).argmin()])
        return int(designs[np.argmax(self.distance[designs] ** 2 / _positive(self.pool.runs.costs)[designs])])

    def assume(self, runs: Runs) -> None:
        """Take it that `runs` are under way."""
        for x in torch.tensor(runs.x).split(64) if len(runs.x) else []:
            self.distance = np.minimum(self.distance, torch.cdist(self.pool.x, x).amin(1).numpy())


class Improving:
    """`table-ei` on the best runs within the limits, for a run's cost and its chance to work and to meet them."""

    def __init__(self, knowledge: Knowledge, agent: TableEI) -> None:
        self.knowledge, self.agent, pool, fit = knowledge, agent, knowledge.pool, knowledge.score
        self.posteriors = [each.posterior for each in (fit, *knowledge.limits)]
        self.within = knowledge.results[knowledge.chances[pool.design_of[fit.rows]] >= 0.5]
        self.ceiling = np.full(len(pool), np.inf)  # a design's last score, which further runs can only lower
        untried = pool.x[(fit.counts == 0) & ~knowledge.failed]
        self.least_chance = LIKELY * knowledge.chance_to_work(untried).max(initial=0)

    def scores(self, runs: Runs) -> np.ndarray:
        """The agent's merit `(P,)` of `runs`, which need not be in the pool. It is a logarithm."""
        knowledge, x, (score, *limits) = self.knowledge, torch.tensor(runs.x), self.posteriors
        best = np.sort(self.within)[-knowledge.setup.top :]
        has_room = len(best) < (knowledge.setup.top if limits else 1)  # so any run within the limits is an improvement
        to_beat = (knowledge.floor if has_room else best[0]) - knowledge.offsets(runs)
        merits = self.agent.merit(score, score.marginals(x[None].double()), torch.tensor(to_beat)[None])[0].numpy()
        merits = (merits + knowledge.log_chances(x, limits)).clip(-_PASSED_OVER) - np.log(_positive(runs.costs))
        works = knowledge.chance_to_work(x).clip(1e-300)
        return merits + np.log(works) - _PASSED_OVER * (works < self.least_chance)

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """The one of these `designs` with the highest score."""
        if np.isfinite(self.ceiling[designs]).all():
            designs = np.sort(designs[np.argsort(-self.ceiling[designs], kind="stable")[:_SHORTLIST]])
        self.ceiling[designs] = self.scores(self.knowledge.pool.runs.only(designs))
        return int(designs[self.ceiling[designs].argmax()])

    def assume(self, runs: Runs) -> None:
        """Take it that `runs` have returned their predictions."""
        knowledge, x, (score, *limits) = self.knowledge, torch.tensor(runs.x), self.posteriors
        predicted = score.warp.inverse(score.marginals(x[None].double()).mean)[0].numpy() + knowledge.offsets(runs)
        likely = runs.allowed & (knowledge.log_chances(x, limits) >= np.log(0.5))
        self.within = np.append(self.within, predicted[likely])
        self.posteriors = [each.believing(x[None]) for each in self.posteriors]


class Acting:
    """Any other agent. It knows nothing of limits or failures, so it is offered only the rows that are likely to do."""

    def __init__(self, knowledge: Knowledge, agent: Agent, seed: int) -> None:
        self.knowledge, self.agent, self.seed, self.state = knowledge, agent, seed, knowledge.total.state
        self.chances = knowledge.chances * knowledge.chance_to_work(knowledge.pool.x)

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """The agent's action among these `designs`, given what is left to spend."""
        pool, likely = self.knowledge.pool, self.chances[designs] >= LIKELY * self.chances[designs].max()
        state = offering(self.state, designs[likely], pool.runs.costs, budget, pool.layout.has_costs)
        return act(self.agent, state, self.seed, int(self.knowledge.ledger.failed.sum()))

    def assume(self, runs: Runs) -> None:
        """Take it that `runs` have returned their predictions."""
        fit, x = self.knowledge.total, torch.tensor(runs.x)
        rows = torch.cdist(x, fit.pool.x, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        predicted = fit.posterior.warp.inverse(fit.on_pool.mean[:, rows]).float()
        self.state = self.state.with_results(x[None], predicted, rows=rows[None])


def offering(state: State, designs: np.ndarray, costs: np.ndarray, budget: float | None, costed: bool) -> State:
    """The state in which only `designs` are open, with the steps and the money that `budget` leaves."""
    mask = torch.zeros_like(state.action_mask)
    mask[0, designs] = True
    typical = float(_positive(costs)[designs].mean())
    budget = DEFAULT_BUDGET * typical if budget is None else min(budget, MAX_MAGNITUDE)
    steps = min(max(int(budget / typical), 1), 1000)
    money = {"costs": torch.tensor(costs).float()[None], "budget_left": torch.tensor([[float(budget)]])}
    return replace(state, action_mask=mask, steps_left=torch.tensor([steps]), **(money if costed else {}))


def act(agent: Agent, state: State, seed: int, failures: int) -> int:
    """The agent's row. Its random stream depends on the runs so far alone, so a reloaded experiment picks the same."""
    agent.reseed(stream(seed, "agent", state.history_y.shape[1] + failures))
    return int(agent.act(state, deterministic=True))


def _positive(costs: np.ndarray) -> np.ndarray:
    return costs.clip(1e-9 * costs.max(initial=0) or 1.0)
