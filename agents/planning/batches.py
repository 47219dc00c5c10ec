"""The best fixed batch, by a beam search that grows sets one design at a time. A wide beam tries every set."""

import math

import torch
from torch import Tensor

from bed_agents.planning.paths import Paths
from bed_envs.core.state import take
from bed_envs.support.seeding import sobol


def best_batch(paths: Paths, size: int, beam: int, samples: int | None) -> tuple[Tensor, Tensor]:
    """How often `(B, P)` the best batch of up to `size` runs each design, and its gain less its charges `(B,)`.

    A set is valued on every combination of its results or, with `samples`, on so many sampled worlds. Without a price
    the batch is as large as the steps and the budget let it be.
    """
    layout, (problems, _, designs) = paths.task.layout, paths.runs.shape
    device, for_its_cost = paths.runs.device, layout.has_costs and layout.budget is not None
    totals = torch.zeros_like(paths.spent)  # (B, G), for the G sets of the beam
    chances = torch.ones_like(totals[..., None])  # (B, G, V), for the V paths of each
    keys, codes = torch.zeros_like(totals), sobol(1, designs, seed=2)[0].mul(2**30).round().to(device)
    best, worth = torch.zeros_like(paths.runs[:, 0]), torch.full_like(totals[:, 0], -torch.inf)
    for place in range(size):
        by_set = (*chances.shape, designs)
        net = (paths.futures.gains() - paths.charges).view(by_set)
        is_open = (paths.open.view(by_set) | (chances < 1e-12)[..., None]).all(2)
        grown = (totals[..., None] + (chances[..., None] * net).sum(2)).masked_fill(~is_open, -torch.inf).flatten(1)
        promise = (chances[..., None] * paths.futures.promise().view(by_set)).sum(2).flatten(1)
        runs = paths.runs.view(by_set)[:, :, 0]

        value, found = grown.max(1)
        must_grow = value.isfinite() & (not layout.can_stop and not for_its_cost)
        better = must_grow | (value > worth + 1e-9 * worth.abs().nan_to_num(posinf=0.0))
        members = (
            take(runs, found[:, None] // designs)[:, 0] + torch.eye(designs, device=device).long()[found % designs]
        )
        best, worth = members.where(better[:, None], best), value.where(better, worth)
        if place == size - 1:
            break

        rank = grown
        if for_its_cost:
            spent = (paths.spent[..., None] + paths.costs).view(by_set)[:, :, 0]
            rank = grown / spent.flatten(1).clamp_min(1e-30)
        grown_keys = (keys[..., None] + codes).flatten(1)
        kept = _distinct_best(rank, promise, grown_keys, min(beam, math.comb(designs + place, place + 1)))
        totals, keys, parents = grown.gather(1, kept), grown_keys.gather(1, kept), kept // designs
        if samples and not place:
            paths, chances = paths.worlds(samples, 1), chances.expand(-1, -1, samples) / samples
        each = chances.shape[2]
        paths = paths.only((parents[..., None] * each + torch.arange(each, device=device)).flatten(1))
        picks, chances = (kept % designs).repeat_interleave(each, 1), take(chances, parents)
        if samples:
            levels = sobol(samples, size, seed=3)[:, place].to(device).repeat(problems, kept.shape[1])
            paths = paths.after(picks, paths.futures.draw(picks, levels))
        else:
            paths, branches = paths.branched(picks)
            chances = (chances[..., None] * branches.view(*chances.shape, -1)).flatten(2)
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
