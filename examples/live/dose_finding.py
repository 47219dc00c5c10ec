"""Dose finding: which of six doses is toxic in a quarter of patients?"""

import torch
from torch.distributions import Bernoulli, LogNormal, Normal

from bed_agents import Live
from bed_envs import ModelTask


def toxic(theta, mg):
    return Bernoulli(logits=theta["slope"] * (mg[..., 0].log() - theta["log_td50"]))


def at_most_double(history, mg):
    return mg[..., 0] <= 2 * torch.nn.functional.pad(history.designs[..., 0], (1, 0), value=2.5).amax(1, True)


prior, mg = {"log_td50": Normal(4.0, 0.8), "slope": LogNormal(0.5, 0.4)}, [5.0, 10, 20, 40, 60, 80]
decision = {"decisions": mg, "utility": lambda mg, theta: -(toxic(theta, mg[..., None]).probs - 0.25).abs()}
live = Live(ModelTask(prior, toxic, candidates=mg, repeats=True, allowed=at_most_double, horizon=20, **decision))
live.tell(live.ask(), 0)
print(live.frame(), live.ask(), live.decide(), live.posterior(), sep="\n")
