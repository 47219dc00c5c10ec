"""An agent in a live study. Its action depends on the study so far, and not on how often it was asked."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bed_agents.baselines.believer import Believer
from bed_agents.baselines.lookahead import Lookahead
from bed_agents.core.agent import Agent, state_for_agent
from bed_agents.core.external import ExternalAgent, as_agent
from bed_agents.core.registry import make_agent
from bed_agents.experiment.live.course import LiveCourse
from bed_agents.experiment.live.progress import Progress
from bed_agents.experiment.live.subjects import Subject
from bed_agents.planning.batches import BatchSearch
from bed_agents.planning.boxes import nearest_affordable
from bed_agents.planning.planner import Planner
from bed_envs.core.constraints import Constraints
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.memory import LastCall
from bed_envs.support.progress import saying_if_slow
from bed_envs.support.seeding import stream

_N_TYPICAL = 8  # subjects who stand for the next while that one is not known, in a plan of one step


class Worth(NamedTuple):
    """The expected gain from going on, less its price and harm, and its Monte Carlo standard error."""

    value: float
    standard_error: float


class LiveAgent:
    """Wraps an agent. One that draws at random or has a memory first replays the earlier states, as in an episode.

    With designs pending there is no such episode. Its random numbers then follow from how many designs were started.
    """

    def __init__(self, agent: Any, task: Task) -> None:
        self.task, self.agent = task, as_agent(agent, task)
        self._initial_rng, self._seed = self.agent.rng.get_state(), self.agent.rng.initial_seed()
        self._replayed: Progress | None = None  # the study whose states the agent has been through
        self._rng = self._initial_rng  # as it was after that
        self._action = LastCall(self._act, key=_present_state)
        self._worth = LastCall(self._appraise, key=_state_of)
        self._batch_planners: dict[int, Planner] = {}

    @torch.no_grad()
    def next_action(self, progress: Progress, course: LiveCourse) -> Tensor | None:
        """The row `()` or point `(D,)` to run next, or None to stop. `course` has any pending designs and subject."""
        if course.is_exhausted():
            return None
        design = self._open_design(course.state, self._action(progress, course.state))
        return None if design is None else design[0]

    @torch.no_grad()
    def next_batch(self, course: LiveCourse, size: int, subjects: Sequence[Subject] | None) -> list[Tensor]:
        """`size` rows or points. A planner gives all or none, and another agent those up to where it would stop."""
        covariates = None if subjects is None else torch.stack([each.encoded for each in subjects])[None]
        search = BatchSearch(course, size, covariates)
        if isinstance(self.agent, Planner):
            designs, pays = search.by_planner(self._planner_for(size))
            return [design[0] for design in designs] if pays else []
        designs = search.by_agent(lambda state: self._open_design(state, self._act_afresh(state)))
        return [design[0] for design in designs]

    @torch.no_grad()
    def goes_on(self, progress: Progress, course: LiveCourse) -> bool:
        """Whether it would run another design: on a task with covariates, for any of some typical subjects."""
        if not self.task.layout.covariate_dim:
            return self.next_action(progress, course) is not None
        typical = _typical_states(course, self.agent)
        states = (typical[place : place + 1] for place in range(len(typical)))
        return any(self._open_design(state, self._act_afresh(state)) is not None for state in states)

    def worth(self, course: LiveCourse) -> Worth:
        """What going on is worth: by the agent's best plan if it plans, and otherwise by that of `lookahead`."""
        return Worth(0.0, 0.0) if course.is_over else self._worth(course)

    def steps_valued(self, course: LiveCourse) -> int | None:
        """How many steps the plan behind `worth` has, if the study has more left."""
        if not isinstance(self.agent, Planner):
            return None
        n_planned, n_left = (int(each.plan_length(course.state)) for each in (self.agent, Lookahead(self.task)))
        return n_planned if n_planned < n_left else None

    @saying_if_slow("Simulating the rest of the study, to say what going on is worth...")
    def _appraise(self, course: LiveCourse) -> Worth:
        """With covariates it is the mean over typical subjects, of whom those that don't pay need not be taken."""
        planner: Any = self.agent if isinstance(self.agent, Planner) else make_agent("lookahead", self.task)
        if not self.task.layout.covariate_dim:
            appraisal = planner.appraise(state_for_agent(self.task, course.state))
            return Worth(float(appraisal.worth), float(appraisal.error))
        appraisal = planner.appraise(_typical_states(course, planner))
        worths = appraisal.worth
        if self.task.layout.can_stop and (worths > 0).any():
            worths = worths.clamp_min(0)
        between_subjects = worths.std(correction=0) / len(worths) ** 0.5
        return Worth(float(worths.mean()), float(appraisal.error.mean().hypot(between_subjects)))

    def _open_design(self, state: State, action: Tensor) -> Tensor | None:
        """The row `(1,)` or point `(1, D)` of an action, or None for a stop.

        A point that is allowed but too dear gives way to the nearest that the budget covers.
        """
        design, stops = self.task.layout.actions.split_stop(action, state)
        if stops[0]:
            return None
        constraints = Constraints.of(self.task)
        if design.dim() == 2 and self.task.permits(state, design[:, None]):
            design = nearest_affordable(self.task, state, design)
        if not constraints.is_open(state, design[:, None]).all():
            raise BedError(
                "the agent found no design that is allowed, affordable and not used up. Check that the rule `allowed` "
                "permits one, or choose another agent."
            )
        return design

    def _planner_for(self, size: int) -> Planner:
        assert isinstance(self.agent, Planner)
        if size not in self._batch_planners:
            self._batch_planners[size] = self.agent.in_batches_of(size)
        return self._batch_planners[size]

    def _act(self, progress: Progress, state: State) -> Tensor:
        if state.n_pending().any():
            return self._act_afresh(state)
        if self._replayed is None or not progress.continues(self._replayed):  # the past has been corrected
            self._rng, self._replayed = self._initial_rng, None
        agent, n_runs = self.agent, progress.now.n_runs
        n_new_states = n_runs + 1 if self._replayed is None else n_runs - self._replayed.now.n_runs
        if n_new_states > 1 and not isinstance(agent, ExternalAgent):
            agent.rng.set_state(self._rng)
            action = agent.act(state_for_agent(self.task, state), deterministic=True)
            if agent.rng.get_state().equal(self._rng):  # it drew nothing, so the earlier steps can't matter
                return action
        agent.rng.set_state(self._rng)
        for each in chain(progress.states(since=self._replayed), [state]):
            action = agent.act(state_for_agent(self.task, each), deterministic=True)
        self._rng, self._replayed = agent.rng.get_state(), progress
        return action

    def _act_afresh(self, state: State) -> Tensor:
        """The action in a state that no replay leads to."""
        agent: Agent = self._planner_for(1) if isinstance(self.agent, Planner) else self.agent
        n_started = int(state.history_mask.sum() + state.n_pending())
        agent.rng.set_state(stream(self._seed, "designs started", n_started).get_state())
        self._replayed = None  # whatever the agent remembers is no longer that of the study's rows
        if not agent.reads_pending:
            agent = Believer(self.task, agent)
        return agent.act(state_for_agent(self.task, state), deterministic=True)


def _typical_states(course: LiveCourse, agent: Agent) -> State:
    """The study with some subjects for whom a design is open. The longer the plan, the less its first one matters."""
    n_steps = int(agent.plan_length(course.state)) if isinstance(agent, Planner) else 1
    typical = course.for_typical_subjects()
    places = (~typical.is_exhausted()).nonzero()[:, 0]
    count = min(math.ceil(_N_TYPICAL / max(n_steps, 1)), len(places))
    return typical.state[places[((torch.arange(count) + 0.5) * len(places) / max(count, 1)).long()]]


def _present_state(progress: Progress, state: State) -> list[State]:
    return [state]


def _state_of(course: LiveCourse) -> list[State]:
    return [course.state]
