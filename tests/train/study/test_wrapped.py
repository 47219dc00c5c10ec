"""A model that was trained behind wrappers plays in a study as it does in its own env."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from bed_envs import BedError, make_task
from bed_eval import compare
from bed_train.study.wrapped import with_its_wrappers

OPTIONS = {"horizon": 4}


class Spy(gym.Wrapper):
    """Keeps what passes at the innermost env."""

    def reset(self, **keywords):
        obs, info = self.env.reset(**keywords)
        self.unwrapped.seen, self.unwrapped.actions = [obs], []
        return obs, info

    def step(self, action):
        obs, *rest = self.env.step(action)
        if hasattr(self.unwrapped, "seen"):
            self.unwrapped.seen.append(obs)
            self.unwrapped.actions.append(action)
        return obs, *rest


def flat(env):
    return wrappers.FlattenObservation(env)


def reversed_actions(env):
    return wrappers.TransformAction(flat(env), lambda action: 9 - action, env.action_space)


@pytest.mark.parametrize(
    ("algorithm", "wrap", "wrap_all"),
    [
        (MaskablePPO, flat, lambda envs: envs),
        (RecurrentPPO, flat, lambda envs: VecNormalize(envs, training=False)),
        (PPO, lambda env: wrappers.FrameStackObservation(flat(env), 2), lambda envs: envs),
        (PPO, reversed_actions, lambda envs: VecFrameStack(envs, 3)),
    ],
)
def test_it_takes_the_actions_that_it_takes_in_its_own_env(algorithm, wrap, wrap_all):
    inner = gym.make("Panels-v0", belief=True, **OPTIONS)
    envs = wrap_all(DummyVecEnv([lambda: wrap(Spy(inner))]))
    model = algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", envs, seed=0)
    player = with_its_wrappers(model, make_task("Panels-v0", **OPTIONS))
    for _ in range(3):
        obs, state, ours = envs.reset(), None, None
        for step in range(3):
            masks = {"action_masks": inner.unwrapped.action_masks()} if algorithm is MaskablePPO else {}
            action, state = model.predict(obs, state, np.array([step == 0]), deterministic=True, **masks)
            played, ours = player.predict(deepcopy(inner.unwrapped.seen[-1]), ours, step == 0)
            obs = envs.step(action)[0]
            assert played == inner.unwrapped.actions[-1]
    assert not compare("Panels-v0", [player], 2).failures


def test_a_flattened_model_plays_from_worker_processes_and_from_its_file(tmp_path):
    envs = SubprocVecEnv([lambda: flat(gym.make("Panels-v0"))], start_method="fork")
    model, task = PPO("MlpPolicy", envs, seed=0), make_task("Panels-v0")
    model.save(tmp_path / "model.zip")
    players = {"open": with_its_wrappers(model, task)}
    envs.close()
    players |= {
        "closed": with_its_wrappers(model, task),
        "loaded": with_its_wrappers(PPO.load(tmp_path / "model.zip"), task),
    }
    players["policy"] = with_its_wrappers(model.policy, task)
    result = compare("Panels-v0", players, 4)
    assert all((result.record(name).rows == result.record("open").rows).all() for name in players)


def test_a_wrapper_that_shows_rewards_is_refused():
    class ShowsReward(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs + reward, reward, *rest

    player = with_its_wrappers(PPO("MlpPolicy", ShowsReward(flat(gym.make("Panels-v0")))), make_task("Panels-v0"))
    obs, _ = gym.make("Panels-v0").reset(seed=0)
    player.predict(obs)
    with pytest.raises(BedError, match="rewards"):
        player.predict(obs, None, False)
