"""An encoder for estimating many quantities from a fixed pool, such as a field from stimuli at its places.

Each row of the pool is read as a *site* and a *level*: where it measures, and how. Shapes: S sites and L levels.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, layer_norm, silu

from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, RunningEncoding, every_row, mlp, newest_result
from bed_agents.tndp.encoders.scales import Scales
from bed_agents.tndp.settings import Architecture, Sizes
from bed_envs.core.layout import Layout
from bed_envs.core.state import State
from bed_envs.support.errors import BedError

_EVIDENCE = 4  # numbers that each result adds to its site
_BLOCKS = 2
_QUANTITIES_PER_SITE = (1, 2, 3)


def sites_and_levels(pool: Tensor, n_quantities: int) -> Tensor:
    """Each row's site and level, `(N, 2)`, numbered from 0.

    It looks for one column of `pool (N, D)`, or all but one, with a distinct value for each quantity, or for each two
    or three. Those values are the sites, and the other columns give the levels. Otherwise each row is a site with one
    level, which is slower to learn and always right.
    """
    rows = _numbered(pool)
    splits = []
    for column in range(pool.shape[1] if pool.shape[1] > 1 and len(pool) > n_quantities else 0):
        one, others = _numbered(pool[:, column, None]), _numbered(pool[:, torch.arange(pool.shape[1]) != column])
        if one.max() != others.max():  # else nothing tells which is which
            splits += [(one, others), (others, one)]
    for per_site in _QUANTITIES_PER_SITE:
        for site, level in splits:
            if per_site * (site.max() + 1) == n_quantities and level.max() < rows.max():
                return torch.stack([site, level], 1)
    return torch.stack([rows, torch.zeros_like(rows)], 1)


def _numbered(rows: Tensor) -> Tensor:
    """The number `(N,)` of each of `rows (N, D)` among the distinct ones."""
    return rows.unique(dim=0, return_inverse=True)[1]


class SiteEncoder(Encoder):
    """Sums the evidence of each site's results, and reads all sites together with a residual MLP.

    What a result says at a level is learned once for all sites, and so is how one site's results combine.
    The `history` and `queries` of its inputs hold numbers of sites and levels.
    """

    value_depth = 1
    shares_history = True
    bounds: Tensor  # (N - 1,), between the rows' keys, in rising order
    codes: Tensor  # (N, 2), each row's site and level, in that order
    result_range: Tensor  # the lowest and the highest of a sample of results

    def __init__(self, layout: Layout, settings: Architecture, sizes: Sizes, n_prediction_features: int) -> None:
        super().__init__(layout, settings)
        if not sizes.sites:
            raise BedError('tokens="sites" needs the pool of a ModelTask, and training by TNDP.')
        width, self.n_sites, self.n_levels = settings.width, sizes.sites, sizes.levels
        self.n_quantities = sizes.labels
        self.summary_width = width
        self.plan_width = width + n_prediction_features
        self.designs, self.results = Scales(layout.design_dim), Scales(1)
        self.register_buffer("bounds", torch.zeros(layout.n_candidates - 1, dtype=torch.float64))
        self.register_buffer("codes", torch.zeros(layout.n_candidates, 2, dtype=torch.long))
        self.register_buffer("result_range", torch.tensor([0.0, 1.0]))

        self.evidence = nn.Parameter(0.5 * torch.randn(sizes.levels, 3 * _EVIDENCE))
        self.read_site = mlp(_EVIDENCE, 3 * _EVIDENCE, _EVIDENCE, settings.embedder_depth, nn.SiLU)
        self.read_sites = nn.Linear(sizes.sites * _EVIDENCE, width)
        self.blocks = nn.ModuleList(mlp(width, width, width, kind=nn.SiLU) for _ in range(_BLOCKS))
        self.planner = nn.Linear(width + n_prediction_features + self.clock_width, width)

    def forward(self, inputs: Inputs) -> Encoding:
        """Sum each site's evidence in each state, and summarise it."""
        n_episodes, n_slots = inputs.history.shape[:2]
        masks = inputs.mask.view(n_episodes, len(inputs.mask) // n_episodes, n_slots)
        return self.encoding_of(self.sum_evidence(inputs, masks).flatten(0, 1))

    def sum_evidence(self, inputs: Inputs, masks: Tensor) -> Tensor:
        """The evidence `(E, K, S, F)` of each site, from the results that each of K `masks (E, K, C)` shows."""
        site, level = inputs.history.unbind(2)
        constant, linear, bounded = embedding(level, self.evidence).chunk(3, 2)
        evidence = constant + linear * inputs.outcomes / 2 + bounded * (2 * inputs.outcomes).tanh() / 2
        shown = evidence[:, None] * masks[..., None]
        totals = shown.new_zeros(*masks.shape[:2], self.n_sites, _EVIDENCE)
        return totals.scatter_add(2, site[:, None, :, None].expand_as(shown), shown)

    def encoding_of(self, totals: Tensor) -> Encoding:
        """The encoding of states whose sites have the evidence `totals (B, S, F)`."""
        summary = self.read_sites((totals + self.read_site(totals)).flatten(1))
        for block in self.blocks:
            summary = summary + block(layer_norm(summary, summary.shape[1:]))
        none = summary[:, None][:, :0]
        return Encoding(summary, none, none)

    def with_prediction(self, encoding: Encoding, features: Tensor, inputs: Inputs) -> Encoding:
        """A new summary for the value, and as the one query that summary beside the prediction, for the policy."""
        known = layer_norm(encoding.summary.detach(), encoding.summary.shape[1:])
        plan = silu(self.planner(torch.cat([known, features, inputs.clock], 1)))
        return replace(encoding, summary=plan, queries=torch.cat([plan, features], 1)[:, None])

    def running(self, inputs: Inputs) -> RunningEncoding:
        """A running sum of the evidence."""
        return _RunningEvidence(self, inputs)

    def measure(self, state: State) -> None:
        """Take the pool's sites and levels, and the results' units."""
        super().measure(state)
        results = self.results_of(state)[state.history_mask]
        self.results.measure(results)
        self.result_range.copy_(torch.stack(results.aminmax()))
        self.designs.measure(state.candidates[0])
        keys, order = self._keys(state.candidates[0].to(self.codes.device)).sort()
        self.bounds.copy_((keys[1:] + keys[:-1]) / 2)
        self.codes.copy_(sites_and_levels(state.candidates[0], self.n_quantities).to(order.device)[order])

    def read(self, state: State, targets: Tensor, whole: bool = True) -> Inputs:
        """The inputs for the pool, which every problem shares. It takes no targets."""
        return self.read_with(state, self._codes_of(state.candidates[:1]))

    def read_with(self, state: State, queries: Tensor) -> Inputs:
        """The inputs, given the pool's sites and levels `queries (1, N, 2)`."""
        clock = self.clock(state)
        none = clock[:, :0]
        return Inputs(
            history=self._codes_of(state.history_x),
            outcomes=self.results(self.results_of(state)).clamp(-20, 20),
            queries=queries.expand(len(state), -1, -1),
            context=none,
            mask=state.history_mask,
            clock=clock,
            outcome_centre=none,
            outcome_scale=none,
            rule_logits=none,
            rows=every_row(state),
            available=state.action_mask,
        )

    def newest_share(self, state: State) -> Tensor:
        """Where the newest result `(B,)` lies in the range of results, from 0 to 1."""
        low, high = self.result_range
        return ((self.results_of(state)[:, -1, 0] - low) / (high - low).clamp_min(1e-30)).clamp(0, 1)

    def _codes_of(self, designs: Tensor) -> Tensor:
        """The site and level `(B, P, 2)` of `designs (B, P, D)`, which are rows of the pool."""
        return self.codes[torch.searchsorted(self.bounds, self._keys(designs))]

    def _keys(self, designs: Tensor) -> Tensor:
        """A number for each of `designs (..., D)` that tells it from the others: a sum with unrelated weights."""
        weights = torch.arange(1, designs.shape[-1] + 1, dtype=torch.float64, device=designs.device).sin()
        return self.designs(designs).double() @ weights


class _RunningEvidence:
    """The encodings along a batch of episodes, in which each result costs one addition."""

    def __init__(self, encoder: SiteEncoder, first: Inputs) -> None:
        self.encoder, self.queries = encoder, first.queries[:1]
        self.total = encoder.sum_evidence(first, first.mask[:, None])  # (E, 1, S, F)

    def __call__(self, state: State) -> tuple[Inputs, Encoding]:
        inputs = self.encoder.read_with(newest_result(state), self.queries)
        newest = self.encoder.sum_evidence(inputs, inputs.mask[:, None])
        totals = self.total + newest.view(len(self.total), -1, *newest.shape[2:])
        self.total = totals[:, :1]
        return inputs.but(mask=state.history_mask), self.encoder.encoding_of(totals.flatten(0, 1))
