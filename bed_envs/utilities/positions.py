"""The utility of source location: estimate the positions of two exchangeable sources."""

import torch
from torch import Tensor

from bed_envs.core.draws import Draws, take_points
from bed_envs.core.mechanistic.model import chunk_size
from bed_envs.core.state import State, Truth
from bed_envs.utilities.parameters import ParameterUtility

_DISTANCE_FLOOR = 1e-6  # added to a squared distance
_N_OPTIONS = 24  # about so many draws are tried as the search's start
_N_COARSE_DRAWS = 128
_COARSE_STEPS, _FULL_STEPS = 4, 2  # of refinement: on the coarse draws, and then on all


class Positions(ParameterUtility):
    """Name both positions, and earn minus the mean of ln(squared distance + 1e-6), in the better pairing.

    The prior's points must be the positions themselves. A posterior mean would fall between the two sources.
    """

    label = "minus the mean log squared distance"

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The best positions `(B, 2, D)` that a local search finds, and their expected utility `(B,)`."""
        size = chunk_size(8 * draws.points.shape[1], draws.points.device)
        parts = [_best_positions(draws[start : start + size]) for start in range(0, len(draws), size)]
        positions, utilities = zip(*parts, strict=True)
        return torch.cat(positions), torch.cat(utilities)

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff at the true positions."""
        return _payoffs(decision.flatten(1)[:, None], truth.values[:, None])[:, 0, 0]

    def paired_with(self, decision: Tensor, points: Tensor) -> Tensor:
        """`points (B, S, 2 D)`, each with its sources in the order that pairs best with the `decision (B, 2, D)`."""
        distances = _squared_distances(decision.flatten(1)[:, None], points)[:, 0]
        first, first_crossed, second_crossed, second = distances.flatten(1, 2).unbind(1)
        is_straight = first * second <= first_crossed * second_crossed
        return points.where(is_straight[..., None], points.roll(points.shape[2] // 2, 2))

    def payoffs(self, points: Tensor, draws: Draws) -> Tensor:
        """The payoffs `(B, S, K)` of K candidate decisions, taken from `draws`, under each of `points (B, S, P)`."""
        return _payoffs(draws.thinned(2 * _N_OPTIONS, 0.01), points).mT


def _best_positions(draws: Draws) -> tuple[Tensor, Tensor]:
    """Start from the best of a few draws, and refine it by iteratively reweighted means, which never add loss."""
    coarse = draws.thinned(_N_COARSE_DRAWS)
    options = coarse[:, :: _N_COARSE_DRAWS // _N_OPTIONS]
    best = _payoffs(options, coarse).mean(2).argmax(1, keepdim=True)
    guess, equal_weights = take_points(options, best), torch.ones_like(coarse[..., 0])
    for _ in range(_COARSE_STEPS):
        guess = _reweighted_mean_step(guess, coarse, equal_weights)
    for _ in range(_FULL_STEPS):
        guess = _reweighted_mean_step(guess, draws.points, draws.weights)
    expected_utility = (_payoffs(guess, draws.points)[:, 0] * draws.weights).sum(1)
    return _sources(guess)[..., 0], expected_utility


def _reweighted_mean_step(guess: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Move each position of `guess (B, 1, 2 D)` to the mean of its paired sources, weighted by 1 / distance^2."""
    distances = _squared_distances(guess, points)[:, 0]
    first, first_crossed, second_crossed, second = distances.flatten(1, 2).unbind(1)
    straight = (first * second).le_(first_crossed * second_crossed).mul_(weights)
    crossed = weights - straight
    pull = torch.stack([straight, crossed, crossed, straight], 1).view_as(distances).div_(distances)
    total = (pull[:, :, :, None] * _sources(points)[:, None]).sum(4).sum(2)
    return (total / pull.sum(3).sum(2, keepdim=True)).view_as(guess)


def _sources(points: Tensor) -> Tensor:
    """Split `points (B, S, 2 D)` into the two sources, `(B, 2, D, S)`."""
    return points.mT.unflatten(1, (2, -1))


def _squared_distances(options: Tensor, points: Tensor) -> Tensor:
    """Squared distances `(B, K, 2, 2, S)` from the positions `options (B, K, 2 D)` to the `points (B, S, 2 D)`."""
    positions, sources = options.contiguous().unflatten(2, (2, 1, -1, 1)), _sources(points).contiguous()[:, None, None]
    first, *others = (ours - theirs for ours, theirs in zip(positions.unbind(4), sources.unbind(4), strict=True))
    squares = first.square_().add_(_DISTANCE_FLOOR)
    for offset in others:
        squares.addcmul_(offset, offset)
    return squares


def _payoffs(options: Tensor, points: Tensor) -> Tensor:
    """The payoff `(B, K, S)` of each of `options (B, K, 2 D)` if the sources are at each of `points (B, S, 2 D)`."""
    first, first_crossed, second_crossed, second = _squared_distances(options, points).flatten(2, 3).unbind(2)
    return torch.minimum(first * second, first_crossed * second_crossed).log_().mul_(-0.5)
