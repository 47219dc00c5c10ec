"""`TNDP`, the Stable-Baselines3 algorithm."""

import secrets
from copy import copy, deepcopy
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import torch
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from bed_agents.core.agent import Agent, Unsupported
from bed_agents.tndp import pretrained
from bed_agents.tndp.checks import check_settings
from bed_agents.tndp.parts import sizes_of
from bed_agents.tndp.predictor import predictor_of_network
from bed_agents.tndp.presets import make_settings
from bed_agents.tndp.sb3.envs import check_wrappers
from bed_agents.tndp.sb3.persistence import Persistent
from bed_agents.tndp.sb3.policies import TNDPPolicy
from bed_agents.tndp.settings import SETTING_NAMES, SHAPE_THE_NETWORK, Settings, aids_used
from bed_agents.tndp.storage.compatibility import fingerprint_entry, mismatch
from bed_agents.tndp.training.memory import fitting_batch
from bed_agents.tndp.training.optimizers import make_optimizer
from bed_agents.tndp.training.units import measure_units
from bed_envs.adapters.observations import action_space, observation_space
from bed_envs.adapters.registry import make_task, task_of
from bed_envs.adapters.sb3 import make_vec_env
from bed_envs.core.layout import Layout
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task
from bed_envs.predictors.gaussian.table.model import restored_gp, storable_gp
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import BedError, check_choice, check_int, check_number
from bed_envs.support.seeding import stream


class TNDP(Agent, Persistent):
    """The Transformer Neural Decision Process: one network that proposes designs and predicts outcomes.

    It learns by maximum likelihood plus actor-critic or PPO on the DUG of its own predictions. Keywords other than
    those named here are fields of `Settings`, such as `algo` and `gamma`; each is also an attribute that may be set.
    `learning_rate` is a peak, or a function of the share of training that is left. With `aids=False` it learns from
    raw results and drawn truths alone, and with `aids=True` it takes every aid that the task has.

    Attributes:
        predictor: the prediction head, for `gym.make(..., predictor=agent.predictor)`.
        card: what the weights were made for, and the `aids` that training used. It is saved with them.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TNDPPolicy": TNDPPolicy}

    def __init__(
        self,
        policy: str | type[TNDPPolicy],
        env: GymEnv | str | None,
        preset: str = "default",
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        **settings: Any,
    ) -> None:
        if isinstance(policy, str):
            check_choice("policy", policy, self.policy_aliases)
        elif not (isinstance(policy, type) and issubclass(policy, TNDPPolicy)):
            raise BedError(f"TNDP needs TNDPPolicy or a subclass of it, not {policy!r}.")
        task = task_of(env) if _init_setup_model else None
        seed = secrets.randbits(31) if seed is None else check_int("seed", seed, 0, 2**63 - 1)
        keywords = dict(policy_kwargs or {})
        settings = {name: keywords.pop(name) for name in (*SETTING_NAMES, "aids") if name in keywords} | settings
        options: dict[str, Any] = {"verbose": verbose, "seed": seed, "device": resolve_device(device)}
        window = check_int("stats_window_size", stats_window_size, 1)
        BaseAlgorithm.__init__(
            self, policy, env, 0.0, keywords, window, tensorboard_log, support_multi_env=True, **options
        )
        if task is not None:
            self.initialise(task, preset, **settings)

    def initialise(self, task: Task, preset: str = "default", **settings: Any) -> None:
        """Make the card and the network from which training on `task` starts. The constructor calls it."""
        schedule = settings.pop("learning_rate") if callable(settings.get("learning_rate")) else None
        chosen = make_settings(task, preset, **settings)
        if preset == "gpu" and "batch_size" not in settings:
            chosen = replace(chosen, batch_size=fitting_batch(task.layout, chosen, self.device))
        self.card = {
            "env_id": task.env_id,
            "identity": dict(task.identity),
            "layout": asdict(task.layout),
            "settings": asdict(chosen),
            "aids": aids_used(vars(chosen)),
            "gp": asdict(gp) if chosen.gp_features and (gp := storable_gp(task.predictor)) else None,
        }
        self.card |= {"sizes": asdict(sizes_of(task, chosen)), "horizon": task.layout.horizon}
        self.card |= fingerprint_entry(task, chosen)
        self._setup_model()
        measure_units(self.policy.network, task)
        self.policy.network.serve(task)
        self.learning_rate = schedule or self.learning_rate

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Wrap an env for Stable-Baselines3. A Gymnasium vector env is rebuilt from its task."""
        if isinstance(env, VectorEnv):
            check_wrappers(env)
            inner: Any = env.unwrapped
            env = inner.env_fns[0]() if hasattr(inner, "env_fns") else make_vec_env(inner.spec, inner.num_envs)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        layout, gp = Layout(**self.card["layout"]), restored_gp(self.card["gp"])
        self.observation_space, self.action_space = observation_space(layout), action_space(layout)
        keywords = {"gp": gp, "sizes": self.card["sizes"], **self.card["settings"], **self.policy_kwargs}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed or 0)
            policy: Any = self.policy_class(self.observation_space, self.action_space, **keywords)
        self.policy = policy.to(self.device)
        chosen = self.policy_kwargs.get("optimizer_class")
        self.policy.optimizer = make_optimizer(self.settings, policy.parameters(), chosen, policy.optimizer_kwargs)
        self.predictor = predictor_of_network(policy.network, self.card)
        self.learning_rate = self.settings.learning_rate
        self._seed_own_streams()

    @property
    def settings(self) -> Settings:
        """What shapes the network and its training."""
        return self.policy.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        for name in SHAPE_THE_NETWORK:
            if getattr(settings, name) != getattr(self.settings, name):
                raise BedError(f"{name} shapes the network, so it can't change now. Make a new TNDP with it.")
        longest = self.card["layout"]["horizon"]
        if len({min(each.horizon or longest, longest) for each in (settings, self.settings)}) > 1:
            raise BedError("horizon sizes the network's table of steps, so it can't change now. Make a new TNDP.")
        if settings.learning_rate != self.settings.learning_rate:
            self.learning_rate = settings.learning_rate
        self.policy.configure(settings)
        self.card["settings"] = asdict(settings)
        earlier_aids = self.card["aids"] if self.num_timesteps else []
        self.card["aids"] = list(dict.fromkeys([*earlier_aids, *aids_used(vars(settings))]))

    def __getattr__(self, name: str) -> Any:
        if name in SETTING_NAMES and "policy" in vars(self):
            return getattr(self.settings, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate":
            super().__setattr__(name, value if callable(value) else check_number(name, value, 0))
            self._setup_lr_schedule()
        elif name in SETTING_NAMES and "policy" in vars(self):
            if value != getattr(self.settings, name):
                settings = replace(self.settings, **{name: value})
                if self.env is not None and name not in SHAPE_THE_NETWORK:
                    check_settings(task_of(self.env), settings, self.policy.network.prediction_head.kind, [name])
                self.settings = settings
        else:
            super().__setattr__(name, value)

    @property
    def reads_pending(self) -> bool:  # type: ignore[override]
        """Whether the network was made for a task with a delay."""
        return self.policy.reads_pending

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The next rows `(B,)` or points `(B, D)`."""
        return self.policy.act(state, deterministic)

    def reseed(self, rng: torch.Generator) -> None:
        """Replace the stream from which designs are sampled when `deterministic` is off."""
        self.policy.reseed(rng)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed sampled actions, the training problems and the env; and, as in any algorithm, the global generators."""
        if seed is not None:
            self.seed = check_int("seed", seed, 0, 2**32 - 1)
            super().set_random_seed(self.seed)
            self._seed_own_streams()

    def _seed_own_streams(self) -> None:
        self.reseed(stream(self.seed or 0, "agent"))
        self.action_space.seed(self.seed)
        if self.env is not None:
            self.env.seed(self.seed)

    def place(self, device: torch.device | str) -> None:
        """Move the network and the optimiser's state."""
        self.device = resolve_device(device)
        self.policy.to(self.device)
        self.policy.optimizer.load_state_dict(self.policy.optimizer.state_dict())

    def twin(self) -> Self:
        """A copy with weights of its own, which may be moved, reseeded or aimed at another task."""
        twin = copy(self)
        twin.policy, twin.predictor, twin.card = deepcopy((self.policy, self.predictor, self.card))
        return twin

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on with another env of a task that these weights suit. Its pool and horizon may differ."""
        task = task_of(env)
        self.adopt(task, any_horizon=True)
        self.env = self._wrap_env(env, self.verbose)
        self.n_envs, self._last_obs = self.env.num_envs, None if force_reset else self._last_obs
        for owner in (self, self.policy):
            owner.observation_space, owner.action_space = observation_space(task.layout), action_space(task.layout)

    def adopt(self, task: Brief, any_horizon: bool = False) -> Self:
        """Check that the weights suit `task`, and aim at its k, its price and any table model's columns."""
        if reason := mismatch(self.card, task, any_horizon):
            raise Unsupported(f"These weights don't fit: {reason}. Train a TNDP for this task with bed-train.")
        self.policy.network.serve(task)
        return self

    @classmethod
    def pretrained(cls, env_id: str, device: torch.device | str = "auto", **variant: Any) -> Self:
        """A shipped model. Keywords pick a variant: `dim=5`, `space="rpart"` or `myopic=True`."""
        agent = cls.load(pretrained.find_variant(env_id, **variant), device=device)
        options = {name: value for name, value in variant.items() if name != "myopic"}
        needs_task = agent.settings.hints or (agent.policy.network.encoder.price_range and "price" in options)
        return agent.adopt(make_task(env_id, **options)) if needs_task else agent

    @classmethod
    def _empty(cls, policy: type[TNDPPolicy], device: torch.device | str, policy_kwargs: dict[str, Any]) -> Self:
        return cls(policy, None, device=device, _init_setup_model=False, policy_kwargs=policy_kwargs)

    @staticmethod
    def _built_in_attributes() -> set[str]:
        later = "action_space card completed lr_schedule n_envs observation_space policy predictor rng seconds _restart"
        return {*vars(TNDP._empty(TNDPPolicy, "cpu", {})), *later.split()}
