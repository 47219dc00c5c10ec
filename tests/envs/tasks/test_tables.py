import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from bed_envs import BedError, make_task
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Table
from bed_envs.support.seeding import stream
from bed_eval import compare


def read(source):
    table = Table.read(source, ["yield"])
    outcome = table.find("yield")
    encoding, notes = Encoding.fit(table, [outcome])
    return encoding.designs(table), table.outcomes(outcome), notes


FORMS = {
    "semicolons and decimal commas": lambda f: f.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda f: f.to_csv(index=False, decimal=","),
    "tabs": lambda f: f.to_csv(index=False, sep="\t"),
    "bom and crlf": lambda f: "\ufeff" + f.to_csv(index=False, lineterminator="\r\n"),
    "empty rows": lambda f: "\n" + f.to_csv(index=False).replace("\n", "\n,,,\n\n", 5),
    "title": lambda f: "Yield, by solvent; run 3\n\n" + f.to_csv(index=False),
    "header spaces and case": lambda f: f.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False),
    "spaces after commas": lambda f: f.to_csv(index=False).replace(",", ", "),
    "trailing separators": lambda f: f.to_csv(index=False).replace("\n", ",,\n"),
    "pandas index": lambda f: f.to_csv(),
    "mixed-case booleans": lambda f: f.to_csv(index=False).replace("True", "TRUE", 3),
}


@pytest.mark.parametrize("form", [*FORMS, "xlsx"])
def test_files_as_people_save_them(form, reactions, tmp_path):
    reactions.loc[::3, "yield"] = np.nan
    path = tmp_path / ("t.xlsx" if form == "xlsx" else "t.csv")
    reactions.to_excel(path, index=False, startrow=2) if form == "xlsx" else path.write_bytes(
        FORMS[form](reactions).encode()
    )
    x, y, _ = read(path)
    np.testing.assert_array_equal(y, reactions["yield"])
    np.testing.assert_allclose(x[:, 0], (reactions.temperature - 20.5) / 110, atol=1e-6)
    np.testing.assert_array_equal(x, read(reactions)[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,yield\n1,2\n\n5,high\n", r"Row 1 \(line 4\), column 'yield': 'high' is not a number"),
        (b"a,b,yield\n1,2,3\n4,,5\n2,3,\n", r"Row 1 \(line 3\), column 'b': the cell is blank"),
        (b"a,yield\n1,2\n2,3\n3 mg,4\n", "Row 2.*'a'.*'3 mg' is not a number"),
        (b'a,yield\n1,"1,234"\n2,5\n', "decimal or for thousands"),
        (b"a;yield\n0,5;1.234\n1,5;5\n", "decimal or for thousands"),
        (b"a;yield\n1;850\n2;1.200\n", "decimal or for thousands"),
        (b"a;yield\n0.5;850\n2;1,200\n", "decimal or for thousands"),
        (b'a,yield,note\n1,2,"cloudy\n3,4,ok\n', "row 2.*quote"),
        (b"a;yield\n1;1,5\n2;2.5\n", "one decimal mark"),
        (b"a,yield\n1,2\n3,4,5\n", "line 3, has more cells"),
        (b"a,a,yield\n1,2,3\n", "Two columns"),
        (b"a,yeild\n1,2\n", "Did you mean 'yeild'"),
        (b"a,yield\n1,inf\n2,3\n", "Row 0.*not finite"),
        (b"a,yield\n", "no data rows"),
        (b"", "empty"),
        ("a,yield\né,1\n".encode("latin-1"), "not UTF-8"),
        pytest.param(b"a,yield\n" + b"1,2\n" * 200_001, "limit of 200,000 rows", id="too long"),
    ],
)
def test_faults_are_named(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(BedError, match=message):
        read(tmp_path / "t.csv")


def test_ids_and_constants_are_pointed_out(reactions):
    extra = reactions.assign(
        entry=np.arange(48) * 7, label=[f"s{i}" for i in range(48)], n=np.arange(48)[::-1], lab="A"
    )
    x, _, notes = read(extra)
    assert (x == read(reactions)[0]).all() and [note.split("'")[1] for note in notes] == ["entry", "label", "n", "lab"]
    assert read(pd.DataFrame({"dose": range(20), "yield": 1.0}))[0].shape == (20, 1)


def test_replicates_are_averaged_and_minimising_negates(reactions):
    twice = pd.concat([reactions, reactions.assign(**{"yield": reactions["yield"] + 2})])
    values = make_task("Table-v0", data=twice, outcome="yield", minimize=True).sample(1, stream(0, "test")).truth.values
    assert sorted(values[0].tolist()) == pytest.approx(sorted(-reactions["yield"] - 1))


def test_campaigns_are_split_by_task(reactions):
    family = pd.concat([reactions.assign(site=f"s{i}") for i in range(9)])

    def names(split, **options):
        return set(
            make_task("Table-v0", data=family, outcome="yield", task_column="site", split=split, **options).groups
        )

    parts = [names(split) for split in ("train", "validation", "test")]
    assert list(map(len, parts)) == [5, 1, 3] and len(set.union(*parts)) == 9
    assert names("test", test_tasks=["s2"]) == {"s2"} and "s2" not in names("train+validation", test_tasks=["s2"])


@pytest.mark.parametrize("factorial", [True, False])
def test_treatments_hide_the_case_and_its_truth(factorial):
    age = np.linspace(0, 1, 60)
    frame = pd.DataFrame({"age": age, "mu0": age, "mu1": 1 - age, "drug": np.arange(60) % 2})
    frame = pd.concat([frame, frame.assign(drug=1 - frame.drug)]) if factorial else frame
    frame["y"] = np.where(frame.drug, frame.mu1, frame.mu0)
    options = {"ignore" if factorial else "truth": ["mu0", "mu1"]}
    env = gym.make("Table-v0", data=frame, outcome="y", decision="drug", split="test", horizon=6, **options)
    obs, _ = env.reset(seed=0)
    own = obs["candidates"][:, 0] == obs["context"]
    assert obs["candidates"].shape[1] == 3 and own.any() and not obs["action_mask"][own].any()
    assert compare(env, ["gp-deig"]).curve("gp-deig").mean[-1] > 0.9


def test_a_grid_without_a_header(tmp_path):
    (tmp_path / "grid.csv").write_text("".join(f"{i / 7},{i % 3},{'NaN' if i == 4 else i}\n" for i in range(30)))
    with pytest.warns(UserWarning, match="Left out 1 rows"):
        task = make_task("Table-v0", data=tmp_path / "grid.csv", outcome=-1, minimize=True, k=1)
    assert (task.layout.n_candidates, task.layout.design_dim) == (29, 2)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("grid", ["svm", "lda", "logreg", "robotpush3"])
def test_the_published_grids_run(real_data, grid):
    env = gym.make(
        "Table-v0",
        data=real_data / f"grids/{grid}.csv",
        outcome=-1,
        minimize=True,
        k=1,
        horizon=5,
        recommend="observed",
    )
    regret = compare(env, ["ei", "binoculars:q=2"], 4).curve("binoculars:q=2", "regret").mean
    assert 0 <= regret[-1] < regret[0]


def test_an_error_cell_in_a_workbook_is_named(reactions, tmp_path):
    reactions.assign(**{"yield": "#DIV/0!"}).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(BedError, match=r"Row 0.*#DIV/0!"):
        read(tmp_path / "t.xlsx")


@pytest.mark.parametrize("truth", [["mu5", "mu10"], {10: "mu10", 5: "mu5"}])
def test_truth_columns_meet_their_treatments_and_test_cases_stay_out_of_training(truth):
    frame = pd.DataFrame({"age": np.linspace(0, 1, 40), "dose": [5, 10] * 20, "y": 0.0, "mu5": 5, "mu10": 10})
    options = {"data": frame, "outcome": "y", "decision": "dose", "truth": truth, "horizon": 2}
    train, test = (make_task("Table-v0", split=s, **options).cases(0, 16, stream(0, "test")) for s in ("train", "test"))
    assert test.truth.values[0].tolist() == [5, 10] and test.state.candidates[0, 0, 1:].tolist() == [1, 0]
    assert not np.isin(test.state.context, train.state.candidates[..., 0]).any()


@pytest.mark.parametrize("options", [{"k": 1}, {"decision": "drug"}])
def test_a_large_offset_is_taken_off_before_float32(options):
    frame = pd.DataFrame({"age": np.repeat(np.arange(20) / 7, 2), "drug": ["a", "b"] * 20, "y": np.arange(40) / 4})

    def outcomes(offset):
        task = make_task("Table-v0", data=frame.assign(y=frame.y + offset), outcome="y", horizon=2, **options)
        return task.cases(0, 1, stream(0, "test")).truth.outcomes

    with pytest.warns(UserWarning, match="float32.*1000000000004.88"):
        assert (outcomes(1e12) + 4.875).tolist() == outcomes(0).tolist()


PRICED = pd.DataFrame({"age": np.repeat(np.arange(20) / 19, 2), "drug": ["a", "b"] * 20, "y": np.arange(40) / 4})
PRICED["cost"] = 1 + PRICED.age


@pytest.mark.parametrize("options", [{"k": 1}, {"decision": "drug", "split": "test"}])
def test_rows_are_paid_for_out_of_the_budget(options):
    env = gym.make("Table-v0", data=PRICED, outcome="y", cost="cost", budget=4, **options)
    (obs, _), done, paid = env.reset(seed=0), False, []
    assert obs["candidates"].shape[1] == 3  # the cost is no input
    while not done:
        row = np.flatnonzero(obs["action_mask"])[-1]
        paid.append(1 + obs["candidates"][row, 0])
        assert obs["costs"][row] == pytest.approx(paid[-1])
        obs, _, done, _, info = env.step(row)
    assert 2.9 < info["spent"] == pytest.approx(sum(paid)) and info["spent"] <= 4.00001


def test_a_cut_training_pool_keeps_each_rows_mean_cost():
    twice = pd.concat([PRICED, PRICED.assign(cost=PRICED.cost + 2)])
    state = make_task("Table-v0", data=twice, outcome="y", cost="cost").sample_training(3, stream(0, "test"), 9).state
    np.testing.assert_allclose(state.costs, 2 + state.candidates[..., 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0.5}, "below the cheapest design, which costs 1"),
        ({"data": PRICED.assign(cost=-PRICED.cost)}, "Row 0.*negative"),
        ({"data": PRICED.assign(cost=PRICED.cost.where(PRICED.y != 1))}, "Row 4.*missing"),
        ({"cost": "y"}, "both the outcome and the cost"),
        ({"cost": "costs"}, "Did you mean 'cost'"),
    ],
)
def test_bad_costs_are_named(options, message):
    with pytest.raises(BedError, match=message):
        make_task("Table-v0", **{"data": PRICED, "outcome": "y", "cost": "cost"} | options)


def test_a_campaign_under_two_names_is_not_on_both_sides(reactions):
    campaigns = [reactions.assign(site=f"s{site}", **{"yield": reactions["yield"] + site % 4}) for site in range(8)]
    with pytest.warns(UserWarning, match="repeat the rows"):
        tasks = [
            make_task("Table-v0", data=pd.concat(campaigns), outcome="yield", task_column="site", split=split)
            for split in ("train", "validation", "test")
        ]
    assert sorted(int(name[1:]) % 4 for task in tasks for name in task.groups) == [0, 1, 2, 3]
