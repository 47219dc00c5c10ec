"""A `ModelTask`'s covariates as its user gave them: a distribution of subjects, or a table of past ones."""

import warnings
from typing import Any

import torch
from torch import Tensor

from bed_envs.core.mechanistic.designs import Pool
from bed_envs.core.mechanistic.discrete import DiscretePart
from bed_envs.core.mechanistic.prior import Prior
from bed_envs.core.vocabulary import column_names
from bed_envs.support.densities import support_of
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import as_typed, named_columns, numbers_of
from bed_envs.support.scipy_distributions import from_scipy
from bed_envs.support.seeding import stream

_SAMPLE_SIZE = 1024  # subjects among whom the typical ones are found


class GivenCovariates:
    """The population from which each step's subject is drawn. It takes any form that a prior may have.

    Attributes:
        names: of the V covariates. Those with none are "covariate", or "covariate_1" and so on.
        known: every subject `(N, V)` of a table or a finite distribution, and otherwise a sample.
    """

    def __init__(self, covariates: Any) -> None:
        try:
            self._population = Prior(_as_prior(covariates))
        except BedError as error:
            raise BedError(
                f"covariates= takes a distribution or a table of numbers, as a prior does. {error}"
            ) from error
        labels, atoms = self._population.labels(), self._population.atoms
        self.names = column_names(() if self._population.names is None else labels, "covariate", len(labels))
        self._columns = self._population.unflatten(torch.arange(len(labels), device="cpu"), keep_digits=True)
        sample = self._population.sample(_SAMPLE_SIZE, stream(0, "typical subjects"))
        self.known = Pool(self._values(sample if atoms is None else atoms))
        rows = self._rounded(sample)
        self._sorted_sample = rows[_lexical_order(rows)]

    def sample(self, count: int, rng: torch.Generator) -> Tensor:
        """The covariates `(count, V)` of random subjects, as a state holds them, on the generator's device."""
        return self._rounded(self._population.sample(count, rng).cpu()).to(rng.device)

    def typical(self, count: int) -> Tensor:
        """A stratified sample `(count, V)`, as a state holds it."""
        levels = (torch.arange(count, device="cpu") + 0.5) / count
        return self._sorted_sample[(levels * _SAMPLE_SIZE).long()]

    def encode(self, covariates: Tensor) -> Tensor:
        """One real subject's `covariates (V,)` as a state holds them.

        A subject may lie beyond the population's range, with a warning if by more than the range's own width. But a
        discrete distribution lists every possible value.
        """
        for part, _ in self._population.parts():
            if type(part) is DiscretePart:
                told = covariates[self._columns[part.name].long()]
                if not support_of(part.distribution).check(told).all():
                    raise BedError(f"the covariate {told.tolist()} is not a value that {part.distribution} can take.")
        for name, value, column in zip(self.names, covariates.tolist(), self.known.rows.T, strict=True):
            low, high = float(column.min()), float(column.max())
            if not 2 * low - high <= value <= 2 * high - low:
                warnings.warn(
                    f"The {name} {value:g} is far from the model's subjects, who have about {low:.3g} to {high:.3g}. "
                    "It is used as it is, so check for a slip or another unit.",
                    stacklevel=2,
                )
        return self.known.encode(covariates).float()

    def _rounded(self, points: Tensor) -> Tensor:
        """The covariates `(N, V)` as a state holds them, for the population's `points (N, P)`."""
        return self.known.encode(self._values(points)).float()

    def _values(self, points: Tensor) -> Tensor:
        """The user's numbers `(N, V)` in float64, for the population's `points (N, P)`."""
        values = self._population.values(points)
        is_listed = self._population.atoms is not None  # and so its decimals were typed
        return self._population.flatten({name: as_typed(each) if is_listed else each for name, each in values.items()})


def _as_prior(covariates: Any) -> Any:
    """A list of subjects as columns or an array, SciPy's distributions as torch's, and anything else as it is."""
    if isinstance(covariates, dict):
        return {name: from_scipy(entry) for name, entry in covariates.items()}
    if isinstance(covariates, list | tuple | range):
        return named_columns(covariates) or numbers_of("covariates", covariates)
    if getattr(covariates, "name", None) and hasattr(covariates, "to_frame"):  # one column of a DataFrame
        return covariates.to_frame()
    return from_scipy(covariates)


def _lexical_order(rows: Tensor) -> Tensor:
    """The order `(N,)` that sorts `rows (N, V)` by their first column, with ties by the next, and so on."""
    return rows.unique(dim=0, return_inverse=True)[1].argsort(stable=True)
