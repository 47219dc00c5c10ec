"""Every example, and every code block of the README and the docs, runs. Budgets are cut down."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import gymnasium as gym
import pytest
import yaml
from stable_baselines3 import PPO

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
EXAMPLES = {
    "stock_ppo": (640, "Paired difference"),
    "maskable_ppo": (1000, "gamma 0.99: right with"),
    "dqn": (400, "Paired difference"),
    "cleanrl_ppo": (640, "Paired difference"),
    "set_ppo": (1, "set PPO"),
    "record_minari": (3, "3 episodes"),
    "vector_loop": (8, "update 7"),
    "own_head": (100, "The myopic rule has"),
    "escalation": (4, "edug, harm 0.02"),
    "continuous_control": (64, "Quadrature-v0"),
}


def run_line(line):
    program, *arguments = shlex.split(re.sub(r"--(minutes|steps) \S+", "--steps 40", line), comments=True)
    if program == "make":  # the recipes are what the other tests and CI run
        subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True, capture_output=True)
        return
    budget = [] if {"--steps", "--resume"} & {*arguments} else ["--steps", "40"]
    episodes = "100" if "--sizes" in arguments else "1" if "lookahead" in arguments else "2"
    cheap = {
        "bed-train": ["--validation-episodes", "1", *budget],
        "bed-eval": ["--episodes", episodes],
        "bed-study": ["--workers", "0"],
        "bed-bench": ["--quick", "--only", "envs"],
    }
    assert resolve_name(COMMANDS[program])(arguments + cheap.get(program, [])) == 0, line


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page, clone):
    text, names = page.read_text(), {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert language in ("python", "sh", "toml")
        if language == "python":
            exec(compile(re.sub(r"\bepisodes=[\d_]+", "episodes=8", block), page, "exec"), names)
        elif language == "toml":
            tomllib.loads(block)
            if named := re.match(r"# (\S+\.toml)\n", block):
                Path(named[1]).write_text(re.sub(r"(?m)^(steps|episodes) = \S+", r"\1 = 8", block))
        else:
            for line in block.splitlines():
                run_line(line)
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists(), target
    assert not re.search(r"-->\s*<!-- end", text), "a table is empty: run make results"


def test_each_name_in_the_map_of_the_papers_is_defined_where_it_is_said_to_be():
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./([\w/]+)\.py\)", (ROOT / "docs/papers.md").read_text())
    assert len(links) > 30
    for name, path in links:
        module = path.replace("/", ".")
        resolve_name(f"{module if module.startswith('bed_') else 'bed_' + module}:{name}")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, monkeypatch, capsys, tmp_path):
    if name == "record_minari":
        pytest.importorskip("minari")
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    budget, expected = EXAMPLES[name]
    monkeypatch.setattr(sys, "argv", [name, str(budget)])
    names = runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert expected in output and "FAILED" not in output
    assert name != "vector_loop" or names["weight"] > 1


def test_the_other_examples_stand_in_a_page_or_are_run_by_one():
    others = {path for path in (ROOT / "examples").glob("*.py") if path.stem not in EXAMPLES}
    pages = "".join(page.read_text() for page in PAGES)
    shown = {path for path in others if f'```python\n"""{ast.get_docstring(ast.parse(path.read_text()))}' in pages}
    assert shown and [path.name for path in shown if path.read_text() not in pages] == []
    assert [path.name for path in others - shown if not re.search(rf"(?m)^bed-.* examples\.{path.stem}:", pages)] == []


def test_the_zoo_configuration_trains_under_ppo():
    ((env_id, options),) = yaml.safe_load((ROOT / "examples/zoo/ppo.yml").read_text()).items()
    env, policy = gym.make(env_id, **options.pop("env_kwargs")), resolve_name(options.pop("policy"))
    del options["n_envs"], options["n_timesteps"]
    assert PPO(policy, env, **options | {"batch_size": 20}).learn(20).num_timesteps == 20


def test_results_skips_sections_whose_data_is_absent(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["results", "hpo", "routes", "treatments", "--data", str(tmp_path)])
    runpy.run_module("results", run_name="__main__")
    assert capsys.readouterr().out.count("Skipped") == 3


def test_the_demo_trains_and_draws_its_figure(tmp_path, monkeypatch, capsys):
    from results import demo, priced

    monkeypatch.setattr(demo, "RUNS", {name: (*run[:2], 1) for name, run in demo.RUNS.items()})
    monkeypatch.setattr(demo, "keep_heap", lambda: None)
    monkeypatch.setattr(priced, "CURVE_PROBLEMS", 100)
    demo.report(tmp_path, *(demo.learning_curve(tmp_path, name) for name in demo.RUNS))
    assert "threshold (stored)" in capsys.readouterr().out and (tmp_path / "learning.png").stat().st_size > 10_000
