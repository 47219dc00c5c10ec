"""The network's passes during a rollout, each on the K copies of every state that have tried a design."""

from collections.abc import Callable
from dataclasses import replace

import torch

from bed_agents.tndp.model.network import Network, Outputs
from bed_agents.tndp.tokens.base import Inputs, Tokens, every_row, has_targets
from bed_agents.tndp.tokens.summed import SummedReader
from bed_envs.core.state import State
from bed_envs.core.task import Task


class Reading:
    """Reads every state afresh, through `forward`."""

    def __init__(self, task: Task, network: Network, forward: Callable[..., Outputs]) -> None:
        self.task, self.reader, self.forward = task, network.reader, forward

    def start(self, state: State) -> tuple[Inputs, Outputs]:
        """The pass over an episode's first states."""
        return self.look(state)

    def look(self, state: State) -> tuple[Inputs, Outputs]:
        """The pass over the states that follow the last ones, whose first copies go on."""
        settings, layout, utility = self.reader.settings, self.task.layout, self.task.utility
        of_outcomes = settings.head == "outcomes"
        targets = utility.targets(state) if of_outcomes and has_targets(self.task) else state.candidates[:, :0]
        inputs = self.reader.read(state, targets, whole=of_outcomes and utility.needs_belief)
        if settings.compile and settings.head != "none":
            inputs = inputs.padded(layout.n_initial + min(layout.horizon, settings.horizon or layout.horizon))
        return inputs, self.forward(inputs)

    def finish(self, state: State, inputs: Inputs) -> Inputs:
        """The last step's inputs, as `Inputs.along` needs them."""
        return inputs


class Following(Reading):
    """The same outputs for static tokens, faster: the pool is embedded once, and a result costs one addition."""

    reader: SummedReader

    def start(self, state: State) -> tuple[Inputs, Outputs]:
        """Embed the pool, and sum any results that are known from the start."""
        inputs = self.reader.read(state, state.candidates[:, :0])
        self._tokens = self.reader(inputs)
        self._total = inputs.mask[:, None].float() @ self._tokens.results
        return inputs, self.forward(inputs)

    def look(self, state: State) -> tuple[Inputs, Outputs]:
        """Embed each copy's newest result. The inputs that it returns have no history until `finish`."""
        reader, size = self.reader, len(self._total)
        newest = {name: vars(state)[name][:, -1:] for name in ("history_x", "history_y", "history_mask", "exact_y")}
        inputs = reader.read(replace(state, **newest, candidates=state.candidates[:, :0]), state.candidates[:, :0])
        added = (reader.embed_results(inputs) * inputs.mask[..., None]).unflatten(0, (size, -1))[:, :, 0]
        totals, self._total = self._total + added, self._total + added[:, :1]
        own_total = torch.eye(added.shape[1], device=added.device).repeat(size, 1)
        inputs = replace(inputs, clock=reader.clock(state), rows=every_row(state))
        tokens = Tokens(self._tokens.first, totals, self._tokens.queries)
        return replace(inputs, mask=state.history_mask), self.forward(replace(inputs, mask=own_total), tokens)

    def finish(self, state: State, inputs: Inputs) -> Inputs:
        """The whole history, which all steps share."""
        return self.reader.read(state, state.candidates[:, :0])
