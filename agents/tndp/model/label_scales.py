"""The units of the payoffs or estimates that a network predicts."""

from typing import Any

import torch
from torch import Tensor

from bed_agents.tndp.tokens.base import Scales

_FLOAT64_ROUNDING = 1e-13  # a spread, as a share of the centre


class LabelScales(Scales):
    """Labels in float64, such as payoffs with a large common benefit, get a centre in float64, and so do forecasts."""

    def measure(self, sample: Tensor) -> None:
        """Take the units from `sample (B, columns)`."""
        if sample.dtype != torch.float64:
            return super().measure(sample)
        spread, centre = torch.std_mean(sample, 0)
        self.centre = centre.to(self.spread.device)
        self.spread.copy_(spread.where(spread > _FLOAT64_ROUNDING * centre.abs(), 1.0))

    def forward(self, values: Tensor) -> Tensor:
        """`values (..., columns)`, standardised, in float32."""
        return super().forward(values).float()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
        self.centre = self.centre.to(state_dict.get(f"{prefix}centre", self.centre).dtype)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)
