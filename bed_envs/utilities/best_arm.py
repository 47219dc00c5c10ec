"""The decision is the treatment most likely to be best."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility, with_each_arm


def normal_cdf(z: Tensor) -> Tensor:
    """The standard normal distribution function, accurate in the lower tail."""
    return 0.5 * torch.erfc(z * -math.sqrt(0.5))


@cache
def _quadrature(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    node = math.sqrt(0.6) / 2
    rule = [-5.0, -2.5, -0.8, 0.8, 2.5, 5.0], [0.5 - node, 0.5, 0.5 + node], [5 / 18, 8 / 18, 5 / 18]
    breaks, nodes, weights = (torch.tensor(part, device=device) for part in rule)
    return breaks, nodes, weights


def probability_best(mean: Tensor, var: Tensor) -> Tensor:
    """P(arm k is the largest) `(..., K)` for independent Gaussians: the integral of pdf_k times the others' cdfs.

    Gauss-Legendre runs between breakpoints taken from every arm, so a narrow arm is resolved as well as a wide one.
    """
    arms = mean.shape[-1]
    step = max((1 << 18 if mean.is_cpu else 1 << 26) // (18 * arms**2), 1)  # there are about 18 K nodes for each arm
    parts = zip(mean.reshape(-1, arms).split(step), var.reshape(-1, arms).split(step), strict=True)
    return torch.cat([_probability_best(*part) for part in parts]).view_as(mean)


def _probability_best(mean: Tensor, var: Tensor) -> Tensor:
    breaks, nodes, weights = _quadrature(mean.device)
    sd = var.clamp_min(1e-30).sqrt()
    unit = sd.amax(-1, keepdim=True)
    mean = ((mean - mean.amax(-1, keepdim=True)) / unit).clamp_min(-50)[..., None]
    sd = (sd / unit).clamp_min(1e-4)[..., None]
    edges = (mean + sd * breaks).flatten(-2).sort(-1).values
    width = edges.diff(dim=-1)[..., None]
    z = (((edges[..., :-1, None] + width * nodes).flatten(-2)[..., None, :] - mean) / sd).clamp(-8, 8)
    cdf = normal_cdf(z)
    joint = cdf.prod(-2, keepdim=True) * (width * weights).flatten(-2)[..., None, :]
    mass = ((-0.5 * z.square()).exp() / cdf * joint).sum(-1) / sd[..., 0]
    return mass / mass.sum(-1, keepdim=True)


@dataclass(frozen=True)
class BestArm(Utility):
    """Name the treatment with the largest noise-free outcome at x*. It earns 1 if right."""

    n_arms: int
    is_binary = True
    label = "share of correct decisions"

    def targets(self, state: State) -> Tensor:
        """x* under each treatment, `(B, K, D)`."""
        return with_each_arm(state.context, self.n_arms)

    def chances(self, belief: Belief) -> Tensor:
        """Each treatment's probability of being best, `(B, K)`."""
        return probability_best(belief.mean, belief.var)

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The arm most likely to be best `(B,)`, and that probability."""
        value, arm = self.chances(belief).max(-1)
        return arm, value

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """1 if no arm is better."""
        return (truth.values.gather(1, decision[:, None])[:, 0] == truth.values.amax(1)).float()
