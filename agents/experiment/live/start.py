"""The state in which a live study starts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded

from bed_agents.experiment.live.translator import Translator
from bed_envs.adapters.env import BEDEnv
from bed_envs.core.costs import check_costs
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream


def first_state(translator: Translator, known: Mapping[Any, Any], seed: int, replayed: int | None) -> State:
    """A state with no simulated result, unless it is that of the episode which was reset with the seed `replayed`."""
    task, layout = translator.task, translator.task.layout
    if translator.words.start:
        state = translator.words.start(known)
    elif replayed is not None:
        state = _drawn(task, replayed)
    elif layout.continuous and not layout.context_dim:  # drawing a problem might run a user's function
        no_pool = torch.zeros(1, 0, layout.design_dim, dtype=torch.float32)
        state = State.start(no_pool, layout.horizon, result_shape=layout.result_shape)
    else:
        state = _drawn(task, seed)
        state = state.but(action_mask=state.action_mask | (state.runs() > 0)).packed(0)
    check_costs(task, state)
    return state.padded(layout.n_initial)


def seed_of_episode(env: Any, translator: Translator) -> int | None:
    """The seed of the problem that an env shows, if it has been reset and a study's start depends on the problem."""
    inner, task = getattr(env, "unwrapped", None), translator.task
    if not isinstance(inner, BEDEnv) or translator.words.start:
        return None
    try:
        shown = inner.episodes.simulator.state
    except ResetNeeded:
        return None
    seed = max(inner.np_random_seed, 0)
    if all(map(torch.equal, _givens(task, shown), _givens(task, _drawn(task, seed)))):
        return seed
    raise BedError(
        f"{task.env_id} draws a new problem at each reset, and no seed gives the one that this env shows. "
        "To take over an episode, start it with reset(seed=...). For a new study, pass an env that was not reset."
    )


def _drawn(task: Task, seed: int) -> State:
    """The first state of `env.reset(seed=seed)`."""
    return task.sample(1, stream(int(np.random.default_rng(seed).integers(2**63)), "env")).state


def _givens(task: Task, state: State) -> tuple[torch.Tensor, ...]:
    return state.candidates, state.context, state.history_x[:, : task.layout.n_initial]
