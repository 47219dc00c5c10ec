"""Late results in a simulated episode: with `delay=d`, a design waits in a queue of d slots, which moves one a step.

A result is drawn only when it arrives, so a state holds nothing hidden. Results arrive in the order of their designs,
so each is the one that the same design would have given with no delay.
"""

from copy import copy
from dataclasses import replace
from functools import partial

from torch import Tensor

from bed_envs.core.layout import Layout
from bed_envs.core.observing import Observe, run_points, run_rows
from bed_envs.core.state import State, Truth
from bed_envs.core.task import Task


def observer(task: Task) -> Observe:
    """What running a design does at once: it gives its result or, with a delay, a blank in its place."""
    return partial(_observe_blank, task.layout) if task.layout.delay else task.observe


def without_delay(task: Task) -> Task:
    """A copy of the task whose results come at once."""
    prompt = copy(task)
    prompt.layout = replace(task.layout, delay=0)
    return prompt


def with_oldest_result(task: Task, state: State, truth: Truth) -> State:
    """The state with one pending slot fewer: the oldest has joined the history, with its result."""
    observed = _with_result(task, state, truth, 0, state.pending_mask[:, 0])
    return observed.with_pending_slots(state.pending_mask.shape[1] - 1)


def with_all_results(task: Task, state: State, truth: Truth, episodes: Tensor) -> State:
    """The state in which the `episodes (B,)` have the results of all their pending designs."""
    arrives = state.pending_mask & episodes[:, None]
    for slot in arrives.any(0).nonzero()[:, 0].tolist():
        state = _with_result(task, state, truth, slot, arrives[:, slot])
    return state.but(
        pending_x=state.pending_x.masked_fill(arrives[..., None], 0.0),
        pending_row=state.pending_row.masked_fill(arrives, -1),
        pending_mask=state.pending_mask & ~arrives,
    )


def _observe_blank(layout: Layout, state: State, truth: Truth, action: Tensor) -> State:
    if action.dim() == 1:  # a box is trained on as a pool of sampled points
        return state.with_row_results(action[:, None], state.blank_results(1), layout.repeats)
    return layout.actions.record(state, action[:, None], state.blank_results(1))


def _with_result(task: Task, state: State, truth: Truth, slot: int, arrives: Tensor) -> State:
    """The state with one more slot of history: the result of a pending `slot`, where it `arrives (B,)`."""
    design, covariates = state.pending_x[:, slot].tensor_split([state.design_dim], 1)
    then = state.with_subject(covariates.where(arrives[:, None], state.covariates))
    if not state.candidates.shape[1]:
        return run_points(task.observe, then, truth, design, arrives).with_subject(state.covariates)
    row = state.pending_row[:, slot, None].clamp_min(0)
    reopened = then.but(action_mask=state.action_mask.scatter(1, row, True))
    observed = run_rows(task.observe, reopened, truth, row[:, 0], arrives)
    action_mask = observed.action_mask.scatter(1, row, state.action_mask.gather(1, row))
    return observed.but(action_mask=action_mask).with_subject(state.covariates)
