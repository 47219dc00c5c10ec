"""The best fixed batch, by a beam search that grows sets one design at a time. A wide beam tries every set."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.planning.paths import Paths
from bed_envs.core.state import take
from bed_envs.support.seeding import sobol


class _Beam(NamedTuple):
    """G sets of designs for each problem, and V paths of results for each set."""

    paths: Paths  # G V of them
    chances: Tensor  # (B, G, V)
    totals: Tensor  # (B, G), each set's gain less its charges

    def by_set(self, values: Tensor) -> Tensor:
        """The paths' `values (B, G V, P)` as `(B, G, V, P)`."""
        return values.reshape(*self.chances.shape, -1)

    def mean(self, values: Tensor) -> Tensor:
        """Their mean over each set's paths, `(B, G, P)`."""
        return (self.chances[..., None] * self.by_set(values)).sum(2)

    def grown_totals(self) -> Tensor:
        """The total `(B, G P)` of each set with each design added; minus infinity if any result could close it."""
        impossible = self.chances[..., None] < 1e-12
        is_open = (self.by_set(self.paths.open) | impossible).all(2)
        totals = self.totals[..., None] + self.mean(self.paths.futures.gains() - self.paths.charges)
        return totals.masked_fill(~is_open, -torch.inf).flatten(1)

    def grown(self, kept: Tensor, totals: Tensor, levels: Tensor | None) -> "_Beam":
        """The places `kept (B, H)` of those `totals`, with every new result, or with one drawn at `levels (V,)`."""
        designs, each = self.paths.runs.shape[2], self.chances.shape[2]
        parents, picks = kept // designs, (kept % designs).repeat_interleave(each, 1)
        paths = self.paths.only((parents[..., None] * each + torch.arange(each, device=kept.device)).flatten(1))
        chances = take(self.chances, parents)
        if levels is None:
            paths, branches = paths.branched(picks)
            chances = (chances[..., None] * branches.view(*chances.shape, -1)).flatten(2)
        else:
            paths = paths.after(picks, paths.futures.draw(picks, levels.repeat(*kept.shape)))
        return _Beam(paths, chances, totals.gather(1, kept))


def best_batch(paths: Paths, size: int, width: int, samples: int | None) -> tuple[Tensor, Tensor]:
    """How often `(B, P)` the best batch of up to `size` runs each design, and its gain less its charges `(B,)`.

    A set is valued on every combination of its results or, with `samples`, on so many sampled worlds. Without a price
    the batch is as large as the steps and the budget let it be.
    """
    layout, designs, device = paths.task.layout, paths.runs.shape[2], paths.runs.device
    shares_budget = layout.has_costs and layout.budget is not None
    beam = _Beam(paths, torch.ones_like(paths.spent[..., None]), torch.zeros_like(paths.spent))
    codes = sobol(1, designs, seed=2)[0].mul(2**30).round().to(device)  # their sum names a set, in whatever order
    best, worth = torch.zeros_like(paths.runs[:, 0]), torch.full_like(paths.spent[:, 0], -torch.inf)
    for place in range(size):
        totals, runs = beam.grown_totals(), beam.by_set(beam.paths.runs)[:, :, 0]
        value, found = totals.max(1, keepdim=True)
        members = take(runs, found // designs)[:, 0].scatter_add(1, found % designs, torch.ones_like(found))
        better = value[:, 0] > worth + 1e-9 * worth.abs().nan_to_num(posinf=0.0)
        if not (layout.can_stop or shares_budget):
            better = value[:, 0].isfinite()
        best, worth = members.where(better[:, None], best), value[:, 0].where(better, worth)
        if place == size - 1:
            break

        merits = totals
        if shares_budget:
            spent = beam.by_set(beam.paths.spent[..., None] + beam.paths.costs)[:, :, 0]
            merits = totals / spent.flatten(1).clamp_min(1e-30)
        keys = ((runs.double() @ codes)[..., None] + codes).flatten(1)
        promise = beam.mean(beam.paths.futures.promise()).flatten(1)
        kept = _distinct_best(merits, promise, keys, min(width, math.comb(designs + place, place + 1)))
        if samples and not place:
            beam = _Beam(paths.worlds(samples, 1), beam.chances.expand(-1, -1, samples) / samples, beam.totals)
        beam = beam.grown(kept, totals, sobol(samples, size, seed=3)[:, place].to(device) if samples else None)
    return best, worth


def _distinct_best(values: Tensor, promise: Tensor, keys: Tensor, count: int) -> Tensor:
    """The places `(B, count)` of the best `values`, with ties by `promise`, and with each of the `keys` once."""
    scale = values.nan_to_num(neginf=0.0).abs().amax(1, keepdim=True).clamp_min(1e-300)
    scores = values / scale + 1e-7 * promise / promise.amax(1, keepdim=True).clamp_min(1e-300)
    order = scores.argsort(dim=1, descending=True, stable=True)
    sorted_keys, by_key = keys.gather(1, order).sort(dim=1, stable=True)
    repeated = torch.nn.functional.pad(sorted_keys.diff(dim=1) == 0, (1, 0))
    repeated = torch.empty_like(repeated).scatter(1, by_key, repeated)
    return order.gather(1, repeated.byte().argsort(dim=1, stable=True)[:, :count])
