"""The protocol by which a history is judged, and the rules that play it.

Each campaign of a set is in turn the new one. Twelve others are its past, and each shows 30 random results.
"""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import ExtraTreesRegressor

from bed_agents.experiment.advice.backtest import replay
from bed_envs.data import hpob
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Table
from bed_envs.predictors.gaussian.history import HistoryGP, PastCampaign
from bed_envs.predictors.gaussian.table import TableGP
from bed_envs.support.files import read_bytes

SETS = ("arylation", "deoxyfluorination", "buchwald", "deepar")
N_PAST, SHOWN, PICKS = 12, 30, 10
MIN_EPISODES = 60  # of a set. One with fewer campaigns visits each several times, with another past.
MAX_HPOB_ROWS = 500
_LEAF_SIZE = 3  # of the fixed order's forest


class Family(NamedTuple):
    """A set's campaigns in sorted order, encoded alike, with larger results better."""

    campaigns: list[PastCampaign]
    widths: tuple[int, ...]


class Episode(NamedTuple):
    """A new campaign, with its rows in a random order, and its past."""

    place: int
    new: PastCampaign
    past: list[PastCampaign]
    widths: tuple[int, ...]


def read_rows(data: Path, name: str) -> pd.DataFrame:
    """A history's runs. The first column names the campaign, and the last is the outcome."""
    return pd.read_csv(io.BytesIO(read_bytes(data / f"history/{name}.csv.gz")), compression="gzip").dropna()


def read_family(data: Path, name: str) -> Family:
    """One of the histories, or the test tasks of one of HPO-B's spaces."""
    if name in hpob.SPACES:
        pools = hpob.read_split(data / "hpob", hpob.SPACES[name], "test")
        whole = [PastCampaign(pool.name, pool.x, pool.y.astype(float)) for pool in pools]
        rng = np.random.default_rng(0)
        return Family([sample(each, MAX_HPOB_ROWS, rng) for each in whole], (1,) * pools[0].x.shape[1])
    rows = read_rows(data, name)
    campaign, *inputs, outcome = rows
    table = Table(rows[inputs])
    encoding, _ = Encoding.fit(table, [], inputs)
    x, y = encoding.designs(table), rows[outcome].to_numpy(float) * (-1 if name == "oboe" else 1)
    groups = rows.groupby(campaign).indices
    return Family([PastCampaign(str(key), x[index], y[index]) for key, index in groups.items()], encoding.widths)


def sample(campaign: PastCampaign, count: int, rng: np.random.Generator) -> PastCampaign:
    """So many of a campaign's rows, in a random order."""
    rows = rng.permutation(len(campaign.y))[:count]
    return PastCampaign(campaign.name, campaign.x[rows], campaign.y[rows])


def episodes(family: Family, minimum: int = MIN_EPISODES, n_past: int = N_PAST) -> Iterator[Episode]:
    """Every campaign whose best is above its median as the new one, equally often."""
    rng, campaigns = np.random.default_rng(0), family.campaigns
    for place in list(range(len(campaigns))) * -(-minimum // len(campaigns)):
        others = rng.permutation(np.delete(np.arange(len(campaigns)), place))[:n_past]
        past = [sample(campaigns[other], SHOWN, rng) for other in others]
        new, past = sample(campaigns[place], len(campaigns[place].y), rng), [each for each in past if np.ptp(each.y)]
        if past and new.y.max() > np.median(new.y):
            yield Episode(place, new, past, family.widths)


def no_past(episode: Episode, picks: int = PICKS) -> list[int]:
    """The picks of an `Experiment` with no history."""
    return replay(TableGP(widths=episode.widths), episode.new, picks)


def with_past(episode: Episode, picks: int = PICKS) -> list[int]:
    """Those with the past as its history."""
    return replay(HistoryGP.of(episode.past, episode.widths), episode.new, picks)


def unrelated_past(episode: Episode) -> list[int]:
    """Those with each past campaign's results shuffled."""
    rng = np.random.default_rng(episode.place)
    return with_past(episode._replace(past=[each._replace(y=rng.permutation(each.y)) for each in episode.past]))


def misplaced_past(episode: Episode) -> list[int]:
    """Those when the past campaigns agree with each other, about another problem: the design columns are scrambled.

    A category's levels are permuted, and so are the numbers, of which a random half are mirrored.
    """
    rng, widths = np.random.default_rng([episode.place, *episode.new.y.argsort()[:3]]), np.array(episode.widths)
    starts = widths.cumsum() - widths
    columns = np.concatenate([start + rng.permutation(width) for start, width in zip(starts, widths, strict=True)])
    numbers = starts[widths == 1]
    columns[numbers] = rng.permutation(numbers)
    is_mirrored = np.isin(columns, numbers) & (rng.random(len(columns)) < 0.5)
    past = [each._replace(x=np.where(is_mirrored, 1 - each.x[:, columns], each.x[:, columns])) for each in episode.past]
    return with_past(episode._replace(past=past))


def reversed_past(episode: Episode) -> list[int]:
    """Twice as many picks, with the past's results negated."""
    return with_past(episode._replace(past=[each._replace(y=-each.y) for each in episode.past]), 2 * PICKS)


def fixed_order(episode: Episode) -> list[int]:
    """The past's order of merit, never updated: by a forest that is fitted to each campaign's normal scores."""
    shares = np.concatenate([(pd.Series(each.y).rank() - 0.5) / len(each.y) for each in episode.past])
    leaf_size = min(len(episode.past), _LEAF_SIZE)  # a level may have only one result in each campaign
    forest = ExtraTreesRegressor(30, min_samples_leaf=leaf_size, max_features=0.5, random_state=0)
    forest.fit(np.vstack([each.x for each in episode.past]), torch.special.ndtri(torch.tensor(shares)).numpy())
    return (-forest.predict(episode.new.x)).argsort(kind="stable")[:PICKS].tolist()
