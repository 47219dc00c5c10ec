"""A study's figures, each with a panel for every task."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from bed_envs.support.figures import escape_label, save_figure
from bed_eval.figures import style

_N_COLUMNS = 3
_LOWEST_SCALED = -1.0  # the scaled axis reaches at least so low
_MARGIN = 0.07  # and so far beyond its curves, as a share of their range


def write_figures(
    folder: Path,
    summary: pd.DataFrame,
    scores: pd.DataFrame,
    values: Mapping[Any, np.ndarray],
    learning: pd.DataFrame,
    is_scaled: bool = False,
) -> None:
    """Write the figures of scores, episodes and learning. `values` is `(seeds, episodes, T + 1)` by (env, agent).

    `learning` may have further agents, and its scores are on a suite's scale if `is_scaled`.
    """
    styles = _styles(summary["agent"])
    figures = {
        "scores": _scores_figure(summary, scores, styles) if len(summary) else None,
        "episodes": _episodes_figure(values, styles) if values else None,
        "learning": learning_figure(learning, is_scaled, summary["agent"]) if len(learning) else None,
    }
    for name, figure in figures.items():
        write_figure(folder, name, figure)


def write_figure(folder: Path, name: str, figure: Figure | None) -> None:
    """Save a figure as PNG and PDF. With none, remove what an earlier version of the study drew."""
    for path in (folder / f"{name}.png", folder / f"{name}.pdf"):
        if figure is None:
            path.unlink(missing_ok=True)
        else:
            save_figure(figure, path)


def profile_figure(standings: pd.DataFrame, profile: pd.DataFrame, first_agents: Iterable[str] = ()) -> Figure:
    """Each agent's interquartile mean over a suite, beside its performance profile. A line parts any tracks."""
    figure = Figure((10, 4), layout="constrained")
    ranking, shares = figure.subplots(1, 2, width_ratios=[2, 3])
    styles = _styles([*first_agents, *standings["agent"]])
    for height, row in enumerate(standings.itertuples()):
        line_style, curve = styles[row.agent], profile[profile["agent"] == row.agent]
        ranking.hlines(height, row.iqm_low, row.iqm_high, color=line_style["color"], linewidth=7, alpha=0.35)
        ranking.plot(row.iqm, height, **line_style)
        shares.step(curve["threshold"], curve["share"], markevery=(height, 25), markersize=5, **line_style)
    for track, rows in standings.reset_index(drop=True).groupby("track") if "track" in standings else ():
        top = rows.index.min() - 0.5
        ranking.axhline(top, color="black", linewidth=0.6)
        ranking.text(0.01, top, track, transform=ranking.get_yaxis_transform(), va="top", fontsize=8, style="italic")
    ranking.set_yticks(range(len(standings)), map(escape_label, standings["agent"]))
    ranking.set(xlabel="interquartile mean, with its 95% interval", ylim=(len(standings) - 0.5, -0.5))
    shares.set(xlabel="scaled score", ylabel="share of runs that reach it", ylim=(-0.03, 1.03))
    for axes in (ranking, shares):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    return figure


def _scores_figure(summary: pd.DataFrame, scores: pd.DataFrame, styles: Mapping[str, Any]) -> Figure:
    figure, panels = _panels(summary["env"], 1.1 + 0.3 * len(styles))
    for row in summary.itertuples():
        axes, height, line_style = panels[row.env], list(styles).index(row.agent), styles[row.agent]
        axes.plot(
            [row.mean_low, row.mean_high],
            [height] * 2,
            color=line_style["color"],
            linewidth=7,
            alpha=0.35,
            solid_capstyle="butt",
        )
        axes.plot(row.mean, height, "|", color="black", markersize=11)
        runs = scores["score"][(scores["env"] == row.env) & (scores["agent"] == row.agent)]
        axes.plot(runs, [height] * len(runs), ".", color=line_style["color"], markersize=5)
    for index, axes in enumerate(panels.values()):
        axes.set_yticks(
            range(len(styles)), [escape_label(agent) if index % _N_COLUMNS == 0 else "" for agent in styles]
        )
        axes.set_ylim(len(styles) - 0.5, -0.5)
    figure.supxlabel("final net utility, scaled where tasks are pooled: mean, 95% interval, each seed", fontsize=10)
    return figure


def _episodes_figure(values: Mapping[Any, np.ndarray], styles: Mapping[str, Any]) -> Figure:
    figure, panels = _panels(env for env, _ in values)
    for (env, agent), runs in values.items():
        curves = [(np.arange(runs.shape[2]), curve) for curve in runs.mean(1)]
        _draw_runs(panels[env], curves, agent, styles[agent])
        panels[env].set(xlabel="experiments", ylabel="net utility")
        panels[env].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _with_legend(figure)


def learning_figure(learning: pd.DataFrame, is_scaled: bool, first_agents: Iterable[str] = ()) -> Figure:
    """Validation scores by steps of training. The `first_agents` have the styles that they have in other figures."""
    figure, panels = _panels(learning["env"])
    styles = _styles([*first_agents, *learning["agent"]])
    for (env, agent), rows in learning.groupby(["env", "agent"], sort=False):
        curves = [(run["steps"].to_numpy(), run["score"].to_numpy()) for _, run in rows.groupby("seed")]
        _draw_runs(panels[env], curves, agent, styles[agent])
        panels[env].set(
            xlabel="steps of training", ylabel="scaled validation score" if is_scaled else "validation score"
        )
        panels[env].xaxis.set_major_formatter(EngFormatter(sep=""))
    for env, rows in learning.groupby("env") if is_scaled else ():
        for anchor in (0, 1):
            panels[env].axhline(anchor, color="black", linewidth=0.6, zorder=0)
        # An untrained agent may lie many units below 0, so the axis reaches only as far down as the curves' ends.
        ends = rows.groupby(["agent", "seed"])["score"].last()
        low, high = min(ends.min(), _LOWEST_SCALED), max(rows["score"].max(), 1)
        panels[env].set_ylim(low - _MARGIN * (high - low), high + _MARGIN * (high - low))
    return _with_legend(figure)


def _styles(agents: Iterable[str]) -> dict[str, Any]:
    """Each agent's style. The first, which is the user's own, lies on top."""
    return {agent: style(index) | {"zorder": 2 + 1 / (2 + index)} for index, agent in enumerate(dict.fromkeys(agents))}


def _draw_runs(
    axes: Any, curves: list[tuple[np.ndarray, np.ndarray]], agent: str, line_style: Mapping[str, Any]
) -> None:
    """The mean over the seeds, and each seed as a faint line."""
    x = curves[0][0]
    mean = np.mean([np.interp(x, *curve) for curve in curves], 0)
    for curve in curves:
        axes.plot(*curve, color=line_style["color"], alpha=0.3, linewidth=0.7)
    axes.plot(x, mean, label=escape_label(agent), markersize=4, markevery=max(len(x) // 10, 1), **line_style)


def _panels(envs: Iterable[str], height: float = 3.0) -> tuple[Figure, dict[str, Any]]:
    names = list(dict.fromkeys(envs))
    columns, rows = min(len(names), _N_COLUMNS), math.ceil(len(names) / _N_COLUMNS)
    figure = Figure((1.5 + 3.3 * columns, 0.4 + height * rows), layout="constrained")
    panels = {name: figure.add_subplot(rows, columns, index) for index, name in enumerate(names, 1)}
    for name, axes in panels.items():
        axes.set_title(escape_label(name))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    return figure, panels


def _with_legend(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(lines.values(), list(lines), loc="outside right center", frameon=False, fontsize=9)
    return figure
