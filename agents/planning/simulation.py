"""What a rule is worth on a model, by simulating whole studies with the task's own posterior. It is slow and sure."""

from typing import Any

import torch
from torch import Tensor

from bed_agents.planning.appraisal import Wanted
from bed_agents.planning.planner import Planner
from bed_envs.core.course import Course
from bed_envs.core.state import State, take
from bed_envs.support.seeding import stream

WORLDS, MOST_STEPS = 16, 100


def simulated_worth(agent: Planner, state: State, steps: int) -> tuple[Tensor, Tensor]:
    """The mean `(1,)` of the rewards that `agent` sums to in up to so many more `steps`, and its standard error."""
    task: Any = agent.task
    truths = task.utility.believe(state, task.predictor).thinned(WORLDS)[0]
    course, rng = Course(task, state[state.steps_left.new_zeros(WORLDS)]), stream(0, "simulated studies")
    totals, goes_on = torch.zeros_like(course.spent), ~course.ended
    for _ in range(min(steps, MOST_STEPS)):
        found = agent.appraise(course.state, Wanted.NOTHING)
        goes_on = goes_on & ~course.ended & (found.worth > (0 if task.layout.can_stop else -torch.inf))
        if not goes_on.any():
            break
        chosen = found.design[:, None]
        designs = chosen if task.layout.continuous else take(course.state.candidates, chosen)
        totals = totals + course.record(found.design, task.model.sample(truths, designs, rng)[:, 0]) * goes_on
    return totals.mean(0, keepdim=True), totals.std(0, keepdim=True) / WORLDS**0.5
