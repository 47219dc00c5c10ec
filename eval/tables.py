"""A comparison as text."""

import io

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bed_eval.bounds import BOUNDS
from bed_eval.comparison import Comparison
from bed_eval.statistics import Estimate

_STANDARD = {"utility", "expected_utility", "log_likelihood", "repeated", "net_utility", "cost", "spent", *BOUNDS}


def number(value: float, sign: str = "") -> str:
    """Three decimals, unless the value is very large or very small; a dash for NaN."""
    if not np.isfinite(value):
        return "-"
    return (
        f"{value:{sign}.{3 if value == 0 or abs(value) >= 5e-4 else 4}f}"
        if value == 0 or 5e-5 <= abs(value) < 1e4
        else f"{value:{sign}.2e}"
    )


def with_error(value: Estimate) -> str:
    """A mean and its standard error."""
    return f"{number(float(value.mean))} ± {number(float(value.se))}"


def with_interval(value: Estimate) -> str:
    """A difference and its 95% interval."""
    return "{} [{}, {}]".format(*(number(float(part), "+") for part in (value.mean, value.low, value.high)))


def task_metrics(comparison: Comparison) -> list[str]:
    """The task's own scores, such as `regret`."""
    return [name for result in list(comparison.agents.values())[:1] for name in result.curves if name not in _STANDARD]


def has_costs(comparison: Comparison) -> bool:
    """Whether the agents paid for their designs."""
    return any("spent" in result.curves for result in comparison.agents.values())


def _with_costs(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of the final scores, ranked by net utility."""
    metrics = ["net_utility", "utility", "spent", *task_metrics(comparison)]
    ranked = sorted(comparison.agents.items(), key=lambda item: -item[1].curves["net_utility"][:, -1].mean())
    rows = [
        [name, result.predictor, *(with_error(comparison.estimate(result.curves[each][:, -1])) for each in metrics)]
        for name, result in ranked
    ]
    return ["agent", "decides with", *(metric.replace("_", " ") for metric in metrics)], rows


def as_text(comparison: Comparison) -> str:
    """Three tables: utility, paired differences from the first agent, and speed and calibration."""
    settings, console = comparison.settings, Console(file=(text := io.StringIO()), width=200)

    def show(title: str, header: list[str], rows: list[list[str]]) -> None:
        table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(Text(f"\n{title}"), table)

    sets = len(set(comparison.data_sets))
    clusters = f" on {sets} data sets, by which errors are clustered" if sets > 1 else ""
    console.print(
        Text(f"{settings['env_id']}: {settings['episodes']:,} paired episodes{clusters}; seed {settings['seed']}.")
    )
    if comparison.agents:
        (first, *others), metrics = comparison.agents, task_metrics(comparison)
        horizon = comparison.values(first).shape[1] - 1
        steps = sorted({0, 10 if horizon > 20 else round(0.4 * horizon), horizon})
        utility, cost = [], []
        for name, result in comparison.agents.items():
            curves, values = result.curves, result.curves["utility"]
            columns = [*values[:, steps].T, values[:, 1:].mean(1), *(curves[metric][:, -1] for metric in metrics)]
            utility.append([name, result.predictor, *(with_error(comparison.estimate(each)) for each in columns)])
            final = [
                number(curves[metric][:, -1].mean()) for metric in ("expected_utility", "utility", "log_likelihood")
            ]
            cost.append(
                [name, f"{1000 * result.design_seconds:.2f}", f"{curves['repeated'][:, 1:].mean():.1%}", *final]
            )
        header = ["agent", "decides with", *(f"step {step}" for step in steps), "all steps", *metrics]
        if has_costs(comparison):
            show(f"At the end, best first ({settings['utility']}), mean ± standard error", *_with_costs(comparison))
        else:
            show(f"Realised utility ({settings['utility']}), mean ± standard error", header, utility)
        if others:
            kinds = {f"step {horizon}": (-1, "utility"), "all steps": (None, "utility")}
            kinds = {"net utility": (-1, "net_utility"), "spent": (-1, "spent")} if has_costs(comparison) else kinds
            gaps = [
                [name, *(with_interval(comparison.difference(name, first, *kind)) for kind in kinds.values())]
                for name in others
            ]
            show(f"Paired difference from {first}, with its 95% interval", ["agent", *kinds], gaps)
        if "contrastive" in settings:
            last = {name: [comparison.values(name, bound)[:, -1] for bound in BOUNDS] for name in comparison.agents}
            rows = [[name, *(with_error(comparison.estimate(each)) for each in last[name])] for name in last]
            cap = f"L = {settings['contrastive']:,} caps sPCE at {np.log1p(settings['contrastive']):.2f}"
            header = ["agent", "sPCE (lower)", "sNMC (upper)", "adaptive lower", "adaptive upper"]
            show(f"Bounds on the information gained, in nats; {cap}", header, rows)
        header = ["agent", "ms a design", "repeated", "expected", "realised", "log-likelihood"]
        show("Speed, and calibration at the end", header, cost)
    for name, reason in comparison.failures.items():
        console.print(Text(f"\nFAILED {name}: {reason}"), soft_wrap=True)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
