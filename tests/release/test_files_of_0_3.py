"""Files written by release 0.3.0, frozen in fixtures/release-0.3.0. Later releases open them whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bed_agents import TNDP, Live
from bed_eval import Scenarios
from bed_train import run_study
from tests.release.record import STUDY, episodes
from tests.release.record_0_3 import FOLDER, RUNS, SCENARIOS

RECORD = json.loads((FOLDER / "record.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "files"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_acts_and_predicts_as_it_did(name):
    agent, before = TNDP.load(f"runs/{name}", device="cpu"), RECORD["played"][name]
    for now, then in zip(episodes(agent, *RUNS[name], before), before, strict=True):
        for part in then:
            np.testing.assert_allclose(now[part], then[part], rtol=2e-3, atol=2e-3, err_msg=part)
    checkpoint = TNDP.load(f"runs/{name}/checkpoint.zip", device="cpu")
    assert (checkpoint.policy.parameters_to_vector() == agent.policy.parameters_to_vector()).all()
    assert 0 < TNDP.load(f"runs/{name}/best").num_timesteps <= agent.num_timesteps
    assert agent.card["against_edug"]["episodes"] == 2


def test_a_live_study_has_its_posterior():
    assert Live.load("live.json").posterior()["mean"].tolist() == pytest.approx([3 / 4, 1 / 3], abs=1e-3)


def test_scenarios_open_with_their_truths():
    scenarios = Scenarios.load("scenarios")
    record = scenarios["works"].record("kg-star")
    assert list(scenarios) == list(SCENARIOS) and record.truth["rates"][0] == pytest.approx(SCENARIOS["works"])
    assert scenarios.decisions("kg-star").loc["works", 1] == pytest.approx(record.decisions.mean())
    assert scenarios.frame()["mean"].tolist() == pytest.approx(pd.read_csv("scenarios/characteristics.csv")["mean"])


def test_a_study_keeps_its_trained_cells():
    scores = run_study(STUDY, "study", workers=0).scores
    trained = pd.DataFrame(RECORD["study"]).query("agent == 'far'")
    np.testing.assert_allclose(scores.query("agent == 'far'").score, trained.score)
    assert len(list(Path("study").glob("cells/*/far-*/seed-*"))) == 2
