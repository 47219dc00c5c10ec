"""A cheap assay beside the dear one: the campaign as a problem of Screening-v0."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import pad

from bed_agents.core.agent import Agent
from bed_agents.experiment.answers import Units
from bed_agents.experiment.beliefs.fit import Fit
from bed_agents.experiment.beliefs.knowledge import Knowledge
from bed_agents.experiment.choosing.choosers import DEFAULT_BUDGET, Spreading, act, offering
from bed_agents.experiment.choosing.planning import Pick, covered, groups_of, on_one_plate
from bed_envs.core.layout import Layout
from bed_envs.core.protocols import Assays
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.gp.assays import TwoAssayGP
from bed_envs.utilities import TopConfirmed

_FIRST = 3  # cheap runs that are spread out before an agent takes over


class AssayStudy(Brief):
    """The pool is each of M designs under the dear assay, and then under the cheap one. A typical dear run costs 1."""

    env_id = "Screening-v0"
    predictor: TwoAssayGP

    def __init__(self, knowledge: Knowledge, budget: float | None) -> None:
        setup, pool = knowledge.setup, knowledge.pool
        assert setup.cheap is not None and setup.cheap_cost is not None
        y = knowledge.ledger.results[setup.cheap]
        self.knowledge, self.names, self.count = knowledge, (setup.goal.outcome, setup.cheap), len(pool)
        self.fits = knowledge.score, Fit(pool.study, setup.cheap, y, _agreeing_units(knowledge, y))
        self.unit = float(pool.costs.mean()) or 1.0
        self.costs = np.concatenate([pool.costs, np.full(self.count, setup.cheap_cost)])
        self.budget = DEFAULT_BUDGET * self.unit if budget is None else budget
        counts = np.concatenate([fit.counts for fit in self.fits])
        self.layout = Layout(
            design_dim=pool.x.shape[1] + 1,
            n_candidates=2 * self.count,
            horizon=1,
            k=setup.top,
            unknown_scale=True,
            has_costs=True,
            budget=(self.budget + setup.cheap_cost * self.fits[1].counts.sum()) / self.unit,  # a funnel's whole
        )
        self.utility, self.predictor = TopConfirmed(setup.top), TwoAssayGP()
        z = np.concatenate([fit.units.standardised(fit.means) for fit in self.fits])
        designs = torch.cat([pad(pool.x, (0, 1), value=1.0), pad(pool.x, (0, 1))])[None]
        rows = torch.tensor(np.flatnonzero(counts))[None]
        self.state = State.start(designs, 1).with_rows(rows, torch.tensor(z).float().nan_to_num()[None])

    def belief(self) -> Assays:
        """About both results of every design, standardised."""
        return self.predictor.assays(self.state)

    def picks(self, n: int, agent: Agent, seed: int, budget: float | None, same: list[str]) -> Iterator[Pick]:
        """Up to `n` runs within `budget`. A candidate waits for one result before it gets the other assay."""
        knowledge, pool, (dear, cheap) = self.knowledge, self.knowledge.pool, self.fits
        state, busy, first = self.state, knowledge.failed.copy(), None
        groups, spreading = groups_of(knowledge, same), Spreading(knowledge)
        for row in knowledge.ledger.pending:
            busy[pool.design_of[row]] = True
        spreading.assume(pool.x[busy | (cheap.counts > 0)])
        for _ in range(n):
            rows = np.flatnonzero(pool.allowed & ~busy[pool.design_of] & (dear.counts == 0)[pool.design_of])
            designs = np.unique(pool.design_of[on_one_plate(rows, groups, first, n) if same else rows])
            designs = designs[knowledge.chances[designs] >= 0.5 * knowledge.chances[designs].max(initial=0)]
            actions = np.concatenate([designs, self.count + designs[cheap.counts[designs] == 0]])
            actions = actions[covered(self.costs[actions], budget)]
            if not len(actions):
                return
            screens = actions[actions >= self.count] - self.count
            if len(screens) and (np.count_nonzero(cheap.counts) < _FIRST or not cheap.varies):
                action = self.count + spreading.choose(screens, None)
            else:
                left = (self.budget if budget is None else budget) / self.unit
                action = act(agent, offering(state, actions, self.costs / self.unit, left, True), seed, 0)
                outcomes = self.predictor(state, state.candidates).mean
                state = state.with_rows(torch.tensor([[action]]), outcomes)
            is_cheap, design = divmod(action, self.count)
            busy[design], cost = True, float(self.costs[action])
            spreading.assume(pool.x[[design]])
            row = int(np.flatnonzero(pool.design_of == design)[0])
            first, budget = row if first is None else first, None if budget is None else max(budget - cost, 0)
            yield Pick(row, cost, assay=self.names[is_cheap])


def _agreeing_units(knowledge: Knowledge, y: np.ndarray) -> Units:
    """The cheap assay points the way of the dear one, unless five rows or more show clearly that it doesn't."""
    dear = knowledge.score.y
    both = ~np.isnan(y) & ~np.isnan(dear)
    shown = both.sum() >= 5 and y[both].std() > 0 and dear[both].std() > 0
    reversed_ = shown and np.corrcoef(y[both], dear[both])[0, 1] < -0.7
    return Units.of(y, knowledge.goal.minimize != bool(reversed_))
