"""The expected gain of an experiment under a particle posterior: imagine its results, and reweight the particles."""

import torch
from torch import Tensor
from torch.distributions import constraints

from bed_envs.core.costs import affordable
from bed_envs.core.model import Model, chunk_size
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.distributions import sample_at
from bed_envs.utilities.parameters import Valuation

IMAGINED = 16  # results for each design, unless they are yes/no


def expected_gains(model: Model, points: Tensor, value: Valuation, x: Tensor) -> Tensor:
    """E[value(weights after the result)] - value(even weights), `(B, Q)`, for `x (B, Q, D)` and `points (B, S, P)`."""
    size, count = points.shape[:2]
    now = value(points.new_full((size, 1, count), 1 / count))
    parts = []
    for designs in x.split(chunk_size(size * count * IMAGINED // 2, x.device), 1):
        weights, chance = _reweighted(model, points, designs)
        after = value(weights.permute(1, 0, 2, 3).flatten(1, 2)).view(size, len(weights), -1)
        parts.append((after * chance.permute(1, 0, 2)).sum(1))
    return torch.cat(parts, 1) - now


def net_of_costs(task: Brief, state: State, x: Tensor, gains: Tensor, price: float | None) -> Tensor:
    """`gains (B, Q)` less `price` times the cost of `x (B, Q, D)`; minus infinity where the budget doesn't cover it."""
    if not task.layout.costed:
        return gains
    costs = task.cost_of(x)
    covered = affordable(costs, state.budget_left, torch.zeros_like(costs))
    return (gains - (price or 0.0) * costs).masked_fill(~covered, -torch.inf)


def _reweighted(model: Model, points: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The weights `(Z, B, Q, S)` after each of Z results, and those results' chances `(Z, B, Q)`.

    Yes and no are enumerated. Other results are evenly spaced quantiles of the predictive distribution.
    """
    outcomes = model.outcomes(points, x)
    if outcomes.support is constraints.boolean:
        yes = model.log_prob(outcomes, x.new_ones(())).exp()
        joint = torch.stack([1 - yes, yes]).clamp_min(1e-30)
        return joint / joint.sum(3, keepdim=True), joint.mean(3)
    count = points.shape[1]
    ranks = ((torch.arange(IMAGINED, device=x.device) + 0.5) * count / IMAGINED).long()
    levels = (torch.arange(count, device=x.device) * 0.618034 + 0.5) % 1  # the golden ratio spreads them evenly
    imagined = sample_at(outcomes, levels).sort(2).values[..., ranks].permute(2, 0, 1)
    log_weights = model.log_prob(outcomes, imagined[..., None].contiguous())
    weights = (log_weights - log_weights.amax(3, keepdim=True)).clamp_min(-50).exp()
    return weights / weights.sum(3, keepdim=True), torch.full_like(imagined, 1 / IMAGINED)
