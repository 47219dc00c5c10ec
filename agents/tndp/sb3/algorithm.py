"""`TNDP`, the Stable-Baselines3 algorithm."""

import secrets
import time
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from torch import Tensor
from tqdm.auto import tqdm

from bed_agents.core.agent import Agent, Unsupported
from bed_agents.tndp import pretrained, storage
from bed_agents.tndp.compatibility import check_trainable, mismatch
from bed_agents.tndp.model.network import NeuralPredictor
from bed_agents.tndp.options import Settings
from bed_agents.tndp.recipes import make_settings
from bed_agents.tndp.sb3.policies import TNDPPolicy
from bed_agents.tndp.training.trainer import Trainer, make_optimizer
from bed_envs.adapters.observations import action_space, observation_space
from bed_envs.adapters.registry import task_of
from bed_envs.core.layout import Layout
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.predictors.gp.model import GP, stock_gp
from bed_envs.support.devices import resolve_device
from bed_envs.support.errors import BedError, check_choice, check_int, check_number
from bed_envs.support.files import PathLike
from bed_envs.support.seeding import stream

BAR = "{l_bar}{bar}| {elapsed}<{remaining}"


class TNDP(Agent, BaseAlgorithm):
    """The Transformer Neural Decision Process: one network that proposes designs and predicts outcomes.

    It learns by maximum likelihood plus actor-critic or PPO on the DUG of its own predictions. Keywords other than
    those named here are fields of `Settings`, such as `algo`, `gamma` and `learning_rate`.

    Attributes:
        predictor: the prediction head, for `gym.make(..., predictor=agent.predictor)`.
        card: what the weights were made for; it is saved with them.
        seconds: the time spent in `learn`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TNDPPolicy": TNDPPolicy}
    policy: TNDPPolicy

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
        **settings: Any,
    ) -> None:
        if isinstance(policy, str):
            check_choice("policy", policy, self.policy_aliases)
        task = task_of(env) if _init_setup_model else None
        seed = secrets.randbits(31) if seed is None else check_int("seed", seed, 0, 2**63 - 1)
        options: dict[str, Any] = {"tensorboard_log": tensorboard_log, "verbose": verbose, "seed": seed}
        BaseAlgorithm.__init__(self, policy, env, 0.0, device=resolve_device(device), support_multi_env=True, **options)
        self.seconds = 0.0
        if task is not None:
            chosen = make_settings(task, preset, **settings)
            self.card: dict[str, Any] = {
                "env_id": task.env_id,
                "identity": dict(task.identity),
                "layout": asdict(task.layout),
                "settings": asdict(chosen),
                "gp": asdict(gp) if chosen.gp_features and (gp := stock_gp(task.predictor)) else None,
            }
            self._setup_model()

    def _setup_model(self) -> None:
        layout, gp = Layout(**self.card["layout"]), self.card["gp"] and GP(**self.card["gp"])
        self.settings = Settings(**self.card["settings"])
        self.gamma, self.learning_rate = self.settings.gamma, self.settings.learning_rate
        self.observation_space, self.action_space = observation_space(layout), action_space(layout)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed or 0)
            policy = TNDPPolicy(self.observation_space, self.action_space, gp=gp, **self.card["settings"])
        self.policy = policy.to(self.device)
        self.policy.optimizer = make_optimizer(self.policy.network)
        self.predictor = NeuralPredictor(self.policy.network)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The next rows `(B,)` or points `(B, D)`."""
        return self.policy.act(state, deterministic)

    def reseed(self, rng: torch.Generator) -> None:
        """Replace the stream from which designs are sampled when `deterministic` is off."""
        self.policy.reseed(rng)

    def place(self, device: torch.device | str) -> None:
        """Move the network and the optimiser's state."""
        self.device = resolve_device(device)
        self.policy.to(self.device)
        self.policy.optimizer.load_state_dict(self.policy.optimizer.state_dict())

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 20,
        tb_log_name: str = "TNDP",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        minutes: float | None = None,
    ) -> Self:
        """Train for `total_timesteps` (states trained on, over all problems) or for `minutes`.

        The schedules span that budget; with `reset_num_timesteps=False`, the budget so far plus this one. Callbacks
        get `on_step` once for each step of the whole batch, and `on_rollout_end` after each update.
        """
        if (total_timesteps is None) == (minutes is None):
            raise BedError("Give learn() either total_timesteps or minutes.")
        if self.env is None:
            raise BedError("This TNDP has no environment to learn from. Call set_env(env), or load it with env=.")
        check_trainable(self.env)
        self.seconds *= not reset_num_timesteps
        limit = None if minutes is None else self.seconds + 60 * check_number("minutes", minutes, 1e-9)
        steps = 0 if total_timesteps is None else check_int("total_timesteps", int(total_timesteps), 1)
        total_timesteps, hooks = self._setup_learn(steps, callback, reset_num_timesteps, tb_log_name)
        trainer = Trainer(task_of(self.env), self.policy.network, self.policy.optimizer)
        hooks.on_training_start(locals(), globals())
        with tqdm(total=1.0, disable=not progress_bar, bar_format=BAR) as bar:
            self._run(trainer, hooks, limit, log_interval, bar)
        hooks.on_training_end()
        return self

    def _run(self, trainer: Trainer, hooks: BaseCallback, limit: float | None, log_interval: int, bar: Any) -> None:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        started, recent = time.monotonic() - self.seconds, defaultdict(list)

        def on_step() -> bool:
            self.num_timesteps += self.settings.batch_size * ranks
            return hooks.on_step()

        while True:
            self.seconds = agree(time.monotonic() - started, self.device)
            progress = min(self.num_timesteps / self._total_timesteps if limit is None else self.seconds / limit, 1.0)
            self._current_progress_remaining = 1 - progress
            bar.update(progress - bar.n)
            if progress == 1:
                return
            hooks.on_rollout_start()
            # Each update has its own stream, so a resumed run needs no generator state and ranks never share a problem.
            rng = stream(self.seed or 0, "training", rank, self._n_updates, device=self.device)
            figures = trainer.update(rng, progress, on_step)
            if figures is None:
                return
            self._n_updates += 1
            for name, value in figures.items():
                recent[name].append(value)
            if self._n_updates % (log_interval or 1000) == 0:
                for name, values in recent.items():
                    self.logger.record(name, torch.stack(values).mean().item())
                recent.clear()
                self.dump_logs()
            hooks.on_rollout_end()

    def dump_logs(self) -> None:
        """Write the recorded figures to the logger's outputs."""
        self.logger.record("time/fps", int(self.num_timesteps / max(self.seconds, 1e-9)))
        self.logger.record("time/total_timesteps", self.num_timesteps)
        self.logger.dump(self.num_timesteps)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on with another env of a task that these weights suit. Its pool and horizon may differ."""
        self.adopt(task_of(env))
        self.env, self._last_obs = self._wrap_env(env, self.verbose), None
        self.n_envs = self.env.num_envs

    def adopt(self, task: Brief) -> Self:
        """Check that the weights suit `task`, and aim at its k."""
        if reason := mismatch(self.card, task):
            raise Unsupported(f"These weights don't fit: {reason}. Train a TNDP for this task with bed-train.")
        network = self.policy.network
        network.featuriser = replace(network.featuriser, layout=replace(network.featuriser.layout, k=task.layout.k))
        return self

    def save(self, path: PathLike) -> None:  # type: ignore[override]
        """Write the weights, their card and the optimiser's state to `path` (.zip), atomically."""
        weights, optimizer = self.policy.network.state_dict(), storage.flatten(self.policy.optimizer)
        storage.write_archive(storage.archive_path(path), self._full_card(), weights, optimizer)

    def export(self, folder: PathLike) -> None:
        """Write only the weights and their card, as model.safetensors and model.json."""
        storage.write_folder(folder, self._full_card(), self.policy.network.state_dict())

    @classmethod
    def load(  # type: ignore[override]
        cls, path: PathLike, env: GymEnv | None = None, device: torch.device | str = "auto", **options: Any
    ) -> Self:
        """Read what `save`, `export` or `bed-train` wrote, onto any device. `options` may override settings."""
        card, weights, optimizer = storage.read(path)
        named = {name: options.pop(name) for name in ("verbose", "tensorboard_log") if name in options}
        for name in options:
            check_choice("option of TNDP.load", name, Settings.__dataclass_fields__)
        agent = cls(TNDPPolicy, None, device=device, _init_setup_model=False, **named)
        try:
            agent.seed, trained = card["seed"], card["trained"]
            agent.num_timesteps, agent._n_updates, agent.seconds = (trained[n] for n in ("steps", "updates", "seconds"))
            agent.card = card | {"settings": card["settings"] | options}
            agent._setup_model()
            agent.policy.network.load_state_dict(weights)
        except (KeyError, TypeError, RuntimeError) as error:
            raise BedError(f"The card and the weights in {path} don't agree ({error!r:.200}). Restore them.") from error
        storage.restore(agent.policy.optimizer, optimizer)
        if env is not None:
            agent.set_env(env)
        return agent

    @classmethod
    def pretrained(cls, env_id: str, device: torch.device | str = "auto", **variant: Any) -> Self:
        """A shipped model. Keywords pick a variant: `dim=5`, `space="rpart"` or `myopic=True`."""
        return cls.load(pretrained.find_variant(env_id, **variant), device=device)

    def _full_card(self) -> dict[str, Any]:
        trained = {"steps": self.num_timesteps, "updates": self._n_updates, "seconds": self.seconds}
        return self.card | {"seed": self.seed, "trained": trained}


def agree(value: float, device: torch.device) -> float:
    """The largest of the ranks' values, so that all take the same branch. In one process, the value itself."""
    if not dist.is_initialized():
        return value
    shared = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()
