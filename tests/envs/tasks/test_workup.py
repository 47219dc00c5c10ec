"""Workup-v0 and its rivals, against enumeration and tables whose best plan is known."""

from itertools import chain, combinations, product

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch

from bed_agents import TNDP, Live, make_agent
from bed_envs import BedError
from bed_envs.data.uci import read_heart, read_thyroid
from bed_eval import compare

DISEASES, ORGANS = ["infection", "stone", "tumour"], ["bladder", "kidney", "liver"]


def clinic_joint(results):
    """The chance of each disease together with these results, written from the task's page."""

    def chance(test, result, organ, disease):
        if test == "age":
            result = DISEASES[["young", "middle", "old"].index(result)]
        accuracy = {"age": 0.4, "examination": 0.95, f"{organ} scan": 0.95}.get(test, 0.5 if "blood" in test else 1 / 3)
        return accuracy if result in (organ, disease) else (1 - accuracy) / 2

    return np.array(
        [
            sum(np.prod([chance(*pair, organ, disease) for pair in results.items()]) for organ in ORGANS) / 9
            for disease in DISEASES
        ]
    )


def clinic_outcomes(tests):
    levels = {"age": ["young", "middle", "old"], "examination": ORGANS}
    return [dict(zip(tests, each, strict=True)) for each in product(*(levels.get(test, DISEASES) for test in tests))]


@pytest.fixture(scope="module")
def patients():
    """The free `sex` says which of two markers shows the disease. `colour` is noise, and a fifth of it is blank."""
    rng, size = np.random.default_rng(0), 600
    ill, sex = rng.random(size) < 0.4, rng.choice(["f", "m"], size)
    markers = {f"{each} marker": rng.normal(6 * np.where(sex == each, ill, rng.random(size) < 0.4)) for each in "fm"}
    colour = rng.choice(["red", "blue", "red", "blue", None], size)
    frame = pd.DataFrame({"sex": sex, **markers, "colour": colour, "diagnosis": np.where(ill, "ill", "well")})
    return {"data": frame.round(3), "outcome": "diagnosis", "costs": {"sex": 0, "f marker": 50, "m marker": 50}}


def test_the_clinic_has_the_posterior_of_enumeration_and_a_fee_is_paid_once():
    results = {"blood count": "stone", "examination": "liver", "liver scan": "tumour", "blood chemistry": "stone"}
    live, spent = Live("Workup-v0", "edug", known={"age": "old"}), []
    for test, result in results.items():
        live.tell(test, result)
        spent.append(live.decide().spent)
    joint = clinic_joint({"age": "old", **results})
    assert live.posterior()["mean"].to_numpy() == pytest.approx(joint / joint.sum(), abs=1e-5)
    assert spent == [30, 40, 160, 170] and live.decide().decision == "tumour"


def test_looking_ahead_starts_with_the_cheap_test_that_names_the_dear_one():
    live = Live("Workup-v0", "lookahead", known={"age": "old"})
    assert live.ask() == "examination" and Live("Workup-v0", "edug", known={"age": "old"}).ask() != "examination"
    live.tell("examination", "kidney")
    assert live.ask() == "kidney scan"


def test_the_fixed_set_is_the_best_of_all_sets():
    costs = {"examination": 10, "blood count": 10, "blood chemistry": 10, "liver scan": 60}

    def earned(tests):
        paid = sum(costs[test] for test in tests) + 20 * any("blood" in test for test in tests)
        return sum(clinic_joint(results).max() for results in clinic_outcomes(["age", *tests])) - 0.002 * paid

    best = max(chain.from_iterable(combinations(costs, size) for size in range(5)), key=earned)
    env = gym.make("Workup-v0", costs={"liver scan": 60, "kidney scan": 999, "bladder scan": 999}, price=0.002)
    assert make_agent("fixed-set", env).tests == list(best) != []


def test_the_threshold_rule_goes_on_while_the_information_for_a_dollar_is_above_its_rate():
    joint = np.array([clinic_joint({"age": "old", **each}) for each in clinic_outcomes(["blood count"])])
    joint /= joint.sum()
    rate = (joint * np.log(joint / joint.sum(0) / joint.sum(1, keepdims=True))).sum() / 30
    first = [Live("Workup-v0", f"threshold:rate={rate * each}", known={"age": "old"}).ask() for each in (0.99, 1.01)]
    assert first[0] in ("blood count", "blood chemistry") and first[1] is None


def test_agents_learn_from_a_table_which_test_suits_which_patient(patients):
    env = gym.make("Workup-v0", **patients)
    comparison = compare(env, ["no-tests", "all-tests", "fixed-set", "threshold", "edug", "lookahead"])
    right, spent = (
        {name: comparison.values(name, metric)[:, -1].mean() for name in comparison.agents}
        for metric in ("utility", "spent")
    )
    assert not comparison.failures and spent["no-tests"] == 0 and right["no-tests"] < 0.65
    assert 100 < spent["all-tests"] < 101 and spent["fixed-set"] == 100  # some lack the test that costs 1
    assert all(right[name] > 0.96 and spent[name] < 60 for name in ("threshold", "edug", "lookahead"))


def test_a_new_patient_is_worked_up_by_the_names_of_the_columns(patients):
    live = Live(gym.make("Workup-v0", **patients), "edug", known={"sex": "m"})
    assert live.ask() == "m marker"
    with pytest.raises(BedError, match="green"):
        live.tell("colour", "green")
    live.tell("m marker", 5.8)
    assert live.ask() is None and live.decide().decision == "ill"


@pytest.mark.parametrize("price", [0.001, (0.001, 0.01)])
def test_training_validation_and_test_share_no_case(patients, price):
    task, rng = gym.make("Workup-v0", **patients, price=price).unwrapped.task, torch.Generator().manual_seed(0)
    problems = [task.sample_training(9000, rng, None), task.validation().cases(0, 200, rng), task.cases(0, 200, rng)]
    train, validation, test = ({*map(tuple, each.truth.outcomes[:, 1:3].tolist())} for each in problems)
    assert len(train | validation | test) == len(train) + len(validation) + len(test) == 600
    assert {*map(tuple, task.sample(2000, rng).truth.outcomes[:, 1:3].tolist())} <= train


def test_a_tndp_plays_the_held_out_cases_of_its_own_table_and_of_no_other(patients):
    agent = TNDP("TNDPPolicy", gym.make("Workup-v0", **patients), batch_size=8).learn(24)
    assert not compare(gym.make("Workup-v0", **patients, split="test"), [agent, "no-tests"]).failures
    with pytest.raises(BedError, match="the task has changed"):
        agent.adopt(gym.make("Workup-v0", **patients | {"data": patients["data"][:90]}).unwrapped.task)


def test_the_held_out_cases_teach_the_model_nothing(patients):
    frame = patients["data"]
    swapped = frame.assign(diagnosis=frame.diagnosis.to_numpy()[::-1], **{"f marker": frame["f marker"] * 3})
    first, second = (
        gym.make("Workup-v0", **patients | {"data": frame[:200], "held_out": each[200:]}).unwrapped.task
        for each in (frame, swapped)
    )
    assert first.n_cases == 400 and torch.equal(first.predictor.tables.chances, second.predictor.tables.chances)


def test_bad_tables_and_prices_are_refused(patients):
    frame = patients["data"]
    for options, message in [
        ({"costs": {"f markr": 3}}, "f markr.*Did you mean 'f marker'"),
        ({"costs": {"diagnosis": 3}}, "no test"),
        ({"fees": [(2, ["colour", "size"])]}, "size"),
        ({"costs": {"colour": -1}}, "cost of 'colour'"),
        ({"costs": dict.fromkeys(frame.columns[:4], 0)}, "Every test costs 0"),
        ({"data": frame.assign(diagnosis=["rare", "rare", *frame.diagnosis[2:]])}, "'rare'.*2 cases, too few to split"),
        ({"data": frame.assign(diagnosis="ill")}, "at least two"),
        ({"outcome": None}, "outcome="),
    ]:
        with pytest.raises(BedError, match=message):
            gym.make("Workup-v0", **patients | options)


def test_the_uci_files_give_their_prices_and_fees(tmp_path):
    (tmp_path / "heart-disease.expense").write_text("a:\t1.00,\t1.00\n" + "".join(f"{x}:\t7.5,\t5.0\n" for x in "bcd"))
    (tmp_path / "heart-disease.group").write_text("\nA, B, C.\n\nb:\tA.\nc:\tB.\nd:\tC.\n")
    (tmp_path / "processed.cleveland.data").write_text("1.0,2.0,?,4.0,0\n5.0,6.0,7.0,8.0,3\n")
    heart = read_heart(tmp_path)
    assert heart["costs"] == {"a": 1, "b": 5, "c": 5, "d": 5} and heart["fees"] == [(2.5, [x]) for x in "bcd"]
    assert heart["data"].disease.tolist() == [0, 1]
    with pytest.raises(FileNotFoundError, match="ann-thyroid"):
        read_thyroid(tmp_path)


def test_the_thyroid_test_set_is_played_whole(real_data):
    comparison = compare(gym.make("Workup-v0", **read_thyroid(real_data / "workup")), ["no-tests", "threshold"])
    assert comparison.values("no-tests")[:, -1].sum() == 3178 and comparison.settings["episodes"] == 3428
    assert comparison.values("threshold")[:, -1].mean() > 0.955


def test_training_shows_neither_a_telling_gap_nor_which_results_were_made_up(patients):
    frame = patients["data"][:200]
    biopsy = pd.Series(np.random.default_rng(2).normal(size=200)).where(frame.diagnosis == "ill")
    options = patients | {"data": frame.assign(biopsy=biopsy), "costs": pd.Series(patients["costs"])}
    task, rng = gym.make("Workup-v0", **options).unwrapped.task, torch.Generator().manual_seed(0)
    state, truth = task.sample(3000, rng)
    assert state.action_mask[:, 4].all() and 0.7 < state.action_mask[:, 3].float().mean() < 0.9  # colour tells nothing
    ill, well = ({*truth.outcomes[truth.values[:, place] == 1, 4].tolist()} for place in (0, 1))
    assert well <= ill and len(well) > 30
    live = Live(task, "edug", known={"sex": "f"})
    before = live.posterior()["mean"].to_numpy()
    live.tell("biopsy", 0.3)  # it is noise
    assert live.posterior()["mean"].to_numpy() == pytest.approx(before, abs=0.15)
    for state, truth in (task.cases(0, 30, rng), task.stand_in().sample(30, rng)):
        assert torch.equal(state.action_mask[:, 4], truth.values[:, 0] == 1)
