"""Search-v0: active search for hits in a large pool."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bed_envs.core.layout import Layout
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import JointDraws, Unknowns, Vocabulary
from bed_envs.data.neighbours import (
    DEFAULT_NEIGHBOURS,
    MAX_NEIGHBOURS,
    Neighbourhood,
    nearest_points,
    read_hits,
    read_neighbourhood,
)
from bed_envs.data.tables import Names, Table, as_list
from bed_envs.predictors.conjugate.neighbours import Graph, Neighbours
from bed_envs.support.errors import BedError, check_flag, check_int, check_number
from bed_envs.support.figures import COLOURS
from bed_envs.support.memory import LastCall
from bed_envs.support.seeding import categorical, integers, stream, uniform
from bed_envs.utilities.hits import Hits

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from bed_envs.support.files import PathLike

_ROWS, _CLUSTERS = 2000, 40  # of the synthetic pool
_RATE_QUANTILES = 1024  # that stand for the distribution of a cluster's rate of hits
_MAX_STARTS = 50  # evaluation cases of one column, each of which starts from another hit
_HIT_LOGIT = 50  # so large that the known row is a hit, if there is one


class Search(Task):
    """Find as many hits as possible in `horizon` queries of a large pool, starting from one random hit.

    `data` has a row for each candidate, described by numbers or by a column of SMILES, and 0 or 1 in `outcome`.
    With several such columns, each problem is one of them. A row whose result is blank can't be queried in a replay.
    `neighbours` is 50 by default, or an eighth of a table of numbers that has under 400 rows.
    With no `data`, the pool is 2,000 points in 40 clusters, and each problem draws each cluster's rate of hits from
    Beta(0.15, 1.35), so that most are barren and a few are rich.
    """

    predictor: Neighbours
    unreadable: tuple[int, ...] = ()  # the rows whose structures could not be read. None is ever queried
    _n_measured = _ROWS  # rows with a result, in the column that has fewest

    def __init__(
        self,
        data: PathLike | pd.DataFrame | Table | None = None,
        outcome: Names = (),
        horizon: int = 50,
        neighbours: int | None = None,
        prior: float | None = 0.05,
        scale: bool = True,
        ignore: Names = (),
        sheet: str | None = None,
        keep: Names = (),
        categorical: Names = (),
    ) -> None:
        if neighbours is not None:
            check_int("neighbours", neighbours, 1, MAX_NEIGHBOURS)
        if data is not None:
            if not as_list(outcome):
                raise BedError("Name the column of hits, which holds 0 or 1, with outcome=.")
            table = Table.read(data, as_list(outcome), as_text=[*as_list(ignore), *as_list(categorical)], sheet=sheet)
            names = table.select(outcome)
            results = _read_results(table, names)
            skip = names + table.select(ignore)
            pool, notes = read_neighbourhood(table, skip, neighbours, check_flag("scale", scale), keep, categorical)
            for note in notes:
                warnings.warn(note, stacklevel=2)
            self._keep_results(results, names, pool.unreadable)
        elif sheet or not scale or any(map(as_list, (outcome, ignore, keep, categorical))):
            raise BedError("outcome, scale, ignore, keep, categorical and sheet describe a table. Give it as data=.")
        else:
            pool = self._synthetic_pool(neighbours or DEFAULT_NEIGHBOURS)
        designs, nearest, similarity = map(torch.from_numpy, pool[:3])
        self._designs_on, size = LastCall(designs.to), len(designs)
        self.layout = Layout(design_dim=designs.shape[1], n_candidates=size, n_initial=1, horizon=horizon, by_row=True)
        prior = None if prior is None else check_number("prior", prior, 1e-6, 100)
        self.utility, self.predictor = Hits(), Neighbours(Graph.of(nearest, similarity), prior)

    def _keep_results(self, results: Tensor, names: list[str], unreadable: tuple[int, ...]) -> None:
        """Keep the `results (columns, N)` of a table, to draw problems from."""
        results[:, list(unreadable)], self.unreadable = torch.nan, unreadable
        if not results.nansum(1).all():
            raise BedError("No hit has a structure that can be read, and a search starts from one. Mend them.")
        self._results_on, self.groups = LastCall(results.to), names if len(names) > 1 else ()
        self._n_measured = int((~results.isnan()).sum(1).min())
        self.n_cases = len(names) * min(int(results.nansum(1).min()), _MAX_STARTS)

    def _synthetic_pool(self, neighbours: int) -> Neighbourhood:
        """The fixed pool of clustered points, for a search with no data."""
        from scipy.special import betaincinv

        rng = np.random.RandomState(0)  # its stream never changes
        cluster = rng.choice(_CLUSTERS, _ROWS, p=rng.dirichlet(np.full(_CLUSTERS, 2.0)))
        points = 3 * rng.standard_normal((_CLUSTERS, 5))[cluster] + rng.standard_normal((_ROWS, 5))
        rates = betaincinv(0.15, 1.35, (np.arange(_RATE_QUANTILES) + 0.5) / _RATE_QUANTILES).astype(np.float32)
        self._cluster_on, self._rates_on = (LastCall(torch.from_numpy(each).to) for each in (cluster, rates))
        nearest = nearest_points(points, neighbours)
        return Neighbourhood((points / 3).astype(np.float32), nearest, np.ones(nearest.shape, np.float32))

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw the hits, or a column of them, and the one that is known."""
        if self.n_cases is None:
            rates = self._rates_on(rng.device)[integers(rng, _RATE_QUANTILES, size, _CLUSTERS)][
                :, self._cluster_on(rng.device)
            ]
            results, group = (uniform(rng, size, _ROWS) < rates).float(), integers(rng, 1, size)
        else:
            group = integers(rng, len(self._results_on(rng.device)), size)
            results = self._results_on(rng.device)[group]
        return self._problems(results, group, categorical(rng, _HIT_LOGIT * results.nan_to_num()))

    def cases(self, start: int, size: int, rng: torch.Generator) -> Problem:
        """Visit the columns in turn, and start from each of a column's hits in turn, in a shuffled order."""
        if self.n_cases is None:
            return self.sample(size, rng)
        columns, case = self._results_on(rng.device), torch.arange(start, start + size, device=rng.device)
        group = case % len(columns)
        hits = columns[group].nan_to_num()
        order = (hits + self.predictor.on(rng.device).tie_breaker / 2).argsort(dim=1, descending=True, stable=True)
        visit = case // len(columns) % hits.sum(1).long()
        return self._problems(columns[group], group, order.gather(1, visit[:, None])[:, 0])

    def _problems(self, results: Tensor, group: Tensor, first: Tensor) -> Problem:
        """Searches with these `results (B, N)`, NaN where unmeasured, which start from the hit in row `first (B,)`."""
        if self._n_measured <= self.layout.horizon:
            raise BedError(
                f"Only {self._n_measured} rows have a result, too few to replay horizon={self.layout.horizon}. "
                "Lower it. For a search that is under way, use bed-suggest --hits."
            )
        outcomes = results.nan_to_num().scatter_(1, first[:, None], 1.0)
        truth = Truth.of(outcomes, outcomes, group=group if self.groups else None)
        return Problem(self._start(~results.isnan()).with_rows(first[:, None], outcomes), truth)

    def _start(self, mask: Tensor) -> State:
        """A state with no results, whose open rows are `mask (B, N)`."""
        return State.start(self._designs_on(mask.device).expand(len(mask), -1, -1), self.layout.horizon, mask=mask)

    def knowing(self, results: Tensor) -> State:
        """The state of a real search, given the `results (N,)` that are not NaN. Its first slot is a hit, or masked."""
        state = self._start(torch.ones(1, len(results), dtype=torch.bool))
        known = (~results.isnan()).nonzero()[:, 0]
        hits_first = known[results[known].argsort(descending=True, stable=True)]
        state = state.padded(0 if results.nansum() else 1).with_rows(hits_first[None], results.nan_to_num()[None])
        closed = torch.tensor(self.unreadable, dtype=torch.long)
        return state.but(action_mask=state.action_mask.index_fill(1, closed, False))

    def vocabulary(self) -> Vocabulary:
        """Rows from 0, results of 0 or 1, and the number of hits found."""
        size = self.layout.n_candidates

        def start(known: Mapping[int, Any]) -> State:
            results = torch.full((size,), torch.nan)
            results[list(known)] = torch.tensor([float(each) for each in known.values()])
            return self.knowing(results)

        def unknowns(state: State, belief: Belief) -> Unknowns:
            return Unknowns.of_chances(range(size), self.predictor(state, state.candidates).mean[0])

        def joint(state: State, belief: Belief) -> JointDraws:
            """The model of neighbours gives each row a chance, and no dependence between them."""
            levels = uniform(stream(0, "joint draws"), JointDraws.affordable(size), size)
            return JointDraws.equally_weighted((levels < self.predictor(state, state.candidates).mean).float())

        return Vocabulary(
            design=["row"], result=["hit"], outcomes=(0, 1), start=start, decision=int, unknowns=unknowns, joint=joint
        )

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """The pool along its first two columns, with the hidden hits and the queries."""
        points = state.candidates[0][:, [0, min(1, self.layout.design_dim - 1)]]
        rows, results = state.history_row[state.history_mask], state.history_y[state.history_mask]
        step = 1 + len(points) // 5000
        axes.plot(*points[::step].T, "o", ms=2, mew=0, color="#cccccc")
        axes.plot(*points[::step][truth.outcomes[0, ::step] > 0].T, "o", ms=3, color=COLOURS[4], label="hidden hit")
        axes.plot(*points[rows[results == 0]].T, "x", ms=5.5, color=COLOURS[6], label="miss")
        axes.plot(*points[rows[results > 0]].T, "o", ms=6, color=COLOURS[1], mec="black", label="hit")
        axes.set(xlabel="first design column", ylabel="second design column")
        axes.legend(fontsize=8)


def _read_results(table: Table, names: list[str]) -> Tensor:
    """The results `(columns, N)`, of which each column must have a hit."""
    results = torch.from_numpy(np.stack([read_hits(table, name) for name in names]))
    for name, found in zip(names, results.nansum(1), strict=True):
        if not found:
            raise BedError(f"The column {name!r} has no hit, and a search starts from one. Mark each hit with 1.")
    return results
