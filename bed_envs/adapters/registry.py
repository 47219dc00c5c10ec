"""Task ids, kept in Gymnasium's own registry."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from bed_envs.support.errors import BedError, check_choice, check_options
from bed_envs.support.importing import import_object

if TYPE_CHECKING:
    from bed_envs.core.task import Task

_ENTRY_POINT = "bed_envs.adapters.env:BEDEnv"


def register_task(env_id: str, factory: str | Callable[..., Task]) -> None:
    """Make a task class, or its "module:name", available to `gym.make`, `gym.make_vec` and the commands."""
    gym.register(
        env_id,
        entry_point=_ENTRY_POINT,
        vector_entry_point="bed_envs.adapters.vector:BEDVectorEnv",
        kwargs={"env_id": env_id, "factory": factory},
    )


def env_ids() -> list[str]:
    """The ids of all registered tasks."""
    return [env_id for env_id, spec in gym.registry.items() if spec.entry_point == _ENTRY_POINT]


def task_factory(env_id: str) -> Callable[..., Task]:
    """The class or function behind an id. "module:Id-v0" imports the module first, as in Gymnasium."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_object(module)
    check_choice("environment", name, env_ids())
    return _resolve(gym.registry[name].kwargs["factory"])


def make_task(env_id: str, factory: str | Callable[..., Task] | None = None, **options: Any) -> Task:
    """Build the task of an id, without the Gymnasium adapter. Every task takes `price` and `budget`."""
    from bed_envs.core.costs import with_terms

    build = task_factory(env_id) if factory is None else _resolve(factory)
    own, terms = _sorted_options(env_id, build, options)
    task = build(**own)
    task.env_id, task.options = env_id.rpartition(":")[2], options
    task.remake = partial(make_task, env_id, **options)
    with_terms(task, **terms)
    return task


def _sorted_options(
    env_id: str, build: Callable[..., Task], options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that `build` takes, and the price and budget where it has none of its own."""
    named = inspect.signature(build).parameters
    terms: dict[str, Any] = {
        name: options[name] for name in ("price", "budget") if name in options and name not in named
    }
    own = {name: value for name, value in options.items() if name not in terms}
    check_options(env_id, build, own)
    return own, terms


def make_env(env_id: str, default_split: str | None = None, **options: Any) -> gym.Env[Any, Any]:
    """`gym.make` with this project's messages. `default_split` applies if the task has splits and none is given."""
    build = task_factory(env_id)
    if default_split and "split" in inspect.signature(build).parameters:
        options = {"split": default_split, **options}
    _sorted_options(env_id, build, {name: options[name] for name in options.keys() - {"predictor", "render_mode"}})
    with warnings.catch_warnings():  # a -v1 stands beside its -v0 here, and doesn't replace it
        warnings.filterwarnings("ignore", ".*is out of date", DeprecationWarning)
        return gym.make(env_id, **options)


def task_of(env: Any) -> Task:
    """The task behind an id, an env or a vector env of either library. A task or a brief stands for itself."""
    inner = make_task(env) if isinstance(env, str) else getattr(env, "unwrapped", env)
    if hasattr(inner, "layout") and hasattr(inner, "utility"):
        return inner
    if hasattr(inner, "task"):
        return inner.task
    if hasattr(inner, "get_attr"):
        return inner.get_attr("task")[0]
    raise BedError(f'{env!r} is not a bed-envs environment. Make one with gym.make("DecisionAL-v0").')


def predictor_of(env: Any) -> Any:
    """The predictor that an env was given in place of its task's, or None."""
    return getattr(getattr(getattr(env, "unwrapped", env), "episodes", None), "predictor", None)


def _resolve(factory: str | Callable[..., Task]) -> Callable[..., Task]:
    return import_object(factory) if isinstance(factory, str) else factory
