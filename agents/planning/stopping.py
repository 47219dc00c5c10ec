"""The one rule for stopping: go on where the best plan is worth more than deciding now."""

import torch
from torch import Tensor

from bed_agents.planning.rollout import Step
from bed_envs.core.costs import or_stop, price_of
from bed_envs.core.layout import Layout
from bed_envs.core.state import State


def design_or_stop(layout: Layout, state: State, design: Tensor, worth: Tensor) -> Tensor:
    """The action: rows `(B,)` or points `(B, D)` where their plan's net `worth (B,)` is above rounding, else stop."""
    if not layout.can_stop:
        return design
    price = price_of(layout, state)[:, 0]
    return or_stop(design, worth > (1e-6 * price).where(price > 0, 1e-12), state)


def total_earned(steps: list[Step], can_stop: bool) -> Tensor:
    """What each path earns `(B, W)`, if it takes its first step and then stops as the rule would.

    What going on is worth is found by backward regression on what the path knew (Longstaff and Schwartz, 2001).
    """
    later = torch.zeros_like(steps[0].earned)
    for step in steps[:0:-1]:
        going_on, goes_on = step.earned + later, step.alive
        if can_stop:
            future = _fitted(going_on - step.expected, _features(step), step.alive)
            goes_on = goes_on & (step.expected + future.clamp_min(0) > 0)
        later = going_on.where(goes_on, 0.0)
    return steps[0].earned + later


def _features(step: Step) -> Tensor:
    """A quadratic `(B, W, F)` in the roots of the promise and of the regret, or else of the gain; and the charge."""
    second = step.expected + step.charge if step.regret is None else step.regret
    parts = torch.stack([step.promise, second, step.charge], 2).double().clamp_min(0).sqrt() * step.alive[..., None]
    a, b, charge = (parts / parts.mean(1, keepdim=True).clamp_min(1e-150)).unbind(2)
    return torch.stack([torch.ones_like(a), a, b, a * a, b * b, a * b, charge], 2)


def _fitted(values: Tensor, features: Tensor, mask: Tensor) -> Tensor:
    """The least squares fit `(B, W)` to the `values (B, W)` in `mask`, for each problem."""
    features = features * mask[..., None]
    ridge = 1e-4 * torch.eye(features.shape[2], dtype=features.dtype, device=features.device)
    moments = features.mT @ values.where(mask, 0.0).double()[..., None]
    return (features @ torch.linalg.solve_ex(features.mT @ features + ridge, moments).result)[..., 0]
