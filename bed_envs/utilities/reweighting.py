"""A mechanistic model's draws as a posterior for planning: list each design's results, and tabulate their chances."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.distributions import Distribution

from bed_envs.core.futures import Menu
from bed_envs.core.model import Draws, Model, pick, systematic
from bed_envs.core.protocols import Labels
from bed_envs.core.stakes import Choosing, Estimating, Learning
from bed_envs.core.state import State, Truth, take
from bed_envs.core.weighted import Weighted
from bed_envs.support.distributions import listed, sample_at
from bed_envs.utilities.parameters import Information, ParameterUtility

Harms = Callable[[Tensor, Tensor], Tensor]  # points (B, S, P) and designs (B, P, D) to losses (B, P, S)
_MOST_LISTED = 64  # results of a design
_LEAST_SHARE = 1e-7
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
        return self._chosen()[1].view(self.weights.shape[:2])

    def decision(self) -> Tensor:
        """The utility's own."""
        return self._chosen()[0].unflatten(0, self.weights.shape[:2])

    def earnings(self, decision: Tensor) -> Tensor:
        """What the utility pays if the draw is the truth."""
        assert self.utility is not None
        shape, prior = (*decision.shape[:2], self.stakes.shape[1]), self.utility.model.prior
        points = self.stakes[:, None].expand(*shape, -1).flatten(0, 2)
        truth = Truth.of(points[:, :0], points, parameters=prior.flatten(prior.values(points)))
        decisions = decision.flatten(0, 1).repeat_interleave(shape[2], 0)
        return self.utility.realised(decisions, State.start(points[:, :0, None], 1), truth).view(shape)

    def features(self) -> Tensor:
        """The points."""
        return self.stakes

    def _chosen(self) -> tuple[Tensor, Tensor]:
        assert self.utility is not None
        weights, points = self.weights.flatten(0, 1), self.stakes.repeat_interleave(self.weights.shape[1], 0)
        return self.utility.choose(Draws.of(points, weights, weights.log()))


@dataclass(frozen=True, eq=False)
class Sample:
    """Draws of a model's parameters with what is at stake under each: a posterior that knows of no design yet.

    Attributes:
        points: `(B, S, P)`.
        posterior: their weights and stakes.
        origin: `(B, 1, K)`, from which quantities to estimate are measured.
    """

    utility: ParameterUtility
    draws: Draws
    points: Tensor
    posterior: Weighted
    origin: Tensor | float = 0.0

    @classmethod
    def of(cls, utility: ParameterUtility, draws: Draws, like: "Sample | None" = None) -> "Sample":
        """The `draws`, in the terms of the sample `like` if one is given, so that it can judge that one's decisions."""
        points, weights = draws.points, draws.weights
        origin: Tensor | float = 0.0
        kind: type[Weighted]
        if isinstance(utility, Information):
            kind, stakes = Learning, points
        elif isinstance(utility, Labels) and utility.picks:
            kind, stakes = Choosing, utility.labels(points)  # type: ignore[attr-defined]
        elif isinstance(utility, Labels):
            kind, stakes = Estimating, utility.labels(points)  # type: ignore[attr-defined]
            origin = like.origin if like else weights[:, None].to(stakes) @ stakes
        elif isinstance(utility, Proposes):
            kind, stakes = Choosing, utility.payoffs(points, like.draws if like else draws)
        else:
            kind, stakes = Asking, points
        if kind is Choosing:
            stakes = stakes - stakes.amax(2, keepdim=True)  # what all decisions earn must not use up float32's digits
        nothing = weights[:, :, None, None][:, :, :0]
        menu = Menu.of_points(points[:, :0])
        posterior = kind(menu, weights[:, None], nothing, nothing[:, 0], (stakes - origin).to(weights))
        if isinstance(posterior, Asking):
            posterior = replace(posterior, utility=utility)
        return cls(utility, draws, points, posterior, origin)

    def harmed(self, harms: Harms | None, menu: Menu) -> "Sample":
        """The same with the harm that the menu's designs do, if they do any."""
        if harms is None:
            return self
        each = harms(self.points, menu.designs).mT.to(self.posterior.weights)
        return replace(self, posterior=replace(self.posterior, harms=each, products={}))

    def thinned(self, count: int, offset: float = 0.5, stratified: bool = True) -> "Sample":
        """At most `count` of the draws. Those that hold much of a loss are kept, however rare."""
        if self.points.shape[1] <= count:
            return self
        return self.only(*self.posterior.sample(count, offset, stratified))

    def only(self, rows: Tensor, weights: Tensor) -> "Sample":
        """The draws `rows (B, R)`, with these `weights (B, R)`."""
        return replace(self, points=pick(self.points, rows), posterior=self.posterior.only(rows, weights))

    def results_of(self, menu: Menu, count: int) -> "ResultList":
        """Every result of the menu's designs if there are few, and else `count` typical ones."""
        return self._tabulate(menu, count)[0]

    def futures(self, menu: Menu, results: "int | ResultList") -> Weighted:
        """The posterior that can take in the menu's `results`, which are listed already or else counted."""
        if isinstance(results, int):
            results, log_table = self._tabulate(menu, results)
        else:
            log_table = _log_table(self.utility.model, self.points, menu, results.outcomes)
        log_table = log_table + results.log_widths
        if results.is_whole or self.posterior.divides_results:
            table = (log_table - log_table.amax(0)).clamp_min(-60).exp()
            table = table / table.sum(0)
        else:
            table = log_table.clamp_min(-60).exp()
        table = table.permute(1, 3, 2, 0).to(self.posterior.weights)
        return replace(self.posterior, menu=menu, table=table, outcomes=results.outcomes, products={})

    def _tabulate(self, menu: Menu, count: int) -> tuple["ResultList", Tensor]:
        model, x = self.utility.model, menu.designs
        distribution = model.outcomes(self.points, x)
        if (every := listed(distribution, most=_MOST_LISTED)) is not None:
            outcomes = every.to(x.device).expand(*x.shape[:2], *every.shape)
            return ResultList(outcomes, x.new_zeros(()), True), _log_chances(model, distribution, outcomes)
        importance = self.posterior.importance()
        outcomes, shares = _typical(model, self.points, importance, x, count)
        log_table = _log_chances(model, distribution, outcomes)
        top = log_table.amax(3, keepdim=True)
        density = ((log_table - top).clamp_min(-60).exp() * importance[:, None]).sum(3, keepdim=True)
        shares = shares[:, None, None, None]
        if not model.result_shape:
            shares = _with_atoms(outcomes, shares, density.double() * top.double().exp())
        log_widths = (shares / density.clamp_min(1e-20)).log() - top
        return ResultList(outcomes, log_widths, False), log_table


class ResultList(NamedTuple):
    """The results that a plan tells apart.

    Results that can't be listed are stood for by a few typical ones. Dividing each draw's chance among those makes a
    slightly coarser experiment, which can't credit a sharp result with telling the draws apart.
    """

    outcomes: Tensor  # (B, P, Z, ...)
    log_widths: Tensor  # (Z, B, P, 1), of the range that each stands for
    is_whole: bool  # there are no others


def reweighted(
    utility: ParameterUtility, draws: Draws, menu: Menu, detail: Detail, harms: Harms | None = None
) -> Weighted:
    """The posterior of `draws` for this menu, whose designs may do `harms`."""
    sample = Sample.of(utility, draws).harmed(harms, menu)
    return sample.thinned(detail.draws, stratified=False).futures(menu, detail.results)


def _log_table(model: Model, points: Tensor, menu: Menu, outcomes: Tensor) -> Tensor:
    return _log_chances(model, model.outcomes(points, menu.designs), outcomes)


def _log_chances(model: Model, distribution: Distribution, outcomes: Tensor) -> Tensor:
    """The log density `(Z, B, P, S)` of `outcomes (B, P, Z, ...)` under a `distribution (B, P, S)`."""
    return model.log_prob(distribution, outcomes.movedim(2, 0)[:, :, :, None].contiguous()).clamp_min(-1e30)


def _with_atoms(outcomes: Tensor, shares: Tensor, chances: Tensor) -> Tensor:
    """The `shares (Z, 1, 1, 1)` of `outcomes (B, P, Z)`, where one that fills several strata has its own chance.

    Such is a censored result. If it is nearly certain, whole strata would misstate the chance of any other by much.
    Its density `chances (Z, B, P, 1)` is then that chance. The others share what is left.
    """
    equal = (outcomes[..., None] == outcomes[..., None, :]).to(shares)
    shares, chances = shares.flatten(), chances[..., 0].permute(1, 2, 0)
    together = equal @ shares
    is_atom = (equal.sum(3) > 1) & (chances < 2 * together) & (chances > together / 2) & (chances <= 1)
    own = (shares * chances / together).where(is_atom, 0.0)
    others = shares.where(~is_atom, 0.0)
    left = (1 - own.sum(2, keepdim=True)).clamp_min(_LEAST_SHARE)
    mended = own + others * left / others.sum(2, keepdim=True).clamp_min(_LEAST_SHARE)
    return mended.to(shares).permute(2, 0, 1)[..., None]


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
