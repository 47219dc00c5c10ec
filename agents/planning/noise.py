"""Quick checks, on a model's own particles, that a design's gain is not just their noise.

Reweighting by a sharp result leaves few draws, whose means are noisy. So such a result seems to inform the decision
even if it has no bearing on it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bed_agents.planning.foresight import FULL, Foresight, Offers
from bed_agents.planning.linear import Linear, most_designs, rests_on_means
from bed_agents.planning.paths import Paths
from bed_agents.planning.plans import Tree
from bed_envs.core.state import State
from bed_envs.core.weighted import Weighted
from bed_envs.utilities.reweighting import Sample

_DRAWS = 2048  # more are thinned
_SIBLINGS = 8  # neighbouring particles, which may be copies of one
_SURE = 4.0  # standard errors, which is more than the best of many designs leads by luck
_LIKELY = 2.0  # standard errors, within which a loss is looked at again
_FAR_WORSE = 0.5  # of the best design's gain
_NOISY = 0.5  # the share of a gain that is noise, from which on it can't rank designs


class Reranked(NamedTuple):
    """The outcome of `Checked.reranked`."""

    misled: Tensor  # (B,), noise had chosen the design over a far better one
    best: Offers  # (B, 1)


class Checked:
    """One `design (B, 1)` of each problem, which was chosen on the particles of this `state`."""

    def __init__(self, foresight: Foresight, state: State, design: Offers) -> None:
        task: Any = foresight.task
        self.task, self.state, self.design = task, state, design
        sample = Sample.of(task.utility, task.utility.believe(state, task.predictor))
        self.sample = sample.harmed(foresight.harms, design.menu).thinned(_DRAWS, stratified=False)
        self.futures = self.sample.futures(design.menu, FULL.results)

    def surely_pays(self) -> Tensor:
        """Whether one run pays beyond doubt, `(B,)`."""
        return self.bounds()[0] > 0

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most `(B,)` that one run may be worth, when each half of the particles judges the other."""
        halves = [self._half(0), self._half(1)]
        trees = [Tree(Paths.of(self.task, self.state, self.design, half), 1, halves.__getitem__) for half in halves]
        first, second = trees[0].score(1), trees[1].score(0)
        net, error = (first.net + second.net) / 2, (first.error + second.error) / 2  # the two may err together
        return net - _SURE * error, net + _LIKELY * error

    def reranked(self, tried: Offers, merit: Callable[[Offers], Tensor]) -> Reranked:
        """The design, or if its gain is mostly noise the best of the `tried` by linear Bayes, which has far less."""
        misled = torch.zeros_like(self.design.open[:, 0])
        if not rests_on_means(self.sample):
            return Reranked(misled, self.design)
        gain, noise = self.futures.gains()[:, 0, 0], self.futures.unrelated().gains()[:, 0, 0]
        is_noisy = (noise > _NOISY * gain) & (gain > 0)
        if not is_noisy.any():
            return Reranked(misled, self.design)
        offers = self.design.joined(tried)
        parts = torch.arange(offers.rows.shape[1], device=gain.device).split(most_designs(self.task.layout))
        menus = (offers.menu.only(part.expand(len(offers), -1)) for part in parts)
        linear = offers.but(gains=torch.cat([Linear.of(self.sample, menu).gains()[:, 0] for menu in menus], 1))
        place = linear.ranked(merit(linear))[:, :1]
        best_gain = linear.gains.gather(1, place)[:, 0]
        misled = is_noisy & (best_gain > gain - noise) & (linear.gains[:, 0] < _FAR_WORSE * best_gain)
        best = linear.but(gains=offers.gains.maximum(linear.gains)).only(place * misled[:, None])
        return Reranked(misled, best)

    def _half(self, side: int) -> Weighted:
        weights = self.futures.weights
        weights = weights * (torch.arange(weights.shape[2], device=weights.device) // _SIBLINGS % 2 == side)
        return replace(self.futures, weights=weights / weights.sum(2, keepdim=True), products={})
