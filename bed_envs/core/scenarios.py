"""A truth that the user fixes, or has drawn from another distribution than the agent's prior."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from bed_envs.core.parts import Values, table_of
from bed_envs.core.prior import UNNAMED, Prior, is_frame, plain_torch
from bed_envs.support.densities import on_device
from bed_envs.support.distributions import seeded
from bed_envs.support.errors import BedError, unknown
from bed_envs.support.numbers import numbers_of

_CPU = torch.device("cpu")


def true_values(prior: Prior, scenario: Any, size: int, rng: torch.Generator) -> Values:
    """`size` truths by name, on the CPU. They need the prior's names, shapes and types, but not its support.

    The `scenario` gives each parameter a value or a distribution, or is a DataFrame whose rows are drawn.
    """
    given = _by_name(prior, scenario)
    with seeded(rng, _CPU), plain_torch():
        if is_frame(scenario):
            rows = torch.randint(len(scenario), (size,)) if len(scenario) else torch.arange(0)
            drawn = {name: column[rows] for name, column in table_of(given).items()}
        else:
            drawn = {name: _drawn(name, given[name], size) for name in prior.forms}
    return in_form(prior, drawn)


def in_form(prior: Prior, values: Values) -> Values:
    """Truths `(B, ...)` by name, checked against the prior's shapes and types. Real numbers keep their digits."""
    return {name: _in_form(name, values[name], form) for name, form in prior.forms.items()}


def _by_name(prior: Prior, scenario: Any) -> dict[str, Any]:
    if prior.names is None:
        if isinstance(scenario, Mapping) or is_frame(scenario):
            raise BedError(f"The prior has no names, so the true parameters are one value, not {scenario!r:.200}.")
        return {UNNAMED: scenario}
    try:
        given = dict(scenario.items())
    except AttributeError as error:
        raise BedError(f"The true parameters must be a dict of {prior.names}, not {scenario!r:.200}.") from error
    for name in given:
        if name not in prior.names:
            raise BedError(unknown("parameter", name, prior.names))
    if missing := [name for name in prior.names if name not in given]:
        raise BedError(f"The true parameters lack {missing}. Give each a value, or a distribution to draw it from.")
    return given


def _drawn(name: str, given: Any, size: int) -> Tensor:
    if isinstance(given, Distribution):
        return on_device(given, _CPU, None).sample((size,))
    value = numbers_of(f"The true {name}", given)
    return value.expand(size, *value.shape)


def _in_form(name: str, values: Tensor, form: Tensor) -> Tensor:
    """`values (B, ...)` in the type of one draw of the prior, whose shape they must have."""
    if values.shape[1:] != form.shape:
        raise BedError(f"The true {name} has shape {tuple(values.shape[1:])}, and the prior's {tuple(form.shape)}.")
    if form.is_floating_point():
        return values.double()
    cast = values.to(form.dtype)
    if (wrong := cast != values).any():
        kind = "true or false" if form.dtype == torch.bool else "a whole number"
        raise BedError(f"In the prior {name} is {kind}, so it can't be {float(values[wrong][0]):g}.")
    return cast
