"""One GP over a cheap assay and a dear one (Kennedy and O'Hagan, 2000), fitted in two stages.

The cheap results get the default GP. The dear result of a candidate is then
    a + sd (r c + sqrt(1 - r^2) d),
where c is its standardised cheap result, known or not, and d is a second function with its own scatter. A grid over
the correlation r and the scale sd is weighed by the evidence of the dear results.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from bed_envs.core.protocols import Assays
from bed_envs.core.state import Belief, State, mean_and_deviation, take
from bed_envs.predictors.gp.model import GP
from bed_envs.predictors.gp.posterior import Posterior, correlation

_CORRELATIONS = (0.0, 0.5, 0.8, 0.93, 0.985)
_SCALES = (0.7, 1.3, 2.4, 4.4)  # sd, over the deviation of the dear results so far
_LEVEL, _SLOPE, _SCATTER = 4.0, 0.09, 0.1  # variances: of a, of the slope between the grid's points, and within d


@dataclass(frozen=True)
class TwoAssayGP:
    """The pool is M dear designs and then the same M candidates' cheap ones. The last column is 1 for dear."""

    label = "two-assay GP"
    gp: GP = field(default_factory=lambda: GP(draws=8, keep=2, lengthscales=(0.5, 4.0), nuggets=(3e-3, 0.3)))

    def __call__(self, state: State, targets: Tensor) -> Belief:
        """The belief about the results of `targets (B, P, D)`, each of which stands for its nearest row of the pool."""
        both = self.assays(state)
        pool = Belief(
            *(torch.cat(pair, 1) for pair in zip(vars(both.dear).values(), vars(both.cheap).values(), strict=True))
        )
        if targets is not state.candidates:
            rows = torch.cdist(targets, state.candidates).argmin(2)
            pool = pool.map(lambda part: part.gather(1, rows))
        return pool.map(lambda part: part.to(targets.dtype))

    def assays(self, state: State) -> Assays:
        """The belief about every candidate's two results. One that is measured is known."""
        count = state.candidates.shape[1] // 2
        x, (seen, results) = state.candidates[:, :count, :-1], state.observed()
        (confirmed, screened), (dear, cheap) = seen.split(count, 1), results.double().split(count, 1)

        rows, real = _marked(screened)
        posterior = self.gp.fit(State.start(x, 0).with_results(take(x, rows), cheap.gather(1, rows).float(), real))
        first = posterior.marginals(x.double())
        cheap_belief = _settled(first.mean, first.var + first.noise, screened, cheap)

        rows, real = _marked(confirmed)
        own_row = rows[..., None] == torch.arange(count, device=x.device)
        unknown = ~screened.gather(1, rows)[..., None] & ~screened[:, None]
        cheap_cov = (posterior.covariance(take(x, rows), x) + own_row * first.noise[:, None]) * unknown
        second = (1 - _SCATTER) * _smooth(posterior, x, rows) + _SCATTER * own_row
        unit = posterior.scale.double()
        centre = mean_and_deviation(cheap_belief.mean, confirmed)[0]
        c = Belief((cheap_belief.mean - centre) / unit, cheap_belief.var / unit**2, cheap_belief.noise)

        shift, scale = mean_and_deviation(dear, confirmed)
        y = (dear.gather(1, rows) - shift) / scale
        mean, var, slope, r = _regress(y, rows, real, c, cheap_cov / unit[..., None] ** 2, second)
        dear_belief = _settled(shift + scale * mean, scale.double() ** 2 * var, confirmed, dear)
        reach = (scale * slope * c.var.sqrt()).minimum(dear_belief.var.sqrt())
        return Assays(dear_belief, cheap_belief, reach, r)


def _marked(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The rows `(B, P)` where `mask` holds, padded, and which are real. Off the CPU, counting them would be a wait."""
    width = max(*mask.sum(1).tolist(), 1) if mask.is_cpu else min(mask.shape[1], 256)
    rows = mask.byte().argsort(dim=1, descending=True, stable=True)[:, :width]
    return rows, mask.gather(1, rows)


def _settled(mean: Tensor, var: Tensor, measured: Tensor, results: Tensor) -> Belief:
    return Belief(results.where(measured, mean), var * ~measured, torch.zeros_like(var))


def _smooth(posterior: Posterior, x: Tensor, rows: Tensor) -> Tensor:
    """The second function's correlations `(B, P, M)`, on the cheap assay's likeliest lengthscales."""
    scaled = posterior.factor.scaled(x)[0][:, 0]
    return correlation("matern", take(scaled, rows), scaled)


def _regress(
    y: Tensor, rows: Tensor, real: Tensor, c: Belief, cheap_cov: Tensor, second: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Condition each of the S grid points on the dear results `y (B, P)`, and average them by their evidence.

    Returns the dear mean and variance `(B, M)`, and the mean slope sd r and mean correlation r, `(B, 1)` each.
    """
    r, sd = torch.cartesian_prod(y.new_tensor(_CORRELATIONS), y.new_tensor(_SCALES)).T[..., None]  # (S, 1) each
    shared, own = r.square(), 1 - r.square()
    c_rows = c.mean.gather(1, rows)
    through_cheap = cheap_cov + _SLOPE * c_rows[..., None] * c.mean[:, None]
    cross = _LEVEL + shared[..., None] * through_cheap[:, None] + own[..., None] * second[:, None]  # (B, S, P, M)
    cross = cross * real[:, None, :, None]
    among = cross.gather(3, rows[:, None, None].expand(*cross.shape[:3], -1)) * real[:, None, None]
    root = torch.linalg.cholesky_ex(among + torch.where(real, 1e-6, 1.0).diag_embed()[:, None]).L
    residual = solve_triangular(root, ((y[:, None] / sd - r * c_rows[:, None]) * real[:, None])[..., None], upper=False)
    projection = solve_triangular(root, cross, upper=False)

    log_det = root.diagonal(dim1=2, dim2=3).log().sum(2) + real.sum(1, keepdim=True) * sd.log().T
    weight = (-0.5 * residual.square().sum((2, 3)) - log_det).softmax(1)[:, None]  # (B, 1, S)
    means = sd * (r * c.mean[:, None] + (residual.mT @ projection)[:, :, 0])
    prior = _LEVEL + shared * (c.var + _SLOPE * c.mean.square())[:, None] + own
    within = sd.square() * (prior - projection.square().sum(2)).clamp_min(1e-12)
    mean = weight @ means
    var = weight @ (within + (means - mean).square())
    return mean[:, 0], var[:, 0], (weight @ (sd * r))[:, 0], (weight @ r)[:, 0]
