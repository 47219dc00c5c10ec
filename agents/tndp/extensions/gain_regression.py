"""A myopic policy that is learned by regression (`algo="greedy"`): it predicts each design's gain, and takes the best.

With many quantities to estimate, one result changes the stated loss by less than the network's own errors do, and a
policy gradient drowns. The squared move of the estimates has the same mean, since an estimate doesn't move on average,
and it is never negative. So its log can be learned, from every step that was played.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from bed_agents.tndp.encoders.sites import SiteEncoder
from bed_agents.tndp.heads.base import Labels
from bed_agents.tndp.heads.rows import Softmax
from bed_agents.tndp.network import Outputs
from bed_agents.tndp.train import Trainer
from bed_agents.tndp.training.records import Choice, Credit, Feedback, Situation, Step
from bed_envs.core.state import Problem
from bed_envs.support.seeding import uniform

_LARGEST_RATIO = 20.0  # of a gain to its prediction, beyond which it counts no more
_LEAST_LOG_GAIN = -80.0  # its exponential is above 0 in float32, so a gain of 0 has a ratio
_SHARPEST_FROM = 0.25  # the share of training from which some episodes follow the policy as it is


@dataclass(frozen=True)
class GainCredit(Credit):
    """A state's credit, with what its design gave."""

    gain: Tensor  # (B, K), the squared move of the estimates, for each unit of the design's cost
    result: Tensor  # (B, K), from 0 to 1


class GainRegression(Trainer):
    """A trainer for a policy of `ExpectedGains`. Each episode follows it more or less sharply, down to not at all."""

    def start_batch(self) -> Problem:
        """Draw the problems, and how sharply each episode follows the policy."""
        self._sharpness = uniform(self.rng, self.settings.batch_size, 1) * min(self.progress / _SHARPEST_FROM, 1)
        self._gains: list[Tensor] = []
        self._results: list[Tensor] = []
        return super().start_batch()

    def sample(self, now: Situation, count: int) -> Choice:
        """Draw `count` rows from the flattened policy. Those that are open weigh alike."""
        available = now.inputs.available
        rows = Softmax.over(self._sharpness * now.outputs.policy.logits, available).sample(self.rng, count)
        return Choice(rows, available.gather(1, rows) / rows.shape[1])

    def run(self, now: Situation, actions: Tensor) -> tuple[Situation, Feedback]:
        """Run the designs, and note their gains and results."""
        later, feedback = super().run(now, actions)
        move = later.outputs.prediction.mean - now.outputs.prediction.mean
        gain = (move.square().mean(1, keepdim=True) / self.reward_unit).float() / feedback.duration
        self._gains.append(gain.view(self.settings.batch_size, -1))
        encoder = self.network.encoder
        assert isinstance(encoder, SiteEncoder)
        self._results.append(encoder.newest_share(later.state).view(self.settings.batch_size, -1))
        return later, feedback

    def credit(self, steps: Step, is_live: Tensor) -> GainCredit:
        """The value's credit, and each step's gain and result. The last state has neither."""
        gain, result = (pad(torch.stack(each, 1), (0, 0, 0, 1)) for each in (self._gains, self._results))
        return GainCredit(**vars(super().credit(steps, is_live)), gain=gain, result=result)

    def policy_objective(self, log_prob: Tensor, credit: Credit) -> Tensor:
        """Nothing: the policy learns from the losses below."""
        return torch.zeros_like(log_prob)

    def losses(self, outputs: Outputs, labels: Labels, credit: Credit) -> dict[str, Tensor]:
        """The other losses, plus those of the gain and the result. Each is least where it predicts their mean."""
        assert isinstance(credit, GainCredit)
        losses, policy = super().losses(outputs, labels, credit), outputs.policy
        log_gain, result_logit = (each.gather(1, credit.designs) for each in (policy.log_gain, policy.result_logit))
        ratio = (credit.gain / log_gain.detach().clamp_min(_LEAST_LOG_GAIN).exp()).clamp_max(_LARGEST_RATIO)
        gain_loss = log_gain * (1 - ratio)  # it has the gradient of a gamma regression's
        result_loss = binary_cross_entropy_with_logits(result_logit, credit.result, reduction="none")
        loss = ((gain_loss + result_loss) * credit.weight).sum()
        return losses | {"policy_loss": loss, "loss": losses["loss"] + self.settings.policy_coef * loss}
