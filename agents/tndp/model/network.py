"""The TNDP network: embedders, a transformer, and heads for prediction, queries and value."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from bed_agents.tndp.model.encoder import HIDDEN, Encoder
from bed_agents.tndp.model.inputs import Featuriser, Inputs
from bed_agents.tndp.options import Settings
from bed_envs.core.layout import Layout
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, State
from bed_envs.predictors.gp.model import Surrogate
from bed_envs.predictors.gp.posterior import Posterior
from bed_envs.support.errors import BedError

TOKENS = 6_000  # in one pass on a CPU: more would leave the cache


class Outputs(NamedTuple):
    """The heads' outputs: `(B, Q)` each, and `value (B,)`."""

    mean: Tensor
    var: Tensor
    logits: Tensor
    value: Tensor

    @property
    def stop(self) -> Tensor | None:
        """With a price, the log odds of stopping, `(B, 1)`."""
        return None

    def with_stop(self, stop: Tensor | None) -> "Outputs":
        """The same four outputs, with `stop` beside them."""
        if stop is None:
            return self
        outputs = _Stopping(*self)
        outputs.stop = stop
        return outputs

    def belief(self, part: slice = slice(None)) -> Belief:
        """The prediction for some of the queries."""
        return Belief(self.mean[:, part], self.var[:, part], torch.zeros_like(self.var[:, part]))

    def actions(self, available: Tensor, stop_penalty: float = 0.0) -> Tensor:
        """Logits of the rows, and then of any stop. The odds of stopping don't depend on the size of the pool."""
        rows = masked(self.logits, available)
        if self.stop is None:
            return rows
        return torch.cat([rows, rows.logsumexp(1, keepdim=True) + self.stop - stop_penalty], 1)


class _Stopping(Outputs):
    stop: Tensor | None = None


def masked(logits: Tensor, available: Tensor) -> Tensor:
    """The pool's logits `(B, N)`, which are the last of `logits (B, Q)`, with used rows ruled out."""
    return logits[:, -available.shape[1] :].masked_fill(~available, HIDDEN)


def mlp(inputs: int, width: int, outputs: int, depth: int = 2) -> nn.Sequential:
    """`depth` linear layers with ReLU between them."""
    sizes = [inputs, *[width] * (depth - 1), outputs]
    return nn.Sequential(*[part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())][:-1])


class Network(nn.Module):
    """Section 4.1 of the TNDP paper. One token serves a pool row as both prediction and query."""

    def __init__(self, layout: Layout, settings: Settings, gp: Surrogate | None = None) -> None:
        super().__init__()
        self.featuriser = features = Featuriser(layout, settings, gp)
        self.dense = False  # run the reference encoder
        width, depth = settings.width, settings.embedder_depth
        own_context = layout.context_dim and settings.designs and not layout.context_is_design
        self.embed_design = mlp(features.width, width, width, depth)
        self.embed_arm = nn.Linear(features.arms, width, bias=False) if features.arms else None
        self.embed_outcome = mlp(1, width, width, depth)
        self.embed_context = mlp(layout.context_dim, width, width, depth) if own_context else None
        self.embed_step = nn.Embedding(min(layout.horizon, settings.horizon or layout.horizon) + 1, width)
        nn.init.normal_(self.embed_step.weight, std=0.1)
        self.encoder = Encoder(width, settings.layers, settings.heads, settings.feedforward, settings.norm_first)
        self.prediction_head, self.query_head, self.value_head = (mlp(width, width, n) for n in (2, 1, 1))
        self.stop_head = mlp(width, width, 1) if layout.can_stop else None
        self.trust = nn.Parameter(torch.zeros(()))  # the log weight of the anchor's logit
        if gp is not None:  # start as the GP itself
            for head in (self.prediction_head, self.query_head):
                for parameter in head[-1].parameters():
                    nn.init.zeros_(parameter)

    def forward(self, inputs: Inputs) -> Outputs:
        """One pass over all tokens."""
        features, memory = self.featuriser, inputs.mask.shape[1]
        step = self.embed_step(inputs.steps_left.clamp(0, self.embed_step.num_embeddings - 1))
        if features.layout.context_is_design:
            step = step + self._embed(inputs.context)
        elif self.embed_context is not None:
            step = step + self.embed_context(inputs.context)
        history = self._embed(inputs.history) + self.embed_outcome(inputs.outcomes[..., None])
        tokens = torch.cat([step[:, None], history, self._embed(inputs.queries)], 1)
        encode = self.encoder.dense_pass if self.dense else self.encoder.linear_pass
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=features.settings.bf16):
            tokens = encode(tokens, pad(inputs.mask, (1, 0), value=True))
        first, _, queries = tokens.float().split([1, memory, inputs.queries.shape[1]], 1)
        queries = queries.contiguous()
        (shift, spread), (mean, sd, logit) = self.prediction_head(queries).unbind(-1), inputs.anchor.unbind(-1)
        return Outputs(
            mean=mean + sd * shift,
            var=(sd * (0.01 + softplus(spread + 0.525))).square(),  # the factor is 1 where the head gives 0
            logits=self.query_head(queries)[..., 0] + self.trust.exp() * logit,
            value=self.value_head(first)[:, 0, 0],
        ).with_stop(None if self.stop_head is None else self.stop_head(first)[:, 0])

    def read(self, state: State, targets: Tensor, pool: Tensor, posterior: Posterior | None = None) -> Outputs:
        """The outputs for `targets (B, M, D)` and `pool (B, P, D)`. Many queries go through in chunks."""
        layout = self.featuriser.layout
        if self.featuriser.settings.designs and pool.shape[2] != layout.design_dim:
            raise BedError(f"These weights take designs of {layout.design_dim} columns, not {pool.shape[2]}.")
        inputs = self.featuriser(state, targets, pool, posterior)
        chunk = max(TOKENS * (1 if pool.is_cpu else 200) // len(state), 4 * inputs.mask.shape[1], 512)
        parts = [
            self(replace(inputs, queries=queries, anchor=anchor))
            for queries, anchor in zip(inputs.queries.split(chunk, 1), inputs.anchor.split(chunk, 1), strict=True)
        ]
        mean, var, logits = (torch.cat([part[field] for part in parts], 1) for field in range(3))
        return Outputs(mean, var, logits, parts[0].value).with_stop(parts[0].stop)

    def predictor(self) -> Predictor:
        """What makes this network's decisions."""
        return NeuralPredictor(self)

    def _embed(self, features: Tensor) -> Tensor:
        if self.embed_arm is None:
            return self.embed_design(features)
        columns, arm = features.split([self.featuriser.width, self.featuriser.arms], -1)
        return self.embed_design(columns) + self.embed_arm(arm)


class NeuralPredictor:
    """A network's prediction head as a `Predictor`. It follows the network, so train only between episodes."""

    label = "TNDP"

    def __init__(self, network: Network) -> None:
        self.network = network

    @torch.no_grad()
    def __call__(self, state: State, targets: Tensor) -> Belief:
        """The belief about `targets (B, M, D)`, on their device."""
        here = state.to(self.network.trust.device)
        designs, none = targets.to(here.history_x.device), here.history_x[:, :0]
        is_pool = self.network.featuriser.layout.ranks
        outputs = self.network.read(here, none, designs) if is_pool else self.network.read(here, designs, none)
        return outputs.belief().to(targets.device)
