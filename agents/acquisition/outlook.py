"""What the most promising designs could do for the decision, in a few numbers that mean the same on every task."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bed_agents.acquisition.improvement import log_expected_improvement
from bed_agents.acquisition.lookahead import Lookahead, squared_correlations
from bed_agents.acquisition.runs import best_other, posterior_mean, run_gains
from bed_envs.core.protocols import Assays, ComparesArms, CountsSuccesses, LinksAssays
from bed_envs.core.state import Batch, State, mean_and_deviation
from bed_envs.core.task import Brief
from bed_envs.core.utility import Utility
from bed_envs.predictors.gp import Surrogate

_FOR_EACH_ASSAY, _FOR_A_RANKING = 2, 6  # rows on the shortlist


@dataclass(frozen=True)
class Outlook(Batch):
    """P rows of the pool. Each bears on one target: its arm, or its candidate. Fields are `(B, P)` unless noted."""

    rows: Tensor
    gap: Tensor  # the target's mean, less the value at which it would enter or leave the decision
    reach: Tensor  # the deviation of the move that this one result gives that mean
    spread: Tensor  # the target's deviation: the move that any number of results could give
    gain: Tensor  # the expected Decision Utility Gain
    kind: Tensor  # what else tells rows apart: a rate's distance from 1/2, or how far a candidate is screened
    trust: Tensor  # (B, 1), the correlation of two assays, or 0
    scale: Tensor  # (B, 1), the unit of gap, reach and spread
    worth: Tensor  # (B, 1), the unit of the utility


def outlook_of(task: Brief) -> Callable[[State], Outlook] | None:
    """The function that sums up a state of this task, if its predictor and utility allow one."""
    layout, model = task.layout, task.predictor
    if isinstance(model, CountsSuccesses):
        return partial(_of_a_trial, model)
    if isinstance(model, LinksAssays):
        return partial(_of_two_assays, model, layout.k)
    if isinstance(model, Surrogate) and not layout.continuous:
        if layout.ranks:
            return partial(_of_a_ranking, model, layout.k)
        if isinstance(task.utility, ComparesArms):
            return partial(_of_treatments, model, task.utility)
    return None


def gap_to_confirmed(state: State, belief: Assays, k: int) -> Tensor:
    """Each candidate's dear mean `(B, M)`, less the k-th best dear result."""
    is_dear = state.history_mask & (state.history_row < belief.reach.shape[1])
    dear = State.start(state.candidates[:, :0], 0).with_results(state.history_x, state.history_y, is_dear)
    return belief.dear.mean - dear.kth_best(k)


def _of_a_trial(model: CountsSuccesses, state: State) -> Outlook:
    successes, failures = model.counts(state)
    mean, total = posterior_mean(successes, failures), successes + failures + 2
    spread = (mean * (1 - mean) / (total + 1)).sqrt()
    rows = torch.arange(mean.shape[1], device=mean.device).expand_as(mean)
    gain, unit = run_gains(successes, failures, 1)[..., 0], torch.full_like(mean[:, :1], 0.2)
    reach = spread / (total + 1).sqrt()
    return Outlook(rows, mean - best_other(mean), reach, spread, gain, 4 * mean - 2, 0 * unit, unit, unit / 5)


def _of_two_assays(model: LinksAssays, k: int, state: State) -> Outlook:
    belief = model.assays(state)
    gap, spread = gap_to_confirmed(state, belief, k), belief.dear.var.sqrt()
    log_gain, count = log_expected_improvement(gap, spread).clamp_min(-1e9), gap.shape[1]
    dear, cheap = (
        log_gain.masked_fill(~free, -torch.inf).topk(_FOR_EACH_ASSAY).indices for free in state.action_mask.chunk(2, 1)
    )

    def both(of_dear: Tensor, of_cheap: Tensor) -> Tensor:
        return torch.cat([of_dear.gather(1, dear), of_cheap.gather(1, cheap)], 1)

    confirmed, screened = state.observed()[0].chunk(2, 1)
    scale = mean_and_deviation(belief.dear.mean, confirmed)[1].maximum(spread.mean(1, keepdim=True))
    return Outlook(
        rows=torch.cat([dear, cheap + count], 1),
        gap=both(gap, gap),
        reach=both(spread, belief.reach),
        spread=both(spread, spread),
        gain=both(log_gain.exp(), 0 * gap),
        kind=both(screened.float(), 0 * gap - 1),
        trust=belief.correlation,
        scale=scale,
        worth=scale,
    )


def _of_a_ranking(model: Surrogate, k: int, state: State) -> Outlook:
    """The rows with the best expected improvement: half of them outright, and half for their cost."""
    posterior = model.fit(state)
    pool = posterior.marginals(state.candidates.double())
    gap, spread = pool.mean - state.kth_best(k), (pool.var + pool.noise).sqrt()
    log_gain = log_expected_improvement(gap, spread)
    merit, half = log_gain.masked_fill(~state.action_mask, -torch.inf), min(_FOR_A_RANKING, gap.shape[1] + 1) // 2
    best = merit.topk(half).indices
    thrifty = (merit - state.costs.clamp_min(1e-30).log()).scatter(1, best, -torch.inf).topk(half).indices
    rows = torch.cat([best, thrifty], 1)
    gap, spread, gain = (part.gather(1, rows) for part in (gap, spread, log_gain.exp()))
    return Outlook(rows, gap, spread, spread, gain, 0 * gap, 0 * posterior.scale, posterior.scale, posterior.scale)


def _of_treatments(model: Surrogate, utility: Utility, state: State) -> Outlook:
    """Each treatment's most telling row."""
    posterior, targets = model.fit(state), utility.targets(state)
    share, rows = (
        squared_correlations(posterior, targets, state.candidates).masked_fill(~state.action_mask[:, None], 0).max(2)
    )
    look = Lookahead(utility, posterior, state, rows)
    mean, spread, chances = look.belief.mean, look.belief.var.sqrt(), utility.chances(look.belief)  # type: ignore[attr-defined]
    gap, reach, unit = mean - best_other(mean), spread * share.sqrt(), posterior.scale
    return Outlook(
        rows, gap, reach, spread, look.gains(), 2 * chances - 1, 0 * unit, unit / 2, torch.full_like(unit, 0.1)
    )
