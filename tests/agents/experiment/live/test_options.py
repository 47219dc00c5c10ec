"""The table of options and derived quantities, against closed forms."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats
from torch.distributions import Bernoulli, Beta, Normal

from bed_agents import Live
from bed_agents.experiment.report.live_text import as_json, as_text
from bed_agents.experiment.report.live_wording import value_of_going_on
from bed_agents.experiment.report.next_runs import NextRuns
from bed_envs import BedError, ModelTask, make_task

RESULTS = [(0, 1), (0, 0), (0, 0), (0, 0), (1, 1), (1, 1), (1, 0)]
OLD, NEW = stats.beta(2, 4), stats.beta(3, 2)
NEW_IS_BETTER = integrate.quad(lambda rate: NEW.pdf(rate) * OLD.cdf(rate), 0, 1)[0]


def told(live, results):
    for design, result in results:
        live.tell(design, result)
    return live


def ab_test(names=("old", "new")):
    return ModelTask(
        {"old": Beta(1.0, 1.0), "new": Beta(1.0, 1.0)},
        lambda theta, arm: Bernoulli(theta["new"].where(arm[..., 0] == 1, theta["old"])),
        candidates=[0, 1],
        repeats=True,
        decisions=list(names),
        utility=lambda arm, theta: theta["new"].where(arm == 1, theta["old"]),
        horizon=8,
        n_particles=8000,
    )


@pytest.mark.parametrize(
    ("task", "names", "difference", "tolerance"),
    [
        (lambda: "Trial-v0", [0, 1], lambda rates: rates[..., 1] - rates[..., 0], 0.002),
        (ab_test, ["old", "new"], lambda theta: theta["new"] - theta["old"], 0.02),
    ],
)
def test_two_arms_match_their_beta_posteriors(task, names, difference, tolerance):
    live = told(Live(task(), "random"), RESULTS)
    options = live.options(level=0.9)
    assert list(options.index) == names
    for name, exact, chance in zip(names, (OLD, NEW), (1 - NEW_IS_BETTER, NEW_IS_BETTER), strict=True):
        expected = [exact.mean(), exact.std(), *exact.interval(0.9), chance]
        assert options.loc[name].tolist() == pytest.approx(expected, abs=tolerance)
    assert options["expected_utility"].max() == pytest.approx(live.decide().expected_utility)
    derived = live.posterior(of={"lift": difference, "better": lambda theta: difference(theta) > 0})
    assert derived["mean"].tolist() == pytest.approx([NEW.mean() - OLD.mean(), NEW_IS_BETTER], abs=tolerance)
    assert derived.loc["lift", "sd"] == pytest.approx(math.hypot(NEW.std(), OLD.std()), abs=tolerance)


def test_listed_states_give_exact_chances_and_ties_share_them():
    prior, positive = np.array([0.5, 0.3, 0.2]), np.array([[0.1, 0.5, 0.9]])
    payoffs = np.array([[1.0, 0.0], [2.0, 2.0], [0.0, 5.0]])
    live = told(Live("Diagnosis-v0", "random", prior=prior, p_positive=positive, utility=payoffs, horizon=1), [(0, 1)])
    chances = prior * positive[0] / (prior @ positive[0])
    options = live.options()
    np.testing.assert_allclose(options["expected_utility"], chances @ payoffs)
    np.testing.assert_allclose(options["chance_best"], chances[[0, 2]] + chances[1] / 2)
    assert options.loc[1, ["low", "high"]].tolist() == [0, 5]
    assert live.posterior(of=lambda state: state > 0)["mean"].item() == pytest.approx(chances[1:].sum())


def test_an_estimate_and_its_functions_match_the_normal_posterior():
    live = told(Live("Slope-v0", "random"), [(1.0, 1.2), (2.0, 2.1)])
    precision = 1 / 4 + 5 / 0.25
    exact = stats.norm(5.4 / 0.25 / precision, precision**-0.5)
    expected = [exact.mean(), exact.std(), *exact.interval(0.95)]
    assert live.options().loc["estimate"].tolist() == pytest.approx(expected, abs=0.05)

    def root(slope):
        return optimize.brentq(lambda x: math.log(x) - slope, 1e-3, 1e3)

    by_torch = live.posterior(of=torch.exp)
    assert by_torch["mean"].item() == pytest.approx(math.exp(exact.mean() + exact.var() / 2), rel=0.02)
    for function in (math.exp, root, lambda slope: np.exp(slope.astype(float))):
        np.testing.assert_allclose(live.posterior(of=function), by_torch)
    assert list(live.posterior(of=lambda slope: slope[..., None] * torch.arange(2)).index) == [
        "quantity[0]",
        "quantity[1]",
    ]
    assert list(live.posterior(of=lambda slope: {"twice": 2 * slope}).index) == ["twice"]
    for bad, cause in ((lambda slope: slope["rate"], "failed"), (lambda slope: (slope - 1).log(), "NaN"), (3, "of=")):
        with pytest.raises(BedError, match=cause):
            live.posterior(of=bad)


def test_a_ranking_keeps_the_correlations_of_its_gp():
    live = told(Live("TopK-v0", "random", n_candidates=12, horizon=4, noise=0.1), [(0, 0.5), (3, -0.2), (7, 0.4)])
    state = live.state
    mean, cov = (part[0, 0].numpy() for part in live.task.predictor.fit(state).joint(state.candidates[:, None]))
    draws = np.random.default_rng(0).multivariate_normal(mean, cov, 100_000)
    ranks, options = (-draws).argsort(1).argsort(1), live.options()
    np.testing.assert_allclose(options["chance_best"], (ranks == 0).mean(0), atol=0.012)
    np.testing.assert_allclose(options["chance_top"], (ranks < live.task.utility.k).mean(0), atol=0.015)
    gap = live.posterior(of=lambda values: values[..., 1] - values[..., 2])
    assert gap["sd"].item() == pytest.approx(math.sqrt(cov[1, 1] + cov[2, 2] - 2 * cov[1, 2]), rel=0.02)


@pytest.mark.parametrize(
    ("env_id", "results"),
    [
        ("Exam-v0", [(0, 1), (1, 1)]),
        ("Panels-v0", [(0, 1)]),
        ("Workup-v0", []),
        ("DecisionAL-v0", [(0, 1.0)]),
        ("BayesOpt-v0", [([0.1, 0.2], 1.0), ([0.3, 0.2], 3.0)]),
        ("Cohorts-v0", [(40, 1)]),
        ("Pair-v0", [(1.0, [1, 0])]),
        ("examples.own_task:DoseFinding-v0", [(3, 0.1), (10, 0.9)]),
    ],
)
def test_the_best_option_is_the_decision(env_id, results):
    live = told(Live(make_task(env_id), "random"), results)
    options, verdict = live.options(), live.decide()
    if "mean" in options:
        assert options["mean"].item() == pytest.approx(verdict.decision)
        return
    assert np.array_equal(options["expected_utility"].idxmax(), verdict.decision)
    assert options["expected_utility"].max() == pytest.approx(verdict.expected_utility, abs=1e-6)
    assert options["chance_best"].sum() == pytest.approx(1)
    if live.task.utility.is_binary:
        np.testing.assert_allclose(options["chance_best"], options["expected_utility"], atol=1e-6)


def test_the_report_and_the_command_show_the_options(tmp_path):
    live = told(Live(ab_test(["<old>", "new"]), "edug"), RESULTS)
    live.report(tmp_path / "study.html", of={"<lift>": lambda theta: theta["new"] - theta["old"]})
    page, chance = (tmp_path / "study.html").read_text(), live.options().loc["new", "chance_best"]
    assert "&lt;old&gt;" in page and "&lt;lift&gt;" in page and f"{chance:.1%}" in page
    assert "The value of going on" in page and "±" in page
    assert "chance_best" in as_text(live, NextRuns.of(live, ["arm"]), [])
    assert json.loads(as_json(live, NextRuns.of(live, ["arm"]), []))["options"][1]["chance_best"] == chance


def test_a_draw_is_not_taken_for_a_parameter():
    prior = torch.tensor([[0.0, 1.0], [2.0, 5.0]])
    task = ModelTask(
        prior,
        lambda theta, x: Normal(theta[..., 0] * x[..., 0], 1),
        candidates=[1.0],
        estimate=lambda theta: theta,
        horizon=1,
    )
    assert Live(task, "random").posterior(of=lambda theta: theta[1] - theta[0])["mean"].item() == pytest.approx(2)


def test_a_quantity_that_is_written_for_one_draw_does_not_mix_the_draws():
    live = told(Live("Trial-v0", "edug"), RESULTS)
    best = live.posterior(of=lambda rates: rates == rates.max())["mean"]
    np.testing.assert_allclose(best, [1 - NEW_IS_BETTER, NEW_IS_BETTER], atol=0.005)


def test_the_report_says_when_its_agent_values_only_a_part_of_the_study():
    said = {agent: value_of_going_on(Live("Diagnosis-v0", agent))[0] for agent in ("edug", "lookahead", "random")}
    assert [agent for agent, text in said.items() if "only 1 step ahead" in text] == ["edug"]
