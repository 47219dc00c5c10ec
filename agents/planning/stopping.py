"""Optimal stopping: when a real study stops, and when a fantasy path does."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.planning.rollout import Step
from bed_envs.core.charges import price_of
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

# Going on is worth nothing up to some informativeness, and then more. So the regression has hinges at these multiples
# of its mean square root.
_HINGES = (1.0, 1.3)
_RIDGE = 1e-4


def design_or_stop(layout: Layout, state: State, design: Tensor, worth: Tensor) -> Tensor:
    """The action: the rows `(B,)` or points `(B, D)` whose plan's `worth (B,)` is above 0, and stop elsewhere.

    On a task with no stop action it is always the `design`.
    """
    return layout.actions.or_stop(design, is_worth_it(layout, state, worth), state)


def is_worth_it(layout: Layout, state: State, worth: Tensor) -> Tensor:
    """Whether each `worth (B,)` is above 0 by more than rounding."""
    price = price_of(layout, state)[:, 0]
    return worth > (1e-6 * price).where(price > 0, 1e-12)


class Returns(NamedTuple):
    """The sums over each path's steps, `(B, W)` each."""

    reward: Tensor
    control: Tensor  # a part of the reward whose mean is 0
    charge: Tensor


@dataclass(frozen=True)
class StoppingRule:
    """When a fantasy path stops, by least-squares Monte Carlo (Longstaff and Schwartz, 2001).

    From the last step back, what going on earned is regressed on what the path knew. It goes on where that is above 0.

    Attributes:
        scales: for each step, the means `(B, 3, 1)` by which its regressors are divided.
        coefficients: for each step, `(B, 1, F)`. They predict what going on earns beyond the step's `expected_reward`.
    """

    scales: list[Tensor]
    coefficients: list[Tensor]

    @classmethod
    def fit(cls, steps: list[Step], weights: Tensor | None = None) -> tuple[Self, Tensor]:
        """The rule for paths with these `weights (B, W)`, and each path's return `(B, W)` if it takes its first step.

        Those returns are in-sample, and so too high on average.
        """
        scales, coefficients = [], []
        later_return = torch.zeros_like(steps[0].reward)
        for step in reversed(steps):
            regressors = _regressors(step)
            scales.append(regressors.mean(2, keepdim=True).clamp_min(1e-150))
            basis = _basis(regressors / scales[-1], step.alive)
            continuation = (step.reward + later_return).where(step.alive, 0.0)
            targets = continuation - step.expected_reward * step.alive
            if step.control is None:
                coefficients.append(_ridge_regression(basis, targets, weights))
            else:  # a regressor whose mean is 0 takes noise out of the fit, and out of the returns
                control = step.control.double().where(step.alive, 0.0)
                control = control / control.square().mean(1, keepdim=True).sqrt().clamp_min(1e-150)
                fitted = _ridge_regression(torch.cat([basis, control[:, None]], 1), targets, weights)
                coefficients.append(fitted[..., :-1])
                continuation = continuation - fitted[..., -1] * control
            later_return = continuation.where(_continues(step, coefficients[-1], basis), 0.0)
        return cls(scales[::-1], coefficients[::-1]), continuation

    def continues(self, index: int, step: Step) -> Tensor:
        """Which paths `(B, W)` take this `step`, the one at `index` in a rollout."""
        if index >= len(self.coefficients):
            return torch.zeros_like(step.alive)
        basis = _basis(_regressors(step) / self.scales[index], step.alive)
        return _continues(step, self.coefficients[index], basis)


def path_returns(steps: Iterable[Step], stopping: StoppingRule | None) -> Returns:
    """Sum the `steps` of paths that take the first, and then go on until they end or `stopping` stops them."""
    returns: Returns | None = None
    for index, step in enumerate(steps):
        if returns is None:
            zero, running = torch.zeros_like(step.charge), step.alive
            returns = Returns(zero, zero, zero)
        else:
            running = running & (step.alive if stopping is None else stopping.continues(index, step))
            if not running.any():
                break
        terms = step.reward, zero if step.control is None else step.control, step.charge
        returns = Returns(*(total + term.where(running, 0.0) for total, term in zip(returns, terms, strict=True)))
    assert returns is not None
    return returns


def _ridge_regression(basis: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """The coefficients `(B, 1, F)` of `targets (B, W)` on `basis (B, F, W)`."""
    weighted = basis if weights is None else basis * (weights * weights.shape[1])[:, None]
    gram = weighted @ basis.mT
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE)
    return torch.linalg.solve_ex(gram, weighted @ targets[..., None]).result.mT


def _continues(step: Step, coefficients: Tensor, basis: Tensor) -> Tensor:
    """Where the step and what follows are predicted to pay. What follows is worth at least 0, as a path can stop."""
    later = (coefficients @ basis)[:, 0].clamp_min(0)
    return step.alive & (step.expected_reward + later > 0)


def _regressors(step: Step) -> Tensor:
    """Square roots `(B, 3, W)` of the informativeness, the regret or else the gain, and the charge; 0 once ended."""
    at_stake = step.expected_reward + step.charge if step.regret is None else step.regret
    known = torch.stack([step.informativeness.double(), at_stake.double(), step.charge.double()], 1)
    return known.clamp_min_(0).sqrt_().where(step.alive[:, None], 0.0)


def _basis(regressors: Tensor, alive: Tensor) -> Tensor:
    """Basis functions `(B, F, W)`: a quadratic in the first two `regressors`, the third, and hinges in the first."""
    informativeness, at_stake, charge = regressors.unbind(-2)
    linear = alive.double(), informativeness, at_stake
    quadratic = informativeness.square(), at_stake.square(), informativeness * at_stake
    hinges = ((informativeness - knot).clamp_min(0) for knot in _HINGES)
    return torch.stack([*linear, *quadratic, charge, *hinges], -2)
