"""Bayesian quadrature under the log-warped GP, where K is the covariance of the integrand."""

import torch
from torch import Tensor

from bed_agents.baselines.box import maximise
from bed_agents.baselines.box_binoculars import BoxBinoculars, Criterion
from bed_agents.core.agent import Agent
from bed_agents.core.needs import INTEGRAL
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.predictors.gp.posterior import Posterior
from bed_envs.predictors.gp.warped import Integrates, warped_moments


def log_determinant(posterior: Posterior, batches: Tensor) -> Tensor:
    """log det K `(B, R)` of `batches (B, R, q, D)`."""
    log_mean, relative = warped_moments(*posterior.joint(batches))
    jitter = 1e-11 * torch.eye(batches.shape[2], dtype=relative.dtype, device=relative.device)
    return 2 * log_mean.sum(2) + torch.linalg.slogdet(relative + jitter).logabsdet


class WarpedUncertainty(Agent):
    """The myopic rule: the largest K(x, x)."""

    needs = (INTEGRAL,)

    def __init__(self, task: Brief) -> None:
        assert isinstance(task.predictor, Integrates)
        self.model = self.predictor = task.predictor

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best point, `(B, D)`."""
        posterior = self.model.fit(state)
        return maximise(lambda x: log_determinant(posterior, x[:, :, None]), state)


class BatchDeterminant(BoxBinoculars):
    """BINOCULARS for quadrature: the batch maximises log det K."""

    needs = (INTEGRAL,)

    def __init__(self, task: Brief, q: int = 4, pick: str = "best") -> None:
        self.uncertainty = WarpedUncertainty(task)
        super().__init__(self.uncertainty, q, pick)

    def criterion(self, state: State) -> Criterion:
        """log K(x, x) and log det K."""
        posterior = self.uncertainty.model.fit(state)

        def greedy(points: Tensor, q: int, fixed: int) -> Tensor:
            log_mean, cov = (part[:, 0] for part in warped_moments(*posterior.joint(points[:, None])))
            rows = torch.zeros_like(log_mean[:, :0], dtype=torch.long)
            for place in range(q):  # a pivoted Cholesky factorisation
                var = cov.diagonal(dim1=1, dim2=2).clamp_min(1e-11)
                row = (2 * log_mean + var.log()).scatter(1, rows, -torch.inf).argmax(1, keepdim=True)
                row = torch.full_like(row, place) if place < fixed else row
                along = take(cov, row) / var.gather(1, row).sqrt()[..., None]
                cov, rows = cov - along.mT * along, torch.cat([rows, row], 1)
            return rows

        return Criterion(
            lambda x: log_determinant(posterior, x[:, :, None]), lambda x: log_determinant(posterior, x), greedy
        )
