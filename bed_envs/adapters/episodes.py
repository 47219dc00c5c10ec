"""The NumPy face of the simulator, which the three env adapters share."""

from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded

from bed_envs.adapters.observations import Observation, action_space, observation_space, to_action, to_observation
from bed_envs.core.protocols import Predictor
from bed_envs.core.simulator import Simulator
from bed_envs.core.task import Task
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import BedError, check_choice, check_int
from bed_envs.support.seeding import stream


class Episodes:
    """`size` episodes of a task that start and end together. Every array has a leading axis of that size."""

    def __init__(
        self, task: Task, size: int, predictor: Predictor | None, render_mode: str | None, device: str = "cpu"
    ) -> None:
        check_choice("render_mode", render_mode, [None, "rgb_array"])
        if predictor is not None and not callable(predictor):
            raise BedError(f"predictor must be a GP, a TNDP's .predictor or another Predictor, not {predictor!r}.")
        layout = task.layout
        self.size = check_int("the number of envs, at this pool and history,", size, 1, layout.largest_batch)
        self.task, self.predictor, self.device = task, predictor, resolve_device(device)
        self.observation_space, self.action_space = observation_space(layout), action_space(layout)
        self._simulator: Simulator | None = None
        self._trace: list[dict[str, np.ndarray]] = []

    @property
    def simulator(self) -> Simulator:
        """The episodes in progress."""
        if self._simulator is None:
            raise ResetNeeded("Call reset() first.")
        return self._simulator

    def reset(self, rng: np.random.Generator) -> tuple[Observation, dict[str, np.ndarray]]:
        """Draw new problems, and return their observation and info."""
        self._simulator = None  # if the draw fails, the last episode must not pass for the new one
        problem = self.task.sample(self.size, stream(int(rng.integers(2**63)), "env", device=self.device))
        self._simulator, self._trace = Simulator(self.task, problem, self.predictor), []
        return self._look()

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, bool, dict[str, np.ndarray]]:
        """Run one action for each episode, and return the observation, the DUG, whether all ended, and the info."""
        simulator = self.simulator
        if simulator.done:
            raise ResetNeeded("The budget of experiments is spent. Call reset() to start another episode.")
        reward = simulator.step(to_action(actions, self.task.layout, self.size, self.device))
        observation, info = self._look()
        info["repeated"] = _copy(simulator.repeated)
        if simulator.done and self.task.utility.is_binary:
            info["is_success"] = info["utility"] > 0.5
        return observation, _copy(reward).astype(np.float64), simulator.done, info

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(B, N)`."""
        return _copy(self.simulator.state.action_mask)

    def render(self, index: int) -> np.ndarray:
        """A picture `(height, width, 3)` of one episode."""
        from bed_envs.adapters.render import picture

        trace = {name: [info[name][index] for info in self._trace] for name in ("expected_utility", "utility")}
        one = slice(index, index + 1)
        return picture(self.task, self.simulator.state[one].to("cpu"), self.simulator.truth[one].to("cpu"), trace)

    def _look(self) -> tuple[Observation, dict[str, np.ndarray]]:
        simulator = self.simulator
        info = {name: _copy(value) for name, value in simulator.scores().items()}
        self._trace.append({name: value.copy() for name, value in info.items()})
        info["decision"] = _copy(self.task.report(simulator.decision))
        return to_observation(simulator.state, self.observation_space), info


def info_of(info: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    """One episode's info, with Python scalars."""
    return {name: value[index].item() if value.ndim == 1 else value[index] for name, value in info.items()}


def _copy(value: torch.Tensor) -> np.ndarray:
    return value.cpu().numpy().copy()
