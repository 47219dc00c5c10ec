"""Top-k and optimisation utilities: recommend the k best rows of a pool, or the best point of a box."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.batch import take
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import EXCLUDED, Utility
from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.seeding import sobol

_SUMMARY_POINTS = 64  # of a box, at which the belief about the function is shown


@dataclass(frozen=True)
class TopPredicted(Utility):
    """Recommend the k pool rows with the largest posterior means. If `exact`, a measured row's value is known."""

    k: int
    exact: bool = True
    label = "sum of the top k"

    def targets(self, state: State) -> Tensor:
        """The pool, `(B, N, D)`."""
        return state.candidates

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The rows `(B, k)`, best first, and the sum of their means."""
        top = belief.mean.topk(self.k, -1)
        return top.indices, top.values.sum(-1)

    def settle(self, state: State, belief: Belief) -> Belief:
        """The belief to rank by: padding is excluded and, if `exact`, a measured row has its result and variance 0."""
        seen, values = state.observed()
        known = seen & self.exact
        mean = torch.where(known, values, belief.mean).masked_fill(~(seen | state.untried()), EXCLUDED)
        return Belief(mean, belief.var * ~known, belief.noise)

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The k best rows `(B, k)`, given the results so far, and the sum of their means."""
        return self.best(self.settle(state, belief))

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The sum of the rows' true values."""
        return truth.values.gather(1, decision).sum(1)

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """The mean log density of the outcomes that are still hidden; NaN if there is no belief."""
        if not self.needs_belief:
            return torch.full_like(truth.values[:, 0], math.nan)
        return belief.log_density(truth.outcomes).masked_fill(~state.untried(), math.nan).nanmean(1)


@dataclass(frozen=True)
class TopObserved(TopPredicted):
    """Recommend the k best rows that have been measured. It needs no predictor."""

    needs_belief = False

    def settle(self, state: State, belief: Belief) -> Belief:
        """The belief to rank by: measured rows have their results, and all others are excluded."""
        seen, values = state.observed()
        zeros = torch.zeros_like(values)
        return Belief(values.where(seen, EXCLUDED), zeros, zeros)


@dataclass(frozen=True)
class TopConfirmed(TopObserved):
    """Recommend the k best candidates with a high-fidelity (dear) result. Their rows are the pool's first half."""

    label = "sum of the top k confirmed"

    def settle(self, state: State, belief: Belief) -> Belief:
        """The belief to rank by: candidates have their high-fidelity results, or else are excluded."""
        return super().settle(state, belief).map(lambda part: part[:, : part.shape[1] // 2])


@dataclass(frozen=True)
class BestPoint(TopObserved):
    """Recommend the best point of a box that has been measured: Bayesian optimisation's incumbent."""

    k: int = 1
    label = "best value found"

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The point `(B, D)` and its value."""
        value, slot = state.exact_history()[1].masked_fill(~state.history_mask, EXCLUDED).max(1, keepdim=True)
        return take(state.history_x, slot)[:, 0], value[:, 0]

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The best result, which has no noise."""
        return state.but(history_y=state.exact_history()[1]).kth_best(1)[:, 0]

    def summary(self, state: State, belief: Belief, predictor: Predictor) -> tuple[Tensor, Tensor]:
        """The function's posterior mean and variance at fixed Sobol points of the box."""
        points = 2 * sobol(_SUMMARY_POINTS, state.history_x.shape[2]).to(state.history_x) - 1
        at_points = predictor(state, points.expand(len(state), -1, -1))
        return at_points.mean, at_points.var

    def summary_size(self, state: State) -> int:
        """The number of those points."""
        return _SUMMARY_POINTS


def top_k(k: int, recommend: str, n_initial: int, exact: bool = True) -> TopPredicted:
    """The top-k utility for `recommend="predicted"` or `"observed"`."""
    check_choice("value of recommend", recommend, ["predicted", "observed"])
    if recommend == "predicted":
        return TopPredicted(k, exact)
    if n_initial < k:
        raise BedError(f'recommend="observed" needs k={k} results from the start. Set n_initial to at least {k}.')
    return TopObserved(k)
