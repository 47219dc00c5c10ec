"""Imagined paths under a task's terms: what each has run and spent, and so what is still open to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bed_agents.planning.foresight import Foresight, Offers
from bed_envs.core.costs import affordable, price_of
from bed_envs.core.futures import Futures, Repeats, at, in_turn
from bed_envs.core.layout import Layout
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief


@dataclass(frozen=True)
class Paths:
    """W paths of each problem, all `taken` steps on from the real `state`, over the P designs of `offers`."""

    task: Brief
    state: State
    offers: Offers
    futures: Futures
    runs: Tensor  # (B, W, P), how often the path has run each design
    spent: Tensor  # (B, W)
    history: State | None  # (B W,), kept only for a task's `allowed`
    taken: int = 0
    barred: Tensor | None = None  # (B, 1, P), closed though `allowed` permits it, as a skipped row is

    @classmethod
    def of(cls, task: Brief, state: State, offers: Offers, futures: Futures) -> Self:
        """The one path of no further results."""
        history = barred = None
        if task.layout.restricted:  # a large pool is not copied for each path
            history = state if state.candidates[0].numel() <= 256 else state.but(candidates=state.candidates[:, :0])
            barred = (task.allowed(state, offers.designs) & ~offers.open)[:, None]
        runs = torch.zeros_like(offers.rows[:, None])
        return cls(task, state, offers, futures, runs, torch.zeros_like(offers.costs[:, :1]), history, barred=barred)

    @property
    def steps_left(self) -> Tensor:
        """`(B, 1)`."""
        return self.state.steps_left.clamp_min(1)[:, None] - self.taken

    @cached_property
    def budget_left(self) -> Tensor:
        """`(B, W)`, and infinite where there is no budget."""
        return self.spent + torch.inf if self.task.layout.budget is None else self.state.budget_left - self.spent

    @cached_property
    def costs(self) -> Tensor:
        """Of each design, `(B, W or 1, P)`."""
        if not (self.task.layout.shares_costs and self.taken):
            return self.offers.costs[:, None]
        rows, before = self.offers.rows[:, None].expand_as(self.runs), self.state.runs()[:, None]
        done = before.expand(-1, rows.shape[1], -1).scatter_add(2, rows, self.runs) > 0
        return self.task.costs_after(done).gather(2, rows).double()

    @cached_property
    def charges(self) -> Tensor:
        """Price x cost, plus the expected harm, `(B, W or 1, P)`."""
        return price_of(self.task.layout, self.state)[..., None] * self.costs + self.harm

    @cached_property
    def harm(self) -> Tensor:
        """The expected harm of each design, `(B, W or 1, P)`."""
        followed = self.futures.harm() if self.task.layout.has_harm else None
        return self.offers.harm[:, None] if followed is None else followed

    @property
    def repeats_at_once(self) -> bool:
        """Whether a design can be run many times on the same terms, and the posterior can take that in at once."""
        layout = self.task.layout
        is_free = (layout.repeats or layout.continuous) and not (layout.restricted or layout.shares_costs)
        return is_free and isinstance(self.futures, Repeats)

    @cached_property
    def open(self) -> Tensor:
        """Which designs each path may run, `(B, W, P)`."""
        layout, is_open = self.task.layout, self.offers.open[:, None].expand_as(self.runs)
        if not self.taken:
            return is_open
        if self.history is not None and self.barred is not None:
            designs = self.offers.designs.repeat_interleave(self.runs.shape[1], 0)
            is_open = self.task.allowed(self.history, designs).view_as(self.runs) & ~self.barred
            if not (layout.repeats or layout.continuous):
                is_open = is_open & (self.state.runs().gather(1, self.offers.rows) == 0)[:, None]
        if not (layout.repeats or layout.continuous):
            is_open = is_open & (self.runs == 0)
        if layout.budget is not None:
            is_open = is_open & affordable(self.costs, self.state.budget_left[..., None], self.spent[..., None])
        return is_open.where((self.steps_left > 0)[..., None], False)

    def of_picks(self, values: Tensor, picks: Tensor) -> Tensor:
        """The entry `picks (B, W)` of `values (B, W or 1, P)`."""
        return at(values, picks)

    def only(self, index: Tensor) -> Self:
        """The paths `index (B, V)`, which may repeat."""
        first = torch.arange(len(index), device=index.device)[:, None] * self.runs.shape[1]
        history = None if self.history is None else self.history[(first + index).flatten()]
        runs, spent = take(self.runs, index), self.spent.gather(1, index)
        return replace(self, futures=self.futures.paths(index), runs=runs, spent=spent, history=history)

    def worlds(self, count: int, copies: int) -> Self:
        """The one path as `count` sampled worlds, and those again until there are so many `copies`."""
        index = torch.arange(count, device=self.runs.device).repeat(len(self.runs), copies)
        return replace(self.only(0 * index), futures=self.futures.worlds(count).paths(index))

    def fresh_worlds(self, count: int, offset: float) -> tuple[Self, Tensor]:
        """The one path as `count` other worlds, and the share `(B, W)` that each stands for."""
        futures, shares = self.futures.fresh_worlds(count, offset)
        return replace(self.copies(count), futures=futures), shares

    def copies(self, count: int) -> Self:
        """The one path `count` times, tied to no world."""
        return self.only(self.runs.new_zeros(len(self.runs), count))

    def can_run(self, picks: Tensor, times: int) -> Tensor:
        """Which paths `(B, W)` may run their `picks (B, W)` so many `times` in a row."""
        can = at(self.open, picks)
        if times == 1:
            return can
        cost = times * self.of_picks(self.costs, picks)
        if self.task.layout.budget is not None:
            can = can & affordable(cost, self.state.budget_left, self.spent)
        return can & (self.steps_left >= times)

    def after_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """n steps on, once n runs of `picks (B, W)` gave `outcomes (B, W, n, ...)`."""
        times = outcomes.shape[2]
        if times == 1:
            return self.after(picks, outcomes[:, :, 0])
        assert isinstance(self.futures, Repeats)
        return self._moved_on(picks, times, self.futures.told_runs(picks, outcomes), self.history)

    def after(self, picks: Tensor, outcomes: Tensor) -> Self:
        """One step on, once `picks (B, W)` gave `outcomes (B, W)`."""
        history = self.history
        if history is not None:
            results = outcomes.to(history.history_y).reshape(*picks.shape, *self.task.layout.result_shape)
            parts = take(self.offers.designs, picks), results, self.offers.rows.gather(1, picks)
            x, y, rows = (part.flatten(0, 1)[:, None] for part in parts)
            history = history.with_results(x, y, rows=rows).but(steps_left=history.steps_left - 1)
        return self._moved_on(picks, 1, self.futures.told(picks, outcomes), history)

    def branched(self, picks: Tensor) -> tuple[Self, Tensor]:
        """One step on, with a path for each of the Z results of `picks (B, W)`, and their chances `(B, W, Z)`."""
        outcomes, chances = self.futures.results(picks)
        index = torch.arange(picks.shape[1], device=picks.device).repeat_interleave(chances.shape[2])
        index = index.expand(len(picks), -1)
        return self.only(index).after(picks.gather(1, index), outcomes.flatten(1, 2)), chances.double()

    def after_each(self) -> tuple[Self, Tensor]:
        """One step on, with a path for each design and result, and their chances `(B, W, P, Z)`."""
        size, paths, designs = self.runs.shape
        pairs = torch.arange(paths * designs, device=self.runs.device).expand(size, -1)
        after, chances = self.only(pairs // designs).branched(pairs % designs)
        return after, chances.unflatten(1, (paths, designs))

    def _moved_on(self, picks: Tensor, times: int, futures: Futures, history: State | None) -> Self:
        return replace(
            self,
            futures=futures,
            runs=self.runs.scatter_add(2, picks[..., None], torch.full_like(picks[..., None], times)),
            spent=self.spent.add(self.of_picks(self.costs, picks), alpha=times),
            history=history,
            taken=self.taken + times,
        )


def narrowed(foresight: Foresight, state: State, tried: Offers, first: Offers, count: int, *merits: Tensor) -> Paths:
    """The path of no further results, over the `shortlist` of so many designs."""
    offers = shortlist(foresight.task.layout, tried, first, count, *merits)
    return Paths.of(foresight.task, state, offers, foresight.futures(state, offers.menu))


def shortlist(layout: Layout, tried: Offers, first: Offers, count: int, *merits: Tensor) -> Offers:
    """`count` designs: the `first`, and a varied best of the `tried`.

    They are taken in turn by net gain, by promise, by promise for the cost, by luck, and by any `merits (B, P)`.
    """
    is_new = (tried.designs != first.designs).any(2) if layout.continuous else tried.rows != first.rows
    usable = is_new & (tried.open | layout.restricted)  # a rule may open a design later
    luck = (torch.arange(1, usable.shape[1] + 1, device=usable.device) * 0.618034 + 0.5) % 1
    net = tried.net.where(tried.open, -torch.inf)
    orders = net, tried.promise, tried.promise / tried.costs.clamp_min(1e-30), tried.promise * luck**4, *merits
    places = in_turn([order.where(usable, -torch.inf) for order in orders], min(count, usable.shape[1]) - 1)
    return first.joined(tried.but(open=tried.open & is_new).only(places))


def results_listed(futures: Futures) -> int:
    """Z, the results that a posterior on one path lists for a design."""
    return futures.results(torch.zeros_like(futures.menu.rows[:, :1])).weights.shape[2]
