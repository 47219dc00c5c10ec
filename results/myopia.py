"""Myopic or not: `lookahead` beside `edug` and each task's best rule. $BED_ENVS_PARTS may list some of the parts."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from bed_envs import ModelTask, make_task
from bed_envs.tasks.dosing import assay
from bed_eval import Comparison, exact_value
from bed_eval.stops import stop_map
from bed_eval.tables import with_error, with_interval
from results import page

FOUR_ARMS = {"n_arms": 4, "horizon": 60, "price": 0.001}
FUNNEL = "funnel:share=0.4,optimism=2"  # it did best on validation problems
EPISODES = {  # the tasks of a fixed number of equal steps that no planning suite has
    "Search-v0": 20,
    "TargetedRegression-v0": 100,
    "DecisionAL-v0": 20,
    "TopK-v0": 20,
    "TopKMixed-v1": 10,
    "BayesOpt-v0": 6,
    "Quadrature-v0": 6,
}
RECORDS = {
    "Dosing-v0": (0.375, 100),
    "Discounting-v0": (0.157, 100),
    "CES-v0": (0.053, 40),
    "LocationFinding-v0": (0.009, 20),
}


def redraw(data: Path) -> None:
    """Rewrite the tables of docs/myopia.md and the records of docs/results.md, or those that $BED_ENVS_PARTS names."""
    parts = {"exact": exact, "rivals": rivals, "everywhere": everywhere, "records": records}
    for name in os.environ.get("BED_ENVS_PARTS", " ".join(parts)).split():
        parts[name]()


def exact() -> None:
    """Write the table of exact values where every history can be listed, and the map of the trial's stops."""
    rows = []
    for env_id, agents in (
        ("Diagnosis-v0", ["edug", None, None, "binoculars", "lookahead", "bellman"]),
        ("Trial-v0", ["edug", "fixed-size", "kg-star", "binoculars:q=6", "lookahead", "bellman"]),
    ):
        rows.append([env_id, *(f"{exact_value(make_task(env_id), name):.4f}" if name else "" for name in agents)])
    header = ["Task", "`edug`", "`fixed-size`", "`kg-star`", "`binoculars`", "`lookahead`", "Optimum"]
    page.table("exact-values", header, rows)
    agents = ["edug", "lookahead"]
    page.publish(stop_map(page.run("stops", "Trial-v0", agents, 2000), agents), "stops", legend=False)


def rivals() -> None:
    """Write the table of `lookahead` against the best rule that was made or tuned for each task."""
    rows = []
    for label, env, rival, episodes, metric in (
        ("Screening-v0, regret", gym.make("Screening-v0"), FUNNEL, 240, "regret"),
        ("Trial-v0, 4 arms, net utility", gym.make("Trial-v0", **FOUR_ARMS), "binoculars:q=8", 2000, "net_utility"),
    ):
        result = page.run(f"rivals-{env.spec.id}", env, ["edug", rival, "lookahead"], episodes)
        edug, theirs, ours = (_score(result, name, metric) for name in result.agents)
        gap = with_interval(result.difference("lookahead", rival, metric=metric))
        rows.append([label, episodes, edug, f"`{rival}` {theirs}", ours, gap])
        print(rows[-1], flush=True)
    page.table("rivals", ["Task", "Problems", "`edug`", "Rival", "`lookahead`", "Minus rival"], rows)


def everywhere() -> None:
    """Write the table of `lookahead` against `edug` on the other tasks that need no data."""
    rows = []
    for env_id, episodes in EPISODES.items():
        result = page.run(f"everywhere-{env_id}", env_id, ["edug", "lookahead"], episodes)
        gap = with_interval(result.difference("lookahead", "edug", metric="utility"))
        rows.append([env_id, episodes, _score(result, "edug", "utility"), gap])
        print(rows[-1], flush=True)
    page.table("everywhere", ["Task", "Problems", "`edug`", "`lookahead` minus that"], rows)


def records() -> None:
    """Write the table of mean squared errors, beside the published records."""
    rows = []
    for env_id, (record, episodes) in RECORDS.items():
        env = _raw_pharmacokinetics() if env_id == "Dosing-v0" else env_id
        result = page.run(f"records-{env_id}", env, ["edug", "lookahead"], episodes)
        edug, ours = (_squared_errors(result, name, env_id) for name in result.agents)
        errors = [with_error(result.estimate(each)) for each in (edug, ours)]
        rows.append([env_id, episodes, record, *errors, with_interval(result.estimate(ours - edug))])
        print(rows[-1], flush=True)
    page.table("records", ["Task", "Problems", "Record", "`edug`", "`lookahead`", "Difference"], rows)


def _raw_pharmacokinetics() -> ModelTask:
    """Dosing-v0's model, where the decision is the three parameters themselves."""
    prior = torch.distributions.Normal(torch.tensor([1, 0.1, 20]).log(), 0.05**0.5)
    return ModelTask(prior, assay, bounds=[(0, 24)], estimate=torch.exp, horizon=10)


def _squared_errors(result: Comparison, agent: str, env_id: str) -> Any:
    if env_id != "LocationFinding-v0":
        return -result.values(agent)[:, -1]
    record = result.record(agent)
    (truth,) = record.truth.values()
    guess = record.decisions.reshape(truth.shape)
    return np.minimum(*(np.square(guess - each).mean((1, 2)) for each in (truth, truth[:, ::-1])))


def _score(result: Comparison, agent: str, metric: str) -> str:
    return with_error(result.estimate(result.values(agent, metric)[:, -1]))
