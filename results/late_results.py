"""Late results, batches and covariates: agents against exact dynamic programmes, and against random allocation."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor
from torch.distributions import Normal, Uniform

from bed_agents import TNDP, make_agent
from bed_envs import ModelTask, register_task
from bed_eval.tables import with_error, with_interval
from results import page
from results.two_arms import TwoArms

TRIALS = {
    "`delay=3`": TwoArms(delay=3),
    "Batches of five": TwoArms(batch=5),
    "Batches of five, `price=0.0005`": TwoArms(batch=5, price=0.0005),
    "Batches of three, `delay=2`": TwoArms(delay=2, batch=3),
}
SEEDS, TRAINING_STEPS, EPISODES = (0, 1, 2), 200_000, 2000

# What each rule gives a patient on average, for each unit of the two drugs' strengths.
RULES = {
    "neither": (0.0, 0.0),
    "A for all": (1 / 2, 0.0),
    "B for all": (0.0, 1 / 2),
    "A if the marker is high, else B": (3 / 8, 3 / 8),
}


def _response(strengths: Tensor, design: Tensor) -> Normal:
    """Drug A works in proportion to a marker from 0 to 1, and drug B in proportion to 1 less the marker."""
    gets_b, marker = design[..., 0], design[..., 1]
    return Normal((1 - gets_b) * strengths[..., 0] * marker + gets_b * strengths[..., 1] * (1 - marker), 1.0)


def _mean_response(rule: Tensor, strengths: Tensor) -> Tensor:
    return (torch.tensor(list(RULES.values()))[rule] * strengths).sum(-1)


def marker_trial() -> ModelTask:
    """Twelve patients get one of two drugs. Which drug is better, and which tells more, depends on their marker."""
    patients: dict[str, Any] = dict(candidates=[0, 1], covariates=Uniform(0.0, 1.0), repeats=True, horizon=12)
    return ModelTask(Normal(torch.zeros(2), 1.0), _response, utility=_mean_response, decisions=list(RULES), **patients)


def optimum_row(name: str, trial: TwoArms) -> list[object]:
    """The exact net utilities of one trial, and how far `lookahead` goes from the myopic rule to the optimum."""
    myopic, best = trial.value(trial.myopic), trial.optimum()
    edug, lookahead = (trial.value(trial.policy_of(agent)) for agent in ("edug", "lookahead"))
    values = (f"{value:.5f}" for value in (myopic, edug, lookahead, best))
    return [name, *values, f"{(lookahead - myopic) / (best - myopic):.3f}"]


def covariate_rows() -> list[list[object]]:
    """Each agent's realised utility on the `marker_trial`, and its paired difference from random allocation."""
    register_task("Marker-v0", marker_trial)
    env = gym.make("Marker-v0")
    agents = {f"`{name}`": make_agent(name, env) for name in ("random", "edug")}
    agents["TNDP, untrained"] = TNDP("TNDPPolicy", env, seed=0, device="cpu")
    for seed in SEEDS:
        agents[f"TNDP, seed {seed}"] = TNDP("TNDPPolicy", env, seed=seed, device="cpu").learn(TRAINING_STEPS)
    comparison = page.run("covariates", env, agents, EPISODES)
    return [
        [
            name,
            with_error(comparison.estimate(comparison.values(name)[:, -1])),
            "" if name == "`random`" else with_interval(comparison.difference(name, "`random`")),
        ]
        for name in agents
    ]


def redraw(data: Path) -> None:
    """Publish the two tables of docs/planning.md on late results and covariates."""
    header = ["Trial-v0 with", "Myopic rule", "`edug`", "`lookahead`", "Optimum", "Share of the way"]
    page.table("late-results", header, [optimum_row(name, trial) for name, trial in TRIALS.items()])
    page.table("covariates", ["Agent", "Utility", "Minus `random`"], covariate_rows())
