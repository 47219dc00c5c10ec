"""The probes of a mechanistic model's fingerprint: each of its functions, on a grid of designs and parameters.

Users' files hold what each probe gave, by its name. So a probe never changes, and a better one gets a new name.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bed_envs.core.draws import Draws
from bed_envs.core.functions import is_slow
from bed_envs.core.mechanistic.prior import Prior
from bed_envs.core.mechanistic.task import Mechanistic
from bed_envs.core.probes import (
    FEW_DESIGNS,
    NUMBERS_PER_PROBE,
    REPEAT_CHANCES,
    SIMULATION_ROUNDING,
    NamedProbes,
    Probes,
    box_points,
    cycled,
    in_rounding_units,
)
from bed_envs.core.protocols import Labels
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.support.seeding import integers, normal, stream

_DENSITY_ROUNDING = 5e-4  # a relative change that passes for rounding, in a log density with a small noise scale
_MAX_DRAWS = 2**16  # of the prior
_AXES, _DIRECTIONS = 50, 32  # along which the prior's most extreme draws are taken: its first axes, and random others
_STRETCH = 1.5  # takes those draws from about 4 deviations to 6
_MAX_ROWS = 2048  # of a pool
_FEW_POINTS, _MANY_POINTS = 8, 512  # of the prior
_SLOW_POINTS = 32  # of the prior, for a function that takes Python's time for each
_SIMULATIONS = 256
_RULE_WORK = 2**24  # episodes x steps x history x designs, above which a rule is tried on fewer episodes


class _PriorPoints(NamedTuple):
    """Points `(S, P)` at which a prior is probed."""

    within: Tensor  # its most extreme draws, and then the others
    beyond: Tensor  # further out than any draw, where only a posterior may go


class ModelProbes(Probes):
    """Probes a task that has a mechanistic model."""

    task: Mechanistic
    problems_in_a_box = 32

    def _results(self, state: State, truth: Truth) -> dict[str, Tensor]:
        """The results and their likelihood, since yes/no results hide a small change."""
        model, parts = self.task.model, super()._results(state, truth)
        if model.likelihood is not None:
            history = state.history_x, state.history_y, state.history_mask
            parts["likelihood"] = model.log_likelihood(truth.values[:, None], *history)
        return parts

    def _varied_belief(self, state: State, truth: Truth, rng: torch.Generator) -> Belief:
        """Each problem is sure of its neighbour's parameters, so no posterior is computed."""
        points = truth.values.roll(1, 0)[:, None]
        weights = torch.ones_like(points[..., 0])
        return Draws.of(points, weights, weights.log())

    def _outcome_probes(self, problem: Problem, decision: Tensor) -> NamedProbes:
        """The prior, the likelihood, the harm, the payoffs and the rule."""
        task, layout, prior = self.task, self.layout, self.task.model.prior
        points = _prior_points(prior)
        designs = _some_rows(task.candidates) if layout.n_candidates else box_points(layout)
        if layout.covariate_dim:
            designs = task.with_covariates(cycled(designs, max(len(designs), _SIMULATIONS)))
        grids = {
            "many designs": (designs, points.within[-_FEW_POINTS:]),
            "many parameters": (designs[:FEW_DESIGNS], points.within[:_MANY_POINTS]),
            "far parameters": (designs[:FEW_DESIGNS], points.beyond),
        }
        listed = points.within[:_MANY_POINTS] if prior.atoms is None else prior.atoms
        yield "prior: values", lambda: in_rounding_units(prior.flatten(prior.values(listed)))
        yield "prior: density", lambda: _in_density_units(prior.log_density(torch.cat([listed, points.beyond])))
        sparse_grids = {"a few of each": (designs[:_FEW_POINTS], points.within[:_SLOW_POINTS])}
        is_slow_model = is_slow(task.model.likelihood)
        if not is_slow_model:
            yield "results: of many designs", partial(self._simulated_results, designs, points.within)
        if task.model.likelihood is not None:
            for name, grid in (sparse_grids if is_slow_model else grids).items():
                yield f"likelihood: {name}", partial(self._log_likelihoods, *grid, points.within)
        if layout.has_harm:
            for name, grid in (sparse_grids if is_slow(task.harm_function) else grids).items():
                yield f"harm: {name}", partial(self._harms, *grid)
        if isinstance(task.utility, Labels):
            yield from _payoff_probes(task.utility, prior, points)
        if layout.restricted:
            yield "allowed designs: at every step", partial(self._rule_checksums, points.within)

    def _log_likelihoods(self, designs: Tensor, points: Tensor, sources: Tensor) -> Tensor:
        """The log likelihood under each of `points` of a few results at each design, simulated from the `sources`."""
        x = designs.repeat(max(FEW_DESIGNS // len(designs), 1), 1)[:, None]
        y = self.task.model.sample(cycled(sources, len(x)), x, stream(0, "probe results"))
        return _in_density_units(self.task.model.log_likelihood(points[None], x, y))

    def _simulated_results(self, designs: Tensor, points: Tensor) -> Tensor:
        """A result of each design, or of some if that takes a simulator. A shift of the mean shows only here."""
        model = self.task.model
        count = _SIMULATIONS if model.likelihood is None else max(len(designs), _SIMULATIONS)
        y = model.sample(cycled(points, count), cycled(designs, count)[:, None], stream(0, "probe results"))
        return in_rounding_units(y, SIMULATION_ROUNDING)

    def _harms(self, designs: Tensor, points: Tensor) -> Tensor:
        """The harm of each design under each of `points`."""
        truth = _truth_at(self.task.model.prior, points)
        return in_rounding_units(self.task.harm(truth, designs.expand(len(points), -1, -1)))

    def _rule_checksums(self, points: Tensor) -> Tensor:
        """What the rule allows at every step. Results don't depend on the history, so they are all drawn at once."""
        layout = self.layout
        work = layout.horizon**2 * (layout.n_candidates or FEW_DESIGNS)
        count = max(min(_RULE_WORK // work, 64), 2 * len(REPEAT_CHANCES))
        state = self.task.sample(count, stream(0, "probe rule")).state
        truths = points[integers(stream(0, "probe truths"), min(len(points), 256), count)]
        y = self.task.model.sample(truths, layout.actions.designs(state, self._actions(state)), stream(0, "y"))

        def observe(state: State, step: int, action: Tensor) -> State:
            return layout.actions.record(state, action[:, None], y[:, step, None])

        return self._play(state, observe)[1]


def _payoff_probes(utility: Labels, prior: Prior, points: _PriorPoints) -> NamedProbes:
    """Every decision's payoff, or every quantity to estimate."""

    def labels(some: Tensor) -> Tensor:
        return utility.true_labels(_truth_at(prior, some))

    if is_slow(utility):
        yield "payoffs: a few parameters", lambda: in_rounding_units(labels(points.within[:_SLOW_POINTS]))
        return
    first = labels(points.within[-1:])
    count = max(min(NUMBERS_PER_PROBE // first.shape[1], _MAX_DRAWS // 8), _FEW_POINTS)
    extreme = points.within[: min(count, _MANY_POINTS)]
    yield "payoffs: many parameters", lambda: in_rounding_units(labels(points.within[:count]))
    yield "payoffs: extreme parameters", lambda: in_rounding_units(labels(extreme))
    yield "payoffs: far parameters", lambda: in_rounding_units(labels(points.beyond[:count]))
    if first.dtype == torch.float64:  # a large common benefit would hide an edit
        yield "payoffs: less a common part", lambda: in_rounding_units(labels(extreme) - first[0, 0])


def _prior_points(prior: Prior) -> _PriorPoints:
    """Many draws of the prior, and the most extreme of them along its axes and along random directions."""
    rng = stream(0, "probe prior")
    if prior.atoms is None:
        points = coordinates = prior.sample(min(_MAX_DRAWS, 8 * _MAX_DRAWS // prior.dim), rng)
    else:  # a table's points are only the numbers of its rows
        points = prior.atoms[torch.randperm(len(prior.atoms), generator=rng)]
        coordinates = prior.flatten(prior.values(points)).float()
    projections = coordinates[:, :_AXES].T
    spread, centre = torch.std_mean(projections.double(), 1, correction=0)
    if len(projections) > 1:
        directions = normal(rng, _DIRECTIONS, len(projections)) / spread.clamp_min(1e-30).float()
        projections = torch.cat([projections, directions @ (projections - centre[:, None].float())])
    beyond = extremes = points[torch.cat([projections.argmax(1), projections.argmin(1)])]
    if prior.atoms is None:
        beyond = torch.lerp(points.double().mean(0).to(extremes), extremes, _STRETCH)
    return _PriorPoints(torch.cat([extremes, points]), beyond)


def _some_rows(candidates: Tensor) -> Tensor:
    """The rows of a pool, or many of a large one: its two ends, and then others in a random order."""
    count = len(candidates)
    others = torch.randperm(max(count - 2, 0), generator=stream(0, "probe rows"))[:_MAX_ROWS] + 1
    return candidates[torch.cat([torch.tensor([0, count - 1]), others])]


def _truth_at(prior: Prior, points: Tensor) -> Truth:
    """The truths whose parameters are the prior's `points (B, P)`."""
    return Truth.of(points[:, :0], points, parameters=prior.flatten(prior.values(points)))


def _in_density_units(log_densities: Tensor) -> Tensor:
    """Log densities in units in which rounding moves them by about 1."""
    return log_densities.double().clamp_min(-1e30).asinh() / _DENSITY_ROUNDING
