"""Batches, pending designs and covariates in a live study, and in its log."""

import json
import runpy
import shutil

import gymnasium as gym
import pandas as pd
import pytest
from torch.distributions import Bernoulli

from bed_agents import Live
from bed_agents.experiment.cli import main
from bed_envs import BedError
from tests.marker import marker_task, posterior


def snapshot(live):
    return live.pending, live.pending_covariates, live.frame().to_dict(), live.decide().spent


def test_results_come_in_any_order_or_never_and_pending_designs_use_the_budget():
    live, plain = Live("Trial-v0", "edug", budget=7), Live("Trial-v0", budget=7)
    assert live.ask() is not None and live.propose(4) and not live.pending
    assert live.ask(2) == [0, 1]
    for arm in (1, 0, 0):
        live.add_pending(arm)
    assert live.pending == [0, 1, 1, 0, 0] and live.decide().spent == 5
    before = snapshot(live)
    with pytest.raises(BedError, match=r"batch of 3.*2 or fewer"):
        live.ask(3)
    with pytest.raises(BedError, match="outside the task"):
        live.tell(2, 1)
    with pytest.raises(BedError, match="impossible"):
        live.tell(0, 7)
    assert snapshot(live) == before
    for arm, result in (1, 1), (0, 0), (1, 0), (1, 1):  # the last was never asked for
        assert live.tell(arm, result) == plain.tell(arm, result)
    live.withdraw(0)
    assert live.pending == [0] and live.decide().spent == 5 and live.posterior().equals(plain.posterior())
    with pytest.raises(BedError, match="not pending"):
        live.withdraw(1)
    live.correct(1, None)
    assert live.pending == [0, 0]


def test_a_study_that_is_over_or_not_worth_a_batch_gets_none():
    live = Live("Trial-v0", horizon=4)
    for arm in live.ask(4):
        assert live.ask() is None
        live.tell(arm, arm)
    assert live.ask(2) == [] == Live("Trial-v0", price=0.05).ask(5) and not live.pending


@pytest.mark.parametrize("agent", ["random", "edug", "bellman"])
def test_a_test_that_is_pending_or_skipped_is_not_asked_for_again(agent):
    live = Live("Diagnosis-v0", agent)
    first, second = live.ask(2)
    with pytest.raises(BedError, match="can't be run again"):
        live.add_pending(first)
    live.skip(first)
    assert live.pending == [second] and len({first, second, *live.ask(2)}) == 4


def test_copies_agree_on_what_is_pending(tmp_path):
    path, live = tmp_path / "trial.json", Live("Trial-v0")
    for arm in (1, 1, 1, 0):
        live.add_pending(arm)
    live.save(path)
    north, south = Live.load(path), Live.load(path)
    assert north.pending == [1, 1, 1, 0] and north.propose(2) == live.propose(2)
    north.tell(1, 1)
    south.tell(1, 1)
    south.withdraw(0)
    north.save(path)
    south.save(path)
    assert south.pending == Live.load(path).pending == [1] and len(south.frame()) == 2
    assert json.loads(path.read_text())["version"] == 3
    live.save(other := tmp_path / "other.json")
    with pytest.raises(BedError, match="would be lost"):
        Live("Trial-v0").save(other)


@pytest.mark.parametrize("agent", ["random", "edug"])
def test_a_box_gets_only_points_that_the_budget_covers(marker_id, agent):
    live = Live(marker_id, agent, box=True, cost=lambda design: 1 + 9 * design[..., 0], budget=5, n_particles=64)
    doses = live.ask(3, covariates=[0.1, 0.2, 0.3])
    assert len(doses) == 3 and sum(1 + 9 * dose for dose in doses) <= 5.0001
    for dose, marker in zip(doses[::-1], (0.3, 0.2, 0.1), strict=True):
        live.tell(round(dose, 4), 0.0, covariates=marker)
    assert not live.pending
    live = Live(marker_id, agent, box=True, cost=lambda design: 1 + 9 * design[..., 0], budget=1.2, n_particles=64)
    assert 1 + 9 * live.ask(covariates=0.0) <= 1.2001


def test_each_result_goes_with_its_subject_through_a_save(marker_id, tmp_path):
    live = Live(marker_id, "edug", n_particles=2000)
    assert (live.ask(covariates=0.9), live.ask(covariates={"marker": 0.1, "name": "Ann"})) == (0, 1)
    assert live.ask(3, covariates=pd.DataFrame({"id": list("abc"), "marker": [0.9, 0.1, 0.8]})) == [0, 1, 0]
    before = snapshot(live)
    for mistake, cause in (
        (lambda: live.ask(), "covariates are missing"),
        (lambda: live.tell(0, 1.0), "covariates are missing"),
        (lambda: live.tell(0, 1.0, covariates=float("nan")), "finite"),
        (lambda: live.tell(0, 1.0, covariates={"age": 3}), "'marker' is missing"),
        (lambda: live.ask(2, covariates=0.5), "2 subjects"),
        (lambda: live.ask(2, covariates=[0.5, None]), "Subject 1"),
        (lambda: live.withdraw(0), "several subjects"),
        (lambda: Live("Trial-v0").tell(0, 1, covariates=0.5), "no covariates"),
    ):
        with pytest.raises(BedError, match=cause):
            mistake()
    assert snapshot(live) == before
    live.tell(0, 1.5, covariates=0.8)
    live.tell(1, -1.0, covariates=0.2)
    live.correct(1, -1.0, covariates=0.1)
    live.save(tmp_path / "study.json")
    live = Live.load(tmp_path / "study.json")
    assert (live.pending, live.pending_covariates, list(live.frame()["covariates"])) == ([0], [0.9], [0.8, 0.1])
    assert live.decide().decision == pytest.approx(posterior([(0, 0.8), (1, 0.1)], [1.5, -1.0])[0], abs=0.06)


def test_a_subject_who_cannot_be_in_the_study_is_refused():
    live = Live(marker_task(covariates=Bernoulli(0.5), allowed=lambda _, d: d[..., 1] > 0, n_particles=16), "random")
    with pytest.raises(BedError, match="no design for the covariates 0"):
        live.ask(covariates=0)
    with pytest.raises(BedError, match="not a value"):
        live.ask(covariates=2)
    assert live.ask(covariates="yes") in (0, 1)


def test_a_covariate_that_looks_like_a_slip_is_named(recwarn):
    live = Live(marker_task(n_particles=16), "random")
    live.tell(0, 1.0, covariates=1.5)
    assert not recwarn
    with pytest.warns(UserWarning, match="44 is far from the model's subjects"):
        live.tell(0, 1.0, covariates=44)
    assert list(live.frame()["covariates"]) == [1.5, 44]


def test_told_an_episode_with_a_delay_a_study_gives_its_designs(marker_id):
    env = gym.make(marker_id, delay=2, n_particles=64)
    live, seen, done = Live(env, "edug"), env.reset(seed=0)[0], False
    while not done:
        (dose,) = live.ask(1, covariates=seen["covariates"])
        assert dose == live._agent.agent.predict(seen)[0]
        seen, _, done, _, info = env.step(dose)
        for row in range(len(live.frame()), seen["history_mask"].sum()):
            live.tell(seen["history_x"][row, 0], seen["history_y"][row], covariates=seen["history_x"][row, 1])
    assert not live.pending and live.decide().decision == pytest.approx(info["decision"].tolist())


def suggest(capsys, path, task, *flags, status=0):
    assert main([str(path), "--task", task, "--json", *map(str, flags)]) == status
    out, err = capsys.readouterr()
    return err if status else json.loads(out)


def test_a_logs_blank_results_are_pending_and_top_adds_a_batch(capsys, tmp_path):
    path, flags = tmp_path / "log.csv", ["--env-kwargs", "budget=7", "--append"]
    path.write_text("arm,success\n1,\n1,1\n1,\n")
    live = Live("Trial-v0", budget=7)
    live.tell(1, 1)
    live.add_pending(1)
    live.add_pending(1)
    answer = suggest(capsys, path, "Trial-v0", *flags, "--top", 3)
    assert [run["arm"] for run in answer["next"]] == live.ask(3) and answer["pending"] == [1, 1]
    assert pd.read_csv(path)["arm"].tolist() == [1, 1, 1, *live.pending[2:]]
    before = path.read_bytes()
    assert "1 or fewer" in suggest(capsys, path, "Trial-v0", *flags, "--top", 2, status=2)
    assert path.read_bytes() == before


def test_a_log_with_covariates_gets_the_designs_of_its_waiting_subjects(capsys, tmp_path, marker_id):
    path, flags = tmp_path / "log.csv", ["--agent", "edug", "--append"]
    assert suggest(capsys, path, marker_id, *flags)["next"] == [] and path.read_text() == "marker,dose,result\n"
    path.write_bytes(b'note;Marker (%);dose;result\r\n"a;b";0,9;;\r\n;0,5;1;0,25\r\n;0,1')
    answer = suggest(capsys, path, marker_id, *flags)
    assert answer["next"] == [{"dose": 0}, {"dose": 1}] and answer["covariates"][1] == {"Marker (%)": 0.1}
    assert path.read_bytes() == b'note;Marker (%);dose;result\r\n"a;b";0,9;0;\r\n;0,5;1;0,25\r\n;0,1;1;'
    for text, cause in (
        ("marker,dose,result\n,1,2.0\n", "column 'marker': the cell is blank"),
        ("marker,dose,result\n,1,\n", "column 'marker': the cell is blank"),
        ("dose,result\n1,2.0\n", "lacks ['marker']"),
        ("marker,dose,result\n0.5,1,unavailable\n", "closes a design for all subjects"),
        ("marker,dose,result\n0.5,1,lost\n", "leave it blank"),
        ("weight,dose,result\n0.5,1,2.0\n", "lacks ['marker']"),
        ("a,b,result\n0.5,1,2.0\n", "--covariates"),
    ):
        path.write_text(text)
        assert cause in suggest(capsys, path, marker_id, *flags, status=2)
    assert suggest(capsys, path, marker_id, "--covariates", "a", "--design", "b")["spent"] == 1


def test_the_example_runs_from_its_spreadsheet(capsys, tmp_path, root):
    example = root / "examples" / "cohort_trial.py"
    runpy.run_path(str(example))
    path = shutil.copy(example.with_suffix(".csv"), tmp_path)
    answer = suggest(capsys, path, "CohortTrial-v0", "--append")
    del gym.registry["CohortTrial-v0"]
    assert len(answer["next"]) == 3 and len(answer["pending"]) == 2 and answer["decision"] == "new if under 60"
    assert pd.read_csv(path)["arm"].notna().all() and len(example.read_text().splitlines()) < 40


def test_a_skip_drops_no_pending_run_and_a_result_that_misses_its_own_warns(marker_id):
    live = Live(marker_id, "random")
    live.add_pending(1, 0.5234)
    with pytest.raises(BedError, match="1 of its runs are pending"):
        live.skip(1)
    with pytest.raises(BedError, match="covariates of 1 subjects"):
        live.ask(1, pd.Series([], dtype=float))
    assert live.pending == [1] and live.frame().empty
    with pytest.warns(UserWarning, match="not pending for the covariates 0.52"):
        live.tell(1, 0.3, 0.52)


def test_rows_that_hold_only_an_id_get_the_next_designs_or_a_note(capsys, tmp_path, marker_id):
    path = tmp_path / "log.csv"
    path.write_text("patient,arm,success\n1,0,1\n2,,\n3,,\n4,,\n")
    first, second = (run["arm"] for run in suggest(capsys, path, "Trial-v0", "--top", "2", "--append")["next"])
    assert path.read_text() == f"patient,arm,success\n1,0,1\n2,{first},\n3,{second},\n4,,\n"
    path.write_text("patient,marker,dose,result\n1,,0,skip\n2,,,\n3,0.5,,\n")
    notes = " ".join(suggest(capsys, path, marker_id, "--agent", "random")["notes"])
    assert "closes its design" in notes and "has no covariates" in notes
