"""Decisions about a mechanistic model's parameters, under a belief that is a set of weighted draws."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from bed_envs.core.designs import needs_float64
from bed_envs.core.functions import Precision, checked, differences_along, precision_of
from bed_envs.core.model import Draws, Model, chunk_size, moments
from bed_envs.core.parts import Values
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream

_TRIAL_DRAWS = 64  # on which a function is tried in both floating types


@dataclass(frozen=True)
class Forecast(Draws):
    """A network's draws of the parameters, with its own forecast of a utility's labels, on which the decision rests."""

    label_mean: Tensor  # (B, K)
    label_var: Tensor  # (B, K)


@dataclass(frozen=True, eq=False)
class ParameterUtility(Utility):
    """A utility of (decision, parameters). A subclass gives `choose` and `realised`."""

    model: Model

    @abstractmethod
    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The best decision and its expected utility `(B,)`."""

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

    def true_values(self, truth: Truth) -> Values:
        """The true parameters as one draw, `(B, 1, ...)`. A fixed truth may lie where no point does."""
        return self.model.true_values(truth.parameters[:, None])


class Labelled(ParameterUtility):
    """A utility whose decision rests on the means of K functions of the parameters, its labels.

    A predictor that `gives_forecast` returns a `Belief` about them, and needs no likelihood.
    """

    picks: ClassVar[bool]  # the labels are the payoffs of the decisions, and else quantities to estimate

    @cached_property
    def dtype(self) -> torch.dtype:
        """The labels' type: float64 if float32 would blur their differences, as under a large common benefit."""
        prior = self.model.prior
        if self.model.fixed_precision:
            return self.model.fixed_precision.dtype()
        return self.needed_precision(prior.values(prior.sample(_TRIAL_DRAWS, stream(0, "precision"))[None])).dtype()

    def needed_precision(self, values: Values) -> Precision:
        """What the labels need, judged on the parameters `values (1, S, ...)`."""
        return Precision.SINGLE

    @abstractmethod
    def labels_of(self, values: Values) -> Tensor:
        """The labels `(B, S, K)` under the parameters `values (B, S, ...)`."""

    @abstractmethod
    def settle(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The best decision and its expected utility `(B,)`, from the labels' `mean` and `var (B, K)`."""

    def labels(self, points: Tensor) -> Tensor:
        """The labels `(B, S, K)` at `points (B, S, P)`."""
        return self.labels_of(self.model.prior.values(distinct(points))).expand(len(points), -1, -1)

    def true_labels(self, truth: Truth) -> Tensor:
        """The labels `(B, K)` at the truth."""
        return self.labels_of(self.true_values(truth))[:, 0]

    def believe(self, state: State, predictor: Any) -> Belief:
        """The predictor's draws, or its forecast. With no likelihood, harm and `Live` need its draws beside that."""
        if not getattr(predictor, "gives_forecast", False):
            return super().believe(state, predictor)
        belief = predictor(state, self.targets(state))
        if self.model.likelihood is not None:
            return belief
        return Forecast(**vars(predictor.draws(state)), label_mean=belief.mean, label_var=belief.var)

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The decision under a forecast, if there is one, and else under the draws."""
        if isinstance(belief, Forecast):
            return self.settle(belief.label_mean, belief.label_var)
        return self.choose(belief) if isinstance(belief, Draws) else self.settle(belief.mean, belief.var)

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """Of the true parameters under draws, and of the true labels under a forecast alone."""
        about = truth if isinstance(belief, Draws) else truth.but(values=self.true_labels(truth))
        return super().log_likelihood(belief, state, about)


def distinct(points: Tensor) -> Tensor:
    """`points (B, S, P)`, or the first of them `(1, S, P)` if all episodes share them, as they do a prior's atoms."""
    return points if points.stride(0) else points[:1]


def weights_in(dtype: torch.dtype, draws: Draws) -> Tensor:
    """The weights `(B, S)` in `dtype`. In float32 they sum to 1 + 1e-7, which would add 17 to a mean of 170 million."""
    if dtype == torch.float32:
        return draws.weights
    weights = draws.weights.to(dtype)
    return weights / weights.sum(1, keepdim=True)


class Information(ParameterUtility):
    """The classic objective: KL(posterior || prior), whose expected rise is the expected information gain.

    The posterior is prior x likelihood / evidence, so the log evidence stands for it as the decision. It earns
    ln(posterior / prior) at the true parameters, which is only as good as that estimate: publish bounds instead.
    """

    label = "information (nats)"

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """ln(posterior / prior) at each draw `(B, S)`, and its mean."""
        prior = self.model.prior  # a network's draws may stray outside it
        log_ratio = draws.log_posterior - prior.log_density(distinct(draws.points)).clamp_min(prior.floor)
        return log_ratio, (draws.weights * log_ratio).sum(1)

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The log evidence `(B,)` by importance sampling from the draws, and the information."""
        assert isinstance(belief, Draws)
        log_ratio, information = self.choose(belief)
        values = self.model.prior.values(distinct(belief.points))
        terms = belief.weights.log() + self._log_likelihood(values, state) - log_ratio
        return terms.logsumexp(1), information

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The log likelihood of the true parameters, less the log evidence."""
        return self._log_likelihood(self.true_values(truth), state)[:, 0] - decision

    def _log_likelihood(self, values: Values, state: State) -> Tensor:
        return self.model.log_likelihood_of(values, *state.exact_history(), state.history_mask)


@dataclass(frozen=True, eq=False)
class Estimate(Labelled):
    """Estimate `quantity(parameters)`, one number or several, and earn minus the mean squared error."""

    quantity: Callable[[Any], Tensor]
    label: str = "minus the mean squared error"
    picks: ClassVar[bool] = False

    def labels_of(self, values: Values) -> Tensor:
        """The quantities `(B, S, M)`."""
        shape = next(iter(values.values())).shape[:2]
        parameters = self.model.prior.in_form(values)
        return checked(self.quantity, self.dtype, shape, parameters, more_axes=True).reshape(*shape, -1)

    def needed_precision(self, values: Values) -> Precision:
        """By how the quantities differ between draws."""
        return precision_of(self.quantity, [self.model.prior.in_form(values)], differences_along(1))

    def settle(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean `(B, M)`, and minus the mean posterior variance."""
        return mean, -var.mean(1)

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """By the weighted moments of the quantities."""
        return self.settle(*moments(self.labels(draws.points), draws.weights))

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """Minus the mean squared error."""
        return -(decision - self.true_labels(truth)).square().mean(1)


@dataclass(frozen=True, eq=False)
class Choice(Labelled):
    """Choose one of `options (K, ...)`, and earn `payoff(decision, parameters)`."""

    payoff: Callable[[Tensor, Any], Tensor]
    options: Tensor
    picks: ClassVar[bool] = True

    @cached_property
    def decisions(self) -> Tensor:
        """The options as the payoff gets them."""
        return self.options.to(self.dtype) if self.options.is_floating_point() else self.options

    def needed_precision(self, values: Values) -> Precision:
        """By how the payoffs differ between decisions, and between draws."""
        options = self.options.reshape(len(self.options), -1)
        is_needed = options.is_floating_point() and needs_float64(options)
        return precision_of(
            self.payoff, self._arguments(self.options[None], values), differences_along(1, 2), is_needed
        )

    def labels_of(self, values: Values) -> Tensor:
        """Each decision's payoff, `(B, S, K)`."""
        return self._payoffs(self.decisions[None], values).mT

    def settle(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The decision `(B, ...)` with the largest expected payoff, and that payoff."""
        value, best = mean.max(1)
        return self.decisions.to(mean.device)[best], value

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """By the expected payoffs."""
        expected = self.expected_payoffs(draws)
        return self.settle(expected, expected)

    def expected_payoffs(self, draws: Draws) -> Tensor:
        """Each decision's weighted mean payoff `(B, K)`, summed in pieces that fit the cache."""
        points, weights, device = distinct(draws.points), weights_in(self.dtype, draws), draws.weights.device
        width = chunk_size(len(self.decisions), device)  # draws at once
        height = len(weights) if len(points) == 1 else chunk_size(len(self.decisions) * points.shape[1], device)
        expected = weights.new_zeros(len(weights), 1, len(self.decisions))
        for total, theirs, shares in zip(*(each.split(height) for each in (expected, points, weights)), strict=True):
            for some, share in zip(theirs.split(width, 1), shares.split(width, 1), strict=True):
                total += share[:, None] @ self.labels(some)
        return expected[:, 0]

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff under the true parameters."""
        return self._payoffs(decision[:, None], self.true_values(truth))[:, 0, 0]

    def _payoffs(self, options: Tensor, values: Values) -> Tensor:
        """`(B, K, S)` for `options (B or 1, K, ...)` and `values (B, S, ...)`."""
        first = next(iter(values.values()))
        shape = len(first), options.shape[1], first.shape[1]
        return checked(self.payoff, self.dtype, shape, *self._arguments(options.to(first.device), values))

    def _arguments(self, options: Tensor, values: Values) -> tuple[Tensor, Any]:
        return options[:, :, None], self.model.prior.in_form({name: value[:, None] for name, value in values.items()})
