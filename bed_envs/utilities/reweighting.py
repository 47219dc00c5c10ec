"""A mechanistic model's draws as a posterior for planning: list each design's results, and tabulate their chances."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from bed_envs.core.futures import Menu
from bed_envs.core.model import Draws, Model, pick, systematic
from bed_envs.core.protocols import Labels
from bed_envs.core.state import take
from bed_envs.core.weighted import Choosing, Estimating, Learning, Weighted
from bed_envs.support.distributions import listed, sample_at
from bed_envs.utilities.parameters import Information, ParameterUtility

_SIMULATED = 8  # results, for each one that is kept
_TAILS = 1.5  # the noise of simulated results is widened by this, and they are weighted to make up for it
_STRIDES = (0.6180339887, 0.4142135624)  # irrational steps, which spread levels evenly


class Detail(NamedTuple):
    """How finely a posterior of draws is valued."""

    draws: int  # more are thinned to this many
    results: int  # of a design, unless they can all be listed


@runtime_checkable
class Proposes(Protocol):
    """A utility with endless decisions, of which it can name a few that are worth weighing."""

    def payoffs(self, points: Tensor, draws: Draws) -> Tensor:
        """What K decisions that suit `draws` earn under each of `points (B, S, P)`, `(B, S, K)`."""


@dataclass(frozen=True)
class Asking(Weighted):
    """Any other utility, which is asked about each reweighting. The stakes are the points themselves."""

    utility: ParameterUtility | None = None
    steady = False

    @property
    def work(self) -> float:
        """Each result is a call of the utility on all the draws."""
        return 20.0 * self.table.shape[1] * self.table.shape[3]

    def value(self) -> Tensor:
        """The utility's own."""
        assert self.utility is not None
        weights, points = self.weights.flatten(0, 1), self.stakes.repeat_interleave(self.weights.shape[1], 0)
        return self.utility.choose(Draws.of(points, weights, weights.log()))[1].view(self.weights.shape[:2])

    def features(self) -> Tensor:
        """The points."""
        return self.stakes


def reweighted(utility: ParameterUtility, draws: Draws, menu: Menu, detail: Detail) -> tuple[Weighted, Tensor]:
    """The posterior for this menu, and the points `(B, S, P)` that it weighs."""
    model, points, weights = utility.model, draws.points, draws.weights
    sampled = model.prior.atoms is None or points.shape[1] > detail.draws
    if points.shape[1] > detail.draws:
        points = draws.thinned(detail.draws)
        weights = torch.full_like(points[..., 0], 1 / detail.draws)
    kind: type[Weighted]
    if isinstance(utility, Information):
        kind, stakes = Learning, points
    elif isinstance(utility, Labels):
        kind, stakes = Choosing if utility.picks else Estimating, utility.labels(points)  # type: ignore[attr-defined]
    elif isinstance(utility, Proposes):
        kind, stakes = Choosing, utility.payoffs(points, draws)
    else:
        kind, stakes = Asking, points
    outcomes, table = _tabulated(model, points, weights, menu.designs, detail.results, kind.divides_results)
    futures = kind(menu, weights[:, None], table, outcomes, stakes, sampled=sampled)
    return (replace(futures, utility=utility) if isinstance(futures, Asking) else futures), points


def _tabulated(
    model: Model, points: Tensor, weights: Tensor, x: Tensor, count: int, divides: bool
) -> tuple[Tensor, Tensor]:
    """Results `(B, P, Z, ...)` of `x (B, P, D)`, and their chances `(B, S, P, Z)` under `points (B, S, ...)`.

    Results that can't be listed are stood for by a few typical ones. If the table `divides` each draw's chance among
    them, it is a slightly coarser experiment, which can't credit a sharp result with telling the draws apart.
    """
    distribution = model.outcomes(points, x)
    if (every := listed(distribution, most=64)) is not None:
        outcomes = every.to(x).expand(*x.shape[:2], *every.shape)
        log_table = model.log_prob(distribution, outcomes.movedim(2, 0)[:, :, :, None].contiguous())
        table = log_table.clamp_min(-60).softmax(0)
    else:
        outcomes, shares = _typical(model, points, weights, x, count)
        log_table = model.log_prob(distribution, outcomes.movedim(2, 0)[:, :, :, None].contiguous()).clamp_min(-1e30)
        log_table = log_table - log_table.amax(3, keepdim=True)
        table = log_table.clamp_min(-60).exp()
        scale = shares[:, None, None, None] / (table * weights[:, None]).sum(3, keepdim=True).clamp_min(1e-20)
        if divides:
            log_table = log_table + scale.log()
            table = (log_table - log_table.amax(0)).clamp_min(-60).exp()
            table = table / table.sum(0)
        else:
            table = table * scale
    return outcomes, table.permute(1, 3, 2, 0)


def _typical(model: Model, points: Tensor, weights: Tensor, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Results `(B, P, Z, ...)`, and the share `(Z,)` of the predictive distribution that each stands for.

    A single number gets strata that narrow towards both ends, so that rare results are among them.
    """
    size = 2 * count if model.result_shape else _SIMULATED * count
    distribution = model.outcomes(pick(points, systematic(weights, size, 0.5)), x)
    place = torch.arange(size, device=x.device) + 0.5
    if model.result_shape:
        columns = torch.arange(model.result_shape[0], device=x.device)
        levels = (place[:, None].double() * (_STRIDES[0] + _STRIDES[1] * columns) + 0.5) % 1
        return sample_at(distribution, levels.float()), torch.full_like(place, 1 / size)
    z = torch.special.ndtri((place * _STRIDES[0] % 1).clamp(0.5 / size, 1 - 0.5 / size))
    simulated, order = sample_at(distribution, torch.special.ndtr(_TAILS * z)).sort(2)
    passed = (0.5 * (1 - _TAILS**2) * z.square()).softmax(0)[order].cumsum(2)
    levels = (2 * torch.linspace(0, 1, 2 * count + 1, device=x.device).logit()).sigmoid()
    middles = torch.searchsorted(passed, levels[1::2].expand(*passed.shape[:2], -1).contiguous()).clamp_max(size - 1)
    return take(simulated.flatten(0, 1), middles.flatten(0, 1)).view_as(middles), levels[::2].diff()
