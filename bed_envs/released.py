"""What keeps released programs and pickles working: the modules that have moved, and helpers that are retired."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import lazy_loader


def _into(room: str, package: str, names: str) -> dict[str, str]:
    return {f"{package}.{name}": f"{room}.{name}" for name in names.split()}


# A released path, and the modules of its package that hold its names now.
MOVED = {
    **_into("support", "bed_envs", "commands devices errors files seeding"),
    **_into("adapters", "bed_envs", "env episodes observations sb3 vector"),
    **_into("predictors.gp", "bed_envs.predictors", "ard posterior warped"),
    "bed_envs.lazy": "released",
    "bed_envs.predictors.following": "predictors.gp.following core.protocols",
    "bed_envs.registry": "adapters.registry support.importing released",
    "bed_envs.render": "adapters.render support.figures core.sketch tasks.box",
    "bed_envs.simulator": "core.simulator",
    "bed_envs.state": "core.state core.layout core.protocols",
    "bed_envs.task": "core.task tasks.box",
    **_into("core", "bed_agents", "agent needs registry"),
    **_into("acquisition", "bed_agents", "ascent improvement"),
    **_into("experiment", "bed_agents", "study thrifty"),
    "bed_agents.answers": "experiment.answers experiment.reader",
    **_into("experiment", "bed_agents.suggest", "cli report"),
    **_into("tndp.model", "bed_agents.tndp", "encoder inputs network"),
    **_into("tndp.training", "bed_agents.tndp", "losses rollout trainer"),
    **_into("tndp.sb3", "bed_agents.tndp", "maskable policies"),
    "bed_agents.tndp.algorithm": "tndp.sb3.algorithm tndp.sb3.learning",
    "bed_agents.baselines.lookahead": "acquisition.lookahead",
    "bed_agents.baselines.pfn": "baselines.pfns4bo tndp.agents",
    "bed_agents.suggest": "experiment",
    "bed_agents.tndp.settings": "tndp.options tndp.recipes",
}


class _Alias(ModuleType):
    """A released module, whose names are read and set where they live now."""

    def _homes(self) -> list[ModuleType]:
        package = self.__name__.partition(".")[0]
        return [import_module(f"{package}.{home}") for home in MOVED[self.__name__].split()]

    def _home_of(self, name: str) -> ModuleType | None:
        return None if name.startswith("__") else next((home for home in self._homes() if hasattr(home, name)), None)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if (home := self._home_of(name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(home, name)

    def __setattr__(self, name: str, value: Any) -> None:
        home = None if isinstance(value, _Alias) else self._home_of(name)
        vars(home or self)[name] = value

    def __dir__(self) -> list[str]:
        return sorted({name for home in self._homes() for name in dir(home)})


class _Finder:
    """Python's import protocol for the paths in `MOVED`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in MOVED)
        return ModuleSpec(name, self, is_package=is_package) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An alias has no code."""


def install(package: str, find: Callable[[str], Any]) -> Callable[[str], Any]:
    """Make the released paths importable, and return a `__getattr__` for `package` that knows them beside `find`'s."""
    sys.meta_path.insert(0, _Finder())
    return lambda name: import_module(f"{package}.{name}") if f"{package}.{name}" in MOVED else find(name)


def exports(package: str, modules: dict[str, list[str]]) -> Callable[[str], Any]:
    """A lazy module `__getattr__`. Use `lazy_loader`."""
    return lazy_loader.attach(package, submod_attrs=modules)[0]


def active_wrappers(description: str) -> list[str]:
    """The wrappers in `str(env)` that may change an episode. Use `adapters.wrappers.skipped_wrappers(env)`."""
    passive = {"Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"}
    outside, found, _ = description.partition("<BEDEnv")
    return [name for name in re.findall(r"<(\w+)", outside) if found and name not in passive]
