import gzip
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest

from bed_envs import BedError, make_task
from bed_envs.data import hpob
from bed_envs.support.seeding import stream
from bed_eval import compare


@pytest.fixture
def folder(small_data, tmp_path):
    return shutil.copytree(small_data / "hpob", tmp_path / "hpob")


def test_evaluation_visits_each_task_and_initial_set_once(folder):
    task = make_task("TopKHPO-v0", data=folder, space=5859, split="test")
    state, truth = task.cases(0, task.n_cases, stream(0, "test"))
    visits = sorted((int(group), *rows) for group, rows in zip(truth.group, state.history_row.tolist(), strict=True))
    assert visits == [(group, *range(5 * s, 5 * s + 5)) for group in (0, 1) for s in range(5)]
    assert state.action_mask.sum(1).tolist()[:2] == [55, 65]
    first = json.loads((folder / "meta-test-dataset.json").read_text())["5859"]["y"]["y"][:5]
    assert compare(task, ["random"]).values("random")[0, 0] == pytest.approx(np.sort(np.ravel(first))[-3:].sum())


def test_splits_are_disjoint_and_use_the_validation_file(folder):
    def names(split):
        return list(make_task("TopKHPO-v0", data=folder, split=split).groups)

    assert [names(split) for split in ("train", "validation", "train+validation")] == [
        list("abcd"),
        ["e"],
        list("abcde"),
    ]
    shutil.copy(folder / "meta-test-dataset.json", folder / "meta-validation-dataset.json")
    assert [names("train"), names("validation")] == [list("abcde"), list("yz")]


def test_a_file_is_parsed_once_until_it_changes(folder, monkeypatch):
    calls, parse = [], hpob._parse
    monkeypatch.setattr(hpob, "_parse", lambda path: calls.append(path) or parse(path))
    for _ in range(2):
        make_task("TopKHPO-v0", data=folder)
    assert len(calls) == 1
    shutil.copy(folder / "meta-test-dataset.json", folder / "meta-train-dataset.json")
    assert make_task("TopKHPO-v0", data=folder).groups == ["y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"5859": {"a": {"X": [[1', "not valid JSON"),
        ("[1, 2]", "is not {space"),
        ('{"5859": {"t7": {"X": [[1], [2]], "y": [[1]]}}}', "5859/t7"),
        ('{"5859": {"t7": {"X": [[1], [2, 3]], "y": [[1], [2]]}}}', "5859/t7"),
        ('{"5859": {"t7": {"X": [[1]], "y": [[NaN]]}}}', "not finite"),
        ('{"5859": {"t7": {"X": [[1]], "y": [[1]]}}}', "t7 has 1 rows"),
        ('{"5891": {"t7": {"X": [[1]], "y": [[1]]}}}', "Unknown space '5859'.*svm"),
    ],
)
def test_malformed_files_are_named(folder, content, message):
    (folder / "meta-train-dataset.json").write_text(content)
    with pytest.raises(BedError, match=message):
        gym.make("TopKHPO-v0", data=folder)


def test_ties_a_constant_column_and_a_task_shorter_than_the_horizon(folder):
    tasks = {
        name: {"X": [[i, 1.0] for i in range(rows)], "y": [[0.5]] * rows} for name, rows in (("short", 7), ("long", 20))
    }
    (folder / "meta-train-dataset.json").write_text(json.dumps({"5859": tasks}))
    result = compare(gym.make("TopKHPO-v0", data=folder, split="train+validation", horizon=6), ["ei"], 2)
    assert (result.values("ei") == 1.5).all() and (result.values("ei", "regret") == 0).all()
    assert result.values("ei", "repeated").sum(1).tolist() == [4, 0]


@pytest.mark.parametrize("space", hpob.SPACES)
def test_the_starting_values_are_the_published_ones(real_data, space):
    curves = json.loads(gzip.decompress((real_data / "hpob/official_curves.json.gz").read_bytes()))["Random"][
        hpob.SPACES[space]
    ]
    task = make_task("TopKHPO-v0", data=real_data / "hpob", space=space, split="test", k=1, horizon=1)
    ours = 1 - compare(task, ["random"]).values("random", "regret")[:, 0]
    assert ours == pytest.approx([curves[name][f"test{s}"][0] for s in range(5) for name in task.groups], abs=2e-3)
