"""The measurements that a fingerprint is made of: what a task does on fixed problems and designs.

Users' files hold what each probe gave, by its name. So a probe never changes, and a better one gets a new name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bed_envs.core.layout import Layout
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.support.seeding import categorical, integers, normal, sobol, stream, uniform

if TYPE_CHECKING:
    from bed_envs.core.task import Task

NamedProbes = Iterator[tuple[str, Callable[[], Tensor]]]

FORMULA_ROUNDING = 1e-4  # a relative change that passes for rounding, in a formula
SIMULATION_ROUNDING = 2e-3  # the same, in a simulation
NUMBERS_PER_PROBE = 2**16  # roughly
FEW_DESIGNS = 32
REPEAT_CHANCES = (1.0, 0.0, 0.9, 0.5)  # that an episode runs its last design again, so that rules on counts bind
_TYPICAL_STEPS = 4
_TYPICAL_POINTS = 8  # of a box
_BOX_POINTS = 1024
_MAX_CASES = 4096  # of a table
_SUBSETS = 64  # of rows that have been run, after which shared costs are probed


class Probes:
    """Probes a task by playing its episodes. `ModelProbes` calls a mechanistic model's functions directly instead."""

    problems_in_a_box = 2

    def __init__(self, task: Task) -> None:
        self.task, self.layout = task, task.layout

    @property
    def n_problems(self) -> int:
        """How many problems to draw: as many as take a few hundredths of a second."""
        if self.layout.continuous:
            return self.problems_in_a_box
        return max(min(1000 // self.layout.n_candidates, 32), 2)

    def typical(self, problem: Problem) -> tuple[dict[str, Tensor], Tensor]:
        """What each part of the task does in a few steps of random designs, and a decision made after them."""
        task, layout, (state, truth) = self.task, self.layout, problem
        rng = stream(0, "fingerprint designs")
        in_a_box = layout.continuous
        designs = uniform(rng, len(state), _TYPICAL_POINTS, layout.design_dim, low=-1) if in_a_box else state.candidates
        designs = state.for_subject(designs)
        parts = {"prior": truth.values, "designs": torch.cat([designs.flatten(1), state.context], 1)}
        if layout.covariate_dim:
            parts["covariates"] = truth.subjects[:, :, 0]
        states = []
        for step in range(min(_TYPICAL_STEPS, layout.horizon)):
            action = designs[:, step] if in_a_box else categorical(rng, state.action_mask.float().log())
            state = task.observe(state, truth, action)
            states.append(state)
        parts |= self._results(state, truth)
        decision, _ = task.utility.decide(state, self._varied_belief(state, truth, rng))
        parts["payoffs"] = task.utility.realised(decision, state, truth)
        if layout.has_costs:
            parts["costs"] = state.costs if state.costs.shape[1] else task.cost_of(designs)
        if layout.has_harm:
            parts["harm"] = task.harm(truth, designs)
        if layout.restricted:
            parts["allowed designs"] = torch.stack([task.allowed(each, designs) for each in states])
        return parts, decision

    def rare(self, problem: Problem, decision: Tensor) -> dict[str, Tensor]:
        """What the task does in rare places: the prior's tails, the box's corners and late steps.

        The units are such that rounding moves the numbers by less than 1 on average. Each name starts with the part of
        the task that it is about. `decision` is any that may be made on the `problem`.
        """
        found = {}
        for name, measure in [*self._cost_probes(problem.state), *self._outcome_probes(problem, decision)]:
            with suppress(Exception):  # a user's function need not work where no episode goes
                found[name] = measure()
        return found

    def _results(self, state: State, truth: Truth) -> dict[str, Tensor]:
        """The parts that describe the results of the typical steps."""
        return {"results": state.history_y}

    def _varied_belief(self, state: State, truth: Truth, rng: torch.Generator) -> Belief:
        """A belief that leads to varied decisions, with no near ties for rounding to break."""
        belief = self.task.utility.believe(state, self.task.predictor)
        return belief.but(mean=belief.mean + belief.var.sqrt() * normal(rng, *belief.mean.shape))

    def _designs(self, state: State) -> Tensor:
        """Each problem's candidates, or the fixed points of the box, `(B, P, D)`."""
        if not self.layout.continuous:
            return state.candidates
        return state.for_subject(box_points(self.layout).expand(len(state), -1, -1))

    def _cost_probes(self, state: State) -> NamedProbes:
        """The candidates, and what each design costs."""
        task, layout = self.task, self.layout
        if layout.n_candidates:
            yield "designs: by column", lambda: in_rounding_units(state.candidates[0], SIMULATION_ROUNDING)
        if layout.has_costs and state.costs.shape[1]:
            yield "costs: of each row", lambda: in_rounding_units(state.costs.reshape(-1, 1))
        elif layout.has_costs:
            designs = state.candidates if layout.n_candidates else self._designs(state[:1])
            yield "costs: of each design", lambda: in_rounding_units(task.cost_of(designs).reshape(-1, 1))
        if layout.shares_costs:
            shares_done = torch.linspace(0, 1, _SUBSETS, dtype=torch.float32)[:, None] ** 2
            done = uniform(stream(0, "probe costs"), _SUBSETS, layout.n_candidates) < shares_done
            yield "costs: after other rows", lambda: in_rounding_units(task.costs_after(done))

    def _outcome_probes(self, problem: Problem, decision: Tensor) -> NamedProbes:
        """The results, harms, rule and payoffs, in episodes that are played to the end."""
        task, (state, truth) = self.task, problem
        simulated = partial(in_rounding_units, rounding=SIMULATION_ROUNDING)
        yield "results: of every row", lambda: simulated(truth.outcomes.reshape(-1, 1))
        if self.layout.has_harm:
            yield "harm: of every design", lambda: simulated(task.harm(truth, self._designs(state)).reshape(-1, 1))
        if task.n_cases is not None and not task.groups and self.layout.n_candidates:
            yield "cases", self._cases
        if task.is_costly:
            return
        with suppress(Exception):
            last, allowed = self._play(state, lambda state, _, action: task.observe(state, truth, action))
            yield "allowed designs: at every step", lambda: allowed
            yield "results: at every step", lambda: simulated(last.history_y.reshape(-1, 1))
            yield "payoffs: at the end", lambda: simulated(task.utility.realised(decision, last, truth))

    def _cases(self) -> Tensor:
        """Enough draws of a table's cases to meet nearly all."""
        cells = self.layout.n_candidates * self.layout.design_dim
        count = max(min(NUMBERS_PER_PROBE * 4 // cells, _MAX_CASES), 1)
        truth = self.task.sample(count, stream(0, "probe cases")).truth
        return in_rounding_units(torch.cat([truth.outcomes.flatten(1), truth.values], 1))

    def _play(self, state: State, observe: Callable[[State, int, Tensor], State]) -> tuple[State, Tensor]:
        """Play `_actions`, heeding no rule. Return the last state, and a checksum `(T, B)` of what the rule allowed."""
        layout, checksums = self.layout, []
        points = box_points(layout)[:FEW_DESIGNS].expand(len(state), -1, -1)
        weights = normal(stream(0, "probe weights"), layout.n_candidates or FEW_DESIGNS + 1).double()
        for step, action in enumerate(self._actions(state).unbind(1)):
            if layout.restricted:
                designs = state.candidates if action.dim() == 1 else torch.cat([points, action[:, None]], 1)
                checksums.append(self.task.permits(state, designs).double() @ weights)
            state = observe(state, step, action).but(steps_left=state.steps_left - 1)
        return state, torch.stack(checksums) / FORMULA_ROUNDING if checksums else torch.zeros(0)

    def _actions(self, state: State) -> Tensor:
        """Fixed rows `(B, T)` or points `(B, T, D)`. Where designs can be run again, some are, for many steps."""
        layout, rng = self.layout, stream(0, "probe actions")
        size, steps = len(state), layout.horizon
        if not layout.actions.reusable:
            order = torch.rand(state.action_mask.shape, generator=rng, dtype=torch.float64) + state.action_mask
            return order.topk(steps).indices
        n_choices = layout.n_candidates or _BOX_POINTS
        picks = integers(rng, n_choices, size, steps)
        picks[:, 0] = (torch.arange(size) // len(REPEAT_CHANCES) - 1) % n_choices  # in turn, from the last design
        repeat_chances = cycled(torch.tensor(REPEAT_CHANCES, dtype=torch.float32), size)
        is_new = uniform(rng, size, steps) >= repeat_chances[:, None]
        picks = picks.gather(1, (torch.arange(steps) * is_new).cummax(1).values)
        return box_points(layout)[picks] if layout.continuous else picks


def box_points(layout: Layout) -> Tensor:
    """Points `(P, D)` that fill the box and reach its faces. The first and the last are its two extreme corners."""
    points = (2.4 * sobol(_BOX_POINTS, layout.design_dim).float() - 1.2).clamp(-1, 1)
    points[0], points[1], points[-1] = -1.0, 1.0, 1.0
    return points


def cycled(rows: Tensor, count: int) -> Tensor:
    """The first `count` of `rows`, starting over when they run out."""
    return rows[torch.arange(count) % len(rows)]


def in_rounding_units(values: Tensor, rounding: float = FORMULA_ROUNDING) -> Tensor:
    """`values (n, ...)` on a log scale, on which a relative change of `rounding` is a step of 1.

    So neither a huge value nor a huge column hides an edit to the others.
    """
    if not values.numel():
        return values
    values = values.double().nan_to_num(0.0, 0.0, 0.0)
    sizes = values.abs()
    typical = sizes.median(0).values + 1e-3 * sizes.mean(0) + 1e-30
    return ((values / typical).asinh() + typical.log()) / rounding
