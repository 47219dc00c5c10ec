"""Files written by release 0.2.0, frozen in fixtures/release-0.2.0. Later releases open them whole."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from bed_agents import TNDP, Experiment, make_agent
from bed_envs import Simulator, make_task
from bed_envs.support.seeding import stream
from bed_eval import Comparison
from bed_train import Plan, run_study, train
from tests.release.record import FOLDER, RUNS, SMALL, STOCK, STUDY, episodes, held

RECORD = json.loads((FOLDER / "record.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "files"))


def assert_plays_as_it_did(agent, name, env_id, options):
    before = RECORD["played"][name]
    for step, (now, then) in enumerate(zip(episodes(agent, env_id, options, before), before, strict=True)):
        for part in ["action"] if env_id == "LocationFinding-v0" else then:  # its search for a decision has changed
            np.testing.assert_allclose(now[part], then[part], rtol=2e-3, atol=2e-3, err_msg=f"{part} at step {step}")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_acts_and_predicts_as_it_did(name):
    assert_plays_as_it_did(TNDP.load(f"runs/{name}", device="cpu"), f"runs/{name}", *RUNS[name])


def test_a_mixture_believes_what_it_did():
    agent, task = TNDP.load("runs/mixture", device="cpu"), make_task("LocationFinding-v0", horizon=3)
    simulator = Simulator(task, task.sample(200, stream(0, "x")), agent.predictor)
    for _ in range(3):
        simulator.step(agent.act(simulator.state))
    assert simulator.belief.mean[0].tolist() == pytest.approx([0.1475, 0.0215, -0.0063, 0.0974], abs=2e-3)
    assert simulator.belief.var[0].tolist() == pytest.approx([2.1915, 2.6548, 2.2075, 2.2627], abs=2e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_accepted_on_its_own_task(name):
    env_id, options = RUNS[name]
    env = gym.make(env_id, **options)
    action, _ = make_agent(f"runs/{name}", env).predict(env.reset(seed=0)[0], deterministic=True)
    np.testing.assert_allclose(action, RECORD["played"][f"runs/{name}"][0]["action"], atol=2e-3)


@pytest.mark.parametrize("name", ["network", "outlook-trial", "mixture"])
def test_a_run_with_steps_left_resumes(name, tmp_path):
    record = tmp_path / f"files/runs/{name}/run.json"
    content = json.loads(record.read_text())
    content["plan"]["steps"] = 300
    record.write_text(json.dumps(content))
    assert train(Plan(RUNS[name][0]), record.parent, resume=True, validation_episodes=0).num_timesteps >= 300


@pytest.mark.parametrize(("name", "algorithm"), [*STOCK.items(), ("tndp", TNDP)])
def test_a_zip_acts_as_it_did_and_goes_on_learning(name, algorithm):
    agent = algorithm.load(f"{name}.zip", gym.make("DecisionAL-v0", **SMALL), device="cpu")
    assert_plays_as_it_did(agent, f"{name}.zip", "DecisionAL-v0", SMALL)
    steps = agent.num_timesteps
    assert agent.learn(12, reset_num_timesteps=False).num_timesteps > steps > 0


@pytest.mark.parametrize("name", ["static", "dad"])
def test_a_fixed_policy_acts_as_it_did(name):
    agent = make_agent(name, gym.make("Dosing-v0", horizon=3), path=f"{name}.safetensors")
    assert_plays_as_it_did(agent, f"{name}.safetensors", "Dosing-v0", {"horizon": 3})


@pytest.mark.parametrize("name", RECORD["experiments"])
def test_an_experiment_holds_what_it_did_and_goes_on(name):
    path = f"experiments/{name}.json"
    experiment = Experiment.load(path)
    assert held(experiment) == RECORD["experiments"][name]
    (run,) = experiment.ask(1)
    experiment.save(path)
    assert set(Experiment.load(path).pending) == {*RECORD["experiments"][name]["pending"], run.row}


def test_a_space_gives_runs_within_it():
    runs = pd.DataFrame([run.values for run in Experiment(None, "yield", space="space.toml", cost="price").ask(9)])
    runs = runs.astype({"temperature": float, "water": float, "ethanol": float})
    assert runs["temperature"].between(30, 110).all() and (runs["water"] + runs["ethanol"] == 100).all()
    assert not ((runs["ligand"] == "PCy3") & (runs["temperature"] >= 90)).any()


@pytest.mark.parametrize("name", ["trial", "dosing"])
def test_a_comparison_opens_with_its_records_and_can_be_saved_again(name):
    Comparison.load(f"comparisons/{name}").save("again")
    comparison, rows = Comparison.load("again"), pd.read_csv(f"comparisons/{name}/episodes.csv")
    np.testing.assert_allclose(comparison.values("random", "utility").ravel(), rows.query("agent == 'random'").utility)
    with np.load(f"comparisons/{name}/designs.npz") as arrays:
        for part in ("rows", "designs", "outcomes", "decisions"):
            np.testing.assert_array_equal(getattr(comparison.record("random"), part), arrays[f"0.{part}"])
    assert "random" in str(comparison)


def test_a_study_keeps_its_trained_cells():
    scores = run_study(STUDY, "study", workers=0).scores
    trained = pd.DataFrame(RECORD["study"]).query("agent == 'far'")
    np.testing.assert_allclose(scores.query("agent == 'far'").score, trained.score)
    assert len(list(Path("study").glob("cells/*/far-*/seed-*"))) == 2
