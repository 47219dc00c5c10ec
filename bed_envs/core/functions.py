"""Calling a user's function: in the precision that its numbers need, and with checks on what it returns."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bed_envs.support.densities import compact
from bed_envs.support.dtypes import default_dtype, users_dtype
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import FEW_NUMBERS, as_typed

_IN_PLACE = re.compile(r"[a-z].*_|__i(add|sub|mul|truediv|pow)__|__[gs]et__|__setitem__")  # or a property
_ROUNDING = 3e-8  # of a typical float32, as a share of its size
_NEGLIGIBLE = 1e-5  # an error, as a share of the differences that matter
_JUMP = 100  # negligible errors, beyond which an error is not rounding
_LEAST_SQUARABLE = 1e-15  # in float32


class Precision(Enum):
    """The floating type in which a function is called."""

    SINGLE = "float32, for which it was written"
    EITHER = "float32, which loses nothing in simulations; but float64 for the digits that a user told"
    DOUBLE = "float64"

    def dtype(self, told: bool = False) -> torch.dtype:
        """The type for one call, whose arguments may have been `told`."""
        is_double = self is Precision.DOUBLE or (told and self is Precision.EITHER)
        return torch.float64 if is_double else torch.float32


class _Widening(TorchFunctionMode):
    """Gives float64 for a function's own float32 tensors, so that it can multiply by them, and compare with them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        return func(*_mapped(_widened, args), **kwargs or {})


def name_of(function: Any) -> str:
    """A user's function as an error message names it."""
    name, code = getattr(function, "__qualname__", type(function).__name__), getattr(function, "__code__", None)
    return name if code is None else f"{name} ({code.co_filename}, line {code.co_firstlineno})"


def called(function: Callable[..., Any], dtype: torch.dtype, *arguments: Any) -> Any:
    """`function` of `arguments` in `dtype`. That is torch's default meanwhile, so that its constants have it too."""
    arguments = _mapped(lambda values: _cast(values, dtype), arguments)
    with default_dtype(dtype), _Widening() if dtype == torch.float64 else nullcontext():
        return function(*arguments)


def checked(
    function: Callable[..., Any],
    dtype: torch.dtype,
    shape: Sequence[int],
    *arguments: Any,
    more_axes: bool = False,
    spread: bool = False,
) -> Tensor:
    """What a user's `function` returns in `dtype`. It must be finite and of this `shape`, perhaps with `more_axes`.

    With `spread`, it may ignore an argument, and so have axes of length 1.
    """
    advice = "Its arguments come with leading axes that broadcast, so index from the end, as in design[..., 0]."
    try:
        values = called(function, dtype, *arguments).to(dtype)
    except Exception as error:
        raise BedError(f"The function {name_of(function)} failed: {error!r:.400}. {advice}") from error
    if not compact(values).sum().isfinite():
        raise BedError(f"{name_of(function)} returned NaN or infinity. It must be finite for all that it is given.")
    if spread and spreads(values.shape, shape):
        return values.expand(*shape)
    if values.shape[: len(shape) if more_axes else None] != tuple(shape):
        raise BedError(f"{name_of(function)} returned shape {tuple(values.shape)}, not {tuple(shape)}. {advice}")
    return values


def spreads(given: Sequence[int], due: Sequence[int]) -> bool:
    """Whether the shape `given` has the axes that are `due`, some perhaps of length 1."""
    return len(given) == len(due) and all(size in (1, full) for size, full in zip(given, due, strict=True))


@torch.no_grad()
def precision_of(
    function: Callable[..., Tensor],
    arguments: Sequence[Any],
    tolerance: Callable[[Tensor], float],
    is_needed: bool = False,
) -> Precision:
    """Try `function` in both types, and find whether float32 is off by more than `tolerance` of the float64 values.

    A difference that one step of float32 in the arguments removes is no lost digit, but a comparison such as
    `dose == torch.tensor([0.1, 0.2])`, which holds only in float32. With `is_needed`, the arguments need float64.
    """
    double, single = _tried(function, torch.float64, arguments), _tried(function, torch.float32, arguments)
    if double is None:
        return Precision.SINGLE
    if single is None or is_needed:
        return Precision.DOUBLE
    allowed, errors = tolerance(double), _distance(single, double)
    unexplained = errors
    for towards in (-math.inf, math.inf):
        stepped = _tried(function, torch.float32, _stepped(arguments, towards))
        if stepped is not None:
            unexplained = unexplained.where(_distance(stepped, double) > allowed, 0.0)
    rounding = _ROUNDING * double.nan_to_num(0.0, 0.0, 0.0).abs().mean()
    if unexplained.mean() > allowed or rounding > allowed:
        return Precision.DOUBLE
    if (errors.where(unexplained == 0, 0.0) > _JUMP * allowed).any():
        return Precision.SINGLE
    return Precision.DOUBLE if users_dtype() == torch.float64 else Precision.EITHER


def differences_along(*axes: int) -> Callable[[Tensor], float]:
    """A tolerance for values that matter by how they differ along each of these `axes`."""

    def tolerance(values: Tensor) -> float:
        deviations = [float(values.std(axis, correction=0).mean()) for axis in axes if axis < values.dim()]
        least = min((each for each in deviations if each > 0), default=0.0)
        return _NEGLIGIBLE * least if least > _LEAST_SQUARABLE else 0.0

    return tolerance


def _tried(function: Callable[..., Tensor], dtype: torch.dtype, arguments: Sequence[Any]) -> Tensor | None:
    """The values as float64, or None if the function doesn't work in `dtype`. A later, checked call says why."""
    try:
        values = called(function, dtype, *arguments).to(dtype).double()
    except Exception:
        return None
    return None if values.isnan().any() else values


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).abs().where(first != second, 0.0)  # two infinities are equal


def _stepped(arguments: Sequence[Any], towards: float) -> Any:
    """The arguments, moved to the next float32."""
    return _mapped(lambda values: values.float().nextafter(values.float().new_tensor(towards)), tuple(arguments))


def _widened(values: Tensor) -> Tensor:
    if values.dtype != torch.float32:
        return values
    if values.numel() > FEW_NUMBERS or values.requires_grad:
        return values.double()
    return as_typed(values).to(values.device)


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == dtype or 0 not in values.stride():
        return values.to(dtype)
    return compact(values).to(dtype).expand(values.shape)


def _mapped(change: Callable[[Tensor], Tensor], given: Any) -> Any:
    """The same tensor, dict, list or tuple, with a `change` to each floating tensor."""
    if isinstance(given, Tensor):
        return change(given) if given.is_floating_point() else given
    if isinstance(given, dict):
        return {name: _mapped(change, each) for name, each in given.items()}
    if type(given) in (list, tuple) or hasattr(given, "_make"):
        return getattr(given, "_make", type(given))([_mapped(change, each) for each in given])
    return given
