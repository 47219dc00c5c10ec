"""Workup-v0: cost-sensitive diagnosis, with priced tests and optional stopping."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bed_envs.core.layout import Layout, Price
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.core.vocabulary import JointDraws, Unknowns, Vocabulary
from bed_envs.data.cases import CaseTable, Source, read_cases
from bed_envs.data.tables import Names, Table, as_list
from bed_envs.data.tariff import Fees, Tariff, read_costs, read_fees
from bed_envs.predictors.enumerated.profiles import LatentClassModel
from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.figures import COLOURS, escape_label
from bed_envs.support.memory import LastCall
from bed_envs.support.seeding import integers, uniform
from bed_envs.tasks import clinic
from bed_envs.utilities import BestPayoff

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_HIGHEST = 1e9  # above every score, and below the infinity that stands for a gap


class Workup(Task):
    """Order priced tests for a patient, stop, and diagnose. A right diagnosis earns 1.

    `data` has a row for each past case, with the diagnosis in `outcome`. Each other column is a test, which costs what
    `costs` says, or 1. One that costs 0 is known from the start. `fees` lists pairs of a fee and the tests that share
    it. `price` is one over the cost of an error. Episodes draw training cases and `compare` plays the test cases,
    unless `split` names one part for both. With no `data`, patients come from a made-up clinic.
    """

    predictor: LatentClassModel
    _leaky_tests_on: LastCall[Tensor] | None = None  # the tests whose being missing leaks the diagnosis, if any

    def __init__(
        self,
        data: Source | None = None,
        outcome: str | int | None = None,
        costs: Mapping[str, float] | pd.Series | None = None,
        fees: Fees | None = None,
        price: Price = 0.001,
        horizon: int | None = None,
        split: str | None = None,
        held_out: Source | None = None,
        ignore: Names = (),
        categorical: Names = (),
        sheet: str | None = None,
        keep: Names = (),
    ) -> None:
        check_choice("split", split, [None, "train", "validation", "test"])
        self.split = split
        self.splits: dict[str, tuple[Tensor, ...]] = {}
        prices, shared = read_costs(costs), read_fees(fees)
        if data is None:
            if outcome is not None or held_out is not None or sheet or any(map(as_list, (ignore, categorical, keep))):
                raise BedError(
                    "outcome, held_out, ignore, categorical, keep and sheet describe a table. Give it as data=."
                )
            self.tests, self.classes = clinic.TESTS, clinic.DIAGNOSES
            self.predictor = LatentClassModel(clinic.tables(), exact=True)
            prices, shared = clinic.COSTS | prices, clinic.FEES if fees is None else shared
        elif outcome is None:
            raise BedError("Name the column of diagnoses with outcome=.")
        else:
            tables = [Table.read(data, [outcome], as_text=ignore, sheet=sheet)]
            tables += [] if held_out is None else [Table.read(held_out, [outcome], as_text=ignore)]
            kept = [*as_list(keep), *Tariff.named(prices, shared)]
            self._learn_from(read_cases(tables, outcome, kept, ignore, categorical))
        self.names = [test.column.name for test in self.tests]
        self.tariff = Tariff.checked(self.names, prices, shared)
        self._tariff_on, self.free = LastCall(self.tariff.to), self.tariff.free()
        self.cheapest = self.tariff.least()
        self.layout = Layout(
            design_dim=len(self.tests) + len(self.classes),
            n_arms=len(self.classes),
            n_candidates=len(self.tests),
            n_initial=len(self.free),
            horizon=min(len(self.tests) - len(self.free), 20) if horizon is None else horizon,
            price=price,
            has_costs=True,
            shares_costs=bool(shared),
            by_row=True,
        )
        self.utility = BestPayoff(len(self.classes), is_binary=True)
        self.identity = {"tests": self.names, "classes": self.classes}

    def _learn_from(self, archive: CaseTable) -> None:
        """Keep a table's cases, and fit the predictor to those for training."""
        self.tests, self.classes, splits, leaky, notes = archive
        for note in notes:
            warnings.warn(note, stacklevel=2)
        self.splits = {name: tuple(map(torch.from_numpy, cases)) for name, cases in splits.items()}
        self._leaky_tests_on = LastCall(torch.from_numpy(leaky).to) if leaky.any() else None
        self._has_gaps = bool(self.splits["train"][0].isnan().any())
        self._sorted_scores_on = LastCall(
            self.splits["train"][0].T.nan_to_num(torch.inf).sort(1).values.contiguous().to
        )
        self.predictor = self._fit_predictor(torch.from_numpy(leaky))
        self.n_cases = len(splits[self.split or "test"].scores)

    def _fit_predictor(self, leaky: Tensor) -> LatentClassModel:
        """A latent class model of the training cases. `leaky (N,)` marks tests whose gaps leak the diagnosis."""
        from bed_envs.predictors.enumerated.profile_fitting import fit_tables

        labels = [test.scores if test.column.levels else None for test in self.tests]
        return LatentClassModel(fit_tables(self.splits["train"], self.splits["validation"], labels, leaky))

    def sample(self, size: int, rng: torch.Generator) -> Problem:
        """Draw past cases. A test that one lacks can't be ordered, unless in training that would tell the diagnosis."""
        if not self.splits:
            return self.sample_training(size, rng, None)
        scores, diagnoses = self._draw_cases(self.split or "train", size, rng)
        if self._leaky_tests_on is not None and self.split in (None, "train"):
            scores = self._impute(scores, diagnoses, rng).where(self._leaky_tests_on(rng.device), scores)
        return self._problems(scores, diagnoses)

    def stand_in(self) -> Task:
        """The task that the fingerprint knows: the cases as the table has them, with all their gaps."""
        return self if self._leaky_tests_on is None else self._as_recorded

    @cached_property
    def _as_recorded(self) -> Task:
        """A copy that fills no gap, with a predictor that was fitted to the gaps as they are."""
        recorded = copy(self)
        recorded._leaky_tests_on = None
        recorded.predictor = self._fit_predictor(torch.zeros(len(self.tests), dtype=torch.bool))
        vars(recorded).pop("sample", None)  # a range of prices binds the original's
        return recorded

    def sample_training(self, size: int, rng: torch.Generator, pool: int | None) -> Problem:
        """Draw training cases, and from the model what they lack, so that no agent learns to read a gap."""
        if not self.splits:
            unknown = torch.full((size, len(self.tests)), torch.nan, device=rng.device)
            return self._problems(*self.predictor.impute(unknown, None, rng))
        scores, diagnoses = self._draw_cases("train", size, rng)
        return self._problems(self._impute(scores, diagnoses, rng), diagnoses)

    def cases(self, start: int, size: int, rng: torch.Generator) -> Problem:
        """The held-out cases in turn."""
        if not self.splits:
            return self.sample(size, rng)
        scores, diagnoses = self.splits[self.split or "test"]
        rows = torch.arange(start, start + size) % len(scores)
        return self._problems(scores[rows].to(rng.device), diagnoses[rows].to(rng.device))

    def validation(self) -> Task:
        """The same task on the validation cases."""
        return self.remake(split="validation") if self.splits else self

    def costs_after(self, done: Tensor) -> Tensor:
        """Each test's own cost, and the fees that are not paid yet."""
        return self._tariff_on(done.device).costs_after(done)

    def vocabulary(self) -> Vocabulary:
        """Tests by their columns' names, and results as the table has them."""

        def start(known: Mapping[str, Any]) -> State:
            scores = torch.zeros(1, len(self.tests))
            for row in self.free:
                name = self.names[row]
                scores[0, row] = self.tests[row].measure(known[name]) if name in known else torch.nan
            return self._problems(scores, torch.zeros(1, dtype=torch.long)).state

        def measure(row: int, cell: Any) -> float:
            if math.isnan(score := self.tests[row].measure(cell)):
                raise BedError(f"{cell!r} is no result of {self.names[row]!r}.")
            return score

        return Vocabulary(
            design=["test"],
            result=["result"],
            rows=self.names,
            measure=measure,
            free=[self.names[row] for row in self.free],
            start=start,
            decision=lambda place: self.classes[int(place)],
            unknowns=lambda state, belief: Unknowns.of_chances(self.classes, belief.mean[0]),
            joint=lambda state, belief: JointDraws(
                dict(zip(self.classes, torch.eye(len(self.classes)), strict=True)), belief.mean[0]
            ),
        )

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """The chance of each diagnosis after each result."""
        packed = state.packed(int(state.history_mask.sum()))
        slots = torch.arange(packed.history_mask.shape[1])
        steps = [packed.but(history_mask=packed.history_mask & (slots < count)) for count in range(len(slots) + 1)]
        chances = torch.cat([self.utility.believe(step, self.predictor).mean for step in steps])
        for place, name in enumerate(self.classes):
            label = escape_label(name) + " (true)" * int(truth.values[0, place])
            axes.plot(chances[:, place], "o-", color=COLOURS[place % len(COLOURS)], label=label)
        axes.set_xticks(
            range(len(steps)), ["", *(escape_label(self.names[row]) for row in packed.history_row[0])], rotation=30
        )
        axes.set(ylabel="chance after each result", ylim=(-0.03, 1.03))
        axes.legend(fontsize=8, ncols=1 + len(self.classes) // 12)

    def _draw_cases(self, split: str, size: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """The test scores `(B, N)` and diagnoses `(B,)` of random cases of a split."""
        scores, diagnoses = (part.to(rng.device) for part in self.splits[split])
        rows = integers(rng, len(scores), size)
        return scores[rows], diagnoses[rows]

    def _impute(self, scores: Tensor, diagnoses: Tensor, rng: torch.Generator) -> Tensor:
        """`scores (B, N)` with each gap drawn from the model, as a real training score that no agent can tell apart."""
        typical, _ = self.predictor.impute(scores, diagnoses, rng)
        if not self._has_gaps:
            return typical
        ordered, cuts = self._sorted_scores_on(rng.device), self.predictor.on(rng.device).cuts
        ends = torch.searchsorted(ordered, pad(cuts, (0, 1), value=torch.inf).clamp_max(_HIGHEST), right=True)
        bins = torch.searchsorted(cuts.contiguous(), typical.T.contiguous())
        first, last = pad(ends, (1, 0)).gather(1, bins), ends.gather(1, bins)
        places = first + (uniform(rng, *bins.shape) * (last - first)).long()
        real = ordered.gather(1, places.minimum(last - 1).clamp_min(0))
        return real.T.where(scores.isnan() & (last > first).T, typical)

    def _problems(self, scores: Tensor, diagnoses: Tensor) -> Problem:
        """The problems of patients with these `scores (B, N)`, of which the free tests are known and NaN is masked."""
        layout, size, device = self.layout, len(scores), scores.device
        tests = torch.eye(layout.n_candidates, layout.design_dim, device=device).expand(size, -1, -1)
        has, outcomes = ~scores.isnan(), scores.nan_to_num()
        state = State.start(tests, layout.horizon, mask=has, costs=self.costs_after(torch.zeros_like(has)))
        free = torch.tensor(self.free, dtype=torch.long, device=device).expand(size, -1)
        payoffs = torch.eye(layout.n_arms, device=device)[diagnoses]
        return Problem(state.with_rows(free, outcomes), Truth.of(outcomes, payoffs))
