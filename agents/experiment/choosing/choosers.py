"""The ways to choose one design of the pool. Each is told which runs are under way, and looks elsewhere."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_agents.experiment.choosing.merit import Merit
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.support.seeding import stream

DEFAULT_BUDGET = 10  # the runs that an agent which looks ahead assumes when no budget is given
_SHORTLIST = 1024  # the designs that are scored again for the later runs of a batch
_LIKELY = 0.5  # a design is passed over if its chance, to work or to meet the limits, is under this share of the best
_PASSED_OVER = 1e9


class Chooser(Protocol):
    """Chooses runs one after another."""

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """One of these rows of the pool, given what is left to spend."""

    def assume(self, designs: Tensor) -> None:
        """Take it that `designs (P, D)` are being run."""


class Spreading:
    """While nothing tells good rows from bad: the centre of the table, and then the farthest row for its cost."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.pool, self.distance = knowledge.pool, np.full(len(knowledge.pool), np.inf)
        for designs in self.pool.x[(knowledge.score.counts > 0) | knowledge.failed].split(64):
            self.assume(designs)

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """The design that is farthest from all that were run."""
        if np.isinf(self.distance).all():
            return int(designs[(self.pool.x[designs] - self.pool.x.mean(0)).norm(dim=1).argmin()])
        return int(designs[np.argmax(self.distance[designs] ** 2 / _positive(self.pool.costs)[designs])])

    def assume(self, designs: Tensor) -> None:
        """Take it that `designs (P, D)` are being run."""
        if len(designs):
            self.distance = np.minimum(self.distance, torch.cdist(self.pool.x, designs).amin(1).numpy())


class Improving:
    """The default for a ranking: the largest expected gain for its cost, among the runs that are likely to work."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge, self.pool, self.merit = knowledge, knowledge.pool, Merit.of(knowledge)
        self.ceiling = np.full(len(self.pool), np.inf)  # a design's last score, which further runs can only lower
        self.least_chance = 0.0
        if knowledge.failed.any():
            untried = (knowledge.score.counts == 0) & ~knowledge.failed
            self.least_chance = _LIKELY * knowledge.chance_to_work(self.pool.x)[untried].max(initial=0)

    def scores(self, designs: Tensor, costs: np.ndarray) -> np.ndarray:
        """The log of gain over cost `(P,)` for `designs (P, D)`, which need not be in the pool."""
        scores = self.merit.scores(designs).clip(-_PASSED_OVER) - np.log(_positive(costs))
        if self.least_chance:
            chance = self.knowledge.chance_to_work(designs).clip(1e-300)
            scores += np.log(chance) - _PASSED_OVER * (chance < self.least_chance)
        return scores

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """The design with the highest score."""
        if np.isfinite(self.ceiling[designs]).all():
            designs = np.sort(designs[np.argsort(-self.ceiling[designs], kind="stable")[:_SHORTLIST]])
        self.ceiling[designs] = self.scores(self.pool.x[designs], self.pool.costs[designs])
        return int(designs[self.ceiling[designs].argmax()])

    def assume(self, designs: Tensor) -> None:
        """Take it that `designs (P, D)` are being run."""
        self.merit = self.merit.believing(designs)


class Acting:
    """Any agent. It knows nothing of limits or failures, so it is offered only the rows that are likely to do."""

    def __init__(self, knowledge: Knowledge, agent: Agent, seed: int) -> None:
        self.knowledge, self.agent, self.seed, self.state = knowledge, agent, seed, knowledge.score.state
        self.chances = knowledge.chances * knowledge.chance_to_work(knowledge.pool.x)

    def choose(self, designs: np.ndarray, budget: float | None) -> int:
        """The agent's action."""
        pool, likely = self.knowledge.pool, self.chances[designs] >= _LIKELY * self.chances[designs].max()
        state = offering(self.state, designs[likely], pool.costs, budget, pool.study.layout.has_costs)
        return act(self.agent, state, self.seed, int(self.knowledge.ledger.failed.sum()))

    def assume(self, designs: Tensor) -> None:
        """Take it that `designs (P, D)` have returned their predictions."""
        pool, fit = self.knowledge.pool, self.knowledge.score
        rows = torch.cdist(designs, pool.x, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        predicted = fit.posterior.warp.inverse(fit.on_pool.mean[:, rows]).float()
        self.state = self.state.with_results(designs[None], predicted, rows=rows[None])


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
