"""Rollout: follow a base policy along fantasy paths, and record what each step earns."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.policies import Policy
from bed_agents.planning.quantiles import EDGE, sobol_columns
from bed_envs.core.futures import Futures, at, draw_runs
from bed_envs.support.seeding import sobol, stream, uniform

# The noise of fantasized results. From paths, their picks (B, W) and a number n of runs, to quantiles (B, W, n).
Noise = Callable[[FantasyPaths, Tensor, int], Tensor]

_QUASI_RANDOM_STEPS = 32  # of `fresh_noise`; later steps are pseudo-random


class Step(NamedTuple):
    """What W paths did between two choices of a design, `(B, W)` each. That is one run, or a stride of several."""

    alive: Tensor  # whether the path could take the step
    reward: Tensor  # the gain less the charges
    control: Tensor | None  # a control variate: a part of the reward whose mean is 0, if one is known
    expected_reward: Tensor  # the first run's expected gain less all the charges, as known before the results
    charge: Tensor
    informativeness: Tensor  # of the first run's design
    regret: Tensor | None  # expected before the step, if the posterior gives it

    def followed_by(self, later: "Step") -> "Step":
        """This step and a `later` one as one, between which a path can't stop."""
        sums = {
            name: getattr(self, name) + getattr(later, name).where(later.alive, 0.0)
            for name in ("reward", "control", "expected_reward", "charge")
            if getattr(self, name) is not None
        }
        return self._replace(**sums)


class HeldOutWorlds(Protocol):
    """W worlds that a plan has never seen. They generate its results and score its decisions."""

    def draw_runs(self, picks: Tensor, levels: Tensor) -> Tensor:
        """The outcomes `(B, W, n, ...)` of n runs of `picks (B, W)`, at the quantiles `levels (B, W, n)`."""

    def told_runs(self, picks: Tensor, outcomes: Tensor) -> Self:
        """The same worlds once those outcomes are known."""

    def adopted(self, belief: Any) -> Tensor:
        """The decision `(B, W, ...)` that the plan's posterior `belief` makes, in the form that `value_of` takes."""

    def value_of(self, decision: Tensor) -> Tensor:
        """What the `decision` earns in each world `(B, W)`, or the mean of that given the world's results."""

    def harm(self) -> Tensor | None:
        """The harm `(B, W, P)` of each design in each world; None if designs do no harm."""


def rollout(
    paths: FantasyPaths, policy: Policy, strides: Iterable[int], noise: Noise, held_out: HeldOutWorlds | None = None
) -> Iterator[Step]:
    """Follow `policy` and never stop, with one `Step` for each of the `strides`, or for each batch if that is longer.

    A stride is a number of runs, between which the designs are not scored again. With `held_out` worlds, the results
    and the rewards come from those, and the paths' posterior only makes the choices.
    """
    alive = paths.open.any(2)
    unfinished: Step | None = None  # the present batch so far
    for n_runs in _cut_at_batches(paths.futures, strides):
        futures = paths.futures
        gains, informativeness = futures.gains(), futures.informativeness()
        stride = _take_stride(paths, held_out, policy, gains, informativeness, n_runs, noise)
        alive = alive & stride.completed
        first_gain = at(gains, stride.first_picks)
        regret = -futures.value() if futures.steady else None
        if held_out is None or stride.held_out is None:
            gain, control = _own_gain(futures, stride, n_runs, first_gain, regret)
        else:
            gain, control = _held_out_gain(paths, held_out, stride.paths, stride.held_out)
        step = Step(
            alive=alive,
            reward=gain - stride.charge if control is None else gain + control - stride.charge,
            control=control,
            expected_reward=first_gain - stride.expected_charge,
            charge=stride.charge,
            informativeness=at(informativeness, stride.first_picks),
            regret=regret,
        )
        unfinished = step if unfinished is None else unfinished.followed_by(step)
        if futures.ends_batch(n_runs):
            yield unfinished
            unfinished = None
        paths, held_out = stride.paths, stride.held_out
        alive = alive & paths.open.any(2)
        if not alive.any():
            break
    if unfinished is not None:
        yield unfinished


def paired_rollout(paths: FantasyPaths, policy: Policy, depth: int, n_worlds: int) -> list[Step]:
    """A `rollout` of up to `depth` single runs, on paths that are copies of `n_worlds` worlds.

    It uses common random numbers: the n-th run of a design has the same noise in each copy of a world.
    """
    n_designs = paths.n_designs
    quantiles = sobol_columns(n_worlds, n_designs * depth, paths.device).repeat(paths.n_paths // n_worlds, 1)
    quantiles = quantiles.expand(len(paths.run_counts), -1, -1)

    def noise(paths: FantasyPaths, picks: Tensor, _: int) -> Tensor:
        column = at(paths.run_counts, picks) * n_designs + picks
        return quantiles.gather(2, column[..., None])

    return list(rollout(paths, policy, [1] * depth, noise))


def fresh_noise(n_worlds: int, n_steps: int, seed: int, device: torch.device) -> Noise:
    """Noise that no other `seed` shares. All problems of a batch get the same."""
    early = _early_quantiles(n_worlds, seed)[:, :n_steps]
    late = uniform(stream(seed, "fresh worlds"), max(n_steps - _QUASI_RANDOM_STEPS, 0), n_worlds).T
    quantiles = torch.cat([early, late.double().clamp(EDGE, 1 - EDGE)], 1).to(device)

    def noise(paths: FantasyPaths, picks: Tensor, times: int) -> Tensor:
        return quantiles[:, paths.steps_taken : paths.steps_taken + times].expand(len(picks), -1, -1)

    return noise


def geometric_strides(n_steps: int, max_strides: int) -> list[int]:
    """Split `n_steps` into at most `max_strides`: first a single run, and then about the same growth each time."""
    strides, taken = [1], 1
    while taken < n_steps:
        growth = (n_steps / taken) ** (1 / max(max_strides - len(strides), 1))
        strides.append(min(max(round(taken * (growth - 1)), 1), n_steps - taken))
        taken += strides[-1]
    return strides


def _cut_at_batches(futures: Futures, strides: Iterable[int]) -> list[int]:
    """The `strides`, each cut back to the last end of a batch within it. The next one takes over the rest."""
    ends = list(accumulate(strides, initial=0))
    cut = [next(filter(futures.ends_batch, range(end, start, -1)), end) for start, end in pairwise(ends)]
    return [end - start for start, end in pairwise(dict.fromkeys([0, *cut, ends[-1]]))]


class _Stride(NamedTuple):
    """The paths and worlds after some runs, and what those runs cost, `(B, W)` each."""

    paths: FantasyPaths
    held_out: HeldOutWorlds | None
    first_picks: Tensor
    completed: Tensor | bool  # whether every run was open
    charge: Tensor
    expected_charge: Tensor  # with the harm that the paths' own posterior expects


def _take_stride(
    paths: FantasyPaths,
    held_out: HeldOutWorlds | None,
    policy: Policy,
    gains: Tensor,
    informativeness: Tensor,
    n_runs: int,
    noise: Noise,
) -> _Stride:
    """Take `n_runs` runs: of one design at once where that is possible, and else one by one."""
    completed: Tensor | bool = True
    charge = expected_charge = torch.zeros_like(paths.spent)
    all_picks = []
    for times in [n_runs] if n_runs > 1 and paths.can_repeat_at_once else [1] * n_runs:
        picks = policy(paths, gains, informativeness)
        all_picks.append(picks)
        if n_runs > 1:
            completed = paths.can_run(picks, times) & completed
        due = times * at(paths.charges, picks)
        charge, expected_charge = charge + due, expected_charge + due

        quantiles = noise(paths, picks, times)
        if held_out is None:
            outcomes = draw_runs(paths.futures, picks, quantiles)
        else:
            columns = paths.futures.column_of(picks)
            if (true_harm := held_out.harm()) is not None:
                charge = charge + times * (at(true_harm, columns) - at(paths.harm, picks))
            outcomes = held_out.draw_runs(columns, quantiles)
            held_out = held_out.told_runs(columns, outcomes)
        paths = paths.fantasize_runs(picks, outcomes)
    return _Stride(paths, held_out, all_picks[0], completed, charge, expected_charge)


def _own_gain(
    futures: Futures, stride: _Stride, n_runs: int, first_gain: Tensor, regret: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """What a stride gained by the paths' own posterior, and a control variate if that gives the `regret` before it."""
    before, after = futures.informed, stride.paths.futures.informed
    if before is not futures:  # a choice's own estimates are noisy, and it favours those that are too high
        first_gain = at(before.gains(), futures.column_of(stride.first_picks))
        regret = None if regret is None else -before.value()
    gain = first_gain if n_runs == 1 else after.gain_since(before)
    return gain, None if regret is None else after.value() + regret - gain


def _held_out_gain(
    paths: FantasyPaths, worlds: HeldOutWorlds, later_paths: FantasyPaths, later_worlds: HeldOutWorlds
) -> tuple[Tensor, Tensor]:
    """How much more the new decision earns than the old, and a control variate: the change in the old one's value."""
    old_decision = worlds.adopted(paths.futures)
    new_decision = later_worlds.adopted(later_paths.futures)
    old_value = later_worlds.value_of(old_decision)
    return later_worlds.value_of(new_decision) - old_value, old_value - worlds.value_of(old_decision)


@lru_cache(maxsize=64)
def _early_quantiles(n_worlds: int, seed: int) -> Tensor:
    return sobol(n_worlds, _QUASI_RANDOM_STEPS, seed=100 + seed)
