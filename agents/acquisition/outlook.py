"""What the most promising designs could do for the decision, in a few numbers that mean the same on every task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bed_agents.acquisition.improvement import log_expected_improvement
from bed_agents.acquisition.lookahead import Lookahead, squared_correlations
from bed_agents.acquisition.runs import best_other, posterior_mean, run_gains
from bed_envs.core.layout import Layout
from bed_envs.core.protocols import Assays, ComparesArms, CountsSuccesses, LinksAssays
from bed_envs.core.state import State, mean_and_deviation
from bed_envs.core.task import Brief
from bed_envs.predictors.beta import BetaRates
from bed_envs.predictors.gp import Surrogate
from bed_envs.predictors.gp.assays import TwoAssayGP
from bed_envs.predictors.gp.model import stock_gp
from bed_envs.utilities import BestArm

_FOR_A_RANKING = 6  # rows on the shortlist
_OPTIMISM = 2.0  # deviations. A cheap result commits to nothing, so it can afford a long shot.


@dataclass(frozen=True)
class Outlook:
    """P rows of the pool. Each bears on one target: its arm, or its candidate. Fields are `(B, P)` unless noted."""

    rows: Tensor
    gap: Tensor  # the target's mean, less the value at which it would enter or leave the decision
    reach: Tensor  # the deviation of the move that this one result gives that mean
    spread: Tensor  # the target's deviation: the move that any number of results could give
    gain: Tensor  # the expected Decision Utility Gain
    promise: Tensor  # the log of the gain from learning the target exactly, over `scale`
    kind: Tensor  # what else tells rows apart: a rate, a chance of being best, or how far a candidate is screened
    trust: Tensor  # (B, 1), the correlation of two assays, or 0
    scale: Tensor  # (B, 1), the unit of gap, reach and spread
    worth: Tensor  # (B, 1), the size of a large gain
    lean: Tensor | float = 0.0  # a logit for what is plain without learning


def outlook_kind(task: Brief) -> str | None:
    """Which of `KINDS` sums up this task, if its predictor and utility allow any."""
    if isinstance(task.predictor, CountsSuccesses):
        return "trial"
    if isinstance(task.predictor, LinksAssays):
        return "assays"
    if task.layout.continuous or stock_gp(task.predictor) is None:
        return None
    return "ranking" if task.layout.ranks else "treatments" if isinstance(task.utility, ComparesArms) else None


def outlook_model(kind: str, gp: Surrogate | None) -> Any:
    """The posterior that an outlook of this kind reads."""
    return {"trial": BetaRates(), "assays": TwoAssayGP()}.get(kind, gp)


def gap_to_confirmed(state: State, belief: Assays, k: int) -> Tensor:
    """Each candidate's dear mean `(B, M)`, less the k-th best dear result."""
    is_dear = state.history_mask & (state.history_row < belief.reach.shape[1])
    dear = State.start(state.candidates[:, :0], 0).with_results(state.history_x, state.history_y, is_dear)
    return belief.dear.mean - dear.kth_best(k)


def _of_a_trial(model: CountsSuccesses, layout: Layout, state: State) -> Outlook:
    successes, failures = model.counts(state)
    mean, total = posterior_mean(successes, failures), successes + failures + 2
    gap, spread = mean - best_other(mean), (mean * (1 - mean) / (total + 1)).sqrt()
    scale = torch.full_like(mean[:, :1], 0.2)
    return Outlook(
        rows=torch.arange(mean.shape[1], device=mean.device).expand_as(mean),
        gap=gap,
        reach=spread / (total + 1).sqrt(),
        spread=spread,
        gain=run_gains(successes, failures, 1)[..., 0],
        promise=log_expected_improvement(-gap.abs() / scale, spread / scale),
        kind=4 * mean - 2,
        trust=0 * scale,
        scale=scale,
        worth=scale / 5,
    )


def _of_two_assays(model: LinksAssays, layout: Layout, state: State) -> Outlook:
    """A dear row, by expected improvement, and a cheap row, by an upper bound. Each has its assay's best promise."""
    belief = model.assays(state)
    gap, spread = gap_to_confirmed(state, belief, layout.k), belief.dear.var.sqrt()
    log_gain, count = log_expected_improvement(gap, spread).clamp_min(-1e9), gap.shape[1]
    dear_is_free, cheap_is_free = state.action_mask.chunk(2, 1)
    dear = log_gain.where(dear_is_free, -torch.inf).argmax(1, keepdim=True)
    cheap = (gap + _OPTIMISM * spread).where(cheap_is_free, -torch.inf).argmax(1, keepdim=True)
    best_unscreened = log_gain.where(cheap_is_free, -1e9).amax(1, keepdim=True).expand_as(gap)

    def both(of_dear: Tensor, of_cheap: Tensor) -> Tensor:
        return torch.cat([of_dear.gather(1, dear), of_cheap.gather(1, cheap)], 1)

    # A cheap result is free if as many dear ones can follow it as before, and useless if none can.
    dear_cost, cheap_cost = state.costs.chunk(2, 1)
    before, after = (((state.budget_left - paid) / dear_cost + 1e-5).floor() for paid in (0, cheap_cost))
    lean = 8.0 * (after == before) - 8.0 * (after < 1)
    confirmed, screened = state.observed()[0].chunk(2, 1)
    scale = mean_and_deviation(belief.dear.mean, confirmed)[1].maximum(spread.mean(1, keepdim=True))
    return Outlook(
        rows=torch.cat([dear, cheap + count], 1),
        gap=both(gap, gap),
        reach=both(spread, belief.reach),
        spread=both(spread, spread),
        gain=both(log_gain.exp(), 0 * gap),
        promise=both(log_gain, best_unscreened) - scale.log(),
        kind=both(screened.float(), 0 * gap - 1),
        trust=belief.correlation,
        scale=scale,
        worth=scale,
        lean=both(0 * lean, lean),
    )


def _of_a_ranking(model: Surrogate, layout: Layout, state: State) -> Outlook:
    """The rows with the best expected improvement: half of them outright, and half for their cost."""
    posterior = model.fit(state)
    pool = posterior.marginals(state.candidates.double())
    gap, spread = pool.mean - state.kth_best(layout.k), (pool.var + pool.noise).sqrt()
    log_gain = log_expected_improvement(gap, spread)
    merit, half = log_gain.masked_fill(~state.action_mask, -torch.inf), min(_FOR_A_RANKING, gap.shape[1] + 1) // 2
    best = merit.topk(half).indices
    thrifty = (merit - state.costs.clamp_min(1e-30).log()).scatter(1, best, -torch.inf).topk(half).indices
    rows = torch.cat([best, thrifty], 1)
    gap, spread, log_gain = (part.gather(1, rows) for part in (gap, spread, log_gain))
    scale = posterior.scale
    return Outlook(rows, gap, spread, spread, log_gain.exp(), log_gain - scale.log(), 0 * gap, 0 * scale, scale, scale)


def _of_treatments(model: Surrogate, layout: Layout, state: State) -> Outlook:
    """Each treatment's most telling row."""
    utility, posterior = BestArm(layout.n_arms), model.fit(state)
    shares = squared_correlations(posterior, utility.targets(state), state.candidates)
    share, rows = (shares * state.action_mask[:, None]).max(2)
    look, scale = Lookahead(utility, posterior, state, rows), posterior.scale / 2
    gap, spread = look.belief.mean - best_other(look.belief.mean), look.belief.var.sqrt()
    return Outlook(
        rows=rows,
        gap=gap,
        reach=spread * share.sqrt(),
        spread=spread,
        gain=look.gains(),
        promise=log_expected_improvement(-gap.abs() / scale, spread / scale),
        kind=2 * utility.chances(look.belief) - 1,
        trust=0 * scale,
        scale=scale,
        worth=torch.full_like(scale, 0.1),
    )


KINDS: dict[str, Callable[[Any, Layout, State], Outlook]] = {
    "trial": _of_a_trial,
    "assays": _of_two_assays,
    "ranking": _of_a_ranking,
    "treatments": _of_treatments,
}
