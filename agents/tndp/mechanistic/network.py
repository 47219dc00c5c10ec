"""The network: TNDP's transformer over the history, with mixtures for the parameters and for the next design."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bed_agents.baselines.scales import Scales
from bed_agents.tndp.mechanistic.mixture import Mixture, head_size
from bed_agents.tndp.model.encoder import HIDDEN, Encoder
from bed_agents.tndp.model.network import mlp
from bed_agents.tndp.options import Settings
from bed_envs.core.layout import Layout
from bed_envs.core.model import Draws, Mechanistic
from bed_envs.core.state import State, take
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import sobol

BELIEF_COMPONENTS, DRAWS_EACH, FREE_COMPONENTS = 8, 32, 4


class Outputs(NamedTuple):
    """The heads' outputs. Both mixtures are in standardised units."""

    belief: Mixture
    policy: Mixture
    stop: Tensor  # (B,), a logit
    value: Tensor  # (B,)


@dataclass(frozen=True)
class Featuriser:
    """Turns standardised results into the tokens' inputs."""

    layout: Layout
    settings: Settings

    def __call__(self, state: State, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The global token's inputs `(B, 2 D + 6)` and the history's `(B, C, 3 D + 6)`, from `y (B, C, 2)`."""
        results = torch.cat([x, y], 2) * state.history_mask[..., None]
        landmarks = take(pad(results, (0, 0, 1, 0)), _landmark_slots(state))
        relative = [_relative(results, landmark[:, None]) for landmark in landmarks.unbind(1)]
        clock = torch.stack([state.history_mask.sum(1), state.steps_left], 1) / self.layout.horizon
        return torch.cat([2 * clock.clamp_max(1) - 1, landmarks.flatten(1)], 1), torch.cat([results, *relative], 2)


class ModelNetwork(nn.Module):
    """The global token gives the belief, the value and a few free components of the policy.

    Each result gives one more component, anchored at its own design, and also sees its place relative to the latest
    design and to that of the largest result. So the policy can work at scales far finer than the box.
    """

    prior_mean: Tensor
    prior_sd: Tensor
    relabellings: Tensor

    def __init__(self, layout: Layout, settings: Settings, parameters: int, relabellings: int) -> None:
        super().__init__()
        self.featuriser = Featuriser(layout, settings)
        width, dim = settings.width, layout.design_dim
        self.scales = Scales(dim)
        self.register_buffer("prior_mean", torch.zeros(parameters))
        self.register_buffer("prior_sd", torch.ones(parameters))
        self.register_buffer("relabellings", torch.zeros(relabellings, parameters, dtype=torch.long))
        overall, each = 2 + 2 * (dim + 2), 3 * (dim + 2)  # the heads read their token's inputs too, and so start sooner
        self.embed_result = mlp(each, 2 * width, width, settings.embedder_depth)
        self.embed_global = mlp(overall, width, width, settings.embedder_depth)
        self.encoder = Encoder(width, settings.layers, settings.heads, settings.feedforward, settings.norm_first)
        self.prediction_head = mlp(width + overall, 4 * width, BELIEF_COMPONENTS * head_size(parameters))
        self.free_head = mlp(width + overall, 4 * width, FREE_COMPONENTS * head_size(dim))
        self.anchored_head = mlp(width + each, width, head_size(dim))
        self.value_head = mlp(width + overall, width, 2)

    def measure(self, task: Mechanistic) -> None:
        """Take the units of designs, results and parameters from the task."""
        prior = task.model.prior
        self.scales.measure(task)
        self.prior_mean.copy_(prior.mean)
        self.prior_sd.copy_(prior.sd)
        self.relabellings.copy_(prior.relabellings)

    def forward(self, state: State) -> Outputs:
        """One pass over the global token and the history."""
        dim, mask = self.featuriser.layout.design_dim, state.history_mask
        if state.history_x.shape[2] != dim:
            raise BedError(f"These weights take designs of {dim} columns, not {state.history_x.shape[2]}.")
        x = self.scales.designs(state.history_x)
        overall, results = self.featuriser(state, x, self.scales.results(state.history_y))
        tokens = torch.cat([self.embed_global(overall)[:, None], self.embed_result(results)], 1)
        first, history = self.encoder.linear_pass(tokens, pad(mask, (1, 0), value=True)).split([1, x.shape[1]], 1)
        first = torch.cat([first, overall[:, None]], 2)

        belief = self.prediction_head(first).view(len(x), BELIEF_COMPONENTS, -1)
        free = self.free_head(first).view(len(x), FREE_COMPONENTS, -1)
        policy = torch.cat([free, self.anchored_head(torch.cat([history, results], 2))], 1)
        anchors, hidden = pad(x, (0, 0, FREE_COMPONENTS, 0)), pad(~mask, (FREE_COMPONENTS, 0)) * HIDDEN
        value, stop = self.value_head(first)[:, 0].unbind(1)
        return Outputs(
            belief=Mixture.from_head(belief, torch.zeros_like(self.prior_sd).expand(*belief.shape[:2], -1)),
            policy=Mixture.from_head(policy, anchors, hidden),
            stop=3 * (stop - 1),  # else it would stop at once, and never learn what going on is worth
            value=value,
        )

    def predictor(self) -> "MixturePredictor":
        """The prediction head."""
        return MixturePredictor(self)

    def log_policy(self, policy: Mixture, state: State, designs: Tensor) -> Tensor:
        """The log density `(B, Q)` of points `(B, Q, D)`; or the log chance of rows `(B, Q)` among those available."""
        if designs.dim() == 3:
            return policy.log_density(self.scales.designs(designs))
        return self.row_logits(policy, state).gather(1, designs)

    def row_logits(self, policy: Mixture, state: State) -> Tensor:
        """The log chance `(B, N)` of each row of a pool, in proportion to the policy's density at its design."""
        logits = policy.log_density(self.scales.designs(state.candidates)).clamp_min(-1e6)
        return logits.masked_fill(~state.action_mask, HIDDEN).log_softmax(1)

    def designs(self, policy: Mixture, state: State, levels: Tensor) -> Tensor:
        """The policy's draws at uniform `levels (B, Q, 1 + D)`: rows `(B, Q)`, or points, perhaps outside the box."""
        count = state.action_mask.shape[1]
        if not count:
            return self.scales.natural(policy.quantiles(levels))
        total = self.row_logits(policy, state).exp().cumsum(1)
        return torch.searchsorted(total, levels[..., 0].clamp_min(1e-6) * total[:, -1:]).clamp_max(count - 1)

    def log_posterior(self, belief: Mixture, points: Tensor) -> Tensor:
        """The belief's log density `(B, S)` at the prior's `points (B, S, P)`, averaged over their relabellings."""
        relabelled = (points[..., self.relabellings] - self.prior_mean) / self.prior_sd
        each = belief.log_density(relabelled.flatten(1, 2)).unflatten(1, relabelled.shape[1:3])
        return each.logsumexp(2) - math.log(len(self.relabellings)) - self.prior_sd.log().sum()


def _landmark_slots(state: State) -> Tensor:
    """One more than the slots `(B, 2)` of the latest and of the largest result; 0 where there is no result."""
    mask = state.history_mask
    latest = pad(mask.cumsum(1) * mask, (1, 0)).argmax(1)
    largest = pad(state.history_y.masked_fill(~mask, -math.inf), (1, 0), value=-1e30).argmax(1)
    return torch.stack([latest, largest], 1)


def _relative(results: Tensor, landmark: Tensor) -> Tensor:
    """The offset from a landmark on a log scale, the log of its length, and the difference in results."""
    offset, rise, _ = (results - landmark).split([results.shape[2] - 2, 1, 1], 2)
    log_length = (offset.square().sum(2, keepdim=True) + 1e-5).log()
    return torch.cat([(30 * offset).asinh() / 2, log_length / 4 + 1, rise], 2)


class MixturePredictor:
    """A network's prediction head as a `Predictor`: fixed quasi-random draws of each component, with its share."""

    label = "TNDP"
    gives_draws = True

    def __init__(self, network: ModelNetwork) -> None:
        self.network = network
        noise = torch.special.ndtri(sobol(DRAWS_EACH // 2, len(network.prior_sd))).float()
        self._noise = torch.cat([noise, -noise]).repeat(BELIEF_COMPONENTS, 1)

    @torch.no_grad()
    def __call__(self, state: State, targets: Tensor | None = None) -> Draws:
        """The belief about the parameters, on the state's device."""
        network, device = self.network, self.network.prior_sd.device
        belief = network(state.to(device)).belief
        components = (torch.arange(len(self._noise), device=device) // DRAWS_EACH).expand(len(belief), -1)
        points = network.prior_mean + network.prior_sd * belief.place(components, self._noise.to(device)).clamp(-7, 7)
        weights = belief.log_shares.exp().gather(1, components) / DRAWS_EACH
        return Draws.of(points, weights, network.log_posterior(belief, points)).to(state.history_x.device)
