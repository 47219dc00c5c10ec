"""Plans for a model whose posterior is a set of particles. Each is made on one set, and valued on held-out sets.

A plan that is valued on its own particles takes their noise for gain, and all the more as the unknowns grow.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import cache
from itertools import chain
from typing import Self

from torch import Tensor

from bed_agents.planning.acquisition import Acquisition, ModelAcquisition
from bed_agents.planning.appraisal import SIGNIFICANT, Appraisal
from bed_agents.planning.break_even import Calibration
from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.limits import FINE, MEDIUM, WORK
from bed_agents.planning.linear_bayes import LinearBayes, SimulatedWorlds, max_linear_designs, suits_linear_bayes
from bed_agents.planning.noise_check import NoiseCheck
from bed_agents.planning.plans import (
    TRAINING_ROUND,
    ExactPlan,
    Plan,
    RolloutPlan,
    TreePlan,
    affordable_worlds,
    sampling_offset,
)
from bed_agents.planning.policies import Policy, in_order_policy
from bed_agents.planning.rollout import HeldOutWorlds
from bed_agents.planning.schedule import has_pending
from bed_agents.planning.scored_designs import ScoredDesigns
from bed_agents.planning.simulation import MAX_STEPS, SimulatedStudies
from bed_envs.core.functions import is_slow
from bed_envs.core.futures import Futures, Shortlist
from bed_envs.core.protocols import Predictor
from bed_envs.core.stakes import Estimating, Learning
from bed_envs.core.state import State
from bed_envs.core.weighted import KEPT_DRAWS, Weighted
from bed_envs.predictors.sampled.particles import Particles
from bed_envs.support.seeding import stream
from bed_envs.utilities.reweighting import Sample

_HELD_OUT_DRAWS = 2048
_DRAWS = 8192, _HELD_OUT_DRAWS  # the fewest particles on which plans are made, and on which each round values them
_SLOW_DRAWS = 1024, 512  # the same, where each one takes a call of the user's solver
_TREE_DRAWS = 1024  # on which a tree of several steps is searched
_TREE_RESULTS, _ROLLOUT_RESULTS = 64, 16  # that stand for all of a design's results
_FEW_DESIGNS = 4  # with no more than this, a rollout can afford twice the results
_MAX_ESTIMATES = 128  # quantities to estimate, beyond which reweighting is too slow
_MIN_REWEIGHTING_WORLDS, _MIN_LINEAR_WORLDS = 128, 256
_MAX_SUBJECT_RESULTS = 32  # numbers that linear Bayes follows where subjects differ, and each path has its covariance

# Signs that the fast plans may have missed much, so that whole studies should be simulated.
_SATURATED_NATS = 1.5  # from here on, the draws may be too few to hold what a plan learns
_OVERFITTED = 1.5  # a plan's in-sample worth is this many times its held-out worth
_ABOVE_NOISE = 2.0  # a design is this many times as informative as unrelated results


class ParticleModel:
    """A model whose posterior is too large to list. Each round of valuing gets particles of its own."""

    def __init__(self, acquisition: ModelAcquisition) -> None:
        self.acquisition, self.task = acquisition, acquisition.task
        self._predictors: dict[int, Predictor] = {}

    @classmethod
    def of(cls, acquisition: Acquisition) -> Self | None:
        """The model of this `acquisition`, or None if plans can be made on the true posterior."""
        if isinstance(acquisition, ModelAcquisition) and acquisition.has_more_states_than(MEDIUM.draws):
            return cls(acquisition)
        return None

    def with_acquisition(self, acquisition: Acquisition) -> Self:
        """The same model and particles, for another schedule of the same task."""
        assert isinstance(acquisition, ModelAcquisition)
        model = copy(self)
        model.acquisition = acquisition
        return model

    def noise_check(self, state: State, design: ScoredDesigns) -> NoiseCheck:
        """Checks of a `design (B, 1)` that was chosen on the task's own particles."""
        return NoiseCheck(self.acquisition, state, design)

    def sample(self, state: State, round_index: int, like: Sample | None = None) -> Sample:
        """A round's own particles. With `like`, they can score the decisions that were made on that sample."""
        draws = self.acquisition.draws(state, self._predictor(round_index))
        return Sample.of(self.acquisition.utility, draws, like)

    def _predictor(self, round_index: int) -> Predictor:
        """The round's predictor. A finite prior's is exact, and each round samples its states anew."""
        own = self.task.predictor
        if self.task.model.prior.atoms is not None:
            return own
        if round_index not in self._predictors:
            own = own if isinstance(own, Particles) else Particles(self.task.model)
            n_training, n_held_out = _SLOW_DRAWS if is_slow(self.task.model.likelihood) else _DRAWS
            n_particles = max(n_training if round_index == TRAINING_ROUND else n_held_out, own.n_particles)
            self._predictors[round_index] = own.resized(n_particles, own.seed + 1 + round_index)
        return self._predictors[round_index]


class ParticlePlans:
    """Makes the plans for the one problem of a `state`.

    A method that returns an iterator yields its plan, or nothing where that kind of plan does not apply.

    Attributes:
        training: the particles on which plans are made.
        calibration: near break-even, the expected payoffs that every sample is given; else None.
    """

    def __init__(self, model: ParticleModel, state: State) -> None:
        self.model, self.state = model, state
        self.harms = model.acquisition.harms
        training = model.sample(state, TRAINING_ROUND)
        self.calibration = Calibration.of(training, state)
        self.training = self._calibrated(training)
        self._held_out: Callable[[int], Sample] = cache(self._draw_held_out)
        self._reweighting_plan: RolloutPlan | None = None  # these two are the first of their kind that were made
        self._linear_posterior: LinearBayes | None = None

    def root(self, scored: ScoredDesigns) -> FantasyPaths:
        """The start of fantasy paths on the training particles, for a search of the `scored` designs."""
        shortlist, wrap = self.model.acquisition.scheduled(self.state, scored.shortlist)
        sample = self._thinned_training(shortlist, MEDIUM.draws)
        return self._root(scored, wrap(sample.futures(shortlist, MEDIUM.results)))

    def one_step(self, tried: ScoredDesigns, myopic: ScoredDesigns) -> Plan:
        """The plan that runs only the `myopic` design.

        Near break-even, the particles that chose it may have seen no gain in any design that was `tried`. The most
        informative for its cost then takes its place.
        """
        if self.calibration is not None and not myopic.gains.any():
            myopic = tried.most_informative()
        if not has_pending(self.state):
            return self.tree(myopic, 1)
        reweighting = self.reweighting(myopic, in_order_policy, [1], WORK, _TREE_DRAWS, may_stop=False)
        linear = self.linear(myopic, in_order_policy, [1], WORK, may_stop=False)
        return next(chain(reweighting, linear), None) or ExactPlan(myopic, myopic.net_gains[:, 0])

    def tree(self, scored: ScoredDesigns, depth: int) -> TreePlan:
        """The plan that runs the first of the `scored` designs, and then plays optimally among them all."""
        shortlist = scored.shortlist
        sample = self._thinned_training(shortlist, FINE.draws if depth == 1 else _TREE_DRAWS)
        results = sample.results_of(shortlist, _TREE_RESULTS)

        def held_out(round_index: int) -> Weighted:
            return self._thinned_held_out(round_index, shortlist, _HELD_OUT_DRAWS).futures(shortlist, results)

        return TreePlan(self._root(scored, sample.futures(shortlist, results)), depth, held_out, self.calibration)

    def reweighting(
        self,
        scored: ScoredDesigns,
        policy: Policy,
        strides: list[int],
        work: float,
        n_draws: int = KEPT_DRAWS,
        may_stop: bool = True,
    ) -> Iterator[RolloutPlan]:
        """A rollout that takes results in by reweighting `n_draws`. It suits any model, while enough of them fit."""
        posterior, (shortlist, wrap) = self.training.posterior, self._scheduled(scored, strides)
        if isinstance(posterior, Estimating) and posterior.stakes.shape[2] > _MAX_ESTIMATES:
            return
        sample = self._thinned_training(shortlist, n_draws)
        results = sample.results_of(shortlist, _ROLLOUT_RESULTS * (2 if scored.n_designs <= _FEW_DESIGNS else 1))
        root = self._root(scored, wrap(sample.futures(shortlist, results).reduced(n_draws)))
        n_worlds = affordable_worlds(work, root, len(strides), _MIN_REWEIGHTING_WORLDS, KEPT_DRAWS)

        def held_out(round_index: int) -> tuple[HeldOutWorlds, Tensor]:
            futures = self._thinned_held_out(round_index, shortlist, KEPT_DRAWS).futures(shortlist, results)
            return futures.fresh_worlds(n_worlds, sampling_offset(round_index))

        plan = RolloutPlan(root, policy, strides, n_worlds, may_stop, held_out)
        self._reweighting_plan = self._reweighting_plan or plan
        yield plan

    def linear(
        self, scored: ScoredDesigns, policy: Policy, strides: list[int], work: float, may_stop: bool = True
    ) -> Iterator[RolloutPlan]:
        """A rollout that takes results in by linear Bayes. It suits many unknowns, and results that tell much."""
        layout, (shortlist, wrap) = self.model.task.layout, self._scheduled(scored, strides)
        most = 2 * max_linear_designs(layout)
        if layout.covariate_dim:
            most, work = _MAX_SUBJECT_RESULTS // math.prod(layout.result_shape), 0.0
        is_too_wide = shortlist.rows.shape[1] > max(most, scored.n_designs)
        if is_too_wide or not suits_linear_bayes(self.training):
            return
        posterior = LinearBayes.of(self._thinned_training(shortlist, FINE.draws), shortlist)
        self._linear_posterior = self._linear_posterior or posterior
        root = self._root(scored, wrap(posterior))
        n_worlds = affordable_worlds(work, root, len(strides), _MIN_LINEAR_WORLDS, _HELD_OUT_DRAWS)

        def held_out(round_index: int) -> tuple[HeldOutWorlds, Tensor]:
            sample = self._held_out(round_index).with_harms(self.harms, shortlist)
            sample = sample.only(*sample.posterior.sample(n_worlds, sampling_offset(round_index)))
            worlds = SimulatedWorlds(sample, shortlist, stream(round_index, "simulated worlds"))
            return worlds, sample.posterior.weights[:, 0].double()

        yield RolloutPlan(root, policy, strides, n_worlds, may_stop, held_out)

    def with_calibration_error(self, appraisal: Appraisal) -> Appraisal:
        """The `appraisal` of these plans, with the doubt about the calibrated payoffs added to its error."""
        if self.calibration is None:
            return appraisal
        return appraisal.but(error=appraisal.error.hypot(self.calibration.error))

    def simulated_studies(self, n_steps: int, best_worth: Tensor) -> SimulatedStudies | None:
        """The slow plan of whole simulated studies, if the plans so far, with this `best_worth (1,)`, may miss much.

        That is so if reweighting ran out of draws, on results that do tell something, and linear Bayes can't stand in.
        """
        if self._reweighting_plan is None or self.model.acquisition.is_scheduled(self.state):
            return None
        seeks_information = isinstance(self.training.posterior, Learning)
        if seeks_information:
            is_needed = bool(best_worth > _SATURATED_NATS)
        else:
            in_sample = self._reweighting_plan.in_sample
            overfits = bool(in_sample.worth - SIGNIFICANT * in_sample.error > _OVERFITTED * best_worth.clamp_min(0))
            is_linear = self._linear_posterior is not None and self._linear_posterior.is_adequate()
            is_needed = overfits and not is_linear and self._any_informs(self._reweighting_plan.root.scored.shortlist)
        if not is_needed:
            return None
        n_steps = min(n_steps, MAX_STEPS)
        return SimulatedStudies(
            self.model.acquisition, self.state, n_steps, self._held_out, is_noisy=not seeks_information
        )

    def _any_informs(self, shortlist: Shortlist) -> bool:
        """Whether any design's result bears on the decision, beyond the draws' noise."""
        futures = self.training.thinned(MEDIUM.draws, stratified=False).futures(shortlist, _ROLLOUT_RESULTS)
        return bool(futures.informativeness().amax() > _ABOVE_NOISE * futures.unrelated().informativeness().amax())

    def _scheduled(self, scored: ScoredDesigns, strides: list[int]) -> tuple[Shortlist, Callable[[Futures], Futures]]:
        return self.model.acquisition.scheduled(self.state, scored.shortlist, looks_ahead=sum(strides) > 1)

    def _calibrated(self, sample: Sample) -> Sample:
        return sample if self.calibration is None else self.calibration.applied(sample)

    def _thinned_training(self, shortlist: Shortlist, count: int) -> Sample:
        return self._calibrated(self.training.with_harms(self.harms, shortlist).thinned(count))

    def _draw_held_out(self, round_index: int) -> Sample:
        return self._calibrated(self.model.sample(self.state, round_index, like=self.training))

    def _thinned_held_out(self, round_index: int, shortlist: Shortlist, count: int) -> Sample:
        sample = self._held_out(round_index).with_harms(self.harms, shortlist)
        return self._calibrated(sample.thinned(count, sampling_offset(round_index)))

    def _root(self, scored: ScoredDesigns, futures: Futures) -> FantasyPaths:
        return FantasyPaths.root(self.model.task, self.state, scored, futures)
