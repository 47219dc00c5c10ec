"""TNDP's losses, as plain functions of the network's outputs and a rollout's labels."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus

from bed_agents.tndp.model.network import Network, Outputs
from bed_agents.tndp.training.labels import Labels

# The weight of the parameters' likelihood, where the decision rests on them and where it doesn't.
_DECIDING_MIXTURE, _SIDE_MIXTURE = 0.3, 0.02
_LARGE_MISS = 4.0  # of a value, beyond which its loss grows only linearly


def clipped_objective(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's pessimistic estimate of the gain, for each action."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


def losses(network: Network, outputs: Outputs, labels: Labels, progress: float) -> dict[str, Tensor]:
    """Each loss, summed over the states. `loss` is their weighted total."""
    settings, belief, acted = network.settings, outputs.belief, labels.share.sum(1)
    log_prob = outputs.policy.log_prob(labels.tried).where(labels.share > 0, 0.0)
    log_ratio = (log_prob - labels.log_prob) * (labels.share > 0)
    if settings.taught(progress):
        objective = log_prob
    elif settings.algo == "ppo":
        objective = clipped_objective(log_ratio.clamp_max(5), labels.advantage, settings.clip_range)
    else:  # the gradient of Eq. 10, except for designs that earlier minibatches have left far behind
        objective = log_ratio.clamp(-1, 1) * labels.advantage
    if labels.tried.dim() == 3 and not settings.taught(progress):  # a narrow density drifts, unless it is held
        objective = objective + log_prob
    each = (labels.scatter / (2 * belief.var) - belief.log_density(labels.values)) * labels.weight  # Eq. 7
    miss = (outputs.value - outputs.at_stake - labels.value_target) / outputs.error
    parts = {
        "nll": each.sum(),
        "policy_loss": -(objective * labels.share).sum(),
        "value_loss": (2 * huber_loss(miss, 0 * miss, "none", _LARGE_MISS) * acted).sum(),
        "entropy": (outputs.policy.entropy() * acted).sum(),
    }
    total = parts["nll"]
    if network.labels is not None:  # weighted by the deviation, a sure label can't drown the others (Seitzer et al.)
        total = (each * (belief.var.detach() / network.labels.spread.square().mean()).sqrt()).sum()
    if network.prior is not None:
        log_density = network.log_posterior(network.posterior(outputs.summary), labels.parameters)
        nll = -(log_density.mean(1) * labels.live).sum()
        deciding = settings.head == "parameters"
        parts["nll" if deciding else "parameter_nll"] = nll
        total = total + (_DECIDING_MIXTURE if deciding else _SIDE_MIXTURE) * nll
    if settings.hindsight_coef:
        rows = torch.arange(labels.hindsight.shape[1], device=acted.device).expand_as(labels.hindsight)
        parts["hindsight_loss"] = -(labels.hindsight * outputs.policy.log_prob(rows) * labels.live[:, None]).sum()
        total = total + settings.hindsight_coef * parts["hindsight_loss"]
    if network.stop_head is not None:  # a stop logit follows the sign of the value
        total = total + (softplus(outputs.stop * outputs.value.detach().sign()) * acted).sum()
    exploration = settings.ent_coef * (1 - progress) ** 2 * parts["entropy"]
    total = total + settings.policy_coef * (parts["policy_loss"] - exploration) + settings.vf_coef * parts["value_loss"]
    return parts | {"loss": total}
