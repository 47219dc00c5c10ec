"""TNDP with no aid on a model of real size: the 52 sensitivities of held-out eyes. It takes about 90 CPU minutes."""

import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from bed_agents import TNDP, Agent, make_agent
from bed_envs import Simulator, register_task
from bed_envs.support.seeding import stream
from results import page
from results.priors import EYES, real_eyes
from results.stored import Scores, stored

ENV_ID = "RealEyes-v0"
SHORT = 4_000_000
SEEDS = {SHORT: range(3), 14_000_000: range(3), 85_000_000: range(1)}  # by the steps of training


def register(data: Path) -> None:
    """Give the task an id, under which a TNDP can train on it."""
    task = real_eyes(data / "eyes" / "fields.csv.gz")
    register_task(ENV_ID, lambda: task)


@torch.no_grad()
def errors(agent: Agent, head: TNDP) -> Scores:
    """Each held-out eye's `real` and `stated` mean squared error, where one agent designs and a network estimates."""
    task = gym.make(ENV_ID).get_wrapper_attr("task")
    simulator = Simulator(task, task.cases(0, task.n_cases, stream(0, "eyes")), head.predictor)
    while not simulator.done:
        simulator.step(agent.act(simulator.state))
    real = (simulator.decision - simulator.truth.parameters).square().mean(1)
    both = {"real": real, "stated": -simulator.expected_utility}
    return {name: values.double().numpy().round(2).tolist() for name, values in both.items()}


def run_scores(steps: int, seed: int) -> Scores:
    """Train a default TNDP, and score it, its untrained start, and random stimuli under its head."""
    env = gym.make(ENV_ID)
    agent = TNDP("TNDPPolicy", env, seed=seed, device="cpu")
    untrained, start = errors(agent, agent), time.process_time()
    agent.learn(steps)
    notes = {"seconds": round(time.process_time() - start), "aids": agent.card["aids"]}
    controls = (
        {"untrained": untrained, "random": errors(make_agent("random", env), agent)}
        if (steps, seed) == (SHORT, 0)
        else {}
    )
    return errors(agent, agent) | notes | controls


def runs(steps: int) -> list[Scores]:
    """Each seed's scores."""
    return [stored(f"eyes-{steps}-{seed}", partial(run_scores, steps, seed)) for seed in SEEDS[steps]]


def _cells(seeds: list[Scores]) -> list[str]:
    """The root mean square errors of each seed: real, stated, and real on the eyes that `edug` played."""
    columns = [("real", None), ("stated", None), ("real", EYES)]
    return [", ".join(f"{np.mean(run[name][:count]) ** 0.5:.2f}" for run in seeds) for name, count in columns]


def redraw(data: Path) -> None:
    """Rewrite the table of docs/learning.md."""
    register(data)
    by_steps = {steps: runs(steps) for steps in SEEDS}
    first = by_steps[SHORT][0]
    rows = [["Untrained", "", *_cells([first["untrained"]])]]
    rows.append([f"Random stimuli, head of {SHORT:,} steps", "", *_cells([first["random"]])])
    for steps, seeds in by_steps.items():
        rows.append([f"{steps:,} steps", ", ".join(str(run["seconds"]) for run in seeds), *_cells(seeds)])
    page.table("learned-eyes", ["TNDP", "CPU s", "Real error, dB", "Stated", f"Real, first {EYES} eyes"], rows)
