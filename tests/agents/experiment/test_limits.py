"""A limit, a weight and a space mean the same whatever the table's blanks and its file."""

from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bed_agents import Experiment
from bed_envs import BedError

HEAT = {"low": 30, "high": 110, "step": 5}


def grid(blank=()):
    table = pd.DataFrame(product([40, 60, 80, 100], [1, 2, 3, 4]), columns=["heat", "load"])
    return table.assign(y=(table.heat / 10 + 20 * table.load).mask(table.index.isin(blank)))


@pytest.mark.parametrize("blank", [(), (0,), (1, 6, 12, 15)])
def test_a_limit_on_a_condition_changes_no_prediction(blank):
    plain, limited = Experiment(grid(blank), "y"), Experiment(grid(blank), "y", require="heat<=60")
    predicted = limited.predict()
    pd.testing.assert_frame_equal(predicted[["mean", "sd"]], plain.predict()[["mean", "sd"]])
    assert predicted["probability_feasible"].tolist() == (grid().heat <= 60).tolist()
    assert limited.decide().rows == [7] and {run.row for run in limited.ask(9)} == {row for row in blank if row < 8}


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("blank", [(), (1, 6, 11)])
def test_a_weighed_condition_is_added_exactly(blank, minimize, tmp_path):
    table = grid(blank).assign(price=[3.0, 50, 1, 20] * 4)
    plain = Experiment(table, "y", cost="price", minimize=minimize)
    Experiment(table, "y", cost="price", weigh={"load": -25, "price": 0.1}, minimize=minimize).save(tmp_path / "e.json")
    weighed, known = Experiment.load(tmp_path / "e.json"), 0.1 * table.price - 25 * table.load
    assert weighed.predict()["mean"].tolist() == pytest.approx((plain.predict()["mean"] + known).tolist())
    assert weighed.predict()["sd"].tolist() == pytest.approx(plain.predict()["sd"].tolist())
    score, (choice,) = grid().y + known, weighed.decide().choices
    assert choice.row == (score.idxmin() if minimize else score.idxmax())
    assert choice.mean == pytest.approx(score[choice.row])


@pytest.mark.parametrize("agent", [None, "ei"])
def test_a_weighed_condition_steers_the_next_run(agent):
    blank = (12, 15)  # the lowest load, and the highest
    assert Experiment(grid(blank), "y", agent=agent).ask()[0].row == 15
    assert Experiment(grid(blank), "y", weigh={"load": -40}, agent=agent).ask()[0].row == 12


def test_a_gap_in_a_limited_condition_is_named():
    table = grid((1, 6))
    table.loc[3, "heat"] = np.nan
    with pytest.raises(BedError, match="Row 3, column 'heat': the cell is blank"):
        Experiment(table, "y", require="heat<=60")


@pytest.mark.parametrize("candidates", [0, 1])
def test_replicates_pool_whether_or_not_a_candidate_is_left(candidates):
    table = pd.DataFrame({"heat": [40, 60, 80, 100] * 2, "y": [10, 20, 30, 40, 11, 22, 31, 39.0]})
    table["size"] = [50, 99, 150, 200, 52, 103, 148, 203]
    table = pd.concat([table, pd.DataFrame({"heat": [45] * candidates})], ignore_index=True)
    (choice,) = Experiment(table, "y", require="size<=120").decide().choices
    assert (choice.row, choice.results, choice.mean) == (1, 2, 21)


def test_a_table_of_past_results_takes_new_ones_for_both_outcomes():
    experiment = Experiment(grid().assign(size=np.arange(16) * 7.5 + 80), "y", require="size<=120")
    assert experiment.tell({"heat": 70, "load": 5}, {"y": 200, "size": 130}, new=True) == 16
    assert experiment.tell(3, {"y": 150, "size": 101}) == 17 and experiment.decide().rows == [17]


def impure(kind, folder):
    rows = [(30, 20, 0.01), (40, None, None), (50, 45, 0.07), (70, 70, 0.12), (80, None, None), (90, 90, 0.3)]
    table = pd.DataFrame(rows, columns=["heat", "y", "impurity"])
    if kind == "workbook":
        book = openpyxl.Workbook()
        for row in [list(table), *rows]:
            book.active.append(row)
            book.active.cell(book.active.max_row, 3).number_format = "0%"
        book.save(folder / "t.xlsx")
        return folder / "t.xlsx"
    points = (100 * table.impurity).round()
    written = {"shares": table.impurity, "points": points, "signs": points.map("{:g}%".format, na_action="ignore")}
    return table.assign(impurity=written[kind])


@pytest.mark.parametrize(
    ("kind", "limit"),
    [
        *product(["workbook", "shares", "points", "signs"], ["impurity<=7%", "1.5 %<impurity<10 %"]),
        *[("workbook", "impurity<=7"), ("workbook", "impurity<=0.07"), ("signs", "impurity<=7")],
    ],
)
def test_a_limit_in_percent_means_what_the_user_sees(kind, limit, tmp_path):
    assert Experiment(impure(kind, tmp_path), "y", require=limit).decide().rows == [2]


def test_a_limit_that_reads_in_two_ways_is_refused(tmp_path):
    with pytest.raises(BedError, match=r"Write it as 0\.55% or 55%"):
        Experiment(impure("workbook", tmp_path), "y", require="impurity<=0.55")


@pytest.mark.parametrize(
    ("factors", "rules", "best"),
    [
        ({"heat": {"low": 30, "high": 75}}, [], 2),
        ({"ligand": ["dppf", "XPhos"]}, [], 3),
        ({"base": [1, 5]}, [], 3),
        ({}, [{"ligand": "PCy3"}], 3),
    ],
)
def test_rows_outside_the_space_teach_the_model_and_are_never_chosen(factors, rules, best):
    table = pd.DataFrame({"heat": [30, 50, 70, 90, 110, 105], "base": [1, 5, 1, 5.05, 2, 2]})
    table = table.assign(ligand=["dppf", "XPhos"] * 2 + ["PCy3"] * 2, y=[10, 20, 30, 40, 90, None])
    whole = {"heat": HEAT, "base": [1, 2, 5], "ligand": ["dppf", "XPhos", "PCy3"]}
    experiment = Experiment(table, "y", space={"factors": whole | factors, "exclude": rules})
    assert experiment.decide().rows == [best] and experiment.predict()["mean"][5] > 50
    rows, space = [run.row for run in experiment.ask(3)], experiment.setup.space
    assert rows == [6, 7, 8] and space.contains(space.points(experiment.table)[rows]).all()
    assert "outside the space" in " ".join(experiment.notes)


def test_a_mistyped_level_is_no_withdrawn_one():
    table = pd.DataFrame({"ligand": ["XPhso", "dppf"], "y": [1, 2]})
    with pytest.raises(BedError, match="Did you mean 'XPhos'"):
        Experiment(table, "y", space={"ligand": ["dppf", "XPhos"]})


@pytest.mark.parametrize(("last", "best"), [((10, 5, 5.03), 3), ((10, 5, 6), 0), ((2, 2, 16), 0)])
def test_a_blend_counts_if_it_has_the_total_and_its_parts_bounds(last, best):
    table = pd.DataFrame([(12, 5, 3), (3, 13, 4), (7, 4, 9), last], columns=[*"abc"]).assign(y=[4, 2, 1, 9])
    space = {"blend": {"parts": {"a": {}, "b": {}, "c": {"high": 10}}, "total": 20}}
    assert Experiment(table, "y", space=space).decide().rows == [best]


@pytest.mark.parametrize("agent", [None, "ei"])
def test_limits_on_a_space_s_factor_and_cost_hold_before_and_after_results(agent):
    space = {
        "factors": {"heat": HEAT, "lig": ["A", "B", "C"]},
        "costs": {"heat": 0.1, "lig": {"A": 12, "B": 2, "C": 1}},
    }
    experiment = Experiment(None, "y", space=space, cost="price", require=["price<=10", "heat>=45"], agent=agent)
    for _ in range(3):
        for run in experiment.ask(4):
            experiment.tell(run, run.cost)
    runs = experiment.frame().astype({"heat": float, "price": float})
    assert len(runs) == 12 and runs.price.max() == 10 and runs.heat.min() >= 45


def test_a_run_as_it_was_pipetted_is_compared_with_its_own_row():
    table = pd.DataFrame({"salt": [5.31, 49.27, 41.54], "ph": [5.9, 8.88, 5.87], "y": None})
    with pytest.warns(UserWarning, match=r"salt=41.5 \(row 2 has 41.54\), ph=5.9 \(row 2 has 5.87\)"):
        Experiment(table, "y").tell({"salt": 41.5, "ph": 5.9}, 3.0)
