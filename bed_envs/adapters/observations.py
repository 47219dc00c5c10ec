"""Between `State` and Gymnasium: the spaces, the observation dictionaries and the checks on actions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from bed_envs.core.costs import open_actions
from bed_envs.core.layout import MAX_MAGNITUDE, Layout
from bed_envs.core.state import State
from bed_envs.support.errors import BedError

Observation = dict[str, np.ndarray]
_HISTORY = frozenset(["history_x", "history_y", "history_mask", "history_row", "exact_y"])
_KINDS = {"int8": torch.int8, "float32": torch.float32, "float64": torch.float64}


class ObservationSpace(spaces.Dict):
    """A `Dict` space that carries its task's `Layout`, because SB3 hands a policy nothing but spaces."""

    layout: Layout


def observation_space(layout: Layout) -> ObservationSpace:
    """The space of a task's observations."""

    def numbers(*shape: int) -> spaces.Box:
        return spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, shape, np.float32)

    parts: dict[str, spaces.Space[Any]] = {
        "history_x": numbers(layout.capacity, layout.design_dim),
        "history_y": numbers(layout.capacity, *layout.result_shape),
        "history_mask": spaces.MultiBinary(layout.capacity),
        "steps_left": spaces.Box(0, layout.horizon, (1,), np.float32),
    }
    if not layout.continuous:
        parts["candidates"] = numbers(layout.n_candidates, layout.design_dim)
        parts["action_mask"] = spaces.MultiBinary(layout.n_candidates + layout.can_stop)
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
        parts["context"] = numbers(layout.context_dim)
    space = ObservationSpace(parts)
    space.layout = layout
    return space


def action_space(layout: Layout) -> spaces.Space[Any]:
    """A row of the pool, or a point of [-1, 1]^D; with a price, also stop."""
    if layout.continuous:
        return spaces.Box(-1.0, 1.0, (layout.design_dim + layout.can_stop,), np.float32)
    return spaces.Discrete(layout.n_candidates + layout.can_stop)


def to_observation(state: State, space: ObservationSpace) -> Observation:
    """Fresh arrays with a leading batch axis. Results fill the history from its start, with zeros after them."""
    state = state.keeping_digits() if space.layout.exact_results else state
    mask, capacity = as_array(state.history_mask), space.layout.capacity
    size, width = len(mask), min(mask.shape[1], capacity)
    filled: Any = np.s_[:, :width]
    order = filled
    if np.count_nonzero(mask[:, 1:] > mask[:, :-1]):  # some history has a gap
        order = np.arange(size)[:, None], np.argsort(~mask, axis=1, kind="stable")[filled]
    observation, tensors = {}, vars(state)
    for name, part in space.spaces.items():
        array = mask if name == "history_mask" else as_array(tensors[name])
        if name in _HISTORY:
            observation[name] = whole = np.zeros((size, capacity, *array.shape[2:]), part.dtype)
            whole[filled] = array[order]
        elif name == "action_mask" and space.layout.can_stop:
            observation[name] = whole = np.empty((size, array.shape[1] + 1), part.dtype)
            whole[:, :-1], whole[:, -1] = array, 1
        else:
            observation[name] = (array[:, None] if array.ndim == 1 else array).astype(part.dtype)
    if "history_row" in observation:
        observation["history_row"][:, width:] = -1
    return observation


def to_tensors(state: State, space: ObservationSpace) -> dict[str, Tensor]:
    """What `to_observation` gives, as tensors that never leave the state's device."""
    state = state.keeping_digits() if space.layout.exact_results else state
    masks = open_actions(state, space.layout.can_stop)
    tensors = vars(state.packed(space.layout.capacity)) | {
        "steps_left": state.steps_left[:, None],
        "action_mask": masks,
    }
    return {name: tensors[name].to(_KINDS[str(part.dtype)], copy=True) for name, part in space.spaces.items()}


def as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's values, which may share its memory. Forcing costs four operations, so it is done only at need."""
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
    x, mask = parts["history_x"], parts["history_mask"] > 0
    used = mask.any(0)
    available = parts.get("action_mask", x[:, :0, 0]) > 0
    if action_masks is not None:
        available = available & (torch.as_tensor(action_masks, device=device).reshape(available.shape) > 0)
    candidates = parts.get("candidates", x[:, :0])
    return State(
        history_x=x[:, used],
        history_y=parts["history_y"][:, used],
        history_mask=mask[:, used],
        history_row=parts.get("history_row", torch.full_like(x[..., 0], -1)).long()[:, used],
        candidates=candidates,
        action_mask=available[:, : candidates.shape[1]],  # without stop, which is always open
        context=parts.get("context", x[:, 0, :0]),
        steps_left=parts["steps_left"][:, 0].long(),
        costs=parts.get("costs", x[:, 0, :0]),
        budget_left=parts.get("budget_left", x[:, 0, :0]),
        price=parts.get("price", x[:, 0, :0]),
        exact_y=parts["exact_y"][:, used] if "exact_y" in parts else x[:, 0, :0],
    )


def to_action(actions: Any, layout: Layout, size: int, device: torch.device | str = "cpu", ignored: Any = ()) -> Tensor:
    """Check the actions of `size` problems, and return them as `(B,)` rows or `(B, D)` points, with any stop.

    Those of the problems numbered in `ignored` may be anything.
    """
    array = np.asarray(actions.numpy(force=True) if isinstance(actions, Tensor) else actions)
    if len(ignored) and array.shape[:1] == (size,):
        array = array.copy()
        array[ignored] = 0
    if layout.continuous:
        width = layout.design_dim + layout.can_stop
        if array.dtype.kind not in "iuf" or array.size != size * width or not (abs(array) <= 1 + 1e-6).all():
            stop = " (the last means stop if above 0)" * layout.can_stop
            raise BedError(f"An action must be {width} numbers from -1 to 1{stop}, not {actions!r}.")
        return torch.tensor(array, dtype=torch.float32, device=device).reshape(size, -1).clamp(-1, 1)
    count = layout.n_candidates
    rows = array.ravel().tolist() if array.dtype.kind in "iu" else []
    if len(rows) != size or min(rows) < 0 or max(rows) >= count + layout.can_stop:
        stop = f", or {count} to stop" * layout.can_stop
        raise BedError(f"An action must be one row of the pool, from 0 to {count - 1}{stop}, not {actions!r}.")
    return torch.from_numpy(array.astype(np.int64).reshape(size)).to(device)
