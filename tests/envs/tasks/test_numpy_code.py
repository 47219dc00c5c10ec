"""Models whose functions are NumPy or SciPy code, against the same models in torch."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td

from bed_agents import Live
from bed_envs import BedError, Censored, ModelTask
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.core.functions import is_slow
from bed_envs.support import progress
from bed_envs.support.seeding import stream

PRIOR = {"start": td.LogNormal(0.0, 0.3), "rate": td.LogNormal(-1.0, 0.5)}
HOURS = [0.5, 2.0, 4.0]


def in_torch(theta, hours):
    return td.Normal(theta["start"] * torch.exp(-theta["rate"] * hours[..., 0]), 0.1)


def solved(start, rate, hours):
    return integrate.solve_ivp(lambda _, y: -rate * y, (0, hours[-1]), [start], t_eval=hours, rtol=1e-6).y[0]


def scalar_solver(theta, hours):
    return td.Normal(solved(theta["start"], theta["rate"], [hours[0]])[0], 0.1)


def curve_solver(theta, hours):
    return td.Normal(torch.as_tensor(solved(theta["start"], theta["rate"], hours[:, 0])), 0.1)


def scalar_math(theta, hours):
    return td.Normal(theta["start"] * math.exp(-theta["rate"] * hours[0]), 0.1)


def scalar_tensors(theta, hours):
    return td.Normal(theta["start"].abs() * math.exp(-theta["rate"].item() * hours.item()), 0.1)


def arrays(theta, hours):
    return stats.norm(theta["start"] * np.exp(-theta["rate"] * hours[..., 0].astype(float)), 0.1)


def own_loop(theta, hours):
    each = np.vectorize(lambda start, rate, time: start * math.exp(-rate * time))
    return td.Normal(torch.as_tensor(each(theta["start"], theta["rate"], hours[..., 0])), 0.1)


def last_point_only(theta, hours):
    """It takes many times without an error, and gives them all the last one's value."""
    return td.Normal(torch.full(np.shape(hours)[:-1], theta["start"] * math.exp(-theta["rate"] * np.max(hours))), 0.1)


def decay(likelihood, prior=PRIOR, **options):
    options = options or {"estimate": lambda theta: theta["rate"]}
    return ModelTask(prior, likelihood, candidates=HOURS, repeats=True, horizon=3, n_particles=64, **options)


def log_likelihoods(task, y):
    points = task.model.prior.sample(12, stream(0, "test")).view(2, 6, -1)
    return task.model.log_likelihood(points, torch.tensor([[[4.0], [0.5], [4.0]], [[2.0], [4.0], [0.5]]]), y)


@pytest.mark.parametrize(
    "likelihood", [scalar_solver, curve_solver, scalar_math, scalar_tensors, arrays, own_loop, last_point_only]
)
def test_each_way_to_write_a_mean_gives_the_same_likelihood(likelihood):
    y = torch.tensor([[0.2, 0.9, 0.3], [0.5, 0.1, 1.0]])
    np.testing.assert_allclose(log_likelihoods(decay(likelihood), y), log_likelihoods(decay(in_torch), y), atol=2e-3)


@pytest.mark.parametrize(
    ("scalar", "batched", "y"),
    [
        (
            lambda theta, hours: Censored(stats.fisk(2, scale=1 / float(theta["rate"])), high=float(hours[0])),
            lambda theta, hours: Censored(
                td.TransformedDistribution(
                    td.Uniform(0 * theta["rate"], 1.0),
                    [
                        td.SigmoidTransform().inv,
                        td.AffineTransform(-theta["rate"].log(), 0.5),
                        td.ExpTransform(),
                    ],
                ),
                high=hours[..., 0],
            ),
            torch.tensor([[1.0, 0.5, 4.0], [2.0, 3.0, 0.2]]),
        ),
        (
            lambda theta, hours: stats.norm([float(theta["start"]), theta["rate"] * hours[0]], [1, 2]),
            lambda theta, hours: td.Independent(
                td.Normal(
                    torch.stack(torch.broadcast_tensors(theta["start"], theta["rate"] * hours[..., 0]), -1),
                    torch.tensor([1.0, 2.0]),
                ),
                1,
            ),
            torch.linspace(0, 2, 12).view(2, 3, 2),
        ),
    ],
    ids=["censored at the design", "two numbers"],
)
def test_scalar_code_may_return_any_distribution(scalar, batched, y):
    np.testing.assert_allclose(log_likelihoods(decay(scalar), y), log_likelihoods(decay(batched), y), atol=1e-3)


@pytest.mark.parametrize("loops_itself", [False, True])
def test_no_draw_is_solved_twice_at_a_design(loops_itself):
    calls = Counter()

    def mean(start, rate, hours):
        calls[float(start), float(rate), float(hours)] += 1
        return start * math.exp(-rate * hours)

    def likelihood(theta, hours):
        if loops_itself:
            each = np.vectorize(mean, otypes=[float])
            return td.Normal(torch.as_tensor(each(theta["start"], theta["rate"], hours[..., 0])), 0.1)
        return td.Normal(mean(theta["start"], theta["rate"], hours[0]), 0.1)

    live, in_torch_too = Live(decay(likelihood), "edug"), Live(decay(in_torch), "edug")
    calls.clear()
    assert live.ask() == in_torch_too.ask()
    assert calls.total() == 64 * len(HOURS)
    for result in (0.3, 0.25):
        live.tell(4.0, result)
        in_torch_too.tell(4.0, result)
        live.ask()
    assert max(calls.values()) == 1
    np.testing.assert_allclose(live.posterior(), in_torch_too.posterior(), atol=1e-3)


def test_one_solve_serves_all_times_and_its_values_do_not_depend_on_earlier_calls():
    n_solves = Counter()

    def likelihood(theta, hours):
        n_solves["all"] += 1
        return curve_solver(theta, hours)

    model, x = decay(likelihood).model, torch.tensor([[[0.5], [2.0], [4.0]]])
    points = model.prior.sample(5, stream(0, "test"))[None]
    n_solves.clear()
    model.outcomes(points, x)
    model.outcomes(points, x[:, 1:2])
    assert n_solves["all"] == 5
    fresh = pickle.loads(pickle.dumps(decay(curve_solver).model.likelihood))
    arguments = model.prior.constrain(points[:, None]), x[:, :1, None].double()
    assert fresh(*arguments).loc.equal(model.likelihood(*arguments).loc)


def test_a_utility_an_estimate_and_a_harm_may_be_scalar_code():
    def study(functions):
        live = Live(decay(in_torch, **functions), "random")
        live.tell(2.0, 0.6)
        return live

    def functions(exp):
        return {
            "utility": lambda wait, theta: -wait / 10 - theta["start"] * exp(-theta["rate"] * wait),
            "decisions": [1.0, 3.0, 9.0],
            "harm": lambda theta, hours: exp(-theta["rate"] * hours[..., 0]),
        }

    scalar, batched = study(functions(math.exp)), study(functions(torch.exp))
    np.testing.assert_allclose(scalar.options(), batched.options(), atol=1e-4)
    harms = [
        each.task.expected_harm(each.state, each.progress.now.belief, each.state.candidates)
        for each in (scalar, batched)
    ]
    np.testing.assert_allclose(*harms, atol=1e-4)
    live = study({"estimate": lambda theta: math.log(theta["rate"])})
    np.testing.assert_allclose(live.options(), live.posterior(of=lambda theta: theta["rate"].log()), atol=1e-6)


def test_an_edit_to_slow_code_changes_the_fingerprint():
    def noisier(theta, hours):
        return td.Normal(scalar_math(theta, hours).loc, 0.11)

    before = fingerprint(decay(scalar_math))
    assert changed(before, decay(scalar_math)) is None
    assert changed(before, decay(noisier))


def test_long_work_shows_progress(monkeypatch, capsys):
    live = Live(decay(scalar_solver), "edug")
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "FIRST_LINE_AFTER", 0.0)
    monkeypatch.setattr(progress, "_BUSY_SHARE", 0.0)
    monkeypatch.setattr(progress, "_PAUSE", -1.0)
    live.ask()
    assert "scalar_solver: call 1 after 0 s, and at least 191 to go" in capsys.readouterr().err


def test_errors_name_the_function_and_the_cause():
    def array_to_torch(theta, hours):
        return td.Normal(np.array([math.exp(theta["rate"])] * 2), 0.1)

    def fails_when_fast(theta, hours):
        return td.Normal(math.sqrt(20 - theta["rate"]), 0.1)

    with pytest.raises(BedError, match=r"array_to_torch.*as_tensor"):
        decay(array_to_torch)
    with pytest.raises(BedError, match="different kinds of distribution"):
        decay(lambda theta, hours: (td.Normal if hours[0] < 1 else td.Laplace)(float(theta["rate"]), 1.0))
    with pytest.raises(BedError, match="gradient"):
        Live(ModelTask(PRIOR, arrays, bounds=[(0, 4)], estimate=lambda theta: theta["rate"], horizon=1), "static")
    model = decay(fails_when_fast).model
    with pytest.raises(BedError, match=r"fails_when_fast.*math domain error.*'rate': 54"):
        model.outcomes(torch.tensor([[[0.0, 4.0]]]), torch.ones(1, 1, 1))


def test_a_solver_of_many_times_serves_a_pool_that_starts_at_zero():
    terms = {"candidates": [0.0, 1.0, 3.0], "horizon": 2, "estimate": lambda theta: theta["rate"], "n_particles": 16}
    model = ModelTask(PRIOR, curve_solver, **terms).model
    points = model.prior.sample(2, stream(0, "test"))[None]
    np.testing.assert_allclose(model.outcomes(points, torch.zeros(1, 1, 1)).mean[0], points[..., 0].exp(), rtol=1e-6)


def test_a_solver_of_many_times_serves_a_box_in_which_each_problem_has_its_own():
    terms = {"bounds": [(0.5, 4)], "estimate": lambda theta: theta["rate"], "n_particles": 16}
    solver, exact = (ModelTask(PRIOR, likelihood, **terms).model for likelihood in (curve_solver, in_torch))
    points = exact.prior.sample(6, stream(0, "test")).view(3, 2, -1)
    x = torch.tensor([[0.9, -0.5, 0.9], [0.0, 0.3, -1.0], [-0.5, 0.9, -0.5]])[..., None]
    np.testing.assert_allclose(solver.outcomes(points, x).mean, exact.outcomes(points, x).mean, atol=1e-4)


@pytest.mark.parametrize("exp", [torch.exp, lambda values: np.exp(np.asarray(values))], ids=["torch", "numpy"])
def test_code_that_would_mix_the_draws_of_a_batch_gets_one_at_a_time(exp):
    def shares(theta):
        return torch.as_tensor(exp(theta["u"]) / exp(theta["u"]).sum())

    def study(shares):
        def likelihood(theta, x):
            return td.Normal((shares(theta) * torch.as_tensor(x)).sum(-1), 0.1)

        terms = {"candidates": torch.eye(3), "estimate": shares, "horizon": 2, "n_particles": 400}
        live = Live(ModelTask({"u": td.Normal(torch.zeros(3), 1.0)}, likelihood, **terms), "random")
        live.tell([1, 0, 0], 0.2)
        return live.options()[["mean", "sd"]]

    np.testing.assert_allclose(study(shares), study(lambda theta: theta["u"].softmax(-1)), atol=0.03)


def test_a_censored_scipy_likelihood_of_whole_batches_is_not_taken_for_slow_code():
    def lifetime(theta, hours):
        return Censored(stats.expon(scale=theta["start"]), high=hours[..., 0])

    task = ModelTask(PRIOR, lifetime, candidates=HOURS, estimate=lambda theta: theta["start"], horizon=2)
    assert not is_slow(task.model.likelihood)
