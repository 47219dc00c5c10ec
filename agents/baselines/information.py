"""`eig` on a pool: the result that tells most about the model, whatever the decision."""

from torch import Tensor

from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import OUTCOMES, POOL
from bed_agents.planning.acquisition import Acquisition
from bed_envs.core.protocols import pays
from bed_envs.core.stakes import Learning
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.core.weighted import Weighted


class Information(PoolAgent):
    """The largest expected information gain (TNDP's Eq. 1) about a finite model's hidden state, or about a function."""

    needs = (POOL, OUTCOMES)

    def __init__(self, task: Brief) -> None:
        self.task, self.acquisition, self.predictor = task, Acquisition.of(task), task.predictor

    def score(self, state: State) -> Tensor:
        """Each row's information in nats, `(B, N)`. Under a Gaussian belief it is log(1 + variance / noise) / 2."""
        if pays(self.task.utility):
            shortlist = self.acquisition.shortlist(state, count=state.action_mask.shape[1])
            if isinstance(model := self.acquisition.posterior(state, shortlist), Weighted):
                learning = Learning(shortlist, model.weights, model.table, model.outcomes, model.stakes)
                return learning.gains()[:, 0].round(decimals=12)  # a tie goes to the first
        belief = self.task.predictor(state, state.candidates)
        return 0.5 * (belief.var.double() / belief.noise.clamp_min(1e-12)).log1p()
