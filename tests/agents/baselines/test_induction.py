"""Backward induction with three results a test, shared fees and a budget, against a plain recursion."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest

from bed_agents import make_agent
from bed_envs import BedError
from bed_envs.adapters.observations import to_state
from bed_envs.tasks import clinic


@pytest.mark.parametrize(("price", "budget"), [(0.001, None), (0.0002, 160)])
def test_the_value_of_a_workup(price, budget):
    tables, costs = clinic.tables(), list(clinic.COSTS.values())
    chances, payoffs = tables.chances.double().numpy(), tables.payoffs.double().numpy()

    @cache
    def value(results, spent):
        joint = np.prod([chances[result] for result in results], 0) / 9
        done, best = {test for test, _ in results}, (joint @ payoffs).max()
        for test in set(range(7)) - done:
            cost = costs[test] + 20 * (test in (2, 3) and not done & {2, 3})
            if spent + cost <= (budget or np.inf):
                after = sum(value(results | {(test, result)}, spent + cost) for result in range(3))
                best = max(best, after - price * cost * joint.sum())
        return best

    env = gym.make("Workup-v0", price=price, budget=budget)
    seen, _ = env.reset(seed=0)
    age = int(seen["history_y"][0]) + 1
    best = value(frozenset({(0, age)}), 0) / chances[0, age].mean()
    assert float(make_agent("bellman", env).score(to_state(seen)).max()) == pytest.approx(best, abs=1e-6)


def test_a_large_model_is_refused():
    with pytest.raises(BedError, match="too large to solve exactly"):
        make_agent("bellman", "Exam-v0")
