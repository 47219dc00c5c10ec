"""A linear Bayes posterior of a model (Goldstein and Wooff), for plans that would leave reweighting too few draws.

It keeps only the means and covariances of the results and of the stakes, which are the decisions' payoffs or the
quantities to estimate. So its error doesn't grow with the number of unknowns. It is exact for a linear normal model,
and a fair way to choose on others. What its choices earn is always measured in `SimulatedWorlds`.

Shapes: P designs with R numbers in a result, K stakes, and V = P R + K variables.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bed_envs.core.batch import take
from bed_envs.core.futures import Futures, Shortlist, at, once
from bed_envs.core.layout import Layout
from bed_envs.core.mechanistic.model import Model
from bed_envs.core.protocols import Results
from bed_envs.core.stakes import Choosing, Estimating
from bed_envs.predictors.gaussian.improvement import expected_improvement
from bed_envs.support.distributions import sample_at
from bed_envs.support.seeding import sobol, uniform
from bed_envs.utilities.reweighting import Sample

_MAX_RESULT_NUMBERS = 128  # P R
_MAX_DECISIONS = 64  # those that are least often best are left out
_REPLICATES = 16  # simulated results of each draw, where a distribution has no mean or variance of its own
_ADEQUATE_R_SQUARED = 0.6
_RIDGE = 1e-6
_TINY = 1e-200


def suits_linear_bayes(sample: Sample) -> bool:
    """Whether the decision needs only the means of the stakes, which is all that linear Bayes gives."""
    return isinstance(sample.posterior, Choosing | Estimating)


def max_linear_designs(layout: Layout) -> int:
    """How many designs a linear Bayes posterior can afford to follow."""
    return max(_MAX_RESULT_NUMBERS // math.prod(layout.result_shape), 2)


class _Predictive(NamedTuple):
    """The distribution of the mean result of some runs of one design on each path."""

    mean: Tensor  # (B, W, R)
    cross_covariance: Tensor  # (B, W, R, V), with every variable
    cholesky: Tensor  # (B, W, R, R), the factor of its covariance


@dataclass(frozen=True)
class LinearBayes(Futures):
    """The designs' noise-free results and then the stakes, taken as jointly normal and updated by Kalman's rule.

    Attributes:
        mean: `(B, W, V)`.
        cov: `(B, W, V, V)`, or `(B, 1, V, V)` while all paths have run the same designs.
        noise: `(B, P, R)`, the variance of a result about its noise-free value.
        options: the decisions `(B, K)` whose payoffs the stakes are; None if they are quantities to estimate.
    """

    mean: Tensor
    cov: Tensor
    noise: Tensor
    options: Tensor | None

    @classmethod
    def of(cls, sample: Sample, shortlist: Shortlist) -> Self:
        """Match the moments of a weighted `sample` of the posterior."""
        posterior = sample.posterior
        weights, stakes, options = posterior.weights[:, 0].double(), posterior.stakes.double(), None
        if isinstance(posterior, Choosing):
            priorities = posterior.chances_best().scatter(1, posterior.decision(), torch.inf)
            options = priorities.topk(min(_MAX_DECISIONS, stakes.shape[2])).indices
            stakes = take(stakes.mT, options).mT

        result_means, result_variances = result_moments(sample.utility.model, sample.points, shortlist.designs)
        variables = torch.cat([result_means.flatten(2), stakes], 2)
        mean = weights[:, None] @ variables
        cov = (weights[..., None] * (variables - mean)).mT @ (variables - mean)
        noise = (weights[..., None, None] * result_variances).sum(1)
        signal = cov.diagonal(dim1=1, dim2=2)[:, : noise[0].numel()].view_as(noise)
        return cls(shortlist, mean, cov[:, None], noise.maximum(1e-9 * signal).clamp_min(_TINY), options)

    n_results = 0

    @property
    def work(self) -> float:
        """One design's share of an update.

        Paths share a covariance unless their designs depend on the results, which takes three decisions or more. A
        covariance for each path is too large for the cache, and so is slow.
        """
        n_variables, n_designs = self.mean.shape[2], self.noise.shape[1]
        is_adaptive = self.options is not None and self.options.shape[1] > 2
        return (4 * n_variables**2 if is_adaptive else n_variables) / n_designs

    def is_adequate(self) -> bool:
        """Whether most of the variance of one problem's stakes is linear in the designs' noise-free results."""
        cov, split = self.cov[0, 0], self._n_results
        contrasts = torch.eye(len(cov) - split, dtype=cov.dtype, device=cov.device)
        if self.options is not None:
            contrasts = contrasts - contrasts[:1]  # each payoff less that of the best decision
        result_cov = cov[:split, :split] + (_RIDGE * cov.diagonal()[:split] + _TINY).diag()
        cross_cov = cov[:split, split:] @ contrasts.T
        explained = (cross_cov * torch.linalg.solve(result_cov, cross_cov)).sum()
        total = (contrasts @ cov[split:, split:] @ contrasts.T).trace()
        return bool(explained > _ADEQUATE_R_SQUARED * total)

    def decision(self) -> Tensor:
        """The estimate `(B, W, K)`, or the number `(B, W)` of the decision with the largest expected payoff."""
        return self._stakes if self.options is None else self.options.gather(1, self._leader)

    def value(self) -> Tensor:
        """Minus the mean variance of the estimates, or the largest expected payoff, `(B, W)`."""
        if self.options is not None:
            return self._stakes.amax(2)
        return -self._stake_variances.mean(2).expand(self.mean.shape[:2])

    def gain_since(self, before: Self) -> Tensor:
        """The fall in the variance, or how far the best decision is now above the one that was best `before`."""
        if self.options is None:
            return super().gain_since(before)
        return self.value() - at(self._stakes, before._leader)

    def gains(self) -> Tensor:
        """The expected squared move of the estimate, or the knowledge gradient against the leader's best rival."""
        if self.options is None:
            return self._preposterior_variances().mean(3).expand(*self.mean.shape[:2], -1)
        return expected_improvement(self._gaps[:, :, None], self._preposterior_variances().sqrt()).amax(3)

    def informativeness(self) -> Tensor:
        """An estimate's gain. Else the expected squared move of each rival's gap, times that gap's density at 0."""
        if self.options is None:
            return self.gains()
        variances = self._stake_variances
        cov_with_leader = at(self.cov[:, :, self._n_results :, self._n_results :], self._leader)
        gap_variances = (variances + at(variances, self._leader)[..., None] - 2 * cov_with_leader).clamp_min(_TINY)
        tie_densities = (-0.5 * self._gaps.square() / gap_variances).clamp_min(-60).exp() * gap_variances.rsqrt()
        return (self._preposterior_variances() * tie_densities[:, :, None]).sum(3)

    def results(self, picks: Tensor) -> Results:
        """Not available: this posterior is only ever rolled out, and never searched as a tree."""
        raise NotImplementedError

    def draw(self, picks: Tensor, levels: Tensor) -> Tensor:
        """One result `(B, W, R)` from the predictive distribution."""
        return self.draw_runs(picks, levels[..., None])[:, :, 0]

    def told(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Kalman's update by one result."""
        return self.told_runs(picks, outcomes[:, :, None])

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The mean of n results, repeated n times: `(B, W, n, R)`. It is all that `told_runs` reads of them."""
        n_runs, result_width = levels.shape[2], self.noise.shape[2]
        quantiles = levels[..., :1] + sobol(picks.shape[1], result_width).to(levels) * (result_width > 1)
        z = torch.special.ndtri((quantiles % 1).clamp(1e-9, 1 - 1e-9))
        predictive = self._predictive(picks, n_runs)
        mean_result = predictive.mean + (predictive.cholesky @ z[..., None])[..., 0]
        return mean_result[:, :, None].expand(-1, -1, n_runs, -1)

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """Kalman's update by the mean of n results `(B, W, n, ...)`."""
        predictive = self._predictive(picks, outcomes.shape[2])
        residual = outcomes.double().mean(2).view_as(predictive.mean) - predictive.mean
        innovation = _whitened(predictive.cholesky, residual[..., None])
        loadings = _whitened(predictive.cholesky, predictive.cross_covariance)
        return replace(self, mean=self.mean + (innovation * loadings).sum(2), cov=self.cov - loadings.mT @ loadings)

    def paths(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`. A covariance that they share is not copied."""
        cov = take(self.cov, index) if self.cov.shape[1] > 1 else self.cov
        return replace(self, mean=take(self.mean, index), cov=cov)

    @property
    def _n_results(self) -> int:
        """P R, the number of variables that come before the stakes."""
        return self.noise[0].numel()

    @property
    def _stakes(self) -> Tensor:
        """The stakes' means, `(B, W, K)`."""
        return self.mean[..., self._n_results :]

    @property
    def _stake_variances(self) -> Tensor:
        return self.cov.diagonal(dim1=2, dim2=3).clamp_min(0)[..., self._n_results :]

    @property
    def _leader(self) -> Tensor:
        """The stake `(B, W)` with the largest mean."""
        return self._stakes.argmax(2)

    @property
    def _gaps(self) -> Tensor:
        """Each expected payoff less the leader's, `(B, W, K)`."""
        return self._stakes - self._stakes.amax(2, keepdim=True)

    def _predictive(self, picks: Tensor, n_runs: int) -> _Predictive:
        by_design = self.noise.shape[1:]  # (P, R)
        mean = at(self.mean[..., : self._n_results].unflatten(2, by_design), picks)
        if self.cov.shape[1] == 1 and (picks == picks[:, :1]).all():
            picks = picks[:, :1]  # so that the paths go on sharing their covariance
        cross_cov = at(self.cov[:, :, : self._n_results].unflatten(2, by_design), picks)
        signal_cov = at(cross_cov[..., : self._n_results].unflatten(3, by_design).transpose(2, 3), picks)
        noise_cov = (take(self.noise, picks) / n_runs).diag_embed()
        return _Predictive(mean, cross_cov, _cholesky(signal_cov + noise_cov))

    @once
    def _preposterior_variances(self) -> Tensor:
        """The expected squared move `(B, W, P, K)` of each estimate or gap, on seeing each design's result."""
        by_design = self.noise.shape[1:]  # (P, R)
        cross_cov = self.cov[:, :, : self._n_results].unflatten(2, by_design)
        signal_cov = cross_cov[..., : self._n_results].unflatten(4, by_design).diagonal(dim1=2, dim2=4).movedim(4, 2)
        cholesky = _cholesky(signal_cov + self.noise.diag_embed()[:, None])
        loadings = _whitened(cholesky, cross_cov[..., self._n_results :])
        if self.options is not None:
            loadings = loadings - at(loadings.movedim(4, 2), self._leader)[..., None]
        return loadings.square().sum(3)


@dataclass(frozen=True, eq=False)
class SimulatedWorlds:
    """`HeldOutWorlds` that are the W draws of a `sample`, with results simulated by the model itself."""

    sample: Sample
    shortlist: Shortlist
    rng: torch.Generator

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """Results `(1, W, n, ...)`. Their noise comes from `rng`, since a result may have several numbers."""
        model, n_runs = self.sample.utility.model, levels.shape[2]
        designs = take(self.shortlist.designs, picks)[0, :, None].expand(-1, n_runs, -1)
        quantiles = uniform(self.rng, *designs.shape[:2], 1, *model.result_shape).to(designs.device)
        distribution = model.outcomes(self.sample.points[0, :, None], designs)
        return sample_at(distribution, quantiles)[None, :, :, 0]

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The same worlds: each is one known truth, so results teach it nothing."""
        return self

    def adopted(self, belief: Any) -> Tensor:
        """The decision that the plan's posterior `belief` makes."""
        return belief.decision()

    def value_of(self, decision: Tensor) -> Tensor:
        """The payoff of a decision's number `(1, W)`, or minus the squared error of an estimate `(1, W, K)`."""
        stakes = self.sample.posterior.stakes
        if decision.dim() == 2:
            return at(stakes, decision).double()
        return -(decision - stakes).square().mean(2)

    def harm(self) -> Tensor | None:
        """The harm `(1, W, P)` of each design in each world."""
        return self.sample.posterior.harms


def result_moments(model: Model, points: Tensor, designs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance `(B, S, P, R)` of each design's result under each of the draws `points`."""
    distribution = model.outcomes(points, designs)
    n_draws = points.shape[1]
    try:
        mean, variance = distribution.mean, distribution.variance
        has_moments = bool(mean.isfinite().all() and variance.isfinite().all())
    except NotImplementedError:
        has_moments = False
    if not has_moments:
        shifts = sobol(n_draws, math.prod(model.result_shape)).view(-1, *model.result_shape).to(designs.device)
        quantiles = ((shifts + replicate / _REPLICATES) % 1 for replicate in range(_REPLICATES))
        results = torch.stack([sample_at(distribution, each.float()) for each in quantiles])
        mean, variance = results.mean(0), results.var(0)
    shape = (*designs.shape[:2], n_draws, -1)
    return mean.double().reshape(shape).transpose(1, 2), variance.double().reshape(shape).transpose(1, 2)


def _cholesky(cov: Tensor) -> Tensor:
    """The Cholesky factor of `cov (..., R, R)`. For R = 1, a square root is far faster."""
    return cov.clamp_min(_TINY).sqrt() if cov.shape[-1] == 1 else torch.linalg.cholesky_ex(cov).L


def _whitened(cholesky: Tensor, values: Tensor) -> Tensor:
    """L^-1 `values (..., R, N)`, for the factor L = `cholesky (..., R, R)`."""
    if cholesky.shape[-1] == 1:
        return values / cholesky
    return torch.linalg.solve_triangular(cholesky, values, upper=False)
