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
    fits = _regressions(steps) if can_stop else []
    for place in range(len(steps) - 1, 0, -1):
        step = steps[place]
        going_on, goes_on = step.earned + later, step.alive
        if can_stop:
            future = _fitted((going_on - step.expected).where(step.alive, 0.0), *fits[place])
            goes_on = goes_on & (step.expected + future.clamp_min(0) > 0)
        later = going_on.where(goes_on, 0.0)
    return steps[0].earned + later


def _regressions(steps: list[Step]) -> list[tuple[Tensor, Tensor]]:
    """For each step, the features `(B, F, W)` and the inverse `(B, F, F)` of their ridged Gram matrix.

    They are a quadratic in the roots of the promise and of the regret, or else of the gain; and the charge. All are 0
    on a path that has ended.
    """
    alive = torch.stack([step.alive for step in steps]).double()

    def root(values: list[Tensor]) -> Tensor:
        roots = torch.stack(values).clamp_min(0).sqrt().double().mul_(alive)
        return roots.div_(roots.mean(2, keepdim=True).clamp_min(1e-150))

    promise, charge = root([step.promise for step in steps]), root([step.charge for step in steps])
    stake = root([step.expected + step.charge if step.regret is None else step.regret for step in steps])
    features = torch.stack([alive, promise, stake, promise.square(), stake.square(), promise * stake, charge], 2)
    ridge = 1e-4 * torch.eye(features.shape[2], dtype=features.dtype, device=features.device)
    return list(zip(features, torch.linalg.inv_ex(features @ features.mT + ridge).inverse, strict=True))


def _fitted(values: Tensor, features: Tensor, inverse: Tensor) -> Tensor:
    """The least squares fit `(B, W)` to `values (B, W)`, for each problem."""
    return (values.double()[:, None] @ features.mT @ inverse @ features)[:, 0]
