"""Panels-v0 and its optimum, against a recursion that reads nothing but the observation."""

import gymnasium as gym
import numpy as np
import pytest

from bed_agents import make_agent
from bed_eval import compare

PAYOFFS = np.eye(4)[np.arange(16) % 4]


def optimum(joint, tests, steps, price=0.0):
    now = (joint @ PAYOFFS).max()
    if steps == 0:
        return now
    values = [
        sum(optimum(joint * chance, tests[:at] + tests[at + 1 :], steps - 1, price) for chance in (test, 1 - test))
        for at, test in enumerate(tests)
    ]
    return max(now, max(values) - price * joint.sum())


def earned(agent, seen, steps, price):
    """An agent's exact net value, over every result that it may meet."""
    joint, done = seen["context"].astype(float), int(seen["history_mask"].sum())
    for design, result in zip(seen["history_x"][:done, :16].astype(float), seen["history_y"], strict=False):
        joint = joint * (design if result else 1 - design)
    test = int(agent.predict(seen)[0]) if done < steps else 10
    if test == 10:
        return (joint @ PAYOFFS).max()
    total = -price * joint.sum()
    for result in (0, 1):
        after = {name: value.copy() for name, value in seen.items()}
        after["history_x"][done], after["history_y"][done] = seen["candidates"][test], result
        after["history_mask"][done], after["action_mask"][test] = 1, 0
        after["steps_left"] -= 1
        if "budget_left" in after:
            after["budget_left"] -= 1
        total += earned(agent, after, steps, price)
    return total


@pytest.mark.parametrize(
    ("options", "steps"), [({"horizon": 3}, 3), ({"horizon": 3, "price": 0.1}, 3), ({"budget": 2}, 2)]
)
def test_bellman_earns_each_problems_optimum(options, steps):
    env, price = gym.make("Panels-v0", **options), options.get("price", 0.0)
    agent = make_agent("bellman", env)
    for seed in range(3):
        seen, _ = env.reset(seed=seed)
        best = optimum(seen["context"].astype(float), list(seen["candidates"][:, :16].astype(float)), steps, price)
        assert earned(agent, seen, steps, price) == pytest.approx(best, abs=1e-6)


def test_the_posterior_is_calibrated_and_planning_pays():
    played = compare("Panels-v0", ["edug", "bellman"], 1000)
    for agent in played.agents:
        surprise = played.estimate((played.values(agent) - played.values(agent, "expected_utility"))[:, -1])
        assert abs(surprise.mean) < 3 * surprise.se
    assert played.difference("bellman", "edug", metric="expected_utility").low > 0.08
    assert len(set(played.record("bellman").rows[:, 0])) == 10
