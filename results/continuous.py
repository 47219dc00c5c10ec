"""Continuous designs: optimisation of the nine benchmark functions, and quadrature."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes

from bed_agents import make_agent
from bed_envs import make_task
from bed_envs.support.seeding import stream
from bed_eval import Comparison
from bed_eval.figures import style
from bed_eval.playing import time_design
from bed_eval.statistics import estimate
from bed_eval.tables import with_error, with_interval
from results import page

FLAT = ["eggholder", "dropwave", "shubert", "ackley2", "bukin"]
DEEP = ["rastrigin4", "ackley5", "shekel5", "shekel7"]
PLANNERS = ["binoculars:q=2,pick=sample", "binoculars:q=12,pick=sample"]


def seconds(env_id: str, agent: str) -> float:
    """The time for one design of a 2-D problem with 20 results."""
    task = make_task(env_id, n_initial=20)
    return time_design(task, make_agent(agent, task), task.sample(1, stream(0, "timing")))


def optimisation(axes: Axes) -> None:
    """The GAP of each agent on each function."""
    agents = ["random", "ei", *PLANNERS, "tndp"]
    results: dict[str, Comparison] = {}
    for name in FLAT + DEEP:
        env = gym.make("BayesOpt-v0", function=name)
        results[name] = page.run(
            f"bayes-opt-{name}", env, agents if name in FLAT else agents[:-1], 20 if name in FLAT else 5
        )
    gaps = {name: {agent: c.values(agent, "gap")[:, -1] for agent in c.agents} for name, c in results.items()}
    for label, names in (("all 2-D", FLAT), ("all others", DEEP)):
        gaps[label] = {agent: np.concatenate([gaps[name][agent] for name in names]) for agent in gaps[names[0]]}
    rows = [
        [name, *(with_error(estimate(gap[agent])) if agent in gap else "" for agent in agents)]
        for name, gap in gaps.items()
    ]
    page.table("bayes-opt", ["GAP", "`random`", "`ei`", "q = 2", "q = 12", "`tndp`"], rows)
    rows = [
        [name, *(with_interval(estimate(gap[agent] - gap["ei"])) if agent in gap else "" for agent in agents[2:])]
        for name, gap in gaps.items()
    ]
    page.table("bayes-opt-differences", ["Minus `ei`", "q = 2", "q = 12", "`tndp`"], rows)
    times = [seconds("BayesOpt-v0", agent) for agent in agents]
    page.table(
        "bayes-opt-times",
        ["", "`random`", "`ei`", "q = 2", "q = 12", "`tndp`"],
        [["ms a design", *(f"{1000 * t:.3g}" for t in times)]],
    )
    for index, (agent, time) in enumerate(zip(agents, times, strict=True)):
        gap = estimate(gaps["all 2-D"][agent])
        axes.errorbar(
            time,
            gap.mean,
            gap.high - gap.mean,
            label=agent.replace("ei", "myopic rule"),
            **style(index) | {"linestyle": ""},
        )
    axes.set(xscale="log", xlabel="seconds a design", ylabel="GAP, with its 95% interval", title="Five 2-D functions")
    page.score_card("bayes-opt", f"GAP {with_error(estimate(gaps['all 2-D']['tndp']))} on five 2-D benchmark functions")


def monte_carlo(integrand: str, episodes: int) -> float:
    """The median relative error of the plain mean of as many uniform points as an agent gets."""
    task = make_task("Quadrature-v0", integrand=integrand, n_initial=43)
    state, truth = task.sample(episodes, stream(0, "evaluation"))
    return float((state.history_y.mean(1) / truth.values[:, 0] - 1).abs().median())


def quadrature(axes: Axes) -> None:
    """The median relative error after 40 steps."""
    agents, rows = ["random", "gp-us", *PLANNERS], []
    times = [seconds("Quadrature-v0", agent) for agent in agents]
    for integrand in ("gaussian", "product-peak", "continuous", "mixture"):
        comparison = page.run(f"quadrature-{integrand}", gym.make("Quadrature-v0", integrand=integrand), agents, 20)
        errors = [np.median(comparison.values(agent, "relative_error")[:, -1]) for agent in agents]
        rows.append([integrand, *(f"{error:.2%}" for error in [monte_carlo(integrand, 2000), *errors])])
    rows.append(["ms a design", "", *(f"{1000 * time:.3g}" for time in times)])
    page.table(
        "quadrature", ["Median relative error", "Plain Monte Carlo", "`random`", "`gp-us`", "q = 2", "q = 12"], rows
    )
    for index, (time, error) in enumerate(zip(times, errors, strict=True)):
        axes.plot(time, error, **style(index))
    axes.set(
        xscale="log",
        xlabel="seconds a design",
        ylabel="median relative error",
        title="Quadrature of the mixture",
        ylim=(0, None),
    )


def redraw(data: Path) -> None:
    """Both tasks, and their quality against time."""
    figure, axes = page.panels(1, 2, 5.2, 3.2)
    optimisation(axes[0, 0])
    quadrature(axes[0, 1])
    page.publish(figure, "continuous")
