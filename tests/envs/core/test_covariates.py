"""`ModelTask(covariates=)`: each step's subject is seen first, and reaches every function of the user's."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from torch.distributions import Bernoulli, Uniform

from bed_envs import BedError
from bed_envs.core.fingerprint import changed, fingerprint
from tests.marker import marker_task, posterior


def play(env, actions):
    seen, markers = env.reset(seed=1)[0], []
    for action in actions:
        markers.append(seen["covariates"].item())
        seen, _, _, _, info = env.step(action)
    return markers, seen, info


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("box", [False, True])
def test_a_result_is_that_of_the_subject_who_was_shown(marker_id, box, delay):
    env, doses = gym.make(marker_id, box=box, delay=delay, n_particles=2000), [0, 1, 1, 0, 1, 0]
    as_action = (lambda dose: np.array([2.0 * dose - 1])) if box else int
    markers, seen, info = play(env, map(as_action, doses))
    assert markers == play(env, [as_action(0)] * 6)[0] and len(set(markers)) == 6
    assert seen["history_x"][:, 1].tolist() == markers and seen in env.observation_space
    mean, cov = posterior(list(zip(doses, markers, strict=True)), seen["history_y"])
    assert info["decision"] == pytest.approx(mean, abs=0.06)
    assert info["expected_utility"] == pytest.approx(-cov.trace() / 2, rel=0.15)


def test_a_tables_subjects_set_the_cost_and_the_ineligible_are_passed_over(marker_id):
    table = pd.DataFrame({"marker": [0.1, 0.4, 0.7]})
    functions = dict(cost=lambda d: 10 * d[..., 1], allowed=lambda _, d: d[..., 1] > 0.2)
    env = gym.make(marker_id, covariates=table, horizon=12, n_particles=32, **functions)
    markers, seen, info = play(env, [0] * 12)
    assert set(np.round(markers, 6)) == {0.4, 0.7} and seen["history_mask"].all()
    assert info["spent"] == pytest.approx(10 * sum(markers))


def test_the_fingerprint_sees_another_population():
    before = fingerprint(marker_task(n_particles=16))
    assert changed(before, marker_task(n_particles=16)) is None
    assert changed(before, marker_task(covariates={"marker": Uniform(0.0, 0.9)}, n_particles=16))


@pytest.mark.parametrize(
    ("covariates", "cause"),
    [
        (pd.DataFrame({"sex": ["F", "M"]}), "sex"),
        (pd.DataFrame({"age": [50, np.nan]}), "age"),
        ({"dose": Bernoulli(0.5)}, "both a design column and a covariate"),
        ("patients.csv", "read_csv"),
    ],
)
def test_bad_covariates_are_refused(covariates, cause):
    with pytest.raises(BedError, match=cause):
        marker_task(covariates=covariates)
