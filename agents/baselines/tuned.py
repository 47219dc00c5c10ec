"""Rules that stop at a threshold, which is tuned on the task's validation problems unless it is given."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.core.agent import Agent
from bed_envs.core.costs import or_stop, price_of
from bed_envs.core.simulator import Simulator
from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.support.seeding import stream

_PROBLEMS, _BARS = 2000, 200
Advice = Callable[[State], tuple[Tensor, Tensor]]  # the next rows (B,), and the urge (B,) to run them


class Tuning(NamedTuple):
    """The mean net utility on the validation problems, and the bar that earned it."""

    utility: float
    bar: float


class UntilBar(Agent):
    """Follows its `advice` while the urge is above the `bar`."""

    advice: Advice
    bar: float

    def act(self, state: State, deterministic: bool = True) -> Tensor:
        """Rows `(B,)`, or stop."""
        rows, urge = self.advice(state)
        return or_stop(rows, urge > self.bar, state)


@torch.no_grad()
def tune(task: Task, advice: Advice, decide: Callable[[State], Tensor] | None = None) -> Tuning:
    """The best bar for `advice`. The rows don't depend on the bar, so one run without stopping scores them all.

    A rule that picks its own option `(B,)`, in place of the posterior's best, passes `decide`.
    """
    task = task.validation()
    simulator = Simulator(task, task.cases(0, min(task.n_cases or _PROBLEMS, _PROBLEMS), stream(0, "validation")))
    score = "utility" if task.n_cases else "expected_utility"  # without data the model is true, and this is less noisy
    price, urges, earned = price_of(task.layout, simulator.state)[:, 0], [], []
    while True:
        if decide is None:
            worth = simulator.scores()[score]
        else:
            worth = simulator.belief.mean.gather(1, decide(simulator.state)[:, None])[:, 0]
        earned.append(worth - price * simulator.spent)
        if simulator.done:
            break
        rows, urge = advice(simulator.state)
        urges.append(urge.masked_fill(simulator.ended, -torch.inf))
        simulator.step(rows)
    lowest = torch.stack(urges, 1).cummin(1).values  # an episode goes on while this is above the bar
    seen = lowest[lowest.isfinite()].unique()
    between = torch.cat([seen[:1] - 1e-3, (seen[1:] + seen[:-1]) / 2, seen[-1:] + 1e-3])
    by_rank = between[torch.linspace(0, len(between) - 1, _BARS).long()]
    by_use = between[torch.searchsorted(seen, lowest[lowest.isfinite()].quantile(torch.linspace(0, 1, _BARS)))]
    bars = torch.cat([by_rank, by_use])
    steps = (lowest[..., None] > bars).sum(1)
    utility, best = torch.stack(earned, 1).gather(1, steps).mean(0).max(0)
    return Tuning(float(utility), float(bars[best]))
