"""From a rollout's rewards and values to what the heads should learn. Tensors are `(B, T, ...)`."""

import torch
from torch import Tensor

from bed_envs.core.state import Belief


def backed_up(reward: Tensor, later: Tensor, share: Tensor, discount: Tensor, trace: Tensor) -> tuple[Tensor, Tensor]:
    """The worth `(B, T, K)` of each tried design, and of each state `(B, T)`, their mean under `share`.

    A design earns its `reward`, and `discount` x the value `later` of the state that it led to. The first of each
    state was followed, and so also earns the share `trace (B, T)` of that value's error. With K = 1 this is GAE.
    """
    worth = reward + discount * later
    for step in reversed(range(worth.shape[1] - 1)):
        error = (share[:, step + 1] * worth[:, step + 1]).sum(1) - later[:, step, 0]
        worth[:, step, 0] += discount[:, step, 0] * trace[:, step] * error
    return worth, (share * worth).sum(2)


def standardised(lead: Tensor, share: Tensor, least: float) -> Tensor:
    """Advantages `(B, T, K)` with a mean of 0 and a size of about 1 at each step, since late ones are far smaller.

    Those far below `least` stay small, or a policy over a box would close in on differences that are worth nothing.
    """
    count = share.sum((0, 2), keepdim=True)
    if len(lead) > 1:
        lead = lead - (share * lead).sum((0, 2), keepdim=True) / count.clamp_min(1e-9)
    squares = (share * lead.square()).sum((0, 2), keepdim=True)
    overall = squares.sum() / count.sum().clamp_min(1e-9)
    return lead / (squares / count.clamp_min(1e-9) + 0.1 * overall + least**2).sqrt()


def blended(truth: Tensor, beliefs: Belief, weight: float) -> tuple[Tensor, Tensor]:
    """The mean and variance `(B, T, M)` of labels for `beliefs`, which end at `truth (B, M)`.

    A belief is the mean of the next one. So a step's label is the next label with `weight`, and else the next belief.
    """
    means, variances = [truth], [torch.zeros_like(truth)]
    for step in range(beliefs.mean.shape[1] - 1, 0, -1):
        mean, var = beliefs.mean[:, step], beliefs.var[:, step]
        between = weight * (1 - weight) * (means[-1] - mean).square()
        variances.append(var.to(truth.dtype).lerp(variances[-1], weight) + between)
        means.append(mean.lerp(means[-1], weight))
    return torch.stack(means[::-1], 1), torch.stack(variances[::-1], 1)
