"""Diagnosis-v0: yes/no tests from one fixed panel, and then a treatment."""

from __future__ import annotations

from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from bed_envs.core.layout import Layout
from bed_envs.core.rounding import is_narrow
from bed_envs.core.state import Belief, Problem, State, Truth, one_hot_start
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import JointDraws, Unknowns, Vocabulary
from bed_envs.predictors.enumerated.panel import Panel
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import categorical, uniform
from bed_envs.utilities.payoff import BestPayoff

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def default_panel() -> Panel:
    """A panel built so that looking ahead matters: the subtype test is useless alone, but says which assays to trust.

    Six independent bits: a subtype, markers a and b, whose pair names the right treatment, and three bystanders.
    The tests: the subtype; for each marker, one assay for each subtype and two general tests; each bystander.
    """
    bits = np.array(list(product([0, 1], repeat=6)))
    subtype, a, b, *bystanders = bits.T
    chance = np.array([0.5, 0.52, 0.47, 0.5, 0.5, 0.5])

    def positive_chance(bit: np.ndarray, accuracy: float | np.ndarray) -> np.ndarray:
        return np.where(bit, accuracy, 1 - accuracy)

    tests = [positive_chance(subtype, 0.97)]
    for marker, general in ((a, (0.78, 0.74)), (b, (0.77, 0.75))):
        tests += [positive_chance(marker, np.where(subtype == kind, 0.97, 0.5)) for kind in (0, 1)]
        tests += [positive_chance(marker, accuracy) for accuracy in general]
    tests += [positive_chance(bit, 0.99) for bit in bystanders]
    return Panel.checked(positive_chance(bits, chance).prod(1), np.array(tests), np.eye(4)[2 * a + b])


class Diagnosis(Task):
    """Choose a treatment after a few yes/no tests, each run at most once. The predictor is the exact posterior.

    A hidden state comes from `prior (H,)`, test j is positive with probability `p_positive (N, H)`, and a treatment
    earns `utility (H, K)`. A design is the test, one-hot, and then K zeros; an outcome is 0 or 1.
    """

    def __init__(self, prior: Any = None, p_positive: Any = None, utility: Any = None, horizon: int = 3) -> None:
        given = [part is not None for part in (prior, p_positive, utility)]
        if any(given) and not all(given):
            raise BedError("A panel needs all three of prior, p_positive and utility.")
        self.panel = self.predictor = Panel.checked(prior, p_positive, utility) if any(given) else default_panel()
        tests, payoffs = len(self.panel.p_positive), self.panel.utility
        arms = payoffs.shape[1]
        self.layout = Layout(design_dim=tests + arms, n_arms=arms, n_candidates=tests, horizon=horizon)
        self.utility = BestPayoff(arms, is_binary=bool(((payoffs == 0) | (payoffs == 1)).all()))
        numbers = torch.cat([self.panel.prior, self.panel.p_positive.flatten(), payoffs.flatten()])
        self.identity = {"panel": crc32((numbers * 1e6).round().long().numpy().tobytes())}

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw patients, and what each test would say about them."""
        hidden = categorical(rng, self.panel.to(rng.device).prior.log().expand(size, -1))
        return Problem(one_hot_start(self.layout, size, rng.device), self._truth(hidden, rng))

    def with_parameters(self, problem: Problem, parameters: Any, rng: torch.Generator) -> Problem:
        """Fix the hidden state by its number, or draw it from a `Categorical` over the states."""
        size, states = len(problem.state), len(self.panel.prior)
        if isinstance(parameters, Categorical) and parameters.logits.shape == (states,):
            hidden = categorical(rng, parameters.logits.to(rng.device).expand(size, -1))
        else:
            number = check_int("The parameter, a hidden state's number,", parameters, 0, states - 1)
            hidden = torch.full((size,), number, device=rng.device)
        return Problem(problem.state, self._truth(hidden, rng))

    def parameters(self, truth: Truth) -> dict[str, Tensor]:
        """The hidden state's number `(B,)`."""
        return {"state": truth.parameters[:, 0].long()}

    @cached_property
    def _payoff_dtype(self) -> torch.dtype:
        """float64 where the payoffs share so large a benefit that float32 would blur their differences."""
        return torch.float64 if is_narrow(self.panel.utility.flatten()) else torch.float32

    def _truth(self, hidden: Tensor, rng: torch.Generator) -> Truth:
        """Draw every test's result for patients in the states `hidden (B,)`."""
        panel = self.panel.to(rng.device)
        outcomes = uniform(rng, len(hidden), self.layout.n_candidates) < panel.p_positive.index_select(1, hidden).T
        payoffs = panel.utility.index_select(0, hidden).to(self._payoff_dtype)
        return Truth.of(outcomes.float(), payoffs, parameters=hidden.unsqueeze(1).float())

    def vocabulary(self) -> Vocabulary:
        """Tests by their numbers, positive results as 1, and the chance of each hidden state."""
        return Vocabulary(
            design=["test"],
            result=["positive"],
            outcomes=(0, 1),
            unknowns=self._state_chances,
            joint=self._state_numbers,
        )

    def _state_chances(self, state: State, belief: Belief) -> Unknowns:
        """The posterior chance of each hidden state."""
        names = [f"state {number}" for number in range(len(self.panel.prior))]
        return Unknowns.of_chances(names, self.panel.posterior(state)[0])

    def _state_numbers(self, state: State, belief: Belief) -> JointDraws:
        """Each hidden state's number, with its chance."""
        return JointDraws(torch.arange(len(self.panel.prior)), self.panel.posterior(state)[0])

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Each treatment's expected and true payoff, over the results so far."""
        arms = range(self.layout.n_arms)
        axes.bar(arms, self.utility.believe(state, self.panel).mean[0].numpy(), color="#0072B2", label="expected")
        axes.plot(arms, truth.values[0], "D", color="#D55E00", label="true")
        results = zip(state.history_row[state.history_mask], state.history_y[state.history_mask], strict=True)
        summary = ", ".join(f"test {int(row)} {'+' if y else '-'}" for row, y in results) or "no tests yet"
        axes.set(xlabel=f"treatment ({summary})", ylabel="payoff", xticks=arms)
        axes.legend()
