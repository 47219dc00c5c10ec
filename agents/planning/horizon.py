"""Plans that reach the horizon. A path looks at its posterior after each of its first runs, and then ever less often."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bed_agents.planning.foresight import PLANNING, WORK, Foresight, Offers
from bed_agents.planning.paths import Paths, shortlist
from bed_agents.planning.plans import Played, worlds_within
from bed_agents.planning.rollout import Rule, base_picks, base_rule, strides_to
from bed_agents.planning.sampled import SampledPlans
from bed_envs.core.state import State

_FEWEST_LOOKS, _MOST_LOOKS = 4, 32
_LOOKS_A_DESIGN = 3  # of a linear plan, so that it can spread its runs over many designs
_FEWEST_WORLDS, _MOST_WORLDS = 32, 512  # in a round, where the posterior is exact
_SAMPLED_WORK = 5 * WORK  # of a round on a model's draws, whose scores are noisier


@dataclass(frozen=True)
class FarPlans:
    """How the best plan of a short search goes on for all the `steps` that are left.

    Attributes:
        tried: the designs to choose among.
        first: the search's first design, `(B, 1)`.
        pays: `(B, 1)`, whether the search found that it pays. If not, the base rule picks the first design too.
        reserve: `(B, 1)`, of the search's base rule.
        designs: how many the search chose among.
        depth: how many steps it saw.
    """

    foresight: Foresight
    state: State
    tried: Offers
    first: Offers
    pays: Tensor
    reserve: Tensor
    steps: int
    designs: int
    depth: int

    def __getitem__(self, rows: Tensor) -> Self:
        """Some of the problems."""
        return replace(
            self, **{name: vars(self)[name][rows] for name in ("state", "tried", "first", "pays", "reserve")}
        )

    def exact(self) -> Iterator[Played]:
        """The plans under a posterior that is the true one. If that is dear, the search's own short plan is one."""
        paths = self._paths(self._menu(self.designs))
        fewest = worlds_within(WORK, paths, 1, 0, _MOST_LOOKS * _FEWEST_WORLDS) // _FEWEST_WORLDS
        strides = strides_to(self._runs(paths.offers), max(fewest, _FEWEST_LOOKS))
        if len(strides) < min(sum(strides), _MOST_LOOKS // 2):
            yield self._played(self._paths(self._shortlist(self.designs)), [1] * self.depth)
        yield self._played(paths, strides)

    def sampled(self, maker: SampledPlans) -> Iterator[Played]:
        """The plans of one problem of a model, whose posterior is a sample."""
        stops, offers = self.foresight.task.layout.can_stop, self._menu(self.designs)
        strides = strides_to(self._runs(offers), _MOST_LOOKS)
        yield maker.reweighting(offers, self._rule(sum(strides)), strides, stops, _SAMPLED_WORK)

        offers = self._menu(maker.most_linear_designs)
        looks = max(_MOST_LOOKS, _LOOKS_A_DESIGN * min(offers.rows.shape[1], maker.most_linear_designs))
        strides = strides_to(self._runs(offers), looks)
        learning = base_rule(None, torch.zeros_like(self.reserve), sum(strides))
        yield from maker.linear(offers, learning, strides, stops, _SAMPLED_WORK)

    def _shortlist(self, count: int) -> Offers:
        return shortlist(self.foresight.task.layout, self.tried, self.first, count)

    def _menu(self, count: int) -> Offers:
        """So many designs, or one for each step if none can be run twice."""
        return self._shortlist(count if self._repeats else max(count, self.steps))

    def _runs(self, offers: Offers) -> int:
        return self.steps if self._repeats else min(self.steps, offers.rows.shape[1])

    @property
    def _repeats(self) -> bool:
        layout = self.foresight.task.layout
        return layout.repeats or layout.continuous

    def _paths(self, offers: Offers) -> Paths:
        futures = self.foresight.futures(self.state, offers.menu).reduced(PLANNING.draws)
        return Paths.of(self.foresight.task, self.state, offers, futures)

    def _played(self, paths: Paths, strides: list[int]) -> Played:
        worlds = worlds_within(WORK, paths, len(strides), _FEWEST_WORLDS, _MOST_WORLDS)
        return Played(paths, self._rule(sum(strides)), strides, worlds, paths.task.layout.can_stop)

    def _rule(self, runs: int) -> Rule:
        """The search's first design is the first on every menu."""
        reserve = self.reserve.where(self.pays, 1.0)

        def rule(paths: Paths, gains: Tensor, promise: Tensor) -> Tensor:
            picks = base_picks(paths, gains, promise, reserve, runs)
            return picks if paths.taken else picks.masked_fill(self.pays, 0)

        return rule
