"""From a grid to its cells: each one's agent, its task, and where its result belongs."""

import json
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bed_agents.core.registry import make_agent
from bed_envs.adapters.registry import make_env, task_factory, task_of
from bed_envs.core.fingerprint import Fingerprint, changed, fingerprint
from bed_envs.support.commands import parse_options
from bed_envs.support.files import PathLike
from bed_eval.evaluation import error_message
from bed_eval.identity import library_source_digest
from bed_train.study.cells import Cell
from bed_train.study.folders import Folders, Origin
from bed_train.study.grid import Grid, Place
from bed_train.study.identity import Inputs
from bed_train.study.learners import Training
from bed_train.study.migration import EarlierStudy
from bed_train.study.suites import suite_named


def plan_cells(
    grid: Grid, out: Path, search_paths: list[str], stored: Mapping[Any, PathLike]
) -> tuple[list[Cell], dict[Place, str]]:
    """The cells of a grid, and why each of the others can't run. A task that can't be made is an error."""
    builder, cells, failures = _CellBuilder(grid, out, search_paths), [], {}
    for place, recipe in grid.places():
        try:
            if recipe is None or place in stored:
                name = stored.get(place, place.agent.replace("{seed}", str(place.seed)))
                cells.append(builder.untrained(place, str(name)))
            else:
                cells.append(builder.trained(place, recipe))
        except Exception as error:
            failures[place] = error_message(error)
    return cells, failures


class _FingerprintedEnv:
    """An env with its task's fingerprint, which caches its comparisons with stored fingerprints."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._differs = cache(lambda text: changed(json.loads(text), task_of(env)))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(task_of(self.env))

    def is_same(self, other: Fingerprint) -> bool:
        return other == self.fingerprint or self._differs(json.dumps(other)) is None


class _CellBuilder:
    """Builds each cell of a grid, and finds its folder among those that `out` holds."""

    def __init__(self, grid: Grid, out: Path, search_paths: list[str]) -> None:
        self.grid, self.search_paths = grid, search_paths
        self.folders, self.earlier, self._digest = Folders(out), EarlierStudy(out, grid), cache(Inputs.digest)
        tables = {name: grid.table(name) for name in grid.envs}
        self._test_envs = {
            name: _FingerprintedEnv(make_env(str(each.id), default_split="test", **each.env_kwargs))
            for name, each in tables.items()
        }
        self._training_envs: dict[tuple[str, str], _FingerprintedEnv] = {}

    def untrained(self, place: Place, name: str) -> Cell:
        """The cell of an agent that is built from its `name`, and needs no training."""
        task = self._test_envs[place.env]
        origin = Origin(made_by="", task=task.fingerprint)
        folder = self.folders.matching(place, origin.made_by, task.is_same) or self.folders.new(place, origin)
        return self._cell(place, name, origin, folder, self._agent_digest(name, task.env))

    def trained(self, place: Place, recipe: dict[str, Any]) -> Cell:
        """The cell of an agent to train."""
        training = self._training(place, recipe)
        if place[:2] not in self._training_envs:
            self._training_envs[place[:2]] = _FingerprintedEnv(make_env(training.env_id, **training.env_kwargs))
        task = self._training_envs[place[:2]]
        training.check(task_of(task.env))
        inputs = Inputs.of(vars(training), task_factory(training.env_id), options=training.env_kwargs)
        origin = Origin(made_by=self._digest(inputs), task=task.fingerprint)
        folder = (
            self.folders.matching(place, origin.made_by, task.is_same)
            or self.earlier.folder_of(place, training, inputs, self.folders.unmarked(place))
            or self.folders.new(place, origin)
        )
        return self._cell(place, training, origin, folder, None)

    def _training(self, place: Place, recipe: dict[str, Any]) -> Training:
        grid, table = self.grid, self.grid.table(place.env)
        shared = {name: getattr(grid, name) for name in ("validation_episodes", "device", "threads")}
        budget = None if grid.suite is None else suite_named(grid.suite).steps
        return Training.of(str(table.id), table.env_kwargs, recipe, seed=place.seed, budget=budget, **shared)

    def _agent_digest(self, name: str, env: Any) -> str:
        """A digest of a named agent: what it holds, the code that builds it, and the files that its options name."""
        module, _, listed = name.partition(":")
        options = parse_options(filter(None, listed.split(","))) if "=" in listed else {}
        builders = [*self.grid.imports, module] if listed and not options else self.grid.imports
        return self._digest(Inputs.of(name, make_agent(name, env), options=options, modules=builders))

    def _cell(
        self, place: Place, agent: str | Training, origin: Origin, folder: Path, agent_digest: str | None
    ) -> Cell:
        grid, table, evaluation = self.grid, self.grid.table(place.env), self.grid.evaluation(place.env)
        env, factory = self._test_envs[place.env].env, task_factory(str(table.id))
        predictor_digest = None if grid.predictor in (None, "env") else self._agent_digest(str(grid.predictor), env)
        values = table.id, factory, evaluation, agent_digest, predictor_digest, library_source_digest()
        result_inputs = Inputs.of(*values, options=table.env_kwargs)
        device = agent.device if isinstance(agent, Training) else grid.device
        return Cell(
            place=place,
            agent=agent,
            env_id=str(table.id),
            env_kwargs=table.env_kwargs,
            factory=factory,
            evaluation=evaluation,
            in_suite=grid.suite is not None,
            by_posterior=grid.by_posterior(place.env),
            threads=grid.threads,
            imports=grid.imports,
            search_paths=self.search_paths,
            origin=origin,
            result=folder / f"result-{self._digest(result_inputs)[:10]}.npz",
            gpu_locks=self.folders.root / ".gpus" if {device, grid.device} & {"cuda", "auto"} else None,
        )
