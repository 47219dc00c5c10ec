"""Starting fast episodes, and showing a few of them as one batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from bed_envs.adapters.fast.episode import FastEpisode, Rules
from bed_envs.adapters.fast.selection import select_kernels
from bed_envs.adapters.fast.starts import FirstStates, Truths, first_states, truths
from bed_envs.adapters.general import GeneralBatch, GeneralPath, Info
from bed_envs.adapters.observations import Observation, checked_actions
from bed_envs.adapters.problems import Draw, torch_mode
from bed_envs.core.protocols import Follows
from bed_envs.core.simulator import Simulator
from bed_envs.core.task import Task
from bed_envs.support.kernels import NoKernel

# A larger batch is faster on the simulator, for some task with kernels. docs/speed.md has the measurements.
MAX_ENVS, _MAX_ENVS_WITHOUT_BELIEF, _MAX_ENVS_IN_PLACE_OF_REFITS = 16, 8, 1024
_MAX_KEPT_ANSWERS, _MAX_KEPT_COSTS = 4096, 1 << 20  # by `SharedCosts`; each answer is N costs


class FastPath:
    """Starts `FastEpisode`s in place of the `general` path's episodes. It raises `NoKernel` if it can't."""

    def __init__(self, general: GeneralPath, size: int, device: torch.device) -> None:
        task = general.task
        self.general = general
        self.predictor = task.predictor if general.predictor is None else general.predictor
        kernels = select_kernels(task, self.predictor)
        if device.type != "cpu" or general.tensors:
            raise NoKernel("the env works in tensors")
        if general.shows_belief and not task.utility.needs_belief:
            raise NoKernel("belief=True asks for a posterior that the decision does without")
        if size > (max_envs := _most_envs(task, self.predictor)):
            raise NoKernel(f"more than {max_envs} envs are faster on the batched simulator")
        row_costs = None if task.row_costs is None else task.row_costs.numpy(force=True)
        self.rules = Rules(task.layout, task.utility, kernels, row_costs, SharedCosts(task), general.shows_belief)
        self._converted: tuple[Draw, FirstStates, Truths] | None = None
        self._info_types: dict[str, np.dtype] = {}

    def start(self, draw: Draw, rows: range) -> FastBatch:
        """Episodes of the problems `rows` of a draw."""
        if self._converted is None or self._converted[0] is not draw:
            self._converted = draw, self._first_states(draw), truths(self.general.task, draw.truth)
        _, first, hidden = self._converted
        return FastBatch(self, [FastEpisode(self.rules, draw, index, first, hidden) for index in rows])

    def replayed(self, episode: FastEpisode) -> GeneralBatch:
        """The same episode on the simulator, as a batch of one. Asking again costs only the steps since."""
        if episode.replay is None:
            episode.replay = self.general.start(episode.draw, range(episode.index, episode.index + 1))
            episode.replay.infos()  # a picture plots the scores of every step
        for action in episode.actions[episode.replay.simulator.steps_taken :]:
            episode.replay.step(action)
            episode.replay.infos()
        return episode.replay

    def info_types(self, episode: FastEpisode) -> dict[str, np.dtype]:
        """The type of each column of a batch's `info`, as the simulator gives it."""
        if not self._info_types:
            self._info_types = {name: column.dtype for name, column in self.replayed(episode).infos().items()}
        return self._info_types

    def _first_states(self, draw: Draw) -> FirstStates:
        """The converted states of a new draw."""
        is_exact = getattr(self.predictor, "exact", False)
        if is_exact and self._converted is not None and self._converted[1].source is draw.state:
            return self._converted[1]  # some tasks always start from the same state
        with torch.inference_mode() if self.general.inference else torch.no_grad():
            return first_states(self.general.task, self.predictor, self.rules.kernels, self.general.space, draw.state)


def _most_envs(task: Task, predictor: Any) -> int:
    """The largest batch that is faster here than on the simulator."""
    if not task.utility.needs_belief:
        return _MAX_ENVS_WITHOUT_BELIEF
    # Where episodes restart at different steps, the simulator fits each treatment's GP anew at every step.
    refits_every_arm = task.layout.ends_early and task.layout.n_arms and isinstance(predictor, Follows)
    return _MAX_ENVS_IN_PLACE_OF_REFITS if refits_every_arm else MAX_ENVS


class FastBatch:
    """A few `FastEpisode`s, with the methods of a `GeneralBatch`."""

    def __init__(self, path: FastPath, episodes: list[FastEpisode]) -> None:
        self.path, self.episodes = path, episodes
        self._stacked: Observation = {}  # once it is filled, each episode keeps its observation in a row of it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stacked": {}}  # a copy of a view is no view

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, rows: slice) -> FastBatch:
        return FastBatch(self.path, self.episodes[rows])

    @property
    def ended(self) -> np.ndarray:
        """Which episodes have ended, `(B,)`."""
        return np.array([episode.ended for episode in self.episodes])

    @property
    def simulator(self) -> Simulator:
        """The episodes, replayed on a simulator. It is for reading: changing it doesn't change them."""
        return self.as_general().simulator

    def put(self, rows: np.ndarray, fresh: FastBatch) -> None:
        """Replace the episodes `rows (R,)` by R others."""
        for row, episode in zip(rows.tolist(), fresh.episodes, strict=True):
            self.episodes[row] = episode
            for name, array in self._stacked.items():
                array[row] = episode.shown[name]
                episode.shown[name] = array[row]

    def step(self, actions: Any) -> np.ndarray:
        """Run an action in each episode, and return the rewards. One that has ended ignores its action."""
        ignored = [index for index, episode in enumerate(self.episodes) if episode.ended]
        rows = checked_actions(actions, self.path.rules.layout, len(self), ignored).tolist()
        pairs = zip(self.episodes, rows, strict=True)
        return np.array([0.0 if episode.ended else episode.step(row) for episode, row in pairs])

    def observations(self) -> Observation:
        """What the agents see."""
        if not self._stacked:
            for name in self.episodes[0].shown:
                self._stacked[name] = np.array([episode.shown[name] for episode in self.episodes])
                for episode, row in zip(self.episodes, self._stacked[name], strict=True):
                    episode.shown[name] = row
        return {name: array.copy() for name, array in self._stacked.items()}

    def infos(self) -> Info:
        """The entries of `info`, as a column each."""
        infos, types = self.info_list(), self.path.info_types(self.episodes[0])
        return {name: np.array([info[name] for info in infos], dtype) for name, dtype in types.items()}

    def info_list(self) -> list[Info]:
        """An `info` for each episode."""
        return [episode.info() for episode in self.episodes]

    def action_masks(self) -> np.ndarray:
        """Which actions are open, `(B, N)`; with a price, stop is one more."""
        return np.array([episode.shown["action_mask"] for episode in self.episodes], bool)

    def picture(self, index: int) -> np.ndarray:
        """One episode as an image, `(height, width, 3)`."""
        return self.path.replayed(self.episodes[index]).picture(0)

    def as_general(self) -> GeneralBatch:
        """The same episodes on one simulator."""
        first, *others = map(self.path.replayed, self.episodes)
        if not others:
            return first
        with torch_mode(first.path.inference):
            joined = GeneralBatch(first.path, first.simulator[torch.zeros(len(self), dtype=torch.long)])
        for index, other in enumerate(others, 1):
            joined.put(np.array([index]), other)
        return joined

    def only_episode(self) -> FastEpisode:
        """The episode of a batch of one."""
        return self.episodes[0]


class SharedCosts:
    """`Task.costs_after` for one episode. It is a function of the rows that are done, so its answers are kept."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._known: dict[bytes, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"task": self.task, "_known": {}}

    def __call__(self, done: np.ndarray) -> np.ndarray:
        """The pool's costs `(N,)` once the rows `done (N,)` have been run."""
        key = done.tobytes()
        if key not in self._known:
            if len(self._known) >= min(_MAX_KEPT_ANSWERS, _MAX_KEPT_COSTS // len(done)):
                self._known.clear()
            self._known[key] = self.task.costs_after(torch.from_numpy(done)[None]).numpy(force=True).flatten()
        return self._known[key]
