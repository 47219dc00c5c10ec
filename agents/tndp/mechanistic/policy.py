"""The network for mechanistic models as the policy of a `TNDP`."""

from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_agents.tndp.mechanistic.network import ModelNetwork
from bed_agents.tndp.options import Settings
from bed_envs.adapters.observations import ObservationSpace, to_state
from bed_envs.core.costs import or_stop
from bed_envs.core.state import State
from bed_envs.support.seeding import sobol, uniform


class ModelPolicy(Agent, BasePolicy):
    """Designs from the policy's mixture. `parameters` and `relabellings` are the sizes of the task's `Prior`."""

    def __init__(
        self,
        observation_space: ObservationSpace,
        action_space: Any,
        parameters: int,
        relabellings: int,
        optimizer_class: Any = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        BasePolicy.__init__(self, observation_space, action_space, optimizer_kwargs=optimizer_kwargs)
        layout = observation_space.layout
        self.network = ModelNetwork(layout, Settings(**settings), parameters, relabellings)
        self._levels = sobol(layout.horizon, 1 + layout.design_dim).float()[:, None]

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """Rows `(B,)` or points `(B, D)`, or stop.

        In a box the mixture's mode would measure one place again and again. So `deterministic` takes a draw, with
        random numbers that are fixed for each step. A sharper mixture loses over 2 nats on location finding.
        """
        network, here = self.network, state.to(self.device)
        outputs, rows = network(here), here.action_mask.shape[1]
        if not deterministic:
            levels = uniform(self.rng, len(here), 1, self._levels.shape[2]).to(self.device)
            design = network.designs(outputs.policy, here, levels)[:, 0]
        elif rows:
            design = network.row_logits(outputs.policy, here).argmax(1)
        else:
            levels = self._levels.to(self.device)[here.history_mask.sum(1) % len(self._levels)]
            design = network.designs(outputs.policy, here, levels)[:, 0]
        design = design if rows else design.clamp(-1, 1)
        if network.featuriser.layout.can_stop:
            threshold = 0.5 if deterministic else uniform(self.rng, len(here)).to(self.device)
            design = or_stop(design, torch.sigmoid(outputs.stop) < threshold, here)
        return design.to(state.context.device)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self.act(to_state(observation, self.device), deterministic)
