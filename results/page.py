"""Running a published comparison, and putting its table or figure in the docs."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from bed_agents.tndp import storage
from bed_agents.tndp.pretrained import FOLDER
from bed_envs.support.figures import save_figure
from bed_envs.support.files import to_json, write_atomically
from bed_eval import Comparison, compare
from bed_eval.tables import with_error, with_interval
from bed_train import StudyResults, run_study

ROOT = Path(__file__).parent.parent
EXTRA = ROOT / "results" / "weights"  # further seeds and variants, which are not in the wheel
RESUME = False


def run(
    name: str, env: Any, agents: Sequence[Any] | Mapping[str, Any], episodes: int | None = None, **options: Any
) -> Comparison:
    """`compare`, saved under runs/results. A failed agent stops the script, so that no table is published short."""
    comparison = compare(
        env, agents, episodes, out=ROOT / "runs" / "results" / name, resume=RESUME, overwrite=True, **options
    )
    if comparison.failures:
        raise RuntimeError(comparison.failures)
    return comparison


def study(name: str, stored: Mapping[tuple[str, str, int], str]) -> StudyResults:
    """The study examples/NAME.toml, saved under runs/results. A failed cell stops the script."""
    out = ROOT / "runs" / "results" / f"study-{name}"
    results = run_study(ROOT / "examples" / f"{name}.toml", out, stored=stored, progress=print)
    if results.failures:
        raise RuntimeError(results.failures)
    return results


def table(name: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Write a table into the docs, between <!-- name --> and <!-- end -->."""
    lines = [header, ["---"] * len(header), *rows]
    text(name, "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines))


def text(name: str, markdown: str) -> None:
    """Write any Markdown into the docs, between <!-- name --> and <!-- end -->."""
    print(f"{name}\n{markdown}\n", flush=True)
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    for path in (ROOT / "docs").rglob("*.md"):
        if pattern.search(content := path.read_text()):
            write_atomically(path, pattern.sub(lambda found: f"{found[1]}\n{markdown}\n\n{found[2]}", content))


def steps_table(name: str, comparison: Comparison, steps: Sequence[int], against: str, metric: str = "utility") -> None:
    """Write a table of each agent's score at some steps, and its paired difference from one agent at the last."""
    rows = [
        [
            f"`{agent}`",
            *(with_error(comparison.estimate(comparison.values(agent, metric)[:, step])) for step in steps),
            "" if agent == against else with_interval(comparison.difference(agent, against, steps[-1], metric)),
        ]
        for agent in comparison.agents
    ]
    table(name, ["Agent", *(f"Step {step}" for step in steps), f"Minus `{against}`, step {steps[-1]}"], rows)


def panels(rows: int, columns: int, width: float = 3.6, height: float = 3.0) -> tuple[Figure, Any]:
    """A figure and its grid of axes."""
    figure = Figure((width * columns, height * rows + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def add_legend(figure: Figure) -> None:
    """Put one legend for all its axes under a figure."""
    entries = {
        label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=min(len(entries), 5), frameon=False)


def publish(figure: Figure, name: str, legend: bool = True) -> None:
    """Save a figure under docs/figures, with one legend for all its axes."""
    if legend:
        add_legend(figure)
    save_figure(figure, ROOT / "docs" / "figures" / f"{name}.png", dpi=110)


def score_card(model: str, score: str) -> None:
    """Put a held-out score on a shipped model's card."""
    path = FOLDER / model / storage.CARD
    card = json.loads(path.read_text())  # as it is stored, since its version goes with the weights beside it
    write_atomically(path, to_json(storage.KIND, card["version"], card | {"held_out": score}))


def final(comparison: Comparison, agent: str, metric: str = "utility") -> str:
    """An agent's last score, in words for a card."""
    values, settings = comparison.values(agent, metric), comparison.settings
    score = with_error(comparison.estimate(values[:, -1]))
    return f"{metric} {score} at step {values.shape[1] - 1}, {settings['episodes']:,} episodes of {settings['env_id']}"
