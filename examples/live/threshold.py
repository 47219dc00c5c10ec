"""Psychophysics: the contrast, in decibels, at which an observer begins to see a grating."""

from torch.distributions import Bernoulli, LogNormal, Uniform

from bed_agents import Live
from bed_envs import ModelTask


def correct(theta, contrast):
    seen = ((contrast[..., 0] - theta["threshold"]) / theta["spread"]).sigmoid()
    return Bernoulli(0.5 + 0.48 * seen)


prior = {"threshold": Uniform(-40.0, 0.0), "spread": LogNormal(0.7, 0.3)}
task = ModelTask(prior, correct, bounds=[(-40, 0)], estimate=lambda theta: theta["threshold"], horizon=12)
live = Live(task, agent="edug")
while (contrast := live.ask()) is not None:
    live.tell(contrast, contrast > -18)  # the observer's answer goes here
print(live.decide().decision, live.posterior(), sep="\n")
