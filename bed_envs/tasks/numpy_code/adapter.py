"""The functions of a `ModelTask`, each made callable on batches of tensors if it is NumPy or SciPy code."""

from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor

from bed_envs.core.functions import is_slow, map_tensors
from bed_envs.core.mechanistic.prior import Prior
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream
from bed_envs.tasks.numpy_code.calls import Reader, as_distribution, as_numbers
from bed_envs.tasks.numpy_code.inspection import TRIAL_DRAWS, TRIAL_ITEMS, Inspection

_MAX_POOL = 256  # designs or decisions that one call is given, where it was asked for fewer
_NO_ITEMS = torch.zeros(1, 1, 1, dtype=torch.float64, device="cpu")


class NumpyAdapter:
    """Tries a model's functions on draws of its `prior`. What is written in torch, or is no function, is left as it is.

    Attributes:
        needs_float64: whether any function so far works only as NumPy code, which gets all the digits.
    """

    def __init__(self, prior: Prior, designs: Tensor, is_pool: bool) -> None:
        """`designs (N, D)` are in the user's units. If they are a pool, the functions will get no others."""
        self.needs_float64, self._designs, self._is_pool = False, designs, is_pool
        draws = prior.constrain(prior.sample(TRIAL_DRAWS, stream(0, "numpy trial")))
        self._draws = map_tensors(lambda each: each.double() if each.is_floating_point() else each, draws)

    def likelihood(self, function: Any) -> Any:
        """A function from parameters and designs to a distribution."""
        return self._adapted(function, as_distribution, self._designs, self._is_pool)

    def harm(self, function: Any) -> Any:
        """A function from parameters and designs to a number."""
        return self._adapted(function, as_numbers, self._designs, self._is_pool)

    def utility(self, function: Any, decisions: Tensor) -> Any:
        """A function from a decision and parameters to a number, which is tried on some of `decisions (K, ...)`."""
        if not callable(function):
            return function
        swapped = _Swapped(function)
        adapted = self._adapted(swapped, as_numbers, decisions, is_pool=True)
        return function if adapted is swapped else _Swapped(adapted)

    def estimate(self, function: Any) -> Any:
        """A function from parameters to numbers."""
        if callable(function):
            with suppress(BedError):  # it is tried with a leading axis more than it will get, so it may yet work
                ignoring = _IgnoringItems(function)
                adapted = self._adapted(ignoring, as_numbers, _NO_ITEMS[0, 0], is_pool=False)
                return function if adapted is ignoring else _WithoutItems(adapted)
        return function

    def _adapted(self, function: Any, read: Reader, items: Tensor, is_pool: bool) -> Any:
        if not callable(function):
            return function
        distinct = items.unique(dim=0)
        spaced = torch.linspace(0, len(distinct) - 1, min(len(distinct), TRIAL_ITEMS), device="cpu").long()
        pool = distinct if is_pool and len(distinct) <= _MAX_POOL else None
        adapted, needs_float64 = Inspection(function, read, self._draws, distinct[spaced], pool).adapted()
        self.needs_float64 |= needs_float64
        return adapted


class _Rearranged:
    """A function with other arguments, under the same name."""

    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function, self.is_slow = function, is_slow(function)


class _Swapped(_Rearranged):
    def __call__(self, first: Any, second: Any) -> Any:
        return self.function(second, first)


class _IgnoringItems(_Rearranged):
    def __call__(self, parameters: Any, items: Any) -> Any:
        return self.function(parameters)


class _WithoutItems(_Rearranged):
    def __call__(self, parameters: Any) -> Tensor:
        """The numbers `(B, S, ...)` for `parameters (B, S, ...)`."""
        first = next(iter(parameters.values())) if isinstance(parameters, dict) else parameters
        return self.function(map_tensors(lambda each: each[:, None], parameters), _NO_ITEMS.to(first.device))[:, 0]
