"""Training under a delay: a design is credited with the gain of its own result, though that comes steps later."""

import torch
from torch import Tensor

from bed_agents.tndp.train import Trainer
from bed_agents.tndp.training.records import Situation
from bed_envs.core.pending import with_all_results


class LateResults(Trainer):
    """A trainer that measures a step's DUG as if every pending result had come. The policy never sees those early.

    The gains have the same sum as the env's. But a state's value leaves out what its pending results bring, which a
    stop would bring too. So the agent still stops where its value is negative.
    """

    def gain(self, now: Situation, later: Situation) -> Tensor:
        """Eq. 9, between the two situations as they would be after a stop."""
        return super().gain(self._after_stop(now), self._after_stop(later))

    def _after_stop(self, now: Situation) -> Situation:
        state = with_all_results(
            self.task, now.state, now.truth, torch.ones_like(now.state.steps_left, dtype=torch.bool)
        )
        inputs = self.head.training_inputs(self.network.encoder, self.task, state)
        return self.assess(state, now.truth, inputs, self.network(inputs))
