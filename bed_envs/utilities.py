"""Utilities: from a belief to a decision and its expected utility, and from the truth to the realised utility."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from bed_envs.errors import BedError, check_choice
from bed_envs.state import Belief, Predictor, State, Truth, take

EXCLUDED = -1e30  # the mean of a row that can't be recommended


class Utility(ABC):
    """A decision problem about M targets. A subclass gives `targets`, `best` and `realised`."""

    is_binary = False  # the realised utility is 1 for a right decision and 0 for a wrong one
    needs_belief = True
    label = "utility"  # for the axes of figures

    @abstractmethod
    def targets(self, state: State) -> Tensor:
        """The designs `(B, M, D)` whose outcomes the decision depends on."""

    @abstractmethod
    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The best decision and its expected utility `(B,)`. Look-ahead agents call it on imagined beliefs too."""

    @abstractmethod
    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """What the decision really earns, `(B,)`."""

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """`best`, after taking into account what the state shows directly."""
        return self.best(belief)

    def believe(self, state: State, predictor: Predictor) -> Belief:
        """The predictor's belief about the targets; an empty one when the decision needs none."""
        if not self.needs_belief:
            return Belief(*[state.history_y[:, :0]] * 3)
        return predictor(state, self.targets(state))

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """The mean log density `(B,)` of the targets' true values: a check on the predictor."""
        return replace(belief, noise=torch.zeros_like(belief.noise)).log_density(truth.values).mean(1)


def with_each_arm(x: Tensor, n_arms: int) -> Tensor:
    """Covariates `(..., G)` under every treatment, `(..., K, G + K)`; with no treatments, `(..., 1, G)`."""
    if n_arms == 0:
        return x[..., None, :]
    arms = torch.eye(n_arms, device=x.device, dtype=x.dtype).expand(*x.shape[:-1], -1, -1)
    return torch.cat([x[..., None, :].expand(*x.shape[:-1], n_arms, -1), arms], -1)


def normal_cdf(z: Tensor) -> Tensor:
    """The standard normal distribution function, accurate in the lower tail."""
    return 0.5 * torch.erfc(z * -math.sqrt(0.5))


@cache
def _quadrature(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    node = math.sqrt(0.6) / 2
    rule = [-5.0, -2.5, -0.8, 0.8, 2.5, 5.0], [0.5 - node, 0.5, 0.5 + node], [5 / 18, 8 / 18, 5 / 18]
    breaks, nodes, weights = (torch.tensor(part, device=device) for part in rule)
    return breaks, nodes, weights


def probability_best(mean: Tensor, var: Tensor) -> Tensor:
    """P(arm k is the largest) `(..., K)` for independent Gaussians: the integral of pdf_k times the others' cdfs.

    Gauss-Legendre runs between breakpoints taken from every arm, so a narrow arm is resolved as well as a wide one.
    """
    arms = mean.shape[-1]
    step = max((1 << 18 if mean.is_cpu else 1 << 26) // (18 * arms**2), 1)  # there are about 18 K nodes for each arm
    parts = zip(mean.reshape(-1, arms).split(step), var.reshape(-1, arms).split(step), strict=True)
    return torch.cat([_probability_best(*part) for part in parts]).view_as(mean)


def _probability_best(mean: Tensor, var: Tensor) -> Tensor:
    breaks, nodes, weights = _quadrature(mean.device)
    sd = var.clamp_min(1e-30).sqrt()
    unit = sd.amax(-1, keepdim=True)
    mean = ((mean - mean.amax(-1, keepdim=True)) / unit).clamp_min(-50)[..., None]
    sd = (sd / unit).clamp_min(1e-4)[..., None]
    edges = (mean + sd * breaks).flatten(-2).sort(-1).values
    width = edges.diff(dim=-1)[..., None]
    z = (((edges[..., :-1, None] + width * nodes).flatten(-2)[..., None, :] - mean) / sd).clamp(-8, 8)
    cdf = normal_cdf(z)
    joint = cdf.prod(-2, keepdim=True) * (width * weights).flatten(-2)[..., None, :]
    mass = ((-0.5 * z.square()).exp() / cdf * joint).sum(-1) / sd[..., 0]
    return mass / mass.sum(-1, keepdim=True)


class LogScore(Utility):
    """Predict the measurement at x*. The decision is (mean, variance), worth minus its entropy."""

    label = "log density at x*"

    def targets(self, state: State) -> Tensor:
        """The point x*, `(B, 1, D)`."""
        return state.context[:, None]

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The predictive `(B, 2)` and minus its entropy."""
        var = belief.var + belief.noise
        return torch.cat([belief.mean, var], -1), -0.5 * (2 * math.pi * math.e * var[:, 0]).log()

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The log density of y*."""
        mean, var = decision.split(1, -1)
        return Belief(mean, var, torch.zeros_like(var)).log_density(truth.values)[:, 0]

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """The log density of y*, which is noisy."""
        return belief.log_density(truth.values)[:, 0]


@dataclass(frozen=True)
class BestArm(Utility):
    """Name the treatment with the largest noise-free outcome at x*. It earns 1 if right."""

    n_arms: int
    is_binary = True
    label = "share of correct decisions"

    def targets(self, state: State) -> Tensor:
        """x* under each treatment, `(B, K, D)`."""
        return with_each_arm(state.context, self.n_arms)

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The arm most likely to be best `(B,)`, and that probability."""
        value, arm = probability_best(belief.mean, belief.var).max(-1)
        return arm, value

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """1 if no arm is better."""
        return (truth.values.gather(1, decision[:, None])[:, 0] == truth.values.amax(1)).float()


@dataclass(frozen=True)
class BestPayoff(Utility):
    """Choose one of K treatments, and earn its payoff. The targets are the payoffs."""

    n_arms: int
    is_binary: bool = False
    label = "payoff of the treatment"

    def targets(self, state: State) -> Tensor:
        """Designs `(B, K, D)` that hold nothing but the treatment."""
        blank = state.candidates.new_zeros(len(state), state.candidates.shape[2] - self.n_arms)
        return with_each_arm(blank, self.n_arms)

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The treatment with the largest expected payoff `(B,)`, and that payoff."""
        value, arm = belief.mean.max(-1)
        return arm, value

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The treatment's true payoff."""
        return truth.values.gather(1, decision[:, None])[:, 0]


@dataclass(frozen=True)
class TopPredicted(Utility):
    """Name the k pool rows with the largest predicted values. If `exact`, a measured row stands at its result."""

    k: int
    exact: bool = True
    label = "sum of the top k"

    def targets(self, state: State) -> Tensor:
        """The pool, `(B, N, D)`."""
        return state.candidates

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The rows `(B, k)`, best first, and the sum of their means."""
        top = belief.mean.topk(self.k, -1)
        return top.indices, top.values.sum(-1)

    def settle(self, state: State, belief: Belief) -> Belief:
        """The belief with padding excluded and, if `exact`, measured rows at their results."""
        seen, values = state.observed()
        known = seen & self.exact
        mean = torch.where(known, values, belief.mean).masked_fill(~(seen | state.action_mask), EXCLUDED)
        return Belief(mean, belief.var * ~known, belief.noise)

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The top k of the settled belief."""
        return self.best(self.settle(state, belief))

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The sum of the rows' true values."""
        return truth.values.gather(1, decision).sum(1)

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """The mean log density of the outcomes that are still hidden; NaN if there is no belief."""
        if not self.needs_belief:
            return torch.full_like(truth.values[:, 0], math.nan)
        return belief.log_density(truth.outcomes).masked_fill(~state.action_mask, math.nan).nanmean(1)


@dataclass(frozen=True)
class TopObserved(TopPredicted):
    """Name the k best rows that have been measured. It needs no predictor."""

    needs_belief = False

    def settle(self, state: State, belief: Belief) -> Belief:
        """Measured rows at their results, and all others excluded."""
        seen, values = state.observed()
        return Belief(values.masked_fill(~seen, EXCLUDED), torch.zeros_like(values), torch.zeros_like(values))


@dataclass(frozen=True)
class BestPoint(TopObserved):
    """Name the best point of a box that has been measured."""

    k: int = 1
    label = "best value found"

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """The point `(B, D)` and its value."""
        value, slot = state.history_y.masked_fill(~state.history_mask, EXCLUDED).max(1, keepdim=True)
        return take(state.history_x, slot)[:, 0], value[:, 0]

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The best result, which has no noise."""
        return state.kth_best(1)[:, 0]


def top_k(k: int, recommend: str, n_initial: int, exact: bool = True) -> TopPredicted:
    """The top-k utility for `recommend="predicted"` or `"observed"`."""
    check_choice("value of recommend", recommend, ["predicted", "observed"])
    if recommend == "predicted":
        return TopPredicted(k, exact)
    if n_initial < k:
        raise BedError(f'recommend="observed" needs k={k} results from the start. Set n_initial to at least {k}.')
    return TopObserved(k)


class SquaredError(Utility):
    """Estimate one number that is not the outcome of any design, such as an integral."""

    label = "minus the squared error"

    def targets(self, state: State) -> Tensor:
        """A blank design `(B, 1, D)` that stands for the number."""
        return state.history_x.new_zeros(len(state), 1, state.history_x.shape[2])

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The mean `(B,)`, and minus the variance."""
        return belief.mean[:, 0], -belief.var[:, 0]

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """Minus the squared error."""
        return -(decision - truth.values[:, 0]).square()
