"""Finding the wrappers that code which runs the simulator itself would skip."""

from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor

_ONLY_WATCH = {
    *(Monitor, VecMonitor, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics),
}


class _MatchesActive(type):
    def __instancecheck__(cls, env: Any) -> bool:
        return type(env) not in _ONLY_WATCH


class _Active(metaclass=_MatchesActive):
    """What `env_is_wrapped` is asked for, so that it finds any wrapper that does more than watch."""


def skipped_wrappers(env: Any) -> list[str]:
    """The names of the wrappers around an env or a vector env that may change observations, actions or rewards."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper | VecEnvWrapper):
        inner = env.venv if isinstance(env, VecEnvWrapper) else env.env
        return [type(env).__name__] * isinstance(env, _Active) + skipped_wrappers(inner)
    if hasattr(env, "envs"):
        return skipped_wrappers(env.envs[0])
    in_workers = isinstance(env, VecEnv) and any(env.env_is_wrapped(_Active))  # type: ignore[arg-type]
    return ["a wrapper in the worker processes"] * in_workers
