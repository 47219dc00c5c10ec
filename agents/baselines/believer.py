"""Pending designs for an agent that knows only results: it is shown a fantasy of theirs, as by the kriging believer."""

from typing import Self

import torch
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_agents.core.needs import IMAGINES
from bed_agents.planning.acquisition import Acquisition, ModelAcquisition
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.seeding import stream


class Believer(Agent):
    """An `agent` that takes each pending design to have given a typical result (Ginsbourger et al., 2010).

    So it doesn't ask again for what is already being measured.
    """

    reads_pending = True

    def __init__(self, task: Brief, agent: Agent) -> None:
        self.task, self.agent, self.predictor = task, agent, agent.predictor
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
        return self.agent.act(with_believed_results(self.task, state, self.predictor), deterministic)


@torch.no_grad()
def with_believed_results(task: Brief, state: State, predictor: Predictor | None = None) -> State:
    """The state in which every pending design has a fantasized result.

    A model with no likelihood needs a `predictor` that gives draws. Any other task that can't imagine a result is left.
    """
    acquisition = Acquisition.of(task)
    can_simulate = isinstance(acquisition, ModelAcquisition)
    if not state.n_pending().any() or not (IMAGINES.is_met(task) or can_simulate):
        return state.with_pending_slots(0)
    state, counts = state.with_pending_packed(), state.n_pending()
    results = state.blank_results(state.pending_mask.shape[1])
    for count in counts[counts > 0].unique().tolist():
        group = state[counts == count].with_pending_slots(count)
        if IMAGINES.is_met(task):
            believed = acquisition.typical_pending_results(group)
        else:
            assert isinstance(acquisition, ModelAcquisition)
            truths = acquisition.draws(group, predictor).thinned(1)[:, 0]
            believed = acquisition.task.model.sample(truths, group.pending_x, stream(0, "believed results"))
        results[counts == count, -count:] = believed.to(results)
    believed_state = state.with_pending_results(results)
    return believed_state.packed(int(believed_state.history_mask.sum(1).max()))
