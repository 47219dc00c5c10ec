from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

import bed_envs


def test_the_native_vector_env_of_one_equals_the_single_env(env, env_id, options):
    envs = gym.make_vec(env_id, 1, **options(env_id))
    (obs, _), (batch, _) = env.reset(seed=4), envs.reset(seed=4)
    action = env.action_space.sample()
    assert all((obs[key] == batch[key][0]).all() for key in obs)
    assert env.step(action)[1] == envs.step(np.array([action]))[1][0]


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync", "async"])
def test_gymnasium_resets_on_the_step_after_the_end(mode):
    envs = wrappers.vector.RecordEpisodeStatistics(gym.make_vec("DecisionAL-v0", 2, vectorization_mode=mode, horizon=2))
    envs.reset(seed=0)
    first, last, fresh = (envs.step(np.array([row, row])) for row in range(3))
    assert last[2].all() and (last[0]["steps_left"] == 0).all() and last[4]["_is_success"].all()
    assert last[4]["episode"]["r"] == pytest.approx(first[1] + last[1])
    assert not fresh[2].any() and (fresh[1] == 0).all() and fresh[0]["action_mask"].all()
    assert fresh[0] in envs.observation_space
    envs.close()


@pytest.mark.parametrize("native", [True, False])
def test_sb3_resets_on_the_last_step(native):
    name, options = "bed_envs:DecisionAL-v0", {"horizon": 2}
    envs = (
        bed_envs.make_vec_env(name, 2, **options)
        if native
        else make_vec_env(name, 2, env_kwargs=options, vec_env_cls=SubprocVecEnv)
    )
    envs.reset()
    envs.step(np.array([0, 1]))
    assert np.array(envs.env_method("action_masks"))[:, :2].tolist() == [[False, True], [True, False]]
    obs, _, done, infos = envs.step(np.array([2, 2]))
    assert done.all() and (obs["steps_left"] == 2).all()
    assert infos[0]["terminal_observation"]["steps_left"] == 0 and infos[0]["episode"]["l"] == 2
    assert not infos[0]["TimeLimit.truncated"]
    envs.close()


def test_neighbouring_seeds_share_no_problem():
    contexts = [bed_envs.make_vec_env("DecisionAL-v0", 4, seed=seed).reset()["context"] for seed in (0, 1)]
    assert len(np.unique(contexts)) == 8


def test_the_usual_wrappers(tmp_path):
    env = wrappers.RecordVideo(gym.make("DecisionAL-v0", horizon=2, render_mode="rgb_array"), str(tmp_path / "video"))
    env = Monitor(wrappers.FlattenObservation(env))
    obs, _ = env.reset(seed=0)
    infos = [env.step(row)[4] for row in (0, 1)]
    env.close()
    assert obs.ndim == 1 and infos[1]["episode"]["l"] == 2 and list(tmp_path.glob("video/*.mp4"))


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasium_s_episode_statistics_are_right(mode, tensors):
    inner = gym.make_vec("Trial-v0", 2, autoreset_mode=mode, tensors=tensors, horizon=3)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(inner)
    envs.reset(seed=0)
    rewards = [envs.step(np.array([0, 2]))[1] for _ in range(12)]
    assert sorted(set(envs.length_queue)) == [1, 3]
    assert sum(envs.return_queue) == pytest.approx(float(sum(rewards).sum()), abs=1e-6)
    assert isinstance(rewards[0], torch.Tensor) == tensors
    assert type(deepcopy(rewards[0])) is type(rewards[0] * 2) is (torch.Tensor if tensors else np.ndarray)
