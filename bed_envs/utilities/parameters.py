"""Decisions about a mechanistic model's parameters, under a belief that is a set of weighted draws."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from bed_envs.core.model import Draws, Model, checked, chunk_size, moments
from bed_envs.core.parts import Values
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility
from bed_envs.support.errors import BedError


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
        return self.model.prior.unflatten(truth.parameters[:, None])


class Labelled(ParameterUtility):
    """A utility whose decision rests on the means of K functions of the parameters, its labels.

    A predictor that `gives_forecast` returns a `Belief` about them, and needs no likelihood.
    """

    picks: ClassVar[bool]  # the labels are the payoffs of the decisions, and else quantities to estimate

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
        return self.model.log_likelihood_of(values, state.history_x, state.history_y, state.history_mask)


@dataclass(frozen=True, eq=False)
class Estimate(Labelled):
    """Estimate `quantity(parameters)`, one number or several, and earn minus the mean squared error."""

    quantity: Callable[[Any], Tensor]
    label: str = "minus the mean squared error"
    picks: ClassVar[bool] = False

    def labels_of(self, values: Values) -> Tensor:
        """The quantities `(B, S, M)`."""
        shape = next(iter(values.values())).shape[:2]
        return checked(self.quantity, shape, self.model.prior.in_form(values), more_axes=True).reshape(*shape, -1)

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
    """Choose one of `decisions (K, ...)`, and earn `payoff(decision, parameters)`."""

    payoff: Callable[[Tensor, Any], Tensor]
    decisions: Tensor
    picks: ClassVar[bool] = True

    def labels_of(self, values: Values) -> Tensor:
        """Each decision's payoff, `(B, S, K)`."""
        return self._payoffs(self.decisions[None], values).mT

    def settle(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The decision `(B, ...)` with the largest expected payoff, and that payoff."""
        value, best = mean.max(1)
        return self.decisions.to(mean.device)[best], value

    def choose(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """By the weighted mean payoffs, which are summed in pieces that fit the cache."""
        points, weights, device = distinct(draws.points), draws.weights, draws.weights.device
        width = chunk_size(len(self.decisions), device)  # draws at once
        height = len(weights) if len(points) == 1 else chunk_size(len(self.decisions) * points.shape[1], device)
        expected = weights.new_zeros(len(weights), 1, len(self.decisions))
        for total, theirs, shares in zip(*(each.split(height) for each in (expected, points, weights)), strict=True):
            for some, share in zip(theirs.split(width, 1), shares.split(width, 1), strict=True):
                total += share[:, None] @ self.labels(some)
        return self.settle(expected[:, 0], expected[:, 0])

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The payoff under the true parameters."""
        return self._payoffs(decision[:, None], self.true_values(truth))[:, 0, 0]

    def _payoffs(self, options: Tensor, values: Values) -> Tensor:
        """`(B, K, S)` for `options (B or 1, K, ...)` and `values (B, S, ...)`."""
        first = next(iter(values.values()))
        parameters = self.model.prior.in_form({name: value[:, None] for name, value in values.items()})
        shape = len(first), options.shape[1], first.shape[1]
        return checked(self.payoff, shape, options.to(first.device)[:, :, None], parameters)
