"""Expected improvement in closed form, and the form of it that does best on real tables."""

import math

import torch
from torch import Tensor

from bed_envs.core.state import State
from bed_envs.predictors.table.model import TablePosterior

# Chosen on the tuning tables of docs/tables.md. The margin is in standard deviations of the results.
_EXPLORATION, _MARGIN = 0.7, 0.25


def log_expected_improvement(gap: Tensor, sd: Tensor) -> Tensor:
    """log E[max(gap + sd Z, 0)] for a standard normal Z. It still ranks designs where the expectation underflows."""
    z = (gap.double() / sd.double().clamp_min(1e-150)).clamp(-1e4, 1e12)
    tail = z.abs()
    # h(z) = pdf(z) + z cdf(z) = max(z, 0) + h(-|z|), and erfcx gives h(-|z|) / pdf(z) without cancellation.
    ratio = (1 - tail * math.sqrt(math.pi / 2) * torch.special.erfcx(tail / math.sqrt(2))).clamp_min(1e-300)
    log_tail = ratio.log() - 0.5 * tail.square() - 0.5 * math.log(2 * math.pi)
    log_h = torch.where(z > 0, (tail + log_tail.exp()).clamp_min(1e-300).log(), log_tail)
    return (log_h + sd.double().clamp_min(1e-150).log()).to(gap.dtype)


def incumbent(posterior: TablePosterior, state: State, k: int) -> Tensor:
    """The result `(B, 1)` that a new one must beat to enter the top k, in the posterior's units."""
    return posterior.warp(state.kth_best(k))


def log_table_improvement(posterior: TablePosterior, designs: Tensor, to_beat: Tensor) -> Tensor:
    """The log expected improvement `(B, P)` of `designs (B, P, D)` on `to_beat (B, 1)`, by a small margin."""
    forecast = posterior.forecast(designs)
    gap = forecast.centre - to_beat - _MARGIN * posterior.scale
    return log_expected_improvement(gap, _EXPLORATION * forecast.deviation)
