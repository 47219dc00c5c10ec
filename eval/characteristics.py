"""Operating characteristics: what an agent decided, how large its studies were, and what it ran."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import Speaks, vocabulary_of
from bed_envs.support.numbers import format_number
from bed_envs.utilities.best_arm import BestArm
from bed_envs.utilities.parameters import Choice, Information
from bed_envs.utilities.payoff import BestPayoff
from bed_eval.comparison import Comparison
from bed_eval.playing import Record
from bed_eval.statistics import Estimate, share

Label = bool | int | float | str
TOTALS = ("utility", "net_utility", "experiments", "spent", "harm")
_MAX_NAMED_ROWS = 1000  # a larger pool is counted as a box is
_N_BINS = 5


class Characteristic(BaseModel):
    """One figure of one agent in one scenario, with its standard error and its 95% interval.

    The `measure` is one of `TOTALS`; "decision", the share of studies that end with the decision `of`; "estimate", the
    mean of the estimate's number `of`; or "runs", how often a study runs the design `of`.
    """

    scenario: str
    agent: str
    measure: str
    of: Label | None
    mean: float | None
    se: float | None
    low: float | None
    high: float | None


class CharacteristicsReporter:
    """Computes operating characteristics, labelled in the user's words. `first` is a state that shows the pool."""

    def __init__(self, task: Task, first: State) -> None:
        self.task, self.vocabulary = task, vocabulary_of(task)
        layout = task.layout
        self.by_row = isinstance(task, Speaks) and 0 < layout.n_candidates <= _MAX_NAMED_ROWS
        if layout.continuous:
            self.ranges = np.tile([-1.0, 1.0], (layout.design_dim, 1))
        else:
            self.ranges = (
                torch.stack(tuple(first.candidates[..., : layout.design_dim].flatten(0, 1).aminmax(dim=0)), 1)
                .cpu()
                .numpy()
            )

    def describe(self, scenario: str, comparison: Comparison) -> list[Characteristic]:
        """Every operating characteristic of every agent in one scenario's comparison."""
        return [
            Characteristic(scenario=scenario, agent=agent, measure=measure, of=of, **_as_json_numbers(figure))
            for agent in comparison.agents
            for measure, of, figure in self._estimates(comparison, agent)
        ]

    def _estimates(self, comparison: Comparison, agent: str) -> Iterator[tuple[str, Label | None, Estimate]]:
        record = comparison.record(agent)
        totals = {name: curve[:, -1] for name, curve in comparison.agents[agent].curves.items()}
        totals["experiments"] = np.isfinite(record.designs[..., 0]).sum(1)
        yield from ((name, None, comparison.estimate(totals[name])) for name in TOTALS if name in totals)
        decisions = record.decisions.reshape(len(record.decisions), -1)
        if (options := self._options()) is not None:
            for label, chosen in _summed_by_label(self._episodes_by_decision(options, decisions)).items():
                yield "decision", label, share(chosen)
        elif decisions.dtype.kind == "f" and not isinstance(self.task.utility, Information):
            yield from (("estimate", index, comparison.estimate(each)) for index, each in enumerate(decisions.T))
        counts = self._runs_by_row(record) if self.by_row else self._runs_by_bin(record)
        for label, runs in _summed_by_label(counts).items():
            yield "runs", label, comparison.estimate(runs)

    def _options(self) -> torch.Tensor | None:
        """The task's possible decisions, if they can be listed."""
        utility = self.task.utility
        if isinstance(utility, Choice):
            return utility.decisions
        return torch.arange(utility.n_arms) if isinstance(utility, BestPayoff | BestArm) else None

    def _episodes_by_decision(self, options: torch.Tensor, decisions: np.ndarray) -> Iterator[tuple[Label, np.ndarray]]:
        """Which episodes end with each option."""
        for option, shown in zip(options, self.task.report(options), strict=True):
            label = _label(self.vocabulary.decision(option) if self.vocabulary.decision else shown.tolist())
            yield label, (decisions == shown.flatten().numpy()).all(1)

    def _runs_by_row(self, record: Record) -> Iterator[tuple[Label, np.ndarray]]:
        """How often each episode runs each row."""
        names = range(self.task.layout.n_candidates) if self.vocabulary.rows is None else self.vocabulary.rows
        return ((_label(name), (record.rows == row).sum(1)) for row, name in enumerate(names))

    def _runs_by_bin(self, record: Record) -> Iterator[tuple[Label, np.ndarray]]:
        """How many designs of each episode lie in each fifth of each column's range."""
        in_units = self.ranges if self.vocabulary.bounds is None else self.vocabulary.bounds.cpu().numpy()
        edges = np.linspace(self.ranges[:, 0], self.ranges[:, 1], _N_BINS + 1, axis=1)
        shown_edges = np.linspace(in_units[:, 0], in_units[:, 1], _N_BINS + 1, axis=1)
        named = len(self.vocabulary.design) == len(self.ranges)
        for column, values in enumerate(np.moveaxis(record.designs[..., : len(self.ranges)], 2, 0)):
            name = self.vocabulary.design[column] if named else f"design_{column + 1}"
            bin_indices = np.where(np.isnan(values), -1, np.digitize(values, edges[column, 1:-1]))
            digits = _digits_to_tell_apart(shown_edges[column])
            for index, (low, high) in enumerate(pairwise(shown_edges[column])):
                yield (
                    f"{name} {format_number(low, digits)} to {format_number(high, digits)}",
                    (bin_indices == index).sum(1),
                )


def _digits_to_tell_apart(edges: np.ndarray) -> int:
    """The significant digits, from 4 to 15, that keep the `edges` distinct when they are printed."""
    for digits in range(4, 15):
        if len({format_number(edge, digits) for edge in edges}) == len(set(edges)):
            return digits
    return 15


def _summed_by_label(counts: Iterator[tuple[Label, np.ndarray]]) -> dict[Label, np.ndarray]:
    """The counts by label. A pool may list a design twice."""
    totals: dict[Label, np.ndarray] = {}
    for label, count in counts:
        totals[label] = totals[label] + count if label in totals else count
    return totals


def _label(value: Any) -> Label:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return value if isinstance(value, Label) else str(value)


def _as_json_numbers(figure: Estimate) -> dict[str, float | None]:
    return {name: float(part) if np.isfinite(part) else None for name, part in figure._asdict().items()}
