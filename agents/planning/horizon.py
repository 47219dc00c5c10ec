"""Plans that reach the horizon. A path looks at its posterior after each early run, and then ever less often."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bed_agents.planning.foresight import PLANNING, WORK, Foresight, Offers
from bed_agents.planning.linear import most_designs
from bed_agents.planning.paths import Paths, shortlist
from bed_agents.planning.plans import FEWEST_WORLDS, Played, work_of_a_look, worlds_within
from bed_agents.planning.rollout import Rule, base_picks, base_rule, strides_to
from bed_agents.planning.sampled import SampledPlans
from bed_agents.planning.search import Search
from bed_envs.core.state import State

_FEWEST_LOOKS, _MOST_LOOKS = 4, 32
_LOOKS_A_DESIGN = 3  # of a linear plan, so that it can spread its runs over many designs
_SAMPLED_WORK = 5 * WORK  # of a round on a model's draws, whose scores are noisier


@dataclass(frozen=True)
class FarPlans:
    """How the best plan of a short `search` goes on for all the `steps` that are left."""

    foresight: Foresight
    state: State
    search: Search
    steps: int

    def exact(self) -> Iterator[Played]:
        """The plans under a posterior that is the true one. If that is dear, the search's own short plan is one."""
        paths = self._paths(self._menu(self._designs))
        looks = int(min(max(WORK // (FEWEST_WORLDS * work_of_a_look(paths)), _FEWEST_LOOKS), _MOST_LOOKS))
        strides = strides_to(self._runs(paths.offers), looks)
        if len(strides) < min(sum(strides), _MOST_LOOKS // 2):
            yield self._played(self._paths(self._shortlist(self._designs)), [1] * self.search.depth)
        yield self._played(paths, strides)

    def sampled(self, maker: SampledPlans) -> Iterator[Played]:
        """The plans of one problem of a model, whose posterior is a sample."""
        stops, offers = self.foresight.task.layout.can_stop, self._menu(self._designs)
        strides = strides_to(self._runs(offers), _MOST_LOOKS)
        yield from maker.reweighting(offers, self._rule(sum(strides)), strides, stops, _SAMPLED_WORK)

        offers = self._menu(most_designs(self.foresight.task.layout))
        looks = max(_MOST_LOOKS, _LOOKS_A_DESIGN * offers.rows.shape[1] * self._repeats)
        strides = strides_to(self._runs(offers), looks)
        learning = base_rule(None, torch.zeros_like(self.search.reserve), sum(strides))
        yield from maker.linear(offers, learning, strides, stops, _SAMPLED_WORK)

    def _shortlist(self, count: int) -> Offers:
        return shortlist(self.foresight.task.layout, self.search.tried, self.search.first, count)

    def _menu(self, count: int) -> Offers:
        """So many designs, or one for each step if none can be run twice."""
        return self._shortlist(count if self._repeats else max(count, self.steps))

    def _runs(self, offers: Offers) -> int:
        return self.steps if self._repeats else min(self.steps, offers.rows.shape[1])

    @property
    def _designs(self) -> int:
        return self.search.menu.rows.shape[1]

    @property
    def _repeats(self) -> bool:
        layout = self.foresight.task.layout
        return layout.repeats or layout.continuous

    def _paths(self, offers: Offers) -> Paths:
        futures = self.foresight.futures(self.state, offers.menu).reduced(PLANNING.draws)
        return Paths.of(self.foresight.task, self.state, offers, futures)

    def _played(self, paths: Paths, strides: list[int]) -> Played:
        worlds = worlds_within(WORK, paths, len(strides))
        return Played(paths, self._rule(sum(strides)), strides, worlds, paths.task.layout.can_stop)

    def _rule(self, runs: int) -> Rule:
        """The search's base rule, after its first design, which is the first on every menu.

        But if that design is far from paying, it may be just the cheapest way to waste a step. The rule that learns
        most then plays from the start.
        """
        nearly_pays = self.search.worth[:, None] > -self.search.first.charges / 2
        reserve = self.search.reserve.where(nearly_pays, 1.0)

        def rule(paths: Paths, gains: Tensor, promise: Tensor) -> Tensor:
            picks = base_picks(paths, gains, promise, reserve, runs)
            return picks if paths.taken else picks.masked_fill(nearly_pays, 0)

        return rule
