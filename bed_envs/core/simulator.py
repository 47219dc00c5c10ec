"""The batched simulator: a `Course` whose results come from a hidden truth."""

from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_envs.core.actions import BoxActions, PoolActions
from bed_envs.core.constraints import Constraints
from bed_envs.core.costs import CostModel
from bed_envs.core.course import Course
from bed_envs.core.covariates import with_next_subject
from bed_envs.core.observing import run_points, run_rows
from bed_envs.core.pending import observer, with_all_results, with_oldest_result
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task


class Simulator(Course):
    """A batch of simulated episodes, which step together on the device of their problems.

    `step` draws each design's result from the episode's hidden truth, and takes it in as any `Course` does.
    With costs or a rule, episodes end at different steps. One that has ended stands still and earns 0.
    With a delay, a design is paid for at once, and its result is taken in when it arrives.

    Attributes:
        truth: the hidden side of each problem, which no agent sees.
        repeated: whether the last action was wasted on a design that was used, not affordable or not allowed, `(B,)`.
        harm: the utility that the designs have really lost so far, `(B,)`.
        observed: after a `step`, a state whose history ends in that step's designs, whether or not they are pending.
    """

    task: Task
    observed: State
    _batches = (*Course._batches, "truth")
    _tensors = (*Course._tensors, "repeated", "harm")

    def __init__(self, task: Task, problem: Problem, predictor: Predictor | None = None) -> None:
        state, truth = problem
        Constraints.of(task).check_allowed(state)
        super().__init__(task, state, predictor)
        self.truth = truth
        self.steps_taken = 0
        self.harm = torch.zeros_like(self.spent)
        self.repeated = torch.zeros_like(self.spent, dtype=torch.bool)

    def with_truth(self, truth: Truth) -> Self:
        """A copy that goes on under another truth."""
        other = copy(self)
        other.truth = truth
        return other

    @property
    def done(self) -> bool:
        """Whether every episode has ended. With costs or a rule, asking on a GPU waits for the device."""
        layout = self.task.layout
        return bool(self.ended.all()) if layout.ends_early else self.steps_taken >= layout.horizon

    def step(self, action: Tensor) -> Tensor:
        """Run rows `(B,)` or points `(B, D)`, and return the reward `(B,)`: the DUG, less price x cost and the harm."""
        observed, cost, goes_on = _run(self.task, self.state, self.truth, action, self.budget, self.spent)
        reward, self.observed = self._advance(observed, cost, goes_on), observed
        ran = observed.history_mask.select(1, -1)
        self.repeated = ~ran if goes_on is None else goes_on ^ ran
        harm = self.charges.true_harm(self.truth, observed)
        if harm is not None:
            self.harm = self.harm + harm
        self.steps_taken += 1
        return reward

    def scores(self) -> dict[str, Tensor]:
        """The expected and realised utility, the charges and the task's metrics, each `(B,)`. For evaluation only."""
        utility = self.task.utility.realised(self.decision, self.state, self.truth)
        scores = {"expected_utility": self.expected_utility, "utility": utility}
        net_utility = utility
        if self.task.layout.costed:
            net_utility = net_utility - self.charge(self.spent)
            scores |= {"net_utility": net_utility, "cost": self.cost, "spent": self.spent}
        if self.task.layout.has_harm:
            scores |= {"net_utility": net_utility - self.harm, "harm": self.harm}
        return scores | self.task.metrics(self.decision, self.state, self.truth)

    def _next_state(self, observed: State, spent: Tensor, goes_on: Tensor | None) -> tuple[State, Tensor]:
        if not (self.task.layout.delay or self.task.layout.covariate_dim):
            return super()._next_state(observed, spent, goes_on)
        state = _after_arrivals(self.constraints, self.task, observed, self.truth, self.budget, spent, goes_on)
        return state, state.history_mask.sum(1) > self.state.history_mask.sum(1)


class SimulatedStep(NamedTuple):
    """A step of each episode, with no belief and no reward."""

    state: State  # the next
    paid: Tensor  # (B,), the cost
    observed: State  # the last slot of its history has the design, and is masked where none was run


def advance(task: Task, state: State, truth: Truth, action: Tensor) -> tuple[State, Tensor]:
    """A simulated step that computes no belief and no reward: the next state, and the cost that was paid, `(B,)`."""
    return simulate_step(task, state, truth, action)[:2]


def simulate_step(task: Task, state: State, truth: Truth, action: Tensor) -> SimulatedStep:
    """`advance`, which also tells what was run. With a delay, the next state's history doesn't."""
    budget = state.budget_left
    observed, cost, goes_on = _run(task, state, truth, action, budget, spent=budget.new_zeros(len(state)))
    paid = cost * observed.history_mask[:, -1]
    later = _after_arrivals(Constraints.of(task), task, observed, truth, budget, paid[:, None], goes_on)
    return SimulatedStep(later, paid, observed)


def _after_arrivals(
    constraints: Constraints,
    task: Task,
    observed: State,
    truth: Truth,
    budget: Tensor,
    spent: Tensor,
    goes_on: Tensor | None,
) -> State:
    """The state for the next step, with the result that is due and the next subject, as in `Constraints.after_step`.

    An episode that can't go on first waits for all its results. It then ends, unless they open a design again.
    """

    def count_step(state: State) -> State:
        return constraints.after_step(state, budget, spent, goes_on)

    def next_state(state: State) -> State:
        return count_step(with_next_subject(task.layout, state, truth, goes_on, count_step))

    if not task.layout.delay:
        return next_state(observed)
    state = with_oldest_result(task, observed.with_last_pending(), truth)
    later = next_state(state)
    waits = (later.steps_left <= 0) & (later.n_pending() > 0)
    if waits.any():
        later = next_state(with_all_results(task, state, truth, waits))
    return later.packed(observed.history_mask.shape[1])  # one more slot a step, which a pending design will fill


class _Experiment(NamedTuple):
    """What came of one action in each episode."""

    observed: State  # with one more slot of history, which is masked where no experiment was run
    cost: Tensor  # (B,), of the design, whether or not it was run
    goes_on: Tensor | None  # (B,), the episodes that had not ended and did not stop; None if none can end early


def _run(task: Task, state: State, truth: Truth, action: Tensor, budget: Tensor, spent: Tensor) -> _Experiment:
    """Run each episode's action, unless the episode has ended, the action is stop, or its design is closed."""
    if not task.layout.ends_early:
        return _Experiment(observer(task)(state, truth, action), spent, None)  # with no costs, `spent` is zeros
    if action.dim() == 1:  # a box is trained on as a pool of sampled points, so the action says which it is
        return _run_rows(task, state, truth, action)
    return _run_points(task, state, truth, action, budget, spent.unsqueeze(1))


def _run_rows(task: Task, state: State, truth: Truth, action: Tensor) -> _Experiment:
    """The action mask already holds the budget and the rule, and a masked row gives no result."""
    rows, stops = PoolActions.split_stop(action, state)
    goes_on = (state.steps_left > 0) & ~stops
    cost = CostModel.of(task).spending(state, rows.unsqueeze(1)).squeeze(1)
    return _Experiment(run_rows(observer(task), state, truth, rows, goes_on), cost, goes_on)


def _run_points(task: Task, state: State, truth: Truth, action: Tensor, budget: Tensor, spent: Tensor) -> _Experiment:
    """A point gives a result only if the budget covers it and the rule allows it."""
    points, stops = BoxActions.split_stop(action, state)
    goes_on = (state.steps_left > 0) & ~stops
    cost_model = CostModel.of(task)
    cost = cost_model.spending(state, points[:, None])
    runs = goes_on.unsqueeze(1) & cost_model.covers(cost, budget, spent) & task.permits(state, points[:, None])
    return _Experiment(run_points(observer(task), state, truth, points, runs[:, 0]), cost.squeeze(1), goes_on)
