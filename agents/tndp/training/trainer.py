"""One update of a TNDP: collect a batch, pass over all its states, and step the optimiser."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from bed_agents.tndp.model.inputs import Inputs
from bed_agents.tndp.model.network import TOKENS, Network
from bed_agents.tndp.training.losses import losses
from bed_agents.tndp.training.rollout import Collector, Labels, Rollout
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError


def make_optimizer(network: Network) -> torch.optim.Optimizer:
    """AdamW; without weight decay it is the paper's Adam."""
    settings = network.featuriser.settings
    return torch.optim.AdamW(
        network.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )


class Trainer:
    """REINFORCE and PPO over one collector. Under `torch.distributed`, gradients are averaged over the ranks."""

    def __init__(self, task: Task, network: Network, optimizer: torch.optim.Optimizer) -> None:
        self.network, self.optimizer, self.settings = network, optimizer, network.featuriser.settings
        self.shared = DistributedDataParallel(network) if dist.is_initialized() else None
        self.forward: Any = network if self.shared is None else self.shared
        acting: Any = network
        if self.settings.compile:
            on_gpu = network.trust.is_cuda
            if not on_gpu and shutil.which(os.environ.get("CXX", "g++")) is None:
                raise BedError("compile=True needs a C++ compiler, and none was found. Set compile=False.")
            acting = torch.compile(network, dynamic=False, mode="reduce-overhead" if on_gpu else None)
            self.forward = torch.compile(self.forward, dynamic=False)
        self.collector = Collector(task, network.featuriser, acting)

    def update(self, rng: torch.Generator, progress: float, on_step: Callable[[], bool]) -> dict[str, Tensor] | None:
        """Train on one new batch at `progress` from 0 to 1. Returns figures for the log, or None if stopped."""
        settings = self.settings
        if progress < settings.warmup:
            rollout = self.collector.random_histories(rng) if on_step() else None
        else:
            rollout = self.collector.episodes(rng, progress < settings.myopic, on_step)
        if rollout is None:
            return None
        rise = min(0.1 + 0.9 * progress / settings.ramp, 1.0) if settings.ramp else 1.0
        rate = settings.learning_rate * rise * (1 + math.cos(math.pi * progress)) / 2
        self.optimizer.param_groups[0]["lr"] = rate
        reuse = settings.algo == "ppo" and len(rollout.inputs) > 1
        size = math.ceil(settings.batch_size / (settings.n_minibatches if reuse else 1))
        for _ in range(settings.n_epochs if reuse else 1):
            for start in range(0, settings.batch_size, size):
                figures = self._descend(rollout, slice(start, start + size), progress)
        figures["learning_rate"] = torch.tensor(rate, device="cpu")
        logged = {f"train/{name}": value for name, value in figures.items()}
        return logged | {f"rollout/{name}": value for name, value in rollout.figures.items()}

    def _descend(self, rollout: Rollout, problems: slice, progress: float) -> dict[str, Tensor]:
        """One optimiser step. A pass takes as many time steps as fit the cache, so memory is flat in the horizon."""
        inputs, labels = [each[problems] for each in rollout.inputs], [each[problems] for each in rollout.labels]
        last = inputs[-1]
        tokens = len(last) * (last.queries.shape[1] + last.mask.shape[1])
        group = max(TOKENS * (1 if last.mask.is_cpu else 200) // tokens, 1)
        totals: dict[str, Any] = defaultdict(float)
        self.optimizer.zero_grad()
        for start in range(0, len(inputs), group):
            part = inputs[start : start + group]
            batch = Inputs.cat([each.padded(part[-1].mask.shape[1]) for each in part])
            with self.shared.no_sync() if self.shared and start + group < len(inputs) else nullcontext():
                parts = losses(self.forward(batch), Labels.cat(labels[start : start + group]), self.settings, progress)
                means = {name: value / (len(last) * len(inputs)) for name, value in parts.items()}
                means["loss"].backward()
            for name, value in means.items():
                totals[name] += value.detach()
        limit = self.settings.max_grad_norm
        totals["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit or math.inf, foreach=True)
        if not (totals["grad_norm"] + totals["loss"]).isfinite():  # the update's one wait for the host
            raise BedError(
                "The loss is not finite, so this update was not applied. "
                "Lower learning_rate, or check the task for outcomes that are huge or NaN."
            )
        self.optimizer.step()
        return totals
