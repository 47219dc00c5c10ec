"""Intervals that cover the variation of both training seeds and test problems.

The bootstrap is stratified by task: within each, it resamples the seeds, and apart from them the problems (whole data
sets, where there are several). The percentiles of so few seeds are too narrow, so an interval is the bootstrap's
standard error, corrected for the small sample, times Student's t with Satterthwaite's degrees of freedom.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit
from scipy.stats import trim_mean

from bed_envs.support.errors import BedError
from bed_eval.statistics import Estimate, wilson_interval

_DRAWS = 2000
_N_BLOCKS = 1000  # more problems are dealt into this many blocks, which leaves the variance of their mean as it is
Scores = list[np.ndarray]  # for each task, the score of each run in each draw: (draws, seeds)


class Runs(NamedTuple):
    """One agent on one task: every seed's score on the same problems."""

    values: np.ndarray  # (seeds, problems); an agent that is not trained has one row
    groups: Sequence[str] | None = None  # (problems,), their data sets


def mean(tasks: Sequence[Runs]) -> Estimate:
    """The mean score, with each task counting alike."""
    return _bootstrap_estimate(_mean, tasks)


def interquartile_mean(tasks: Sequence[Runs]) -> Estimate:
    """The mean of the middle half of the runs' scores, over all tasks. A run's score is its mean over the problems."""
    return _bootstrap_estimate(lambda scores: trim_mean(np.concatenate(scores, 1), 0.25, 1), tasks)


def difference(first: Sequence[Runs], second: Sequence[Runs]) -> Estimate:
    """The mean of `first` less that of `second`. Problems are paired, and so are seeds where there are as many."""
    return _bootstrap_estimate(lambda ours, theirs: _mean(ours) - _mean(theirs), first, second)


def probability_of_improvement(first: Sequence[Runs], second: Sequence[Runs]) -> Estimate:
    """The chance that a run of `first` scores above one of `second` on a random task, with ties counting half.

    The interval is Wilson's, so it has a width even when every run of one agent beats every run of the other.
    """

    def chance(ours: Scores, theirs: Scores) -> np.ndarray:
        gaps = [a[:, :, None] - b[:, None] for a, b in zip(ours, theirs, strict=True)]
        return np.mean([(1 + np.sign(gap.round(12))).mean((1, 2)) / 2 for gap in gaps], 0)

    p, se, *_ = _bootstrap_estimate(chance, first, second)
    runs = sum(len(each.values) for each in (*first, *second) if len(each.values) > 1) or np.inf
    inside = (p * runs + 0.5) / (runs + 1) if runs < np.inf else 0.5  # at 0 or 1, any error would mean no sample
    effective_size = min(runs, inside * (1 - inside) / se**2 if se > 0 else np.inf)
    return Estimate(p, se, *wilson_interval(p, effective_size))


def _mean(scores: Scores) -> np.ndarray:
    return np.mean([each.mean(1) for each in scores], 0)


def _bootstrap_estimate(statistic: Callable[..., np.ndarray], *agents: Sequence[Runs]) -> Estimate:
    """`statistic` of the agents' `Scores`, with its interval."""
    draws = [_Bootstrap(runs, index) for index, runs in enumerate(zip(*agents, strict=True))]

    def value(seeds: bool, problems: bool) -> np.ndarray:
        return statistic(*map(list, zip(*(each.scores(seeds, problems) for each in draws), strict=True)))

    centre, by_seeds, by_both = value(False, False)[0], value(True, False).var(), value(True, True).var()
    n_seeds = min((len(each.values) for runs in agents for each in runs if len(each.values) > 1), default=np.inf)
    counts = np.array([n_seeds, min(each.clusters for each in draws)], float)
    with np.errstate(all="ignore"):  # one problem gives no interval
        parts = np.array([by_seeds, max(by_both - by_seeds, 0)]) / (1 - 1 / counts)
        degrees_of_freedom = parts.sum() ** 2 / (parts**2 / (counts - 1)).sum() if parts.sum() > 1e-24 else np.inf
    se = np.sqrt(parts.sum())
    half = stdtrit(degrees_of_freedom, 0.975) * se
    return Estimate(centre, se, centre - half, centre + half)


class _Bootstrap:
    """The bootstrap's draws for one task, which all the agents share."""

    def __init__(self, agents: Sequence[Runs], task_index: int) -> None:
        shapes = [np.shape(each.values) for each in agents]
        if any(len(shape) != 2 or 0 in shape or shape[1] != shapes[0][1] for shape in shapes):
            raise BedError(f"Scores must be (seeds, problems), on the same problems for each agent, not {shapes}.")
        cluster, groups = np.arange(shapes[0][1]) % _N_BLOCKS, agents[0].groups
        if groups is not None and len(set(groups)) > 1:
            cluster = np.unique(groups, return_inverse=True)[1]
        self.clusters = count = cluster.max() + 1
        repeats, self.seed_indices = _resamples(task_index, count, frozenset(n_seeds for n_seeds, _ in shapes))
        weight = repeats.astype(float)
        totals = [np.stack([np.bincount(cluster, row) for row in each.values], 1) for each in agents]
        self.observed = [np.mean(each.values, 1)[None] for each in agents]
        self.resampled = [weight @ total / (weight @ np.bincount(cluster))[:, None] for total in totals]

    def scores(self, seeds: bool, problems: bool) -> list[np.ndarray]:
        """Each agent's scores `(draws, seeds)`, with the seeds, the problems, both or neither resampled."""
        scores = self.resampled if problems else self.observed
        return [np.take_along_axis(each, self.seed_indices[each.shape[1]], 1) if seeds else each for each in scores]


@lru_cache(64)  # a report asks for the same ones for every agent and statistic
def _resamples(task_index: int, clusters: int, seed_counts: frozenset[int]) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """How often each draw has each cluster, `(draws, clusters)`, and its seeds `(draws, seeds)` for each count."""
    rng = np.random.default_rng(task_index)
    repeats = rng.multinomial(clusters, np.full(clusters, 1 / clusters), _DRAWS).astype(np.uint8)
    return repeats, {seeds: rng.integers(seeds, size=(_DRAWS, seeds)) for seeds in sorted(seed_counts)}
