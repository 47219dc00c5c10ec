"""An item bank: a row for each item, with the parameters of its response curve."""

import numpy as np
import pandas as pd

from bed_envs.data.tables import Table, plain
from bed_envs.support.files import PathLike

_PARAMETERS = {  # what each is called, its range, and its value in a bank without it
    "a": ("discrimination", 0, 100, None),
    "b": ("difficulty", -100, 100, None),
    "c": ("chance of a lucky guess", 0, 1, 0.0),
    "d": ("highest chance", 0, 1, 1.0),
}
_GUESSING = ("g", "u")  # mirt's names for c and d


def read_items(data: PathLike | pd.DataFrame, sheet: str | None = None) -> tuple[np.ndarray, list[str] | None]:
    """Each item's a, b, c and d `(N, 4)`, and the items' names if a column called item, id or name tells them apart."""
    table = Table.read(data, ["a", "b"], sheet=sheet)
    columns = {plain(name): name for name in table.fields}
    columns = {name: columns[alias] for name, alias in zip("cd", _GUESSING, strict=True) if alias in columns} | columns
    items = np.empty((len(table), 4), np.float32)
    for place, (name, (meaning, low, high, default)) in enumerate(_PARAMETERS.items()):
        if default is not None and name not in columns:
            items[:, place] = default
            continue
        column = table.find(columns.get(name, name))
        items[:, place] = values = table.results(column).values
        for row in np.flatnonzero(np.isnan(values)):
            raise table.fault(row, column, f"the item's {meaning} is missing. Fill it in, or remove the item.")
        for row in np.flatnonzero((values < low) | (values > high)):
            problem = "is negative" if values[row] < low == 0 else f"is outside {low} to {high}"
            raise table.fault(row, column, f"the {meaning} {values[row]:g} {problem}. Mend it, or remove the item.")
    for row in np.flatnonzero(items[:, 2] > items[:, 3]):
        raise table.fault(row, columns["c"], "the chance of a lucky guess is above the highest chance, d. Mend it.")
    labels = [table.fields[columns[name]] for name in ("item", "id", "name") if name in columns]
    return items, next((field.text.tolist() for field in labels if field.distinct == len(table)), None)
