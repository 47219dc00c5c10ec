"""A live study and models that 0.3.0 stored on a table of draws, which it enumerated and we now learn a prior from."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest

from bed_agents import TNDP, Live
from bed_envs import BedError, make_task
from bed_envs.core.fingerprint import changed
from tests.release.record_tables_0_3 import ENV_ID, FOLDER, RESULTS, RUNS, answers


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "files"))


def test_a_live_study_is_replayed_under_the_learned_prior_and_says_so():
    with pytest.warns(UserWarning, match="learned"):
        posterior = Live.load("live.json").posterior()
    x, y = np.array([[1, design] for design, _ in RESULTS]), np.array([result for _, result in RESULTS])
    covariance = np.linalg.inv(np.eye(2) + 100 * x.T @ x)
    assert list(posterior.index) == ["level", "slope"]
    assert posterior["mean"].tolist() == pytest.approx(100 * covariance @ x.T @ y, abs=0.012)
    assert posterior["sd"].tolist() == pytest.approx(np.diag(covariance) ** 0.5, rel=0.1)


@pytest.mark.parametrize("name", RUNS)
def test_a_model_acts_and_predicts_as_it_did(name):
    assert answers(name) == pytest.approx(json.loads((FOLDER / "record.json").read_text())[name], rel=1e-3)


def test_a_head_that_predicts_rows_trains_on_only_with_the_table_enumerated():
    with pytest.raises(BedError, match="enumerate_prior=True"):
        TNDP.load("parameters/checkpoint.zip", env=gym.make(ENV_ID, utility="information")).learn(8)


@pytest.mark.parametrize("enumerate_prior", [None, True])
def test_the_stored_fingerprint_knows_the_table_however_it_is_read(enumerate_prior):
    stored = json.loads((FOLDER / "live.json").read_text())["fingerprint"]
    assert changed(stored, make_task(ENV_ID, enumerate_prior=enumerate_prior)) is None
