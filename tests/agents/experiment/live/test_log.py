"""`bed-suggest LOG --task ID`, whose only state is the spreadsheet."""

import json

import pandas as pd
import pytest

from bed_agents import Live
from bed_agents.experiment.cli import main


@pytest.fixture
def suggest(capsys):
    def suggest(path, task, *flags, status=0):
        assert main([str(path), "--task", task, *map(str, flags)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return suggest


@pytest.mark.parametrize(
    ("task", "result", "cells"), [("Cohorts-v0", 1, "1"), ("Slope-v0", 2.5, "2.5"), ("Pair-v0", [1, 0], "yes,no")]
)
def test_a_log_is_started_filled_in_and_answers_as_live_does(suggest, tmp_path, task, result, cells):
    path, live = tmp_path / "log.csv", Live(task, "edug")
    for _ in range(3):
        answer = suggest(path, task, "--agent", "edug", "--append", "--json")
        assert list(answer["next"][0].values()) == [live.ask()] and answer["decision"] == live.decide().decision
        assert answer["posterior"] == live.posterior().to_dict("index")
        waiting = path.read_bytes()
        suggest(path, task, "--agent", "edug", "--append")
        assert path.read_bytes() == waiting
        path.write_text(f"{path.read_text().rstrip().rstrip(',')},{cells}\n")
        live.tell(live.ask(), result)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("volts,result\n1.5,3.25\n0.5,1\n", []),
        ("My log;\r\n\r\nResult; Volts ;Notes\r\n3,25;1,5;fine\r\n;2;not yet\r\n1;0,5;\r\n", []),
        ("input\tcurrent\n1.5 V\t3.25\n0.5 V\t1\n", []),
        ("Cohort,Date,input,current,Notes\n1,May 3,1.5,3.25,\n2,May 4,0.5,1,warm\n", []),
        ("day,y,x\n1,3.25,1.5\n2,1,0.5\n", ["--design", "x", "--outcome", "y"]),
    ],
)
def test_a_log_as_people_save_it(suggest, tmp_path, text, flags):
    (path := tmp_path / "log.csv").write_text(text)
    live = Live("Slope-v0", "random")
    live.tell(1.5, 3.25), live.tell(0.5, 1)
    assert suggest(path, "Slope-v0", "--agent", "random", "--json", *flags)["decision"] == live.decide().decision


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mg,result\n10,\n\n10,1\n20,4\n", "Row 2 (line 5) of"),
        ("mg,result\n15,1\n", "outside the task"),
        ("mg,result\n10,none\n", "'none' is not a number"),
        ("mg,result\n,1\n", "the cell is blank"),
        ("10,1\n20,0\n", "lacks ['mg', 'result']"),
        ("site,dose,toxic\n1,10,0\n", "--design"),
    ],
)
def test_a_faulty_log_is_named_and_left_alone(suggest, tmp_path, text, message):
    (path := tmp_path / "log.csv").write_text(text)
    assert message in suggest(path, "Cohorts-v0", "--append", status=2) and path.read_text() == text


def test_a_patient_on_one_sheet_of_a_workbook(suggest, tmp_path):
    cases = pd.DataFrame({"age": range(20, 80), "grade": ["1", "2", "2b"] * 20, "tsh": [0.5, 4.5] * 30})
    cases.assign(ill=["well", "ill"] * 30).to_csv(tmp_path / "cases.csv", index=False)
    options = [
        "--env-kwargs",
        f"data={tmp_path / 'cases.csv'}",
        "outcome=ill",
        "categorical=grade",
        'costs={"age": 0}',
        "--agent",
        "edug",
    ]
    assert "Next: test = age" in suggest(tmp_path / "new.xlsx", "Workup-v0", *options)
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        for sheet, tsh in ("Ann", "4,5"), ("Bob", 0.5), ("Cy", "unavailable"):
            log = pd.DataFrame({"test": ["Age", "grade", "tsh"], "result": [63, 2, tsh]})
            log.to_excel(book, sheet_name=sheet, index=False)
    ann, bob, cy = (
        suggest(book, "Workup-v0", *options, "--json", "--sheet", name)
        for name in ("Ann", "Bob", "Cy")
        for book in [tmp_path / "log.xlsx"]
    )
    assert (ann["decision"], bob["decision"], cy["next"], cy["spent"]) == ("ill", "well", [], 1)


def test_the_report_draws_the_study_and_keeps_names_as_text(suggest, tmp_path):
    items = pd.DataFrame({"item": ["<b>one</b>", "=two", "007"], "a": 1.5, "b": [-1, 0.1, 1]})
    items.to_csv(tmp_path / "items.csv", index=False)
    (log := tmp_path / "log.csv").write_text("item,right\n<b>one</b>,1\n007,0\n")
    flags = "--env-kwargs", f"data={tmp_path / 'items.csv'}", "--report", tmp_path / "study.html"
    assert "Next: item = =two\n" in suggest(log, "Exam-v0", *flags, "--append")
    page = (tmp_path / "study.html").read_text()
    assert page.count("<img") == 2 and "&lt;b&gt;one" in page and "<b>one" not in page
    assert log.read_text().endswith("'=two,\n") and "exists" in suggest(log, "Exam-v0", *flags, status=2)
