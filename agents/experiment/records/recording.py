"""Entering results: checking them, and finding or making the row that they belong in."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.answers import Suggestion
from bed_agents.experiment.records.ledger import FAILED, Ledger
from bed_agents.experiment.records.matching import agreement, difference, read_case, refuse_near_labels
from bed_agents.experiment.setup import Setup
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.support.errors import BedError, check_choice, check_number

Run = int | Suggestion | Mapping[str, Any]
Outcome = float | Mapping[str, float | None]


def checked_results(setup: Setup, ledger: Ledger, run: Run, outcome: Outcome | None) -> dict[str, float]:
    """A number or a mapping as results by column, NaN where there is none. A number is for the assay that was asked."""
    if not isinstance(outcome, Mapping | pd.Series):
        asked_cheap = isinstance(run, Integral) and int(run) in ledger.screening
        name = run.assay if isinstance(run, Suggestion) else setup.cheap if asked_cheap else None
        if outcome is not None:
            check_number("The outcome (use fail() for a failed run)", outcome)
        outcome = {name or setup.goal.outcome: outcome}
    results, known = {}, [screen.column for screen in setup.goal.screens]
    for given, value in outcome.items():
        name = ledger.table.find(given)
        check_choice("outcome", name, setup.outcomes + known)
        lacking = value is None or (np.ndim(value) == 0 and pd.isna(value))
        results[name] = math.nan if lacking else check_number(f"The {name}", value, -MAX_MAGNITUDE, MAX_MAGNITUDE)
    for name in results.keys() & known:
        if not np.isclose(results.pop(name), ledger.table.numbers(name), rtol=1e-6, atol=0).any():
            raise BedError(f"The table gave {name!r} for every row, so it is a condition and no outcome to tell.")
    return results


def row_number(ledger: Ledger, run: object) -> int:
    """The row of a suggestion or a number. A suggestion from another copy of the experiment is found by its values."""
    row = run.row if isinstance(run, Suggestion) else run
    if (
        isinstance(run, Suggestion)
        and run.values
        and (run.row >= len(ledger) or ledger.conditions(run.row) != run.values)
    ):
        rows: list[int] = (
            ledger.rows_with(run.values).tolist() if run.values.keys() <= ledger.table.fields.keys() else []
        )
        if not rows:
            raise BedError("This experiment has no row with that suggestion's values. Tell its .values instead.")
        row = rows[0]
    if isinstance(row, bool) or not isinstance(row, Integral) or not 0 <= int(row) < len(ledger):
        raise BedError(f"Expected a suggestion, or a row from 0 to {len(ledger) - 1}, not {run!r}.")
    return int(row)


def rows_meant(
    setup: Setup, ledger: Ledger, run: Mapping[str, Any], new: bool
) -> tuple[list[int], dict[str, str], str]:
    """The rows that have a run's conditions, its cells, and how it differs from the nearest row if there are none."""
    columns = setup.encoding.inputs + ([setup.encoding.treatment] if setup.encoding.treatment else [])
    record = read_case(run, columns, ledger.table, "The run", new_levels=not setup.space)
    record = {name: "" if name in ledger.results else cell for name, cell in record.items()}
    if not new:
        refuse_near_labels(record, columns)
    if not len(ledger):
        return [], record, ""
    agrees = agreement(ledger, record, columns)
    return np.flatnonzero(np.all(list(agrees.values()), 0)).tolist(), record, difference(ledger, record, agrees)


def row_to_correct(setup: Setup, ledger: Ledger, run: Run) -> int:
    """The one row that `run` means, which must have a result or have failed."""
    rows = (
        rows_meant(setup, ledger, run, False)[0] if isinstance(run, Mapping | pd.Series) else [row_number(ledger, run)]
    )
    rows = [row for row in rows if not ledger.has_room(setup.outcomes)[row]]
    if not rows:
        raise BedError("That run has no result to correct. Use tell() for a new one.")
    if len(rows) > 1:
        raise BedError(f"The rows {rows} all have those conditions. Give the number of the one to correct.")
    return rows[0]


def place(setup: Setup, ledger: Ledger, run: Run, names: list[str], new: bool) -> tuple[int, str]:
    """The row for a run's results in the columns `names`: a blank one, pending first, or else one that is added.

    Also returns a note if the run is from outside the table.
    """
    room, note = ledger.has_room(names), ""
    if not isinstance(run, Mapping | pd.Series):
        row = row_number(ledger, run)
        if room[row] or (ledger.failed[row] and all(np.isnan(ledger.results[name][row]) for name in names)):
            return row, note
        if names == [FAILED]:
            if ledger.failed[row]:
                return row, note
            raise BedError(
                f"Row {row} has a result already, so it can't be marked as failed. Remove it with correct()."
            )
        return ledger.add([ledger.conditions(row)])[0], note
    rows, record, differs = rows_meant(setup, ledger, run, new)
    if blank := [row for row in rows if room[row]]:
        return min(blank, key=lambda row: row not in ledger.pending), note
    if rows:  # a replicate has the cost and the spelling of its design
        unused = {name for name in ledger.conditions(rows[0]) if not record[name] and name != setup.cost}
        screened = {screen.column for screen in setup.goal.screens}
        record = {name: cell for name, cell in ledger.conditions(rows[0]).items() if name not in unused - screened}
    elif not new and (not setup.space or ledger.pending):
        note = f"Row {len(ledger)} was added, since no row has these conditions: {differs}."
    return ledger.add([record])[0], note
