"""Training speed: updates against the dense network, and time from scratch to a given accuracy."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.flop_counter import FlopCounterMode

from bed_agents.tndp.encoders.attention import Attention
from bed_agents.tndp.parts import make_trainer
from bed_agents.tndp.sb3.algorithm import TNDP
from bed_agents.tndp.training.memory import KEPT_BYTES
from bed_envs.adapters.registry import make_env, make_task
from bed_envs.support.devices import resolve_device
from bed_envs.support.seeding import stream
from bed_train.bench.timing import clock, median_seconds
from bed_train.supervisor import validate

ENV_ID = "DecisionAL-v0"
LEVELS = (0.85, 0.93)  # of validation accuracy
# With the GP's features, which are the default, a network starts above both levels.
FROM_SCRATCH: dict[str, Any] = {"gp_features": False}
_MATRIX_SIZE = 1024  # of the product that shows what the device can do
_CPU_INTERVAL, _GPU_INTERVAL = 15.0, 3.0  # seconds of training between validations


def dense_pass(attention: Attention, tokens: Tensor, visible: Tensor) -> Tensor:
    """What `attention.linear_pass` gives, by torch's stock transformer under a full L x L mask."""
    length = tokens.shape[1]
    is_shared = bool(visible.all())  # one mask for the whole batch is faster, and so fairer to time
    keys = pad(visible[:1] if is_shared else visible, (0, length - visible.shape[1]))
    hidden = ~(keys[:, None] | torch.eye(length, device=tokens.device).bool())
    return attention(tokens, mask=hidden[0] if is_shared else hidden.repeat_interleave(attention.heads, 0))


def updates(preset: str, device: str, seconds: float) -> dict[str, float]:
    """Whole updates (sampling, rollout, backward pass and optimiser), with the linear encoder and the dense one."""
    agent = TNDP("TNDPPolicy", make_env(ENV_ID), preset, seed=0, device=device, warmup=0.0, **FROM_SCRATCH)
    episodes = agent.settings.batch_size

    trainer = make_trainer(make_task(ENV_ID), agent.policy.network, agent.policy.optimizer, agent.settings)
    rng, attention = stream(0, "bench", device=agent.device), agent.policy.network.encoder.attention
    assert attention is not None

    def update() -> None:
        trainer.update(rng, 0.0, lambda _: True)

    def timed(dense: bool) -> float:
        vars(attention)["linear_pass"] = partial(dense_pass if dense else Attention.linear_pass, attention)
        trainer.passes.kept_bytes = 0 if dense else KEPT_BYTES
        return median_seconds(update, seconds, agent.device)

    # The two take turns, so that a change in the machine's speed falls on both.
    dense, linear = np.median([(timed(True), timed(False)) for _ in range(3 if seconds else 1)], 0)
    with FlopCounterMode(display=False) as counter:
        update()
    matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, device=agent.device)
    matmul_seconds = median_seconds(lambda: matrix @ matrix, min(seconds, 1), agent.device)
    return {
        "episodes_per_second": episodes / linear,
        "dense_episodes_per_second": episodes / dense,
        "speedup": dense / linear,
        "gflops": counter.get_total_flops() / linear / 1e9,
        "matmul_gflops": 2 * _MATRIX_SIZE**3 / matmul_seconds / 1e9,
    }


class _Stopwatch(BaseCallback):
    """Validates every `interval` seconds, off the clock, and notes when each level of accuracy is first reached."""

    model: TNDP

    def __init__(self, interval: float, episodes: int) -> None:
        super().__init__()
        self.interval, self.episodes = interval, episodes
        self.started, self.next_validation = clock(), interval
        self.seconds_to = dict.fromkeys(LEVELS, math.inf)

    @property
    def has_reached_all(self) -> bool:
        return math.isfinite(self.seconds_to[LEVELS[-1]])

    def validate(self) -> None:
        elapsed = clock(self.model.device) - self.started
        accuracy = validate(self.model, make_task(ENV_ID), self.episodes)[:, -1].mean()
        for level in LEVELS:
            if accuracy >= level:
                self.seconds_to[level] = min(self.seconds_to[level], elapsed)
        self.started = clock(self.model.device) - elapsed
        self.next_validation = elapsed + self.interval

    def _on_rollout_end(self) -> None:
        if clock(self.model.device) - self.started >= self.next_validation:
            self.validate()

    def _on_step(self) -> bool:
        return not self.has_reached_all


def learning(preset: str, device: str, seeds: int, steps: int, episodes: int) -> dict[str, Any]:
    """Seconds from building the agent, compiling included, to each validation accuracy; infinite if never reached."""
    interval = _CPU_INTERVAL if resolve_device(device).type == "cpu" else _GPU_INTERVAL
    runs = []
    for seed in range(seeds):
        stopwatch = _Stopwatch(interval, episodes)
        TNDP("TNDPPolicy", make_env(ENV_ID), preset, seed=seed, device=device, **FROM_SCRATCH).learn(steps, stopwatch)
        if not stopwatch.has_reached_all:
            stopwatch.validate()
        runs.append(stopwatch.seconds_to)
    by_seed = {f"seconds_to_{level:.0%}": [run[level] for run in runs] for level in LEVELS}
    medians = {name: np.median(times) for name, times in by_seed.items()}
    return medians | {f"{name}_by_seed": times for name, times in by_seed.items()}
