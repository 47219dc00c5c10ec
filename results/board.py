"""The stored results behind the leaderboard: one JSON file in results/board for each task."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bed_envs.support.files import to_json, write_atomically
from bed_eval import Comparison
from bed_eval.statistics import estimate

FOLDER = Path(__file__).parent / "board"
KIND, VERSION = "bed-envs leaderboard entry", 1
ROLES = {"random": "Random", "myopic": "Myopic rule", "ahead": "Look-ahead rule", "ppo": "Stock PPO", "tndp": "TNDP"}


def read(task: str) -> dict[str, Any]:
    """A task's entry, or an empty one."""
    path = FOLDER / f"{task}.json"
    return json.loads(path.read_text()) if path.exists() else {"rows": {}}


def store(
    task: str, rows: Mapping[str, tuple[str, np.ndarray]], groups: Sequence[str] | None = None, **facts: Any
) -> None:
    """Add or replace some of a task's rows: a role, and then an agent's name and its score in each episode.

    `facts` are `env_id`, `options` (with `data` relative to the data folder), `score` (a metric's name, or else give
    `metric` too), `compare` (its further keywords), `lower_is_better`, and `best`: the optimum or the published
    record, as text.

    Given the myopic rule and a far-sighted agent together, it also stores their paired difference.
    """
    entry = {name: value for name, value in read(task).items() if name not in ("format", "version")} | facts
    clusters = None if groups is None else np.array(groups)
    for role, (agent, values) in rows.items():
        score = estimate(values, clusters)
        entry["rows"][role] = {
            "agent": agent,
            "mean": float(score.mean),
            "se": float(score.se),
            "episodes": len(values),
        }
    sign = -1 if entry.get("lower_is_better") else 1
    far_sighted = [sign * rows[role][1] for role in ("ahead", "tndp") if role in rows]
    if far_sighted and "myopic" in rows:
        gain = estimate(max(far_sighted, key=np.mean) - sign * rows["myopic"][1], clusters)
        entry["gain"] = [float(part) for part in gain]
    write_atomically(FOLDER / f"{task}.json", to_json(KIND, VERSION, entry))


def store_comparison(task: str, comparison: Comparison, metric: str, roles: Mapping[str, str], **facts: Any) -> None:
    """`store` the final `metric` of the agents that `roles` names."""
    rows = {role: (agent, comparison.values(agent, metric)[:, -1]) for role, agent in roles.items()}
    known = {"env_id": comparison.settings["env_id"], "score": metric.replace("_", " ")}
    store(
        task,
        rows,
        comparison.data_sets,
        **known | {"lower_is_better": metric in ("regret", "relative_error")} | facts,
    )
