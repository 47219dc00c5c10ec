"""An `Experiment` that starts from past campaigns: how they are read, what they change, and how they are kept."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest

from bed_agents import Experiment
from bed_agents.experiment.advice.backtest import regrets, replay
from bed_agents.experiment.answers import Backtest
from bed_agents.experiment.campaign.history import Target
from bed_agents.experiment.campaign.spelling import respellings
from bed_agents.experiment.cli import main
from bed_agents.experiment.report.history_wording import backtest_advice
from bed_envs import BedError
from bed_envs.predictors.gaussian.history import PastCampaign

LIGANDS = {"XPhos": 0.0, "SPhos": 30.0, "dppf": 12.0, "L4": -15.0}
GRID = pd.DataFrame(product(LIGANDS, [40, 60, 80, 100]), columns=["ligand", "heat"])
BEST = {"ligand": "SPhos", "heat": "80"}


def measured(seed, peak=80):
    noise = np.random.default_rng(seed).normal(0, 1, len(GRID))
    return GRID.assign(y=(50 + GRID["ligand"].map(LIGANDS) - (GRID["heat"] - peak) ** 2 / 40 + noise).round(2))


PAST = pd.concat([measured(seed).assign(substrate=name) for seed, name in enumerate("ABC")], ignore_index=True)
NEW, TRUTH = GRID.assign(y=np.nan), measured(9)["y"].to_numpy()


def begun(history=PAST, table=NEW, **options):
    return Experiment(table, "y", history=history, **{"campaign": "substrate"} | options)


def with_results(rows, y=TRUTH):
    return GRID.assign(y=np.where(GRID.index.isin(rows), y, np.nan))


def played(experiment, y, count):
    rows = []
    for _ in range(count):
        (run,) = experiment.ask()
        rows.append(experiment.tell(run, y[run.row]))
    return rows


def runs_of(experiment):
    """The past's designs and results as the model gets them, whatever their order and their campaigns' names."""
    setup = experiment.setup
    campaigns = setup.history.encoded(Target.of_score(setup.goal), setup.encoding, setup.space)[0]
    return sorted(sorted(np.column_stack([each.x, each.y]).round(5).tolist()) for each in campaigns)


@pytest.fixture(scope="module")
def clean():
    return runs_of(begun())


def test_the_first_run_is_the_pasts_best_and_no_past_result_is_a_decision():
    experiment = begun()
    (run,) = experiment.ask()
    assert BEST.items() <= run.values.items() and run.mean is None
    assert experiment.decide().rows == [] and len(experiment.table) == len(NEW)
    assert BEST.items() <= begun(PAST.assign(y=-PAST["y"]), minimize=True).ask()[0].values.items()


def test_a_reversed_past_is_overturned_and_the_backtest_replays_the_same_rule():
    experiment = begun(PAST.assign(y=-PAST["y"]))
    pool = PastCampaign("new", experiment.pool.x.numpy(), TRUTH)
    rows = played(experiment, TRUTH, 7)
    assert TRUTH.argmax() in rows and experiment.trust().reversed_weight > 0.5
    assert replay(experiment.model.score.pool.predictor, pool, 7) == rows
    assert replay(experiment.pool.predictor, pool, 4) == played(Experiment(NEW, "y"), TRUTH, 4)


def test_files_and_sheets_are_campaigns(tmp_path, clean):
    parts = {name: each.drop(columns="substrate") for name, each in PAST.groupby("substrate")}
    with pd.ExcelWriter(tmp_path / "past.xlsx") as book:
        pd.DataFrame({"remark": ["see the other sheets"]}).to_excel(book, sheet_name="About", index=False)
        for name, each in parts.items():
            each.to_excel(book, sheet_name=name, index=False)
    for name, each in parts.items():
        each[::-1].rename(columns=str.upper).to_csv(tmp_path / f"{name}.csv", sep=";", decimal=",", index=False)
    for history in tmp_path / "past.xlsx", sorted(tmp_path.glob("*.csv")), parts:
        experiment = begun(history, campaign=None)
        assert runs_of(experiment) == clean and {name[0] for name in experiment.setup.history.campaigns} == set("ABC")
    assert "sheets ['About'] have no column 'y'" in " ".join(begun(tmp_path / "past.xlsx", campaign=None).notes)


def test_letter_case_blank_rows_units_and_records_change_nothing(clean):
    untidy = pd.concat([PAST, PAST[:3].assign(y=["", "NA", "pending"])], ignore_index=True)
    untidy = untidy.assign(ligand=untidy["ligand"].str.lower(), run=untidy.index, heat=untidy["heat"] * 60)
    table = NEW.assign(run=NEW.index, heat=NEW["heat"].map("{} min".format))
    assert runs_of(begun(untidy.assign(heat=untidy["heat"].map("{} s".format)), table)) == clean


def test_hyphens_and_underscores_in_labels_and_names_change_nothing(clean):
    past = PAST.replace({"SPhos": "S-Phos", "XPhos": "x_phos", "L4": "L-4"}).rename(columns={"heat": "Heat_Set"})
    experiment = begun(past, NEW.rename(columns={"heat": "heat set"}))
    assert runs_of(experiment) == clean and "is no input" not in " ".join(experiment.notes)
    assert "lacks, such as 'SPhos'" in " ".join(begun(PAST.replace({"SPhos": "S. Phos ligand"})).notes)


def test_a_label_that_means_something_else_or_fits_two_is_not_respelled():
    known = ["20", "12", "()menthol", "Co", "CO", "n-Bu", "nBu"]
    assert respellings(["-20", "1-2", "(-)menthol", "co", "n_Bu", "N-BU"], known) == {"N-BU": "n-Bu"}


def test_a_limited_outcome_is_converted_to_the_tables_unit():
    table = with_results([0]).assign(waste=["4 g"] + [""] * 15)
    experiment = begun(PAST.assign(waste=(100 * PAST["heat"]).map("{} mg".format)), table, require="waste<=7")
    assert experiment.setup.history.numbers["waste"].tolist() == (PAST["heat"] / 10).tolist()
    assert experiment.ask()[0].values["heat"] == "60"


def test_past_tables_in_two_units_need_one_to_convert_to(clean):
    minutes, seconds = PAST[:16], PAST[16:].assign(heat=60 * PAST["heat"][16:])
    past = [minutes.assign(heat=minutes["heat"].map("{} min".format))]
    past.append(seconds.assign(heat=seconds["heat"].map("{} s".format)))
    assert runs_of(begun(past, NEW.assign(heat=NEW["heat"].map("{} min".format)))) == clean
    with pytest.raises(BedError, match="'heat' is in min and in s"):
        begun(past)


def test_its_own_name_is_left_out_of_every_table(clean):
    past = [PAST, measured(8).assign(substrate="D"), measured(9).assign(substrate="D")]
    assert runs_of(begun(past, NEW.assign(substrate="D"))) == clean


def test_a_name_that_two_tables_use_is_never_given_to_a_third_campaign(clean):
    past = [PAST[:32].replace({"B": "A (2)"}), PAST[32:].assign(substrate="A")]
    experiment = begun(past)
    assert runs_of(experiment) == clean and set(experiment.setup.history.campaigns) == {"A", "A (2)", "A (3)"}


def test_campaigns_whose_names_differ_only_in_case_are_noted():
    assert "differ only in letter case" in " ".join(begun(PAST.replace({"B": "a"})).notes)


def test_a_fixed_setting_may_be_a_word_in_the_past_or_name_its_campaigns():
    experiment = begun(PAST.assign(strength=["0.1", "sat.", "0.1"] * 16), NEW.assign(strength=0.1))
    assert experiment.setup.history.settings == {"strength": "0.1"}
    assert "give it as campaign" in " ".join(begun(PAST, NEW.assign(substrate="D"), campaign=None).notes)


@pytest.mark.parametrize(
    ("name", "is_input"),
    [("ligand_id", True), ("Ligand No.", True), ("LigandID", True), ("id", False), ("Sample ID", False)],
)
def test_numbers_that_name_a_thing_in_the_past_too_are_an_input(name, is_input):
    table = pd.DataFrame({name: range(1, 9), "heat": [1, 2] * 4, "y": np.nan})
    experiment = begun(table.assign(y=[1, 2, 3, 4, 5, 9, 6, 7]), table, campaign=None)
    assert (name in [column.name for column in experiment.setup.encoding.inputs]) == is_input


def test_its_own_results_and_copies_are_left_out(clean):
    table = with_results([0, 5, 10])
    by_results = begun(pd.concat([PAST, table.assign(substrate="D"), measured(0).assign(substrate="A again")]), table)
    by_name = begun(pd.concat([PAST, measured(9).assign(substrate="D")]), table.assign(substrate="d"))
    assert runs_of(by_results) == runs_of(by_name) == clean
    assert all("'D' has this campaign's own" in " ".join(each.notes) for each in (by_results, by_name))


def test_other_levels_gaps_failures_and_missing_columns():
    lacking = measured(4).drop(columns="heat")
    others = measured(5).replace({"dppf": "PCy3"}).astype({"y": object, "heat": object})
    others.loc[0, "heat"], others.loc[1, "y"] = "", "tar"
    experiment = begun([PAST, lacking, others], failed="tar")
    assert BEST.items() <= experiment.ask()[0].values.items()
    assert "campaign 'table 2' has no 'heat'" in " ".join(experiment.notes)
    setup = experiment.setup
    campaigns, widths, _ = setup.history.encoded(Target.of_score(setup.goal), setup.encoding, None)
    assert widths == [1, 5] and campaigns[-1].y.argmin() == 1 and len(campaigns[-1].y) == len(GRID)


def test_a_setting_that_the_new_table_holds_fixed_picks_out_the_pasts_runs_with_it():
    solvents = {"water": 40, "toluene": 100}
    past = [
        pd.concat(measured(seed, peak).assign(solvent=name) for name, peak in solvents.items()) for seed in range(2)
    ]
    for name, peak in solvents.items():
        assert begun(past, NEW.assign(solvent=name), campaign=None).ask()[0].values["heat"] == str(peak)


def test_labels_that_all_differ_are_an_input_if_the_past_has_them_or_nothing_else_varies():
    table = pd.DataFrame({"entry": range(8), "ligand": list("ABCDEFGH"), "y": np.nan})
    past = table.assign(y=[1, 2, 3, 4, 5, 9, 6, 7])
    assert [column.name for column in Experiment(table, "y").setup.encoding.inputs] == ["ligand"]
    experiment = begun(past.assign(heat=[1, 2] * 4), table.assign(heat=[1, 2] * 4), campaign=None)
    assert [column.name for column in experiment.setup.encoding.inputs] == ["heat", "ligand"]
    assert experiment.ask()[0].values["ligand"] == "F"


@pytest.mark.parametrize(
    ("history", "options", "message"),
    [
        (PAST.rename(columns={"heat": "temp"}), {}, r"no column 'heat', and has \['temp'\]"),
        (PAST.rename(columns={"y": "result"}), {}, "In the history.*'y'"),
        (PAST, {"campaign": "substrat"}, "In the history.*Did you mean 'substrate'"),
        (PAST.astype({"heat": object}).replace({60: "warm"}), {}, "In the history.*'heat': 'warm' is not a number"),
        (PAST.replace({"A": ""}), {}, "'substrate': the cell is blank"),
        (PAST.assign(y=1.0), {}, "two results of 'y' differ"),
        (PAST, {"table": PAST}, "'substrate' of the table names several campaigns"),
        (PAST, {"cheap": "heat", "cheap_cost": 0.1}, "no treatment or cheap assay"),
        (PAST, {"decision": "ligand", "target": {"heat": 60}}, "add them to the table as rows"),
        (PAST, {"campaign": ["substrate", "ligand"]}, "campaign must name one column"),
        (None, {}, "Give the past campaigns too"),
        (7, {}, "history takes a DataFrame or a path"),
        (pd.DataFrame({"substrate": range(1001), "y": 1.0}), {}, "limit of 1,000 campaigns"),
    ],
)
def test_what_cannot_be_matched_is_named(history, options, message):
    with pytest.raises(BedError, match=message):
        begun(history, **options)


def test_a_space_with_a_plate_a_limit_and_a_price():
    rng = np.random.default_rng(0)

    def results(runs):
        dose = np.log10(runs["dose"].astype(float))
        return {"y": 20 * dose + 9 * (runs["base"] == "K"), "waste": 10 * dose}

    runs = pd.DataFrame({"dose": 10 ** rng.uniform(0, 2, 45), "base": rng.choice(["K", "Na"], 45)})
    past = runs.assign(**results(runs), substrate=np.arange(45) % 3)
    space = {"dose": {"low": 1, "high": 100, "log": True}, "base": ["Na", "K"]}
    experiment = begun(past, None, space=space, require="waste<=10", same="base", price=100.0)
    plate = experiment.ask(3)
    assert {run.values["base"] for run in plate} == {"K"} and 3 < float(plate[0].values["dose"]) < 12
    for run in plate:
        experiment.tell(run, pd.DataFrame(results(pd.DataFrame([run.values]))).iloc[0].to_dict())
    assert experiment.decide().advice == "stop"


def test_a_saved_experiment_keeps_its_history(tmp_path):
    PAST.to_csv(tmp_path / "past.csv", index=False)
    experiment, path = begun(tmp_path / "past.csv", with_results([0, 6, 9, 15])), tmp_path / "saved.json"
    experiment.save(path)
    (tmp_path / "past.csv").unlink()
    loaded = Experiment.load(path)
    assert loaded.trust() == experiment.trust() and loaded.ask() == experiment.ask()
    content = json.loads(path.read_text())
    content["history"]["numbers"]["heat"].pop()
    path.write_text(json.dumps(content))
    with pytest.raises(BedError, match="heat has 47 entries for 48 runs"):
        Experiment.load(path)


def test_the_command_names_the_most_alike_and_draws_a_backtest(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.concat([PAST[:32], measured(3, peak=45).assign(substrate="<cold>")]).to_csv("past.csv", index=False)
    with_results([0, 3, 6, 9, 15], measured(9, peak=45)["y"]).to_csv("new.csv", index=False)
    flags = "new.csv --outcome y --history past.csv --campaign substrate --budget 3 --backtest --report page.html"
    assert main([*flags.split(), "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert next(iter(answer["history"]["similarity"])) == "<cold>"
    assert "most alike, by correlation: &lt;cold&gt;" in (tmp_path / "page.html").read_text()
    assert answer["backtest"]["regret_with_past"][0] < answer["backtest"]["regret_without_past"][0]
    assert (tmp_path / "backtest.png").read_bytes().startswith(b"\x89PNG")
    assert main(["new.csv", "--outcome", "y", "--history", "past.csv", "--write", "past.csv", "--overwrite"]) == 2


def test_a_backtest_depends_on_neither_names_nor_order_nor_units():
    past = pd.concat([measured(seed, 40 + 30 * seed).assign(substrate=name) for seed, name in enumerate("ABC")])
    names = {"A": "z", "B": "x", "C": "y"}
    other = past.replace(names).assign(y=past["y"] / 64)[::-1]
    first, second = begun(past).backtest(3), begun(other).backtest(3)
    assert [names[name] for name in first.campaigns] == second.campaigns
    assert np.array_equal(first.with_past, second.with_past) and np.array_equal(first.without_past, second.without_past)


def test_regret_and_the_runs_to_plan():
    assert regrets(np.array([0.0, 10, 4, -90, 6]), [3, 4, 0], 4).tolist() == [2, 2 / 3, 2 / 3, 2 / 3]
    curves = np.array([[0.5, 0.1, 0]] * 4 + [[0.9, 0.9, 0.9]])
    backtest = Backtest(list("abcde"), [9] * 5, curves, curves + 0.2)
    assert (backtest.runs_to_plan, backtest.runs_to_plan_without_past) == (2, None)
    assert "about 9 rows to choose from" in backtest_advice(backtest)[0]
