"""The one rule for stopping: go on where the best plan is worth more than deciding now."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.rollout import Step
from bed_envs.core.costs import or_stop, price_of
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_KNOTS = (1.0, 1.3)  # times the mean root of the promise: going on is worth nothing up to some promise, and then more
_RIDGE = 1e-4


def design_or_stop(layout: Layout, state: State, design: Tensor, worth: Tensor) -> Tensor:
    """The action: rows `(B,)` or points `(B, D)` where their plan's net `worth (B,)` is above rounding, else stop."""
    if not layout.can_stop:
        return design
    price = price_of(layout, state)[:, 0]
    return or_stop(design, worth > (1e-6 * price).where(price > 0, 1e-12), state)


class Totals(NamedTuple):
    """What the steps of W paths add up to, `(B, W)` each."""

    earned: Tensor
    control: Tensor  # a part of it whose mean is 0
    charge: Tensor


@dataclass(frozen=True)
class StoppingRule:
    """When an imagined path stops, by regressing what going on earned on what it knew (Longstaff and Schwartz, 2001).

    Attributes:
        scales: for each step, the mean `(B, 3, 1)` of each of the roots that its features are made of.
        slopes: for each step, `(B, 1, F)`. They give what going on earns beyond the step's `expected`.
    """

    scales: list[Tensor]
    slopes: list[Tensor]

    @classmethod
    def fitted(cls, steps: list[Step], shares: Tensor | None = None) -> tuple[Self, Tensor]:
        """The rule for paths of these `shares (B, W)`, and what each earns `(B, W)` if it takes its first step.

        That flatters the rule, which has seen those paths.
        """
        later, scales, slopes = torch.zeros_like(steps[0].earned), [], []
        for step in reversed(steps):
            roots = _roots(step)
            scales.append(roots.mean(2, keepdim=True).clamp_min(1e-150))
            features = _features(roots / scales[-1], step.alive.double())
            going_on = (step.earned + later).where(step.alive, 0.0)
            targets = going_on - step.expected * step.alive
            if step.control is None:
                slopes.append(_slopes(features, targets, shares))
            else:  # a regressor whose mean is 0 takes noise out of the fit, and out of the totals
                control = step.control.double().where(step.alive, 0.0)
                control = control / control.square().mean(1, keepdim=True).sqrt().clamp_min(1e-150)
                fit = _slopes(torch.cat([features, control[:, None]], 1), targets, shares)
                slopes.append(fit[..., :-1])
                going_on = going_on - fit[..., -1] * control
            later = going_on.where(_goes_on(step, slopes[-1], features), 0.0)
        return cls(scales[::-1], slopes[::-1]), going_on

    def goes_on(self, place: int, step: Step) -> Tensor:
        """Which paths `(B, W)` take the `step` at this `place`."""
        if place >= len(self.slopes):
            return torch.zeros_like(step.alive)
        return _goes_on(step, self.slopes[place], _features(_roots(step) / self.scales[place], step.alive.double()))


def totals_of(steps: Iterable[Step], stopping: StoppingRule | None) -> Totals:
    """Add up the steps of paths that take their first, and then go on until `stopping` says otherwise, or they end."""
    totals: Totals | None = None
    for place, step in enumerate(steps):
        if totals is None:
            zero, going = torch.zeros_like(step.charge), step.alive
            totals = Totals(zero, zero, zero)
        else:
            going = going & (step.alive if stopping is None else stopping.goes_on(place, step))
            if not going.any():
                break
        control = zero if step.control is None else step.control
        parts = zip(totals, (step.earned, control, step.charge), strict=True)
        totals = Totals(*(total + part.where(going, 0.0) for total, part in parts))
    assert totals is not None
    return totals


def _slopes(features: Tensor, targets: Tensor, shares: Tensor | None) -> Tensor:
    """The ridge regression `(B, 1, F)` of `targets (B, W)` on `features (B, F, W)`."""
    weighted = features if shares is None else features * (shares * shares.shape[1])[:, None]
    gram = weighted @ features.mT
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE)
    return torch.linalg.solve_ex(gram, weighted @ targets[..., None]).result.mT


def _goes_on(step: Step, slopes: Tensor, features: Tensor) -> Tensor:
    """A path can always stop after the step, so what follows it is worth at least 0."""
    return step.alive & (step.expected + (slopes @ features)[:, 0].clamp_min(0) > 0)


def _roots(step: Step) -> Tensor:
    """The roots `(B, 3, W)` of the promise, of the regret or else the gain, and of the charge; 0 on an ended path."""
    stake = step.expected + step.charge if step.regret is None else step.regret
    parts = torch.stack([step.promise.double(), stake.double(), step.charge.double()], 1)
    return parts.clamp_min_(0).sqrt_().where(step.alive[:, None], 0.0)


def _features(roots: Tensor, alive: Tensor) -> Tensor:
    """A quadratic in the first two `roots (..., 3, W)`, the third, and some bends in the first: `(..., F, W)`."""
    promise, stake, charge = roots.unbind(-2)
    quadratic = alive, promise, stake, promise.square(), stake.square(), promise * stake
    return torch.stack([*quadratic, charge, *((promise - knot).clamp_min(0) for knot in _KNOTS)], -2)
