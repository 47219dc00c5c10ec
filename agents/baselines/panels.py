"""The optimal policy for a panel that is new in each problem."""

from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.core.agent import PoolAgent, best_row
from bed_agents.core.needs import Need
from bed_envs.core.costs import or_stop, price_of
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.shown_panel import ShownPanel

_CELLS = 2**20  # sets of results times hidden states, over the problems that are solved together
_DIGITS = 12  # values are rounded, so that a tie goes to the first test and not to rounding error


class _Level(NamedTuple):
    """The R sets of results of one size. A result is numbered 2 x test + outcome."""

    parent: Tensor  # (R,), the set without its last result, in the level before
    last: Tensor  # (R,), that result
    after: Tensor  # (R before, N, 2), where each result leads from the level before; -1 if its test has been run


class PanelsBellman(PoolAgent):
    """Backward induction over the sets of results, for each problem's own panel."""

    needs = (Need("a panel that the observation shows", lambda task: isinstance(task.predictor, ShownPanel)),)

    def __init__(self, task: Brief) -> None:
        assert isinstance(task.predictor, ShownPanel)
        self.panel = self.predictor = task.predictor
        self.layout = task.layout
        self._levels = _levels(task.layout.n_candidates, task.layout.horizon)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best test or, with a price, stop if that is as good, `(B,)`."""
        values = self.score(state)
        test = best_row(values, state)
        if not self.layout.can_stop:
            return test
        now = (self.panel.posterior(state) @ self.panel.payoffs(values.device)).amax(1)
        return or_stop(test, values.gather(1, test[:, None])[:, 0] > now.round(decimals=_DIGITS), state)

    def score(self, state: State) -> Tensor:
        """The final expected utility `(B, N)`, less what is still to pay, of each test followed by optimal play."""
        left = state.steps_left.minimum(state.budget_left[:, 0].long()) if state.costs.shape[1] else state.steps_left
        levels = self._levels[: max(int(left.max()), 1)]
        size = max(_CELLS // (len(self.panel.utility) * sum(len(level.last) for level in levels)), 1)
        parts = [slice(start, start + size) for start in range(0, len(state), size)]
        return torch.cat([self._solve(state[part], left[part], levels) for part in parts]).round(decimals=_DIGITS)

    def _solve(self, state: State, left: Tensor, levels: list[_Level]) -> Tensor:
        """Every value is multiplied by the chance of its set of results, which spares any division."""
        payoffs, price = self.panel.payoffs(left.device), price_of(self.layout, state).double()
        likelihood = self.panel.likelihood(state.candidates).flatten(2).mT  # (B, 2 N, H)
        joints = [self.panel.posterior(state)[:, None]]  # (B, R, H) for each level
        for level in levels:
            joints.append(joints[-1][:, level.parent] * likelihood[:, level.last])
        value = (joints.pop() @ payoffs).amax(2)
        for depth in reversed(range(len(levels))):
            joint, after = joints[depth], levels[depth].after.to(left.device)
            going_on = value[:, after].sum(3) - (price * joint.sum(2))[..., None]
            is_open = (after[..., 0] >= 0) & state.action_mask[:, None] & (depth < left)[:, None, None]
            value = (joint @ payoffs).amax(2).maximum(going_on.where(is_open, -torch.inf).amax(2))
        return going_on[:, 0]


def _levels(tests: int, horizon: int) -> list[_Level]:
    """The sets of 1 to `horizon` results."""
    levels, before = [], {(): 0}
    for size in range(1, horizon + 1):
        choices = ([(2 * test, 2 * test + 1) for test in run] for run in combinations(range(tests), size))
        sets = [results for choice in choices for results in product(*choice)]
        place = {results: index for index, results in enumerate(sets)}
        after = [[place.get(tuple(sorted((*known, result))), -1) for result in range(2 * tests)] for known in before]
        parent, last = [before[results[:-1]] for results in sets], [results[-1] for results in sets]
        parent, last, after = (torch.tensor(part, device="cpu") for part in (parent, last, after))
        levels.append(_Level(parent, last, after.view(-1, tests, 2)))
        before = place
    return levels
