"""Rules that stop at a threshold, which is tuned on the task's validation problems unless it is given."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_envs.core.charges import price_of
from bed_envs.core.pending import without_delay
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State
from bed_envs.core.task import Brief, Task
from bed_envs.support.seeding import stream

# From a state to the next rows (B,), and a statistic (B,) that is large where it pays to go on.
Proposal = Callable[[State], tuple[Tensor, Tensor]]

_VALIDATION_PROBLEMS = 2000
_GRID_SIZE = 200  # thresholds in each of two grids
_OUTSIDE = 1e-3  # how far the first and the last threshold lie outside the statistics that were seen


class Tuning(NamedTuple):
    """The best threshold, and the mean net utility that it earned on the validation problems."""

    utility: float
    threshold: float


class ThresholdAgent(Agent):
    """Runs the rows that `propose` gives while its statistic is above the `threshold`, and then stops."""

    def __init__(self, task: Brief, propose: Proposal, threshold: float) -> None:
        self.actions, self.propose, self.threshold = task.layout.actions, propose, threshold

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """Rows `(B,)`, or stop."""
        rows, statistic = self.propose(state)
        return self.actions.or_stop(rows, statistic > self.threshold, state)


@torch.no_grad()
def tune_threshold(task: Task, propose: Proposal, decide: Callable[[State], Tensor] | None = None) -> Tuning:
    """The best threshold for `propose`. The rows don't depend on it, so one run without stopping scores all thresholds.

    A rule that makes its own decisions `(B,)`, in place of the posterior's best, passes `decide`.
    """
    statistics, net_utilities = _play_without_stopping(without_delay(task.validation()), propose, decide)
    running_minimum = statistics.cummin(1).values  # an episode goes on while this is above the threshold
    thresholds = _threshold_grid(running_minimum[running_minimum.isfinite()])
    steps_taken = (running_minimum[..., None] > thresholds).sum(1)
    utility, best = net_utilities.gather(1, steps_taken).mean(0).max(0)
    return Tuning(float(utility), float(thresholds[best]))


def _play_without_stopping(
    task: Task, propose: Proposal, decide: Callable[[State], Tensor] | None
) -> tuple[Tensor, Tensor]:
    """The statistic `(B, T)` before each step, and the net utility `(B, T + 1)` of stopping after 0 to T steps."""
    n_problems = min(task.n_cases or _VALIDATION_PROBLEMS, _VALIDATION_PROBLEMS)
    simulator = Simulator(task, task.cases(0, n_problems, stream(0, "validation")))
    score = "utility" if task.n_cases else "expected_utility"  # without data the model is true, and this is less noisy
    price = price_of(task.layout, simulator.state)[:, 0]
    statistics: list[Tensor] = []
    net_utilities: list[Tensor] = []
    while True:
        if decide is None:
            utility = simulator.scores()[score]
        else:
            utility = simulator.belief.mean.gather(1, decide(simulator.state)[:, None])[:, 0]
        net_utilities.append(utility - price * simulator.spent)
        if simulator.done:
            return torch.stack(statistics, 1), torch.stack(net_utilities, 1)
        rows, statistic = propose(simulator.state)
        statistics.append(statistic.masked_fill(simulator.ended, -torch.inf))
        simulator.step(rows)


def _threshold_grid(statistics: Tensor) -> Tensor:
    """Thresholds that lie between the distinct `statistics`: evenly by their rank, and evenly by their frequency."""
    distinct = statistics.unique()
    midpoints = torch.cat([distinct[:1] - _OUTSIDE, (distinct[1:] + distinct[:-1]) / 2, distinct[-1:] + _OUTSIDE])
    by_rank = midpoints[torch.linspace(0, len(midpoints) - 1, _GRID_SIZE).long()]
    by_frequency = midpoints[torch.searchsorted(distinct, statistics.quantile(torch.linspace(0, 1, _GRID_SIZE)))]
    return torch.cat([by_rank, by_frequency])
