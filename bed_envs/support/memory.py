"""The project's one cache: a function's last answer."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

Answer = TypeVar("Answer")


class LastCall(Generic[Answer]):
    """`function`, which is not called again while its arguments, or the `key` of them, stay the same.

    Tensors and devices are the same when they are equal, and anything else when it is the same object.
    """

    def __init__(self, function: Callable[..., Answer], key: Callable[..., Sequence[Any]] | None = None) -> None:
        self.function, self.key = function, key
        self._last: tuple[Sequence[Any], Answer] | None = None

    def __call__(self, *arguments: Any) -> Answer:
        """The answer for these arguments."""
        key = arguments if self.key is None else self.key(*arguments)
        if self._last is None or not all(map(_same, key, self._last[0])):
            self._last = key, self.function(*arguments)
        return self._last[1]


def _same(a: Any, b: Any) -> bool:
    return a is b or (torch.equal(a, b) if isinstance(a, torch.Tensor) else isinstance(a, torch.device) and a == b)
