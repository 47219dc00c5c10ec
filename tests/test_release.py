"""The interface and the behaviour of release 0.1.0 (commit 5e0b447), which every later release keeps.

Running this file at that commit wrote fixtures/release. Neither the file nor the fixtures are ever rewritten.
"""

import argparse
import ast
import inspect
import json
import sys
import tempfile
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import PPO

import bed_agents
import bed_envs
from bed_agents import TNDP, TNDPPolicy

FOLDER = Path(__file__).parent / "fixtures/release"
WEIGHTS = Path(bed_agents.__file__).parent / "weights"
RECORD = json.loads((FOLDER / "record.json").read_text()) if __name__ != "__main__" else {}
ONLY_RAISED = {"Study.sample"}  # no working program calls it
SMALL = {"n_candidates": 16, "horizon": 3}


def arguments(function):
    """[name, kind, default] for each parameter. Only a default that is a plain value is recorded as such."""

    def default(value):
        plain = value is None or isinstance(value, bool | int | float | str)
        return "required" if value is inspect.Parameter.empty else repr(value) if plain else "optional"

    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, default(each.default)] for each in parameters]


def flags(command):
    """Each argument of a command: the number of values that it takes, and whether it is required."""
    with patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with pytest.raises(SystemExit):
            entry_points(group="console_scripts")[command].load()([])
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
    if env_id == "Table-v0":
        return {"data": pd.DataFrame({"a": x[0, :, 0], "b": x[0, :, 1], "y": y[0]}), "outcome": "y"}
    if env_id == "TopKRoutes-v0":  # the rows are alike, so that their order does not matter
        record = {"id": "m", "context": [0.5], "features": [[0.5, 0.5]] * 12, "scores": [0.25] * 12}
        (folder / "routes.jsonl").write_text(json.dumps(record))
        return {"data": folder / "routes.jsonl", "split": "all"}
    return {}


def fixed_plan(env_id, folder):
    """The spaces, and the rewards and utilities of three steps, of which a pool's last is a repeat."""
    env = gym.make(env_id, horizon=3, **data_options(env_id, folder))
    box, numbers = isinstance(env.action_space, gym.spaces.Box), []
    for seed in (0, 1):
        env.reset(seed=seed)
        for action in np.float32([[0.1, -0.4], [0.7, 0.2], [-0.5, 0.9]]) if box else [9, 2, 2]:
            _, reward, done, _, info = env.step(action)
            numbers += [reward, info["expected_utility"], info["utility"], float(done)]
    shapes = {name: list(space.shape) for name, space in env.observation_space.items()}
    return {"observation": shapes, "action": str(env.action_space), "info": sorted(info), "numbers": numbers}


def first_picks(model):
    """A shipped model's rows for six made-up problems of its layout."""
    agent, rng = TNDP.load(WEIGHTS / model, device="cpu"), torch.Generator().manual_seed(0)
    layout = agent.card["layout"]
    x, y = torch.rand(6, 12, layout["design_dim"], generator=rng), torch.randn(6, 12, generator=rng)
    state = bed_envs.State.start(x, 3, context=torch.rand(6, layout["context_dim"], generator=rng))
    with torch.no_grad():
        return agent.act(state.with_rows(torch.arange(4).expand(6, -1), y)).tolist()


def picks(agent):
    env = gym.make("DecisionAL-v0", **SMALL)
    return [int(agent.predict(env.reset(seed=seed)[0], deterministic=True)[0]) for seed in range(8)]


@pytest.mark.parametrize("module", RECORD.get("modules", []))
def test_a_module_keeps_its_names_and_their_arguments(module):
    for name, before in RECORD["modules"][module].items():
        value = import_module(module)
        for part in name.split("."):
            value = getattr(value, part)
        if not before:
            continue
        now = arguments(value)
        by_name = {each[0]: each for each in now}
        for place, (argument, kind, default) in enumerate(before):
            if kind == "POSITIONAL_OR_KEYWORD":
                assert now[place][:2] == [argument, kind], (name, argument)
            if not kind.startswith("VAR"):
                assert default in ("required", by_name[argument][2]), (name, argument)
        assert {kind for _, kind, _ in before if kind.startswith("VAR")} <= {kind for _, kind, _ in now}, name
        required = {argument for argument, kind, default in now if default == "required" and not kind.startswith("VAR")}
        assert required <= {each[0] for each in before}, name


@pytest.mark.parametrize("command", RECORD.get("commands", []))
def test_a_command_keeps_its_flags(command):
    before, now = RECORD["commands"][command], flags(command)
    for name, (count, _) in before.items():
        assert now[name][0] == count or (count, now[name][0]) == (None, "+"), name
    assert all(before[name][1] for name, (_, required) in now.items() if required)


@pytest.mark.parametrize("name", RECORD.get("envs", []))
def test_an_env_pays_what_it_did(name, tmp_path):
    before, now = RECORD["envs"][name], fixed_plan(name, tmp_path)
    assert now == before | {"numbers": pytest.approx(before["numbers"], rel=1e-3, abs=1e-4)}


@pytest.mark.parametrize("model", RECORD.get("models", []))
def test_a_shipped_model_picks_what_it_did(model):
    assert first_picks(model) == RECORD["models"][model]


def test_the_agents_keep_their_names():
    assert set(RECORD["agents"]) <= set(bed_agents.agent_names())


@pytest.mark.parametrize(("algorithm", "name"), [(PPO, "ppo"), (TNDP, "tndp")])
def test_a_saved_agent_opens_and_goes_on_learning(algorithm, name):
    agent = algorithm.load(FOLDER / f"{name}.zip", gym.make("DecisionAL-v0", **SMALL), device="cpu")
    assert picks(agent) == RECORD["saved"][name]
    steps = agent.num_timesteps
    assert agent.learn(12, reset_num_timesteps=False).num_timesteps > steps > 0


def public_names(module):
    """What a module defines or lists in __all__, and the public members of its classes, with their arguments."""
    names = list(getattr(module, "__all__", []))
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        if isinstance(node, ast.ClassDef):
            names += [f"{node.name}.{each.name}" for each in node.body if isinstance(each, ast.FunctionDef)]
        if isinstance(node, ast.Assign | ast.AnnAssign):
            stored = [each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store)]
            names += [each.id for each in stored if isinstance(each, ast.Name) and hasattr(module, each.id)]
    found = {}
    for name in names:
        if name not in ONLY_RAISED and not any(part.startswith("_") for part in name.split(".")):
            value = module
            for part in name.split("."):
                value = getattr(value, part)
            found[name] = arguments(value) if inspect.isroutine(value) or inspect.isclass(value) else None
    return found


def record():
    modules = []
    for package in ("bed_envs", "bed_agents", "bed_eval", "bed_train"):
        root = Path(import_module(package).__file__).parent
        paths = [path.relative_to(root).with_suffix("").parts for path in sorted(root.rglob("*.py"))]
        modules += [".".join([package, *parts]).removesuffix(".__init__") for parts in paths if "__main__" not in parts]
    env, tiny = gym.make("DecisionAL-v0", **SMALL), {"width": 8, "layers": 1, "heads": 2, "feedforward": 8}
    saved = {
        "ppo": PPO(TNDPPolicy, env, n_steps=12, batch_size=12, seed=0, policy_kwargs=tiny).learn(24),
        "tndp": TNDP("TNDPPolicy", env, seed=0, batch_size=4, **tiny).learn(48),
    }
    for name, agent in saved.items():
        agent.save(FOLDER / f"{name}.zip")
    content = {
        "modules": {name: public_names(import_module(name)) for name in modules},
        "commands": {name: flags(name) for name in ("bed-bench", "bed-eval", "bed-suggest", "bed-train")},
        "agents": bed_agents.agent_names(),
        "envs": {name: fixed_plan(name, Path(tempfile.mkdtemp())) for name in bed_envs.env_ids()},
        "models": {path.name: first_picks(path.name) for path in sorted(WEIGHTS.iterdir())},
        "saved": {name: picks(agent) for name, agent in saved.items()},
    }
    with (FOLDER / "record.json").open("x") as file:
        json.dump(content, file, separators=(",", ":"))


if __name__ == "__main__":
    sys.exit(record())
