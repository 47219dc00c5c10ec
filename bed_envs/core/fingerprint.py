"""Knowing a task by what it does on a few fixed problems, whatever its code looks like and wherever that lives."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from bed_envs.core.model import Draws, Mechanistic
from bed_envs.core.probes import probe
from bed_envs.core.state import Belief, Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import Speaks
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import categorical, normal, stream, uniform

Fingerprint = dict[str, Any]  # JSON: {"sizes": {name: count}, "parts" and "details": {name: five numbers}}
_SIZES = ("horizon", "n_candidates", "n_initial", "k")
_STEPS = 4
_ROUNDING_OF_DETAILS = 2.0  # in the units of `probe`, over all five numbers
_POOL = "pool"  # the only part of a task that can be run for real, but not simulated


@runtime_checkable
class HasStandIn(Protocol):
    """A task whose problems come from a fit, which another machine or release may round or improve."""

    def stand_in(self) -> Task:
        """The task to fingerprint in this one's place, which rests on the data and not on the fit. It may be itself."""


@runtime_checkable
class Rounds(Protocol):
    """A task that may run in float64, though every task ran in float32 when fingerprints had no details."""

    def rounded(self) -> Task:
        """The same task with all its numbers and functions in float32, to be fingerprinted and not to be played."""


def fingerprint(task: Task) -> Fingerprint:
    """A summary of the task's prior, designs, results, payoffs, costs, harm and rule, for `changed` to compare.

    Its `parts` come from a few steps of typical problems, and its `details` from the rare places of `core.probes`.
    The price and the budget play no part, and neither does the particles' approximation.
    """
    return {"sizes": {name: getattr(task.layout, name) for name in _SIZES}, **_summaries(task, with_details=True)}


def is_costly(task: Task) -> bool:
    """Whether simulating the task calls a user's function that may be a real experiment."""
    return getattr(task, "is_costly", False)


def changed(before: Mapping[str, Any], task: Task, resize: bool = False, ignore: Collection[str] = ()) -> str | None:
    """The first part, such as "results", in which `task` differs from a fingerprint by more than rounding; or None.

    With `resize`, a task whose options give it another horizon, pool size or k is compared at the fingerprint's.
    Parts to `ignore` are left out. A fingerprint of an earlier release is compared in as much as it holds.
    """
    sizes = {name: size for name, size in before["sizes"].items() if getattr(task.layout, name) != size}
    if sizes and not resize:
        return min(sizes)
    if sizes:
        try:
            task = task.remake(**sizes)
        except (BedError, AttributeError):  # that size is no option of the task
            return min(sizes)
    if _POOL in before["parts"]:
        return None if _close(before["parts"][_POOL], _summary(_pool(task))) else _POOL
    part = _first_change(before, task, ignore)
    if part and not before.get("details") and isinstance(task, Rounds):
        with suppress(BedError):  # a model that can't run in float32 was not the one in the file
            return _first_change(before, task.rounded(), ignore)
    return part


def _first_change(before: Mapping[str, Any], task: Task, ignore: Collection[str]) -> str | None:
    then, details = before["parts"], before.get("details", {})
    now = _summaries(task, with_details=bool(details))
    differing = [name for name in now["parts"] | then if not _close(then.get(name), now["parts"].get(name))]
    for name, summary in now["details"].items():
        if name in details and math.dist(summary, details[name]) > _ROUNDING_OF_DETAILS:
            differing.append(name.partition(":")[0])
    return next((name for name in differing if name not in ignore), None)


@torch.no_grad()
def _summaries(task: Task, with_details: bool) -> dict[str, dict[str, list[float]]]:
    task = task.stand_in() if isinstance(task, HasStandIn) else task
    with torch.device("cpu"):
        try:
            problem = task.sample(_problem_count(task), stream(0, "fingerprint problems"))
        except BedError:  # as in a search whose table has too few results to replay
            if not (isinstance(task, Speaks) and task.vocabulary().start):
                raise
            return {"parts": {_POOL: _summary(_pool(task))}, "details": {}}
        parts, decision = _behaviour(task, problem)
        found = {"parts": parts, "details": probe(task, problem, decision) if with_details else {}}
        return {kind: {name: _summary(values) for name, values in each.items()} for kind, each in found.items()}


def _pool(task: Task) -> Tensor:
    """The designs with which a real study of the task starts."""
    start = task.vocabulary().start if isinstance(task, Speaks) else None
    return start({}).candidates if start else torch.zeros(0)


def _behaviour(task: Task, problem: Problem) -> tuple[dict[str, Tensor], Tensor]:
    """What the task does in a few steps of random designs, and a decision after them. Files hold it: never edit it."""
    (state, truth), layout, rng = problem, task.layout, stream(0, "fingerprint designs")
    designs = uniform(rng, len(state), 8, layout.design_dim, low=-1) if layout.continuous else state.candidates
    parts = {"prior": truth.values, "designs": torch.cat([designs.flatten(1), state.context], 1)}
    permitted = []
    for step in range(min(_STEPS, layout.horizon)):
        action = designs[:, step] if layout.continuous else categorical(rng, state.action_mask.float().log())
        state = task.observe(state, truth, action)
        if layout.restricted:
            permitted.append(task.allowed(state, designs))
    parts["results"] = state.history_y
    if isinstance(task, Mechanistic) and task.model.likelihood is not None:  # yes/no results hide a small change
        history = state.history_x, state.history_y, state.history_mask
        parts["likelihood"] = task.model.log_likelihood(truth.values[:, None], *history)
    decision, _ = task.utility.decide(state, _some_belief(task, state, truth, rng))
    parts["payoffs"] = task.utility.realised(decision, state, truth)
    if layout.has_costs:
        parts["costs"] = state.costs if state.costs.shape[1] else task.cost_of(designs)
    if layout.has_harm:
        parts["harm"] = task.harm(truth, designs)
    if layout.restricted:
        parts["allowed designs"] = torch.stack(permitted)
    return parts, decision


def _problem_count(task: Task) -> int:
    """As many problems as take a few hundredths of a second."""
    if task.layout.continuous:
        return 32 if isinstance(task, Mechanistic) else 2
    return max(min(1000 // task.layout.n_candidates, 32), 2)


def _some_belief(task: Task, state: State, truth: Truth, rng: torch.Generator) -> Belief:
    """A belief that leads to varied decisions, with no near ties for rounding to break."""
    if isinstance(task, Mechanistic):  # sure of another problem's parameters
        points = truth.values.roll(1, 0)[:, None]
        weights = torch.ones_like(points[..., 0])
        return Draws.of(points, weights, weights.log())
    belief = task.utility.believe(state, task.predictor)
    return belief.but(mean=belief.mean + belief.var.sqrt() * normal(rng, *belief.mean.shape))


def _summary(values: Tensor) -> list[float]:
    """The mean, the deviation and three fixed projections, which any change to the values moves."""
    values = values.double().flatten().nan_to_num(0.0, 0.0, 0.0)
    count = max(len(values), 1)
    mean = values.sum() / count
    centred = (values - mean) / count**0.5
    projections = normal(stream(0, "projections"), 3, len(values)).double() @ centred
    return [float(f"{number:.10g}") for number in (mean, centred.norm(), *projections)]


def _close(first: list[float] | None, second: list[float] | None) -> bool:
    if first is None or second is None:
        return False
    mean, deviation = first[:2]
    rounding = 1e-3 * deviation + 1e-5 * abs(mean)
    return all(abs(a - b) <= rounding for a, b in zip(first, second, strict=True))
