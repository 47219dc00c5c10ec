"""The steps of a training batch, told as Stable-Baselines3 tells those of a `VecEnv`."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bed_agents.tndp.training.rollout import Transition
from bed_envs.adapters.observations import ObservationSpace, observation_space, to_observation
from bed_envs.core.task import Task


class Reporter:
    """Keeps the return and length of each episode of a batch. Only `step_locals` and `infos` wait for the device."""

    def __init__(self, task: Task, size: int, device: torch.device) -> None:
        self.task, self.size, self.device, self.started = task, size, device, time.monotonic()
        self.space: ObservationSpace = observation_space(task.layout)
        self.start()

    def start(self) -> None:
        """Begin a batch."""
        self.latest: Transition | None = None
        self.returns, self.lengths = torch.zeros(2, self.size, device=self.device)
        self.running = self.was_running = torch.ones(self.size, dtype=torch.bool, device=self.device)

    def add(self, step: Transition | None) -> None:
        """Count a step. A batch of the warm-up has none: each of its problems is one state, and no action."""
        if step is not None:
            self.latest, self.was_running = step, self.running
            self.returns, self.lengths = self.returns + step.reward, self.lengths + self.running
            self.running = step.simulator.state.steps_left > 0

    def step_locals(self) -> dict[str, Any]:
        """What a callback finds in `locals` after a step, with one row for each problem."""
        if self.latest is None:
            return {"dones": np.full(self.size, True), "rewards": np.zeros(self.size), "infos": self.infos()}
        state, ended = self.latest.simulator.state, self.was_running & ~self.running
        actions = state.history_x[:, -1] if self.task.layout.continuous else self.latest.action
        arrays = {"actions": actions, "rewards": self.latest.reward, "dones": ended}
        told = {name: value.cpu().numpy() for name, value in arrays.items()}
        return told | {"new_obs": to_observation(state, self.space), "infos": self.infos(ended)}

    def infos(self, ended: Tensor | None = None) -> list[dict[str, Any]]:
        """Each episode's scores. Those that `ended (B,)` marks, or all, add `Monitor`'s summary and `is_success`."""
        if self.latest is None:
            return [{} for _ in range(self.size)]
        scores = {name: value.tolist() for name, value in self.latest.simulator.scores().items()}
        infos = [dict(zip(scores, row, strict=True)) for row in zip(*scores.values(), strict=True)]
        returns, lengths, seconds = self.returns.tolist(), self.lengths.tolist(), time.monotonic() - self.started
        for index in range(self.size) if ended is None else ended.nonzero()[:, 0].tolist():
            infos[index]["episode"] = {"r": returns[index], "l": int(lengths[index]), "t": round(seconds, 6)}
            if self.task.utility.is_binary:
                infos[index]["is_success"] = infos[index]["utility"] > 0.5
        return infos
