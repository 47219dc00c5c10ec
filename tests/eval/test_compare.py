import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from bed_agents import TNDP, make_agent
from bed_envs import BedError
from bed_eval import Comparison, compare, exact_value
from bed_eval.cli import main
from bed_eval.statistics import estimate


class AlwaysZero:
    def predict(self, obs):
        assert obs["history_y"].ndim == 1
        return 0, None


class Fragile:
    def __init__(self, calls):
        self.calls = calls

    def predict(self, obs, action_masks):
        self.calls -= 1
        if self.calls < 0:
            raise RuntimeError("out of ideas")
        return action_masks.argmax(), None


def test_intervals_against_scipy():
    values = np.random.default_rng(0).normal(size=(6, 5))
    for ours, sample in (
        (estimate(values.ravel()), values.ravel()),
        (estimate(values.ravel(), np.repeat(np.arange(6), 5)), values.mean(1)),
    ):
        assert (ours.se, ours.low, ours.high) == pytest.approx(
            (stats.sem(sample), *stats.ttest_1samp(sample, 0).confidence_interval())
        )


def test_problems_are_paired_and_any_predict_works():
    env = gym.make("DecisionAL-v0", horizon=4)
    nearest = make_agent("nearest", env)
    outside = type("Outside", (), {"predict": lambda self, obs, **options: nearest.predict(obs, **options)})()
    result = compare(env, ["nearest", outside, AlwaysZero()], 20)
    assert result.values("Outside", "expected_utility") == pytest.approx(
        result.values("nearest", "expected_utility"), abs=1e-5
    )
    assert result.summary()["agents"]["AlwaysZero"]["repeated_share"] == 0.75
    assert (
        result.values("nearest", "log_likelihood")
        != compare(env, ["nearest"], 20, seed=1).values("nearest", "log_likelihood")
    ).all()


def test_a_common_predictor_decides_for_all():
    own, common = (compare("DecisionAL-v0", ["random", "tndp-rs"], 20, predictor=p) for p in (None, "tndp"))
    assert [result.predictor for result in own.agents.values()] == ["GP", "TNDP"]
    assert (common.values("random", "expected_utility") == own.values("tndp-rs", "expected_utility")).all()


def test_a_failure_keeps_the_rest_and_resuming_finishes_it(tmp_path):
    env, options = gym.make("DecisionAL-v0", horizon=2), {"episodes": 8, "batch": 2}
    broken = compare(env, {"mine": Fragile(14), "random": "random", "typo": "rnadom"}, out=tmp_path, **options)
    assert (
        list(broken.agents) == ["random"] and "out of ideas" in broken.failures["mine"] and "FAILED typo" in str(broken)
    )
    assert Comparison.load(tmp_path).failures == broken.failures
    with pytest.raises(BedError, match="not empty"):
        compare(env, ["random"], out=tmp_path, **options)
    with pytest.raises(BedError, match="seed=0"):
        compare(env, ["random"], out=tmp_path, seed=1, resume=True, **options)
    resumed = compare(env, {"mine": Fragile(16)}, out=tmp_path, resume=True, **options)  # too few calls for all
    assert (
        resumed.values("mine", "expected_utility")
        == compare(env, {"mine": Fragile(99)}, **options).values("mine", "expected_utility")
    ).all()


def test_files_round_trip_and_names_stay_text(tmp_path, small_data):
    name, env = "=1+1 [bold] $x^$", gym.make("TopKHPO-v0", data=small_data / "hpob", split="test", horizon=3)
    result = compare(env, {name: "random", "NA": "ei"}, out=tmp_path)
    loaded, table = Comparison.load(tmp_path), pd.read_csv(tmp_path / "episodes.csv")
    assert str(loaded) == str(result) and name in str(result) and "2 data sets" in str(result)
    assert len(table) == 2 * 10 * 4 and table.agent[0] == f"'{name}"
    summary = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert summary["agents"][name]["utility"]["mean"] == pytest.approx(
        table[:40].groupby("step").utility.mean().tolist()
    )
    assert {path.name for path in tmp_path.glob("*.png")} == {"utility.png", "calibration.png", "regret.png"}


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_agents.py").write_text(
        "from bed_agents import make_agent\ndef build(env): return make_agent('ei', env)"
    )
    base = ["TopK-v0", "--episodes", "3", "--env-kwargs", "horizon=2", "--agents"]
    assert main([*base, "my_agents:build", "ucb:kappa=1"]) == 0 and main([*base, "random", "bellman"]) == 1
    assert (tmp_path / "runs/eval-2/results.json").exists() and "FAILED bellman" in capsys.readouterr().out
    for arguments, message in [
        (["Top-v0", "--agents", "ei"], "'TopK-v0'"),
        ([*base, "ie"], "Unknown agent"),
        ([*base, "ei", "--device", "gpu"], "'gpu'"),
    ]:
        assert main(arguments) == 2 and message in capsys.readouterr().err


def test_resuming_never_reuses_a_batch_of_other_weights(tmp_path):
    env, results = gym.make("DecisionAL-v0", horizon=2), []
    for seed in (0, 1):
        agent = TNDP("TNDPPolicy", env, seed=seed, gp_features=False)  # with them, both would start as the GP
        results.append(compare(env, ["random"], 4, predictor=agent.predictor, out=tmp_path, resume=True))
    assert (results[0].values("random", "expected_utility") != results[1].values("random", "expected_utility")).all()


def test_an_outside_agent_is_always_asked_and_may_use_gradients():
    class Wrapper:
        policy = make_agent("bellman", "Diagnosis-v0")

        def predict(self, obs):
            torch.ones(1, requires_grad=True).sum().backward()
            return 11, None

    assert exact_value("Diagnosis-v0", Wrapper()) == pytest.approx(0.2756)


def test_a_problem_that_recurs_is_played_again(tmp_path, small_data):
    env = gym.make("TopKHPO-v0", data=small_data / "hpob", split="test", horizon=5)
    first, second = np.split(compare(env, ["random"], 20, batch=10, out=tmp_path).values("random"), 2)
    assert (first[:, 0] == second[:, 0]).all() and (first[:, -1] != second[:, -1]).any()
