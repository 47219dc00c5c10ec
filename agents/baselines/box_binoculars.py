"""BINOCULARS in a box, and its batch value for optimisation: BoTorch's joint q-EI."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from botorch.acquisition.logei import qLogExpectedImprovement
from botorch.models.model import Model
from botorch.posteriors.gpytorch import GPyTorchPosterior
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from bed_agents.acquisition.ascent import ascend
from bed_agents.baselines.binoculars import Binoculars
from bed_agents.baselines.box import BEST_POINT, BoxEI, raw_points
from bed_agents.core.needs import BOX, HAS_GP
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.predictors.gp.posterior import Posterior
from bed_envs.support.errors import check_int
from bed_envs.support.seeding import sobol

_SHORTLIST, _STEPS = 160, 30


class Criterion(NamedTuple):
    """What a kind of task gives the planner, for one state."""

    one_step: Callable[[Tensor], Tensor]  # points (B, P, D) to log values (B, P)
    batch: Callable[[Tensor], Tensor]  # batches (B, R, q, D) to log values (B, R)
    greedy: Callable[[Tensor, int, int], Tensor]  # points (B, P, D), q, n to rows (B, q) that begin with the first n


class BoxBinoculars(Binoculars):
    """Climbs the batch value from two starts: a greedy batch, and what is left of the last plan, topped up greedily."""

    _last: tuple[Tensor, Tensor] | None = None  # the history that was planned from, and the plan

    @abstractmethod
    def criterion(self, state: State) -> Criterion:
        """The values of points and batches in this state."""

    def plan(self, state: State, q: int) -> tuple[Tensor, Tensor]:
        """Points `(B, q, D)`, and their log one-step values."""
        criterion, points, kept = self.criterion(state), raw_points(state), self._remaining(state)[:, :q]
        points = take(points, criterion.one_step(points).topk(_SHORTLIST).indices)
        points = torch.cat([kept.to(points), points], 1)
        starts = [take(points, criterion.greedy(points, q, fixed)) for fixed in sorted({0, kept.shape[1]})]
        batch = ascend(criterion.batch, torch.stack(starts, 1), _STEPS, 0.06)[0].float()
        self._last = state.history_x, batch
        return batch, criterion.one_step(batch.double())

    def _remaining(self, state: State) -> Tensor:
        """The last plan without the member that was run; nothing if this state doesn't follow from that plan."""
        if self._last is None or not torch.equal(self._last[0], state.history_x[:, :-1]):
            return state.history_x[:, :0]
        batch = self._last[1]
        return take(batch, (batch - state.history_x[:, -1:]).norm(dim=2).topk(batch.shape[1] - 1).indices)


class _Improvement(Model):
    """A batch of posteriors as a BoTorch model of (f - best) / scale. Designs come as `(R, B, q, D)`."""

    num_outputs = 1

    def __init__(self, fitted: Posterior, best: Tensor) -> None:
        super().__init__()
        self.fitted, self.best = fitted, best

    def moments(self, batches: Tensor) -> tuple[Tensor, Tensor]:
        mean, cov = self.fitted.joint(batches)
        scale = self.fitted.scale.double()[..., None]
        jitter = 1e-8 * torch.eye(cov.shape[-1], dtype=cov.dtype, device=cov.device)
        return (mean - self.best[..., None]) / scale, cov / scale[..., None].square() + jitter

    def posterior(self, X: Tensor, **_: Any) -> GPyTorchPosterior:
        return GPyTorchPosterior(
            MultivariateNormal(*(part.transpose(0, 1) for part in self.moments(X.transpose(0, 1))))
        )


class BatchEI(BoxBinoculars):
    """For optimisation: the batch value is the expected improvement of the best member, over `samples` QMC draws."""

    needs = (BOX, HAS_GP, BEST_POINT)

    def __init__(
        self, task: Brief, q: int = 4, pick: str = "best", samples: int = 128, surrogate: str | None = None
    ) -> None:
        self.ei, self.samples = BoxEI(task, surrogate), check_int("samples", samples, 2, 65_536)
        super().__init__(self.ei, q, pick)

    def criterion(self, state: State) -> Criterion:
        """Log EI and log q-EI."""
        model = _Improvement(self.ei.predictor.fit(state), state.kth_best(1))
        q_ei = qLogExpectedImprovement(model, 0.0, SobolQMCNormalSampler(torch.Size([self.samples]), seed=0))

        def greedy(points: Tensor, q: int, fixed: int) -> Tensor:
            mean, cov = (part[:, 0] for part in model.moments(points[:, None]))
            z = torch.special.ndtri(sobol(256, points.shape[1])).to(mean.device)
            draws = mean[..., None] + torch.linalg.cholesky_ex(cov).L @ z.T  # (B, P, Z)
            rows = torch.arange(fixed, device=mean.device).expand(len(mean), -1)
            while rows.shape[1] < q:
                best = torch.cat([take(draws, rows), torch.zeros_like(draws[:, :1])], 1).amax(1, keepdim=True)
                gain = (draws - best).relu().mean(2).scatter(1, rows, -1.0)
                rows = torch.cat([rows, gain.argmax(1, keepdim=True)], 1)
            return rows

        return Criterion(lambda x: self.ei.pointwise(state, x), lambda x: q_ei(x.transpose(0, 1)).T, greedy)
