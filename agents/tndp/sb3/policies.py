"""The TNDP network as a Stable-Baselines3 policy: for `TNDP` itself, for stock PPO and A2C, and for DQN."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor
from torch.distributions import Categorical

from bed_agents.core.agent import Agent, Unsupported
from bed_agents.tndp.acting import act
from bed_agents.tndp.network import Outputs
from bed_agents.tndp.parts import Blueprint
from bed_agents.tndp.settings import Settings, Sizes
from bed_agents.tndp.storage import migrations
from bed_envs.adapters.observations import ObservationSpace, to_state
from bed_envs.adapters.observations import observation_space as space_of
from bed_envs.core.state import State
from bed_envs.predictors.gaussian.model import Surrogate
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import BedError, check_options


class TNDPPolicy(Agent, BasePolicy):
    """An actor and critic that treat the history and the pool as sets, and never pick a used row.

    `policy_kwargs` takes the network's fields of `Settings`, such as `width`, and `gp` for GP features.
    """

    __module__ = "bed_agents"  # the public path, which a stock algorithm's zip pickles
    _distribution_class: Any = CategoricalDistribution

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule | None = None,
        use_sde: bool = False,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        gp: Surrogate | None = None,
        sizes: dict[str, int] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(observation_space, ObservationSpace):
            raise BedError("TNDPPolicy needs a bed-envs observation space as it is. Remove wrappers that change it.")
        BasePolicy.__init__(
            self, observation_space, action_space, optimizer_class=optimizer_class, optimizer_kwargs=optimizer_kwargs
        )
        settings, self.sizes = migrations.settings(settings), sizes or {}
        check_options(type(self).__name__, Settings, settings)
        self.gp = gp
        blueprint = Blueprint(observation_space.layout, Settings(**settings), Sizes(**self.sizes), gp)
        self.network = migrations.build_network(blueprint)
        self.configure(blueprint.settings)
        self._rng: torch.Generator | None = None
        if lr_schedule is not None:
            self.optimizer = optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
            self.optimizer.register_load_state_dict_pre_hook(partial(migrations.stock_optimizer_state, self))

    def configure(self, settings: Settings) -> None:
        """Take settings that leave the network's shape as it is."""
        self.settings = settings
        if self.network.encoder.attention is not None:
            self.network.encoder.attention.bf16 = settings.bf16

    @property
    def reads_pending(self) -> bool:  # type: ignore[override]
        """Whether the network was made for a task with a delay."""
        return bool(self.network.encoder.layout.delay)

    @property
    def rng(self) -> torch.Generator:
        """Torch's global generator, which a stock algorithm's `set_random_seed` seeds, until `reseed` gives another."""
        return self._rng or torch.default_generator

    def reseed(self, rng: torch.Generator) -> None:
        """Replace the stream from which designs are sampled."""
        self._rng = None if rng is torch.default_generator else rng  # which a copy of the policy must not duplicate

    def place(self, device: torch.device | str) -> None:
        """Move the network."""
        self.to(resolve_device(device))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return asdict(self.settings) | {
            "observation_space": space_of(self.network.encoder.layout),
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "optimizer_class": self.optimizer_class,
            "optimizer_kwargs": self.optimizer_kwargs,
            "gp": self.gp,
            "sizes": self.sizes,
        }

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The next rows `(B,)` or points `(B, D)`, or stop."""
        return act(self.network, state.to(self.device), None if deterministic else self.rng).to(state.context.device)

    def scores(self, state: State) -> tuple[Tensor, Outputs]:
        """The pool's masked logits `(B, N)`, and all the outputs."""
        if state.candidates.shape[1] == 0:
            raise Unsupported('Stock algorithms use TNDPPolicy on pools. On a box, use "MultiInputPolicy" or TNDP.')
        outputs = self.network.read(state, whole=True)[1]
        return outputs.policy.logits, outputs

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Actions `(B,)`, values `(B, 1)` and log probabilities `(B,)`."""
        policy, value = self._distribution(obs, action_masks)
        actions = policy.mode if deterministic else policy.sample()
        return actions, value, policy.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor, action_masks: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Values `(B, 1)`, log probabilities `(B,)` and entropies `(B,)`."""
        policy, value = self._distribution(obs, action_masks)
        return value, policy.log_prob(actions), policy.entropy()

    def predict_values(self, obs: Any) -> Tensor:
        """Values `(B, 1)`."""
        return self._distribution(obs)[1]

    def get_distribution(self, obs: Any, action_masks: Any = None) -> Any:
        """The distribution over the pool, in which used rows have no weight."""
        logits = self._distribution(obs, action_masks)[0].logits
        return self._distribution_class(logits.shape[1]).proba_distribution(logits)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self.act(to_state(observation, self.device), deterministic)

    def _distribution(self, obs: Any, action_masks: Any = None) -> tuple[Categorical, Tensor]:
        logits, outputs = self.scores(to_state(obs, self.device, action_masks))
        if self.network.encoder.layout.can_stop:  # the odds of stopping don't depend on the size of the pool
            logits = torch.cat([logits, (logits.logsumexp(1) + outputs.value.stop_logit)[:, None]], 1)
        return Categorical(logits=logits), outputs.value.worth[:, None]


class _QNetwork(TNDPPolicy):
    def forward(self, obs: Any) -> Tensor:  # type: ignore[override]
        return self.q_values(to_state(obs, self.device))

    def q_values(self, state: State) -> Tensor:
        (logits, outputs), actions = self.scores(state), self.network.encoder.layout.actions
        values = outputs.value.worth[:, None] + logits.where(state.action_mask, 0.0)
        values = torch.nn.functional.pad(values, (0, int(actions.can_stop)))  # stopping is worth exactly 0
        # A used row takes the worst value of all, so that it is never the greedy choice or the bootstrap.
        return torch.where(actions.mask(state), values, values.detach().amin(1, keepdim=True) - 1e-3)


class TNDPQPolicy(Agent, DQNPolicy):
    """The same network for DQN: a row's logit plus the state's value is its Q-value."""

    __module__ = "bed_agents"

    def __init__(
        self,
        observation_space: spaces.Dict,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._settings = settings
        self.reads_pending = "pending_mask" in observation_space.spaces
        optimizer: dict[str, Any] = {"optimizer_class": optimizer_class, "optimizer_kwargs": optimizer_kwargs}
        DQNPolicy.__init__(self, observation_space, action_space, lr_schedule, **optimizer)
        self.optimizer.register_load_state_dict_pre_hook(partial(migrations.stock_optimizer_state, self.q_net))

    def place(self, device: torch.device | str) -> None:
        """Move the networks."""
        self.to(resolve_device(device))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        optimizer = {"optimizer_class": self.optimizer_class, "optimizer_kwargs": self.optimizer_kwargs}
        return self.q_net._get_constructor_parameters() | optimizer

    def make_q_net(self) -> Any:
        """A network from observations to Q-values `(B, N)`."""
        return _QNetwork(self.observation_space, self.action_space, **self._settings)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The available action with the highest Q-value, `(B,)`."""
        network: Any = self.q_net
        return network.q_values(state.to(self.device)).argmax(1).to(state.context.device)
