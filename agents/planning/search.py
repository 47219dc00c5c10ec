"""`lookahead`'s search for a first design: over the whole tree if that is small, and else by short rollouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.foresight import WORK, Foresight, Offers
from bed_agents.planning.paths import Paths, narrowed, results_listed
from bed_agents.planning.rollout import base_picks, base_rule, optimal_worths, rollout
from bed_agents.planning.sampled import has_many_states
from bed_agents.planning.stopping import StoppingRule, totals_of
from bed_envs.core.futures import Futures, in_turn
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_NODES = 20_000  # in the last level of a tree that is searched whole
_FEW_RESULTS = 4  # of a design, with which pairs of designs are all tried
_RESERVES = (0.35, 0.6, 0.8, 1.0)  # shares of the budget that a plan may keep for myopic steps
_CUTS = {"worlds": 64}, {"designs": 16}, {"depth": 10}, {"worlds": 32}, {"designs": 8}, {"depth": 5}, {"depth": 3}


class Effort(NamedTuple):
    """The size of a search."""

    worlds: int = 256
    width: int = 4
    depth: int = 20
    designs: int = 32


def effort_for(layout: Layout, state: State, probe: Futures, asked: Mapping[str, int]) -> Effort:
    """The sizes that were `asked` for, and for the rest the largest that keep within `WORK`."""
    effort, rules = Effort(), 2 + len(_RESERVES) * _splits_budget(layout)
    for cut in ({}, *_CUTS):
        effort = effort._replace(**{**cut, **asked})
        designs = min(max(effort.designs, effort.width), state.action_mask.shape[1] or 128)
        effort = Effort(effort.worlds, min(effort.width, designs), min(effort.depth, layout.horizon), designs)
        if (effort.width + rules) * effort.worlds * effort.depth * designs * probe.work <= WORK:
            break
    return effort


@dataclass(frozen=True)
class Search:
    """The best plan that a search found.

    Attributes:
        tried: every design that was valued for one step, `(B, N)`.
        menu: those that the plans chose among, `(B, P)`.
        myopic: the best for one step, `(B, 1)`.
        first: the plan's first design, `(B, 1)`.
        reserve: `(B, 1)`, the steps that its base rule keeps for myopic designs.
        worth: `(B,)`, on the worlds that chose it, which flatter it.
        error: `(B,)`, the standard error of that; infinite if the paths had only some of a model's states.
        depth: how many steps it saw.
        branches: the results of a design, if it tried every plan of that depth; and else 0.
    """

    tried: Offers
    menu: Offers
    myopic: Offers
    first: Offers
    reserve: Tensor
    worth: Tensor
    error: Tensor
    depth: int
    branches: int

    def __getitem__(self, rows: Tensor) -> Self:
        """Some of the problems."""
        batches = {name: part[rows] for name, part in vars(self).items() if isinstance(part, Offers | Tensor)}
        return replace(self, **batches)  # type: ignore[arg-type]


class _Best(NamedTuple):
    """As in `Search`, but the first design is a `place (B, 1)` on the menu."""

    place: Tensor
    reserve: Tensor
    worth: Tensor
    error: Tensor


def searched(
    foresight: Foresight, state: State, merit: Callable[[Offers], Tensor], probe: Futures, effort: Effort, depth: int
) -> Search:
    """Plan `depth` steps ahead. The myopic design is the best by `merit`, and is kept where only it pays."""
    tried, finalists = foresight.survey(state, merit, depth)
    myopic = finalists.first
    merits = _two_steps(foresight, state, tried, probe, effort)
    paths = narrowed(foresight, state, tried, myopic, effort.designs, *merits)
    is_tree = depth <= _reach(paths.futures, paths.runs.shape[2])
    place, reserve, worth, error = _by_tree(paths, depth) if is_tree else _by_rollouts(paths, effort)
    only_myopic_pays = (worth[:, None] <= 0) & (myopic.net > 0)
    first = paths.offers.only(place.masked_fill(only_myopic_pays, 0))
    branches = results_listed(paths.futures) if is_tree else 0
    return Search(tried, paths.offers, myopic, first, reserve, worth, error, depth, branches)


def _splits_budget(layout: Layout) -> bool:
    return layout.has_costs and layout.budget is not None


def _two_steps(foresight: Foresight, state: State, tried: Offers, probe: Futures, effort: Effort) -> list[Tensor]:
    """The promise `(B, P)` of each design and the best that can follow it, if some must go and it is cheap."""
    count, results = tried.rows.shape[1], results_listed(probe)
    cost = count * results * (count * probe.work + probe.size)
    if foresight.task.layout.continuous or count <= effort.designs or results > _FEW_RESULTS or cost > WORK / 8:
        return []
    paths = Paths.of(foresight.task, state, tried, foresight.futures(state, tried.menu))
    return [tried.promise + _promise_after(paths)]


def _by_rollouts(paths: Paths, effort: Effort) -> _Best:
    """The best of some plans, each of which is a first design and a base rule."""
    firsts, reserves = _plans(paths, effort)
    plans, worlds = firsts.shape[1], effort.worlds
    first, reserve = (part.repeat_interleave(worlds, 1) for part in (firsts, reserves))
    steps = rollout(paths.worlds(worlds, plans), base_rule(first, reserve, effort.depth), effort.depth, worlds)
    totals = StoppingRule.fitted(steps)[1] if paths.task.layout.can_stop else totals_of(steps, None).earned
    totals = totals.view(-1, plans, worlds)
    if not paths.futures.steady:  # the first step's gain is known exactly
        totals = totals + (paths.offers.net.gather(1, firsts) - steps[0].earned[:, ::worlds])[..., None]
    lead = totals - totals[:, :1]
    clear_lead = lead.mean(2) - lead.std(2) / worlds**0.5
    plan = clear_lead.nan_to_num(-torch.inf).argmax(1, keepdim=True)
    worth, error = (part.gather(1, plan)[:, 0] for part in (totals.mean(2), totals.std(2) / worlds**0.5))
    if has_many_states(paths.task):  # the paths had only some of them, which are easier to tell apart
        error = error + torch.inf
    return _Best(firsts.gather(1, plan), reserves.gather(1, plan), worth, error)


def _plans(paths: Paths, effort: Effort) -> tuple[Tensor, Tensor]:
    """Each plan's first design and its rule's reserve, `(B, plans)`. The first plan is the one to beat."""
    offers = paths.offers
    reserves = offers.costs.new_tensor([[torch.inf, 1.0]]).expand(len(offers), -1)
    if paths.task.layout.can_stop:
        reserves = reserves.flip(1)
    if _splits_budget(paths.task.layout):
        myopic_steps = (paths.budget_left * (1 + 1e-6) / offers.costs[:, :1].clamp_min(1e-30)).floor()
        reserves = torch.cat([reserves, (myopic_steps * reserves.new_tensor(_RESERVES)).ceil()], 1)
    copies = paths.copies(reserves.shape[1])
    own = base_picks(copies, offers.gains[:, None], offers.promise[:, None], reserves, effort.depth)
    orders = [offers.promise, offers.net]
    if offers.rows.shape[1] > effort.width and results_listed(paths.futures) <= _FEW_RESULTS:
        orders.insert(0, offers.promise + _promise_after(paths))
    untried = offers.open.scatter(1, own[:, :1], False)
    count = max(min(effort.width, offers.rows.shape[1] - 1), 1)
    others = in_turn([order.masked_fill(~untried, -torch.inf) for order in orders], count)
    others = others.where(untried.gather(1, others), own[:, :1])
    return torch.cat([own, others], 1), torch.cat([reserves, reserves[:, :1].expand_as(others)], 1)


def _by_tree(paths: Paths, steps: int) -> _Best:
    """Optimal play for so many `steps`."""
    worths = optimal_worths(paths, steps)[:, 0]
    place = paths.offers.ranked(worths)[:, :1]
    worth = worths.gather(1, place)
    return _Best(place, torch.ones_like(worth), worth[:, 0], torch.zeros_like(worth[:, 0]))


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
