"""An agent of your own: query the row farthest from every result so far."""

import torch

from bed_agents import PoolAgent, register_agent
from bed_agents.core.needs import POOL
from bed_envs import State, Task


class Farthest(PoolAgent):
    """A space-filling rule."""

    needs = (POOL,)

    def __init__(self, task: Task, p: float = 2.0) -> None:
        self.p = p

    def score(self, state: State) -> torch.Tensor:
        """Each candidate's distance to the nearest result, `(B, N)`."""
        distance = torch.cdist(state.candidates, state.history_x, self.p).masked_fill(~state.history_mask[:, None], 1e9)
        return torch.nn.functional.pad(distance, (0, 1), value=1e9).amin(2)


register_agent("farthest", Farthest)
