"""Where to look in a box: points to start from, points around the best, and points that the task allows."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_agents.planning.ascent import ascend
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.support.seeding import normal, sobol, stream, uniform

RAW_POINTS, STARTS, STEPS = 512, 4, 25


def raw_points(state: State) -> Tensor:
    """Points `(B, P, D)` to start from: a Sobol set that changes each step, and a cloud around the best results."""
    size, count, dim = state.history_x.shape
    points = (2 * sobol(RAW_POINTS, dim, seed=count) - 1).to(state.context.device)
    if not count or state.history_y.dim() > 2:
        return points.expand(size, -1, -1)
    results = state.history_y.masked_fill(~state.history_mask, -torch.inf)
    best = take(state.history_x, results.topk(min(count, 4)).indices)
    cloud = points[:32] * torch.logspace(-2, -0.5, 32, device=points.device)[:, None]
    return torch.cat([points.expand(size, -1, -1), (best[:, :, None] + cloud).flatten(1, 2).clamp(-1, 1)], 1)


def maximise(rule: Callable[[Tensor], Tensor], state: State) -> Tensor:
    """The point `(B, D)` that maximises `rule: (B, P, D) -> (B, P)`, by gradient ascent from the best raw points."""
    points = raw_points(state)
    return ascend(rule, take(points, rule(points).topk(STARTS).indices), STEPS, 0.05)[0].float()


def around(parents: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`count` points near each of `parents (B, R, D)`, at any scale from 0.001 to 0.3, and its corner of the box."""
    _, rows, dim = parents.shape
    steps = 10 ** uniform(rng, rows, count, 1, low=-3, high=-0.5) * normal(rng, rows, count, dim)
    nearby = (parents[:, :, None] + steps.to(parents.device)).flatten(1, 2).clamp(-1, 1)
    return torch.cat([nearby, parents.sign()], 1)


def allowed_points(task: Brief, state: State) -> tuple[Tensor, Tensor]:
    """Points `(B, P, D)`, the allowed ones first, and which those are `(B, P)`.

    A rule often allows only a face of the box or a short move, so both are tried.
    """
    size, _, dim = state.history_x.shape
    spread = (2.4 * sobol(2 * RAW_POINTS, dim).float() - 1.2).clamp(-1, 1).to(state.context.device)
    marks = torch.tensor([[-1.0], [0.0], [1.0]], device=spread.device).expand(size, -1, dim)
    known = torch.cat([marks[:, :1], state.history_x], 1)
    slots = torch.arange(1, known.shape[1], device=spread.device) * state.history_mask
    last = take(known, torch.nn.functional.pad(slots, (1, 0)).amax(1, keepdim=True))
    points = torch.cat([last, spread.expand(size, -1, -1), marks, around(last, 256, stream(0, "allowed"))], 1)
    allowed, order = task.allowed(state, points).sort(dim=1, descending=True, stable=True)
    return take(points, order), allowed


def made_allowed(task: Brief, state: State, points: Tensor) -> Tensor:
    """`points (B, P, D)`, and an allowed point for each that the task's rule forbids now but may allow later."""
    if not task.layout.restricted or (fine := task.allowed(state, points)).all():
        return points
    others, _ = allowed_points(task, state)
    places = ((~fine).cumsum(1) - 1).clamp(0, others.shape[1] - 1)
    return torch.cat([points, take(others, places).to(points)], 1)


def nearest_allowed(task: Brief, state: State, points: Tensor) -> Tensor:
    """`points (B, D)`, each moved to an allowed point near it if the task's rule forbids it."""
    if not task.layout.restricted or (fine := task.allowed(state, points[:, None])).all():
        return points
    others, allowed = allowed_points(task, state)
    distance = (others - points[:, None]).norm(dim=2).masked_fill(~allowed, torch.inf)
    return points.where(fine, take(others, distance.argmin(1, keepdim=True))[:, 0])
