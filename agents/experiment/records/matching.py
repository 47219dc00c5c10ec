"""Finding the row that a user means, when they give a run by its conditions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.records.table_ledger import TableLedger
from bed_envs.data.encoding import Column
from bed_envs.data.tables import Table, plain
from bed_envs.support.errors import BedError

_SAME_NUMBER = 1e-6  # relative; float32 and a spreadsheet's rounding stay within it


def read_case(source: Any, columns: list[Column], table: Table, what: str, new_levels: bool) -> dict[str, str]:
    """One row's cells under the table's own column names, with its input `columns` checked."""
    if not columns:  # every case is alike
        return dict.fromkeys(table.fields, "")
    try:
        source = pd.DataFrame([dict(source)]) if isinstance(source, Mapping | pd.Series) else source
        case = Table.read(source, [column.name for column in columns])
        if len(case) != 1:
            raise BedError(f"it has {len(case)} rows, and must have one.")
        cells = {plain(name): value for name, value in case.record(0).items()}
        for column in columns:
            code = column.codes(case.fields[case.find(column.name)])[0]
            if code >= 0:
                cells[plain(column.name)] = column.levels[code]
            elif not (new_levels and column.levels and cells[plain(column.name)]):
                column.encode(case)
    except BedError as error:
        raise BedError(f"{what}: {error}") from error
    return {name: cells.get(plain(name), "") for name in table.fields}


def agreement(ledger: TableLedger, record: Mapping[str, str], columns: list[Column]) -> dict[str, np.ndarray]:
    """For each condition that `record` gives, the rows `(n,)` that have it too."""
    given = {name: cell for name, cell in record.items() if cell and name not in ledger.results}
    case, labelled = Table(pd.DataFrame([given])), {plain(column.name): column for column in columns if column.levels}
    agrees = {}
    for name, cell in given.items():
        cells, told = ledger.table.fields[name], case.fields[name]
        if column := labelled.get(plain(name)):
            agrees[name] = column.codes(cells) == column.codes(told)[0]
        else:
            agrees[name] = (cells.text == cell) | _same_number(cells.values, told.values[0])
    return agrees


def refuse_near_labels(record: Mapping[str, str], columns: list[Column]) -> None:
    """Raise if a label differs from a known one by letter case or spaces alone. Case can matter, as in SMILES."""
    cells = {plain(name): cell for name, cell in record.items()}
    for column in columns:
        cell = cells[plain(column.name)]
        for level in column.levels if cell not in column.levels else []:
            if plain(level) == plain(cell):
                raise BedError(
                    f"The run has {column.name}={cell!r}, where the table has {level!r}. "
                    "Spell it that way, or pass new=True if it is another level."
                )


def difference(ledger: TableLedger, record: Mapping[str, str], agrees: Mapping[str, np.ndarray]) -> str:
    """How `record` differs from the row that is most like it, in words."""
    told, distance = Table(pd.DataFrame([{name: record[name] for name in agrees}])).fields, np.zeros(len(ledger))
    for name, agreeing in agrees.items():
        values = ledger.table.fields[name].values
        span = pd.Series(values).max() - pd.Series(values).min()
        distance += ~agreeing * np.fmin(abs(values - told[name].values[0]) / (span or np.nan), 1)
    row = int(distance.argmin())
    cells = ledger.table.record(row)
    return ", ".join(f"{name}={record[name]} (row {row} has {cells[name]})" for name in agrees if not agrees[name][row])


def _same_number(values: np.ndarray, value: float) -> np.ndarray:
    """The cells at the number nearest to `value`, if that is within rounding, and far nearer than any other."""
    gaps = np.nan_to_num(abs(values - value), nan=np.inf)
    nearest = gaps.min(initial=np.inf)
    others = gaps[gaps > nearest].min(initial=np.inf)
    return (gaps == nearest) & (nearest <= _SAME_NUMBER * abs(value)) & (nearest <= 1e-3 * others)
