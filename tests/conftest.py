import gc
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

import bed_envs
from bed_envs.support.commands import keep_heap, reduce_garbage_collection

ROOT = Path(__file__).parent.parent
ENV_IDS = bed_envs.env_ids()
torch.set_num_threads(1)
keep_heap()  # as the first test of a command would
reduce_garbage_collection()


def pytest_collection_finish():
    gc.freeze()  # what is imported stays, so no later collection need look at it


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    os.environ["BED_ENVS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("BED_ENVS_DATA", ROOT / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; see docs/data.md")
    return folder


@pytest.fixture
def marker_id():
    """The id of `tests.marker.marker_task`, while a test runs."""
    bed_envs.register_task("Marker-v0", "tests.marker:marker_task")
    yield "Marker-v0"
    del gym.registry["Marker-v0"]


@pytest.fixture
def reactions():
    """48 fully measured rows, with one numeric, one text and one boolean input. The best is 90 C, water, stirred."""
    grid = [(t, s, b) for t in np.arange(20, 140, 10) + 0.5 for s in ("water", "ethanol") for b in (True, False)]
    frame = pd.DataFrame(grid, columns=["temperature", "solvent", "stirred"])
    frame["yield"] = (
        80 - (frame.temperature - 92) ** 2 / 90 + 9 * (frame.solvent == "water") + 4 * frame.stirred
    ).round(2)
    return frame


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """Small files in each format that the tasks read."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)

    def task(rows):
        x = rng.random((rows, 6))
        return {"X": x.tolist(), "y": (0.9 - 0.3 * (x[:, :1] - 0.6) ** 2 + 0.05 * x[:, 1:2]).tolist()}

    (folder / "hpob").mkdir()
    for split, names in (("train", "abcde"), ("test", "yz")):
        content = {"5859": {name: task(60 + 10 * i) for i, name in enumerate(names)}}
        (folder / f"hpob/meta-{split}-dataset.json").write_text(json.dumps(content))
    sets = {name: {f"test{s}": list(range(5 * s, 5 * s + 5)) for s in range(5)} for name in "yz"}
    (folder / "hpob/bo-initializations.json").write_text(json.dumps({"5859": sets}))
    records = [
        {
            "id": f"m{i}",
            "context": [i / 30],
            "features": (x := rng.random((6 + i % 9, 3))).tolist(),
            "scores": x[:, 0].tolist(),
        }
        for i in range(40)
    ]
    (folder / "routes.jsonl").write_text("\n".join(map(json.dumps, records)))
    x = rng.random((60, 2))
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.sin(4 * x[:, 0]) + x[:, 1]}).to_csv(
        folder / "table.csv", index=False
    )
    return folder


@pytest.fixture(scope="session")
def options(small_data):
    """What each id needs to make a short episode."""
    needed = {
        "TopKHPO-v0": {"data": small_data / "hpob"},
        "TopKRoutes-v0": {"data": small_data / "routes.jsonl"},
        "Table-v0": {"data": small_data / "table.csv", "outcome": "y"},
        "Table-v1": {"data": small_data / "table.csv", "outcome": "y"},
    }
    return lambda env_id: {"horizon": 3, **needed.get(env_id, {})}


@pytest.fixture(params=ENV_IDS)
def env_id(request):
    return request.param


@pytest.fixture
def env(env_id, options):
    return gym.make(env_id, render_mode="rgb_array", **options(env_id))
