"""Exact look-ahead: the Bellman equation, solved on the whole tree of designs and results."""

from typing import NamedTuple

import torch
from torch import Tensor

from bed_agents.planning.fantasies import FantasyPaths
from bed_agents.planning.limits import WORK
from bed_envs.core.futures import Futures

_MAX_LEAVES = 20_000
_MAX_RESULTS = 8  # of one design; with more, no tree is searched


class Continuation(NamedTuple):
    """What optimal play does next on each path, `(B, W)` each."""

    worth: Tensor  # 0 where the path ends
    picks: Tensor  # the best open design
    goes_on: Tensor  # false where no design is open, or where stopping is as good


def bellman_values(paths: FantasyPaths, depth: int) -> Tensor:
    """The worth `(B, W, P)` of each design when optimal play follows, for `depth` steps in all.

    This is the BINOCULARS paper's Q_k(x | D) = E_y[u(y | x, D)] + E_y[max_x' Q_k-1(x' | D + (x, y))], less the charges.
    With a price, stopping is one more choice in the maximum, and is worth 0.
    """
    net_gains = paths.futures.gains() - paths.charges
    if depth == 1:
        return net_gains
    children, chances = paths.branch_all()
    later = best_continuation(children, depth - 1).worth
    return net_gains + (chances * later.view_as(chances)).sum(3)


def best_continuation(paths: FantasyPaths, depth: int) -> Continuation:
    """The maximum of the `bellman_values` over each path's open designs and, with a price, over stopping."""
    worth, picks = bellman_values(paths, depth).masked_fill(~paths.open, -torch.inf).max(2)
    worth_of_stopping = 0.0 if paths.task.layout.can_stop else -torch.inf
    goes_on = worth > worth_of_stopping
    return Continuation(worth.where(goes_on, 0.0), picks, goes_on)


def affordable_depth(futures: Futures, n_designs: int) -> int:
    """The most steps for which `bellman_values` keeps within the limits on work."""
    n_results = futures.n_results
    if n_results > _MAX_RESULTS or futures.informed is not futures:  # a tree would see each result at once
        return 1
    max_leaves = min(_MAX_LEAVES, WORK / 4 / (n_designs * futures.work), WORK / 2 / futures.size)
    depth = 1
    while max(n_designs * n_results, 2) ** depth <= max_leaves:
        depth += 1
    return depth


def next_informativeness(root: FantasyPaths) -> Tensor:
    """After each design `(B, P)`, the expected informativeness of the best next one.

    It credits a test that tells nothing of the decision, but says which test to run next.
    """
    children, chances = root.branch_all()
    best = children.futures.informativeness().masked_fill(~children.open, 0.0).amax(2)
    return (chances * best.view_as(chances)).sum(3)[:, 0]
