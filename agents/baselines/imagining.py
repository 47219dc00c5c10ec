"""`edug`, `eig` and `binoculars` on a pool, for any predictor."""

import torch
from torch import Tensor

from bed_agents.acquisition.imagining import possible_results, told, worth, worth_after
from bed_agents.baselines.binoculars import Binoculars
from bed_agents.core.agent import PoolAgent
from bed_agents.core.needs import OUTCOMES, POOL
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State, take
from bed_envs.core.task import Brief
from bed_envs.support.errors import check_int

_SHORTLIST = 16


class ImaginedEDUG(PoolAgent):
    """The one-step optimum."""

    needs = (POOL, OUTCOMES)
    predictor: Predictor

    def __init__(self, task: Brief) -> None:
        self.predictor, self.utility = task.predictor, task.utility

    def score(self, state: State) -> Tensor:
        """Each row's expected Decision Utility Gain, `(B, N)`."""
        rows = torch.arange(state.action_mask.shape[1], device=state.context.device).expand(len(state), -1)
        now = worth(self.utility, self.predictor, state)
        return worth_after(self.utility, self.predictor, state, rows) - now[:, None]


class Information(ImaginedEDUG):
    """The result that tells most about the model, whatever the decision."""

    def score(self, state: State) -> Tensor:
        """log(1 + variance / noise) / 2, `(B, N)`: the information under the predictor's Gaussian belief."""
        belief = self.predictor(state, state.candidates)
        return 0.5 * (belief.var.double() / belief.noise.clamp_min(1e-12)).log1p()


class ImaginedBinoculars(Binoculars):
    """A greedy batch from the best rows, valued over at most `samples` imagined histories."""

    needs = (POOL, OUTCOMES)

    def __init__(self, task: Brief, q: int = 4, pick: str = "best", samples: int = 16) -> None:
        self.edug, self.samples = ImaginedEDUG(task), check_int("samples", samples, 2, 65_536)
        super().__init__(self.edug, q, pick)

    def plan(self, state: State, q: int) -> tuple[Tensor, Tensor]:
        """Rows `(B, q)`, and their log EDUG."""
        gains = self.edug.score(state).masked_fill(~state.action_mask, -torch.inf)
        rows = gains.topk(min(max(_SHORTLIST, q), gains.shape[1])).indices
        batch, histories, weights = rows[:, :1], state, torch.ones_like(gains[:, :1])
        for _ in range(q - 1):
            histories, weights = self._extend(histories, weights, batch[:, -1])
            each = rows.repeat_interleave(weights.shape[1], 0)
            values = worth_after(self.edug.utility, self.edug.predictor, histories, each)
            values = values.masked_fill(~histories.action_mask.gather(1, each), -1e30).view(*weights.shape, -1)
            batch = torch.cat([batch, rows.gather(1, (weights[:, None] @ values).argmax(2))], 1)
        return batch, gains.gather(1, batch).clamp_min(1e-300).log()

    def gains_along(self, state: State, batch: Tensor) -> Tensor:
        """The expected gain `(B, q)` of the first 1, 2, ... members of `batch (B, q)`."""
        utility, predictor = self.edug.utility, self.edug.predictor
        histories, weights, values = state, torch.ones_like(batch[:, :1], dtype=torch.float64), []
        for row in batch.T:
            histories, weights = self._extend(histories, weights, row)
            values.append((weights * worth(utility, predictor, histories).view_as(weights)).sum(1))
        return torch.stack(values, 1) - worth(utility, predictor, state)[:, None]

    def _extend(self, histories: State, weights: Tensor, row: Tensor) -> tuple[State, Tensor]:
        """Branch each problem's S histories, of `weights (B, S)`, on the result of `row (B,)`, then thin them."""
        each = row.repeat_interleave(weights.shape[1])
        results = possible_results(self.edug.predictor, histories, take(histories.candidates, each[:, None]))
        histories = told(histories, each, results.outcomes[:, 0])
        weights = (weights.view(-1, 1) * results.weights[:, 0]).view(len(row), -1)
        if weights.shape[1] <= self.samples:
            return histories, weights
        levels = (torch.arange(self.samples, device=row.device) + 0.5) / self.samples
        kept = torch.searchsorted(weights.cumsum(1), levels.to(weights).repeat(len(row), 1))
        first = torch.arange(len(row), device=row.device)[:, None] * weights.shape[1]
        return histories[(first + kept).flatten()], torch.full_like(weights[:, : self.samples], 1 / self.samples)
