"""One update of a TNDP: collect a batch, pass over all its states, and step the optimiser."""

import math
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor

from bed_agents.tndp.model.network import TOKENS, Network, Outputs
from bed_agents.tndp.tokens.base import Inputs
from bed_agents.tndp.training.collector import Collector, Rollout, Transition
from bed_agents.tndp.training.labels import Labels
from bed_agents.tndp.training.losses import losses
from bed_agents.tndp.training.memory import KEPT_BYTES, token_bytes
from bed_agents.tndp.training.optimizers import cosine_rate
from bed_agents.tndp.training.ranks import average
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream, uniform

_FEWEST_EPISODES = 16


def has_compiler(device: torch.device) -> bool:
    """Whether `torch.compile` can build for a device: Triton needs a C compiler, and the CPU's backend a C++ one."""
    if device.type == "cuda":
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return find_spec("triton") is not None and any(map(shutil.which, names))
    return shutil.which(os.environ.get("CXX", "g++")) is not None


class Trainer:
    """REINFORCE and PPO over one collector. Under `torch.distributed`, gradients are averaged over the ranks."""

    def __init__(self, task: Task, network: Network, optimizer: torch.optim.Optimizer) -> None:
        self.network, self.optimizer, self.settings = network, optimizer, network.settings
        settings, self.device = network.settings, next(network.parameters()).device
        self.forward: Any = network
        acting: Any = network
        self.compiled = settings.compile and has_compiler(self.device)
        if settings.compile and not self.compiled:
            warnings.warn("No compiler was found, so training runs as with compile=False.", stacklevel=2)
        if self.compiled:
            graphed = torch.compile(
                network, dynamic=False, mode="reduce-overhead" if self.device.type == "cuda" else None
            )
            self.forward, acting = torch.compile(network, dynamic=False), lambda inputs: _copied(graphed(inputs))
        self._kept: list[Outputs] = []
        self.kept_bytes, self.tokens = KEPT_BYTES, TOKENS if self.device.type == "cpu" else 10 * TOKENS
        one_pass = settings.n_epochs == settings.n_minibatches == settings.tries == 1
        if one_pass and not (self.compiled or settings.teacher or network.reader.is_static):
            acting = self._act_and_keep
        self.collector = Collector(task, network, acting)
        if self.device.type == "cpu" and network.encoder is not None:  # refuse before any rollout
            history, rows = task.layout.n_initial + self.collector.horizon, task.layout.n_candidates
            length = history + min(settings.pool or rows, rows) * (settings.tokens == "paper")
            network.encoder.check_fits(settings.batch_size, history, length)

    def compile_now(self) -> None:
        """Run each kind of pass once and learn nothing, so that compiling is over before a budget's clock starts."""
        if self.compiled:
            rng = stream(0, "compiling", device=self.device)
            for progress in (0.0, 1.0):
                rollout = self.collector.episodes(rng, progress, lambda _: True)
                assert rollout is not None
                self._gradient(*next(self._minibatches(rollout, rng)), progress)

    def update(
        self, rng: torch.Generator, progress: float, on_step: Callable[[Transition], bool], rate: float | None = None
    ) -> dict[str, Tensor] | None:
        """Train on one new batch at `progress` from 0 to 1. Returns figures for the log, or None if stopped."""
        settings, self._kept = self.settings, []
        rollout = self.collector.episodes(rng, progress, on_step)
        if rollout is None:
            return None
        rate = cosine_rate(settings.learning_rate, settings.ramp, progress) if rate is None else rate
        update_learning_rate(self.optimizer, rate)
        for _ in range(settings.n_epochs):
            for passes, states in self._minibatches(rollout, rng):
                figures = self._gradient(passes, states, progress)
                self.optimizer.step()
        figures["learning_rate"] = torch.tensor(rate, dtype=torch.float64, device="cpu")
        return {f"train/{name}": value for name, value in figures.items()}

    def _act_and_keep(self, inputs: Inputs) -> Outputs:
        """A rollout's pass. While they fit, it keeps its graph, which saves the gradient a second pass."""
        memory = inputs.mask.shape[1]
        tokens = (len(self._kept) + 1) * len(inputs) * (memory + inputs.queries.shape[1])
        if tokens * token_bytes(self.settings, memory) > self.kept_bytes:
            return self.network(inputs)
        with torch.enable_grad():
            self._kept.append(self.network(inputs))
        return self._kept[-1]

    def _minibatches(self, rollout: Rollout, rng: torch.Generator) -> Iterator[tuple[Iterator[Any], int]]:
        """The passes of each step of the optimiser, and their number of states.

        Episodes are split first. Where too few would be left in each part, their steps are dealt out too.
        """
        size, count = self.settings.batch_size, self.settings.n_minibatches
        parts = min(count, size if self.network.reader.is_static else max(size // _FEWEST_EPISODES, 1))
        hands = min(count // parts, len(rollout.inputs)) if not self.network.reader.is_static else 1
        for episodes in uniform(rng, size).argsort().tensor_split(parts) if parts > 1 else [slice(None)]:
            for hand in range(hands):
                labels = rollout.labels[episodes, hand::hands]
                yield self._passes(rollout.inputs[hand::hands], episodes, labels), labels.live.numel()

    def _passes(self, steps: list[Inputs], episodes: Any, labels: Labels) -> Iterator[tuple[Outputs, Labels]]:
        """The outputs for some episodes' states, with their labels. A new pass takes as many steps as fit the cache."""
        kept, self._kept = self._kept, []
        for step, outputs in enumerate(kept):
            yield outputs, labels[:, step]
        last, shared = steps[-1], self.network.reader.is_static
        tokens_each = len(labels) * (last.anchor.shape[1] + last.mask.shape[1] + 1)
        group = len(steps) if shared else max(self.tokens // tokens_each, 1)
        for start in range(len(kept), len(steps), group):
            inputs = Inputs.along(steps[start : start + group], episodes, shared)
            yield self.forward(inputs), labels[:, start : start + group].map(lambda part: part.flatten(0, 1))

    def _gradient(self, passes: Iterator[tuple[Outputs, Labels]], states: int, progress: float) -> dict[str, Tensor]:
        """Leave the clipped gradient of the mean loss in the network, and return the losses."""
        totals: dict[str, Any] = defaultdict(float)
        self.optimizer.zero_grad()
        for outputs, labels in passes:
            parts = losses(self.network, outputs, labels, progress)
            (parts["loss"] / states).backward()
            for name, value in parts.items():
                totals[name] += value.detach() / states
        average([parameter.grad for parameter in self.network.parameters() if parameter.grad is not None])
        limit = self.settings.max_grad_norm or math.inf
        totals["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit, foreach=True)
        if not (totals["grad_norm"] + totals["loss"]).isfinite():  # the update's one wait for the host
            raise BedError(
                "The loss is not finite, so this update was not applied. "
                "Lower learning_rate, or check the task for outcomes that are huge or NaN."
            )
        return totals


def _copied(outputs: Outputs) -> Outputs:
    """Outputs that outlive a CUDA graph's next replay, which overwrites its own."""
    return outputs[torch.arange(len(outputs.value), device=outputs.value.device)]
