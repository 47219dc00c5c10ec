"""A `ModelTask` whose prior is a table: how it is read, known and scored."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import Bernoulli, HalfNormal, Normal

from bed_agents import TNDP, Live
from bed_envs import BedError, ModelTask, Problem, Simulator, learn_prior, register_task
from bed_envs.adapters.registry import make_env
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.predictors.learned import part, prior
from bed_envs.support.seeding import stream
from bed_eval import compare, value_of_information
from tests.pretend_gpu import pretend_gpu


def draws(rows, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 2)), columns=["a", "b"])


def reading(theta, x):
    return Normal(theta["a"] + theta["b"] * x[..., 0], 0.05)


def line(table, **options):
    terms = {"candidates": [0.0, 1.0], "repeats": True, "horizon": 2, "estimate": lambda theta: theta["a"]}
    return ModelTask(table, reading, **terms | options)


def truths(task, count, name="a", cases=False):
    problem = task.cases(0, count, stream(0, "test")) if cases else task.sample(count, stream(0, "test"))
    return task.parameters(problem.truth)[name].double().numpy()


def are_among(values, column):
    return np.isin(values.astype(np.float32), column.to_numpy(np.float32))


@pytest.mark.parametrize(
    ("table", "enumerate_prior", "is_listed"),
    [
        (draws(500), None, False),
        (draws(499), None, True),
        (draws(499), False, False),
        (draws(500), True, True),
        (pd.concat([draws(200)] * 4).assign(draw=range(800)), None, True),
    ],
)
def test_500_distinct_rows_are_learned_from_unless_told_otherwise(table, enumerate_prior, is_listed):
    among = are_among(truths(line(table, enumerate_prior=enumerate_prior), 200), table.a)
    assert among.all() if is_listed else not among.any()


def test_a_short_list_keeps_its_weights():
    table = pd.DataFrame({"a": [0.0, 1.0, 5.0], "b": 0.0, ".log_weight": [np.log(3), 0, -np.inf]})
    assert Live(line(table), agent="random").decide().decision == pytest.approx(0.25)


@pytest.mark.parametrize("form", ["learned", "beside a distribution", "one array by name"])
def test_sharp_results_give_the_conjugate_posterior(form):
    table, written = draws(2000), Normal(0.0, 1.0)
    given = {
        "learned": lambda: learn_prior(table),
        "beside a distribution": lambda: {"noise": HalfNormal(1.0), **table},
        "one array by name": lambda: {"a": learn_prior(table.a), "b": written},
    }
    live = Live(pickle.loads(pickle.dumps(line(given[form](), estimate=first))), agent="random")
    live.tell(0.0, 1.5)
    live.tell(1.0, -0.5)
    covariance = np.linalg.inv(np.eye(2) + 400 * np.array([[2, 1], [1, 1]]))
    posterior = live.posterior().loc[["a", "b"]]
    assert posterior["mean"].tolist() == pytest.approx(400 * covariance @ [1.0, -0.5], abs=0.012)
    assert posterior["sd"].tolist() == pytest.approx(np.diag(covariance) ** 0.5, rel=0.12)


def first(theta):
    return theta["a"]


def test_the_value_of_information_is_the_smooth_priors():
    terms = {"estimate": None, "decisions": ["no", "go"], "utility": lambda goes, theta: goes * theta["a"]}
    table = draws(2000)
    found = value_of_information(line(table - table.mean(), **terms), [1], designs=[1.0], studies=500).table
    assert found["value"][0] == pytest.approx(stats.norm.pdf(0) / 2**0.5, rel=0.08)


def test_held_out_rows_are_the_truths_of_a_comparison_and_of_nothing_else():
    table, new = draws(1000), draws(30, seed=1).assign(lp__=0.0) + 3
    task = line(table, held_out=new)
    assert sorted(truths(task, 30, cases=True)) == pytest.approx(sorted(new.a))
    assert not are_among(truths(task.validation(), 30, cases=True), new.a).any()
    scores = compare(task, ["random"]).values("random", "utility")
    assert len(scores) == 30 and scores[:, 0].mean() == pytest.approx(-((new.a - table.a.mean()) ** 2).mean(), rel=0.05)


def test_a_held_out_share_is_not_learned_from():
    table = pd.concat([draws(300)] * 2)
    task = line(table, held_out=0.25)
    held = truths(task, task.n_cases, cases=True)
    assert task.n_cases == 150 and are_among(held, table.a).all() and not np.isin(truths(task, 3000), held).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": 1.5}, "a share"),
        ({"held_out": {"a": [1.0]}}, r"lack .*\['b'\]"),
        ({"enumerate_prior": "no"}, "no"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(BedError, match=message):
        line(draws(600), **options)


def test_a_scenario_may_be_rows_with_bookkeeping_and_may_lie_outside_the_table():
    task = line(draws(1000).assign(lp__=1.0))
    problem = task.with_parameters(
        task.sample(8, stream(0, "test")), draws(1).assign(a=6.0, lp__=0), stream(0, "truth")
    )
    simulator = Simulator(task, problem)
    simulator.step(torch.zeros(8, dtype=torch.long))
    assert simulator.decision.flatten().tolist() == pytest.approx([6] * 8, abs=0.2)


def test_the_fingerprint_rests_on_every_row_and_weight_and_not_on_the_fit(monkeypatch):
    table = draws(700).assign(**{".weight": np.linspace(1, 2, 700)})
    before, fit = fingerprint(line(table)), part.fit_copula
    assert changed(before, line(table.assign(b=table.b.mask(table.index == 345, 2.0))))
    assert changed(before, line(table.assign(**{".weight": np.linspace(2, 1, 700)})))
    monkeypatch.setattr(prior, "_recent", {})
    monkeypatch.setattr(part, "fit_copula", lambda scores: fit(replace(scores, upper=scores.upper + 0.2)))
    assert truths(line(table), 4000).mean() > table.a.mean() + 0.05
    assert fingerprint(line(table)) == before


def test_weights_trained_on_a_learned_prior_are_not_those_of_the_listed_rows():
    register_task("TableLine-v0", lambda enumerate_prior=None: line(draws(600), enumerate_prior=enumerate_prior))
    agent = TNDP("TNDPPolicy", make_env("TableLine-v0"), width=8, batch_size=8).learn(16)
    with pytest.raises(BedError, match="another prior"):
        agent.adopt(make_env("TableLine-v0", enumerate_prior=True).unwrapped.task)


def test_a_large_pool_has_paired_independent_noise():
    task = ModelTask(
        Normal(0.0, 1.0),
        lambda theta, x: Normal(0 * (theta + x[..., 0]), 1.0),
        candidates=list(range(5000)),
        repeats=True,
        horizon=100,
        estimate=torch.positive,
    )
    start, truth = task.sample(1000, stream(0, "test"))

    def results(rows):
        state = start
        for row in rows:
            state = task.observe(state, truth, torch.full((1000,), row))
        return state.history_y

    noise = results([7, 7, 4999, 4999])
    assert torch.equal(results([4999, 7, 4999, 7]), noise[:, [2, 0, 3, 1]])
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01 and (noise.T.corrcoef() - torch.eye(4)).abs().max() < 0.1


def test_a_learned_prior_of_many_columns_runs_on_another_device_as_on_the_cpu():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.dirichlet(np.ones(12), 600)).assign(a=rng.normal(size=600), b=rng.poisson(60, 600))
    prior = {"is_rare": Bernoulli(1e-3), **table.assign(sum=table.a + table.b, sign=table.a > 0)}

    def decisions(device):
        task = line(prior, n_particles=200)
        state, truth = task.sample(2, stream(0, "test"))
        simulator = Simulator(task, Problem(state.to(device), truth.to(device)))
        simulator.step(torch.zeros(2, dtype=torch.long, device=device))
        return simulator.decision.cpu().flatten().tolist()

    expected = decisions("cpu")
    with pretend_gpu():
        assert decisions("cuda") == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("enumerate_prior", [None, True])
def test_a_listed_table_takes_a_samplers_log_weights_and_names_a_cell_of_text(enumerate_prior):
    table = draws(100)
    chances = np.exp(table.a) / np.exp(table.a).sum()
    study = Live(line(table.assign(log_weight=np.log(chances)), enumerate_prior=enumerate_prior))
    assert study.decide().decision == pytest.approx(chances @ table.a, abs=1e-4)
    with pytest.raises(BedError, match=r"'sex' .* has 'f' in row 0"):
        line(table.assign(sex="f"), enumerate_prior=enumerate_prior)


@pytest.mark.parametrize(
    ("table", "held_out", "message"),
    [("draws.csv", None, "read_csv"), (draws(50), "new.csv", "read_csv"), (draws(50), 10, "such as 0.2")],
)
def test_a_path_or_a_count_is_refused_with_what_to_give(table, held_out, message):
    with pytest.raises(BedError, match=message):
        line(table, held_out=held_out)
