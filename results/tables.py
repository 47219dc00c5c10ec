"""Replays of measured tables."""

from pathlib import Path

import gymnasium as gym

from bed_agents.tndp.pretrained import FOLDER, GENERAL
from bed_envs.adapters.registry import task_of
from bed_envs.support.seeding import stream
from bed_eval.figures import draw_curves
from bed_eval.tables import with_error, with_interval
from results import page

TABLES = {
    "direct_arylation": {"data": "reactions/direct_arylation.csv", "outcome": "yield"},
    "crossed_barrel": {"data": "materials/crossed_barrel.csv", "outcome": "toughness"},
    "perovskite": {"data": "materials/perovskite.csv", "outcome": "Instability index", "minimize": True},
}
AGENTS = ["tndp", "ei", "ucb", "edug", "random"]


def rankings(data: Path) -> None:
    """The agents that `bed-suggest` can use, on three tables."""
    (figure, axes), results = page.panels(1, 4, 3.2, 2.8), {}
    for panel, (name, options) in zip(axes[0], TABLES.items(), strict=False):
        env = gym.make("Table-v0", **options | {"data": data / options["data"]})
        results[name] = page.run(f"table-{name}", env, AGENTS, 100)
        draw_curves(panel, results[name], "regret")
        panel.set_title(name)
    rows = [
        [f"`{a}`", *(with_error(c.estimate(c.values(a, "regret")[:, -1])) for c in results.values())] for a in AGENTS
    ]
    rows += [
        [f"`edug` minus `{a}`", *(with_interval(c.difference("edug", a, -1, "regret")) for c in results.values())]
        for a in ("random", "ei", "tndp")
    ]
    page.table("tables", ["Regret at step 20", *TABLES], rows)
    page.score_card(GENERAL, page.final(results["direct_arylation"], "tndp", "regret") + " (direct_arylation)")

    env = gym.make(
        "Table-v0",
        data=data / "reactions/buchwald_hartwig.csv",
        outcome="yield",
        task_column="Aryl_halide_SMILES",
        split="test",
    )
    agents = {
        "tndp": str(FOLDER / GENERAL),
        "ei": "ei",
        "ucb": "ucb",
        "edug": "edug",
        "random": "random",
        "campaigns tndp": str(page.EXTRA / "buchwald-hartwig"),
    }
    comparison = page.run("table-buchwald", env, agents, 100)
    draw_curves(axes[0, 3], comparison, "regret")
    axes[0, 3].set_title("Buchwald-Hartwig, 5 new halides")
    page.publish(figure, "tables")
    rows = []
    for label, each in (
        ("own", comparison),
        (
            "the GP",
            page.run("table-buchwald-gp", env, {a: agents[a] for a in ("ei", "campaigns tndp")}, 100, predictor="env"),
        ),
    ):
        early = {name: each.values(name)[:, 1:11].mean(1) for name in ("campaigns tndp", "ei")}
        gap = each.estimate(early["campaigns tndp"] - early["ei"])
        rows.append(
            [
                label,
                *(f"{values.mean():.1f}" for values in early.values()),
                with_interval(gap),
                with_interval(each.difference("campaigns tndp", "ei", 10)),
            ]
        )
    page.table(
        "buchwald",
        ["Predictor that decides", "TNDP, steps 1 to 10", "`ei`, steps 1 to 10", "Difference", "Difference at step 10"],
        rows,
    )


def treatments(data: Path) -> None:
    """IHDP, with the true outcomes hidden."""
    options = {"outcome": "outcome", "decision": "treatment", "truth": ["mu0", "mu1"], "split": "test"}
    env = gym.make("Table-v0", data=data / "ihdp/ihdp_replication9.csv", **options)
    comparison, task = page.run("table-ihdp", env, ["gp-deig", "edug", "gp-teig", "nearest", "random"]), task_of(env)
    values = task.cases(0, task.n_cases, stream(0, "evaluation")).truth.values
    always = (values[:, 1] >= values[:, 0]).double().numpy()
    rows = [["always treat", *[with_error(comparison.estimate(always))] * 3, ""]]
    for name in comparison.agents:
        right = comparison.values(name)
        rows.append(
            [
                f"`{name}`",
                *(with_error(comparison.estimate(right[:, t])) for t in (0, 10, 20)),
                with_interval(comparison.estimate(right[:, -1] - always)),
            ]
        )
    page.table("ihdp", [f"Right, of {task.n_cases} cases", "Step 0", "Step 10", "Step 20", "Minus always treat"], rows)


def redraw(data: Path) -> None:
    """Rankings, then treatments."""
    rankings(data)
    treatments(data)
