"""The one-step acquisition function of any task: expected Decision Utility Gain (Eq. 6 of the TNDP paper)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from bed_agents.planning.boxes import maximise, perturbed_points, raw_points, with_allowed_points
from bed_agents.planning.limits import COARSE, FINE, MEDIUM, MEMORY, clamped
from bed_agents.planning.schedule import Columns, Schedule, has_pending
from bed_agents.planning.scheduled_futures import ScheduledFutures
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_envs.core.charges import price_of
from bed_envs.core.constraints import Constraints
from bed_envs.core.costs import CostModel
from bed_envs.core.draws import Draws
from bed_envs.core.futures import Foresees, Futures, Shortlist, Shortlists
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.gaussian.improvement import log_improvement_at
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.predictors.refitted import RefittedFutures
from bed_envs.support.seeding import sobol, stream
from bed_envs.utilities.parameters import ParameterUtility
from bed_envs.utilities.ranking import BestPoint
from bed_envs.utilities.reweighting import Harms, Resolution, Sample, reweighted

Objective = Callable[[ScoredDesigns], Tensor]  # what designs are ranked by, (B, P)

_MAX_SHORTLIST = 128  # designs that are scored together
_BOX_FINALISTS = 4  # the best points so far: a round of local search looks around them
_POOL_FINALISTS = 12  # rows that are scored again on all of a model's draws
_POINTS_PER_COLUMN = 24  # that a model's box proposes by default
_MAX_ROWS_PER_ARM = 4  # on a shortlist, where a result bears on one target alone
_SIZING_DESIGNS = 16
_NUMBERS_PER_DESIGN = 1000  # that are held to score one design, at least
_PENDING_FANTASIES = 1024  # on which the gain of pending designs is measured


class Optimised(NamedTuple):
    """The outcome of `Acquisition.optimise`."""

    tried: ScoredDesigns  # every design that was scored, (B, N)
    best: ScoredDesigns  # (B, 1)


@dataclass(frozen=True)
class Acquisition:
    """Scores designs by EDUG(x) = E_y[max_a E[u | h, (x, y)]] - max_a E[u | h], under the task's predictor.

    `Acquisition.of(task)` makes the right kind for a task.

    Attributes:
        search_detail: how finely a model's draws are valued while many designs are compared.
        candidates: the points of a box that are proposed at first, and about thrice those of each later round.
        rounds: of local search around a box's best points.
        batch_size: how many designs each later batch of the study has.
    """

    task: Brief
    search_detail: Resolution = COARSE
    candidates: int | None = None
    rounds: int | None = None
    batch_size: int = 1

    @staticmethod
    def of(task: Brief, **options: Any) -> "Acquisition":
        """The acquisition function of `task`, with any of the other attributes as `options`."""
        return ModelAcquisition(task, **options) if isinstance(task, Mechanistic) else Acquisition(task, **options)

    @property
    def schedule(self) -> Schedule:
        """When the study learns its results."""
        return Schedule(self.task.layout.delay, self.batch_size)

    def is_scheduled(self, state: State, looks_ahead: bool = True) -> bool:
        """Whether a choice must allow for pending designs or, if it `looks_ahead`, for late results or subjects."""
        later_steps_differ = bool(self.schedule.most_pending or self.task.layout.covariate_dim)
        return has_pending(state) or (looks_ahead and later_steps_differ)

    def scheduled(
        self, state: State, shortlist: Shortlist, looks_ahead: bool = True
    ) -> tuple[Shortlist, Callable[[Futures], Futures]]:
        """The designs that a posterior must follow for a choice among the `shortlist`, and what to wrap it in."""
        if not self.is_scheduled(state, looks_ahead):
            return shortlist, lambda posterior: posterior
        columns = Columns.of(self.task, state, shortlist, looks_ahead)
        return columns.shortlist, partial(ScheduledFutures.of, shortlist, columns, self.schedule)

    def futures(
        self, state: State, shortlist: Shortlist, detail: Resolution = MEDIUM, looks_ahead: bool = True
    ) -> Futures:
        """The `posterior` for a choice among the `shortlist`, with any pending designs, late results and subjects."""
        followed, wrap = self.scheduled(state, shortlist, looks_ahead)
        return wrap(self.posterior(state, followed, detail))

    def pending_gain(self, state: State, unrelated: bool = False) -> Tensor:
        """What the pending results are expected to gain `(B,)`; or what a model's draws make of `unrelated` results."""
        if not has_pending(state):
            return torch.zeros_like(state.steps_left, dtype=torch.float64)
        futures = self._pending_futures(state)
        return (futures.unrelated() if unrelated else futures).pending_gain(_PENDING_FANTASIES)

    def believed_results(self, state: State, levels: Sequence[float]) -> Tensor:
        """One fantasy `(B, Q, ...)` of the results of Q pending designs, at these quantiles."""
        return self._pending_futures(state).believed_results(levels)

    def posterior(self, state: State, shortlist: Shortlist, detail: Resolution = MEDIUM) -> Futures:
        """The posterior, ready to fantasize results of the `shortlist`: by its own fast update, or by refitting."""
        task, layout = self.task, self.task.layout
        has_own_ranking = layout.continuous and layout.ranks and not gain_is_expected_improvement(task)
        if isinstance(task.predictor, Foresees) and not has_own_ranking:
            futures = task.predictor.foresee(task.utility, state, shortlist)
            if futures is not None:
                return futures
        return RefittedFutures.of(task.utility, task.predictor, state, shortlist, layout.repeats)

    def score(self, state: State, shortlist: Shortlist, detail: Resolution) -> ScoredDesigns:
        """The one-step values of the `shortlist`, computed in chunks that fit in memory."""
        chunk_size = clamped(4 * MEMORY // (self._numbers_per_design(detail) * len(state)), 1, _MAX_SHORTLIST)
        chunks = zip(
            state.for_subject(shortlist.designs).split(chunk_size, 1), shortlist.rows.split(chunk_size, 1), strict=True
        )
        return ScoredDesigns.extended(*(self._score_chunk(state, Shortlist(*chunk), detail) for chunk in chunks))

    def optimise(self, state: State, objective: Objective, steps: int = 1) -> Optimised:
        """Search for the design with the largest `objective`, among those that suit a plan of so many `steps`."""
        tried = self._search(state, self.shortlist(state, steps), objective, FINE)
        return Optimised(tried, tried.top(objective(tried), 1))

    def shortlist(self, state: State, steps: int = 1, count: int = _MAX_SHORTLIST) -> Shortlist:
        """The designs to score for a plan of so many `steps`: points of a box, or the rows of a pool.

        A pool of more than `count` rows is cut down, if the predictor knows how.
        """
        task, layout = self.task, self.task.layout
        if layout.continuous:
            return Shortlist.of_points(with_allowed_points(task, state, self._initial_points(state)))
        if layout.context_is_design and isinstance(task.predictor, Surrogate) and not layout.has_costs:
            count = min(count, max(layout.n_arms, 1) * min(steps, _MAX_ROWS_PER_ARM))
        n_rows = state.action_mask.shape[1]
        if isinstance(task.predictor, Shortlists) and n_rows > count:
            return Shortlist.of_rows(state, task.predictor.shortlist(task.utility, state, count))
        rows = torch.arange(n_rows, device=state.context.device)
        return Shortlist(state.candidates, rows.expand(len(state), -1))

    def sizing_futures(self, state: State) -> Futures:
        """A small posterior of the first problem, whose `work` and `size` tell how large a search is affordable."""
        problem = state[:1].with_pending_slots(0)
        if self.task.layout.continuous:
            points = 2 * sobol(_SIZING_DESIGNS, self.task.layout.design_dim) - 1
            return self.futures(problem, Shortlist.of_points(points[None].to(problem.history_x)))
        rows = torch.arange(min(problem.action_mask.shape[1], _SIZING_DESIGNS), device=problem.context.device)
        return self.futures(problem, Shortlist.of_rows(problem, rows[None]))

    def has_more_states_than(self, limit: int) -> bool:
        """Whether `limit` draws would be only a sample of the posterior. Only a model's posterior is draws."""
        return False

    @property
    def _n_points(self) -> int:
        return self.candidates or _POINTS_PER_COLUMN * self.task.layout.design_dim

    def _pending_futures(self, state: State) -> ScheduledFutures:
        state = state.with_pending_packed()
        newest = Shortlist(state.pending_x[:, -1:], state.pending_row[:, -1:])
        return cast(ScheduledFutures, self.futures(state, newest, looks_ahead=False))

    def _numbers_per_design(self, detail: Resolution) -> int:
        return _NUMBERS_PER_DESIGN

    def _initial_points(self, state: State) -> Tensor:
        """The points `(B, P, D)` from which the search of a box starts."""
        points = raw_points(state).float()
        if not gain_is_expected_improvement(self.task):
            return points
        assert isinstance(self.task.predictor, Surrogate)
        log_improvement = partial(log_improvement_at, self.task.predictor.fit(state), state)
        return torch.cat([maximise(log_improvement, state)[:, None], points], 1)

    def _search(self, state: State, shortlist: Shortlist, objective: Objective, detail: Resolution) -> ScoredDesigns:
        """Score the `shortlist`. In a box, go on to score rounds of random perturbations of the best points so far."""
        tried = self.score(state, shortlist, detail)
        if not self.task.layout.continuous:
            return tried
        rounds = (self.task.layout.design_dim + 1) // 2 if self.rounds is None else self.rounds
        n_perturbations = max(self._n_points // (3 * _BOX_FINALISTS), 1)
        rng = stream(0, "search")
        for _ in range(rounds):
            centres = tried.top(objective(tried), _BOX_FINALISTS).designs
            nearby = Shortlist.of_points(perturbed_points(centres, n_perturbations, rng))
            tried = tried.extended(self.score(state, nearby, self.search_detail))
        return tried

    def _score_chunk(self, state: State, shortlist: Shortlist, detail: Resolution) -> ScoredDesigns:
        layout, futures = self.task.layout, self.futures(state, shortlist, detail, looks_ahead=False)
        actions = layout.actions.select(shortlist.rows, shortlist.designs)
        costs = CostModel.of(self.task).costs(state, actions).double()
        harm = self._harm(state, futures).double() if layout.has_harm else torch.zeros_like(costs)
        return ScoredDesigns(
            *shortlist,
            open=Constraints.of(self.task).is_open(state, actions),
            gains=futures.gains()[:, 0].double(),
            informativeness=futures.informativeness()[:, 0].double(),
            costs=costs,
            harm=harm,
            charges=price_of(layout, state) * costs + harm,
        )

    def _harm(self, state: State, futures: Futures) -> Tensor:
        if (harm := futures.harm()) is not None:
            return harm[:, 0]
        belief = self.task.utility.believe(state, self.task.predictor)
        return self.task.expected_harm(state, belief, futures.shortlist.designs)


@dataclass(frozen=True)
class ModelAcquisition(Acquisition):
    """The same for a mechanistic model, whose posterior is weighted draws that take a result in by reweighting."""

    task: Mechanistic

    @property
    def harms(self) -> Harms | None:
        """The function that gives a design's harm under each draw; None if designs do no harm."""
        return self.task.harms if self.task.layout.has_harm else None

    @property
    def utility(self) -> ParameterUtility:
        """The task's utility, which is a function of the model's parameters."""
        return cast(ParameterUtility, self.task.utility)

    def draws(self, state: State, predictor: Predictor | None = None) -> Draws:
        """The posterior's weighted draws, by the task's own predictor unless another is given. It caches them."""
        return cast(Draws, self.utility.believe(state, predictor or self.task.predictor))

    def sample(self, state: State) -> Sample:
        """The task's own draws, with the utility's values at each."""
        return Sample.of(self.utility, self.draws(state))

    def has_more_states_than(self, limit: int) -> bool:
        """Whether the prior is continuous, or has more than `limit` states."""
        atoms = self.task.model.prior.atoms
        return atoms is None or len(atoms) > limit

    def posterior(self, state: State, shortlist: Shortlist, detail: Resolution = MEDIUM) -> Futures:
        """The draws, with a table of the likelihood of each result of the `shortlist`."""
        return reweighted(self.utility, self.draws(state), shortlist, detail, self.harms)

    def optimise(self, state: State, objective: Objective, steps: int = 1) -> Optimised:
        """Search on a few of the draws, and then score the finalists on all of them."""
        shortlist = self.shortlist(state, steps)
        n_finalists = _BOX_FINALISTS if self.task.layout.continuous else _POOL_FINALISTS
        if shortlist.rows.shape[1] <= n_finalists:
            tried = finalists = self._search(state, shortlist, objective, FINE)
        else:
            tried = self._search(state, shortlist, objective, self.search_detail)
            finalists = self.score(state, tried.top(objective(tried), n_finalists).shortlist, FINE)
        return Optimised(tried, finalists.top(objective(finalists), 1))

    def sizing_futures(self, state: State) -> Futures:
        """A small form of the prior, so that the size of a search doesn't depend on the results."""
        return super().sizing_futures(state.but(history_mask=torch.zeros_like(state.history_mask)))

    def _numbers_per_design(self, detail: Resolution) -> int:
        n_draws = min(detail.draws, 4 * getattr(self.task.predictor, "n_particles", 1000))
        return max(_NUMBERS_PER_DESIGN, n_draws * detail.results)

    def _initial_points(self, state: State) -> Tensor:
        """The points that the model proposes for some of its draws, and the cheapest point."""
        points = self.task.propose(self.draws(state).thinned(self._n_points, 0.75), stream(0, "proposals"))
        if not self.task.layout.has_costs:
            return points
        return torch.cat([points, self.task.cheapest_design.to(points).expand(len(state), 1, -1)], 1)


def gain_is_expected_improvement(task: Brief) -> bool:
    """Whether this is Bayesian optimisation: the predictor is a GP, and the decision is the best point found."""
    return isinstance(task.predictor, Surrogate) and type(task.utility).decide is BestPoint.decide
