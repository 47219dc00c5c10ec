"""`lookahead`: try a few first designs in imagined futures, and run the one whose future is best."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.baselines.edug import EDUG
from bed_agents.planning.appraisal import CLEAR, EXACT_ROUNDS, Appraisal, Wanted, appraised
from bed_agents.planning.foresight import WORK, Offers
from bed_agents.planning.horizon import FarPlans
from bed_agents.planning.noise import Checked
from bed_agents.planning.paths import Paths, narrowed, results_listed, shortlist
from bed_agents.planning.plans import Known, Plan, Played
from bed_agents.planning.rollout import base_picks, base_rule, optimal_worths, rollout
from bed_agents.planning.sampled import SampledPlans, has_many_states, is_sampled
from bed_agents.planning.simulation import simulated_worth
from bed_agents.planning.stopping import StoppingRule, totals_of
from bed_envs.core.futures import Futures, in_turn
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.errors import check_int
from bed_envs.utilities.parameters import Information

_NODES = 20_000  # in the last level of a tree that is searched whole
_FEW_RESULTS = 4  # of a design, with which pairs of designs are all tried
_RESERVES = (0.35, 0.6, 0.8, 1.0)  # shares of the budget that a plan may keep for myopic steps
_TIE = 1e-6  # of the largest net gain
_SATURATED = 1.5  # nats, from which on a plan's draws may be too few to hold what it learns
_LEAVES = 512  # of a tree that is scored on fresh draws


class Search(NamedTuple):
    """The best plan of a search, and what it seemed to be worth on the draws that chose it."""

    place: Tensor  # (B, 1), of its first design on the menu
    reserve: Tensor  # (B, 1), of its base rule
    worth: Tensor  # (B,)
    error: Tensor  # (B,)


class Effort(NamedTuple):
    """The size of a search."""

    worlds: int = 256
    width: int = 4
    depth: int = 20
    designs: int = 32


_CUTS = {"worlds": 64}, {"designs": 16}, {"depth": 10}, {"worlds": 32}, {"designs": 8}, {"depth": 5}, {"depth": 3}


class Lookahead(EDUG):
    """Follows base rules in sampled worlds, and leaves the myopic design only for a clear gain.

    A few last steps with short lists of results are searched exactly instead. By default the search is as large as a
    fixed amount of work allows.

    Args:
        worlds: sampled from the posterior, and shared by all the plans; 32 to 256 by default.
        width: first designs that are tried, beside each base rule's own.
        depth: steps that are imagined; 3 to 20 by default.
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
        self.splits_budget = task.layout.has_costs and task.layout.budget is not None

    def effort(self, state: State, probe: Futures) -> Effort:
        """The options that were given, and for the rest the largest that keep within `WORK`."""
        effort, rules = Effort(), 2 + len(_RESERVES) * self.splits_budget
        for cut in ({}, *_CUTS):
            effort = effort._replace(**cut | self.asked)
            designs = min(max(effort.designs, effort.width), state.action_mask.shape[1] or 128)
            effort = Effort(effort.worlds, min(effort.width, designs), min(effort.depth, self.layout.horizon), designs)
            if (effort.width + rules) * effort.worlds * effort.depth * designs * probe.work <= WORK:
                break
        return effort

    def merit(self, offers: Offers) -> Tensor:
        """The net gain. In a model's box, where no single result may gain anything, ties go to the most promise."""
        if not (self.layout.continuous and is_sampled(self.task)):
            return offers.net
        promise = offers.promise / offers.promise.amax(1, keepdim=True).clamp_min(1e-300)
        return offers.net + _TIE * promise * offers.net.abs().amax(1, keepdim=True).clamp_min(1e-200)

    def footprint(self, state: State, probe: Futures) -> float:
        """The paths' part, with the record of their steps."""
        worlds, width, depth, designs = self.effort(state, probe)
        return super().footprint(state, probe) + (width + 2) * worlds * (designs * probe.work / 2 + 24 * depth)

    def kind(self, state: State, probe: Futures) -> Tensor:
        """The steps that are left."""
        return self._steps(state)

    def choose(self, state: State, wanted: Wanted) -> Appraisal:
        """The first design of the best plan that a search finds, and what going on to the horizon is worth."""
        assert self._probe is not None
        effort, horizon = self.effort(state, self._probe), int(self._steps(state).max())
        if (steps := min(horizon, effort.depth)) <= 1:
            return super().choose(state, wanted)
        tried, finalists = self.foresight.survey(state, self.merit, steps)
        myopic = finalists.first
        paths = narrowed(self.foresight, state, tried, myopic, effort.designs, *self._two_steps(state, tried, effort))
        is_tree = steps <= _reach(paths.futures, paths.runs.shape[2])
        search = _by_tree(paths, steps) if is_tree else self._by_rollouts(paths, effort)
        myopic_worth = myopic.net[:, 0]
        first = paths.offers.only(search.place.where(((search.worth > 0) | (myopic_worth <= 0))[:, None], 0))
        found = Appraisal.of(self.layout, first, search.worth.maximum(myopic_worth))

        pays = search.worth[:, None] > -first.charges / 2
        far = FarPlans(self.foresight, state, tried, first, pays, search.reserve, horizon, effort.designs, steps)
        if is_sampled(self.task):
            depth = min(steps, int(math.log(_LEAVES, max(results_listed(paths.futures), 2)))) if is_tree else 1
            tree = shortlist(self.layout, paths.offers, first, effort.designs) if depth > 1 else myopic
            return self._on_a_sample(found, wanted, far, myopic, tree, depth)
        if wanted is Wanted.NOTHING or (is_tree and steps == horizon):
            return found
        short = Known(first, found.worth) if is_tree else Known(myopic, myopic_worth)
        due = found.worth.isfinite()
        if wanted is Wanted.SIGN:
            surely_pays = (short.worth > 0) | (search.worth > CLEAR * search.error)
            surely_loses = (search.worth < -CLEAR * search.error) & (steps == horizon)
            due = due & ~(surely_pays | surely_loses)
        if len(rows := due.nonzero()[:, 0]):
            found = found.put(rows, appraised(self.layout, short[rows], far[rows].exact(), wanted, EXACT_ROUNDS))
        return found

    def _on_a_sample(
        self, found: Appraisal, wanted: Wanted, far: FarPlans, myopic: Offers, tree: Offers, depth: int
    ) -> Appraisal:
        """What was `found` on a model's particles, against fresh draws. The short plan is a `tree` of this `depth`."""

        def plans(maker: SampledPlans, row: Tensor) -> tuple[Plan, Iterable[Played]]:
            return maker.tree(tree[row], depth), far[row].sampled(maker)

        state = far.state
        misled = Checked(self.foresight, state, far.first).instead(far.tried, self.merit)[0]
        in_full = misled | (wanted is Wanted.VALUE)
        found = self.on_fresh_draws(state, found, in_full, Wanted.VALUE, plans)
        if wanted is Wanted.SIGN:
            surely_pays = Checked(self.foresight, state, myopic).surely_pays() & (found.worth > 0)
            found = self.on_fresh_draws(state, found, ~(in_full | surely_pays), wanted, plans)
        return self._with_all_information(state, found, wanted)

    def _with_all_information(self, state: State, found: Appraisal, wanted: Wanted) -> Appraisal:
        """Reweighting S draws can't learn more than ln S nats. Near that, whole myopic studies are simulated."""
        if wanted is not Wanted.VALUE or not isinstance(self.task.utility, Information):
            return found
        for row in (found.worth > _SATURATED).nonzero():
            steps = int(self._steps(state[row]))
            worth, error = simulated_worth(EDUG(self.task), state[row], steps)
            if worth > found.worth[row]:
                found = found.put(row, found[row].but(worth=worth, error=error))
        return found

    def _steps(self, state: State) -> Tensor:
        """The most steps `(B,)` that each problem can still take, within the `depth` if one was asked for."""
        steps = state.steps_left.clamp_max(self.asked.get("depth", self.layout.horizon))
        if self.layout.budget is None or self.layout.has_costs:
            return steps
        return steps.minimum((state.budget_left[:, 0] * (1 + 1e-6)).long())

    def _two_steps(self, state: State, tried: Offers, effort: Effort) -> list[Tensor]:
        """The promise `(B, P)` of each design and the best that can follow it, if some must go and it is cheap."""
        assert self._probe is not None
        count, results = tried.rows.shape[1], results_listed(self._probe)
        cost = count * results * (count * self._probe.work + self._probe.size)
        if self.layout.continuous or count <= effort.designs or results > _FEW_RESULTS or cost > WORK / 8:
            return []
        paths = Paths.of(self.task, state, tried, self.foresight.futures(state, tried.menu))
        return [tried.promise + _promise_after(paths)]

    def _by_rollouts(self, paths: Paths, effort: Effort) -> Search:
        """The best of some plans, each of which is a first design and a base rule."""
        firsts, reserves = self._plans(paths, effort)
        plans, worlds = firsts.shape[1], effort.worlds
        first, reserve = (part.repeat_interleave(worlds, 1) for part in (firsts, reserves))
        steps = rollout(paths.worlds(worlds, plans), base_rule(first, reserve, effort.depth), effort.depth, worlds)
        totals = StoppingRule.fitted(steps)[1] if self.layout.can_stop else totals_of(steps, None).earned
        totals = totals.view(-1, plans, worlds)
        if not paths.futures.steady:  # the first step's gain is known exactly
            totals = totals + (paths.offers.net.gather(1, firsts) - steps[0].earned[:, ::worlds])[..., None]
        lead = totals - totals[:, :1]
        clear_lead = lead.mean(2) - lead.std(2) / worlds**0.5
        plan = clear_lead.nan_to_num(-torch.inf).argmax(1, keepdim=True)
        worth, error = (part.gather(1, plan)[:, 0] for part in (totals.mean(2), totals.std(2) / worlds**0.5))
        if has_many_states(self.task):  # the paths had only some of them, which are easier to tell apart
            error = error + torch.inf
        return Search(firsts.gather(1, plan), reserves.gather(1, plan), worth, error)

    def _plans(self, paths: Paths, effort: Effort) -> tuple[Tensor, Tensor]:
        """Each plan's first design and its rule's reserve, `(B, plans)`. The first plan is the one to beat."""
        offers = paths.offers
        reserves = offers.costs.new_tensor([[torch.inf, 1.0]]).expand(len(offers), -1)
        if self.layout.can_stop:
            reserves = reserves.flip(1)
        if self.splits_budget:
            myopic_steps = (paths.budget_left * (1 + 1e-6) / offers.costs[:, :1].clamp_min(1e-30)).floor()
            reserves = torch.cat([reserves, (myopic_steps * reserves.new_tensor(_RESERVES)).ceil()], 1)
        copies = paths.only(torch.zeros_like(reserves, dtype=torch.long))
        own = base_picks(copies, offers.gains[:, None], offers.promise[:, None], reserves, effort.depth)
        orders = [offers.promise, offers.net]
        if offers.rows.shape[1] > effort.width and results_listed(paths.futures) <= _FEW_RESULTS:
            orders.insert(0, offers.promise + _promise_after(paths))
        untried = offers.open.scatter(1, own[:, :1], False)
        count = max(min(effort.width, offers.rows.shape[1] - 1), 1)
        others = in_turn([order.masked_fill(~untried, -torch.inf) for order in orders], count)
        others = others.where(untried.gather(1, others), own[:, :1])
        return torch.cat([own, others], 1), torch.cat([reserves, reserves[:, :1].expand_as(others)], 1)


def _by_tree(paths: Paths, steps: int) -> Search:
    """Optimal play for so many `steps`."""
    worths = optimal_worths(paths, steps)[:, 0]
    place = paths.offers.ranked(worths)[:, :1]
    worth = worths.gather(1, place)
    return Search(place, torch.ones_like(worth), worth[:, 0], torch.zeros_like(worth[:, 0]))


def _promise_after(paths: Paths) -> Tensor:
    """The best promise `(B, P)` that can follow each design. A test that only says which test to run has some."""
    after, chances = paths.after_each()
    best = after.futures.promise().masked_fill(~after.open, 0.0).amax(2)
    return (chances * best.view_as(chances)).sum(3)[:, 0]


def _reach(futures: Futures, designs: int) -> int:
    """How many steps can be searched exactly."""
    results, steps = results_listed(futures), 1
    nodes = min(_NODES, WORK / 4 / (designs * futures.work), WORK / 2 / futures.size)
    while results <= 8 and max(designs * results, 2) ** steps <= nodes:
        steps += 1
    return steps
