"""The rules that know the costs, against exact values and brute force."""

from functools import cache
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import betabinom

from bed_agents import Agent, Unsupported, make_agent
from bed_agents.baselines.trial import run_gains
from bed_envs import Simulator, make_task
from bed_envs.support.seeding import stream
from bed_eval import compare, exact_value


@pytest.mark.parametrize(
    ("price", "horizon", "values"),
    [
        (0.002, 30, [0.631672, 0.624527, 0.620889, 0.581333]),
        (0.005, 20, [0.611246, 0.608156, 0.600000, 0.578333]),
        (0.001, 30, [0.641891, 0.632192, 0.633148, 0.582333]),
    ],
)
def test_a_trial_has_the_reference_values(price, horizon, values):
    env = gym.make("Trial-v0", price=price, horizon=horizon)
    found = [exact_value(env, name) for name in ("bellman", "kg-star", "fixed-size", "edug")]
    assert found == pytest.approx(values, abs=1e-6)


def test_bellman_on_three_arms_equals_plain_recursion():
    @cache
    def value(counts, left):
        means = [(s + 1) / (s + f + 2) for s, f in counts]

        def after(arm, won):
            grown = (counts[arm][0] + won, counts[arm][1] + 1 - won)
            return value((*counts[:arm], grown, *counts[arm + 1 :]), left - 1)

        going_on = [p * after(arm, 1) + (1 - p) * after(arm, 0) - 0.01 for arm, p in enumerate(means) if left]
        return max(means + going_on)

    env = gym.make("Trial-v0", n_arms=3, price=0.01, horizon=9, budget=6)
    assert exact_value(env, "bellman") == pytest.approx(value(((0, 0),) * 3, 6), abs=1e-9)
    with pytest.raises(Unsupported, match="solve exactly"):
        make_agent("bellman", gym.make("Trial-v0", n_arms=4, horizon=60))


def start(task):
    return Simulator(task, task.sample(1, stream(0, "test"))).state


def batch_value(successes, failures, shares):
    total = 0.0
    for wins in product(*(range(n + 1) for n in shares)):
        chance = np.prod(betabinom.pmf(wins, shares, successes + 1, failures + 1))
        total += chance * np.max((successes + 1 + wins) / (successes + failures + 2 + shares))
    return total


@pytest.mark.parametrize("seed", range(3))
def test_runs_and_batches_equal_enumeration(seed):
    successes, failures = np.random.default_rng(seed).integers(4, size=(2, 3)).astype(float)
    counts, now = (
        (torch.tensor(successes)[None], torch.tensor(failures)[None]),
        batch_value(successes, failures, np.zeros(3, int)),
    )
    runs = [[batch_value(successes, failures, m * arm) - now for m in range(1, 7)] for arm in np.eye(3, dtype=int)]
    np.testing.assert_allclose(run_gains(*counts, 6)[0], runs, atol=1e-12)
    batches = [shares for shares in map(np.array, product(range(5), repeat=3)) if 0 < shares.sum() <= 4]
    best = max(batch_value(successes, failures, shares) - now - 0.002 * shares.sum() for shares in batches)
    task, tallies = make_task("Trial-v0", n_arms=3), torch.tensor(np.r_[successes, failures]).long()
    arms, results = torch.arange(3).repeat(2), torch.tensor([1.0, 0.0]).repeat_interleave(3)
    state = start(task).with_results(
        *(each.repeat_interleave(tallies, 0)[None] for each in (torch.eye(3)[arms], results))
    )
    assert make_agent("binoculars", task).worth(state).item() == pytest.approx(best, abs=1e-8)


def test_bellman_with_a_range_of_prices_is_optimal_at_each():
    ranged = make_task("Trial-v0", price=(0.001, 0.02), horizon=10)
    agent = make_agent("bellman", ranged)

    class At(Agent):
        def __init__(self, price):
            self.price = price

        def act(self, state, deterministic=True):
            return agent.act(state.but(price=torch.full((len(state), 1), self.price)))

    for price in (0.001, 0.0047, 0.02):
        fixed = make_task("Trial-v0", price=price, horizon=10)
        assert exact_value(fixed, At(price)) == pytest.approx(exact_value(fixed, "bellman"), abs=1e-5)


def test_an_exact_value_agrees_with_play_and_the_table_ranks_by_it(tmp_path):
    env = gym.make("Diagnosis-v0", price=0.05)
    exact = {name: exact_value(env, name) for name in ("edug", "binoculars", "bellman")}
    assert exact["bellman"] == pytest.approx(0.9202 - 3 * 0.05, abs=1e-3)
    result = compare(env, list(exact), 500)
    for name, value in exact.items():
        played = result.curve(name, "net_utility")
        assert abs(played.mean[-1] - value) < 3.5 * played.se[-1]
    text = str(result)
    assert "net utility" in text and "spent" in text and text.index("bellman") < text.index("edug")


def test_a_trial_is_drawn_with_its_map_of_stops(tmp_path):
    result = compare(gym.make("Trial-v0", horizon=8), ["edug", "fixed-size"], 20, out=tmp_path)
    assert (result.values("edug", "spent")[:, 1:] == 1).all() and (tmp_path / "stops.png").exists()


def test_edug_stops_exactly_when_no_step_pays():
    task = make_task("DecisionAL-v0", price=0.05, n_candidates=30)
    simulator, free = Simulator(task, task.sample(24, stream(0, "test"))), make_task("DecisionAL-v0", n_candidates=30)
    gains = make_agent("edug", free).score(simulator.state)
    for name in ("edug", "edug-per-cost"):
        action = make_agent(name, task).act(simulator.state)
        assert torch.equal(action, gains.argmax(1).where(gains.amax(1) > 0.05, 30)) and 0 < (action == 30).sum() < 24
    assert (make_agent("binoculars:q=2", task).act(simulator.state[action < 30][:3]) < 30).all()


def test_a_fixed_size_is_tuned_to_the_price():
    sizes = [
        make_agent("fixed-size:tune=24", make_task("TopK-v0", price=price, n_candidates=20)).size for price in (5, 1e-4)
    ]
    assert sizes[0] == 0 and sizes[1] > 4


def test_an_agent_that_depends_on_the_order_is_warned_of():
    class PlayTheWinner:
        def predict(self, obs):
            count = int(obs["history_mask"].sum())
            return int(obs["history_row"][count - 1] + 1 - obs["history_y"][count - 1]) % 2 if count else 0

    with pytest.warns(UserWarning, match="order"):
        exact_value(gym.make("Trial-v0", horizon=5), PlayTheWinner())


@pytest.mark.parametrize(("options", "cause"), [({"price": (0.001, 0.01)}, "one price"), ({"skew": 2}, "true prior")])
def test_no_exact_value_is_given_where_the_counts_would_miss_it(options, cause):
    with pytest.raises(Unsupported, match=cause):
        exact_value(gym.make("Trial-v0", **options), "edug")
