import gymnasium as gym
import pandas as pd
import pytest
import torch
from torch.distributions import Bernoulli, Binomial, Independent, Normal

from bed_envs import ModelTask, register_task


def line(slope, design):
    return Normal(slope * design[..., 0], 0.5)


def two_outcomes(potency, dose):
    return Independent(Bernoulli(logits=torch.stack([potency + dose[..., 0], dose[..., 0] - 3 + 0 * potency], -1)), 1)


def cohort(theta, dose):
    return Binomial(3, theta["rate"] * dose[..., 0] / 40)


def models():
    return {
        "Slope-v0": lambda: ModelTask(Normal(0.0, 2.0), line, bounds={"volts": (0.1, 5)}, estimate=lambda slope: slope),
        "Simulated-v0": lambda: ModelTask(
            Normal(0.0, 1.0),
            simulate=lambda mean, design, rng: mean + design[..., 0] * torch.randn(mean.shape, generator=rng),
            bounds=[(0.5, 2)],
            estimate=lambda mean: mean,
            horizon=3,
        ),
        "Pair-v0": lambda: ModelTask(
            Normal(-1.0, 1.0),
            two_outcomes,
            candidates=[0.5, 1.0, 2.0],
            repeats=True,
            decisions=["drop", "keep"],
            utility=lambda keeps, potency: keeps * (potency + 1),
        ),
        "Cohorts-v0": lambda allowed=None: ModelTask(
            {"rate": torch.tensor([0.0, 0.5, 1.0])},
            cohort,
            candidates=pd.DataFrame({"mg": [10, 20, 40]}),
            repeats=True,
            estimate=lambda theta: theta["rate"],
            allowed=allowed,
            horizon=4,
        ),
    }


@pytest.fixture(autouse=True)
def own_tasks():
    """Users' models, which are registered for one test."""
    for env_id, factory in models().items():
        register_task(env_id, factory)
    yield
    for env_id in models():
        del gym.registry[env_id]
