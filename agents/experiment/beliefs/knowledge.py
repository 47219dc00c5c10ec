"""All that the results so far say: a model of the score, of each limit and of failure, and each design's utility."""

from functools import cached_property

import numpy as np
from torch import Tensor

from bed_agents.experiment.answers import Estimate, Units
from bed_agents.experiment.beliefs.fit import Fit, LimitFit
from bed_agents.experiment.records.ledger import Ledger
from bed_agents.experiment.setup import Setup
from bed_agents.experiment.study import Study
from bed_agents.experiment.thrifty import ThriftyTableGP
from bed_envs.data.tables import Table
from bed_envs.predictors.table import chance_to_work


class Pool:
    """The designs of a table, and then a sample of its space, as the `study` that models and agents work on.

    Attributes:
        design_of: each table row's design, `(n,)`.
        allowed: the rows `(n,)` that meet the limits on columns which are known before a run.
        barred: the designs `(N,)` that have rows, and none of them allowed.
        row_costs: `(n,)`. A design's cost in `costs (N,)` is that of its first row.
        points: each design as a point of the space, `(N, W)`, if there is one.
    """

    def __init__(self, setup: Setup, table: Table) -> None:
        x, self.row_costs = setup.designs(table), setup.costs(table)
        meets = [screen.holds(table.numbers(screen.column)) for screen in setup.goal.screens]
        self.allowed = np.all([np.ones(len(table), bool), *meets], 0)
        costs, points = self.row_costs, np.empty((len(x), 0))
        if space := setup.space:
            sample = space.representatives
            x, points = np.vstack([x, space.encode(sample)]), np.vstack([space.points(table), sample])
            costs = np.concatenate([costs, setup.point_costs(sample)])
        self.study = Study(x, setup.encoding, setup.covariates(), setup.top, setup.goal.minimize, bool(setup.cost))
        self.design_of, self.x = self.study.design_of[: len(table)], self.study.pool[0]
        self.costs, self.points = costs[self.study.first_row], points[self.study.first_row]
        self.barred = self.marks(~self.allowed) & ~self.marks(self.allowed)

    def __len__(self) -> int:
        return len(self.x)

    def marks(self, rows: np.ndarray | list[int]) -> np.ndarray:
        """Which designs `(N,)` some of these table rows have."""
        return np.bincount(self.design_of[rows], minlength=len(self)) > 0


class Knowledge:
    """The models for one state of the ledger, each fitted when it is first needed.

    A design's utility is its score above `floor` if it meets the limits, and 0 if it doesn't.
    """

    def __init__(self, setup: Setup, ledger: Ledger, pool: Pool) -> None:
        self.setup, self.ledger, self.pool, self.goal = setup, ledger, pool, setup.goal
        self.limits = [LimitFit(pool.study, ledger.results[limit.column], limit) for limit in self.goal.limits]

    @cached_property
    def fits(self) -> dict[str, Fit]:
        """Each outcome's model."""
        fits: dict[str, Fit] = {fit.name: fit for fit in self.limits}
        for name, weight in self.goal.terms.items():
            y = self.ledger.results[name]
            fits[name] = Fit(self.pool.study, name, y, Units.of(y, self.goal.minimize == (weight > 0)))
        return {name: fits[name] for name in self.goal.columns}

    @cached_property
    def score(self) -> Fit:
        """The model of the outcome, or of the weighed sum. There, a term that a run lacks stands at its prediction."""
        if not self.goal.weights:
            return self.fits[self.goal.outcome]
        terms = np.array([self.ledger.results[name] for name in self.goal.terms])
        was_run = ~np.isnan(terms[0])
        for values, name in zip(terms, self.goal.terms, strict=True):
            fit, lacking = self.fits[name], np.flatnonzero(was_run & np.isnan(values))
            if len(lacking) and fit.varies:
                values[lacking] = fit.in_own_units(fit.forecast(self.pool.study.x[lacking]).mean[0].numpy())
            else:
                values[lacking] = fit.y[fit.rows[0]] if len(fit.rows) else 0.0
        y = np.array(list(self.goal.terms.values())) @ terms
        return Fit(self.pool.study, "score", y, Units.of(y, self.goal.minimize))

    @property
    def informed(self) -> bool:
        """Whether two results differ, so that there is something to predict from."""
        return bool(self.score.units.scale)

    @cached_property
    def failed(self) -> np.ndarray:
        """The designs `(N,)` with a failed run."""
        return self.pool.marks(self.ledger.failed)

    @cached_property
    def chances(self) -> np.ndarray:
        """Each design's chance `(N,)` of meeting all the limits, which are taken to be independent."""
        return np.prod([1.0 - self.pool.barred, *(fit.chances for fit in self.limits)], 0)

    @cached_property
    def floor(self) -> float:
        """What a decision outside the limits is worth: as far below the worst result as the best is above it."""
        z = self.score.state.history_y[self.score.posterior.fitted.history_mask]
        return float(2 * z.min() - z.max()) if self.informed else -1.0

    @cached_property
    def utilities(self) -> np.ndarray:
        """Each design's expected utility `(N,)` as the decision, standardised."""
        fit = self.score
        if not self.informed:
            return self.chances
        predicted = fit.posterior.warp.inverse(fit.on_pool.mean)[0].clamp(*fit.bounds).numpy()
        above = np.where(fit.exact, fit.units.standardised(fit.means), predicted) - self.floor
        return np.where(above > 0, self.chances * above, above)

    def chance_to_work(self, designs: Tensor) -> np.ndarray:
        """The probability `(P,)` that a run gives a result."""
        failures = self.pool.study.x[np.flatnonzero(self.ledger.failed)]
        return chance_to_work(self._failure_model, self.score.state, failures[None], designs[None])[0].numpy()

    def predictions(self, designs: Tensor) -> dict[str, list[Estimate]]:
        """A measurement of each outcome that has two different results, at `designs (P, D)`."""
        return {name: fit.estimates(fit.forecast(designs)) for name, fit in self.fits.items() if fit.varies}

    @cached_property
    def _failure_model(self) -> ThriftyTableGP:
        model = self.pool.study.predictor
        return ThriftyTableGP(n_arms=model.n_arms, widths=model.widths)
