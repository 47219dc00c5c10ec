"""Means with standard errors and intervals, clustered by data set where there are several."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A mean, its standard error, and the ends of its 95% interval. All but the mean are NaN for one episode."""

    mean: np.ndarray
    se: np.ndarray
    low: np.ndarray
    high: np.ndarray


def share(happened: np.ndarray) -> Estimate:
    """How often something `happened (episodes,)`. The interval is Wilson's, so it has a width at 0 and at 1 too."""
    p, z2 = happened.mean(), 1.96**2 / len(happened)
    centre, half = (p + z2 / 2) / (1 + z2), np.sqrt(z2 * p * (1 - p) + z2**2 / 4) / (1 + z2)
    return Estimate(p, np.sqrt(p * (1 - p) / len(happened)), np.clip(centre - half, 0, p), np.clip(centre + half, p, 1))


def estimate(values: np.ndarray, groups: np.ndarray | None = None) -> Estimate:
    """The mean of `values (episodes, ...)` over the episodes.

    Episodes of one data set are not independent, so with two or more `groups (episodes,)` the error is the
    cluster-robust one, and Student's t has one degree of freedom less than there are groups.
    """
    cluster = np.arange(len(values))
    if groups is not None and len(np.unique(groups)) > 1:
        cluster = np.unique(groups, return_inverse=True)[1]
    count, mean = cluster.max() + 1, values.mean(0)
    totals = np.zeros((count, *values.shape[1:]))
    np.add.at(totals, cluster, (values - mean) * (values != values[0]).any(0))  # rounding gives a constant no error
    se = np.sqrt((totals**2).sum(0) * (count / (count - 1) if count > 1 else np.nan)) / len(values)
    half = stdtrit(count - 1, 0.975) * se
    return Estimate(mean, se, mean - half, mean + half)
