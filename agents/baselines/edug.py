"""The myopic rules: the best single step, as if it were the last."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bed_agents.core.needs import COSTS, IMAGINES, MODEL, Need
from bed_agents.planning.appraisal import Appraisal, Wanted, appraised
from bed_agents.planning.foresight import FULL, WORK, Offers
from bed_agents.planning.linear import most_designs
from bed_agents.planning.noise import Checked
from bed_agents.planning.paths import shortlist
from bed_agents.planning.planner import Planner
from bed_agents.planning.rollout import myopic_picks
from bed_agents.planning.sampled import SampledPlans, Sources, is_sampled
from bed_envs.core.state import State
from bed_envs.utilities.parameters import Information

Appraise = Callable[[SampledPlans, Tensor, Wanted], Appraisal]  # for one row `(1,)` of a batch


class EDUG(Planner):
    """`edug`: the largest expected Decision Utility Gain (Eq. 6), less the price and the harm."""

    def merit(self, offers: Offers) -> Tensor:
        """What designs are ranked by, `(B, P)`."""
        return offers.net

    def choose(self, state: State, wanted: Wanted) -> Appraisal:
        """The best design, and its net gain."""
        tried, finalists = self.foresight.survey(state, self.merit)
        best = finalists.first
        if not is_sampled(self.task):
            return Appraisal.of(self.layout, best, best.net[:, 0])
        checked = Checked(self.foresight, state, best)
        misled, best = checked.reranked(tried, self.merit)
        found = Appraisal.of(self.layout, best, best.net[:, 0])

        def appraise(maker: SampledPlans, row: Tensor, wanted: Wanted) -> Appraisal:
            offers = shortlist(self.layout, tried[row], best[row], most_designs(self.layout))
            linear = maker.linear(offers, myopic_picks, [1], False, WORK)
            return appraised(self.layout, maker.tree(best[row], 1), linear, wanted)

        due = torch.full_like(misled, wanted is Wanted.VALUE)
        if wanted is Wanted.SIGN:
            understated = bool(self.layout.result_shape)  # a short list of results is too coarse for several numbers
            low, high = checked.bounds()
            surely_pays = (found.worth > 0) & (low > 0) & ~misled
            due = ((found.worth > 0) | (high > 0) | understated) & ~surely_pays
        return self.on_fresh_draws(state, found, due, wanted, appraise)

    def on_fresh_draws(
        self, state: State, found: Appraisal, due: Tensor, wanted: Wanted, appraise: Appraise
    ) -> Appraisal:
        """What was `found` on a model's particles, or where that is `due (B,)` what `appraise` finds on others."""
        for row in (due & found.worth.isfinite()).nonzero():
            found = found.put(row, appraise(SampledPlans(self.foresight, self._sources, state[row]), row, wanted))
        return found

    @torch.no_grad()
    def score(self, state: State) -> Tensor:
        """Each row's expected gain `(B, N)`. A row that the predictor did not shortlist has 0."""
        offers = self.foresight.offers(state, self.foresight.menu(state), FULL)
        return torch.zeros_like(state.action_mask, dtype=offers.gains.dtype).scatter(1, offers.rows, offers.gains)

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.task)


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

    def choose(self, state: State, wanted: Wanted) -> Appraisal:
        """The best design, and a worth that is infinite if it never stops."""
        if self.pays:
            return super().choose(state, wanted)
        found = super().choose(state, Wanted.NOTHING)
        return found.but(worth=found.worth.masked_fill(found.worth.isfinite(), torch.inf))
