"""Scenarios: true parameters that the user fixes, or draws from another distribution than the agent's prior."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bed_envs.core.mechanistic.discrete import checked_draws
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.mechanistic.prior import UNNAMED, Prior, cpu_float32_defaults, is_dataframe
from bed_envs.support.densities import on_device
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, unknown_name_message
from bed_envs.support.numbers import numbers_of
from bed_envs.support.scipy_distributions import from_scipy

_CPU = torch.device("cpu")


def draw_scenario(prior: Prior, scenario: Any, size: int, rng: torch.Generator) -> NamedValues:
    """Draw `size` truths by name, on the CPU. They need the prior's names, shapes and types, but not its support.

    The `scenario` gives each parameter a value or a distribution, or is a DataFrame whose rows are drawn.
    """
    given = _by_name(prior, scenario)
    with seeded(rng, _CPU), cpu_float32_defaults():
        if is_dataframe(scenario):
            rows = torch.randint(len(scenario), (size,)) if len(scenario) else torch.arange(0)
            drawn = {name: column[rows] for name, column in checked_draws(given).items()}
        else:
            drawn = {name: _drawn(name, given[name], size) for name in prior.example_draw}
    return checked_truths(prior, drawn)


def checked_truths(prior: Prior, values: NamedValues) -> NamedValues:
    """Truths `(B, ...)` by name, checked against the prior's shapes and types. Real numbers keep their digits."""
    return {name: _checked_truth(name, values[name], example) for name, example in prior.example_draw.items()}


def _by_name(prior: Prior, scenario: Any) -> dict[str, Any]:
    """What the scenario gives each parameter. It must name them all, and no others."""
    if prior.names is None:
        if isinstance(scenario, Mapping) or is_dataframe(scenario):
            raise BedError(f"The prior has no names, so the true parameters are one value, not {scenario!r:.200}.")
        return {UNNAMED: scenario}
    try:
        given = dict(scenario.items())
    except AttributeError as error:
        raise BedError(f"The true parameters must be a dict of {prior.names}, not {scenario!r:.200}.") from error
    for name in given:
        if name not in prior.names:
            raise BedError(unknown_name_message("parameter", name, prior.names))
    if missing := [name for name in prior.names if name not in given]:
        raise BedError(f"The true parameters lack {missing}. Give each a value, or a distribution to draw it from.")
    return given


def _drawn(name: str, given: Any, size: int) -> Tensor:
    """`size` draws of a distribution, or as many copies of a fixed value."""
    given = from_scipy(given)
    if isinstance(given, Distribution):
        return on_device(given, _CPU, None).sample((size,))
    value = numbers_of(f"The true {name}", given)
    return value.expand(size, *value.shape)


def _checked_truth(name: str, values: Tensor, example: Tensor) -> Tensor:
    """`values (B, ...)` in the type of one draw of the prior, whose shape they must have."""
    if values.shape[1:] != example.shape:
        raise BedError(f"The true {name} has shape {tuple(values.shape[1:])}, and the prior's {tuple(example.shape)}.")
    if example.is_floating_point():
        return values.double()
    cast = values.to(example.dtype)
    if (wrong := cast != values).any():
        kind = "true or false" if example.dtype == torch.bool else "a whole number"
        raise BedError(f"In the prior {name} is {kind}, so it can't be {float(values[wrong][0]):g}.")
    return cast
