"""`belief=True` shows the posterior, and changes nothing else."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import beta
from stable_baselines3 import PPO
from torch.distributions import Normal

import bed_envs
from bed_agents import make_agent
from bed_envs import BedError, ModelTask
from bed_envs.adapters.env import BEDEnv
from bed_eval import compare
from tests.pretend_gpu import pretend_gpu

PARTS = "belief_mean", "belief_std"


def test_every_id_shows_a_belief_that_follows_the_results(env_id, options):
    env = gym.make(env_id, belief=True, **options(env_id))
    first, _ = env.reset(seed=0)
    agent, later = make_agent("random", env), first
    for _ in range(3):
        later, _, ended, *_ = env.step(agent.predict(later)[0])
        assert later in env.observation_space and later["belief_mean"].size
        if ended:
            break
    assert (first["belief_std"] != later["belief_std"]).any()


@pytest.mark.parametrize("name", ["DecisionALPriced-v0", "Panels-v0", "Workup-v0"])
def test_both_paths_show_the_same_and_the_rest_is_as_without_it(name):
    keywords = [{"belief": True}, {"belief": True, "fast_path": False}, {}]
    fast, general, plain = envs = [bed_envs.make_vec_env(name, 3, seed=0, **each) for each in keywords]
    assert fast.get_attr("why_not_fast")[0] is None
    for each in envs:
        each.reset()
    for step in range(6):
        actions = np.array([step % 4, 3 - step % 4, plain.action_space.n - 1])  # the last stops, where it can
        ours, theirs, without = (each.step(actions)[0] for each in (fast, general, plain))
        assert all(np.allclose(ours[part], theirs[part], atol=1e-4) for part in PARTS)
        assert ours.keys() - without.keys() == set(PARTS) and all((ours[key] == without[key]).all() for key in without)


@pytest.mark.parametrize("tensors", [False, True])
def test_a_trial_shows_its_beta_posteriors(tensors):
    envs = gym.make_vec("Trial-v0", 20, belief=True, tensors=tensors)
    envs.reset(seed=0)
    for _ in range(5):
        obs = envs.step(np.zeros(20, int))[0]
    successes = np.asarray(obs["history_y"]).sum(1)
    treated = beta(1 + successes, 6 - successes)
    assert np.allclose(obs["belief_mean"], np.stack([treated.mean(), np.full(20, 0.5)], 1))
    assert np.allclose(obs["belief_std"], np.stack([treated.std(), np.full(20, 12**-0.5)], 1))


def test_a_model_shows_the_quantity_to_estimate():
    def doubled():
        likelihood = lambda theta, x: Normal(theta + 0 * x[..., 0], 1.0)  # noqa: E731
        return ModelTask(Normal(0.0, 1.0), likelihood, candidates=torch.eye(2), horizon=1, estimate=lambda t: 2 * t)

    env = BEDEnv("Doubled-v0", factory=doubled, belief=True)
    env.reset(seed=0)
    obs = env.step(0)[0]
    assert obs["belief_mean"] == pytest.approx(obs["history_y"][:1], abs=0.15)  # 2 y / 2
    assert obs["belief_std"] == pytest.approx([2**0.5], abs=0.1)


def test_compare_shows_the_belief_to_those_that_read_it():
    class Leader:
        def predict(self, obs):
            return obs["belief_mean"].argmax()

    env = gym.make("Trial-v0", horizon=3, belief=True)
    record = compare(env, [Leader()], 10).record("Leader")
    assert (record.rows[:, 1] == 1 - record.outcomes[:, 0]).all()  # it stays with a success
    reading, blind = (PPO("MultiInputPolicy", each) for each in (env, gym.make("Trial-v0", horizon=3)))
    for each in (env, gym.make("Trial-v0", horizon=3)):
        assert not compare(each, [reading, blind], 2).failures


@pytest.mark.parametrize("name", ["Panels-v0", "Screening-v0", "BayesOpt-v0", "Dosing-v0"])
def test_it_stays_on_a_gpu(name):
    with pretend_gpu():
        obs, _ = gym.make_vec(name, 2, belief=True, tensors=True, device="cuda").reset(seed=0)
        assert all(obs[part].device.type == "cuda" for part in PARTS)


def test_many_priced_envs_are_fast_and_agree_with_the_simulator():
    fast, general = (gym.make_vec("DecisionALPriced-v0", 20, belief=True, fast_path=each) for each in (True, False))
    fast.reset(seed=0), general.reset(seed=0)
    for step in range(4):
        actions = np.where(np.arange(20) % 4 == step, 300, step)  # some stop at each step
        ours, theirs = fast.step(actions)[0], general.step(actions)[0]
        assert fast.why_not_fast is None and np.allclose(ours["belief_mean"], theirs["belief_mean"], atol=1e-4)


def test_it_is_true_or_false():
    with pytest.raises(BedError, match="belief"):
        gym.make("Trial-v0", belief="mean")
