"""What reads the sum of the results' tokens: first into a belief, and then into a plan."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from bed_agents.tndp.tokens.base import Inputs, Tokens, mlp


class Trunk(nn.Module):
    """The belief depends on the results alone. The plan also sees the prediction, the clock and the open rows."""

    def __init__(self, width: int, capacity: int, known: int) -> None:
        super().__init__()
        self.root = capacity**0.5
        self.first, self.second = nn.Linear(2 * width, 2 * width), nn.Linear(width, 2 * width)
        self.planner = mlp(2 * width + known, width, width, kind=nn.SiLU)
        nn.init.normal_(self.first.weight, std=(2 * width) ** -0.5)

    def believe(self, tokens: Tokens, inputs: Inputs) -> Tensor:
        """`(B, W)`. Products of features let one result change what another means."""
        episodes, slots = tokens.results.shape[:2]
        masks = inputs.mask.view(episodes, len(inputs.mask) // episodes, slots).float()
        total = torch.baddbmm(tokens.first[:, None], masks, tokens.results).flatten(0, 1)
        hidden = _gated(self.first(torch.cat([total / self.root, total * inputs.clock[:, :1]], 1)))
        return hidden + _gated(self.second(hidden))

    def plan(self, belief: Tensor, prediction: Tensor, tokens: Tokens, inputs: Inputs) -> Tensor:
        """`(B, W)`, from `belief (B, W)` and features `(B, K)` of the prediction."""
        episodes, rows = tokens.queries.shape[:2]
        shares = inputs.anchor[..., 2].exp() * inputs.available
        shares = shares / shares.sum(1, keepdim=True).clamp_min(1e-20)
        pool = shares.view(episodes, len(shares) // episodes, rows) @ tokens.queries
        return silu(self.planner(torch.cat([belief, pool.flatten(0, 1), prediction, inputs.clock], 1)))


def _gated(features: Tensor) -> Tensor:
    value, gate = features.chunk(2, -1)
    return value * silu(gate + 1)
