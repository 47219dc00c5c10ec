"""A policy that predicts each row's immediate gain from its site and level, and prefers the largest."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs
from bed_agents.tndp.encoders.sites import SiteEncoder
from bed_agents.tndp.heads.base import PolicyHead
from bed_agents.tndp.heads.rows import Softmax

_SHARPNESS = 12.0  # a row's chance is its gain to this power
_FIRST_LOG_GAIN = -4.0
_LEVEL_SCALE, _SITE_SCALE = 8.0, 3.0  # of the weights, so that a result's log odds can grow large in few steps


@dataclass(frozen=True)
class ExpectedGains(Softmax):
    """A softmax over P rows, with what it was made from. Fields are `(B, P)`."""

    log_gain: Tensor  # the log of a row's expected gain for its cost, as a share of the loss before any result
    result_logit: Tensor  # the logit of its expected result, where 0 to 1 spans the results' range


class SiteGainHead(PolicyHead):
    """Predicts each row's result, and then its gain: a height for the site, less a term for a foreseen result.

    A yes/no test tells most where its answer is least sure. How much that counts is learned, and may be nothing.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        assert isinstance(encoder, SiteEncoder)
        self.of_sites = nn.Linear(encoder.plan_width, 3 * encoder.n_sites)
        self.of_levels = nn.Parameter(torch.zeros(2, encoder.n_levels))
        self.fall = nn.Parameter(torch.tensor([1.0, 0.0]))  # of the log gain, as the result gets surer, and higher
        for parameter in self.of_sites.parameters():
            nn.init.zeros_(parameter)

    def forward(self, encoding: Encoding, inputs: Inputs) -> ExpectedGains:
        """The policy."""
        site, level = inputs.queries[0].unbind(1)
        height, centre, log_slope = self.of_sites(encoding.queries[:, 0]).chunk(3, 1)
        of_sites = height + _FIRST_LOG_GAIN, _SITE_SCALE * centre, log_slope.clamp(-3, 3).exp()
        height, centre, slope = (part.index_select(1, site) for part in of_sites)
        level_height, threshold = _LEVEL_SCALE * self.of_levels[:, level]
        result_logit = (centre - threshold) * slope
        foreseen = result_logit.detach()
        log_gain = (
            height + level_height - self.fall[0] * (foreseen.square() / 2).log1p() - self.fall[1] * foreseen.tanh()
        )
        logits = Softmax.over(_SHARPNESS * log_gain.detach(), inputs.available).logits
        return ExpectedGains(logits, log_gain, result_logit)
