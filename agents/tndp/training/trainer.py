"""One update of a TNDP: collect a batch, pass over all its states, and step the optimiser."""

import math
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from bed_agents.tndp.model.inputs import Inputs
from bed_agents.tndp.model.network import TOKENS, Network, Outputs
from bed_agents.tndp.training.losses import losses
from bed_agents.tndp.training.memory import KEPT_BYTES, fitting_tokens, token_bytes
from bed_agents.tndp.training.planning import PlanningCollector
from bed_agents.tndp.training.rollout import Collector, Labels, Rollout
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream


def make_optimizer(
    network: Network,
    parameters: Iterable[Tensor] | None = None,
    kind: Callable[..., torch.optim.Optimizer] | None = None,
    keywords: Mapping[str, Any] | None = None,
) -> torch.optim.Optimizer:
    """An optimiser of `parameters`, by default the network's. AdamW without weight decay is the paper's Adam."""
    settings = network.featuriser.settings
    own = {} if kind else {"weight_decay": settings.weight_decay, "fused": True}
    options = {"lr": settings.learning_rate, **own, **(keywords or {})}
    return (kind or torch.optim.AdamW)(parameters or network.parameters(), **options)


def cosine_rate(peak: float, ramp: float, progress: float, start: float = 0.0) -> float:
    """A rate that rises until `progress` is `ramp`, times a cosine that falls from 1 at `start` to 0 at 1."""
    rise = min(0.1 + 0.9 * progress / ramp, 1.0) if ramp else 1.0
    along = max(progress - start, 0.0) / (1 - start) if start < 1 else 0.0
    return peak * rise * (1 + math.cos(math.pi * along)) / 2


def has_compiler(device: torch.device) -> bool:
    """Whether `torch.compile` can build for a device: Triton needs a C compiler, and the CPU's backend a C++ one."""
    if device.type == "cuda":
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return find_spec("triton") is not None and any(map(shutil.which, names))
    return shutil.which(os.environ.get("CXX", "g++")) is not None


class Trainer:
    """REINFORCE and PPO over one collector. Under `torch.distributed`, gradients are averaged over the ranks."""

    def __init__(self, task: Task, network: Network, optimizer: torch.optim.Optimizer) -> None:
        self.network, self.optimizer, self.settings = network, optimizer, network.featuriser.settings
        self.shared = DistributedDataParallel(network) if dist.is_initialized() else None
        self.forward: Any = network if self.shared is None else self.shared
        acting: Any = network
        self.device, self._tokens = next(network.parameters()).device, 0
        self.compiled = self.settings.compile and has_compiler(self.device)
        if self.settings.compile and not self.compiled:
            warnings.warn("No compiler was found, so training runs as with compile=False.", stacklevel=2)
        if self.compiled:
            mode = "reduce-overhead" if self.device.type == "cuda" else None
            acting = torch.compile(network, dynamic=False, mode=mode)
            self.forward = torch.compile(self.forward, dynamic=False)
        self._kept: list[tuple[Inputs, Outputs]] = []
        if self.settings.algo == "reinforce" and self.shared is None and not self.compiled:
            acting = self._act_and_keep
        self.collector = (PlanningCollector if self.settings.outlook else Collector)(task, network.featuriser, acting)
        if self.device.type == "cpu" and hasattr(network, "encoder"):  # refuse before any rollout
            history, rows = task.layout.n_initial + self.collector.horizon, task.layout.n_candidates
            length = history + min(self.settings.pool or rows, rows)
            network.encoder.check_fits(self.settings.batch_size, history, length)

    def compile_now(self) -> None:
        """Run each kind of pass once and learn nothing, so that compiling is over before a budget's clock starts."""
        if self.compiled:
            rng, size = stream(0, "compiling", device=self.device), self.settings.batch_size
            warm_up = self.collector.random_histories(rng) if self.settings.warmup else None
            for rollout in filter(None, (warm_up, self.collector.episodes(rng, False, lambda: True))):
                reuse = self.settings.algo == "ppo" and len(rollout.inputs) > 1
                self._gradient(rollout, slice(math.ceil(size / (self.settings.n_minibatches if reuse else 1))), 1.0)

    def update(
        self, rng: torch.Generator, progress: float, on_step: Callable[[], bool], rate: float | None = None
    ) -> dict[str, Tensor] | None:
        """Train on one new batch at `progress` from 0 to 1. Returns figures for the log, or None if stopped."""
        settings, self.collector.progress, self._kept = self.settings, progress, []
        if progress < settings.warmup:
            rollout = self.collector.random_histories(rng) if on_step() else None
        else:
            rollout = self.collector.episodes(rng, progress < settings.myopic, on_step)
        if rollout is None:
            return None
        rate = cosine_rate(settings.learning_rate, settings.ramp, progress) if rate is None else rate
        update_learning_rate(self.optimizer, rate)
        reuse = settings.algo == "ppo" and len(rollout.inputs) > 1
        size = math.ceil(settings.batch_size / (settings.n_minibatches if reuse else 1))
        for _ in range(settings.n_epochs if reuse else 1):
            for start in range(0, settings.batch_size, size):
                figures = self._gradient(rollout, slice(start, start + size), progress)
                self.optimizer.step()
        figures["learning_rate"] = torch.tensor(rate, dtype=torch.float64, device="cpu")
        logged = {f"train/{name}": value for name, value in figures.items()}
        return logged | {f"rollout/{name}": value for name, value in rollout.figures.items()}

    def _act_and_keep(self, inputs: Inputs) -> Outputs:
        """A rollout's pass. While they fit, it keeps its graph, which saves the gradient a second pass."""
        memory = inputs.mask.shape[1]
        tokens = (len(self._kept) + 1) * len(inputs) * (memory + inputs.queries.shape[1])
        if self.network.dense or tokens * token_bytes(self.settings, memory) > KEPT_BYTES:
            return self.network(inputs)
        with torch.enable_grad():
            self._kept.append((inputs, self.network(inputs)))
        return self._kept[-1][1]

    def _passes(self, rollout: Rollout, problems: slice) -> Iterator[tuple[Outputs, Labels]]:
        """The outputs for a rollout's states, with their labels. A new pass takes as many steps as fit the cache."""
        kept, self._kept = {id(inputs): outputs for inputs, outputs in self._kept}, []
        steps = []
        for inputs, labels in zip(rollout.inputs, rollout.labels, strict=True):
            if id(inputs) in kept:
                yield kept.pop(id(inputs)), labels
            else:
                steps.append((inputs[problems], labels[problems]))
        last = rollout.inputs[-1][problems]
        if self.device.type == "cuda" and not self._tokens:  # measured once, so that compiled shapes stay the same
            self._tokens = fitting_tokens(self.settings, last.mask.shape[1], self.device)
        group = max((self._tokens or TOKENS) // (len(last) * (last.queries.shape[1] + last.mask.shape[1])), 1)
        for start in range(0, len(steps), group):
            some_inputs, some_labels = zip(*steps[start : start + group], strict=True)
            batch = Inputs.cat([each.padded(some_inputs[-1].mask.shape[1]) for each in some_inputs])
            with self.shared.no_sync() if self.shared and start + group < len(steps) else nullcontext():
                yield self.forward(batch), Labels.cat(some_labels)

    def _gradient(self, rollout: Rollout, problems: slice, progress: float) -> dict[str, Tensor]:
        """Leave the clipped gradient of the mean loss in the network, and return the losses."""
        states = len(rollout.inputs) * len(rollout.inputs[-1][problems])
        totals: dict[str, Any] = defaultdict(float)
        self.optimizer.zero_grad()
        for outputs, labels in self._passes(rollout, problems):
            parts = losses(outputs, labels, self.settings, progress)
            (parts["loss"] / states).backward()
            for name, value in parts.items():
                totals[name] += value.detach() / states
        limit = self.settings.max_grad_norm
        totals["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit or math.inf, foreach=True)
        if not (totals["grad_norm"] + totals["loss"]).isfinite():  # the update's one wait for the host
            raise BedError(
                "The loss is not finite, so this update was not applied. "
                "Lower learning_rate, or check the task for outcomes that are huge or NaN."
            )
        return totals
