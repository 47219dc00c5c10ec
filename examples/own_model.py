"""A model of your own: how long to heat a food, after a few plate counts of a germ that dies at an unknown rate."""

import torch
from torch.distributions import LogNormal, Poisson

from bed_envs import ModelTask, register_task


def colonies(theta: dict[str, torch.Tensor], minutes: torch.Tensor) -> Poisson:
    """The count on a plate, after `minutes (..., 1)` of heat."""
    return Poisson(0.1 + theta["load"] * torch.exp(-theta["rate"] * minutes[..., 0]))


def payoff(minutes: torch.Tensor, theta: dict[str, torch.Tensor]) -> torch.Tensor:
    """Each minute of heat costs 1, and so does each germ that survives."""
    return -minutes - theta["load"] * torch.exp(-theta["rate"] * minutes)


def heating(horizon: int = 4) -> ModelTask:
    """The decision is one of 60 heating times. A longer trial costs more."""
    prior = {"load": LogNormal(5.0, 0.5), "rate": LogNormal(-1.0, 0.6)}
    decision = {"utility": payoff, "decisions": torch.arange(1.0, 61.0)}
    return ModelTask(prior, colonies, bounds=[(0, 30)], cost=lambda x: 1 + x[..., 0] / 10, horizon=horizon, **decision)


register_task("Heating-v0", heating)
