"""Retrosynthesis: the paper's Fig. A2."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from bed_envs.adapters.registry import task_of
from bed_eval.figures import draw_curves
from bed_eval.tables import with_error
from results import page


def redraw(data: Path) -> None:
    """Every test molecule once."""
    env = gym.make("TopKRoutes-v0", data=data / "routes", split="test")
    comparison = page.run("routes", env, ["tndp", "tndp-rs", "planner", "ei", "random"])
    figure, axes = page.panels(1, 2, 4.4)
    draw_curves(axes[0, 0], comparison)
    draw_curves(axes[0, 1], comparison, "regret")
    page.publish(figure, "routes")
    page.steps_table("routes", comparison, [0, 5, 10], "tndp-rs")
    pools = task_of(env).pools
    first = np.array([pool.y[np.argsort(pool.rank, kind="stable")[:3]].sum() for pool in pools])
    best = np.array([np.sort(pool.y)[-3:].sum() for pool in pools])
    row = [len(pools), with_error(comparison.estimate(first)), with_error(comparison.estimate(best))]
    page.table(
        "routes-limits", ["Test molecules", "The planners' first three, with no experiment", "The best three"], [row]
    )
    page.score_card("routes", page.final(comparison, "tndp"))
