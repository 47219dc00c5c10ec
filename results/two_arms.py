"""A two-arm trial with late results or batches, solved exactly. Its sums are plain Python, apart from the library's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch

from bed_agents import make_agent
from bed_agents.planning.batches import BatchSearch
from bed_envs import Course, Task, make_task
from bed_envs.core.state import State

Counts = tuple[int, int, int, int]  # the failures and the successes of arm 0, and then of arm 1
Arms = tuple[int, ...]


class Position(NamedTuple):
    """All that matters of a trial so far."""

    counts: Counts
    pending: Arms  # oldest first

    @property
    def n_patients(self) -> int:
        """With those who are pending."""
        return sum(self.counts) + len(self.pending)


Policy = Callable[[Sequence[Position]], list[Arms]]  # to each position's next batch, which is empty for a stop
START = Position((0, 0, 0, 0), ())
_CHUNK = 512  # positions that an agent is asked about at once


def _mean(counts: Counts, arm: int) -> float:
    """An arm's posterior mean under a uniform prior."""
    failures, successes = counts[2 * arm : 2 * arm + 2]
    return (successes + 1) / (failures + successes + 2)


def _after_results(counts: Counts, arms: Arms) -> dict[Counts, float]:
    """The chance of each set of counts, once patients on these `arms` have their results."""
    chances = {counts: 1.0}
    for arm in arms:
        later: dict[Counts, float] = defaultdict(float)
        for each, chance in chances.items():
            for result, likelihood in enumerate([1 - _mean(each, arm), _mean(each, arm)]):
                grown = list(each)
                grown[2 * arm + result] += 1
                later[grown[0], grown[1], grown[2], grown[3]] += chance * likelihood
        chances = later
    return chances


@dataclass(frozen=True)
class TwoArms:
    """Trial-v0 with patients who come in batches. After each batch, the last `delay` results are still out."""

    horizon: int = 30
    price: float = 0.002
    delay: int = 0
    batch: int = 1

    def stop_value(self, position: Position) -> float:
        """The expected rate of the arm that is adopted after the pending results, less the price of all patients."""
        ends = _after_results(*position)
        best = sum(chance * max(_mean(counts, 0), _mean(counts, 1)) for counts, chance in ends.items())
        return best - self.price * position.n_patients

    def successors(self, position: Position, arms: Arms) -> list[tuple[Position, float]]:
        """Where a batch on these `arms` may lead, with what chance."""
        queue = position.pending + arms
        n_due = max(len(queue) - self.delay, 0)
        arrivals = _after_results(position.counts, queue[:n_due])
        return [(Position(counts, queue[n_due:]), chance) for counts, chance in arrivals.items()]

    def optimum(self) -> float:
        """The best expected net utility."""
        return _optimal_value(self, START)

    def worth_of_one_more(self, position: Position) -> float:
        """What one more patient, who ends a batch, is worth over stopping, if optimal play follows."""
        return max(_value_of_running(self, position, (arm,)) for arm in (0, 1)) - self.stop_value(position)

    def value(self, policy: Policy, negligible: float = 0.0) -> float:
        """A policy's expected net utility. It is made to stop in positions whose chance is `negligible`."""
        total, chances = 0.0, {START: 1.0}
        while chances:
            asked = [each for each, chance in chances.items() if self.has_room(each) and chance > negligible]
            batches = dict(zip(asked, policy(asked) if asked else [], strict=True))
            later: dict[Position, float] = defaultdict(float)
            for position, chance in chances.items():
                if not batches.get(position):
                    total += chance * self.stop_value(position)
                    continue
                for successor, likelihood in self.successors(position, batches[position]):
                    later[successor] += chance * likelihood
            chances = later
        return total

    def myopic(self, positions: Sequence[Position]) -> list[Arms]:
        """The `Policy` that runs the batch which would be best as the last, if that is better than stopping.

        Of batches that are equally good, it takes the one that leaves the pending patients most even.
        """
        batches = list(combinations_with_replacement((0, 1), self.batch))

        def best(position: Position) -> Arms:
            counts, pending = position
            evenest_first = sorted(batches, key=lambda arms: abs(2 * sum(pending + arms) - len(pending + arms)))
            return max(
                [(), *evenest_first], key=lambda arms: round(self.stop_value(Position(counts, pending + arms)), 12)
            )

        return list(map(best, positions))

    def policy_of(self, name: str) -> Policy:
        """The `Policy` of one of the library's agents. It is asked for a batch as `Live.ask` asks it."""
        task = make_task("Trial-v0", horizon=self.horizon, price=self.price, delay=self.delay)
        agent = make_agent(name, task)

        def ask(positions: Sequence[Position]) -> list[Arms]:
            course = course_at(task, positions)
            if self.batch == 1:
                return [(arm,) * (arm < 2) for arm in agent.act(course.state).tolist()]
            designs, goes_on = BatchSearch(course, self.batch).by_planner(agent.in_batches_of(self.batch))
            batches = torch.stack(designs, 1).tolist()
            return [tuple(arms) * go for arms, go in zip(batches, goes_on.tolist(), strict=True)]

        return lambda positions: [
            arms for start in range(0, len(positions), _CHUNK) for arms in ask(positions[start : start + _CHUNK])
        ]

    def has_room(self, position: Position) -> bool:
        """Whether the horizon allows another batch."""
        return position.n_patients + self.batch <= self.horizon


@cache
def _optimal_value(trial: TwoArms, position: Position) -> float:
    """The Bellman equation."""
    batches = combinations_with_replacement((0, 1), trial.batch) if trial.has_room(position) else ()
    return max([trial.stop_value(position), *(_value_of_running(trial, position, arms) for arms in batches)])


def _value_of_running(trial: TwoArms, position: Position, arms: Arms) -> float:
    return sum(chance * _optimal_value(trial, later) for later, chance in trial.successors(position, arms))


def course_at(task: Task, positions: Sequence[Position]) -> Course:
    """The library's studies in some positions, which have as many results and as many pending patients."""
    cells = torch.tensor([[cell for cell, n in enumerate(each.counts) for _ in range(n)] for each in positions]).long()
    arms, results = cells // 2, (cells % 2).float()
    pool = torch.eye(2).expand(len(positions), -1, -1)
    state = State.start(pool, task.layout.horizon - arms.shape[1]).with_row_results(arms, results, again=True)
    course = Course(task, state)
    for pending in torch.tensor([each.pending for each in positions]).long().T:
        course = course.with_pending(pending)
    return course
