"""Exact agents for a panel of yes/no tests."""

import math
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from bed_agents.baselines.binoculars import Binoculars
from bed_agents.core.agent import PoolAgent, Unsupported, best_row
from bed_agents.core.needs import PANEL
from bed_envs.core.costs import or_stop
from bed_envs.core.protocols import Enumerates
from bed_envs.core.state import State
from bed_envs.core.task import Brief

MAX_TABLE = 20_000_000  # entries in the table of batches, results, hidden states and treatments
MAX_NODES, MAX_WORK = 200_000, 5e9  # sets of results that Bellman's recursion visits, and its arithmetic
_DIGITS = 12  # values are rounded, so that a tie goes to the first test and not to rounding error


class PanelAgent(PoolAgent):
    """An agent that knows the panel."""

    needs = (PANEL,)

    def __init__(self, task: Brief) -> None:
        assert isinstance(task.predictor, Enumerates)
        self.panel = self.predictor = task.predictor


def batch_values(panel: Enumerates, posterior: Tensor, batches: Tensor) -> Tensor:
    """The expected utility `(B, A)` of deciding after each of A fixed `batches (A, q)` of tests."""
    panel = panel.to(posterior.device)
    likelihood = posterior.new_ones(len(batches), 1, posterior.shape[1])
    for p in panel.p_positive[batches.T][:, :, None]:
        likelihood = torch.cat([likelihood * p, likelihood * (1 - p)], 1)
    parts = posterior.split(max(MAX_TABLE // (10 * likelihood[..., 0].numel() * panel.utility.shape[1]), 1))
    payoffs = (torch.einsum("arh,bhk->bark", likelihood, part[..., None] * panel.utility) for part in parts)
    return torch.cat([payoff.amax(3).sum(2) for payoff in payoffs]).round(decimals=_DIGITS)


class PanelEDUG(PanelAgent):
    """The one-step optimum."""

    def score(self, state: State) -> Tensor:
        """Each test's expected Decision Utility Gain, `(B, N)`."""
        posterior = self.panel.posterior(state)
        tests = torch.arange(len(self.panel.p_positive), device=posterior.device)[:, None]
        return batch_values(self.panel, posterior, tests) - batch_values(self.panel, posterior, tests[:1, :0])


class InformationGain(PanelAgent):
    """The most informative test about the hidden state: design that ignores the decision."""

    def score(self, state: State) -> Tensor:
        """Each test's mutual information with the hidden state, `(B, N)`."""

        def entropy(p: Tensor) -> Tensor:
            return torch.special.entr(p.clamp(0, 1)) + torch.special.entr((1 - p).clamp(0, 1))

        posterior = self.panel.posterior(state)
        p = self.panel.to(posterior.device).p_positive.T
        return (entropy(posterior @ p) - posterior @ entropy(p)).round(decimals=_DIGITS)


class PanelBinoculars(Binoculars):
    """BINOCULARS by enumerating every batch."""

    needs = (PANEL,)

    def __init__(self, task: Brief, q: int = 4, pick: str = "best") -> None:
        self.edug = PanelEDUG(task)
        super().__init__(self.edug, q, pick)
        tests, states = self.edug.panel.p_positive.shape
        if max(math.comb(tests, n) * 2**n for n in range(min(q, task.layout.horizon) + 1)) * states > MAX_TABLE:
            raise Unsupported(f"There are too many batches of {q} among {tests} tests to enumerate. Lower q.")

    def plan(self, state: State, q: int) -> tuple[Tensor, Tensor]:
        """Tests `(B, q)`, and their log EDUG."""
        batches = torch.tensor(list(combinations(range(state.action_mask.shape[1]), q)), device=state.context.device)
        values = batch_values(self.edug.panel, self.edug.panel.posterior(state), batches)
        batch = batches[values.masked_fill(~state.action_mask[:, batches].all(2), -torch.inf).argmax(1)]
        return batch, self.edug.score(state).gather(1, batch).clamp_min(1e-300).log()

    def gains_along(self, state: State, batch: Tensor) -> Tensor:
        """The expected gain `(B, q)` of the first 1, 2, ... tests of `batch (B, q)`."""
        posterior, values = self.edug.panel.posterior(state), []
        for size in range(batch.shape[1] + 1):
            starts, which = (
                batch[:, :size].unique(dim=0, return_inverse=True) if size else (batch[:1, :0], batch[:, 0] * 0)
            )
            values.append(batch_values(self.edug.panel, posterior, starts).gather(1, which[:, None]))
        return torch.cat(values[1:], 1) - values[0]


class Bellman(PanelAgent):
    """The optimal policy, by recursion over sets of results."""

    def __init__(self, task: Brief) -> None:
        super().__init__(task)
        tests, horizon, self.price = len(self.panel.p_positive), task.layout.horizon, task.layout.price
        nodes = sum(math.comb(tests, done) * 2**done for done in range(horizon))
        if nodes > MAX_NODES or nodes * tests * self.panel.utility.numel() > MAX_WORK:
            raise Unsupported(
                f"{horizon} of {tests} tests is too large to solve exactly: it has 10^{math.log10(nodes):.1f} sets of "
                f"results over {len(self.panel.prior)} hidden states. Lower the horizon, or use binoculars."
            )
        self._likelihood = np.stack([1 - self.panel.p_positive.numpy(), self.panel.p_positive.numpy()], 1)  # (N, 2, H)
        self._known: dict[tuple[frozenset[tuple[int, int]], int], np.ndarray] = {}

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best test or, with a price, stop if that is as good, `(B,)`."""
        values = self._scores(state)
        test = best_row(values[:, :-1], state)
        return (
            test if self.price is None else or_stop(test, values.gather(1, test[:, None])[:, 0] > values[:, -1], state)
        )

    def score(self, state: State) -> Tensor:
        """The final expected utility `(B, N)` of each test followed by optimal play; for a used test, of stopping."""
        return self._scores(state)[:, :-1]

    def _scores(self, state: State) -> Tensor:
        """Those scores net of the price, and then the score of stopping."""
        (positive, negative), rows = self.panel.results(state), []
        left = state.steps_left.minimum(state.budget_left[:, 0].long()) if state.costs.shape[1] else state.steps_left
        for outcomes, steps in zip(torch.stack([negative, positive], 2).cpu(), left.tolist(), strict=True):
            results = frozenset((test, outcome) for test, outcome in outcomes.nonzero().tolist())
            rows.append(self._values(results, max(steps, 1)) / max(self._joint(results).sum(), 1e-300))
        return torch.from_numpy(np.array(rows).round(_DIGITS)).to(state.context.device)

    def _joint(self, results: frozenset[tuple[int, int]]) -> np.ndarray:
        return math.prod((self._likelihood[result] for result in sorted(results)), start=self.panel.prior.numpy())

    def _values(self, results: frozenset[tuple[int, int]], steps: int) -> np.ndarray:
        """The scores times the probability of `results`, which spares the recursion any division."""
        if (results, steps) not in self._known:
            payoff, used = self._joint(results)[:, None] * self.panel.utility.numpy(), [test for test, _ in results]
            values = (self._likelihood @ payoff).max(2).sum(1)
            for test in range(len(values) if steps > 1 else 0):
                if test not in used:
                    values[test] = sum(self._values(results | {(test, y)}, steps - 1).max() for y in (0, 1))
            values = np.append(values - (self.price or 0) * self._joint(results).sum(), payoff.sum(0).max())
            values[used] = values[-1]
            self._known[results, steps] = values
        return self._known[results, steps]
