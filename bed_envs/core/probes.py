"""Where a fingerprint looks beyond a few typical problems: the prior's tails, the box's corners, and late steps.

Files hold what each probe gave, by its name. So a probe never changes, and a better one gets a new name.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bed_envs.core.layout import Layout
from bed_envs.core.model import Mechanistic, Model
from bed_envs.core.prior import Prior
from bed_envs.core.protocols import Labels
from bed_envs.core.state import Problem, State, Truth, take
from bed_envs.core.task import Task
from bed_envs.support.seeding import integers, normal, sobol, stream, uniform

Probes = Iterator[tuple[str, Callable[[], Tensor]]]
_FINE, _COARSE = 1e-4, 2e-3  # relative changes that pass for rounding: in a formula, and in a simulation
_SHARP = 5e-4  # and in a log density, which a small noise scale makes sensitive
_DRAWS, _NUMBERS = 2**16, 2**16  # at most, of a prior; and about how many numbers one probe gives
_CASES = 4096  # at most, of a table
_AXES, _DIRECTIONS = 50, 32  # along which the prior's most extreme draws are taken: its first axes, and random others
_STRETCH = 1.5  # takes those draws from about 4 deviations to 6
_BOX_POINTS, _POOL_ROWS = 1024, 2048
_FEW_DESIGNS, _FEW_POINTS, _MANY_POINTS, _SIMULATIONS = 32, 8, 512, 256
_REPEAT_CHANCES = (1.0, 0.0, 0.9, 0.5)  # that an episode runs its last design again, so that rules on counts bind
_RULE_WORK = 2**24  # episodes x steps x history x designs, above which a rule is tried on fewer episodes


def probe(task: Task, problem: Problem, decision: Tensor) -> dict[str, Tensor]:
    """What the task does in rare places, in units in which rounding moves the numbers by less than 1 on average.

    Each name starts with the part of the task that it is about. A probe that a user's function refuses is left out.
    `problem` is a batch of the task's, and `decision` one that may be made on it.
    """
    probes = [*_cost_probes(task, problem.state)]
    probes += _model_probes(task) if isinstance(task, Mechanistic) else _episode_probes(task, problem, decision)
    found = {}
    for name, measure in probes:
        with suppress(Exception):  # a user's function need not work where no episode goes
            found[name] = measure()
    return found


class _Points(NamedTuple):
    """Points `(S, P)` of a prior."""

    within: Tensor  # its most extreme draws, and then the others
    beyond: Tensor  # further out than any draw, where only a posterior may go


def _cost_probes(task: Task, state: State) -> Probes:
    layout = task.layout
    if not layout.continuous:
        yield "designs: by column", lambda: _relative(state.candidates[0], _COARSE)
    if layout.has_costs and state.costs.shape[1]:
        yield "costs: of each row", lambda: _relative(state.costs.reshape(-1, 1))
    elif layout.has_costs:
        designs = _box_points(layout)[None] if layout.continuous else state.candidates
        yield "costs: of each design", lambda: _relative(task.cost_of(designs).reshape(-1, 1))
    if layout.shares_costs:
        done = (
            uniform(stream(0, "probe costs"), 64, layout.n_candidates)
            < torch.linspace(0, 1, 64, dtype=torch.float32)[:, None] ** 2
        )
        yield "costs: after other rows", lambda: _relative(task.costs_after(done))


def _model_probes(task: Task) -> Probes:
    """A model's functions, each on a grid of designs and parameters."""
    assert isinstance(task, Mechanistic)
    model, prior, layout = task.model, task.model.prior, task.layout
    points = _points_of(prior)
    designs = _box_points(layout) if layout.continuous else _some_rows(task.candidates)
    grids = {
        "many designs": (designs, points.within[-_FEW_POINTS:]),
        "many parameters": (designs[:_FEW_DESIGNS], points.within[:_MANY_POINTS]),
        "far parameters": (designs[:_FEW_DESIGNS], points.beyond),
    }
    listed = points.within[:_MANY_POINTS] if prior.atoms is None else prior.atoms
    yield "prior: values", lambda: _relative(prior.flatten(prior.values(listed)))
    yield "prior: density", lambda: _nats(prior.log_density(torch.cat([listed, points.beyond])))
    yield "results: of many designs", partial(_simulated, model, designs, points.within)
    for name, grid in grids.items():
        if model.likelihood is not None:
            yield f"likelihood: {name}", partial(_likelihoods, model, *grid, points.within)
        if layout.has_harm:
            yield f"harm: {name}", partial(_harms, task, prior, *grid)
    if isinstance(task.utility, Labels):
        yield from _payoff_probes(task.utility, prior, points)
    if layout.restricted:
        yield "allowed designs: at every step", partial(_rule_of_a_model, task, points.within)


def _payoff_probes(utility: Labels, prior: Prior, points: _Points) -> Probes:
    """Every decision's payoff, or every quantity to estimate."""

    def labels(some: Tensor) -> Tensor:
        return utility.true_labels(_truth(prior, some))

    first = labels(points.within[-1:])
    count = max(min(_NUMBERS // first.shape[1], _DRAWS // 8), _FEW_POINTS)
    extreme = points.within[: min(count, _MANY_POINTS)]
    yield "payoffs: many parameters", lambda: _relative(labels(points.within[:count]))
    yield "payoffs: extreme parameters", lambda: _relative(labels(extreme))
    yield "payoffs: far parameters", lambda: _relative(labels(points.beyond[:count]))
    if first.dtype == torch.float64:  # a large common benefit would hide an edit
        yield "payoffs: less a common part", lambda: _relative(labels(extreme) - first[0, 0])


def _episode_probes(task: Task, problem: Problem, decision: Tensor) -> Probes:
    """A task that is known only by its episodes, which are played to the end."""
    (state, truth), layout = problem, task.layout
    designs = _box_points(layout).expand(len(state), -1, -1) if layout.continuous else state.candidates
    yield "results: of every row", lambda: _relative(truth.outcomes.reshape(-1, 1), _COARSE)
    if layout.has_harm:
        yield "harm: of every design", lambda: _relative(task.harm(truth, designs).reshape(-1, 1), _COARSE)
    if task.n_cases is not None and not task.groups and not layout.continuous:
        count = max(min(_NUMBERS * 4 // (layout.n_candidates * layout.design_dim), _CASES), 1)
        yield "cases", partial(_cases, task, count)
    if not getattr(task, "is_costly", False):
        with suppress(Exception):
            last, permitted = _played(task, state, lambda state, _, action: task.observe(state, truth, action))
            yield "allowed designs: at every step", lambda: permitted
            yield "results: at every step", lambda: _relative(last.history_y.reshape(-1, 1), _COARSE)
            yield "payoffs: at the end", lambda: _relative(task.utility.realised(decision, last, truth), _COARSE)


def _cases(task: Task, count: int) -> Tensor:
    """Enough draws of a table's cases to meet nearly all."""
    truth = task.sample(count, stream(0, "probe cases")).truth
    return _relative(torch.cat([truth.outcomes.flatten(1), truth.values], 1))


def _likelihoods(model: Model, designs: Tensor, points: Tensor, sources: Tensor) -> Tensor:
    """The log likelihood under each of `points` of a few results at each design, which the `sources` gave."""
    x = designs.repeat(max(_FEW_DESIGNS // len(designs), 1), 1)[:, None]
    y = model.sample(_cycled(sources, len(x)), x, stream(0, "probe results"))
    return _nats(model.log_likelihood(points[None], x, y))


def _simulated(model: Model, designs: Tensor, points: Tensor) -> Tensor:
    """A result of each design, or of some if that takes a simulator. A shift of the mean shows only here."""
    count = _SIMULATIONS if model.likelihood is None else max(len(designs), _SIMULATIONS)
    x = _cycled(designs, count)[:, None]
    return _relative(model.sample(_cycled(points, count), x, stream(0, "probe results")), _COARSE)


def _harms(task: Task, prior: Prior, designs: Tensor, points: Tensor) -> Tensor:
    return _relative(task.harm(_truth(prior, points), designs.expand(len(points), -1, -1)))


def _rule_of_a_model(task: Task, points: Tensor) -> Tensor:
    """A model's results don't depend on the history, so a whole episode's are drawn at once."""
    assert isinstance(task, Mechanistic)
    layout = task.layout
    work = layout.horizon**2 * (layout.n_candidates or _FEW_DESIGNS)
    count = max(min(_RULE_WORK // work, 64), 2 * len(_REPEAT_CHANCES))
    state = task.sample(count, stream(0, "probe rule")).state
    actions = _actions(layout, state)
    x = actions if layout.continuous else take(state.candidates, actions)
    y = task.model.sample(points[integers(stream(0, "probe truths"), min(len(points), 256), count)], x, stream(0, "y"))

    def observe(state: State, step: int, action: Tensor) -> State:
        if layout.continuous:
            return state.with_results(action[:, None], y[:, step, None])
        return state.with_row_results(action[:, None], y[:, step, None], layout.repeats)

    return _played(task, state, observe)[1]


def _played(task: Task, state: State, observe: Callable[[State, int, Tensor], State]) -> tuple[State, Tensor]:
    """The last state of episodes that heed no rule, and a number `(T, B)` for what the rule allowed at each step."""
    layout, permitted = task.layout, []
    points = _box_points(layout)[:_FEW_DESIGNS].expand(len(state), -1, -1)
    weights = normal(stream(0, "probe weights"), layout.n_candidates or _FEW_DESIGNS + 1).double()
    for step, action in enumerate(_actions(layout, state).unbind(1)):
        if layout.restricted:
            designs = torch.cat([points, action[:, None]], 1) if layout.continuous else state.candidates
            permitted.append(task.allowed(state, designs).double() @ weights)
        state = observe(state, step, action).but(steps_left=state.steps_left - 1)
    return state, torch.stack(permitted) / _FINE if permitted else torch.zeros(0)


def _actions(layout: Layout, state: State) -> Tensor:
    """Rows `(B, T)` or points `(B, T, D)`, some of which repeat one design for many steps."""
    rng, size, steps = stream(0, "probe actions"), len(state), layout.horizon
    if not (layout.continuous or layout.repeats):
        order = torch.rand(state.action_mask.shape, generator=rng, dtype=torch.float64) + state.action_mask
        return order.topk(steps).indices
    choices = layout.n_candidates or _BOX_POINTS
    picks = integers(rng, choices, size, steps)
    kinds = torch.arange(size) // len(_REPEAT_CHANCES)
    picks[:, 0] = (kinds - 1) % choices  # in turn, from the last design
    is_new = uniform(rng, size, steps) >= _cycled(torch.tensor(_REPEAT_CHANCES, dtype=torch.float32), size)[:, None]
    picks = picks.gather(1, (torch.arange(steps) * is_new).cummax(1).values)
    return _box_points(layout)[picks] if layout.continuous else picks


def _points_of(prior: Prior) -> _Points:
    rng = stream(0, "probe prior")
    if prior.atoms is None:
        points = coordinates = prior.sample(min(_DRAWS, 8 * _DRAWS // prior.dim), rng)
    else:  # a table's points are only the numbers of its rows
        points = prior.atoms[torch.randperm(len(prior.atoms), generator=rng)]
        coordinates = prior.flatten(prior.values(points)).float()
    reaches = coordinates[:, :_AXES].T
    spread, centre = torch.std_mean(reaches.double(), 1, correction=0)
    if len(reaches) > 1:
        directions = normal(rng, _DIRECTIONS, len(reaches)) / spread.clamp_min(1e-30).float()
        reaches = torch.cat([reaches, directions @ (reaches - centre[:, None].float())])
    extremes = points[torch.cat([reaches.argmax(1), reaches.argmin(1)])]
    beyond = (
        extremes if prior.atoms is not None else torch.lerp(points.double().mean(0).to(extremes), extremes, _STRETCH)
    )
    return _Points(torch.cat([extremes, points]), beyond)


def _box_points(layout: Layout) -> Tensor:
    """Points `(P, D)` that fill the box and reach its faces. The first and the last are its two extreme corners."""
    points = (2.4 * sobol(_BOX_POINTS, layout.design_dim).float() - 1.2).clamp(-1, 1)
    points[0], points[1], points[-1] = -1.0, 1.0, 1.0
    return points


def _some_rows(candidates: Tensor) -> Tensor:
    """The rows of a pool, or many of a large one: its two ends, and then others in a random order."""
    count = len(candidates)
    others = torch.randperm(max(count - 2, 0), generator=stream(0, "probe rows"))[:_POOL_ROWS] + 1
    return candidates[torch.cat([torch.tensor([0, count - 1]), others])]


def _truth(prior: Prior, points: Tensor) -> Truth:
    return Truth.of(points[:, :0], points, parameters=prior.flatten(prior.values(points)))


def _cycled(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count) % len(rows)]


def _relative(values: Tensor, rounding: float = _FINE) -> Tensor:
    """`values (n, ...)` on a log scale, so that neither a huge value nor a huge column hides an edit to the others."""
    if not values.numel():
        return values
    values = values.double().nan_to_num(0.0, 0.0, 0.0)
    sizes = values.abs()
    typical = sizes.median(0).values + 1e-3 * sizes.mean(0) + 1e-30
    return ((values / typical).asinh() + typical.log()) / rounding


def _nats(log_densities: Tensor) -> Tensor:
    return log_densities.double().clamp_min(-1e30).asinh() / _SHARP
