"""The base classes of agents: `act` on a batched state, and Stable-Baselines3's `predict` on observations."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.adapters.observations import is_batched, to_state
from bed_envs.core.protocols import Predictor
from bed_envs.core.state import State
from bed_envs.core.task import Brief
from bed_envs.support.devices import resolve_device
from bed_envs.support.dtypes import hold_dtype, in_users_dtype
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import stream
from bed_envs.utilities.ranking import BestPoint


class Unsupported(BedError):
    """An agent can't run on a task. The message says why."""


class Agent(ABC):
    """A design policy. In a comparison it decides with its `predictor`, or with the task's if that is None."""

    predictor: Predictor | None = None
    reads_pending = False  # it allows for pending designs by itself; otherwise it is shown a fantasy of their results
    stop_coordinate = False  # the env's actions end in one, which `predict` adds for an agent that never stops

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        hold_dtype(cls, users=in_users_dtype)

    @cached_property
    def rng(self) -> torch.Generator:
        """The agent's own random stream, on the CPU."""
        return stream(0, "agent")

    def reseed(self, rng: torch.Generator) -> None:
        """Replace the agent's random stream."""
        self.rng = rng

    def adopt(self, task: Brief) -> Self:
        """Prepare to run on `task`, or raise `Unsupported`. An agent that was built for its task has nothing to do."""
        return self

    def place(self, device: torch.device | str) -> None:
        """Move the agent's network, if it has one. Other agents compute wherever the state is."""
        network = getattr(self.predictor, "network", None)
        if network is not None:
            network.to(resolve_device(device))

    @abstractmethod
    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The next rows `(B,)` or points `(B, D)`, on the state's device. `layout.actions.or_stop` adds stop."""

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """The action for one observation, or the actions for a batch. The pool may have any size."""
        with torch.no_grad():
            observed = to_state(observation, action_masks=action_masks)
            action = self.act(observed, deterministic)
        if self.stop_coordinate and action.shape[1] == observed.design_dim:
            action = pad(action, (0, 1), value=-1.0)
        actions = action.numpy() if is_batched(observation) else action.numpy().squeeze(0)
        return actions, state


class PoolAgent(Agent):
    """A policy that gives each candidate a score, and takes the best row that is still available."""

    @abstractmethod
    def score(self, state: State) -> Tensor:
        """A finite score for each candidate, `(B, N)`."""

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """The available row with the highest score, `(B,)`."""
        return best_row(self.score(state), state)


def best_row(scores: Tensor, state: State) -> Tensor:
    """The available row `(B,)` with the highest of `scores (B, N)`; row 0 when none is left."""
    return scores.masked_fill(~state.action_mask, -torch.inf).argmax(1)


def state_for_agent(task: Brief, state: State) -> State:
    """The state to show an agent, which reads results in float32.

    In a search for the best point whose results float32 can't tell apart, they are given relative to the best so far.
    """
    if not (isinstance(task.utility, BestPoint) and task.layout.unknown_scale and state.blurs_results()):
        return state
    y, mask = state.exact_history()[1], state.history_mask
    best = y.masked_fill(~mask, -torch.inf).amax(1, keepdim=True)
    return state.but(history_y=(y - best).where(mask, 0.0).float(), exact_y=state.context[:, :0])
