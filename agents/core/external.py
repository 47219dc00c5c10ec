"""Agents from outside this library: stock algorithms, and any other object with Stable-Baselines3's `predict`."""

import inspect
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, is_vecenv_wrapped

from bed_agents.core.agent import Agent
from bed_envs.adapters.belief import belief_parts, shows_belief
from bed_envs.adapters.observations import Observation, as_array, observation_space, to_action, to_observation
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.dtypes import in_users_dtype
from bed_envs.support.errors import BedError

_PREDICT_KEYWORDS = ("deterministic", "state", "episode_start")  # what every `predict` of Stable-Baselines3 takes
_TRANSFORMING_WRAPPERS = (gym.ObservationWrapper, gym.ActionWrapper, gym.wrappers.FrameStackObservation)


class ExternalAgent(Agent):
    """An adapter for any object with SB3's `predict`. It sees one episode at a time, as it would through the env.

    One with `batched = True`, or from Stable-Baselines3, sees a batch of episodes as it would through a vector env.
    A stock algorithm's observations pass through the `VecNormalize` that it was trained with, which stays as it is.

    Args:
        belief: whether observations hold the belief. An object with an `observation_space` gets what that has.
        env_predictor: whose belief that is; by default the task's own.
    """

    def __init__(self, agent: Any, task: Brief, belief: bool = False, env_predictor: Predictor | None = None) -> None:
        if not callable(getattr(agent, "predict", None)):
            raise BedError(f"{agent!r} has no predict method. Give an agent's name, or an object with predict(obs).")
        self.agent, self.layout, self.space = agent, task.layout, observation_space(task.layout)
        trained_space = getattr(agent, "observation_space", None)
        lacks_exact_results = isinstance(trained_space, gym.spaces.Dict) and "exact_y" not in trained_space.spaces
        if task.layout.exact_results and lacks_exact_results:
            self.space = observation_space(replace(task.layout, exact_results=False))  # as release 0.3.0 trained it
        self.shows_belief = shows_belief(agent) if isinstance(trained_space, gym.spaces.Dict) else belief
        self.utility, self.env_predictor = task.utility, env_predictor or task.predictor
        self.predictor = getattr(agent, "predictor", None)
        self.batched = getattr(agent, "batched", isinstance(agent, BaseAlgorithm | BasePolicy))
        self.normaliser = _normaliser(agent) if isinstance(agent, BaseAlgorithm) else None
        parameters = inspect.signature(agent.predict).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.accepted_keywords = {*parameters, *(_PREDICT_KEYWORDS if takes_any else ())}
        self.recurrent_state = None
        self.reads_pending = bool(task.layout.delay)  # they are then in its observations

    def act(self, state: State, deterministic: bool = True) -> torch.Tensor:
        """The object's actions. Unless it is `batched`, the batch must be of one."""
        observation: Any = self._observations(state)
        if not self.batched:
            observation = {name: value[0] for name, value in observation.items()}
        is_first_step = (state.steps_left == self.layout.horizon).cpu().numpy()
        available = {
            "deterministic": deterministic,
            "state": None if is_first_step.all() else self.recurrent_state,
            "episode_start": is_first_step,
        }
        if not self.layout.continuous:
            available["action_masks"] = observation["action_mask"] > 0
        if self.normaliser is not None:
            observation = self.normaliser.normalize_obs(observation)
        keywords = {name: value for name, value in available.items() if name in self.accepted_keywords}
        try:
            with torch.enable_grad():  # it may fit a model of its own
                answer = in_users_dtype(self.agent.predict)(observation, **keywords)
        except (ValueError, TypeError, AttributeError, RuntimeError, IndexError) as error:
            if isinstance(error, BedError) or not is_first_step.all():
                raise
            raise BedError(
                f"predict failed at its first observation: {error!r:.300}. It gets the env's own dict of "
                f"{list(observation)}, so it must itself apply any wrapper that it was trained behind."
            ) from error
        action, self.recurrent_state = answer if isinstance(answer, tuple) else (answer, None)
        return to_action(action, self.layout, len(state), state.context.device)

    def _observations(self, state: State) -> Observation:
        observations = to_observation(state, self.space)
        if not self.shows_belief:
            return observations
        needs_belief = (state.steps_left > 0) | (state.steps_left == 0).all()  # an ended episode's action is ignored
        running, rows = state if needs_belief.all() else state[needs_belief], needs_belief.cumsum(0) - 1
        belief = self.utility.believe(running, self.env_predictor)
        parts = belief_parts(*self.utility.summary(running, belief, self.env_predictor))
        return observations | {name: as_array(part[rows]) for name, part in parts.items()}


def as_agent(agent: Any, task: Brief, belief: bool = False, env_predictor: Predictor | None = None) -> Agent:
    """Any agent as an `Agent`: itself if it is one, a stock algorithm's policy if that suffices, or an adapter.

    A TNDP is copied, since adopting the task changes it. The keywords are those of `ExternalAgent`.
    """
    if isinstance(agent, Agent):
        return (agent.twin() if hasattr(agent, "twin") else agent).adopt(task)
    outsider = ExternalAgent(agent, task, belief, env_predictor)
    only_asks_its_policy = getattr(agent.predict, "__func__", None) in (BaseAlgorithm.predict, DQN.predict)
    if only_asks_its_policy and isinstance(agent.policy, Agent) and outsider.normaliser is None:
        return agent.policy
    return outsider


def _normaliser(model: BaseAlgorithm) -> VecNormalize | None:
    """The model's `VecNormalize`. Any other wrapper that changed what it saw or did in training is refused."""
    env, normaliser = model.get_env(), model.get_vec_normalize_env()
    if isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None and env is None:
        raise BedError(
            "This model was trained through VecNormalize, and was loaded without it. "
            "Load it with env=VecNormalize.load(path, envs)."
        )
    if env is not None:
        wrappers = [kind.__name__ for kind in _TRANSFORMING_WRAPPERS if any(env.env_is_wrapped(kind))]
        wrappers += ["VecFrameStack"] if is_vecenv_wrapped(env, VecFrameStack) else []
        if wrappers:
            raise BedError(
                f"This model's env has a wrapper that changes its observations or actions ({wrappers[0]}), and the "
                "simulator would skip it. Pass an object whose predict applies the wrapper and asks the model."
            )
    return normaliser if normaliser is not None and normaliser.norm_obs else None
