import json
import runpy

import pytest
import torch

from bed_agents import make_agent
from bed_envs import make_task
from bed_eval import exact_value
from bed_train.cli import main
from bed_train.yardstick import against_edug, in_words

CPU = torch.device("cpu")


@pytest.mark.parametrize(("name", "verdict"), [("bellman", "is ahead"), ("fixed-size:size=30", "BEHIND")])
def test_the_interval_covers_the_exact_difference(name, verdict):
    task = make_task("Trial-v0", price=0.002 if name == "bellman" else 0.01)
    entry = against_edug(make_agent(name, task), task, 2500, 0, CPU)
    assert entry["episodes"] == 2500 and verdict in in_words(entry)
    assert entry["low"] < exact_value(task, name) - exact_value(task, "edug") < entry["high"]


def test_the_rule_is_level_with_itself_and_spare_time_buys_problems():
    task = make_task("Diagnosis-v0")
    entry = against_edug(make_agent("edug", task), task, 250, 600, CPU)
    assert (entry["episodes"], entry["difference"]) == (4000, 0) and "apart" in in_words(entry)


def test_the_command_prints_the_difference_and_the_card_keeps_it(tmp_path, capsys):
    assert main(["Diagnosis-v0", "--steps", "60", "--validation-episodes", "50", "--out", str(tmp_path)]) == 0
    entry = json.loads((tmp_path / "model.json").read_text())["against_edug"]
    assert entry["episodes"] == 50 and entry["difference"] == pytest.approx(entry["tndp"] - entry["edug"])
    assert in_words(entry) in capsys.readouterr().out


def test_where_the_rule_cannot_run_the_reason_is_kept(root):
    runpy.run_path(str(root / "examples/epidemic.py"))
    task = make_task("Epidemic-v0")
    entry = against_edug(make_agent("random", task), task, 4, 0, CPU)
    assert list(entry) == ["skipped"] and in_words(entry).startswith("Not compared with edug")
