"""The posterior of quantities that a user derives from a study's unknowns, such as a difference or an ED50."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bed_agents.experiment.live.joint import joint_draws
from bed_agents.experiment.live.marginals import Marginals
from bed_agents.experiment.live.progress import Progress
from bed_envs.core.functions import call_in_dtype, map_tensors, name_of
from bed_envs.core.mechanistic.prior import scalar_names
from bed_envs.core.vocabulary import JointDraws, Unknowns
from bed_envs.support.errors import BedError
from bed_envs.support.progress import CallCounter

Quantity = Callable[[Any], Any]
Quantities = Quantity | Mapping[Any, Quantity]
_NamedDraws = dict[Any, Tensor]  # each `(S, ...)`
_COMPARED_DRAWS = 7
_SOLVER_TOLERANCE, _ROUNDING = 0.02, 1e-6  # of a quantity's deviation and of its size, within which two calls agree


def marginals_of(progress: Progress, of: Quantities | None) -> Marginals:
    """The posterior of each number that a function gives, or that several give; with none, of each unknown."""
    if of is None:
        return progress.marginals()
    functions = dict(of) if isinstance(of, Mapping) else {label_of(of, "quantity"): of}
    if not functions or not all(map(callable, functions.values())):
        raise BedError(f"of= must be a function of the unknowns, or a dict of them by name, not {of!r:.200}.")
    draws = joint_draws(progress.codec.vocabulary, progress.now)
    is_possible = draws.weights > 0
    draws = JointDraws(map_tensors(lambda each: each[is_possible], draws.values), draws.weights[is_possible])
    found: _NamedDraws = {}
    for name, function in functions.items():
        found |= _evaluated(name, function, draws)
    names = scalar_names({name: values[0] for name, values in found.items()})
    columns = torch.cat([values.reshape(len(values), -1) for values in found.values()], 1)
    return Marginals(Unknowns(names, columns.T, draws.weights[None]))


def prior_and_posterior(progress: Progress, of: Quantities) -> tuple[Marginals | None, Marginals]:
    """The quantities before the first row, unless they are undefined somewhere in the prior, and now."""
    posterior = marginals_of(progress, of)
    try:
        return marginals_of(progress.start, of), posterior
    except BedError:
        return None, posterior


def label_of(function: Any, default: str) -> str:
    """A function's own name, or the `default` if it has none, as a lambda doesn't."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else default


def _evaluated(name: Any, function: Quantity, draws: JointDraws) -> _NamedDraws:
    """The function's values at every draw: at all at once if it can take them, and else at each in turn."""
    count = len(draws.weights)
    parameters = draws.values.values() if isinstance(draws.values, dict) else [draws.values]
    is_ambiguous = any(count in each.shape[1:] for each in parameters)  # theta[0] would then have the right length
    tensors, arrays = draws.values, map_tensors(_as_array, draws.values)
    together = [(_all_at_once, tensors), (_all_at_once, arrays)]
    singly = [(_one_by_one, arrays), (_one_by_one, tensors)]
    errors = []
    for way, given in singly + together if is_ambiguous else together + singly:
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy's about tensors, and about what is checked below
                found = way(name, function, given, count)
        except Exception as error:
            errors.append(error)
            continue
        _check_finite(function, found, draws.weights)
        return found
    form = f"a dict of {list(draws.values)}" if isinstance(draws.values, dict) else f"shape {tuple(draws.values.shape)}"
    causes = " Tried another way: ".join(dict.fromkeys(f"{error!r:.200}." for error in errors))
    raise BedError(
        f"The function {name_of(function)} failed: {causes} It gets {count:,} draws of the unknowns, as "
        f"{form}, or else one at a time. It returns a number for each, or several along a last axis or by name."
    ) from errors[0]


def _all_at_once(name: Any, function: Quantity, given: Any, count: int) -> _NamedDraws:
    """The values from one call. It raises unless a few of the draws give the same without the others."""
    found = _named(name, call_in_dtype(function, torch.float64, given))
    for values in found.values():
        if values.shape[:1] != (count,):
            raise ValueError(f"it returned shape {tuple(values.shape)}")
    n_few = min(_COMPARED_DRAWS, (count + 1) // 2)
    for rows in (slice(n_few), slice(count - n_few, count)):
        for key, values in _named(name, call_in_dtype(function, torch.float64, _rows(given, rows))).items():
            whole = found[key].nan_to_num(0, 0, 0)
            slack = _SOLVER_TOLERANCE * whole.std(0, correction=0) + _ROUNDING * whole[rows].abs()
            if ((values - found[key][rows]).abs() > slack).any():
                raise ValueError("its value at a draw depends on the other draws, as with a sum or a max over no axis")
    return found


def _one_by_one(name: Any, function: Quantity, given: Any, count: int) -> _NamedDraws:
    counter, found = CallCounter(function), []
    for row in range(count):
        with counter.calling(n_waiting=count - row - 1):
            found.append(_named(name, call_in_dtype(function, torch.float64, _rows(given, row))))
    return {key: torch.stack([each[key] for each in found]) for key in found[0]}


def _rows(given: Any, rows: int | slice) -> Any:
    return {key: each[rows] for key, each in given.items()} if isinstance(given, dict) else given[rows]


def _named(name: Any, returned: Any) -> _NamedDraws:
    """What a function returned, as tensors in float64 by name. The parts of a tuple or a list are numbered."""
    if isinstance(returned, tuple | list):
        returned = {f"{name}[{place}]": part for place, part in enumerate(returned)}
    parts = returned if isinstance(returned, Mapping) else {name: returned}
    return {key: torch.as_tensor(part, dtype=torch.float64, device="cpu") for key, part in parts.items()}


def _as_array(values: Tensor) -> Any:
    return (values.double() if values.is_floating_point() else values).numpy(force=True).copy()


def _check_finite(function: Quantity, found: _NamedDraws, weights: Tensor) -> None:
    for values in found.values():
        is_undefined = ~(values.abs() < math.inf).reshape(len(values), -1).all(1)
        if is_undefined.any():
            raise BedError(
                f"{name_of(function)} gave NaN or infinity on {float(weights[is_undefined].sum()):.2%} of the "
                "posterior, so the quantity has no mean. Clamp it, or ask for the chance that it passes a level."
            )
