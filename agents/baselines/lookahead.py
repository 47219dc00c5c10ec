"""`lookahead`: a rollout policy. Try a few first designs on fantasy paths, and run the one that does best."""

import math

import torch
from torch import Tensor

from bed_agents.baselines.edug import EDUG
from bed_agents.planning.acquisition import ModelAcquisition
from bed_agents.planning.appraisal import SIGNIFICANT, Appraisal, Precision, appraise_best, appraise_plan
from bed_agents.planning.counts import CountSearch
from bed_agents.planning.horizon_plans import HorizonPlans
from bed_agents.planning.noise_check import NoiseCheck
from bed_agents.planning.particle_plans import ParticlePlans
from bed_agents.planning.plans import ExactPlan, Plan
from bed_agents.planning.scored_designs import diverse_subset
from bed_agents.planning.search import SearchResult, SearchSize, search_plans
from bed_agents.planning.unlocking import is_locked_out
from bed_envs.core.charges import BUDGET_ROUNDING
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import check_int

_MAX_HELD_OUT_LEAVES = 512  # of a tree that is valued on held-out particles
_NUMBERS_PER_STEP = 24  # that a path's record of one step holds


class Lookahead(EDUG):
    """Follows base policies in sampled worlds, and leaves the myopic design only for a clear gain.

    A few last steps with short lists of results are searched exactly instead. By default the search is as large as a
    fixed amount of work allows. What going on is worth is found apart, in fresh worlds and as far as the horizon. Where
    no single design tells anything, a plan may open with designs that tell together, or that unlock another.

    Args:
        worlds: sampled from the posterior, and shared by all the plans; 32 to 256 by default.
        width: first designs that are tried, beside each base policy's own.
        depth: steps that are imagined. By default the search sees 3 to 20, and the worth all that are left.
    """

    how_to_shrink = "Lower worlds, width or depth."

    def __init__(
        self,
        task: Brief,
        worlds: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        surrogate: str | None = None,
        particles: int | None = None,
        candidates: int | None = None,
        rounds: int | None = None,
    ) -> None:
        super().__init__(task, surrogate, particles, candidates, rounds)
        options = ("worlds", worlds, 2, 1_000_000), ("width", width, 1, 128), ("depth", depth, 1, 1000)
        self.fixed_sizes = {
            name: check_int(name, value, low, high) for name, value, low, high in options if value is not None
        }
        self.breaks_ties |= self.layout.continuous and self.particle_model is not None

    def plan_length(self, state: State) -> Tensor:
        """The most steps `(B,)` that each problem can still take, within the `depth` if one was given."""
        steps = state.steps_left.clamp_max(self.fixed_sizes.get("depth", self.layout.horizon))
        if self.layout.budget is None or self.layout.has_costs:
            return steps
        return steps.minimum((state.budget_left[:, 0] * BUDGET_ROUNDING).long())

    def memory_needed(self, state: State) -> float:
        """The numbers held by a one-step search, and by the fantasy paths with the record of their steps."""
        size = self._search_size(state)
        n_paths = (size.width + 2) * size.worlds
        per_path = size.designs * self.sizing_futures(state).work / 2 + _NUMBERS_PER_STEP * size.depth
        return super().memory_needed(state) + n_paths * per_path

    def plan(self, state: State, precision: Precision) -> Appraisal:
        """The first design of the best plan that a search finds, and what going on to the horizon is worth."""
        size, n_steps = self._search_size(state), int(self.plan_length(state).max())
        depth = min(n_steps, size.depth)
        if depth <= 1:
            return super().plan(state, precision)
        if (exact := self._exact_appraisal(state, n_steps)) is not None:
            return exact
        search = search_plans(self.acquisition, state, self.objective, self.sizing_futures(state), size, depth)
        in_sample = Appraisal.of(self.layout, search.first, search.worth.maximum(search.myopic.net_gains[:, 0]))
        if self.particle_model is not None:
            return self._reappraise_on_particles(state, search, in_sample, n_steps, precision)
        if search.branching > 0 and depth == n_steps:  # the search was exact
            return in_sample
        appraisal = self._reappraise_on_exact_posterior(state, search, in_sample, n_steps, precision)
        for problem in self._may_need_opening(state, search, appraisal, precision).nonzero():
            best = self._with_opening(state[problem], search[problem], in_sample[problem], n_steps)
            appraisal = appraisal if best is None else appraisal.put(problem, best)
        return appraisal

    def _exact_appraisal(self, state: State, n_steps: int) -> Appraisal | None:
        """Optimal play under late results, if the posterior is exact and its counts can be listed for all `n_steps`."""
        if self.particle_model is not None or not self.acquisition.is_scheduled(state):
            return None
        search = CountSearch.of(self.acquisition, state, n_steps, n_steps)
        if search is None:
            return None
        rows, worth = search.best_batch(1)
        return Appraisal(rows[:, 0], worth, torch.zeros_like(worth))

    def _search_size(self, state: State) -> SearchSize:
        return SearchSize.affordable(self.layout, state, self.sizing_futures(state), self.fixed_sizes)

    def _reappraise_on_exact_posterior(
        self, state: State, search: SearchResult, in_sample: Appraisal, n_steps: int, precision: Precision
    ) -> Appraisal:
        """Value the search's plan in fresh worlds and for all `n_steps`, where its `in_sample` worth is not enough."""
        if precision is Precision.NONE:
            return in_sample
        if search.branching:
            short = ExactPlan(search.first, in_sample.worth)
        else:
            short = ExactPlan(search.myopic, search.myopic.net_gains[:, 0])
        is_due = in_sample.worth.isfinite()
        if precision is Precision.SIGN:
            surely_pays = (short.worth > 0) | (search.worth > SIGNIFICANT * search.error)
            surely_loses = (search.worth < -SIGNIFICANT * search.error) & (search.depth == n_steps)
            is_due = is_due & ~(surely_pays | surely_loses)
        problems = is_due.nonzero()[:, 0]
        if not len(problems):
            return in_sample
        longer = HorizonPlans(self.acquisition, state[problems], search[problems], n_steps).on_exact_posterior()
        return in_sample.put(problems, appraise_best(self.layout, short[problems], longer, precision))

    def _may_need_opening(
        self, state: State, search: SearchResult, appraisal: Appraisal, precision: Precision
    ) -> Tensor:
        """Where `(B,)` to try openings: the worth itself is wanted, or the search is stuck, or the study would stop."""
        if not (self.layout.restricted or isinstance(self.acquisition, ModelAcquisition)):
            return torch.zeros_like(appraisal.worth, dtype=torch.bool)
        would_stop = (appraisal.worth <= 0) & (precision is Precision.SIGN)
        is_due = self._is_stuck(state, search) | would_stop | (precision is Precision.VALUE)
        return is_due & appraisal.worth.isfinite()

    def _with_opening(self, state: State, search: SearchResult, in_sample: Appraisal, n_steps: int) -> Appraisal | None:
        """The best of one problem's plans with and without an opening, in fresh worlds; None if it has no opening."""
        plans = list(HorizonPlans(self.acquisition, state, search, n_steps).openings_on_exact_posterior())
        if not plans:
            return None
        best = self._reappraise_on_exact_posterior(state, search, in_sample, n_steps, Precision.VALUE)
        for plan in plans:
            challenger = appraise_plan(self.layout, plan, Precision.VALUE)
            best = challenger.where(challenger.worth - challenger.error > best.worth, best)
        return best

    def _is_stuck(self, state: State, search: SearchResult) -> Tensor:
        """Where `(B,)` no open design tells anything alone, so that base policies have nothing to follow."""
        is_stuck = is_locked_out(search.tried) & self.layout.restricted
        if not isinstance(self.acquisition, ModelAcquisition):
            return is_stuck
        return is_stuck | NoiseCheck(self.acquisition, state, search.tried.most_informative()).tells_nothing()

    def _reappraise_on_particles(
        self, state: State, search: SearchResult, in_sample: Appraisal, n_steps: int, precision: Precision
    ) -> Appraisal:
        """Value plans on held-out particles.

        They are all compared in full where the search was misled, or is stuck and an opening may help.
        """
        assert self.particle_model is not None

        def appraise_one(plans: ParticlePlans, problem: Tensor, precision: Precision) -> Appraisal:
            longer = HorizonPlans(self.acquisition, state[problem], search[problem], n_steps).on_particles(plans)
            best = appraise_best(self.layout, self._short_plan(plans, search[problem]), longer, precision)
            if precision is Precision.SIGN and best.worth > 0:
                return best
            studies = plans.simulated_studies(n_steps, best.worth)
            if studies is None:
                return best
            simulated = appraise_plan(self.layout, studies, precision)
            worth_to_beat = best.worth + 2 * simulated.error if best.worth > 0 else 0.0
            return simulated if simulated.worth > worth_to_beat else best

        was_misled, _ = self.particle_model.noise_check(state, search.first).rerank(search.tried, self.objective)
        needs_value = was_misled | (precision is Precision.VALUE)
        for problem in (~needs_value & self._is_stuck(state, search)).nonzero():
            openings = HorizonPlans(self.acquisition, state[problem], search[problem], n_steps).openings()
            needs_value[problem] = next(openings, None) is not None
        appraisal = self.reappraise(state, in_sample, needs_value, Precision.VALUE, appraise_one)
        if precision is not Precision.SIGN:
            return appraisal
        surely_pays = self.particle_model.noise_check(state, search.myopic).surely_pays() & (appraisal.worth > 0)
        surely_pays &= (search.myopic.net_gains[:, 0] > 0) | (state.n_pending() == 0)  # that check knows none of them
        return self.reappraise(state, appraisal, ~(needs_value | surely_pays), precision, appraise_one)

    def _short_plan(self, plans: ParticlePlans, search: SearchResult) -> Plan:
        """The top of one problem's search tree, or else one myopic step."""
        max_depth = int(math.log(_MAX_HELD_OUT_LEAVES, max(search.branching, 2)))
        depth = min(search.depth, max_depth) if search.branching else 1
        if depth == 1:
            return plans.one_step(search.tried, search.myopic)
        return plans.tree(diverse_subset(self.layout, search.scored, search.first, search.scored.n_designs), depth)
