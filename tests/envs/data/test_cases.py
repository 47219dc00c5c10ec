"""Past cases as hospitals keep them: they give what the clean table gives, and no patient is on two sides."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from bed_envs import BedError
from bed_envs.data.cases import read_cases
from bed_envs.data.measurements import read_measurements, unit_of
from bed_envs.data.tables import Table
from bed_envs.data.tariff import read_costs
from bed_envs.data.units import converted

RNG, SIZE = np.random.default_rng(0), 120
ILL = RNG.random(SIZE) < 0.5
CLEAN = pd.DataFrame(
    {
        "age": RNG.integers(20, 90, SIZE),
        "glucose": RNG.normal(90 + 60 * ILL, 20).round(),
        "marker": RNG.uniform(0.2, 9, SIZE).round(2),
        "smear": np.where(RNG.random(SIZE) < 0.2 + 0.6 * ILL, "positive", "negative"),
        "dx": np.where(ILL, "ill", "well"),
    }
)
SOME = np.arange(SIZE) % 7 == 3


def archive(*frames):
    return read_cases([Table.read(frame, ["dx"]) for frame in frames], "dx", (), (), ())


def assert_same(found, due):
    assert found.classes == due.classes
    for name, cases in due.splits.items():
        np.testing.assert_array_equal(found.splits[name].scores, cases.scores)
        np.testing.assert_array_equal(found.splits[name].diagnoses, cases.diagnoses)


def edited(column, cells, rows=SOME):
    return CLEAN.assign(**{column: CLEAN[column].astype(object).mask(rows, cells)})


@pytest.mark.parametrize(
    ("number", "unit", "wanted", "value"),
    [
        (2.1, "g/L", "mg/dL", 210),
        (14, "ng/L", "ng/ml", 0.014),
        (5, "mM", "µmol/L", 5000),
        (3, "mcg/dL", "UG/L", 30),
        (2.5, "mIU/L", "uU/mL", 2.5),
        (7.2, "x10^9/L", "cells/mm3", 7200),
        (7.2, "10⁹/L", "K/uL", 7.2),
        (98.6, "°F", "°C", 37),
        (18, "months", "years", 1.5),
        (10, "lbs", "kg", 4.5359237),
        (760, "mmHg", "kPa", 101.325014435),
        (60, "BPM", "bpm", 60),
        (5, "mmol/L", "mg/dL", None),
        (5, "mM", "mm", None),
        (5, "mg", "", None),
    ],
)
def test_units(number, unit, wanted, value):
    assert converted(number, unit, wanted) == value


@pytest.mark.parametrize(
    ("heading", "cells", "values"),
    [
        ("x", ["90 mg/dL", "1,1 g/L", "100 mg/dl", "QNS"], [90, 110, 100, np.nan]),
        ("x (mg/dL)", ["90", "1.1 g/L", "Not done", "95"], [90, 110, np.nan, 95]),
        ("x", ["40 U/L", "0.2 U/mL", "35 IU/L", "40 U/L"], [40, 200, 35, 40]),
        ("x", ["≥ 90", "45", "<=15"], [90, 45, 15]),
        ("x", ["1", "0", "yes", "No"], [1, 0, 1, 0]),
    ],
)
def test_a_column_of_measurements(heading, cells, values):
    table = Table(pd.DataFrame({heading: cells, "y": 0}))
    np.testing.assert_array_equal(read_measurements(table, heading, unit_of(table, heading)), values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["90 mg/dL", "5 mmol/L", "95 mg/dL"], "Row 1.*can't be converted to mg/dL"),
        (["90 mg/dL", "1.1 g/L", "95 mg/dL", "1.2"], "Row 3.*has no unit"),
        (["8%", "0.3", "9%"], "Row 1.*has no unit"),
        (["4,5", "4.5", "1,250"], "Row 2.*thousands"),
        (["4", "5", "high"], "Row 2.*'high' is not a number"),
    ],
)
def test_a_doubtful_measurement_is_named(cells, message):
    table = Table(pd.DataFrame({"x": cells, "y": 0}))
    with pytest.raises(BedError, match=message):
        read_measurements(table, "x", unit_of(table, "x"))


@pytest.mark.parametrize("word", ["PENDING", "not done", "Haemolysed", "awaited"])
@pytest.mark.parametrize("column", ["glucose", "smear"])
def test_a_word_for_no_result_is_a_gap(column, word):
    found = archive(edited(column, word))
    assert len(found.tests) == 4
    assert_same(found, archive(edited(column, None)))


@pytest.mark.parametrize(
    ("cell", "stands_for"), [("<0.2", 0.1), ("< 0,2", 0.1), (">9", 10), ("not detected", 0), ("Negative", 0)]
)
@pytest.mark.parametrize("rows", [SOME, ~SOME])
def test_a_result_beyond_the_range_ranks_beyond_it(cell, stands_for, rows):
    found, due = archive(edited("marker", cell, rows)), archive(edited("marker", stands_for, rows))
    assert_same(found, due)
    assert found.tests[2].measure(cell) == due.tests[2].measure(stands_for)


def test_bands_and_genotypes_stay_labels():
    frame = CLEAN.assign(age=np.resize(["<40", "40-60", ">60"], SIZE), smear=np.resize(["AA", "Aa", "aa", "aa"], SIZE))
    tests = archive(frame).tests
    assert tests[0].column.levels == ["40-60", "<40", ">60"] and tests[3].column.levels == ["AA", "Aa", "aa"]


def test_spellings_and_units_change_nothing():
    short = CLEAN.smear.map({"positive": "POS", "negative": "Neg."})
    frame = CLEAN.assign(
        dx=CLEAN.dx.mask(SOME, CLEAN.dx.str.title()),
        smear=CLEAN.smear.mask(SOME, short),
        glucose=[
            f"{each / 100:g} g/L" if other else f"{each:g} mg/dL"
            for each, other in zip(CLEAN.glucose, SOME, strict=True)
        ],
    )
    found, due = archive(frame), archive(CLEAN)
    assert_same(found, due)
    assert found.tests[3].measure("Positive ") == due.tests[3].measure("positive")
    for told in ("1.2 g/L", "1,2 g/l", "120", Decimal(120), "120mg/dL"):
        assert found.tests[1].measure(told) == due.tests[1].measure(120)
    for test, told, message in [(found, "6.7 mmol/L", "mg/dL"), (due, "1.2 g/L", "have none"), (due, "yes", "number")]:
        with pytest.raises(BedError, match=message):
            test.tests[1].measure(told)


def test_units_in_a_column_or_a_row_of_their_own():
    due, units = archive(CLEAN), np.where(SOME, "g/L", "mg/dL")
    assert_same(archive(CLEAN.assign(glucose=CLEAN.glucose / np.where(SOME, 100, 1), glucose_unit=units)), due)
    first, second = (
        pd.concat([pd.DataFrame({"glucose": [unit]}), part.assign(glucose=part.glucose / size)])[CLEAN.columns]
        for part, unit, size in [(CLEAN[:80], "mg/dL", 1), (CLEAN[80:], "g/L", 100)]
    )
    assert_same(archive(first, second), archive(CLEAN[:80], CLEAN[80:]))
    assert due.tests[1].measure("120 mg/dL") == due.tests[1].measure(120)


def test_a_told_result_has_the_decimal_mark_of_the_table(tmp_path):
    CLEAN.to_csv(tmp_path / "cases.csv", sep=";", decimal=",", index=False)
    marker = archive(tmp_path / "cases.csv").tests[2]
    assert marker.measure("4,125") == marker.measure(4.125) != marker.measure(4125)
    with pytest.raises(BedError, match="thousands"):
        marker.measure("4.125")


@pytest.mark.parametrize(
    ("name", "is_test"), [("ER status", True), ("ECG description", True), ("notes", False), ("visit date", False)]
)
def test_findings_with_gaps_are_a_test_and_remarks_are_not(name, is_test):
    findings = np.where(np.arange(SIZE) % 3, "", np.where(ILL, "clear signs of it", "no signs of it"))
    assert (name in [test.column.name for test in archive(CLEAN.assign(**{name: findings})).tests]) == is_test


@pytest.mark.parametrize(
    "frame",
    [
        pd.concat([CLEAN] * 3),
        pd.concat([CLEAN, CLEAN[:9]]),
        pd.concat([CLEAN, CLEAN[ILL].sample(200, replace=True, random_state=0)]),
        pd.concat([CLEAN] * 2).reset_index(),
        pd.concat([CLEAN] * 2).assign(patient_id=np.arange(2 * SIZE)),
    ],
)
def test_a_case_that_is_listed_again_counts_once(frame):
    assert_same(archive(frame), archive(CLEAN))


def test_patients_who_agree_by_chance_all_count():
    rng = np.random.default_rng(1)
    signs = (rng.random((900, 1)) < 0.5) ^ (rng.random((900, 9)) < 0.1)  # far from independent
    frame = pd.DataFrame(signs.astype(int)).add_prefix("sign ").assign(dx=rng.choice(["ill", "well"], 900))
    assert frame.duplicated().sum() > 500
    for times in (1, 4):
        assert sum(len(cases.scores) for cases in archive(pd.concat([frame] * times)).splits.values()) == 900


@pytest.mark.parametrize("columns", [["age"], ["age", "smear"], ["age", "glucose"], ["age", "glucose", "smear"]])
def test_patients_of_the_same_age_are_no_copies(columns):
    rng = np.random.default_rng(len(columns))
    for _ in range(20):
        frame = CLEAN[[*columns, "dx"]].assign(age=rng.integers(30, 80, SIZE))
        assert sum(len(cases.scores) for cases in archive(frame).splits.values()) == SIZE


def test_the_visits_of_a_patient_stay_together_and_out_of_the_tests():
    visits = pd.concat([CLEAN.assign(age=np.arange(SIZE), marker=CLEAN.marker + visit) for visit in range(3)])
    visits = visits.assign(MRN=5000 + 7 * visits.age).rename(columns={"age": "weight"})
    found = archive(visits.assign(site_id=np.arange(3 * SIZE) % 41))
    assert [test.column.name for test in found.tests] == ["weight", "glucose", "marker", "smear"]
    for name in ("train", "validation", "test"):
        others = np.concatenate([cases.scores[:, 0] for each, cases in found.splits.items() if each != name])
        ends = found.tests[0].scores[[0, -1]].astype(np.float32)  # which all weights beyond the training cases' get
        assert np.isin(np.intersect1d(found.splits[name].scores[:, 0], others), ends).all()


def test_a_sites_id_with_few_values_is_a_finding():
    assert archive(CLEAN.assign(site_id=np.resize(list("abcdefghijkl"), SIZE))).tests[-1].column.name == "site_id"


def test_a_held_out_case_is_not_trained_on():
    assert_same(archive(CLEAN, CLEAN[80:]), archive(CLEAN[:80], CLEAN[80:]))
    named = CLEAN.assign(patient=[f"P{row}" for row in range(SIZE)])
    later = named[80:].assign(marker=1.5)
    assert_same(archive(named, later), archive(named[:80], later))


def test_prices_as_people_hold_them():
    assert read_costs(pd.Series({"a": "$22.50", "b": Decimal(3), "c": np.int64(0)})) == {"a": 22.5, "b": 3, "c": 0}
    for costs, message in [(pd.Series({"a": np.nan}), "missing"), (pd.Series([1, 2], ["a", "A"]), "twice")]:
        with pytest.raises(BedError, match=message):
            read_costs(costs)
