"""A user's prior, seen as a density over points of R^P, where Metropolis moves and networks need no bounds."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, pairwise, permutations, product
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from bed_envs.core.parts import Discrete, Part, Rows, Values, part_of, table_of
from bed_envs.support.distributions import seeded
from bed_envs.support.dtypes import default_dtype
from bed_envs.support.errors import BedError, check_int

MAX_PARAMETERS, MAX_EXCHANGEABLE = 1000, 4
MAX_STATES = 4096  # of a finite prior that is enumerated by default; a table always is
FAR = 25.0  # a fall in log density, after which the prior has next to no mass and a likelihood may overflow
UNNAMED = "theta"
_CPU = torch.device("cpu")


class Prior:
    """One distribution, a table of draws, or independent ones by name. `constrain` gives what a user's functions take.

    Attributes:
        dim: P.
        forms: one draw of each parameter by name, which shows its shape and type. A lone one is called "theta".
        atoms: `(S, P)`, a point for each state, if the prior is a table or has at most `most_states`; else None.
        classes: for each parameter that is one Categorical of up to 20 classes, how many it has.
        discrete: `(P,)`, which coordinates stand for a whole number or a row.
        blocks: `(blocks, P)`, the coordinates that belong together: a name, an exchangeable part, or else each alone.
        relabellings: `(R, P)`, the orders of the coordinates that change nothing. The first is the identity.
        mean: `(P,)`, of the points.
        median: `(P,)`, likewise.
        sd: `(P,)`, likewise.
        floor: a log density that fewer than one draw in a million million falls below.
    """

    def __init__(self, prior: Any, exchangeable: bool = False, most_states: int = MAX_STATES) -> None:
        with plain_torch():
            parts, self.names = _parts(prior)
            self._copies, self._sizes = {_CPU: parts}, [part.shape.numel() for part in parts]
            self.dim = check_int("the number of parameters", sum(self._sizes), 1, MAX_PARAMETERS)
            self.discrete = torch.tensor([part.discrete for part in parts]).repeat_interleave(torch.tensor(self._sizes))
            self.classes = {part.name: int(part.states) for part in parts if _names_classes(part)}
            self.blocks, self.relabellings = self._symmetries(exchangeable)
            points = self.sample(4096, torch.Generator(_CPU).manual_seed(0))
            log_density, values = self.log_density(points), self.values(points)
            if not (log_density.isfinite().float().mean() > 0.99 and self.flatten(values).isfinite().all()):
                raise BedError("The prior gives draws or densities that are not finite in float32. Narrow it.")
            self.mean, self.median, self.sd = points.mean(0), points.median(0).values, points.std(0)
            self.floor = float(log_density[log_density.isfinite()].amin()) - FAR
            self.forms = {name: value[0].clone() for name, value in values.items()}
            is_table = len(parts) == 1 and isinstance(parts[0], Rows)
            self.atoms = self._atoms() if is_table or math.prod(part.states for part in parts) <= most_states else None

    def sample(self, count: int, rng: torch.Generator) -> Tensor:
        """Points `(count, P)` on the generator's device."""
        with seeded(rng, _CPU), plain_torch():
            points = [part.sample(count).reshape(count, -1) for part in self._copies[_CPU]]
        return by_coordinate(torch.cat(points, 1).to(rng.device))

    def constrain(self, points: Tensor) -> Any:
        """The parameters at `points (..., P)`: a tensor `(..., *shape)`, or a dict of them if the prior has names."""
        return self.in_form(self.values(points))

    def values(self, points: Tensor) -> Values:
        """The parameters at `points (..., P)`, always by name."""
        values = {name: value for part, free in self._split(points) for name, value in part.values(free).items()}
        return {name: values[name] for name in self.names or values}

    def in_form(self, values: Values) -> Any:
        """Named `values` as the user's functions take them."""
        return values[UNNAMED] if self.names is None else values

    def log_density(self, points: Tensor) -> Tensor:
        """The log density `(...)` of `points (..., P)`, with the Jacobian of `constrain`."""
        first, *others = (part.log_density(free) for part, free in self._split(points))
        return sum(others, first)

    def nearest(self, values: Values) -> Tensor:
        """The points `(B, P)` whose parameters are nearest to `values (B, ...)`, on the CPU."""
        points = [part.nearest(values).reshape(-1, part.shape.numel()).float() for part in self._copies[_CPU]]
        return torch.cat(points, 1)

    def flatten(self, values: Values) -> Tensor:
        """Named `values (B, ...)` side by side, `(B, V)` in float64. Unlike points, these can lie outside the prior."""
        return torch.cat([value.reshape(len(value), -1).double() for value in values.values()], 1)

    def unflatten(self, flat: Tensor) -> Values:
        """The inverse of `flatten`, for `flat (..., V)`."""
        pieces = flat.split([form.numel() for form in self.forms.values()], -1)
        named = zip(self.forms.items(), pieces, strict=True)
        return {name: piece.reshape(flat.shape[:-1] + form.shape).to(form.dtype) for (name, form), piece in named}

    def labels(self) -> list[str]:
        """A name for each of the V numbers, such as "slope" or "rates[2]"."""
        return labels_of(self.forms)

    def parts(self, device: torch.device = _CPU) -> list[tuple[Part, slice]]:
        """The independent parts on a device, each with the coordinates that it has in a point."""
        if device not in self._copies:
            self._copies[device] = [part.to(device) for part in self._copies[_CPU]]
        places = [slice(start, end) for start, end in pairwise(accumulate(self._sizes, initial=0))]
        return list(zip(self._copies[device], places, strict=True))

    def _split(self, points: Tensor) -> list[tuple[Part, Tensor]]:
        return [(part, part.shaped(points[..., place])) for part, place in self.parts(points.device)]

    def _symmetries(self, exchangeable: bool) -> tuple[Tensor, Tensor]:
        """The `blocks` and the `relabellings`."""
        parts, orders = self._copies[_CPU], torch.arange(self.dim)[None]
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
        each = [part.atoms().reshape(-1, part.shape.numel()) for part in self._copies[_CPU]]
        rows = torch.meshgrid(*(torch.arange(len(atoms)) for atoms in each), indexing="ij")
        points = torch.cat([atoms[row.flatten()] for atoms, row in zip(each, rows, strict=True)], 1)
        return by_coordinate(points[self.log_density(points) > -math.inf])


@contextmanager
def plain_torch() -> Iterator[None]:
    """New tensors are float32 on the CPU inside, whatever the user has made torch's defaults."""
    with _CPU, default_dtype(torch.float32):
        yield


def labels_of(forms: Values) -> list[str]:
    """A name for each number of the parameters of which `forms` are one draw."""
    places = {name: product(*map(range, form.shape)) for name, form in forms.items()}
    return [f"{name}{list(at) or ''}" for name in places for at in places[name]]


def by_coordinate(points: Tensor) -> Tensor:
    """The same `points (..., N, P)`, stored so that each coordinate is contiguous: a CPU then vectorises over N."""
    return points.mT.contiguous().mT


def is_frame(value: Any) -> bool:
    """Whether it is a DataFrame. Nobody has one unless pandas is loaded, which takes a while."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def _names_classes(part: Part) -> bool:
    is_categorical = type(part) is Discrete and isinstance(part.distribution, Categorical)
    return is_categorical and not part.shape and part.states <= 20


def refuse_path(table: Any) -> None:
    """Say how to give a table of draws that is still in a file."""
    if isinstance(table, str | PathLike):
        raise BedError(
            f"A table of draws is a DataFrame, not a path. Give pandas.read_csv({str(table)!r:.200}), "
            "with comment='#' for Stan's output."
        )


def _parts(prior: Any) -> tuple[list[Part], list[str] | None]:
    """The independent parts of a user's prior, in which all columns of draws are one table; and its names, if any."""
    if isinstance(prior, Distribution | Part) or (hasattr(prior, "__array__") and not is_frame(prior)):
        return _parts({UNNAMED: prior})[0], None
    refuse_path(prior)
    if not (isinstance(prior, Mapping) or is_frame(prior)) or not list(prior):
        raise BedError(f"prior must be a torch distribution, a dict of them, or a table of draws, not {prior!r:.200}.")
    names = list(prior)
    if len(set(names)) < len(names):
        raise BedError(f"The table of draws has two columns of one name: {names}.")
    parts = [part_of(name, prior[name]) for name in names if isinstance(prior[name], Distribution)]
    parts += dict.fromkeys(prior[name] for name in names if isinstance(prior[name], Part))  # each has its own names
    columns = {name: prior[name] for name in names if not isinstance(prior[name], Distribution | Part)}
    return [*parts, Rows(table_of(columns))] if columns else parts, names
