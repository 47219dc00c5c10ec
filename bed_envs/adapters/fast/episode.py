"""The rules of a step, for one episode: masks, costs, the budget and stopping.

`Simulator` holds the same rules for a batch. tests/envs/adapters/test_fast_path.py keeps the two together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bed_envs.adapters.belief import MEAN, STD
from bed_envs.adapters.fast.selection import Kernels
from bed_envs.adapters.fast.starts import FirstStates, Truths
from bed_envs.adapters.general import GeneralBatch, Info
from bed_envs.adapters.observations import Observation, checked_row
from bed_envs.adapters.problems import Draw
from bed_envs.core.charges import affordable
from bed_envs.core.gain import decision_utility_gain, step_reward
from bed_envs.core.layout import Layout
from bed_envs.core.utility import Utility

_CONSTANT = frozenset(["candidates", "context", "price"])  # the parts of an observation that no step changes
_NOT_KEPT: np.ndarray = np.zeros(0)  # in place of an array that the task has no use for


class Rules(NamedTuple):
    """What all the episodes of an env share."""

    layout: Layout
    utility: Utility
    kernels: Kernels
    row_costs: np.ndarray | None  # (N,), if the costs have digits that the observation's lack
    costs_after: Callable[[np.ndarray], np.ndarray]  # `Task.costs_after`, for one episode
    shows_belief: bool


class FastEpisode:
    """One episode: problem number `index` of a draw. It keeps its observation up to date, and hands out copies.

    Attributes:
        shown: the observation, which each step changes in place.
        ended: whether it has stopped, spent its budget or reached the horizon.
        actions: those taken so far. With the problem, they are enough to replay the episode on the simulator.
        replay: that replay, once someone has asked for it.
    """

    def __init__(self, rules: Rules, draw: Draw, index: int, first: FirstStates, truths: Truths) -> None:
        self.rules, self.draw, self.index = rules, draw, index
        self.actions: list[int] = []
        self.replay: GeneralBatch | None = None
        self.shown = {
            name: array[index] if name in _CONSTANT else array[index].copy()
            for name, array in first.observations.items()
        }
        self._results, self._true_values = truths.results[index], truths.values[index]
        self._posterior = first.posteriors[index]()
        if rules.shows_belief:
            self.shown |= {name: np.empty(len(self._posterior.mean), np.float32) for name in (MEAN, STD)}
        self._n_results = first.n_results[index]
        self._runs = _NOT_KEPT if first.runs is None else first.runs[index].copy()
        self._unused_at_first = _NOT_KEPT if first.unused is None else first.unused[index]
        self._costs = self.shown.get("costs", _NOT_KEPT)
        self._price, self._budget = first.prices[index], first.budgets[index]
        self._steps_left = int(self.shown["steps_left"].item())
        self._cost = self._spent = 0.0
        self._repeated = False
        self.ended = rules.layout.costed and self._steps_left <= 0
        self._decide()

    def step(self, action: Any) -> float:
        """Run a row of the pool or stop, and return the reward. A masked row spends the step and earns nothing."""
        layout, mask = self.rules.layout, self.shown["action_mask"]
        row = checked_row(action, layout)
        self.actions.append(row)
        stops = row == layout.n_candidates
        self._repeated = not mask.item(row)  # stop is never masked
        self._cost, before = 0.0, self._expected_utility

        if not (stops or self._repeated):
            self._run(row)
            if layout.costed:
                self._pay(row)
            self._decide()

        self._steps_left = max(self._steps_left - 1, 0)
        if layout.costed:
            if stops or not np.count_nonzero(mask[: layout.n_candidates]):
                self._steps_left = 0
            self.ended = self._steps_left == 0
        else:
            self.ended = len(self.actions) >= layout.horizon
        self.shown["steps_left"][0] = self._steps_left
        return step_reward(decision_utility_gain(before, self._expected_utility), self._price * self._cost)

    def observation(self) -> Observation:
        """What the agent sees, in arrays of its own."""
        return {name: array.copy() for name, array in self.shown.items()}

    def info(self) -> Info:
        """The scores, the decision, and whether the last action was wasted."""
        info: Info = {"expected_utility": self._expected_utility, "utility": self._utility}
        if self.rules.layout.costed:
            info["net_utility"] = self._utility - self._price * self._spent
            info["cost"], info["spent"] = self._cost, self._spent
        info.update(self._metrics)
        info["decision"] = self._decision if isinstance(self._decision, int) else self._decision.copy()
        info["repeated"] = self._repeated
        return info

    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The designs and the results so far."""
        return self.shown["history_x"][: self._n_results].copy(), self.shown["history_y"][: self._n_results].copy()

    def _run(self, row: int) -> None:
        """Reveal a row's result, append it to the history, and update the belief."""
        layout, shown, slot = self.rules.layout, self.shown, self._n_results
        if layout.repeats:
            result = self._results.item(row, min(self._runs.item(row), self._results.shape[1] - 1))
        else:
            result = self._results.item(row, 0)
            shown["action_mask"][row] = 0
        if layout.repeats or layout.shares_costs:
            self._runs[row] += 1
        shown["history_x"][slot] = shown["candidates"][row]
        shown["history_y"][slot] = result
        shown["history_mask"][slot] = 1
        if "history_row" in shown:
            shown["history_row"][slot] = row
        self._n_results = slot + 1
        self._posterior.update(row, result)

    def _pay(self, row: int) -> None:
        """Charge for a row that was run, and mask the rows that the budget no longer covers."""
        rules, shown = self.rules, self.shown
        self._cost = (self._costs if rules.row_costs is None else rules.row_costs).item(row)
        self._spent += self._cost
        shown["budget_left"][0] = max(self._budget - self._spent, 0.0)
        if rules.layout.shares_costs:  # a row may have become cheaper, and so affordable again
            done = self._runs > 0
            self._costs = rules.costs_after(done) * (self._unused_at_first | done)
            shown["costs"][:] = self._costs
            shown["action_mask"][: len(done)] = self._unused_at_first & ~done
        if rules.layout.budget is not None:
            shown["action_mask"][: len(self._costs)] &= affordable(self._costs.astype(float), self._budget, self._spent)

    def _decide(self) -> None:
        """Find the best decision under the present belief, and score it."""
        kernels, posterior, shown, true_values = self.rules.kernels, self._posterior, self.shown, self._true_values
        assessment = kernels.utility(self.rules.utility, posterior, shown, true_values)
        self._decision, self._expected_utility, self._utility = assessment
        self._metrics = kernels.metrics(self._decision, posterior, shown, true_values)
        if self.rules.shows_belief:
            shown[MEAN][:], shown[STD][:] = posterior.mean, np.sqrt(posterior.var)
