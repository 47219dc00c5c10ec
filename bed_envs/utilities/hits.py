"""There is no decision: each hit that is found earns 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility


@dataclass(frozen=True)
class Hits(Utility):
    """The sum of the results after the first, which is the hit that the search starts from."""

    needs_belief = False
    label = "hits found"

    def targets(self, state: State) -> Tensor:
        """The pool, `(B, N, D)`."""
        return state.candidates

    def best(self, belief: Belief) -> tuple[Tensor, Tensor]:
        """The number of hits `(B,)` among results that are known, as a whole number and as their worth."""
        found = belief.mean.sum(-1)
        return found.long(), found

    def decide(self, state: State, belief: Belief) -> tuple[Tensor, Tensor]:
        """Count the hits."""
        results = state.history_y[:, 1:]
        return self.best(Belief(results, torch.zeros_like(results), torch.zeros_like(results)))

    def realised(self, decision: Tensor, state: State, truth: Truth) -> Tensor:
        """The same count."""
        return decision.float()

    def log_likelihood(self, belief: Belief, state: State, truth: Truth) -> Tensor:
        """NaN, since no belief is kept."""
        return torch.full_like(state.steps_left, math.nan, dtype=torch.float32)
