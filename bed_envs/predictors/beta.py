"""The exact posterior of yes/no outcomes under several treatments."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.protocols import Results
from bed_envs.core.state import Belief, State


@dataclass(frozen=True)
class BetaRates:
    """Each arm's success rate is uniform at first, and so Beta(1 + successes, 1 + failures). A design is one-hot."""

    label = "exact posterior"

    def counts(self, state: State) -> tuple[Tensor, Tensor]:
        """Each arm's successes `(B, K)` and failures `(B, K)`, in float64."""
        outcomes = torch.stack([state.history_y, state.history_mask.float() - state.history_y], 1)
        successes, failures = (outcomes @ state.history_x).double().unbind(1)
        return successes, failures

    def __call__(self, state: State, targets: Tensor) -> Belief:
        """The belief about the rates of the arms `targets (B, M, K)`. The noise is that of one patient's outcome."""
        arm = targets.argmax(2)
        successes, failures = (count.gather(1, arm) for count in self.counts(state))
        total = successes + failures + 2
        mean = (successes + 1) / total
        var = mean * (1 - mean) / (total + 1)
        return Belief(mean, var, total * var)

    def imagine(self, state: State, designs: Tensor) -> Results:
        """A failure or a success."""
        chance = self(state, designs).mean
        outcomes = torch.arange(2.0, device=chance.device).expand(*chance.shape, 2)
        return Results(outcomes, torch.stack([1 - chance, chance], 2))
