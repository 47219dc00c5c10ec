"""Batched gradient ascent inside the action box."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_envs.support.errors import BedError


def ascend(objective: Callable[[Tensor], Tensor], starts: Tensor, steps: int, rate: float) -> tuple[Tensor, Tensor]:
    """Maximise `objective: (B, R, ...) -> (B, R)` from R starts for each problem, within [-1, 1].

    Projected Adam treats every coordinate alone, so one problem's answer doesn't depend on the rest of its batch.
    Returns each problem's best point seen `(B, ...)` and its value `(B,)`.
    """
    x = starts.detach().clone().requires_grad_()
    best, best_value = starts.detach().clone(), starts.new_full(starts.shape[:2], -torch.inf)
    optimiser = torch.optim.Adam([x], betas=(0.7, 0.9), eps=1e-12, maximize=True)
    for step in range(steps + 1):
        with torch.enable_grad():
            value = objective(x)
            (gradient,) = torch.autograd.grad(value.sum(), x)
        better = value.detach() > best_value
        best[better], best_value[better] = x.detach()[better], value.detach().to(x.dtype)[better]
        x.grad = gradient.nan_to_num(0.0, 0.0, 0.0)
        optimiser.param_groups[0]["lr"] = rate * 0.03 ** (step / max(steps, 1))
        optimiser.step()
        x.data.clamp_(-1, 1)
    value, start = best_value.max(1)
    if not value.isfinite().all():
        raise BedError("The acquisition function was not finite at any start, so no design was chosen.")
    return best[torch.arange(len(best), device=best.device), start], value
