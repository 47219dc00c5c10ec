"""The decision is where two indistinguishable sources are."""

import torch
from torch import Tensor

from bed_envs.core.model import Draws, pick
from bed_envs.core.state import State, Truth
from bed_envs.utilities.parameters import ParameterUtility, Valuation, best_of

FLOOR = 1e-6  # added to a squared distance
_OPTIONS, _REFINEMENTS = 24, 6


class Positions(ParameterUtility):
    """Name both positions, and earn minus the mean of ln(squared distance + 1e-6), in the better pairing.

    The prior's points must be the positions themselves. A posterior mean would fall between the two sources.
    """

    label = "minus the mean log squared distance"

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Positions `(B, 2, D)`: the best of a few draws, improved by reweighted means, none of which adds loss."""
        options = draws.thinned(_OPTIONS, 0.25)
        best = _payoffs(options, draws.thinned(128)).mean(2).argmax(1, keepdim=True)
        guess, sources = _sources(pick(options, best)), _sources(draws.points)
        for _ in range(_REFINEMENTS):
            straight, crossed = _distances(guess, sources), _distances(guess, sources.flip(1))
            keep = (straight.prod(1) <= crossed.prod(1))[:, None]
            pull = draws.weights[:, None] / torch.where(keep, straight, crossed)
            paired = torch.where(keep[:, None], sources, sources.flip(1))
            guess = (pull[:, :, None] * paired).sum(3, keepdim=True) / pull.sum(2)[..., None, None]
        return guess[..., 0], (_payoffs(guess.flatten(1)[:, None], draws.points)[:, 0] * draws.weights).sum(1)

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff at the true positions."""
        return _payoffs(decision.flatten(1)[:, None], truth.values[:, None])[:, 0, 0]

    def payoffs(self, points: Tensor, draws: Draws) -> Tensor:
        """What naming each of a few other draws earns under each of `points (B, S, P)`, `(B, S, K)`."""
        return _payoffs(draws.thinned(2 * _OPTIONS, 0.01), points).mT

    def valuation(self, points: Tensor, draws: Draws) -> Valuation:
        """The best that can be had by naming one of a few other draws."""
        return best_of(_payoffs(draws.thinned(2 * _OPTIONS, 0.01), points))


def _sources(points: Tensor) -> Tensor:
    """`points (B, S, 2 D)` as `(B, 2, D, S)`."""
    return points.mT.unflatten(1, (2, -1))


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().sum(2) + FLOOR


def _payoffs(options: Tensor, points: Tensor) -> Tensor:
    """What each of `options (B, K, 2 D)` earns under each of `points (B, S, 2 D)`, `(B, K, S)`."""
    guesses, sources = _sources(options)[..., None], _sources(points)[:, :, :, None]
    straight, crossed = (_distances(guesses, each).prod(1) for each in (sources, sources.flip(1)))
    return -0.5 * torch.minimum(straight, crossed).log()
