import torch

from bed_envs.support.seeding import normal, stream
from bed_envs.utilities.best_arm import probability_best


def test_one_problem_has_the_chances_that_it_has_in_a_batch():
    mean, spread = normal(stream(0, "test"), 2, 50, 4)
    var = (3 * spread).exp()
    mean[0], var[0], var[1, 0] = 0, 1, 0  # a tie, and an arm that is known exactly
    alone = torch.cat([probability_best(*row) for row in zip(mean.split(1), var.split(1), strict=True)])
    torch.testing.assert_close(alone, probability_best(mean, var), atol=1e-3, rtol=0)
    assert alone[0].unique().tolist() == [0.25]
