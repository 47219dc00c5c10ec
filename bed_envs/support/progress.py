"""Telling a user what a long wait is for."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

FIRST_LINE_AFTER, LONGEST_SILENCE = 2.0, 30.0  # seconds
SLOW_AFTER = 5.0  # seconds of the library's own work
_PAUSE = 2.0  # seconds without a call, after which the next call starts a new piece of work
_BUSY_SHARE = 0.5  # of the time, which the function must take for the wait to be its own


@contextmanager
def saying_if_slow(line: str) -> Iterator[None]:
    """Write one line to stderr if the work inside is still going on after a few seconds."""
    timer = threading.Timer(SLOW_AFTER, print, [line], {"file": sys.stderr, "flush": True})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


class CallCounter:
    """Counts the calls of a function. Once a run of them has taken a while, it writes lines to stderr, ever rarer.

    How many calls a posterior or a plan will take is not known beforehand, so there is no bar.
    """

    def __init__(self, function: Any) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self._last_call = -float("inf")

    @contextmanager
    def calling(self, n_waiting: int = 0) -> Iterator[None]:
        """Count one call, made inside. `n_waiting` more are known to follow."""
        called = monotonic()
        if called - self._last_call > _PAUSE:
            self._start, self._n_calls, self._busy, self._next_line = called, 0, 0.0, FIRST_LINE_AFTER
        yield
        self._last_call = monotonic()
        self._n_calls += 1
        self._busy += self._last_call - called
        elapsed = self._last_call - self._start
        if elapsed >= self._next_line and self._busy > _BUSY_SHARE * elapsed:
            waiting = f", and at least {n_waiting:,} to go" if n_waiting else ""
            print(f"{self.name}: call {self._n_calls:,} after {elapsed:.0f} s{waiting}", file=sys.stderr, flush=True)
            self._next_line = elapsed + min(elapsed, LONGEST_SILENCE)
