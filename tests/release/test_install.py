"""The built wheel, outside the checkout and without the extras. Dependencies come from this environment."""

import os
import shutil
import subprocess
import sys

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

assert main["bed-train"](["DecisionAL-v0", "--steps", "40", "--out", "run", "--validation-episodes", "0"]) == 0
assert main["bed-eval"](["DecisionAL-v0", "--agents", "tndp", "run", "--episodes", "2"]) == 0
assert main["bed-eval"](["Trial-v0", "--agents", "tndp-myopic", "tndp", "bellman", "--episodes", "9", "--exact"]) == 0
assert main["bed-suggest"](["planned.csv", "--outcome", "yield", "--report", "report.html"]) == 0
assert main["bed-suggest"](["planned.csv", "--outcome", "yield", "--agent", "tndp"]) == 0
json.dump([{"type": "mol", "smiles": "C"}], open("routes.json", "w"))
assert main["bed-eval"](["TopKRoutes-v0", "--agents", "ei", "--env-kwargs", "data=routes.json"]) == 2
open("pfn.pt", "w").write("cpfns.train\\nMainConfig\\n.")  # a pickle that names a class of the missing extra
assert main["bed-eval"](["TopK-v0", "--agents", "pfns4bo:path=pfn.pt"]) == 2
"""


def test_the_wheel_works_alone(root, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("bed_envs", "agents", "eval", "train"):
        shutil.copytree(root / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, source)
    shutil.copy(root / "examples/planned.csv", tmp_path)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    wheel = next(source.glob("dist/*.whl"))
    assert wheel.stat().st_size < 15e6
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel],
        check=True,
        capture_output=True,
    )
    done = subprocess.run(
        [sys.executable, "-c", USE, site],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert 'pip install ".[routes]"' in done.stderr and 'pip install ".[pfn]"' in done.stderr
