"""`table-ei`, the default agent for ranking the rows of a real table."""

from torch import Tensor

from bed_agents.acquisition.improvement import incumbent, log_table_improvement
from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import POOL, RANKING
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.table import TableGP
from bed_envs.predictors.table.model import table_model


class TableEI(PoolAgent):
    """Expected improvement on the k-th best result under the table model, leaning towards the good regions."""

    needs = (POOL, RANKING)
    predictor: TableGP

    def __init__(self, task: Brief) -> None:
        self.predictor, self.k = table_model(task.predictor), task.layout.k

    def score(self, state: State) -> Tensor:
        """The log expected improvement, `(B, N)`."""
        posterior = self.predictor.fit(state)
        return log_table_improvement(posterior, state.candidates, incumbent(posterior, state, self.k))
