"""The mechanistic benchmarks: bounds on the information that each agent gains."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bed_agents.tndp.pretrained import FOLDER
from bed_envs import make_task
from bed_eval import Comparison
from bed_eval.statistics import estimate
from results.page import run, score_card, table

FAST_AGENTS = ["random", "static", "dad"]
MISSED_GAP = 5.0  # nats between the two adaptive bounds, beyond which the particles have missed the truth
PUBLISHED_DRAWS = 1e9  # L, the contrastive draws behind the published figures
TNDP_EPISODES = 500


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


def nats(scores: np.ndarray) -> str:
    """The mean of the episodes' scores, with its standard error."""
    score = estimate(scores)
    return f"{score.mean:.2f} ± {score.se:.2f}"


def as_published(information: np.ndarray) -> np.ndarray:
    """A floor on what sPCE with the published L expects of an episode that gains this much, by Jensen's inequality."""
    return np.log1p(PUBLISHED_DRAWS) - np.log1p(PUBLISHED_DRAWS * np.exp(-information))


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
    cells = [nats(final_scores(result, agent)) for agent in result.agents]
    return [env_id, f"{benchmark.episodes} ({benchmark.greedy_episodes})", *cells, benchmark.random, benchmark.record]


def location_policy() -> None:
    """Rewrite the table of the shipped TNDP of location finding, and the score on its card."""
    env_id, path = "LocationFinding-v0", FOLDER / "location-finding"
    agents = {name: f"{name}:path={path}" for name in ("tndp", "tndp-untrained")}
    task = make_task(env_id, utility="information")
    result = run("bounds-tndp", task, agents, TNDP_EPISODES, contrastive=100, batch=100)
    scores = {name: final_scores(result, name) for name in agents}
    rows = [[f"`{name}`", nats(each), nats(as_published(each))] for name, each in scores.items()]
    table("location-policy", ["Agent", "Adaptive lower bound", "As sPCE at L = 10⁹, at least"], rows)
    score_card(path.name, f"adaptive lower bound {nats(scores['tndp'])} nats, {TNDP_EPISODES} episodes of {env_id}")


def redraw(data: Path) -> None:
    """Rewrite the tables of bounds in docs/results.md."""
    location_policy()
    agents = [f"`{agent}`" for agent in (*FAST_AGENTS, "eig")]
    header = ["Task", "Episodes (of `eig`)", *agents, "Published `random`", "Published record"]
    table("model-summary", header, [bounds(env_id) for env_id in BENCHMARKS])
