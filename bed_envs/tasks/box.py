"""What the tasks with continuous actions share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bed_envs.core.layout import MAX_MAGNITUDE
from bed_envs.core.state import Problem, State, Truth
from bed_envs.core.task import Task
from bed_envs.support.errors import BedError, check_choice, check_int
from bed_envs.support.importing import import_object
from bed_envs.support.seeding import uniform

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BoxTask(Task):
    """A task whose action is a point of [-1, 1]^D, which maps linearly to `bounds (D, 2)`."""

    bounds: Tensor

    @abstractmethod
    def evaluate(self, x: Tensor, parameters: Tensor) -> Tensor:
        """The outcomes `(B, P)` at actions `x (B, P, D)`, for functions with `parameters (B, ...)`."""

    def to_bounds(self, x: Tensor) -> Tensor:
        """Actions `(..., D)` in the function's own units, in float64."""
        low, high = self.bounds.to(x.device).unbind(1)
        return torch.lerp(low, high, (x.double() + 1) / 2)

    def begin(self, rng: torch.Generator, parameters: Tensor, values: Tensor) -> Problem:
        """Problems whose history holds uniform initial points."""
        size, layout = len(parameters), self.layout
        x = uniform(rng, size, layout.n_initial, layout.design_dim, low=-1)
        state = State.start(x[:, :0], layout.horizon).with_results(x, self.evaluate(x, parameters))
        return Problem(state, Truth.of(values[:, :0], values, parameters=parameters))

    def sample_training(self, size: int, rng: torch.Generator, pool: int | None) -> Problem:
        """The same problems over a pool of uniform points."""
        return self.with_pool(self.sample(size, rng), rng, pool)

    def with_pool(self, problem: Problem, rng: torch.Generator, pool: int | None) -> Problem:
        """Add `pool` uniform candidates, 300 by default, and their outcomes."""
        state, truth = problem
        x = uniform(rng, len(state), pool or 300, self.layout.design_dim, low=-1)
        state = replace(state, candidates=x, action_mask=torch.ones_like(x[..., 0], dtype=torch.bool))
        return Problem(state, replace(truth, outcomes=self.evaluate(x, truth.parameters)))

    def observe(self, state: State, truth: Truth, action: Tensor) -> State:
        """Evaluate the points `action (B, D)`, or the rows `action (B,)` of a sampled pool."""
        if action.dim() == 1:
            return super().observe(state, truth, action)
        return state.with_results(action[:, None], self.evaluate(action[:, None], truth.parameters))

    def call(self, function: Any, x: Tensor, positive: bool = False) -> Tensor:
        """A user's function of one point, applied to actions `x (B, P, D)`, with every result checked."""
        results: list[float] = []
        points = self.to_bounds(x).flatten(0, 1).cpu().numpy()
        for point in points:
            where = f"at x={point.tolist()}"
            kept = "The step was not spent, and env.unwrapped.history() has the results so far."
            if len(points) > 1:  # initial points, which no episode holds yet
                kept = f"The (x, result) pairs before it: {list(zip(points[:100].tolist(), results, strict=False))}."
            try:
                value = torch.as_tensor(function(point.copy()), dtype=torch.float64, device="cpu").item()
            except Exception as error:
                raise BedError(f"The function failed {where}: {error!r}. {kept}") from error
            if not abs(value) <= MAX_MAGNITUDE:
                raise BedError(f"The function returned {value} {where}, not a finite number within 1e15. {kept}")
            if positive and value < 1e-37:
                raise BedError(f"The integrand returned {value} {where}; it must be positive (above 1e-37). {kept}")
            results.append(value)
        return x.new_tensor(results).view(x.shape[:2])

    def draw(self, axes: Axes, state: State, truth: Truth) -> None:
        """Draw the points visited, in the first two columns."""
        draw_box(axes, self, state)


def user_function(function: Any, built_in: Iterable[str], *own_options: Any) -> Any:
    """A user's callable, given as itself or as "module:name"; or None for the name of a built-in function."""
    if isinstance(function, str) and ":" in function:
        return import_object(function)
    if callable(function):
        return function
    check_choice("function", function, built_in)
    if any(option is not None for option in own_options):
        raise BedError(f"{function!r} is built in, with its own bounds and answer. Pass those only with a callable.")
    return None


def check_bounds(bounds: Any, dim: int | None) -> Tensor:
    """A user's (low, high) pairs as `(D, 2)` in float64."""
    advice = "bounds must be one (low, high) pair of finite numbers for each input, such as [(0, 1), (-5, 5)]"
    try:
        box = torch.as_tensor(bounds, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise BedError(f"{advice}, not {bounds!r}.") from error
    if box.dim() != 2 or box.shape[1] != 2 or not box.isfinite().all():
        raise BedError(f"{advice}, not {bounds!r}.")
    for index, (low, high) in enumerate(box.tolist()):
        if low >= high:
            raise BedError(f"bounds[{index}] is reversed or empty: ({low}, {high}). Give (low, high) with low < high.")
    if dim not in (None, len(box)):
        raise BedError(f"dim={dim}, but the function has {len(box)} inputs. Leave dim out.")
    check_int("the number of inputs", len(box), 1, 20)
    return box


def draw_box(axes: Axes, task: BoxTask, state: State) -> None:
    """The points visited, coloured by outcome. The function is not called: it may be a costly experiment."""
    x, y = task.to_bounds(state.history_x[0]).numpy(), state.history_y[0].numpy()
    flat = x.shape[1] == 1
    dots = axes.scatter(x[:, 0], y if flat else x[:, 1], c=y, s=60, edgecolors="black", clip_on=False)
    axes.set(xlabel="x[0]", ylabel="outcome" if flat else "x[1]", xlim=task.bounds[0].tolist())
    if not flat:
        axes.set_ylim(*task.bounds[1].tolist())
    axes.figure.colorbar(dots, ax=axes, label="outcome")
