"""An agent's next action, as a function of the study so far and not of how often it was asked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bed_agents.core.outsiders import Outsider, as_agent
from bed_envs.core.costs import check_allowed, split_stop
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError


class Adviser:
    """An agent that draws at random, or has a memory, is taken through every earlier state first, as in an episode."""

    def __init__(self, agent: Any, task: Task) -> None:
        self.task, self.agent = task, as_agent(agent, task)
        self._first_luck = self.agent.rng.get_state()
        self.forget()

    def forget(self) -> None:
        """Start again, since the study's past has changed."""
        self._luck, self._seen = self._first_luck, 0
        self._answers: dict[int, Tensor] = {}

    @torch.no_grad()
    def next_design(self, states: Sequence[State]) -> Tensor | None:
        """The row `()` or point `(D,)` to run in the last of a study's `states`, or None to stop."""
        state = states[-1]
        check_allowed(self.task, state)
        if state.steps_left[0] <= 0:
            return None
        if len(states) not in self._answers:
            self._answers[len(states)] = self._act(states)
        design, stops = split_stop(self._answers[len(states)], state)
        if stops[0]:
            return None
        is_open = self.task.allowed(state, design[:, None]) if design.dim() == 2 else state.action_mask[:, design]
        if not is_open.all():
            raise BedError(
                f"Row {len(states) - 1} of the study: the agent found no design that is allowed, affordable and not "
                "used up. Check that the task's rule allows one, or choose another agent."
            )
        return design[0]

    def _act(self, states: Sequence[State]) -> Tensor:
        agent, due = self.agent, states[self._seen :]
        if len(due) > 1 and not isinstance(agent, Outsider):
            agent.rng.set_state(self._luck)
            action = agent.act(due[-1], deterministic=True)
            if agent.rng.get_state().equal(self._luck):  # it drew nothing, so the earlier steps can't matter
                return action
        agent.rng.set_state(self._luck)
        *_, action = (agent.act(state, deterministic=True) for state in due)
        self._luck, self._seen = agent.rng.get_state(), len(states)
        return action
