"""A task's fingerprint: a summary of what it does on fixed problems, whatever its code looks like.

Weights, saved studies and cached results hold one, by which they notice that their task has been edited.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from bed_envs.core.task import Task
from bed_envs.core.vocabulary import vocabulary_of
from bed_envs.support.devices import cpu_by_default
from bed_envs.support.errors import BedError
from bed_envs.support.seeding import normal, stream

Fingerprint = dict[str, Any]  # JSON: {"sizes": {name: count}, "parts" and "details": {name: five numbers}}
_SIZES = ("horizon", "n_candidates", "n_initial", "k")
_ROUNDING_OF_DETAILS = 2.0  # in the units of `Probes.rare`, over all five numbers
_POOL = "pool"  # the only part of a task that can be run for real, but not simulated


def fingerprint(task: Task) -> Fingerprint:
    """A summary of the task's prior, designs, results, payoffs, costs, harm and rule, for `changed` to compare.

    Its `parts` come from `Probes.typical`, and its `details` from `Probes.rare`.
    The price and the budget play no part, and neither does the particles' approximation.
    """
    return {"sizes": {name: getattr(task.layout, name) for name in _SIZES}, **_summaries(task, with_details=True)}


def changed(before: Mapping[str, Any], task: Task, resize: bool = False, ignore: Collection[str] = ()) -> str | None:
    """The first part, such as "results", in which `task` differs from a fingerprint by more than rounding; or None.

    With `resize`, a task whose options give it another horizon, pool size or k is compared at the fingerprint's.
    Parts to `ignore` are left out. A fingerprint of an earlier release is compared in as much as it holds.
    """
    other_sizes = {name: size for name, size in before["sizes"].items() if getattr(task.layout, name) != size}
    if other_sizes and not resize:
        return min(other_sizes)
    if other_sizes:
        try:
            task = task.remake(**other_sizes)
        except (BedError, AttributeError):  # that size is no option of the task
            return min(other_sizes)
    if _POOL in before["parts"]:
        return None if _close(before["parts"][_POOL], _summary(_pool(task))) else _POOL
    part = _first_change(before, task, ignore)
    if part and not before.get("details"):  # it was made when every task ran in float32
        with suppress(BedError):  # a model that can't run in float32 was not the one in the file
            in_float32 = task.in_single_precision()
            return part if in_float32 is task else _first_change(before, in_float32, ignore)
    return part


def _first_change(before: Mapping[str, Any], task: Task, ignore: Collection[str]) -> str | None:
    """`changed`, for a task of the fingerprint's sizes."""
    parts, details = before["parts"], before.get("details", {})
    now = _summaries(task, with_details=bool(details))
    differing = [name for name in now["parts"] | parts if not _close(parts.get(name), now["parts"].get(name))]
    for name, summary in now["details"].items():
        if name in details and math.dist(summary, details[name]) > _ROUNDING_OF_DETAILS:
            differing.append(name.partition(":")[0])
    return next((name for name in differing if name not in ignore), None)


@torch.no_grad()
def _summaries(task: Task, with_details: bool) -> dict[str, dict[str, list[float]]]:
    """The `parts` and the `details` of a fingerprint."""
    task = task.stand_in()
    probes = task.fingerprint_probes()
    with cpu_by_default():
        try:
            problem = task.sample(probes.n_problems, stream(0, "fingerprint problems"))
        except BedError:  # as in a search whose table has too few results to replay
            if not vocabulary_of(task).start:
                raise
            return {"parts": {_POOL: _summary(_pool(task))}, "details": {}}
        parts, decision = probes.typical(problem)
        found = {"parts": parts, "details": probes.rare(problem, decision) if with_details else {}}
        return {kind: {name: _summary(values) for name, values in each.items()} for kind, each in found.items()}


def _pool(task: Task) -> Tensor:
    """The designs with which a real study of the task starts."""
    start = vocabulary_of(task).start
    return start({}).candidates if start else torch.zeros(0)


def _summary(values: Tensor) -> list[float]:
    """The mean, the deviation and three fixed random projections of some values. Any change to them moves these."""
    values = values.double().flatten().nan_to_num(0.0, 0.0, 0.0)
    count = max(len(values), 1)
    mean = values.sum() / count
    centred = (values - mean) / count**0.5
    projections = normal(stream(0, "projections"), 3, len(values)).double() @ centred
    return [float(f"{number:.10g}") for number in (mean, centred.norm(), *projections)]


def _close(first: list[float] | None, second: list[float] | None) -> bool:
    """Whether two summaries both exist, and differ by no more than rounding."""
    if first is None or second is None:
        return False
    mean, deviation = first[:2]
    rounding = 1e-3 * deviation + 1e-5 * abs(mean)
    return all(abs(a - b) <= rounding for a, b in zip(first, second, strict=True))
