"""`Futures` of a Gaussian posterior, which condition on a fantasy result by a rank-one update.

A result moves every mean along a line, by (c / s) z with z ~ N(0, 1), and lowers its variance by c^2 / s^2, where c is
its covariance with the result and s^2 the result's variance. So nothing is refitted.
"""

from abc import ABC
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.batch import take
from bed_envs.core.futures import Futures, Shortlist, at, in_turn, once
from bed_envs.core.protocols import ComparesArms, Ranks, Results
from bed_envs.core.state import Belief, State
from bed_envs.core.utility import EXCLUDED, Utility
from bed_envs.predictors.gaussian.improvement import expected_improvement, log_expected_improvement
from bed_envs.predictors.gaussian.posterior import Posterior
from bed_envs.support.seeding import sobol

_CHUNK = 1 << 18  # elements in one call of a utility
_RESULT_NODES, _PATH_NODES = 15, 5  # nodes: of `results`, and of the gains on an imagined path
_OPTIMISM = 2.0  # standard deviations above the mean. A measurement commits to nothing, so it can be a long shot.


@dataclass(frozen=True, kw_only=True)
class GaussianFutures(Futures, ABC):
    """A joint normal of V variables on each path, in float64. The first P are the shortlist's noise-free outcomes."""

    mean: Tensor  # (B, W, V)
    cov: Tensor  # (B, W, P, V)
    noise: Tensor  # (B, P), the variance that a measurement adds. It must be above 0.
    world: Tensor  # (B, W, P), the true outcomes on a sampled path; with no columns before `worlds`

    @once
    def predictive_sd(self) -> Tensor:
        """The predictive standard deviation `(B, W, P)` of each design's result, noise included."""
        return (self.cov.diagonal(dim1=2, dim2=3).clamp_min(0) + self.noise[:, None]).sqrt()

    def moments(self) -> tuple[Tensor, Tensor]:
        """The predictive mean and standard deviation `(B, P)` of each design's result, on the first path."""
        return self.mean[:, 0, : self.cov.shape[2]], self.predictive_sd()[:, 0]

    def results(self, picks: Tensor) -> Results:
        """The results of `picks (B, W)` at Gauss-Hermite nodes, with their weights."""
        z, weights = _normal_quadrature(_RESULT_NODES, picks.device)
        outcomes = at(self.mean, picks)[..., None] + at(self.predictive_sd(), picks)[..., None] * z
        return Results(outcomes, weights.expand_as(outcomes))

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The posterior once `picks (B, W)` gave `outcomes (B, W)`, by a rank-one update."""
        sd = at(self.predictive_sd(), picks)[..., None]
        shift = at(self.cov, picks) / sd
        innovation = (outcomes - at(self.mean, picks))[..., None] / sd
        cov = self.cov.addcmul(shift[..., : self.cov.shape[2], None], shift[:, :, None], value=-1)
        return replace(self, mean=self.mean + innovation * shift, cov=cov)

    def worlds(self, count: int) -> Self:
        """`count` paths, each tied to a quasi-random posterior sample of all the shortlist's outcomes."""
        n_designs = self.cov.shape[2]
        cov = self.cov[:, 0, :, :n_designs]
        jitter = 1e-8 * cov.diagonal(dim1=1, dim2=2).amax(1, keepdim=True) + 1e-3 * self.noise
        root = torch.linalg.cholesky_ex(cov + jitter.diag_embed()).L
        world = self.mean[..., :n_designs] + sobol_normals(count, n_designs, cov.device) @ root.mT
        return replace(super().worlds(count), world=world)

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """A fantasy result `(B, W)`: the path's sampled outcome plus noise or, without one, a predictive draw."""
        z = torch.special.ndtri(levels.double())
        if not self.world.shape[2]:
            return at(self.mean, picks) + at(self.predictive_sd(), picks) * z
        return at(self.world, picks) + self.noise.gather(1, picks).sqrt() * z


@dataclass(frozen=True, kw_only=True)
class TargetFutures(GaussianFutures):
    """Futures whose last M variables are a decision's targets. `worth` gives a belief's expected utility."""

    var: Tensor  # (B, W, M)
    target_noise: Tensor  # (B, M)
    worth: Callable[[Belief], Tensor]
    utility_cost: float = 100.0  # of one call of `worth`, in numbers touched
    compares_arms: bool = False  # `worth` is the chance of naming the largest target, so only their gaps matter

    per_path = ("mean", "cov", "world", "var")

    @classmethod
    def of(cls, shortlist: Shortlist, mean: Tensor, cov: Tensor, noise: Tensor, targets: Belief, cross: Tensor) -> Self:
        """The one path of outcomes N(`mean (B, P)`, `cov (B, P, P)`), whose covariance with the targets is `cross`.

        The decision is the largest target, until `worth` is replaced.
        """
        return cls(
            shortlist=shortlist,
            mean=torch.cat([mean, targets.mean], 1)[:, None],
            cov=torch.cat([cov, cross], 2)[:, None],
            noise=_floored_noise(noise, cov),
            world=mean[:, None, :0],
            var=targets.var[:, None],
            target_noise=targets.noise,
            worth=lambda belief: belief.mean.amax(1),
        )

    @property
    def work(self) -> float:
        """The cost of one design's gain: a few calls of the utility."""
        return _PATH_NODES * (self.var.shape[2] + self.utility_cost) + self.cov.shape[3]

    def value(self) -> Tensor:
        """The expected utility `(B, W)` of the Bayes decision on each path."""
        return self._expected_utility(self.mean[..., self.cov.shape[2] :], self.var)

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The rank-one update, which also lowers the targets' variances."""
        var = self._reduced_variance(self.var, at(self._target_shifts(), picks))
        return replace(super().told(picks, outcomes), var=var)

    @once
    def gains(self) -> Tensor:
        """Each design's expected Decision Utility Gain `(B, W, P)`, by quadrature over its result.

        Fantasy paths get a few Gauss-Hermite nodes. The real state gets an even grid, for the kinks of a maximum.
        """
        z, weights = _normal_quadrature(_PATH_NODES if self.mean.shape[1] > 1 else None, self.mean.device)
        shifts = self._target_shifts()[..., None, :]  # (B, W, P, 1, M)
        mean = self.mean[:, :, None, None, self.cov.shape[2] :]
        var = self._reduced_variance(self.var[:, :, None, None], shifts)
        step = max(_CHUNK // shifts.numel(), 1)
        parts = zip(z.split(step), weights.split(step), strict=True)
        after = sum(self._expected_utility(mean + nodes[:, None] * shifts, var) @ shares for nodes, shares in parts)
        return after - self.value()[..., None]

    def _target_shifts(self) -> Tensor:
        """The shift `(B, W, P, M)` in each target's mean when a design's result is one deviation above its mean."""
        return self.cov[..., self.cov.shape[2] :] / self.predictive_sd()[..., None]

    @staticmethod
    def _reduced_variance(var: Tensor, shifts: Tensor) -> Tensor:
        return (var - shifts.square()).maximum(1e-12 * var)

    def _expected_utility(self, mean: Tensor, var: Tensor) -> Tensor:
        noise = self.target_noise.view(len(mean), *[1] * (mean.dim() - 2), -1)
        if self.compares_arms and self.mean.shape[1] > 1:  # on fantasy paths float32 is enough, at half the time
            mean, var, noise = (mean - mean.amax(-1, keepdim=True)).float(), var.float(), noise.float()
        belief = Belief(*(part.expand_as(mean).flatten(0, -2) for part in (mean, var, noise)))
        return self.worth(belief).view(mean.shape[:-1]).double()


@dataclass(frozen=True, kw_only=True)
class TopKFutures(GaussianFutures):
    """Futures whose utility is the sum of the k best results so far, among the designs that count."""

    best: Tensor  # (B, W, k), in falling order
    counts: Tensor  # (B, P), whether a design's result may be among the k best

    per_path = ("mean", "cov", "world", "best")

    @classmethod
    def of(cls, shortlist: Shortlist, mean: Tensor, cov: Tensor, best: Tensor, counts: Tensor | None = None) -> Self:
        """The one path of results N(`mean (B, P)`, `cov (B, P, P)`), noise included, after the `best (B, k)` so far."""
        return cls(
            shortlist=shortlist,
            mean=mean[:, None],
            cov=cov[:, None],
            noise=_floored_noise(torch.zeros_like(mean), cov),
            world=mean[:, None, :0],
            best=best[:, None],
            counts=torch.ones_like(mean, dtype=torch.bool) if counts is None else counts,
        )

    @property
    def work(self) -> float:
        """The cost of one design's gain: a row of the covariance."""
        return 30 + 2 * min(self.cov.shape[3], 32)

    def value(self) -> Tensor:
        """The sum `(B, W)` of the k best results."""
        return self.best.sum(2)

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The rank-one update, and the new k best."""
        return replace(super().told(picks, outcomes), best=self._best_after(picks, outcomes))

    def gains(self) -> Tensor:
        """Each design's expected improvement `(B, W, P)` on the k-th best result."""
        return expected_improvement(self.mean - self.best[..., -1:], self.predictive_sd()) * self.counts[:, None]

    def informativeness(self) -> Tensor:
        """A rollout's acquisition `(B, W, P)`: the largest shift that a result makes in a promising design's mean."""
        return (self.cov * self._standardised_improvement()[:, :, None]).amax(3).clamp_min(0) / self.predictive_sd()

    def _standardised_improvement(self) -> Tensor:
        """Each design's expected improvement `(B, W, P)` on an optimistic final k-th best, over its deviation."""
        sd, counts = self.predictive_sd(), self.counts[:, None]
        optimistic = torch.cat([self.best, (self.mean + _OPTIMISM * sd).where(counts, EXCLUDED)], 2)
        incumbent = optimistic.topk(self.best.shape[2]).values[..., -1:]
        return expected_improvement(self.mean - incumbent, sd) * counts / sd

    def _best_after(self, picks: Tensor, outcomes: Tensor) -> Tensor:
        entry = outcomes.where(self.counts.gather(1, picks), EXCLUDED)[..., None]
        return torch.cat([self.best, entry], 2).topk(self.best.shape[2]).values


def gaussian_futures(
    posterior: Posterior, utility: Utility, state: State, shortlist: Shortlist
) -> GaussianFutures | None:
    """A GP's `Futures` for this shortlist; None if the `utility` needs neither a belief nor the best results."""
    marginals, cov = (
        posterior.marginals(shortlist.designs.double()),
        posterior.covariance(shortlist.designs, shortlist.designs),
    )
    if isinstance(utility, Ranks) and not utility.needs_belief:
        noise = marginals.noise.diag_embed() * bool(state.candidates.shape[1])  # a box's function has none
        return TopKFutures.of(shortlist, marginals.mean, cov + noise, best_results(state, utility.k))
    if not utility.needs_belief:
        return None
    if isinstance(utility, Ranks):
        futures = _ranking_futures(posterior, utility, state, shortlist, marginals, cov)
    else:
        targets = utility.targets(state)
        belief, cross = posterior.marginals(targets.double()), posterior.covariance(shortlist.designs, targets)
        futures = TargetFutures.of(shortlist, marginals.mean, cov, marginals.noise, belief, cross)
    if isinstance(utility, ComparesArms):
        futures = replace(futures, utility_cost=200.0 * futures.var.shape[2] ** 2, compares_arms=True)
    return replace(futures, worth=lambda belief: utility.best(belief)[1])


def _ranking_futures(
    posterior: Posterior, utility: Ranks, state: State, shortlist: Shortlist, marginals: Belief, cov: Tensor
) -> TargetFutures:
    """`Futures` for a top-k utility. The targets are the shortlist's rows, and then the k best of the other rows."""
    settled = utility.settle(state, posterior.marginals(state.candidates.double()))
    rest = settled.mean.scatter(1, shortlist.rows, EXCLUDED).topk(utility.k)
    rows = torch.cat([shortlist.rows, rest.indices], 1)
    targets = settled.map(lambda part: part.gather(1, rows))
    targets = targets.but(mean=torch.cat([settled.mean.gather(1, shortlist.rows), rest.values], 1))
    cov = cov + marginals.noise.diag_embed() * utility.exact  # the row then stands at its result, noise and all
    cross = torch.cat([cov, posterior.covariance(shortlist.designs, take(state.candidates, rest.indices))], 2)
    is_uncertain = state.untried().gather(1, rows) | (not utility.exact)
    noise = marginals.noise * (not utility.exact)
    return TargetFutures.of(shortlist, marginals.mean, cov, noise, targets, cross * is_uncertain[:, None])


def best_results(state: State, k: int) -> Tensor:
    """The k best results `(B, k)` in float64. Where there are fewer, the worst stands in for the rest."""
    results = pad(state.history_y.masked_fill(~state.history_mask, EXCLUDED), (0, k), value=EXCLUDED)
    return results.topk(k).values.maximum(state.kth_best(k)).double()


def explained_variance_shares(posterior: Posterior, targets: Tensor, designs: Tensor) -> Tensor:
    """The share `(B, M, P)` of each target's variance that each design's result would remove."""
    pool, var = posterior.marginals(designs.double()), posterior.marginals(targets.double()).var
    shares = posterior.covariance(targets, designs).square() / var[..., None] / (pool.var + pool.noise)[:, None]
    return shares.clamp_max(1 - 1e-12)


def screening_scores(posterior: Posterior, utility: Utility, state: State) -> Tensor:
    """Log scores `(B, N)` to shortlist a pool by: expected improvement, or a row's relative share of a target."""
    if isinstance(utility, Ranks):
        pool = posterior.marginals(state.candidates.double())
        return log_expected_improvement(pool.mean - state.kth_best(utility.k), (pool.var + pool.noise).sqrt())
    scores = torch.zeros_like(state.action_mask, dtype=torch.float64)
    for targets in utility.targets(state).split(max(16 * _CHUNK // scores.numel(), 1), 1):
        shares = explained_variance_shares(posterior, targets, state.candidates) * state.action_mask[:, None]
        scores = scores.maximum((shares / shares.amax(2, keepdim=True).clamp_min(1e-300)).amax(1))
    return scores.clamp_min(1e-300).log()


def top_available_rows(scores: Tensor, state: State, count: int) -> Tensor:
    """The `count` available rows with the best log `scores (B, N)`, taken in turn outright and per unit of cost."""
    scores = scores.masked_fill(~state.action_mask, -torch.inf)
    if not state.costs.shape[1]:
        return scores.topk(min(count, scores.shape[1])).indices
    return in_turn([scores, scores - state.costs.clamp_min(1e-30).log()], count)


def _floored_noise(noise: Tensor, cov: Tensor) -> Tensor:
    """The noise variance, raised to a small share of the outcome's so that no update divides by zero."""
    return noise.maximum(1e-9 * cov.diagonal(dim1=1, dim2=2)).clamp_min(1e-200)


@cache
def _normal_quadrature(count: int | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Nodes and weights of the standard normal: Gauss-Hermite's, or with no `count` an even grid."""
    grid = np.linspace(-5, 5, 41)
    z, weights = (grid, np.exp(-0.5 * grid**2)) if count is None else np.polynomial.hermite_e.hermegauss(count)
    return torch.tensor(z, device=device), torch.tensor(weights / weights.sum(), device=device)


@cache
def sobol_normals(count: int, dim: int, device: torch.device) -> Tensor:
    """Fixed quasi-random draws `(count, dim)` of the standard normal."""
    return torch.special.ndtri(sobol(count, dim, seed=1)).to(device)
