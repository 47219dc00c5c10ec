"""An agent's next action, as a function of the study so far and not of how often it was asked."""

from typing import Any

import torch
from torch import Tensor

from bed_agents.core.agent import legible
from bed_agents.core.outsiders import Outsider, as_agent
from bed_agents.core.registry import make_agent
from bed_agents.experiment.live.progress import Progress
from bed_agents.planning.planner import Planner
from bed_envs.core.costs import rule_leaves_a_design, split_stop
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError


class Adviser:
    """An agent that draws at random, or has a memory, is taken through every earlier state first, as in an episode."""

    def __init__(self, agent: Any, task: Task) -> None:
        self.task, self.agent = task, as_agent(agent, task)
        self._first_luck = self._luck = self.agent.rng.get_state()
        self._seen: Progress | None = None  # the study that the agent has been taken through; `_luck` is as after it
        self._answer: tuple[State, Tensor] | None = None
        self._worth: tuple[State, tuple[float, float]] | None = None

    @torch.no_grad()
    def next_design(self, progress: Progress) -> Tensor | None:
        """The row `()` or point `(D,)` to run next, or None to stop."""
        state = progress.now.state
        if is_over(self.task, state):
            return None
        if self._answer is None or self._answer[0] is not state:
            self._answer = state, self._act(progress)
        design, stops = split_stop(self._answer[1], state)
        if stops[0]:
            return None
        is_open = self.task.allowed(state, design[:, None]) if design.dim() == 2 else state.action_mask[:, design]
        if not is_open.all():
            raise BedError(
                "the agent found no design that is allowed, affordable and not used up. Check that the rule `allowed` "
                "permits one, or choose another agent."
            )
        return design[0]

    def worth(self, state: State) -> tuple[float, float]:
        """What going on gains and its Monte Carlo standard error: by the agent if it plans, else by `lookahead`."""
        if is_over(self.task, state):
            return 0.0, 0.0
        if self._worth is None or self._worth[0] is not state:
            planner: Any = self.agent if isinstance(self.agent, Planner) else make_agent("lookahead", self.task)
            found = planner.appraise(legible(self.task, state))
            self._worth = state, (float(found.worth), float(found.error))
        return self._worth[1]

    def _act(self, progress: Progress) -> Tensor:
        if self._seen is None or not progress.continues(self._seen):  # the past has been corrected
            self._luck, self._seen = self._first_luck, None
        agent = self.agent
        states_due = progress.now.runs + 1 if self._seen is None else progress.now.runs - self._seen.now.runs
        if states_due > 1 and not isinstance(agent, Outsider):
            agent.rng.set_state(self._luck)
            action = agent.act(legible(self.task, progress.now.state), deterministic=True)
            if agent.rng.get_state().equal(self._luck):  # it drew nothing, so the earlier steps can't matter
                return action
        agent.rng.set_state(self._luck)
        for state in progress.states(self._seen):
            action = agent.act(legible(self.task, state), deterministic=True)
        self._luck, self._seen = agent.rng.get_state(), progress
        return action


def is_over(task: Task, state: State) -> bool:
    """Whether the horizon, the budget, the pool or the task's rule leaves nothing to run."""
    if state.steps_left[0] <= 0:
        return True
    return not (rule_leaves_a_design(task, state) if task.layout.continuous else state.action_mask).any()
