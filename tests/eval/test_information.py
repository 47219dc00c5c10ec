"""The value of information against closed forms and enumeration."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Bernoulli, Independent, Normal

from bed_envs import BedError, ModelTask
from bed_eval import value_of_information
from bed_eval.cli import main


def reading(effect, noise):
    return Normal(effect, noise[..., 0])


def normal_gain(mean, sd):
    """E max(0, X) less max(0, E X)."""
    return sd * stats.norm.pdf(mean / sd) - abs(mean) * stats.norm.cdf(-abs(mean) / sd)


@pytest.mark.parametrize("mean", [0.0, 0.4])
def test_a_choice_has_the_normal_closed_form(mean):
    decision = {"utility": lambda adopt, effect: adopt * effect, "decisions": [0, 1]}
    found = value_of_information(
        ModelTask(Normal(mean, 1.0), reading, candidates=[1, 3], horizon=1, **decision), [1, 10, 500]
    )
    table = found.table
    exact = normal_gain(mean, (1 + table["design"] ** 2 / table["size"]) ** -0.5)
    assert found.perfect == pytest.approx(normal_gain(mean, 1), rel=0.03)
    assert (abs(table["value"] - exact) < 3.5 * table["se"]).all() and (table["se"] < 0.015 * found.perfect).all()


def test_an_estimate_gains_the_fall_in_variance_and_pays_for_cost_and_harm():
    terms = {"cost": lambda x: 2 / x[..., 0], "harm": lambda effect, x: 0.01 * effect.square()}
    task = ModelTask(Normal(0.0, 1.0), reading, bounds={"noise": (1, 4)}, estimate=lambda effect: effect, **terms)
    found = value_of_information(task, 4, designs=[2], studies=200)
    row = found.table.iloc[0]
    assert [found.perfect, *row[["noise", "value", "cost", "harm", "net"]]] == pytest.approx(
        [1, 2, 0.5, 4, 0.04, 0.46], rel=0.04
    )


def test_a_result_sharper_than_the_draws_reveals_no_other_parameter():
    def first_two(theta, x):
        return Independent(Normal(theta[..., :2], 1e-3 * x), 1)

    task = ModelTask(Normal(torch.zeros(4), 1.0), first_two, candidates=[1], estimate=lambda theta: theta, horizon=1)
    assert value_of_information(task, [1], studies=100).table["value"][0] == pytest.approx(0.5, abs=0.03)


def test_a_finite_model_is_enumerated_for_a_decision_and_for_information():
    def coin(sick, x):
        return Bernoulli(0.2 + 0.6 * sick + 0 * x[..., 0])

    joint = stats.binom.pmf(np.arange(6)[:, None], 5, [0.2, 0.8]) * [0.7, 0.3]
    guess = ModelTask(Bernoulli(0.3), coin, candidates=[0], horizon=1, utility=torch.eq, decisions=[0, 1])
    found = value_of_information(guess, [5])
    assert [found.perfect, found.table["value"][0]] == pytest.approx([0.3, joint.max(1).sum() - 0.7], abs=0.008)
    found = value_of_information(ModelTask(Bernoulli(0.3), coin, candidates=[0], horizon=1, utility="information"), [5])
    mutual = stats.entropy(joint.sum(0)) + stats.entropy(joint.sum(1)) - stats.entropy(joint.ravel())
    assert [found.perfect, found.table["value"][0]] == pytest.approx([stats.entropy([0.3, 0.7]), mutual], abs=0.03)


def test_information_about_a_real_number_has_no_ceiling():
    task = ModelTask(Normal(0.0, 1.0), reading, candidates=[1], horizon=1, utility="information")
    found = value_of_information(task, [3], studies=500)
    assert found.perfect == math.inf and found.table["value"][0] == pytest.approx(math.log(4) / 2, abs=0.07)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("TopK-v0", {}, "needs a ModelTask"),
        ("Dosing-v0", {"sizes": [0]}, "a size"),
        ("Dosing-v0", {"designs": [25]}, "outside the bounds"),
        ("Dosing-v0", {"designs": [[1, 2]]}, r"shape \(N, 1\)"),
    ],
)
def test_bad_input_is_named(env, options, message):
    with pytest.raises(BedError, match=message):
        value_of_information(env, **options)


def test_the_command_prints_a_row_for_each_design_and_size(capsys):
    assert main(["Dosing-v0", "--sizes", "1", "2", "--episodes", "100"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Value of perfect information: 0.05") and len(lines) == 3 + 8 * 2


def test_any_density_gives_what_the_normals_shortcut_does():
    def wrapped(effect, noise):
        return Independent(reading(effect, noise), 0)

    tasks = [ModelTask(Normal(0.0, 1.0), each, bounds=[(1, 2)], estimate=abs) for each in (reading, wrapped)]
    fast, general = (value_of_information(task, [2, 6], [1.5], studies=100).table["value"] for task in tasks)
    assert fast.tolist() == pytest.approx(general.tolist(), rel=1e-4)
