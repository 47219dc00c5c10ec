"""Fantasy paths: imagined continuations of a study, each with its posterior, its spending and its open designs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from bed_agents.planning.scheduled_futures import ScheduledFutures
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_envs.core.batch import take
from bed_envs.core.charges import affordable, price_of
from bed_envs.core.costs import CostModel
from bed_envs.core.futures import Futures, Repeats, at, parent_index, tell_runs
from bed_envs.core.state import State
from bed_envs.core.task import Brief

_MAX_COPIED_POOL = 256  # numbers; a larger pool is left out of each path's history


@dataclass(frozen=True)
class FantasyPaths:
    """W imagined continuations of each problem, like BoTorch's fantasy models but under the task's costs and rule.

    Attributes:
        state: the real state, from which all paths start.
        scored: the P designs that the paths may run, as they were scored in that state.
        futures: each path's posterior.
        run_counts: how often each path has run each design, `(B, W, P)`.
        spent: the cost of those runs, `(B, W)`.
        history: each path as a state, `(B W,)`. It is kept only for a task's rule `allowed`.
        steps_taken: by every path.
        skipped: `(B, 1, P)`, designs that are closed though that rule allows them.
    """

    task: Brief
    state: State
    scored: ScoredDesigns
    futures: Futures
    run_counts: Tensor
    spent: Tensor
    history: State | None = None
    steps_taken: int = 0
    skipped: Tensor | None = None

    @classmethod
    def root(cls, task: Brief, state: State, scored: ScoredDesigns, futures: Futures) -> Self:
        """One path for each problem, with no fantasized result yet."""
        run_counts = torch.zeros_like(scored.rows[:, None])
        root = cls(task, state, scored, futures, run_counts, spent=torch.zeros_like(scored.costs[:, :1]))
        if not task.layout.restricted:
            return root
        is_small = state.candidates[0].numel() <= _MAX_COPIED_POOL
        history = state if is_small else state.but(candidates=state.candidates[:, :0])
        skipped = task.permits(state, scored.designs) & ~scored.open
        return replace(root, history=history, skipped=skipped[:, None])

    @property
    def n_paths(self) -> int:
        """W, the number of paths of each problem."""
        return self.run_counts.shape[1]

    @property
    def n_designs(self) -> int:
        """P, the number of designs that a path chooses among."""
        return self.run_counts.shape[2]

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self.run_counts.device

    @property
    def steps_left(self) -> Tensor:
        """The steps that every path of a problem has left, `(B, 1)`."""
        return self.state.steps_left.clamp_min(1)[:, None] - self.steps_taken

    @cached_property
    def budget(self) -> Tensor:
        """What the real study can still spend, `(B, 1)`; infinite where there is no budget."""
        return CostModel.of(self.task).budget_left(self.state)

    @cached_property
    def budget_left(self) -> Tensor:
        """What each path can still spend, `(B, W)`."""
        return self.budget - self.spent

    @cached_property
    def costs(self) -> Tensor:
        """The cost of each design, `(B, W or 1, P)`. It depends on the path only where designs share costs."""
        if not (self.task.layout.shares_costs and self.steps_taken):
            return self.scored.costs[:, None]
        rows = self.scored.rows[:, None].expand_as(self.run_counts)
        real_counts = self.state.started()[:, None].expand(-1, self.n_paths, -1)
        has_run = real_counts.scatter_add(2, rows, self.run_counts) > 0
        return self.task.costs_after(has_run).gather(2, rows).double()

    @cached_property
    def harm(self) -> Tensor:
        """The expected harm of each design, `(B, W or 1, P)`."""
        updated = self.futures.harm()
        return self.scored.harm[:, None] if updated is None else updated

    @cached_property
    def charges(self) -> Tensor:
        """Price x cost plus the expected harm of each design, `(B, W or 1, P)`."""
        return price_of(self.task.layout, self.state)[..., None] * self.costs + self.harm

    @cached_property
    def open(self) -> Tensor:
        """Which designs each path may run next, `(B, W, P)`."""
        is_open = self.scored.open[:, None].expand_as(self.run_counts)
        if not self.steps_taken:
            return is_open
        is_single_use = not self.task.layout.actions.reusable
        if self.history is not None and self.skipped is not None:
            designs = self.scored.designs.repeat_interleave(self.n_paths, 0)
            is_open = self.task.permits(self.history, designs).view_as(self.run_counts) & ~self.skipped
            if is_single_use:
                is_open = is_open & (self.state.started().gather(1, self.scored.rows) == 0)[:, None]
        if is_single_use:
            is_open = is_open & (self.run_counts == 0)
        if self.task.layout.budget is not None:  # an infinite one would close nothing, but this is the inner loop
            is_open = is_open & affordable(self.costs, self.budget[..., None], self.spent[..., None])
        return is_open.where((self.steps_left > 0)[..., None], False)

    @property
    def can_repeat_at_once(self) -> bool:
        """Whether many runs of one design can be one update: its terms don't change, and the posterior can do it."""
        layout = self.task.layout
        has_fixed_terms = not (layout.restricted or layout.shares_costs or layout.covariate_dim)
        return layout.actions.reusable and has_fixed_terms and isinstance(self.futures.informed, Repeats)

    def can_run(self, picks: Tensor, times: int) -> Tensor:
        """Which paths `(B, W)` may run their `picks (B, W)` so many `times` in a row."""
        can_run = at(self.open, picks)
        if times == 1:
            return can_run
        is_affordable = affordable(times * at(self.costs, picks), self.budget, self.spent)
        return can_run & is_affordable & (self.steps_left >= times)

    def select(self, index: Tensor) -> Self:
        """Only the paths `index (B, V)`, which may repeat."""
        history = self.history
        if history is not None:
            first_of_problem = torch.arange(len(index), device=index.device)[:, None] * self.n_paths
            history = history[(first_of_problem + index).flatten()]
        return replace(
            self,
            futures=self.futures.paths(index),
            run_counts=take(self.run_counts, index),
            spent=self.spent.gather(1, index),
            history=history,
        )

    def copies(self, count: int) -> Self:
        """The root `count` times, tied to no world."""
        return self.select(self.run_counts.new_zeros(len(self.run_counts), count))

    def in_worlds(self, count: int, copies: int = 1) -> Self:
        """The root in `count` worlds that are drawn from its posterior, and that whole set `copies` times over."""
        index = torch.arange(count, device=self.device).repeat(len(self.run_counts), copies)
        return replace(self.copies(count * copies), futures=self.futures.worlds(count).paths(index))

    def in_fresh_worlds(self, count: int, offset: float) -> tuple[Self, Tensor]:
        """The root in `count` worlds other than those of `in_worlds`, and each world's weight `(B, W)`."""
        futures, weights = self.futures.fresh_worlds(count, offset)
        return replace(self.copies(count), futures=futures), weights

    def in_held_out(self, worlds: Any, count: int, offset: float) -> tuple[Self, Any]:
        """The root once for each of `count` held-out `worlds`, and those once they have given any pending results."""
        if not isinstance(self.futures, ScheduledFutures):
            return self.copies(count), worlds
        futures, worlds = self.futures.in_held_out(worlds, count, offset)
        return replace(self.copies(count), futures=futures), worlds

    def fantasize(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The paths one step later, once `picks (B, W)` gave `outcomes (B, W, ...)`."""
        history = self.history
        if history is not None:
            designs = take(self.scored.designs, picks)
            results = outcomes.to(history.history_y).reshape(*picks.shape, *self.task.layout.result_shape)
            rows = self.scored.rows.gather(1, picks)
            designs, results, rows = (field.flatten(0, 1)[:, None] for field in (designs, results, rows))
            history = history.with_results(designs, results, rows=rows).but(steps_left=history.steps_left - 1)
        return self._advanced(picks, 1, self.futures.told(picks, outcomes), history)

    def fantasize_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The paths n steps later, once n runs of `picks (B, W)` gave `outcomes (B, W, n, ...)`."""
        times = outcomes.shape[2]
        if times == 1:
            return self.fantasize(picks, outcomes[:, :, 0])
        return self._advanced(picks, times, tell_runs(self.futures, picks, outcomes), self.history)

    def branch(self, picks: Tensor) -> tuple[Self, Tensor]:
        """A child path for each of the Z results of `picks (B, W)`, and those results' chances `(B, W, Z)`."""
        outcomes, chances = self.futures.results(picks)
        parents = parent_index(chances)
        children = self.select(parents).fantasize(picks.gather(1, parents), outcomes.flatten(1, 2))
        return children, chances.double()

    def branch_all(self) -> tuple[Self, Tensor]:
        """A child path for each result of each design, and those results' chances `(B, W, P, Z)`."""
        pairs = torch.arange(self.n_paths * self.n_designs, device=self.device).expand(len(self.run_counts), -1)
        children, chances = self.select(pairs // self.n_designs).branch(pairs % self.n_designs)
        return children, chances.unflatten(1, (self.n_paths, self.n_designs))

    def _advanced(self, picks: Tensor, times: int, futures: Futures, history: State | None) -> Self:
        return replace(
            self,
            futures=futures,
            run_counts=self.run_counts.scatter_add(2, picks[..., None], torch.full_like(picks[..., None], times)),
            spent=self.spent.add(at(self.costs, picks), alpha=times),
            history=history,
            steps_taken=self.steps_taken + times,
        )
