"""`fixed-size`: a number of designs that is chosen before any result is seen."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from bed_agents.baselines.edug import EDUG
from bed_agents.core.agent import Agent
from bed_agents.core.needs import IMAGINES, POOL, PRICE
from bed_envs.core.costs import or_stop
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import stream


class FixedSize(Agent):
    """`size` designs by `edug`, and then stop. By default, the size that does best on `tune` validation problems."""

    needs = (POOL, PRICE, IMAGINES)

    def __init__(self, task: Brief, size: int | None = None, tune: int = 200) -> None:
        free = copy(task)
        free.layout = replace(task.layout, price=None)
        self.blind, self.horizon = EDUG(free), task.layout.horizon
        self.predictor = self.blind.predictor
        self.size = self._tuned(task, check_int("tune", tune, 1)) if size is None else check_int("size", size, 0)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """A row or stop, `(B,)`."""
        return or_stop(self.blind.act(state), self.horizon - state.steps_left < self.size, state)

    @torch.no_grad()
    def _tuned(self, task: Brief, episodes: int) -> int:
        if not isinstance(task, Task):
            raise BedError("fixed-size has no problems to tune on here. Give the size, as in fixed-size:size=10.")
        task, step = task.validation(), max(16_000 // task.layout.n_candidates, 1)
        total = torch.zeros(self.horizon + 1, dtype=torch.float64)
        for start in range(0, episodes, step):
            simulator = Simulator(task, task.cases(start, min(step, episodes - start), stream(0, "validation", start)))
            for size in range(self.horizon + 1):
                total[size] += simulator.scores()["net_utility"].sum()
                if not simulator.done:
                    simulator.step(self.blind.act(simulator.state))
        return int(total.argmax())
