"""Top-k on HPO-B: the paper's Fig. 4, and a check of the protocol against the published random search."""

import gzip
import json
from pathlib import Path

import gymnasium as gym
import numpy as np

from bed_agents.tndp.pretrained import FOLDER, GENERAL
from bed_envs.adapters.registry import task_of
from bed_envs.data.hpob import SPACES
from bed_envs.support.files import read_bytes
from bed_eval import Comparison
from bed_eval.figures import draw_curves
from bed_eval.tables import with_interval
from results import page

GRID = {
    "ucb": ["ucb:kappa=0.5", "ucb:kappa=1", "ucb:kappa=2"],
    "ei": ["ei"],
    "pi": ["pi:omega=0.01", "pi:omega=0.1", "pi:omega=0.5"],
}


def tuned(data: Path, space: str) -> dict[str, str]:
    """Each baseline's setting with the least regret at step 10 on the training tasks."""
    env = gym.make("TopKHPO-v0", data=data, space=space, split="train+validation", horizon=10)
    tried = page.run(
        f"hpo-tuning-{space}", env, [name for names in GRID.values() if len(names) > 1 for name in names], 40
    )
    regret = {name: tried.curve(name, "regret").mean[-1] for name in tried.agents}
    return {rule: min(names, key=lambda name: regret.get(name, 0)) for rule, names in GRID.items()}


def protocol_check(data: Path, space: str) -> list[str]:
    """Random search's best so far, scaled per task: the published 5 runs a task, and 40 times as many of ours."""
    published = json.loads(gzip.decompress(read_bytes(data / "official_curves.json.gz")))["Random"][SPACES[space]]
    env = gym.make("TopKHPO-v0", data=data, space=space, split="test", k=1)
    task = task_of(env)
    ours = 1 - page.run(f"hpo-protocol-{space}", env, ["random"], 40 * task.n_cases).values("random", "regret")
    repeats = ours.reshape(40, task.n_cases, -1).mean(1)  # each is one run of the published protocol
    theirs = np.mean([curve for name in task.groups for curve in published[name].values()], 0)
    return [
        space,
        *(f"{repeats[:, t].mean():.3f} ± {repeats[:, t].std(ddof=1):.3f} / {theirs[t]:.3f}" for t in (0, 10, 25, 50)),
    ]


def redraw(data: Path) -> None:
    """All four spaces."""
    results: dict[str, Comparison] = {}
    settings = {space: tuned(data / "hpob", space) for space in SPACES}
    page.table(
        "hpo-tuned", ["Space", "UCB", "PI"], [[space, f"`{s['ucb']}`", f"`{s['pi']}`"] for space, s in settings.items()]
    )
    figure, axes = page.panels(2, 4, 3.1, 2.6)
    for (top, bottom), space in zip(axes.T, SPACES, strict=True):
        env = gym.make("TopKHPO-v0", data=data / "hpob", space=space, split="test")
        agents = {
            "tndp": "tndp",
            **settings[space],
            "pfn-pi": "pfn-pi",
            "general tndp": str(FOLDER / GENERAL),
            "random": "random",
        }
        results[space] = comparison = page.run(f"hpo-{space}", env, agents)
        draw_curves(top, comparison, bands=False)
        draw_curves(bottom, comparison, "regret", bands=False)
        top.set(title=space, xlabel="", ylabel="sum of the top 3" if space == "ranger" else "")
        bottom.set(yscale="log", ylabel="normalised regret" if space == "ranger" else "")
        page.score_card(f"hpo-{space}", page.final(comparison, "tndp"))
    page.score_card("pfn", page.final(results["rpart"], "pfn-pi") + " (rpart)")
    page.publish(figure, "hpo")
    for metric, digits in (("utility", 3), ("regret", 4)):
        rows = [
            [
                f"`{name}`",
                *(
                    " / ".join(f"{c.curve(name, metric).mean[t]:.{digits}f}" for t in (10, 50))
                    for c in results.values()
                ),
            ]
            for name in agents
        ]
        page.table(f"hpo-{metric}", ["Step 10 / 50", *SPACES], rows)
    pairs = [("random", 10), ("random", 50), ("ucb", 10), ("ei", 10), ("pi", 10)]
    rows = [
        [f"`{name}`, step {t}", *(with_interval(c.difference("tndp", name, t)) for c in results.values())]
        for name, t in pairs
    ]
    page.table("hpo-differences", ["`tndp` minus", *SPACES], rows)
    header = ["Ours / published", *(f"Step {t}" for t in (0, 10, 25, 50))]
    page.table("hpo-protocol", header, [protocol_check(data / "hpob", space) for space in SPACES])
