"""Torch's default floating type. A user may make it float64, and the library's tensors stay float32 all the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from threading import Lock
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
_PACKAGES = ("bed_envs", "bed_agents", "bed_eval", "bed_train")

_changing = Lock()  # the default belongs to the process, and so to all its threads
_defaults: dict[object, torch.dtype] = {}  # while any is in force: the user's under None, and then each that was asked


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make `dtype` the default inside."""
    if torch.get_default_dtype() == dtype and not _defaults:
        yield
        return
    with _changing:
        _defaults.setdefault(None, torch.get_default_dtype())
        _defaults[key := object()] = dtype
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        with _changing:
            del _defaults[key]
            torch.set_default_dtype(next(reversed(_defaults.values())))
            if len(_defaults) == 1:
                _defaults.clear()


def users_dtype() -> torch.dtype:
    """The default as the user has set it."""
    return _defaults.get(None, torch.get_default_dtype())


def in_float32(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """`function`, which runs with float32 as the default."""

    @wraps(function)
    def held(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Answer:
        if torch.get_default_dtype() is torch.float32:
            return function(*arguments, **keywords)
        with default_dtype(torch.float32):
            return function(*arguments, **keywords)

    return held


def in_users_dtype(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """A user's `function`, which runs with the user's default, whoever calls it."""

    @wraps(function)
    def held(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Answer:
        with default_dtype(users_dtype()):
            return function(*arguments, **keywords)

    return held


def hold_dtype(kind: type, users: Callable[[Any], Any] = in_float32) -> None:
    """Make the constructor and public methods of a class and our bases run `in_float32`; a user's, as `users` says."""
    for each in kind.__mro__:
        is_ours = each.__module__.partition(".")[0] in _PACKAGES
        is_protocol = vars(each).get("_is_protocol", False)
        if (is_ours or each is kind) and not is_protocol and "_holds_dtype" not in vars(each):
            _wrap_methods(each, in_float32 if is_ours else users)


def _wrap_methods(kind: Any, wrap: Callable[[Any], Any]) -> None:
    kind._holds_dtype = True
    for name, member in list(vars(kind).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if isinstance(member, FunctionType):
            setattr(kind, name, wrap(member))
        elif isinstance(member, classmethod):
            setattr(kind, name, classmethod(wrap(member.__func__)))
