"""Quick checks, on a model's own particles, that a design's expected gain is not just Monte Carlo noise.

Reweighting by a sharp result leaves few draws, whose means are noisy. So such a result seems to inform the decision
even if it has no bearing on it.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.planning.acquisition import ModelAcquisition, Objective
from bed_agents.planning.break_even import is_near_break_even
from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.limits import FINE
from bed_agents.planning.linear_bayes import LinearBayes, max_linear_designs, suits_linear_bayes
from bed_agents.planning.plans import TreePlan
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_envs.core.state import State
from bed_envs.core.weighted import Weighted

_MAX_DRAWS = 2048
_FOLD_BLOCK = 8  # neighbouring particles may be copies of one, so they stay in one fold
_ERRORS_BELOW = 4.0  # standard errors to the lower bound: more than the best of many designs leads by luck
_ERRORS_ABOVE = 2.0  # and to the upper bound
_NOISY_SHARE = 0.5  # of a gain: if more than this is noise, it can't rank designs
_ABOVE_NOISE = 3.0  # times the informativeness of unrelated results
_ROUNDING = 1e-6  # of the informativeness of a result that tells all
_FAR_WORSE = 0.5  # of the best design's gain


class Reranked(NamedTuple):
    """The outcome of `NoiseCheck.rerank`."""

    was_misled: Tensor  # (B,), whether noise had chosen the design over a far better one
    best: ScoredDesigns  # (B, 1)


class NoiseCheck:
    """Checks of one `design (B, 1)` for each problem, which was chosen on the particles of this `state`."""

    def __init__(self, acquisition: ModelAcquisition, state: State, design: ScoredDesigns) -> None:
        self.acquisition, self.task, self.state, self.design = acquisition, acquisition.task, state, design
        self.is_sampled = acquisition.has_more_states_than(_MAX_DRAWS)
        sample = acquisition.sample(state).with_harms(acquisition.harms, design.shortlist)
        self.sample = sample.thinned(_MAX_DRAWS, stratified=False)
        self.futures = self.sample.futures(design.shortlist, FINE.results)

    def surely_pays(self) -> Tensor:
        """Whether one run of the design pays beyond doubt, `(B,)`."""
        lower, _ = self.confidence_bounds()
        return lower > 0

    def is_near_break_even(self) -> Tensor:
        """Where `(B,)` the particles may mistake which decision is best now, and so what a result would change."""
        return is_near_break_even(self.sample)

    def tells_nothing(self) -> Tensor:
        """Where `(B,)` the design's result says no more about the decision than noise or rounding does."""
        floor = _ROUNDING * self.futures.feature_variance()[:, 0]
        if self.is_sampled:
            floor = floor.maximum(_ABOVE_NOISE * self.futures.unrelated().informativeness()[:, 0, 0])
        return self.futures.informativeness()[:, 0, 0] < floor

    def confidence_bounds(self) -> tuple[Tensor, Tensor]:
        """A lower and an upper bound `(B,)` on one run's worth, by two-fold cross-validation of the particles."""
        folds = [self._fold(0), self._fold(1)]
        roots = [FantasyPaths.root(self.task, self.state, self.design, fold) for fold in folds]
        first = TreePlan(roots[0], 1, folds.__getitem__).estimate(1)
        second = TreePlan(roots[1], 1, folds.__getitem__).estimate(0)
        worth = (first.worth + second.worth) / 2
        error = (first.error + second.error) / 2  # the two may err together
        return worth - _ERRORS_BELOW * error, worth + _ERRORS_ABOVE * error

    def rerank(self, tried: ScoredDesigns, objective: Objective) -> Reranked:
        """Keep the design, unless its gain is mostly noise and linear Bayes finds one of the `tried` far better.

        The noise is the gain that remains when each draw is given another's results, as in a permutation test.
        """
        unchanged = Reranked(torch.zeros_like(self.design.open[:, 0]), self.design)
        if not suits_linear_bayes(self.sample):
            return unchanged
        gain = self.futures.gains()[:, 0, 0]
        noise = self.futures.unrelated().gains()[:, 0, 0]
        is_noisy = (noise > _NOISY_SHARE * gain) & (gain > 0)
        if not is_noisy.any():
            return unchanged

        scored = self.design.extended(tried)
        linear = scored.but(gains=self._linear_gains(scored))
        pick = linear.ranking(objective(linear))[:, :1]
        best_gain = linear.gains.gather(1, pick)[:, 0]
        was_misled = is_noisy & (best_gain > gain - noise) & (linear.gains[:, 0] < _FAR_WORSE * best_gain)
        rescored = scored.but(gains=scored.gains.maximum(linear.gains))
        return Reranked(was_misled, rescored.select(pick.where(was_misled[:, None], 0)))

    def _linear_gains(self, scored: ScoredDesigns) -> Tensor:
        """Each design's expected gain `(B, P)` under linear Bayes, which has far less noise."""
        positions = torch.arange(scored.n_designs, device=scored.rows.device).expand(len(scored), -1)
        chunks = (scored.shortlist.only(part) for part in positions.split(max_linear_designs(self.task.layout), 1))
        scheduled = (self.acquisition.scheduled(self.state, chunk, looks_ahead=False) for chunk in chunks)
        return torch.cat([wrap(LinearBayes.of(self.sample, followed)).gains()[:, 0] for followed, wrap in scheduled], 1)

    def _fold(self, index: int) -> Weighted:
        """The posterior on one half of the particles."""
        weights = self.futures.weights
        in_fold = torch.arange(weights.shape[2], device=weights.device) // _FOLD_BLOCK % 2 == index
        weights = weights * in_fold
        return replace(self.futures, weights=weights / weights.sum(2, keepdim=True), cache={})
