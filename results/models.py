"""The mechanistic benchmarks: bounds on information, the decisions, the dose after a few samples, and speed."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bed_agents import make_agent
from bed_envs import Particles, Simulator, make_task
from bed_envs.support.seeding import stream
from bed_eval import Comparison
from bed_eval.figures import style
from bed_eval.statistics import estimate
from results.board import store
from results.page import panels, publish, run, score_card, table

AGENTS = ["random", "static", "dad", "tndp", "edug", "eig"]
TARGETS = ["peak", "trough", "exposure"]
BATCH = 50
SCORE = {"score": "information (nats)", "metric": "adaptive_lower"}


class Benchmark(NamedTuple):
    """How a task is measured, the folder of its TNDP, and the published bounds for random designs and for the best."""

    episodes: int
    greedy_episodes: int  # the first of them; the greedy rules cost more
    contrastive: int
    model: str
    random: float
    record: str
    greedy: tuple[str, ...] = ("edug", "eig")


BENCHMARKS = {
    "LocationFinding-v0": Benchmark(100, 100, 10**5, "location-finding", 8.30, "18.56 (Action-BED)", ("eig",)),
    "CES-v0": Benchmark(100, 50, 10**5, "ces", 9.70, "15.77 (Action-BED)"),
    "Discounting-v0": Benchmark(200, 200, 10**4, "discounting", 2.06, "4.81 (DAD)"),
    "Dosing-v0": Benchmark(1000, 1000, 10**4, "dosing", 3.37, "4.08 (DAD)"),
}


def shown(values: np.ndarray, digits: int = 2) -> str:
    """A mean and its standard error."""
    score = estimate(values)
    return f"{score.mean:.{digits}f} ± {score.se:.{digits}f}"


def last(comparison: Comparison, agent: str, metric: str = "adaptive_lower") -> np.ndarray:
    """Each episode's score at its end."""
    return comparison.values(agent, metric)[:, -1]


def training_seconds(agent: Any) -> str:
    """What an agent's card says."""
    card = getattr(agent, "card", None)
    return "0" if card is None else f"{card.get('trained', card)['seconds']:.0f}"


def bounds(env_id: str) -> list[str]:
    """One task's table, and its row of the summary. The particle posterior decides for all agents."""
    task, (episodes, fewer, contrastive, model, random, record, greedy) = make_task(env_id), BENCHMARKS[env_id]
    options = {"contrastive": contrastive, "predictor": "env", "batch": BATCH}
    result = run(model, env_id, AGENTS[:-2], episodes, **options)
    result.agents |= run(f"{model}-greedy", env_id, greedy, fewer, **options).agents
    own_head = run(f"{model}-head", env_id, ["tndp"], episodes, batch=BATCH)
    digits = 4 if env_id == "Dosing-v0" else 2
    rows = [
        [
            f"`{name}`",
            len(last(result, name)),
            *(shown(last(result, name, bound)) for bound in ("spce", "adaptive_lower")),
            f"{np.median(last(result, name, 'adaptive_upper') - last(result, name)):.3f}",
            shown(-last(result, name, "utility"), digits),
            training_seconds(make_agent(name, task)),
        ]
        for name in result.agents
    ]
    rows.append(
        [
            "`tndp`, deciding by its own head",
            episodes,
            "",
            "",
            "",
            shown(-last(own_head, "tndp", "utility"), digits),
            "",
        ]
    )
    spce = f"sPCE, L = {contrastive:,}"
    table(
        f"bounds-{model}",
        ["Agent", "Episodes", spce, "Adaptive lower bound", "Median gap", "Loss", "Training (CPU s)"],
        rows,
    )
    score_card(model, f"adaptive lower bound {shown(last(result, 'tndp'))} nats, {episodes} episodes of {env_id}")
    roles = {"random": "random", "myopic": "eig", "tndp": "tndp"}
    scores = {role: (name, last(result, name)) for role, name in roles.items()}
    for role, score in scores.items():  # one by one, since they differ in their numbers of episodes
        store(env_id, {role: score}, env_id=env_id, options={}, compare=options, best=record, **SCORE)
    at_random = last(result, "random")
    if env_id == "CES-v0":  # its episodes vary most, so the check against the published figure takes more
        more = run("ces-more", env_id, ["random"], 300, seed=1, contrastive=1000, batch=BATCH)
        at_random = np.concatenate([at_random, last(more, "random")])
    lead = shown(last(result, "tndp") - last(result, "dad"))
    return [
        env_id,
        shown(at_random),
        f"{random:.2f}",
        shown(last(result, "eig")),
        record,
        lead,
    ]


def largest_spce(contrastive: int = 10**6) -> None:
    """sPCE on location finding with more draws, beside the adaptive bound on the same episodes."""
    result = run(f"spce-{contrastive}", "LocationFinding-v0", ["eig"], 10, contrastive=contrastive)
    values = [shown(last(result, "eig", bound)) for bound in ("spce", "adaptive_lower")]
    row = [f"{contrastive:,}", f"{np.log1p(contrastive):.2f}", *values]
    table("largest-spce", ["L", "Cap, ln(L + 1)", "sPCE", "Adaptive lower bound"], [row])


def doses() -> None:
    """The error of the dose after each of three samples, chosen for the decision or for information."""
    (figure, axes), rows = panels(1, len(TARGETS), 3.0, 2.6), []
    for target, panel in zip(TARGETS, axes[0], strict=True):
        result = run(
            f"dose-{target}", make_task("Dosing-v0", target=target, horizon=3), ["eig", "edug"], 400, batch=100
        )
        errors = {}
        for index, (name, label) in enumerate({"eig": "for information", "edug": "for the decision"}.items()):
            squared = result.estimate(-result.values(name))
            errors[name] = root = 100 * np.sqrt(squared.mean)
            se = root * squared.se / (2 * squared.mean)
            panel.errorbar(range(4), root, se, label=f"{name}: samples {label}", capsize=2, **style(index))
            rows.append([target, f"`{name}`", *(f"{root[n]:.1f} ± {se[n]:.1f}" for n in (1, 2, 3))])
        gain = result.estimate(result.values("edug") - result.values("eig"))
        scale = 1e4 / (errors["eig"] + errors["edug"])  # from a difference of squares to one of their roots
        rows.append(
            [target, "paired gain", *(f"{(scale * gain.mean)[n]:.1f} ± {(scale * gain.se)[n]:.1f}" for n in (1, 2, 3))]
        )
        panel.set(title=f"target: {target}", xlabel="blood samples", xticks=range(4), ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    axes[0, 0].set_ylabel("error of the dose (%)")
    table("doses", ["Target", "Samples chosen by", "1 sample", "2 samples", "3 samples"], rows)
    publish(figure, "doses")


@torch.no_grad()
def milliseconds(env_id: str, name: str, size: int = 1, batches: int = 3) -> float:
    """The mean CPU time for one design, in batches of `size` episodes, with any update of the agent's posterior."""
    task, seconds = make_task(env_id), []
    agent = make_agent(name, task)
    for batch in range(batches):
        simulator = Simulator(task, task.sample(size, stream(batch, "timing")), Particles(task.model))
        while not simulator.done:
            started = time.process_time()
            action = agent.act(simulator.state)
            seconds.append(time.process_time() - started)
            simulator.step(action)
    return 1000 * float(np.mean(seconds[1:])) / size


def speed() -> None:
    """The table of times, on one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rows = []
    for env_id in BENCHMARKS:
        times = {name: milliseconds(env_id, name) for name in AGENTS[1:]}
        batched = milliseconds(env_id, "eig", 20, 1) / milliseconds(env_id, "tndp", 20, 1)
        ratios = f"{times['eig'] / times['tndp']:.1f}", f"{batched:.0f}"
        rows.append([env_id, *(f"{each:.2f}" for each in times.values()), *ratios])
    torch.set_num_threads(threads)
    header = ["Task", *(f"`{name}`" for name in AGENTS[1:]), "`eig` / `tndp`", "The same, in a batch of 20"]
    table("model-speed", header, rows)


def redraw(data: Path) -> None:
    """All the tables of docs/mechanistic.md."""
    header = ["Task", "`random`", "Published", "`eig`", "Published record", "`tndp` minus `dad`"]
    table("model-summary", header, [bounds(env_id) for env_id in BENCHMARKS])
    largest_spce()
    doses()
    speed()
