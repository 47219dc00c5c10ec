"""The expected utility after experiments that have not been run yet, under a GP.

A result moves every target's mean along a line, by (c / s) z with z ~ N(0, 1), and lowers its variance by c^2 / s^2,
where c is the target's covariance with the result and s^2 the result's variance. So nothing is refitted.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_agents.acquisition.improvement import log_expected_improvement
from bed_envs.core.protocols import Ranks
from bed_envs.core.state import Belief, State, take
from bed_envs.core.utility import EXCLUDED, Utility
from bed_envs.predictors.gp.posterior import Posterior

SHORTLIST = 128  # rows that are valued one by one; a larger pool is screened first
_ELEMENTS = 1 << 18


class Lookahead:
    """Values batches drawn from `rows (B, P)` of the pool. `value` replaces the utility's own, if given."""

    def __init__(
        self,
        utility: Utility,
        posterior: Posterior,
        state: State,
        rows: Tensor,
        value: Callable[[Belief], Tensor] | None = None,
    ) -> None:
        self.value = value or (lambda belief: utility.best(belief)[1])
        designs = take(state.candidates, rows)
        noise = posterior.marginals(designs.double()).noise.diag_embed()
        self.cov = posterior.covariance(designs, designs) + noise
        if isinstance(utility, Ranks):
            self._aim_at_pool(utility, posterior, state, rows, noise)
        else:
            targets = utility.targets(state)
            self.belief, self.cross = posterior.marginals(targets.double()), posterior.covariance(targets, designs)
            self.reveals: Tensor | None = None

    def _aim_at_pool(self, utility: Ranks, posterior: Posterior, state: State, rows: Tensor, noise: Tensor) -> None:
        """The targets are the P rows themselves, and then the k best of the others."""
        pool, count = posterior.marginals(state.candidates.double()), rows.shape[1]
        settled = utility.settle(state, pool)
        rest = settled.mean.scatter(1, rows, EXCLUDED).topk(utility.k)
        targets = torch.cat([rows, rest.indices], 1)
        mean = torch.cat([settled.mean.gather(1, rows), rest.values], 1)
        moves = state.untried().gather(1, targets) | (not utility.exact)
        self.cross = posterior.covariance(take(state.candidates, targets), take(state.candidates, rows))
        self.cross[:, :count] += noise * utility.exact
        self.cross *= moves[..., None]
        self.reveals = None
        if not utility.needs_belief:  # a row counts only once it is measured
            mean[:, :count] = torch.where(moves[:, :count], pool.mean.gather(1, rows), mean[:, :count])
            self.reveals = torch.eye(count, targets.shape[1], device=rows.device).bool()
            self.hidden = moves & self.reveals.any(0)
        self.belief = Belief(mean, settled.var.gather(1, targets), settled.noise.gather(1, targets))

    def now(self) -> Tensor:
        """The value `(B,)` with no further experiment."""
        mean = self.belief.mean if self.reveals is None else self.belief.mean.masked_fill(self.hidden, EXCLUDED)
        return self.value(Belief(mean, self.belief.var, self.belief.noise))

    def with_each(self, others: Tensor, z: Tensor, weights: Tensor) -> Tensor:
        """The expected value `(B, P)` of the batch `others (B, q - 1)` plus each row, over normal nodes `z (Z, q)`."""
        cov, cross, var = self.cov, self.cross, self.belief.var
        mean = self.belief.mean[:, None].expand(-1, len(z), -1)
        for member, node in zip(others.T[..., None], z.T, strict=False):
            along = take(cov, member)
            sd = along.gather(2, member[..., None]).clamp_min(1e-300).sqrt()
            along, move = along / sd, take(cross.mT, member) / sd
            mean, var = mean + node[:, None] * move, var - move[:, 0].square()
            cov, cross = cov - along.mT * along, cross - move.mT * along
        floor = 1e-9 * self.cov.diagonal(dim1=1, dim2=2)
        move = cross.mT / cov.diagonal(dim1=1, dim2=2).maximum(floor).sqrt()[..., None]  # (B, P, M)
        var = (var[:, None] - move.square()).clamp_min(1e-12 * self.belief.var[:, None])
        if self.reveals is not None:
            hidden = (self.hidden & ~self.reveals[others].any(1))[:, None] & ~self.reveals
        total = torch.zeros_like(move[..., 0])
        step = max(_ELEMENTS // move.numel(), 1)
        for means, nodes, shares in zip(mean.split(step, 1), z[:, -1].split(step), weights.split(step), strict=True):
            after = means[:, :, None] + nodes[:, None, None] * move[:, None]  # (B, Z, P, M)
            after = after if self.reveals is None else after.masked_fill(hidden[:, None], EXCLUDED)
            parts = after, var[:, None].expand_as(after), self.belief.noise[:, None, None].expand_as(after)
            values = self.value(Belief(*(part.flatten(0, 2) for part in parts)))
            total += shares @ values.view(after.shape[:3]).double()
        return total

    def gains(self) -> Tensor:
        """The expected rise in value `(B, P)` from each row alone. An even grid copes with the kinks of a maximum."""
        z = torch.linspace(-5, 5, 41, dtype=self.cov.dtype, device=self.cov.device)
        none = torch.zeros_like(self.cov[:, 0, :0], dtype=torch.long)
        return self.with_each(none, z[:, None], (-0.5 * z.square()).softmax(0)) - self.now()[:, None]


def squared_correlations(posterior: Posterior, targets: Tensor, designs: Tensor) -> Tensor:
    """The share `(B, M, P)` of each target's variance that each design's result would remove."""
    pool, var = posterior.marginals(designs.double()), posterior.marginals(targets.double()).var
    return (
        posterior.covariance(targets, designs).square() / var[..., None] / (pool.var + pool.noise)[:, None]
    ).clamp_max(1 - 1e-12)


def log_improvement(posterior: Posterior, state: State, k: int) -> Tensor:
    """The log of each row's expected improvement `(B, N)` on the k-th best result."""
    pool = posterior.marginals(state.candidates.double())
    return log_expected_improvement(pool.mean - state.kth_best(k), (pool.var + pool.noise).sqrt())


def shortlist(utility: Utility, posterior: Posterior, state: State, depth: int = 1) -> Tensor:
    """Distinct rows `(B, P)` worth valuing.

    When each result bears on one target alone, its value rises with its correlation, so the `depth` best rows of each
    target suffice. A ranking is screened by expected improvement.
    """
    size = SHORTLIST
    if isinstance(utility, Ranks):
        merit = log_improvement(posterior, state, utility.k)
    else:
        share = squared_correlations(posterior, utility.targets(state), state.candidates) * state.action_mask[:, None]
        leaders = share.topk(min(depth, share.shape[2])).indices.flatten(1)
        merit = share.amax(1).scatter_add(1, leaders, torch.ones_like(leaders, dtype=share.dtype))
        if share.shape[1] == max(posterior.factor.n_arms, 1):
            size = share.shape[1] if depth == 1 else max(depth * share.shape[1], 16)  # a batch gains from variety
    return merit.masked_fill(~state.action_mask, -torch.inf).topk(min(size, merit.shape[1])).indices


def spread_over_pool(values: Tensor, rows: Tensor, state: State) -> Tensor:
    """Scores `(B, N)` from those of a shortlist; the other rows rank below all of it."""
    below = values.amin(1, keepdim=True) - values.abs().amax(1, keepdim=True) - 1
    return below.expand_as(state.action_mask).scatter(1, rows, values)
