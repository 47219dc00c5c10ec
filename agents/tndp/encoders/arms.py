"""An encoder for choosing among treatments at a point x*: it sums the results of each arm, and all arms share weights.

A design is read by its arm and its offset from x*. Shapes: K arms.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from bed_agents.tndp.encoders.base import Encoder, Encoding, Inputs, RunningEncoding, every_row, mlp, newest_result
from bed_agents.tndp.encoders.scales import Scales
from bed_agents.tndp.settings import Architecture
from bed_envs.core.layout import Layout
from bed_envs.core.state import State

_FIRST_WIDTHS = (0.1, 0.4, 2.0)  # of the kernels before they have learned, in typical distances
_NEAR = 0.02  # a distance that is as good as none
_LOG_WEIGHT_SCALE = 3.0  # so that a precise result soon outweighs the prior a hundred times
_N_KERNELS = len(_FIRST_WIDTHS)
_PRIOR_WEIGHT = 0.1  # of a result of 0 at x*, which every mean holds
_RIDGE = 0.05  # keeps a slope small until results of some weight and scatter support it
_NONE_OPEN = 5.0  # the distance that stands for that of an arm's nearest open row, where it has none


@dataclass(frozen=True)
class ArmInputs(Inputs):
    """Inputs whose `history` holds offsets from x*, and `queries` distances, and then each the arm, one-hot."""

    nearest_open: Tensor  # (B, K), the distance of each arm's nearest row that can still be run


class ComparingArms(Encoder):
    """An encoder whose `Encoding.queries (B, K, W)` are the arms at x*, and whose policy and value compare them."""

    def add_planner(self, width: int, n_prediction_features: int) -> None:
        """Make the layers that `with_prediction` needs."""
        self.summary_width = 2 * width
        self.planner = mlp(n_prediction_features + 1 + self.clock_width, width, width, kind=nn.SiLU)

    def with_prediction(self, encoding: Encoding, features: Tensor, inputs: Inputs) -> Encoding:
        """A new vector for each arm, from its prediction, its nearest open row and the clock; and their summary."""
        assert isinstance(inputs, ArmInputs)
        n_arms = self.layout.n_arms
        clock = inputs.clock[:, None].expand(-1, n_arms, -1)
        of_arms = [features.unflatten(1, (n_arms, -1)), inputs.nearest_open[..., None].sqrt(), clock]
        arms = silu(self.planner(torch.cat(of_arms, -1)))
        return replace(encoding, summary=torch.cat([arms.mean(1), arms.amax(1)], 1), queries=arms)


class ArmEncoder(ComparingArms):
    """A deep set over each arm's results: their means and slopes under learned kernels of the distance from x*.

    An arm's prediction depends on its own results alone.
    """

    first_widths: Tensor

    def __init__(self, layout: Layout, settings: Architecture, n_prediction_features: int) -> None:
        super().__init__(layout, settings)
        width = settings.width
        self.shares_history = not layout.unknown_scale
        self.distances, self.results = Scales(1), Scales(1)
        n_features = _N_KERNELS * (5 + _N_KERNELS)
        self.register_buffer("first_widths", torch.tensor(_FIRST_WIDTHS), persistent=False)
        self.kernels = mlp(2, width // 2, _N_KERNELS, settings.embedder_depth, nn.SiLU)
        self.read_sum = mlp(n_features, width, width, kind=nn.SiLU)
        self.skip = nn.Linear(n_features, width, bias=False)
        self.add_planner(width, n_prediction_features)

    def forward(self, inputs: Inputs) -> Encoding:
        """Embed the results, and sum those of each arm in each state."""
        tokens = self.embed_results(inputs)
        n_episodes, n_slots = tokens.shape[:2]
        masks = inputs.mask.view(n_episodes, len(inputs.mask) // n_episodes, n_slots).float()
        return self.encoding_of((masks @ tokens).flatten(0, 1))

    def embed_results(self, inputs: Inputs) -> Tensor:
        """The history's tokens `(E, C, K x F)`, each in its arm's place: its moments, times each kernel's weight."""
        offset, arm = inputs.history.split([self.layout.context_dim, self.layout.n_arms], -1)
        result, distance = inputs.outcomes, offset.norm(dim=-1, keepdim=True)
        log_weights = self.kernels(torch.cat([distance, (distance + _NEAR).log()], -1))
        weights = (_LOG_WEIGHT_SCALE * log_weights - distance / self.first_widths).clamp(-20, 8).exp()
        moments = torch.cat(
            [torch.ones_like(result), result, result.square(), distance.square(), offset, offset * result], -1
        )
        token = (weights[..., None] * moments[..., None, :]).flatten(2)
        return (arm[..., None] * token[..., None, :]).flatten(2)

    def encoding_of(self, totals: Tensor) -> Encoding:
        """The encoding of states whose tokens sum to `totals (B, K x F)`."""
        features = _local_regression(totals.unflatten(1, (self.layout.n_arms, _N_KERNELS, -1)))
        arms = self.read_sum(features) + self.skip(features)
        return Encoding(arms.mean(1), arms[:, :0], arms)

    def running(self, inputs: Inputs) -> RunningEncoding | None:
        """A running sum, if the tokens never change."""
        return _RunningSums(self, inputs) if self.shares_history else None

    def measure(self, state: State) -> None:
        """Take a typical distance from x* to a row, and the results' units."""
        super().measure(state)
        offsets = state.candidates[..., : self.layout.context_dim] - state.context[:, None]
        self.distances.spread.copy_(offsets.square().sum(2).mean().sqrt().clamp_min(1e-12))
        if not self.layout.unknown_scale:
            self.results.measure(self.results_of(state)[state.history_mask])

    def read(self, state: State, targets: Tensor, whole: bool = True) -> ArmInputs:
        """The inputs for the arms at x*, and for the pool."""
        return self.read_with(state, self.describe(state, state.candidates))

    def read_with(self, state: State, pool: Tensor) -> ArmInputs:
        """The inputs, given the `pool (E, N, 1 + K)` as `describe` gives it."""
        centre, scale = (
            state.outcome_scale() if self.layout.unknown_scale else (self.results.centre, self.results.spread)
        )
        zero = state.context.new_zeros(len(state), self.layout.n_arms)
        return ArmInputs(
            history=self._relative(state, state.history_x),
            outcomes=((self.results_of(state)[..., 0] - centre) / scale).clamp(-10, 10)[..., None],
            queries=pool,
            context=zero[:, :0],
            mask=state.history_mask,
            clock=self.clock(state),
            outcome_centre=zero + centre,
            outcome_scale=zero + scale,
            rule_logits=zero[:, :0],
            rows=every_row(state),
            available=state.action_mask,
            nearest_open=nearest_open(pool, state.action_mask),
        )

    def describe(self, state: State, designs: Tensor) -> Tensor:
        """Each of `designs (B, P, D)` as its distance from x* and its arm, `(B, P, 1 + K)`."""
        offset, arm = self._relative(state, designs).split([self.layout.context_dim, self.layout.n_arms], -1)
        return torch.cat([offset.norm(dim=-1, keepdim=True), arm], -1)

    def _relative(self, state: State, designs: Tensor) -> Tensor:
        """The `designs (B, P, D)` with their covariates counted from x*, in typical distances."""
        covariates, arm = designs.split([self.layout.context_dim, self.layout.n_arms], -1)
        return torch.cat([(covariates - state.context[:, None]) / self.distances.spread, arm], -1)


class _RunningSums:
    """The encodings along a batch of episodes: the pool is described once, and each result costs one addition."""

    def __init__(self, encoder: ArmEncoder, first: Inputs) -> None:
        self.encoder, self.pool = encoder, first.queries
        self.total = first.mask[:, None].float() @ encoder.embed_results(first)  # (E, 1, K x F)

    def __call__(self, state: State) -> tuple[Inputs, Encoding]:
        inputs = self.encoder.read_with(newest_result(state), self.pool)
        tokens = self.encoder.embed_results(inputs) * inputs.mask[..., None]
        totals = self.total + tokens.view(len(self.total), -1, tokens.shape[2])
        self.total = totals[:, :1]
        pool = self.pool if len(self.pool) == len(state) else self.pool.repeat_interleave(totals.shape[1], 0)
        return inputs.but(mask=state.history_mask, queries=pool), self.encoder.encoding_of(totals.flatten(0, 1))


def _local_regression(sums: Tensor) -> Tensor:
    """Features `(B, K, F)` of each arm, from the weighted sums `(B, K, kernels, 4 + 2 G)` of its results' moments.

    Under each kernel: the total weight, the results' mean and variance, and how far from x* they lie. Then, for each
    pair of kernels, how far one's slope moves the other's mean on the way to x*. No feature depends on a direction.
    """
    dim = (sums.shape[3] - 4) // 2
    weight, means = sums[..., :1], sums[..., 1:] / (sums[..., :1] + _PRIOR_WEIGHT)
    result, result_squared, distance_squared, offset, offset_by_result = means.split([1, 1, 1, dim, dim], 3)
    bias_squared = offset.square().sum(3, keepdim=True)
    scatter = (distance_squared - bias_squared).clamp_min(0) + _NEAR**2
    slope = (offset_by_result - offset * result) / (scatter + _RIDGE / (1 + weight))
    moves = (offset[:, :, :, None] * slope[:, :, None]).sum(4).clamp(-3, 3)
    variance = result_squared - result.square()
    spreads = [(bias_squared + _NEAR**2).log() / 4 + 1, scatter.log() / 4 + 1]
    return torch.cat([weight.log1p() / 2, result, variance, *spreads, moves], 3).flatten(2)


def nearest_open(pool: Tensor, available: Tensor) -> Tensor:
    """The least distance `(B, K)` among each arm's `available (B, N)` rows of the described `pool (E, N, 1 + K)`."""
    n_episodes, n_rows, n_arms = len(pool), pool.shape[1], pool.shape[2] - 1
    by_episode = available.view(n_episodes, len(available) // n_episodes, n_rows)
    nearness = (_NONE_OPEN - pool[:, None, :, 0]) * by_episode
    of_arms = nearness[:, :, None] * pool[:, None, :, 1:].mT
    return _NONE_OPEN - pad(of_arms, (0, 1)).amax(3).view(len(available), n_arms)
