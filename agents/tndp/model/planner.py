"""TNDP's network for tasks with costs. Its tokens are the few rows of an outlook, which all see each other.

Attention averages, and so counts badly. Here the task's posterior does the counting, and also makes the decision.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bed_agents.acquisition.outlook import KINDS, Outlook, outlook_model
from bed_agents.tndp.model.encoder import HIDDEN, Encoder
from bed_agents.tndp.model.inputs import Featuriser, Inputs
from bed_agents.tndp.model.network import Network, Outputs, mlp
from bed_agents.tndp.options import Settings
from bed_envs.core.layout import Layout
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.predictors.gp.model import Surrogate
from bed_envs.predictors.gp.posterior import Posterior

_OF_A_ROW, _OF_THE_STATE = 12, 8


@dataclass(frozen=True)
class OutlookFeaturiser(Featuriser):
    """Builds `Inputs` with no history, whose queries are the rows of the outlook."""

    @property
    def model(self) -> Predictor:
        """The posterior that it reads."""
        return outlook_model(str(self.settings.outlook), self.gp)

    def look(self, state: State) -> tuple[Outlook, Inputs]:
        """The outlook, and the inputs made of it. Every feature is free of the outcomes' units."""
        outlook = KINDS[str(self.settings.outlook)](self.model, self.layout, state)
        gap, scale, promise = outlook.gap, outlook.scale, outlook.promise.clamp_min(-1e6)
        reach, spread = (part.maximum(1e-4 * scale) for part in (outlook.reach, outlook.spread))
        dearest = state.costs.amax(1, keepdim=True).clamp_min(1e-30)
        cost = (state.costs.gather(1, outlook.rows) / dearest).clamp_min(1e-3)
        budget, steps = state.budget_left / dearest + 1e-5, state.steps_left[:, None].float()
        price = (self.layout.price or 0.0) * dearest
        behind_the_best = promise - promise.amax(1, keepdim=True)
        of_rows = [
            (gap / scale).asinh(),
            (gap / reach).asinh() / 2,
            (gap / spread).asinh(),
            (reach / scale).log() / 2,
            (spread / scale).log(),
            promise.asinh(),
            behind_the_best.asinh(),
            (10 * outlook.gain / outlook.worth).asinh() / 2,
            (outlook.gain / (price * cost).clamp_min(1e-30)).clamp(0, 30).asinh() * (price > 0),
            outlook.kind,
            cost.log(),
            budget.floor() - (budget - cost).floor(),  # 1 if the budget would cover one of the dearest rows fewer
        ]
        of_state = [
            steps.minimum(budget / cost.amin(1, keepdim=True)).log1p() / 2,
            budget.log1p(),
            1 / budget.floor().clamp_min(1),
            budget.frac(),
            cost.amin(1, keepdim=True).log(),
            state.history_mask.sum(1, keepdim=True).log1p() / 2,
            3 * outlook.trust,
            (10 * price / outlook.worth).asinh(),
        ]
        queries, context = torch.stack(of_rows, 2).float().clamp(-8, 8), torch.cat(of_state, 1).float().clamp(-8, 8)
        anchor = (behind_the_best.clamp_min(-4) + outlook.lean).float()[..., None].expand(-1, -1, 3)
        none = queries[:, :0]
        return outlook, Inputs(none, none[..., 0], none[..., 0] > 0, queries, context, state.steps_left, anchor)


class Planner(Network):
    """A global token and one token for each row. It starts as the rule that takes the most promising row."""

    featuriser: OutlookFeaturiser
    dense = True

    def __init__(self, layout: Layout, settings: Settings, gp: Surrogate | None = None) -> None:
        nn.Module.__init__(self)
        self.featuriser, width = OutlookFeaturiser(layout, settings, gp), settings.width
        self.embed_design = mlp(_OF_A_ROW + _OF_THE_STATE, width, width, settings.embedder_depth)
        self.embed_state = nn.Linear(_OF_THE_STATE, width)
        self.encoder = Encoder(width, settings.layers, settings.heads, settings.feedforward, settings.norm_first)
        self.query_head, self.value_head = mlp(width, width, 1), mlp(width, width, 1)
        self.stop_head = mlp(width, width, 1) if layout.can_stop else None
        self.trust = nn.Parameter(torch.zeros(()))
        for parameter in self.query_head[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: Inputs) -> Outputs:
        """Logits for the outlook's rows. There is no prediction."""
        shared = inputs.context[:, None]
        rows = self.embed_design(torch.cat([inputs.queries, shared.expand(-1, inputs.queries.shape[1], -1)], 2))
        first = self.embed_state(shared) + rows.amax(1, keepdim=True)
        tokens = self.encoder(torch.cat([first, rows], 1))
        logits = self.query_head(tokens[:, 1:])[..., 0] + self.trust.exp() * inputs.anchor[..., 2]
        stop = None if self.stop_head is None else self.stop_head(tokens[:, 0])
        return Outputs(inputs.outcomes, inputs.outcomes, logits, self.value_head(tokens[:, 0])[:, 0]).with_stop(stop)

    def read(self, state: State, targets: Tensor, pool: Tensor, posterior: Posterior | None = None) -> Outputs:
        """The outputs for the state's own pool. A row outside the outlook has no chance."""
        outlook, inputs = self.featuriser.look(state)
        outputs, hopeless = self(inputs), torch.full_like(state.costs, HIDDEN / 2)
        logits = hopeless.scatter(1, outlook.rows, outputs.logits)
        return Outputs(outputs.mean, outputs.var, logits, outputs.value).with_stop(outputs.stop)

    def predictor(self) -> Predictor:
        """The posterior that the outlook reads."""
        return self.featuriser.model


def make_network(layout: Layout, settings: Settings, gp: Surrogate | None) -> Network:
    """A new network of the kind that the settings call for."""
    return (Planner if settings.outlook else Network)(layout, settings, gp)
