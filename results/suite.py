"""The leaderboard's rows that no other section measures, and stock PPO on every row."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3 import PPO

from bed_agents import TNDPPolicy
from bed_envs import make_vec_env
from bed_envs.adapters.registry import make_env, task_of
from bed_eval import compare
from results import board

PPO_STEPS, PPO_POOL, PPO_EPISODES = 10_240, 32, 500
# A task's options, its number of problems, its score, its myopic rule, and its look-ahead rule and TNDP if it has them.
ROWS: dict[str, tuple[dict[str, Any], int, str, list[str | None]]] = {
    "Diagnosis-v0": ({}, 4000, "utility", ["edug", "binoculars", "tndp"]),
    "TargetedRegression-v0": ({}, 1000, "utility", ["gp-teig", None, "tndp"]),
    "DecisionAL-v0": ({}, 200, "utility", ["gp-deig", "binoculars", "tndp"]),
    "TopK-v0": ({}, 100, "regret", ["edug", "binoculars", "tndp"]),
    "TopKMixed-v0": ({}, 50, "regret", ["edug", "binoculars", "tndp"]),
    "BayesOpt-v0": ({}, 10, "gap", ["ei", "binoculars:q=2,pick=sample", "tndp"]),
    "Quadrature-v0": ({}, 10, "relative_error", ["gp-us", "binoculars:q=2,pick=sample", None]),
    "Table-v0": (
        {"data": "materials/perovskite.csv", "outcome": "Instability index", "minimize": True},
        30,
        "regret",
        ["edug", "binoculars", "tndp"],
    ),
    "TopKMixed-v1": ({}, 20, "regret", ["table-ei", None, "tndp"]),
    "TopKHPO-v0": ({"data": "hpob", "split": "test", "horizon": 10}, 30, "regret", ["ei", None, "tndp"]),
    "TopKRoutes-v0": ({"data": "routes/ref-lng-84.jsonl.gz", "split": "test"}, 15, "regret", ["edug", None, "tndp"]),
}
BEST = {"Diagnosis-v0": "optimum 0.920"}  # the exact value of `bellman`, from the section "myopia"


def redraw(data: Path) -> None:
    """Every row, or those listed in $BED_ENVS_PARTS with semicolons between. "ppo TASK" is a row's stock PPO."""
    stored = dict.fromkeys([*ROWS, *(path.stem for path in board.FOLDER.glob("*.json"))])
    for part in os.environ.get("BED_ENVS_PARTS", ";".join([*ROWS, *(f"ppo {task}" for task in stored)])).split(";"):
        if (task := part.removeprefix("ppo ")) == part:
            rules(task, data)
        else:
            add_row(task, "ppo", "PPO", stock_ppo(task, data), data, PPO_EPISODES)


def located(options: dict[str, Any], data: Path) -> dict[str, Any]:
    """Stored options, with their data's path made whole."""
    return options | ({"data": data / options["data"]} if "data" in options else {})


def rules(task: str, data: Path) -> None:
    """Play one of `ROWS`."""
    options, episodes, metric, agents = ROWS[task]
    roles = {
        role: name
        for role, name in zip(["random", "myopic", "ahead", "tndp"], ["random", *agents], strict=True)
        if name
    }
    result = compare(gym.make(task, **located(options, data)), list(roles.values()), episodes)
    board.store_comparison(task, result, metric, roles, options=options, best=BEST.get(task, ""))


def add_row(task: str, role: str, name: str, agent: Any, data: Path, most: int = 10**6) -> None:
    """Play one more agent on the problems of a stored entry, or on `most` if those are more."""
    entry = board.read(task)
    env = make_env(entry["env_id"], default_split="test", **located(entry.get("options", {}), data))
    episodes = min(most, *(row["episodes"] for role, row in entry["rows"].items() if role != "ppo"))
    result = compare(env, {name: agent}, episodes, **entry.get("compare", {}))
    if result.failures:
        raise RuntimeError(result.failures)
    scores = result.values(name, entry.get("metric", entry["score"].replace(" ", "_")))[:, -1]
    board.store(task, {role: (name, scores)}, result.data_sets)


def stock_ppo(task: str, data: Path) -> PPO:
    """PPO, with one setting for all tasks. A pool that is drawn anew is smaller in training."""
    entry = board.read(task)
    options = located(entry.get("options", {}), data)
    options.pop("split", None)
    layout = task_of(make_env(entry["env_id"], **options)).layout
    if "data" not in options and layout.n_candidates > 2 * PPO_POOL:
        options["n_candidates"] = PPO_POOL
    policy = "MultiInputPolicy" if layout.continuous else TNDPPolicy
    envs = make_vec_env(entry["env_id"], 32, seed=0, **options)
    return PPO(policy, envs, n_steps=32, batch_size=128, n_epochs=4, learning_rate=1e-3, seed=0).learn(PPO_STEPS)
