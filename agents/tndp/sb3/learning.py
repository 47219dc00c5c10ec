"""Stable-Baselines3's `learn` over TNDP's trainer: budgets, schedules, callbacks and logs."""

import time
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, safe_mean
from tqdm.auto import tqdm

from bed_agents.tndp.parts import make_trainer
from bed_agents.tndp.sb3.envs import check_trainable
from bed_agents.tndp.sb3.policies import TNDPPolicy
from bed_agents.tndp.sb3.reporting import Reporter
from bed_agents.tndp.settings import Settings
from bed_agents.tndp.train import Trainer
from bed_agents.tndp.training.optimizers import cosine_rate
from bed_agents.tndp.training.ranks import agree
from bed_agents.tndp.training.records import Transition
from bed_envs.adapters.meter import count_steps
from bed_envs.adapters.registry import task_of
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.seeding import stream

BAR = "{l_bar}{bar}| {elapsed}<{remaining}"


class Learner(BaseAlgorithm):
    """The `learn` method of `TNDP`, which calls the trainer until its budget is spent.

    Attributes:
        seconds: the time spent in `learn`, without any compiling.
        completed: the timesteps and seconds at which `learn` last came to the end of its budget.
    """

    policy: TNDPPolicy
    settings: Settings
    card: dict[str, Any]
    seconds: float = 0.0
    completed: tuple[int, float] = (0, 0.0)
    _restart: float = 0.0  # the progress at which the rate's cosine starts

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 20,
        tb_log_name: str = "TNDP",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        minutes: float | None = None,
    ) -> Self:
        """Train for `total_timesteps` (states trained on, over all problems) or for `minutes`.

        The schedules span that budget; with `reset_num_timesteps=False`, the budget so far plus this one. The default
        learning rate then goes on down its cosine if the last call was cut short, and starts a new one if it was not.
        Callbacks get `on_step` once for each step of the whole batch, and `on_rollout_end` after each update.
        """
        if (total_timesteps is None) == (minutes is None):
            raise BedError("Give learn() either total_timesteps or minutes.")
        if self.env is None:
            raise BedError("This TNDP has no environment to learn from. Call set_env(env), or load it with env=.")
        check_trainable(self.env)
        steps = 0 if total_timesteps is None else check_int("total_timesteps", int(total_timesteps), 0)
        if reset_num_timesteps:
            self.seconds, self.completed = 0.0, (0, 0.0)
        limit = None if minutes is None else self.seconds + 60 * check_number("minutes", minutes, 1e-9)
        total_timesteps = self._setup_without_reset(steps, reset_num_timesteps, tb_log_name)
        hooks = self._init_callback(callback)
        self._restart = _share(self.completed[0], total_timesteps) if limit is None else self.completed[1] / limit
        hooks.on_training_start(locals(), globals())
        wants_locals = callback is not None and getattr(callback, "reads_locals", True)
        with tqdm(total=1.0, disable=not progress_bar, bar_format=BAR) as bar:
            self._run(hooks, wants_locals, limit, log_interval, bar)
        if log_interval and self.logger.name_to_count:  # updates since the last dump
            latest = dict(self.logger.name_to_value)
            self.dump_logs()
            for name, value in latest.items():  # they stay readable, as after a stock algorithm's learn
                self.logger.record(name, value)
        hooks.on_training_end()
        return self

    def dump_logs(self) -> None:
        """Write the recorded figures to the logger's outputs."""
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([each["r"] for each in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([each["l"] for each in self.ep_info_buffer]))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("time/fps", int(self.num_timesteps / max(self.seconds, 1e-9)))
        self.logger.record("time/time_elapsed", int(self.seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps)
        self.logger.dump(self.num_timesteps)

    def _setup_without_reset(self, steps: int, reset_num_timesteps: bool, tb_log_name: str) -> int:
        """Start the counters and the logger, and return the total timesteps.

        Stable-Baselines3 would also reset the env. It is never stepped, and with no likelihood it can't yet be reset.
        """
        env = self.env
        stand_in: Any = SimpleNamespace(num_envs=self.n_envs, reset=dict)
        self.env = stand_in
        try:
            return self._setup_learn(steps, None, reset_num_timesteps, tb_log_name)[0]
        finally:
            self.env = env

    def _setup_lr_schedule(self) -> None:
        """A function is the schedule itself; a number is the peak of a ramp and a cosine."""
        self.lr_schedule = FloatSchedule(self.learning_rate) if callable(self.learning_rate) else self._cosine

    def _cosine(self, remaining: float) -> float:
        assert not callable(self.learning_rate)
        return cosine_rate(self.learning_rate, self.settings.ramp, 1 - remaining, self._restart)

    def _run(self, hooks: BaseCallback, wants_locals: bool, limit: float | None, every: int | None, bar: Any) -> None:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        trainer, reporter = self._prepare()
        started = time.monotonic() - self.seconds

        def on_step(step: Transition) -> bool:
            count_steps(reporter.size)
            self.num_timesteps += reporter.size * ranks
            reporter.add(step)
            if wants_locals:
                hooks.update_locals(reporter.step_locals())
            return hooks.on_step()

        while True:
            self.seconds = agree(time.monotonic() - started, self.device)
            spent = (self.num_timesteps, self._total_timesteps) if limit is None else (self.seconds, limit)
            progress = _share(*spent)
            self._current_progress_remaining = 1 - progress
            bar.update(progress - bar.n)
            if progress == 1:
                self.completed = self.num_timesteps, self.seconds
                return
            hooks.on_rollout_start()
            if trainer.settings is not self.settings:  # a callback changed one
                trainer, reporter = self._prepare()
            rate = float(self.lr_schedule(1 - progress))
            reporter.start()
            # Each update has its own stream, so a resumed run needs no generator state and ranks never share a problem.
            rng = stream(self.seed or 0, "training", rank, self._n_updates, device=self.device)
            figures = trainer.update(rng, progress, on_step, rate)
            if figures is None:
                return
            self._record(figures, reporter.infos())
            if every and self._n_updates % every == 0:
                self.dump_logs()
            hooks.on_rollout_end()

    def _prepare(self) -> tuple[Trainer, Reporter]:
        task = task_of(self.env)
        self.card["horizon"] = task.layout.horizon
        trainer = make_trainer(task, self.policy.network, self.policy.optimizer, self.settings)
        trainer.compile_now()
        return trainer, Reporter(task, self.settings.batch_size, self.device)

    def _record(self, figures: dict[str, torch.Tensor], infos: list[dict[str, Any]]) -> None:
        self._n_updates += 1
        self._episode_num += len(infos)
        self._update_info_buffer(infos, np.full(len(infos), True))
        for name, value in figures.items():
            self.logger.record_mean(name, value.item())
        for name in infos[0].keys() & {"utility", "net_utility"}:
            self.logger.record_mean(f"rollout/{name}", safe_mean([info[name] for info in infos]))


def _share(part: float, whole: float) -> float:
    return part / whole if part < whole else 1.0
