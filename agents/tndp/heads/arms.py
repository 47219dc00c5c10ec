"""The heads for choosing among treatments at a point x*. They read the arms' vectors of a `ComparingArms`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bed_agents.tndp.encoders.arms import ArmInputs
from bed_agents.tndp.encoders.attention import HIDDEN
from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, mlp, no_targets
from bed_agents.tndp.heads.base import Labels, PolicyHead, PredictionHead, gaussian_nll
from bed_agents.tndp.heads.rows import Softmax
from bed_agents.tndp.settings import Sizes
from bed_envs.core.gain import decision_utility_gain
from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.task import Task
from bed_envs.core.utility import Utility
from bed_envs.utilities.best_arm import probability_best

_LOG_SHARPNESS = 3.0  # at first a row's logit falls by e^3 for each typical distance


@dataclass(frozen=True)
class ArmBelief(Belief):
    """A belief about each arm's outcome at x*, with the chance `(B, K)` that it is the best."""

    chance_best: Tensor


class ArmOutcomeHead(PredictionHead):
    """A Gaussian for each arm's noise-free outcome at x*, as in the paper (Eq. 7)."""

    kind = "treatments"

    def __init__(self, encoder: Encoder, sizes: Sizes) -> None:
        super().__init__(encoder, sizes)
        self.linear = torch.nn.Linear(encoder.query_width, 2)
        torch.nn.init.zeros_(self.linear.weight)  # so that it starts with no preference among the arms

    def forward(self, encoding: Encoding, inputs: Inputs) -> ArmBelief:
        """The belief `(B, K)`."""
        shift, log_sd = self.linear(encoding.queries).unbind(-1)
        mean = inputs.outcome_centre + inputs.outcome_scale * shift
        var = (inputs.outcome_scale * log_sd.clamp(-7, 3).exp()).square()
        return ArmBelief(mean, var, torch.zeros_like(var), probability_best(mean.detach(), var.detach()))

    def labels(self, task: Task, state: State, truth: Truth, inputs: Inputs) -> Labels:
        """The arms' true outcomes."""
        return Labels.of(truth.values, truth)

    def losses(self, prediction: Belief, labels: Labels) -> dict[str, Tensor]:
        """Eq. 7, as a mean over the arms."""
        nll = gaussian_nll(prediction, labels).sum(1)
        return {"nll": nll, "loss": nll}

    def decide(self, utility: Utility, state: State, belief: Any) -> tuple[Tensor, Tensor]:
        """The arm most likely to be best, and that chance."""
        chance, arm = belief.chance_best.max(1)
        return arm, chance

    def estimate_gain(self, before: ArmBelief, after: ArmBelief) -> Tensor:
        """The DUG against the old best arm's *new* chance, `(B,)`.

        A chance doesn't move on average, so this has the DUG's mean. It is 0 unless the decision changes, so it
        has far less noise once one arm leads.
        """
        old_best = before.chance_best.argmax(1, keepdim=True)
        return decision_utility_gain(after.chance_best.gather(1, old_best)[:, 0], after.chance_best.amax(1))

    def answer(
        self, predict: Callable[[Inputs], Any], encoder: Encoder, state: State, targets: Tensor | None
    ) -> Belief:
        """The belief about any `targets (B, M, D)`: each in turn is taken as x*, and its own arm is read."""
        if targets is None:
            return predict(encoder.read(state, no_targets(state)))
        covariates, arm = targets.split([state.context.shape[1], encoder.layout.n_arms], 2)
        no_pool = state.but(
            candidates=no_targets(state), action_mask=state.action_mask[:, :0], costs=state.costs[:, :0]
        )
        copies = no_pool.map(lambda part: part.repeat_interleave(targets.shape[1], 0))
        belief = predict(encoder.read(copies.but(context=covariates.flatten(0, 1)), no_targets(copies)))
        return Belief(*((part.view_as(arm) * arm).sum(2) for part in (belief.mean, belief.var, belief.noise)))

    @classmethod
    def n_features(cls, sizes: Sizes) -> int:
        """Four for each arm."""
        return 4

    def features(self, prediction: ArmBelief, inputs: Inputs) -> Tensor:
        """Each arm's log deviation, its mean's lag behind the best, its chance and that chance's lag: `(B, 4 K)`."""
        unit = inputs.outcome_scale.amax(1, keepdim=True)
        mean, sd = prediction.mean.detach() / unit, prediction.var.detach().sqrt() / unit
        chance = 3 * prediction.chance_best
        lag, chance_lag = mean.amax(1, keepdim=True) - mean, chance.amax(1, keepdim=True) - chance
        return torch.stack([2 * sd.log(), (2 * lag).asinh(), chance, chance_lag], 2).flatten(1)

    def start_at_zero(self) -> None:
        """Make the untrained head predict `Inputs.outcome_centre` and `Inputs.outcome_scale`."""
        torch.nn.init.zeros_(self.linear.bias)

    @property
    def utility_unit(self) -> float:
        """A large gain in the chance of being right."""
        return 0.25


@dataclass(frozen=True)
class ArmSoftmax(Softmax):
    """A softmax over rows, which explores by its entropy over the arms alone."""

    arm_logits: Tensor  # (B, K)

    def entropy(self) -> Tensor:
        """The entropy `(B,)` of the arms' own logits."""
        return Softmax(self.arm_logits).entropy()


class ArmPolicyHead(PolicyHead):
    """A row's logit is its arm's, less a learned multiple of how much further it is than the arm's nearest (Eq. 8)."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.mlp = mlp(encoder.query_width + encoder.summary_width, encoder.query_width, 2, kind=torch.nn.SiLU)

    def forward(self, encoding: Encoding, inputs: Inputs) -> ArmSoftmax:
        """The policy over the pool."""
        assert isinstance(inputs, ArmInputs)
        others = encoding.summary[:, None].expand(-1, encoding.queries.shape[1], -1)
        arm_logits, log_sharpness = self.mlp(torch.cat([encoding.queries, others], 2)).unbind(2)
        sharpness = (_LOG_SHARPNESS + log_sharpness).clamp_max(6).exp()
        distance, arm = inputs.queries[..., :1], inputs.queries[..., 1:]
        of_arms = torch.cat([arm_logits + sharpness * inputs.nearest_open, -sharpness], 1)
        logits = of_arms.unflatten(0, (len(arm), -1)) @ torch.cat([arm, arm * distance], 2).mT
        return ArmSoftmax(logits.flatten(0, 1).masked_fill(~inputs.available, HIDDEN), arm_logits)
