"""What an `Experiment` answers, in the user's own rows and units."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bed_agents.acquisition.lookahead import Lookahead, shortlist
from bed_agents.experiment.study import Study
from bed_envs.core.protocols import Predictor, Ranks
from bed_envs.core.state import Belief, State
from bed_envs.core.utility import EXCLUDED
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Table
from bed_envs.utilities.best_arm import probability_best


@dataclass(frozen=True)
class Suggestion:
    """A row to run. `mean` and `sd` predict its result; they and the gain are None until two results differ.

    The gain is in the outcome's units for a ranking, and a probability for a treatment.
    """

    row: int
    values: dict[str, str]
    expected_gain: float | None
    mean: float | None
    sd: float | None


@dataclass(frozen=True)
class Choice:
    """A recommended row or a treatment, with its estimated outcome in the user's units."""

    mean: float | None
    sd: float | None
    row: int | None = None
    values: dict[str, str] = field(default_factory=dict)
    results: int = 0  # the measurements behind it: of this design, or under this treatment
    treatment: str | None = None
    probability_best: float | None = None


@dataclass(frozen=True)
class Decision:
    """The decision as it stands: the top rows or all treatments, best first. It is empty before the first result."""

    choices: list[Choice]

    @property
    def rows(self) -> list[int]:
        """The recommended rows."""
        return [choice.row for choice in self.choices if choice.row is not None]

    @property
    def treatment(self) -> str | None:
        """The recommended treatment."""
        return self.choices[0].treatment if self.choices else None


class Units(NamedTuple):
    """The user's outcome is `shift + scale * z`, with larger z better. The scale is 0 until two results differ.

    Standardising in float64, before any model sees the numbers, makes the answers independent of the units.
    """

    shift: float
    scale: float

    @classmethod
    def of(cls, y: np.ndarray, minimize: bool) -> "Units":
        """The units of results `y (n,)`, which are NaN where there is none."""
        y = y[~np.isnan(y)]
        return cls(y.mean(), (-1 if minimize else 1) * y.std()) if len(np.unique(y)) > 1 else cls(0.0, 0.0)

    def standardised(self, y: np.ndarray) -> np.ndarray:
        """Results as z."""
        return (y - self.shift) / self.scale if self.scale else np.zeros_like(y)

    def estimate(self, mean: Tensor, var: Tensor) -> tuple[float | None, float | None]:
        """The mean and variance of one z, as a mean and a standard deviation for the user."""
        if not self.scale:
            return None, None
        return float(self.shift + self.scale * float(mean)), float(abs(self.scale) * float(var) ** 0.5)


@dataclass(frozen=True)
class Reader:
    """Turns a study's states back into statements about the table."""

    study: Study
    encoding: Encoding
    table: Table
    outcome: str
    y: np.ndarray
    units: Units

    @torch.no_grad()
    def suggestion(self, state: State, row: int) -> Suggestion:
        """What the GP expects of running `row`."""
        posterior, design = self.study.predictor.fit(state), torch.tensor([[self.study.design_of[row]]])
        belief = posterior.marginals(state.candidates[:, design[0]])
        others = shortlist(self.study.utility, posterior, state)  # a result moves these rows' predictions too
        rows = torch.cat([design, others[others != design][None]], 1)
        gain = max(float(Lookahead(self.study.utility, posterior, state, rows).gains()[0, 0]), 0.0)
        gain *= float(abs(self.units.scale)) if self.study.layout.ranks else 1
        estimate = self.units.estimate(belief.mean, belief.var + belief.noise)
        return Suggestion(row, self._inputs(row), gain if self.units.scale else None, *estimate)

    @torch.no_grad()
    def decision(self, state: State, predictor: Predictor) -> Decision:
        """The top rows or the treatments, under `predictor`."""
        utility = self.study.utility
        belief = utility.believe(state, predictor)
        if isinstance(utility, Ranks):
            return Decision(self._top_rows(state, utility.settle(state, belief)))
        return Decision(self._treatments(state, belief))

    def _treatments(self, state: State, belief: Belief) -> list[Choice]:
        assert self.encoding.treatment is not None
        names, chance = self.encoding.treatment.levels, probability_best(belief.mean, belief.var)[0]
        counts = state.history_x[0, :, -len(names) :].sum(0)
        return [
            Choice(
                *self.units.estimate(belief.mean[0, arm], belief.var[0, arm]),
                results=int(counts[arm]),
                treatment=names[arm],
                probability_best=float(chance[arm]),
            )
            for arm in chance.argsort(descending=True, stable=True)
        ]

    def _top_rows(self, state: State, belief: Belief) -> list[Choice]:
        study, measured, choices = self.study, ~np.isnan(self.y), []
        counts = np.bincount(study.design_of[measured], minlength=study.layout.n_candidates)
        order = np.lexsort((-counts, -belief.mean[0].numpy()))[: study.layout.k]  # a tie goes to the measured design
        for design, noise in zip(order, study.predictor(state, state.candidates[:, order]).noise[0], strict=True):
            count = int(counts[design])
            if belief.mean[0, design] > EXCLUDED / 2:  # a failed design is never recommended
                rows = np.flatnonzero((study.design_of == design) & (measured if count else True))
                var = noise / count if count else (belief.var + belief.noise)[0, design]
                mean, sd = self.units.estimate(belief.mean[0, design], var)
                mean = float(self.y[rows].mean()) if count else mean
                choices.append(Choice(mean, sd, int(rows[0]), self._inputs(rows[0]), count))
        return choices

    def _inputs(self, row: int) -> dict[str, str]:
        return {name: value for name, value in self.table.record(row).items() if name != self.outcome}
