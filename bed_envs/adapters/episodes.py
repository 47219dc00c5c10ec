"""What the three env adapters share: a batch of episodes, their supply of problems, and the choice of a path."""

from collections.abc import Mapping
from operator import is_not
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from bed_envs.adapters.belief import space_with_belief
from bed_envs.adapters.fast.path import MAX_ENVS, FastBatch, FastPath
from bed_envs.adapters.fast.selection import is_built_from_kernels, parts_to_watch
from bed_envs.adapters.general import GeneralBatch, GeneralPath
from bed_envs.adapters.meter import count_steps
from bed_envs.adapters.observations import action_space, observation_space
from bed_envs.adapters.problems import ProblemSource
from bed_envs.adapters.watch import Watch
from bed_envs.core.protocols import Predictor
from bed_envs.core.simulator import Simulator
from bed_envs.core.task import Task, predictor_for
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import check_choice, check_flag, check_int
from bed_envs.support.kernels import NoKernel

Batch = FastBatch | GeneralBatch
ENDED = "The episode has ended: it stopped, or its budget is spent. Call reset() to start another."


class Episodes:
    """`size` episodes of a task, on the fast path if it can serve them and on the general path otherwise.

    The path is chosen again whenever an episode starts after the task, the predictor or one of their methods has been
    replaced. It changes neither the problems nor, beyond rounding, the results.

    Args:
        predictor: what stands in for the task's own, if anything.
        tensors: return torch tensors on `device` in place of NumPy arrays.
        fast_path: whether the fast path may be taken.
        draw_ahead: whether a small batch may draw the problems of many resets at once.
        belief: whether observations also hold the posterior's mean and standard deviation.
    """

    _reserve: Batch | None  # episodes that have not begun, for `restart`
    _n_taken: int  # from the reserve
    _fast: FastPath | None
    _why_not_fast: str | None

    def __init__(
        self,
        task: Task,
        size: int,
        predictor: Predictor | None,
        render_mode: str | None,
        device: str = "cpu",
        tensors: bool = False,
        fast_path: bool = True,
        draw_ahead: bool = True,
        belief: bool = False,
    ) -> None:
        check_choice("render_mode", render_mode, [None, "rgb_array"])
        self.size = check_int("the number of envs, at this pool and history,", size, 1, task.layout.largest_batch)
        self.task, self.predictor, self.device = task, predictor_for(task, predictor), resolve_device(device)
        self.shows_belief = check_flag("belief", belief)
        self._state_space, self.action_space = observation_space(task.layout), action_space(task.layout)
        self.observation_space = space_with_belief(task) if belief else self._state_space
        self._tensors = tensors
        self._may_be_fast = check_flag("fast_path", fast_path)
        self._may_draw_ahead = check_flag("draw_ahead", draw_ahead) and size <= MAX_ENVS
        self._running: Batch | None = None
        self._choose_path()
        self._renew_problems()

    @property
    def running(self) -> Batch:
        """The episodes in progress, which give their observations, infos, masks and pictures."""
        if self._running is None:
            raise ResetNeeded("Call reset() first.")
        return self._running

    @property
    def simulator(self) -> Simulator:
        """The episodes in progress, as a simulator. On the fast path it is a replay of them, for reading."""
        return self.running.simulator

    @property
    def why_not_fast(self) -> str | None:
        """Why new episodes take the general path, or None if they take the fast one."""
        self._follow_changes()
        return self._why_not_fast

    def reset(self, rng: np.random.Generator, options: Mapping[str, Any] | None = None) -> None:
        """Start a new episode in every place. The option `parameters` fixes their truth."""
        for name in options or ():
            check_choice("reset option", name, ["parameters"])
        self._running = self._reserve = None  # if the draw fails, the last episode must not pass for the new one
        self._follow_changes()
        self._running = self._start_batch(rng, options.get("parameters") if options else None)

    def restart(self, rows: np.ndarray, rng: np.random.Generator) -> None:
        """Start a new episode in the places `rows (R,)`."""
        self._follow_changes()
        if self._reserve is None or len(self._reserve) - self._n_taken < len(rows):
            self._reserve, self._n_taken = self._start_batch(rng), 0
        running, fresh = self.running, self._reserve[self._n_taken : self._n_taken + len(rows)]
        self._n_taken += len(rows)
        if isinstance(running, FastBatch) and isinstance(fresh, FastBatch):
            running.put(rows, fresh)
        else:  # where the two paths meet, the episodes go on on the simulator
            self._running = running.as_general()
            self._running.put(rows, fresh.as_general())

    def step(self, actions: Any) -> Any:
        """Run an action in each episode, and return the rewards `(B,)`. One that has ended ignores its action."""
        n_running = self.size - int(np.count_nonzero(self.running.ended))
        if not n_running:
            raise ResetNeeded(ENDED)
        count_steps(n_running, self.shows_belief)
        return self.running.step(actions)

    def _start_batch(self, rng: np.random.Generator, parameters: Any = None) -> Batch:
        draw, rows = self._problems.next_batch(rng, parameters)
        if rows.start == 0:  # the sampler has just run, and may have changed its own task; its problems still hold
            self._watch.accept()
            if self._has_other_parts():
                self._choose_path()
        if self._fast is not None:
            try:
                return self._fast.start(draw, rows)
            except NoKernel as refusal:
                self._fast, self._why_not_fast = None, str(refusal)
        return self._general.start(draw, rows)

    def _follow_changes(self) -> None:
        """If the user has changed the task or the predictor, drop all that was prepared for them as they were."""
        if self._has_other_parts() or self._watch.has_changed():
            self._choose_path()
            self._renew_problems()

    def _has_other_parts(self) -> bool:
        """Whether a predictor, the utility or the layout has been replaced since the path was chosen."""
        return any(map(is_not, self._parts(), self._chosen_for))

    def _parts(self) -> tuple[object, ...]:
        return self.predictor, self.task.predictor, self.task.utility, self.task.layout

    def _choose_path(self) -> None:
        self._chosen_for = self._parts()
        self._watch = Watch(parts_to_watch(self.task, self.predictor))
        self._general = GeneralPath(self.task, self.predictor, self._state_space, self._tensors, self.shows_belief)
        self._fast, self._why_not_fast = None, "fast_path=False"
        if self._may_be_fast:
            try:
                self._fast, self._why_not_fast = FastPath(self._general, self.size, self.device), None
            except NoKernel as refusal:
                self._why_not_fast = str(refusal)

    def _renew_problems(self) -> None:
        # The task's own parts decide this, and not the path, so that one seed gives both paths the same problems.
        draws_ahead = self._may_draw_ahead and is_built_from_kernels(self.task)
        self._problems = ProblemSource(self.task, self.size, self.device, draws_ahead, self._general.inference)
        self._reserve = None


def is_success(info: Mapping[str, Any]) -> Any:
    """Whether a decision that is right or wrong was right, from one episode's `info` or a batch's."""
    return info["utility"] > 0.5
