"""SciPy's distributions and hierarchies as priors, against closed forms and dense grids."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as td

from bed_agents import Live
from bed_envs import BedError, ModelTask, register_task
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.core.mechanistic.prior import Prior
from bed_envs.support.scipy_distributions import from_scipy
from bed_envs.support.seeding import stream

HYPERPRIOR = {"mu": td.Normal(-1.0, 1.5), "tau": td.HalfNormal(1.0)}


def reading(prior, **options):
    """One noisy reading of the parameter `x`."""
    return ModelTask(
        prior,
        lambda theta, design: td.Normal(theta["x"] * design[..., 0], 0.5),
        candidates=[1.0],
        repeats=True,
        estimate=lambda theta: theta["x"],
        **options,
    )


def posterior_after(task, results):
    live = Live(task, "random")
    for design, result in results:
        live.tell(design, result)
    return live.posterior()


def moments(values, weights):
    mean = np.average(values, weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))


@pytest.mark.parametrize(
    "frozen",
    [
        stats.lognorm(0.5, scale=3),
        stats.lognorm(s=0.5, loc=2),
        stats.gamma(2, scale=3),
        stats.uniform(2, 3),
        stats.expon(scale=4),
        stats.weibull_min(2, scale=5),
        stats.beta(2, 3, 1, 4),
        stats.truncnorm(-1, 0.5, loc=3, scale=2),
        stats.nbinom(3, 0.3),
        stats.poisson(3, loc=2),
        stats.randint(2, 9),
        stats.betabinom(10, 2, 3),
        stats.rv_discrete(values=([0.5, 3.5, 4], [0.2, 0.3, 0.5])),
    ],
)
def test_a_scipy_prior_gives_the_posterior_of_a_grid(frozen):
    is_discrete = hasattr(frozen, "pmf")
    grid = np.arange(0, 30, 0.5 if is_discrete else 0.001)
    density = frozen.pmf(grid) if is_discrete else frozen.pdf(grid)
    mean, sd = moments(grid, density * stats.norm.pdf(3.9, grid, 0.5))
    found = posterior_after(reading({"x": frozen}, n_particles=4000), [(1.0, 3.9)]).loc["x"]
    assert [found["mean"], found["sd"]] == pytest.approx([mean, sd], abs=0.08 * sd)


@pytest.mark.parametrize(
    "frozen",
    [
        stats.multivariate_normal([1, 2], [[1, 0.5], [0.5, 2]]),
        stats.multivariate_t([1, 2], df=9),
        stats.dirichlet([1, 3]),
    ],
)
def test_a_multivariate_scipy_prior_has_scipys_density_and_follows_the_seed(frozen):
    distribution = from_scipy(frozen)
    prior = Prior(distribution)
    points = prior.sample(4000, stream(0, "test"))
    values = prior.constrain(points).double()
    assert points.equal(prior.sample(4000, stream(0, "test")))
    np.testing.assert_allclose(values.mean(0), frozen.rvs(20_000, random_state=0).mean(0), atol=0.08)
    point = torch.tensor([0.25, 0.75], dtype=torch.float64)
    assert float(distribution.log_prob(point)) == pytest.approx(frozen.logpdf(point.numpy()))


def baskets(n_baskets, patients):
    return ModelTask(
        HYPERPRIOR | {"log_odds": lambda mu, tau: td.Normal(mu, tau).expand([n_baskets])},
        lambda theta, basket: td.Binomial(patients, logits=(theta["log_odds"] * basket).sum(-1)),
        candidates=torch.eye(n_baskets),
        estimate=lambda theta: theta["mu"],
        horizon=n_baskets,
        n_particles=2000,
    )


def baskets_on_a_grid(responses, patients):
    """The posterior means and deviations of mu, tau and each basket's log odds. Given the first two, those separate."""
    mu, root_tau = np.meshgrid(np.linspace(-6, 4, 81), (np.arange(60) + 0.5) / 28, indexing="ij")
    tau, edges = root_tau**2, np.linspace(-8, 6, 561)
    log_odds = (edges[1:] + edges[:-1]) / 2
    cells = np.diff(special.ndtr((edges - mu[..., None]) / tau[..., None]))
    likelihoods = stats.binom.pmf(np.array(responses)[:, None], patients, special.expit(log_odds))
    evidences = cells @ likelihoods.T + 1e-300
    weights = stats.norm.pdf(mu, -1, 1.5) * stats.halfnorm.pdf(tau) * root_tau * evidences.prod(2)
    marginals = likelihoods * np.einsum("mtk,mtx->kx", weights[..., None] / evidences, cells)
    return np.array([moments(mu, weights), moments(tau, weights), *(moments(log_odds, each) for each in marginals)]).T


@pytest.mark.parametrize(
    ("responses", "patients"),
    [([2, 0, 1, 6, 7], 15), ([30, 31, 29, 30], 100), ([60, 250, 140, 400], 1000)],
    ids=["few patients", "the funnel's neck", "baskets that are known closely"],
)
def test_a_basket_trial_matches_a_dense_grid(responses, patients):
    mean, sd = baskets_on_a_grid(responses, patients)
    found = posterior_after(baskets(len(responses), patients), zip(np.eye(len(responses)), responses, strict=True))
    assert (abs(found["mean"] - mean) < 0.12 * sd).all()
    assert (abs(found["sd"] / sd - 1) < 0.12).all()


def test_a_beta_hierarchy_matches_the_beta_binomial():
    responses, mean = np.array([30, 90, 150]), np.linspace(0.0005, 0.9995, 1000)
    evidence = stats.betabinom.pmf(responses[:, None], 200, 8 * mean, 8 * (1 - mean)).prod(0)
    task = ModelTask(
        {"rates": lambda mean: stats.beta(8 * mean * np.ones(3), 8 * (1 - mean)), "mean": stats.uniform()},
        lambda theta, site: td.Binomial(200, (theta["rates"] * site).sum(-1)),
        candidates=torch.eye(3),
        estimate=lambda theta: theta["mean"],
        horizon=3,
    )
    found = posterior_after(task, zip(np.eye(3), responses, strict=True)).loc["mean"]
    assert [found["mean"], found["sd"]] == pytest.approx(moments(mean, evidence), abs=0.01)


def test_three_levels_of_normals_match_their_closed_form():
    prior = {
        "top": td.Normal(0.0, 2.0),
        "site": lambda top: td.Normal(top, 1.0),
        "x": lambda site: td.Normal(site, 1.0),
    }
    found = posterior_after(reading(prior, n_particles=4000), [(1.0, 5.0)])
    variances = np.array([4, 5, 6])  # each is also that level's covariance with the reading, whose variance is 6.25
    np.testing.assert_allclose(found["mean"], variances / 6.25 * 5, atol=0.08)
    np.testing.assert_allclose(found["sd"], np.sqrt(variances - variances**2 / 6.25), atol=0.06)


@pytest.mark.parametrize(
    "level",
    [
        lambda theta: td.Independent(td.Laplace(theta["mu"][..., None] + torch.zeros(2), theta["tau"][..., None]), 1),
        lambda mu, tau: td.MultivariateNormal(mu * torch.ones(2), tau**2 * (1 + torch.eye(2))),
        lambda mu, tau: td.MixtureSameFamily(td.Categorical(torch.ones(2)), td.Normal(mu * torch.arange(2), tau)),
        lambda tau: td.Dirichlet(torch.tensor([1.0, 2.0]) + tau),
        lambda tau: td.Uniform(0.0, tau),
        lambda mu: td.Poisson(mu.sigmoid() * 5),
    ],
)
def test_a_level_has_the_draws_of_its_own_sampler(level):
    prior, count = Prior(HYPERPRIOR | {"x": level}), 1000
    values = prior.values(prior.sample(count, stream(0, "test")))
    torch.manual_seed(0)
    parents = prior.parts()[-1][0].parents
    draws = [{name: values[name][row] for name in parents} for row in range(count)]
    takes_dict = level.__code__.co_varnames[0] == "theta"
    direct = torch.stack([(level(draw) if takes_dict else level(**draw)).sample() for draw in draws])
    assert stats.ks_2samp(values["x"].flatten(), direct.flatten()).pvalue > 0.01
    np.testing.assert_allclose(prior.values(prior.nearest(values))["x"], values["x"], atol=1e-4)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (lambda mu, sigma: td.Normal(mu, sigma), "Unknown parameter 'sigma'"),
        (lambda mu: 2 * mu, "returned a Tensor"),
        (lambda mu: td.Normal(0.0, mu), "scale"),
        (lambda mu: td.Normal(mu if mu > 0 else 0.0, 1.0), "`where` in place of `if`"),
        (stats.beta, r"stats.beta\(a, b\)"),
        (stats.norm(0, -1), "not defined"),
        (stats.wishart(3, np.eye(2)), "table of its draws"),
    ],
)
def test_a_prior_that_cannot_be_used_is_refused(entry, cause):
    with pytest.raises(BedError, match=cause):
        reading(HYPERPRIOR | {"x": entry})


def test_a_circle_is_refused():
    with pytest.raises(BedError, match="circle"):
        reading(HYPERPRIOR | {"x": lambda y: td.Normal(y, 1.0), "y": lambda x: td.Normal(x, 1.0)})


def test_such_priors_are_fingerprinted_saved_and_fixed(tmp_path):
    def task(spread=1.0, scale=2.0):
        return reading({"tau": stats.rayleigh(scale=scale), "x": lambda tau: td.Normal(0.0, spread * tau)})

    before = fingerprint(task())
    assert changed(before, task(spread=1.1)) and changed(before, task(scale=2.2))
    register_task("Levels-v0", task)
    try:
        live = Live("Levels-v0", "random")
        live.tell(1.0, 2.0)
        live.save(tmp_path / "study.json")
        assert Live.load(tmp_path / "study.json").posterior().equals(live.posterior())
        env = gym.make("Levels-v0")
        env.reset(seed=0, options={"parameters": {"tau": 0.0, "x": stats.uniform(40, 1)}})
        assert env.step(0)[0]["history_y"][0] == pytest.approx(40.5, abs=3)
    finally:
        del gym.registry["Levels-v0"]


def test_an_argument_with_a_default_still_names_its_parent_and_a_constant_is_refused():
    def task(prior):
        terms = {"candidates": [1.0], "estimate": lambda theta: theta["a"], "horizon": 1}
        return ModelTask(prior, lambda theta, x: stats.norm(theta["a"] * x[..., 0]), **terms)

    prior = {"mu": stats.norm(), "tau": stats.uniform(4, 1), "a": lambda mu, tau=1.0: stats.norm(mu, tau)}
    assert Live(task(prior), "random").posterior()["sd"]["a"] == pytest.approx((1 + 61 / 3) ** 0.5, rel=0.1)
    with pytest.raises(BedError, match="'s' is one number"):
        task({"a": stats.norm(), "s": 2.0})
