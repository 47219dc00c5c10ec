"""The report on a live study. Its charts hold none of the user's text, which the browser sets around them."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.ticker import MaxNLocator

from bed_agents.experiment.live import wording
from bed_agents.experiment.live.translator import summary
from bed_agents.experiment.output.charts import image, new_axes
from bed_agents.experiment.output.templates import fill
from bed_envs.core.course import Course
from bed_envs.core.vocabulary import Unknowns
from bed_envs.support.figures import COLOURS
from bed_envs.support.numbers import written

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_CHARTS, _CHANCES, _BINS = 12, 20, 30  # at most
_STYLES = ("prior", COLOURS[7], -1), ("posterior", COLOURS[0], 1)  # the last is the side of a bar


def render(live: "Live", first: Course) -> str:
    """One HTML page on a study since its `first` state. Of many unknowns it shows those that have moved most."""
    prior, posterior = map(live.translator.unknowns, (first, live.progress.now))
    before, now, rows = summary(prior, 0.998), summary(posterior, 0.95), live.frame()
    values = posterior.values.expand(len(now), -1)
    is_chance = ((values == 0) | (values == 1)).all(1).numpy()
    moved = np.argsort(-(abs(now["mean"] - before["mean"]) / before["sd"].clip(1e-30)).to_numpy(), kind="stable")
    charted = np.sort(moved[~is_chance[moved]][:_CHARTS])
    likeliest = np.argsort(-now["mean"].to_numpy(), kind="stable")
    listed = np.sort(likeliest[is_chance[likeliest]][:_CHANCES])
    return fill(
        "live/report.html.jinja",
        shown=wording.shown,
        written=written,
        task=live.task.env_id,
        answer=wording.answer(live, live.translator.design_columns),
        known=live.progress.known,
        charts=[(now.iloc[place], _marginal(prior, posterior, place)) for place in charted],
        chances=[(now.index[place], before["mean"].iloc[place], now["mean"].iloc[place]) for place in listed],
        unlisted=len(now) - len(charted) - len(listed),
        progress=_progress([live.translator.standing(first)[1], *rows["expected_utility"]]),
        rows=live.progress.listed(),
    )


def _marginal(prior: Unknowns, posterior: Unknowns, place: int) -> str:
    """One unknown before and after: a bar for each value if it has few, and otherwise a histogram."""
    parts, axes = [_weighted(each, place) for each in (prior, posterior)], new_axes("value")
    levels = np.unique(parts[0][0])
    ends = [np.quantile(values, [0.005, 0.995], weights=weights, method="inverted_cdf") for values, weights in parts]
    edges = np.histogram_bin_edges(np.ravel(ends), _BINS)
    for (values, weights), (label, colour, side) in zip(parts, _STYLES, strict=True):
        if 1 < len(levels) <= _BINS:
            width = max(0.4 * np.diff(levels).min(), np.ptp(levels) / 100)
            chances = (values == levels[:, None]) @ weights
            axes.bar(levels + side * width / 2, chances, width, color=colour, label=label)
        else:
            chances, _ = np.histogram(values, edges, weights=weights)
            axes.stairs(chances, edges, fill=True, alpha=0.6, color=colour, label=label)
    axes.set_ylabel("probability")
    return image(axes)


def _weighted(unknowns: Unknowns, place: int) -> tuple[np.ndarray, np.ndarray]:
    """One unknown's values `(S,)` and their weights."""
    values, weights = (part.expand(len(unknowns.names), -1)[place] for part in (unknowns.values, unknowns.weights))
    return values.double().numpy(force=True), weights.double().numpy(force=True)


def _progress(utilities: list[float]) -> str:
    axes = new_axes("results so far")
    axes.plot(utilities, "o-", color=COLOURS[0], markersize=4, label="expected utility of the best decision")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image(axes)
