"""A trained agent beside the myopic rule, on validation problems, so that a loss to the rule is never silent."""

import time
from typing import Any

import numpy as np
import torch

from bed_agents.core.agent import Agent
from bed_agents.core.registry import make_agent
from bed_envs.core.state import Problem
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream
from bed_eval.playing import batch_size, play
from bed_eval.statistics import estimate
from bed_eval.tables import number

ENTRY = "against_edug"  # of the card
_MOST_EPISODES = 4000


def against_edug(agent: Agent, task: Task, episodes: int, seconds: float, device: torch.device) -> dict[str, Any]:
    """The card's entry: the paired difference in final net utility, or the reason that `edug` can't run.

    It plays `episodes` problems, and then more for as long as `seconds` last.
    """
    most = max(episodes, task.n_cases or _MOST_EPISODES)
    deadline, size = time.monotonic() + seconds, min(batch_size(task.layout), episodes)
    ours, theirs, groups = [], [], []
    try:
        rule = make_agent("edug", task)
        for start in range(0, most, size):
            if start >= episodes and time.monotonic() >= deadline:
                break
            count = min(size, (episodes if start < episodes else most) - start)
            problem = task.cases(start, count, stream(0, "validation", start, device=device))
            theirs.append(_final(rule, task, problem))
            ours.append(_final(agent, task, problem))
            groups.append(problem.truth.group.cpu().numpy())
    except BedError as error:
        return {"skipped": str(error)}
    tndp, edug = np.concatenate(ours), np.concatenate(theirs)
    gap = estimate(tndp - edug, np.concatenate(groups))
    figures = {"tndp": tndp.mean(), "edug": edug.mean(), "difference": gap.mean, "low": gap.low, "high": gap.high}
    return {"episodes": len(tndp)} | {name: float(x) if np.isfinite(x) else None for name, x in figures.items()}


def in_words(entry: dict[str, Any]) -> str:
    """What `against_edug` found."""
    if "skipped" in entry:
        return f"Not compared with edug. {entry['skipped']}"
    tndp, edug, gap, low, high = (
        np.nan if entry[name] is None else entry[name] for name in ("tndp", "edug", "difference", "low", "high")
    )
    verdict = "These problems don't tell the two apart."
    if low > 0:
        verdict = "TNDP is ahead."
    elif high < 0:
        verdict = "TNDP is BEHIND edug, which needs no training. Train for longer, or use edug or lookahead."
    return (
        f"On {entry['episodes']:,} validation problems TNDP has {number(tndp)} and edug {number(edug)}: a paired "
        f"difference, TNDP minus edug, of {number(gap, '+')} [{number(low, '+')}, {number(high, '+')}]. {verdict}"
    )


def _final(agent: Agent, task: Task, problem: Problem) -> np.ndarray:
    curves = play(task, agent, problem, agent.predictor)
    return curves.get("net_utility", curves["utility"])[:, -1]
