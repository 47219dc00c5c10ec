"""The environment contract, over the whole registry."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from bed_agents import make_agent
from bed_envs import BedError


def test_both_checkers_pass_without_warnings(env, monkeypatch):
    # The checkers draw the start again and again. The test of the picture below draws it for real.
    monkeypatch.setattr("bed_envs.adapters.render.picture", lambda *_: np.zeros((320, 800, 3), np.uint8))
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", ".*unconventional shape")
        check_env(env.unwrapped)
        sb3_check_env(env.unwrapped)


def test_rewards_sum_to_the_change_in_expected_utility(env):
    agent, (obs, first) = make_agent("random", env), env.reset(seed=1)
    rewards, endings = [], []
    for _ in range(3):
        obs, reward, terminated, truncated, info = env.step(agent.predict(obs)[0])
        assert type(reward) is float and not truncated and not info["repeated"] and obs in env.observation_space
        rewards.append(reward)
        endings.append(terminated)
    assert endings == [False, False, True]
    paid = (env.unwrapped.task.layout.price or 0) * info.get("spent", 0)
    assert sum(rewards) == pytest.approx(info["expected_utility"] - first["expected_utility"] - paid, abs=1e-5)
    assert ("is_success" in info) == env.unwrapped.task.utility.is_binary
    with pytest.raises(gym.error.ResetNeeded, match="spent"):
        env.step(env.action_space.sample())


def test_a_copy_keeps_the_episode_and_no_global_generator_is_used(env):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    agent, (obs, _) = make_agent("random", env), env.reset(seed=2)
    obs = env.step(agent.predict(obs)[0])[0]
    twin, action = copy.deepcopy(env), agent.predict(obs)[0]
    assert data_equivalence(env.step(action), twin.step(action), exact=True)
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


def test_a_used_row_pays_nothing_and_bad_actions_raise(env):
    obs, _ = env.reset(seed=0)
    box = isinstance(env.action_space, gym.spaces.Box)
    for action in [[2.0, 0.0], [np.nan, 0.0], [0.0] * 9] if box else [-1, env.action_space.n, 0.5, "a", [0, 1]]:
        with pytest.raises(BedError, match="action"):
            env.step(action)
    if not (box or env.unwrapped.task.layout.repeats):
        row = obs["action_mask"].argmax()
        once, (twice, reward, _, _, info) = env.step(row)[0], env.step(row)
        assert reward == 0 and info["repeated"] and twice["steps_left"] == once["steps_left"] - 1
        assert (once["history_y"] == twice["history_y"]).all() and not env.unwrapped.action_masks()[row]
        after = env.step(twice["action_mask"].argmax())[0]["history_mask"]
        assert after.sum() == once["history_mask"].sum() + 1 and (np.diff(after) <= 0).all()


def test_the_picture_follows_the_episode(env):
    obs, _ = env.reset(seed=0)
    with warnings.catch_warnings(action="error"):
        first = env.render()
    env.step(make_agent("random", env).predict(obs)[0])
    assert first.shape == (320, 800, 3) and first.dtype == np.uint8 and (first != env.render()).any()


def test_noise_belongs_to_the_row_and_not_to_the_step():
    env, seen = gym.make("DecisionAL-v0"), []
    for rows in ([3, 7], [7, 3]):
        env.reset(seed=5)
        seen.append([env.step(row)[0]["history_y"] for row in rows][-1][10:12])
    assert seen[0].tolist() == seen[1][::-1].tolist()


def test_the_reward_is_not_clipped():
    envs = gym.make_vec("DecisionAL-v0", 64)
    envs.reset(seed=0)
    assert envs.step(np.zeros(64, int))[1].min() < -0.01


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("DecisionAL-v0", {"horizn": 3}, "Did you mean 'horizon'"),
        ("DecisionAL-v0", {"horizon": 301}, "above the pool"),
        ("DecisionAL-v0", {"n_candidates": 10**7}, "limit of 200,000"),
        ("DecisionAL-v0", {"dim": 1.5}, "whole number"),
        ("DecisionAL-v0", {"predictor": "gp"}, "predictor must be"),
        ("TopK-v0", {"recommend": "best"}, "predicted, observed"),
        ("TopK-v0", {"recommend": "observed", "n_initial": 1}, "n_initial"),
        ("TopK-v0", {"horizon": 5000, "n_candidates": 9000}, "limit of 1,000"),
        ("DecisionAL-v0", {"n_decisions": 99}, "limit of 32"),
        ("TopKHPO-v0", {}, "Download the HPO-B"),
        ("TopKHPO-v0", {"data": "nowhere"}, "Download the HPO-B"),
        ("Table-v0", {}, "needs the option data"),
        ("BayesOpt-v0", {"function": "eggholdr"}, "eggholder"),
        ("BayesOpt-v0", {"function": sum, "bounds": [(0, 1), (2, 1)]}, r"bounds\[1\] is reversed"),
        ("Diagnosis-v0", {"prior": [0.5, 0.4], "p_positive": [[0, 1]], "utility": np.eye(2)}, "sums to 0.9"),
        ("Diagnosis-v0", {"prior": [0.5, 0.5], "p_positive": [[0, 1.2]], "utility": np.eye(2)}, r"p_positive\[0, 1\]"),
        ("Diagnosis-v0", {"prior": [0.5, 0.5], "p_positive": [[0, 1]], "utility": np.eye(3)}, "utility has shape"),
    ],
)
def test_bad_options_are_named(name, kwargs, message):
    with pytest.raises(BedError, match=message):
        gym.make(name, **kwargs)
