import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

from bed_agents import make_agent
from bed_envs import BedError, Simulator, make_task
from bed_envs.support.seeding import stream
from bed_eval import compare


def test_only_a_dear_result_changes_the_decision():
    env = gym.make("Screening-v0", n_candidates=30)
    obs, first = env.reset(seed=0)
    assert sorted(first["decision"]) == np.flatnonzero(obs["action_mask"][:30] == 0).tolist()
    for row in np.flatnonzero(obs["action_mask"])[-4:]:
        obs, reward, _, _, info = env.step(row)
        assert reward == 0 and info["utility"] == first["utility"] and 0.05 <= info["cost"] <= 0.3
    for row in np.flatnonzero(obs["action_mask"])[:3]:
        obs, _, _, _, info = env.step(row)
    dear = obs["history_y"][(obs["history_row"] >= 0) & (obs["history_row"] < 30)]
    assert info["utility"] == pytest.approx(np.sort(dear)[-3:].sum(), abs=1e-5)


def test_the_model_learns_the_correlation_and_its_intervals_hold():
    task = make_task("Screening-v0", n_candidates=60, budget=30)
    simulator = Simulator(task, task.sample(200, stream(0, "test")))
    for row in [*range(8), *range(60, 90)]:
        simulator.step(torch.full((200,), row))
    belief, (dear, cheap) = task.predictor.assays(simulator.state), simulator.truth.outcomes.chunk(2, 1)
    true = (dear * cheap).mean(1)
    assert belief.correlation[true > 0.9].mean() > 0.85 and belief.correlation[true < 0.3].mean() < 0.5
    hidden = belief.dear.var > 0
    assert 0.8 < ((dear - belief.dear.mean).abs() < 1.645 * belief.dear.var.sqrt())[hidden].float().mean() < 0.97
    assert torch.equal(belief.dear.mean[~hidden], dear[~hidden])


@pytest.fixture
def table():
    x = np.random.default_rng(0).random((80, 2))
    value = np.exp(4 * x[:, 0] + np.random.default_rng(1).normal(size=80))
    return pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "quick": 3 * value + 1000, "full": value})


def test_on_a_table_a_funnel_beats_the_myopic_rule_and_spends_its_share(table):
    env = gym.make("Screening-v0", data=table, cheap="quick", dear="full", cheap_cost=0.05)
    result = compare(env, ["edug", "funnel:share=0.4", "ei-per-cost"], 20)
    assert result.difference("funnel:share=0.4", "edug", metric="regret").high < 0
    costs = {name: result.values(name, "cost") for name in result.agents}
    assert ((costs["edug"] > 0).sum(1) == 5).all()
    assert ((costs["funnel:share=0.4"] == 1).sum(1) == 3).all() and (costs["funnel:share=0.4"][:, 1:41] < 1).all()
    assert all((each.sum(1) < 5 + 1e-4).all() for each in costs.values())


def test_an_optimistic_funnel_screens_the_highest_upper_bound_and_confirms_as_the_plain_one_does():
    task = make_task("Screening-v0", n_candidates=40, cheap_cost=0.25)
    simulator = Simulator(task, task.sample(30, stream(0, "test")))
    hopeful, plain = make_agent("funnel:optimism=2", task), make_agent("funnel", task)
    for _ in range(8):
        dear, free = task.predictor.assays(simulator.state).dear, simulator.state.action_mask[:, 40:]
        expected = 40 + (dear.mean + 2 * dear.var.sqrt()).where(free, -torch.inf).argmax(1)
        assert torch.equal(hopeful.act(simulator.state), expected)
        simulator.step(expected)
    assert torch.equal(hopeful.act(simulator.state), plain.act(simulator.state))
    assert (plain.act(simulator.state) < 40).all()


def test_the_answer_does_not_depend_on_the_units(table):
    def first_picks(frame):
        env = gym.make("Screening-v0", data=frame, cheap="quick", dear="full", cheap_cost=0.1)
        return [int(make_agent("funnel", env).predict(env.reset(seed=seed)[0])[0]) for seed in range(5)]

    assert first_picks(table) == first_picks(table.assign(quick=table.quick / 50 - 7, full=table.full * 1000))


def test_a_table_needs_the_cheap_cost(table):
    with pytest.raises(BedError, match="cheap_cost"):
        gym.make("Screening-v0", data=table, cheap="quick", dear="full")
