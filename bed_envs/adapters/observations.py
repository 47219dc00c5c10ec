"""Between `State` and Gymnasium: the spaces, the observation dictionaries and the checks on actions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from bed_envs.core.layout import Layout
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.state import State
from bed_envs.support.errors import BedError

Observation = dict[str, np.ndarray]
_HISTORY = frozenset(["history_x", "history_y", "history_mask", "history_row", "exact_y"])
_TORCH_TYPES = {"int8": torch.int8, "float32": torch.float32, "float64": torch.float64}
_BOX_SLACK = 1e-6  # by which an action may lie outside its box


class ObservationSpace(spaces.Dict):
    """A `Dict` space that carries its task's `Layout`, because SB3 hands a policy nothing but spaces."""

    layout: Layout


def observation_space(layout: Layout) -> ObservationSpace:
    """The Gymnasium space of a task's observations. docs/environments.md lists its parts."""

    def unbounded(*shape: int) -> spaces.Box:
        return spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, shape, np.float32)

    parts: dict[str, spaces.Space[Any]] = {
        "history_x": unbounded(layout.capacity, layout.n_columns),
        "history_y": unbounded(layout.capacity, *layout.result_shape),
        "history_mask": spaces.MultiBinary(layout.capacity),
        "steps_left": spaces.Box(0, layout.horizon, (1,), np.float32),
    }
    if not layout.continuous:
        parts["candidates"] = unbounded(layout.n_candidates, layout.n_columns)
        parts["action_mask"] = spaces.MultiBinary(layout.actions.size)
        if layout.costed:
            parts["costs"] = spaces.Box(0, MAX_MAGNITUDE, (layout.n_candidates,), np.float32)
        if layout.ranks or layout.by_row or layout.repeats or layout.costed or layout.restricted:
            parts["history_row"] = spaces.Box(-1, layout.n_candidates, (layout.capacity,), np.float32)
    if layout.costed:
        parts["budget_left"] = spaces.Box(0, MAX_MAGNITUDE, (1,), np.float32)
    if layout.exact_results:
        shape = layout.capacity, math.prod(layout.result_shape)
        parts["exact_y"] = spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, shape, np.float64)
    if layout.price_range:
        parts["price"] = spaces.Box(0, layout.price_range[1], (1,), np.float32)
    if layout.context_dim:
        parts["context"] = unbounded(layout.context_dim)
    if layout.covariate_dim:
        parts["covariates"] = unbounded(layout.covariate_dim)
    if layout.delay:
        parts["pending_x"] = unbounded(layout.delay, layout.n_columns)
        parts["pending_mask"] = spaces.MultiBinary(layout.delay)
    if layout.delay and not layout.continuous:
        parts["pending_row"] = spaces.Box(-1, layout.n_candidates, (layout.delay,), np.float32)
    space = ObservationSpace(parts)
    space.layout = layout
    return space


def action_space(layout: Layout) -> spaces.Space[Any]:
    """The Gymnasium space of actions: a row of the pool, or a point of [-1, 1]^D; with a price, also stop."""
    if layout.continuous:
        return spaces.Box(-1.0, 1.0, (layout.actions.size,), np.float32)
    return spaces.Discrete(layout.actions.size)


def to_observation(state: State, space: ObservationSpace) -> Observation:
    """The observations of a batch, in new arrays. Results fill the history from its start, with zeros after them."""
    state = state.keeping_digits() if space.layout.exact_results else state
    state = state.with_pending_slots(space.layout.delay)
    has_result, capacity = as_array(state.history_mask), space.layout.capacity
    size, n_slots = len(has_result), min(has_result.shape[1], capacity)
    filled: Any = np.s_[:, :n_slots]
    results_first = filled
    is_full = np.count_nonzero(has_result) == has_result.size
    if not is_full and np.count_nonzero(has_result[:, 1:] > has_result[:, :-1]):  # some history has a gap
        results_first = np.arange(size)[:, None], np.argsort(~has_result, axis=1, kind="stable")[filled]

    observation, fields = {}, vars(state)
    for name, part in space.spaces.items():
        values = has_result if name == "history_mask" else as_array(fields[name])
        if name in _HISTORY:
            array = np.zeros((size, capacity, *values.shape[2:]), part.dtype)
            array[filled] = values[results_first]
        elif name == "action_mask" and space.layout.can_stop:
            array = np.empty((size, values.shape[1] + 1), part.dtype)
            array[:, :-1], array[:, -1] = values, 1
        else:
            array = (values[:, None] if values.ndim == 1 else values).astype(part.dtype)
        observation[name] = array
    if "history_row" in observation:
        observation["history_row"][:, n_slots:] = -1
    return observation


def to_tensors(state: State, space: ObservationSpace) -> dict[str, Tensor]:
    """The observations of a batch, as new tensors that never leave the state's device."""
    state = state.keeping_digits() if space.layout.exact_results else state
    fields = vars(state.packed(space.layout.capacity)).copy()
    fields["steps_left"] = state.steps_left[:, None]
    fields["action_mask"] = space.layout.actions.mask(state)
    return {name: fields[name].to(_TORCH_TYPES[str(part.dtype)], copy=True) for name, part in space.spaces.items()}


def as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's values, which may share its memory. `force` costs four operations, so it is used only at need."""
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)


def is_batched(observation: Mapping[str, Any]) -> bool:
    """Whether an observation has a leading batch axis."""
    if not isinstance(observation, Mapping) or "history_x" not in observation:
        raise BedError("Expected the Dict observation of a bed-envs environment, as in `obs, info = env.reset()`.")
    return np.ndim(observation["history_x"]) == 3


def to_state(observation: Mapping[str, Any], device: torch.device | str = "cpu", action_masks: Any = None) -> State:
    """The state behind one observation or a batch. `action_masks` rules out further rows."""
    batched = is_batched(observation)
    parts = {name: torch.as_tensor(value, device=device) for name, value in observation.items()}
    parts = {name: value.double() if name == "exact_y" else value.float() for name, value in parts.items()}
    if not batched:
        parts = {name: value[None] for name, value in parts.items()}
    history_x, has_result = parts["history_x"], parts["history_mask"] > 0
    used_slots = has_result.any(0)
    absent = history_x[:, 0, :0]  # a field that the task doesn't have is a tensor with no columns
    pending: dict[str, Tensor] = {}
    if "pending_mask" in parts:
        rows = parts.get("pending_row", torch.full_like(parts["pending_mask"], -1)).long()
        pending = {"pending_x": parts["pending_x"], "pending_row": rows, "pending_mask": parts["pending_mask"] > 0}
    candidates = parts.get("candidates", history_x[:, :0])
    is_open = parts.get("action_mask", absent) > 0
    if action_masks is not None:
        is_open = is_open & (torch.as_tensor(action_masks, device=device).reshape(is_open.shape) > 0)
    return State(
        history_x=history_x[:, used_slots],
        history_y=parts["history_y"][:, used_slots],
        history_mask=has_result[:, used_slots],
        history_row=parts.get("history_row", torch.full_like(history_x[..., 0], -1)).long()[:, used_slots],
        candidates=candidates,
        action_mask=is_open[:, : candidates.shape[1]],  # without stop, which is always open
        context=parts.get("context", absent),
        steps_left=parts["steps_left"][:, 0].long(),
        costs=parts.get("costs", absent),
        budget_left=parts.get("budget_left", absent),
        price=parts.get("price", absent),
        exact_y=parts["exact_y"][:, used_slots] if "exact_y" in parts else absent,
        covariates=parts.get("covariates", absent),
        **pending,
    )


def to_action(actions: Any, layout: Layout, size: int, device: torch.device | str = "cpu", ignored: Any = ()) -> Tensor:
    """`checked_actions` as a tensor on `device`."""
    return torch.from_numpy(checked_actions(actions, layout, size, ignored)).to(device)


def checked_actions(actions: Any, layout: Layout, size: int, ignored: Any = ()) -> np.ndarray:
    """The actions of `size` episodes, as rows `(B,)` or points `(B, D)` with any stop. A bad one raises `BedError`.

    Those of the episodes numbered in `ignored` may be anything.
    """
    array = np.asarray(actions.numpy(force=True) if isinstance(actions, Tensor) else actions)
    if len(ignored) and array.shape[:1] == (size,):
        array = array.copy()
        array[ignored] = 0
    if layout.continuous:
        fits = array.dtype.kind in "iuf" and array.size == size * layout.actions.size
        if fits and (largest := np.abs(array, dtype=float).max()) <= 1 + _BOX_SLACK:  # which NaN is not
            points = array.astype(np.float32).reshape(size, -1)
            return points.clip(-1, 1) if largest > 1 else points
    else:
        rows = array.ravel().tolist() if array.dtype.kind in "iu" else []
        if len(rows) == size and min(rows) >= 0 and max(rows) < layout.actions.size:
            return array.astype(np.int64).reshape(size)
    raise BedError(f"An action must be {layout.actions.description}, not {actions!r}.")


def checked_row(action: Any, layout: Layout) -> int:
    """`checked_actions` for one episode of a pool, which makes no array of the usual kinds of action."""
    if type(action) in (int, np.int64) and 0 <= (row := int(action)) < layout.actions.size:
        return row
    return checked_actions(action, layout, 1).item()
