"""The mechanistic benchmarks: bounds on the information that each agent gains."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bed_envs import make_task
from bed_eval import Comparison
from bed_eval.statistics import estimate
from results.page import run, table

FAST_AGENTS = ["random", "static", "dad"]
MISSED_GAP = 5.0  # nats between the two adaptive bounds, beyond which the particles have missed the truth


class Benchmark(NamedTuple):
    """How many episodes are played, and the published bounds for random designs and for the best."""

    episodes: int
    greedy_episodes: int  # the first of them; the greedy rule costs more
    random: str
    record: str


BENCHMARKS = {
    "LocationFinding-v0": Benchmark(100, 30, "8.30", "18.56 (Action-BED)"),
    "CES-v0": Benchmark(100, 50, "9.70", "15.77 (Action-BED)"),
    "Discounting-v0": Benchmark(200, 100, "2.06", "4.81 (DAD)"),
    "Dosing-v0": Benchmark(400, 200, "3.37", "4.08 (DAD)"),
}


def final_scores(comparison: Comparison, agent: str, metric: str = "adaptive_lower") -> np.ndarray:
    """Each episode's score at its end."""
    return comparison.values(agent, metric)[:, -1]


def bounds(env_id: str) -> list[str]:
    """One task's row. It also prints how often the particles missed the truth."""
    task, benchmark = make_task(env_id, utility="information"), BENCHMARKS[env_id]
    result = run(f"bounds-{env_id}", task, FAST_AGENTS, benchmark.episodes, contrastive=100, batch=100)
    result.agents |= run(f"greedy-{env_id}", task, ["eig"], benchmark.greedy_episodes, contrastive=100).agents
    gaps = {
        agent: final_scores(result, agent, "adaptive_upper") - final_scores(result, agent) for agent in result.agents
    }
    print(
        env_id,
        "missed:",
        {agent: f"{(gap > MISSED_GAP).sum()} of {len(gap)}" for agent, gap in gaps.items()},
        flush=True,
    )
    scores = [estimate(final_scores(result, agent)) for agent in result.agents]
    cells = [f"{score.mean:.2f} ± {score.se:.2f}" for score in scores]
    return [env_id, f"{benchmark.episodes} ({benchmark.greedy_episodes})", *cells, benchmark.random, benchmark.record]


def redraw(data: Path) -> None:
    """Rewrite the table of bounds in docs/results.md."""
    agents = [f"`{agent}`" for agent in (*FAST_AGENTS, "eig")]
    header = ["Task", "Episodes (of `eig`)", *agents, "Published `random`", "Published record"]
    table("model-summary", header, [bounds(env_id) for env_id in BENCHMARKS])
