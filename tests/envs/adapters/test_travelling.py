"""Envs that are rebuilt from a spec, copied, pickled or run in other processes."""

import copy
import pickle
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from torch.distributions import Normal

import bed_envs
from bed_agents import TNDP, make_agent
from bed_envs import GP, BedError, ModelTask, register_task
from bed_envs.adapters.registry import predictor_of, task_of


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def test_a_pickle_or_a_copy_plays_on_as_the_env_does(env):
    agent, (obs, first) = make_agent("random", env), env.reset(seed=3)
    for _ in range(2):
        twins, action = [pickled(env), copy.deepcopy(env)], agent.predict(obs)[0]
        step = env.step(action)
        assert all(data_equivalence(step, twin.step(action), exact=True) for twin in twins)
        obs, info = step[0], step[4]
        assert {name: np.shape(value) for name, value in info.items()} == {n: np.shape(v) for n, v in first.items()}
    assert first["repeated"] is False
    assert data_equivalence(env.reset(), twins[0].reset(), exact=True)


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
@pytest.mark.parametrize("make", [gym.make_vec, bed_envs.make_vec_env])
def test_a_batched_env_is_copied_with_its_episodes(make, duplicate):
    envs, rows = make("Panels-v0", 3).unwrapped, np.arange(3)
    envs.reset()
    envs.step(rows)
    twin = duplicate(envs)
    assert data_equivalence(envs.step(rows + 1)[:3], twin.step(rows + 1)[:3], exact=True)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batched_env_s_infos_keep_their_keys_across_resets(mode):
    envs = gym.make_vec("Trial-v0", 2, autoreset_mode=mode, horizon=2)
    keys = set(envs.reset(seed=0)[1])
    for action in ([0, 2], [0, 0], [2, 2], [2, 2], [0, 0]):
        assert {key for key in envs.step(np.array(action))[4] if "final" not in key} == keys


def test_a_spec_brings_its_options_to_the_batched_env():
    options = {"n_arms": 3, "price": 0.01, "horizon": 4}
    single, batched = gym.make("Trial-v0", **options), gym.make_vec("Trial-v0", 5, tensors=True, **options)
    for spec in (single.spec, Monitor(single).spec, batched.spec):
        assert task_of(bed_envs.make_vec_env(spec, 2)).layout == task_of(single).layout
    assert task_of(bed_envs.make_vec_env(single.spec, 2, horizon=7)).layout.horizon == 7


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: gym.spec("CartPole-v1"), "not a bed-envs"),
        (lambda: gym.wrappers.FlattenObservation(gym.make("Trial-v0")).spec, "FlattenObservation"),
        (lambda: gym.make("Trial-v0", max_episode_steps=2).spec, "TimeLimit"),
        (lambda: gym.make("Trial-v0"), "pass env.spec"),
    ],
)
def test_a_spec_that_the_batched_env_would_not_honour_is_refused(given, message):
    with pytest.raises(BedError, match=message):
        bed_envs.make_vec_env(given(), 2)


@pytest.fixture
def model_id():
    def model(locked=False):
        lock = threading.Lock() if locked else None
        terms = {"candidates": [0.1, 2.0, 0.5], "estimate": lambda slope: slope, "horizon": 2, "n_particles": 64}
        return ModelTask(Normal(0.0, 1.0), lambda slope, x, _=lock: Normal(slope * x[..., 0], 1.0), **terms)

    register_task("Lambdas-v0", model)
    yield "Lambdas-v0"
    del gym.registry["Lambdas-v0"]


IN_WORKERS = [
    lambda make: SubprocVecEnv([make], start_method="fork"),
    lambda make: gym.vector.AsyncVectorEnv([make], context="fork"),
]


@pytest.mark.parametrize("vectorise", IN_WORKERS)
def test_agents_are_made_for_a_model_with_lambdas_in_workers(model_id, vectorise):
    with closing(vectorise(lambda: gym.make(model_id))) as envs:
        seen = gym.make(model_id).reset(seed=0)[0]
        assert make_agent("edug", envs).predict(seen)[0] == 1  # the largest x tells most of a slope
        assert TNDP("TNDPPolicy", envs, batch_size=2, device="cpu").learn(4).num_timesteps == 4


@pytest.mark.parametrize("vectorise", IN_WORKERS)
@pytest.mark.parametrize(("foreign", "message"), [(True, "not a bed-envs"), (False, "can't be sent")])
def test_workers_outlive_a_refusal(model_id, vectorise, foreign, message):
    with closing(vectorise(lambda: gym.make("CartPole-v1") if foreign else gym.make(model_id, locked=True))) as envs:
        with pytest.raises(BedError, match=message):
            make_agent("random", envs)
        envs.reset()
        assert len(envs.step(np.zeros(1, int))[1]) == 1


@pytest.mark.parametrize("vectorise", [*IN_WORKERS, lambda make: DummyVecEnv([make])])
def test_a_given_predictor_is_found_through_any_vector_env(vectorise):
    with closing(vectorise(lambda: gym.make("TopK-v0", predictor=GP(noise=0.37)))) as envs:
        assert predictor_of(envs).noise == 0.37


@pytest.mark.parametrize("make", [gym.make_vec, bed_envs.make_vec_env])
def test_tndp_learns_the_same_weights_from_a_batched_env(make):
    def weights(env):
        agent = TNDP("TNDPPolicy", env, seed=0, batch_size=4, device="cpu").learn(8).learn(8)
        return [each.tolist() for each in agent.policy.parameters()]

    assert weights(make("Trial-v0", 2, horizon=2)) == weights(gym.make("Trial-v0", horizon=2))
