"""The base class of `edug`, `binoculars` and `lookahead`: their shared options, and planning a batch in chunks."""

from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_agents.core.needs import IMAGINES, Need
from bed_agents.planning.acquisition import Acquisition, ModelAcquisition
from bed_agents.planning.appraisal import Appraisal, Precision
from bed_agents.planning.limits import COARSE, MEMORY
from bed_agents.planning.particle_plans import ParticleModel
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_agents.planning.stopping import design_or_stop
from bed_envs.core.futures import Futures
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.predictors.gaussian.selection import chosen_gp
from bed_envs.support.errors import BadOption, BedError, check_int

_MAX_MEMORY = 1 << 27  # numbers that the search for one problem may hold
_GPU_MEMORY_FACTOR = 32  # a GPU takes chunks this many times as large


class Planner(Agent):
    """An agent that gives each problem a design and the worth of its plan, from the state alone.

    Args:
        surrogate: on a task with a GP, "default" or "ard".
        particles: on a model, the draws on which designs are searched for.
        candidates: in a model's box, the points that are proposed; 24 for each column by default.
        rounds: in a box, how often to look around the best points; half the columns by default.
    """

    needs: tuple[Need, ...] = (IMAGINES,)
    reads_pending = True
    how_to_shrink = "Use fewer decisions or draws."
    _sizing: Futures | None = None

    def __init__(
        self,
        task: Brief,
        surrogate: str | None = None,
        particles: int | None = None,
        candidates: int | None = None,
        rounds: int | None = None,
    ) -> None:
        is_model, has_gp = isinstance(task, Mechanistic), isinstance(task.predictor, Surrogate)
        in_a_box = task.layout.continuous
        for name, value, applies, needed in (
            ("surrogate", surrogate, has_gp, "a GP"),
            ("particles", particles, is_model, "a mechanistic model"),
            ("candidates", candidates, is_model and in_a_box, "a mechanistic model with a box of designs"),
            ("rounds", rounds, in_a_box, "a box of designs"),
        ):
            if value is not None and not applies:
                raise BadOption(f"{name}= has no effect on {task.env_id}: it is for a task with {needed}.")
        self.task, self.layout = copy(task), task.layout
        if has_gp:
            self.task.predictor = chosen_gp(task, surrogate)
        self.predictor = None if is_model else self.task.predictor
        n_draws = COARSE.draws if particles is None else check_int("particles", particles, 16, 100_000)
        self.acquisition = Acquisition.of(
            self.task,
            search_detail=COARSE._replace(draws=n_draws),
            candidates=None if candidates is None else check_int("candidates", candidates, 4, 100_000),
            rounds=None if rounds is None else check_int("rounds", rounds, 0, 100),
        )
        self.particle_model = ParticleModel.of(self.acquisition)
        self.breaks_ties = bool(task.layout.delay or task.layout.covariate_dim)

    def in_batches_of(self, size: int) -> Self:
        """The same planner for a study that runs `size` designs at a time, and stops only between such batches."""
        planner = copy(self)
        planner.acquisition, planner._sizing = replace(self.acquisition, batch_size=size), None
        planner.particle_model = self.particle_model and self.particle_model.with_acquisition(planner.acquisition)
        planner.breaks_ties = True
        return planner

    def merit(self, scored: ScoredDesigns) -> Tensor:
        """What each design is worth for one step, `(B, P)`: by default its net gain."""
        return scored.net_gains

    def objective(self, scored: ScoredDesigns) -> Tensor:
        """What designs are ranked by, `(B, P)`: their `merit`, and among equals perhaps their informativeness."""
        return scored.with_ties_broken(self.merit(scored)) if self.breaks_ties else self.merit(scored)

    @torch.no_grad()
    def myopic_design(self, state: State) -> Tensor:
        """The rows `(B,)` or points `(B, D)` with the largest `objective`."""
        return self.acquisition.optimise(state, self.objective).best.actions(self.layout)[:, 0]

    @abstractmethod
    def plan(self, state: State, precision: Precision) -> Appraisal:
        """Appraise a chunk of problems that fits in memory. They share their `plan_length` and `n_pending`."""

    def plan_length(self, state: State) -> Tensor:
        """How many steps `(B,)` each problem's plan has."""
        return torch.ones_like(state.steps_left)

    def memory_needed(self, state: State) -> float:
        """About how many numbers are held to plan one problem."""
        n_designs = min(state.action_mask.shape[1] or 32, 128)
        return max(self.sizing_futures(state).size, 1000) * n_designs

    def sizing_futures(self, state: State) -> Futures:
        """A small posterior by which searches are sized. It is made once for each device."""
        if self._sizing is None or self._sizing.shortlist.rows.device != state.context.device:
            self._sizing = self.acquisition.sizing_futures(state)
        return self._sizing

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """Rows `(B,)` or points `(B, D)`; with a price, stop where no plan is worth more than deciding now."""
        appraisal = self.appraise(state, Precision.SIGN if self.layout.can_stop else Precision.NONE)
        return design_or_stop(self.layout, state, appraisal.design, appraisal.worth)

    def worth(self, state: State) -> Tensor:
        """How much more `(B,)` going on is expected to earn than deciding now, net of the price and the harm."""
        return self.appraise(state).worth

    @torch.no_grad()
    def appraise(self, state: State, precision: Precision = Precision.VALUE) -> Appraisal:
        """The next `design`, the `worth` of going on with it, and that worth's Monte Carlo standard `error`."""
        if isinstance(self.acquisition, ModelAcquisition):
            self.acquisition.draws(state)  # so that the particles of every chunk are cached
        memory = self.memory_needed(state)
        if memory > _MAX_MEMORY:
            raise BedError(f"This search would hold {memory:.1g} numbers for one problem. {self.how_to_shrink}")
        chunk_size = int(max(MEMORY * (1 if state.context.is_cpu else _GPU_MEMORY_FACTOR) // memory, 1))
        unique, inverse = self._unique_problems(state)
        groups = self.plan_length(unique) * (1 + state.pending_mask.shape[1]) + unique.n_pending()
        return in_chunks(partial(self.plan, precision=precision), unique, groups, chunk_size)[inverse]

    def _unique_problems(self, state: State) -> tuple[State, Tensor]:
        """The problems that differ, and the index `(B,)` of each problem among them.

        Only an exact posterior is deduplicated. It ignores the order of the results, and so does the hash.
        """
        problems = torch.arange(len(state), device=state.context.device)
        if len(state) == 1 or self.layout.restricted or not getattr(self.task.predictor, "exact", False):
            return state, problems
        results = torch.cat([state.history_x, torch.atleast_3d(state.history_y)], 2)
        hashes = (_hash(results) * state.history_mask).sum(1)
        for index, (name, field) in enumerate(vars(state).items()):
            if not name.startswith("history"):
                hashes = hashes + (2 * index + 1) * _hash(field.reshape(len(state), field[0].numel()))
        hashes, inverse = hashes.unique(return_inverse=True)
        representatives = problems.new_zeros(len(hashes)).scatter_reduce(0, inverse, problems, "amax")
        return state[representatives], inverse


def in_chunks(appraise: Callable[[State], Appraisal], state: State, groups: Tensor, chunk_size: int) -> Appraisal:
    """Call `appraise` on at most `chunk_size` problems at a time, which are all in one of the `groups (B,)`."""
    chunks = [chunk for group in groups.unique() for chunk in (groups == group).nonzero()[:, 0].split(chunk_size)]
    if len(chunks) == 1:
        return appraise(state)
    original_order = torch.cat(chunks).argsort()
    return Appraisal.cat([appraise(state[chunk]) for chunk in chunks])[original_order]


def _hash(numbers: Tensor) -> Tensor:
    """A 64-bit hash `(...)` of the bits of `numbers (..., F)`."""
    positions = torch.arange(1, numbers.shape[-1] + 1, device=numbers.device) << 32
    bits = numbers.double().view(torch.int64)
    return _mix_bits(_mix_bits(_mix_bits(bits) + positions).sum(-1))


def _mix_bits(bits: Tensor) -> Tensor:
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        bits = (bits ^ (bits >> 29)) * multiplier
    return bits
