"""The dose escalation example, against independent implementations of its rules."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.optimize import isotonic_regression
from scipy.stats import binom

from bed_agents import Live
from bed_eval import compare

PATH = Path(__file__).parents[4] / "examples/escalation.py"


@pytest.fixture(scope="module")
def example():
    yield runpy.run_path(str(PATH))
    del gym.registry["Escalation-v0"]


@pytest.mark.parametrize(
    ("agent", "price", "trials", "right", "too_high", "published"),
    [("boin", 0, 4000, 0.493, 6.8, 0.578), ("edug", None, 1000, 0.555, 9.8, 0.640)],
)
def test_the_figures_of_a_separate_simulation(example, agent, price, trials, right, too_high, published):
    found, noise = example["characteristics"](agent, trials, price=price), 3 / trials**0.5
    assert found["prior"] == pytest.approx(right, abs=0.5 * noise)
    assert found["too high"] == pytest.approx(too_high, abs=11 * noise)
    assert found["mean of four"] == pytest.approx(published, abs=0.35 * noise)


@pytest.mark.parametrize(
    ("agent", "price", "trials"),
    [("3+3", 0, 10_000), ("boin", 0, 10_000), ("random", None, 10_000), ("edug", None, 500), ("lookahead", None, 4)],
)
def test_no_agent_tries_to_skip_a_dose(example, agent, price, trials):
    record = compare(gym.make("Escalation-v0", price=price), [agent], trials).record(agent)
    ran = record.rows >= 0  # a forbidden pick would leave a gap
    assert (record.rows[:, 0] == 0).all() and (ran[:, :-1] >= ran[:, 1:]).all() and (price == 0 or ran.all())
    assert abs(np.diff(record.rows))[ran[:, 1:]].max() == 1


def test_the_isotonic_regression_is_scipys(example):
    rates, weights = torch.rand(2, 50, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = [isotonic_regression(row, weights=weight).x for row, weight in zip(rates, weights, strict=True)]
    np.testing.assert_allclose(example["isotonic"](rates, weights), expected)


@pytest.mark.parametrize(
    ("agent", "toxicities", "doses", "selected"),
    [
        ("3+3", [0, 1, 0, 2], [1, 2, 2, 3], 2),
        ("3+3", [0, 2, 1], [1, 2, 1], 1),
        ("3+3", [1, 1], [1, 1], 0),
        ("boin", [0, 0, 1, 0, 3, 0, 1, 1, 1, 1, 1, 1], [1, 2, 3, 2, 3, *[2] * 7], 2),
        ("boin", [3], [1], 0),
    ],
)
def test_the_protocols_follow_their_tables(example, agent, toxicities, doses, selected):
    rule = example["BOIN" if agent == "boin" else "ThreePlusThree"](gym.make("Escalation-v0", price=0).unwrapped.task)
    live = Live(gym.make("Escalation-v0", price=0, predictor=rule), rule)
    for count in toxicities:
        live.tell(live.ask(), count)
    assert (live.frame()["design"].tolist(), live.ask(), live.decide().decision) == (doses, None, selected)


def test_a_trial_typed_in_cohort_by_cohort_follows_the_myopic_rule_by_enumeration(example):
    live = Live("Escalation-v0", "edug")
    prior = live.task.model.prior
    toxicity, best = (prior.values(prior.atoms)[name].numpy() for name in ("toxicity", "best"))
    chances, is_best = binom.pmf(np.arange(4)[:, None, None], 3, toxicity.T), np.eye(7)[best.astype(int)]
    weights, dose = np.full(20, 0.05), 0
    for count in [0, 0, 1, 0, 2, 1, 0, 0, 1, 3, 0, 1]:
        worth = ((weights * chances) @ is_best).max(2).sum(0) - 0.03 * (np.arange(1, 7)[:, None] > best) @ weights
        dose = max((each for each in range(1, 7) if abs(each - dose) <= 1), key=lambda each: worth[each - 1])
        assert live.ask() == dose
        live.tell(dose, count)
        weights = weights * chances[count, dose - 1] / (weights @ chances[count, dose - 1])
    assert live.ask() is None and live.decide().decision == (weights @ is_best).argmax()
    assert live.posterior().loc["best", "mean"] == pytest.approx(weights @ best, abs=1e-5)
