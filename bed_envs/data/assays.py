"""A table of candidates that were each measured by a cheap assay and by a dear one."""

import warnings

import numpy as np
import pandas as pd

from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Names, Table, plain
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike


def read_assays(
    data: PathLike | pd.DataFrame, cheap: str, dear: str, ignore: Names = (), sheet: str | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The candidates `(n, D)` in 0..1, as float32, and their `cheap (n,)` and `dear (n,)` results, as float64.

    A column called smiles becomes a few RDKit descriptors. A row that lacks a result is left out, with a warning. Rows
    come in the order of their inputs, since a file's own order may follow the results.
    """
    table = Table.read(data, [dear, cheap], as_text=ignore, sheet=sheet)
    assays = [table.find(cheap), table.find(dear)]
    if assays[0] == assays[1]:
        raise BedError(f"cheap and dear both name the column {assays[0]!r}. Give each assay its own.")
    skip = [*assays, *table.select(ignore)]
    molecules = [name for name in table.fields if plain(name) == "smiles" and name not in skip]
    parts, notes = [_descriptors(table, name) for name in molecules], list(table.notes)
    if not molecules or Encoding.informative(table, skip + molecules):
        encoding, notes = Encoding.fit(table, skip + molecules)
        parts.append(encoding.designs(table))
    results = [table.results(name) for name in assays]
    x, y = np.hstack(parts), np.stack([each.values for each in results])
    complete = ~np.isnan(y).any(0)
    if not complete.any():
        raise BedError(f"No row has both {assays[0]!r} and {assays[1]!r}. A replay needs both results of a candidate.")
    if not complete.all():
        notes.append(f"Left out {(~complete).sum()} rows that lack a result, the first being row {complete.argmin()}.")
    for note in notes + [note for each in results for note in each.notes]:
        warnings.warn(note, stacklevel=2)
    order = np.lexsort(x.T[::-1])
    rows = order[complete[order]]
    return x[rows], y[0, rows], y[1, rows]


def _descriptors(table: Table, column: str) -> np.ndarray:
    """The descriptors `(n, D)` that vary among a column's molecules, each scaled to 0..1."""
    from bed_envs.data import chemistry

    described = []
    for row, smiles in enumerate(table.fields[column].text):
        try:
            described.append(chemistry.descriptors(smiles))
        except ValueError as error:
            raise table.fault(row, column, f"{error}. Mend it, or remove the row.") from error
    values = np.array(described)
    varying = values[:, np.ptp(values, axis=0) > 0]
    return ((varying - varying.min(0)) / np.ptp(varying, axis=0)).astype(np.float32)
