"""Decisions about a mechanistic model's parameters, under a belief that is a set of weighted draws."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bed_envs.core.model import Draws, Model, checked, chunk_size
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility
from bed_envs.support.errors import BedError

Valuation = Callable[[Tensor], Tensor]  # weights (B, R, S) that sum to 1, to the best expected utilities (B, R)


@dataclass(frozen=True, eq=False)
class ParameterUtility(Utility):
    """A utility of (decision, parameters). A subclass gives `choose`, `realised` and `valuation`."""

    model: Model

    @abstractmethod
    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The best decision and its expected utility `(B,)`."""

    @abstractmethod
    def valuation(self, points: Tensor, draws: Draws) -> Valuation:
        """What reweighting `points (B, S, P)`, an even sample of `draws`, would be worth, up to a constant."""

    def targets(self, state: State) -> Tensor:
        """No designs, `(B, 0, D)`: the belief is about the parameters."""
        return state.history_x[:, :0]

    def believe(self, state: State, predictor: Predictor) -> Belief:
        """The predictor's draws of the parameters."""
        draws = predictor(state, self.targets(state)) if getattr(predictor, "gives_draws", False) else None
        if not isinstance(draws, Draws) or draws.points.shape[2] != self.model.prior.dim:
            raise BedError(
                f"This predictor ({type(predictor).__name__}) gives no draws of the model's parameters. "
                "Use Particles, or the .predictor of a TNDP that was trained on this task."
            )
        return draws

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """`choose`, for the draws that `believe` gave."""
        assert isinstance(belief, Draws)
        return self.choose(belief)


class Information(ParameterUtility):
    """The classic objective: KL(posterior || prior), whose expected rise is the expected information gain.

    The posterior is prior x likelihood / evidence, so the log evidence stands for it as the decision. It earns
    ln(posterior / prior) at the true parameters, which is only as good as that estimate: publish bounds instead.
    """

    label = "information (nats)"

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """ln(posterior / prior) at each draw `(B, S)`, and its mean."""
        log_ratio = draws.log_posterior - self.model.prior.log_density(draws.points)
        return log_ratio, (draws.weights * log_ratio).sum(1)

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The log evidence `(B,)` by importance sampling from the draws, and the information."""
        assert isinstance(belief, Draws)
        log_ratio, information = self.choose(belief)
        terms = belief.weights.log() + self._log_likelihood(belief.points, state) - log_ratio
        return terms.logsumexp(1), information

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The log likelihood of the true parameters, less the log evidence."""
        return self._log_likelihood(truth.values[:, None], state)[:, 0] - decision

    def valuation(self, points: Tensor, draws: Draws) -> Valuation:
        """Minus the entropy of the weights."""
        return negative_entropy

    def _log_likelihood(self, points: Tensor, state: State) -> Tensor:
        return self.model.log_likelihood(points, state.history_x, state.history_y, state.history_mask)


def negative_entropy(weights: Tensor) -> Tensor:
    """The sum of w ln w over the last axis."""
    return (weights * weights.clamp_min(1e-30).log()).sum(-1)


@dataclass(frozen=True, eq=False)
class Estimate(ParameterUtility):
    """Estimate `quantity(parameters)`, one number or several, and earn minus the mean squared error."""

    quantity: Callable[[Any], Tensor]
    label: str = "minus the mean squared error"

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The posterior mean `(B, M)`, and minus the mean posterior variance."""
        values, weights = self._values(draws.points), draws.weights[..., None]
        mean = (weights * values).sum(1)
        return mean, -(weights * (values - mean[:, None]).square()).sum(1).mean(1)

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """Minus the mean squared error."""
        return -(decision - self._values(truth.values[:, None])[:, 0]).square().mean(1)

    def valuation(self, points: Tensor, draws: Draws) -> Valuation:
        """The squared move of the mean, whose expectation is the fall in variance."""
        values = self._values(points)
        centred = values - values.mean(1, keepdim=True)
        return lambda weights: (weights @ centred).square().mean(2)

    def _values(self, points: Tensor) -> Tensor:
        shape = points.shape[:2]
        return checked(self.quantity, shape, self.model.prior.constrain(points), more_axes=True).reshape(*shape, -1)


@dataclass(frozen=True, eq=False)
class Choice(ParameterUtility):
    """Choose one of `decisions (K, ...)`, and earn `payoff(decision, parameters)`."""

    payoff: Callable[[Tensor, Any], Tensor]
    decisions: Tensor

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The decision `(B, ...)` with the largest expected payoff, and that payoff."""
        options = self.decisions.to(draws.points.device)
        size = chunk_size(draws.points.shape[1] * len(options), options.device)
        parts = zip(draws.points.split(size), draws.weights.split(size), strict=True)
        expected = [(self._payoffs(options[None], points) * weights[:, None]).sum(2) for points, weights in parts]
        value, best = torch.cat(expected).max(1)
        return options[best], value

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff under the true parameters."""
        return self._payoffs(decision[:, None], truth.values[:, None])[:, 0, 0]

    def valuation(self, points: Tensor, draws: Draws) -> Valuation:
        """The largest expected payoff."""
        return best_of(self._payoffs(self.decisions.to(points.device)[None], points))

    def _payoffs(self, options: Tensor, points: Tensor) -> Tensor:
        """`(B, K, S)` for `options (B or 1, K, ...)`."""
        shape = len(points), options.shape[1], points.shape[1]
        return checked(self.payoff, shape, options[:, :, None], self.model.prior.constrain(points[:, None]))


def best_of(payoffs: Tensor) -> Valuation:
    """The valuation of a choice among options with `payoffs (B, K, S)`, less that of the option that leads now."""
    leader = payoffs.mean(2).argmax(1)
    advantage = payoffs - payoffs[torch.arange(len(payoffs), device=payoffs.device), leader][:, None]
    return lambda weights: (weights @ advantage.mT).amax(2)
