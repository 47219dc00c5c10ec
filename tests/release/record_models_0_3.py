"""Run with release 0.3.0 on the path, it wrote fixtures/models-0.3.0, which is never rewritten."""

import os
from pathlib import Path

import gymnasium as gym
import torch
from torch.distributions import Gamma, Normal

from bed_agents import TNDP, Live
from bed_envs import ModelTask, register_task

FOLDER = Path(__file__).parents[1] / "fixtures/models-0.3.0"
TERMS = {"candidates": [1.0, 2.0], "repeats": True, "horizon": 3, "n_particles": 200}
CHOICE = {"decisions": [0, 1], "utility": lambda decision, theta: decision * theta}


def reading(slope=1.0):
    return ModelTask(Normal(0.0, 1.0), lambda theta, x: Normal(1e5 + slope * theta * x[..., 0], 1.0), **TERMS, **CHOICE)


def dates(slope=1.0):
    def likelihood(theta, x):
        return Normal(slope * theta * (x[..., 0] - 1.7e9) / 1e4, 1.0)

    return ModelTask(Normal(0.0, 1.0), likelihood, **TERMS | {"candidates": [1_700_010_001, 1_700_020_001]}, **CHOICE)


def narrow(slope=1.0):
    prior = {"step": torch.tensor([1.0, 2.0]), "mass": Normal(1e6, 1.0), "noise": Gamma(9.0, 9.0)}

    def likelihood(theta, x):
        return Normal(theta["mass"] + 50 * slope * theta["step"] * x[..., 0], theta["noise"])

    return ModelTask(prior, likelihood, utility="information", **TERMS)


STUDIES = {reading: (2, 100_001.5), dates: (1_700_020_001, 1.5), narrow: (1, 1_000_051.0)}


def record():
    FOLDER.mkdir()
    os.chdir(FOLDER)
    for model, row in STUDIES.items():
        register_task(env_id := f"Old-{model.__name__}-v0", model)
        live = Live(env_id, "random")
        live.tell(*row)
        live.save(f"{model.__name__}.json")
    TNDP("TNDPPolicy", gym.make("Old-narrow-v0"), width=8, seed=0).export("narrow")
    for lock in FOLDER.glob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    record()
