"""A mechanistic model: a prior over parameters, and a likelihood of one number for each design."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.distributions import Distribution

from bed_envs.core.layout import MAX_MAGNITUDE, Layout
from bed_envs.core.prior import Prior
from bed_envs.core.state import Belief
from bed_envs.support.distributions import quantile, seeded, validation
from bed_envs.support.errors import BedError

Likelihood = Callable[[Any, Tensor], Distribution]
CPU_ELEMENTS = 1 << 18  # in one call of a likelihood: more would leave the cache


@dataclass(frozen=True)
class Draws(Belief):
    """A belief about a model's parameters, as S weighted points of the prior's R^P. `mean` and `var` are theirs."""

    points: Tensor  # (B, S, P)
    weights: Tensor  # (B, S), which sum to 1
    log_posterior: Tensor  # (B, S), the belief's own log density at the points

    @classmethod
    def of(cls, points: Tensor, weights: Tensor, log_posterior: Tensor) -> "Draws":
        """The belief with its moments filled in."""
        mean = (weights[..., None] * points).sum(1)
        var = (weights[..., None] * (points - mean[:, None]).square()).sum(1).clamp_min(1e-20)
        return cls(mean, var, torch.zeros_like(mean), points, weights, log_posterior)

    def thinned(self, count: int, offset: float = 0.5) -> Tensor:
        """`count` points `(B, count, P)` of equal weight. Another `offset`, from 0 to 1, gives other points."""
        return pick(self.points, systematic(self.weights, count, offset))


def systematic(weights: Tensor, count: int, offset: float) -> Tensor:
    """The rows `(B, count)` that systematic resampling of `weights (B, S)` keeps."""
    levels = (torch.arange(count, device=weights.device) + offset) / count
    total = weights.cumsum(1)
    return torch.searchsorted(total, levels * total[:, -1:]).clamp_max(weights.shape[1] - 1)


def pick(points: Tensor, rows: Tensor) -> Tensor:
    """Rows `(B, R)` of `points (B, S, P)`, with each coordinate contiguous."""
    return points.mT.gather(2, rows[:, None].expand(-1, points.shape[2], -1)).mT


def chunk_size(elements: int, device: torch.device) -> int:
    """How many items of so many `elements` to put through a likelihood at once."""
    return max(CPU_ELEMENTS * (1 if device.type == "cpu" else 128) // max(elements, 1), 1)


def name_of(function: Any) -> str:
    """A user's function as an error message names it."""
    name, code = getattr(function, "__qualname__", type(function).__name__), getattr(function, "__code__", None)
    return name if code is None else f"{name} ({code.co_filename}, line {code.co_firstlineno})"


def checked(function: Callable[..., Any], shape: Sequence[int], *arguments: Any, more_axes: bool = False) -> Tensor:
    """What a user's `function` returns, which must be finite and have this `shape`, perhaps with `more_axes`."""
    advice = "Its arguments come with leading axes that broadcast, so index from the end, as in design[..., 0]."
    try:
        values = function(*arguments).float()
    except Exception as error:
        raise BedError(f"The function {name_of(function)} failed: {error!r:.400}. {advice}") from error
    if values.shape[: len(shape) if more_axes else None] != tuple(shape):
        raise BedError(f"{name_of(function)} returned shape {tuple(values.shape)}, not {tuple(shape)}. {advice}")
    if not values.sum().isfinite():
        raise BedError(f"{name_of(function)} returned NaN or infinity. It must be finite for all that it is given.")
    return values


@dataclass(frozen=True, eq=False)
class Model:
    """Calls the user's likelihood on batches, and checks what it returns.

    Designs `x` are as a `State` holds them: actions in [-1, 1] if there are `bounds (D, 2)`, and else pool rows.
    """

    prior: Prior
    likelihood: Likelihood
    bounds: Tensor | None

    def design(self, x: Tensor) -> Tensor:
        """`x (..., D)` in the likelihood's own units."""
        if self.bounds is None:
            return x
        low, high = self.bounds.to(x).unbind(1)
        return torch.lerp(low, high, (x + 1) / 2)

    def action(self, design: Tensor) -> Tensor:
        """The nearest point of the action box to `design (..., D)`."""
        assert self.bounds is not None
        low, high = self.bounds.to(design).unbind(1)
        return (2 * (design - low) / (high - low) - 1).clamp(-1, 1)

    def outcomes(self, points: Tensor, x: Tensor, validate: bool = False) -> Distribution:
        """The distribution `(B, Q, S)` of the results of `x (B, Q, D)` under `points (B or 1, S, P)`."""
        shape = (len(x), x.shape[1], points.shape[1])
        try:
            with validation(validate):
                outcomes = self.likelihood(self.prior.constrain(points[:, None]), self.design(x)[:, :, None])
        except Exception as error:
            raise self.fault(f"failed: {error!r:.400}. {_SHAPES}") from error
        if not isinstance(outcomes, Distribution):
            raise self.fault(f"returned a {type(outcomes).__name__}. Return a torch distribution, such as a Normal.")
        given = tuple(outcomes.batch_shape + outcomes.event_shape)
        fits = len(given) == 3 and all(size in (1, due) for size, due in zip(given, shape, strict=True))
        if outcomes.event_shape or not fits or given[2] != shape[2]:
            raise self.fault(f"returned a distribution of shape {given}, where {shape} was due. {_SHAPES}")
        with validation(False):
            return outcomes if given == shape else outcomes.expand(torch.Size(shape))

    def log_prob(self, outcomes: Distribution, y: Tensor) -> Tensor:
        """The log density of results `y`, which is minus infinity outside the support and never NaN."""
        with validation(False):
            log_prob, possible = outcomes.log_prob(y).float(), outcomes.support.check(y)  # type: ignore[union-attr]
        if not possible.all():
            log_prob = log_prob.masked_fill(~possible, -math.inf)
        if not log_prob.amax() < math.inf:
            value = "NaN" if log_prob.isnan().any() else "infinity"
            raise self.fault(f"gave a log density of {value}. {_RANGE}")
        return log_prob

    def log_likelihood(self, points: Tensor, x: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        """The log likelihood `(B, S)` of results `y (B, C)` at `x (B, C, D)`, for `points (B or 1, S, P)`."""
        if mask is None or mask.all():
            if not y.shape[1]:
                return y.new_zeros(len(y), points.shape[1])
            return self.log_prob(self.outcomes(points, x), y[..., None]).sum(1)
        total, counts = y.new_zeros(len(y), points.shape[1]), mask.sum(1)
        for count in counts.unique().tolist():  # a masked slot holds zeros, which the likelihood may not accept
            rows = counts == count
            kept, size = mask & rows[:, None], int(rows.sum())
            theirs = points.expand(len(y), -1, -1)[rows]
            total[rows] = self.log_likelihood(theirs, x[kept].view(size, count, x.shape[2]), y[kept].view(size, count))
        return total

    def simulate(self, points: Tensor, x: Tensor, noise: Tensor) -> Tensor:
        """The results `(B, Q)` of `x (B, Q, D)` under `points (B, P)`, as a function of uniform `noise (B, Q)`."""
        outcomes = self.outcomes(points[:, None], x, validate=True)
        try:
            y = quantile(outcomes, noise[..., None].clamp(1e-7, 1 - 1e-7))[..., 0].float()
        except NotImplementedError:  # each result then has a seed of its own, so that it can't depend on the others
            y = torch.empty_like(noise)
            for row, column in torch.ones_like(noise).nonzero().tolist():
                with seeded(int(noise[row, column] * 2**24), x.device):
                    y[row, column] = self.outcomes(points[row, None, None], x[row, column, None, None]).sample().sum()
        if not (y.abs() <= MAX_MAGNITUDE).all():
            raise self.fault(f"gave a result that is NaN or beyond 1e15. {_RANGE}")
        return y

    def fault(self, what: str) -> BedError:
        """An error that names the user's function."""
        return BedError(f"The likelihood {name_of(self.likelihood)} {what}")


_SHAPES = (
    "The parameters and the design come with three leading axes that broadcast, and one number is measured: "
    "index from the end, as in design[..., 0]."
)
_RANGE = "Check it for a log, root or scale that is zero or negative, for any design and any parameters of the prior."


@runtime_checkable
class Mechanistic(Protocol):
    """A task that is given by a `Model`."""

    model: Model
    layout: Layout
    env_id: str
    candidates: Tensor  # (N, D), with no rows in a box
    cheapest_design: Tensor  # (D,)

    def random_designs(self, size: int, rng: torch.Generator) -> Tensor:
        """The `random` agent's points `(size, D)` of the action box."""
        ...

    def propose(self, points: Tensor, rng: torch.Generator) -> Tensor:
        """A point of the action box `(B, S, D)` that is worth trying, for each of `points (B, S, P)`."""
        ...
