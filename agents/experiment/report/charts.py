"""The charts of the HTML reports, as data URLs. They hold none of the user's text, whose script a font may lack."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bed_agents.experiment.answers import Backtest, Prospect
from bed_agents.experiment.report.history_wording import interval
from bed_envs.support.figures import COLOURS, save_figure

_BLUE, _ORANGE, _PALE, _GREY = COLOURS[0], COLOURS[1], COLOURS[5], COLOURS[7]
_MARKER_AREA = 18
_MANY_POINTS = 300  # more than this are drawn as pixels, to keep the page small
_BINS = 30
_FIGURE_SIZE = 6.4, 4.0  # in inches, of a chart that is saved alone
_REGRET_AXIS = -0.03, 1.15  # its ends, as multiples of the highest mean regret
_WHISKER = 5  # interquartile ranges beyond a quartile
_TAILS = 0.005, 0.995  # the ends of a histogram
WeightedValues = tuple[np.ndarray, np.ndarray]  # values `(S,)` and their probabilities


def best_so_far(scores: np.ndarray, is_feasible: np.ndarray, minimize: bool) -> str:
    """Each result in turn, and the best so far of those within the limits."""
    axes, turn = _new_axes("result number"), np.arange(1, len(scores) + 1)
    points = {"s": _MARKER_AREA, "rasterized": len(turn) > _MANY_POINTS}
    best = (np.fmin if minimize else np.fmax).accumulate(np.where(is_feasible, scores, np.nan))
    axes.step(turn, best, where="post", color=_ORANGE, label="best so far")
    axes.scatter(turn[is_feasible], scores[is_feasible], c=_BLUE, label="result", zorder=3, **points)
    if not is_feasible.all():
        outside = ~is_feasible
        axes.scatter(turn[outside], scores[outside], c=_GREY, marker="x", label="outside the limits", **points)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _data_url(axes)


def cross_validation(checks: pd.DataFrame) -> str:
    """Each result against its prediction from the others, from `Experiment.cross_validate`."""
    axes, measured, many = _new_axes("measured"), checks["measured"], len(checks) > _MANY_POINTS
    axes.vlines(measured, checks["low"], checks["high"], _PALE, alpha=0.6, label="90% interval", rasterized=many)
    axes.scatter(measured, checks["mean"], _MARKER_AREA, _BLUE, label="predicted", rasterized=many, zorder=3)
    ends = measured.min(), measured.max()
    axes.plot(ends, ends, "--", color=_GREY, label="perfect")
    return _data_url(axes)


def gains(prospect: Prospect) -> str:
    """What further runs are expected to gain, beside their price."""
    axes, runs = _new_axes("further runs"), np.arange(len(prospect.gains) + 1)
    axes.plot(runs, [0, *prospect.gains], color=_BLUE, label="expected gain")
    if prospect.price is not None:
        axes.plot(runs, prospect.price * np.array([0, *prospect.costs]), "--", color=_ORANGE, label="their price")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _data_url(axes)


def backtest(replays: Backtest) -> str:
    """The replays' regret against the number of runs, with and without the past."""
    return _data_url(_backtest_axes(replays))


def save_backtest(replays: Backtest, path: Path) -> None:
    """Write that chart as a figure of its own."""
    axes = _backtest_axes(replays)
    axes.figure.set_size_inches(_FIGURE_SIZE)
    axes.set_title(f"Past campaigns replayed: {len(replays.campaigns)}. Means and 95% intervals", fontsize=10)
    axes.legend(frameon=False)
    save_figure(axes.figure, path)


def _backtest_axes(replays: Backtest) -> Any:
    axes, runs = _new_axes("runs"), 1 + np.arange(replays.with_past.shape[1])
    curves = (replays.with_past, "with the past", _BLUE), (replays.without_past, "without it", _ORANGE)
    for regrets, label, colour in curves:
        axes.plot(runs, regrets.mean(0), "o-", markersize=3, color=colour, label=label)
        if len(regrets) > 1:
            axes.fill_between(runs, *interval(regrets), color=colour, alpha=0.2, linewidth=0)
    if replays.runs_to_plan:
        axes.axvline(replays.runs_to_plan, linestyle="--", color=_GREY, label="runs to plan")
    highest = max(replays.with_past.mean(0).max(), replays.without_past.mean(0).max(), 1)
    axes.set(ylabel="regret (0: best row, 1: median)", ylim=highest * np.array(_REGRET_AXIS))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes


def marginal(prior: WeightedValues | None, posterior: WeightedValues) -> str:
    """One unknown's prior and posterior: a pair of bars for each value if it has few, and otherwise histograms."""
    first = prior or posterior
    axes, levels = _new_axes("value"), np.unique(first[0])
    edges = np.histogram_bin_edges([*_bulk(*first), *_bulk(*posterior)], _BINS)
    series = [(prior, "prior", _GREY, -1)] if prior else []
    for (values, weights), label, colour, side in [*series, (posterior, "posterior", _BLUE, 1)]:
        if 1 < len(levels) <= _BINS:
            width = max(0.4 * np.diff(levels).min(), np.ptp(levels) / 100)
            chances = (values == levels[:, None]) @ weights
            axes.bar(levels + side * width / 2, chances, width, color=colour, label=label)
        else:
            chances, _ = np.histogram(values, edges, weights=weights)
            axes.stairs(chances, edges, fill=True, alpha=0.6, color=colour, label=label)
    axes.set_ylabel("probability")
    axes.locator_params("x", nbins=6)
    return _data_url(axes)


def _bulk(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The range to draw: all but the tails, and less of tails so heavy, as a ratio's, that they would hide the rest."""
    low, high, first, third = np.quantile(values, [*_TAILS, 0.25, 0.75], weights=weights, method="inverted_cdf")
    reach = _WHISKER * (third - first) or np.inf
    return max(low, first - reach), min(high, third + reach)


def expected_utilities(utilities: list[float]) -> str:
    """The expected utility of the best decision after 0, 1, 2, ... results."""
    axes = _new_axes("results so far")
    axes.plot(utilities, "o-", color=_BLUE, markersize=4, label="expected utility of the best decision")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _data_url(axes)


def _new_axes(xlabel: str) -> Any:
    axes = Figure((4.8, 3.2), layout="constrained").subplots()
    axes.set_xlabel(xlabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _data_url(axes: Any) -> str:
    """The finished chart, with its legend, as an SVG image in a URL."""
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
