"""The sequential design process: a result comes in, the belief is updated, and the reward is the gain in utility."""

from copy import copy
from typing import Any, Self

import torch
from torch import Tensor

from bed_envs.core.charges import Charges
from bed_envs.core.constraints import Constraints
from bed_envs.core.gain import decision_utility_gain, step_reward
from bed_envs.core.protocols import Predictor, following
from bed_envs.core.state import Belief, State
from bed_envs.core.task import Brief
from bed_envs.support.dtypes import hold_dtype


class Course:
    """A batch of studies in progress: each one's history, its belief, and the best decision under that belief.

    It is the decision process of Huang et al. (2024), Section 3. `record` appends a design and its result to the
    history, finds the best decision again (Eq. 4), and returns the Decision Utility Gain (Eq. 5) less any charges.
    It needs no truth, so the results may come from a `Simulator` or from a real experiment.

    No tensor is changed in place, so `copy.copy` gives a snapshot.

    Attributes:
        state: the history, and all else that an agent may know.
        belief: the predictor's belief about the outcomes that the decision depends on.
        decision: the best decision under that belief.
        expected_utility: that decision's expected utility, `(B,)`.
        cost: the cost of the last step, `(B,)`; `spent` is the total. Both stay 0 on a task without costs.
        budget: the most that each study may spend in all, `(B, 1)`; it has no columns on a task without costs.
        expected_harm: the total that the rewards have been charged for harm, `(B,)`.
    """

    belief: Belief
    decision: Tensor
    expected_utility: Tensor

    # Beside the state, the attributes that have a row for each study.
    _batches: tuple[str, ...] = ("belief",)
    _tensors: tuple[str, ...] = ("decision", "expected_utility", "cost", "spent", "budget", "expected_harm")

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        hold_dtype(cls)

    def __init__(self, task: Brief, state: State, predictor: Predictor | None = None) -> None:
        self.task = task
        self.predictor = following(task.predictor if predictor is None else predictor)
        self.charges = Charges(task)
        self.constraints = Constraints.of(task)
        self.cost_model = self.constraints.cost_model
        self.state = self.constraints.start(state)
        self.budget = self.state.budget_left.double()
        self.cost = self.spent = self.expected_harm = torch.zeros_like(state.steps_left, dtype=torch.float64)
        self.belief, self.decision, self.expected_utility = self._assess(self.state)

    @property
    def ended(self) -> Tensor:
        """Which studies have ended, `(B,)`."""
        return self.state.steps_left <= 0

    def is_exhausted(self) -> Tensor:
        """Where `(B,)` the horizon, the budget, the pool or the task's rule leaves nothing to run."""
        return self.ended | ~self.constraints.any_open(self.state)

    def record(self, design: Tensor, result: Tensor) -> Tensor:
        """Take in one experiment of each study, and return the reward `(B,)`.

        What was really run always counts, even if the budget, the rule or the horizon had closed it.

        Args:
            design: rows of the pool `(B,)`, or points of the box `(B, D)`. A point may be followed by its exact
                value in the user's units, `(B, 2 D)`, as in `State.with_results`.
            result: `(B,)`, or `(B, R)` if a result is several numbers. One in float64 keeps all its digits.
        """
        observed, costs = self._with_results(design[:, None], result[:, None])
        return self._advance(observed, costs[:, 0])

    def with_subject(self, covariates: Tensor) -> Self:
        """A copy in which the next design of each real study is for a subject with these `covariates (B, V)`."""
        course, state = copy(self), self.state.with_subject(covariates)
        n_started = state.history_mask.sum(1) + state.n_pending()
        steps_left = (self.task.layout.capacity - n_started).clamp_min(0)  # though the last subject was too dear
        course.state = self.constraints.applied(state.but(steps_left=steps_left), self.budget, self.spent[:, None])
        return course

    def with_pending(self, design: Tensor) -> Self:
        """A copy in which each study has run a `design`, as in `record`, whose result is still to come.

        The design takes its step and is paid for. The belief and the decision stay as they are.
        """
        course = copy(self)
        observed, costs = self._with_results(design[:, None], self.state.blank_results(1))
        course.spent = self.spent + costs[:, 0].double()
        course.state = self.constraints.after_step(observed.with_last_pending(), self.budget, course.spent[:, None])
        return course

    def charge(self, cost: Tensor) -> Tensor:
        """Price x `cost (B,)`, in units of utility."""
        return self.charges.priced(self.state, cost)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        """Some of the studies."""
        part = copy(self)
        for name in ("state", *self._batches, *self._tensors):
            setattr(part, name, getattr(self, name)[rows])
        return part

    def put(self, rows: Tensor, other: Self) -> None:
        """Replace the studies `rows (R,)` by the R studies of `other`. On a GPU it waits for the device."""
        states = self.state, other.state
        width = max(int((state.history_mask.sum(1) + state.n_pending()).max()) for state in states)
        self.state = self.state.packed(width).put(rows, other.state.packed(width))
        for name in self._batches:
            setattr(self, name, getattr(self, name).put(rows, getattr(other, name)))
        for name in self._tensors:
            setattr(self, name, getattr(self, name).index_put((rows,), getattr(other, name)))

    def _advance(self, observed: State, cost: Tensor, goes_on: Tensor | None = None) -> Tensor:
        """Take one step, and return its reward `(B,)`. Only the fast path has a step of its own.

        Args:
            observed: the state with one more slot of history, which is masked where no experiment was run.
            cost: what each study's design costs if it was run, `(B,)`.
            goes_on: which studies have not stopped, as in `Constraints.after_step`.
        """
        ran = observed.history_mask.select(1, -1)

        # Pay for the experiment.
        paid, spent, priced_cost = self.cost, self.spent, None
        if self.task.layout.costed:
            paid = (cost * ran).double()
            spent = spent + paid
            priced_cost = self.charge(paid)

        # Close the designs that are no longer open, and decide again.
        state, has_news = self._next_state(observed, spent.unsqueeze(1), goes_on)
        belief, decision, expected_utility = self._reassess(state, has_news)
        gain = decision_utility_gain(self.expected_utility, expected_utility)

        # Harm is charged as it was expected before the result was known.
        harm = self.charges.expected_harm(self.state, self.belief, observed)
        if harm is not None:
            self.expected_harm = self.expected_harm + harm

        self.state, self.cost, self.spent = state, paid, spent
        self.belief, self.decision, self.expected_utility = belief, decision, expected_utility
        return step_reward(gain, priced_cost, harm)

    def _next_state(self, observed: State, spent: Tensor, goes_on: Tensor | None) -> tuple[State, Tensor]:
        """The state in which the next design is chosen, and which studies `(B,)` have a new result in it."""
        return self.constraints.after_step(observed, self.budget, spent, goes_on), observed.history_mask.select(1, -1)

    def _assess(self, state: State) -> tuple[Belief, Tensor, Tensor]:
        """The belief given a state's history, the best decision under it (Eq. 4), and that one's expected utility."""
        with torch.set_grad_enabled(False):  # in a third of the time of `no_grad`
            belief = self.task.utility.believe(state, self.predictor)
            decision, expected_utility = self.task.utility.decide(state, belief)
        return belief, decision, expected_utility

    def _reassess(self, state: State, has_news: Tensor) -> tuple[Belief, Tensor, Tensor]:
        """`_assess`, except that a study keeps its expected utility unless it `has_news (B,)`: a new result.

        A learned predictor may depend on the number of steps left, and a wasted step must still earn nothing.
        """
        costed = self.task.layout.costed
        cases = set(has_news.tolist()) if has_news.is_cpu else {True, False}  # a GPU would wait to look
        if cases == {False} and costed:
            return self.belief, self.decision, self.expected_utility
        belief, decision, expected_utility = self._assess(state)
        if cases == {True}:
            return belief, decision, expected_utility
        if costed:  # a study that has ended keeps the decision that it ended with
            decision = decision.where(has_news.view(-1, *[1] * (decision.dim() - 1)), self.decision)
        return belief, decision, expected_utility.where(has_news, self.expected_utility)

    def _with_results(self, designs: Tensor, results: Tensor) -> tuple[State, Tensor]:
        """The state with the `results (B, P, ...)` of rows `(B, P)` or points `(B, P, ...)`, and their costs."""
        state = self.state.keeping_digits() if results.dtype == torch.float64 else self.state
        if designs.dim() == 3:
            costs = self.cost_model.spending(state, self.task.readable_points(designs))
            return state.with_results(state.for_subject(designs), results), costs
        unmasked = state.but(action_mask=state.action_mask.scatter(1, designs, True))
        observed = unmasked.with_row_results(designs, results, self.task.layout.repeats)
        return observed, self.cost_model.spending(state, designs)
