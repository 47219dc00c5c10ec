"""A study file, and the grid of cells that it stands for."""

import tomllib
import warnings
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.files import PathLike, read_bytes, validated
from bed_train.study.suites import PROBLEM_SEED, SEEDS, Suite, suite_named

MAX_CELLS = 100_000
_STRICT = ConfigDict(extra="forbid", strict=True)


class EnvTable(BaseModel):
    """An `[env.NAME]` table. `scale` names the scores that count as 0 and 1 when tasks are pooled."""

    model_config = _STRICT

    id: str | None = None
    env_kwargs: dict[str, Any] = {}
    episodes: PositiveInt | None = None
    scale: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    train: dict[str, Any] = {}  # options for every agent that trains on this task

    @model_validator(mode="after")
    def _validate_scale(self) -> Self:
        if not self.scale[0] < self.scale[1]:
            raise ValueError("scale must be a low score and then a higher one")
        return self


class Place(NamedTuple):
    """A cell's key in the grid. An agent that is the same for all seeds has one cell, whose seed is None."""

    env: str
    agent: str
    seed: int | None

    def __str__(self) -> str:
        return f"{self.agent} on {self.env}" + ("" if self.seed is None else f", seed {self.seed}")


class Grid(BaseModel):
    """The content of a study file; docs/studies.md explains each key."""

    model_config = _STRICT

    envs: list[str] = []
    suite: str | None = None
    tasks: Annotated[list[str], Field(min_length=1)] | None = None
    agents: Annotated[list[str], Field(min_length=1)]
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)] = [0]
    episodes: PositiveInt | None = None
    problem_seed: NonNegativeInt = 0
    validation_episodes: NonNegativeInt = 100
    predictor: str | None = None
    device: str = "cpu"
    threads: PositiveInt = 1
    imports: list[str] = []
    env: dict[str, EnvTable] = {}
    train: dict[str, dict[str, Any]] = {}

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        if self.suite is not None:
            self._apply_suite(suite_named(self.suite))
        elif self.tasks is not None:
            raise ValueError("tasks picks among a suite's tasks, and there is no suite")
        if not self.envs:
            raise ValueError("it needs envs, or a suite")
        for key in ("envs", "agents", "seeds"):
            if len(set(values := getattr(self, key))) < len(values):
                raise ValueError(f"{key} names one of them twice")
        for key, listed in (("env", self.envs), ("train", self.agents)):
            for name in getattr(self, key).keys() - set(listed):
                warnings.warn(f"[{key}.{name}] is not used, since {name!r} is not listed.", stacklevel=2)
        count = 0
        for name in self.agents:
            variants = 1
            for option, values in self._swept_options(name).items():
                if not values or len(set(map(repr, values))) < len(values):
                    raise ValueError(f"train.{name}.{option} must list at least one value, and none twice")
                variants *= len(values)
            count += variants * len(self.envs) * len(self.seeds)
        if count > MAX_CELLS:
            raise ValueError(f"its {count:,} cells are above the limit of {MAX_CELLS:,}")
        return self

    def _apply_suite(self, suite: Suite) -> None:
        """Take what a suite fixes, and refuse any other value for it."""
        fixed = self.model_fields_set & {"envs", "episodes", "problem_seed", "predictor"}
        fixed |= {f"env.{name}.{key}" for name, table in self.env.items() for key in table.model_fields_set - {"train"}}
        if fixed:
            raise ValueError(f"a suite fixes its tasks and their test problems, so leave out {min(fixed)}")
        for name in self.tasks or []:
            check_choice("task", name, suite.tasks)
        self.suite, self.envs = suite.name, self.tasks or list(suite.tasks)
        self.problem_seed, self.predictor = PROBLEM_SEED, "env"
        if "seeds" not in self.model_fields_set:
            self.seeds = list(SEEDS)
        if "validation_episodes" not in self.model_fields_set:
            self.validation_episodes = suite.validation_episodes

    def by_posterior(self, env: str) -> bool:
        """Whether a task is scored by the utility that its own posterior expects, in place of the realised one."""
        return self.suite is not None and suite_named(self.suite).tasks[env].by_posterior

    def table(self, env: str) -> EnvTable:
        """The `[env.NAME]` table of a task, with the defaults filled in."""
        table = self.env.get(env, EnvTable())
        if self.suite is None:
            return table.model_copy(update={"id": table.id or env, "episodes": table.episodes or self.episodes})
        task = suite_named(self.suite).tasks[env]
        return EnvTable(id=task.id, env_kwargs=task.env_kwargs, episodes=task.episodes, train=table.train)

    def evaluation(self, env: str) -> dict[str, Any]:
        """The keywords of `compare`. A GPU would draw other problems, so a suite is scored on the CPU."""
        options: dict[str, Any] = {"episodes": self.table(env).episodes}
        options |= {"seed": self.problem_seed, "predictor": self.predictor}
        if self.suite is None:
            return options | {"device": self.device}
        task = suite_named(self.suite).tasks[env]
        options |= {"device": "cpu", "batch": task.batch}
        return options if task.shift is None else options | {"scenarios": {"shifted": task.shift}}

    def recipes(self) -> dict[str, dict[str, Any] | None]:
        """Each agent's training options, or None if it needs no training. A list of values makes an agent of each."""
        recipes: dict[str, dict[str, Any] | None] = {}
        for name in self.agents:
            swept = self._swept_options(name)
            for values in product(*swept.values()):
                chosen = dict(zip(swept, values, strict=True))
                label = ",".join(f"{option}={value}" for option, value in chosen.items())
                variant = f"{name}:{label}" if label else name
                recipes[variant] = self.train[name] | chosen if name in self.train else None
        return recipes

    def places(self) -> Iterator[tuple[Place, dict[str, Any] | None]]:
        """Each cell with its training options, of which the agent's own win over the task's."""
        for env, (agent, recipe) in product(self.envs, self.recipes().items()):
            for seed in [None] if recipe is None and "{seed}" not in agent else self.seeds:
                yield Place(env, agent, seed), None if recipe is None else self.table(env).train | recipe

    def _swept_options(self, agent: str) -> dict[str, list[Any]]:
        return {option: value for option, value in self.train.get(agent, {}).items() if isinstance(value, list)}


def read_grid(study: PathLike | Mapping[str, Any]) -> Grid:
    """The grid of a TOML file, or of a dictionary with the same content."""
    if isinstance(study, Mapping):
        return validated(Grid, dict(study), "The study", "")
    try:
        content = tomllib.loads(read_bytes(study, "Give a study's TOML file.").decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BedError(f"{study} is not TOML in UTF-8: {error}.") from error
    return validated(Grid, content, study, f"A study's keys are {', '.join(Grid.model_fields)}.")
