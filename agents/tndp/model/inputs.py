"""From a state to the network's inputs. Nothing here has parameters, so a rollout computes it once for all epochs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_agents.acquisition.improvement import log_expected_improvement
from bed_agents.tndp.options import Settings
from bed_envs.core.layout import Layout
from bed_envs.core.state import Batch, State
from bed_envs.core.utility import with_each_arm
from bed_envs.predictors.gp.model import Surrogate
from bed_envs.predictors.gp.posterior import Posterior

GP_FEATURES, COST_FEATURES = 6, 2


@dataclass(frozen=True)
class Inputs(Batch):
    """The four token sets. The Q queries are the prediction set (the targets) and then the query set (the pool)."""

    history: Tensor  # (B, C, F), features of the designs, with the treatment last
    outcomes: Tensor  # (B, C)
    mask: Tensor  # (B, C)
    queries: Tensor  # (B, Q, F)
    context: Tensor  # (B, F) when it is a design, else (B, G)
    steps_left: Tensor  # (B,)
    anchor: Tensor  # (B, Q, 3): the mean, deviation and logit that the heads correct

    def padded(self, capacity: int) -> "Inputs":
        """The same inputs with masked history slots added up to `capacity`."""
        extra = (0, capacity - self.mask.shape[1])
        history = pad(self.history, (0, 0, *extra))
        return replace(self, history=history, outcomes=pad(self.outcomes, extra), mask=pad(self.mask, extra))


@dataclass(frozen=True)
class Featuriser:
    """Builds `Inputs` for one layout. `gp` is the GP behind the `gp_features` setting."""

    layout: Layout
    settings: Settings
    gp: Surrogate | None

    @property
    def arms(self) -> int:
        """The treatment columns at the end of the features."""
        return self.layout.n_arms * self.settings.designs

    @property
    def width(self) -> int:
        """F, without the treatment."""
        layout, settings = self.layout, self.settings
        relative = (layout.context_dim + 1) * (layout.context_is_design and settings.relative)
        columns = layout.design_dim - layout.n_arms + relative
        extra = GP_FEATURES * (self.gp is not None) + COST_FEATURES * layout.costed
        return columns * settings.designs + settings.relative + extra

    def __call__(self, state: State, targets: Tensor, pool: Tensor, posterior: Posterior | None = None) -> Inputs:
        """Inputs for `targets (B, M, D)` and `pool (B, P, D)`. Pass the state's posterior to save a fit."""
        queries = torch.cat([targets, pool], 1)
        is_target = (torch.arange(queries.shape[1], device=queries.device) < targets.shape[1]).float()
        shift, scale = state.outcome_scale() if self.layout.unknown_scale else (0.0, 1.0)
        features, zero = self._describe(state, queries, is_target), torch.zeros_like(queries[..., 0])
        history, context = self._describe(state, state.history_x), state.context
        anchor = torch.stack([zero + shift, zero + scale, zero], -1)
        if self.layout.context_is_design:
            context = self._describe(state, pad(context, (0, self.layout.n_arms))[:, None])[:, 0]
        if self.gp is not None:
            extra, anchor = self._from_gp(posterior or self.gp.fit(state), state, queries, is_target)
            features, history = torch.cat([extra, features], -1), pad(history, (GP_FEATURES, 0))
            context = pad(context, (GP_FEATURES * self.layout.context_is_design, 0))
        if self.layout.costed:
            features, history = (
                torch.cat([_of_costs(state, targets, pool), features], -1),
                pad(history, (COST_FEATURES, 0)),
            )
            context = pad(context, (COST_FEATURES * self.layout.context_is_design, 0))
        outcomes = (state.history_y - shift) / scale * state.history_mask
        return Inputs(history, outcomes, state.history_mask, features, context, state.steps_left, anchor)

    def _describe(self, state: State, designs: Tensor, is_target: Tensor | float = 0.0) -> Tensor:
        parts = [(torch.zeros_like(designs[..., 0]) + is_target)[..., None]] * self.settings.relative
        if self.settings.designs and self.settings.relative and self.layout.context_is_design:
            offset = designs[..., : self.layout.context_dim] - state.context[:, None]
            parts += [offset, 0.5 * (offset.square().sum(-1, keepdim=True) + 1e-3).log()]
        return torch.cat([*parts, designs if self.settings.designs else designs[..., :0]], -1)

    def _from_gp(self, posterior: Posterior, state: State, queries: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
        """Features `(B, Q, 6)` in units of the outcomes' scale, and the anchor `(B, Q, 3)`.

        A design is summed up by the gap that its result must cross to change the decision, and by how far that result
        can move it. Expected improvement of the two is the anchor's logit.
        """
        belief, scale = posterior.marginals(queries), posterior.scale
        sd = (belief.var + belief.noise * (1 - is_target)).sqrt().clamp_min(1e-4 * scale)
        if self.layout.ranks:
            gap, reach = belief.mean - state.kth_best(self.layout.k), sd
        else:
            arms = with_each_arm(state.context, self.layout.n_arms)
            mean = posterior.marginals(arms).mean
            reach, arm = (posterior.covariance(arms, queries).abs().float() / sd[:, None]).max(1)
            top = mean.topk(min(2, mean.shape[1])).values
            margin = torch.where(mean == top[:, :1], top[:, :1] - top[:, -1:], top[:, :1] - mean)
            gap = -margin.gather(1, arm)
        gap, reach = gap / scale, (reach / scale).clamp_min(1e-4)
        logit = log_expected_improvement(gap, reach)
        logit = -8 * torch.asinh(-logit / 8)  # keeps the order of hopeless rows, at a size that a network can correct
        noise_share = belief.noise / (belief.var + belief.noise).clamp_min(1e-30)
        features = [(belief.mean - posterior.shift) / scale, (sd / scale).log(), gap, (gap / reach).asinh(), logit / 4]
        anchor = torch.stack([*posterior.untempered(belief.mean, sd), logit], -1)
        return torch.stack([*features, noise_share], -1).clamp(-10, 10).to(queries), anchor.to(queries)


def _of_costs(state: State, targets: Tensor, pool: Tensor) -> Tensor:
    """Features `(B, Q, 2)`: a row's cost over the dearest, and the log of how many such the budget covers."""
    costs = state.costs if pool.shape[1] == state.costs.shape[1] > 0 else torch.ones_like(pool[..., 0])
    dearest = pad(costs, (0, 1), value=1e-30).amax(1, keepdim=True)
    covered = (state.budget_left / costs.clamp_min(1e-30)).clamp_max(1000)
    return pad(torch.stack([costs / dearest, covered.log1p() / 2], -1), (0, 0, targets.shape[1], 0))
