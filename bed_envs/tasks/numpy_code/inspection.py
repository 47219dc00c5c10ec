"""Finding out, by trying it, whether a user's function is NumPy or SciPy code, and how much one call of it can take."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from bed_envs.core.functions import call_in_dtype, name_of
from bed_envs.support.distributions import validation
from bed_envs.support.dtypes import default_dtype
from bed_envs.support.errors import BedError
from bed_envs.tasks.numpy_code.calls import Batching, Convention, Reader
from bed_envs.tasks.numpy_code.function import CountedFunction, NumpyFunction, SlowFunction
from bed_envs.tasks.numpy_code.memo import Memo, rows_of

TRIAL_DRAWS, TRIAL_ITEMS = 11, 5  # which differ from each other, and from likely lengths of a parameter or a design
_COMPARED_DRAWS = 3
_LEAVING_TORCH = {"numpy", "__array__", "item", "tolist", "__float__", "__int__"}
_SOLVER_TOLERANCE = 0.02  # of a number's range, within which two ways of calling agree
_ROUNDING = 4  # steps of a floating type
_SUM_ROUNDING = 1e-4  # relative: a long sum in float32 may be taken in another order in a batch
_AS_IN_TORCH, _ON_ARRAYS = Convention(Batching.ALL, as_arrays=False), Convention(Batching.ALL, as_arrays=True)
# From the one that is least likely to work by accident. Arrays are faster than tensors in scalar code.
_CONVENTIONS = [Convention(batching, as_arrays) for batching in reversed(Batching) for as_arrays in (True, False)]


class _MethodRecorder(TorchFunctionMode):
    """Notes the names of the tensors' methods that are called inside."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Inspection:
    """The trial of a `function` of `draws (S, ...)` and distinct `items (Q, ...)`, whose values `read` takes.

    The `pool` has all the items that it will ever get, if they are few.
    """

    function: Callable[..., Any]
    read: Reader
    draws: Any
    items: Tensor
    pool: Tensor | None

    def adapted(self) -> tuple[Callable[..., Any], bool]:
        """The function as a model can call it, and whether it had to be adapted to work at all.

        One that is written in torch is returned as it is, even if it fails, since a later call says why. One that
        runs on a batch but mixes its draws, as `w / w.sum()` does, is taken to be written for one draw.
        """
        with validation(False), warnings.catch_warnings(action="ignore"):
            mixes_draws = False
            for dtype in (torch.float32, torch.float64):
                with suppress(Exception):
                    working = self._working_as_it_is(dtype)
                    if not (mixes_draws := call_in_dtype(self._mixes_draws, dtype, self.draws, self.items)):
                        return working, False
            with default_dtype(torch.float64):
                found = self._by_another_convention(adapts_torch=mixes_draws)
        return (self.function, False) if found is None else (found, True)

    def _working_as_it_is(self, dtype: torch.dtype) -> Callable[..., Any]:
        """The function, which takes tensors as a model gives them and returns torch's objects; or else it raises."""
        with _MethodRecorder() as recorder:
            returned = call_in_dtype(self.function, dtype, *self._arguments(_AS_IN_TORCH))
        if not isinstance(returned, Distribution | Tensor):
            raise TypeError
        if not recorder.names & _LEAVING_TORCH:
            return self.function
        self.read(returned, _AS_IN_TORCH.leading(len(self.items), TRIAL_DRAWS))
        uses_ufuncs = "__array_wrap__" in recorder.names
        return call_in_dtype(partial(self._leaving_torch, uses_ufuncs), dtype, self.draws, self.items)

    def _mixes_draws(self, draws: Any, items: Tensor) -> bool:
        """Whether its values at a draw depend on the other draws of the batch, and not on chance."""
        trial = replace(self, draws=draws, items=items)
        with suppress(Exception):
            function, together = trial._tried(_AS_IN_TORCH)
            alone = trial._table(function, 1, items)
            slack = _SOLVER_TOLERANCE * np.ptp(together, (0, 1)) + _SUM_ROUNDING * abs(alone)
            if (abs(together[:, :1] - alone) > slack).any():
                return _are_equal(trial._table(function, 1, items), alone)
        return False

    def _leaving_torch(self, uses_ufuncs: bool, draws: Any, items: Tensor) -> CountedFunction:
        """The function, which works on these tensors. NumPy's ufuncs warn about those, so they get arrays if it can."""
        trial = replace(self, draws=draws, items=items)
        if uses_ufuncs:
            with suppress(Exception):
                if _agree(trial._tried(_ON_ARRAYS)[1], trial._tried(_AS_IN_TORCH)[1]):
                    return trial._looping(_ON_ARRAYS) or NumpyFunction(self.function, _ON_ARRAYS, self.read)
        return trial._looping(_AS_IN_TORCH) or CountedFunction(self.function)

    def _by_another_convention(self, adapts_torch: bool) -> NumpyFunction | None:
        """The function under the convention that takes most at once, of those that agree with the plainest."""
        errors: dict[Convention, Exception] = {}
        best, reference = None, None
        for convention in _CONVENTIONS:
            if best is not None and best.convention.batching is convention.batching:
                continue
            try:
                candidate, table = self._tried(convention)
            except Exception as error:
                errors[convention] = error
                continue
            reference = table if reference is None else reference
            if _agree(table, reference):
                best = candidate
        if not adapts_torch and self._is_torch_code(works_somehow=best is not None):
            return None
        if best is None:
            raise self._failure(errors)
        if best.convention.batching is not Batching.ALL:
            return self._remembering(best)
        return self._looping(best.convention) or NumpyFunction(self.function, best.convention, self.read)

    def _is_torch_code(self, works_somehow: bool) -> bool:
        """Whether it never asks a tensor for plain numbers, and so is torch code with a mistake in it."""
        takes_tensors = False
        for batching in reversed(Batching):
            with _MethodRecorder() as recorder, suppress(Exception):
                returned = self.function(*self._arguments(Convention(batching, as_arrays=False)))
                if not isinstance(returned, Distribution | Tensor) and works_somehow:
                    return False
                takes_tensors = True
            if recorder.names & {*_LEAVING_TORCH, "__bool__"}:
                return False
        return takes_tensors or not works_somehow

    def _tried(self, convention: Convention) -> tuple[SlowFunction, np.ndarray]:
        """The function under a convention, and its numbers `(Q, S, L)` at a few of the draws."""
        candidate = SlowFunction(self.function, convention, self.read, (self._first(1), self._last))
        n_draws = TRIAL_DRAWS if convention.batching is Batching.ALL else _COMPARED_DRAWS
        return candidate, self._table(candidate, n_draws, self.items)[:, :_COMPARED_DRAWS]

    def _looping(self, convention: Convention) -> SlowFunction | None:
        """A function of whole batches as a slow one, if it loops over the draws, each apart from the others."""
        with suppress(Exception):
            if self._loops_over_draws(convention):
                candidate, together = self._tried(convention)
                if _are_equal(self._table(candidate, 1, self.items), together[:, :1]):
                    return self._remembering(candidate)
        return None

    def _loops_over_draws(self, convention: Convention) -> bool:
        """Whether each further draw takes further calls in Python. Unlike a time, that is the same on every run."""
        of_many, of_two = (self._work(convention, count, self._last) for count in (TRIAL_DRAWS, 2))  # one is special
        return of_many - of_two >= TRIAL_DRAWS - 2

    def _work(self, convention: Convention, n_draws: int, items: Tensor) -> int:
        """How many calls in Python one call of the function takes."""
        arguments = convention.arguments(self._first(n_draws), items)
        with _counting_calls() as calls:
            self.function(*arguments)
        return len(calls)

    def _remembering(self, function: SlowFunction) -> SlowFunction:
        """The `function`, having found out how its items bear on each other's values, and on each other's cost."""
        if function.convention.batching is not Batching.PAIR:
            function.is_separable = self._is_separable(function)
            if not function.is_separable or self._shares_a_solve(function.convention):
                function.pool = self.pool
        function.memo = Memo()
        return function

    def _shares_a_solve(self, convention: Convention) -> bool:
        """Whether all the further items take much less work than one further draw would."""
        of_one = of_a_draw = self._work(convention, 1, self._last)
        if convention.batching is Batching.ALL:
            of_a_draw = self._work(convention, 2, self._last) - of_one
        return self._work(convention, 1, self.items) - of_one < of_a_draw / 2

    def _is_separable(self, function: SlowFunction) -> bool:
        with suppress(BedError):  # a solver may refuse the time 0 alone
            alone = np.concatenate([self._table(function, 1, item) for item in self.items.split(1)])
            return _are_equal(alone, self._table(function, 1, self.items))
        return False

    @property
    def _last(self) -> Tensor:
        """The greatest item `(1, ...)`, which is least likely to be a special case."""
        return self.items[-1:]

    def _table(self, function: SlowFunction, n_draws: int, items: Tensor) -> np.ndarray:
        """The `function`'s numbers `(Q, S, L)` at the first draws, worked out afresh."""
        function.memo = Memo()
        return function.table(rows_of(self._first(n_draws), None), items[None])[0]

    def _first(self, count: int) -> Any:
        return rows_of(self.draws, slice(count))

    def _arguments(self, convention: Convention) -> tuple[Any, Any]:
        return convention.arguments(self.draws, self.items)

    def _failure(self, errors: dict[Convention, Exception]) -> BedError:
        """The error for NumPy code that works under no convention."""
        tried = {
            "one draw and one design or decision, as NumPy's numbers": Convention(Batching.PAIR, as_arrays=True),
            "one draw and an array of them": Convention(Batching.DRAW, as_arrays=True),
            "tensors with leading axes that broadcast, where you index from the end": _AS_IN_TORCH,
        }
        causes = [f"On {how}: {errors[convention]!s:.400}." for how, convention in tried.items()]
        advice = "Torch's distributions take an array as torch.as_tensor(array), and SciPy's take it as it is."
        return BedError(" ".join([f"The function {name_of(self.function)} failed.", *causes, advice]))


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=_ROUNDING * torch.finfo(torch.get_default_dtype()).eps, atol=0)


def _agree(table: np.ndarray, reference: np.ndarray) -> bool:
    """Whether the numbers that vary in two tables `(Q, S, L)` are the same, as nearly as a solver's would be."""
    table, reference = (each[..., np.ptp(each, (0, 1)) > 0] for each in (table, reference))
    if table.shape != reference.shape:
        return False
    return bool((abs(table - reference) <= _SOLVER_TOLERANCE * np.ptp(reference, (0, 1))).all())


@contextmanager
def _counting_calls() -> Iterator[list[str]]:
    """A list that gains an entry at each call of any function inside. It stays empty under a user's own profiler."""
    calls: list[str] = []
    if sys.getprofile() is not None:
        yield calls
        return
    sys.setprofile(lambda frame, event, argument: calls.append(event) if event.endswith("call") else None)
    try:
        yield calls
    finally:
        sys.setprofile(None)
