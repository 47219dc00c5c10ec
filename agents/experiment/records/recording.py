"""Entering results: checking them, and finding or making the row that they belong in."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.answers import Suggestion
from bed_agents.experiment.records.ledger import Row
from bed_agents.experiment.records.matching import agreement, difference, read_case, refuse_near_labels
from bed_agents.experiment.records.setup import Setup
from bed_agents.experiment.records.table_ledger import FAILED, TableLedger
from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.data.tables import plain
from bed_envs.support.errors import BedError, check_choice, check_number

Run = int | Suggestion | Mapping[str, Any]
Outcome = float | Mapping[str, float | None]


def checked_results(setup: Setup, ledger: TableLedger, run: Run, outcome: Outcome | None) -> dict[str, float]:
    """A number or a mapping as results by column, NaN where there is none. A number is for the assay that was asked."""
    if not isinstance(outcome, Mapping | pd.Series):
        asked_cheap = isinstance(run, Integral) and row_number(ledger, run) in ledger.screening
        name = run.assay if isinstance(run, Suggestion) else setup.cheap if asked_cheap else None
        if outcome is not None:
            check_number("The outcome (use fail() for a failed run)", outcome)
        outcome = {name or setup.goal.outcome: outcome}
    results = {}
    for given, value in outcome.items():
        name = ledger.table.find(given)
        check_choice("outcome", name, setup.outcomes + setup.goal.conditions)
        lacking = value is None or (np.ndim(value) == 0 and pd.isna(value))
        results[name] = math.nan if lacking else check_number(f"The {name}", value, -MAX_MAGNITUDE, MAX_MAGNITUDE)
    return results


def changed_conditions(ledger: TableLedger, row: int, told: Mapping[str, float]) -> dict[str, float]:
    """The conditions among what is `told` of a row that are not its own."""
    given = {name: value for name, value in told.items() if name not in ledger.results and not np.isnan(value)}
    return {name: v for name, v in given.items() if not math.isclose(v, ledger.table.numbers(name)[row], rel_tol=1e-6)}


def refuse_conditions(changed: Mapping[str, float]) -> None:
    """Raise if a result would change any conditions."""
    for name in changed:
        raise BedError(f"{name!r} is a condition, and no outcome to tell. If it is measured, name it under ignore.")


def row_number(ledger: TableLedger, run: object, correcting: bool = False) -> int:
    """The row of a suggestion or a number. A suggestion from another copy of the experiment is found by its values."""
    row = run.row if isinstance(run, Suggestion) else run
    if isinstance(row, bool) or not isinstance(row, Integral):
        raise BedError(f"Expected a suggestion, a row's number or a run's conditions, not {run!r}.")
    number = ledger.moved.get(row.mark, int(row)) if isinstance(row, Row) else int(row)
    if isinstance(run, Suggestion) and run.values:
        rows = ledger.rows_with(run.values).tolist() if run.values.keys() <= ledger.table.fields.keys() else []
        if not rows:
            raise BedError("This experiment has no row with that suggestion's values. Tell its .values instead.")
        return number if number in rows else rows[0]
    if not 0 <= number < len(ledger):
        raise BedError(f"Expected a suggestion, or a row from 0 to {len(ledger) - 1}, not {run!r}.")
    own = number if isinstance(row, Row) else ledger.renumbered.get(number, number)
    if own != number and (correcting or ledger.conditions(own) != ledger.conditions(number)):
        raise BedError(
            f"This copy's row {number} was saved as row {own}, since another copy had saved a row {number}. "
            "Give the run's conditions, or load the file again and use its numbers."
        )
    return own


def rows_meant(
    setup: Setup, ledger: TableLedger, run: Mapping[str, Any], new: bool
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


def row_to_correct(setup: Setup, ledger: TableLedger, run: Run) -> int:
    """The one row that `run` means, which must have a result or have failed."""
    if isinstance(run, Mapping | pd.Series):
        rows = rows_meant(setup, ledger, run, False)[0]
    else:
        rows = [row_number(ledger, run, correcting=True)]
    rows = [row for row in rows if not ledger.has_room(setup.outcomes)[row]]
    if not rows:
        raise BedError("That run has no result to correct. Use tell() for a new one.")
    if len(rows) > 1:
        raise BedError(f"The rows {rows} all have those conditions. Give the number of the one to correct.")
    return rows[0]


def place(setup: Setup, ledger: TableLedger, run: Run, told: Mapping[str, float], new: bool) -> tuple[int, str]:
    """The row for what is `told` of a run: a blank one, pending first, or else one that is added.

    Also returns a note if the run is from outside the table.
    """
    names = [name for name in told if name in ledger.results]
    room, note = ledger.has_room(names), ""
    if not isinstance(run, Mapping | pd.Series):
        row = row_number(ledger, run)
        changed = changed_conditions(ledger, row, told)
        if room[row] or (ledger.failed[row] and all(n == FAILED or np.isnan(ledger.results[n][row]) for n in names)):
            refuse_conditions(changed)
            return row, note
        if names == [FAILED]:
            raise BedError(f"Row {row} has a result, so it can't be marked as failed. Remove it with correct().")
        return ledger.add([{**ledger.conditions(row), **changed}])[0], note
    conditions = {name: value for name, value in told.items() if name not in names}
    given = {name: cell for name, cell in run.items() if plain(name) not in map(plain, conditions)}
    rows, record, differs = rows_meant(setup, ledger, given | conditions, new)
    if blank := [row for row in rows if room[row]]:
        return min(blank, key=lambda row: row not in ledger.pending), note
    if rows:  # a replicate has the cost and the spelling of its design
        unused = {name for name in ledger.conditions(rows[0]) if not record[name] and name != setup.cost}
        unused -= {*setup.goal.conditions}
        record = {name: cell for name, cell in ledger.conditions(rows[0]).items() if name not in unused}
    elif not new and (not setup.space or ledger.pending):
        note = f"Row {len(ledger)} was added, since no row has these conditions: {differs}."
    return ledger.add([record])[0], note
