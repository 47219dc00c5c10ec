"""Run as a module with release 0.3.0 on the path, it wrote fixtures/tables-0.3.0, which is never rewritten."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal

from bed_agents import TNDP, Live
from bed_envs import ModelTask, make_task, register_task
from bed_train import Plan, train

FOLDER = Path(__file__).parents[1] / "fixtures/tables-0.3.0"
ENV_ID = "tests.release.record_tables_0_3:StoredLine-v0"
RUNS = {"estimates": {}, "parameters": {"utility": "information"}}
RESULTS = [(-1.0, 0.1), (1.0, 1.3), (0.0, 0.8)]


def line(utility="decision", **options):
    """A line's two coefficients, given as 2,000 draws of N(0, 1) with a sampler's bookkeeping."""
    draws = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 3)), columns=["lp__", "level", "slope"])

    def reading(theta, x):
        return Normal(theta["level"] + theta["slope"] * x[..., 0], 0.1)

    terms = {"candidates": [-1.0, 0.0, 1.0], "repeats": True, "horizon": 4, "utility": utility}
    return ModelTask(draws, reading, estimate=lambda theta: theta["slope"], **terms, **options)


def told(agent, **options):
    live = Live(ENV_ID, agent=agent, **options)
    for design, result in RESULTS:
        live.tell(design, result)
    return live


def answers(name):
    """The design that a stored model asks for, and the utility that its own head expects."""
    agent, task = TNDP.load(name, device="cpu"), make_task(ENV_ID, **RUNS[name])
    state = task.sample(1, torch.Generator()).state
    for row, (_, result) in zip([0, 2, 1], RESULTS, strict=True):
        state = state.with_row_results(torch.tensor([[row]]), torch.tensor([[result]]), True)
    belief = task.utility.believe(state, agent.predictor.adopt(task))
    return [told(agent, **RUNS[name]).ask(), float(task.utility.best(belief)[1])]


def record():
    FOLDER.mkdir()
    os.chdir(FOLDER)
    told("edug").save("live.json")
    for name, options in RUNS.items():
        settings = {"width": 8, "batch_size": 8, "learning_rate": 0.02}
        train(Plan(ENV_ID, options, steps=240, settings=settings, threads=1), name, validation_episodes=2)
    Path("record.json").write_text(json.dumps({name: answers(name) for name in RUNS}))


register_task("StoredLine-v0", line)
