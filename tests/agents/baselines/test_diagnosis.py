"""Exact values, against those of an independent implementation in fixtures/diagnosis.json."""

import json
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch

from bed_agents import PoolAgent, make_agent
from bed_envs import BedError, make_task
from bed_eval import compare, exact_value

PANELS = json.loads((Path(__file__).parents[2] / "fixtures/diagnosis.json").read_text())
CASES = [(name, int(horizon)) for name, panel in PANELS.items() for horizon in panel["values"]]


class FixedTests(PoolAgent):
    def __init__(self, tests):
        self.tests = tests

    def score(self, state):
        return torch.zeros_like(state.candidates[..., 0]).index_fill(1, torch.tensor(self.tests), 1)


def batch_values(panel, batches):
    """The value of running each of `batches (G, q)` whatever the results."""
    positive, total = panel.p_positive[batches], 0
    for results in product([False, True], repeat=batches.shape[1]):
        joint = panel.prior * positive.where(torch.tensor(results)[:, None], 1 - positive).prod(1)
        total = total + (joint @ panel.utility).amax(1)
    return total


def myopic_range(agent, state):
    """The final value of EDUG under its worst and best ways of breaking ties."""
    if state.steps_left[0] == 0:
        return np.full(2, float((agent.predictor.posterior(state) @ agent.predictor.utility).max()))
    score, values = agent.score(state).masked_fill(~state.action_mask, -1)[0], []
    for test in (score > score.max() - 1e-9).nonzero():
        p = float(agent.predictor.posterior(state) @ agent.predictor.p_positive[test[0]])
        after = [state.with_rows(test[None], torch.full((1, len(score)), y)) for y in (0.0, 1.0)]
        low, high = (myopic_range(agent, replace(each, steps_left=state.steps_left - 1)) for each in after)
        values.append((1 - p) * low + p * high)
    return np.array([np.min(values, 0)[0], np.max(values, 0)[1]])


@pytest.mark.parametrize(("name", "horizon"), CASES)
def test_exact_values(name, horizon):
    given = {} if name == "default" else {key: PANELS[name][key] for key in ("prior", "p_positive", "utility")}
    task = make_task("Diagnosis-v0", horizon=horizon, **given)
    panel, batches = task.panel, torch.tensor(list(combinations(range(task.layout.n_candidates), horizon)))
    np.testing.assert_allclose(panel.p_positive, PANELS[name]["p_positive"])
    fixed = batch_values(panel, batches)
    start = task.sample(1, torch.Generator()).state
    worst, best = myopic_range(make_agent("edug", task), start)
    ours = {
        "no_test": float(task.utility.best(task.utility.believe(start, panel))[1]),
        "random": float(fixed.mean()),
        "best_fixed_batch": exact_value(task, FixedTests(batches[fixed.argmax()].tolist())),
        "eig": exact_value(task, make_agent("eig", task)),
        "optimal": exact_value(task, make_agent("bellman", task)),
        "myopic_worst_ties": worst,
        "myopic_best_ties": best,
    }
    assert ours == pytest.approx(PANELS[name]["values"][str(horizon)], abs=1e-6)
    assert exact_value(task, "lookahead") == pytest.approx(ours["optimal"], abs=1e-6)
    planned = make_agent("binoculars", task).worth(start).item()
    assert planned == pytest.approx(ours["best_fixed_batch"] - ours["no_test"], abs=1e-9)
    assert (
        ours["best_fixed_batch"] - 1e-9 <= exact_value(task, make_agent("binoculars", task)) <= ours["optimal"] + 1e-9
    )


def test_the_simulator_agrees_with_the_exact_values():
    result, task = compare("Diagnosis-v0", ["bellman", "binoculars", "random"], 2000), make_task("Diagnosis-v0")
    assert exact_value(task, make_agent("binoculars", task)) == pytest.approx(0.607, abs=5e-4)
    assert [result.curve(name).mean[-1] for name in result.agents] == pytest.approx([0.920, 0.607, 0.486], abs=0.035)


def test_the_shipped_pair_shows_the_split():
    task = make_task("Diagnosis-v0")
    assert [exact_value(task, make_agent(name, task)) for name in ("tndp", "tndp-myopic")] == pytest.approx(
        [0.92, 0.60], abs=0.01
    )


def test_a_problem_too_large_is_refused_by_bellman_and_planned_by_the_others():
    task = make_task("Diagnosis-v0", prior=[0.5, 0.5], p_positive=[[0.3, 0.6]] * 60, utility=np.eye(2), horizon=20)
    with pytest.raises(BedError, match=r"too (large|many|much)"):
        make_agent("bellman", task)
    start = task.sample(1, torch.Generator()).state
    myopic, batch, ahead = (make_agent(name, task).worth(start) for name in ("edug", "binoculars:q=10", "lookahead"))
    assert myopic.item() == pytest.approx(0.15) and myopic < batch < ahead < 0.5
