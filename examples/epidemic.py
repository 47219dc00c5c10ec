"""A model that can only be run: how fast a disease spreads and clears, from a few outbreaks in pens of animals."""

import torch
from torch.distributions import LogNormal

from bed_envs import ModelTask, register_task

ANIMALS, FIRST_CASES = 100.0, 3.0


def outbreak(theta: dict[str, torch.Tensor], design: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """The share of a new pen that is sick on the day `design (n, 1)`, in a stochastic SIR model."""
    last_day = design[:, 0].round()
    sick = torch.full_like(last_day, FIRST_CASES)
    healthy, clears = ANIMALS - sick, 1 - torch.exp(-theta["recovery"])
    for day in range(int(last_day.max())):
        running = day < last_day
        catches = 1 - torch.exp(-theta["spread"] * sick / ANIMALS)
        infected = torch.binomial(healthy, catches * running, generator=rng)
        recovered = torch.binomial(sick, clears * running, generator=rng)
        healthy, sick = healthy - infected, sick + infected - recovered
    return sick / ANIMALS


def log_rates(theta: dict[str, torch.Tensor]) -> torch.Tensor:
    """What is estimated."""
    return torch.stack([theta["spread"], theta["recovery"]], -1).log()


def epidemic(horizon: int = 4) -> ModelTask:
    """Each pen is tested once, on a day of your choice."""
    prior = {"spread": LogNormal(-0.2, 0.5), "recovery": LogNormal(-1.8, 0.5)}
    return ModelTask(prior, simulate=outbreak, bounds={"day": (1, 60)}, estimate=log_rates, horizon=horizon)


register_task("Epidemic-v0", epidemic)
