"""Costs and stopping: the tuned rules, and three training seeds of TNDP with gamma 0.99 and 0."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from bed_agents import TNDP
from bed_agents.tndp.pretrained import FOLDER
from bed_eval import Comparison, compare, exact_value, seeds
from bed_eval.figures import draw_curves
from bed_eval.stops import stop_map
from bed_eval.tables import with_error, with_interval
from results import board, page

VALIDATION = 1  # the seed of the problems that rules are tuned on; results come from seed 0
LARGE_TRIAL = {"n_arms": 4, "horizon": 60, "price": 0.001}
TABLES = {"cofs": 0.065, "polarizability": 0.167}
FUNNELS = [[f"funnel:share={share}{kind}" for share in (0.2, 0.4, 0.6)] for kind in ("", ",optimism=2")]
Rows = dict[str, list[str]]  # a table's row, and the agents that it averages


def redraw(data: Path) -> None:
    """Every part, or those listed in $BED_ENVS_PARTS."""
    parts = {"trial": trial, "trial4": large_trial, "patients": patients, "screening": screening}
    parts["assays"] = lambda: assay_tables(data)
    for name in os.environ.get("BED_ENVS_PARTS", " ".join(parts)).split():
        parts[name]()


def networks(model: str, env: Any) -> tuple[dict[str, Any], Rows]:
    """Each seed of both gammas, and a network that was never trained."""
    agents: dict[str, Any] = {"untrained": TNDP("TNDPPolicy", env, seed=0, device="cpu")}
    rows: Rows = {"untrained": ["untrained"]}
    for name, suffix in (("tndp-myopic", "-myopic"), ("tndp", "")):
        folders = [FOLDER / f"{model}{suffix}", *(page.EXTRA / f"{model}{suffix}-seed{seed}" for seed in (1, 2))]
        rows[name] = [name, f"{name} 1", f"{name} 2"]
        agents |= dict(zip(rows[name], map(str, folders), strict=True))
    return agents, rows


def tuned(env: Any, names: Sequence[str], episodes: int) -> str:
    """The one of `names` with the best net utility on validation problems."""
    result = played(env, {name: name for name in names}, episodes, VALIDATION)
    return max(names, key=lambda name: result.values(name, "net_utility")[:, -1].mean())


def played(env: Any, agents: Mapping[str, Any], episodes: int, seed: int = 0) -> Comparison:
    """`compare`, in which no agent may fail."""
    result = compare(env, agents, episodes, seed)
    if result.failures:
        raise RuntimeError(result.failures)
    return result


def contest(name: str, model: str, env: Any, rules: Sequence[str], episodes: int, metric: str) -> Comparison:
    """One table: each row's score and spending, each seed's score, and TNDP's paired difference from the row."""
    agents, rows = networks(model, env)
    result = played(env, {rule: rule for rule in rules} | agents, episodes)

    def runs(row: Sequence[str], score: str = metric) -> list[seeds.Runs]:
        return [seeds.Runs(np.stack([result.values(agent, score)[:, -1] for agent in row]))]

    def dear_results(row: Sequence[str]) -> float:
        return np.mean([(result.values(agent, "cost") == 1).sum(1) for agent in row])

    def line(label: str, row: Sequence[str]) -> list[str]:
        each = ", ".join(f"{value:.3f}" for value in runs(row)[0].values.mean(1)) if len(row) > 1 else ""
        gap = "" if label == "tndp" else with_interval(seeds.difference(runs(rows["tndp"]), runs(row)))
        return [f"`{label}`", with_error(seeds.mean(runs(row))), each, f"{dear_results(row):.1f}", gap]

    effort = "Dear results" if metric == "regret" else "Patients"
    header = ["Agent", metric.replace("_", " ").capitalize(), "Each seed", effort, "`tndp` minus this"]
    page.table(name, header, [line(*item) for item in ({rule: [rule] for rule in rules} | rows).items()])
    return result


def record(
    task: str, model: str, result: Comparison, metric: str, myopic: str, ahead: Sequence[str], **facts: Any
) -> None:
    """Store the leaderboard's row, and score the two shipped models' cards."""
    roles = {"random": "random", "myopic": myopic, "tndp": "tndp"}
    if ahead:
        roles["ahead"] = max(ahead, key=lambda name: result.values(name, "net_utility")[:, -1].mean())
    board.store_comparison(task, result, metric, roles, options=result.settings["env_kwargs"], **facts)
    for suffix in ("", "-myopic"):
        page.score_card(model + suffix, page.final(result, f"tndp{suffix}", metric))


def against_cost(name: str, result: Comparison, agents: Sequence[str], metric: str, title: str) -> None:
    """A score against what was spent."""
    figure, axes = page.panels(1, 1, 8.6, 3.6)
    shown = Comparison(result.settings, result.data_sets, {each: result.agents[each] for each in agents})
    draw_curves(axes[0, 0], shown, metric)
    axes[0, 0].set_title(title)
    page.publish(figure, name)


def trial() -> None:
    """Two arms: exact values, and the map of stops."""
    env = gym.make("Trial-v0")
    planner = max((f"binoculars:q={q}" for q in (2, 4, 6, 8, 12)), key=lambda name: exact_value(env, name))
    rules, (agents, rows) = ["edug", "fixed-size", "kg-star", planner, "bellman"], networks("trial", env)
    values = {name: [exact_value(env, name)] for name in rules}
    values |= {name: [exact_value(env, agents[each]) for each in row] for name, row in rows.items()}
    lines = [[f"`{name}`", ", ".join(f"{value:.4f}" for value in each)] for name, each in values.items()]
    page.table("trial", ["Agent", "Exact net value (each seed)"], lines)
    result = played(env, {name: name for name in ["random", *rules[:-1], "tndp", "tndp-myopic"]}, 20_000)
    page.publish(stop_map(result, ["tndp", "kg-star", planner, "fixed-size", "edug"]), "stops", legend=False)
    record("Trial-v0", "trial", result, "net_utility", "edug", rules[2:4], best=f"optimum {values['bellman'][0]:.3f}")


def large_trial() -> None:
    """Four arms, where no exact answer is in reach."""
    env = gym.make("Trial-v0", **LARGE_TRIAL)
    planner = tuned(env, [f"binoculars:q={q}" for q in (4, 6, 8, 12)], 4000)
    rules = ["random", "edug", "fixed-size", "kg-star", planner]
    result = contest("large-trial", "trial-4", env, rules, 16_000, "net_utility")
    against_cost(
        "large-trial", result, [*rules[1:], "tndp"], "utility", "Trial-v0, 4 arms: the chosen arm's success rate"
    )
    record("Trial-v0, 4 arms", "trial-4", result, "net_utility", "edug", rules[3:])


def patients() -> None:
    """DecisionAL-v0 at a price."""
    env = gym.make("DecisionAL-v0", price=0.005)
    rules = ["random", "edug", "fixed-size", tuned(env, [f"binoculars:q={q}" for q in (2, 3)], 200)]
    result = contest("patients", "decision-al-priced", env, rules, 700, "net_utility")
    record("DecisionAL-v0, priced", "decision-al-priced", result, "net_utility", "edug", rules[3:])


def screening() -> None:
    """The synthetic prior."""
    env = gym.make("Screening-v0")
    rules = ["random", "edug", "ei-per-cost", *(tuned(env, names, 400) for names in FUNNELS)]
    result = contest("screening", "screening", env, rules, 1200, "regret")
    against_cost("screening", result, [*rules[1:], "tndp"], "regret", "Screening-v0")
    record("Screening-v0", "screening", result, "regret", "edug", rules[3:])


def assay_tables(data: Path) -> None:
    """Two measured tables, which TNDP has never seen. The funnels are tuned on other starts of the same table."""
    for name, cost in TABLES.items():
        env = gym.make("Screening-v0", data=data / "screening" / f"{name}.csv", cheap_cost=cost)
        rules = ["edug", "ei-per-cost", *(tuned(env, names, 30) for names in FUNNELS)]
        contest(f"screening-{name}", "screening", env, rules, 60, "regret")
