"""Calling a user's function: in the precision that its numbers need, and with checks on what it returns."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bed_envs.support.densities import unbroadcast
from bed_envs.support.dtypes import default_dtype, users_dtype
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import MAX_HAND_TYPED, as_typed

_IN_PLACE = re.compile(r"[a-z].*_|__i(add|sub|mul|truediv|pow)__|__[gs]et__|__setitem__")  # or a property
_ROUNDING = 3e-8  # of a typical float32, as a share of its size
_NEGLIGIBLE_ERROR = 1e-5  # an error, as a share of the differences that matter
_DISCONTINUITY = 100  # negligible errors, beyond which an error is not rounding
_LEAST_SQUARABLE = 1e-15  # in float32


class Precision(Enum):
    """The floating type in which a function is called."""

    SINGLE = "float32, for which it was written"
    EITHER = "float32, which loses nothing in simulations; but float64 for the exact values that a user gave"
    DOUBLE = "float64"

    def dtype(self, has_exact_values: bool = False) -> torch.dtype:
        """The type for one call. `has_exact_values` says that its designs carry all the digits that a user gave."""
        is_double = self is Precision.DOUBLE or (has_exact_values and self is Precision.EITHER)
        return torch.float64 if is_double else torch.float32


class _WidenToFloat64(TorchFunctionMode):
    """Gives float64 for a function's own float32 tensors, so that it can multiply by them, and compare with them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        return func(*_map_floats(_widened, args), **kwargs or {})


def name_of(function: Any) -> str:
    """A user's function as an error message names it."""
    function = inspect.unwrap(function)
    name, code = getattr(function, "__qualname__", type(function).__name__), getattr(function, "__code__", None)
    return name if code is None else f"{name} ({code.co_filename}, line {code.co_firstlineno})"


def is_slow(function: Any) -> bool:
    """Whether a model's function takes Python's time for each draw, so that what can do with fewer draws should."""
    return getattr(function, "is_slow", False)


def call_in_dtype(function: Callable[..., Any], dtype: torch.dtype, *arguments: Any) -> Any:
    """Call `function` with its `arguments` in `dtype`. That is torch's default meanwhile, so constants have it too."""
    arguments = _map_floats(lambda values: _cast(values, dtype), arguments)
    with default_dtype(dtype), _WidenToFloat64() if dtype == torch.float64 else nullcontext():
        return function(*arguments)


def checked_call(
    function: Callable[..., Any],
    dtype: torch.dtype,
    shape: Sequence[int],
    *arguments: Any,
    more_axes: bool = False,
    broadcast: bool = False,
) -> Tensor:
    """`call_in_dtype`, with a check that the values are finite and of this `shape`, perhaps with `more_axes`.

    With `broadcast`, it may ignore an argument, and so have axes of length 1.
    """
    advice = "Its arguments come with leading axes that broadcast, so index from the end, as in design[..., 0]."
    try:
        values = call_in_dtype(function, dtype, *arguments).to(dtype)
    except Exception as error:
        raise BedError(f"The function {name_of(function)} failed: {error!r:.400}. {advice}") from error
    if not math.isfinite(unbroadcast(values).sum().item()):
        raise BedError(f"{name_of(function)} returned NaN or infinity. It must be finite for all that it is given.")
    if broadcast and broadcasts_to(values.shape, shape):
        return values.expand(*shape)
    if values.shape[: len(shape) if more_axes else None] != tuple(shape):
        raise BedError(f"{name_of(function)} returned shape {tuple(values.shape)}, not {tuple(shape)}. {advice}")
    return values


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` has the axes of `target`, some perhaps of length 1."""
    return len(shape) == len(target) and all(size in (1, full) for size, full in zip(shape, target, strict=True))


@torch.no_grad()
def required_precision(
    function: Callable[..., Tensor],
    arguments: Sequence[Any],
    tolerance: Callable[[Tensor], float],
    is_needed: bool = False,
) -> Precision:
    """The type that `function` needs: float64 if float32 is off by more than the `tolerance` of the float64 values.

    A difference that one step of float32 in the arguments removes is no lost digit, but a comparison such as
    `dose == torch.tensor([0.1, 0.2])`, which holds only in float32. With `is_needed`, the arguments need float64.
    """
    double = _try_call(function, torch.float64, arguments)
    single = _try_call(function, torch.float32, arguments)
    if double is None:
        return Precision.SINGLE
    if single is None or is_needed:
        return Precision.DOUBLE
    allowed_error, errors = tolerance(double), _distance(single, double)
    unexplained = errors
    for towards in (-math.inf, math.inf):
        stepped = _try_call(function, torch.float32, _next_float32(arguments, towards))
        if stepped is not None:
            unexplained = unexplained.where(_distance(stepped, double) > allowed_error, 0.0)
    rounding = _ROUNDING * double.nan_to_num(0.0, 0.0, 0.0).abs().mean()
    if unexplained.mean() > allowed_error or rounding > allowed_error:
        return Precision.DOUBLE
    if (errors.where(unexplained == 0, 0.0) > _DISCONTINUITY * allowed_error).any():
        return Precision.SINGLE
    return Precision.DOUBLE if users_dtype() == torch.float64 else Precision.EITHER


def tolerance_along(*axes: int) -> Callable[[Tensor], float]:
    """A tolerance for `required_precision`: a small share of the values' least deviation along any of the `axes`."""

    def tolerance(values: Tensor) -> float:
        deviations = [float(values.std(axis, correction=0).mean()) for axis in axes if axis < values.dim()]
        least = min((each for each in deviations if each > 0), default=0.0)
        return _NEGLIGIBLE_ERROR * least if least > _LEAST_SQUARABLE else 0.0

    return tolerance


def _try_call(function: Callable[..., Tensor], dtype: torch.dtype, arguments: Sequence[Any]) -> Tensor | None:
    """The values as float64, or None if the function doesn't work in `dtype`. A later, checked call says why."""
    try:
        values = call_in_dtype(function, dtype, *arguments).to(dtype).double()
    except Exception:
        return None
    return None if values.isnan().any() else values


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).abs().where(first != second, 0.0)  # two infinities are equal


def _next_float32(arguments: Sequence[Any], towards: float) -> Any:
    """The arguments, moved to the next float32."""
    return _map_floats(lambda values: values.float().nextafter(values.float().new_tensor(towards)), tuple(arguments))


def _widened(values: Tensor) -> Tensor:
    """A float32 tensor in float64. A small one gets the decimals that were typed: 0.1, and not 0.10000000149."""
    if values.dtype != torch.float32:
        return values
    if values.numel() > MAX_HAND_TYPED or values.requires_grad:
        return values.double()
    return as_typed(values).to(values.device)


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, without copying along the axes on which they are only expanded."""
    if values.dtype == dtype:
        return values
    if 0 not in values.stride():
        return values.to(dtype)
    return unbroadcast(values).to(dtype).expand(values.shape)


def _map_floats(change: Callable[[Tensor], Tensor], given: Any) -> Any:
    """`map_tensors`, for the floating ones alone."""
    return map_tensors(lambda values: change(values) if values.is_floating_point() else values, given)


def map_tensors(change: Callable[[Tensor], Any], given: Any) -> Any:
    """The same tensor, dict, list or tuple, with a `change` to each tensor."""
    if isinstance(given, Tensor):
        return change(given)
    if isinstance(given, dict):
        return {name: map_tensors(change, each) for name, each in given.items()}
    if type(given) in (list, tuple) or hasattr(given, "_make"):
        return getattr(given, "_make", type(given))([map_tensors(change, each) for each in given])
    return given
