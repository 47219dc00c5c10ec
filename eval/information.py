"""The expected value of perfect information (EVPI), and of sample information (EVSI) for each design and size.

Studies are simulated from draws of the prior, and each one's posterior reweights those draws. That is repeated on
independent draws, whose spread gives the standard errors. Shapes: S draws, J studies, n results of a study.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Normal

from bed_envs.adapters.registry import task_of
from bed_envs.core.draws import Draws
from bed_envs.core.mechanistic.model import chunk_size
from bed_envs.core.state import State, Truth
from bed_envs.predictors.sampled.particles import Particles
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.numbers import format_number
from bed_envs.support.seeding import sobol, stream
from bed_envs.tasks.model_task import ModelTask
from bed_envs.utilities.parameters import Choice, Information, weights_in
from bed_eval.statistics import estimate

N_REPLICATES, N_DRAWS, N_PARTICLES = 10, 4096, 1000
MAX_SIZE, MAX_DESIGNS, MAX_STUDIES = 10_000, 200, 10**6
CONCENTRATED = 20.0  # a mean square over the squared mean, above which a few draws hold most of a quantity
MIN_EFFECTIVE_DRAWS = 30  # a posterior that rests on fewer is computed by particles, which can move
_RESULT_COLUMNS = "size", "value", "se", "cost", "harm", "net"  # the table's columns after the design's
_SHOWN_DIGITS = 7  # of the width of a box


@dataclass(frozen=True, eq=False)
class ValueOfInformation:
    """Expected gains over deciding now, in units of the task's utility.

    Attributes:
        perfect: of knowing the parameters (EVPI), which no study can pass.
        perfect_se: its standard error.
        table: a row for each `design` and `size`, with the `value` (EVSI) and its `se`, the `cost`, the expected
            `harm`, and `net`, which is the value less the harm and the cost at the task's price.
    """

    perfect: float
    perfect_se: float
    table: pd.DataFrame

    def __str__(self) -> str:
        figures = len(_RESULT_COLUMNS)
        formats = [format_number] * (self.table.shape[1] - figures) + [partial(format_number, digits=4)] * figures
        rows = self.table.to_string(index=False, formatters=formats)
        perfect = f"{format_number(self.perfect, 4)} ± {format_number(self.perfect_se, 2)}"
        return f"Value of perfect information: {perfect}\n\n{rows}"


@torch.no_grad()
def value_of_information(
    env: Any, sizes: Sequence[int] = (1, 5, 20), designs: Any = None, studies: int = 2000, seed: int = 0
) -> ValueOfInformation:
    """The value of running one design `size` times and then deciding, whatever the task's horizon and `allowed`.

    Args:
        env: a `ModelTask` with a likelihood, or its env or id.
        sizes: the numbers of results.
        designs: `(N, D)` in the user's units, perhaps by name. By default the pool, or 8 points of the box.
        studies: how many are simulated for each design.
        seed: picks them.
    """
    task = task_of(env)
    if not isinstance(task, ModelTask) or task.model.likelihood is None:
        raise BedError(f"The value of information needs a ModelTask with a likelihood, and {task.env_id} has none.")
    if task.layout.covariate_dim:
        raise BedError(
            "The value of one repeated design needs subjects who are alike. With covariates, use Live.worth."
        )
    sizes = sorted({check_int("a size", size, 1, MAX_SIZE) for size in np.ravel(sizes).tolist()})
    check_int("the number of sizes", len(sizes), 1)
    n_studies = math.ceil(check_int("studies", studies, 10 * N_REPLICATES, MAX_STUDIES) / N_REPLICATES)
    x = _designs(task, designs)
    replicates = [_Replicate(task, stream(seed, "value of information", number)) for number in range(N_REPLICATES)]
    prior_decision = _prior_decision(task, replicates)
    perfect, values = zip(*(each.values(prior_decision, x, sizes, n_studies) for each in replicates), strict=True)
    value, size = estimate(np.stack(values).reshape(N_REPLICATES, -1)), np.tile(sizes, len(x))
    cost = size * task.cost_of(x[None])[0].numpy().repeat(len(sizes))
    harm = size * np.mean([each.harms(x) for each in replicates], 0).repeat(len(sizes))
    price = np.mean(task.layout.price or 0.0)  # the middle of a range
    shown_designs = _in_users_units(task, x, designs is not None)
    table = pd.DataFrame(shown_designs.repeat(len(sizes), 0), columns=task.designs.columns)
    columns = size, value.mean, value.se, cost, harm, value.mean - price * cost - harm
    table = pd.concat([table, pd.DataFrame(dict(zip(_RESULT_COLUMNS, columns, strict=True)))], axis=1)
    if math.isinf(perfect[0]):
        return ValueOfInformation(math.inf, 0.0, table)
    evpi = estimate(np.array(perfect))
    return ValueOfInformation(float(evpi.mean), float(evpi.se), table)


class _Replicate:
    """One independent Monte Carlo estimate: draws of the prior, or all its states, and studies simulated on them."""

    def __init__(self, task: ModelTask, rng: torch.Generator) -> None:
        self.task, self.rng, prior = task, rng, task.model.prior
        self.is_exact = prior.atoms is not None
        if prior.atoms is None:
            self.points, self.log_weights = _particles(task).tilt.sample(N_DRAWS, rng)
        else:
            self.points, self.log_weights = prior.atoms, prior.log_density(prior.atoms).log_softmax(0)
        self.log_prior = prior.log_density(self.points)
        self.weights = self.log_weights.double().softmax(0)

    def harms(self, x: Tensor) -> np.ndarray:
        """The expected harm `(N,)` of one run of each design."""
        return (self.task.harms(self.points[None], x[None])[0].double() @ self.weights).numpy()

    def values(self, prior_decision: Tensor, x: Tensor, sizes: list[int], count: int) -> tuple[float, np.ndarray]:
        """The EVPI, and the EVSI `(N, sizes)` of each design and size from `count` studies, over `prior_decision`.

        That decision's regret and its utility under each draw are the two control variates.
        """
        if isinstance(self.task.utility, Information):
            perfect = float(torch.special.entr(self.weights).sum()) if self.is_exact else math.inf
            variates = self.weights.new_zeros(len(self.weights), 2)
        else:
            earned = self._utility_of(prior_decision, self.points)
            variates = torch.stack([self._utility_if_known(self.points) - earned, earned], 1)
            perfect = float(self.weights @ variates[:, 0])
        prior_means = self.weights @ variates
        prior_regret, prior_utility = prior_means
        centred = variates - prior_means
        rare_regret = perfect if perfect > 0 and _is_concentrated(variates[:, 0], self.weights) else None
        chances = self.log_weights.exp() * _oversampling(variates[:, 0], rare_regret).float()
        truths = self.points[torch.multinomial(chances, count, replacement=True, generator=self.rng)]
        is_useful = ~_is_concentrated(centred, self.weights)  # any other control would only add noise
        values = []
        for design in x:
            y = self.task.model.sample(truths, design.expand(count, sizes[-1], -1), self.rng)
            chunks = y.split(chunk_size(len(variates), y.device))
            by_chunk = [list(self._preposterior(design, chunk, sizes, centred)) for chunk in chunks]
            for size, parts in zip(sizes, zip(*by_chunk, strict=True), strict=True):
                utilities, controls, typical_weights = (torch.cat(column) for column in zip(*parts, strict=True))
                gains = utilities - prior_utility - controls[:, 1] * isinstance(self.task.utility, Choice)
                oversampling = _oversampling(controls[:, 0] + prior_regret, rare_regret)
                gains = gains / oversampling
                if not self.is_exact and typical_weights.mean() > 1 / MIN_EFFECTIVE_DRAWS:
                    gains = self._gains_by_particles(design, y[:, :size], prior_decision, prior_utility, rare_regret)
                values.append(_control_variate_mean(gains, controls * is_useful / oversampling[:, None]))
        return perfect, np.reshape(values, (len(x), len(sizes)))

    def _utility_if_known(self, points: Tensor) -> Tensor:
        """The utility `(S,)` of the best decision if each of `points (S, P)` were known to be the truth."""
        certain = torch.ones_like(points[:, :1])
        return self.task.utility.choose(Draws.of(points[:, None], certain, certain))[1].double()

    def _utility_of(self, prior_decision: Tensor, points: Tensor) -> Tensor:
        """The utility `(S,)` of `prior_decision` under each of `points (S, P)`."""
        prior, state = self.task.model.prior, State.start(points[:, :0, None], 1)
        truth = Truth.of(points[:, :0], points, parameters=prior.flatten(prior.values(points)))
        decisions = prior_decision.expand(len(points), *prior_decision.shape)
        return self.task.utility.realised(decisions, state, truth).double()

    def _preposterior(
        self, design: Tensor, y: Tensor, sizes: list[int], controls: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The posterior summaries, at each size, of the simulated studies with the results `y (J, n)`.

        That is the expected utility `(J,)`, the mean `(J, 2)` of `controls (S, 2)`, and a typical draw's weight `(J,)`.
        """
        total, points = torch.zeros(len(y), len(self.points), dtype=torch.float64), self.points.expand(len(y), -1, -1)
        for start, end in zip([0, *sizes], sizes, strict=False):
            total += self._log_likelihood(design, y[:, start:end])
            log_weights = (total + self.log_weights).log_softmax(1).clamp_min(-60).float()
            draws = Draws.of(points, log_weights.exp(), log_weights - self.log_weights + self.log_prior)
            means = weights_in(torch.float64, draws) @ controls
            yield self.task.utility.choose(draws)[1].double(), means, draws.weights.square().sum(1)

    def _log_likelihood(self, design: Tensor, y: Tensor) -> Tensor:
        """The log likelihood `(J, S)` of each study's results `y (J, n)` under each draw, up to a constant."""
        model, zero = self.task.model, torch.zeros(1, 1, dtype=torch.float64)
        outcomes = model.outcomes(self.points[None], design[None, None])
        if type(outcomes) is Normal:  # the mean and the scatter are sufficient
            loc, scale, y = outcomes.loc[0].double(), outcomes.scale[0].double(), y.double()
            squares = (y.mean(1, keepdim=True) - loc).square() + y.var(1, correction=0, keepdim=True)
            return -y.shape[1] * (squares / (2 * scale.square()) + scale.log())
        distinct, indices = y.flatten(0, 1).unique(dim=0, return_inverse=True)
        if len(distinct) > len(indices) / 4:
            return sum((model.log_prob(outcomes, results[:, None, None])[:, 0] for results in y.unbind(1)), zero)
        counts = zero.new_zeros(len(y), len(distinct))  # of each result, since many are equal
        counts.scatter_add_(1, indices.view(len(y), -1), zero.new_ones(y.shape[:2]))
        parts = zip(counts.split(len(y), 1), distinct[:, None, None].split(len(y)), strict=True)
        return sum((some @ model.log_prob(outcomes, z)[:, 0].double().clamp_min(-1e30) for some, z in parts), zero)

    def _gains_by_particles(
        self, design: Tensor, y: Tensor, prior_decision: Tensor, prior_utility: Tensor, rare_regret: float | None
    ) -> Tensor:
        """The gain `(J,)` in expected utility from the results `y (J, n)`, by sequential Monte Carlo.

        A choice is held against `prior_decision` on the same particles, so a benefit common to all adds no noise.
        """
        particles, utility, gains = _particles(self.task), self.task.utility, []
        for part in y.split(chunk_size(particles.n_particles, y.device)):
            draws = particles.at_once(design.expand(*part.shape[:2], -1), part)
            points, weights = draws.points.flatten(0, 1), weights_in(torch.float64, draws)
            if isinstance(utility, Choice):
                prior_utility = (weights * self._utility_of(prior_decision, points).view_as(weights)).sum(1)
            gain = utility.choose(draws)[1] - prior_utility
            if rare_regret is not None:
                regrets = self._utility_if_known(points) - self._utility_of(prior_decision, points)
                gain = gain / _oversampling((weights * regrets.view_as(weights)).sum(1), rare_regret)
            gains.append(gain)
        return torch.cat(gains).double()


def _is_concentrated(values: Tensor, weights: Tensor) -> Tensor:
    """Whether a rare few of the draws hold most of `values (S, ...)`."""
    return weights @ values.square() > CONCENTRATED * (weights @ values.abs()).square()


def _oversampling(regrets: Tensor, rare_regret: float | None) -> Tensor:
    """The importance ratio: how much more often a truth or study with these `regrets` is simulated than it occurs.

    If regret is rare, with the mean `rare_regret`, half of the truths are drawn in proportion to it.
    """
    return torch.ones_like(regrets) if rare_regret is None else (1 + regrets.clamp_min(0) / rare_regret) / 2


def _particles(task: ModelTask) -> Particles:
    """A particle posterior, which sees what is rare if the task's own does."""
    own = task.predictor
    return own.resized(N_PARTICLES, seed=0) if isinstance(own, Particles) else Particles(task.model, N_PARTICLES)


def _prior_decision(task: ModelTask, replicates: list[_Replicate]) -> Tensor:
    """The best decision under the draws of all the rounds."""
    some = replicates[:1] if replicates[0].is_exact else replicates
    points, log_weights = torch.cat([each.points for each in some]), torch.cat([each.log_weights for each in some])
    return task.utility.choose(Draws.of(points[None], log_weights.softmax(0)[None], log_weights[None]))[0][0]


def _control_variate_mean(values: Tensor, controls: Tensor) -> float:
    """The mean of `values (J,)`, corrected by regression on `controls (J, 2)`, whose true mean is 0."""
    scaled = (controls / controls.square().mean(0).sqrt().clamp_min(1e-300)).numpy()  # their sizes may differ widely
    slopes = np.linalg.lstsq(scaled - scaled.mean(0), (values - values.mean()).double().numpy(), rcond=1e-4)[0]
    return float(values.double().mean()) - float(scaled.mean(0) @ slopes)


def _designs(task: ModelTask, designs: Any) -> Tensor:
    """The designs as the model takes them."""
    dim, box = task.layout.design_dim, task.model.bounds
    if designs is not None:
        given = task.designs.read(designs)
        if box is not None and (outside := ((given < box[:, 0]) | (given > box[:, 1])).any(1)).any():
            raise BedError(f"The design {given[outside][0].tolist()} lies outside the bounds {box.tolist()}.")
        x = task.model.space.encode(given)
    elif box is None:
        x = task.candidates
    else:
        x = torch.linspace(-1, 1, 8, dtype=torch.float32)[:, None] if dim == 1 else 2 * sobol(8, dim).float() - 1
    if not 0 < len(x) <= MAX_DESIGNS:
        raise BedError(f"There are {len(x):,} designs to value. Name from 1 to {MAX_DESIGNS} of them with designs=.")
    return x


def _in_users_units(task: ModelTask, x: Tensor, is_own_choice: bool) -> np.ndarray:
    """The designs `(N, D)` in the user's units. Points of a box that the user didn't choose lose their last digits."""
    designs, box = task.model.design(x, torch.float64).numpy(), task.model.bounds
    if box is None or is_own_choice:
        return designs
    decimals = _SHOWN_DIGITS - np.ceil(np.log10(box.diff()[:, 0].numpy())).astype(int)
    rounded = np.array([list(map(round, design, decimals.tolist())) for design in designs.tolist()])
    return np.where(abs(x.numpy()) == 1, designs, rounded)
