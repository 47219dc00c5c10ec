"""Utilities of a mechanistic model's parameters, whose posterior is a set of weighted draws."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from bed_envs.core.draws import Draws, weighted_moments
from bed_envs.core.functions import Precision, checked_call, is_slow, required_precision, tolerance_along
from bed_envs.core.mechanistic.model import Model, chunk_size
from bed_envs.core.mechanistic.parts import NamedValues
from bed_envs.core.protocols import Predictor
from bed_envs.core.rounding import needs_float64
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream

_PRECISION_DRAWS = 64  # prior draws on which a user's function is compared in float32 and float64


@dataclass(frozen=True)
class DrawsWithLabels(Draws):
    """A network's posterior draws of the parameters, with its direct prediction of a utility's labels."""

    label_mean: Tensor  # (B, K)
    label_var: Tensor  # (B, K)


@dataclass(frozen=True, eq=False)
class ParameterUtility(Utility):
    """A utility of (decision, parameters). A subclass gives `choose` and `realised`."""

    model: Model

    @abstractmethod
    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The Bayes decision under the weighted `draws`, and its expected utility `(B,)`."""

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
        """The Bayes decision and its expected utility, under the draws that `believe` gave."""
        assert isinstance(belief, Draws)
        return self.choose(belief)

    def summary(self, state: State, belief: Belief, predictor: Predictor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance `(B, Q)` of the `quantities`."""
        assert isinstance(belief, Draws)
        size = chunk_size(belief.points.shape[1] * self.summary_size(state), belief.points.device)
        parts = [belief[start : start + size] for start in range(0, len(belief), size)]
        means, variances = zip(*(weighted_moments(self.quantities(p.points), p.weights) for p in parts), strict=True)
        return torch.cat(means), torch.cat(variances)

    def summary_size(self, state: State) -> int:
        """The number of `quantities`."""
        return self._n_quantities

    def quantities(self, points: Tensor) -> Tensor:
        """What the decision depends on at `points (B, S, P)`: the parameters in the user's units, `(B, S, Q)`."""
        prior = self.model.prior
        return prior.flatten(prior.values(points.flatten(0, 1))).unflatten(0, points.shape[:2])

    @cached_property
    def _n_quantities(self) -> int:
        return self.quantities(self.model.prior.sample(1, stream(0, "sizes"))[None]).shape[2]

    def true_values(self, truth: Truth) -> NamedValues:
        """The true parameters as one draw, `(B, 1, ...)`. A fixed truth may lie where no point does."""
        return self.model.true_values(truth.parameters[:, None])


class Labelled(ParameterUtility):
    """A utility whose Bayes decision needs only the posterior moments of K functions of the parameters, its labels.

    A predictor that `gives_forecast` returns a `Belief` about them, and needs no likelihood.
    """

    picks: ClassVar[bool]  # true if the labels are the decisions' payoffs, false if they are quantities to estimate

    @cached_property
    def dtype(self) -> torch.dtype:
        """The labels' type: float64 if float32 would blur their differences, as under a large common benefit."""
        prior = self.model.prior
        if self.model.fixed_precision:
            return self.model.fixed_precision.dtype()
        points = prior.sample(_PRECISION_DRAWS, stream(0, "precision"))
        return self.needed_precision(prior.values(points[None])).dtype()

    def needed_precision(self, values: NamedValues) -> Precision:
        """The floating-point precision that the labels need, judged on the parameters `values (1, S, ...)`."""
        return Precision.SINGLE

    @abstractmethod
    def labels_of(self, values: NamedValues) -> Tensor:
        """The labels `(B, S, K)` under the parameters `values (B, S, ...)`."""

    @abstractmethod
    def best_from_moments(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The best decision and its expected utility `(B,)`, from the labels' `mean` and `var (B, K)`."""

    def labels(self, points: Tensor) -> Tensor:
        """The labels `(B, S, K)` at `points (B, S, P)`."""
        return self.labels_of(self.model.prior.values(collapse_shared(points))).expand(len(points), -1, -1)

    def quantities(self, points: Tensor) -> Tensor:
        """The labels, since the decision depends on nothing else."""
        return self.labels(points)

    def summary(self, state: State, belief: Belief, predictor: Predictor) -> tuple[Tensor, Tensor]:
        """The labels' posterior mean and variance `(B, K)`: as predicted if they are, else from the draws."""
        if isinstance(belief, DrawsWithLabels):
            return belief.label_mean, belief.label_var
        return super().summary(state, belief, predictor) if isinstance(belief, Draws) else (belief.mean, belief.var)

    def true_labels(self, truth: Truth) -> Tensor:
        """The labels `(B, K)` at the truth."""
        return self.labels_of(self.true_values(truth))[:, 0]

    def believe(self, state: State, predictor: Any) -> Belief:
        """The predictor's draws of the parameters or, if it predicts the labels directly, that prediction.

        A model with no likelihood gets both, since expected harm and `Live` need draws.
        """
        if not getattr(predictor, "gives_forecast", False):
            return super().believe(state, predictor)
        belief = predictor(state, self.targets(state))
        if self.model.likelihood is not None:
            return belief
        return DrawsWithLabels(**vars(predictor.draws(state)), label_mean=belief.mean, label_var=belief.var)

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The Bayes decision and its expected utility: from predicted labels if there are any, else from the draws."""
        if isinstance(belief, DrawsWithLabels):
            return self.best_from_moments(belief.label_mean, belief.label_var)
        return self.choose(belief) if isinstance(belief, Draws) else self.best_from_moments(belief.mean, belief.var)

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """The belief's log density `(B,)` at the true parameters or, if it has no draws, at the true labels."""
        target = truth if isinstance(belief, Draws) else truth.but(values=self.true_labels(truth))
        return super().log_likelihood(belief, state, target)


def collapse_shared(points: Tensor) -> Tensor:
    """`points (B, S, P)`, cut to `(1, S, P)` if they are one set that is broadcast over the batch."""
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
        """ln(posterior / prior) at each draw `(B, S)`, and its posterior mean `(B,)`, the KL divergence."""
        prior = self.model.prior  # a network's draws may stray outside it
        log_ratio = draws.log_posterior - prior.log_density(collapse_shared(draws.points)).clamp_min(
            prior.log_density_floor
        )
        return log_ratio, (draws.weights * log_ratio).sum(1)

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The log evidence `(B,)` by importance sampling from the draws, and the information."""
        assert isinstance(belief, Draws)
        log_ratio, information = self.choose(belief)
        values = self.model.prior.values(collapse_shared(belief.points))
        terms = belief.weights.log() + self._log_likelihood(values, state) - log_ratio
        return terms.logsumexp(1), information

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The log likelihood of the true parameters, less the log evidence."""
        return self._log_likelihood(self.true_values(truth), state)[:, 0] - decision

    def _log_likelihood(self, values: NamedValues, state: State) -> Tensor:
        return self.model.log_likelihood_of(values, *state.exact_history(), state.history_mask)


@dataclass(frozen=True, eq=False)
class Estimate(Labelled):
    """Estimate `quantity(parameters)`, one number or several, and earn minus the mean squared error."""

    quantity: Callable[[Any], Tensor]
    label: str = "minus the mean squared error"
    picks: ClassVar[bool] = False

    @property
    def is_slow(self) -> bool:
        """Whether the quantities take Python's time for each draw."""
        return is_slow(self.quantity)

    def labels_of(self, values: NamedValues) -> Tensor:
        """The quantities `(B, S, M)`."""
        shape = next(iter(values.values())).shape[:2]
        parameters = self.model.prior.as_argument(values)
        return checked_call(self.quantity, self.dtype, shape, parameters, more_axes=True).reshape(*shape, -1)

    def needed_precision(self, values: NamedValues) -> Precision:
        """The precision that resolves the quantities' differences between draws."""
        return required_precision(self.quantity, [self.model.prior.as_argument(values)], tolerance_along(1))

    def best_from_moments(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean `(B, M)`, and minus the mean posterior variance."""
        return mean, -var.mean(1)

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The posterior mean of the quantities under the weighted `draws`, and minus their mean variance."""
        return self.best_from_moments(*weighted_moments(self.labels(draws.points), draws.weights))

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """Minus the mean squared error of the estimate, `(B,)`."""
        return -(decision - self.true_labels(truth)).square().mean(1)


@dataclass(frozen=True, eq=False)
class Choice(Labelled):
    """Choose one of `options (K, ...)`, and earn `payoff(decision, parameters)`."""

    payoff: Callable[[Tensor, Any], Tensor]
    options: Tensor
    picks: ClassVar[bool] = True

    @property
    def is_slow(self) -> bool:
        """Whether the payoffs take Python's time for each draw."""
        return is_slow(self.payoff)

    @cached_property
    def decisions(self) -> Tensor:
        """The options, in the floating type that `payoff` is called with."""
        return self.options.to(self.dtype) if self.options.is_floating_point() else self.options

    def needed_precision(self, values: NamedValues) -> Precision:
        """The precision that resolves the payoffs' differences between decisions and between draws."""
        options = self.options.reshape(len(self.options), -1)
        is_needed = options.is_floating_point() and needs_float64(options)
        arguments = self._arguments(self.options[None], values)
        return required_precision(self.payoff, arguments, tolerance_along(1, 2), is_needed)

    def labels_of(self, values: NamedValues) -> Tensor:
        """Each decision's payoff, `(B, S, K)`."""
        return self._payoffs(self.decisions[None], values).mT

    def best_from_moments(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The decision `(B, ...)` with the largest expected payoff, and that payoff."""
        value, best = mean.max(1)
        return self.decisions.to(mean.device)[best], value

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """The option with the largest expected payoff under the weighted `draws`, and that payoff `(B,)`."""
        expected = self.expected_payoffs(draws)
        return self.best_from_moments(expected, expected)

    def expected_payoffs(self, draws: Draws) -> Tensor:
        """Each decision's posterior mean payoff `(B, K)`, summed in chunks that fit the processor's cache."""
        points, weights = collapse_shared(draws.points), weights_in(self.dtype, draws)
        n_options, device = len(self.decisions), weights.device
        draws_at_once = chunk_size(n_options, device)
        is_shared = len(points) == 1
        problems_at_once = len(weights) if is_shared else chunk_size(n_options * points.shape[1], device)
        expected = weights.new_zeros(len(weights), 1, n_options)
        by_problem = (each.split(problems_at_once) for each in (expected, points, weights))
        for total, their_points, their_weights in zip(*by_problem, strict=True):
            by_draw = (each.split(draws_at_once, 1) for each in (their_points, their_weights))
            for some_points, some_weights in zip(*by_draw, strict=True):
                total += some_weights[:, None] @ self.labels(some_points)
        return expected[:, 0]

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff under the true parameters."""
        return self._payoffs(decision[:, None], self.true_values(truth))[:, 0, 0]

    def _payoffs(self, options: Tensor, values: NamedValues) -> Tensor:
        """The payoffs `(B, K, S)` of `options (B or 1, K, ...)` under the parameters `values (B, S, ...)`."""
        first = next(iter(values.values()))
        shape = len(first), options.shape[1], first.shape[1]
        return checked_call(self.payoff, self.dtype, shape, *self._arguments(options.to(first.device), values))

    def _arguments(self, options: Tensor, values: NamedValues) -> tuple[Tensor, Any]:
        """The two arguments of `payoff`, shaped to broadcast to `(B, K, S)`."""
        return options[:, :, None], self.model.prior.as_argument(
            {name: value[:, None] for name, value in values.items()}
        )
