"""Rolling out one agent on one batch of problems, and scoring every step."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from bed_agents.core.agent import Agent, state_for_agent
from bed_agents.core.external import ExternalAgent
from bed_envs.core.constraints import Constraints
from bed_envs.core.layout import Layout
from bed_envs.core.protocols import Predictor
from bed_envs.core.simulator import Simulator, advance
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task

Curves = dict[str, np.ndarray]  # (episodes, T + 1) each
AtEnd = Callable[[State, Truth], dict[str, torch.Tensor]]  # further scores (B,) of episodes that have ended
_TIMED_STEPS = 5
_TRUTH_PREFIX = "truth."
_PER_STEP_SCORES = ("repeated", "cost")  # these are 0 after the end


class Record(NamedTuple):
    """What an agent did in each episode. A step with no result, such as a repeat or one after a stop, is NaN or -1."""

    rows: np.ndarray  # (episodes, T), the designs' rows in the pool; -1 in a box
    designs: np.ndarray  # (episodes, T, D), as the observations show them
    outcomes: np.ndarray  # (episodes, T), or (episodes, T, R)
    decisions: np.ndarray  # (episodes, ...), the last, as `info["decision"]` shows it
    truth: dict[str, np.ndarray]  # (episodes, ...), each true parameter by name; empty if the task has none

    @classmethod
    def taken_from(cls, arrays: dict[str, np.ndarray]) -> "Record":
        """The record in `arrays`, which is as the method `arrays` gave it. Its entries are removed; others stay."""
        names = [name for name in arrays if name.startswith(_TRUTH_PREFIX)]
        truth = {name.removeprefix(_TRUTH_PREFIX): arrays.pop(name) for name in names}
        return cls(arrays.pop("rows"), arrays.pop("designs"), arrays.pop("outcomes"), arrays.pop("decisions"), truth)

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields by name, with each true parameter as "truth.NAME"."""
        fields = self._asdict()
        truth = {_TRUTH_PREFIX + name: values for name, values in fields.pop("truth").items()}
        return fields | truth


def batch_size(layout: Layout) -> int:
    """How many problems to play together: enough to hide Python's overhead, and few enough to stay small."""
    by_pool = 20 if layout.continuous else min(16_000 // layout.n_candidates, 250)
    if layout.repeats and layout.n_candidates <= 32:  # a few rows, run many times: each problem is tiny
        return min(2000, layout.largest_batch)
    return max(min(by_pool, 500_000 // layout.capacity**2), 1)


@torch.no_grad()
def play(
    task: Task,
    agent: Agent,
    problem: Problem,
    predictor: Predictor | None,
    at_end: AtEnd | None = None,
    record: bool = False,
) -> Curves:
    """Roll out `agent`, and return every score at every step. An episode that ends keeps its last scores.

    `predictor` makes the decisions. With `record`, the result also has the `arrays` of a `Record`.
    """
    state, truth = problem
    if isinstance(agent, ExternalAgent) and not agent.batched and len(state) > 1:
        singles = (Problem(state[i : i + 1], truth[i : i + 1]) for i in range(len(state)))
        return join([play(task, agent, single, predictor, at_end, record) for single in singles])
    Constraints.of(task).check_costs(state)
    simulator, active = Simulator(task, problem, predictor), np.arange(len(state))
    curves: Curves = defaultdict(lambda: np.zeros((len(state), task.layout.horizon + 1)))
    recorded: Curves = {}
    while True:
        scores = simulator.scores() | {
            "log_likelihood": task.utility.log_likelihood(simulator.belief, simulator.state, simulator.truth),
            "repeated": simulator.repeated,
        }
        step = simulator.steps_taken
        for name, value in scores.items():
            steps = slice(step, step + 1 if name in _PER_STEP_SCORES else None)
            curves[name][active, steps] = value.double().cpu().numpy()[:, None]
        if record:
            _record_step(recorded, simulator, active)
        if at_end is not None and (ended := simulator.ended).any():
            rows = active[ended.cpu().numpy()]
            for name, value in at_end(simulator.state[ended], simulator.truth[ended]).items():
                curves[name][rows, :-1], curves[name][rows, -1] = np.nan, value.cpu().numpy()
        if simulator.done:
            return dict(curves) | recorded
        if simulator.ended.any() and not isinstance(agent, ExternalAgent):  # whose memory has a row for each episode
            continuing = (~simulator.ended).nonzero()[:, 0]
            simulator, active = simulator[continuing], active[continuing.cpu().numpy()]
        simulator.step(agent.act(state_for_agent(simulator.task, simulator.state), deterministic=True))


def _record_step(recorded: Curves, simulator: Simulator, active: np.ndarray) -> None:
    """Note the latest design, result and decision of the episodes `active`."""
    state, decision = simulator.state, simulator.task.report(simulator.decision).cpu().numpy()
    y = state.exact_history()[1].cpu().numpy()
    if simulator.steps_taken == 0:
        shape = len(state), simulator.task.layout.horizon
        first = Record(
            rows=np.full(shape, -1),
            designs=np.full(shape + state.history_x.shape[2:], np.nan, np.float32),
            outcomes=np.full(shape + y.shape[2:], np.nan, y.dtype),
            decisions=decision.copy(),
            truth={name: true.cpu().numpy() for name, true in simulator.task.parameters(simulator.truth).items()},
        )
        recorded |= first.arrays()
        return
    recorded["decisions"][active] = decision
    last = simulator.observed
    ran = last.history_mask[:, -1].cpu().numpy()
    for name, history in (("rows", last.history_row), ("designs", last.history_x)):
        recorded[name][active[ran], simulator.steps_taken - 1] = history[:, -1].cpu().numpy()[ran]
    if not simulator.task.layout.delay:
        recorded["outcomes"][active[ran], simulator.steps_taken - 1] = y[ran, -1]
        return
    for place in simulator.ended.cpu().numpy().nonzero()[0]:  # its results have all come, in the order of their designs
        has_design = ~np.isnan(recorded["designs"][active[place], :, 0])
        results = y[place, state.history_mask[place].cpu().numpy()]
        recorded["outcomes"][active[place], has_design] = results[len(results) - has_design.sum() :]


@torch.no_grad()
def time_design(task: Task, agent: Agent, problem: Problem) -> float:
    """The median seconds for one design of one problem, model fit included, over the first steps of its episode."""
    # No `Simulator` is used, since its cached belief would do some of the agent's work.
    state, truth = Constraints.of(task).start(problem.state[:1]), problem.truth[:1]
    times: list[float] = []
    while state.steps_left.any() and len(times) < _TIMED_STEPS:
        start = time.perf_counter()
        action = agent.act(state, deterministic=True).cpu()
        times.append(time.perf_counter() - start)
        state = advance(task, state, truth, action.to(state.context.device))[0]
    return float(np.median(times))


def join(parts: list[Curves]) -> Curves:
    """Concatenate the curves of several batches along the episodes."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
