"""Operating characteristics: what an agent decided, how large its studies were, and what it ran."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from bed_envs.core.state import State
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import Speaks, Vocabulary
from bed_envs.support.numbers import written
from bed_envs.utilities.best_arm import BestArm
from bed_envs.utilities.parameters import Choice, Information
from bed_envs.utilities.payoff import BestPayoff
from bed_eval.comparison import Comparison
from bed_eval.playing import Record
from bed_eval.statistics import Estimate, share

Label = bool | int | float | str
TOTALS = ("utility", "net_utility", "experiments", "spent", "harm")
_NAMED_ROWS = 1000  # a larger pool is counted as a box is
_BINS = 5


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


class Describer:
    """Counts a task's decisions and designs in its user's words. `first` is a first state, for the pool's extent."""

    def __init__(self, task: Task, first: State) -> None:
        self.task, self.words = task, task.vocabulary() if isinstance(task, Speaks) else Vocabulary()
        layout = task.layout
        self.by_row = isinstance(task, Speaks) and 0 < layout.n_candidates <= _NAMED_ROWS
        if layout.continuous:
            self.ends = np.tile([-1.0, 1.0], (layout.design_dim, 1))
        else:
            self.ends = torch.stack(tuple(first.candidates.flatten(0, 1).aminmax(dim=0)), 1).cpu().numpy()

    def describe(self, scenario: str, comparison: Comparison) -> list[Characteristic]:
        """Every figure of every agent."""
        return [
            Characteristic(scenario=scenario, agent=agent, measure=measure, of=of, **_finite(figure))
            for agent in comparison.agents
            for measure, of, figure in self._figures(comparison, agent)
        ]

    def _figures(self, comparison: Comparison, agent: str) -> Iterator[tuple[str, Label | None, Estimate]]:
        record = comparison.record(agent)
        totals = {name: curve[:, -1] for name, curve in comparison.agents[agent].curves.items()}
        totals["experiments"] = np.isfinite(record.designs[..., 0]).sum(1)
        yield from ((name, None, comparison.estimate(totals[name])) for name in TOTALS if name in totals)
        decisions = record.decisions.reshape(len(record.decisions), -1)
        if (options := self._options()) is not None:
            for label, chosen in _merged(self._choices(options, decisions)).items():
                yield "decision", label, share(chosen)
        elif decisions.dtype.kind == "f" and not isinstance(self.task.utility, Information):
            yield from (("estimate", place, comparison.estimate(each)) for place, each in enumerate(decisions.T))
        for label, runs in _merged(self._rows(record) if self.by_row else self._bins(record)).items():
            yield "runs", label, comparison.estimate(runs)

    def _options(self) -> torch.Tensor | None:
        """The decisions that there are, if they can be listed."""
        utility = self.task.utility
        if isinstance(utility, Choice):
            return utility.decisions
        return torch.arange(utility.n_arms) if isinstance(utility, BestPayoff | BestArm) else None

    def _choices(self, options: torch.Tensor, decisions: np.ndarray) -> Iterator[tuple[Label, np.ndarray]]:
        """Which episodes end with each option."""
        for option, shown in zip(options, self.task.report(options), strict=True):
            label = _label(self.words.decision(option) if self.words.decision else shown.tolist())
            yield label, (decisions == shown.flatten().numpy()).all(1)

    def _rows(self, record: Record) -> Iterator[tuple[Label, np.ndarray]]:
        """How often each episode runs each row."""
        names = range(self.task.layout.n_candidates) if self.words.rows is None else self.words.rows
        return ((_label(name), (record.rows == row).sum(1)) for row, name in enumerate(names))

    def _bins(self, record: Record) -> Iterator[tuple[Label, np.ndarray]]:
        """How many designs of each episode lie in each fifth of each column's range."""
        in_units = self.ends if self.words.bounds is None else self.words.bounds.cpu().numpy()
        edges, shown_edges = (np.linspace(ends[:, 0], ends[:, 1], _BINS + 1, axis=1) for ends in (self.ends, in_units))
        named = len(self.words.design) == len(self.ends)
        for column, values in enumerate(np.moveaxis(record.designs, 2, 0)):
            name = self.words.design[column] if named else f"design_{column + 1}"
            places = np.where(np.isnan(values), -1, np.digitize(values, edges[column, 1:-1]))
            digits = _digits_to_tell_apart(shown_edges[column])
            for place, (low, high) in enumerate(pairwise(shown_edges[column])):
                yield f"{name} {written(low, digits)} to {written(high, digits)}", (places == place).sum(1)


def _digits_to_tell_apart(edges: np.ndarray) -> int:
    """Four, or as many more as keep the `edges` distinct."""
    return next(
        (count for count in range(4, 15) if len({written(edge, count) for edge in edges}) == len(set(edges))), 15
    )


def _merged(counts: Iterator[tuple[Label, np.ndarray]]) -> dict[Label, np.ndarray]:
    """The counts by label. A pool may list a design twice."""
    totals: dict[Label, np.ndarray] = {}
    for label, count in counts:
        totals[label] = totals[label] + count if label in totals else count
    return totals


def _label(value: Any) -> Label:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return value if isinstance(value, Label) else str(value)


def _finite(figure: Estimate) -> dict[str, float | None]:
    return {name: float(part) if np.isfinite(part) else None for name, part in figure._asdict().items()}
