"""`table-ei`, the default agent for ranking the rows of a real table."""

import torch
from torch import Tensor

from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import POOL, RANKING
from bed_envs.core.state import Belief, State
from bed_envs.core.task import Brief
from bed_envs.predictors.gaussian.improvement import log_expected_improvement
from bed_envs.predictors.gaussian.table import TableGP, TablePosterior
from bed_envs.predictors.gaussian.table.model import table_model

# Chosen on the tuning tables of docs/campaigns.md. The margin is in standard deviations of the results.
_EXPLORATION, _MARGIN = 0.7, 0.25


class TableEI(PoolAgent):
    """Expected improvement on the k-th best result under the table model, leaning towards the good regions."""

    needs = (POOL, RANKING)
    predictor: TableGP

    def __init__(self, task: Brief) -> None:
        self.predictor, self.k = table_model(task.predictor), task.layout.k

    def score(self, state: State) -> Tensor:
        """The log expected improvement, `(B, N)`."""
        return self.log_improvement(self.predictor.fit(state), state.candidates.double(), state.kth_best(self.k))

    @classmethod
    def log_improvement(cls, posterior: TablePosterior, designs: Tensor, to_beat: Tensor) -> Tensor:
        """The log expected improvement `(B, P)` of `designs (B, P, D)`, averaged over the posterior's components."""
        components = posterior.components(designs)
        terms = [weight.log() + cls.merit(posterior, belief, to_beat) for weight, belief in components]
        return torch.stack(terms).logsumexp(0)

    @staticmethod
    def merit(posterior: TablePosterior, belief: Belief, to_beat: Tensor) -> Tensor:
        """The log expected improvement `(B, P)` of a `belief` in the posterior's units, over `to_beat (B, 1 or P)`."""
        gap = belief.mean - posterior.warp(to_beat) - _MARGIN * posterior.scale
        deviation = (belief.var + belief.noise).sqrt() * posterior.heteroscedastic_factor(belief.mean)
        return log_expected_improvement(gap, _EXPLORATION * deviation)
