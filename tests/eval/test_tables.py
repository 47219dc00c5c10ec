"""Estimates as text."""

import pytest

from bed_eval.statistics import Estimate
from bed_eval.tables import with_error


@pytest.mark.parametrize(
    ("mean", "error", "text"),
    [
        (5.0, 2.82e-9, "5.000 ± 0.000"),  # the rounding of a sum of costs
        (1e9, 0.05, "1000000000.00 ± 0.050"),
        (1.22e-9, 5.61e-10, "1.22e-09 ± 5.61e-10"),
        (0.002, 3e-5, "0.002 ± 3.00e-05"),
    ],
)
def test_an_error_has_an_exponent_only_where_it_says_something(mean, error, text):
    assert with_error(Estimate(mean, error, mean, mean)) == text
