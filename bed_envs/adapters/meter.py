"""Counting the steps that a training run takes, in all its threads and in the processes that it starts.

The count is the size of a file, to which each step appends a byte. The operating system keeps appends from mixing, and
an environment variable tells new processes where the file is. The byte says whether the step showed the belief.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bed_envs.support.errors import BedError

_VARIABLE = "BED_ENVS_METER"
_BUDGET, _STEPS = "budget", "steps"
_ALLOWANCE = 1.05  # an algorithm ends the rollout in which its budget runs out
_TOKEN = secrets.token_hex(8)


@dataclass
class Steps:
    """The steps that were taken under a `step_budget`, and how many of them showed the belief."""

    folder: Path
    final: bytes | None = None  # the file's content, once the file is gone

    @property
    def taken(self) -> int:
        """All the steps so far."""
        return len(self._marks())

    @property
    def with_belief(self) -> int:
        """Those of envs with `belief=True`."""
        return self._marks().count(True)

    def _marks(self) -> bytes:
        return (self.folder / _STEPS).read_bytes() if self.final is None else self.final


@contextmanager
def step_budget(budget: int) -> Iterator[Steps]:
    """Count the steps taken inside, and raise `BedError` once they pass a suite's `budget`. One runs at a time."""
    # Every run of this process uses one name, since a pool's workers and a fork server outlive a run.
    folder = Path(tempfile.gettempdir(), f"bed-envs-meter-{_TOKEN}-{os.getpid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / _BUDGET).write_text(str(budget))
    (folder / _STEPS).write_bytes(b"")
    os.environ[_VARIABLE] = str(folder)
    steps = Steps(folder)
    try:
        yield steps
    finally:
        steps.final = (folder / _STEPS).read_bytes()
        del os.environ[_VARIABLE]
        shutil.rmtree(folder, ignore_errors=True)
        _check(steps.taken, budget)  # a thread or a worker may have kept its error to itself, or died of it


def count_steps(steps: int, with_belief: bool = False) -> None:
    """Charge `steps` to the budget, if one is running."""
    folder = os.environ.get(_VARIABLE)
    if folder is None:
        return
    try:
        budget = int(Path(folder, _BUDGET).read_text())
        with Path(folder, _STEPS).open("ab", buffering=0) as file:
            file.write(bytes([with_belief]) * steps)
            taken = file.tell()
    except FileNotFoundError:  # this process has outlived the run that started it
        return
    _check(taken, budget)


def _check(taken: int, budget: int) -> None:
    if taken > _ALLOWANCE * budget:
        raise BedError(
            f"Training went past the suite's budget of {budget:,} steps. A function that has a parameter `steps` "
            "is given the budget. Its last rollout and its own evaluations in envs count too."
        )
