"""`lookahead`'s search for a first design: over the whole tree if that is small, and else by short rollouts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.acquisition import Acquisition, Objective
from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.limits import WORK
from bed_agents.planning.policies import explore_then_exploit, splits_budget, starting_with
from bed_agents.planning.rollout import paired_rollout
from bed_agents.planning.scored_designs import ScoredDesigns, diverse_subset
from bed_agents.planning.stopping import StoppingRule, path_returns
from bed_agents.planning.tree import affordable_depth, bellman_values, next_informativeness
from bed_envs.core.charges import BUDGET_ROUNDING
from bed_envs.core.futures import Futures, in_turn
from bed_envs.core.layout import Layout
from bed_envs.core.state import State
from bed_envs.core.weighted import KEPT_DRAWS

_FEW_RESULTS = 4  # of a design; with no more, every pair of designs can be tried
_EXPLOIT_SHARES = (0.35, 0.6, 0.8, 1.0)  # of the budget, that a base policy may keep for myopic steps
_BOX_DESIGNS = 128  # stands in for a pool's size
# The order in which a search is made smaller, until it is affordable.
_CUTS = {"worlds": 64}, {"designs": 16}, {"depth": 10}, {"worlds": 32}, {"designs": 8}, {"depth": 5}, {"depth": 3}


class SearchSize(NamedTuple):
    """How large a search is. The defaults are the largest."""

    worlds: int = 256  # in which every plan is rolled out
    width: int = 4  # first designs that are tried, beside each base policy's own
    depth: int = 20  # steps of a rollout
    designs: int = 32  # on the shortlist

    @classmethod
    def affordable(cls, layout: Layout, state: State, futures: Futures, fixed: Mapping[str, int]) -> Self:
        """The `fixed` sizes, and for the rest the largest that keep a search on such `futures` within `WORK`."""
        n_policies = 2 + len(_EXPLOIT_SHARES) * splits_budget(layout)
        size = cls()
        for cut in ({}, *_CUTS):
            size = size._replace(**{**cut, **fixed})
            designs = min(max(size.designs, size.width), state.action_mask.shape[1] or _BOX_DESIGNS)
            size = cls(size.worlds, min(size.width, designs), min(size.depth, layout.horizon), designs)
            if (size.width + n_policies) * size.worlds * size.depth * designs * futures.work <= WORK:
                break
        return size


@dataclass(frozen=True)
class SearchResult:
    """The best plan that a search found.

    Attributes:
        tried: every design that was scored for one step, `(B, N)`.
        scored: those that the plans chose among, `(B, P)`.
        myopic: the best design for one step, `(B, 1)`.
        first: the plan's first design, `(B, 1)`.
        exploit_steps: `(B, 1)`, the steps that its base policy keeps for myopic designs.
        worth: `(B,)`, in the worlds that chose it, and so too high on average.
        error: `(B,)`, the standard error of that; infinite if the paths had only some of a model's states.
        depth: how many steps it saw.
        branching: the results of a design, if the whole tree of that depth was searched; 0 after rollouts.
    """

    tried: ScoredDesigns
    scored: ScoredDesigns
    myopic: ScoredDesigns
    first: ScoredDesigns
    exploit_steps: Tensor
    worth: Tensor
    error: Tensor
    depth: int
    branching: int

    def __getitem__(self, problems: Tensor) -> Self:
        """The result for only some of the problems."""
        fields = vars(self).items()
        batched = {name: field[problems] for name, field in fields if isinstance(field, ScoredDesigns | Tensor)}
        return replace(self, **batched)  # type: ignore[arg-type]


class _BestPlan(NamedTuple):
    """As in `SearchResult`, with the first design as a `pick (B, 1)` of the shortlist."""

    pick: Tensor
    exploit_steps: Tensor
    worth: Tensor
    error: Tensor


def search_plans(
    acquisition: Acquisition, state: State, objective: Objective, sizing: Futures, size: SearchSize, depth: int
) -> SearchResult:
    """Plan `depth` steps ahead. The myopic design is the best by `objective`, and is kept where only it pays."""
    task = acquisition.task
    tried, myopic = acquisition.optimise(state, objective, depth)
    more_scores = _two_step_scores(acquisition, state, tried, sizing, size)
    scored = diverse_subset(task.layout, tried, myopic, size.designs, *more_scores)
    root = FantasyPaths.root(task, state, scored, acquisition.futures(state, scored.shortlist))

    is_exact = depth <= affordable_depth(root.futures, root.n_designs)
    best = _search_tree(root, depth) if is_exact else _search_rollouts(root, size)
    if not is_exact and acquisition.has_more_states_than(KEPT_DRAWS):
        best = best._replace(error=best.error + torch.inf)  # the paths had only some, which are easier to tell apart
    only_myopic_pays = (best.worth[:, None] <= 0) & (myopic.net_gains > 0)
    first = scored.select(best.pick.masked_fill(only_myopic_pays, 0))
    branching = root.futures.n_results if is_exact else 0
    return SearchResult(tried, scored, myopic, first, best.exploit_steps, best.worth, best.error, depth, branching)


def _two_step_scores(
    acquisition: Acquisition, state: State, tried: ScoredDesigns, sizing: Futures, size: SearchSize
) -> list[Tensor]:
    """The informativeness `(B, N)` of each row with its best successor, if rows must be dropped and this is cheap."""
    n_rows, n_results = tried.n_designs, sizing.n_results
    work = n_rows * n_results * (n_rows * sizing.work + sizing.size)
    if acquisition.task.layout.continuous or n_rows <= size.designs or n_results > _FEW_RESULTS or work > WORK / 8:
        return []
    root = FantasyPaths.root(acquisition.task, state, tried, acquisition.futures(state, tried.shortlist))
    return [tried.informativeness + next_informativeness(root)]


def _search_tree(root: FantasyPaths, depth: int) -> _BestPlan:
    """The first design of optimal play for `depth` steps."""
    worths = bellman_values(root, depth)[:, 0]
    pick = root.scored.ranking(worths)[:, :1]
    worth = worths.gather(1, pick)
    return _BestPlan(pick, torch.ones_like(worth), worth[:, 0], torch.zeros_like(worth[:, 0]))


def _search_rollouts(root: FantasyPaths, size: SearchSize) -> _BestPlan:
    """The best of the `_candidate_plans`. The first is left only for a paired lead of over one standard error."""
    first_picks, exploit_steps = _candidate_plans(root, size)
    n_plans, n_worlds = first_picks.shape[1], size.worlds
    base_policy = explore_then_exploit(exploit_steps.repeat_interleave(n_worlds, 1), size.depth)
    policy = starting_with(first_picks.repeat_interleave(n_worlds, 1), base_policy)
    steps = paired_rollout(root.in_worlds(n_worlds, n_plans), policy, size.depth, n_worlds)

    returns = StoppingRule.fit(steps)[1] if root.task.layout.can_stop else path_returns(steps, None).reward
    returns = returns.view(-1, n_plans, n_worlds)
    if not root.futures.steady and root.futures.informed is root.futures:  # the first step's gain is known exactly
        correction = root.scored.net_gains.gather(1, first_picks) - steps[0].reward[:, ::n_worlds]
        returns = returns + correction[..., None]

    leads = returns - returns[:, :1]
    lower_bounds = leads.mean(2) - leads.std(2) / n_worlds**0.5
    plan = lower_bounds.nan_to_num(-torch.inf).argmax(1, keepdim=True)
    worth = returns.mean(2).gather(1, plan)[:, 0]
    error = (returns.std(2) / n_worlds**0.5).gather(1, plan)[:, 0]
    return _BestPlan(first_picks.gather(1, plan), exploit_steps.gather(1, plan), worth, error)


def _candidate_plans(root: FantasyPaths, size: SearchSize) -> tuple[Tensor, Tensor]:
    """Each plan's first pick and its base policy's exploit steps, `(B, plans)` each.

    First comes each base policy with its own first design. Then the default policy follows `width` other designs.
    """
    scored = root.scored
    exploit_steps = _base_policies(root)
    base_policy = explore_then_exploit(exploit_steps, size.depth)
    own_picks = base_policy(root.copies(exploit_steps.shape[1]), scored.gains[:, None], scored.informativeness[:, None])
    default_pick = own_picks[:, :1]

    scores = [scored.informativeness, scored.net_gains]
    if root.n_designs > size.width and root.futures.n_results <= _FEW_RESULTS:
        scores.insert(0, scored.informativeness + next_informativeness(root))
    is_other = scored.open.scatter(1, default_pick, False)
    n_others = max(min(size.width, root.n_designs - 1), 1)
    other_picks = in_turn([score.masked_fill(~is_other, -torch.inf) for score in scores], n_others)
    other_picks = other_picks.where(is_other.gather(1, other_picks), default_pick)

    default_steps = exploit_steps[:, :1].expand_as(other_picks)
    return torch.cat([own_picks, other_picks], 1), torch.cat([exploit_steps, default_steps], 1)


def _base_policies(root: FantasyPaths) -> Tensor:
    """The exploit steps `(B, policies)` of each base policy, the default first.

    One is always myopic, and is the default without a price. One explores until its last step, and is the default with
    a price. Where costs differ, others keep a share of the budget for myopic steps.
    """
    layout, costs = root.task.layout, root.scored.costs
    steps = [1.0, torch.inf] if layout.can_stop else [torch.inf, 1.0]
    exploit_steps = costs.new_tensor([steps]).expand(len(costs), -1)
    if not splits_budget(layout):
        return exploit_steps
    affordable_steps = (root.budget_left * BUDGET_ROUNDING / costs[:, :1].clamp_min(1e-30)).floor()
    return torch.cat([exploit_steps, (affordable_steps * costs.new_tensor(_EXPLOIT_SHARES)).ceil()], 1)
