"""Running a design in only some episodes of a batch. The history of each other episode gets a masked slot."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_envs.core.state import State, Truth

Observe = Callable[[State, Truth, Tensor], State]  # as `Task.observe`


def run_rows(observe: Observe, state: State, truth: Truth, rows: Tensor, runs: Tensor) -> State:
    """The state with the results of the pool's `rows (B,)`, where `runs (B,)` holds and the row is open."""
    active = runs.unsqueeze(1)
    observed = observe(state.but(action_mask=state.action_mask & active), truth, rows)
    return observed.but(action_mask=observed.action_mask.where(active, state.action_mask))


def run_points(observe: Observe, state: State, truth: Truth, points: Tensor, runs: Tensor) -> State:
    """The state with the results of the box's `points (B, D)`, where `runs (B,)` holds.

    A user's function may be a real experiment, so only those points are run. A GPU would wait to pick them.
    """
    episodes = runs.nonzero()[:, 0] if points.is_cpu else torch.arange(len(runs), device=points.device)
    results = state.blank_results(1)
    if len(episodes):
        results[episodes] = observe(state[episodes], truth[episodes], points[episodes]).exact_history()[1][:, -1:]
    return state.with_results(state.for_subject(points[:, None]), results, runs.unsqueeze(1))
