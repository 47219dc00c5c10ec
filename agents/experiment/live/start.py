"""Where a live study starts: its first state, and the predictor that it uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded

from bed_agents.experiment.live.codec import Codec
from bed_agents.experiment.live.course import LiveCourse
from bed_agents.experiment.live.progress import Progress
from bed_envs.adapters.env import BEDEnv
from bed_envs.adapters.registry import predictor_of
from bed_envs.core.constraints import Constraints
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Task, predictor_for
from bed_envs.predictors.learned.untrained import Untrained
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream


def choose_predictor(env: Any, task: Task, agents_predictor: Predictor | None) -> Predictor | None:
    """The env's own predictor; or the agent's, if only a trained head has a posterior; or None for the task's."""
    predictor = predictor_of(env)
    if predictor is None and isinstance(task.predictor, Untrained):
        return predictor_for(task, agents_predictor)
    return predictor


def empty_study(
    codec: Codec, predictor: Predictor | None, known: Mapping[Any, Any], seed: int, episode_seed: int | None
) -> Progress:
    """A study with no rows. It has no simulated result, unless it takes over the episode of `episode_seed`."""
    task, layout, known = codec.task, codec.task.layout, codec.checked_known(known)
    if codec.vocabulary.start:
        state = codec.vocabulary.start(known)
    elif episode_seed is not None:
        state = _reset_state(task, episode_seed)
    elif layout.continuous and not (
        layout.context_dim or layout.covariate_dim
    ):  # drawing a problem might run a user's function
        no_pool = torch.zeros(1, 0, layout.design_dim, dtype=torch.float32)
        state = State.start(no_pool, layout.horizon, result_shape=layout.result_shape)
    else:  # a drawn problem's pool and context, less its initial results
        state = _reset_state(task, seed)
        state = state.but(action_mask=state.action_mask | (state.runs() > 0)).packed(0)
    Constraints.of(task).check_costs(state)
    first = LiveCourse(task, state.padded(layout.n_initial), predictor)
    return Progress(codec, first, first, known)


def seed_of_episode(env: Any, codec: Codec) -> int | None:
    """The seed of the problem that an env shows, if it has been reset and a study's start depends on the problem."""
    inner, task = getattr(env, "unwrapped", None), codec.task
    if not isinstance(inner, BEDEnv) or codec.vocabulary.start:
        return None
    try:
        shown = inner.episodes.simulator.state
    except ResetNeeded:
        return None
    seed = max(inner.np_random_seed, 0)
    if all(map(torch.equal, _problem_data(task, shown), _problem_data(task, _reset_state(task, seed)))):
        return seed
    raise BedError(
        f"{task.env_id} draws a new problem at each reset, and no seed gives the one that this env shows. "
        "To take over an episode, start it with reset(seed=...). For a new study, pass an env that was not reset."
    )


def _reset_state(task: Task, seed: int) -> State:
    """The first state of `env.reset(seed=seed)`."""
    return task.sample(1, stream(int(np.random.default_rng(seed).integers(2**63)), "env")).state


def _problem_data(task: Task, state: State) -> tuple[torch.Tensor, ...]:
    """What tells a problem from another at any step: its pool, its context and its initial designs."""
    return state.candidates, state.context, state.history_x[:, : task.layout.n_initial]
