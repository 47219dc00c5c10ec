"""A policy that draws a point of the design space from a mixture of Gaussians."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_agents.tndp.encoders.attention import HIDDEN
from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, mlp
from bed_agents.tndp.heads.base import PolicyHead
from bed_agents.tndp.heads.mixture import Mixture, component_size
from bed_agents.tndp.heads.rows import Softmax

FREE_COMPONENTS = 4


class MixtureHead(PolicyHead):
    """A few components that the state's summary places. On a pool, a row's logit is the mixture's log density there.

    Its encoder must standardise the designs, and give `Encoding.design_units`.
    """

    scores_candidates = False

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.dim = encoder.layout.design_dim
        self.free = mlp(encoder.summary_width, 4 * encoder.query_width, FREE_COMPONENTS * component_size(self.dim))

    def forward(self, encoding: Encoding, inputs: Inputs) -> Mixture | Softmax:
        """The mixture, or the softmax over a pool that it gives."""
        units = encoding.design_units
        assert units is not None
        centre, spread = units.centre[: self.dim], units.spread[: self.dim]  # any covariates follow
        mixture = Mixture.from_head(*self.components(encoding, inputs)).scaled(centre, spread)
        if not inputs.available.shape[1]:
            return mixture
        return Softmax.over(mixture.log_prob(inputs.queries).clamp_min(-1e6), inputs.available)

    def components(self, encoding: Encoding, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor | float]:
        """The arguments of `Mixture.from_head`. These components are all anchored at the designs' mean."""
        raw = self.free(encoding.summary).view(len(encoding.summary), FREE_COMPONENTS, -1)
        return raw, raw.new_zeros(len(raw), FREE_COMPONENTS, self.dim), 0.0


class AnchoredMixtureHead(MixtureHead):
    """Adds a component for each result, which is placed relative to that result's design."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.anchored = mlp(encoder.result_width, encoder.query_width, component_size(self.dim))

    def components(self, encoding: Encoding, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor | float]:
        """The free components, and then the results'. Those of empty slots are hidden."""
        raw, anchors, _ = super().components(encoding, inputs)
        raw = torch.cat([raw, self.anchored(encoding.results)], 1)
        anchors = torch.cat([anchors, inputs.history[..., : self.dim]], 1)
        return raw, anchors, pad(~inputs.mask, (FREE_COMPONENTS, 0)) * HIDDEN
