"""`eig` on a pool: the result that tells most about the model, whatever the decision."""

from torch import Tensor

from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import OUTCOMES, POOL
from bed_agents.planning.foresight import Foresight
from bed_envs.core.protocols import pays
from bed_envs.core.stakes import Learning
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.core.weighted import Weighted


class Information(PoolAgent):
    """The mutual information of the result and a finite model's hidden state, or the function that is believed in."""

    needs = (POOL, OUTCOMES)

    def __init__(self, task: Brief) -> None:
        self.task, self.foresight, self.predictor = task, Foresight(task), task.predictor

    def score(self, state: State) -> Tensor:
        """In nats, `(B, N)`. Under a Gaussian belief it is log(1 + variance / noise) / 2."""
        if pays(self.task.utility):
            menu = self.foresight.menu(state, count=state.action_mask.shape[1])
            if isinstance(model := self.foresight.futures(state, menu), Weighted):
                learning = Learning(menu, model.weights, model.table, model.outcomes, model.stakes)
                return learning.gains()[:, 0].round(decimals=12)  # a tie goes to the first
        belief = self.task.predictor(state, state.candidates)
        return 0.5 * (belief.var.double() / belief.noise.clamp_min(1e-12)).log1p()
