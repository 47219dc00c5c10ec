"""A copy of a study goes its own way, and can be merged with its original through a file."""

import pickle
from copy import copy

import pandas as pd
import pytest

from bed_agents import Experiment, Live


def test_a_copy_of_an_experiment_has_its_own_results_and_options(tmp_path):
    table = pd.DataFrame({"heat": range(8), "yield": [1.0, 3.0, 2.0, *[None] * 5]})
    original = Experiment(table, "yield", budget=4)
    original.decide()
    original.save(tmp_path / "campaign.json")
    twin = copy(original)
    twin.tell(5, 9.0)
    twin.seed = 3
    assert (original.decide().rows, original.budget, original.seed) == ([1], 4, 0)
    assert (twin.decide().rows, twin.budget) == ([5], 3)
    twin.save(tmp_path / "campaign.json")
    original.save(tmp_path / "campaign.json")
    assert original.decide().rows == [5]


def test_a_copy_of_a_live_study_has_its_own_rows(tmp_path):
    original = Live("Trial-v0", "random")
    original.tell(0, 1)
    design = original.ask()
    twin = copy(original)
    assert twin.ask() == design
    twin.tell(1, 1)
    twin.ask()
    original.tell(0, 0)
    assert (twin.frame()["design"].tolist(), original.frame()["design"].tolist()) == ([0, 1], [0, 0])
    assert twin.task is original.task
    original.save(tmp_path / "study.json")
    twin.correct(0, 0)
    assert Live.load(tmp_path / "study.json").frame()["result"].tolist() == [1, 0]


@pytest.mark.parametrize("env_id", ["Trial-v0", "Diagnosis-v0"])
def test_a_live_study_can_be_pickled(env_id):
    live = Live(env_id, "random")
    live.tell(0, 1)
    assert pickle.loads(pickle.dumps(live)).options().equals(live.options())
