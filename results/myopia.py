"""Myopic or not: exact values on Diagnosis-v0, and the paper's Fig. A1b."""

from pathlib import Path

from bed_agents import make_agent
from bed_agents.tndp.pretrained import FOLDER
from bed_envs import make_task
from bed_eval import Comparison, exact_value
from bed_eval.comparison import AgentResult
from bed_eval.figures import draw_curves
from bed_eval.statistics import estimate
from bed_eval.tables import with_error, with_interval
from bed_train import StudyResults
from results import page

MODELS = {"Diagnosis-v0": "diagnosis", "DecisionAL-v0": "decision-al", "TopK-v0": "top-k"}
GP_TASKS = ["DecisionAL-v0", "TopK-v0"]
AGENTS = {"far-sighted": "", "myopic": "-myopic"}  # the study's names, and the ends of their folders' names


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


def gammas() -> StudyResults:
    """The study in examples/myopia.toml, with the stored weights in place of its training."""
    stored = {
        (env_id, agent, seed): folder
        for env_id, model in MODELS.items()
        for agent, kind in AGENTS.items()
        for seed, folder in enumerate(seeds(model + kind))
    }
    results = page.study("myopia", stored)
    rows = []
    for env_id in GP_TASKS:
        far, near = (results.values(env_id, agent)[:, :, -1] for agent in AGENTS)
        scores, by_seed = [with_error(estimate(each.mean(0))) for each in (far, near)], (far - near).mean(1)
        gaps = [with_interval(estimate(each)) for each in ((far - near).mean(0), by_seed)]
        rows.append([env_id, *scores, *gaps, ", ".join(f"{gap:+.3f}" for gap in by_seed)])
    header = ["Task", "gamma 0.99", "gamma 0", "Difference, over problems", "Difference, over seeds", "Each seed"]
    page.table("myopia", header, rows)
    return results


def pooled(results: StudyResults, env_id: str) -> Comparison:
    """A task's comparison with the three seeds averaged, problem by problem."""
    first = results.comparison(env_id, 0)
    means = {f"tndp{kind}": results.values(env_id, agent).mean(0) for agent, kind in AGENTS.items()}
    agents = {name: AgentResult({"utility": utility}, "TNDP", 0.0) for name, utility in means.items()}
    return Comparison(first.settings, first.data_sets, agents)


def redraw(data: Path) -> None:
    """Diagnosis-v0, then the two GP tasks."""
    diagnosis()
    figure, axes = page.panels(1, 3, 3.8)
    planners = {name: name for name in ("edug", "binoculars", "random")}
    shipped = page.run("myopia-diagnosis", "Diagnosis-v0", ["tndp", "tndp-myopic", *planners, "bellman"], 4000)
    draw_curves(axes[0, 0], shipped)
    axes[0, 0].set_title("Diagnosis-v0")
    results = gammas()
    for panel, env_id in zip(axes[0, 1:], GP_TASKS, strict=True):
        draw_curves(panel, pooled(results, env_id))
        panel.set_title(f"{env_id}, mean of 3 seeds")
        page.score_card(f"{MODELS[env_id]}-myopic", page.final(results.comparison(env_id, 0), "myopic"))
    page.score_card("top-k", page.final(results.comparison("TopK-v0", 0), "far-sighted"))
    page.publish(figure, "myopia")
    rows = []
    for env_id in GP_TASKS:
        comparison = page.run(f"planners-{env_id}", env_id, planners, 200, seed=1)
        finals = [with_error(comparison.estimate(comparison.values(name)[:, -1])) for name in planners]
        rows.append([env_id, *finals, with_interval(comparison.difference("binoculars", "edug"))])
    page.table("planners", ["Task", *(f"`{name}`" for name in planners), "`binoculars` minus `edug`"], rows)
    ppo = page.run(
        "ppo", "DecisionAL-v0", {"random": "random", "TNDP by PPO": str(page.EXTRA / "decision-al-ppo")}, 2000
    )
    page.steps_table("tndp-ppo", ppo, [4, 10], "random")
