"""Replaying each past campaign as if it were the new one, with and without the others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from bed_agents.baselines.table import TableEI
from bed_agents.experiment.answers import Backtest, Units
from bed_agents.experiment.beliefs.past import follows_past
from bed_envs.core.state import State
from bed_envs.predictors.gaussian.history import HistoryGP, PastCampaign
from bed_envs.predictors.gaussian.history.basis import shuffled
from bed_envs.predictors.gaussian.table import TableGP
from bed_envs.support.errors import BedError

MAX_RUNS = 100
_MAX_REPLAYS, _MAX_PAST = 100, 50  # campaigns that are replayed, and that each of them learns from
MAX_REGRET = 2.0  # so that one disaster doesn't swamp the mean


def replay_campaigns(campaigns: Sequence[PastCampaign], widths: Sequence[int], n_runs: int) -> Backtest:
    """Each campaign's regret after 1 to `n_runs` of its own rows, picked one by one as an `Experiment` would.

    Neither the campaigns' names nor their order plays a part.
    """
    campaigns = sorted(campaigns, key=_content)
    campaigns = [campaigns[index] for index in shuffled(len(campaigns))]
    rng = np.random.default_rng(0)
    pools = [_distinct_designs(each, rng) for each in campaigns[:_MAX_REPLAYS]]
    pools = [pool for pool in pools if pool.y.max() > np.median(pool.y)]
    if len(campaigns) < 2 or not pools:
        raise BedError("A backtest needs two past campaigns, and one whose best result is above its median.")
    n_runs = min(n_runs, max(len(pool.y) for pool in pools))
    with_past, without_past = [], []
    for pool in tqdm(pools, "Replaying campaigns", leave=False, delay=1, disable=None):
        others = [each for each in campaigns if each.name != pool.name][:_MAX_PAST]
        with_past.append(regrets(pool.y, replay(HistoryGP.of(others, widths), pool, n_runs), n_runs))
        without_past.append(regrets(pool.y, replay(TableGP(widths=tuple(widths)), pool, n_runs), n_runs))
    sizes = [len(pool.y) for pool in pools]
    return Backtest([pool.name for pool in pools], sizes, np.array(with_past), np.array(without_past))


def _content(campaign: PastCampaign) -> tuple[bytes, bytes, list[float]]:
    """A key to sort campaigns by: their designs, then their results' ranks, which have no units, then the results."""
    order = np.lexsort([campaign.y, *campaign.x.T])
    _, ranks = np.unique(campaign.y, return_inverse=True)
    return campaign.x[order].tobytes(), ranks[order].tobytes(), campaign.y[order].tolist()


def _distinct_designs(campaign: PastCampaign, rng: np.random.Generator) -> PastCampaign:
    """The campaign with each design once, at its mean result. The order is random, since it breaks ties."""
    x, design_of = np.unique(campaign.x, axis=0, return_inverse=True)
    y = np.bincount(design_of.ravel(), campaign.y) / np.bincount(design_of.ravel())
    order = rng.permutation(len(y))
    return PastCampaign(campaign.name, x[order], y[order])


def regrets(y: np.ndarray, rows: Sequence[int], n_runs: int) -> np.ndarray:
    """The regret `(n_runs,)` of the best of the `rows` so far, from 0 for the best of `y (N,)` to 1 for its median."""
    found = np.maximum.accumulate(y[list(rows)])[:n_runs]
    found = np.pad(found, (0, n_runs - len(found)), "edge")
    return ((y.max() - found) / (y.max() - np.median(y))).clip(max=MAX_REGRET)


@torch.no_grad()
def replay(predictor: TableGP, pool: PastCampaign, n_runs: int) -> list[int]:
    """The rows of a measured `pool` in the order in which an `Experiment` with this predictor would run them."""
    x = torch.tensor(pool.x, dtype=torch.float32)
    state, rows = State.start(x[None], n_runs), list[int]()
    for _ in range(min(n_runs, len(x))):
        units = Units.of(pool.y[rows], minimize=False)
        state = replace(state, history_y=torch.tensor(units.standardised(pool.y[rows]), dtype=torch.float32)[None])
        posterior = predictor.fit(state)
        if units.scale or follows_past(posterior):
            values = TableEI.log_improvement(posterior, state.candidates.double(), state.kth_best(1))[0]
        else:
            values = _maximin_values(x, rows)
        row = values.masked_fill(~state.action_mask[0], -torch.inf).argmax()
        state = state.with_row_results(row[None, None], torch.zeros(1, 1))
        rows.append(int(row))
    return rows


def _maximin_values(x: Tensor, rows: list[int]) -> Tensor:
    """Each design's distance `(N,)` from the `rows` that were run; before the first, its nearness to the centre."""
    return torch.cdist(x, x[rows]).amin(1) if rows else -(x - x.mean(0)).norm(dim=1)
