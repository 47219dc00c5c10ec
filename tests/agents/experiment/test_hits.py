"""`bed-suggest --hits`."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

from bed_agents import make_agent
from bed_agents.experiment.cli import main
from bed_envs import make_task

POINTS = np.random.default_rng(0).random((400, 3)).round(4)
POOL = pd.DataFrame(POINTS, columns=list("xyz")).assign(active=(POINTS[:, :2].sum(1) > 1.5).astype(int))


@pytest.fixture
def suggest(tmp_path, capsys):
    def run(tested, *flags, pool=POOL):
        pool.assign(active=pool.active.where(pool.index.isin(tested))).to_csv(tmp_path / "screen.csv", index=False)
        status = main([str(tmp_path / "screen.csv"), "--outcome", "active", "--hits", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "flags"), [("ens:floor=0.8", []), ("ens", ["--agent", "ens"]), ("edug", ["--agent", "edug"])]
)
def test_it_gives_the_advice_of_the_env(suggest, name, flags):
    env = gym.make("Search-v0", data=POOL, outcome="active", horizon=10)
    agent, (observation, _) = make_agent(name, env), env.reset(seed=0)
    tested = [int(observation["history_row"][0])]
    for left in range(10, 0, -1):
        answer = json.loads(suggest(tested, "--json", "--budget", left, *flags)[1])
        assert answer["decision"]["rows"] == sorted(row for row in tested if POOL.active[row])
        tested.append(int(agent.predict(observation)[0]))
        assert [run["row"] for run in answer["next"]] == tested[-1:]
        observation = env.step(tested[-1])[0]


def test_a_batch_is_distinct_untested_rows_and_is_written_as_it_is_printed(suggest, tmp_path):
    status, out, _ = suggest(range(60), "--n", 8, "--write", tmp_path / "next.csv")
    rows = [int(line.split()[1]) for line in out.splitlines() if line.startswith("  row")]
    assert status == 0 and len(set(rows)) == 8 and min(rows) >= 60 and POOL.active[rows].mean() > 0.5
    assert pd.read_csv(tmp_path / "next.csv").x.tolist() == POOL.x[rows].tolist()
    assert suggest(range(60), "--write", tmp_path / "next.csv")[0] == 2


def test_the_last_rows_are_named_and_words_are_results(suggest):
    pool = POOL.assign(active=POOL.active.map({0: "Inactive", 1: "active"}))
    answer = json.loads(suggest(range(398), "--json", "--n", 5, pool=pool)[1])
    assert sorted(run["row"] for run in answer["next"]) == [398, 399]


@pytest.mark.parametrize(
    ("tested", "flags", "message"),
    [
        (POOL.index[POOL.active == 0][:9], [], "has no hit"),
        (range(400), [], "Every row has a result"),
        (range(60), ["--n", 5, "--budget", 3], "above --budget"),
        (range(60), ["--minimize"], "no effect with --hits"),
        (range(60), ["--agent", "sprt"], "needs an item bank"),
    ],
)
def test_bad_input_is_named(suggest, tested, flags, message):
    status, out, error = suggest(tested, *flags)
    assert status == 2 and not out and message in error


@pytest.mark.parametrize("rows", [24, 48, 96])
def test_on_a_small_plate_the_next_rows_are_beside_the_hits(suggest, rows):
    family = np.arange(rows) % 3 == 0
    points = np.random.default_rng(rows).normal(8 * family[:, None], 1, (rows, 2)).round(2)
    plate = pd.DataFrame(points, columns=["x", "y"]).assign(active=family.astype(int))
    answer = json.loads(suggest(range(rows // 4), "--json", "--n", 4, pool=plate)[1])
    assert all(family[run["row"]] for run in answer["next"])


@pytest.mark.parametrize(("hit", "miss", "hit_weight"), [(1, 16, 1.0), (16, 1, 0.25)])
def test_a_near_result_counts_more_in_the_stated_chance_than_a_far_one(suggest, hit, miss, hit_weight):
    line = pd.DataFrame({"x": np.arange(160.0) ** 1.1, "active": 1 * (np.arange(160) == hit)})
    answer = json.loads(suggest([hit, miss], "--json", "--n", 158, "--agent", "edug", pool=line)[1])
    stated = {run["row"]: run["chance"] for run in answer["next"]}

    task = make_task("Search-v0", data=line, outcome="active", prior=None)
    state = task.knowing(torch.tensor(line.active.where(line.index.isin([hit, miss]))).float())
    fitted = task.predictor.tally(state).chances[0].numpy()
    assert stated[0] == pytest.approx((hit_weight + fitted[0]) / (1 + 0.25 + 2))  # its first and sixteenth neighbours
    assert stated[159] == pytest.approx(fitted[159] / 2)  # it has no tested neighbour


def test_the_picks_are_not_flattered_where_hits_fall_at_random(suggest):
    rng, stated = np.random.default_rng(1), []
    for _ in range(5):
        pool = POOL.assign(active=(rng.random(400) < 0.3).astype(int))
        answer = json.loads(suggest(range(40), "--json", "--n", 20, "--agent", "edug", pool=pool)[1])
        stated += [run["chance"] for run in answer["next"]]
    assert np.mean(stated) == pytest.approx(0.3, abs=0.1)


def test_a_column_that_is_left_out_can_be_kept(suggest):
    pool = POOL.assign(sample=np.arange(400))
    assert "under keep" in suggest(range(60), pool=pool)[1]
    assert "Note" not in suggest(range(60), "--keep", "sample", pool=pool)[1]


@pytest.mark.parametrize("heading", ["canonical_smiles", "Isomeric SMILES", "structure"])
def test_molecules_under_any_heading_and_some_that_cannot_be_read(suggest, heading):
    pytest.importorskip("rdkit")
    smiles = [f"{'C' * size}{end}" for size in range(1, 21) for end in ("c1ccncc1C(=O)O", "C(Br)CCl")]
    smiles[2:4], smiles[20], smiles[22] = ["C1CC", ""], "not given", "CCCc1ccnc1C(=O)O"
    pool = pd.DataFrame({heading: smiles, "purity": POOL.x[:40], "active": [1, 0] * 20})
    answer = json.loads(suggest(range(10), "--json", "--n", 30, pool=pool)[1])
    rows = [run["row"] for run in answer["next"]]
    assert sorted(rows) == [row for row in range(10, 40) if row != 20] and not any(row % 2 for row in rows[:5])
    assert "Left out 3 of 40 rows" in answer["notes"][-1]
