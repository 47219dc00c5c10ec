import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from bed_agents import TNDP
from bed_envs import BedError, make_task
from bed_envs.support import files
from bed_envs.tasks.decision_al import DecisionAL
from bed_train import Plan, train
from bed_train.bench.cli import main as bench
from bed_train.cli import main
from bed_train.curve import LearningCurve
from bed_train.supervisor import validate

ARGUMENTS = ["DecisionAL-v0", "--steps", "320", "--env-kwargs", "horizon=2", "n_candidates=8",
             "--set", "batch_size=4", "--threads", "1", "--device", "cpu", "--validation-episodes", "4",
             "--checkpoint-seconds", "0"]  # fmt: skip


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert main([*ARGUMENTS, "--out", str(folder)]) == 0
    return folder


def test_the_folder_records_the_run(unbroken):
    record = json.loads((unbroken / "run.json").read_text())
    assert record["plan"]["seed"] == 0 and record["settings"]["batch_size"] == 4 and record["versions"]["torch"]
    assert "--steps 320" in TNDP.load(unbroken).card["command"] and list(unbroken.glob("tensorboard/events*"))


def test_the_best_validated_weights_are_kept_beside_the_last(tmp_path):
    plan = Plan("Trial-v0", {"horizon": 4}, steps=640, settings={"batch_size": 8, "learning_rate": 0.05})
    train(plan, tmp_path, device="cpu", validation_episodes=50, compare_with_edug=False)
    scores, best = dict(LearningCurve(tmp_path).points()), TNDP.load(tmp_path / "best")
    assert len(set(scores.values())) > 1 and scores[best.num_timesteps] == max(scores.values())
    task = make_task("Trial-v0", horizon=4)
    assert validate(best, task, 50)[:, -1].mean() == pytest.approx(max(scores.values()))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_resumes_to_the_same_weights(number, status, unbroken, tmp_path, capsys):
    process = subprocess.Popen([sys.executable, "-m", "bed_train", *ARGUMENTS, "--out", tmp_path])
    while not (tmp_path / "model.json").exists() or TNDP.load(tmp_path / "checkpoint.zip").num_timesteps < 60:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGSTOP)
    assert main([*ARGUMENTS, "--out", str(tmp_path), "--resume"]) == 2 and "Another run" in capsys.readouterr().err
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    assert process.wait() == status and TNDP.load(tmp_path / "checkpoint.zip").num_timesteps < 320
    assert main(["DecisionAL-v0", "--out", str(tmp_path), "--resume", "--device", "cpu"]) == 0
    assert weights(tmp_path) == weights(unbroken) and not list(tmp_path.glob(".*partial"))


def test_mistakes_leave_the_run_as_it_was(unbroken, tmp_path, capsys):
    before = weights(unbroken)
    (tmp_path / "file").touch()
    for extra, message in [
        (["--out", unbroken], "--resume"),
        (["--out", unbroken, "--resume", "--gamma", "0"], "other settings"),
        (["--out", unbroken, "--resume", "--seed", "3"], "other seed"),
        (["--out", tmp_path / "file/run"], "Can't write"),
        (["--out", tmp_path / "new", "--preset", "fast"], "default, gpu, paper"),
        (["--out", tmp_path / "new", "--env-kwargs", "dim"], "KEY=VALUE"),
        (["--out", tmp_path / "new", "--set", "learning_rate=fast"], "learning_rate: Input should be"),
    ]:
        assert main([*ARGUMENTS, *map(str, extra)]) == 2 and message in capsys.readouterr().err
    assert main([*ARGUMENTS, "--out", str(unbroken), "--resume"]) == 0
    assert weights(unbroken) == before and not (tmp_path / "new").exists()


def test_the_last_good_checkpoint_survives_a_bad_loss_and_a_truncation(tmp_path, monkeypatch, capsys):
    calls, sample = iter(range(99)), DecisionAL.sample_training

    def poisoned(task, size, rng, pool):
        problem = sample(task, size, rng, pool)
        problem.truth.values.mul_(torch.nan if pool and next(calls) >= 3 else 1)
        return problem

    monkeypatch.setattr(DecisionAL, "sample_training", poisoned)
    with pytest.raises(BedError, match="not finite"):
        train(Plan("DecisionAL-v0", steps=9999, settings={"gp_features": True}), tmp_path, checkpoint_seconds=0)
    agent, good = TNDP.load(tmp_path / "checkpoint.zip"), weights(tmp_path)
    assert agent._n_updates == 3 and all(parameter.isfinite().all() for parameter in agent.policy.parameters())
    os.truncate(tmp_path / "checkpoint.zip", 1000)
    assert main(["DecisionAL-v0", "--out", str(tmp_path), "--resume"]) == 2 and "truncated" in capsys.readouterr().err
    assert weights(tmp_path) == good


def test_a_full_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    files.write_atomically(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BedError, match="No space"):
        files.write_atomically(tmp_path / "a", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


# Each rank imports once, and forks a new process for each run.
WORKER = """
import functools, multiprocessing, os, sys
from bed_envs.support.commands import reduce_garbage_collection
reduce_garbage_collection()
import torch, torch._dynamo
from bed_agents.tndp.train import Trainer
from bed_train import Plan, train

rank, losses, update = os.environ["RANK"], [], Trainer.update

def run(folder, stop):
    def watched(self, *arguments):
        if len(losses) == stop and rank == "1":
            os.kill(os.getpid(), 2)
        figures = update(self, *arguments)
        losses.append(figures and float(figures["train/nll"]))
        return figures

    Trainer.update = watched
    try:
        plan = Plan("Trial-v0", {"horizon": 4, "price": 0.02}, steps=1500, settings={"batch_size": 24})
        agent = train(plan, folder, resume=True, device="cpu", validation_episodes=2)
        torch.save((agent.policy.network.state_dict(), losses), f"{folder}-{rank}.pt")
    except KeyboardInterrupt:
        pass

join = torch.distributed.init_process_group
for number, (name, stop) in enumerate([("whole", -1), ("broken", 6), ("broken", -1)]):
    if number:  # torchrun's store serves only one group
        place = {"init_method": f"file://{sys.argv[1]}/store-{number}", "rank": int(rank), "world_size": 2}
        torch.distributed.init_process_group = functools.partial(join, **place)
    process = multiprocessing.get_context("fork").Process(target=run, args=(f"{sys.argv[1]}/{name}", stop))
    process.start()
    process.join()
    assert process.exitcode == 0
"""


def test_two_ranks_see_other_problems_keep_equal_weights_and_resume(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
              "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "worker.py"]  # fmt: skip
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*launch, tmp_path], check=True, env=loopback, timeout=200)
    first, second, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("whole-0", "whole-1", "broken-0"))
    for other in (second, resumed):
        torch.testing.assert_close(other[0], first[0], atol=0, rtol=0)
    assert not set(first[1]) & set(second[1]) and resumed[1] == first[1][7:]
    assert len(list(tmp_path.glob("whole/tensorboard/*"))) == 1


def test_the_benchmark_reports_every_part(tmp_path):
    parts = ["updates", "learning", "envs", "designs"]
    assert bench(["--quick", "--threads", "1", "--device", "cpu", "--only", *parts, "--out", f"{tmp_path}/b.json"]) == 0
    report = json.loads((tmp_path / "b.json").read_text())
    assert "torch" in report["hardware"] and len(report["figures"]) == 5
    assert report["ran_on"] == dict.fromkeys(report["figures"], "cpu")
    assert report["figures"]["Training, preset default"]["gflops"] > 0
