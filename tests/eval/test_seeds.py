"""The intervals across seeds, against closed forms and against simulations with a known truth."""

import numpy as np
import pytest
from scipy import stats

from bed_eval import seeds
from bed_eval.seeds import Runs


@pytest.mark.parametrize(
    ("tasks", "seed_sd", "problem_sd", "sets"), [(1, 1, 0.5, 0), (1, 0.02, 1, 0), (3, 0.2, 1, 0), (1, 0.3, 1, 5)]
)
def test_the_intervals_cover_the_truth_with_five_seeds(tasks, seed_sd, problem_sd, sets, monkeypatch):
    monkeypatch.setattr(seeds, "_DRAWS", 100)
    rng, gap, groups, covered = np.random.default_rng(0), seed_sd, np.arange(30) % (sets or 30), []
    truths = [0, 0, gap, stats.norm.cdf(gap / seed_sd / 2**0.5)]
    for _ in range(150):
        problems = problem_sd * rng.normal(size=(tasks, 1, 30))[..., groups]
        low, high = (
            [Runs(each, groups) for each in problems + seed_sd * rng.normal(shift, size=(tasks, 5, 1))]
            for shift in (0, gap / seed_sd)
        )
        found = [seeds.mean(low), seeds.interquartile_mean(low), seeds.difference(high, low)]
        found.append(seeds.probability_of_improvement(high, low))
        covered.append([each.low <= truth <= each.high for each, truth in zip(found, truths, strict=True)])
    assert (np.mean(covered, 0) >= 0.9).all() and np.mean(covered, 0)[0] < 1


def test_one_source_of_luck_gives_student_s_interval():
    sample = np.random.default_rng(0).normal(size=8)
    expected = stats.ttest_1samp(sample, 0).confidence_interval()
    for values in (sample[None], np.tile(sample[:, None], 50)):
        found = seeds.mean([Runs(values)])
        assert (found.low, found.high) == pytest.approx(expected, abs=0.05 * np.ptp(expected))


def test_the_estimates_themselves():
    first, second = [Runs(np.array([[0.0], [1], [2], [90]]).repeat(2, 1))], [Runs(np.array([[1.0, 1]]))]
    assert seeds.mean(first + second).mean == (23.25 + 1) / 2 and seeds.interquartile_mean(first).mean == 1.5
    assert seeds.difference(first, second).mean == 22.25
    assert seeds.probability_of_improvement(first, second).mean == 2.5 / 4
    always = seeds.probability_of_improvement([Runs(first[0].values + 100)], first)
    assert always.mean == 1 and 0.5 < always.low < 0.9
