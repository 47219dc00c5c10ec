"""Item banks as IRT packages write them, against the curves that those packages mean."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from bed_envs import BedError
from bed_envs.data.items import read_items

A, B = np.array([0.8, 2.5, 1.4, 1.1]), np.array([-1.0, 0.2, 1.1, -0.4])
C, D = np.array([0.0, 0.2, 0.1, 0.3]), np.array([0.9, 1.0, 0.85, 0.95])
ABILITY = np.linspace(-3, 3, 7)[:, None]


def curves(a, b, c=0.0, d=1.0):
    return c + (d - c) * expit(a * (ABILITY - b))


@pytest.mark.parametrize(
    ("columns", "meant"),
    [
        ({"a": A, "b": B, "c": C, "d": D}, curves(A, B, C, D)),
        ({"A": A, "B": B, "C": C, "D": D}, curves(A, B, C, D)),
        ({"a": A, "b": B, "g": C, "u": D}, curves(A, B, C, D)),
        ({"a1": A, "d": -A * B, "g": C, "u": D}, curves(A, B, C, D)),
        ({"a1": A, "a2": 0, "d": D}, expit(A * ABILITY + D)),
        ({"a1": A, "d": -A * B, "logit(g)": logit(C + 0.1)}, curves(A, B, C + 0.1)),
        ({"a": A, "d": -A * B}, curves(A, B)),
        ({"a": A, "c": -A * B, "g": C}, curves(A, B, C)),
        ({"a": A, "c": (-A * B).round(2), "b": B, "g": C}, curves(A, B, C)),
        ({"a": A, "b": B, "d": -A * B}, curves(A, B)),
        ({"Gussng": C, "Dffclt": B, "Dscrmn": A}, curves(A, B, C)),
        ({"(Intercept)": -A * B, "z1": A}, curves(A, B)),
        ({"alpha": A, "beta": B}, curves(A, B)),
        ({"Discrimination (a)": A, "Difficulty (b)": B, "Pseudo-guessing": C, "se_b": 0.1}, curves(A, B, C)),
        ({"a_param": A, "b_param": B, "lowerAsymptote": C, "upper asymptote": D}, curves(A, B, C, D)),
        ({"a": A, "b": B, "guess": [f"{100 * each:g}%" for each in C], "slip": 1 - D}, curves(A, B, C, D)),
        ({"a": A, "b": B, "inattention": D}, curves(A, B, 0, D)),
        ({"a": A, "b": B, "difficulty": D, "discrimination": C}, curves(A, B)),
        ({"a": A, "b": B, "d": D, "D": 1}, curves(A, B, 0, D)),
        ({"D": 1.702, "a": A, "b": B, "d": D}, curves(1.702 * A, B, 0, D)),
        ({"a": A, "b": B, "D": 1.7}, curves(1.7 * A, B)),
        ({"slope": A, "intercept": -A * B, "scaling constant": 1.7}, curves(1.7 * A, B)),
        ({"item": list("pqrs"), "difficulty": B}, curves(1, B)),
    ],
)
def test_each_layout_gives_its_curves(tmp_path, columns, meant):
    pd.DataFrame(columns).to_csv(tmp_path / "bank.csv", sep=";", decimal=",", index=False)
    assert curves(*read_items(tmp_path / "bank.csv").items.T) == pytest.approx(meant, abs=1e-6)


def test_a_scaling_constant_can_be_given():
    bank = pd.DataFrame({"a": A, "b": B})
    assert read_items(bank, scaling=1.7).items[:, 0] == pytest.approx(1.7 * A)
    assert read_items(bank.assign(D=1.7), scaling=1.7).items[:, 0] == pytest.approx(1.7 * A)
    with pytest.raises(BedError, match="differs from the bank's column 'D'"):
        read_items(bank.assign(D=1.7), scaling=1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": A, "b": B, "c": 0, "guessing": 0.25}, "'c' and 'guessing' both give"),
        ({"a": A, "d": D}, "intercept"),
        ({"steepness": A, "b": B}, "column 'a'"),
        ({"a1": A, "a2": A, "d": B}, "second dimension"),
        ({"a": A, "b1": B, "b2": B + 1}, "threshold"),
        ({"slope": 0 * A, "intercept": B}, "outside -100 to 100"),
    ],
)
def test_a_bank_in_doubt_is_refused(columns, message):
    with pytest.raises(BedError, match=message):
        read_items(pd.DataFrame(columns))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("item_id,a,b\n1,1,0\n2,1,1\n", {"item_id": ["1", "2"]}),
        ('"","a","b","key"\n"Item.1",1,0,A\n"Item.2",1,1,B\n', {"column 1": ["Item.1", "Item.2"]}),
        (",a,b\n0,1,0\n1,1,1\n", {}),
        ("ItemID,name,a,b\n007,x,1,0\n010,y,1,1\n", {"name": ["x", "y"], "ItemID": ["007", "010"]}),
        ("question,a,b\n7,1,0\n7,1,1\n8,1,2\n", {"question": ["7 (row 0)", "7 (row 1)", "8"]}),
    ],
)
def test_items_have_the_banks_own_names(tmp_path, text, names):
    (tmp_path / "bank.csv").write_text(text)
    assert list(read_items(tmp_path / "bank.csv").names.items()) == list(names.items())


def test_an_index_of_names_names_the_items():
    bank = pd.DataFrame({"a": A, "b": B})
    assert read_items(bank.set_axis(list("pqrs"))).names == {"index": list("pqrs")}
    assert read_items(bank[1:]).names == {}
