"""Exact values of an agent that depends on the order of its results."""

from fractions import Fraction

import gymnasium as gym
import pytest

from bed_agents.core.agent import Agent, Unsupported
from bed_eval import exact_value

pytestmark = pytest.mark.filterwarnings("ignore:.*listing every history")


class FollowsItsFirstResult(Agent):
    """Treats two patients on arm 0, and all others on the arm that the first result names."""

    def act(self, state, deterministic=True):
        if state.history_y.shape[1] < 2:
            return 0 * state.steps_left.long()
        return state.history_y[:, 0].long()


def by_recursion(horizon, history=()):
    def mean(arm):
        results = [result for each, result in history if each == arm]
        return Fraction(sum(results) + 1, len(results) + 2)

    if len(history) == horizon:
        return max(mean(0), mean(1))
    arm = history[0][1] if len(history) >= 2 else 0
    lost, won = (by_recursion(horizon, (*history, (arm, result))) for result in (0, 1))
    return mean(arm) * won + (1 - mean(arm)) * lost


def test_an_agent_that_reads_the_order_has_the_value_of_its_whole_tree():
    value = exact_value(gym.make("Trial-v0", horizon=7, price=0.002), FollowsItsFirstResult())
    assert value == pytest.approx(float(by_recursion(7)) - 7 * 0.002, abs=1e-6)


def test_too_many_orders_are_refused(monkeypatch):
    monkeypatch.setattr("bed_eval.exact.MAX_HISTORIES", 100)
    with pytest.raises(Unsupported, match="order of its results"):
        exact_value(gym.make("Trial-v0"), FollowsItsFirstResult())
