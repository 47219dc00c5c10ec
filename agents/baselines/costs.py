"""The myopic rules and BINOCULARS on a pool with costs: each wraps the rule that ignores them."""

from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bed_agents.baselines.binoculars import Binoculars
from bed_agents.core.agent import Agent, PoolAgent, best_row
from bed_agents.core.needs import COSTS, HAS_GP, POOL, PRICE, RANKING, Need
from bed_agents.core.registry import make_agent
from bed_envs.core.costs import affordable, or_stop
from bed_envs.core.protocols import LinksAssays
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task
from bed_envs.predictors.gp import Surrogate
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import stream


def blind_to_costs(name: str, task: Brief, **options: Any) -> Any:
    """The agent `name` as it is on the same task with no cost, budget or price."""
    free = copy(task)
    free.layout = replace(task.layout, has_costs=False, budget=None, price=None)
    return make_agent(name, free, **options)


class NetEDUG(PoolAgent):
    """The largest expected DUG less price x cost. With a price, it stops when no single step pays."""

    needs: tuple[Need, ...] = (POOL, COSTS)
    rule = "edug"

    def __init__(self, task: Brief, **options: Any) -> None:
        self.blind, self.price = blind_to_costs(self.rule, task, **options), task.layout.price
        self.predictor = self.blind.predictor
        by_improvement = isinstance(task.predictor, Surrogate | LinksAssays) and not task.utility.needs_belief
        self.in_logs = by_improvement or self.rule == "ei"

    def log_gains(self, state: State) -> Tensor:
        """The log of each row's expected gain, `(B, N)`."""
        scores = self.blind.score(state).double()
        return scores if self.in_logs else scores.clamp_min(1e-300).log() + scores.clamp_max(0)

    def merit(self, log_gains: Tensor, costs: Tensor) -> Tensor:
        """What the rule ranks rows by."""
        return log_gains.exp() - self.price * costs if self.price else log_gains

    def score(self, state: State) -> Tensor:
        """Each row's merit, `(B, N)`."""
        return self.merit(self.log_gains(state), state.costs)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best row, or stop if its gain is not above its price, `(B,)`."""
        log_gains = self.log_gains(state)
        row = best_row(self.merit(log_gains, state.costs), state)
        if self.price is None:
            return row
        net = (log_gains.exp() - self.price * state.costs).gather(1, row[:, None])[:, 0]
        return or_stop(row, net > 1e-12, state)


class EDUGPerCost(NetEDUG):
    """The largest expected DUG for each unit of cost."""

    def merit(self, log_gains: Tensor, costs: Tensor) -> Tensor:
        """The log of gain over cost."""
        return log_gains - costs.clamp_min(1e-30).log()


class EIPerCost(EDUGPerCost):
    """The largest expected improvement on the best result for each unit of cost."""

    needs = (POOL, COSTS, HAS_GP, RANKING)
    rule = "ei"


class NetBinoculars(Agent):
    """BINOCULARS on as many steps as the budget covers. With a price, it stops when no start of its batch pays."""

    needs = (POOL, COSTS)

    def __init__(self, task: Brief, **options: Any) -> None:
        self.blind, self.price = blind_to_costs("binoculars", task, **options), task.layout.price
        self.predictor = self.blind.predictor

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """One member of the best batch, or stop, `(B,)`."""
        planner: Binoculars = self.blind
        planner.reseed(self.rng)
        cheapest = state.costs.masked_fill(~state.action_mask, torch.inf).sort(1).values[:, : planner.q]
        covered = affordable(cheapest.cumsum(1), state.budget_left, torch.zeros_like(cheapest)).sum(1)
        sizes, actions = state.steps_left.minimum(covered).clamp_min(1), torch.zeros_like(state.steps_left)
        for size in sizes.unique().tolist():
            actions[sizes == size] = self._act(planner, state[sizes == size], size)
        return actions

    def _act(self, planner: Binoculars, state: State, size: int) -> Tensor:
        batch, merit = planner.plan(state, size)
        row = planner.member(batch, merit)
        if self.price is None:
            return row
        batch = batch.gather(1, merit.argsort(dim=1, descending=True, stable=True))
        net = planner.gains_along(state, batch) - self.price * state.costs.gather(1, batch).cumsum(1)
        return or_stop(row, net.amax(1) > 1e-12, state)


class FixedSize(Agent):
    """`size` designs by `edug`, and then stop. By default, the size that does best on `tune` validation problems."""

    needs = (POOL, PRICE)

    def __init__(self, task: Brief, size: int | None = None, tune: int = 200) -> None:
        self.blind, self.horizon = blind_to_costs("edug", task), task.layout.horizon
        self.predictor = self.blind.predictor
        self.size = self._tuned(task, check_int("tune", tune, 1)) if size is None else check_int("size", size, 0)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """A row or stop, `(B,)`."""
        return or_stop(self.blind.act(state), self.horizon - state.steps_left < self.size, state)

    @torch.no_grad()
    def _tuned(self, task: Brief, episodes: int) -> int:
        if not isinstance(task, Task):
            raise BedError("fixed-size has no problems to tune on here. Give the size, as in fixed-size:size=10.")
        task, step = task.validation(), max(16_000 // task.layout.n_candidates, 1)
        total = torch.zeros(self.horizon + 1, dtype=torch.float64)
        for start in range(0, episodes, step):
            simulator = Simulator(task, task.cases(start, min(step, episodes - start), stream(0, "validation", start)))
            for size in range(self.horizon + 1):
                total[size] += simulator.scores()["net_utility"].sum()
                if not simulator.done:
                    simulator.step(self.blind.act(simulator.state))
        return int(total.argmax())
