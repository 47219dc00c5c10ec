"""Prediction heads for a decision that rests on a few numbers: the options' payoffs, or quantities to estimate."""

from typing import Any

import torch
from torch import Tensor, nn

from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs
from bed_agents.tndp.encoders.scales import PreciseScales
from bed_agents.tndp.heads.base import Labels, PredictionHead, gaussian_nll
from bed_agents.tndp.settings import Sizes
from bed_envs.core.gain import decision_utility_gain
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.task import Task
from bed_envs.utilities.parameters import Labelled

_WILD = 9.0  # times the prior's variance, above which a belief is taken for a failure of the network


class QuantityHead(PredictionHead):
    """A Gaussian for each of the M numbers that the utility names as its `true_labels`."""

    def __init__(self, encoder: Encoder, sizes: Sizes) -> None:
        super().__init__(encoder, sizes)
        self.linear = nn.Linear(encoder.summary_width, 2 * sizes.labels)
        self.units = PreciseScales(sizes.labels)

    @property
    def prior_variance(self) -> Tensor:
        """The numbers' mean variance before any result."""
        return self.units.spread.square().mean()

    def forward(self, encoding: Encoding, inputs: Inputs) -> Belief:
        """The belief `(B, M)` about the numbers."""
        shift, log_variance = self.linear(encoding.summary).chunk(2, 1)
        scale = self.prior_variance.sqrt()
        sd = scale * (0.5 * log_variance).clamp(-8, 3).exp()
        return Belief(self.units.centre + scale * shift, sd.square(), torch.zeros_like(sd))

    def losses(self, prediction: Belief, labels: Labels) -> dict[str, Tensor]:
        """Eq. 7, with each term weighed by its deviation, so that a sure one can't drown the others (beta-NLL).

        That is the loss of Seitzer et al. (2022), "On the pitfalls of heteroscedastic uncertainty estimation".
        """
        nll = gaussian_nll(prediction, labels)
        relative_sd = (prediction.var.detach() / self.prior_variance).sqrt()
        return {"nll": nll.sum(1), "loss": (nll * relative_sd).sum(1)}

    def labels(self, task: Task, state: State, truth: Truth, inputs: Inputs) -> Labels:
        """The numbers' true values."""
        return Labels.of(_true_values(task.utility, truth), truth)

    def smooth_labels(self, labels: Labels, predictions: list[Belief], weight: float) -> Labels:
        """Labels that lean on the episode's later predictions, as in TD(lambda)."""
        values, variance = lambda_labels(labels.values[:, 0], predictions, weight, _WILD * self.prior_variance)
        return labels.but(values=values, variance=variance)

    def measure(self, task: Task, truth: Truth) -> None:
        """Take the numbers' prior means and deviations."""
        self.units.measure(_true_values(task.utility, truth))

    @classmethod
    def n_features(cls, sizes: Sizes) -> int:
        """Two for each number."""
        return 2 * sizes.labels


class PayoffHead(QuantityHead):
    """Predicts the payoff of each option, of which the decision picks the best."""

    kind = "payoffs"

    @property
    def utility_unit(self) -> Tensor:
        """A payoff's prior deviation."""
        return self.prior_variance.sqrt()

    def features(self, prediction: Belief, inputs: Inputs) -> Tensor:
        """How far each option is behind the best, and how near it is: `(B, 2 M)`."""
        payoffs = prediction.mean.detach()
        behind = (payoffs.amax(1, keepdim=True) - payoffs).float() / self.utility_unit
        return torch.cat([behind, (-4 * behind).clamp_min(-30).exp()], 1)

    def estimate_gain(self, before: Belief, after: Belief) -> Tensor:
        """The DUG against the old best option's *new* expected payoff, `(B,)`.

        An expected payoff doesn't move on average, so this has the DUG's mean. It is 0 unless the decision changes.
        """
        old_best = before.mean.argmax(1, keepdim=True)
        return decision_utility_gain(after.mean.gather(1, old_best)[:, 0], after.mean.amax(1))


class EstimateHead(QuantityHead):
    """Predicts quantities that the decision estimates under a squared loss."""

    kind = "estimates"

    @property
    def utility_unit(self) -> Tensor:
        """The loss before any result."""
        return self.prior_variance

    def features(self, prediction: Belief, inputs: Inputs) -> Tensor:
        """Each estimate, standardised, and the log of its deviation: `(B, 2 M)`."""
        log_sd = (prediction.var.detach() / self.utility_unit).log() / 2
        return torch.cat([self.units(prediction.mean.detach()), log_sd], 1)

    def expected_loss(self, prediction: Belief) -> Tensor:
        """The expected loss `(B,)` of deciding now, as a share of that before any result."""
        return prediction.var.detach().mean(1) / self.utility_unit


def lambda_labels(truth: Tensor, beliefs: list[Belief], weight: float, widest: Tensor | float) -> tuple[Tensor, Tensor]:
    """The mean and variance `(B, T, M)` of labels for an episode's T `beliefs`, whose true values are `truth (B, M)`.

    A belief is the mean of the next one. So a step's label is a mixture: the next step's label with chance `weight`,
    and otherwise the next step's belief. With a weight of 1, every label is the truth.

    A belief whose mean variance is above `widest` is passed over. Otherwise it would widen the earlier steps' labels,
    and so their beliefs, until a few odd episodes had spoiled the whole network.
    """
    means, variances = [truth], [torch.zeros_like(truth)]
    for belief in reversed(beliefs[1:]):
        mean, variance = belief.mean, belief.var
        between = weight * (1 - weight) * (means[-1] - mean).square()
        mixed_variance = variance.to(truth.dtype).lerp(variances[-1], weight) + between
        is_sound = variance.mean(1, keepdim=True) <= widest
        variances.append(mixed_variance.where(is_sound, variances[-1]))
        means.append(mean.lerp(means[-1], weight).where(is_sound, means[-1]))
    return torch.stack(means[::-1], 1), torch.stack(variances[::-1], 1)


def _true_values(utility: Any, truth: Truth) -> Tensor:
    """`(B, M)` in float32, unless a model's utility has found that they need float64."""
    return utility.true_labels(truth).to(utility.dtype if isinstance(utility, Labelled) else torch.float32)
