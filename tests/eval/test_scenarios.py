"""Operating characteristics, against closed forms."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import Bernoulli, Independent, Normal

from bed_envs import BedError, ModelTask
from bed_eval import Comparison, Scenarios, compare
from bed_eval.cli import main

PATIENTS = 4


class Always:
    batched = True

    def __init__(self, row):
        self.row = row

    def predict(self, obs):
        return np.full(len(obs["steps_left"]), self.row), None


class UntilSuccess:
    batched = True

    def predict(self, obs):
        return np.where(obs["history_y"].sum(1) > 0, 2, 0), None


def z_test():
    """With a prior of 0.2 on an effect of 1, approval needs a sum of results above n / 2 + ln 4."""
    return ModelTask(
        {"works": Bernoulli(0.2)},
        lambda theta, dose: Normal(theta["works"].float(), 1.0),
        candidates=[10, 20],
        decisions=["reject", "approve"],
        utility=lambda approve, theta: approve == theta["works"],
        harm=lambda theta, dose: 0.001 * dose[..., 0] * (1 - theta["works"]),
        repeats=True,
        horizon=PATIENTS,
    )


@pytest.fixture(autouse=True)
def no_figures_of_each(monkeypatch):
    monkeypatch.setattr("bed_eval.figures.write_figures", lambda *_: None)


@pytest.fixture(scope="module")
def tested():
    scenarios = {"null": {"works": 0}, "works": {"works": 1}, "even": {"works": Bernoulli(0.5)}, "prior": None}
    return compare(z_test(), {"low": Always(0), "high": Always(1)}, 4000, scenarios=scenarios)


def test_type_one_error_and_power_are_the_z_test_s(tested):
    size, power = stats.norm.sf(PATIENTS / 2 + np.log(4), [0, PATIENTS], PATIENTS**0.5)
    exact = np.array([size, power, (size + power) / 2, 0.8 * size + 0.2 * power])
    approved = tested.frame().query("agent == 'low' and of == 'approve'")
    assert (abs(approved["mean"] - exact) < 3 * approved.se).all()
    assert tested.decisions("low").sum(axis=1).tolist() == pytest.approx([1] * 4)
    wilson = stats.binomtest(round(approved["mean"].iloc[0] * 4000), 4000).proportion_ci(method="wilson")
    assert approved[["low", "high"]].iloc[0].tolist() == pytest.approx(list(wilson), abs=1e-5)


def test_net_utility_is_charged_the_true_harm(tested):
    totals = tested.totals("high")
    assert totals.harm[["null", "works"]].tolist() == pytest.approx([0.02 * PATIENTS, 0])
    assert totals.net_utility.tolist() == pytest.approx((totals.utility - totals.harm).tolist())
    assert tested.runs("high").loc["null"].to_dict() == {10: 0, 20: PATIENTS}
    assert tested["null"].difference("high", "low", metric="harm").mean == pytest.approx(0.01 * PATIENTS)
    assert "net utility" in str(tested["null"]) and "approve" in str(tested)


def test_records_keep_the_truth_and_scenarios_share_their_noise(tested):
    null, works, even = (tested[name].record("low") for name in ("null", "works", "even"))
    np.testing.assert_allclose(works.outcomes, null.outcomes + 1, atol=1e-5)
    np.testing.assert_allclose(even.outcomes, null.outcomes + even.truth["works"][:, None], atol=1e-5)
    alone = compare(z_test(), {"low": Always(0)}, 4000)
    assert (alone.values("low") == tested["prior"].values("low")).all()


def test_the_size_of_a_study_that_stops_is_geometric():
    result = compare(gym.make("Trial-v0", horizon=5), [UntilSuccess()], 4000, scenarios={"rare": [0.3, 0.9]})
    size = result.frame().query("measure == 'experiments'").iloc[0]
    assert abs(size["mean"] - (1 - 0.7**5) / 0.3) < 3 * size.se
    assert result["rare"].record("UntilSuccess").truth["rates"][0] == pytest.approx([0.3, 0.9])


def test_a_box_is_counted_in_fifths_and_results_may_be_vectors():
    task = ModelTask(
        Normal(0.0, 1.0),
        lambda mean, x: Independent(Normal(torch.stack([mean + 0 * x[..., 0]] * 2, -1), 1.0), 1),
        bounds={"dose": (0, 50)},
        estimate=lambda mean: mean,
        horizon=2,
    )
    result = compare(task, ["random"], 300, batch=300, scenarios={"one": 1.0})
    assert list(result.runs("random")) == [f"dose {low} to {low + 10}" for low in range(0, 50, 10)]
    assert result.runs("random").to_numpy() == pytest.approx(0.4, abs=0.12)
    assert result.decisions("random").loc["one", 0] == pytest.approx(4 / 5, abs=0.08)  # the shrinkage of 4 numbers
    assert result["one"].record("random").outcomes.shape == (300, 2, 2)


@pytest.mark.parametrize(
    ("scenarios", "message"),
    [
        ({"fine": {"works": 0}, "typo": {"work": 1}}, "scenario 'typo'.*Did you mean 'works'"),
        ({"two": {"works": [0, 1]}}, "scenario 'two'.*shape"),
        ({"works": 1}, "scenario 'works'.*dict"),
        ([{"works": 1}], "by name"),
        ({}, "by name"),
    ],
)
def test_a_bad_scenario_is_named_before_anything_is_written(scenarios, message, tmp_path):
    with pytest.raises(BedError, match=message):
        compare(z_test(), ["random"], 2, scenarios=scenarios, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_folder_opens_resumes_and_keeps_names_as_text(tmp_path):
    options = {"scenarios": {"=1+1": {"works": 0}, "../up": {"works": 1}}, "out": tmp_path / "out"}
    result = compare(z_test(), {"$a^$": "random", "typo": "rnadom"}, 20, **options)
    loaded = Scenarios.load(tmp_path / "out")
    assert str(loaded) == str(result) and list(loaded.failures) == ["typo"]
    assert (loaded["../up"].record("$a^$").truth["works"] == 1).all()
    assert pd.read_csv(tmp_path / "out/characteristics.csv").scenario[0] == "'=1+1"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with pytest.raises(BedError, match=r"Scenarios\.load"):
        Comparison.load(tmp_path / "out")
    with pytest.raises(BedError, match="not empty"):
        compare(z_test(), ["random"], 20, **options)
    options["scenarios"]["=1+1"] = {"works": 1}
    with pytest.raises(BedError, match="was run with truth"):
        compare(z_test(), ["random"], 20, resume=True, **options)


def test_a_file_of_the_user_is_not_replaced(tmp_path):
    (tmp_path / "characteristics.csv").write_text("mine")
    with pytest.raises(BedError, match=r"characteristics\.csv"):
        compare("Diagnosis-v0", ["random"], 2, scenarios={"first": 0}, out=tmp_path, overwrite=True)


def test_the_command_reads_truths_from_words_files_and_modules(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a.toml").write_text("\ufeffsure = [0, 1]\n")
    (tmp_path / "b.json").write_text(json.dumps({"prior": None}))
    (tmp_path / "our_truths.py").write_text("import torch\nRARE = {'rare': torch.distributions.Beta(1.0, 9.0)}\n")
    command = ["Trial-v0", "--agents", "fixed-size", "--episodes", "9", "--scenarios"]
    assert main([*command, "null=[0.5,0.5]", "a.toml", "b.json", "our_truths:RARE"]) == 0
    decisions = Scenarios.load("runs/eval-1").decisions("fixed-size")
    assert list(decisions.index) == ["null", "sure", "prior", "rare"] and decisions.loc["sure"].tolist() == [0, 1]
    for words in (["a.toml", "a.toml"], ["null=[0.5]"], ["null"], ["none.toml"], ["a.toml", "--exact"]):
        assert main([*command, *words]) == 2
    assert "given twice" in capsys.readouterr().err
