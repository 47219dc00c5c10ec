"""What a study is worth before it is run: the value of perfect information, and of each design at several sizes.

Studies are simulated from draws of the prior, and each one's posterior reweights those draws. That is repeated on
independent draws, whose spread gives the standard errors. Shapes: S draws, J studies, n results of a study.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Normal

from bed_envs.adapters.registry import task_of
from bed_envs.core.model import Draws, chunk_size
from bed_envs.core.state import State, Truth
from bed_envs.predictors.particles import Particles
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.numbers import numbers_of
from bed_envs.support.seeding import sobol, stream
from bed_envs.tasks.model_task import ModelTask
from bed_envs.utilities.parameters import Information
from bed_eval.statistics import estimate

ROUNDS, DRAWS = 10, 4096
MAX_SIZE, MAX_DESIGNS, MAX_STUDIES = 10_000, 200, 10**6
FEW_DRAWS = 30  # a posterior that rests on fewer is worked out by particles, which can move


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
        rows = self.table.to_string(index=False, float_format="{:.4g}".format)
        return f"Value of perfect information: {self.perfect:.4g} ± {self.perfect_se:.2g}\n\n{rows}"


@torch.no_grad()
def value_of_information(
    env: Any, sizes: Sequence[int] = (1, 5, 20), designs: Any = None, studies: int = 2000, seed: int = 0
) -> ValueOfInformation:
    """The value of running one design `size` times and then deciding, whatever the task's horizon and `allowed`.

    Args:
        env: a `ModelTask` with a likelihood, or its env or id.
        sizes: the numbers of results.
        designs: `(N, D)` in the user's units. By default the pool, or 8 points of the box.
        studies: how many are simulated for each design.
        seed: picks them.
    """
    task = task_of(env)
    if not isinstance(task, ModelTask) or task.model.likelihood is None:
        raise BedError(f"The value of information needs a ModelTask with a likelihood, and {task.env_id} has none.")
    sizes = sorted({check_int("a size", size, 1, MAX_SIZE) for size in np.ravel(sizes).tolist()})
    check_int("the number of sizes", len(sizes), 1)
    count = math.ceil(check_int("studies", studies, 10 * ROUNDS, MAX_STUDIES) / ROUNDS)
    x = _designs(task, designs)
    rounds = [_Round(task, stream(seed, "value of information", number)) for number in range(ROUNDS)]
    now = _decision_now(task, rounds)
    perfect, values = zip(*(each.values(now, x, sizes, count) for each in rounds), strict=True)
    value, size = estimate(np.stack(values).reshape(ROUNDS, -1)), np.tile(sizes, len(x))
    cost = size * task.cost_of(x[None])[0].numpy().repeat(len(sizes))
    harm = size * np.mean([each.harms(x) for each in rounds], 0).repeat(len(sizes))
    price = np.mean(task.layout.price or 0.0)  # the middle of a range
    shown = [float(f"{number:.6g}") for number in task.model.design(x).flatten().tolist()]
    names = task.designs.names or ["design"] * (x.shape[1] == 1) or [f"design_{i + 1}" for i in range(x.shape[1])]
    table = pd.DataFrame(np.reshape(shown, x.shape).repeat(len(sizes), 0), columns=names)
    columns = {"size": size, "value": value.mean, "se": value.se, "cost": cost, "harm": harm}
    table = pd.concat([table, pd.DataFrame(columns | {"net": value.mean - price * cost - harm})], axis=1)
    if math.isinf(perfect[0]):
        return ValueOfInformation(math.inf, 0.0, table)
    whole = estimate(np.array(perfect))
    return ValueOfInformation(float(whole.mean), float(whole.se), table)


class _Round:
    """One set of draws of the prior, or all the states of a finite one, and the studies that are simulated on it."""

    def __init__(self, task: ModelTask, rng: torch.Generator) -> None:
        self.task, self.rng, prior = task, rng, task.model.prior
        self.is_exact = prior.atoms is not None
        self.points = prior.sample(DRAWS, rng) if prior.atoms is None else prior.atoms
        self.log_prior = prior.log_density(self.points)
        self.log_weights = (self.log_prior * self.is_exact).log_softmax(0)

    def harms(self, x: Tensor) -> np.ndarray:
        """The expected harm `(N,)` of one run of each design."""
        return (self.task.harms(self.points[None], x[None])[0] @ self.log_weights.exp()).numpy()

    def values(self, now: Tensor, x: Tensor, sizes: list[int], count: int) -> tuple[float, np.ndarray]:
        """The value of perfect information, and that of each design and size `(N, sizes)`, over the decision `now`."""
        weights, is_information = self.log_weights.exp(), isinstance(self.task.utility, Information)
        if is_information:
            perfect = float(torch.special.entr(weights).sum()) if self.is_exact else math.inf
            payoffs = torch.zeros(len(weights), 2)
        else:
            payoffs = self._payoffs(now)
            perfect = float(weights @ (payoffs[:, 0] - payoffs[:, 1]))
        before = weights @ payoffs
        truths = self.points[torch.multinomial(weights, count, replacement=True, generator=self.rng)]
        values = []
        for design in x:
            y = self.task.model.sample(truths, design.expand(count, sizes[-1], -1), self.rng)
            parts = y.split(chunk_size(len(weights), y.device))
            each = [list(self._studies(design, part, sizes, payoffs - before)) for part in parts]
            for size, found in zip(sizes, zip(*each, strict=True), strict=True):
                utilities, controls, shares = (torch.cat(column) for column in zip(*found, strict=True))
                if not self.is_exact and shares.mean() > 1 / FEW_DRAWS:
                    utilities = self._by_particles(design, y[:, :size])
                values.append(_controlled_mean(utilities - before[1], controls))
        return perfect, np.reshape(values, (len(x), len(sizes)))

    def _payoffs(self, now: Tensor) -> Tensor:
        """Under each draw, what the best decision for it earns, and what the decision `now` does: `(S, 2)`."""
        utility, prior, points = self.task.utility, self.task.model.prior, self.points
        certain = torch.ones(len(points), 1)
        truth = Truth.of(points[:, :0], points, parameters=prior.flatten(prior.values(points)))
        earned = utility.realised(now.expand(len(points), *now.shape), State.start(points[:, :0, None], 1), truth)
        return torch.stack([utility.choose(Draws.of(points[:, None], certain, certain))[1], earned], 1)

    def _studies(
        self, design: Tensor, y: Tensor, sizes: list[int], controls: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """What the studies with the results `y (J, n)` believe at each size.

        That is the expected utility `(J,)`, the mean `(J, 2)` of `controls (S, 2)`, and a typical draw's weight `(J,)`.
        """
        total, points = torch.zeros(len(y), len(self.points), dtype=torch.float64), self.points.expand(len(y), -1, -1)
        for start, end in zip([0, *sizes], sizes, strict=False):
            total += self._log_likelihood(design, y[:, start:end])
            log_weights = (total + self.log_weights).log_softmax(1).clamp_min(-60).float()
            weights = log_weights.exp()
            draws = Draws.of(points, weights, log_weights - self.log_weights + self.log_prior)
            yield self.task.utility.choose(draws)[1], weights @ controls, weights.square().sum(1)

    def _log_likelihood(self, design: Tensor, y: Tensor) -> Tensor:
        """Of each study's results `y (J, n)` under each draw, `(J, S)`, up to a constant."""
        model, zero = self.task.model, torch.zeros(1, 1, dtype=torch.float64)
        outcomes = model.outcomes(self.points[None], design[None, None])
        if type(outcomes) is Normal:  # the mean and the scatter are sufficient
            loc, scale, y = outcomes.loc[0].double(), outcomes.scale[0].double(), y.double()
            squares = (y.mean(1, keepdim=True) - loc).square() + y.var(1, correction=0, keepdim=True)
            return -y.shape[1] * (squares / (2 * scale.square()) + scale.log())
        distinct, places = y.flatten(0, 1).unique(dim=0, return_inverse=True)
        if len(distinct) > len(places) / 4:
            return sum((model.log_prob(outcomes, results[:, None, None])[:, 0] for results in y.unbind(1)), zero)
        counts = zero.new_zeros(len(y), len(distinct))  # of each result, since many are equal
        counts.scatter_add_(1, places.view(len(y), -1), zero.new_ones(y.shape[:2]))
        parts = zip(counts.split(len(y), 1), distinct[:, None, None].split(len(y)), strict=True)
        return sum((some @ model.log_prob(outcomes, z)[:, 0].double().clamp_min(-1e30) for some, z in parts), zero)

    def _by_particles(self, design: Tensor, y: Tensor) -> Tensor:
        """The expected utility `(J,)` after the results `y (J, n)`."""
        particles, utilities = Particles(self.task.model), []
        for part in y.split(chunk_size(particles.n_particles, y.device)):
            utilities.append(self.task.utility.choose(particles.at_once(design.expand(*part.shape[:2], -1), part))[1])
        return torch.cat(utilities)


def _decision_now(task: ModelTask, rounds: list[_Round]) -> Tensor:
    """The best decision under the draws of all the rounds."""
    some = rounds[:1] if rounds[0].is_exact else rounds
    points, log_weights = torch.cat([each.points for each in some]), torch.cat([each.log_weights for each in some])
    return task.utility.choose(Draws.of(points[None], log_weights.softmax(0)[None], log_weights[None]))[0][0]


def _controlled_mean(values: Tensor, controls: Tensor) -> float:
    """The mean of `values (J,)`, less the part that chance has put into `controls (J, 2)`, whose true mean is 0."""
    given = controls.double().numpy()
    slopes = np.linalg.lstsq(given - given.mean(0), (values - values.mean()).double().numpy(), rcond=1e-4)[0]
    return float(values.double().mean()) - float(given.mean(0) @ slopes)


def _designs(task: ModelTask, designs: Any) -> Tensor:
    """The designs `(N, D)` as a `State` holds them."""
    dim, box = task.layout.design_dim, task.model.bounds
    if designs is not None:
        given = numbers_of("designs", designs).float()
        given = given[:, None] if given.dim() == 1 and dim == 1 else given
        if given.dim() != 2 or given.shape[1] != dim:
            raise BedError(f"designs must have shape (N, {dim}), not {tuple(given.shape)}.")
        if box is not None and (outside := ((given < box[:, 0]) | (given > box[:, 1])).any(1)).any():
            raise BedError(f"The design {given[outside][0].tolist()} lies outside the bounds {box.tolist()}.")
        x = given if box is None else task.model.action(given)
    elif box is None:
        x = task.candidates
    else:
        x = torch.linspace(-1, 1, 8)[:, None] if dim == 1 else 2 * sobol(8, dim).float() - 1
    if not 0 < len(x) <= MAX_DESIGNS:
        raise BedError(f"There are {len(x):,} designs to value. Name from 1 to {MAX_DESIGNS} of them with designs=.")
    return x
