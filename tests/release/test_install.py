"""The wheel and a git URL, installed outside the checkout and without extras. Dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys

import pytest

OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
COMMANDS = [
    "bed-train DecisionALPriced-v0 --steps 40 --set batch_size=2 --validation-episodes 2 --out run",
    "bed-eval DecisionALPriced-v0 --agents edug run tndp --episodes 3 --out comparison",
]
USE = """
import json, sys
sys.modules.update(rdkit=None, pfns=None, sb3_contrib=None, dask=None, distributed=None)
import bed_agents, bed_envs, bed_eval, bed_train
from importlib.metadata import distribution

assert all(sys.argv[1] in package.__file__ for package in (bed_agents, bed_envs, bed_eval, bed_train))
main = {entry.name: entry.load() for entry in distribution("bed-envs").entry_points}
for command in main.values():
    try:
        command(["--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert not {"torch", "matplotlib", "stable_baselines3", "pandas"} & set(sys.modules)

for program, *arguments in json.loads(sys.argv[2]):
    assert main[program](arguments) == 0
assert main["bed-study"](["--suite", "planning-v1", "--agent", "random", "--out", "suite", "--workers", "0"]) == 0
assert "scaled" in open("suite/scores.csv").readline()

live = bed_agents.Live("Trial-v0", agent="tndp")
live.tell(live.ask(), 1)
assert live.decide().expected_utility > 0.66
open("log.csv", "w").write("arm,success\\n0,1\\n1,0\\n")
assert main["bed-suggest"](["log.csv", "--task", "Trial-v0", "--report", "live.html"]) == 0

assert main["bed-suggest"](["planned.csv", "--outcome", "yield", "--report", "report.html"]) == 0
json.dump([{"type": "mol", "smiles": "C"}], open("routes.json", "w"))
assert main["bed-eval"](["TopKRoutes-v0", "--agents", "ei", "--env-kwargs", "data=routes.json"]) == 2
open("pfn.pt", "w").write("cpfns.train\\nMainConfig\\n.")  # a pickle that names a class of the missing extra
assert main["bed-eval"](["TopK-v0", "--agents", "pfns4bo:path=pfn.pt"]) == 2
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def install(what, site):
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "-t", site, what)
    return site


def files_of(site):
    paths = (path for path in site.glob("bed_*/**/*") if "dist-info" not in str(path) and path.suffix != ".pyc")
    return {path.relative_to(site): path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def source(root, tmp_path_factory):
    """A repository of what a build reads."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("bed_envs", "agents", "eval", "train"):
        shutil.copytree(root / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=0"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *arguments)
    return folder


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    (wheel,) = source.glob("dist/*.whl")
    assert wheel.stat().st_size < 15e6
    return install(wheel, tmp_path_factory.mktemp("site"))


def test_the_wheel_trains_and_runs_a_suite_and_a_live_study(root, site, tmp_path):
    shutil.copy(root / "examples/planned.csv", tmp_path)
    alone = os.environ | {"PYTHONPATH": str(site)}
    done = run(
        sys.executable, "-c", USE, site, json.dumps([line.split() for line in COMMANDS]), cwd=tmp_path, env=alone
    )
    assert 'pip install ".[routes]"' in done.stderr and 'pip install ".[pfn]"' in done.stderr


def test_a_git_url_installs_the_same_files(source, site, tmp_path):
    assert files_of(install(f"git+{source.as_uri()}", tmp_path)) == files_of(site) != {}
