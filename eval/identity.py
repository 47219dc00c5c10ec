"""What decides how an agent plays: its options, its weights and its code, as digests that outlive the process."""

import ast
import random
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from bed_agents.core.agent import Agent
from bed_envs.core.task import Brief
from bed_envs.support.memory import LastCall

Facts = dict[str, str]  # a digest for each path, such as "agent.kappa"
_OURS = ("bed_envs", "bed_agents", "bed_eval", "bed_train")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, PurePath, range, slice, np.generic, torch.dtype)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
SEEDED = " (seeded)"  # ends the path of a random generator, whose first state is an option
_DEPTH = 12


def facts(**subjects: Any) -> Facts:
    """A digest of everything that can be reached from the subjects.

    The user's code counts, line numbers apart; a library's counts by its version; and ours is left to `own_source`.
    """
    seen: dict[int, Any] = {}  # it holds the objects, so that no id is used twice
    found = (fact for name, subject in subjects.items() for fact in _walk(name, subject, seen, _DEPTH))
    return {path: digest(content) for path, content in found}


def digest(content: Any) -> str:
    """A short digest of bytes, or of the text of anything else."""
    return sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:24]


@cache
def own_source() -> str:
    """A digest of the code that simulates, acts and scores."""
    folders = [Path(import_module(name).__path__[0]) for name in _OURS[:3]]
    return digest(b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))


def _walk(path: str, value: Any, seen: dict[int, Any], depth: int) -> Iterator[tuple[str, Any]]:
    if (content := _content(value)) is not None:
        yield path + SEEDED * isinstance(value, _GENERATORS), content
    elif depth and id(value) not in seen:
        seen[id(value)] = value
        for name, part in _parts(value).items():
            yield from _walk(f"{path}.{name}", part, seen, depth - 1)


def _content(value: Any) -> Any:
    """What stands for a value that has no parts worth naming, or None."""
    if isinstance(value, _PLAIN) or (isinstance(value, list | tuple) and all(isinstance(v, _PLAIN) for v in value)):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object else value.tobytes()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()[1].tobytes()  # type: ignore[index]
    if isinstance(value, random.Random):
        return value.getstate()
    if hasattr(type(value), "to_csv"):
        return value.to_csv()
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_content(each) for each in value.co_consts]
    if isinstance(value, ModuleType):
        file = Path(getattr(value, "__file__", None) or "")
        return file.read_bytes() if _is_users(value.__name__) and file.is_file() else _release(value.__name__)
    if isinstance(value, type | FunctionType) and not _is_users(value.__module__):
        return value.__module__, value.__qualname__, _release(value.__module__)
    return None


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return {key if isinstance(key, _PLAIN) else index: part for index, (key, part) in enumerate(value.items())}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, FunctionType):
        used = {name: value.__globals__[name] for name in sorted(_names(value.__code__) & value.__globals__.keys())}
        closed = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return {"code": value.__code__, "defaults": (value.__defaults__, value.__kwdefaults__), **closed, **used}
    if isinstance(value, type):
        members = {name: part for name, part in vars(value).items() if callable(part) or not name.startswith("__")}
        return {"bases": value.__bases__, **members}
    if isinstance(value, MethodType | staticmethod | classmethod):
        return {"function": value.__func__, "self": getattr(value, "__self__", None)}
    if isinstance(value, CellType):
        return {"value": value.cell_contents} if value != CellType() else {}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, property):
        return {"function": value.fget}
    return {"class": type(value), **_attributes(value)}


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes, without those that say where it has been rather than what it does."""
    if isinstance(value, gym.Env | gym.Space | LastCall | torch.optim.Optimizer):
        return {}
    if isinstance(value, BaseAlgorithm):
        return {"policy": value.policy}
    if isinstance(value, Brief):  # its data shows in the problems
        return {name: getattr(value, name, None) for name in ("layout", "utility", "predictor")}
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    passing = {"rng", "_rng", "training"} if isinstance(value, Agent) else {"training"}
    return {name: part for name, part in (slots | getattr(value, "__dict__", {})).items() if name not in passing}


def _names(code: CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


def _is_users(module: str | None) -> bool:
    """Whether a module is neither installed nor ours. A notebook's has no file, and is the user's."""
    package, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None)
    return package not in (*_OURS, *sys.stdlib_module_names) and not str(file).startswith(_LIBRARIES)


def _release(module: str | None) -> str:
    package = str(module).partition(".")[0]
    return "" if package in _OURS else str(getattr(sys.modules.get(package), "__version__", ""))


def users_files(*modules: str) -> dict[str, Path]:
    """The user's files behind `modules`, by module: their own, and those that they import in turn."""
    files: dict[str, Path] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in files and (spec := _users_spec(name)):
            files[name] = Path(str(spec.origin))
            waiting += _imports(files[name].read_bytes(), spec.parent)
    return files


def users_source(*modules: str) -> str:
    """A digest of `users_files`, in which comments and layout play no part."""
    files = sorted(users_files(*modules).items())
    return digest([(name, ast.dump(ast.parse(path.read_bytes()))) for name, path in files])


def _users_spec(name: str) -> ModuleSpec | None:
    """Where a module's source is, unless it is ours, an installed library's, or no module at all."""
    if name == "__main__":  # a script has no spec, and a notebook no file either
        script = getattr(sys.modules[name], "__file__", "")
        return ModuleSpec(name, None, origin=script) if script.endswith(".py") else None
    package = name.partition(".")[0]
    if package in _OURS or _is_installed(package):
        return None
    with suppress(ImportError, ValueError):
        spec = find_spec(name)
        return spec if spec and str(spec.origin).endswith(".py") else None
    return None


def _is_installed(package: str) -> bool:
    with suppress(ImportError, ValueError):
        return str(getattr(find_spec(package), "origin", None)).startswith(_LIBRARIES)
    return False


def _imports(source: bytes, package: str | None) -> Iterator[str]:
    """The modules that some source may import, with their parents."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
            with suppress(ImportError):
                prefix = resolve_name(base, package).split(".") if base else []
                for alias in node.names:
                    yield from accumulate([*prefix, *alias.name.split(".")], "{}.{}".format)


def weights(*players: Any) -> str:
    """A digest of the networks that agents or predictors hold."""
    holders = [holder for player in players for holder in (player, getattr(player, "predictor", None))]
    networks = [getattr(holder, name, None) for holder in holders for name in ("policy", "network")]
    tensors = [tensor for each in networks if isinstance(each, nn.Module) for tensor in each.state_dict().values()]
    return digest(b"".join(tensor.double().cpu().numpy().tobytes() for tensor in tensors))
