"""TNDP on mechanistic models: its mixtures, what it learns, and the shipped weights."""

from dataclasses import replace

import gymnasium as gym
import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, Normal

from bed_agents import TNDP, make_agent
from bed_agents.tndp.mechanistic.mixture import Mixture, head_size
from bed_envs import ModelTask, Simulator, make_task, register_task
from bed_envs.support.seeding import normal, stream, uniform
from bed_eval import compare

TINY = {"width": 16, "feedforward": 16, "layers": 1, "heads": 2, "seed": 0, "device": "cpu", "learning_rate": 0.02}


@pytest.fixture
def toy():
    """A reading is more precise the nearer its design is to 0.5, and tells next to nothing far from there."""

    def reading(theta, x):
        return Normal(theta, 0.2 + 10 * (x[..., 0] - 0.5).abs())

    def task(pool=False):
        designs = {"candidates": [-1, 0, 0.5, 1], "repeats": True} if pool else {"bounds": [(-1, 1)]}
        return ModelTask(Normal(0.0, 1.0), reading, estimate=lambda theta: theta, horizon=2, n_particles=64, **designs)

    register_task("Toy-v0", task)
    yield lambda **options: gym.make("Toy-v0", **options)
    del gym.registry["Toy-v0"]


def test_the_mixture_has_the_density_of_its_draws():
    rng = stream(0, "test")
    mixture = Mixture.from_head(1.5 * normal(rng, 1, 4, head_size(3)), normal(rng, 1, 4, 3))
    root = mixture.log_scale.exp().diag_embed() @ (mixture.shear.tril(-1) + torch.eye(3)).inverse()
    exact = MixtureSameFamily(Categorical(logits=mixture.log_shares), MultivariateNormal(mixture.mean, root @ root.mT))
    x = mixture.quantiles(uniform(rng, 1, 20_000, 4))
    torch.testing.assert_close(mixture.log_density(x)[0], exact.log_prob(x[0]), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(x.mean(1), exact.mean, atol=0.05, rtol=0)
    torch.testing.assert_close(x.var(1), exact.variance, atol=0, rtol=0.08)


def test_imitation_learns_where_to_measure_and_what_it_means(toy):
    env = toy()
    agent = TNDP("TNDPPolicy", env, **TINY, batch_size=16, n_minibatches=1).learn(32 * 16)
    simulator = Simulator(env.unwrapped.task, env.unwrapped.task.sample(200, stream(0, "test")), agent.predictor)
    first, before = agent.act(simulator.state).detach(), simulator.scores()["utility"].mean()
    simulator.step(first)
    assert abs(first[0] - 0.5) < 0.1 and simulator.scores()["utility"].mean() > 0.75 * before


def test_the_reward_of_its_own_belief_teaches_it_too(toy):
    env = toy(pool=True)
    agent = TNDP("TNDPPolicy", env, **TINY, myopic=0, algo="ppo", batch_size=64, n_minibatches=1).learn(128 * 24)
    assert agent.predict(env.reset(seed=0)[0], deterministic=True)[0] == 2


def test_it_learns_to_stop_after_the_one_result_that_pays(toy, tmp_path):
    env = toy(pool=True, price=0.3)
    TNDP("TNDPPolicy", env, **TINY, batch_size=16, n_minibatches=2).learn(32 * 12).save(tmp_path / "agent")
    spent = compare(env, {"tndp": TNDP.load(tmp_path / "agent")}, episodes=20).values("tndp", "spent")
    assert (spent[:, -1] == 1).mean() > 0.8


@pytest.mark.parametrize("env_id", ["LocationFinding-v0", "CES-v0", "Discounting-v0", "Dosing-v0"])
def test_the_shipped_agents_load_and_the_head_drives_the_reward(env_id):
    env = gym.make(env_id, predictor=TNDP.pretrained(env_id).predictor)
    obs, first = env.reset(seed=0)
    for name in ("static", "dad", "tndp"):
        agent = make_agent(name, env)
        assert name == "tndp" or agent.card["steps"] > 100
        obs, _, _, _, info = env.step(agent.predict(obs, deterministic=True)[0])
    assert info["expected_utility"] != first["expected_utility"]


def test_empty_slots_change_nothing():
    task, agent = make_task("LocationFinding-v0"), TNDP.pretrained("LocationFinding-v0", device="cpu")
    simulator = Simulator(task, task.sample(3, stream(0, "test")), agent.predictor)
    for _ in range(3):
        simulator.step(agent.act(simulator.state))
    state = simulator.state.padded(5)
    gapped = replace(state, **{k: v[:, [3, 0, 1, 4, 2]] for k, v in vars(state).items() if "history" in k})
    torch.testing.assert_close(agent.act(gapped), agent.act(simulator.state), atol=1e-4, rtol=0)
    torch.testing.assert_close(agent.predictor(gapped).mean, simulator.belief.mean, atol=1e-4, rtol=0)
