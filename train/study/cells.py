"""One cell of a study: what a worker does for it, and the file that holds its result."""

import io
import json
import os
import re
import threading
import traceback
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from bed_agents.core.registry import make_agent
from bed_envs.adapters.registry import env_ids, make_env, register_task, task_factory, task_of
from bed_envs.support.files import LOCK, PathLike, from_json, to_json
from bed_envs.support.importing import import_object
from bed_eval.comparing import compare, explain
from bed_eval.comparison import AgentResult, Comparison
from bed_eval.identity import digest, facts, own_source
from bed_eval.playing import Record
from bed_train.study.grid import Grid, Place
from bed_train.study.learners import Training

KIND, VERSION = "bed-envs study cell", 1
_ONE_AT_A_TIME = threading.Lock()  # cells seed the global generators, so a worker's threads take turns


class Outcome(NamedTuple):
    """A finished cell: a comparison of its one agent, and its validation score by steps of training."""

    comparison: Comparison
    learning: list[tuple[int, float]]

    def packed(self) -> bytes:
        """The content of a result file."""
        ((name, result),) = self.comparison.agents.items()
        assert result.record is not None
        about: dict[str, Any] = {
            "agent": name,
            "settings": self.comparison.settings,
            "data_sets": self.comparison.data_sets,
        }
        about |= {"predictor": result.predictor, "design_seconds": result.design_seconds, "learning": self.learning}
        text = np.frombuffer(to_json(KIND, VERSION, about).encode(), np.uint8)
        arrays: dict[str, Any] = {"about": text, **result.curves, **result.record._asdict()}
        np.savez_compressed(buffer := io.BytesIO(), **arrays)
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path) -> "Outcome | None":
        """What a result file holds, or None if it is missing or damaged and the cell must run again."""
        with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            with np.load(path) as saved:
                arrays = dict(saved)
            about = from_json(arrays.pop("about").tobytes(), KIND, VERSION, path)
            record = Record(*map(arrays.pop, Record._fields))
            agents = {about["agent"]: AgentResult(arrays, about["predictor"], about["design_seconds"], record)}
            return cls(Comparison(about["settings"], about["data_sets"], agents), about["learning"])
        return None


@dataclass(frozen=True)
class Cell:
    """All that a worker needs, on this machine or another.

    The folder's name holds a digest of the training, and the result's name one of the evaluation, so a changed study
    never takes a stale result, and more episodes don't train again.
    """

    place: Place
    agent: str | Training
    env_id: str
    env_kwargs: dict[str, Any]
    factory: Callable[..., Any]  # the task, for a worker that has not registered it
    evaluation: dict[str, Any]  # the keywords of `compare`
    threads: int
    imports: list[str]
    home: list[str]  # the folder that relative paths start from, and then others that hold the user's modules
    result: Path

    def run(self) -> bytes | str:
        """Train and evaluate. Returns the content of the result file, or else why it failed."""
        folder = self.result.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _ONE_AT_A_TIME, FileLock(folder / LOCK), (folder / "log.txt").open("a", encoding="utf-8") as log:
                try:
                    with redirect_stdout(log), self._at_home():
                        return self._outcome().packed()
                except (Exception, SystemExit):
                    traceback.print_exc(file=log)
                    raise
        except (Exception, SystemExit) as error:
            return explain(error)

    @contextmanager
    def _at_home(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with chdir(self.home[0]):
                for module in self.imports:
                    import_object(module)
                if ":" not in self.env_id and self.env_id not in env_ids():
                    register_task(self.env_id, self.factory)
                yield
        finally:
            torch.set_num_threads(threads)

    def _outcome(self) -> Outcome:
        agent, learning = (
            (self.agent, []) if isinstance(self.agent, str) else self.agent.run(self.result.parent / "run")
        )
        env = make_env(self.env_id, default_split="test", **self.env_kwargs)
        return Outcome(compare(env, {self.place.agent: agent}, **self.evaluation), learning)


def plan_cells(
    grid: Grid, out: Path, home: list[str], stored: Mapping[Any, PathLike]
) -> tuple[list[Cell], dict[Place, str]]:
    """The cells of a grid, and why each of the others can't run. A task that can't be made is an error."""
    tables = {name: grid.table(name) for name in grid.envs}
    envs = {name: make_env(str(each.id), default_split="test", **each.env_kwargs) for name, each in tables.items()}
    cells, failures = [], {}
    for place, recipe in grid.places():
        table, env = tables[place.env], envs[place.env]
        env_id, factory = str(table.id), task_factory(str(table.id))
        try:
            agent: str | Training
            if recipe is None or place in stored:
                agent = str(stored.get(place, place.agent.replace("{seed}", str(place.seed))))
                made_by, player = {}, make_agent(agent, env)
            else:
                shared = {name: getattr(grid, name) for name in ("validation_episodes", "device", "threads")}
                agent = Training.of(env_id, table.env_kwargs, recipe, seed=place.seed, **shared)
                agent.check(task_of(env))
                made_by = facts(training=vars(agent), task=factory, data=_data_in(agent.env_kwargs))
                player = None
            common = None if grid.predictor in (None, "env") else make_agent(str(grid.predictor), env)
        except Exception as error:
            failures[place] = explain(error)
            continue
        options = {"episodes": table.episodes, "seed": grid.problem_seed}
        evaluation = options | {"predictor": grid.predictor, "device": grid.device}
        task = env_id, table.env_kwargs, factory, _data_in(table.env_kwargs)
        judged_by = facts(task=task, evaluation=evaluation, agents=[player, common], code=own_source())
        name = "ready" if place.seed is None else f"seed-{place.seed}"
        folder = out / "cells" / _slug(place.env) / _slug(place.agent) / f"{name}-{_short(made_by)}"
        result = folder / f"result-{_short(judged_by)}.npz"
        cells.append(
            Cell(place, agent, env_id, table.env_kwargs, factory, evaluation, grid.threads, grid.imports, home, result)
        )
    return cells, failures


def _data_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """For each option that names a file, its content's digest; for a folder, the names and sizes in it."""
    found: dict[str, Any] = {}
    for name, value in options.items():
        path = Path(value).expanduser() if isinstance(value, str | os.PathLike) and value else None
        if path and os.path.isfile(path):
            found[name] = digest(path.read_bytes())
        elif path and os.path.isdir(path):
            found[name] = str(sorted((each.name, each.stat().st_size) for each in path.iterdir() if each.is_file()))
    return found


def _short(found: Mapping[str, str]) -> str:
    return digest(json.dumps(found, sort_keys=True))[:10]


def _slug(name: str) -> str:
    """A name that is safe for a folder. Two names never share one, even where case is ignored."""
    plain = re.sub(r"[^A-Za-z0-9=_-]+", "-", name).strip("-")[:60]
    return f"{plain}-{digest(name)[:4]}"
