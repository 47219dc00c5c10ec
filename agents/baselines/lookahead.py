"""`lookahead`: try a few first designs in imagined futures, and run the one whose future is best."""

import math

from torch import Tensor

from bed_agents.baselines.edug import EDUG
from bed_agents.planning.appraisal import CLEAR, Appraisal, Wanted, appraised, valued
from bed_agents.planning.foresight import Offers
from bed_agents.planning.horizon import FarPlans
from bed_agents.planning.noise import Checked
from bed_agents.planning.paths import shortlist
from bed_agents.planning.plans import Known
from bed_agents.planning.sampled import SampledPlans, is_sampled
from bed_agents.planning.search import Search, effort_for, searched
from bed_envs.core.futures import Futures
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import check_int

_TIE = 1e-6  # of the largest net gain
_LEAVES = 512  # of a tree that is scored on fresh draws


class Lookahead(EDUG):
    """Follows base rules in sampled worlds, and leaves the myopic design only for a clear gain.

    A few last steps with short lists of results are searched exactly instead. By default the search is as large as a
    fixed amount of work allows. What going on is worth is found apart, in fresh worlds and as far as the horizon.

    Args:
        worlds: sampled from the posterior, and shared by all the plans; 32 to 256 by default.
        width: first designs that are tried, beside each base rule's own.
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
        limits = {"worlds": (worlds, 2, 1_000_000), "width": (width, 1, 128), "depth": (depth, 1, 1000)}
        self.asked = {name: check_int(name, *limit) for name, limit in limits.items() if limit[0] is not None}

    def merit(self, offers: Offers) -> Tensor:
        """The net gain. In a model's box, where no single result may gain anything, ties go to the most promise."""
        if not (self.layout.continuous and is_sampled(self.task)):
            return offers.net
        promise = offers.promise / offers.promise.amax(1, keepdim=True).clamp_min(1e-300)
        return offers.net + _TIE * promise * offers.net.abs().amax(1, keepdim=True).clamp_min(1e-200)

    def footprint(self, state: State, probe: Futures) -> float:
        """The paths' part, with the record of their steps."""
        worlds, width, depth, designs = effort_for(self.layout, state, probe, self.asked)
        return super().footprint(state, probe) + (width + 2) * worlds * (designs * probe.work / 2 + 24 * depth)

    def kind(self, state: State, probe: Futures) -> Tensor:
        """The steps that are left."""
        return self._steps(state)

    def choose(self, state: State, wanted: Wanted) -> Appraisal:
        """The first design of the best plan that a search finds, and what going on to the horizon is worth."""
        assert self._probe is not None
        effort, horizon = effort_for(self.layout, state, self._probe, self.asked), int(self._steps(state).max())
        if (depth := min(horizon, effort.depth)) <= 1:
            return super().choose(state, wanted)
        search = searched(self.foresight, state, self.merit, self._probe, effort, depth)
        found = Appraisal.of(self.layout, search.first, search.worth.maximum(search.myopic.net[:, 0]))
        if is_sampled(self.task):
            return self._on_a_sample(state, search, found, horizon, wanted)
        if wanted is Wanted.NOTHING or (search.branches and depth == horizon):
            return found
        return self._on_the_true_posterior(state, search, found, horizon, wanted)

    def _on_the_true_posterior(
        self, state: State, search: Search, found: Appraisal, horizon: int, wanted: Wanted
    ) -> Appraisal:
        """What was `found`, or in its place the worth in fresh worlds of going on to the `horizon`."""
        short = Known(search.first, found.worth) if search.branches else Known(search.myopic, search.myopic.net[:, 0])
        due = found.worth.isfinite()
        if wanted is Wanted.SIGN:
            surely_pays = (short.worth > 0) | (search.worth > CLEAR * search.error)
            surely_loses = (search.worth < -CLEAR * search.error) & (search.depth == horizon)
            due = due & ~(surely_pays | surely_loses)
        if not len(rows := due.nonzero()[:, 0]):
            return found
        longer = FarPlans(self.foresight, state[rows], search[rows], horizon).exact()
        return found.put(rows, appraised(self.layout, short[rows], longer, wanted))

    def _on_a_sample(self, state: State, search: Search, found: Appraisal, horizon: int, wanted: Wanted) -> Appraisal:
        """The same on a model's particles. Where their noise has misled the search, plans are compared in full."""
        depth = min(search.depth, int(math.log(_LEAVES, max(search.branches, 2)))) if search.branches else 1
        menu = shortlist(self.layout, search.menu, search.first, search.menu.rows.shape[1])
        menu = menu if depth > 1 else search.myopic

        def appraise(maker: SampledPlans, row: Tensor, wanted: Wanted) -> Appraisal:
            longer = FarPlans(self.foresight, state[row], search[row], horizon).sampled(maker)
            best = appraised(self.layout, maker.tree(menu[row], depth), longer, wanted)
            if (wanted is Wanted.SIGN and best.worth > 0) or (studies := maker.simulated(horizon, best.worth)) is None:
                return best
            slow = valued(self.layout, studies, wanted)
            return slow if slow.worth - 2 * slow.error * (best.worth > 0) > best.worth.clamp_min(0) else best

        misled = Checked(self.foresight, state, search.first).reranked(search.tried, self.merit).misled
        in_full = misled | (wanted is Wanted.VALUE)
        found = self.on_fresh_draws(state, found, in_full, Wanted.VALUE, appraise)
        if wanted is not Wanted.SIGN:
            return found
        surely_pays = Checked(self.foresight, state, search.myopic).surely_pays() & (found.worth > 0)
        return self.on_fresh_draws(state, found, ~(in_full | surely_pays), wanted, appraise)

    def _steps(self, state: State) -> Tensor:
        """The most steps `(B,)` that each problem can still take, within the `depth` if one was asked for."""
        steps = state.steps_left.clamp_max(self.asked.get("depth", self.layout.horizon))
        if self.layout.budget is None or self.layout.has_costs:
            return steps
        return steps.minimum((state.budget_left[:, 0] * (1 + 1e-6)).long())
