"""Exam-v0 and its rivals, against quadrature and the textbook formulas."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

from bed_agents import Live, make_agent
from bed_envs import BedError
from bed_eval import compare

BANK = pd.DataFrame(
    {"item": list("pqrst"), "a": [0.8, 2.5, 1.4, 3.5, 1.0], "b": [-1, 0.2, 1.1, -0.4, 0.5], "c": [0, 0.2, 0.1, 0.3, 0]}
)
PARAMETERS = {item: parameters for item, *parameters in BANK.itertuples(index=False)}


def right(item, ability):
    a, b, c = PARAMETERS[item]
    return c + (1 - c) * expit(a * (ability - b))


def mass(answers, low=-9.0, high=9.0, power=0):
    def density(ability):
        chances = [right(item, ability) if answer else 1 - right(item, ability) for item, answer in answers.items()]
        return ability**power * norm.pdf(ability) * np.prod(chances)

    return quad(density, low, high, epsabs=1e-7)[0]


def told(agent, answers, **options):
    live = Live(gym.make("Exam-v0", data=BANK, **options), agent)
    for item, answer in answers.items():
        live.tell(item, answer)
    return live


@pytest.mark.parametrize(("cut", "decision"), [(-0.7, "pass"), (0.0, "pass"), (1.5, "fail")])
def test_the_posterior_is_that_of_quadrature(cut, decision):
    answers = {"q": 1, "r": 0, "s": 1}
    live, above = told("edug", answers, cut=cut), mass(answers, low=cut) / mass(answers)
    assert live.decide().decision == decision
    assert live.decide().expected_utility == pytest.approx(max(above, 1 - above), abs=1e-5)
    assert live.posterior().loc["ability", "mean"] == pytest.approx(mass(answers, power=1) / mass(answers), abs=1e-4)
    assert mass(answers, high=live.posterior().loc["ability", "low"]) / mass(answers) == pytest.approx(0.025, abs=5e-4)


def test_edug_asks_the_item_with_the_largest_exact_gain():
    def accuracy(item):
        return sum(max(mass({item: y}, high=0.3), mass({item: y}, low=0.3)) for y in (0, 1))

    live, best = told("edug", {}, cut=0.3), max(BANK.item, key=accuracy)
    assert live.ask() == best
    assert live.worth() == pytest.approx(accuracy(best) - norm.cdf(0.3) - 0.005, abs=1e-5)


def test_examinees_answer_as_the_curves_say():
    task, rng = gym.make("Exam-v0", data=BANK).unwrapped.task, torch.Generator().manual_seed(0)
    problem = task.sample(20_000, rng)
    assert problem.truth.outcomes.mean(0).tolist() == pytest.approx([mass({each: 1}) for each in BANK.item], abs=0.012)
    fixed = task.with_parameters(problem, 0.6, rng).truth
    assert fixed.outcomes.mean(0).tolist() == pytest.approx([right(each, 0.6) for each in BANK.item], abs=0.012)
    assert fixed.values[:, 1].all()


@pytest.mark.parametrize("cut", [-1.0, 0.4, 1.5])
@pytest.mark.parametrize("rule", ["threshold:confidence=0.999,at=cut", "sprt:error=0.01"])
def test_the_rivals_ask_the_item_with_the_most_fisher_information(rule, cut):
    def information(item):
        slope = (right(item, cut + 1e-5) - right(item, cut - 1e-5)) / 2e-5
        return slope**2 / (right(item, cut) * (1 - right(item, cut)))

    assert told(rule, {}, cut=cut).ask() == max(BANK.item, key=information)


def test_the_rivals_stop_at_their_bounds():
    answers = {"q": 1, "s": 1}
    sure = mass(answers, low=0) / mass(answers)
    ratio = np.prod([right(item, 0.5) / right(item, -0.5) for item in answers])
    for shift, stops in ((-0.002, True), (0.002, False)):
        assert (told(f"threshold:confidence={sure + shift}", answers).ask() is None) == stops
        assert (told(f"sprt:error={1 / (1 + ratio) - shift},margin=0.5", answers).ask() is None) == stops


def test_sprt_decides_by_walds_ratio_even_against_the_posterior():
    result = compare(gym.make("Exam-v0", data=BANK, cut=1.2), ["sprt:error=0.2,margin=0.5"], 300)
    record, overruled = result.record("sprt:error=0.2,margin=0.5"), 0
    for rows, results, decision in set(_episodes(record)):
        answers = dict(zip(BANK.item[list(rows)], results, strict=True))
        above, below = (
            np.prod([right(item, ability) if y else 1 - right(item, ability) for item, y in answers.items()])
            for ability in (1.7, 0.7)
        )
        assert decision == (above > below)
        overruled += decision != (mass(answers, low=1.2) > mass(answers) / 2)
    assert overruled


def _episodes(record):
    for rows, results, decision in zip(record.rows, record.outcomes, record.decisions, strict=True):
        yield tuple(rows[rows >= 0]), tuple(results[rows >= 0]), decision


def test_a_tuned_threshold_follows_the_price_and_is_as_good_as_a_grid():
    dear, cheap = (gym.make("Exam-v0", horizon=6, price=price) for price in (0.02, 0.002))
    assert make_agent("threshold", dear).confidence < make_agent("threshold", cheap).confidence
    grid = [f"threshold:confidence={each}" for each in (0.6, 0.7, 0.8, 0.9, 0.99)]
    comparison = compare(dear, ["threshold", "sprt", *grid], 2000, batch=2000)
    earned = {name: comparison.values(name)[:, -1].mean() for name in comparison.agents}
    assert min(earned["threshold"], earned["sprt"]) > max(earned[name] for name in grid) - 0.006


def test_a_bank_reads_the_same_however_it_is_saved(tmp_path):
    BANK.rename(columns={"a": "A", "c": "g"}).to_csv(tmp_path / "bank.csv", sep=";", decimal=",", index=False)
    with pd.ExcelWriter(tmp_path / "bank.xlsx") as book:
        BANK.head(2).to_excel(book, sheet_name="old", index=False)
        BANK.to_excel(book, sheet_name="new", index=False)
    for source in ({"data": tmp_path / "bank.csv"}, {"data": tmp_path / "bank.xlsx", "sheet": "new"}):
        items = gym.make("Exam-v0", **source).reset(seed=0)[0]["candidates"]
        assert items[:, :4] == pytest.approx(BANK.assign(d=1)[list("abcd")].to_numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": BANK.assign(a=[1, 1, -0.5, 1, 1])}, "Row 2, column 'a'.*negative"),
        ({"data": BANK.assign(c=[0, -0.1, 0, 0, 0])}, "Row 1, column 'c'.*negative"),
        ({"data": BANK.assign(b=[0, 0, 0, np.nan, 0])}, "Row 3, column 'b'.*missing"),
        ({"data": BANK.assign(c=25)}, "outside 0 to 1"),
        ({"data": BANK.assign(d=0.25)}, "Row 3.*above the highest"),
        ({"data": BANK.drop(columns="b")}, "column 'b'"),
        ({"data": BANK, "horizon": 6}, "above the pool"),
    ],
)
def test_a_bad_bank_is_refused(options, message):
    with pytest.raises(BedError, match=message):
        gym.make("Exam-v0", **options)
