"""An encoder for homing in on a place: it reads each result relative to the latest one and to the largest."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_agents.tndp.encoders.attention import Attention
from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, every_row, mlp
from bed_agents.tndp.encoders.scales import Scales, linear_and_log
from bed_agents.tndp.settings import Architecture
from bed_envs.core.batch import take
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_LANDMARKS = 2


class LandmarkEncoder(Encoder):
    """A transformer over the results alone. The two results that others are measured from are its landmarks.

    Offsets are on a log scale, so a policy can work at scales far finer than the box. The heads read each token's
    inputs beside the token, which keeps them exact.
    """

    attention: Attention

    def __init__(self, layout: Layout, settings: Architecture) -> None:
        super().__init__(layout, settings)
        width, dim, n_numbers = settings.width, layout.n_columns, math.prod(layout.result_shape)
        n_own = dim + 2 * n_numbers
        n_result_features = n_own + _LANDMARKS * (dim + 2)
        n_global_features = 2 + bool(self.price_range) + self.circumstances.width + _LANDMARKS * n_own
        self.result_width = width + n_result_features
        self.summary_width = width + n_global_features
        self.designs, self.results = Scales(dim), Scales(n_numbers)
        self.embed_result = mlp(n_result_features, 2 * width, width, settings.embedder_depth)
        self.embed_global = mlp(n_global_features, width, width, settings.embedder_depth)
        self.attention = Attention(settings)

    def forward(self, inputs: Inputs) -> Encoding:
        """The transformed tokens, each followed by its inputs. The pool has no tokens."""
        results = self.embed_result(inputs.history)
        tokens = self.embed_global(inputs.context), results, results[:, :0]
        overall, results, queries = self.attention.attend(*tokens, inputs.mask)
        summary, results = torch.cat([overall, inputs.context], 1), torch.cat([results, inputs.history], 2)
        return Encoding(summary, results, queries, design_units=self.designs)

    def measure(self, state: State) -> None:
        """Take the units of designs and results."""
        super().measure(state)
        self.designs.measure(state.history_x[:, -1])
        self.results.measure(self.results_of(state)[:, -1])

    def read(self, state: State, targets: Tensor, whole: bool = True) -> Inputs:
        """The inputs. Its queries are the pool's designs as they are, at which the policy's density is taken."""
        mask, y = state.history_mask, self.results_of(state)
        own = torch.cat([self.designs(state.history_x), linear_and_log(y, self.results)], 2) * mask[..., None]
        # Slot 0 is a row of zeros, which is both landmarks until there is a result.
        latest = pad(mask.cumsum(1) * mask, (1, 0)).argmax(1)
        largest = pad(y[..., 0].masked_fill(~mask, -math.inf), (1, 0), value=-1e30).argmax(1)
        landmarks = take(pad(own, (0, 0, 1, 0)), torch.stack([latest, largest], 1))
        relative = [self._relative(own - landmark[:, None]) for landmark in landmarks.unbind(1)]
        done_and_left = torch.stack([mask.sum(1), state.steps_left], 1) / self.layout.horizon
        clock = torch.cat([2 * done_and_left.clamp_max(1) - 1, self.price_feature(state), self.circumstances(state)], 1)
        none = clock[:, :0]
        return Inputs(
            history=torch.cat([own, *relative], 2),
            outcomes=y,
            queries=state.candidates[..., : self.layout.design_dim],
            context=torch.cat([clock, landmarks.flatten(1)], 1),
            mask=mask,
            clock=clock,
            outcome_centre=none,
            outcome_scale=none,
            rule_logits=none,
            rows=every_row(state),
            available=state.action_mask,
        )

    def _relative(self, difference: Tensor) -> Tensor:
        """A result's offset from a landmark, the log of its length, and the difference in their first numbers."""
        dim = self.layout.n_columns
        offset, rise = difference[..., :dim], difference[..., dim : dim + 1]
        log_length = (offset.square().sum(2, keepdim=True) + 1e-5).log()
        return torch.cat([(30 * offset).asinh() / 2, log_length / 4 + 1, rise], 2)
