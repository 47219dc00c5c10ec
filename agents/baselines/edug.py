"""The myopic planners: the best single step, as if it were the last."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bed_agents.core.needs import COSTS, IMAGINES, MODEL, Need
from bed_agents.planning.appraisal import Appraisal, Precision, appraise_best
from bed_agents.planning.limits import FINE, WORK
from bed_agents.planning.linear_bayes import max_linear_designs
from bed_agents.planning.particle_plans import ParticlePlans
from bed_agents.planning.planner import Planner
from bed_agents.planning.policies import myopic_policy
from bed_agents.planning.scored_designs import ScoredDesigns, diverse_subset
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.utilities.parameters import Information

# Appraises one problem of a batch, given a maker of its plans and its index (1,).
AppraiseOne = Callable[[ParticlePlans, Tensor, Precision], Appraisal]


class EDUG(Planner):
    """`edug`: the largest expected Decision Utility Gain (Eq. 6 of the TNDP paper), less the price and the harm."""

    def plan(self, state: State, precision: Precision) -> Appraisal:
        """The best design and its net gain. On particles, a gain that may be noise is valued on held-out ones."""
        tried, best = self.acquisition.optimise(state, self.objective)
        if self.particle_model is None:
            return Appraisal.of(self.layout, best, best.net_gains[:, 0])
        check = self.particle_model.noise_check(state, best)
        was_misled, best = check.rerank(tried, self.objective)
        in_sample = Appraisal.of(self.layout, best, best.net_gains[:, 0])

        def appraise_one(plans: ParticlePlans, problem: Tensor, precision: Precision) -> Appraisal:
            scored = diverse_subset(self.layout, tried[problem], best[problem], max_linear_designs(self.layout))
            linear = plans.linear(scored, myopic_policy, [1], WORK, may_stop=False)
            return appraise_best(self.layout, plans.one_step(tried[problem], best[problem]), linear, precision)

        is_due = torch.full_like(was_misled, precision is Precision.VALUE)
        if precision is Precision.SIGN:
            lower, upper = check.confidence_bounds()
            is_understated = bool(self.layout.result_shape)  # a short list of results is too coarse for several numbers
            may_pay = (in_sample.worth > 0) | (upper > 0) | is_understated | check.is_near_break_even()
            surely_pays = (in_sample.worth > 0) & (lower > 0) & ~was_misled
            is_due = may_pay & ~surely_pays
        return self.reappraise(state, in_sample, is_due, precision, appraise_one)

    def reappraise(
        self, state: State, appraisal: Appraisal, is_due: Tensor, precision: Precision, appraise_one: AppraiseOne
    ) -> Appraisal:
        """The `appraisal`, with each problem that `is_due (B,)` appraised again on held-out particles."""
        assert self.particle_model is not None
        for problem in (is_due & appraisal.worth.isfinite()).nonzero():
            plans = ParticlePlans(self.particle_model, state[problem])
            appraisal = appraisal.put(problem, plans.with_calibration_error(appraise_one(plans, problem, precision)))
        return appraisal

    @torch.no_grad()
    def score(self, state: State) -> Tensor:
        """Each row's expected gain `(B, N)`. A row that the predictor did not shortlist has 0."""
        scored = self.acquisition.score(state, self.acquisition.shortlist(state), FINE)
        return torch.zeros_like(state.action_mask, dtype=scored.gains.dtype).scatter(1, scored.rows, scored.gains)


class EDUGPerCost(EDUG):
    """`edug-per-cost`: the largest expected gain, less the harm, for each unit of cost."""

    needs: tuple[Need, ...] = (IMAGINES, COSTS)

    def merit(self, scored: ScoredDesigns) -> Tensor:
        """(gain - harm) / cost, `(B, P)`."""
        return (scored.gains - scored.harm) / scored.costs.clamp_min(1e-30)


class ModelEIG(EDUG):
    """`eig` on a model: the largest expected information gain about all its parameters (Eq. 1 of the TNDP paper).

    Unless information is the task's utility, nats can't be set against a price or a harm, and it never stops.
    """

    needs = (MODEL, IMAGINES)

    def __init__(
        self, task: Any, particles: int | None = None, candidates: int | None = None, rounds: int | None = None
    ) -> None:
        self.charges_are_nats = isinstance(task.utility, Information)
        task = copy(task)
        task.utility = Information(task.model)
        super().__init__(task, None, particles, candidates, rounds)

    def merit(self, scored: ScoredDesigns) -> Tensor:
        """The expected information gain `(B, P)`, less the charges if they are in nats."""
        return scored.net_gains if self.charges_are_nats else scored.gains

    def plan(self, state: State, precision: Precision) -> Appraisal:
        """The most informative design, with an infinite worth if the agent never stops."""
        if self.charges_are_nats:
            return super().plan(state, precision)
        appraisal = super().plan(state, Precision.NONE)
        return appraisal.but(worth=appraisal.worth.masked_fill(appraisal.worth.isfinite(), torch.inf))


def edug_that_never_stops(task: Brief) -> EDUG:
    """`edug` without the task's price, for a rule that decides by itself when to stop."""
    unpriced = copy(task)
    unpriced.layout = replace(task.layout, price=None)
    return EDUG(unpriced)
