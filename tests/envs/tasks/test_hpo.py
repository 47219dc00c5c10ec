import gzip
import json
import shutil
from dataclasses import replace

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


@pytest.mark.parametrize(("space", "columns"), [("svm", [0, 1]), ("ranger", [2])])
def test_linear_columns_are_pointed_out_or_converted(tmp_path, space, columns):
    rng = np.random.default_rng(0)
    x = rng.random((200, 8))
    x[:, :2], x[:, 2] = 2 ** rng.uniform(-20, 0, (200, 2)), rng.integers(0, 30, 200) / 1775
    tasks = {"a": {"X": x.tolist(), "y": rng.random((200, 1)).tolist()}}
    (tmp_path / "meta-train-dataset.json").write_text(json.dumps({hpob.SPACES[space]: tasks}))
    with pytest.warns(UserWarning, match="log_scale=true"):
        np.testing.assert_allclose(make_task("TopKHPO-v0", data=tmp_path, space=space).pools[0].x, x, rtol=1e-6)
    converted = make_task("TopKHPO-v0", data=tmp_path, space=space, log_scale=True).pools
    logs = np.log(x[:, columns] + 1e-6)
    x[:, columns] = (logs - logs.min(0)) / np.ptp(logs, axis=0)
    np.testing.assert_allclose(converted[0].x, x, atol=1e-6)
    assert not hpob.is_linear(hpob.SPACES[space], converted)


def test_the_conversion_gives_the_mtry_that_the_shipped_model_learned(real_data):
    pools = hpob.read_split(real_data / "hpob", "7609", "test")
    assert not hpob.is_linear("7609", pools)
    assert not hpob.is_linear("5891", hpob.read_split(real_data / "hpob", "5891", "test"))
    pool = next(pool for pool in pools if pool.name == "3903")  # it has every mtry from 1 to 37
    official = pool.x.copy()
    official[:, 2] = np.unique(pool.x[:, 2], return_inverse=True)[1] / 1775  # the space's largest mtry is 1,776
    linear = replace(pool, x=official)
    assert hpob.is_linear("7609", [linear])
    np.testing.assert_allclose(hpob.log_scaled("7609", linear).x, pool.x, atol=1e-5)
