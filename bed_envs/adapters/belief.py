"""`belief=True`: the posterior's mean and standard deviation, as two more parts of the observation."""

from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from bed_envs.adapters.observations import ObservationSpace, observation_space, to_state
from bed_envs.core.limits import MAX_MAGNITUDE
from bed_envs.core.task import Brief

MEAN, STD = "belief_mean", "belief_std"


def space_with_belief(task: Brief) -> ObservationSpace:
    """The space of a task's observations under `belief=True`. Nothing is simulated to find its size."""
    plain = observation_space(task.layout)
    blank = to_state({name: np.zeros(part.shape or (), part.dtype) for name, part in plain.items()})
    shape = (task.utility.summary_size(blank),)
    belief = {
        MEAN: spaces.Box(-MAX_MAGNITUDE, MAX_MAGNITUDE, shape, np.float32),
        STD: spaces.Box(0, MAX_MAGNITUDE, shape, np.float32),
    }
    space = ObservationSpace(plain.spaces | belief)
    space.layout = task.layout
    return space


def belief_parts(mean: Tensor, var: Tensor) -> dict[str, Tensor]:
    """The parts of a batch's observations for a utility's `summary`, as new tensors `(B, Q)`."""
    return {
        MEAN: mean.float().clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE),
        STD: var.clamp_min(0).sqrt().float().clamp_max(MAX_MAGNITUDE),
    }


def shows_belief(holder: Any) -> bool:
    """Whether the observations of an env, of a vector env or of a trained model hold the belief."""
    space = getattr(holder, "observation_space", None)
    return isinstance(space, spaces.Dict) and MEAN in space.spaces
