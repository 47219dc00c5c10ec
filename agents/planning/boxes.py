"""Searching a box of designs: starting points, local perturbations, and points that the task's rule allows."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_agents.planning.ascent import ascend
from bed_envs.core.batch import take
from bed_envs.core.box_points import points_to_try
from bed_envs.core.constraints import Constraints
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.seeding import normal, sobol, uniform

_RAW_POINTS = 512  # BoTorch's `raw_samples`
_RESTARTS = 4  # and its `num_restarts`
_ASCENT_STEPS, _ASCENT_RATE = 25, 0.05
_INCUMBENTS, _POINTS_PER_INCUMBENT = 4, 32  # the best results so far, and the raw points around each


def raw_points(state: State) -> Tensor:
    """Starting points `(B, P, D)`: a Sobol set that changes each step, and a cloud around each of the best results."""
    n_problems, n_results, dim = state.history_x.shape
    points = (2 * sobol(_RAW_POINTS, dim, seed=n_results) - 1).to(state.context.device)
    spread_out = points.expand(n_problems, -1, -1)
    if not n_results or state.history_y.dim() > 2:
        return spread_out
    results = state.history_y.masked_fill(~state.history_mask, -torch.inf)
    incumbents = take(state.history_x, results.topk(min(n_results, _INCUMBENTS)).indices)
    scales = torch.logspace(-2, -0.5, _POINTS_PER_INCUMBENT, device=points.device)
    clouds = incumbents[:, :, None] + points[:_POINTS_PER_INCUMBENT] * scales[:, None]
    return torch.cat([spread_out, clouds.flatten(1, 2).clamp(-1, 1)], 1)


def maximise(acquisition: Callable[[Tensor], Tensor], state: State) -> Tensor:
    """The point `(B, D)` that maximises `acquisition: (B, P, D) -> (B, P)`, by ascent from the best raw points."""
    points = raw_points(state)
    starts = take(points, acquisition(points).topk(_RESTARTS).indices)
    best, _ = ascend(acquisition, starts, _ASCENT_STEPS, _ASCENT_RATE)
    return best.float()


def perturbed_points(centres: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`count` random points near each of `centres (B, R, D)`, at scales from 0.001 to 0.3, and its nearest corner."""
    _, n_centres, dim = centres.shape
    scales = 10 ** uniform(rng, n_centres, count, 1, low=-3, high=-0.5)
    moves = scales * normal(rng, n_centres, count, dim)
    nearby = (centres[:, :, None] + moves.to(centres.device)).flatten(1, 2).clamp(-1, 1)
    return torch.cat([nearby, centres.sign()], 1)


def allowed_points(task: Brief, state: State) -> tuple[Tensor, Tensor]:
    """The `points_to_try (B, P, D)` with the allowed ones first, and whether each is allowed `(B, P)`."""
    points = points_to_try(state)
    allowed, order = task.permits(state, points).sort(dim=1, descending=True, stable=True)
    return take(points, order), allowed


def with_allowed_points(task: Brief, state: State, points: Tensor) -> Tensor:
    """`points (B, P, D)`, followed by allowed points if the task's rule forbids any of them.

    The forbidden points stay, since the rule may allow them later in a plan.
    """
    is_allowed = task.permits(state, points)
    if is_allowed.all():
        return points
    substitutes, _ = allowed_points(task, state)
    positions = ((~is_allowed).cumsum(1) - 1).clamp(0, substitutes.shape[1] - 1)
    return torch.cat([points, take(substitutes, positions).to(points)], 1)


def nearest_affordable(task: Brief, state: State, points: Tensor) -> Tensor:
    """`points (B, D)`, each moved to the nearest open point that is found, if the budget doesn't cover it."""
    constraints = Constraints.of(task)
    is_open = constraints.is_open(state, points[:, None])
    if is_open.all():
        return points
    substitutes = points_to_try(state)
    if isinstance(task, Mechanistic):
        substitutes = torch.cat([substitutes, task.cheapest_design.to(points).expand(len(state), 1, -1)], 1)
    return points.where(is_open, _nearest(points, substitutes, constraints.is_open(state, substitutes)))


def nearest_allowed(task: Brief, state: State, points: Tensor) -> Tensor:
    """`points (B, D)`, each moved to an allowed point near it if the task's rule forbids it."""
    is_allowed = task.permits(state, points[:, None])
    if is_allowed.all():
        return points
    return points.where(is_allowed, _nearest(points, *allowed_points(task, state)))


def _nearest(points: Tensor, substitutes: Tensor, can_substitute: Tensor) -> Tensor:
    """For each of `points (B, D)`, the nearest of the `substitutes (B, P, D)` that `can_substitute (B, P)`."""
    distances = (substitutes - points[:, None]).norm(dim=2).masked_fill(~can_substitute, torch.inf)
    return take(substitutes, distances.argmin(1, keepdim=True))[:, 0]
