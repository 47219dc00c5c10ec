"""BINOCULARS (Jiang, Chai, Gonzalez and Garnett, 2020): plan the best fixed batch, run one member, and plan again.

The paper's algorithm, at each step, with T steps left:

1. Find X* = argmax_X Q(X | D), where Q(X | D) = E_Y[u(Y | X, D)] is the expected gain of a batch X of T designs that
   are run without looking at their results. That is `best_batch`, or `optimise_batch` where Q is differentiable.
2. Run one member of X*. That is `Binoculars._pick`.

Any member maximises B(x | D) = E_y[u(y | x, D)] + max_X' E_y[Q(X' | D + (x, y))], over batches X' of T - 1. This is a
lower bound on the Bellman value Q_T(x | D), which `planning.tree.bellman_values` computes. Here T is capped at `q`.
"""

from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from bed_agents.baselines.edug import EDUG
from bed_agents.planning.acquisition import Optimised, gain_is_expected_improvement
from bed_agents.planning.appraisal import Appraisal, Precision, appraise_best
from bed_agents.planning.beam_search import best_batch
from bed_agents.planning.boxes import maximise
from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.limits import MEDIUM, WORK, clamped
from bed_agents.planning.particle_plans import ParticlePlans
from bed_agents.planning.planner import in_chunks
from bed_agents.planning.plans import ExactPlan, RolloutPlan, affordable_worlds
from bed_agents.planning.policies import in_order_policy
from bed_agents.planning.scored_designs import ScoredDesigns, diverse_subset
from bed_envs.core.batch import take
from bed_envs.core.futures import Futures
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.gaussian.warped import Integrates
from bed_envs.support.errors import check_choice, check_int
from bed_envs.support.seeding import categorical

if TYPE_CHECKING:
    from bed_agents.planning.batch_acquisition import BatchAcquisition

_BEAM_WORK = 1e7  # numbers that the beam search touches for one design, unless a beam of one batch needs more
_MAX_BEAM_WIDTH = 256
_MIN_DESIGNS = 32  # that a batch is chosen from
_FEW_RESULTS = 4  # of a design; with no more, up to `_MAX_COMBINATIONS` of them are listed and not sampled
_MAX_COMBINATIONS = 256
_GRADIENT_SAMPLES, _BEAM_SAMPLES = 128, 32  # by default


class _BeamSize(NamedTuple):
    """How large a beam search is."""

    designs: int  # to choose among
    width: int  # partial batches in the beam
    paths: int  # of each batch
    samples: int | None  # the same number if those paths are sampled; None if they are all its results


class Binoculars(EDUG):
    """Plans `q` experiments, or as many as are left. With a price, it stops when no batch of up to `q` pays.

    Args:
        pick: "best" runs the member with the highest one-step gain, and "sample" draws in proportion to that gain.
        samples: the worlds on which a batch is valued, if its results are too many to list.
    """

    how_to_shrink = "Lower samples or q."
    _previous: tuple[Tensor, Tensor] | None = None  # the designs so far at the last gradient ascent, and its batch

    def __init__(
        self,
        task: Brief,
        q: int = 4,
        pick: str = "best",
        samples: int | None = None,
        surrogate: str | None = None,
        particles: int | None = None,
        candidates: int | None = None,
        rounds: int | None = None,
    ) -> None:
        super().__init__(task, surrogate, particles, candidates, rounds)
        check_choice("pick", pick, ["best", "sample"])
        self.q, self.pick = check_int("q", q, 1, 64), pick
        is_differentiable = gain_is_expected_improvement(task) or isinstance(task.predictor, Integrates)
        self.uses_gradients = is_differentiable and not (task.layout.charged or task.layout.restricted)
        default_samples = _GRADIENT_SAMPLES if self.uses_gradients else _BEAM_SAMPLES
        self.samples = default_samples if samples is None else check_int("samples", samples, 2, 65_536)

    def plan_length(self, state: State) -> Tensor:
        """The size `(B,)` of each problem's batch."""
        return state.steps_left.clamp(1, self.q)

    def memory_needed(self, state: State) -> float:
        """The numbers held by a one-step search, and by the beam."""
        futures = self.sizing_futures(state)
        size = self._beam_size(state, futures, self.q)
        return super().memory_needed(state) + size.width * size.paths * size.designs * futures.work / 2

    def appraise(self, state: State, precision: Precision = Precision.VALUE) -> Appraisal:
        """The next design and its batch's worth. That is infinite after gradient ascent, where nothing has a price."""
        if self.uses_gradients and not state.n_pending().any():
            return in_chunks(self._plan_by_gradients, state, self.plan_length(state), len(state))
        return super().appraise(state, precision)

    def plan(self, state: State, precision: Precision) -> Appraisal:
        """One member of the best batch that a beam search finds, and that batch's worth."""
        q = int(self.plan_length(state).max())
        if q == 1:
            return super().plan(state, precision)
        tried, myopic = self.acquisition.optimise(state, self.objective, q)
        n_designs = self._beam_size(state, self.sizing_futures(state), q).designs
        scored = diverse_subset(self.layout, tried, myopic, n_designs)
        root = FantasyPaths.root(self.task, state, scored, self.acquisition.futures(state, scored.shortlist))
        size = self._beam_size(state, root.futures, q)
        run_counts, worth = best_batch(root, q, size.width, size.samples)

        member = self._pick(scored, run_counts)
        if self.particle_model is not None:
            member = self.particle_model.noise_check(state, member).rerank(tried, self.objective).best
        in_sample = Appraisal.of(self.layout, member, worth.maximum(myopic.net_gains[:, 0]))
        is_exact = size.samples is None and self.particle_model is None
        if precision is Precision.NONE or is_exact:
            return in_sample
        held_out = self._reappraise_batch(state, in_sample, precision, Optimised(tried, myopic), scored, run_counts)
        return held_out.but(design=in_sample.where(in_sample.worth > 0, held_out).design)

    def batch_acquisition(self, state: State) -> "BatchAcquisition":
        """The paper's differentiable Q(X | D): q-EI in optimisation, and det K in quadrature."""
        from bed_agents.planning import batch_acquisition  # BoTorch is slow to import

        posterior = self.task.predictor.fit(state)  # type: ignore[attr-defined]
        if self.layout.ranks:
            return batch_acquisition.q_expected_improvement(posterior, state, self.samples)
        return batch_acquisition.covariance_determinant(posterior)

    def optimise_batch(self, state: State, acquisition: "BatchAcquisition", q: int) -> Tensor:
        """The best batch `(B, q, D)` by gradient ascent. The previous batch, less the member that ran, is one start."""
        from bed_agents.planning import batch_acquisition

        warm_start = state.history_x[:, :0]
        if self._previous is not None and torch.equal(self._previous[0], state.history_x[:, :-1]):
            previous_batch = self._previous[1]
            distances = (previous_batch - state.history_x[:, -1:]).norm(dim=2)
            warm_start = take(previous_batch, distances.topk(distances.shape[1] - 1).indices)
        batch = batch_acquisition.optimise_batch(acquisition, state, q, warm_start[:, :q])
        self._previous = state.history_x, batch
        return batch

    def _plan_by_gradients(self, state: State) -> Appraisal:
        acquisition, q = self.batch_acquisition(state), int(self.plan_length(state).max())
        batch = (
            maximise(acquisition.of_points, state)[:, None] if q == 1 else self.optimise_batch(state, acquisition, q)
        )
        log_gains = acquisition.of_points(batch.double())
        member = log_gains.argmax(1, keepdim=True) if self.pick == "best" or q == 1 else self._sample(log_gains)
        worth = torch.full_like(log_gains[:, 0], torch.inf)
        return Appraisal(take(batch, member)[:, 0], worth, torch.zeros_like(worth))

    def _pick(self, scored: ScoredDesigns, run_counts: Tensor) -> ScoredDesigns:
        """The member `(B, 1)` to run, of the batch that has `run_counts (B, P)` of the `scored` designs."""
        members = scored.but(open=scored.open & (run_counts > 0))
        tie_breaks = 1e-9 * run_counts * members.gains.amax(1, keepdim=True).clamp_min(1e-200)
        gains = members.gains + tie_breaks
        if self.pick == "best":
            return members.top(gains, 1)
        return members.select(self._sample((gains * members.open).log()))

    def _sample(self, log_gains: Tensor) -> Tensor:
        """A position `(B, 1)` that is drawn in proportion to the gains."""
        return categorical(self.rng, log_gains.nan_to_num(-torch.inf).cpu()).to(log_gains.device)[:, None]

    def _reappraise_batch(
        self,
        state: State,
        in_sample: Appraisal,
        precision: Precision,
        one_step: Optimised,
        scored: ScoredDesigns,
        run_counts: Tensor,
    ) -> Appraisal:
        """Value the batch in other worlds than chose it, or the best design of `one_step` if that does better."""
        tried, myopic = one_step

        def batch_of(problem: Tensor, counts: Tensor) -> tuple[ScoredDesigns, list[int]]:
            """One problem's batch with these `counts (1, P)`, and a stride of one run for each member."""
            picks = torch.repeat_interleave(counts[0])
            return scored[problem].select(picks[None]), [1] * len(picks)

        def appraise_on_particles(plans: ParticlePlans, problem: Tensor, precision: Precision) -> Appraisal:
            counts = run_counts[problem]
            if plans.calibration is not None and in_sample.worth[problem] <= 0:  # the particles' error may hide a gain
                root, q = plans.root(scored[problem]), int(self.plan_length(state).max())
                size = self._beam_size(state, root.futures, q)
                counts, _ = best_batch(root, q, size.width, size.samples)
            batch, strides = batch_of(problem, counts)
            reweighting = plans.reweighting(batch, in_order_policy, strides, WORK, may_stop=False)
            linear = plans.linear(batch, in_order_policy, strides, WORK, may_stop=False)
            short = plans.one_step(tried[problem], myopic[problem])
            return appraise_best(self.layout, short, chain(reweighting, linear), precision)

        is_due = in_sample.worth.isfinite()
        if precision is Precision.SIGN:
            if self.particle_model is None:
                is_due = (in_sample.worth > 0) & (myopic.net_gains[:, 0] <= 0)
            else:
                check = self.particle_model.noise_check(state, myopic)
                is_due = ((in_sample.worth > 0) | check.is_near_break_even()) & ~check.surely_pays()
        if self.particle_model is not None:
            return self.reappraise(state, in_sample, is_due, precision, appraise_on_particles)

        appraisal = in_sample
        for problem in is_due.nonzero():
            batch, strides = batch_of(problem, run_counts[problem])
            futures = self.acquisition.futures(state[problem], batch.shortlist).reduced(MEDIUM.draws)
            root = FantasyPaths.root(self.task, state[problem], batch, futures)
            n_worlds = affordable_worlds(WORK, root, len(strides))
            plan = RolloutPlan(root, in_order_policy, strides, n_worlds, may_stop=False)
            short = ExactPlan(myopic[problem], myopic.net_gains[problem, 0])
            appraisal = appraisal.put(problem, appraise_best(self.layout, short, [plan], precision))
        return appraisal

    def _beam_size(self, state: State, futures: Futures, q: int) -> _BeamSize:
        n_results = futures.n_results
        n_combinations = n_results ** (q - 1)
        max_listed = max(self.samples, _MAX_COMBINATIONS) if n_results <= _FEW_RESULTS else self.samples
        samples = None if n_combinations <= max_listed else self.samples
        n_paths = samples or n_combinations
        n_designs = min(max(_MIN_DESIGNS, 2 * q), state.action_mask.shape[1] or 128)
        width = clamped(_BEAM_WORK // (q * n_paths * n_designs * futures.work), 1, _MAX_BEAM_WIDTH)
        return _BeamSize(n_designs, width, n_paths, samples)
