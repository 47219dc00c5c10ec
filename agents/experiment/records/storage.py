"""An experiment's file, in every version."""

import hashlib
import json
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, model_validator

from bed_agents.experiment.records.goal import Goal, Limit
from bed_agents.experiment.records.ledger import Entry
from bed_agents.experiment.records.setup import Setup
from bed_agents.experiment.records.table_ledger import FAILED, TableLedger
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.data.encoding import Encoding
from bed_envs.data.space.space import Space
from bed_envs.data.tables import Table
from bed_envs.support.errors import BedError
from bed_envs.support.files import from_json, to_json, validated

KIND, VERSION = "bed-envs experiment", 3
Number = Annotated[float, Field(allow_inf_nan=False)]
Result = Annotated[Number, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)] | None
Amount = Annotated[Number, Field(ge=0)]
Count = Annotated[int, Field(ge=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Options(_Strict):
    """What a user may change from one day to the next."""

    agent_name: str
    seed: Count
    budget: Count | Amount | None
    price: Amount | None = None
    tolerance: Amount | None = None
    same: list[str] = []
    notes: list[str]


class _Column(_Strict):
    name: str
    levels: list[str]
    low: Number
    high: Number
    unit: str = ""


class _Encoding(_Strict):
    inputs: list[_Column]
    treatment: _Column | None


class _Limit(_Strict):
    column: str
    low: Number | None
    high: Number | None


class _Stamp(_Strict):
    row: Count
    outcome: str
    marks: Annotated[list[str], Field(min_length=1)]


class _Document(Options):
    """The fields with a default are those that an earlier version lacks."""

    format: str
    version: int
    outcome: str
    top: Annotated[int, Field(ge=1)]
    minimize: bool
    weights: dict[str, Number] = {}
    offsets: dict[str, Number] = {}
    limits: list[_Limit] = []
    screens: list[_Limit] = []
    target: dict[str, str] | None
    space: dict[str, Any] | None = None
    cost: str | None = None
    cheap: str | None = None
    cheap_cost: Annotated[Number, Field(gt=0)] | None = None
    encoding: _Encoding
    columns: Annotated[dict[str, list[str]], Field(min_length=1)]
    as_text: list[str] = []
    shown_as_percent: list[str] = []
    labels: list[Any] | None = None
    results: list[Result]
    other_results: dict[str, list[Result]] = {}
    failed: list[Count]
    pending: list[Count]
    screening: list[Count] = []
    stamps: list[_Stamp] = []
    lineage: str | None = None
    moved: dict[str, Count] = {}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        size, outcomes = len(next(iter(self.columns.values()))), {self.outcome: self.results, **self.other_results}
        lists: list[tuple[str, list[Any] | None]] = [
            *self.columns.items(),
            *(("results", each) for each in outcomes.values()),
            ("labels", self.labels),
        ]
        for name, values in lists:
            if values is not None and len(values) != size:
                raise ValueError(f"{name} has {len(values)} entries for {size} rows")
        listed = {"failed": self.failed, "pending": self.pending, "stamps": [each.row for each in self.stamps]}
        for name, rows in (listed | {"moved": [*self.moved.values()]}).items():
            if max(rows, default=-1) >= size:
                raise ValueError(f"{name} names row {max(rows)}, and there are {size} rows")
        needed = {self.outcome, *self.weights, *(limit.column for limit in self.limits), *filter(None, [self.cheap])}
        for name in needed ^ outcomes.keys() | {s.outcome for s in self.stamps} - {FAILED, *outcomes}:
            raise ValueError(f"the outcome {name!r} is in one place and missing from another")
        conditions = {*self.same, *self.offsets, *(each.column for each in self.screens), self.cost or self.outcome}
        for name in {*outcomes, *conditions, *self.as_text, *self.shown_as_percent} - self.columns.keys():
            raise ValueError(f"there is no column {name!r}")
        for row in self.failed:
            if self.results[row] is not None:
                raise ValueError(f"row {row} has a result, and is listed as failed")
        if (self.target is None) != (self.encoding.treatment is None) or (self.cheap is None) != (
            self.cheap_cost is None
        ):
            raise ValueError("target needs a treatment, and cheap needs cheap_cost")
        return self


class Stored(NamedTuple):
    """All of an experiment."""

    setup: Setup
    ledger: TableLedger
    options: Options


def serialise(setup: Setup, ledger: TableLedger, options: Options) -> bytes:
    """The file's content."""
    goal, table = setup.goal, ledger.table
    results = {name: _listed(ledger.results[name]) for name in setup.outcomes}
    content = options.model_dump() | {
        "outcome": goal.outcome,
        "minimize": goal.minimize,
        "weights": dict(goal.weights),
        "offsets": dict(goal.offsets),
        "limits": [_described(limit) for limit in goal.limits],
        "screens": [_described(limit) for limit in goal.screens],
        **{name: getattr(setup, name) for name in ("top", "target", "cost", "cheap", "cheap_cost")},
        "space": setup.space and setup.space.content,
        "encoding": setup.encoding.to_dict(),
        "columns": {name: field.text.tolist() for name, field in table.fields.items()},
        "as_text": [name for name, field in table.fields.items() if field.as_text],
        "shown_as_percent": table.shown_as_percent,
        "labels": table.index,
        "results": results.pop(goal.outcome),
        "other_results": results,
        "failed": np.flatnonzero(ledger.failed),
        "pending": ledger.pending,
        "screening": sorted(ledger.screening),
        "stamps": [{"row": row, "outcome": name, "marks": marks} for (row, name), marks in ledger.stamps.items()],
        "lineage": ledger.lineage,
        "moved": ledger.moved,
    }
    return to_json(KIND, VERSION, content).encode()


def parse(content: bytes, source: object) -> Stored:
    """The inverse of `serialise`, for files of any version. An error names `source`."""
    document = validated(_Document, from_json(content, KIND, VERSION, source), source)
    try:
        stored = Stored(
            _setup(document), _ledger(document), Options(**document.model_dump(include=set(Options.model_fields)))
        )
        stored.setup.runs_of(stored.ledger.table), stored.setup.covariates()
    except BedError as error:
        raise BedError(f"{source} is not valid. {error}") from error
    return stored


def _listed(values: np.ndarray) -> list[float | None]:
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _described(limit: Limit) -> dict[str, object]:
    low, high = _listed(np.array([limit.low, limit.high]))
    return {"column": limit.column, "low": low, "high": high}


def _setup(document: _Document) -> Setup:
    limits, screens = (
        [Limit(**each.model_dump(exclude_none=True)) for each in listed]
        for listed in (document.limits, document.screens)
    )
    return Setup(
        goal=Goal(document.outcome, document.minimize, document.weights, limits, screens, document.offsets),
        encoding=Encoding.from_dict(document.encoding.model_dump()),
        space=None if document.space is None else Space.read(document.space),
        **document.model_dump(include={"top", "target", "cost", "cheap", "cheap_cost"}),
    )


def _ledger(document: _Document) -> TableLedger:
    cells = pd.DataFrame(document.columns, dtype=object)
    table = Table(cells, as_text=document.as_text, shown_as_percent=document.shown_as_percent)
    if len(table) != len(document.results):
        raise BedError("A row of its columns is blank, or is no run.")
    table.index = document.labels
    results = {document.outcome: document.results, **document.other_results}
    failures = np.where(np.isin(np.arange(len(table)), document.failed), 1.0, np.nan)
    columns = {name: np.array(values, float) for name, values in results.items()} | {FAILED: failures}
    entries = {}
    for stamp in document.stamps:
        value = float(columns[stamp.outcome][stamp.row])
        entries[stamp.row, stamp.outcome] = Entry(tuple(stamp.marks), None if np.isnan(value) else value)
    return TableLedger(
        table,
        columns,
        pending=list(dict.fromkeys(document.pending)),
        screening=set(document.screening),
        moved=document.moved,
        entries=entries,
        lineage=document.lineage or hashlib.sha256(json.dumps(document.columns).encode()).hexdigest()[:16],
    )
