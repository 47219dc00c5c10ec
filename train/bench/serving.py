"""The speed of the environments, and the time and memory of one design."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch

from bed_agents.core.registry import make_agent
from bed_envs.support.devices import resolve_device
from bed_train.bench.timing import clock, median_seconds

DESIGNS = [("tndp", "DecisionAL-v0"), ("tndp", "TopK-v0"), ("ei", "TopK-v0")]


def env_steps(problems: int, device: str, seconds: float) -> dict[str, float]:
    """Steps a second on DecisionAL-v0 with the default GP reward, over whole episodes with their resets."""

    def rate(envs: list[Any], size: int, where: str = "cpu") -> float:
        def episode() -> None:
            for env in envs:
                env.reset()
            for row in range(10):
                for env in envs:
                    env.step(np.full(size, row))

        return 10 * size * len(envs) / median_seconds(episode, seconds, resolve_device(where))

    single = rate([gym.make("DecisionAL-v0")], 1)
    looped = rate([gym.make("DecisionAL-v0") for _ in range(problems)], 1)
    batched = rate([gym.make_vec("DecisionAL-v0", problems, device=device)], problems, device)
    return {"single": single, "looped": looped, "batched": batched, "speedup": batched / looped}


def random_steps(env_id: str, size: int, seconds: float, **options: Any) -> float:
    """Steps a second under uniform actions, resets included: of one env if `size` is 1, and else of a batched one."""
    env: Any = gym.make(env_id, **options) if size == 1 else gym.make_vec(env_id, size, **options)
    layout = env.unwrapped.task.layout
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(layout.horizon if size > 1 else max(layout.horizon, 200))]
    env.reset(seed=0)
    steps, start = 0, clock()
    while not steps or clock() - start < seconds:  # whole episodes, since a later step may cost more
        for action in actions:
            ended = env.step(action)[2]
            if size == 1 and ended:
                env.reset()
        steps += size * len(actions)
    return steps / (clock() - start)


def trial_steps(problems: int, device: str, seconds: float) -> dict[str, float]:
    """Steps a second on Trial-v0, where 6% of the actions are stop, so that episodes end and restart apart."""
    envs = gym.make_vec("Trial-v0", problems, device=device)
    actions = np.random.default_rng(0).choice(3, (20, problems), p=[0.47, 0.47, 0.06])
    envs.reset(seed=0)
    elapsed = median_seconds(lambda: [envs.step(each)[1] for each in actions], seconds, resolve_device(device))
    return {"batched": actions.size / elapsed}


def design(agent: str, env_id: str, pool: int, device: str, seconds: float) -> dict[str, float]:
    """The time of `predict` before an episode's last step, and the peak memory of a new process that does only that."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
        return process.submit(_design, agent, env_id, pool, device, seconds, torch.get_num_threads()).result()


def _design(name: str, env_id: str, pool: int, device: str, seconds: float, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    env = gym.make(env_id, n_candidates=pool)
    agent, (observation, _) = make_agent(name, env, device=device), env.reset(seed=0)
    for row in np.flatnonzero(observation["action_mask"])[:9]:
        observation = env.step(row)[0]
    milliseconds = 1000 * median_seconds(
        lambda: agent.predict(observation, deterministic=True), seconds, resolve_device(device)
    )
    return {"milliseconds": milliseconds, "peak_megabytes": _peak_kilobytes() / 1000}


def _peak_kilobytes() -> float:
    if sys.platform == "linux":  # getrusage would report the parent's peak, which a child inherits here
        with open("/proc/self/status") as status:
            return next(float(line.split()[1]) for line in status if line.startswith("VmHWM"))
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1000
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
