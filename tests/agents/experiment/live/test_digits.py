"""Results of a box that differ by less than float32 can tell at their size."""

import numpy as np
import pytest

from bed_agents import Live

POINTS = np.array([0.0, 0.2, 0.45, 0.8, 1.0])
BOX = {"bounds": [(0, 1)]}


def told(live, results):
    for point, result in zip(POINTS, results, strict=True):
        live.tell(point, result)
    return live


@pytest.mark.parametrize("agent", ["ei", "edug"])
def test_a_search_for_the_best_point_ignores_a_common_part(agent):
    heights = -((POINTS - 0.6) ** 2)
    plain, raised = (told(Live("BayesOpt-v0", agent, function=sum, **BOX), base + heights) for base in (0, 1e9))
    assert (raised.decide().decision, raised.decide().expected_utility) == ([0.45], 1e9 + heights[2])
    assert raised.ask() == pytest.approx(plain.ask(), abs=0.01) and 0.45 < raised.ask() < 0.8
    raised.correct(0, 1e9 + 1)
    assert raised.decide().decision == [0.0]


def test_an_integral_keeps_what_lies_on_a_large_base():
    live = told(Live("Quadrature-v0", "random", integrand=sum, **BOX), 1e9 + 6 * POINTS)
    assert live.decide().decision - 1e9 == pytest.approx(3, abs=0.1)
