"""Myopic or not: exact values on Diagnosis-v0, and the paper's Fig. A1b."""

from pathlib import Path

import numpy as np

from bed_agents import make_agent
from bed_agents.tndp.pretrained import FOLDER
from bed_envs import make_task
from bed_eval import Comparison, exact_value
from bed_eval.comparison import AgentResult
from bed_eval.figures import draw_curves
from bed_eval.statistics import estimate
from bed_eval.tables import with_error, with_interval
from results import page


def seeds(model: str) -> list[str]:
    """The folders of a model's three training seeds. Seed 0 is the shipped one, if any is."""
    first = FOLDER / model if (FOLDER / model).exists() else page.EXTRA / model
    return [str(first), *(str(page.EXTRA / f"{model}-seed{seed}") for seed in (1, 2))]


def diagnosis() -> None:
    """Exact values of the rules and of each trained policy."""
    tasks = [make_task("Diagnosis-v0", horizon=horizon) for horizon in (3, 4)]
    rules = ["eig", "edug", "binoculars", "bellman"]
    rows = [[f"`{name}`", *(f"{exact_value(task, make_agent(name, task)):.3f}" for task in tasks)] for name in rules]
    page.table("diagnosis-rules", ["Agent", "3 tests", "4 tests"], rows)
    rows = []
    for algo, stem in (("REINFORCE", "diagnosis"), ("PPO", "diagnosis-ppo")):
        for gamma, model in ((0, f"{stem}-myopic"), (0.99, stem)):
            values = [exact_value(tasks[0], make_agent(folder, tasks[0])) for folder in seeds(model)]
            rows.append([algo, gamma, *(f"{value:.3f}" for value in values)])
            if algo == "REINFORCE":
                page.score_card(model, f"exact value {values[0]:.3f} on Diagnosis-v0")
    page.table("diagnosis-tndp", ["TNDP by", "gamma", "Seed 0", "Seed 1", "Seed 2"], rows)


def pooled(comparison: Comparison) -> Comparison:
    """The comparison with each kind's three seeds averaged, problem by problem."""
    merged = Comparison(comparison.settings, comparison.data_sets)
    for kind in ("tndp", "tndp-myopic"):
        utility = np.mean([comparison.values(f"{kind} {seed}") for seed in range(3)], 0)
        merged.agents[kind] = AgentResult({"utility": utility}, "TNDP", 0.0)
    merged.agents |= {name: result for name, result in comparison.agents.items() if not name.startswith("tndp")}
    return merged


def redraw(data: Path) -> None:
    """Diagnosis-v0, then the two GP tasks."""
    diagnosis()
    (figure, axes), rows = page.panels(1, 3, 3.8), []
    planners = {name: name for name in ("edug", "binoculars", "random")}
    shipped = page.run("myopia-diagnosis", "Diagnosis-v0", ["tndp", "tndp-myopic", *planners, "bellman"], 4000)
    draw_curves(axes[0, 0], shipped)
    axes[0, 0].set_title("Diagnosis-v0")
    for panel, (env_id, model, episodes) in zip(
        axes[0, 1:], [("DecisionAL-v0", "decision-al", 2000), ("TopK-v0", "top-k", 1000)], strict=True
    ):
        agents = {
            f"tndp{kind} {seed}": path for kind in ("", "-myopic") for seed, path in enumerate(seeds(model + kind))
        }
        comparison = page.run(f"myopia-{model}", env_id, agents, episodes, seed=1)
        merged = pooled(comparison)
        draw_curves(panel, merged)
        panel.set_title(f"{env_id}, mean of 3 seeds")
        by_seed = np.array([comparison.difference(f"tndp {seed}", f"tndp-myopic {seed}").mean for seed in range(3)])
        finals = [with_error(merged.estimate(merged.values(kind)[:, -1])) for kind in merged.agents]
        gaps = [with_interval(merged.difference("tndp", "tndp-myopic")), with_interval(estimate(by_seed))]
        rows.append([env_id, *finals, *gaps, ", ".join(f"{gap:+.3f}" for gap in by_seed)])
        page.score_card(f"{model}-myopic", page.final(comparison, "tndp-myopic 0"))
    page.score_card("top-k", page.final(comparison, "tndp 0"))
    page.publish(figure, "myopia")
    header = ["Task", "gamma 0.99", "gamma 0", "Difference, over problems", "Difference, over seeds", "Each seed"]
    page.table("myopia", header, rows)
    rows = []
    for env_id in ("DecisionAL-v0", "TopK-v0"):
        comparison = page.run(f"planners-{env_id}", env_id, planners, 200, seed=1)
        finals = [with_error(comparison.estimate(comparison.values(name)[:, -1])) for name in planners]
        rows.append([env_id, *finals, with_interval(comparison.difference("binoculars", "edug"))])
    page.table("planners", ["Task", *(f"`{name}`" for name in planners), "`binoculars` minus `edug`"], rows)
    ppo = page.run(
        "ppo", "DecisionAL-v0", {"random": "random", "TNDP by PPO": str(page.EXTRA / "decision-al-ppo")}, 2000
    )
    page.steps_table("tndp-ppo", ppo, [4, 10], "random")
