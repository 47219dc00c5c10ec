"""What a network may be told of each design by the task's own posterior. It means the same on every task."""

from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.planning.foresight import QUICK, Foresight
from bed_envs.core.futures import in_turn
from bed_envs.core.state import State
from bed_envs.core.task import Brief

_SCREENED = 3  # rows that are valued, for each that is kept


class Hints(NamedTuple):
    """P rows of a pool, `(B, P)` each. Where fewer are open, the last ones are not: read the state's mask."""

    rows: Tensor
    gain: Tensor  # the expected Decision Utility Gain
    promise: Tensor  # what the result tells about which decision is best, at least 0 and in no fixed unit
    mean: Tensor  # of the result, or of its first number
    spread: Tensor  # its deviation


@torch.no_grad()
def hints(task: Brief, state: State, count: int | None = None) -> Hints:
    """For every row in order, or for the `count` best by gain, by promise and by promise for the cost, in turn."""
    foresight, rows = Foresight(task), state.action_mask.shape[1]
    menu = foresight.menu(state, 4, rows if count is None else _SCREENED * count)
    futures = foresight.futures(state, menu, QUICK)
    parts = [menu.rows, futures.gains()[:, 0].float(), futures.promise()[:, 0].float()]
    picks = torch.arange(menu.rows.shape[1], device=menu.rows.device).expand_as(menu.rows)
    if count is not None and rows > count:
        costs = state.costs.gather(1, menu.rows).clamp_min(1e-30) if state.costs.shape[1] else 1.0
        closed = ~state.action_mask.gather(1, menu.rows)
        picks = in_turn([order.masked_fill(closed, -torch.inf) for order in (*parts[1:], parts[2] / costs)], count)
    mean, spread = futures.moments()
    return Hints(*(part.gather(1, picks) for part in (*parts, mean.float(), spread.float())))
