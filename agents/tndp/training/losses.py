"""TNDP's losses, as plain functions of the network's outputs and a rollout's labels."""

import torch
from torch import Tensor

from bed_agents.tndp.model.network import Outputs
from bed_agents.tndp.options import Settings
from bed_agents.tndp.training.rollout import Labels


def clipped_objective(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's pessimistic estimate of the gain, for each action."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_range, 1 + clip_range) * advantage)


def losses(outputs: Outputs, labels: Labels, settings: Settings, progress: float) -> dict[str, Tensor]:
    """Each loss, summed over the states. `loss` is their weighted total."""
    log_policy = outputs.actions(labels.available, settings.stop_penalty(progress)).log_softmax(1)
    log_prob = log_policy.gather(1, labels.action[:, None])[:, 0]
    if settings.algo == "ppo":
        log_ratio = (log_prob - labels.log_prob) * labels.acted
        objective = clipped_objective(log_ratio, labels.advantage, settings.clip_range)
    else:
        objective = log_prob * labels.advantage  # Eq. 10
    log_likelihood = outputs.belief().log_density(labels.values) - labels.scatter / (2 * outputs.var)
    parts = {
        "nll": -(log_likelihood * labels.weight).sum(),  # Eq. 7
        "policy_loss": -(objective * labels.acted).sum(),
        "value_loss": ((outputs.value - labels.value_target).square() * labels.acted).sum(),
        "entropy": -((log_policy.exp() * log_policy).sum(1) * labels.acted).sum(),
        "hindsight_loss": -(labels.gain * log_policy[:, : labels.gain.shape[1]]).sum(),
    }
    exploration = settings.ent_coef * (1 - progress) * parts["entropy"]
    parts["loss"] = (
        parts["nll"]
        + settings.policy_coef * (parts["policy_loss"] - exploration)
        + settings.vf_coef * parts["value_loss"]
        + settings.hindsight_coef * parts["hindsight_loss"]
    )
    return parts
