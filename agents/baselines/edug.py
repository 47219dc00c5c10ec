"""The myopic rules: the best single step, as if it were the last."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bed_agents.core.needs import COSTS, IMAGINES, MODEL, Need
from bed_agents.planning.foresight import FULL, Foresight, Offers
from bed_agents.planning.planner import Planner
from bed_envs.core.state import State
from bed_envs.predictors.particles import Particles
from bed_envs.utilities.parameters import Information

_CLEAR = 3.0  # standard errors, above which a gain is not sampling noise


class EDUG(Planner):
    """`edug`: the largest expected Decision Utility Gain (Eq. 6), less the price and the harm."""

    def merit(self, offers: Offers) -> Tensor:
        """What designs are ranked by, `(B, P)`."""
        return offers.net

    def choose(self, state: State) -> tuple[Offers, Tensor]:
        """The best design, and its net gain."""
        best = self.foresight.survey(state, self.merit)[1].first
        return best, self.net_gain(state, best)

    def net_gain(self, state: State, best: Offers, goes_on: Tensor | bool = False) -> Tensor:
        """Of one design, `(B,)`. A gain that more draws can't tell from noise counts as 0.

        That takes time, so it is not asked where the agent `goes_on (B,)` anyway.
        """
        worth = best.net[:, 0]
        is_clear = (best.gains >= _CLEAR * best.error)[:, 0]
        doubtful = (~(is_clear | (worth <= 0) | goes_on)).nonzero()[:, 0]
        if not len(doubtful):
            return worth
        again = self._finer.offers(state[doubtful], best[doubtful].menu, FULL)
        gains = again.gains.where(again.gains > _CLEAR * again.error, 0.0)
        return worth.index_put((doubtful,), (gains - again.charges)[:, 0])

    @torch.no_grad()
    def score(self, state: State) -> Tensor:
        """Each row's expected gain `(B, N)`. A row that the predictor did not shortlist has 0."""
        offers = self.foresight.offers(state, self.foresight.menu(state), FULL)
        return torch.zeros_like(state.action_mask, dtype=offers.gains.dtype).scatter(1, offers.rows, offers.gains)

    @cached_property
    def _finer(self) -> Foresight:
        """The same with an independent, larger sample of the posterior."""
        task: Any = copy(self.task)
        if MODEL.is_met(task):
            task.predictor = Particles(task.model, FULL.draws, seed=1)
        return replace(self.foresight, task=task)


class EDUGPerCost(EDUG):
    """`edug-per-cost`: the largest expected gain, less the harm, for each unit of cost."""

    needs: tuple[Need, ...] = (IMAGINES, COSTS)

    def merit(self, offers: Offers) -> Tensor:
        """That ratio."""
        return (offers.gains - offers.harm) / offers.costs.clamp_min(1e-30)


class ModelEIG(EDUG):
    """`eig` on a model: the most information about all its parameters.

    Unless that is the task's utility, nats can't be set against a price or a harm, and it never stops.
    """

    needs = (MODEL, IMAGINES)

    def __init__(
        self, task: Any, particles: int | None = None, candidates: int | None = None, rounds: int | None = None
    ) -> None:
        self.pays, task = isinstance(task.utility, Information), copy(task)
        task.utility = Information(task.model)
        super().__init__(task, None, particles, candidates, rounds)

    def merit(self, offers: Offers) -> Tensor:
        """The information, less the charges if they are in nats."""
        return offers.net if self.pays else offers.gains

    def choose(self, state: State) -> tuple[Offers, Tensor]:
        """The best design, and a worth that is infinite if it never stops."""
        best, worth = super().choose(state)
        return best, worth if self.pays else torch.full_like(worth, torch.inf)
