"""Pending designs for an agent that knows only results: it is shown a fantasy of theirs, as by the kriging believer."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_agents.core.external import ExternalAgent
from bed_agents.core.needs import IMAGINES, MODEL
from bed_agents.planning.acquisition import Acquisition, ModelAcquisition
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.seeding import stream

_GOLDEN_RATIO = 0.618034  # its multiples spread evenly over [0, 1)


class _Fantasy(NamedTuple):
    """The quantile of the oldest pending result, and how much each later one's moves on."""

    first: float
    step: float


_TYPICAL = _Fantasy(0.5, _GOLDEN_RATIO)
_OTHERS = _Fantasy(0.25, 0.0), _Fantasy(0.75, 0.0), _Fantasy(0.125, _GOLDEN_RATIO)


class Believer(Agent):
    """An `agent` that takes each pending design to have given a typical result (Ginsbourger et al., 2010).

    So it doesn't ask again for what is already being measured. It stops only if it would under several fantasies.
    """

    reads_pending = True

    def __init__(self, task: Brief, agent: Agent) -> None:
        self.task, self.agent, self.predictor = task, agent, agent.predictor
        self.acquisition = Acquisition.of(task)
        self.stop_coordinate, self.rng = agent.stop_coordinate, agent.rng

    def reseed(self, rng: torch.Generator) -> None:
        """Replace the agent's random stream."""
        self.rng = rng
        self.agent.reseed(rng)

    def adopt(self, task: Brief) -> Self:
        """Prepare the agent to run on `task`."""
        self.agent = self.agent.adopt(task)
        return self

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The agent's rows `(B,)` or points `(B, D)`, with every pending result filled in."""
        actions = self.task.layout.actions
        action = self.agent.act(self._believed(state, _TYPICAL), deterministic)
        for fantasy in _OTHERS if actions.can_stop else ():
            doubts = actions.split_stop(action, state)[1] & (state.n_pending() > 0)
            if not doubts.any() or isinstance(self.agent, ExternalAgent):  # whose memory takes one call a step
                break
            other = self.agent.act(self._believed(state, fantasy), deterministic)
            action = other.where(doubts.view(-1, *[1] * (action.dim() - 1)), action)
        return action

    @torch.no_grad()
    def _believed(self, state: State, fantasy: _Fantasy) -> State:
        """The state in which every pending design has a fantasized result, if the task can imagine or simulate one."""
        counts = state.n_pending()
        if not counts.any() or not (IMAGINES.is_met(self.task) or MODEL.is_met(self.task)):
            return state.with_pending_slots(0)
        state = state.with_pending_packed()
        results = state.blank_results(state.pending_mask.shape[1])
        for count in counts[counts > 0].unique().tolist():
            group = state[counts == count].with_pending_slots(count)
            results[counts == count, -count:] = self._results(group, fantasy).to(results)
        believed = state.with_pending_results(results)
        return believed.packed(int(believed.history_mask.sum(1).max()))

    def _results(self, state: State, fantasy: _Fantasy) -> Tensor:
        """Results `(B, Q, ...)` for Q pending designs. A model with no likelihood runs on the agent's own draws."""
        if IMAGINES.is_met(self.task):
            levels = [(fantasy.first + fantasy.step * place) % 1 for place in range(state.pending_mask.shape[1])]
            return self.acquisition.believed_results(state, levels)
        assert isinstance(self.acquisition, ModelAcquisition)
        truths = self.acquisition.draws(state, self.predictor).thinned(1, fantasy.first)[:, 0]
        return self.acquisition.task.model.sample(truths, state.pending_x, stream(0, "believed results"))
