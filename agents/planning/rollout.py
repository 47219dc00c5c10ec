"""What a first design is worth when more follow: by following a base rule in sampled worlds, or over the whole tree."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from bed_agents.planning.paths import Paths
from bed_envs.core.futures import Repeats, at
from bed_envs.support.seeding import sobol, stream, uniform

Rule = Callable[[Paths, Tensor, Tensor], Tensor]  # paths, and their gains and promise (B, W, P), to picks (B, W)
Luck = Callable[[Paths, Tensor, int], Tensor]  # paths, picks (B, W) and n runs of them, to uniform levels (B, W, n)
_EVEN_STEPS = 32  # of a fresh world, whose noise is quasi-random


class Step(NamedTuple):
    """What W paths do from one look at their posteriors to the next, `(B, W)` each. It is one run, or several."""

    alive: Tensor  # the path could take it
    earned: Tensor  # the gain less the charges
    control: Tensor | None  # a control variate: a part of `earned` whose mean is 0, if one is known
    expected: Tensor  # the first run's expected gain less all the charges, as it was known before the results
    charge: Tensor
    promise: Tensor  # of the first design that was run
    regret: Tensor | None  # before the step, if the posterior is steady


class Judge(Protocol):
    """Worlds that a plan knows nothing of. They give its results, and score its decisions."""

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)`."""

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The judge after those outcomes."""

    def adopted(self, belief: Any) -> Tensor:
        """The decision `(B, W, ...)` that the plan's `belief` makes."""

    def value_of(self, decision: Tensor) -> Tensor:
        """What it earns in each world, `(B, W)`, or the mean of that given the world's results."""

    def harm(self) -> Tensor | None:
        """Likewise the harm `(B, W, P)` of each design, if they do any."""


def rollout(paths: Paths, rule: Rule, depth: int, worlds: int) -> list[Step]:
    """Follow `rule` for up to `depth` single runs, on paths that are copies of `worlds` sampled worlds.

    The n-th run of a design has the same noise in each copy of a world, so that plans can be compared in pairs.
    """
    designs = paths.runs.shape[2]
    levels = _levels(worlds, designs * depth, paths.runs.device).repeat(paths.runs.shape[1] // worlds, 1)
    levels = levels.expand(len(paths.runs), -1, -1)

    def luck(paths: Paths, picks: Tensor, _: int) -> Tensor:
        return levels.gather(2, (at(paths.runs, picks) * designs + picks)[..., None])

    return list(follow(paths, rule, [1] * depth, luck))


def follow(paths: Paths, rule: Rule, strides: Iterable[int], luck: Luck, judge: Judge | None = None) -> Iterator[Step]:
    """Follow `rule`, never stopping. The designs are valued anew before each of the `strides`, a number of runs.

    With a `judge` the results and the scores are its own, and the paths' posterior only makes the choices.
    """
    alive = paths.open.any(2)
    for runs in strides:
        gains, promise = paths.futures.gains(), paths.futures.promise()
        stride = _run(paths, judge, rule, gains, promise, runs, luck)
        one_run, alive = at(gains, stride.first), alive & stride.completed
        regret = -paths.futures.value() if paths.futures.steady else None
        if judge is None or stride.judge is None:
            gain = one_run if runs == 1 else stride.paths.futures.gain_since(paths.futures)
            control = None if regret is None else stride.paths.futures.value() + regret - gain
        else:
            gain, control = _judged_gain(paths, judge, stride.paths, stride.judge)
        earned = gain - stride.charge if control is None else gain + control - stride.charge
        expected = one_run - stride.expected_charge
        yield Step(alive, earned, control, expected, stride.charge, at(promise, stride.first), regret)
        paths, judge = stride.paths, stride.judge
        alive = alive & paths.open.any(2)
        if not alive.any():
            return


class _Stride(NamedTuple):
    """Where some runs have led, and what they cost, `(B, W)` each."""

    paths: Paths
    judge: Judge | None
    first: Tensor  # the first picks
    completed: Tensor | bool  # every run was open
    charge: Tensor
    expected_charge: Tensor  # by the paths' own posterior of the harm


def _run(
    paths: Paths, judge: Judge | None, rule: Rule, gains: Tensor, promise: Tensor, runs: int, luck: Luck
) -> _Stride:
    """So many `runs`: of one design at once where that is possible, and else one by one."""
    completed: Tensor | bool = True
    charge = expected_charge = torch.zeros_like(paths.spent)
    picked = []
    for times in [runs] if runs > 1 and paths.repeats_at_once else [1] * runs:
        picked.append(picks := rule(paths, gains, promise))
        if runs > 1:
            completed = paths.can_run(picks, times) & completed
        due = times * paths.of_picks(paths.charges, picks)
        charge, expected_charge = charge + due, expected_charge + due
        levels = luck(paths, picks, times)
        if judge is None:
            outcomes = _drawn(paths, picks, levels)
        else:
            if (harm := judge.harm()) is not None:
                charge = charge + times * (at(harm, picks) - at(paths.harm, picks))
            outcomes = judge.draw_runs(picks, levels)
            judge = judge.told_runs(picks, outcomes)
        paths = paths.after_runs(picks, outcomes)
    return _Stride(paths, judge, picked[0], completed, charge, expected_charge)


def _judged_gain(paths: Paths, judge: Judge, later_paths: Paths, later_judge: Judge) -> tuple[Tensor, Tensor]:
    """How much better the new decision is than the old; and the change in the old one's value, whose mean is 0."""
    old, new = judge.adopted(paths.futures), later_judge.adopted(later_paths.futures)
    old_value = later_judge.value_of(old)
    return later_judge.value_of(new) - old_value, old_value - judge.value_of(old)


def fresh_luck(worlds: int, steps: int, seed: int, device: torch.device) -> Luck:
    """Noise for so many `worlds` and `steps`, which no other `seed` shares. All problems of a batch get the same."""
    levels = _even_levels(worlds, seed)[:, :steps]
    later = uniform(stream(seed, "fresh worlds"), max(steps - _EVEN_STEPS, 0), worlds).T
    levels = torch.cat([levels, later.double().clamp(1e-9, 1 - 1e-9)], 1).to(device)
    return lambda paths, picks, times: levels[:, paths.taken : paths.taken + times].expand(len(picks), -1, -1)


def strides_to(steps: int, looks: int) -> list[int]:
    """`steps` runs in at most so many `looks`. The first is one run, and each later one adds about the same share."""
    strides, taken = [1], 1
    while taken < steps:
        growth = (steps / taken) ** (1 / max(looks - len(strides), 1))
        strides.append(min(max(round(taken * (growth - 1)), 1), steps - taken))
        taken += strides[-1]
    return strides


def myopic_picks(paths: Paths, gains: Tensor, promise: Tensor) -> Tensor:
    """The `Rule` that takes the largest gain less the charges."""
    return (gains - paths.charges).masked_fill(~paths.open, -torch.inf).argmax(2)


def base_rule(first: Tensor | None, reserve: Tensor, depth: int) -> Rule:
    """Run `first (B, W or 1)` if it is given, and then the `base_picks`."""

    def rule(paths: Paths, gains: Tensor, promise: Tensor) -> Tensor:
        if first is None or paths.taken:
            return base_picks(paths, gains, promise, reserve, depth)
        return first.expand_as(paths.spent)

    return rule


def base_picks(paths: Paths, gains: Tensor, promise: Tensor, reserve: Tensor, depth: int) -> Tensor:
    """Learn what decision is best, until only a `reserve (B, W)` of myopic steps would be left. Then take those.

    Learning takes the most promise for the cost. It also stands in for a myopic step that would gain nothing.
    """
    layout, is_open = paths.task.layout, paths.open
    net, myopic = (gains - paths.charges.to(gains)).masked_fill(~is_open, -torch.inf).max(2)
    rate = promise
    if layout.has_harm or (layout.has_costs and (layout.can_stop or layout.budget is not None)):
        outlay = paths.charges if layout.has_harm and layout.budget is None else paths.costs
        rate = promise / (outlay + 1e-3 * outlay.mean(2, keepdim=True)).clamp_min(1e-30).to(promise)
    rate = rate.masked_fill(~is_open, -1.0)
    learning, has_time = rate.max(2).indices, paths.steps_left.clamp_max(depth - paths.taken) > reserve
    fallback = myopic if layout.has_harm and not layout.can_stop else myopic.where(net > 0, learning)
    if layout.budget is not None:
        spare = paths.budget_left * (1 + 1e-6) - reserve * paths.of_picks(paths.costs, myopic)
        best, learning = rate.masked_fill(paths.costs > spare[..., None], -1.0).max(2)
        has_time = has_time & (best > 0)
    return learning.where(has_time, fallback)


def optimal_worths(paths: Paths, depth: int) -> Tensor:
    """The net gain `(B, W, P)` of each design when optimal play follows, over the whole tree of `depth` steps."""
    net = paths.futures.gains() - paths.charges
    if depth == 1:
        return net
    after, chances = paths.after_each()
    later = optimal_worths(after, depth - 1).masked_fill(~after.open, -torch.inf).amax(2)
    later = later.clamp_min(0) if paths.task.layout.can_stop else later.nan_to_num(neginf=0.0)
    return net + (chances * later.view_as(chances)).sum(3)


def _drawn(paths: Paths, picks: Tensor, levels: Tensor) -> Tensor:
    """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)`, by the paths' own posterior."""
    if levels.shape[2] == 1:
        return paths.futures.draw(picks, levels[..., 0])[:, :, None]
    assert isinstance(paths.futures, Repeats)
    return paths.futures.draw_runs(picks, levels)


@lru_cache(maxsize=64)
def _even_levels(worlds: int, seed: int) -> Tensor:
    return sobol(worlds, _EVEN_STEPS, seed=100 + seed)


@lru_cache(maxsize=16)
def _levels(worlds: int, count: int, device: torch.device) -> Tensor:
    """Uniform levels `(worlds, count)`: quasi-random, in columns that start again after the first thousand."""
    points = sobol(worlds, min(count, 1000)).to(device)
    turns = torch.arange(count, device=device)
    return ((points[:, turns % 1000] + 0.618034 * (turns // 1000)) % 1).clamp(1e-9, 1 - 1e-9)
