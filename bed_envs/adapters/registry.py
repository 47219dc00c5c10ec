"""Task ids, kept in Gymnasium's own registry."""

from __future__ import annotations

import inspect
import pickle
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from bed_envs.support.errors import BedError, check_choice, check_options
from bed_envs.support.importing import import_object

if TYPE_CHECKING:
    from bed_envs.core.task import Task

_ENTRY_POINT = "bed_envs.adapters.env:BEDEnv"
_MONITORS = ("Monitor", "RecordEpisodeStatistics")  # wrappers whose work the batched env's own monitor does
_ENV_OPTIONS = ("predictor", "render_mode", "fast_path", "draw_ahead", "belief")  # for the env, and not for its task
_COMMON_OPTIONS = {"price", "budget", "delay"}  # which every task takes, though its own signature may not
_VECTOR_OPTIONS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "autoreset_mode", "tensors")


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
    """Build the task of an id, without the Gymnasium adapter. Every task takes `price`, `budget` and `delay`."""
    from bed_envs.core.charges import set_price_and_budget

    build = task_factory(env_id) if factory is None else _resolve(factory)
    task_options, common = _split_options(env_id, build, options)
    task = build(**task_options)
    task.env_id, task.options = env_id.rpartition(":")[2], options
    task.remake = partial(make_task, env_id, **options)
    if (delay := common.pop("delay", None)) is not None:
        task.layout = replace(task.layout, delay=delay)
    set_price_and_budget(task, **common)
    return task


def _split_options(
    env_id: str, build: Callable[..., Task], options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for `build`, checked, and apart from them those common ones that `build` doesn't take."""
    parameters = inspect.signature(build).parameters
    common = {name: options[name] for name in (options.keys() - parameters) & _COMMON_OPTIONS}
    task_options = {name: value for name, value in options.items() if name not in common}
    check_options(env_id, build, task_options)
    return task_options, common


def make_env(env_id: str, default_split: str | None = None, **options: Any) -> gym.Env[Any, Any]:
    """`gym.make` with this project's messages. `default_split` applies if the task has splits and none is given."""
    build = task_factory(env_id)
    if default_split and "split" in inspect.signature(build).parameters:
        options = {"split": default_split, **options}
    _split_options(env_id, build, {name: value for name, value in options.items() if name not in _ENV_OPTIONS})
    with warnings.catch_warnings():  # a -v1 stands beside its -v0 here, and doesn't replace it
        warnings.filterwarnings("ignore", ".*is out of date", DeprecationWarning)
        return gym.make(env_id, **options)


def id_and_options(spec: EnvSpec) -> tuple[str, dict[str, Any]]:
    """The id and the options that make a batched env of the same task as the env of `spec`."""
    if "factory" not in spec.kwargs:
        raise BedError(f"{spec.id} is not a bed-envs environment.")
    wrappers = [wrapper.name for wrapper in spec.additional_wrappers if wrapper.name not in _MONITORS]
    if spec.max_episode_steps is not None:
        wrappers.append("TimeLimit")
    if wrappers or spec.kwargs.get("wrappers"):
        raise BedError(
            f"The batched env would skip the wrappers of this spec: {wrappers or spec.kwargs['wrappers']}. "
            "Pass env.unwrapped.spec, or use SB3's DummyVecEnv."
        )
    options = {name: value for name, value in spec.kwargs.items() if name not in _VECTOR_OPTIONS}
    return options.pop("env_id"), options


def task_of(env: Any) -> Task:
    """The task behind an id, an env or a vector env of either library. A task or a `Brief` is returned as it is."""
    task = make_task(env) if isinstance(env, str) else _task_and_predictor(env)[0]
    if task is None:
        raise BedError(f'{env!r} is not a bed-envs environment. Make one with gym.make("DecisionAL-v0").')
    return task


def predictor_of(env: Any) -> Any:
    """The predictor that an env was given in place of its task's, or None."""
    return _task_and_predictor(env)[1]


def _task_and_predictor(env: Any) -> tuple[Any, Any]:
    """An env's task and the predictor that it was given. Each is None if there is none."""
    inner = getattr(env, "unwrapped", env)
    if hasattr(inner, "layout") and hasattr(inner, "utility"):
        return inner, None
    if hasattr(inner, "task"):
        return inner.task, inner.episodes.predictor if hasattr(inner, "episodes") else None
    if hasattr(inner, "envs"):
        return _task_and_predictor(inner.envs[0])
    if hasattr(inner, "get_attr") and _runs_our_envs(inner):
        return _fetched_from_workers(inner)
    return None, None


def _runs_our_envs(envs: Any) -> bool:
    """Whether the workers of a vector env hold our envs. Asking for an attribute that they lack would end them."""
    if isinstance(envs, gym.vector.VectorEnv):
        return all(envs.call("has_wrapper_attr", "pickled_parts"))  # type: ignore[attr-defined]
    return envs.has_attr("pickled_parts")


def _fetched_from_workers(envs: Any) -> tuple[Any, Any]:
    """Copies of the task and the given predictor of a vector env's first worker process."""
    sent = envs.get_attr("pickled_parts")[0]
    if isinstance(sent, str):
        raise BedError(f"The task can't be sent from its worker process ({sent}). Pass an env from gym.make instead.")
    return pickle.loads(sent)


def _resolve(factory: str | Callable[..., Task]) -> Callable[..., Task]:
    return import_object(factory) if isinstance(factory, str) else factory
