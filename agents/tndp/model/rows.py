"""The policy over rows of a pool. `Mixture` has the same methods, for points of a box."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bed_envs.core.state import Batch
from bed_envs.support.seeding import uniform


@dataclass(frozen=True)
class Rows(Batch):
    """A categorical distribution for each state."""

    logits: Tensor  # (B, P), very low where a row is closed

    def sample(self, rng: torch.Generator, count: int) -> Tensor:
        """Distinct rows `(B, count)` in the order of drawing; all of them if there are fewer."""
        gumbel = -(-uniform(rng, *self.logits.shape).clamp_min(1e-20).log()).log()
        return (self.logits + gumbel.to(self.logits.device)).topk(min(count, self.logits.shape[1])).indices

    def log_prob(self, rows: Tensor) -> Tensor:
        """`(B, K)` of `rows (B, K)`."""
        return self.logits.log_softmax(1).gather(1, rows)

    def entropy(self) -> Tensor:
        """`(B,)`."""
        log_prob = self.logits.log_softmax(1)
        return -(log_prob.clamp_min(-30).exp() * log_prob.clamp_min(-30)).sum(1)
