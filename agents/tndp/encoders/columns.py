"""An encoder for a pool that is drawn anew, and whose designs have a column for each possible state of the world.

The context has a column for each state too. All columns share weights, so what is learned of one holds for the others.
It is never told that the numbers are chances. Shapes: H states.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, every_row, mlp
from bed_agents.tndp.encoders.scales import Scales
from bed_agents.tndp.settings import Architecture
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_SMALL = 16  # the width of the MLPs that read one column


@dataclass(frozen=True)
class ColumnEncoding(Encoding):
    """An encoding with the states' weights `(B, H)`, which sum to 1."""

    weights: Tensor | None = None


class ColumnEncoder(Encoder):
    """Scores each state by a sum over the results, and weighs the states by a softmax of their scores.

    The prediction is made from those weights. A row is read by how its columns vary under them, and then beside the
    other open rows, since a test may be worth running only for the sake of another.
    """

    shares_history = True

    def __init__(self, layout: Layout, settings: Architecture, n_prediction_features: int) -> None:
        super().__init__(layout, settings)
        width, depth, self.n_states = settings.width, settings.embedder_depth, layout.context_dim
        self.designs, self.results, self.contexts = Scales(1), Scales(1), Scales(1)
        self.score_result = mlp(3, _SMALL, 1, depth, nn.SiLU)
        self.score_context = mlp(1, _SMALL, 1, depth, nn.SiLU)
        self.read_weights = nn.Linear(self.n_states, width)
        self.planner = mlp(width + n_prediction_features + self.clock_width, width, width, kind=nn.SiLU)
        self.read_row = nn.Linear(2 * self.n_states + 2, width)
        self.compare_rows = nn.Linear(3 * width, 2 * width)
        self.refine_row = nn.Linear(width, width)

    def forward(self, inputs: Inputs) -> ColumnEncoding:
        """The states' weights, and a summary of them."""
        columns, result = torch.broadcast_tensors(inputs.history, inputs.outcomes)
        agreement = columns * result
        scores = agreement + self.score_result(torch.stack([columns, result, agreement], 3))[..., 0]
        n_episodes, n_slots = scores.shape[:2]
        masks = inputs.mask.view(n_episodes, len(inputs.mask) // n_episodes, n_slots).float()
        totals = self.score_context(inputs.context[..., None]).mT + masks @ scores
        weights = totals.flatten(0, 1).softmax(1)
        hidden = self.read_weights(self.n_states**0.5 * weights)
        none = hidden[:, None][:, :0]
        return ColumnEncoding(hidden, none, none, weights=weights)

    def with_prediction(self, encoding: Encoding, features: Tensor, inputs: Inputs) -> Encoding:
        """A vector for each row of the pool, and a new summary, which holds the open rows'."""
        assert isinstance(encoding, ColumnEncoding) and encoding.weights is not None
        plan = self.planner(torch.cat([encoding.summary.detach(), features, inputs.clock], 1))
        rows = silu(self.read_row(self._row_features(encoding.weights.detach(), inputs)) + plan[:, None])
        is_open = inputs.available[..., None]
        open_rows = rows * is_open
        pooled = torch.cat([plan, open_rows.sum(1) / is_open.sum(1).clamp_min(1), open_rows.amax(1)], 1)
        summary, for_rows = self.compare_rows(pooled).chunk(2, 1)
        rows = rows + silu(self.refine_row(rows) + for_rows[:, None])
        return replace(encoding, summary=silu(summary), queries=rows)

    def _row_features(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """`(B, P, 2 H + 2)`: each row's columns, their weighted departures from their mean, that mean, and its cost."""
        columns = inputs.queries.repeat_interleave(len(weights) // len(inputs.queries), 0)
        mean = columns @ weights[..., None]
        departures = self.n_states * weights[:, None] * (columns - mean)
        return torch.cat([columns / 2, departures, mean, inputs.rule_logits[..., None]], 2)

    def measure(self, state: State) -> None:
        """Take the units of designs, results and contexts. All states share them."""
        super().measure(state)
        self.designs.measure(state.candidates[..., : self.n_states].reshape(-1, 1))
        self.results.measure(self.results_of(state)[state.history_mask])
        self.contexts.measure(state.context.reshape(-1, 1))

    def read(self, state: State, targets: Tensor, whole: bool = True) -> Inputs:
        """The inputs for the pool. It takes no targets."""
        zero = torch.zeros_like(state.action_mask, dtype=torch.float32)
        return Inputs(
            history=self.designs(state.history_x[..., : self.n_states]),
            outcomes=self.results(self.results_of(state)).clamp(-20, 20),
            queries=self.designs(state.candidates[..., : self.n_states]),
            context=self.contexts(state.context),
            mask=state.history_mask,
            clock=self.clock(state),
            outcome_centre=zero[:, :0],
            outcome_scale=zero[:, :0],
            rule_logits=-state.costs / state.dearest_cost() if self.layout.has_costs else zero,
            rows=every_row(state),
            available=state.action_mask,
        )
