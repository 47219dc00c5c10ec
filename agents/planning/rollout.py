"""What a first design is worth when more follow: by following a base rule in sampled worlds, or over the whole tree."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.planning.paths import Paths
from bed_envs.core.futures import at
from bed_envs.support.seeding import sobol

Rule = Callable[[Paths, Tensor, Tensor], Tensor]  # paths, and their gains and promise (B, W, P), to picks (B, W)


class Step(NamedTuple):
    """One step of W paths, `(B, W)` each."""

    alive: Tensor  # the path could take it
    earned: Tensor  # the gain less the charges, by the least noisy measure that has the right mean
    expected: Tensor  # that mean, as it was known before the result
    charge: Tensor
    promise: Tensor  # of the design that was run
    regret: Tensor | None  # before the step, if the posterior is steady


def rollout(paths: Paths, rule: Rule, depth: int, worlds: int) -> list[Step]:
    """Follow `rule` for up to `depth` steps, never stopping. The n-th run of a design has the same noise in a world.

    The paths are copies of `worlds` sampled worlds. A steady posterior earns the fall in its regret, and any other the
    expected gain of each step. Both have the mean of the world's payoff, and far less noise.
    """
    designs = paths.runs.shape[2]
    levels = _levels(worlds, designs * depth, paths.runs.device).repeat(paths.runs.shape[1] // worlds, 1)
    levels, alive = levels.expand(len(paths.runs), -1, -1), paths.open.any(2)
    steps: list[Step] = []
    value = paths.futures.value() if paths.futures.steady else None
    while len(steps) < depth and (not steps or alive.any()):
        gains, promise = paths.futures.gains(), paths.futures.promise()
        picks = rule(paths, gains, promise)
        charge, gain = paths.of_picks(paths.charges, picks), at(gains, picks)
        noise = at(levels, at(paths.runs, picks) * designs + picks)
        paths = paths.after(picks, paths.futures.draw(picks, noise))
        earned = expected = gain - charge
        regret = None
        if value is not None:
            regret, value = -value, paths.futures.value()
            earned = value + regret - charge
        steps.append(Step(alive, earned, expected, charge, at(promise, picks), regret))
        alive = alive & paths.open.any(2)
    return steps


def base_picks(paths: Paths, gains: Tensor, promise: Tensor, reserve: Tensor, depth: int) -> Tensor:
    """Learn what decision is best, until only a `reserve (B, W)` of myopic steps would be left. Then take those.

    Learning takes the most promise for the cost. It also stands in for a myopic step that would gain nothing.
    """
    layout, is_open = paths.task.layout, paths.open
    net, myopic = (gains - paths.charges.to(gains)).masked_fill(~is_open, -torch.inf).max(2)
    rate = promise
    if layout.has_harm or (layout.has_costs and (layout.can_stop or layout.budget is not None)):
        outlay = paths.charges if layout.has_harm and layout.budget is None else paths.costs
        rate = promise / (outlay + 1e-3 * outlay.mean(2, keepdim=True)).clamp_min(1e-30).to(promise)
    rate = rate.masked_fill(~is_open, -1.0)
    learning, has_time = rate.max(2).indices, paths.steps_left.clamp_max(depth - paths.taken) > reserve
    fallback = myopic if layout.has_harm and not layout.can_stop else myopic.where(net > 0, learning)
    if layout.budget is not None:
        spare = paths.budget_left * (1 + 1e-6) - reserve * paths.of_picks(paths.costs, myopic)
        best, learning = rate.masked_fill(paths.costs > spare[..., None], -1.0).max(2)
        has_time = has_time & (best > 0)
    return learning.where(has_time, fallback)


def optimal_worths(paths: Paths, depth: int) -> Tensor:
    """The net gain `(B, W, P)` of each design when optimal play follows, over the whole tree of `depth` steps."""
    net = paths.futures.gains() - paths.charges
    if depth == 1:
        return net
    after, chances = paths.after_each()
    later = optimal_worths(after, depth - 1).masked_fill(~after.open, -torch.inf).amax(2)
    later = later.clamp_min(0) if paths.task.layout.can_stop else later.nan_to_num(neginf=0.0)
    return net + (chances * later.view_as(chances)).sum(3)


@lru_cache(maxsize=16)
def _levels(worlds: int, count: int, device: torch.device) -> Tensor:
    """Uniform levels `(worlds, count)`: quasi-random, in columns that start again after the first thousand."""
    points = sobol(worlds, min(count, 1000)).to(device)
    turns = torch.arange(count, device=device)
    return ((points[:, turns % 1000] + 0.618034 * (turns // 1000)) % 1).clamp(1e-9, 1 - 1e-9)
