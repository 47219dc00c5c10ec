import json

import pytest
import torch
from torch.distributions import Bernoulli, Normal

from bed_envs import ModelTask, make_task
from bed_envs.core.fingerprint import changed, fingerprint


def assay(centre=0.0, slope=1.0, reward=1.0, fee=1.0, rounding=0.0, particles=64):
    return ModelTask(
        Normal(centre, 1.0),
        lambda theta, x: Bernoulli(logits=slope * (1 + rounding) * (x[..., 0] - theta)),
        bounds=[(-3, 3)],
        utility=lambda act, theta: act * (reward * theta - 0.1),
        decisions=[0.0, 1.0],
        cost=lambda x: 1 + fee * x[..., 0].abs(),
        n_particles=particles,
    )


def test_every_task_matches_its_own_fingerprint_at_any_budget(env_id, options):
    stored = json.loads(json.dumps(fingerprint(make_task(env_id, **options(env_id))), allow_nan=False))
    assert changed(stored, make_task(env_id, budget=50.0, **options(env_id))) is None


@pytest.mark.parametrize(
    ("edit", "part"),
    [
        ({"centre": 0.05}, "prior"),
        ({"slope": -1.0}, "results"),
        ({"slope": 0.995}, "likelihood"),
        ({"reward": 1.05}, "payoffs"),
        ({"fee": 1.05}, "costs"),
        ({"rounding": 1e-6}, None),
        ({"particles": 128}, None),
    ],
)
def test_an_edit_to_a_model_is_named_and_rounding_is_not(edit, part):
    assert changed(fingerprint(assay()), assay(**edit)) == part


def test_other_sizes_are_compared_at_the_stored_ones():
    stored = fingerprint(make_task("DecisionAL-v0", n_candidates=16, horizon=3))
    larger = make_task("DecisionAL-v0", price=(0.001, 0.01))
    assert changed(stored, larger) == "horizon" and changed(stored, larger, resize=True) is None
    assert changed(stored, make_task("DecisionAL-v0", noise=0.2), resize=True) == "results"


def test_the_global_generator_and_default_device_play_no_part():
    task, before = assay(), torch.get_rng_state()
    with torch.device("meta"):
        stored = fingerprint(task)
    assert torch.equal(before, torch.get_rng_state()) and stored == fingerprint(task)
