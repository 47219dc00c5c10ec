"""An encoder that sums its results' tokens. Attention averages, and so counts badly; Bayes' rule adds."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from bed_agents.tndp.encoders.attention import Attention
from bed_agents.tndp.encoders.base import (
    Encoder,
    Encoding,
    Inputs,
    RunningEncoding,
    every_row,
    mlp,
    newest_result,
    no_targets,
)
from bed_agents.tndp.encoders.scales import Scales, linear_and_log
from bed_agents.tndp.settings import Architecture
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_KNOTS = 16  # soft steps across a result's range, from which any function of it is one linear layer away


@dataclass(frozen=True)
class SummedEncoding(Encoding):
    """An encoding whose queries have not seen the history."""

    def queries_given_history(self) -> Tensor:
        """Each query's vector plus the state's summary, `(B, Q, W)`."""
        summaries = self.summary.unflatten(0, (len(self.queries), -1))
        return (self.queries[:, None] + summaries[:, :, None]).flatten(0, 1)


class SummedEncoder(Encoder):
    """A result's token is a(design) + b(design) x f(result), which can be any term of a log likelihood.

    The prediction is made from the sum of the tokens alone. The policy and the value then also see that prediction,
    what is left of the steps and the budget, and the rows that are still open.

    Args:
        layout: the task's.
        settings: the network's. With `layers`, the tokens pass through attention before they are summed.
        n_prediction_features: how many features of the prediction the policy and the value get.
        scores_rows: whether the policy scores rows. Otherwise it draws points of a box.
    """

    value_depth = 1
    n_row_features: ClassVar[int] = 0  # that a subclass puts before a query's columns
    knots: Tensor

    def __init__(self, layout: Layout, settings: Architecture, n_prediction_features: int, scores_rows: bool) -> None:
        super().__init__(layout, settings)
        width, depth = settings.width, settings.embedder_depth
        n_numbers = math.prod(layout.result_shape)
        n_columns, n_context = layout.n_columns * settings.designs, layout.context_dim * settings.designs
        self.shares_history = not (settings.layers or layout.unknown_scale)
        self.root_capacity = layout.capacity**0.5
        self.log_rule_weight = nn.Parameter(torch.zeros(())) if scores_rows else None

        self.designs, self.results, self.contexts = Scales(n_columns), Scales(n_numbers), Scales(n_context)
        self.register_buffer("knots", torch.linspace(-2, 2, _KNOTS), persistent=False)
        self.embed_design = mlp(self.n_row_features + n_columns, width, width, depth, nn.SiLU)
        self.norm = nn.LayerNorm(width)
        self.factors = nn.Linear(width, 2 * width)
        self.embed_outcome = nn.Linear((2 + _KNOTS) * n_numbers, width)
        self.embed_context = mlp(n_context, width, width, depth, nn.SiLU) if n_context else None
        self._initialise_embedders(n_columns)
        self.attention = Attention(settings) if settings.layers else None

        self.read_sum = nn.Linear(2 * width, 2 * width)
        self.refine = nn.Linear(width, 2 * width)
        self.planner = mlp(2 * width + n_prediction_features + self.clock_width, width, width, kind=nn.SiLU)
        nn.init.normal_(self.read_sum.weight, std=(2 * width) ** -0.5)

    def _initialise_embedders(self, n_columns: int) -> None:
        if n_columns and not self.n_row_features:  # bends all along a column, or a sharp likelihood is slow to learn
            for parameter in self.embed_design[0].parameters():
                nn.init.normal_(parameter, std=max(4 / n_columns, 0.5 / n_columns**0.5))
        for layer in (self.factors, self.embed_outcome):  # outputs of order 1, or interactions are slow to learn
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)

    def forward(self, inputs: Inputs) -> Encoding:
        """Embed the results, and summarise their sum in each state."""
        results, queries = self.embed_results(inputs), self.embed_queries(inputs)
        overall = self.embed_overall(inputs)
        if self.attention is not None:
            overall, results, queries = self.attention.attend(overall, results, queries, inputs.mask)
        n_episodes, n_slots = results.shape[:2]
        masks = inputs.mask.view(n_episodes, len(inputs.mask) // n_episodes, n_slots).float()
        totals = torch.baddbmm(overall[:, None], masks, results).flatten(0, 1)
        return self.encoding_of(totals, results, queries, inputs)

    def embed_results(self, inputs: Inputs) -> Tensor:
        """The history's tokens, `(E, C, W)`."""
        constant, factor = self.factors(self.norm(self.embed_design(inputs.history))).chunk(2, -1)
        standardised = inputs.outcomes.chunk(2, -1)[0]
        soft_steps = (5 * (standardised[..., None] - self.knots)).tanh().flatten(-2)
        outcome = self.embed_outcome(torch.cat([inputs.outcomes, soft_steps / 2], -1))
        return (constant / 3).addcmul(factor, outcome)

    def embed_queries(self, inputs: Inputs) -> Tensor:
        """The queries' tokens, `(E, Q, W)`."""
        return self.norm(self.embed_design(inputs.queries))

    def embed_overall(self, inputs: Inputs) -> Tensor:
        """The global token `(E, W)`, which holds only the context."""
        if self.embed_context is None:
            return inputs.history.new_zeros(len(inputs.history), self.summary_width)
        return self.embed_context(inputs.context)

    def encoding_of(self, totals: Tensor, results: Tensor, queries: Tensor, inputs: Inputs) -> Encoding:
        """The encoding of states whose tokens sum to `totals (B, W)`.

        Its gated layers multiply features, which lets one result change what another means.
        """
        means = totals * inputs.clock[:, :1]
        hidden = _gated(self.read_sum(torch.cat([totals / self.root_capacity, means], 1)))
        summary = hidden + _gated(self.refine(hidden))
        bias = 0.0 if self.log_rule_weight is None else self.log_rule_weight.exp() * inputs.rule_logits
        return SummedEncoding(summary, results, queries, bias, self.designs)

    def with_prediction(self, encoding: Encoding, features: Tensor, inputs: Inputs) -> Encoding:
        """The encoding with a new summary, which also holds the prediction, the clock and the open rows' mean."""
        summary = encoding.summary
        if self.log_rule_weight is None:  # the gradient of a density over points would swamp the prediction's
            summary = summary.detach()
        n_episodes, n_rows = encoding.queries.shape[:2]
        shares = inputs.rule_logits.exp() * inputs.available
        shares = shares / shares.sum(1, keepdim=True).clamp_min(1e-20)
        open_rows = shares.view(n_episodes, len(shares) // n_episodes, n_rows) @ encoding.queries
        plan = self.planner(torch.cat([summary, open_rows.flatten(0, 1), features, inputs.clock], 1))
        return replace(encoding, summary=silu(plan))

    def running(self, inputs: Inputs) -> RunningEncoding | None:
        """A running sum, if the tokens never change."""
        return RunningSum(self, inputs) if self.shares_history else None

    def measure(self, state: State) -> None:
        """Take the units of designs, results and contexts."""
        super().measure(state)
        if not self.layout.unknown_scale:
            self.results.measure(self.results_of(state)[state.history_mask])
        if self.reads_columns:
            self.designs.measure(state.history_x[state.history_mask])
        if self.embed_context is not None:
            self.contexts.measure(state.context)

    def read(self, state: State, targets: Tensor, whole: bool = True) -> Inputs:
        """The inputs for the pool. It takes no targets. Its rule prefers cheap rows, since costs may change."""
        results = self.results_of(state)
        if self.layout.unknown_scale:
            centre, scale = state.outcome_scale()
            results = (results - centre[..., None]) / scale[..., None]
        zero = torch.zeros_like(state.action_mask, dtype=torch.float32)
        return Inputs(
            history=pad(self._columns(state.history_x), (self.n_row_features, 0)),
            outcomes=linear_and_log(results, self.results),
            queries=self._queries(state),
            context=self.contexts(state.context[:, : len(self.contexts.centre)]),
            mask=state.history_mask,
            clock=self.clock(state),
            outcome_centre=zero,
            outcome_scale=zero + 1,
            rule_logits=-state.costs / state.dearest_cost() if self.layout.has_costs else zero,
            rows=every_row(state),
            available=state.action_mask,
        )

    def clock(self, state: State) -> Tensor:
        """`(B, K)`: 1 / (1 + results), the steps left in two forms, any price and budget, and the `circumstances`."""
        n_results, steps_left = state.history_mask.sum(1, keepdim=True), state.steps_left[:, None]
        share_left = (steps_left / self.layout.horizon).clamp_max(1)
        parts = [1 / (n_results + 1), share_left, 1 / (steps_left + 1), self.price_feature(state)]
        if self.layout.budget is not None:
            n_covered = (state.budget_left / state.dearest_cost() + 1e-5).clamp_max(1000)
            parts += [n_covered.log1p(), 1 / (n_covered.floor() + 1), n_covered.frac()]
        return torch.cat([*parts, self.circumstances(state)], 1)

    @property
    def clock_width(self) -> int:
        """How many features `clock` gives."""
        return 3 + bool(self.price_range) + 3 * (self.layout.budget is not None) + self.circumstances.width

    def _queries(self, state: State) -> Tensor:
        """The pool's features, which all of an episode's states share. So the subject is left to the `clock`."""
        columns = self._columns(state.candidates)
        n_covariates = self.circumstances.n_covariates
        return pad(columns[..., :-n_covariates], (0, n_covariates)) if n_covariates else columns

    def _columns(self, designs: Tensor) -> Tensor:
        return self.designs(designs[..., : len(self.designs.centre)])


class RunningSum:
    """The encodings along a batch of episodes: the pool is embedded once, and each result costs one addition."""

    def __init__(self, encoder: SummedEncoder, first: Inputs) -> None:
        self.encoder = encoder
        self.overall = encoder.embed_overall(first)[:, None]
        self.queries = encoder.embed_queries(first)
        self.total = first.mask[:, None].float() @ encoder.embed_results(first)  # (E, 1, W)

    def __call__(self, state: State) -> tuple[Inputs, Encoding]:
        """The inputs, which hold only the newest result, and the encoding of K successors of each episode."""
        inputs = self.encoder.read(newest_result(state).but(candidates=no_targets(state)), no_targets(state))
        tokens = self.encoder.embed_results(inputs) * inputs.mask[..., None]
        totals = self.total + tokens.view(len(self.total), -1, tokens.shape[2])
        self.total = totals[:, :1]
        inputs = inputs.but(clock=self.encoder.clock(state), mask=state.history_mask)
        return inputs, self.encoder.encoding_of((self.overall + totals).flatten(0, 1), tokens, self.queries, inputs)


def _gated(features: Tensor) -> Tensor:
    """A gated linear unit: one half of the features, times the activation of the other."""
    value, gate = features.chunk(2, -1)
    return value * silu(gate + 1)
