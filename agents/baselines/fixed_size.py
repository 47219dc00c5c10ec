"""`fixed-size`: a number of designs that is chosen before any result is seen."""

import torch
from torch import Tensor

from bed_agents.baselines.edug import edug_that_never_stops
from bed_agents.core.agent import Agent
from bed_agents.core.needs import IMAGINES, POOL, PRICE
from bed_envs.core.pending import without_delay
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task
from bed_envs.support.errors import BedError, check_int
from bed_envs.support.seeding import stream

_ROWS_PER_BATCH = 16_000  # of the pools of all the problems that are simulated together


class FixedSize(Agent):
    """`size` designs by `edug`, and then stop. By default, the size that does best on `tune` validation problems."""

    needs = (POOL, PRICE, IMAGINES)
    reads_pending = True

    def __init__(self, task: Brief, size: int | None = None, tune: int = 200) -> None:
        self.edug, self.layout = edug_that_never_stops(task), task.layout
        self.predictor = self.edug.predictor
        self.size = self._best_size(task, check_int("tune", tune, 1)) if size is None else check_int("size", size, 0)

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """A row or stop, `(B,)`."""
        steps_taken = self.layout.horizon - state.steps_left
        return self.layout.actions.or_stop(self.edug.act(state), steps_taken < self.size, state)

    @torch.no_grad()
    def _best_size(self, task: Brief, episodes: int) -> int:
        """The size with the largest net utility on so many validation `episodes`."""
        if not isinstance(task, Task):
            raise BedError("fixed-size has no problems to tune on here. Give the size, as in fixed-size:size=10.")
        task = without_delay(task.validation())  # a stop brings every result
        batch_size = max(_ROWS_PER_BATCH // task.layout.n_candidates, 1)
        totals = torch.zeros(self.layout.horizon + 1, dtype=torch.float64)
        for start in range(0, episodes, batch_size):
            problems = task.cases(start, min(batch_size, episodes - start), stream(0, "validation", start))
            simulator = Simulator(task, problems)
            for size in range(self.layout.horizon + 1):
                totals[size] += simulator.scores()["net_utility"].sum()
                if not simulator.done:
                    simulator.step(self.edug.act(simulator.state))
        return int(totals.argmax())
