"""Pictures of an episode."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bed_envs.errors import check_choice
from bed_envs.files import write_atomically
from bed_envs.state import Layout, State, Truth
from bed_envs.task import BoxTask, Task

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = np.array(["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"])


def literal(text: object) -> str:
    """A user's text, kept from being read as mathematics or hidden from a legend."""
    return str(text).replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", str(text).startswith("_"))


def save_figure(figure: Figure, path: Path, dpi: int = 150) -> None:
    """Write a figure atomically, in the format that its suffix names."""
    check_choice("figure format", path.suffix.lower(), [".png", ".pdf", ".svg"])
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, buffer.getvalue())


def picture(task: Task, state: State, truth: Truth, trace: Mapping[str, Sequence[float]]) -> np.ndarray:
    """The task's own drawing beside the utility so far, as `(320, 800, 3)` bytes."""
    figure = Figure((10, 4), dpi=80, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    task.draw(left, state, truth)
    left.set_title(task.env_id)
    right.plot(trace["expected_utility"], "o-", color=COLOURS[0], label="expected")
    right.plot(trace["utility"], "s--", color=COLOURS[1], markersize=4, label="realised")
    right.set(xlabel="step", ylabel="utility", xlim=(-0.3, task.layout.horizon + 0.3))
    right.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    right.legend()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def draw_outcomes(axes: Axes, layout: Layout, state: State, truth: Truth) -> None:
    """Outcomes against the first design column, coloured by treatment: hidden ones faint, observed ones solid."""

    def colours(x: np.ndarray) -> np.ndarray:
        arm = x[:, -layout.n_arms :].argmax(1) if layout.n_arms else np.zeros(len(x), int)
        return COLOURS[arm % len(COLOURS)]

    pool, hidden = state.candidates[state.action_mask].numpy()[:5000], truth.outcomes[state.action_mask][:5000]
    axes.scatter(pool[:, 0], hidden, s=8, c=colours(pool), alpha=0.25, linewidths=0, label="hidden")
    x, y = state.history_x[state.history_mask].numpy(), state.history_y[state.history_mask].numpy()
    initial = layout.n_initial
    axes.scatter(x[:initial, 0], y[:initial], s=30, c=colours(x[:initial]), marker="s", label="initial")
    axes.scatter(x[initial:, 0], y[initial:], s=60, c=colours(x[initial:]), edgecolors="black", label="queried")
    if layout.context_is_design:
        axes.axvline(float(state.context[0, 0]), color="black", linestyle=":", label="x*")
    axes.set(xlabel="first design column", ylabel="outcome")
    axes.legend(loc="best", fontsize=8)


def draw_box(axes: Axes, task: BoxTask, state: State) -> None:
    """The points visited, coloured by outcome. The function is not called: it may be a costly experiment."""
    x, y = task.to_bounds(state.history_x[0]).numpy(), state.history_y[0].numpy()
    flat = x.shape[1] == 1
    dots = axes.scatter(x[:, 0], y if flat else x[:, 1], c=y, s=60, edgecolors="black", clip_on=False)
    axes.set(xlabel="x[0]", ylabel="outcome" if flat else "x[1]", xlim=task.bounds[0].tolist())
    if not flat:
        axes.set_ylim(*task.bounds[1].tolist())
    axes.figure.colorbar(dots, ax=axes, label="outcome")
