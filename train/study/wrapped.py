"""Scoring a Stable-Baselines3 model that was trained behind wrappers, which the simulator would skip."""

import inspect
import pickle
from copy import deepcopy
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.spaces import flatten_space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

from bed_envs.adapters.belief import space_with_belief
from bed_envs.adapters.observations import Observation, action_space, observation_space
from bed_envs.adapters.wrappers import skipped_wrappers
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError

Model = BaseAlgorithm | BasePolicy
_UNKNOWN_REWARD = np.nan  # so that a wrapper that shows rewards to the model is found out
_HARMLESS = {
    "VecNormalize",
    "ActionMasker",
    "NormalizeReward",
    "TransformReward",
}  # `compare` does the first two's work


def with_its_wrappers(agent: Any, task: Task) -> Any:
    """The agent itself if it can play the task's own observations, and else behind copies of its env's wrappers."""
    if not isinstance(agent, Model):
        return agent
    envs = _env_of(agent)
    if isinstance(agent.observation_space, gym.spaces.Dict) and not _is_closed(envs):
        return agent if set(skipped_wrappers(envs)) <= _HARMLESS else WrappedModel(agent, task)
    return WrappedModel(agent, task)


class WrappedModel:
    """A model with its wrappers, which plays one episode at a time. Any statistics that they keep stay as they are.

    Attributes:
        observation_space: that of the env inside the wrappers.
    """

    def __init__(self, model: Model, task: Task) -> None:
        self.model, trained_on = model, _wrapped_env(model, task)
        self._relay = _Relay(task, trained_on.unwrapped.observation_space)
        self._env = _wrappers_around(trained_on, self._relay)
        self._envs = _vec_wrappers_around(_env_of(model), DummyVecEnv([lambda: self._env]))
        self.observation_space = self._relay.observation_space
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._action: Any = None  # the model's last

    def predict(
        self, observation: Observation, state: Any = None, episode_start: Any = True, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """The action that reaches the env, and the model's recurrent state."""
        self._relay.observation = observation
        shown: Any = self._envs.reset() if np.all(episode_start) else self._envs.step(self._action)[0]
        if any(np.isnan(part).any() for part in (shown.values() if isinstance(shown, dict) else [shown])):
            raise BedError("A wrapper shows the model its rewards, which a test problem doesn't give. Leave it out.")
        masks = {"action_masks": np.stack(self._envs.env_method("action_masks"))} if self._takes_masks else {}
        self._action, state = self.model.predict(shown, state, np.atleast_1d(episode_start), deterministic, **masks)
        action, layer = self._action[0], self._env
        while isinstance(layer, gym.Wrapper):
            action = layer.action(action) if isinstance(layer, gym.ActionWrapper) else action
            layer = layer.env
        return action, state


class _Relay(gym.Env[Any, Any]):
    """Stands inside the wrappers in place of an env, and gives them the simulator's observation."""

    observation: Observation

    def __init__(self, task: Task, space: gym.Space[Any]) -> None:
        self.task, self.observation_space, self.action_space = task, space, action_space(task.layout)

    def reset(self, **_: Any) -> tuple[Observation, dict[str, Any]]:
        return self.observation, {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        return self.observation, _UNKNOWN_REWARD, False, False, {}

    def action_masks(self) -> np.ndarray:
        return self.observation["action_mask"] > 0


def _env_of(model: Model) -> VecEnv | None:
    return model.get_env() if isinstance(model, BaseAlgorithm) else None


def _is_closed(envs: VecEnv | None) -> bool:
    return envs is not None and isinstance(envs.unwrapped, SubprocVecEnv) and envs.unwrapped.closed


def _wrapped_env(model: Model, task: Task) -> Any:
    """One env inside the model's vector env, with its Gymnasium wrappers; or the batched env, which has none."""
    envs: Any = _env_of(model)
    if envs is None or _is_closed(envs):
        return _env_with_space(task, (model if envs is None else envs.unwrapped).observation_space)
    envs = envs.unwrapped
    if not isinstance(envs, SubprocVecEnv):
        return envs.envs[0] if isinstance(envs, DummyVecEnv) else envs
    try:
        envs.env_is_wrapped(_PickledWhenAsked, 0)  # type: ignore[arg-type]
        return pickle.loads(envs.get_attr("pickled_with_wrappers", 0)[0])
    except EOFError as error:
        raise BedError("This model's wrappers can't be pickled, to leave their process. Use a DummyVecEnv.") from error


class _PicklesItsInstances(type):
    def __instancecheck__(cls, env: Any) -> bool:
        env.pickled_with_wrappers = cloudpickle.dumps(_wrappers_around(env, env.unwrapped))
        return True


class _PickledWhenAsked(metaclass=_PicklesItsInstances):
    """Makes a worker pickle its outermost wrapper. Its own pickler refuses lambdas, and it runs only `isinstance`."""


def _env_with_space(task: Task, shown: gym.Space[Any]) -> gym.Env[Any, Any]:
    """A stand-in for an env that is gone. Its space tells whether it had the belief, and whether it was flattened."""
    for space in (observation_space(task.layout), space_with_belief(task)):
        if shown == space:
            return _Relay(task, space)
        if shown == flatten_space(space):
            return gym.wrappers.FlattenObservation(_Relay(task, space))
    raise BedError("This model was trained behind wrappers, and its env is gone. Return it with that env, unclosed.")


def _wrappers_around(env: Any, inner: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Copies of the Gymnasium wrappers of `env`, around `inner`."""
    if not isinstance(env, gym.Wrapper):
        return inner
    inner = _wrappers_around(env.env, inner)
    if isinstance(env, Monitor | gym.wrappers.PassiveEnvChecker):
        return inner
    wrapper: Any = deepcopy(env, {id(env.env): inner})
    if hasattr(wrapper, "update_running_mean"):
        wrapper.update_running_mean = False
    return wrapper


def _vec_wrappers_around(envs: VecEnv | None, inner: VecEnv) -> VecEnv:
    """Copies of the vector wrappers of `envs`, around `inner`, which is one env."""
    if not isinstance(envs, VecEnvWrapper):
        return inner
    inner = _vec_wrappers_around(envs.venv, inner)
    if isinstance(envs, VecMonitor | VecCheckNan):
        return inner
    if isinstance(envs, VecFrameStack):
        return VecFrameStack(inner, envs.stacked_obs.n_stack, _channels_order(envs.stacked_obs))
    if isinstance(envs, VecNormalize):
        normalizer = deepcopy(envs)  # which leaves its env behind
        normalizer.set_venv(inner)
        normalizer.training = False
        return normalizer
    wrapper = object.__new__(type(envs))
    vars(wrapper).update(vars(envs), venv=inner, num_envs=1)
    return wrapper


def _channels_order(stacked: Any) -> Any:
    """The `channels_order` that made SB3's `StackedObservations`."""
    if isinstance(stacked.observation_space, gym.spaces.Dict):
        return {name: _channels_order(part) for name, part in stacked.sub_stacked_observations.items()}
    return "first" if stacked.channels_first else "last"
