import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from openpyxl import load_workbook

from bed_agents import Experiment
from bed_agents.experiment.cli import main as suggest
from bed_envs import BedError

FACTORS = {
    "heat": {"low": 30, "high": 110, "step": 5},
    "rate": {"low": 1e-5, "high": 1e-1, "log": True},
    "ligand": ["XPhos", "SPhos", "PCy3"],
    "base": [1, 2, 5, 10],
}
BLEND = {"parts": list("abcdef"), "total": 100, "step": 2}


def plan(space, n, **options):
    return pd.DataFrame([each.values for each in Experiment(None, "y", space=space, **options).ask(n)])


@pytest.mark.parametrize("seed", [0, 1])
def test_a_first_plan_covers_every_level_and_every_decade_evenly(seed):
    runs = plan(FACTORS, 12, seed=seed)
    assert set(Counter(runs["ligand"]).values()) == {4} and set(Counter(runs["base"]).values()) == {3}
    assert np.histogram(np.log10(runs["rate"].astype(float)), 4, (-5, -1))[0].tolist() == [3] * 4
    assert set(runs["heat"].astype(int)) <= set(range(30, 111, 5)) and runs["heat"].nunique() >= 10


def test_mixtures_rules_and_plates_hold_before_and_after_results():
    rules = [{"ligand": "PCy3", "heat": {"low": 60}}, {"a": {"high": 4}, "base": [1, 2]}]
    experiment = Experiment(None, "y", space={"factors": FACTORS | {"blend": BLEND}, "exclude": rules})
    for run in experiment.ask(12):
        experiment.tell(run, float(run.values["heat"]) + float(run.values["b"]))
    plate = experiment.ask(4, same=["heat", "c"])
    assert (
        len({(each.values["heat"], each.values["c"]) for each in plate}) == 1
        and plate[0].mean > experiment.y[:12].max()
    )
    assert torch.pdist(torch.tensor(experiment.pool.rows.x[12:16])).min() > 0.05
    runs = experiment.frame().astype(dict.fromkeys([*"abcdef", "heat", "base"], int))
    assert (runs[[*"abcdef"]].sum(axis=1) == 100).all() and (runs[[*"abcdef"]] % 2 == 0).all(axis=None)
    assert runs.query("ligand == 'PCy3' and heat >= 60 or a <= 4 and base <= 2").empty
    assert len(runs) == 16 and not runs.duplicated(experiment.setup.space.names).any()


def test_parts_keep_their_bounds_and_a_small_space_runs_out():
    parts = {"oil": {"low": 0.2, "high": 0.4}, "water": {"low": 0.5}, "salt": {}}
    runs = plan({"blend": {"parts": parts, "step": 0.1}}, 20)
    expected = [(oil, water, 10 - oil - water) for oil in (2, 3, 4) for water in range(5, 11 - oil)]
    assert sorted(map(tuple, (10 * runs.astype(float)).round().to_numpy())) == expected


def test_the_search_finds_a_peak_between_the_sampled_points():
    experiment = Experiment(None, "y", space={"x": {"low": 0, "high": 1}, "z": {"low": 1, "high": 1e4, "log": True}})
    for _ in range(16):
        (run,) = experiment.ask()
        experiment.tell(run, -((float(run.values["x"]) - 0.3) ** 2) - (np.log10(float(run.values["z"])) / 4 - 0.7) ** 2)
    assert experiment.y.max() > -0.01


def test_a_space_prices_its_runs():
    costs = {"base": 2, "heat": 0.1, "ligand": {"XPhos": 1, "SPhos": 2, "PCy3": 30}}
    space = {"factors": {name: FACTORS[name] for name in ("heat", "ligand")}, "costs": costs}
    runs = Experiment(None, "y", space=space, cost="price", budget=60).ask(20)
    assert 53 < sum(each.cost for each in runs) <= 60
    for each in runs:
        expected = 2 + 0.1 * float(each.values["heat"]) + costs["ligand"][each.values["ligand"]]
        assert each.cost == pytest.approx(expected) == float(each.values["price"])


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"factors": {}}, "empty"),
        ({"t": []}, "'t' has 0 levels"),
        ({"t": {"low": 5, "high": 1}}, "low = 5 is above high = 1"),
        ({"t": {"low": 0, "high": 1, "log": True}}, "log scale needs low above 0"),
        ({"t": {"low": 0, "high": 1, "step": 1e-12}}, "limit"),
        ({"t": {"low": 0, "high": 1, "stpe": 0.1}}, "stpe"),
        ({"t": ["a", "a"]}, "twice"),
        ({"m": {"parts": {"a": {"low": 0.7}, "b": {"low": 0.6}}}}, "is empty"),
        ({"m": {"parts": ["a", "b"], "total": 100, "step": 3}}, "whole number of steps"),
        ({"m": {"parts": ["a", "b"]}, "A": [1, 2]}, "name of its own"),
        ({f"x{i}": [0, 1] for i in range(101)}, "100"),
        ({"factors": {"t": ["a", "b"]}, "exclude": [{"t": ["a", "b"]}]}, "exclude every run"),
        ({"factors": {"t": ["a", "b"]}, "exclude": [{"t": "c"}]}, "level of t 'c'"),
        ({"factors": {"t": ["a", "b"]}, "exclude": [{"u": "a"}]}, "factor 'u'"),
    ],
)
def test_a_bad_space_is_refused_with_its_cause(space, cause):
    with pytest.raises(BedError, match=cause):
        Experiment(None, "y", space=space)


@pytest.mark.parametrize("name", ["plan.csv", "plan.xlsx"])
def test_the_command_writes_a_plan_in_which_text_stays_text(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    levels = ["=1+1", "-OMe", "007", "NA", "配体, 一"]
    text = f'[factors]\n"@group" = {json.dumps(levels)}\nheat = {{ low = -20, high = 20, step = 5 }}\n'
    (tmp_path / "space.toml").write_text(text)
    words = [name, "--space", "space.toml", "--outcome", "y", "--json", "--n", "5"]
    assert suggest(words) == 0
    first, content = json.loads(capsys.readouterr().out)["next"], (tmp_path / name).read_bytes()
    assert sorted(each["values"]["@group"] for each in first) == sorted(levels)
    if name.endswith("xlsx"):
        assert [{cell.data_type for cell in column[1:]} for column in load_workbook(name).active["A:B"]] == [
            {"s"},
            {"n"},
        ]
    else:
        assert not any(cell[0] in "=-@" for cell in pd.read_csv(name, keep_default_na=False).iloc[:, 0])
    assert suggest(words) == 0 and json.loads(capsys.readouterr().out)["next"] == first
    assert suggest([*words, "--write", name, "--overwrite"]) == 2 and (tmp_path / name).read_bytes() == content


def test_new_runs_are_appended_in_the_file_s_own_style(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.toml").write_text("[factors]\nx = { low = 0.125, high = 1.875, step = 0.25 }")
    (tmp_path / "t.csv").write_bytes(before := b"note;x;y\r\nfirst;0,125;1,5\r\n;1,875;2")
    assert suggest(["t.csv", "--space", "space.toml", "--outcome", "y", "--n", "2", "--append"]) == 0
    assert capsys.readouterr().out.startswith("2 results; higher y is better.")
    assert (after := (tmp_path / "t.csv").read_bytes()).startswith(before + b"\r\n;") and b"." not in after
    assert len(Experiment("t.csv", "y", space="space.toml").table) == 4


@pytest.mark.parametrize(("total", "written"), [(100, 0.01), (1, 100), (100, [1, 0.01, 1, 0.01, 0.01])])
def test_fractions_and_percentages_are_the_same_blends(total, written):
    shares = pd.DataFrame([[7, 23, 70], [50, 29, 21], [10, 10, 80], [30, 57, 13], [80, 6, 14]], columns=[*"abc"])
    clean, y = shares * total / 100, [1.0, 4.0, 0.5, 3.0, 2.0]
    space = {"blend": {"parts": list("abc"), "total": total}}
    plain, other = (Experiment(each.assign(y=y), "y", space=space) for each in (clean, clean.mul(written, axis=0)))
    assert other.decide().rows == [1] and other.predict().equals(plain.predict())
    assert not plain.notes and "Converted between fractions and percent" in other.notes[0]
    assert other.ask()[0].values == plain.ask()[0].values
    for limit in ("a<=30%", f"a<={0.3 * total:g}"):
        limited = Experiment(clean.mul(written, axis=0).assign(y=y), "y", space=space, require=limit)
        assert limited.decide().rows == [3]


def test_each_row_outside_the_space_is_told_its_cause():
    factors = {name: FACTORS[name] for name in ("heat", "ligand", "base")}
    factors["blend"] = {"parts": {"a": {"high": 60}, "b": {}}, "total": 100}
    space = {"factors": factors, "exclude": [{"base": 10}, {"ligand": "PCy3", "heat": {"low": 90}}]}
    inside = {"heat": 50, "ligand": "XPhos", "base": 2, "a": 40, "b": 60}
    causes = {
        "heat is not between 30 and 110": {"heat": 323},
        "ligand is not one of its levels": {"ligand": "dppf"},
        "base is not one of its levels": {"base": 3},
        "the parts of blend don't sum to its total of 100": {"b": 50},
        "a is not between 0 and 60": {"a": 70, "b": 30},
        "[[exclude]] rule 2, on ligand and heat, applies": {"ligand": "PCy3", "heat": 95},
    }
    table = pd.DataFrame([inside | change for change in [*causes.values(), {}]]).assign(y=range(7, 0, -1))
    experiment = Experiment(table, "y", space=space)
    assert experiment.decide().rows == [6] and len(experiment.notes) == len(causes)
    for row, cause in enumerate(causes):
        assert any(cause in note and note.endswith(f": row {row}.") for note in experiment.notes)
    assert Experiment(table.assign(heat=table.heat + 273), "y", space=space).notes[0].endswith("every row.")
