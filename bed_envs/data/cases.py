"""A table of past cases: a row is a patient, one column the diagnosis, and each other column a test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bed_envs.data.encoding import Column
from bed_envs.data.inputs import left_out
from bed_envs.data.numerals import NO_VALUE, Field
from bed_envs.data.tables import NOT_MEASURED, Names, Table
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike

MAX_LEVELS = 32
_NO_LABEL = NO_VALUE | {"?", "missing"}  # "none" and "-" are findings in a column of labels
Source = PathLike | pd.DataFrame


@dataclass(frozen=True, eq=False)
class Test:
    """A column, and its results as scores: their ranks among the training cases, centred and scaled.

    `values (U,)` are the numbers that it has taken, or the places of its labels, and `scores (U,)` rise with them.
    """

    column: Column
    values: np.ndarray
    scores: np.ndarray

    @classmethod
    def ranking(cls, column: Column, results: np.ndarray) -> "Test":
        """The test whose training cases had these `results (n,)`."""
        known = np.append(results[~np.isnan(results)], range(len(column.levels)))
        values, counts = np.unique(known, return_counts=True)
        if not len(values):
            raise BedError(f"No training case has a result in the column {column.name!r}. Ignore it.")
        ranks = (2 * counts.cumsum() - counts) / len(known) - 1
        deviation = np.sqrt(np.average(ranks**2, weights=counts))
        return cls(column, values, ranks / max(deviation, 0.3))

    def score(self, results: np.ndarray) -> np.ndarray:
        """The scores `(n,)` of `results (n,)`, NaN where there is none."""
        return np.where(np.isnan(results), np.nan, np.interp(results, self.values, self.scores)).astype(np.float32)

    def measure(self, cell: object) -> float:
        """The score of one result as a user gave it."""
        table = Table(pd.DataFrame({self.column.name: [cell], "": [0]}))
        return float(self.score(_results(table, self.column))[0])


class Cases(NamedTuple):
    """Patients' `scores (n, N)`, NaN for a test that one lacks, and the places `(n,)` of their `diagnoses`."""

    scores: np.ndarray
    diagnoses: np.ndarray


class Archive(NamedTuple):
    """The N tests, the K diagnoses, the cases of "train", "validation" and "test", and notes for the user."""

    tests: list[Test]
    classes: list[str]
    splits: dict[str, Cases]
    notes: list[str]


def read_cases(
    tables: Sequence[Table], outcome: str | int, priced: Sequence[str], ignore: Names, categorical: Names
) -> Archive:
    """Split each class of the first table: a fifth for validation, and a fifth for the test unless a second is."""
    table, label = tables[0], tables[0].find(outcome)
    names = [name for name in table.fields if name not in [label, *table.select(ignore)]]
    labelled = table.select(categorical) + table.categorical
    unused = left_out(table, names, [*table.select(priced), *labelled])
    columns = [_column(tables, name, name in labelled) for name in names if name not in unused]
    if not columns:
        raise BedError(" ".join(["The table has no test whose results vary.", *unused.values()]))
    classes = _column(tables, label, True)
    if len(classes.levels) < 2:
        raise BedError(f"The column {label!r} has the values {classes.levels}. A diagnosis needs at least two.")
    results = np.vstack([np.column_stack([_results(each, column) for column in columns]) for each in tables])
    diagnoses = np.concatenate([_results(each, classes) for each in tables])
    usable = ~np.isnan(diagnoses) & ~np.isnan(results).all(1)
    notes = [*table.notes, *unused.values()]
    if not usable.all():
        notes.append(f"Left out {(~usable).sum()} rows that lack a diagnosis, or have no test's result.")
    rows = _split(np.where(usable, diagnoses, np.nan), classes, len(table))
    tests = [Test.ranking(column, each) for column, each in zip(columns, results[rows["train"]].T, strict=True)]
    scores = np.column_stack([test.score(each) for test, each in zip(tests, results.T, strict=True)])
    splits = {name: Cases(scores[part], diagnoses[part].astype(np.int64)) for name, part in rows.items()}
    return Archive(tests, classes.levels, splits, notes)


def _column(tables: Sequence[Table], name: str, categorical: bool) -> Column:
    """A column of numbers, or one with the labels that any of the tables has."""
    fields = [table.fields[table.find(name)] for table in tables]
    filled = ~fields[0].says(NOT_MEASURED)
    if not categorical and np.isfinite(fields[0].values).sum() > filled.sum() / 2:
        return Column(name, unit=fields[0].unit)
    labels = np.concatenate([field.text[~field.says(_NO_LABEL)] for field in fields])
    column = Column.fit(name, Field(labels, np.full(len(labels), np.nan)), True)
    if len(column.levels) > MAX_LEVELS:
        raise BedError(f"The column {name!r} has {len(column.levels):,} labels, above the limit of {MAX_LEVELS}.")
    return column


def _results(table: Table, column: Column) -> np.ndarray:
    """A column's numbers `(n,)`, or the places of its labels; NaN where a case lacks one."""
    name = table.find(column.name)
    if not column.levels:
        return table.results(name).values
    field = table.fields[name]
    codes, lacking = column.codes(field), field.says(_NO_LABEL)
    for row in np.flatnonzero((codes < 0) & ~lacking):
        raise table.fault(row, name, f"{field.text[row]!r} is not among the known values, {column.levels}.")
    return np.where(lacking, np.nan, codes)


def _split(diagnoses: np.ndarray, classes: Column, own: int) -> dict[str, np.ndarray]:
    """Each split's rows. The first `own` rows are shuffled and shared out by class, and any others are the test."""
    order = np.random.RandomState(0).permutation(own)
    is_given = own < len(diagnoses)
    part = np.full(len(diagnoses), "test", object)
    for place, label in enumerate(classes.levels):
        rows = order[diagnoses[order] == place]
        if len(rows) < 3:
            raise BedError(
                f"The class {label!r} of {classes.name!r} has {len(rows)} cases, too few to split for training, "
                "validation and testing. Each needs at least 3: add cases, or merge it with another class."
            )
        fifth = max(len(rows) // 5, 1)
        part[rows[:fifth]] = "validation"
        part[rows[fifth : None if is_given else -fifth]] = "train"
    mixed = np.append(order, range(own, len(diagnoses))).astype(int)
    mixed = mixed[~np.isnan(diagnoses[mixed])]
    return {name: mixed[part[mixed] == name] for name in ("train", "validation", "test")}
