from functools import partial

import gymnasium as gym
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from bed_envs.adapters.wrappers import skipped_wrappers


class Monitor(gym.RewardWrapper):
    """It has the name of a wrapper that only watches, and prints as nothing."""

    def reward(self, reward):
        return reward - 1

    def __str__(self):
        return str(self.env)


def test_a_wrapper_is_known_by_its_type():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("TopK-v0"))
    assert skipped_wrappers(env) == [] and skipped_wrappers(Monitor(env)) == ["Monitor"]
    assert skipped_wrappers(VecNormalize(DummyVecEnv([lambda: Monitor(env)]), norm_obs=False)) == [
        "VecNormalize",
        "Monitor",
    ]


@pytest.mark.parametrize("wrapper", [None, gym.wrappers.FlattenObservation])
def test_wrappers_are_found_in_worker_processes(wrapper):
    forked = partial(SubprocVecEnv, start_method="fork")  # a fresh worker would import torch again
    env = make_vec_env("bed_envs:TopK-v0", wrapper_class=wrapper, vec_env_cls=forked)
    assert bool(skipped_wrappers(env)) == bool(wrapper)
    env.close()
