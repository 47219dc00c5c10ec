"""Rank-one updates of the GP along an episode, in place of a fit at every step."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from bed_envs.core.state import Belief, State
from bed_envs.predictors.gp.posterior import Factor, correlation

_TARGETS = 32  # more targets, or a longer history, would take too much memory to keep
_ROWS = 256


class Follower:
    """A GP with fixed hyperparameter sets, which extends its last fit when the history has gained one result.

    Checking that nothing else changed would make a GPU wait for the host, so there the GP is refitted.
    """

    def __init__(self, gp: Any) -> None:
        self.gp = gp
        self._seen: list[Tensor] = []

    def __call__(self, state: State, targets: Tensor) -> Belief:
        """The GP's belief about `targets (B, M, D)`."""
        history = [state.history_x, state.history_y, state.history_mask]
        if not (targets.is_cpu and targets.shape[1] <= _TARGETS and 0 < state.history_y.shape[1] <= _ROWS):
            return self.gp(state, targets)
        if self._seen and all(map(torch.equal, self._seen, [targets, *(part[:, :-1] for part in history)])):
            self._fit.add(*(part[:, -1:] for part in history))
        else:
            self._fit: _Fit = _Fit(self.gp, state, targets)
        self._seen = [targets, *history]
        return self._fit.belief().map(lambda part: part.to(targets.dtype))


class _Fit:
    """The Cholesky factor L of the history's correlations, and what it implies at the targets, for each of S sets.

    Attributes:
        solved: L^-1 [y, k(history, targets)], `(B, S, C, 1 + M)`.
        evidence: the log marginal likelihood of the results under each target's treatment, `(B, S, M)`.
        mean: the posterior mean, `(B, S, M)`.
        unexplained: the posterior variance over the signal variance, `(B, S, M)`.
    """

    def __init__(self, gp: Any, state: State, targets: Tensor) -> None:
        hyper, self.variance = gp.hyperparameters(state)
        self.factor = factor = Factor(hyper, gp.n_arms, state, state.history_y)
        x, arm = factor.scaled(targets)
        projection = solve_triangular(factor.root, factor.kernel(x, arm), upper=False)
        self.root, self.solved = factor.root, torch.cat([factor.whitened, projection], 3)
        self.mean, self.unexplained = (factor.whitened * projection).sum(2), 1 - projection.square().sum(2)
        self.evidence = gp.evidence(factor, self.variance)[0].gather(2, arm[:, None].expand_as(self.mean))
        # The targets and then the history. A masked slot gets a treatment that no design has.
        self.x, self.arm = torch.cat([x, factor.x], 2), torch.cat([arm, factor.arm.where(factor.mask, -1)], 1)

    def add(self, design: Tensor, y: Tensor, mask: Tensor) -> None:
        """Condition on `design (B, 1, D)` and its result `y (B, 1)`, where `mask (B, 1)` holds."""
        hyper, count = self.factor.hyper, self.mean.shape[2]
        x, arm = self.factor.scaled(design)
        linked = ((self.arm == arm) & mask)[:, None]
        kernel = correlation(hyper.kernel, x, self.x)[:, :, 0] * linked
        row = solve_triangular(self.root, kernel[..., count:, None], upper=False)
        pivot = (1 + hyper.nugget - row.square().sum(2)).sqrt()
        wanted = torch.cat([y[:, None].expand_as(pivot), kernel[..., :count]], 2)
        solved = (wanted - (row * self.solved).sum(2)) / pivot
        surprise, projection = solved.split([1, count], 2)
        loss = (surprise.square() / self.variance + (pivot.square() * self.variance).log()) * linked[..., :count]
        self.evidence = self.evidence.sub(loss, alpha=0.5)
        self.mean = self.mean.addcmul(surprise, projection)
        self.unexplained = self.unexplained - projection.square()
        self.root = pad(self.root, (0, 1, 0, 1))
        self.root[:, :, -1] = torch.cat([row[..., 0], pivot], 2)
        self.solved = torch.cat([self.solved, solved[:, :, None]], 2)
        self.x, self.arm = torch.cat([self.x, x], 2), torch.cat([self.arm, arm.where(mask, -1)], 1)

    def belief(self) -> Belief:
        """The moments `(B, M)` of the evidence-weighted mixture."""
        weight = self.evidence.softmax(1)
        mean = (weight * self.mean).sum(1, keepdim=True)
        var = (weight * (self.variance * self.unexplained.clamp_min(1e-12) + (self.mean - mean).square())).sum(1)
        return Belief(mean[:, 0], var, (weight * (self.variance * self.factor.hyper.nugget)).sum(1))
