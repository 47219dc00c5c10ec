"""The utility u(y, a) of the final decision: the best decision under a belief, and what a decision really earns."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Belief, State, Truth

EXCLUDED = -1e30  # the mean of a row that can't be recommended


class Utility(ABC):
    """A decision problem about the outcomes of M targets. A subclass gives `targets`, `best` and `realised`.

    `best` is Eq. 4 of Huang et al. (2024): the decision a that maximises E[u(y, a)] under the belief about y.
    """

    is_binary = False  # the realised utility is 1 for a right decision and 0 for a wrong one
    needs_belief = True  # false if the decision rests on the results alone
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
        """The best decision and its expected utility `(B,)`. Unlike `best`, it may also use the measured results."""
        return self.best(belief)

    def believe(self, state: State, predictor: Predictor) -> Belief:
        """The predictor's belief about the targets; an empty one when the decision needs none."""
        if not self.needs_belief:
            return Belief(*[state.context[:, :0]] * 3)
        return predictor(state, self.targets(state))

    def summary(self, state: State, belief: Belief, predictor: Predictor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance `(B, Q)` of what the decision depends on, which `belief=True` shows.

        `belief` is what `believe` gave. A decision that needs none still depends on what its targets would give.
        """
        if not self.needs_belief:
            belief = predictor(state, self.targets(state))
        return belief.mean, belief.var

    def summary_size(self, state: State) -> int:
        """Q, the number of quantities in a `summary`. Only the shapes of `state` count."""
        return self.targets(state).shape[1]

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """The mean log density `(B,)` of the targets' true values: a check on the predictor."""
        return replace(belief, noise=torch.zeros_like(belief.noise)).log_density(truth.values).mean(1)


def with_each_arm(x: Tensor, n_arms: int) -> Tensor:
    """Covariates `(..., G)` under every treatment, `(..., K, G + K)`; with no treatments, `(..., 1, G)`."""
    if n_arms == 0:
        return x[..., None, :]
    arms = torch.eye(n_arms, device=x.device, dtype=x.dtype).expand(*x.shape[:-1], -1, -1)
    return torch.cat([x[..., None, :].expand(*x.shape[:-1], n_arms, -1), arms], -1)
