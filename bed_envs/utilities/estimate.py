"""The decision is an estimate of one number."""

from torch import Tensor

from bed_envs.core.state import Belief, State, Truth
from bed_envs.core.utility import Utility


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
