"""Results that differ by less than float32 can tell at their size."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Normal

from bed_agents import Live
from bed_envs import BedError, ModelTask
from bed_eval import compare

POINTS = np.array([0.0, 0.2, 0.45, 0.8, 1.0])
BOX = {"bounds": [(0, 1)]}


def told(live, results):
    for point, result in zip(POINTS, results, strict=True):
        live.tell(point, result)
    return live


@pytest.mark.parametrize("agent", ["ei", "edug"])
def test_a_search_for_the_best_point_ignores_a_common_part(agent):
    heights = -((POINTS - 0.6) ** 2)
    plain, raised = (told(Live("BayesOpt-v0", agent, function=sum, **BOX), base + heights) for base in (0, 1e9))
    assert (raised.decide().decision, raised.decide().expected_utility) == ([0.45], 1e9 + heights[2])
    assert raised.ask() == pytest.approx(plain.ask(), abs=0.01) and 0.45 < raised.ask() < 0.8
    raised.correct(0, 1e9 + 1)
    assert raised.decide().decision == [0.0]


def test_an_integral_keeps_what_lies_on_a_large_base():
    live = told(Live("Quadrature-v0", "random", integrand=sum, **BOX), 1e9 + 6 * POINTS)
    assert live.decide().decision - 1e9 == pytest.approx(3, abs=0.1)


def test_an_env_names_the_best_point_of_such_a_function():
    env = gym.make("BayesOpt-v0", function=lambda x: 1e9 + x[0], optimum=1e9 + 2, **BOX)
    start = env.reset(seed=0)[1]["decision"][0]
    _, reward, _, _, info = env.step(np.ones(1, np.float32))
    assert info["decision"] == [1.0] and reward == pytest.approx(1 - start, abs=1e-5)
    assert info["gap"] == pytest.approx((1 - start) / (2 - start), abs=1e-5)


def test_a_compared_agent_finds_the_same_with_and_without_a_common_part():
    def best(base):
        env = gym.make("BayesOpt-v0", function=lambda x: base + x[0] - x[0] ** 2, horizon=1, **BOX)
        return compare(env, ["ei"], episodes=1).values("ei")[0, -1] - base

    assert best(1e9) == pytest.approx(best(0), abs=1e-3)


def test_a_prior_that_torch_has_rounded_away_is_refused():
    def clock(centre):
        prior = Normal(centre, 2.0)
        return ModelTask(
            prior, lambda theta, x: Normal(theta, x[..., 0]), bounds=[(1, 2)], estimate=lambda theta: theta
        )

    with pytest.raises(BedError, match="float64"):
        clock(9192631770.0)
    live = Live(clock(torch.tensor(9192631770.0, dtype=torch.float64)), "random")
    live.tell(2, 9192631772)
    assert live.decide().decision == pytest.approx(9192631771, abs=0.2)
