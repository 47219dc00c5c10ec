"""The levels of a hierarchical prior: parameters whose distribution is a function of other parameters."""

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bed_envs.core.functions import call_in_dtype, name_of
from bed_envs.core.mechanistic.parts import NamedValues, PriorPart
from bed_envs.support.densities import log_density, on_device, support_of
from bed_envs.support.distributions import expanded, validation
from bed_envs.support.errors import BedError, unknown_name_message
from bed_envs.support.normal_scores import MAX_SCORE, from_scores, to_scores
from bed_envs.support.scipy_distributions import from_scipy
from bed_envs.support.stacking import as_tensors, leaves_of, stacked

_TRIAL_DRAWS = 37  # on which the ways of calling a function are compared; unlike any likely axis of a parameter
_CPU = torch.device("cpu")
_ADVICE = (
    "It gets one draw of each parameter that it names, and returns a distribution, as in "
    "lambda mu, tau: Normal(mu, tau).expand([4]), or stats.norm(mu * np.ones(4), tau)."
)


class ConditionalPart(PriorPart):
    """A parameter whose distribution depends on others, its parents. Its coordinates are its normal scores.

    Those are independent standard normals whatever the parents are, so the prior has no funnel: this is the
    non-centred form (Papaspiliopoulos et al. 2007). The user's function is called on the CPU.

    Attributes:
        parents: the names of the parameters that the function gets.
        can_centre: whether its values can stand for its coordinates, as they can't if they are counts or shares.
    """

    def __init__(self, name: str, function: Callable[..., Any], parents: list[str] | None, known: NamedValues) -> None:
        """`known` has some draws of the earlier parameters. With no `parents`, the function takes them as one dict."""
        self.name, self.function = name, function
        self._takes_dict, self.parents = parents is None, list(known) if parents is None else parents
        given = {parent: known[parent] for parent in self.parents}
        self._parent_ranks = {parent: values.dim() - 1 for parent, values in given.items()}
        self._dtype = torch.float64 if any(each.dtype == torch.float64 for each in given.values()) else torch.float32
        try:
            singles = [self._of_one(_row(given, row)) for row in range(_TRIAL_DRAWS)]
            self._template, example = singles[0], on_device(singles[0], _CPU, None).sample()
            self.shape = to_scores(_in_float64(self._template), example.double()).shape
            scores = self.sample(_TRIAL_DRAWS).double()
            expected = torch.stack(list(map(from_scores, map(_in_float64, singles), scores)))
        except NotImplementedError as error:
            raise self._error(f"needs a distribution with a cdf and an icdf: {error}.") from error
        self._value_dtype = self._dtype if example.is_floating_point() else example.dtype
        self.can_centre = _fills_its_space(support_of(self._template)) and example.shape == self.shape
        self._batched = self._batching_that_gives(expected, scores, given)

    def sample(self, count: int) -> Tensor:
        """Random scores `(count, *shape)`."""
        return torch.randn(count, *self.shape)

    def log_density(self, coordinates: Tensor) -> Tensor:
        """The scores' standard normal log density."""
        return self._sum_over_coordinates(-(coordinates.square() + math.log(2 * math.pi)) / 2, coordinates)

    def values_given(self, coordinates: Tensor, earlier: NamedValues) -> NamedValues:
        """The parameter, at these scores and under its parents among the `earlier` values."""
        leading = coordinates.shape[: coordinates.dim() - len(self.shape)]
        values = from_scores(self._given(earlier), coordinates.reshape(-1, *self.shape).to(_CPU, torch.float64))
        return {self.name: values.to(coordinates.device, self._value_dtype).reshape(leading + values.shape[1:])}

    def nearest(self, values: NamedValues) -> Tensor:
        """The scores of the values; for a value that its parents rule out, such as under a spread of 0, any."""
        with suppress(BedError):
            scores = to_scores(self._given(values), values[self.name].double())
            return scores.nan_to_num(0.0).clamp(-MAX_SCORE, MAX_SCORE)
        return torch.zeros(len(values[self.name]), *self.shape)

    def rescored(self, scores: Tensor, before: NamedValues, after: NamedValues) -> tuple[Tensor, Tensor]:
        """The scores that give the value of `scores (N, *shape)` once the parents have gone from `before` to `after`.

        Also the log `(N,)` of the Jacobian determinant of the new scores with respect to the old.
        """
        old, new, old_scores = self._given(before), self._given(after), scores.to(_CPU, torch.float64)
        values = from_scores(old, old_scores)
        new_scores = to_scores(new, values)
        log_ratio = (log_density(new, values) - log_density(old, values)).reshape(len(scores), -1).sum(1)
        log_jacobian = log_ratio - self.log_density(new_scores) + self.log_density(old_scores)
        return new_scores.to(scores), log_jacobian.to(scores)

    def to(self, device: torch.device) -> PriorPart:
        """Itself, since it works on the CPU."""
        return self

    def _given(self, earlier: NamedValues) -> Distribution:
        """The distributions `(N, ...)` in float64, under all the draws of the parents."""
        given = {}
        for parent, rank in self._parent_ranks.items():
            values = earlier[parent].cpu()
            given[parent] = values.reshape(-1, *values.shape[values.dim() - rank :])
        try:
            return _in_float64(self._batched(given))
        except Exception as error:
            raise self._error(f"failed: {error!r:.400}.") from error

    def _call(self, given: Mapping[str, Any], validate: bool = False) -> Distribution:
        with validation(validate):
            distribution = from_scipy(call_in_dtype(self._by_name, self._dtype, dict(given)))
        if not isinstance(distribution, Distribution):
            raise TypeError(f"it returned a {type(distribution).__name__}")
        return on_device(distribution, _CPU, None)

    def _by_name(self, given: dict[str, Any]) -> Any:
        return self.function(given) if self._takes_dict else self.function(**given)

    def _of_one(self, draw: NamedValues) -> Distribution:
        """The distribution under one draw of the parents, which the function gets as tensors or else as arrays."""
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy's, about tensors
                return self._call(draw, validate=True)
        except Exception as error:
            with suppress(Exception):
                return self._call(_as_arrays(draw), validate=True)
            raise self._error(f"failed: {error!r:.400}. Its parents are {self.parents}. {_ADVICE}") from error

    def _vmapped(self, given: NamedValues) -> Distribution:
        """The function of one draw, mapped over all. It suits any torch code that doesn't branch on a value."""

        def leaves(draw: NamedValues) -> list[Tensor]:
            return as_tensors(leaves_of(self._call(draw)))

        return stacked(self._template, torch.vmap(leaves)(given), [_count(given)])

    def _broadcast(self, given: NamedValues, pads: bool, as_arrays: bool) -> Distribution:
        """The function of all draws at once, along a first axis. `pads` adds axes, to broadcast with the parameter."""
        shape = self._template.batch_shape
        if pads:
            given = {name: _padded(values, len(shape)) for name, values in given.items()}
        return expanded(self._call(_as_arrays(given) if as_arrays else given), torch.Size([_count(given), *shape]))

    def _batching_that_gives(
        self, expected: Tensor, scores: Tensor, given: NamedValues
    ) -> Callable[[NamedValues], Distribution]:
        """The first way to call the function on many draws that gives what was `expected` from one at a time."""
        if not expected.isfinite().all():
            raise self._error("gives values that are not finite. Check that its scale and shapes are positive.")
        ways: list[Callable[[NamedValues], Distribution]] = [self._vmapped]
        for as_arrays in (True, False):
            ways += [partial(self._broadcast, pads=pads, as_arrays=as_arrays) for pads in (True, False)]
        for way in ways:
            with suppress(Exception):
                found = from_scores(_in_float64(way(given)), scores)
                if found.shape == expected.shape and found.allclose(expected, 1e-3, 1e-4 * float(expected.std())):
                    return way
        raise self._error(
            "works on one draw, but not on many at once. Use `where` in place of `if`, torch's functions in place of "
            f"math's, and arithmetic to repeat a value. {_ADVICE}"
        )

    def _error(self, what: str) -> BedError:
        return BedError(f"The prior of {self.name!r}, {name_of(self.function)}, {what}")


def conditional_parts(functions: Mapping[str, Callable[..., Any]], roots: list[PriorPart]) -> list[ConditionalPart]:
    """A part for each of the `functions`, after those that it depends on. It draws from torch's global generator."""
    if functions and not roots:
        raise BedError(f"Each of the prior's {list(functions)} depends on others. Give one a distribution of its own.")
    known: NamedValues = {}
    for root in roots if functions else ():
        known |= root.values(root.sample(_TRIAL_DRAWS))
    waiting = {name: _parents(name, function, [*known, *functions]) for name, function in functions.items()}
    parts = []
    while waiting:
        ready = [name for name, parents in waiting.items() if set(parents or ()) <= set(known)]
        if not ready:
            raise BedError(f"The prior's {list(waiting)} depend on each other in a circle.")
        parts.append(ConditionalPart(ready[0], functions[ready[0]], waiting.pop(ready[0]), known))
        known |= parts[-1].values_given(parts[-1].sample(_TRIAL_DRAWS), known)
    return parts


def _parents(name: str, function: Callable[..., Any], names: Collection[str]) -> list[str] | None:
    """The parameters that a function's arguments name; or None if it has one argument, for a dict of them."""
    others = [each for each in names if each != name]
    arguments = inspect.signature(function).parameters.values()
    required = [each.name for each in arguments if each.default is each.empty or each.name in others]
    unknown = [each for each in required if each not in others]
    if not required:
        raise BedError(f"The prior of {name!r} is a function of nothing. Give the distribution itself.")
    if unknown and len(required) > 1:
        raise BedError(f"In the prior of {name!r}: {unknown_name_message('parameter', unknown[0], others)}")
    return None if unknown else required


def _fills_its_space(support: constraints.Constraint) -> bool:
    """Whether each number can move a little by itself."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return not support.is_discrete and support is not constraints.simplex


def _in_float64(distribution: Distribution) -> Distribution:
    return on_device(distribution, _CPU, torch.float64)


def _row(values: NamedValues, row: int) -> NamedValues:
    return {name: each[row] for name, each in values.items()}


def _count(values: NamedValues) -> int:
    return len(next(iter(values.values())))


def _padded(values: Tensor, rank: int) -> Tensor:
    """`values (N, ...)` with axes of length 1 after the first, so that at least `rank` follow it."""
    return values.reshape(len(values), *[1] * (rank + 1 - values.dim()), *values.shape[1:])


def _as_arrays(values: NamedValues) -> dict[str, Any]:
    return {name: each.numpy(force=True).copy()[()] for name, each in values.items()}
