"""BINOCULARS (Jiang, Chai, Gonzalez and Garnett, 2020): plan the best fixed batch, run one member, and plan again."""

from abc import abstractmethod

import torch
from torch import Tensor

from bed_agents.acquisition.lookahead import Lookahead, shortlist
from bed_agents.baselines.gp import EDUG
from bed_agents.core.agent import Agent
from bed_agents.core.needs import HAS_GP, POOL
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.support.errors import check_choice, check_int
from bed_envs.support.seeding import categorical, sobol

_RANKING_ROWS = 32


class Binoculars(Agent):
    """Plans `q` experiments, or the steps left if fewer. With one to plan it is the `myopic` agent.

    `pick="best"` runs the member with the highest one-step value, and "sample" draws in proportion to that value.
    """

    def __init__(self, myopic: Agent, q: int, pick: str) -> None:
        check_choice("pick", pick, ["best", "sample"])
        self.myopic, self.predictor, self.q, self.pick = myopic, myopic.predictor, check_int("q", q, 1, 64), pick

    @abstractmethod
    def plan(self, state: State, q: int) -> tuple[Tensor, Tensor]:
        """The best batch, as rows `(B, q)` or points `(B, q, D)`, and its members' log one-step values `(B, q)`."""

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """One member of the best batch."""
        sizes = state.steps_left.clamp(1, self.q)
        if state.candidates.shape[1]:
            sizes = sizes.minimum(state.action_mask.sum(1).clamp_min(1))
        if len(sizes.unique()) > 1:  # episodes at different steps
            return torch.cat([self.act(state[index : index + 1]) for index in range(len(state))])
        if sizes[0] == 1:
            return self.myopic.act(state)
        return self.member(*self.plan(state, int(sizes[0])))

    def gains_along(self, state: State, batch: Tensor) -> Tensor:
        """The expected gain `(B, q)` of the first 1, 2, ... rows of `batch (B, q)`. Stopping needs it."""
        raise NotImplementedError

    def member(self, batch: Tensor, merit: Tensor) -> Tensor:
        """The one to run of a planned batch."""
        member = merit.argmax(1) if self.pick == "best" else categorical(self.rng, merit.cpu()).to(merit.device)
        return take(batch, member[:, None])[:, 0]


class PoolBinoculars(Binoculars):
    """On a pool with a GP: the task's own utility by quasi-Monte Carlo, a greedy batch, then one sweep of swaps."""

    needs = (POOL, HAS_GP)

    def __init__(
        self, task: Brief, q: int = 4, pick: str = "best", samples: int = 64, surrogate: str | None = None
    ) -> None:
        self.edug, self.samples = EDUG(task, surrogate), check_int("samples", samples, 2, 65_536)
        super().__init__(self.edug, q, pick)

    def plan(self, state: State, q: int) -> tuple[Tensor, Tensor]:
        """Rows `(B, q)`, and their log EDUG."""
        utility, posterior = self.edug.utility, self.edug.predictor.fit(state)
        rows = shortlist(utility, posterior, state, depth=q)
        rows = rows[:, : max(_RANKING_ROWS, 2 * q)] if self.edug.layout.ranks else rows
        look, free = Lookahead(utility, posterior, state, rows), state.action_mask.gather(1, rows)
        (z, weights), gains = self._nodes(q, rows.device), look.gains()
        costs = state.costs.gather(1, rows) if state.costs.shape[1] and state.costs.std(1).any() else None

        def best_with(others: Tensor) -> Tensor:
            values = look.with_each(others, z[:, : others.shape[1] + 1], weights)
            if costs is not None:  # the best addition for its cost
                values = (values - self._value(look, others, z, weights)[:, None]) / costs.clamp_min(1e-30)
            return values.masked_fill(~free.scatter(1, others, False), -torch.inf).argmax(1, keepdim=True)

        batch = (
            (gains if costs is None else gains / costs.clamp_min(1e-30))
            .masked_fill(~free, -torch.inf)
            .argmax(1, keepdim=True)
        )
        for _ in range(q - 1):
            batch = torch.cat([batch, best_with(batch)], 1)
        for _ in range(q - 1):  # the oldest member makes way for the best partner of the rest
            batch = torch.cat([batch[:, 1:], best_with(batch[:, 1:])], 1)
        return rows.gather(1, batch), gains.gather(1, batch).clamp_min(1e-300).log()

    def gains_along(self, state: State, batch: Tensor) -> Tensor:
        """The expected gain `(B, q)` of the first 1, 2, ... rows of `batch (B, q)`."""
        look = Lookahead(self.edug.utility, self.edug.predictor.fit(state), state, batch)
        members = torch.arange(batch.shape[1], device=batch.device).expand_as(batch)
        z, weights = self._nodes(batch.shape[1], batch.device)
        longer = [self._value(look, members[:, :n], z, weights) - look.now() for n in range(2, batch.shape[1] + 1)]
        return torch.stack([look.gains()[:, 0], *longer], 1)

    def _nodes(self, q: int, device: torch.device) -> tuple[Tensor, Tensor]:
        half = torch.special.ndtri(sobol(self.samples // 2, q)).to(device)
        z = torch.cat([half, -half])
        return z, torch.full_like(z[:, 0], 1 / len(z))

    @staticmethod
    def _value(look: Lookahead, members: Tensor, z: Tensor, weights: Tensor) -> Tensor:
        return look.with_each(members[:, :-1], z[:, : members.shape[1]], weights).gather(1, members[:, -1:])[:, 0]
