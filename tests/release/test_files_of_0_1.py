"""Files written by release 0.1.0, frozen in fixtures/v1 and fixtures/release. Later releases open them whole."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

from bed_agents import TNDP, Experiment, MaskableTNDPPolicy
from bed_envs import State
from bed_eval import Comparison
from bed_train import Plan, train

V1 = Path(__file__).parents[1] / "fixtures/v1"
ZIPS = V1.with_name("release")


@pytest.mark.parametrize("name", ["run", "run/checkpoint.zip"])
def test_a_model_predicts_what_it_did(name):
    with np.load(V1 / "predictions.npz") as frozen:
        x, y, expected = (torch.tensor(frozen[key]) for key in ("x", "y", "mean"))
    state = State.start(x, 2).with_rows(torch.tensor([[0, 1, 2]]), y)
    torch.testing.assert_close(TNDP.load(V1 / name).predictor(state, x).mean, expected, atol=1e-4, rtol=0)


def test_an_unfinished_run_resumes(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    assert TNDP.load(folder, gym.make("TopK-v0")).num_timesteps == 40
    assert train(Plan("TopK-v0"), folder, resume=True, validation_episodes=0).num_timesteps == 80


def test_a_comparison_opens():
    result = Comparison.load(V1 / "comparison")
    summary = json.loads((V1 / "comparison/results.json").read_text())
    assert result.curve("edug").mean.tolist() == pytest.approx(summary["agents"]["edug"]["utility"]["mean"])


def test_an_experiment_opens():
    experiment = Experiment.load(V1 / "experiment.json")
    assert (experiment.pending, experiment.failed, experiment.budget) == ([3], {2}, 3)
    assert experiment.decide().choices[0].mean == 9.5 and [each.row for each in experiment.ask(5)] == [4]


@pytest.mark.parametrize(("algorithm", "name"), [(PPO, "ppo"), (TNDP, "tndp")])
def test_a_saved_agent_opens_and_goes_on_learning(algorithm, name):
    env = gym.make("DecisionAL-v0", n_candidates=16, horizon=3)
    agent = algorithm.load(ZIPS / f"{name}.zip", env, device="cpu")
    picks = [int(agent.predict(env.reset(seed=seed)[0], deterministic=True)[0]) for seed in range(8)]
    assert picks == json.loads((ZIPS / "record.json").read_text())["saved"][name]
    steps = agent.num_timesteps
    assert agent.learn(12, reset_num_timesteps=False).num_timesteps > steps > 0


def test_the_path_that_a_maskable_zip_pickles_leads_to_the_policy():
    assert pickle.loads(b"cbed_agents.tndp.maskable\nMaskableTNDPPolicy\n.") is MaskableTNDPPolicy
