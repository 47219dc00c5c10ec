"""Choosing a batch: designs that are all run before any of their results is known.

A planner takes the designs one at a time, each for what it adds to those before it. It then replaces each in turn by
its best design given all the others, as in an exchange algorithm. Where designs and results are few, it compares
every batch instead. Any other agent is asked once for each design.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_agents.planning.appraisal import Precision
from bed_agents.planning.counts import CountSearch
from bed_agents.planning.planner import Planner
from bed_agents.planning.stopping import is_worth_it
from bed_envs.core.charges import affordable
from bed_envs.core.course import Course
from bed_envs.core.state import State
from bed_envs.support.errors import BedError

_MAX_EXCHANGED = 16  # designs of a batch; in a larger one, each matters too little
_SURE_MARGIN = 0.25  # of a batch's price, by which its sampled gain must exceed its charges
_MAX_SEARCHES = 32  # for one batch; in a larger one, a search gives several copies of its design


@dataclass(frozen=True)
class BatchSearch:
    """The search for `size` designs in each study of a `course`, for these `subjects (B, size, V)`."""

    course: Course
    size: int
    subjects: Tensor | None = None

    def by_planner(self, planner: Planner) -> tuple[list[Tensor], Tensor]:
        """The rows `(B,)` or points `(B, D)` of the best batch found, and whether it is worth its charges `(B,)`.

        The `planner` says how large later batches are, as `in_batches_of` sets it.
        """
        self._check_room()
        layout = self.course.task.layout
        if self.size == 1:
            return self._single_design(planner)
        n_steps = max(int(planner.plan_length(self.course.state).min()), self.size)
        search = None
        if type(planner).merit is Planner.merit:  # the exact search knows no other measure than the net gain
            search = CountSearch.of(planner.acquisition, self.course.state, self.size, n_steps)
        if search is None:
            return self._appraised(planner, self._by_exchange(planner))
        rows, worth = search.best_batch(self.size)
        pays = is_worth_it(layout, self.course.state, worth) | (not layout.can_stop)
        if planner.particle_model is None and (search.n_steps == n_steps or pays.all()):
            return list(rows.unbind(1)), pays
        return self._appraised(planner, list(rows.unbind(1)))

    def by_agent(self, act: Callable[[State], Tensor | None]) -> list[Tensor]:
        """The designs that `act` gives in turn, up to the first state in which it stops by giving None."""
        self._check_room()
        designs: list[Tensor] = []
        course, reserves = self.course, self._reserves()
        for place in range(self.size):
            course = self._for_subject(course, place)
            if (design := act(self._leaving(course, reserves[place], place))) is None:
                break
            self._check_open(course, design, place)
            designs.append(design)
            course = course.with_pending(design)
        return designs

    def _single_design(self, planner: Planner) -> tuple[list[Tensor], Tensor]:
        """`by_planner` for a batch of one, which is the planner's own action."""
        course = self._for_subject(self.course, 0)
        design, stops = course.task.layout.actions.split_stop(planner.act(self._leaving(course, 0.0, 0)), course.state)
        if not stops.any():
            self._check_open(course, design, 0)
        return [design], ~stops

    def _appraised(self, planner: Planner, designs: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The batch, and whether it pays `(B,)`: by what the others add, and what going on with the last is worth."""
        layout = self.course.task.layout
        if not layout.can_stop or self._surely_pays(planner, designs):
            return designs, torch.ones_like(self.course.ended)
        last = self._without(self.size - 1, designs)
        worth = planner.appraise(last.state).worth + self._worth_of_pending(planner, last, self.size - 1)
        return designs, is_worth_it(layout, last.state, worth)

    def _by_exchange(self, planner: Planner) -> list[Tensor]:
        """The greedy batch, with each design of a small one planned again. A rule may depend on their order."""
        if self.course.task.layout.restricted:
            return self._in_turn(lambda state: planner.appraise(state, Precision.NONE).design)
        designs = self._in_turn(planner.myopic_design)
        for place in range(self.size) if self.size <= _MAX_EXCHANGED else ():
            appraisal = planner.appraise(self._without(place, designs).state, Precision.NONE)
            designs[place] = appraisal.where(appraisal.worth > -torch.inf, appraisal.but(design=designs[place])).design
        return designs

    def _in_turn(self, choose: Callable[[State], Tensor]) -> list[Tensor]:
        """`by_agent`, for a choice that never stops. In a large batch of like designs, it is made only now and then."""
        layout = self.course.task.layout
        are_alike = layout.actions.reusable and not (layout.restricted or layout.covariate_dim)
        n_copies = math.ceil(self.size / _MAX_SEARCHES) if are_alike else 1
        chosen: list[Tensor] = []

        def choose_or_copy(state: State) -> Tensor:
            is_copy = len(chosen) % n_copies and self.course.constraints.is_open(state, chosen[-1][:, None]).all()
            chosen.append(chosen[-1] if is_copy else choose(state))
            return chosen[-1]

        return self.by_agent(choose_or_copy)

    def _for_subject(self, course: Course, place: int) -> Course:
        return course if self.subjects is None else course.with_subject(self.subjects[:, place])

    def _without(self, place: int, designs: Sequence[Tensor]) -> Course:
        """The studies in which all the `designs` are pending but that at `place`, whose subject is next."""
        course = self.course
        for other, design in enumerate(designs):
            if other != place:
                course = self._for_subject(course, other).with_pending(design)
        return self._for_subject(course, place)

    def _surely_pays(self, planner: Planner, designs: Sequence[Tensor]) -> bool:
        """Whether every study's batch would pay even as its last, by more than the noise of any particles."""
        course = self._without(self.size - 1, designs).with_pending(designs[-1])
        worth = self._worth_of_pending(planner, course, self.size)
        if planner.particle_model is not None:
            worth = worth - planner.acquisition.pending_gain(course.state, unrelated=True)
        return bool((worth > _SURE_MARGIN * course.charge(course.spent - self.course.spent)).all())

    def _worth_of_pending(self, planner: Planner, course: Course, count: int) -> Tensor:
        """What the batch's first `count` designs add `(B,)`, less their charges. They are pending in `course`."""
        before, acquisition = self.course, planner.acquisition
        worth = acquisition.pending_gain(course.state) - acquisition.pending_gain(before.state)
        worth = worth - before.charge(course.spent - before.spent)
        if not before.task.layout.has_harm:
            return worth
        return worth - before.task.expected_harm(before.state, before.belief, course.state.pending_x[:, -count:]).sum(1)

    def _least_costs(self) -> Tensor:
        """The least `(B, size)` that each place's design can cost. Rows that are used once come cheapest last."""
        course, layout = self.course, self.course.task.layout
        if layout.continuous:
            return torch.full_like(course.budget, course.task.cheapest).expand(-1, self.size)
        if self.subjects is not None:
            return torch.cat([_open_costs(self._for_subject(course, each))[:, :1] for each in range(self.size)], 1)
        if layout.actions.reusable:
            return _open_costs(course)[:, :1].expand(-1, self.size)
        return pad(_open_costs(course), (0, self.size))[:, : self.size].flip(1)

    def _reserves(self) -> Sequence[Tensor | float]:
        """For each place, what `(B, 1)` a budget must keep for the designs after it."""
        if self.course.task.layout.budget is None:
            return [0.0] * self.size
        least = self._least_costs()
        return (least.sum(1, keepdim=True) - least.cumsum(1)).split(1, 1)

    def _leaving(self, course: Course, reserve: Tensor | float, place: int) -> State:
        """The state for the design at `place`, whose budget leaves a `reserve (B, 1)` for the later ones if it can."""
        if course.is_exhausted().any():
            raise self._too_large(place)
        if course.task.layout.budget is None:
            return course.state
        thrifty = copy(course)
        thrifty.state = course.cost_model.within_budget(course.state, course.budget - reserve, course.spent[:, None])
        return course.state if thrifty.is_exhausted().any() else thrifty.state

    def _check_room(self) -> None:
        """Refuse at once a batch that the horizon has no steps for, or whose cheapest form is beyond the budget."""
        course = self._for_subject(self.course, 0)
        room, layout = int(course.state.steps_left.min()), course.task.layout
        may_get_cheaper = layout.has_costs and (layout.restricted or layout.shares_costs)
        if layout.budget is not None and not may_get_cheaper:
            totals = self._least_costs().sort(1).values.cumsum(1)
            room = min(room, int(affordable(totals, course.budget, course.spent[:, None]).sum(1).min()))
        if room < self.size:
            raise self._too_large(room)

    def _check_open(self, course: Course, design: Tensor, place: int) -> None:
        if not course.constraints.is_open(course.state, design[:, None]).all():
            raise self._too_large(place)

    def _too_large(self, n_fitting: int) -> BedError:
        message = f"A batch of {self.size} is more than the horizon, the budget and the rule leave room for"
        advice = f" Ask for {n_fitting} or fewer." if n_fitting else ""
        if not self.course.state.n_pending().any():
            return BedError(f"{message}.{advice}")
        return BedError(f"{message}, beside those that are pending.{advice or ' Tell their results, or withdraw one.'}")


def _open_costs(course: Course) -> Tensor:
    """The costs `(B, N)` of a pool's open rows, cheapest first, and then zeros."""
    state = course.state
    return state.costs.double().where(state.action_mask, torch.inf).sort(1).values.nan_to_num(posinf=0.0)
