"""A suite gives the same scores however it is run, and its stored baselines belong to its tasks."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import trim_mean

from bed_envs import BedError
from bed_envs.adapters.registry import make_env, task_of
from bed_envs.core.fingerprint import changed
from bed_eval import seeds
from bed_eval.identity import array_digest
from bed_train import run_study
from bed_train.study.access import MODEL_FREE, Access
from bed_train.study.cells import play_once
from bed_train.study.cli import main
from bed_train.study.grid import read_grid
from bed_train.study.learners import Training
from bed_train.study.standings import scaled
from bed_train.study.stored import stored_baselines
from bed_train.study.suites import PLANNING, PLANNING_2, SEEDS, SUITES, suite_named
from bed_train.supervisor import net_utility

ANCHORS = {"planning-v1": "be520384", "design-v1": "3903b40b", "planning-v2": "4e6e9fb3"}

LEARNER = """
import gymnasium as gym
import numpy as np
from bed_agents import make_agent

def train(env, seed, steps):
    assert steps == 100_000
    return make_agent("edug" if seed else "random", env)

def greedy(env, seed):
    envs = gym.make_vec(env.spec, 4000, autoreset_mode="SameStep")
    envs.reset(seed=seed)
    while seed:
        envs.step(np.zeros(4000, int))
    return make_agent("edug", env)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "learner", raising=False)
    monkeypatch.setattr("bed_train.study.results.write_figures", lambda *_: None)
    Path("learner.py").write_text(LEARNER)


@pytest.mark.parametrize(("suite_name", "name"), [(suite.name, name) for suite in SUITES for name in suite.tasks])
def test_the_stored_baselines_belong_to_their_task(suite_name, name):
    suite, grid = suite_named(suite_name), read_grid({"suite": suite_name, "agents": ["random"]})
    task, stored = suite.tasks[name], stored_baselines(suite)
    env = make_env(task.id, **grid.table(name).env_kwargs)
    on_task = [each for each in stored.values() if name in each.scores]
    for baseline in on_task:
        is_ready = isinstance(baseline.runs[name]["agent"], str)
        assert baseline.scores[name].shape == (1 if is_ready else len(SEEDS), task.episodes)
    for text in {json.dumps(each.runs[name]["fingerprint"]) for each in on_task}:
        assert changed(json.loads(text), task_of(env)) is None
    assert stored[task.best].scores[name].mean() > stored[suite.zero].scores[name].mean()
    first_batch = grid.evaluation(name) | {"episodes": task.batch}
    curves = play_once(env, {"zero": suite.zero}, first_batch).agents["zero"].curves
    played = net_utility(curves, task.by_posterior)[:, -1]
    before = stored[suite.zero].scores[name][0, : task.batch]
    unpaired = np.abs(played - before[:, None]).mean() + 1e-6  # on a panel, every problem may score alike
    assert np.abs(played - before).mean() < 0.25 * unpaired  # another processor may round a tie the other way


def test_the_leaderboard_shows_the_stored_baselines(root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    from results import leaderboard

    page = (root / "docs/leaderboard.md").read_text()
    rows = [row for _, rows in leaderboard.tables().values() for row in rows]
    assert [row for row in rows if " | ".join(row) not in page] == []
    assert leaderboard.unsolved(PLANNING_2) in page and not [row for row in rows if "-" in row]


@pytest.mark.parametrize("name", [name for name, task in PLANNING_2.tasks.items() if task.hard])
def test_no_model_free_baseline_gets_half_way_on_a_hard_task(name):
    stored = stored_baselines(PLANNING_2)
    zero, one = (stored[anchor].scores[name].mean() for anchor in (PLANNING_2.zero, PLANNING_2.tasks[name].best))
    model_free = [
        each.scores[name].mean()
        for each in stored.values()
        if name in each.runs and Access(**each.runs[name]["access"][0]).track == MODEL_FREE
    ]
    assert len(model_free) >= 5 and max(model_free) < (zero + one) / 2


def test_a_suites_anchors_stay_as_they_were_stored():
    def anchors(suite):
        stored = stored_baselines(suite)
        return [stored[name].scores[key] for key, task in suite.tasks.items() for name in (suite.zero, task.best)]

    assert {suite.name: array_digest(*anchors(suite))[:8] for suite in SUITES} == ANCHORS


@pytest.mark.parametrize(("name", "optimum"), [("subtypes", 0.5 + 0.49 * 0.99**3), ("parity", 0.5 + 0.98**4 / 2)])
def test_the_hard_panels_best_plan_is_the_one_they_were_built_for(name, optimum):
    stored = stored_baselines(PLANNING_2)
    assert stored["bellman"].scores[name].mean() == pytest.approx(optimum, abs=1e-4)
    assert stored["edug"].scores[name].mean() < optimum - 0.15


def test_planning_v2_has_enough_problems_to_tell_its_anchors_apart():
    stored = stored_baselines(PLANNING_2)
    for name, task in PLANNING_2.tasks.items():
        span = (stored[task.best].scores[name] - stored["edug"].scores[name])[0]
        assert span.std() / len(span) ** 0.5 / span.mean() < (0.1 if name == "priced" else 0.05), name


def test_a_task_that_has_changed_is_refused(monkeypatch):
    monkeypatch.setattr("bed_envs.tasks.panels._positive_chance", lambda bit, accuracy: accuracy.where(bit, 0.5))
    with pytest.raises(BedError, match="Panels-v0 has other"):
        run_study({"suite": "planning-v1", "agents": ["random"]}, "out")


def test_one_command_gives_the_score_the_profile_and_the_differences(capsys):
    assert main(["--suite", "planning-v1", "--function", "learner:train", "--out", "out", "--workers", "0"]) == 0
    scores, stored = pd.read_csv("out/scores.csv"), stored_baselines(PLANNING)
    assert list(scores) == ["env", "agent", "seed", "score", "scaled"] and len(scores) == 3 * len(PLANNING.tasks)
    for row in scores.itertuples():
        zero, one = (stored[name].scores[row.env].mean() for name in ("edug", PLANNING.tasks[row.env].best))
        assert row.scaled == pytest.approx((row.score - zero) / (one - zero), abs=1e-4)
    standings = pd.read_csv("out/standings.csv", index_col="agent")
    assert standings.iqm["learner:train"] == pytest.approx(trim_mean(scores.scaled, 0.25))
    assert (standings.loc["edug (stored)"] == 0).all() and standings.panels["bellman (stored)"] == 1
    against = pd.read_csv("out/baselines.csv").query("env == 'all tasks'").set_index("other")
    assert against.difference["edug (stored)"] == pytest.approx(scores.scaled.mean())
    profile = pd.read_csv("out/profile.csv").query("agent == 'learner:train' and threshold == -0.5")
    assert profile.share.item() == pytest.approx((scores.scaled >= -0.5).mean())
    assert Path("out/profile.png").exists() and "planning-v1" in capsys.readouterr().out


def test_workers_change_no_score():
    ppo = {"algorithm": "PPO", "steps": 64, "n_envs": 8, "n_steps": 4, "batch_size": 32, "normalize": True}
    study = {"suite": "planning-v1", "tasks": ["trial-shifted"], "seeds": [0], "validation_episodes": 0}
    study |= {"agents": ["ppo", "edug", "random"], "train": {"ppo": ppo}}
    alone, together = run_study(study, "alone", workers=0), run_study(study, "together", workers=2)
    assert not alone.failures and alone.scores.equals(together.scores) and alone.baselines.equals(together.baselines)
    assert alone.scores.scaled[1] == pytest.approx(0, abs=1e-6) and "not the suite's score" in str(alone)


def test_a_tndp_plays_the_shifted_task_that_it_was_not_trained_on():
    study = {"suite": "planning-v1", "tasks": ["trial-shifted"], "seeds": [0], "validation_episodes": 0}
    results = run_study(study | {"agents": ["t"], "train": {"t": {"steps": 60, "batch_size": 2}}}, "out", workers=0)
    assert results.values("trial-shifted", "t")[0, :, 0].mean() == pytest.approx(1 / 4, abs=0.02)  # Beta(1/3, 1)


def test_a_stock_algorithm_stops_at_the_budget_within_its_rollout():
    options = {"algorithm": "PPO", "n_envs": 4, "n_steps": 64}
    training = Training.of("Trial-v0", {}, options, seed=0, validation_episodes=0, device="cpu", threads=1, budget=100)
    assert training.run(Path("run"))[0].num_timesteps == 104


def test_a_run_past_the_budget_fails_and_its_agent_gets_no_score():
    study = {"suite": "planning-v1", "tasks": ["trial-prices"], "seeds": [0, 1], "agents": ["mine"]}
    results = run_study(study | {"train": {"mine": {"function": "learner:greedy"}}}, "out", workers=0)
    ((place, reason),) = results.failures.items()
    assert place.seed == 1 and "budget of 100,000" in reason and "mine" not in list(results.standings.agent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"suite": "planing"}, "Unknown suite"),
        ({"envs": ["Trial-v0"]}, "leave out envs"),
        ({"episodes": 10}, "leave out episodes"),
        ({"env": {"trial": {"scale": [0.0, 2.0]}}}, "leave out env.trial.scale"),
        ({"tasks": ["Trial-v0"]}, "Unknown task"),
        ({"train": {"mine": {"steps": 100_001}}}, "steps, in this suite"),
        ({"train": {"mine": {"minutes": 1}}}, "leave out minutes"),
    ],
)
def test_what_a_suite_fixes_cant_be_changed(changes, message):
    with pytest.raises(BedError, match=message):
        run_study({"suite": "planning-v1", "agents": ["mine"], "train": {"mine": {}}} | changes, "out")


def test_the_interval_of_a_scaled_score_covers_the_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        luck, noise = 5 * rng.normal(size=200), rng.normal(size=(3, 200))
        zero, one, agent = luck + np.array([[0], [1], [0.7]]) + noise
        interval = seeds.mean([seeds.Runs(scaled(agent[None], zero, one), [str(i % 20) for i in range(200)])])
        covered.append(interval.low < 0.7 < interval.high and interval.se < 0.2)
    assert np.mean(covered) >= 0.88
