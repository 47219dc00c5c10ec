"""What a release shows and stores, read through its public names alone.

Run as a script in a checkout of release 0.2.0 (commit 614e144), it wrote fixtures/release-0.2.0, which is never
rewritten. The tests beside it call the same functions on today's code.
"""

import argparse
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pandas as pd
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO

import bed_agents
import bed_envs
from bed_agents import TNDP, Experiment, MaskableTNDPPolicy, TNDPPolicy, TNDPQPolicy, make_agent
from bed_eval import compare
from bed_train import Plan, run_study, train

FOLDER = Path(__file__).parents[1] / "fixtures/release-0.2.0"
COMMANDS = {
    "bed-bench": "bed_train.bench.cli:main",
    "bed-eval": "bed_eval.cli:main",
    "bed-study": "bed_train.study.cli:main",
    "bed-suggest": "bed_agents.experiment.cli:main",
    "bed-train": "bed_train.cli:main",
}
MECHANISTIC = ["LocationFinding-v0", "CES-v0", "Discounting-v0", "Dosing-v0"]
TINY = {"width": 8, "layers": 1, "heads": 2, "feedforward": 8}
SMALL = {"n_candidates": 16, "horizon": 3}
RUNS = {
    "network": ("DecisionAL-v0", SMALL),
    "network-gp": ("TopK-v0", SMALL),
    "network-box": ("BayesOpt-v0", {"horizon": 2}),
    "network-panel": ("Diagnosis-v0", {}),
    "network-table": ("Table-v1", {"data": "measured.csv", "outcome": "yield", "horizon": 3}),
    "outlook-trial": ("Trial-v0", {"horizon": 6}),
    "outlook-treatments": ("DecisionAL-v0", SMALL | {"price": 0.01}),
    "outlook-ranking": ("TopK-v0", SMALL | {"price": 0.01}),
    "outlook-assays": ("Screening-v0", {"n_candidates": 16, "horizon": 6}),
    "mixture": ("LocationFinding-v0", {"horizon": 3}),
    "mixture-priced": ("Dosing-v0", {"horizon": 3, "price": 0.001}),
}
STOCK = {"ppo": PPO, "maskable-ppo": MaskablePPO, "dqn": DQN}
SPACE = """version = 1

[factors]
temperature = { low = 30, high = 110, step = 5 }
rate = { low = 1e-5, high = 1e-1, log = true }
ligand = ["XPhos", "SPhos", "PCy3"]
solvent = { parts = ["water", "ethanol"], total = 100, step = 2 }

[[exclude]]
ligand = "PCy3"
temperature = { low = 90 }

[costs]
base = 5
ligand = { XPhos = 12, SPhos = 9, PCy3 = 2 }
"""
STUDY = {
    "envs": ["small"],
    "env": {"small": {"id": "DecisionAL-v0", "env_kwargs": SMALL}},
    "seeds": [0, 1],
    "episodes": 6,
    "validation_episodes": 2,
    "agents": ["random", "far"],
    "train": {"far": {"steps": 24, "batch_size": 4, **TINY}},
}


def arguments(function):
    """[name, kind, default] for each parameter. Only a default that is a plain value is recorded as such."""

    def default(value):
        plain = value is None or isinstance(value, bool | int | float | str)
        return "required" if value is inspect.Parameter.empty else repr(value) if plain else "optional"

    if not (inspect.isroutine(function) or inspect.isclass(function)):
        return None
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return [[each.name, each.kind.name, default(each.default)] for each in parameters]


def flags(command):
    """Each argument of a command: the number of values that it takes, and whether it is required."""
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with suppress(SystemExit):
            resolve_name(COMMANDS[command])([])
        actions = parse.call_args.args[0]._actions
    return {name: [each.nargs, each.required] for each in actions for name in each.option_strings or [each.dest]}


def data_options(env_id, folder):
    rng = np.random.default_rng(0)
    x = rng.random((5, 40, 6))
    y = np.sin(4 * x[..., 0]) + x[..., 1]
    if env_id == "TopKHPO-v0":
        tasks = {str(i): {"X": x[i].tolist(), "y": y[i, :, None].tolist()} for i in range(5)}
        (folder / "meta-train-dataset.json").write_text(json.dumps({"5859": tasks}))
        return {"data": folder}
    if env_id.startswith("Table-"):
        return {"data": pd.DataFrame({"a": x[0, :, 0], "b": x[0, :, 1], "y": y[0]}), "outcome": "y"}
    if env_id == "TopKRoutes-v0":  # the rows are alike, so that their order does not matter
        record = {"id": "m", "context": [0.5], "features": [[0.5, 0.5]] * 12, "scores": [0.25] * 12}
        (folder / "routes.jsonl").write_text(json.dumps(record))
        return {"data": folder / "routes.jsonl", "split": "all"}
    return {}


def fixed_plan(env_id, folder, **options):
    """The spaces, results and payments of three steps, of which a pool's last is a repeat.

    A mechanistic task's payments come from particles, which may improve, so only its results are kept.
    """
    env = gym.make(env_id, horizon=3, **data_options(env_id, folder), **options)
    space, results, payments = env.action_space, [], []
    if isinstance(space, gym.spaces.Box):
        actions = np.float32([np.resize(point, space.shape) for point in ([0.1, -0.4], [0.7, 0.2], [-0.5, 0.9])])
        actions[:, -1] = -1 if "price" in options else actions[:, -1]
    else:
        actions = np.array([9, 2, 2]) % (space.n - 1)
    for seed in (0, 1):
        env.reset(seed=seed)
        for action in actions:
            obs, reward, done, _, info = env.step(action)
            payments += [reward, info["expected_utility"], info["utility"], float(done)]
            if done:
                break
        results += obs["history_y"].tolist()
    shapes = {name: list(part.shape) for name, part in env.observation_space.items()}
    plan = {"observation": shapes, "action": str(space), "info": sorted(info), "results": results}
    return plan if env_id in MECHANISTIC else plan | {"payments": payments}


def episodes(agent, env_id, options, follow=None):
    """An agent's action at each step of three episodes, and what its own predictor then expects and decides.

    With `follow`, an earlier return value, the env takes those actions, so that one difference does not spread.
    """
    own = {"predictor": agent.predictor} if isinstance(agent, TNDP) else {}
    env, steps = gym.make(env_id, **options, **own), []
    for seed in range(3):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            action = agent.predict(obs, deterministic=True)[0]
            taken = action if follow is None else np.array(follow[len(steps)]["action"], env.action_space.dtype)
            obs, _, done, _, info = env.step(taken)
            seen = {"action": action} | ({name: info[name] for name in ("expected_utility", "decision")} if own else {})
            steps.append({name: np.asarray(value).tolist() for name, value in seen.items()})
    return steps


def held(experiment):
    """What an experiment holds, apart from any prediction."""
    table = json.loads(experiment.frame().to_json(orient="split"))
    return table | {"pending": list(experiment.pending), "failed": sorted(experiment.failed)}


def shown_names(root):
    """The exports, what the docs and examples import, and the members of the classes in the API reference."""
    packages = ("bed_envs", "bed_agents", "bed_eval", "bed_train")
    names = {f"{package}:{name}" for package in packages for name in import_module(package).__all__}
    names.add("bed_agents:MaskableTNDPPolicy")
    for path in [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/*.py")]:
        for module, listed in re.findall(r"from (bed_[\w.]+) import ([\w, ]+)", path.read_text()):
            names |= {f"{module}:{name}" for name in listed.split(", ")}
    exported = {id(resolve_name(name)): name for name in sorted(names, key=len, reverse=True)}
    for path in re.findall(r"::: (\S+)", (root / "docs/reference.md").read_text()):
        value = resolve_name(path)
        if inspect.ismodule(value):
            own = [name for name, part in vars(value).items() if getattr(part, "__module__", None) == path]
            names |= {f"{path}:{name}" for name in own if not name.startswith("_")}
        elif inspect.isclass(value):
            names.add(name := exported.get(id(value), ":".join(path.rsplit(".", 1))))
            members = [key for key, part in vars(value).items() if callable(part) or hasattr(part, "__get__")]
            names |= {f"{name}.{member}" for member in members if not member.startswith("_")}
    return {name: arguments(resolve_name(name)) for name in sorted(names | {"bed_agents:TNDP.learn"})}


def store_agents():
    played = {}
    for name, (env_id, options) in RUNS.items():
        settings = TINY | {"batch_size": 8, "warmup": 0.0, "learning_rate": 0.02}
        settings |= {"embedder_depth": 1} if name.startswith("network") else {}
        plan = Plan(env_id, options, steps=240, settings=settings, threads=1)
        train(plan, f"runs/{name}", device="cpu", validation_episodes=2)
        played[f"runs/{name}"] = episodes(TNDP.load(f"runs/{name}", device="cpu"), env_id, options)
    env, shared = gym.make("DecisionAL-v0", **SMALL), {"batch_size": 12, "seed": 0, "policy_kwargs": TINY}
    saved = {
        "ppo": PPO(TNDPPolicy, env, n_steps=12, **shared),
        "maskable-ppo": MaskablePPO(MaskableTNDPPolicy, env, n_steps=12, **shared),
        "dqn": DQN(TNDPQPolicy, env, buffer_size=100, learning_starts=12, **shared),
        "tndp": TNDP("TNDPPolicy", env, seed=0, batch_size=4, **TINY),
    }
    for name, agent in saved.items():
        agent.learn(48).save(f"{name}.zip")
        played[f"{name}.zip"] = episodes(agent, "DecisionAL-v0", SMALL)
    for name in ("static", "dad"):
        env = gym.make("Dosing-v0", horizon=3)
        agent = make_agent(name, env, steps=3)
        agent.save(f"{name}.safetensors")
        played[f"{name}.safetensors"] = episodes(agent, "Dosing-v0", {"horizon": 3})
    return played


def store_experiments(root):
    planned = pd.read_csv(root / "examples/planned.csv")
    Path("space.toml").write_text(SPACE)
    target = root / "examples/new_patient.csv"
    made = {
        "table": Experiment(planned, "yield", top=3, price=0.5, budget=12),
        "trained": Experiment(planned, "yield", top=3, agent="runs/network-table"),
        "treatment": Experiment(root / "examples/patients.csv", "recovery", decision="drug", target=target),
        "space": Experiment(None, "yield", space="space.toml", require="size<=120", cost="price", budget=400),
    }
    for name, experiment in made.items():
        failed, _, *told = experiment.ask(5)
        for index, run in enumerate(told):
            experiment.tell(run, {"yield": 40 + index, "size": 100 + 15 * index} if name == "space" else 1.5 + index)
        experiment.fail(failed)
        if name == "table":
            experiment.correct(told[0], 71.5)
            experiment.tell({"temperature": 95, "solvent": "ethanol", "catalyst": 3}, 74.0, new=True)
        experiment.save(f"experiments/{name}.json")
    return {name: held(experiment) for name, experiment in made.items()}


def store_results():
    compare("Trial-v0", ["random", "edug"], 6, out="comparisons/trial")
    compare(gym.make("Dosing-v0", horizon=2), ["random"], 4, out="comparisons/dosing", contrastive=10)
    return json.loads(run_study(STUDY, "study", workers=0).scores.to_json(orient="records"))


def record(root):
    scratch = Path(tempfile.mkdtemp())
    variants = [(env_id, {}) for env_id in bed_envs.env_ids()]
    variants += [(env_id, {"price": 0.01}) for env_id in ("DecisionAL-v0", "TopK-v0", "BayesOpt-v0", "Dosing-v0")]
    variants += [("Trial-v0", {"n_arms": 4}), ("TopK-v0", {"budget": 2.0})]
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    blocks = {
        str(page.relative_to(root)): re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()) for page in pages
    }
    content = {
        "names": shown_names(root),
        "commands": {name: flags(name) for name in COMMANDS},
        "agents": bed_agents.agent_names(),
        "envs": [[env_id, options, fixed_plan(env_id, scratch, **options)] for env_id, options in variants],
        "programs": {page: found for page, found in blocks.items() if found},
    }
    (FOLDER / "experiments").mkdir(parents=True)
    os.chdir(FOLDER)
    shutil.copy(root / "examples/measured.csv", ".")
    content |= {"played": store_agents(), "experiments": store_experiments(root), "study": store_results()}
    for pattern in ("*.png", "*.pdf", "*.lock", "events.out.*"):
        for path in FOLDER.rglob(pattern):
            path.unlink()
    Path("record.json").write_text(json.dumps(content, separators=(",", ":")))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
