"""What happens between the updates of a run: validation, checkpoints, the progress bar, and stopping on a signal."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from tqdm.auto import tqdm

from bed_agents.core.agent import Agent
from bed_agents.tndp.sb3.algorithm import TNDP
from bed_agents.tndp.training.ranks import agree
from bed_envs.core.protocols import Predictor
from bed_envs.core.task import Task
from bed_envs.support.numbers import format_number
from bed_envs.support.seeding import stream
from bed_eval.playing import Curves, batch_size, join, play
from bed_train.curve import VALIDATIONS, LearningCurve

CHECKPOINT, BEST = "checkpoint.zip", "best"
Validator = Callable[[Agent], float]  # an agent's mean score on validation problems


def validate(agent: Agent, task: Task, episodes: int) -> np.ndarray:
    """The realised net utility `(episodes, T + 1)` of an agent's own decisions on the validation problems."""
    return net_utility(validation_curves(agent, task, episodes, agent.predictor))


def validation_curves(agent: Agent, task: Task, episodes: int, predictor: Predictor | None) -> Curves:
    """Every score, with `predictor` deciding, on fixed problems that training and `compare` never draw."""
    size, device = batch_size(task.layout), getattr(agent, "device", "cpu")
    problems = (
        task.cases(start, min(size, episodes - start), stream(0, "validation", start, device=device))
        for start in range(0, episodes, size)
    )
    return join([play(task, agent, problem, predictor) for problem in problems])


def net_utility(curves: Curves, by_posterior: bool = False) -> np.ndarray:
    """The utility less any charges, `(episodes, T + 1)`: as realised, or as the deciding predictor expects it."""
    realised = curves.get("net_utility", curves["utility"])
    return realised - curves["utility"] + curves["expected_utility"] if by_posterior else realised


class Supervisor(BaseCallback):
    """Acts only between updates, so a checkpoint never holds half of one. Ranks that don't write pass no `folder`."""

    model: TNDP
    reads_locals = False  # so no step is copied to the host for it

    def __init__(self, folder: Path | None, validator: Validator | None, every: float, bar: tqdm) -> None:
        super().__init__()
        self.folder, self.validator, self.every, self.bar = folder, validator, every, bar
        self.signalled = self.stopping = False
        self._saved = time.monotonic()
        self._validated: int | None = None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn Ctrl-C and SIGTERM into a stop after the current update."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, lambda *_: setattr(self, "signalled", True)) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def save(self) -> None:
        """Write the checkpoint, and then the plain weights."""
        if self.folder is not None:
            self.model.save(self.folder / CHECKPOINT)
            self.model.export(self.folder)
        self._saved = time.monotonic()

    def report(self) -> None:
        """Validate, log the result, and keep the weights in the folder `BEST` if none have done better."""
        if self.folder is not None and self.validator is not None:
            utility = self.validator(self.model)
            self.logger.record("validation/utility", utility)
            self.model.dump_logs()
            curve, steps = LearningCurve(self.folder), self.model.num_timesteps
            if all(utility >= score for earlier, score in curve.points() if earlier != steps):
                self.model.export(self.folder / BEST)
            curve.add(steps, utility)
            tqdm.write(
                f"{steps:>11,} steps {self.model.seconds:6.0f} s   validation utility {format_number(utility, 4)}"
            )

    def _on_rollout_start(self) -> None:
        progress = 1 - self.model._current_progress_remaining
        self.bar.update(progress - self.bar.n)
        self.stopping = agree(self.signalled, self.model.device) > 0
        stage = int(progress * VALIDATIONS)
        if self._validated is not None and stage > self._validated:
            self.report()  # before the checkpoint, so that a resumed run misses none
        self._validated = stage
        if self.stopping or time.monotonic() - self._saved >= self.every:
            self.save()

    def _on_step(self) -> bool:
        return not self.stopping
