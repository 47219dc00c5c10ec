"""The optimal policy for a finite model whose tests are each run at most once."""

import math
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.core.agent import PoolAgent, Unsupported, best_row
from bed_agents.core.needs import PROMPT_RESULTS, Need
from bed_envs.core.charges import affordable, price_of
from bed_envs.core.costs import CostModel
from bed_envs.core.futures import Foresees, Shortlist
from bed_envs.core.protocols import pays
from bed_envs.core.stakes import Choosing
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task
from bed_envs.support.seeding import stream

MAX_SETS, MAX_CELLS = 200_000, 20_000_000  # sets of results, and those times the hidden states
_CELLS_PER_CHUNK = 2**20  # cells, over the problems that are solved at once
_TIE_DECIMALS = 12  # values are rounded, so that a tie goes to the first test and not to rounding error


def _has_plain_tests(task: Brief) -> bool:
    layout = task.layout
    is_plain = not (layout.actions.reusable or layout.restricted or layout.has_harm)
    return is_plain and isinstance(task, Task) and isinstance(task.predictor, Foresees) and pays(task.utility)


class _Level(NamedTuple):
    """The R sets of results of one size. Result z of test j is numbered j Z + z."""

    parent: Tensor  # (R,), the set without its last result, in the level before
    last: Tensor  # (R,), that result
    successors: Tensor  # (R before, N, Z), where each result leads from the level before; -1 if its test was run


class Induction(PoolAgent):
    """`bellman` on a finite model: backward induction over the sets of results, for each problem."""

    needs = (Need("a finite model whose tests are each run once", _has_plain_tests), PROMPT_RESULTS)

    def __init__(self, task: Task) -> None:
        self.task, self.predictor = task, task.predictor
        tests, horizon = task.layout.n_candidates, task.layout.horizon
        _, states, _, results = self._model(task.sample(1, stream(0, "sizes")).state).table.shape
        sets = sum(math.comb(tests, size) * results**size for size in range(horizon + 1))
        if sets > MAX_SETS or sets * states > MAX_CELLS:
            raise Unsupported(
                f"{horizon} of {tests} tests is too large to solve exactly: it has 10^{math.log10(sets):.1f} sets of "
                f"results over {states} hidden states. Lower the horizon, or use lookahead."
            )
        self._levels = _levels(tests, results, horizon)
        self._chunk_size = max(_CELLS_PER_CHUNK // (sets * states), 1)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The best test or, with a price, stop if that is as good, `(B,)`."""
        values = self._values(state)
        test = best_row(values[:, :-1], state)
        goes_on = values.gather(1, test[:, None])[:, 0] > values[:, -1]
        return self.task.layout.actions.or_stop(test, goes_on, state)

    def score(self, state: State) -> Tensor:
        """The final expected utility `(B, N)`, less what is still to pay, of each test followed by optimal play."""
        return self._values(state)[:, :-1]

    def _values(self, state: State) -> Tensor:
        """The value `(B, N + 1)` of each test, and then of stopping."""
        levels = self._levels[: max(int(state.steps_left.max()), 1)]
        parts = [state[start : start + self._chunk_size] for start in range(0, len(state), self._chunk_size)]
        return torch.cat([self._solve(part, levels) for part in parts]).round(decimals=_TIE_DECIMALS)

    def _model(self, state: State) -> Choosing:
        assert isinstance(self.predictor, Foresees)
        model = self.predictor.foresee(self.task.utility, state, Shortlist.of_rows(state, _every_test(state)))
        if not isinstance(model, Choosing):
            raise Unsupported(f"{self.task.env_id} can't be solved exactly: its model is not finite. Use lookahead.")
        return model

    def _solve(self, state: State, levels: list[_Level]) -> Tensor:
        """`_values` for a few problems. Each value is multiplied by its set's chance, which spares any division."""
        model, price = self._model(state), price_of(self.task.layout, state).double()
        likelihood, payoffs = model.table.double().flatten(2).mT, model.stakes.double()
        joints = [model.weights.double()]  # for each level, the chance (B, R, H) of a set and a hidden state
        for level in levels:
            joints.append(joints[-1][:, level.parent] * likelihood[:, level.last])
        value = (joints.pop() @ payoffs).amax(2)
        stages = list(zip(levels, joints, self._costs_and_masks(state, levels), strict=True))
        for level, joint, (costs, is_open) in reversed(stages):
            stopping = (joint @ payoffs).amax(2, keepdim=True)
            going_on = value[:, level.successors].sum(3) - (price * joint.sum(2))[..., None] * costs
            values = torch.cat([going_on.where(is_open, stopping), stopping], 2)
            value = values.amax(2)
        return values[:, 0]

    def _costs_and_masks(self, state: State, levels: list[_Level]) -> list[tuple[Tensor, Tensor]]:
        """Before each level: what each test costs `(B, R, N)`, and whether it can be run."""
        cost_model, terms = CostModel.of(self.task), []
        first_costs, budget = cost_model.costs(state, _every_test(state)), cost_model.budget_left(state)
        spent = state.history_y.new_zeros(len(state), 1, 1)
        for depth, level in enumerate(levels):
            used = (level.successors[..., 0] < 0).to(spent.device).expand(len(state), -1, -1)
            costs = first_costs[:, None].expand_as(used)
            if self.task.layout.shares_costs:
                costs = self.task.costs_after(used | (state.runs() > 0)[:, None])
            is_open = ~used & state.untried()[:, None] & (depth < state.steps_left)[:, None, None]
            terms.append((costs, is_open & affordable(costs, budget[:, None], spent)))
            last_test = level.last // level.successors.shape[2]
            spent = (spent + costs)[:, level.parent, last_test, None]
        return terms


def _every_test(state: State) -> Tensor:
    """The rows 0 to N - 1 for each problem, `(B, N)`."""
    return torch.arange(state.action_mask.shape[1], device=state.action_mask.device).expand(len(state), -1)


def _levels(n_tests: int, n_results: int, horizon: int) -> list[_Level]:
    """The sets of 1 to `horizon` results, with at most one result of each test."""
    results_by_test = [range(test * n_results, (test + 1) * n_results) for test in range(n_tests)]
    levels: list[_Level] = []
    previous_index: dict[tuple[int, ...], int] = {(): 0}
    for size in range(1, horizon + 1):
        sets = [known for tests in combinations(results_by_test, size) for known in product(*tests)]
        index = {known: position for position, known in enumerate(sets)}
        successors = [
            [index.get(tuple(sorted((*known, new))), -1) for new in range(n_tests * n_results)]
            for known in previous_index
        ]
        level = _Level(
            parent=torch.tensor([previous_index[known[:-1]] for known in sets], device="cpu"),
            last=torch.tensor([known[-1] for known in sets], device="cpu"),
            successors=torch.tensor(successors, device="cpu").view(-1, n_tests, n_results),
        )
        levels.append(level)
        previous_index = index
    return levels
