"""Filling a batch: which rows are open, what the budget covers, and the setting that a plate shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from bed_agents.core.agent import Agent
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_agents.experiment.choosing.choosers import Acting, Chooser, Improving, Spreading
from bed_agents.experiment.space.schema import place_of
from bed_agents.experiment.space.search import climb, crowding, even_point, plan_size
from bed_envs.core.costs import affordable

_BEST_RUNS, _NEIGHBOURS = 4, 128  # a search of a space starts near the best runs too
_FINE_RUNS = 8  # the later runs of a batch are there to spread out, and need no fine search


class Pick(NamedTuple):
    """A run: a row of the table, or else a new point of the space. `assay` is set if there are two."""

    row: int | None
    cost: float
    point: np.ndarray | None = None
    assay: str | None = None


def covered(costs: np.ndarray, budget: float | None) -> np.ndarray:
    """Which of `costs` the budget covers."""
    if budget is None:
        return np.ones(len(costs), bool)
    return affordable(torch.tensor(costs), torch.tensor(float(budget), dtype=torch.float64), torch.zeros(())).numpy()


def groups_of(knowledge: Knowledge, same: list[str]) -> np.ndarray:
    """For each row `(n,)`, a number that it shares with the rows that have its settings of the `same` columns."""
    fields = [knowledge.ledger.table.fields[name] for name in same]
    keys = [np.where(np.isnan(field.values) | field.as_text, field.text, field.values) for field in fields]
    return pd.factorize(pd.Series(list(zip(*keys, strict=True)), dtype=object))[0]


def on_one_plate(rows: np.ndarray, groups: np.ndarray, first: int | None, n: int) -> np.ndarray:
    """The `rows` that share the setting of the `first` pick; before that, those of the settings that can fill most."""
    if first is not None:
        return rows[groups[rows] == groups[first]]
    sizes = np.bincount(groups[rows])[groups[rows]]
    return rows[sizes >= min(n, sizes.max(initial=0))]


@dataclass
class Planner:
    """Chooses one batch. `agent` is None for the default rule, and `budget` is what the pending runs leave."""

    knowledge: Knowledge
    agent: Agent | None
    seed: int
    budget: float | None
    same: list[str]

    def picks(self, n: int) -> Iterator[Pick]:
        """Up to `n` runs. A space's blank rows are a plan that was made before, so they come first."""
        knowledge, taken, first = self.knowledge, list(self.knowledge.ledger.pending), None
        pool, chooser, space = knowledge.pool, self._chooser(), knowledge.setup.space
        groups, count = groups_of(knowledge, self.same), 0
        while count < n:
            rows = self._open_rows(taken)
            rows = on_one_plate(rows, groups, first, 1 if space else n) if self.same else rows
            if not len(rows):
                break
            design = pool.design_of[rows[0]] if space else chooser.choose(np.unique(pool.design_of[rows]), self.budget)
            row = int(min(rows[pool.design_of[rows] == design], key=pool.row_costs.__getitem__))
            first, count = row if first is None else first, count + 1
            taken.append(row)
            yield self._paid(Pick(row, float(pool.row_costs[row])))
            if count < n:
                chooser.assume(pool.x[[design]])
        if space and count < n:
            yield from self._new_points(
                chooser, n - count, None if first is None else pool.points[pool.design_of[first]]
            )

    def _chooser(self) -> Chooser:
        knowledge = self.knowledge
        chooser: Chooser
        if knowledge.setup.target is None and self.exploring:
            chooser = Spreading(knowledge)
        else:
            chooser = Acting(knowledge, self.agent, self.seed) if self.agent else Improving(knowledge)
        if pending := knowledge.ledger.pending:
            chooser.assume(knowledge.pool.study.x[pending])
        return chooser

    @property
    def exploring(self) -> bool:
        """Whether it is too early for a model. In a space, that needs more results than there are columns."""
        space = self.knowledge.setup.space
        return not self.knowledge.informed or bool(space and len(self.knowledge.score.rows) <= len(space.columns))

    def _open_rows(self, taken: list[int]) -> np.ndarray:
        """The blank rows that may be suggested. A ranking gets replicates only once no untried design is left."""
        knowledge, pool = self.knowledge, self.knowledge.pool
        tried = ~np.isnan(knowledge.ledger.results[knowledge.goal.outcome])
        tried[taken] = True
        blank = ~tried & pool.allowed & ~knowledge.failed[pool.design_of] & covered(pool.row_costs, self.budget)
        untried = blank & ~pool.marks(tried)[pool.design_of]
        plain_ranking = knowledge.setup.target is None and knowledge.setup.space is None
        return np.flatnonzero(untried if untried.any() and plain_ranking else blank)

    def _paid(self, pick: Pick) -> Pick:
        self.budget = None if self.budget is None else max(self.budget - pick.cost, 0)
        return pick

    def _new_points(self, chooser: Chooser, n: int, first: np.ndarray | None) -> Iterator[Pick]:
        setup, pool, space = self.knowledge.setup, self.knowledge.pool, self.knowledge.setup.space
        assert space is not None
        taken = pool.points[pool.design_of]
        under_way = np.flatnonzero(self.knowledge.ledger.has_room([setup.goal.outcome])).tolist()
        size, used = max(plan_size(space), len(taken) + n), {design.tobytes() for design in space.encode(taken)}
        rng, places = np.random.default_rng([self.seed, len(taken)]), [place_of(space.columns, c) for c in self.same]

        def is_open(points: np.ndarray) -> np.ndarray:
            fresh = np.array([design.tobytes() not in used for design in space.encode(points)], bool)
            on_plate = (points[:, places] == first[places]).all(1) if first is not None else True
            return fresh & on_plate & covered(setup.point_costs(points), self.budget)

        def score(points: np.ndarray) -> np.ndarray:
            assert isinstance(chooser, Improving)
            scores = chooser.scores(torch.tensor(space.encode(points)), setup.point_costs(points))
            return np.where(is_open(points), scores - crowding(space, points, taken[under_way]), -np.inf)

        starts = None
        for place in range(n):
            fixed = {} if first is None else {space.names[column]: first[column] for column in places}
            if isinstance(chooser, Acting) and len(designs := np.flatnonzero(is_open(pool.points))):
                point = pool.points[chooser.choose(designs, self.budget)]
            elif isinstance(chooser, Improving):
                if starts is None or (place == 1 and fixed):
                    starts = np.vstack([space.sample(1024, rng, fixed), near_the_best(self.knowledge, rng, fixed)])
                point, starts = climb(space, score, starts, rng, fixed, rough=place >= _FINE_RUNS)
            else:
                point = even_point(space, taken, size, is_open, rng, fixed)
            if point is None:
                return
            first, taken, design = (
                point if first is None else first,
                np.vstack([taken, point]),
                space.encode(point[None]),
            )
            used.add(design[0].tobytes())
            under_way.append(len(taken) - 1)
            yield self._paid(Pick(None, float(setup.point_costs(point[None])[0]), point))
            if place < n - 1:
                chooser.assume(torch.tensor(design))


def near_the_best(knowledge: Knowledge, rng: np.random.Generator, fixed: dict[str, float]) -> np.ndarray:
    """Points of the space `(P, W)` around the runs with the highest utility."""
    space, measured = knowledge.setup.space, np.flatnonzero(knowledge.score.counts)
    assert space is not None
    best = knowledge.pool.points[measured[np.argsort(-knowledge.utilities[measured], kind="stable")[:_BEST_RUNS]]]
    return space.near(np.resize(best, (_NEIGHBOURS, best.shape[1])), 0.1, rng, fixed)
