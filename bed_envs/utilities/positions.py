"""The decision is where two indistinguishable sources are."""

import torch
from torch import Tensor

from bed_envs.core.model import Draws, chunk_size, pick
from bed_envs.core.state import State, Truth
from bed_envs.utilities.parameters import ParameterUtility

FLOOR = 1e-6  # added to a squared distance
_OPTIONS, _FEW = 24, 128


class Positions(ParameterUtility):
    """Name both positions, and earn minus the mean of ln(squared distance + 1e-6), in the better pairing.

    The prior's points must be the positions themselves. A posterior mean would fall between the two sources.
    """

    label = "minus the mean log squared distance"

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Positions `(B, 2, D)`: the best of a few draws, improved by reweighted means, none of which adds loss."""
        size = chunk_size(8 * draws.points.shape[1], draws.points.device)
        parts = [_best(draws[start : start + size]) for start in range(0, len(draws), size)]
        positions, utilities = zip(*parts, strict=True)
        return torch.cat(positions), torch.cat(utilities)

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff at the true positions."""
        return _payoffs(decision.flatten(1)[:, None], truth.values[:, None])[:, 0, 0]

    def payoffs(self, points: Tensor, draws: Draws) -> Tensor:
        """What naming each of a few other draws earns under each of `points (B, S, P)`, `(B, S, K)`."""
        return _payoffs(draws.thinned(2 * _OPTIONS, 0.01), points).mT


def _best(draws: Draws) -> tuple[Tensor, Tensor]:
    """The first steps are taken on a few draws, which is enough to come close."""
    few = draws.thinned(_FEW)
    options = few[:, :: _FEW // _OPTIONS]
    best = _payoffs(options, few).mean(2).argmax(1, keepdim=True)
    guess, even = pick(options, best), torch.ones_like(few[..., 0])
    for points, weights in [(few, even)] * 4 + [(draws.points, draws.weights)] * 2:
        guess = _refined(guess, points, weights)
    return _sources(guess)[..., 0], (_payoffs(guess, draws.points)[:, 0] * draws.weights).sum(1)


def _refined(guess: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Move each position of `guess (B, 1, 2 D)` to the mean of its partners, weighted by 1 / squared distance."""
    distances = _distances(guess, points)[:, 0]
    first, first_crossed, second_crossed, second = distances.flatten(1, 2).unbind(1)
    straight = (first * second).le_(first_crossed * second_crossed).mul_(weights)
    crossed = weights - straight
    pull = torch.stack([straight, crossed, crossed, straight], 1).view_as(distances).div_(distances)
    total = (pull[:, :, :, None] * _sources(points)[:, None]).sum(4).sum(2)
    return (total / pull.sum(3).sum(2, keepdim=True)).view_as(guess)


def _sources(points: Tensor) -> Tensor:
    """`points (B, S, 2 D)` as `(B, 2, D, S)`."""
    return points.mT.unflatten(1, (2, -1))


def _distances(options: Tensor, points: Tensor) -> Tensor:
    """From each position of `options (B, K, 2 D)` to each source of `points (B, S, 2 D)`, `(B, K, 2, 2, S)`."""
    positions, sources = options.contiguous().unflatten(2, (2, 1, -1, 1)), _sources(points).contiguous()[:, None, None]
    first, *others = (ours - theirs for ours, theirs in zip(positions.unbind(4), sources.unbind(4), strict=True))
    squares = first.square_().add_(FLOOR)
    for offset in others:
        squares.addcmul_(offset, offset)
    return squares


def _payoffs(options: Tensor, points: Tensor) -> Tensor:
    """What each of `options (B, K, 2 D)` earns under each of `points (B, S, 2 D)`, `(B, K, S)`."""
    first, first_crossed, second_crossed, second = _distances(options, points).flatten(2, 3).unbind(2)
    return torch.minimum(first * second, first_crossed * second_crossed).log_().mul_(-0.5)
