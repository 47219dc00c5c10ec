"""A study gives the same numbers however it is run, and loses no cell to another's failure."""

import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import pandas as pd
import psutil
import pytest
from distributed import LocalCluster

from bed_agents import TNDP, make_agent
from bed_envs import BedError
from bed_eval import compare
from bed_train import run_study
from bed_train.study.cells import on_a_free_gpu
from bed_train.study.cli import main
from bed_train.study.identity import Inputs
from bed_train.study.learners import Training
from bed_train.study.report import latex
from bed_train.study.running import _pool

STUDY = """
envs = ["tiny"]
agents = ["far", "mine", "random"]
seeds = [0, 1]
episodes = 30
validation_episodes = 4

[env.tiny]
id = "DecisionAL-v0"
env_kwargs = { n_candidates = 8, horizon = 2, n_initial = 2 }

[train.far]
steps = 40
batch_size = 4
set = { layers = 1 }

[train.mine]
function = "learner:train"
"""
LEARNER = """
import os, pathlib, time
import numpy as np

class Fixed:
    batched = True
    def __init__(self, row): self.row = row
    def predict(self, obs): return (self.row + obs["steps_left"][:, 0]).astype(int), None

def train(env, seed, fault=None):
    trap = pathlib.Path("trap")
    if fault == "raise":
        raise RuntimeError("=no | luck")
    if fault == "crash" or (seed == 1 and trap.exists()):
        order = trap.read_text() if trap.exists() else ""
        trap.unlink(missing_ok=True)
        time.sleep(600 * (order == "hang"))
        os._exit(9)
    return Fixed(np.random.randint(5))
"""


def grid(**changes):
    return {"envs": ["Diagnosis-v0"], "agents": ["random"], "episodes": 4, "validation_episodes": 0} | changes


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "learner", raising=False)
    if "report" not in request.node.name:
        monkeypatch.setattr("bed_train.study.results.write_figures", lambda *_: None)
    Path("study.toml").write_text(STUDY)
    Path("learner.py").write_text(LEARNER)


def test_a_cell_is_bed_train_and_then_compare_and_its_report_is_written():
    results = run_study("study.toml", "out", workers=0)
    env = gym.make("DecisionAL-v0", n_candidates=8, horizon=2, n_initial=2)
    by_hand = compare(env, {"far": TNDP("TNDPPolicy", env, seed=1, batch_size=4, layers=1).learn(40)}, 30)
    assert (results.comparison("tiny", 1).record("far").rows == by_hand.record("far").rows).all()
    scores = pd.read_csv("out/scores.csv")
    assert list(scores) == ["env", "agent", "seed", "score"] and len(scores) == 6
    assert scores.score[1] == pytest.approx(by_hand.curve("far").mean[-1])
    assert results.summary["mean"][0] == pytest.approx(scores.score[:2].mean())
    assert results.learning.groupby("seed").steps.agg(["min", "max"]).to_numpy().tolist() == [[0, 40]] * 2
    assert {path.stem for path in Path("out").glob("*.p[nd][gf]")} == {"scores", "episodes", "learning"}
    assert "\\toprule" in Path("out/tables.tex").read_text() and Path("out/report.md").read_text() == str(results)


def test_a_killed_study_and_a_killed_dask_worker_change_no_number():
    unbroken = run_study("study.toml", "unbroken", workers=0)
    Path("trap").write_text("hang")
    program = "from bed_train.study.cli import main; main(['study.toml', '--out', 'killed', '--workers', '1'])"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        while Path("trap").exists() or len(list(Path("killed").rglob("result-*"))) < 3:
            assert process.poll() is None
            time.sleep(0.1)
        workers = psutil.Process(process.pid).children()
        process.kill()
    psutil.wait_procs(workers, 10, lambda _: None)
    resumed = run_study("study.toml", "killed", workers=0, progress=(lines := []).append)
    assert lines[0].startswith("3 of 5")
    Path("trap").write_text("die")
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 2}
    with LocalCluster(**options) as cluster:
        on_dask = run_study("study.toml", "dask", dask=cluster.scheduler_address)
    assert not Path("trap").exists()
    for other in (resumed, on_dask):
        assert not other.failures and other.scores.equals(unbroken.scores) and other.learning.equals(unbroken.learning)


def test_failures_are_reported_and_the_rest_is_kept():
    tables = {"mine": {"function": "learner:train", "fault": ["raise", "none", "crash"]}, "far": {"gama": 0}}
    results = run_study(grid(agents=["mine", "far", "ei"], train=tables), "out", workers=1)
    assert list(results.scores.agent) == ["mine:fault=none"]
    reasons = {place.agent: reason for place, reason in results.failures.items()}
    assert "died" in reasons["mine:fault=crash"] and "'gamma'" in reasons["far"] and "can't run" in reasons["ei"]
    assert "no \\| luck" in str(results) and len(pd.read_csv("out/failures.csv")) == 4


def test_only_what_changed_runs_again():
    def cells_run(**changes):
        study = grid(agents=["mine", "random"], train={"mine": {"function": "learner:train"}}) | changes
        sys.modules.pop("learner", None)
        run_study(study, "out", workers=0, progress=(lines := []).append)
        return len(lines) - 1

    assert [cells_run(), cells_run(), cells_run(seeds=[0, 7]), cells_run(episodes=5)] == [2, 0, 1, 2]
    Path("learner.py").write_text(LEARNER.replace("randint(5)", "randint(2 + 2)"))
    assert cells_run() == 1
    for path in Path("out").rglob("result-*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert cells_run() == 2


def test_a_cell_is_trained_again_when_its_model_behaves_otherwise():
    Path("noisy.py").write_text(
        "import pathlib\nfrom torch.distributions import Normal\nfrom bed_envs import ModelTask, register_task\n"
        "def make():\n    noise = float(pathlib.Path('noise').read_text())\n"
        "    return ModelTask(Normal(0.0, 1.0), lambda t, x: Normal(t * x[..., 0], noise), bounds=[(0, 1)],"
        " estimate=lambda t: t, horizon=1, n_particles=32)\nregister_task('Noisy-v0', make)\n"
    )
    study = grid(envs=["noisy:Noisy-v0"], agents=["mine", "random"])
    study["train"] = {"mine": {"function": lambda env, seed: make_agent("random", env)}}
    finished = []
    for noise in ("0.1", "0.1000001", "0.2", "0.1"):
        Path("noise").write_text(noise)
        run_study(study, "out", workers=0, progress=(lines := []).append)
        finished.append(lines[0][0])
    assert finished == ["0", "2", "0", "2"]
    del gym.registry["Noisy-v0"], sys.modules["noisy"]


def test_a_script_counts_by_the_code_that_its_function_uses():
    def digest(source):
        Path(name := f"script{len(list(Path().iterdir()))}.py").write_text(source)
        function = runpy.run_path(name, run_name="__main__")["train"]
        return Inputs.of(function, options={}).digest()

    script = (
        "RATE = 1\nclass Net:\n    def rate(self):\n        return RATE\ndef train(env):\n    return Net()\nshown = 1\n"
    )
    assert digest(script) == digest("\n" + script.replace("shown = 1", "shown = 2"))
    assert digest(script) != digest(script.replace("RATE = 1", "RATE = 2")) != digest(script.replace("n RATE", "n 2"))


def test_cancelled_cells_and_a_closed_executor_leave_a_report():
    class Closing(Executor):
        calls = 0

        def submit(self, work, *arguments):
            future, self.calls = Future(), self.calls + 1
            if self.calls == 1:
                future.set_result(work(*arguments))
            elif self.calls == 2:
                future.cancel(), future.set_running_or_notify_cancel()
            else:
                raise RuntimeError("closed")
            return future

    results = run_study(grid(agents=["random", "edug", "eig"]), "out", executor=Closing())
    assert list(results.scores.agent) == ["random"] and len(pd.read_csv("out/failures.csv")) == 2


def test_workers_take_the_gpus_in_turn(monkeypatch):
    taken = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.device", lambda index: nullcontext(taken.append(index)))
    with on_a_free_gpu(Path("gpus")):
        with on_a_free_gpu(Path("gpus")), on_a_free_gpu(Path("gpus")):
            pass
        with on_a_free_gpu(Path("gpus")):
            pass
    assert taken == [0, 1, 0, 1]


def test_names_stay_text_in_latex():
    text = latex([pd.DataFrame({"a<b": ["[pilot] 5%", "*x_1 --y|\\"]})])
    assert r"a\textless{}b" in text and "\n{}[pilot] 5\\%" in text
    assert "\n" + r"{}*x\_1 -{}-y\textbar{}\textbackslash{}" in text


def test_a_stock_algorithm_a_price_and_stored_weights():
    ppo = {"algorithm": "PPO", "steps": 40, "n_envs": 2, "n_steps": 4, "batch_size": 8, "n_epochs": 1}
    study = grid(agents=["ppo"], train={"ppo": ppo}, env={"Diagnosis-v0": {"env_kwargs": {"price": 0.01}}})
    results = run_study(study | {"validation_episodes": 2}, "a", workers=0)
    assert list(results.learning.steps) == [0, 8, 16, 24, 32, 40]
    played = results.comparison("Diagnosis-v0", 0)
    net = played.values("ppo", "utility") - 0.01 * played.values("ppo", "spent")
    assert results.scores.score[0] == pytest.approx(net[:, -1].mean())
    study, stored = grid(agents=["far"], train={"far": {}}, episodes=100), {("Diagnosis-v0", "far", 0): "tndp"}
    assert run_study(study, "b", workers=0, stored=stored).scores.score[0] > 0.8


@pytest.mark.parametrize(("policy", "scales_observations"), [("MultiInputPolicy", True), ("TNDPPolicy", False)])
def test_normalize_scales_rewards_but_not_what_tndps_network_sees(policy, scales_observations):
    options = {"algorithm": "PPO", "policy": policy, "steps": 8, "n_steps": 8, "batch_size": 8, "normalize": True}
    training = Training.of("Trial-v0", {}, options, seed=0, validation_episodes=0, device="cpu", threads=1)
    scaling = training.run(Path("run"))[0].get_vec_normalize_env()
    assert scaling.ret_rms.count > 7 and scaling.norm_obs == scales_observations


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3\n" + STUDY, "seed: Extra"),
        (STUDY.replace("[0, 1]", "[0, 0]"), "twice"),
        (STUDY.replace("DecisionAL", "Decision"), "Unknown environment"),
        (STUDY.replace("= 30", "= "), "not TOML"),
        (STUDY.replace("= 40", f"= {list(range(1, 400))}\nwidth = {list(range(400))}"), "above the limit"),
        (STUDY, "not empty"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_input_is_named(text, message, capsys):
    Path("study.toml").write_text(text)
    assert main(["study.toml", "--out", "."]) == 2 and message in capsys.readouterr().err


def test_a_study_with_no_cell_that_can_run_is_refused():
    with pytest.raises(BedError, match="Unknown agent 'rnadom'"):
        run_study(grid(agents=["rnadom"]), "out")


def test_a_worker_that_a_large_cell_has_grown_is_renewed_in_silence(recwarn):
    def hold(n_megabytes):
        sys.held = b"x" * (n_megabytes * 2**20)
        time.sleep(1.1 * bool(n_megabytes))  # the pool looks at a worker's memory once a second
        return os.getpid()

    with _pool(1, 1) as pool:
        first, grown, renewed = pool.map(hold, [0, 400, 0])
    assert first == grown != renewed and not recwarn.list
