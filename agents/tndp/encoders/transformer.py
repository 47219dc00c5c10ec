"""The paper's encoder: a data embedder, and then a transformer (Section 4.1 and Appendix B.1)."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bed_agents.tndp.encoders.attention import Attention
from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, every_row, mlp, no_targets, with_pool
from bed_agents.tndp.settings import Settings
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_COST_FEATURES = 2


class FirstGuess(NamedTuple):
    """What is known of each query before the network has seen it. Fields are `(B, Q)` unless noted."""

    features: Tensor  # (B, Q, F)
    outcome_centre: Tensor
    outcome_scale: Tensor
    rule_logits: Tensor


# From `queries (B, Q, D)`, and which of them are targets `(Q,)`.
Guesser = Callable[[Tensor, Tensor], FirstGuess]


class TransformerEncoder(Encoder):
    """One token for each result, one for each query, and one for the global information.

    The paper has a prediction set and a query set. Here one token serves a row of the pool as both.
    """

    has_units = False
    has_query_tokens = True
    n_guess_features: ClassVar[int] = 0
    attention: Attention

    def __init__(self, layout: Layout, settings: Settings) -> None:
        super().__init__(layout, settings)
        width, depth = settings.width, settings.embedder_depth
        self.flags_targets = settings.relative
        self.reads_offsets = settings.relative and settings.designs and layout.context_is_design
        self.n_query_features = self.n_guess_features + _COST_FEATURES * layout.costed  # zeros in a result's token
        n_columns = (layout.n_columns - layout.n_arms) * settings.designs
        n_offsets = (layout.context_dim + 1) * self.reads_offsets
        self.n_features = self.n_query_features + self.flags_targets + n_offsets + n_columns
        self.n_arms = layout.n_arms * settings.designs
        has_context = layout.context_dim and settings.designs and not layout.context_is_design
        horizon = min(layout.horizon, settings.horizon or layout.horizon)

        self.embed_design = mlp(self.n_features, width, width, depth)
        self.embed_arm = nn.Linear(self.n_arms, width, bias=False) if self.n_arms else None
        self.embed_outcome = mlp(1, width, width, depth)
        self.embed_context = mlp(layout.context_dim, width, width, depth) if has_context else None
        self.embed_step = nn.Embedding(horizon + 1, width)
        nn.init.normal_(self.embed_step.weight, std=0.1)
        self.embed_price = nn.Linear(1, width) if self.price_range else None
        self.attention = Attention(settings)
        n_circumstances = self.circumstances.width
        self.embed_circumstances = mlp(n_circumstances, width, width, depth) if n_circumstances else None

    def forward(self, inputs: Inputs) -> Encoding:
        """Embed the three kinds of token (f_emb), and pass them through the transformer (f_tfm)."""
        results = self._embed_designs(inputs.history) + self.embed_outcome(inputs.outcomes)
        queries = self._embed_designs(inputs.queries)
        return Encoding(*self.attention.attend(self._embed_global(inputs), results, queries, inputs.mask))

    def _embed_designs(self, features: Tensor) -> Tensor:
        if self.embed_arm is None:
            return self.embed_design(features)
        covariates, arm = features.split([self.n_features, self.n_arms], -1)
        return self.embed_design(covariates) + self.embed_arm(arm)

    def _embed_global(self, inputs: Inputs) -> Tensor:
        """The global token `(B, W)`: the sum of embeddings of the steps left, the context, any price and so on."""
        steps_left = inputs.clock[:, 0]
        price, circumstances = inputs.clock[:, 1:].tensor_split([int(self.embed_price is not None)], 1)
        token = self.embed_step(steps_left.long().clamp(0, self.embed_step.num_embeddings - 1))
        if self.layout.context_is_design:
            token = token + self._embed_designs(inputs.context)
        elif self.embed_context is not None:
            token = token + self.embed_context(inputs.context)
        if self.embed_price is not None:
            token = token + self.embed_price(price)
        if self.embed_circumstances is not None:
            token = token + self.embed_circumstances(circumstances)
        return token

    def read(self, state: State, targets: Tensor, whole: bool = True) -> Inputs:
        """The inputs for `targets (B, M, D)` and the whole pool."""
        return self._read(state, targets, self.guesser(state))

    def read_targets(self, state: State, targets: Tensor) -> Inputs:
        """Inputs whose queries are exactly `targets (B, M, D)`. In a ranking those are rows, as in training."""
        if self.layout.ranks:
            return self.point_reader(state)(targets)
        return self._read(with_pool(state, no_targets(state)), targets, self.guesser(state))

    def point_reader(self, state: State) -> Callable[[Tensor], Inputs]:
        """A function from points `(B, P, D)` of a box to the inputs that have them as the pool."""
        guess = self.guesser(state)
        return lambda points: self._read(with_pool(state, points), no_targets(state), guess)

    def guesser(self, state: State) -> Guesser:
        """The first guess at any queries. The paper has none, so this gives only the outcomes' units."""
        centre, scale = self.layout.outcome_units(state)

        def guess(queries: Tensor, is_target: Tensor) -> FirstGuess:
            zero = torch.zeros_like(queries[..., 0])
            return FirstGuess(queries[..., :0], zero + centre, zero + scale, zero)

        return guess

    def _read(self, state: State, targets: Tensor, guesser: Guesser) -> Inputs:
        queries = torch.cat([targets, state.candidates], 1)
        is_target = (torch.arange(queries.shape[1], device=queries.device) < targets.shape[1]).float()
        guess = guesser(queries, is_target)
        features = [guess.features, self._design_features(state, queries, is_target)]
        if self.layout.costed:
            features.insert(0, pad(_cost_features(state), (0, 0, targets.shape[1], 0)))

        context = state.context
        if self.layout.context_is_design:
            context = self._past_design_features(state, pad(context, (0, self.layout.n_arms))[:, None])[:, 0]
        centre, scale = self.layout.outcome_units(state)
        outcomes = (self.results_of(state)[..., 0] - centre) / scale * state.history_mask
        return Inputs(
            history=self._past_design_features(state, state.history_x),
            outcomes=outcomes[..., None],
            queries=torch.cat(features, -1),
            context=context,
            mask=state.history_mask,
            clock=torch.cat([state.steps_left[:, None], self.price_feature(state), self.circumstances(state)], 1),
            outcome_centre=guess.outcome_centre,
            outcome_scale=guess.outcome_scale,
            rule_logits=guess.rule_logits,
            rows=every_row(state),
            available=state.action_mask,
        )

    def _past_design_features(self, state: State, designs: Tensor) -> Tensor:
        """Features of `designs (B, P, D)` that are not queries, and so have zeros where a query has more."""
        return pad(self._design_features(state, designs), (self.n_query_features, 0))

    def _design_features(self, state: State, designs: Tensor, is_target: Tensor | float = 0.0) -> Tensor:
        """A design's columns. With `relative`, a flag on targets, its offset from x* and the log of that distance."""
        parts = []
        if self.flags_targets:
            parts.append((torch.zeros_like(designs[..., 0]) + is_target)[..., None])
        if self.reads_offsets:
            offset = designs[..., : self.layout.context_dim] - state.context[:, None]
            log_distance = 0.5 * (offset.square().sum(-1, keepdim=True) + 1e-3).log()
            parts += [offset, log_distance]
        parts.append(designs if self.reads_columns else designs[..., :0])
        return torch.cat(parts, -1)


def _cost_features(state: State) -> Tensor:
    """Features `(B, N, 2)` of the pool: a row's cost over the dearest, and the log of how many the budget covers."""
    has_own_costs = state.candidates.shape[1] == state.costs.shape[1] > 0
    costs = state.costs if has_own_costs else torch.ones_like(state.candidates[..., 0])
    dearest = pad(costs, (0, 1), value=1e-30).amax(1, keepdim=True)
    n_covered = (state.budget_left / costs.clamp_min(1e-30)).clamp_max(1000)
    return torch.stack([costs / dearest, n_covered.log1p() / 2], -1)
