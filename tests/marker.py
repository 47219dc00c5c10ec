"""A linear normal model with a covariate, whose posterior and gains have closed forms."""

import numpy as np
import torch
from torch.distributions import Normal, Uniform

from bed_envs import ModelTask

PRECISION = 2.0  # one over the deviation of a result


def features(dose, marker):
    """The mean result is these times the two unknowns: dose 0 tells of the first by the marker, and 1 of the second."""
    return (1 - dose) * marker, dose * (1 - marker)


def response(theta, design):
    first, second = features(design[..., 0], design[..., 1])
    return Normal(first * theta[..., 0] + second * theta[..., 1], 1 / PRECISION)


def marker_task(box=False, covariates=None, horizon=6, **more):
    designs = {"bounds": {"dose": (0, 1)}} if box else {"candidates": {"dose": [0, 1]}, "repeats": True}
    covariates = {"marker": Uniform(0.0, 1.0)} if covariates is None else covariates
    more = {"n_particles": 500, "estimate": lambda theta: theta} | more
    return ModelTask(Normal(torch.zeros(2), 1.0), response, covariates=covariates, horizon=horizon, **designs, **more)


def posterior(runs, results=None):
    """The mean and the covariance after the (dose, marker) `runs`."""
    x = PRECISION * np.array([features(*run) for run in runs]).reshape(-1, 2)
    cov = np.linalg.inv(np.eye(2) + x.T @ x)
    return None if results is None else cov @ x.T @ (PRECISION * np.array(results)), cov


def expected_utility(runs):
    return -posterior(runs)[1].trace() / 2
