"""The NumPy face of the simulator, which the three env adapters share."""

from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium.error import ResetNeeded

from bed_envs.adapters.meter import count_steps
from bed_envs.adapters.observations import (
    Observation,
    action_space,
    as_array,
    observation_space,
    to_action,
    to_observation,
    to_tensors,
)
from bed_envs.core.costs import check_costs, open_actions
from bed_envs.core.protocols import Predictor
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task, predictor_for
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import check_choice, check_int
from bed_envs.support.memory import LastCall
from bed_envs.support.seeding import stream

_TRACED = ("expected_utility", "utility", "net_utility")


class Episodes:
    """`size` episodes of a task. Every array has a leading axis of that size.

    With `tensors`, observations, rewards, masks and infos are torch tensors on `device` in place of arrays.

    Attributes:
        ended: which episodes have ended. Without costs or a rule they all do so together.
    """

    def __init__(
        self,
        task: Task,
        size: int,
        predictor: Predictor | None,
        render_mode: str | None,
        device: str = "cpu",
        tensors: bool = False,
    ) -> None:
        check_choice("render_mode", render_mode, [None, "rgb_array"])
        layout = task.layout
        self.size = check_int("the number of envs, at this pool and history,", size, 1, layout.largest_batch)
        self.task, self.predictor, self.device = task, predictor_for(task, predictor), resolve_device(device)
        self.observation_space, self.action_space = observation_space(layout), action_space(layout)
        self._simulator: Simulator | None = None
        self._reserve: Simulator | None = None  # fresh episodes, drawn a batch at a time, for `restart`
        self._tensors, self._exact = tensors, predictor is None and getattr(task.predictor, "exact", False)
        self._start = LastCall(self._started, key=_state_alone)  # an exact belief depends on the state alone
        self._observe: Any = to_tensors if tensors else to_observation
        self._copy: Any = torch.clone if tensors else _to_array
        self._trace: deque[dict[str, torch.Tensor]] = deque(maxlen=layout.horizon + 1)
        self._age, self.ended = np.zeros(size, int), np.zeros(size, bool)

    @property
    def simulator(self) -> Simulator:
        """The episodes in progress."""
        if self._simulator is None:
            raise ResetNeeded("Call reset() first.")
        return self._simulator

    def reset(
        self, rng: np.random.Generator, options: Mapping[str, Any] | None = None
    ) -> tuple[Observation, dict[str, np.ndarray]]:
        """Draw new problems, and return their observation and info. The option `parameters` fixes their truth."""
        for name in options or ():
            check_choice("reset option", name, ["parameters"])
        self._simulator = self._reserve = None  # if the draw fails, the last episode must not pass for the new one
        with self._mode():
            self._simulator, self._age[:] = self._draw(rng, (options or {}).get("parameters")), 0
            return self._look()

    def restart(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Observation, dict[str, np.ndarray]]:
        """Replace the episodes `rows (R,)` by new ones, and return the observation and info of all."""
        with self._mode():
            self._replace(rows, rng)
            self._trace.pop()
            return self._look()

    def step(
        self, actions: Any, rng: np.random.Generator | None = None
    ) -> tuple[Observation, np.ndarray, bool, dict[str, np.ndarray]]:
        """Run one action for each episode, and return the observation, the reward, whether all ended, and the info.

        An episode that had ended already stands still or, given `rng`, is replaced by a new one.
        """
        simulator, waiting = self.simulator, self.ended.nonzero()[0]
        if len(waiting) == self.size:
            raise ResetNeeded(
                "The episode has ended: it stopped, or its budget is spent. Call reset() to start another."
            )
        count_steps(self.size - len(waiting))
        with self._mode():
            reward = simulator.step(to_action(actions, self.task.layout, self.size, self.device, waiting))
            self._age += 1
            if rng is not None and len(waiting):
                self._replace(waiting, rng)
            observation, info = self._look()
        ended = np.count_nonzero(self.ended)
        if self.task.utility.is_binary and ended:
            info["is_success"] = (info["utility"] > 0.5) & self._copy(simulator.ended)
        return observation, self._copy(reward.double()), bool(ended == self.size), info

    def action_masks(self) -> np.ndarray:
        """Which rows can still be queried, `(B, N)`; with a price, stop is one more."""
        return self._copy(open_actions(self.simulator.state, self.task.layout.can_stop))

    def render(self, index: int) -> np.ndarray:
        """A picture `(height, width, 3)` of one episode."""
        from bed_envs.adapters.render import picture

        steps = list(self._trace)[-1 - self._age[index] :]
        trace = {name: [float(scores[name][index]) for scores in steps] for name in _TRACED if name in steps[0]}
        one = slice(index, index + 1)
        return picture(self.task, self.simulator.state[one].to("cpu"), self.simulator.truth[one].to("cpu"), trace)

    def _draw(self, rng: np.random.Generator, parameters: Any = None) -> Simulator:
        draws = stream(int(rng.integers(2**63)), "env", device=self.device)
        problem = self.task.sample(self.size, draws)
        if parameters is not None:
            problem = self.task.with_parameters(problem, parameters, draws)
        return self._start(*problem).with_truth(problem[1]) if self._exact else self._started(*problem)

    def _started(self, state: State, truth: Truth) -> Simulator:
        check_costs(self.task, state)
        return Simulator(self.task, Problem(state, truth), self.predictor)

    def _mode(self) -> AbstractContextManager[Any]:
        """An exact predictor fits nothing, so torch can skip its bookkeeping, unless the user gets the tensors."""
        return torch.inference_mode() if self._exact and not self._tensors else nullcontext()

    def _replace(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        if self._reserve is None or len(self._reserve.state) < len(rows):
            self._reserve = self._draw(rng)
        self.simulator.put(torch.as_tensor(rows, device=self.device), self._reserve[: len(rows)])
        self._reserve, self._age[rows] = self._reserve[len(rows) :], 0

    def _look(self) -> tuple[Observation, dict[str, np.ndarray]]:
        simulator = self.simulator
        self._trace.append(scores := simulator.scores())
        ends_early = self.task.layout.ends_early
        self.ended = as_array(simulator.state.steps_left) <= 0 if ends_early else np.full(self.size, simulator.done)
        info = {name: self._copy(value) for name, value in scores.items()}
        info["decision"] = self._copy(self.task.report(simulator.decision))
        info["repeated"] = self._copy(simulator.repeated)
        return self._observe(simulator.state, self.observation_space), info


def info_of(info: dict[str, np.ndarray], index: int) -> dict[str, Any]:
    """One episode's info, with Python scalars."""
    return {name: value.item(index) if value.ndim == 1 else value[index] for name, value in info.items()}


def _state_alone(state: State, truth: Truth) -> tuple[State]:
    return (state,)


def _to_array(value: torch.Tensor) -> np.ndarray:
    return as_array(value).copy()
