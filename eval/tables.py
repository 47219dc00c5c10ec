"""A comparison as text."""

import io
from collections.abc import Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bed_eval.bounds import BOUNDS
from bed_eval.comparison import Comparison
from bed_eval.statistics import Estimate

_ROUNDING = 1e-7  # of a float32, as a share of its size
_STANDARD_METRICS = {
    "utility",
    "expected_utility",
    "log_likelihood",
    "repeated",
    "net_utility",
    "cost",
    "spent",
    *BOUNDS,
}


def number(value: float, sign: str = "") -> str:
    """A number as text: three decimals, fewer if it is large, an exponent only if extreme, and a dash for NaN."""
    size = abs(value)
    if not np.isfinite(value):
        return "-"
    if 0 < size < 5e-5 or size >= 1e15:
        return f"{value:{sign}.2e}"
    decimals = 4 if 0 < size < 5e-4 else 3 if size < 1e4 else 2
    return f"{value:{sign}.{decimals}f}"


def with_error(value: Estimate) -> str:
    """An estimate as the text "mean ± standard error". An error that may be mere rounding gets no exponent."""
    mean, error = float(value.mean), float(value.se)
    return f"{number(mean)} ± " + (f"{error:.3f}" if error < _ROUNDING * abs(mean) else number(error))


def with_interval(value: Estimate) -> str:
    """A difference as the text "+mean [low, high]", with its 95% interval."""
    return "{} [{}, {}]".format(*(number(float(part), "+") for part in (value.mean, value.low, value.high)))


def task_metrics(comparison: Comparison) -> list[str]:
    """The task's own scores, such as `regret`."""
    return [
        name
        for result in list(comparison.agents.values())[:1]
        for name in result.curves
        if name not in _STANDARD_METRICS
    ]


def has_costs(comparison: Comparison) -> bool:
    """Whether the agents paid for their designs."""
    return any("spent" in result.curves for result in comparison.agents.values())


def as_text(comparison: Comparison) -> str:
    """The scores, the paired differences from the first agent, any bounds, and speed and calibration."""
    settings, sets = comparison.settings, len(set(comparison.data_sets))
    clusters = f" on {sets} data sets, by which errors are clustered" if sets > 1 else ""
    parts = [f"{settings['env_id']}: {settings['episodes']:,} paired episodes{clusters}; seed {settings['seed']}."]
    if comparison.agents:
        parts.append(_final_table(comparison) if comparison.metric == "net_utility" else _step_table(comparison))
        parts += [_difference_table(comparison)] if len(comparison.agents) > 1 else []
        parts += [_bounds_table(comparison)] if "contrastive" in settings else []
        parts.append(_speed_table(comparison))
    parts += [f"FAILED {name}: {reason}" for name, reason in comparison.failures.items()]
    return "\n\n".join(parts)


def table(title: str, header: list[str], rows: list[list[str]]) -> str:
    """Aligned columns under a title. No cell is read as markup."""
    grid = Table(*(Column(Text(name)) for name in header), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(Text, row))
    Console(file=(text := io.StringIO()), width=200).print(Text(title), grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _final_table(comparison: Comparison) -> str:
    metrics = ["net_utility", "utility", *["spent"] * has_costs(comparison), *task_metrics(comparison)]
    ranked = sorted(comparison.agents, key=lambda name: -comparison.values(name)[:, -1].mean())
    rows = [[name, comparison.agents[name].predictor, *_final_cells(comparison, name, metrics)] for name in ranked]
    header = ["agent", "decides with", *(metric.replace("_", " ") for metric in metrics)]
    return table(f"At the end, best first ({comparison.settings['utility']}), mean ± standard error", header, rows)


def _step_table(comparison: Comparison) -> str:
    horizon, metrics, rows = _horizon(comparison), task_metrics(comparison), []
    steps = sorted({0, 10 if horizon > 20 else round(0.4 * horizon), horizon})
    for name, result in comparison.agents.items():
        values = result.curves["utility"]
        by_step = [with_error(comparison.estimate(each)) for each in (*values[:, steps].T, values[:, 1:].mean(1))]
        rows.append([name, result.predictor, *by_step, *_final_cells(comparison, name, metrics)])
    header = ["agent", "decides with", *(f"step {step}" for step in steps), "all steps", *metrics]
    return table(f"Realised utility ({comparison.settings['utility']}), mean ± standard error", header, rows)


def _difference_table(comparison: Comparison) -> str:
    first, *others = comparison.agents
    kinds = {f"step {_horizon(comparison)}": (-1, "utility"), "all steps": (None, "utility")}
    if comparison.metric == "net_utility":
        charges = [name for name in ("net_utility", "spent", "harm") if name in comparison.agents[first].curves]
        kinds = {name.replace("_", " "): (-1, name) for name in charges}
    rows = [
        [name, *(with_interval(comparison.difference(name, first, *kind)) for kind in kinds.values())]
        for name in others
    ]
    return table(f"Paired difference, each agent minus {first}, with its 95% interval", ["agent", *kinds], rows)


def _bounds_table(comparison: Comparison) -> str:
    draws = comparison.settings["contrastive"]
    title = f"Bounds on the information gained, in nats; L = {draws:,} caps sPCE at {np.log1p(draws):.2f}"
    header = ["agent", "sPCE (lower)", "sNMC (upper)", "adaptive lower", "adaptive upper"]
    return table(title, header, [[name, *_final_cells(comparison, name, BOUNDS)] for name in comparison.agents])


def _speed_table(comparison: Comparison) -> str:
    rows = []
    for name, result in comparison.agents.items():
        final = [result.curves[metric][:, -1].mean() for metric in ("expected_utility", "utility", "log_likelihood")]
        repeated = result.curves["repeated"][:, 1:].mean()
        rows.append([name, f"{1000 * result.design_seconds:.2f}", f"{repeated:.1%}", *map(number, final)])
    header = ["agent", "ms a design", "repeated", "expected", "realised", "log-likelihood"]
    return table("Speed, and calibration at the end", header, rows)


def _final_cells(comparison: Comparison, agent: str, metrics: Sequence[str]) -> list[str]:
    return [with_error(comparison.estimate(comparison.values(agent, metric)[:, -1])) for metric in metrics]


def _horizon(comparison: Comparison) -> int:
    return comparison.values(next(iter(comparison.agents))).shape[1] - 1
