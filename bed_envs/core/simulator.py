"""The batched simulator: a `Course` whose results come from a hidden truth."""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from bed_envs.core.costs import affordable, check_allowed, cost_of_action, moved_on, split_stop
from bed_envs.core.course import Course
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task


class Simulator(Course):
    """A batch of episodes that move in step, on the device of their problems.

    With costs or a rule, episodes end at different steps. One that has ended stands still and earns 0.

    Attributes:
        repeated: whether the last action picked a design that was used, not affordable or not allowed, `(B,)`.
        harm: the utility that the designs have really lost so far, `(B,)`.
    """

    task: Task
    _batches = (*Course._batches, "truth")
    _tensors = (*Course._tensors, "repeated", "harm")

    def __init__(self, task: Task, problem: Problem, predictor: Predictor | None = None) -> None:
        check_allowed(task, problem[0])
        super().__init__(task, problem[0], predictor)
        self.truth, self.harm, self.steps_taken = problem[1], self.spent, 0
        self.repeated = torch.zeros_like(self.spent, dtype=torch.bool)

    def with_truth(self, truth: Truth) -> Self:
        """A copy that goes on under another truth."""
        other = copy(self)
        other.truth = truth
        return other

    @property
    def done(self) -> bool:
        """Whether all have ended. With costs or a rule, asking waits for the host."""
        layout = self.task.layout
        return bool(self.ended.all()) if layout.ends_early else self.steps_taken >= layout.horizon

    def step(self, action: Tensor) -> Tensor:
        """Run rows `(B,)` or points `(B, D)`. The reward `(B,)` is the unclipped DUG, less the price and the harm."""
        task = self.task
        told, cost, tries = _run(task, self.state, self.truth, action, self.budget, self.spent.unsqueeze(1))
        reward, ran = self._advance(told, cost, tries), told.history_mask.select(1, -1)
        self.repeated = ~ran if tries is None else tries ^ ran
        if task.layout.has_harm:
            self.harm = self.harm + task.harm(self.truth, self._last_designs(told))[:, 0] * ran
        self.steps_taken += 1
        return reward

    def scores(self) -> dict[str, Tensor]:
        """The expected and realised utility, the charges and the task's metrics, each `(B,)`. For evaluation only."""
        layout, utility = self.task.layout, self.task.utility.realised(self.decision, self.state, self.truth)
        scores = {"expected_utility": self.expected_utility, "utility": utility}
        if layout.costed:
            scores |= {"net_utility": utility - self.charge(self.spent), "cost": self.cost, "spent": self.spent}
        if layout.has_harm:
            scores |= {"net_utility": scores.get("net_utility", utility) - self.harm, "harm": self.harm}
        return scores | self.task.metrics(self.decision, self.state, self.truth)


def advance(task: Task, state: State, truth: Truth, action: Tensor) -> tuple[State, Tensor]:
    """A step with no belief and no reward, for trying actions: the next state, and the cost `(B,)`."""
    unspent = torch.zeros_like(state.budget_left)
    told, cost, tries = _run(task, state, truth, action, state.budget_left, unspent)
    cost = cost * told.history_mask[:, -1]
    return moved_on(task, told, state.budget_left, cost[:, None], tries), cost


def _run(
    task: Task, state: State, truth: Truth, action: Tensor, budget: Tensor, spent: Tensor
) -> tuple[State, Tensor, Tensor | None]:
    """The state with one more slot, the design's cost, and which episodes try it (None if all must)."""
    layout = task.layout
    if not layout.ends_early:
        return task.observe(state, truth, action), cost_of_action(task, state, action), None
    design, stops = split_stop(action, state)
    tries, cost = (state.steps_left > 0) & ~stops, cost_of_action(task, state, design)
    runs = tries.unsqueeze(1)
    if design.dim() == 1:
        told = task.observe(state.but(action_mask=state.action_mask & runs), truth, design)
        return told.but(action_mask=told.action_mask.where(runs, state.action_mask)), cost, tries
    if layout.costed:
        runs = runs & affordable(cost[:, None], budget, spent)
    if layout.restricted:
        runs = runs & task.allowed(state, design[:, None])
    # A user's function may be a real experiment, so where it costs no wait only the points that count are run.
    rows = runs.nonzero()[:, 0] if design.is_cpu else torch.arange(len(runs), device=design.device)
    y = state.exact_history()[1].new_zeros(len(runs), 1, *layout.result_shape)
    if len(rows):
        y[rows] = task.observe(state[rows], truth[rows], design[rows]).exact_history()[1][:, -1:]
    return state.with_results(design[:, None], y, runs), cost, tries
