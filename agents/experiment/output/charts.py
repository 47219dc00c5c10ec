"""The report's charts. They hold none of the user's text, which the browser sets around them in any script."""

import base64
import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bed_agents.experiment.answers import Prospect
from bed_envs.support.figures import COLOURS

_MANY = 300  # more points than this are drawn as pixels, to keep the page small


def progress(scores: np.ndarray, within: np.ndarray, minimize: bool) -> str:
    """Each result in turn, and the best so far of those `within` the limits."""
    axes, turn = new_axes("result number"), np.arange(1, len(scores) + 1)
    best = (np.fmin if minimize else np.fmax).accumulate(np.where(within, scores, np.nan))
    axes.step(turn, best, where="post", color=COLOURS[1], label="best so far")
    axes.scatter(turn[within], scores[within], 18, COLOURS[0], label="result", rasterized=len(turn) > _MANY, zorder=3)
    if not within.all():
        outside = turn[~within], scores[~within]
        axes.scatter(*outside, 18, COLOURS[7], marker="x", label="outside the limits", rasterized=len(turn) > _MANY)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return image(axes)


def cross_validation(checks: pd.DataFrame) -> str:
    """Each result against its prediction from the others."""
    axes, many = new_axes("measured"), len(checks) > _MANY
    axes.vlines(
        checks["measured"], checks["low"], checks["high"], COLOURS[5], alpha=0.6, label="90% interval", rasterized=many
    )
    axes.scatter(checks["measured"], checks["mean"], 18, COLOURS[0], label="predicted", rasterized=many, zorder=3)
    ends = checks["measured"].min(), checks["measured"].max()
    axes.plot(ends, ends, "--", color=COLOURS[7], label="perfect")
    return image(axes)


def gains(prospect: Prospect) -> str:
    """What further runs are expected to gain, beside their price."""
    axes, runs = new_axes("further runs"), np.arange(len(prospect.gains) + 1)
    axes.plot(runs, [0, *prospect.gains], color=COLOURS[0], label="expected gain")
    if prospect.price is not None:
        axes.plot(runs, prospect.price * np.array([0, *prospect.costs]), "--", color=COLOURS[1], label="their price")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return image(axes)


def new_axes(xlabel: str) -> Any:
    """The axes of a new chart."""
    axes = Figure((4.8, 3.2), layout="constrained").subplots()
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def image(axes: Any) -> str:
    """The figure as an address that holds it."""
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
