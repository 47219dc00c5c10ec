"""TNDP with no aid on DecisionALPriced-v0 and DecisionAL-v0: learning curves, controls and rules.

It takes about an hour of CPU time.

Designs are scored by the net utility that the env's own GP expects at the end. That GP has the true prior, so the
score has the realised utility's mean, and far less noise. Realised scores stand beside it.
"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback

from bed_agents import TNDP, make_agent
from bed_eval import compare
from results import page
from results.stored import Scores, mean_of, paired_difference, stored

PRICED, PLAIN = "DecisionALPriced-v0", "DecisionAL-v0"
PROBLEMS, CURVE_PROBLEMS, SLOW_PROBLEMS, BATCH = 2000, 1000, 400, 100
TUNING_PROBLEMS, TUNING_SEED = 500, 1
STEPS = {PRICED: 1_500_000, PLAIN: 2_200_000}
FAR_SIGHTED, MYOPIC = 0.99, 0.0
SEEDS = range(3)
CURVE_SHARES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)  # of training, at which a curve has a point


def play(env_id: str, agent: Any, problems: int, predictor: Any = "env") -> Scores:
    """The `expected` and `realised` net utility of each test problem, and the number of results `used`."""
    env = gym.make(env_id)
    comparison = compare(env, {"agent": agent}, problems, batch=BATCH, predictor=predictor)
    if comparison.failures:
        raise RuntimeError(comparison.failures)
    used = np.isfinite(comparison.record("agent").outcomes).sum(1)
    cost = used * (env.get_wrapper_attr("task").layout.price or 0)
    expected, realised = (comparison.values("agent", name)[:, -1] - cost for name in ("expected_utility", "utility"))
    return {"expected": expected.round(4).tolist(), "realised": realised.round(4).tolist(), "used": used.mean()}


class LearningCurve(BaseCallback):
    """Scores the agent at some shares of its training, and keeps that time out of `seconds`."""

    reads_locals = False

    def __init__(self, env_id: str, steps: int) -> None:
        super().__init__()
        self.env_id, self.due = env_id, [0, *(share * steps for share in CURVE_SHARES)]
        self.points: list[list[float]] = []
        self.seconds = -time.process_time()

    def add_point(self) -> None:
        """Note the steps so far and a score: the designs' on the priced task, and else that of the head's decisions."""
        self.seconds += time.process_time()
        predictor, score = ("env", "expected") if self.env_id == PRICED else (None, "realised")
        scores = play(self.env_id, self.model, CURVE_PROBLEMS, predictor)[score]
        self.points.append([self.model.num_timesteps, float(np.mean(scores))])
        self.seconds -= time.process_time()

    def _on_rollout_start(self) -> None:
        if self.due and self.model.num_timesteps >= self.due[0]:
            self.due = [steps for steps in self.due if steps > self.model.num_timesteps]
            self.add_point()

    def _on_training_end(self) -> None:
        self.add_point()
        self.seconds += time.process_time()

    def _on_step(self) -> bool:
        return True


def train(env_id: str, gamma: float, seed: int, steps: int) -> tuple[TNDP, LearningCurve]:
    """A default TNDP but for `gamma`, trained, and its learning curve."""
    agent = TNDP("TNDPPolicy", gym.make(env_id), gamma=gamma, seed=seed, device="cpu")
    curve = LearningCurve(env_id, steps)
    return agent.learn(steps, curve), curve


def run_scores(env_id: str, gamma: float, seed: int) -> Scores:
    """Train one seed, and score it and its controls. Its weights go to runs/results; the first seed's are shipped."""
    agent, curve = train(env_id, gamma, seed, STEPS[env_id])
    agent.card["command"] = (
        f"bed-train {env_id} --out DIR --steps {STEPS[env_id]} --seed {seed} --threads 1 --set gamma={gamma}"
    )
    agent.export(page.ROOT / "runs" / "results" / f"{env_id}-{gamma}-{seed}")
    own = play(env_id, agent, PROBLEMS, predictor=None)
    scores = play(env_id, agent, PROBLEMS) | {"own": own["realised"], "stated": own["expected"]}
    scores |= {"curve": curve.points, "seconds": round(curve.seconds)}
    if (gamma, seed) == (FAR_SIGHTED, 0):
        untrained = TNDP("TNDPPolicy", gym.make(env_id), seed=seed, device="cpu")
        controls = {
            "untrained": (untrained, None),
            "untrained designs": (untrained, agent.predictor),
            "nearest": ("nearest", agent.predictor),
        }
        scores["controls"] = {name: play(env_id, each, PROBLEMS, head) for name, (each, head) in controls.items()}
    return scores


def rule_scores(env_id: str, name: str) -> Scores:
    """Tune a rule on other problems if it has anything to tune, and score it."""
    env = gym.make(env_id)
    if name == "fixed-size":
        layout = env.get_wrapper_attr("task").layout
        tuning = compare(env, {name: f"{name}:size={layout.horizon}"}, TUNING_PROBLEMS, TUNING_SEED, batch=BATCH)
        net = tuning.curve(name, "expected_utility").mean - layout.price * np.arange(layout.horizon + 1)
        name = f"{name}:size={net.argmax()}"
    elif name == "threshold":
        name = f"{name}:confidence={make_agent(name, env).confidence:.3f}"
    return play(env_id, name, SLOW_PROBLEMS if name == "lookahead" else PROBLEMS) | {"agent": name}


def rule(env_id: str, name: str) -> Scores:
    """A rule's scores."""
    return stored(f"{env_id}-{name}", partial(rule_scores, env_id, name))


def runs(env_id: str, gamma: float) -> list[Scores]:
    """Each seed's scores."""
    return [stored(f"{env_id}-tndp-{gamma}-{seed}", partial(run_scores, env_id, gamma, seed)) for seed in SEEDS]


def rule_levels() -> dict[str, float]:
    """Each stored rule's score on the curves' problems. One that played fewer is placed by its paired difference."""
    threshold = np.array(stored(f"{PRICED}-threshold")["expected"][:CURVE_PROBLEMS])
    levels = {}
    for name in ("edug", "threshold", "lookahead"):
        scores = np.array(stored(f"{PRICED}-{name}")["expected"][:CURVE_PROBLEMS])
        levels[name] = threshold.mean() + (scores - threshold[: len(scores)]).mean()
    return levels


def draw(plain: list[Any], far_sighted: list[Any], myopic: list[Any]) -> Figure:
    """The figure, from the points of each seed's learning curve."""
    figure, ((left, right),) = page.panels(1, 2, 4.4, 3.0)
    for axes, curves, label, colour in [
        (left, plain, "TNDP, gamma 0.99", "#0072B2"),
        (right, myopic, "TNDP, gamma 0", "#E69F00"),
        (right, far_sighted, "TNDP, gamma 0.99", "#0072B2"),
    ]:
        for points in map(np.array, curves):
            axes.plot(points[:, 0] / 1e6, points[:, 1], ".-", color=colour, label=label)
    left.axhline(0.25, color="grey", linestyle=":", label="chance")
    styles = {"edug": ("#D55E00", "--"), "threshold": ("#009E73", "--"), "lookahead": ("black", "-.")}
    for name, level in rule_levels().items():
        right.axhline(level, color=styles[name][0], linestyle=styles[name][1], linewidth=1.2, label=name)
    left.set(title=PLAIN, ylabel="right decisions, by its own head", ylim=(0, 1))
    right.set(title=PRICED, ylabel="net utility")
    for axes in (left, right):
        axes.set_xlabel("millions of steps")
    page.add_legend(figure)
    return figure


def priced_table(far_sighted: list[Scores], myopic: list[Scores], rules: dict[str, Scores]) -> None:
    """Each agent's scores, and how far the mean of the far-sighted seeds is ahead of it."""
    ours = np.mean([run["expected"] for run in far_sighted], 0)
    rows = []
    for gamma, seeds in ((FAR_SIGHTED, far_sighted), (MYOPIC, myopic)):
        each = ", ".join(f"{np.mean(run['expected']):.3f}" for run in seeds)
        expected, realised, used = (
            np.mean([run[name] for run in seeds], 0) for name in ("expected", "realised", "used")
        )
        lead = "" if seeds is far_sighted else paired_difference(ours, expected)
        rows.append([f"TNDP, gamma {gamma:g}", each, mean_of(realised), f"{used:.0f}", lead])
    for scores in rules.values():
        cells = mean_of(scores["expected"]), mean_of(scores["realised"]), f"{scores['used']:.0f}"
        rows.append([f"`{scores['agent']}`", *cells, paired_difference(ours, scores["expected"])])
    page.table("priced", ["Agent", "Net utility", "Realised", "Results used", "TNDP's lead"], rows)


def head_table(by_task: dict[str, list[Scores]]) -> None:
    """What the network's own head realises and states, beside the controls."""
    rows: dict[str, list[str]] = {}
    for seeds in by_task.values():
        cells = {
            "Trained, each seed": ", ".join(f"{np.mean(run['own']):.3f}" for run in seeds),
            "What the head states": ", ".join(f"{np.mean(run['stated']):.3f}" for run in seeds),
            "Stated minus realised": paired_difference(
                *(np.mean([run[name] for run in seeds], 0) for name in ("stated", "own"))
            ),
            "Untrained": mean_of(seeds[0]["controls"]["untrained"]["realised"]),
            "Untrained designs, trained head": mean_of(seeds[0]["controls"]["untrained designs"]["realised"]),
            "`nearest`, trained head": mean_of(seeds[0]["controls"]["nearest"]["realised"]),
            "CPU seconds of training": ", ".join(str(run["seconds"]) for run in seeds),
        }
        for label, cell in cells.items():
            rows.setdefault(label, [label]).append(cell)
    page.table("own-head", ["", *by_task], rows.values())


def redraw(data: Path) -> None:
    """Rewrite the figure and the tables of docs/learning.md."""
    far_sighted, myopic, plain = runs(PRICED, FAR_SIGHTED), runs(PRICED, MYOPIC), runs(PLAIN, FAR_SIGHTED)
    priced_table(
        far_sighted, myopic, {name: rule(PRICED, name) for name in ("edug", "fixed-size", "threshold", "lookahead")}
    )
    for model, (first, *_) in (("decision-al-noisy", far_sighted), ("decision-al-noisy-myopic", myopic)):
        page.score_card(model, f"net utility {mean_of(first['own'])}, {PROBLEMS:,} episodes of {PRICED}")
    head_table({PLAIN: plain, PRICED: far_sighted})
    page.publish(
        draw(*([run["curve"] for run in seeds] for seeds in (plain, far_sighted, myopic))), "learning", legend=False
    )
