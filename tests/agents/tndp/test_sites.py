"""TNDP on many quantities and a fixed pool: the encoder of sites, its policy, and the regression on gains."""

import gymnasium as gym
import pytest
import torch
from torch.distributions import Bernoulli, Normal

from bed_agents import TNDP
from bed_agents.tndp.encoders.sites import sites_and_levels
from bed_agents.tndp.parts import make_trainer
from bed_agents.tndp.presets import make_settings
from bed_envs import BedError, ModelTask, Simulator, register_task
from bed_envs.support.seeding import stream
from bed_eval import compare
from tests.pretend_gpu import pretend_gpu

SPREADS = torch.tensor([3.0, 0.2, 0.2] * 4)
PLACES = torch.arange(12.0)
LEVELS = torch.tensor([-4.0, -2.0, 0.0, 2.0, 4.0])


def at(theta, design):
    return theta.take_along_dim(design[..., :1].long(), -1)[..., 0]


def readings(**options):
    terms = {"candidates": PLACES.tolist(), "repeats": True, "horizon": 4, "estimate": torch.positive}
    return ModelTask(Normal(0 * SPREADS + 5, SPREADS), lambda theta, x: Normal(at(theta, x), 1.0), **terms | options)


def thresholds(**options):
    def exceeds(theta, design):
        return Bernoulli(logits=5 * (at(theta, design) - design[..., 1]))

    terms = {"candidates": torch.cartesian_prod(PLACES, LEVELS), "horizon": 8, "estimate": torch.positive}
    return ModelTask(Normal(0 * SPREADS, SPREADS), exceeds, **terms | options)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for name, make in {"Readings-v0": readings, "Thresholds-v0": thresholds}.items():
        monkeypatch.setitem(gym.registry, name, gym.spec("Trial-v0"))
        del gym.registry[name]
        register_task(name, make)


def loss(agent, task):
    simulator = Simulator(task, task.sample(1000, stream(0, "test")), agent.predictor)
    while not simulator.done:
        simulator.step(agent.act(simulator.state))
    return -simulator.scores()["utility"].mean().item(), -simulator.expected_utility.mean().item(), simulator.state


@pytest.mark.parametrize(
    ("pool", "n_quantities", "n_sites", "n_levels"),
    [
        (torch.cartesian_prod(PLACES, LEVELS), 12, 12, 5),
        (torch.cartesian_prod(LEVELS, PLACES), 24, 12, 5),
        (torch.cartesian_prod(PLACES, torch.arange(30.0)), 12, 12, 30),
        (torch.cartesian_prod(PLACES[:3], PLACES[:3], LEVELS), 9, 9, 5),
        (torch.cat([torch.eye(7).repeat(5, 1), LEVELS.repeat_interleave(7)[:, None]], 1), 7, 7, 5),
        (torch.cartesian_prod(PLACES, LEVELS)[3:], 12, 12, 5),
        (PLACES[:, None], 12, 12, 1),
        (torch.eye(9), 9, 9, 1),
        (torch.cartesian_prod(PLACES, PLACES), 12, 144, 1),
        (torch.cartesian_prod(PLACES, PLACES[:3]), 36, 36, 1),  # a grid of places, where no column is a level
        (torch.cartesian_prod(PLACES, LEVELS), 17, 60, 1),
    ],
)
def test_a_pool_is_split_into_sites_and_levels_that_tell_its_rows_apart(pool, n_quantities, n_sites, n_levels):
    codes = sites_and_levels(pool, n_quantities)
    assert (codes.amax(0) + 1).tolist() == [n_sites, n_levels] and len(codes.unique(dim=0)) == len(pool)


def test_it_reads_each_result_at_its_own_site_whatever_the_order():
    task, agent = thresholds(), TNDP("TNDPPolicy", gym.make("Thresholds-v0"), seed=0, device="cpu")
    start, rows = task.sample(1, stream(0, "test")).state, torch.tensor([[59, 0, 17, 18]])
    results = torch.tensor([[1.0, 0.0, 1.0, 0.0]])
    inputs, forwards = agent.policy.network.read(start.with_row_results(rows, results))
    backwards = agent.policy.network.read(start.with_row_results(rows.flip(1), results.flip(1)))[1]
    assert inputs.history[0].tolist() == [[11, 4], [0, 0], [3, 2], [3, 3]]
    torch.testing.assert_close(forwards.prediction.mean, backwards.prediction.mean)


def test_it_learns_the_optimal_plan_of_a_gaussian_model_and_states_its_loss():
    agent = TNDP("TNDPPolicy", gym.make("Readings-v0"), seed=0, width=32, batch_size=128, n_minibatches=2, device="cpu")
    realised, stated, state = loss(agent.learn(60_000), readings())
    best = (4 * 9 / (9 + 1) + 8 * 0.2**2) / 12  # each of the four wide quantities is read once
    assert agent.card["aids"] == [] and (state.runs()[:, SPREADS > 1] == 1).float().mean() > 0.9
    assert realised == pytest.approx(best, rel=0.3) and stated == pytest.approx(realised, rel=0.3)


@pytest.mark.parametrize("tries", [1, 3])
def test_running_evidence_trains_as_reading_every_state_afresh_does(tries):
    env, gradients = gym.make("Thresholds-v0", horizon=3, cost=lambda x: 1 + x[..., 0] / 12, budget=4, price=0.01), []
    for is_running in (True, False):
        policy = TNDP("TNDPPolicy", env, seed=0, batch_size=6, n_minibatches=1, muon=False, tries=tries).policy
        if not is_running:
            policy.network.encoder.running = lambda inputs: None
        trainer = make_trainer(env.unwrapped.task, policy.network, policy.optimizer, policy.settings)
        trainer.update(stream(0, "test"), 0.5, lambda _: True)
        gradients.append([each.grad for each in policy.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("log_gain", [-200.0, 200.0])
def test_a_predicted_gain_beyond_float32_leaves_the_update_finite(log_gain):
    env = gym.make("Thresholds-v0")
    policy = TNDP("TNDPPolicy", env, seed=0, batch_size=8, width=16, device="cpu").policy
    bias = policy.network.policy_head.of_sites.bias
    bias.data[: len(PLACES)] = log_gain
    trainer = make_trainer(env.unwrapped.task, policy.network, policy.optimizer, policy.settings)
    trainer.update(stream(0, "test"), 0.5, lambda _: True)
    assert (bias[: len(PLACES)].abs() < abs(log_gain)).all()


def test_it_trains_on_a_gpu_and_plays_the_same_when_loaded(tmp_path):
    env = gym.make("Thresholds-v0", n_particles=32)
    with pretend_gpu():
        TNDP("TNDPPolicy", env, seed=0, batch_size=4, width=16, n_states=3, device="cuda").learn(64)
    agent = TNDP("TNDPPolicy", env, seed=0, batch_size=4, width=16, device="cpu").learn(64)
    agent.save(tmp_path / "agent")
    result = compare(env, {"kept": agent, "loaded": TNDP.load(tmp_path / "agent", device="cpu")}, 3)
    assert (result.values("kept") == result.values("loaded")).all()


@pytest.mark.parametrize(
    ("options", "settings", "tokens", "tries"),
    [
        ({}, {}, "sites", 1),
        ({}, {"aids": True}, "sites", 4),
        ({}, {"tries": 2}, "sites", 2),
        ({}, {"algo": "ppo"}, "summed", 1),
        ({}, {"layers": 1}, "summed", 1),
        ({"estimate": lambda theta: theta[..., :2]}, {}, "summed", 1),
        ({"estimate": lambda theta: theta[..., :2]}, {"tokens": "sites"}, "sites", 1),
        ({"harm": lambda theta, x: 0.1 * at(theta, x).square()}, {}, "summed", 1),
    ],
)
def test_the_kind_of_task_and_the_settings_pick_the_encoder(options, settings, tokens, tries):
    chosen = make_settings(readings(**options), **settings)
    assert (chosen.tokens, chosen.tries) == (tokens, tries)


@pytest.mark.parametrize(
    ("env_id", "settings", "cause"),
    [
        ("Dosing-v0", {"tokens": "sites"}, "at most 4,096 candidates"),
        ("Trial-v0", {"algo": "greedy"}, "need each other"),
        ("Trial-v0", {"tokens": "columns"}, "same columns as the context"),
    ],
)
def test_parts_that_do_not_suit_a_task_are_refused(env_id, settings, cause):
    with pytest.raises(BedError, match=cause):
        TNDP("TNDPPolicy", gym.make(env_id), **settings)
