"""The proposal of the adaptive bounds: a density that is fitted to one episode's particles, and known exactly."""

import math

import torch
from torch import Tensor

from bed_envs.core.model import Draws
from bed_envs.core.prior import Prior
from bed_envs.support.seeding import categorical, normal, uniform

COMPONENTS, FITTED_TO, ITERATIONS = 8, 512, 8
WIDENINGS, WIDENING_SHARES = (1.1, 2.5, 8.0), (0.7, 0.2, 0.1)  # wider copies cover what the particles missed
PRIOR_SHARE = 0.05


class Proposal:
    """A mixture of Gaussians fitted by EM, with wider copies of each, and a share of the prior itself.

    Its density is averaged over the prior's relabellings, since the particles may have settled on any one of them.
    Its draws are not relabelled, which changes no function that is symmetric, as the bounds' terms are.
    """

    def __init__(self, prior: Prior, draws: Draws) -> None:
        self.prior, points = prior, draws.thinned(FITTED_TO)[0].double()
        floor = torch.diag(1e-7 * points.var(0) + 1e-12 * prior.sd.to(points).square())
        membership = _clusters(points / points.std(0).clamp_min(1e-30))
        for _ in range(ITERATIONS):
            count = membership.sum(1) + 1e-9
            self.log_shares, self.means = (count / count.sum()).log(), membership @ points / count[:, None]
            offsets = points - self.means[:, None]
            scatter = (membership[..., None] * offsets).mT @ offsets
            pooled = scatter.sum(0) / len(points)  # a component with few points leans on the others' shape
            lean = (prior.dim + 1) / count[:, None, None].clamp_min(1).square()
            self.roots = torch.linalg.cholesky(scatter / count[:, None, None] + lean * pooled + floor)
            distance, log_height = self._distances(points)
            membership = (log_height - 0.5 * distance).softmax(0)

    def sample(self, count: int, rng: torch.Generator) -> Tensor:
        """Points `(count, P)`."""
        widenings, shares = (self.means.new_tensor(values) for values in (WIDENINGS, WIDENING_SHARES))
        component = categorical(rng, self.log_shares.expand(count, -1))
        width = widenings[categorical(rng, shares.log().expand(count, -1))]
        noise = width[:, None] * normal(rng, count, self.prior.dim)
        fitted = self.means[component] + (self.roots[component] * noise[:, None]).sum(2)
        return torch.where(uniform(rng, count, 1) < PRIOR_SHARE, self.prior.sample(count, rng), fitted.float())

    def log_density(self, points: Tensor) -> Tensor:
        """The log density `(S,)` of `points (S, P)`."""
        terms, orders = [], self.prior.relabellings.to(points.device)
        for order in orders:
            distance, log_height = self._distances(points[:, order].double())
            for width, share in zip(WIDENINGS, WIDENING_SHARES, strict=True):
                weight = math.log(share * (1 - PRIOR_SHARE) / len(orders)) - self.prior.dim * math.log(width)
                terms.append((log_height + weight - 0.5 * distance / width**2).clamp_min(-600).logsumexp(0))
        terms.append(math.log(PRIOR_SHARE) + self.prior.log_density(points).double())
        return torch.stack(terms).logsumexp(0)

    def _distances(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Squared Mahalanobis distances `(K, S)`, and each component's weighted log density at its mean `(K, 1)`."""
        white = torch.linalg.solve_triangular(self.roots, points.T - self.means[..., None], upper=False)
        log_volume = self.roots.diagonal(dim1=1, dim2=2).log().sum(1) + self.prior.dim * math.log(2 * math.pi) / 2
        return white.square().sum(1), (self.log_shares - log_volume)[:, None]


def _clusters(points: Tensor) -> Tensor:
    """A first membership `(K, S)`: the nearest of K evenly spaced `points (S, P)`."""
    nearest = torch.cdist(points[:: len(points) // COMPONENTS], points).argmin(0)
    return (nearest == torch.arange(COMPONENTS, device=points.device)[:, None]).to(points.dtype)
