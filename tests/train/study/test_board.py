"""The command that fills the stored baselines does each missing run once, wherever it was stopped."""

import inspect
import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from bed_envs import make_task
from bed_envs.support.files import write_atomically
from bed_train.study import stored, suites
from bed_train.study.access import Access
from bed_train.study.cells import CellResult
from bed_train.study.grid import read_grid
from bed_train.study.learners import Training
from bed_train.study.planning import plan_cells
from bed_train.supervisor import Supervisor, net_utility
from examples import set_ppo
from results import baselines
from results.board import cells, tuning
from results.board.rows import ROWS, Row

TRAINED = []


class Fixed:
    batched = True

    def __init__(self, tests):
        self.tests = np.array(tests)

    def predict(self, obs):
        return self.tests[obs["history_mask"].sum(1)]


def train(env, seed, steps, tests):
    TRAINED.append((seed, steps, tests))
    return Fixed([int(test) for test in tests])


@pytest.fixture
def row(tmp_path, monkeypatch):
    """A learner of a suite of one task, whose files are in a folder of their own."""
    suite = replace(suites.PLANNING_2, tasks={"diagnosis": suites.PLANNING_2.tasks["diagnosis"]})
    for name in ("edug", "bellman"):
        shutil.copy(stored.path_of(suite, name), tmp_path)
    shutil.copy(tuning.RECORD, tmp_path)
    monkeypatch.setattr(stored, "FOLDER", tmp_path)
    monkeypatch.setattr(tuning, "RECORD", tmp_path / "tuning.csv")
    monkeypatch.setattr(cells, "FOLDER", tmp_path / "cells")
    monkeypatch.setattr(cells, "WORK", tmp_path / "work")
    TRAINED.clear()
    settings = ({"tests": "012"}, {"tests": "374"})  # a plan that doesn't branch, and the general tests
    return Row(suite, "fixed", options={"function": f"{__name__}:train"}, settings=settings)


def test_it_tunes_skips_what_another_process_has_and_goes_on_in_a_clone(row):
    with ExitStack() as other_process:
        assert baselines._take(cells.Seed(row, "diagnosis", 1), other_process)
        assert baselines.run_missing([row]) == []
    assert not cells.stored(row).scores and len(list(cells.FOLDER.iterdir())) == 2
    shutil.rmtree(cells.WORK)
    assert baselines.run_missing([row]) == [] and not list(baselines.missing([row]))
    tried = [(tuning.SEED, 500_000, tests) for tests in ("012", "374")]
    assert [*tried, *((seed, 1_000_000, "374") for seed in (0, 2, 1))] == TRAINED
    assert cells.stored(row).scores["diagnosis"].shape == (3, 1000) and not list(cells.FOLDER.iterdir())


def test_a_changed_agent_replaces_its_row_only_when_that_is_whole(row):
    suite = replace(row.suite, tasks={name: suites.PLANNING_2.tasks[name] for name in ("diagnosis", "parity")})
    old = Row(suite, "random")
    new = replace(old, given={"diagnosis": "edug", "parity": "kg-star"}, revision=1)
    baselines.run_missing([old])
    before = cells.stored(old).scores["diagnosis"]
    baselines.run_missing([new], ["diagnosis"])
    assert cells.is_outdated(new) and (cells.stored(new).scores["diagnosis"] == before).all()
    baselines.run_missing([new])
    after = cells.stored(new)
    assert after.scores["diagnosis"].mean() > before.mean() and list(after.cant_play) == ["parity"]
    assert after.is_complete(suite) and not cells.is_outdated(new)


@pytest.mark.parametrize(("name", "task"), [("random", "trial-shifted"), ("edug", "panels")])
def test_a_rule_that_is_run_in_parts_scores_as_in_a_study(row, name, task):
    parted = Row(suites.PLANNING_2, f"{name}-again", {task: name}, parts={task: 2})
    assert baselines.run_missing([parted], [task]) == []
    ours = cells.stored(parted)
    (cell,), _ = plan_cells(
        read_grid({"suite": "planning-v2", "tasks": [task], "agents": [name]}), cells.WORK, ["."], {}
    )
    write_atomically(cell.result, cell.run())
    comparison, _, access = CellResult.read(cell.result)
    theirs = net_utility(comparison.agents[name].curves, cell.by_posterior)[:, -1]
    assert np.allclose(ours.scores[task][0], theirs)
    assert ours.runs[task]["access"] == [pytest.approx(access.model_dump(), rel=1e-3)]  # a part warms up anew


@pytest.mark.parametrize("each", ROWS, ids=lambda row: f"{row.suite.name}-{row.name}")
def test_every_row_has_been_run_on_every_task_that_it_can_play(each):
    assert stored.stored_baselines(each.suite)[each.name].is_complete(each.suite)


def test_every_learners_options_suit_every_task():
    tasks = {}
    for row in (row for row in ROWS if row.options is not None):
        for name, table in row.suite.tasks.items():
            if (row.suite.name, name) not in tasks:
                tasks[row.suite.name, name] = make_task(table.id, **table.env_kwargs)
            for setting in row.settings or [{}]:
                rest = {"seed": 0, "validation_episodes": 0, "device": "cpu", "threads": 1, "budget": row.suite.steps}
                training = Training.of(table.id, table.env_kwargs, row.agent(name, setting), **rest)
                training.check(tasks[row.suite.name, name])
                assert training.options["steps"] == row.suite.steps


def test_the_examples_row_has_its_defaults_and_the_tuned_row_has_each_tasks_best():
    defaults = {name: each.default for name, each in inspect.signature(set_ppo.train).parameters.items()}
    plain, tuned = (row for row in ROWS if row.name.startswith("set-ppo"))
    assert plain.options == tuned.options | tuned.settings[0] and tuned.settings[0].items() <= defaults.items()
    assert [tuning.best_setting(tuned, task)["ent_coef"] for task in ("diagnosis", "exam")] == [0.2, 0.02]


def test_a_tndp_that_was_stopped_goes_on_and_reports_the_calls_of_its_whole_run(tmp_path, monkeypatch):
    def calls(folder):
        rest = {"seed": 0, "validation_episodes": 0, "device": "cpu", "threads": 1, "budget": 10**6}
        Training.of("Diagnosis-v0", {}, {"steps": 48, "batch_size": 4, "aids": True}, **rest).run(tmp_path / folder)
        return Access.kept_in(tmp_path / folder).training_calls

    def stop_midway(self, start=Supervisor._on_rollout_start):
        self.signalled = self.model.num_timesteps >= 24
        start(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Supervisor, "_on_rollout_start", stop_midway)
        calls("stopped")
    assert calls("stopped") == calls("stopped") == calls("unbroken") > 0
