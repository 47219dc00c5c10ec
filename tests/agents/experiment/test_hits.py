"""`bed-suggest --hits`."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from bed_agents import make_agent
from bed_agents.experiment.cli import main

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
