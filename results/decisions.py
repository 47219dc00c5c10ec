"""Decision-aware active learning: the paper's Fig. 3b, Fig. A1a and Table A1."""

from pathlib import Path

import gymnasium as gym

from bed_agents import make_agent
from bed_envs.adapters.registry import task_of
from bed_envs.support.seeding import stream
from bed_eval.figures import draw_curves
from bed_eval.playing import time_design
from results import page

AGENTS = ["tndp", "gp-deig", "edug", "gp-teig", "nearest", "gp-us", "random", "gp-dus", "tndp-rs"]
PAPER_SECONDS = {"random": 0.00002, "gp-us": 0.07, "gp-dus": 0.38, "gp-teig": 1558, "gp-deig": 572, "tndp": 0.015}


def redraw(data: Path) -> None:
    """Both dimensions, then the ablations."""
    envs = {dim: gym.make("DecisionAL-v0", dim=dim) for dim in (1, 5)}
    (curves, left), (ablation, right) = page.panels(1, 2, 4.6, 3.4), page.panels(1, 2, 4.6, 3.0)
    for column, (dim, episodes, model) in enumerate([(1, 4000, "decision-al"), (5, 2000, "decision-al-dim5")]):
        comparison = page.run(f"decisions-{dim}", envs[dim], AGENTS, episodes)
        page.steps_table(f"decisions-{dim}", comparison, [0, 2, 4, 10], "gp-deig")
        page.score_card(model, page.final(comparison, "tndp"))
        for axes, agents in ((left[0, column], AGENTS[:-1]), (right[0, column], ["tndp", "tndp-rs"])):
            draw_curves(axes, comparison, agents=agents)
            axes.set_title(f"DecisionAL-v0, dim={dim}")
    page.publish(curves, "decisions")
    page.publish(ablation, "query-head")
    fitted = page.run("decisions-ard", envs[1], ["gp-deig", "gp-deig:surrogate=ard"], 400)
    page.steps_table("decisions-ard", fitted, [0, 4, 10], "gp-deig")
    rows = []
    for name in [*AGENTS[:-1], "gp-deig:surrogate=ard", "binoculars"]:
        times = [
            time_design(task_of(env), make_agent(name, env), task_of(env).sample(1, stream(0, "timing")))
            for env in envs.values()
        ]
        paper = f"{1000 * PAPER_SECONDS[name]:,.10g}" if name in PAPER_SECONDS else ""
        rows.append([f"`{name}`", *(f"{1000 * each:.2f}" for each in times), paper])
    page.table("design-times", ["Agent", "ms, `dim=1`", "ms, `dim=5`", "The paper, ms"], rows)
