"""A task of your own: choose the dose with the best effect net of its cost, after five noisy trials."""

import torch

from bed_envs import GP, Belief, Layout, Problem, State, Task, Truth, Utility, register_task
from bed_envs.support.seeding import normal, uniform

DOSES = torch.linspace(0, 1, 21, dtype=torch.float32)[None, :, None]  # (1, N, D)


class NetBenefit(Utility):
    """The decision is one dose. It earns that dose's effect, less a cost of 0.5 for each unit."""

    def targets(self, state: State) -> torch.Tensor:
        """The designs whose outcomes matter, `(B, M, D)`."""
        return state.candidates

    def best(self, belief: Belief) -> tuple[torch.Tensor, torch.Tensor]:
        """The best decision under a belief, and its expected utility."""
        value, dose = (belief.mean - 0.5 * DOSES[..., 0].to(belief.mean)).max(1)
        return dose, value

    def realised(self, decision: torch.Tensor, state: State, truth: Truth) -> torch.Tensor:
        """What the decision really earns."""
        return (truth.values - 0.5 * state.candidates[..., 0]).gather(1, decision[:, None])[:, 0]


class DoseFinding(Task):
    """The effect is a logistic curve with a random midpoint and height."""

    def __init__(self, horizon: int = 5) -> None:
        self.layout = Layout(design_dim=1, n_candidates=21, horizon=horizon)
        self.utility, self.predictor = NetBenefit(), GP()

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw `size` problems, with the noise of every trial that might be run."""
        doses = DOSES.to(rng.device).expand(size, -1, -1)
        effect = uniform(rng, size, 1, low=0.3) * torch.sigmoid(15 * (doses[..., 0] - uniform(rng, size, 1)))
        return Problem(State.start(doses, self.layout.horizon), Truth.of(effect + 0.05 * normal(rng, size, 21), effect))


register_task("DoseFinding-v0", DoseFinding)
