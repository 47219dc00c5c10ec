"""The batched simulator: the only transition and the only Decision Utility Gain in the project."""

from dataclasses import replace

import torch
from torch import Tensor

from bed_envs.core.protocols import Predictor, following
from bed_envs.core.state import Problem
from bed_envs.core.task import Task


class Simulator:
    """A batch of episodes that move in step, on the device of their problems. It never waits for the host.

    Attributes:
        state: what agents see now.
        belief: the predictor's belief about the utility's targets.
        decision: the best decision under that belief.
        expected_utility: its expected utility, `(B,)`.
        repeated: whether the last action picked a used row, `(B,)`.
    """

    def __init__(self, task: Task, problem: Problem, predictor: Predictor | None = None) -> None:
        self.task = task
        self.predictor = following(task.predictor if predictor is None else predictor)
        self.state, self.truth = problem
        self.repeated = torch.zeros_like(self.state.steps_left, dtype=torch.bool)
        self.steps_taken = 0
        self._assess()

    @property
    def done(self) -> bool:
        """Whether the budget is spent."""
        return self.steps_taken >= self.task.layout.horizon

    def step(self, action: Tensor) -> Tensor:
        """Run rows `(B,)` or points `(B, D)`, and return the DUG `(B,)`: the unclipped change in expected utility."""
        state = self.task.observe(self.state, self.truth, action)
        self.state = replace(state, steps_left=state.steps_left - 1)
        self.repeated = ~state.history_mask[:, -1]
        self.steps_taken += 1
        before = self.expected_utility
        self._assess()
        # A predictor may depend on the step, but an experiment that told nothing must pay nothing.
        self.expected_utility: Tensor = torch.where(self.repeated, before, self.expected_utility)
        return self.expected_utility - before

    def scores(self) -> dict[str, Tensor]:
        """The expected and realised utility and the task's own metrics, each `(B,)`. For evaluation only."""
        return {
            "expected_utility": self.expected_utility,
            "utility": self.task.utility.realised(self.decision, self.state, self.truth),
            **self.task.metrics(self.decision, self.state, self.truth),
        }

    @torch.no_grad()
    def _assess(self) -> None:
        self.belief = self.task.utility.believe(self.state, self.predictor)
        self.decision, self.expected_utility = self.task.utility.decide(self.state, self.belief)
