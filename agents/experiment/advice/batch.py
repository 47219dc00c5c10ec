"""Filling a batch: which rows are open, what the budget covers, and the setting that a plate shares."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from bed_agents.baselines.table import TableEI
from bed_agents.core.agent import Agent
from bed_agents.experiment.advice.choosers import Acting, Improving, Spreading
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_envs.core.costs import affordable
from bed_envs.data.space.schema import place_of
from bed_envs.data.space.search import climb, crowding, even_point, plan_size

_BEST_RUNS, _NEIGHBOURS = 4, 128  # a search of a space starts near the best runs too
_FINE_RUNS = 8  # the later runs of a batch are there to spread out, and need no fine search
Chooser = Spreading | Improving | Acting


class Pick(NamedTuple):
    """A run: a row of the table, or else a new point of the space."""

    row: int | None
    point: np.ndarray | None = None
    is_cheap: bool = False  # it is for the cheap assay


def covered(costs: np.ndarray, budget: float | None) -> np.ndarray:
    """Which of `costs` the budget covers."""
    limit = torch.tensor(np.inf if budget is None else budget, dtype=torch.float64)
    return affordable(torch.tensor(costs), limit, torch.zeros(())).numpy()


@dataclass
class Batch:
    """Chooses one batch. `budget` is what the pending runs leave, and `same` the columns that its runs share."""

    knowledge: Knowledge
    agent: Agent
    seed: int
    budget: float | None
    same: list[str]
    chosen: list[int] = field(default_factory=list)

    def picks(self, n: int) -> Iterator[Pick]:
        """Up to `n` runs. A space's blank rows are a plan that was made before, so they come first."""
        pool, chooser, space = self.knowledge.pool, self._chooser(), self.knowledge.setup.space
        while len(self.chosen) < n and len(rows := self.on_one_plate(self._open_rows(), 1 if space else n)):
            design = pool.design_of[rows[0]] if space else chooser.choose(np.unique(pool.design_of[rows]), self.budget)
            row = int(min(rows[pool.design_of[rows] == design], key=pool.rows.costs.__getitem__))
            self.chosen.append(row)
            self.pay(pool.rows.costs[row])
            yield Pick(row)
            if len(self.chosen) < n:
                chooser.assume(pool.rows.only([row]))
        if space and len(self.chosen) < n:
            yield from self._new_points(chooser, n - len(self.chosen))

    def why_fewer(self, found: int, wanted: int) -> list[str]:
        """A note, if the batch came out short."""
        knowledge, pool, waiting = self.knowledge, self.knowledge.pool, self.knowledge.blank
        waiting[knowledge.ledger.pending + self.chosen] = False
        costs = pool.runs.costs[pool.runs.allowed] if knowledge.setup.space else pool.rows.costs[waiting]
        if found < wanted and len(costs) and not covered(costs.clip(0, knowledge.setup.cheap_cost), self.budget).any():
            return [f"The budget covers {found} of the {wanted} runs, counting those that are pending."]
        shared = f" with the same {' and '.join(self.same)}" if self.same else ""
        return [f"Only {found} of the {wanted} runs are left to choose{shared}."] if 0 < found < wanted else []

    def pay(self, cost: float) -> None:
        """Take a run's cost off the budget."""
        self.budget = None if self.budget is None else max(self.budget - float(cost), 0)

    def on_one_plate(self, rows: np.ndarray, n: int) -> np.ndarray:
        """The `rows` that share the setting of the first pick; before that, of the settings that fill most of `n`."""
        if not self.same:
            return rows
        fields = [self.knowledge.ledger.table.fields[name] for name in self.same]
        keys = [np.where(np.isnan(each.values) | each.as_text, each.text, each.values) for each in fields]
        groups = pd.factorize(pd.Series(list(zip(*keys, strict=True)), dtype=object))[0]
        if self.chosen:
            return rows[groups[rows] == groups[self.chosen[0]]]
        sizes = np.bincount(groups[rows])[groups[rows]]
        return rows[sizes >= min(n, sizes.max(initial=0))]

    def _chooser(self) -> Chooser:
        """The agent, unless it is too early for a model. In a space, that needs more results than there are columns."""
        knowledge, setup = self.knowledge, self.knowledge.setup
        too_early = not knowledge.informed or (setup.space and len(knowledge.score.rows) <= len(setup.space.columns))
        chooser: Chooser
        if setup.target is None and too_early:
            chooser = Spreading(knowledge)
        elif isinstance(self.agent, TableEI):
            chooser = Improving(knowledge, self.agent)
        else:
            chooser = Acting(knowledge, self.agent, self.seed)
        if knowledge.ledger.pending:
            chooser.assume(knowledge.pool.rows.only(knowledge.ledger.pending))
        return chooser

    def _open_rows(self) -> np.ndarray:
        """The blank rows that may be suggested. A ranking gets replicates only once no untried design is left."""
        knowledge, pool, taken = self.knowledge, self.knowledge.pool, self.knowledge.ledger.pending + self.chosen
        tried, blank = ~np.isnan(knowledge.score.y), knowledge.blank & covered(pool.rows.costs, self.budget)
        tried[taken], blank[taken] = True, False
        untried = blank & ~pool.marks(tried)[pool.design_of]
        plain_ranking = knowledge.setup.target is None and knowledge.setup.space is None
        return np.flatnonzero(untried if untried.any() and plain_ranking else blank)

    def _new_points(self, chooser: Chooser, n: int) -> Iterator[Pick]:
        setup, pool, space = self.knowledge.setup, self.knowledge.pool, self.knowledge.setup.space
        assert space is not None
        taken, under_way = pool.rows.points, pool.rows.points[self.knowledge.blank]
        size, used = max(plan_size(space), len(taken) + n), {design.tobytes() for design in pool.rows.x}
        rng, places = np.random.default_rng([self.seed, len(taken)]), [place_of(space.columns, c) for c in self.same]
        first, starts = taken[self.chosen[0]] if self.chosen else None, None

        def is_open(points: np.ndarray) -> np.ndarray:
            runs = setup.runs_at(points)
            fresh = np.array([design.tobytes() not in used for design in runs.x], bool)
            on_plate = (points[:, places] == first[places]).all(1) if first is not None else True
            return fresh & on_plate & runs.allowed & covered(runs.costs, self.budget)

        def score(points: np.ndarray) -> np.ndarray:
            assert isinstance(chooser, Improving)
            scores = chooser.scores(setup.runs_at(points)) - crowding(space, points, under_way)
            return np.where(is_open(points), scores, -np.inf)

        for place in range(n):
            fixed = {} if first is None else {space.names[column]: first[column] for column in places}
            if isinstance(chooser, Acting) and len(designs := np.flatnonzero(is_open(pool.runs.points))):
                point = pool.runs.points[chooser.choose(designs, self.budget)]
            elif isinstance(chooser, Improving):
                if starts is None or (place == 1 and fixed):
                    starts = np.vstack([space.sample(1024, rng, fixed), near_the_best(self.knowledge, rng, fixed)])
                point, starts = climb(space, score, starts, rng, fixed, rough=place >= _FINE_RUNS)
            else:
                point = even_point(space, taken, size, is_open, rng, fixed)
            if point is None:
                return
            run, first = setup.runs_at(point[None]), point if first is None else first
            taken, under_way = np.vstack([taken, point]), np.vstack([under_way, point])
            used.add(run.x[0].tobytes())
            self.pay(run.costs[0])
            yield Pick(None, point)
            if place < n - 1:
                chooser.assume(run)


def near_the_best(knowledge: Knowledge, rng: np.random.Generator, fixed: dict[str, float]) -> np.ndarray:
    """Points of the space `(P, W)` around the runs with the highest utility."""
    space, measured = knowledge.setup.space, np.flatnonzero(knowledge.score.counts)
    assert space is not None
    best = knowledge.pool.runs.points[measured[np.argsort(-knowledge.utilities[measured], kind="stable")[:_BEST_RUNS]]]
    return space.near(np.resize(best, (_NEIGHBOURS, best.shape[1])), 0.1, rng, fixed)
