"""A user's prior as a density over unconstrained points of R^P, where MCMC moves and networks need no bounds."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, pairwise, permutations, product
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent

from bed_envs.core.mechanistic.conditional import ConditionalPart, conditional_parts
from bed_envs.core.mechanistic.continuous import continuous_part
from bed_envs.core.mechanistic.discrete import DiscretePart, TablePart, checked_draws, discrete_part
from bed_envs.core.mechanistic.parts import NamedValues, PriorPart
from bed_envs.support.densities import on_device, support_of
from bed_envs.support.devices import cpu_by_default
from bed_envs.support.distributions import seeded
from bed_envs.support.dtypes import default_dtype
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.scipy_distributions import Listed

MAX_PARAMETERS, MAX_EXCHANGEABLE = 1000, 4
MAX_STATES = 4096  # of a finite prior that is enumerated by default; a table always is
NEGLIGIBLE_LOG_DENSITY = 25.0  # so far below its draws, a prior has next to no mass and a likelihood may overflow
UNNAMED = "theta"
_MAX_CLASSES = 20  # of a Categorical whose classes are reported one by one
_SUMMARY_DRAWS = 4096
_CPU = torch.device("cpu")


class Prior:
    """A prior over a model's parameters: one distribution, a table of draws, or several by name.

    Its draws are "points" in unconstrained coordinates. `constrain` turns them into what a user's functions take.

    Attributes:
        dim: P, the number of coordinates.
        names: the parameters' names, or None if the prior is one distribution or array.
        is_hierarchical: whether any parameter's distribution depends on others. Its coordinates still don't.
        example_draw: one draw of each parameter by name, which shows its shape and type. A lone one is called "theta".
        atoms: `(S, P)`, a point for each state, if the prior is a table or has at most `max_states`; else None.
        classes: for each parameter that is one Categorical of up to 20 classes, how many it has.
        discrete: `(P,)`, which coordinates stand for a whole number or a row.
        blocks: `(blocks, P)`, the coordinates that belong together: a name, an exchangeable part, or else each alone.
        relabellings: `(R, P)`, the orders of the coordinates that change nothing. The first is the identity.
        mean: the mean of the points, `(P,)`.
        median: their median, `(P,)`.
        sd: their standard deviation, `(P,)`.
        log_density_floor: a log density that fewer than one draw in a million million falls below.
    """

    def __init__(self, prior: Any, exchangeable: bool = False, max_states: int = MAX_STATES) -> None:
        with cpu_float32_defaults():
            parts, self.names = _parts_of(prior)
            self._parts_on = {_CPU: parts}
            self.is_hierarchical = any(isinstance(part, ConditionalPart) for part in parts)
            self._sizes = [part.shape.numel() for part in parts]
            self.dim = check_int("the number of parameters", sum(self._sizes), 1, MAX_PARAMETERS)
            self.discrete = torch.tensor([part.discrete for part in parts]).repeat_interleave(torch.tensor(self._sizes))
            self.classes = {part.name: int(part.n_states) for part in parts if _is_small_categorical(part)}
            self.blocks, self.relabellings = self._symmetries(exchangeable)
            points = self.sample(_SUMMARY_DRAWS, torch.Generator(_CPU).manual_seed(0))
            log_density, values = self.log_density(points), self.values(points)
            if not (log_density.isfinite().float().mean() > 0.99 and self.flatten(values).isfinite().all()):
                raise BedError("The prior gives draws or densities that are not finite in float32. Narrow it.")
            self.mean, self.median, self.sd = points.mean(0), points.median(0).values, points.std(0)
            self.log_density_floor = float(log_density[log_density.isfinite()].amin()) - NEGLIGIBLE_LOG_DENSITY
            self.example_draw = {name: value[0].clone() for name, value in values.items()}
            is_table = len(parts) == 1 and isinstance(parts[0], TablePart)
            n_states = math.prod(part.n_states for part in parts)
            self.atoms = self._atoms() if is_table or n_states <= max_states else None

    def sample(self, count: int, rng: torch.Generator) -> Tensor:
        """Draw `count` points `(count, P)`, on the generator's device."""
        with seeded(rng, _CPU), cpu_float32_defaults():
            points = [part.sample(count).reshape(count, -1) for part in self._parts_on[_CPU]]
        return column_major(torch.cat(points, 1).to(rng.device))

    def constrain(self, points: Tensor) -> Any:
        """The parameters at `points (..., P)`: a tensor `(..., *shape)`, or a dict of them if the prior has names."""
        return self.as_argument(self.values(points))

    def values(self, points: Tensor) -> NamedValues:
        """The parameters at `points (..., P)`, always by name."""
        values: NamedValues = {}
        for part, coordinates in self._split(points):
            values |= part.values_given(coordinates, values)
        return {name: values[name] for name in self.names or values}

    def as_argument(self, values: NamedValues) -> Any:
        """Named `values` as the user's functions take them: a dict, or the lone tensor of a prior with no names."""
        return values[UNNAMED] if self.names is None else values

    def log_density(self, points: Tensor) -> Tensor:
        """The log density `(...)` of `points (..., P)`, with the Jacobian of `constrain`."""
        first, *others = (part.log_density(coordinates) for part, coordinates in self._split(points))
        return sum(others, first)

    def nearest(self, values: NamedValues) -> Tensor:
        """The points `(B, P)` whose parameters are nearest to `values (B, ...)`, on the CPU."""
        points = [part.nearest(values).reshape(-1, part.shape.numel()).float() for part in self._parts_on[_CPU]]
        return torch.cat(points, 1)

    def flatten(self, values: NamedValues) -> Tensor:
        """Named `values (B, ...)` side by side, `(B, V)` in float64. Unlike points, these can lie outside the prior."""
        return torch.cat([value.reshape(len(value), -1).double() for value in values.values()], 1)

    def unflatten(self, flat: Tensor, keep_digits: bool = False) -> NamedValues:
        """The inverse of `flatten`, for `flat (..., V)`. With `keep_digits`, real values keep the type of `flat`."""
        pieces = flat.split_with_sizes([example.numel() for example in self.example_draw.values()], -1)
        values = {}
        for (name, example), piece in zip(self.example_draw.items(), pieces, strict=True):
            value = piece.reshape(flat.shape[:-1] + example.shape)
            values[name] = value if keep_digits and example.is_floating_point() else value.to(example.dtype)
        return values

    def labels(self) -> list[str]:
        """A name for each of the V numbers, such as "slope" or "rates[2]"."""
        return scalar_names(self.example_draw)

    def parts(self, device: torch.device = _CPU) -> list[tuple[PriorPart, slice]]:
        """The parts on a device, each with the coordinates that it has in a point."""
        if device not in self._parts_on:
            self._parts_on[device] = [part.to(device) for part in self._parts_on[_CPU]]
        places = [slice(start, end) for start, end in pairwise(accumulate(self._sizes, initial=0))]
        return list(zip(self._parts_on[device], places, strict=True))

    def _split(self, points: Tensor) -> list[tuple[PriorPart, Tensor]]:
        """Each part with its own coordinates of `points (..., P)`."""
        return [(part, part.shaped(points[..., place])) for part, place in self.parts(points.device)]

    def _symmetries(self, exchangeable: bool) -> tuple[Tensor, Tensor]:
        """The coordinates that move together (`blocks`), and the permutations that change nothing (`relabellings`)."""
        parts, orders = self._parts_on[_CPU], torch.arange(self.dim)[None]
        sizes = self._sizes if len(parts) > 1 else [1] * self.dim
        if exchangeable:
            if len(parts) > 1 or not parts[0].shape:
                raise BedError("exchangeable=True needs one distribution whose first axis lists the parts.")
            count = check_int("the number of exchangeable parts", parts[0].shape[0], 1, MAX_EXCHANGEABLE)
            sizes, rows = [self.dim // count] * count, orders.view(count, -1)
            orders = torch.stack([rows[list(order)].flatten() for order in permutations(range(count))])
        return torch.block_diag(*(torch.ones(1, size) for size in sizes)), orders

    def _atoms(self) -> Tensor:
        """Every combination of the parts' states that has a chance."""
        each = [part.atoms().reshape(-1, part.shape.numel()) for part in self._parts_on[_CPU]]
        rows = torch.meshgrid(*(torch.arange(len(atoms)) for atoms in each), indexing="ij")
        points = torch.cat([atoms[row.flatten()] for atoms, row in zip(each, rows, strict=True)], 1)
        return column_major(points[self.log_density(points) > -math.inf])


@contextmanager
def cpu_float32_defaults() -> Iterator[None]:
    """New tensors are float32 on the CPU inside, whatever the user has made torch's defaults."""
    with cpu_by_default(), default_dtype(torch.float32):
        yield


def scalar_names(draw: NamedValues) -> list[str]:
    """A name for each number in one `draw` of the parameters, such as "slope" or "rates[2]"."""
    indices = {name: product(*map(range, value.shape)) for name, value in draw.items()}
    return [f"{name}{list(index) or ''}" for name in indices for index in indices[name]]


def column_major(points: Tensor) -> Tensor:
    """The same `points (..., N, P)`, stored so that each coordinate is contiguous: a CPU then vectorises over N."""
    return points.mT.contiguous().mT


def is_dataframe(value: Any) -> bool:
    """Whether it is a DataFrame. Nobody has one unless pandas is loaded, which takes a while."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def _is_small_categorical(part: PriorPart) -> bool:
    """Whether the part is one Categorical with few enough classes to report each one's chance."""
    is_categorical = type(part) is DiscretePart and isinstance(part.distribution, Categorical)
    return is_categorical and not part.shape and part.n_states <= _MAX_CLASSES


def refuse_path(table: Any) -> None:
    """Raise an error that says how to read it, if a table of draws is given as a path."""
    if isinstance(table, str | PathLike):
        raise BedError(
            f"A table of draws is a DataFrame, not a path. Give pandas.read_csv({str(table)!r:.200}), "
            "with comment='#' for Stan's output."
        )


def _part_for(name: str, distribution: Distribution) -> PriorPart:
    """The part for one of a user's distributions."""
    if isinstance(distribution, Listed):
        return TablePart({name: distribution.values}, on_device(distribution.rows, _CPU))
    inner = on_device(distribution, _CPU)
    while isinstance(inner, Independent):
        inner = inner.base_dist
    return discrete_part(name, inner) if support_of(inner).is_discrete else continuous_part(name, distribution)


def _parts_of(prior: Any) -> tuple[list[PriorPart], list[str] | None]:
    """The parts of a user's prior, in which all columns of draws are one table; and its names, if any."""
    if isinstance(prior, Distribution | PriorPart) or (hasattr(prior, "__array__") and not is_dataframe(prior)):
        return _parts_of({UNNAMED: prior})[0], None
    refuse_path(prior)
    if not (isinstance(prior, Mapping) or is_dataframe(prior)) or not list(prior):
        raise BedError(
            f"prior must be a torch distribution or SciPy's, a dict of them, or a table of draws, not {prior!r:.200}."
        )
    names = list(prior)
    if len(set(names)) < len(names):
        raise BedError(f"The table of draws has two columns of one name: {names}.")
    parts = [_part_for(name, prior[name]) for name in names if isinstance(prior[name], Distribution)]
    parts += dict.fromkeys(
        prior[name] for name in names if isinstance(prior[name], PriorPart)
    )  # each has its own names
    others = {name: prior[name] for name in names if not isinstance(prior[name], Distribution | PriorPart)}
    if columns := {name: entry for name, entry in others.items() if not callable(entry)}:
        parts.append(TablePart(checked_draws(columns)))
    with seeded(0, _CPU):
        parts += conditional_parts({name: entry for name, entry in others.items() if callable(entry)}, parts)
    return parts, names
