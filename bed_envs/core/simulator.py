"""The batched simulator: the only transition and the only Decision Utility Gain in the project."""

from copy import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from bed_envs.core.costs import affordable, funded, split_stop, within_budget
from bed_envs.core.protocols import Predictor, following
from bed_envs.core.state import Belief, Problem, State
from bed_envs.core.task import Task

_BATCHES = ("state", "truth", "belief")
_TENSORS = ("decision", "expected_utility", "repeated", "cost", "spent", "budget")


class Simulator:
    """A batch of episodes that move in step, on the device of their problems. A step never waits for the host.

    With costs, episodes end at different steps. One that has ended stands still and earns 0.

    Attributes:
        state: what agents see now.
        belief: the predictor's belief about the utility's targets.
        decision: the best decision under that belief.
        expected_utility: its expected utility, `(B,)`.
        repeated: whether the last action picked a row that was used or not affordable, `(B,)`.
        cost: of the last step, `(B,)`; `spent` is the total. Both stay 0 on a task without costs.
    """

    belief: Belief

    def __init__(self, task: Task, problem: Problem, predictor: Predictor | None = None) -> None:
        self.task = task
        self.predictor = following(task.predictor if predictor is None else predictor)
        self.state, self.truth = funded(task, problem[0]), problem[1]
        self.repeated = torch.zeros_like(self.state.steps_left, dtype=torch.bool)
        self.cost = self.spent = torch.zeros_like(self.repeated, dtype=torch.float64)
        self.budget = self.state.budget_left.double()
        self.steps_taken = 0
        self._assess()

    @property
    def ended(self) -> Tensor:
        """Which episodes have ended, `(B,)`."""
        return self.state.steps_left <= 0

    @property
    def done(self) -> bool:
        """Whether all have ended. With costs, asking waits for the host."""
        return bool(self.ended.all()) if self.task.layout.costed else self.steps_taken >= self.task.layout.horizon

    def step(self, action: Tensor) -> Tensor:
        """Run rows `(B,)` or points `(B, D)`. The reward `(B,)` is the unclipped DUG, less price x cost."""
        self.steps_taken += 1
        if self.task.layout.costed:
            return self._step_at_a_cost(action)
        state = self.task.observe(self.state, self.truth, action)
        self.state = replace(state, steps_left=state.steps_left - 1)
        self.repeated = ~state.history_mask[:, -1]
        before = self.expected_utility
        self._assess()
        # A predictor may depend on the step, but an experiment that told nothing must pay nothing.
        self.expected_utility: Tensor = torch.where(self.repeated, before, self.expected_utility)
        return self.expected_utility - before

    def scores(self) -> dict[str, Tensor]:
        """The expected and realised utility, the costs and the task's own metrics, each `(B,)`. For evaluation only."""
        layout, utility = self.task.layout, self.task.utility.realised(self.decision, self.state, self.truth)
        scores = {"expected_utility": self.expected_utility, "utility": utility}
        if layout.costed:
            net = utility - (layout.price or 0.0) * self.spent
            scores |= {"net_utility": net, "cost": self.cost, "spent": self.spent}
        return scores | self.task.metrics(self.decision, self.state, self.truth)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """A simulator of some of the episodes."""
        part = copy(self)
        vars(part).update({name: getattr(self, name)[rows] for name in _BATCHES + _TENSORS})
        return part

    def put(self, rows: Tensor, other: Self) -> None:
        """Replace the episodes `rows (R,)` by the R of `other`. It waits for the host."""
        width = max(int(each.state.history_mask.sum(1).max()) for each in (self, other))
        self.state = self.state.packed(width).put(rows, other.state.packed(width))
        self.truth, self.belief = self.truth.put(rows, other.truth), self.belief.put(rows, other.belief)
        vars(self).update({name: getattr(self, name).index_put((rows,), getattr(other, name)) for name in _TENSORS})

    def _step_at_a_cost(self, action: Tensor) -> Tensor:
        design, stops = split_stop(action, self.state)
        tries = ~(self.ended | stops)
        state, cost = self._run_rows(design, tries) if design.dim() == 1 else self._run_points(design, tries)
        ran = state.history_mask[:, -1]
        self.repeated, self.cost = tries & ~ran, cost.double() * ran
        self.spent = self.spent + self.cost
        state = replace(state, steps_left=(state.steps_left - 1) * tries)
        self.state = within_budget(self.task, state, self.budget, self.spent[:, None])
        decision, before = self.decision, self.expected_utility
        self._assess()
        self.decision: Tensor = self.decision.where(ran.view(-1, *[1] * (decision.dim() - 1)), decision)
        self.expected_utility = self.expected_utility.where(ran, before)
        return self.expected_utility - before - ((self.task.layout.price or 0.0) * self.cost).to(before.dtype)

    def _run_rows(self, rows: Tensor, tries: Tensor) -> tuple[State, Tensor]:
        state, tries = self.state, tries[:, None]
        told = self.task.observe(replace(state, action_mask=state.action_mask & tries), self.truth, rows)
        available = told.action_mask.where(tries, state.action_mask)
        return replace(told, action_mask=available), state.costs.gather(1, rows[:, None])[:, 0]

    def _run_points(self, points: Tensor, tries: Tensor) -> tuple[State, Tensor]:
        state, cost = self.state, self.task.cost_of(points[:, None])
        runs = tries[:, None] & affordable(cost, self.budget, self.spent[:, None])
        # A user's function may be a real experiment, so where it costs no wait only the points that count are run.
        rows = runs.nonzero()[:, 0] if points.is_cpu else torch.arange(len(runs), device=points.device)
        y = torch.zeros_like(cost, dtype=state.history_y.dtype)
        if len(rows):
            y[rows] = self.task.observe(state[rows], self.truth[rows], points[rows]).history_y[:, -1:]
        return state.with_results(points[:, None], y, runs), cost[:, 0]

    @torch.no_grad()
    def _assess(self) -> None:
        self.belief = self.task.utility.believe(self.state, self.predictor)
        self.decision, self.expected_utility = self.task.utility.decide(self.state, self.belief)
