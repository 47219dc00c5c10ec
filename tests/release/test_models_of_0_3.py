"""Files of release 0.3.0, whose models ran in float32 then and need float64 now."""

import json

import gymnasium as gym
import pytest

from bed_agents import TNDP, Live
from bed_envs import register_task
from bed_envs.core.fingerprint import changed
from tests.release.record_models_0_3 import FOLDER, STUDIES


@pytest.fixture(autouse=True)
def registered():
    ids = {f"Old-{model.__name__}-v0": model for model in STUDIES}
    for env_id, model in ids.items():
        register_task(env_id, model)
    yield
    for env_id in ids:
        del gym.registry[env_id]


@pytest.mark.parametrize("model", STUDIES)
def test_a_study_opens_and_an_edit_to_its_model_is_still_noticed(model):
    path = FOLDER / f"{model.__name__}.json"
    assert Live.load(path).frame()[["design", "result"]].to_numpy(object).tolist() == [list(STUDIES[model])]
    assert changed(json.loads(path.read_text())["fingerprint"], model(slope=3.0)) is not None


def test_a_head_still_predicts_a_narrow_prior_where_it_lies():
    env = gym.make("Old-narrow-v0")
    task, state = env.unwrapped.task, Live(env, "random").state
    for head in (TNDP.load(FOLDER / "narrow", env).predictor, TNDP.load(FOLDER / "narrow").predictor.adopt(task)):
        assert (task.model.prior.values(head.draws(state).points)["mass"] - 1e6).abs().max() < 8
