"""A suite tells from what an agent does which track it is in, and scores whatever it can train."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

from bed_envs import Simulator
from bed_eval import compare
from bed_train import run_study
from bed_train.study.access import Access, metered
from bed_train.study.cells import CellResult, play_once
from bed_train.study.grid import read_grid
from bed_train.study.planning import plan_cells

STUDY = {"suite": "planning-v2", "tasks": ["diagnosis"], "seeds": [0]}


class InOrder:
    batched = True

    def __init__(self, reads=None):
        self.reads = reads

    def predict(self, obs):
        assert self.reads is None or self.reads in obs
        return obs["action_mask"].argmax(1)


def step_20(env, **options):
    envs = gym.make_vec(env.spec, 10, **options)
    envs.reset(seed=0)
    for row in range(2):
        envs.step(np.full(10, row))


def model_free(env, seed, report):
    step_20(env)
    step_20(env, fast_path=False)
    report(40, InOrder())
    return InOrder()


def reads_the_belief(env, seed, report):
    step_20(env, belief=True)
    report(20, InOrder("belief_std"))
    return InOrder("belief_std")


def draws_truths(env, seed):
    env.unwrapped.task.sample(7, torch.Generator())
    return InOrder()


def simulates(env, seed):
    task = env.unwrapped.task
    Simulator(task, task.sample(7, torch.Generator())).step(torch.zeros(7, dtype=torch.long))
    return InOrder()


def steps_while_playing(env, seed):
    class Planner(InOrder):
        def predict(self, obs):
            step_20(env)
            return super().predict(obs)

    return Planner()


def access_of(agent, folder):
    agents = {"agents": [agent]} if isinstance(agent, str) else {"agents": ["mine"], "train": {"mine": agent}}
    (cell,), _ = plan_cells(read_grid(STUDY | agents | {"validation_episodes": 10}), folder, [str(folder)], {})
    content = cell.run()
    assert isinstance(content, bytes), content
    cell.result.write_bytes(content)
    return CellResult.read(cell.result).access


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("random", Access()),
        ({"function": model_free}, Access()),
        ({"function": draws_truths}, Access(drew_truths=True)),
        ({"function": simulates}, Access(training_calls=3 * 7, drew_truths=True)),  # two posteriors and an experiment
        ({"aids": False, "steps": 12, "batch_size": 4}, Access(drew_truths=True)),
        ({"algorithm": "RecurrentPPO", "steps": 8, "n_steps": 8, "batch_size": 8, "n_epochs": 1}, Access()),
    ],
)
def test_what_an_agent_asks_of_the_model_is_counted(agent, expected, tmp_path):
    assert access_of(agent, tmp_path) == expected


def test_the_belief_and_a_simulator_in_the_test_are_model_access(tmp_path):
    reader = access_of({"function": reads_the_belief}, tmp_path)
    assert reader.training_calls == 20 and reader.playing_calls == pytest.approx(3, abs=0.02)  # and a few to time it
    planner = access_of({"function": steps_while_playing}, tmp_path)
    aided = access_of({"aids": True, "steps": 12, "batch_size": 4}, tmp_path)
    rule = access_of("edug", tmp_path)
    assert planner.playing_calls > 0 and aided.training_calls >= 4 * 12 and rule.playing_calls > 0
    assert {each.track for each in (reader, planner, aided, rule)} == {"model-access"}


def test_a_model_from_its_folder_keeps_its_track(tmp_path):
    ppo = {"algorithm": "PPO", "steps": 8, "n_steps": 8, "batch_size": 8, "env_kwargs": {"belief": True}}
    first, again = access_of(ppo, tmp_path), access_of(ppo, tmp_path)
    assert first == again and first.training_calls > 0


def test_the_tracks_are_ranked_apart_and_curves_are_on_the_scale(tmp_path, monkeypatch):
    monkeypatch.setattr("bed_train.study.results.write_figures", lambda *_: None)
    monkeypatch.setattr("bed_train.study.standings.write_figure", lambda *_: None)

    def myopic(env, seed, report):
        from bed_agents import make_agent

        report(5, agent := make_agent("edug", env))
        return agent

    train = {"free": {"function": draws_truths}, "myopic": {"function": myopic}}
    results = run_study(STUDY | {"agents": list(train), "train": train}, tmp_path, workers=0)
    standings = pd.read_csv(tmp_path / "standings.csv", index_col="agent")
    assert list(standings.track) == sorted(standings.track, reverse=True)
    assert standings.track["free"] == "model-free" and standings.track["myopic"] == "model-access"
    assert (
        results.learning.scaled.tolist() == pytest.approx([0], abs=1e-6) and abs(standings.diagnosis["myopic"]) < 1e-6
    )
    free, with_access, differences = Path(tmp_path, "report.md").read_text().split("\n\n")[1:4]
    assert "free (drawn truths)" in free and "myopic" not in free and "Calls a problem" in with_access
    assert "agent minus other" in differences


def test_a_belief_is_charged_only_while_its_episode_runs_and_goes_to_that_episode():
    class OnlyTheLastGoesOn:
        batched = True

        def predict(self, obs):
            beliefs.append(obs["belief_mean"][-1])
            actions = np.full(len(obs["action_mask"]), obs["action_mask"].shape[1] - 1)
            actions[-1] = obs["action_mask"][-1].argmax()
            return actions

    env, agent, beliefs = gym.make("Exam-v0", belief=True, horizon=5), OnlyTheLastGoesOn(), []
    with metered(env.unwrapped.task) as meter:
        result = play_once(env, {"mine": agent}, {"episodes": 100, "batch": 100, "predictor": "env"})
    assert 1.04 <= meter.as_playing(100).playing_calls < 1.2
    chances = result.values("mine", "expected_utility")[-1, :5]
    np.testing.assert_allclose(np.max(beliefs[:5], 1), chances, atol=1e-5)


def test_a_policy_that_needs_its_wrapper_is_told_what_it_gets():
    class Flat:
        def predict(self, obs):
            return (obs @ np.ones((3, 2))).argmax()

    assert "apply any wrapper" in compare("Trial-v0", {"flat": Flat()}, 2).failures["flat"]
