"""The general path: any task and any predictor, on any device, through the batched `Simulator`."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bed_envs.adapters.belief import belief_parts
from bed_envs.adapters.observations import (
    Observation,
    ObservationSpace,
    as_array,
    to_action,
    to_observation,
    to_tensors,
)
from bed_envs.adapters.problems import Draw, torch_mode
from bed_envs.core.constraints import Constraints
from bed_envs.core.protocols import Predictor
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import Problem, State
from bed_envs.core.task import Task

Info = dict[str, Any]
_PLOTTED = ("expected_utility", "utility", "net_utility")


class GeneralPath:
    """Starts episodes on the simulator. With `tensors`, they return tensors on the device in place of arrays.

    Attributes:
        space: that of the observations, but for the belief, which is added to them if `shows_belief`.
        inference: whether torch may skip its bookkeeping for gradients. An exact predictor fits nothing, so it may,
            unless the user gets the tensors.
    """

    def __init__(
        self, task: Task, predictor: Predictor | None, space: ObservationSpace, tensors: bool, shows_belief: bool
    ) -> None:
        self.task, self.predictor, self.space, self.tensors = task, predictor, space, tensors
        self.shows_belief = shows_belief
        self._is_exact = predictor is None and getattr(task.predictor, "exact", False)
        self.inference = self._is_exact and not tensors
        self._assessed: tuple[State, Simulator] | None = None

    def start(self, draw: Draw, rows: range) -> GeneralBatch:
        """Episodes of the problems `rows` of a draw."""
        with torch_mode(self.inference):
            if not self._is_exact:
                return GeneralBatch(self, self._simulator(draw.problems(rows)))
            # An exact belief depends on the state alone, so a state that comes again is not assessed again.
            if self._assessed is None or self._assessed[0] is not draw.state:
                self._assessed = draw.state, self._simulator(Problem(draw.state, draw.truth))
            simulator = self._assessed[1].with_truth(draw.truth)
            is_whole = len(rows) == len(draw.state)
            return GeneralBatch(self, simulator if is_whole else simulator[rows.start : rows.stop])

    def _simulator(self, problem: Problem) -> Simulator:
        constraints = Constraints.of(self.task)
        constraints.check_costs(problem.state)
        return Simulator(self.task, problem, self.predictor)


class GeneralBatch:
    """Episodes in progress on one `Simulator`. Every array has a row for each.

    Attributes:
        ended: which have ended. Without costs or a rule they all do so together.
    """

    def __init__(self, path: GeneralPath, simulator: Simulator, ended: np.ndarray | None = None) -> None:
        self.path, self.simulator, self._device = path, simulator, simulator.spent.device
        self.ended = self._find_ended() if ended is None else ended
        self._n_steps = 0
        self._started_at = np.zeros(len(self.ended), int)  # the number of steps before each episode's first
        # The scores after each of the last steps, for pictures. The newest are worked out when they are first needed.
        self._scores: deque[dict[str, Tensor]] = deque([{}], maxlen=path.task.layout.horizon + 1)

    def __len__(self) -> int:
        return len(self.ended)

    def __getitem__(self, rows: slice) -> GeneralBatch:
        """Some of the episodes, which must not have begun."""
        with torch_mode(self.path.inference):
            return GeneralBatch(self.path, self.simulator[rows], self.ended[rows])

    def put(self, rows: np.ndarray, fresh: GeneralBatch) -> None:
        """Replace the episodes `rows (R,)` by R others."""
        with torch_mode(self.path.inference):
            self.simulator.put(torch.as_tensor(rows, device=self._device), fresh.simulator)
        self.ended = self.ended.copy()
        self.ended[rows] = fresh.ended
        self._started_at[rows] = self._n_steps
        self._scores[-1] = {}

    def step(self, actions: Any) -> Any:
        """Run an action in each episode, and return the rewards in float64. One that has ended stands still."""
        path, simulator, ignored = self.path, self.simulator, self.ended.nonzero()[0]
        with torch_mode(path.inference):
            rewards = simulator.step(to_action(actions, path.task.layout, self.ended.size, self._device, ignored))
            self._scores.append({} if len(ignored) else simulator.scores())  # those that had ended will be replaced
        self.ended = self._find_ended()
        self._n_steps += 1
        return rewards.to(torch.float64, copy=True) if path.tensors else as_array(rewards).astype(float)

    def observations(self) -> Any:
        """What the agents see."""
        path, simulator = self.path, self.simulator
        observe: Any = to_tensors if path.tensors else to_observation
        observations = observe(simulator.state, path.space)
        if not path.shows_belief:
            return observations
        with torch_mode(path.inference), torch.no_grad():
            belief = belief_parts(*path.task.utility.summary(simulator.state, simulator.belief, simulator.predictor))
        return observations | {name: part if path.tensors else as_array(part) for name, part in belief.items()}

    def infos(self) -> Info:
        """The entries of `info`, as a column each."""
        if self.path.tensors:
            return {name: column.clone() for name, column in self.info_tensors().items()}
        return {name: as_array(column).copy() for name, column in self.info_tensors().items()}

    def info_list(self) -> list[Info]:
        """An `info` for each episode, with Python's own numbers."""
        infos = self.infos()
        columns = [column.tolist() if column.ndim == 1 else column for column in infos.values()]
        return [dict(zip(infos, row, strict=True)) for row in zip(*columns, strict=True)]

    def action_masks(self) -> Any:
        """Which actions are open, `(B, N)`; with a price, stop is one more."""
        mask = self.path.task.layout.actions.mask(self.simulator.state)
        return mask.clone() if self.path.tensors else as_array(mask).copy()

    def picture(self, index: int) -> np.ndarray:
        """One episode as an image, `(height, width, 3)`."""
        from bed_envs.adapters.render import picture

        steps = [scores for scores in list(self._scores)[self._started_at[index] - self._n_steps - 1 :] if scores]
        curves = {name: [float(scores[name][index]) for scores in steps] for name in _PLOTTED if name in steps[0]}
        episode = slice(index, index + 1)
        state, truth = self.simulator.state[episode], self.simulator.truth[episode]
        return picture(self.path.task, state.to("cpu"), truth.to("cpu"), curves)

    def as_general(self) -> GeneralBatch:
        """The batch itself."""
        return self

    def only_episode(self) -> GeneralEpisode:
        """A batch of one, without its batch axis."""
        return GeneralEpisode(self)

    def info_tensors(self) -> dict[str, Tensor]:
        """The entries of `info`, as the simulator's own tensors."""
        simulator = self.simulator
        if not self._scores[-1]:
            with torch_mode(self.path.inference):
                self._scores[-1] = simulator.scores()
        return self._scores[-1] | {
            "decision": self.path.task.report(simulator.decision),
            "repeated": simulator.repeated,
        }

    def _find_ended(self) -> np.ndarray:
        simulator = self.simulator
        if self.path.task.layout.ends_early:
            return as_array(simulator.state.steps_left) <= 0
        ended = np.empty(simulator.spent.shape, bool)
        ended.fill(simulator.done)
        return ended


class GeneralEpisode:
    """The one episode of a batch of one, with the methods of a `FastEpisode`."""

    def __init__(self, batch: GeneralBatch) -> None:
        self.batch = batch

    @property
    def ended(self) -> bool:
        """Whether the episode has ended."""
        return self.batch.ended.item()

    def step(self, action: Any) -> float:
        """Run one action, and return its reward."""
        return self.batch.step(action).item()

    def observation(self) -> Observation:
        """What the agent sees."""
        return {name: array[0] for name, array in self.batch.observations().items()}

    def info(self) -> Info:
        """The scores, the decision, and whether the last action was wasted."""
        columns = self.batch.info_tensors()
        return {name: each.item() if each.ndim == 1 else as_array(each)[0].copy() for name, each in columns.items()}

    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The designs and the results so far. The results are in float64 where float32 would blur them."""
        state = self.batch.simulator.state
        results = state.exact_history()[1] if state.blurs_results() else state.history_y
        return state.history_x[state.history_mask].numpy(), results[state.history_mask].numpy()
