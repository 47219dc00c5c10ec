"""Torch's default floating type, which constants take."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import torch

_CHANGING = RLock()  # the default belongs to the process, so two threads must not change it at once


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make `dtype` the default inside."""
    with _CHANGING:
        before = torch.get_default_dtype()
        if before != dtype:
            torch.set_default_dtype(dtype)
            try:
                yield
            finally:
                torch.set_default_dtype(before)
            return
    yield
