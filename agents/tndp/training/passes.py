"""The network's passes in training: in a rollout, and then over its minibatches."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.tndp.encoders.base import Inputs, RunningEncoding, join_steps
from bed_agents.tndp.heads.base import Labels
from bed_agents.tndp.network import TOKENS_IN_CACHE, Network, Outputs
from bed_agents.tndp.settings import Settings
from bed_agents.tndp.training.memory import KEPT_BYTES, token_bytes
from bed_agents.tndp.training.records import Credit, Rollout
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.support.seeding import uniform

_FEWEST_EPISODES = 16  # in a minibatch, unless episodes share their history


class Minibatch(NamedTuple):
    """The states of one step of the optimiser, in chunks that fit the cache."""

    chunks: Iterator[tuple[Outputs, Labels, Credit]]
    n_states: int


class Passes:
    """Runs the network on the states of a rollout, first to act and then to learn.

    Attributes:
        kept_bytes: how much of the rollout's graphs may be kept, which saves learning a second pass.
        chunk_tokens: how many tokens go through the network at once in learning.
    """

    def __init__(self, task: Task, network: Network, settings: Settings, horizon: int, may_keep_graphs: bool) -> None:
        self.task, self.network, self.settings = task, network, settings
        self.capacity = task.layout.n_initial + horizon
        device = next(network.parameters()).device
        self.is_compiled = settings.compile and has_compiler(device)
        if settings.compile and not self.is_compiled:
            warnings.warn("No compiler was found, so training runs as with compile=False.", stacklevel=2)
        self._learning_pass: Callable[[Inputs], Outputs] = network
        self._acting_pass: Callable[[Inputs], Outputs] = network
        if self.is_compiled:
            self._learning_pass = torch.compile(network, dynamic=False)
            self._acting_pass = _compiled_for_acting(network, device)
        elif may_keep_graphs and settings.n_epochs == settings.n_minibatches == 1:
            self._acting_pass = network if network.encoder.shares_history else self._pass_and_keep
        self.kept_bytes = KEPT_BYTES
        self.chunk_tokens = TOKENS_IN_CACHE if device.type == "cpu" else 10 * TOKENS_IN_CACHE
        self._kept: list[Outputs] = []
        self._running: RunningEncoding | None = None
        if device.type == "cpu":
            self._check_fits()

    def first(self, state: State) -> tuple[Inputs, Outputs]:
        """The pass over the first states of a new rollout."""
        self._kept, self._running = [], None
        inputs, outputs = self.next(state)
        if not (self.settings.compile or self.task.layout.delay):  # whose last step brings several results
            self._running = self.network.encoder.running(inputs)
        return inputs, outputs

    def next(self, state: State) -> tuple[Inputs, Outputs]:
        """The pass over the states that follow the last ones."""
        if self._running is not None:
            inputs, encoding = self._running(state)
            return inputs, self.network.heads(encoding, inputs)
        inputs = self._read(state)
        return inputs, self._acting_pass(inputs)

    def last_inputs(self, state: State, inputs: Inputs) -> Inputs:
        """The last step's inputs with the whole history, which a running encoding has left out."""
        return inputs if self._running is None else self._read(state)

    def minibatches(self, rollout: Rollout, rng: torch.Generator) -> Iterator[Minibatch]:
        """The rollout in at most `n_minibatches` parts.

        It is split by episodes. Where too few would be left in each part, it is split by steps too.
        """
        size, wanted = self.settings.batch_size, self.settings.n_minibatches
        if self.network.encoder.shares_history:
            n_groups, stride = min(wanted, size), 1
        else:
            n_groups = min(wanted, max(size // _FEWEST_EPISODES, 1))
            stride = min(wanted // n_groups, len(rollout.inputs))
        groups = uniform(rng, size).argsort().tensor_split(n_groups) if n_groups > 1 else [slice(None)]
        for episodes in groups:
            for start in range(stride):
                steps = slice(start, None, stride)
                part = Rollout(rollout.inputs[steps], rollout.labels[episodes, steps], rollout.credit[episodes, steps])
                part = self._thinned(part, rng)
                yield Minibatch(self._chunks(part, episodes), part.credit.is_live.numel())

    def _thinned(self, part: Rollout, rng: torch.Generator) -> Rollout:
        """`n_states` of the steps: the last, which holds the whole history, and others at random."""
        n_states, last = self.settings.n_states, len(part.inputs) - 1
        if n_states is None or n_states > last or self._kept:
            return part
        steps = [*sorted(uniform(rng, last).argsort()[: n_states - 1].tolist()), last]
        return Rollout([part.inputs[step] for step in steps], part.labels[:, steps], part.credit[:, steps])

    def _chunks(self, part: Rollout, episodes: Tensor | slice) -> Iterator[tuple[Outputs, Labels, Credit]]:
        """Any kept outputs, and then new passes over as many steps as fit the cache."""
        kept, self._kept = self._kept, []
        for step, outputs in enumerate(kept):
            yield outputs, part.labels[:, step], part.credit[:, step]
        last, shares_history = part.inputs[-1], self.network.encoder.shares_history
        tokens_per_step = len(part.credit) * (last.queries.shape[1] + last.mask.shape[1] + 1)
        n_steps = len(part.inputs) if shares_history else max(self.chunk_tokens // tokens_per_step, 1)
        for start in range(len(kept), len(part.inputs), n_steps):
            steps = slice(start, start + n_steps)
            outputs = self._learning_pass(join_steps(part.inputs[steps], episodes, shares_history))
            yield outputs, part.labels[:, steps].map(_flat), part.credit[:, steps].map(_flat)

    def _read(self, state: State) -> Inputs:
        inputs = self.network.prediction_head.training_inputs(self.network.encoder, self.task, state)
        return self.network.encoder.pad_history(inputs, self.capacity) if self.settings.compile else inputs

    def _pass_and_keep(self, inputs: Inputs) -> Outputs:
        """A rollout's pass, which keeps its graph for as long as the graphs fit `kept_bytes`."""
        n_slots = inputs.mask.shape[1]
        n_tokens = (len(self._kept) + 1) * len(inputs) * (n_slots + inputs.queries.shape[1])
        if n_tokens * token_bytes(self.settings, n_slots) > self.kept_bytes:
            return self.network(inputs)
        with torch.enable_grad():
            self._kept.append(self.network(inputs))
        return self._kept[-1]

    def _check_fits(self) -> None:
        """Refuse, before any rollout, attention that would not fit a CPU's memory."""
        encoder, n_rows = self.network.encoder, self.task.layout.n_candidates
        if encoder.attention is not None:
            n_queries = min(self.settings.pool or n_rows, n_rows) if encoder.has_query_tokens else 0
            encoder.attention.check_fits(self.settings.batch_size, self.capacity, self.capacity + n_queries)


def has_compiler(device: torch.device) -> bool:
    """Whether `torch.compile` can build for a device: Triton needs a C compiler, and the CPU's backend a C++ one."""
    if device.type == "cuda":
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return find_spec("triton") is not None and any(map(shutil.which, names))
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def _compiled_for_acting(network: Network, device: torch.device) -> Callable[[Inputs], Outputs]:
    """The compiled network, as a CUDA graph on a GPU. Its outputs are copied, since a replay overwrites them."""
    compiled = torch.compile(network, dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None)
    return lambda inputs: compiled(inputs)[torch.arange(len(inputs.mask), device=device)]


def _flat(values: Tensor) -> Tensor:
    return values.flatten(0, 1)
