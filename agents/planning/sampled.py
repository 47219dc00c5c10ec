"""Plans on a model whose posterior is a sample. Each is made on one sample, and scored on others.

A plan that is scored on its own draws takes their noise for gain, and all the more as the unknowns grow.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from bed_agents.planning.foresight import FULL, PLANNING, Foresight, Offers
from bed_agents.planning.linear import Linear, Simulated
from bed_agents.planning.paths import Paths
from bed_agents.planning.plans import Played, Score, Tree, offset_of, worlds_within
from bed_agents.planning.rollout import Judge, Rule
from bed_envs.core.model import Mechanistic
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.core.weighted import KEPT_DRAWS, Choosing, Estimating, Weighted
from bed_envs.predictors.particles import Particles
from bed_envs.support.seeding import stream
from bed_envs.utilities.reweighting import Sample

_PLANNING_DRAWS, _JUDGING_DRAWS = 8192, 2048
_TREE_DRAWS = 1024  # on which a tree of several steps is searched
_RESULTS = 16  # of a design, in a plan that is played out
_LINEAR_NUMBERS = 128  # in the results of all the designs of a linear plan
_SUSPECT = 4.0  # standard errors by which the best of many designs may lead by luck
_SIBLINGS = 8  # neighbouring particles, which may be copies of one


def is_sampled(task: Brief) -> bool:
    """Whether plans on this task have only a sample of its posterior to go by."""
    if not isinstance(task, Mechanistic):
        return False
    return task.model.prior.atoms is None or len(task.model.prior.atoms) > PLANNING.draws


def surely_pays(foresight: Foresight, state: State, design: Offers) -> Tensor:
    """Whether one run of the `design` pays `(B,)` beyond doubt, when half of the particles decide and half score."""
    task: Any = foresight.task
    sample = Sample.of(task.utility, task.utility.believe(state, task.predictor)).harmed(foresight.harms, design.menu)
    whole = sample.thinned(_JUDGING_DRAWS, stratified=False).futures(design.menu, _RESULTS)
    side = torch.arange(whole.weights.shape[2], device=state.context.device) // _SIBLINGS % 2
    shares = (whole.weights * (side == half) for half in (0, 1))
    halves = [replace(whole, weights=each / each.sum(2, keepdim=True), products={}) for each in shares]
    trees = [Tree(Paths.of(task, state, design, half), 1, halves.__getitem__) for half in halves]
    score = Score.pooled([trees[0].score(1), trees[1].score(0)])
    return score.net > _SUSPECT * score.error


class Sources:
    """Predictors of one posterior that share no draws: number 0 is for making plans, and each other for a round."""

    def __init__(self, task: Any) -> None:
        self.task, self._made = task, dict[int, Predictor]()

    def __getitem__(self, number: int) -> Predictor:
        own = self.task.predictor
        if self.task.model.prior.atoms is not None:  # its states are sampled anew in each round
            return own
        if number not in self._made:
            own = own if isinstance(own, Particles) else Particles(self.task.model)
            count = max(_JUDGING_DRAWS, own.n_particles) if number else max(_PLANNING_DRAWS, own.n_particles)
            self._made[number] = own.resized(count, own.seed + 1 + number)
        return self._made[number]


class SampledPlans:
    """The plans that can be made for the one problem of a `state`."""

    def __init__(self, foresight: Foresight, sources: Sources, state: State) -> None:
        self.task: Any = foresight.task
        self.harms, self.sources, self.state = foresight.harms, sources, state
        self._judging: Callable[[int], Sample] = cache(self._fresh)

    @property
    def most_linear_designs(self) -> int:
        """How many designs a `linear` plan can choose among."""
        return max(_LINEAR_NUMBERS // math.prod(self.task.layout.result_shape), 2)

    def tree(self, offers: Offers, depth: int) -> Tree:
        """The first of the `offers`, and then optimal play among them all."""
        offers = offers.first if depth == 1 else offers
        own = self._planning.harmed(self.harms, offers.menu).thinned(FULL.draws if depth == 1 else _TREE_DRAWS)
        results = own.results_of(offers.menu, FULL.results)

        def judge(number: int) -> Weighted:
            return self._of_round(number, offers, _JUDGING_DRAWS).futures(offers.menu, results)

        return Tree(self._paths(offers, own.futures(offers.menu, results)), depth, judge)

    def reweighting(self, offers: Offers, rule: Rule, strides: list[int], stops: bool, work: float) -> Played:
        """A plan that takes its results in by reweighting. It suits any model, while enough of its draws fit them."""
        own = self._planning.harmed(self.harms, offers.menu).thinned(KEPT_DRAWS)
        results = own.results_of(offers.menu, _RESULTS)
        paths = self._paths(offers, own.futures(offers.menu, results).reduced(KEPT_DRAWS))
        worlds = worlds_within(work, paths, len(strides), 128, KEPT_DRAWS)

        def judge(number: int) -> tuple[Judge, Tensor]:
            futures = self._of_round(number, offers, KEPT_DRAWS).futures(offers.menu, results)
            return futures.fresh_worlds(worlds, offset_of(number))

        return Played(paths, rule, strides, worlds, stops, judge)

    def linear(self, offers: Offers, rule: Rule, strides: list[int], stops: bool, work: float) -> Iterator[Played]:
        """A plan that takes its results in by linear Bayes, if the decision rests on means.

        It suits many unknowns, and results that tell much.
        """
        if not isinstance(self._planning.posterior, Choosing | Estimating):
            return
        paths = self._paths(offers, Linear.of(self._planning.thinned(FULL.draws), offers.menu))
        worlds = worlds_within(work, paths, len(strides), 256, _JUDGING_DRAWS)

        def judge(number: int) -> tuple[Judge, Tensor]:
            sample = self._judging(number).harmed(self.harms, offers.menu)
            sample = sample.only(*sample.posterior.sample(worlds, offset_of(number)))
            rng = stream(number, "simulated worlds")
            return Simulated(sample, offers.menu, rng), sample.posterior.weights[:, 0].double()

        yield Played(paths, rule, strides, worlds, stops, judge)

    @cached_property
    def _planning(self) -> Sample:
        return Sample.of(self.task.utility, self.task.utility.believe(self.state, self.sources[0]))

    def _fresh(self, number: int) -> Sample:
        return Sample.of(self.task.utility, self.task.utility.believe(self.state, self.sources[number]), self._planning)

    def _of_round(self, number: int, offers: Offers, count: int) -> Sample:
        return self._judging(number).harmed(self.harms, offers.menu).thinned(count, offset_of(number))

    def _paths(self, offers: Offers, futures: Any) -> Paths:
        return Paths.of(self.task, self.state, offers, futures)
