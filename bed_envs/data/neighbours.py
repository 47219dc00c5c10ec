"""Each row's nearest neighbours in a table of numbers or of molecules. They are built once, and cached on disk."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import embedding_bag
from tqdm.auto import tqdm

from bed_envs.data.encoding import Encoding
from bed_envs.data.pools import remembered
from bed_envs.data.tables import NOT_MEASURED, Table, plain
from bed_envs.support.errors import check_int

MAX_NEIGHBOURS = 200
_HIT, _MISS = {"true", "yes", "hit", "active"}, {"false", "no", "miss", "inactive"}
_BLOCK = 64  # molecules whose fingerprints fit the processor's cache


class Neighbourhood(NamedTuple):
    """A pool's `designs (N, D)`, each row's `nearest (N, k)` rows, nearest first, and their `likeness (N, k)`."""

    designs: np.ndarray
    nearest: np.ndarray
    likeness: np.ndarray  # from 0 to 1: Tanimoto's similarity between molecules, and 1 between rows of numbers


def read_neighbourhood(table: Table, skip: list[str], count: int, scale: bool) -> tuple[Neighbourhood, list[str]]:
    """The neighbours by a column called smiles, or else by the columns outside `skip`; and notes for the user.

    With `scale`, each column of numbers is first scaled to 0..1.
    """
    count = min(count, check_int("the number of rows", len(table), 2) - 1)
    if molecules := [name for name in table.fields if plain(name) == "smiles" and name not in skip]:
        unused = Encoding.informative(table, skip + molecules)
        notes = [f"Neighbours are found by {molecules[0]!r} alone, so {unused} are not used."] if unused else []
        key = _digest("\n".join(table.fields[molecules[0]].text).encode()), count
        return Neighbourhood(*remembered(key, lambda: _of_molecules(table, molecules[0], count))), table.notes + notes
    encoding, notes = Encoding.fit(table, skip)
    designs = encoding.designs(table)
    spans = [1.0 if scale or column.levels else column.high - column.low for column in encoding.inputs]
    points = designs * np.repeat(spans, encoding.widths)
    (nearest,) = remembered((_digest(points.tobytes()), points.shape, count), lambda: [nearest_points(points, count)])
    return Neighbourhood(designs, nearest, np.ones(nearest.shape, np.float32)), notes


def read_hits(table: Table, column: str) -> np.ndarray:
    """A column of results `(N,)`: 1 for a hit, 0 for a miss, and NaN for a row that has not been tested."""
    field = table.fields[column]
    hit, miss = (field.values == 1) | field.says(_HIT), (field.values == 0) | field.says(_MISS)
    for row in np.flatnonzero(~(hit | miss | field.says(NOT_MEASURED - {"-", "none"}))):
        raise table.fault(row, column, f"{field.text[row]!r} is not 0 or 1. Write 1 for a hit, and 0 for a miss.")
    return np.where(hit | miss, hit, np.nan).astype(np.float32)


def nearest_points(points: np.ndarray, count: int) -> np.ndarray:
    """The `count` other rows `(N, count)` nearest to each of `points (N, D)`, by Euclidean distance."""
    from sklearn.neighbors import NearestNeighbors

    order = _shuffled(len(points))
    index = NearestNeighbors(n_neighbors=count + 1).fit(points[order])
    blocks = _progress(np.split(points, range(1024, len(points), 1024)), "neighbours")
    found = order[np.vstack([index.kneighbors(block, return_distance=False) for block in blocks])]
    itself_last = np.argsort(found == np.arange(len(points))[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, itself_last[:, :count], 1).astype(np.int32)


def _of_molecules(table: Table, column: str, count: int) -> Neighbourhood:
    from bed_envs.data import chemistry

    bits, designs = [], []
    for row, smiles in enumerate(_progress(table.fields[column].text, "fingerprints")):
        try:
            on, sketch = chemistry.fingerprint(smiles)
        except ValueError as error:
            raise table.fault(row, column, f"{error}. Mend it, or remove the row.") from error
        bits.append(on)
        designs.append(sketch.astype(np.float32))
    return Neighbourhood(np.stack(designs), *_most_alike(bits, chemistry.BITS, count))


def _most_alike(bits: list[np.ndarray], width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each set's `count` most similar other sets `(N, count)`, and Tanimoto's similarity to them."""
    order = _shuffled(len(bits))
    sets = [torch.from_numpy(bits[row]).long() for row in order]
    sizes, members = torch.tensor([len(each) for each in sets]), torch.cat(sets)
    starts = sizes.cumsum(0) - sizes
    nearest, likeness = np.empty((len(bits), count), np.int32), np.empty((len(bits), count), np.float32)
    for start in _progress(range(0, len(bits), _BLOCK), "neighbours"):
        block = slice(start, start + _BLOCK)
        dense = torch.zeros(width, len(sets[block]))
        for place, each in enumerate(sets[block]):
            dense[each, place] = 1
        shared = embedding_bag(members, dense, starts, mode="sum").T.contiguous()  # a sparse product, (block, N)
        similarity = shared / (sizes.float() + sizes[block, None].float()).sub_(shared)
        similarity.diagonal(start).fill_(-1)
        top = similarity.topk(count)
        nearest[order[block]], likeness[order[block]] = order[top.indices.numpy()], top.values.numpy()
    return nearest, likeness


def _shuffled(count: int) -> np.ndarray:
    """A fixed order in which to break ties, since a file's own order may follow the results."""
    return np.random.RandomState(0).permutation(count)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _progress(items: Iterable, what: str) -> Iterable:
    return tqdm(items, what, leave=False, delay=1)
