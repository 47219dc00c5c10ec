"""The myopic rules in a box: a sweep of raw points, then gradient ascent from the best of them."""

from collections.abc import Callable

import torch
from torch import Tensor

from bed_agents.acquisition.ascent import ascend
from bed_agents.baselines.gp import EI, PI, UCB, Pointwise, Uncertainty
from bed_agents.core.needs import BOX, HAS_GP, Need
from bed_envs.core.state import State, take
from bed_envs.support.seeding import sobol

RAW_POINTS, STARTS, STEPS = 512, 4, 25


def raw_points(state: State) -> Tensor:
    """Points `(B, P, D)` to start from: a Sobol set that changes each step, and a cloud around the best results."""
    size, count, dim = state.history_x.shape
    points = (2 * sobol(RAW_POINTS, dim, seed=count) - 1).to(state.context.device)
    if not count:
        return points.expand(size, -1, -1)
    best = take(
        state.history_x, state.history_y.masked_fill(~state.history_mask, -torch.inf).topk(min(count, 4)).indices
    )
    cloud = points[:32] * torch.logspace(-2, -0.5, 32, device=points.device)[:, None]
    return torch.cat([points.expand(size, -1, -1), (best[:, :, None] + cloud).flatten(1, 2).clamp(-1, 1)], 1)


def maximise(rule: Callable[[Tensor], Tensor], state: State) -> Tensor:
    """The point `(B, D)` that maximises `rule: (B, P, D) -> (B, P)`."""
    points = raw_points(state)
    return ascend(rule, take(points, rule(points).topk(STARTS).indices), STEPS, 0.05)[0].float()


class InBox(Pointwise):
    """A pointwise rule, maximised over the box. As in the BINOCULARS paper, the GP is refitted at each step."""

    needs: tuple[Need, ...] = (BOX, HAS_GP)
    default_surrogate = "ard"

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best point, `(B, D)`."""
        return maximise(lambda x: self.pointwise(state, x), state)


class BoxEI(InBox, EI):
    """Expected improvement, which is also the expected Decision Utility Gain when the best point is recommended."""


class BoxUCB(InBox, UCB):
    """The upper confidence bound."""


class BoxPI(InBox, PI):
    """The probability of improvement."""


class BoxUncertainty(InBox, Uncertainty):
    """The largest predictive variance."""
