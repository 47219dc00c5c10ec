import json
import os
import subprocess
import sys

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Normal

from bed_envs import ModelTask, make_task
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.tasks.trial import Trial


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


def model(on, **edits):
    """A plain model, with the terms that each of `edits` gives for 0 or 1."""
    terms = {
        "prior": {"a": Normal(0.0, 1.0), "b": Normal(0.0, 1.0)},
        "likelihood": lambda theta, x: Bernoulli(logits=theta["a"] + theta["b"] * x[..., 0]),
        "bounds": [(0, 1), (0, 1)],
        "utility": lambda act, theta: act * theta["a"],
        "decisions": [0.0, 1.0],
        "horizon": 40,
        "n_particles": 16,
    }
    return ModelTask(**terms | {name: edit(on) if callable(edit) else edit for name, edit in edits.items()})


def times_run(history, designs):
    return ((history.designs[:, None, :, 0] == designs[..., :1]) & history.mask[:, None]).sum(-1)


def in_the_corner(x):
    return (x > 0.97).all(-1)


def table(on):
    draws = torch.randn(2, 3000, generator=torch.Generator().manual_seed(0))
    draws[1, 1234] += on
    return {"a": draws[0], "b": draws[1]}


POOL = {"bounds": None, "candidates": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], "repeats": True}
RARE_EDITS = {
    "a cap on one dose": (
        "allowed designs",
        POOL | {"allowed": lambda on: lambda seen, x: (times_run(seen, x) < 35 + on) | (x[..., 0] != 3)},
    ),
    "a stop after many events": (
        "allowed designs",
        POOL | {"allowed": lambda on: lambda seen, x: seen.results.sum(1, keepdim=True) < 30 + on + 0 * x[..., 0]},
    ),
    "a last step in a box": (
        "allowed designs",
        {"allowed": lambda on: lambda seen, x: (seen.mask.sum(1, keepdim=True) < 39) | (x[..., 0] > 0.3 * on)},
    ),
    "a cost in a corner": ("costs", {"cost": lambda on: lambda x: 1 + 0.1 * on * in_the_corner(x)}),
    "a cost beside a huge one": (
        "costs",
        POOL | {"cost": lambda on: lambda x: 1 + on * (x[..., 0] == 1) + 1e5 * (x[..., 0] == 6)},
    ),
    "harm in a corner": ("harm", {"harm": lambda on: lambda theta, x: theta["a"].abs() * (1 + on * in_the_corner(x))}),
    "harm in a tail": ("harm", {"harm": lambda on: lambda theta, x: x[..., 0] * (1 + on * (theta["b"] < -3.5))}),
    "a rare loss": ("payoffs", {"utility": lambda on: lambda act, t: act * (t["a"] - on * (t["b"] > 5))}),
    "a joint corner": (
        "payoffs",
        {"utility": lambda on: lambda act, t: act * (t["a"] - on * ((t["a"] > 2.5) & (t["b"] < -2.5)))},
    ),
    "a decision that is never best": (
        "payoffs",
        {"decisions": [0.0, 1.0, 2.0], "utility": lambda on: lambda act, t: act * t["a"] - (act == 2) * (50 + on)},
    ),
    "a payoff beside a common benefit": (
        "payoffs",
        {"utility": lambda on: lambda act, t: 1.7e8 + act * (1000 * t["a"] - 20 * on)},
    ),
    "a likelihood in a corner": (
        "results",
        {"likelihood": lambda on: lambda t, x: Normal(t["a"] + on * in_the_corner(x), 1.0)},
    ),
    "a chance in a corner": (
        "likelihood",
        {"likelihood": lambda on: lambda t, x: Bernoulli(logits=t["a"].clamp(-1, 1) - 0.2 * on * in_the_corner(x))},
    ),
    "a likelihood in a tail": (
        "results",
        {"likelihood": lambda on: lambda t, x: Normal(t["a"].clamp_max(9 - 5.5 * on) * x[..., 0], 1.0)},
    ),
    "a simulator in a tail": (
        "results",
        {"likelihood": None, "simulate": lambda on: lambda t, x, rng: t["a"].clamp_max(9 - 6 * on) + x[..., 0]},
    ),
    "a rare state": (
        "prior",
        {"prior": lambda on: {"a": Categorical(torch.tensor([0.5, 0.5, 1e-6 * (1 + on)])), "b": Bernoulli(0.5)}},
    ),
    "a small parameter": ("prior", {"prior": lambda on: {"a": Normal(0.0, 1.0), "b": Normal(1e-5 * on, 1e-4)}}),
    "one cell of a table": ("prior", {"prior": table}),
}


@pytest.mark.parametrize("name", RARE_EDITS)
def test_an_edit_in_a_rare_place_is_noticed(name):
    part, edits = RARE_EDITS[name]
    stored = fingerprint(model(0, **edits))
    assert changed(stored, model(0, **edits)) is None and changed(stored, model(1, **edits)) == part


def test_an_edit_to_a_late_step_or_a_shared_fee_is_noticed():
    class Tiring(Trial):
        def observe(self, state, truth, action):
            return super().observe(state, truth, action.where(state.steps_left > 2, 0))

    assert changed(fingerprint(Trial()), Tiring()) == "results"

    tests = make_task("Workup-v0").names
    first, second = tests[-2:]
    shared = make_task("Workup-v0", costs={first: 1, second: 1}, fees=[(2, [first, second])])
    apart = make_task("Workup-v0", costs={first: 1, second: 3}, fees=[(2, [first])])
    assert changed(fingerprint(shared), apart) == "costs"


def test_a_fingerprint_of_an_earlier_release_is_compared_in_what_it_holds():
    edits = RARE_EDITS["a rare loss"][1]
    earlier = {name: part for name, part in fingerprint(model(0, **edits)).items() if name != "details"}
    assert changed(earlier, model(1, **edits)) is None and changed(earlier, model(0, horizon=3)) == "horizon"


def test_a_task_is_known_by_its_stand_in():
    fitted = assay(centre=0.01)
    fitted.stand_in = assay
    assert changed(fingerprint(assay()), fitted) is None


def test_another_process_with_other_instructions_and_threads_agrees():
    ids = ["CES-v0", "Dosing-v0", "Screening-v0", "Workup-v0"]
    script = (
        "import json, bed_envs; from bed_envs.core.fingerprint import fingerprint;"
        f"print(json.dumps([fingerprint(bed_envs.make_task(each)) for each in {ids}]))"
    )
    other = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2", "OMP_NUM_THREADS": "3"}
    printed = subprocess.run([sys.executable, "-c", script], env=os.environ | other, capture_output=True, check=True)
    for env_id, stored in zip(ids, json.loads(printed.stdout), strict=True):
        assert changed(stored, make_task(env_id)) is None
