"""The Gaussian reference of the pCN moves: mixtures that approximate a prior, and that prior times a likelihood."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch import distributions as td

from bed_envs.core.batch import Batch
from bed_envs.core.mechanistic.conditional import ConditionalPart
from bed_envs.core.mechanistic.continuous import ContinuousPart, DirichletPart
from bed_envs.core.mechanistic.parts import PriorPart
from bed_envs.core.mechanistic.prior import Prior, cpu_float32_defaults
from bed_envs.predictors.gaussian_mixture import GaussianMixture
from bed_envs.predictors.learned.part import LearnedPart
from bed_envs.support.seeding import stream

_N_MOMENT_DRAWS = 8192  # from which the moments of other parts are taken
_RANK_TOLERANCE = 1e-9  # of the largest mean square of the gradients: a direction with less is rounding


@dataclass(frozen=True)
class Reference:
    """A Gaussian mixture that approximates the prior, in float64 on the CPU. It is exact for a learned prior."""

    log_shares: Tensor  # (K,)
    means: Tensor  # (K, P)
    precisions: Tensor  # (K, P, P)
    spreads: Tensor  # (P,), deviations that heavy tails don't inflate
    is_independent: Tensor  # (P,), the coordinate is independent of all others
    is_exact: bool

    @classmethod
    def of(cls, prior: Prior) -> Self:
        """Approximate `prior`. The part with the most Gaussian components keeps them; any other is one Gaussian."""
        with cpu_float32_defaults():
            points = prior.sample(_N_MOMENT_DRAWS, stream(0, "reference")).double()
            low, high = (points.kthvalue(int(level * _N_MOMENT_DRAWS), 0).values for level in (0.05, 0.95))
            points = points.clamp(low - 2 * (high - low), high + 2 * (high - low))
            mixtures = [_own_gaussians(part) for part, _ in prior.parts()]
            largest = max((each for each in mixtures if each is not None), key=len, default=None)
            log_shares = torch.zeros(1).double() if largest is None else largest.log_shares
            means, spreads = points.mean(0).repeat(len(log_shares), 1), points.std(0).clamp_min(1e-30)
            precisions, is_independent = spreads.pow(-2).diag().repeat(len(log_shares), 1, 1), prior.discrete.clone()
            for (part, columns), gaussians in zip(prior.parts(), mixtures, strict=True):
                if gaussians is not None and (gaussians is largest or len(gaussians) == 1):
                    means[:, columns] = gaussians.means
                    precisions[:, columns, columns] = gaussians.whitening.mT @ gaussians.whitening
                elif _is_elementwise(part):
                    is_independent[columns] = True
                else:
                    covariance = torch.atleast_2d(points[:, columns].T.cov())
                    precisions[:, columns, columns] = (covariance + 1e-9 * covariance.diag().diag()).inverse()
        is_exact = len(mixtures) == 1 and isinstance(part, LearnedPart)
        return cls(log_shares, means, precisions, spreads, is_independent, is_exact)

    def prior(self, columns: Tensor) -> GaussianMixture:
        """The marginal mixture of the coordinates `columns`, which must be independent of the others."""
        return _from_precisions(self.log_shares, self.means[:, columns], self.precisions[:, columns][:, :, columns])

    def posterior(self, columns: Tensor, likelihood: "Quadratic") -> GaussianMixture:
        """The marginal mixture of `columns` times a quadratic log `likelihood`, normalised: a mixture again."""
        means, precisions = self.means[:, columns] - likelihood.centre, self.precisions[:, columns][:, :, columns]
        natural_means = (precisions @ means[..., None])[..., 0]
        after = _from_precisions(self.log_shares, means, precisions + likelihood.curvature)
        whitened = (after.roots.mT @ (natural_means + likelihood.slope)[..., None])[..., 0]
        log_shares = self.log_shares
        if len(log_shares) > 1:
            log_volumes = after.roots.diagonal(dim1=1, dim2=2).log().sum(1) + precisions.logdet() / 2
            log_shares = log_shares + log_volumes + (whitened.square().sum(1) - (natural_means * means).sum(1)) / 2
        means = (after.roots @ whitened[..., None])[..., 0] + likelihood.centre
        return after.but(log_shares=log_shares.log_softmax(0), means=means)


@dataclass
class LazyReference:
    """A prior's `Reference`, which is made when it is first needed."""

    prior: Prior

    @cached_property
    def value(self) -> Reference:
        """The reference, computed once."""
        with torch.inference_mode(False):
            return Reference.of(self.prior)


@dataclass(frozen=True)
class Quadratic(Batch):
    """A concave quadratic approximation of a log likelihood, in P coordinates."""

    centre: Tensor  # (P,)
    slope: Tensor  # (P,), the gradient at the centre
    curvature: Tensor  # (P, P), minus the Hessian

    @classmethod
    def fitted(cls, points: Tensor, gradients: Tensor, spreads: Tensor) -> Self:
        """Fit by regressing the `gradients (N, P)` on the `points (N, P)`, in the few directions that they span.

        That is exact for a linear model with normal noise, however many coordinates it has.
        """
        centre, slope = points.mean(0), gradients.mean(0)
        offsets, slopes = (points - centre) / spreads, (gradients - slope) * spreads
        eigenvalues, directions = torch.linalg.eigh(slopes.T @ slopes)
        is_spanned = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1].clamp_min(1e-30)
        directions = directions[:, is_spanned][:, -(2 * len(points)) // 3 :]
        offsets, slopes = offsets @ directions, slopes @ directions
        variances, axes = torch.linalg.eigh(offsets.T @ offsets / len(points))
        whitening = axes * variances.clamp_min(1e-14).rsqrt()
        hessian = (offsets @ whitening).T @ (slopes @ axes * variances.clamp_min(0).sqrt()) / len(points)
        curvatures, curvature_axes = torch.linalg.eigh(-(hessian + hessian.T) / 2)
        root = directions @ whitening @ curvature_axes * curvatures.clamp_min(0).sqrt() / spreads[:, None]
        return cls(centre, slope, root @ root.T)

    def at(self, points: Tensor) -> Tensor:
        """The log likelihood `(N,)` at `points (N, P)`, up to a constant."""
        offsets = points - self.centre
        return (offsets * torch.addmm(self.slope, offsets, self.curvature, alpha=-0.5)).sum(1)


def _from_precisions(log_shares: Tensor, means: Tensor, precisions: Tensor) -> GaussianMixture:
    whitening = torch.linalg.cholesky(precisions).mT
    identity = torch.eye(means.shape[1], dtype=means.dtype, device=means.device)
    return GaussianMixture(log_shares, means, torch.linalg.solve_triangular(whitening, identity, upper=True), whitening)


def _own_gaussians(part: PriorPart) -> GaussianMixture | None:
    """A part's own mixture, if it is learned, a multivariate normal, or a mixture of normal vectors."""
    if isinstance(part, LearnedPart):
        return part.mixture.map(Tensor.double)
    if type(part) is not ContinuousPart or part.distribution.batch_shape or len(part.shape) != 1:
        return None
    inner, shares = part.distribution, torch.ones(1)
    if isinstance(inner, td.MixtureSameFamily):
        shares, inner = inner.mixture_distribution.probs, inner.component_distribution
    size = part.shape[0]
    if isinstance(inner, td.MultivariateNormal):
        covariances = inner.scale_tril.double() @ inner.scale_tril.double().mT
    elif isinstance(inner, td.LowRankMultivariateNormal):
        covariances = inner.cov_factor.double() @ inner.cov_factor.double().mT + inner.cov_diag.diag_embed()
    elif len(shares) > 1 and isinstance(inner, td.Independent) and isinstance(inner.base_dist, td.Normal):
        covariances = inner.variance.double().diag_embed()
    else:
        return None
    means = inner.mean.double().reshape(-1, size)
    return GaussianMixture.of(shares.double(), means, covariances.reshape(-1, size, size))


def _is_elementwise(part: PriorPart) -> bool:
    """Whether its coordinates are independent, as those of a Dirichlet's broken stick are too."""
    if not isinstance(part, ContinuousPart):
        return part.discrete or isinstance(part, ConditionalPart)
    inner = part.distribution
    while isinstance(inner, td.Independent):
        inner = inner.base_dist
    return isinstance(part, DirichletPart) or not inner.event_shape
