"""Where an env's problems come from: the task's own sampler, which a small env asks for many at a time."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from bed_envs.adapters.own_samplers import has_own_step, is_users, shares_a_draw
from bed_envs.adapters.watch import Watch
from bed_envs.core.protocols import Enumerates
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.support.seeding import stream

_MAX_PROBLEMS, _MAX_NUMBERS = 256, 1 << 17  # in one call of the sampler
_MAX_USERS_PROBLEMS = 32  # likewise; fewer, since a change outside the task reaches only the next call


@dataclass(frozen=True, eq=False)
class Draw:
    """The problems of one call of the sampler. Nothing changes them, so the copies of an env share them."""

    state: State
    truth: Truth

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def problems(self, rows: range) -> Problem:
        """Some consecutive problems."""
        if len(rows) == len(self.state):
            return Problem(self.state, self.truth)
        return Problem(self.state[rows.start : rows.stop], self.truth[rows.start : rows.stop])


class ProblemSource:
    """Hands out batches of `size` problems. All that it gives follows from the generator that it is handed.

    A call of the sampler costs much the same for one problem as for dozens. So if it `draws_ahead`, it draws as many
    batches at once as it has handed out since the generator was new. The first two are therefore drawn alone, and a
    loop that seeds every reset wastes nothing. With `inference`, the sampler runs in torch's inference mode.

    A user's sampler is no longer asked ahead once it is seen to change its task, or to give a batch one shared draw.
    """

    def __init__(self, task: Task, size: int, device: torch.device, draws_ahead: bool, inference: bool) -> None:
        self.task, self.size, self.device, self.inference = task, size, device, inference
        self._max_batches = 1
        self._is_users = is_users(task)
        self._watch = Watch([])  # on a user's task, since the present draw was begun
        if draws_ahead and not has_own_step(task):
            most = _MAX_USERS_PROBLEMS if self._is_users else _MAX_PROBLEMS
            self._max_batches = max(min(most, _MAX_NUMBERS // _numbers_in_a_problem(task)) // size, 1)
        self._rng: np.random.Generator | None = None
        self._draw: Draw | None = None
        self._n_drawn = self._n_used = 0  # problems in the present draw
        self._n_batches = 0  # handed out since the generator was new

    def next_batch(self, rng: np.random.Generator, parameters: Any = None) -> tuple[Draw, range]:
        """The next `size` problems, as a draw and their rows in it. `parameters` fixes their truth."""
        if rng is not self._rng:
            self._rng, self._draw, self._n_batches = rng, None, 0
        if parameters is not None:
            return self._sample(rng, self.size, parameters), range(self.size)
        is_watched = self._is_users and self._max_batches > 1
        if is_watched and self._watch.has_changed():  # the user has changed it, and may do so before every reset
            self._n_batches, self._n_drawn = min(self._n_batches, 1), self._n_used
        if self._draw is None or self._n_used == self._n_drawn:
            count = self.size * min(max(self._n_batches, 1), self._max_batches)
            if is_watched:
                self._watch = Watch([self.task], looks_inside=True)
            earlier, self._draw = self._draw, self._sample(rng, count)
            self._n_drawn, self._n_used = count, 0
            if is_watched and not self._draws_independently(earlier, self._draw):
                self._max_batches, self._n_drawn = 1, self.size
        self._n_used += self.size
        self._n_batches += 1
        return self._draw, range(self._n_used - self.size, self._n_used)

    def _draws_independently(self, earlier: Draw | None, draw: Draw) -> bool:
        """Whether a user's sampler, as far as two draws show, keeps nothing and gives unrelated problems."""
        if self._watch.has_changed():
            return False
        if earlier is None:
            return True
        return not (shares_a_draw(draw.state, earlier.state) or shares_a_draw(draw.truth, earlier.truth))

    def _sample(self, rng: np.random.Generator, count: int, parameters: Any = None) -> Draw:
        generator = stream(int(rng.integers(2**63)), "env", device=self.device)
        with torch_mode(self.inference):
            problem = self.task.sample(count, generator)
            if parameters is not None:
                problem = self.task.with_parameters(problem, parameters, generator)
        return Draw(*problem)


def _numbers_in_a_problem(task: Task) -> int:
    """About how many numbers one problem needs: its designs, and a weight for each hidden state if it has those."""
    layout = task.layout
    n_hidden_states = len(task.predictor.prior) if isinstance(task.predictor, Enumerates) else 0
    return (layout.n_candidates + layout.capacity) * layout.design_dim + n_hidden_states


def torch_mode(inference: bool) -> AbstractContextManager[Any]:
    """Torch's inference mode, which skips its bookkeeping for gradients, or else the caller's mode."""
    return torch.inference_mode() if inference else nullcontext()
