"""What a policy must know beside the results: who the next subject is, and which designs are pending."""

import torch
from torch import Tensor, nn

from bed_agents.tndp.encoders.scales import Scales
from bed_envs.core.layout import Layout
from bed_envs.core.state import State


class Circumstances(nn.Module):
    """Features of a state's subject and pending designs. A task that has neither has no features and no weights.

    Args:
        reads_columns: whether the network reads a design's columns. Otherwise it only counts the pending ones.
    """

    def __init__(self, layout: Layout, reads_columns: bool) -> None:
        super().__init__()
        self.delay, self.n_covariates = layout.delay, layout.covariate_dim * reads_columns
        self.n_columns = layout.n_columns * reads_columns
        self.width = self.n_covariates + (1 + 3 * self.n_columns) * bool(self.delay)
        self.units = Scales(self.n_columns) if self.width else None

    def measure(self, state: State) -> None:
        """Take the columns' units from the state's history."""
        if self.units is not None and self.n_columns:
            self.units.measure(state.history_x[state.history_mask])

    def forward(self, state: State) -> Tensor:
        """`(B, width)`: the covariates, then the pending designs' number, sum and sum of squares, and the next due."""
        if self.units is None:
            return state.context[:, :0]
        own = slice(self.n_columns - self.n_covariates, None)
        subject = (state.covariates[:, : self.n_covariates] - self.units.centre[own]) / self.units.spread[own]
        if not self.delay:
            return subject
        state = state.with_pending_slots(self.delay)
        is_pending = state.pending_mask[..., None].float()
        designs = self.units(state.pending_x[..., : self.n_columns]) * is_pending
        moments = torch.cat([is_pending, designs, designs.square()], 2).mean(1)
        return torch.cat([subject, moments, designs[:, 0]], 1)
