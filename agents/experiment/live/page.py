"""The report on a live study. Its charts hold none of the user's text, which the browser sets around them."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.ticker import MaxNLocator

from bed_agents.experiment.live import wording
from bed_agents.experiment.live.translator import summary
from bed_agents.experiment.output.charts import image, new_axes
from bed_agents.experiment.output.templates import fill
from bed_agents.experiment.output.wording import amount
from bed_envs.core.vocabulary import Unknowns
from bed_envs.support.figures import COLOURS

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_CHARTS, _CHANCES, _BINS = 12, 20, 30  # at most


def render(live: "Live", prior: Unknowns, posterior: Unknowns, first_utility: float) -> str:
    """One HTML page. Of many unknowns it shows those that have moved most."""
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
        amount=amount,
        task=live.task.env_id,
        answer=wording.answer(live, live.translator.design_columns),
        known=live.known,
        charts=[(now.iloc[place], _marginal(prior, posterior, place)) for place in charted],
        chances=[(now.index[place], before["mean"].iloc[place], now["mean"].iloc[place]) for place in listed],
        unlisted=len(now) - len(charted) - len(listed),
        progress=_progress([first_utility, *rows["expected_utility"]]),
        rows=list(rows.itertuples()),
    )


def _marginal(prior: Unknowns, posterior: Unknowns, place: int) -> str:
    """One unknown before and after: a bar for each value if it has few, and otherwise a histogram."""
    parts = [
        [part.expand(len(each.names), -1)[place].double().numpy(force=True) for part in (each.values, each.weights)]
        for each in (prior, posterior)
    ]
    ends = [np.quantile(values, [0.005, 0.995], weights=weights, method="inverted_cdf") for values, weights in parts]
    levels, axes = np.unique(parts[0][0]), new_axes("value")
    edges = np.histogram_bin_edges(np.ravel(ends), _BINS)
    for side, (values, weights), label, colour in zip(
        (-1, 1), parts, ("prior", "posterior"), COLOURS[[7, 0]], strict=True
    ):
        if 1 < len(levels) <= _BINS:
            width = 0.4 * np.diff(levels).min()
            chances = [weights[values == level].sum() for level in levels]
            axes.bar(levels + side * width / 2, chances, width, color=colour, label=label)
        else:
            chances, _ = np.histogram(values, edges, weights=weights)
            axes.stairs(chances, edges, fill=True, alpha=0.6, color=colour, label=label)
    axes.set_ylabel("probability")
    return image(axes)


def _progress(utilities: list[float]) -> str:
    axes = new_axes("results so far")
    axes.plot(utilities, "o-", color=COLOURS[0], markersize=4, label="expected utility of the best decision")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return image(axes)
