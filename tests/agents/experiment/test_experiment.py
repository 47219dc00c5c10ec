import json

import numpy as np
import pandas as pd
import pytest

from bed_agents import Experiment
from bed_agents.experiment.cli import main as suggest
from bed_envs import BedError
from bed_train import Plan, train


@pytest.fixture
def started(reactions):
    return reactions.assign(**{"yield": reactions["yield"].where(reactions.index % 9 == 0)})


def rows(suggestions):
    return [each.row for each in suggestions]


@pytest.mark.parametrize("agent", [None, "ei", "edug", "binoculars", "tndp"])
def test_the_loop_finds_the_best_row_from_no_results(reactions, agent):
    experiment = Experiment(reactions.assign(**{"yield": np.nan}), "yield", top=2, budget=14, agent=agent)
    assert experiment.decide().rows == []
    for _ in range(14):
        (run,) = experiment.ask()
        experiment.tell(run, reactions["yield"][run.row])
    assert experiment.decide().rows[0] == reactions["yield"].idxmax() and experiment.budget == 0


def test_pending_and_failed_rows_never_come_back(started):
    experiment = Experiment(started, "yield")
    first, second = experiment.ask(), experiment.ask()
    before = experiment.frame()["yield"].count()
    experiment.fail(first[0])
    rest = experiment.ask(100)
    assert sorted(rows(first + second + rest)) == started.index[started["yield"].isna()].tolist()
    assert experiment.ask() == [] and np.isfinite(experiment.y).sum() == before
    assert Experiment(experiment.frame(), "yield", failed="failed").failed == {first[0].row}
    assert first[0].row not in experiment.decide().rows


def test_replicates_and_outside_results_are_kept_and_reloaded(started, tmp_path):
    original, experiment = started.copy(), Experiment(started, "yield", top=2)
    assert experiment.tell(27, 200.0) == 48
    assert experiment.tell({"Temperature": 300, "solvent": "toluene", "stirred": True}, 500) == 49
    assert experiment.tell(started.loc[5], 1.0) == 5
    outside, replicated = (
        experiment.decide().choices[0],
        Experiment(experiment.frame(), "yield", top=49).decide().choices,
    )
    assert (outside.row, outside.mean) == (49, 500)
    assert [(c.results, c.mean) for c in replicated if c.row == 27] == [(2, (200 + started["yield"][27]) / 2)]
    experiment.fail(experiment.ask(2)[0])
    experiment.save(tmp_path / "e.json")
    loaded = Experiment.load(tmp_path / "e.json")
    assert (loaded.ask(3), loaded.decide()) == (experiment.ask(3), experiment.decide()) and started.equals(original)
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(BedError, match="overwritten"):
        experiment.save(tmp_path / "mine.csv")
    for run, value in (
        (3, np.nan),
        (99, 1.0),
        ({"temperature": "hot", "solvent": "water", "stirred": True}, 1.0),
        ({"solvent": "water"}, 1.0),
    ):
        with pytest.raises(BedError):
            experiment.tell(run, value)
    assert len(experiment.frame()) == 50


def test_minimising_and_units_change_nothing(started):
    base = Experiment(started, "yield", top=3)
    flipped = Experiment(started.assign(**{"yield": 1e9 - started["yield"] * 10}), "yield", top=3, minimize=True)
    ours, theirs = base.ask(3), flipped.ask(3)
    assert rows(ours) == rows(theirs) and base.decide().rows == flipped.decide().rows
    assert (1e9 - theirs[0].mean, theirs[0].sd, theirs[0].expected_gain) == pytest.approx(
        (10 * ours[0].mean, 10 * ours[0].sd, 10 * ours[0].expected_gain), rel=1e-3
    )


def test_the_order_of_the_columns_changes_nothing(started):
    assert Experiment(started, "yield").ask(2) == Experiment(started.iloc[:, ::-1], "yield").ask(2)


def test_constant_outcomes_and_a_full_table(started, reactions):
    flat = Experiment(started.assign(**{"yield": started["yield"] * 0 + 5}), "yield")
    assert len(set(rows(flat.ask(4)))) == 4 and flat.decide().choices[0].mean == 5
    full = Experiment(reactions, "yield", top=3)
    assert full.ask() == [] and full.decide().rows == reactions["yield"].nlargest(3).index.tolist()


def run(capsys, *arguments):
    status, (out, err) = suggest(list(map(str, arguments))), capsys.readouterr()
    return status, out, err


def test_the_command(started, tmp_path, capsys):
    path, figure = tmp_path / "t.csv", tmp_path / "t.png"
    started.assign(**{"yield": started["yield"].astype(object).mask(started.index == 28, "Failed")}).to_csv(
        path, index=False
    )
    content, base = path.read_bytes(), [path, "--outcome", "YIELD", "--top", 2, "--n", 3]
    assert "Row 28 (line 30), column 'yield'" in run(capsys, *base)[2]
    first, second = (run(capsys, *base, "--failed", "failed", "--json") for _ in range(2))
    answer = json.loads(first[1])
    assert (
        first == second
        and len({each["row"] for each in answer["next"]} - {28}) == 3
        and len(answer["decision"]["rows"]) == 2
    )
    assert f"row {answer['next'][0]['row']} " in run(capsys, *base, "--failed", "failed", "--plot", figure)[1]
    assert (
        figure.read_bytes().startswith(b"\x89PNG")
        and run(capsys, *base, "--plot", figure)[0] == 2
        and path.read_bytes() == content
    )


@pytest.mark.parametrize(("age", "expected"), [(25, "new"), (75, "old")])
def test_a_treatment_for_a_new_case(age, expected, tmp_path, capsys):
    frame = pd.DataFrame({"age": np.linspace(20, 80, 90).round(1), "drug": ["old", "new"] * 45})
    frame["recovery"] = np.where(frame.drug == "old", frame.age, 100 - frame.age)
    frame.assign(recovery=frame.recovery.where(frame.index % 7 == 0)).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "case.csv").write_text(f"Age\n{age}\n")
    options = ["--outcome", "recovery", "--decision", "drug", "--target", tmp_path / "case.csv"]
    decision = json.loads(run(capsys, tmp_path / "t.csv", *options, "--json")[1])["decision"]
    assert decision["treatment"] == expected and decision["choices"][0]["mean"] == pytest.approx(75, abs=5)
    assert f"treatment {expected}" in run(capsys, tmp_path / "t.csv", *options, "--plot", tmp_path / "t.svg")[1]


@pytest.mark.parametrize("env_id", ["Table-v0", "Table-v1"])
def test_a_trained_run_brings_its_own_encoding(env_id, reactions, started, tmp_path):
    reactions.to_csv(tmp_path / "past.csv", index=False)
    options = {"data": str(tmp_path / "past.csv"), "outcome": "yield", "horizon": 2}
    train(Plan(env_id, options, steps=40), tmp_path / "run", validation_episodes=0)
    part = started[started.solvent == "water"].iloc[3:, ::-1]
    experiment = Experiment(part, "yield", agent=tmp_path / "run")
    assert experiment.pool.layout.design_dim == 5 and np.isnan(part["yield"].iloc[experiment.ask()[0].row])
    with pytest.raises(BedError, match="'oil' is not among"):
        Experiment(part.assign(solvent="oil"), "yield", agent=tmp_path / "run")
    with pytest.raises(BedError, match="minimize"):
        Experiment(part, "yield", agent=tmp_path / "run", minimize=True)
    with pytest.raises(BedError, match=r"without the columns \['pressure'\]"):
        Experiment(part.assign(pressure=np.arange(len(part)) % 2), "yield", agent=tmp_path / "run")


def test_a_run_named_by_a_relative_path_is_found_from_any_folder(reactions, started, tmp_path, monkeypatch):
    (tmp_path / "lab/saved").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "lab")
    reactions.to_csv("past.csv", index=False)
    options = {"data": "past.csv", "outcome": "yield", "horizon": 2}
    train(Plan("Table-v0", options, steps=40), "runs/mine", validation_episodes=0)
    experiment = Experiment(started, "yield", agent="runs/mine")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        experiment.save("lab/saved/study.json")
    row = experiment.ask()[0].row
    (tmp_path / "lab").rename(tmp_path / "moved")
    assert Experiment.load("moved/saved/study.json").ask()[0].row == row


def test_a_number_can_mark_a_failure():
    frame = pd.DataFrame({"t": [10, 20, 30, 45], "y": [5, -999, 7, None]})
    assert Experiment(frame, "y", minimize=True, failed="-999").decide().rows == [0]


def test_a_result_lands_on_the_row_whose_cells_all_match():
    frame = pd.DataFrame({"compound": list("ABCDEF"), "dose": [1, 1, 1, 2, 2, 2], "pressure": 1, "y": None})
    experiment = Experiment(frame, "y")
    assert experiment.tell({"compound": "C", "dose": 1.0}, 9) == 2
    assert experiment.tell({"dose": 1, "pressure": 50}, 3) == 6


def test_decimal_commas_survive_telling_and_saving(tmp_path):
    (tmp_path / "t.csv").write_text("t;y\n0,5;1,5\n1,125;2\n3;\n")
    experiment = Experiment(tmp_path / "t.csv", "y")
    assert [experiment.tell(1, 2.5), experiment.tell({"t": 2.125}, 1)] == [3, 4]
    experiment.save(tmp_path / "e.json")
    assert Experiment.load(tmp_path / "e.json").frame()["t"].astype(float).tolist() == [0.5, 1.125, 3, 1.125, 2.125]


def test_a_treatment_replicates_the_cases_that_match_the_target():
    frame = pd.DataFrame([(site, drug, None) for site in "ABCDEF" for drug in "xy"] * 2, columns=["site", "drug", "y"])
    frame.loc[:3, "y"] = [1.0, 1.1, 3.0, 0.0]
    assert Experiment(frame, "y", decision="drug", target={"site": "A"}).ask()[0].values["site"] == "A"
