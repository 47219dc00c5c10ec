"""A picture of a learned prior against its table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bed_envs.core.model import systematic
from bed_envs.predictors.learned.draws import DrawTable
from bed_envs.support.errors import BedError, check_int, unknown
from bed_envs.support.figures import COLOURS, literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN, MOST_SHOWN = 4, 10  # columns
DOTS, BINS = 600, 30


def plot_against(drawn: Tensor, table: DrawTable, labels: list[str], columns: list[str] | None) -> Figure:
    """Histograms of `drawn (M, V)` and of the table on the diagonal, and each pair of columns below it."""
    from matplotlib.figure import Figure

    if columns is None:
        varying = [label for label, column in zip(labels, table.flat.T, strict=True) if column.amin() < column.amax()]
        columns = varying[:: max(len(varying) // SHOWN, 1)][:SHOWN]
    for name in set(map(str, columns)) - set(labels):
        raise BedError(unknown("column", name, labels))
    count, places = (
        check_int("the number of columns", len(columns), 1, MOST_SHOWN),
        [labels.index(str(c)) for c in columns],
    )
    rows = table.flat[systematic(table.weights[None], DOTS, 0.5)[0]]
    figure = Figure((2.1 * count + 0.6, 2.1 * count + 0.6), layout="constrained")
    grid = figure.subplots(count, count, squeeze=False, sharex="col")
    for (row, column), axes in np.ndenumerate(grid):
        x, y = places[column], places[row]
        if column == row:
            _histograms(axes, drawn[:, x], table.flat[:, x], table.weights)
        elif column < row:
            for some, colour in ((rows, COLOURS[7]), (drawn[:DOTS], COLOURS[0])):
                axes.scatter(some[:, x], some[:, y], s=5, c=colour, alpha=0.5, linewidths=0)
        axes.set(
            visible=column <= row,
            xlabel=literal(labels[x]) * (row == count - 1),
            ylabel=literal(labels[y]) * (column == 0),
        )
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right", frameon=False)
    return figure


def _histograms(axes: Any, drawn: Tensor, column: Tensor, weights: Tensor) -> None:
    edges = np.histogram_bin_edges(column, BINS)
    axes.hist(column, edges, weights=weights, color=COLOURS[7], alpha=0.6, label="table")
    axes.hist(
        drawn, edges, weights=torch.full_like(drawn, 1 / len(drawn)), histtype="step", color=COLOURS[0], label="learned"
    )
    axes.set_yticks([])
