"""Replays of lab campaigns through `Experiment`: limits on a second outcome, and ranges alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.test_functions import Branin, Hartmann, SyntheticTestFunction

from bed_agents import Experiment
from bed_envs.data.encoding import Encoding
from bed_envs.data.space.search import plan_size
from bed_envs.data.tables import Table
from bed_envs.support.files import read_bytes, write_atomically
from bed_eval.statistics import estimate
from bed_eval.tables import with_interval
from results import page, peers

STARTS, BLOCK = 30, 10
INITIAL, RESULTS = 5, 30
AGENTS = ("ours", "botorch", "random")
KINDS = ("a", "b", "c")


def kept(name: str, compute: Callable[[], object]) -> list:
    """What `compute` returns, saved under runs/results, from where --resume takes it."""
    path = page.ROOT / "runs" / "results" / "campaigns" / f"{name}.json"
    if not (page.RESUME and path.exists()):
        write_atomically(path, json.dumps(compute()))
    return json.loads(read_bytes(path))


def in_blocks(name: str, compute: Callable[[range], list], starts: int) -> list:
    """The same for `starts` starts, saved block by block, so that more can be added."""
    blocks = (range(first, first + BLOCK) for first in range(0, starts, BLOCK))
    return [each for block in blocks for each in kept(f"{name}-{block.start}", partial(compute, block))]


def measured(path: Path, outcomes: list[str], ignore: tuple[str, ...] = ()) -> pd.DataFrame:
    """A table with one row for each design, at the mean of its replicates."""
    Table.read(path, outcomes)  # a missing file skips the section
    frame = pd.read_csv(path).drop(columns=list(ignore))
    return frame.groupby([name for name in frame if name not in outcomes], as_index=False).mean()


def first_rows(size: int, start: int) -> list[int]:
    """The random rows with which every agent begins."""
    return np.random.default_rng(start).choice(size, INITIAL, replace=False).tolist()


def begun(frame: pd.DataFrame, outcomes: list[str], rows: list[int], **options: object) -> Experiment:
    """An experiment that knows the results of `rows` alone."""
    hidden = {name: frame[name].where(frame.index.isin(rows)) for name in outcomes}
    return Experiment(
        frame.assign(**hidden), outcomes[0], keep=[name for name in frame if name not in outcomes], **options
    )


@dataclass(frozen=True)
class Limited:
    """Maximise the first of two outcomes, with a limit on the second that a quarter of the rows meet."""

    frame: pd.DataFrame
    outcomes: list[str]
    at_most: bool
    picks: int

    @property
    def bound(self) -> float:
        """The limit."""
        return float(self.frame[self.outcomes[1]].quantile(0.25 if self.at_most else 0.75))

    def regrets(self, runs: list[list[int]]) -> np.ndarray:
        """`(starts, picks)`: 0 for the best row within the limit, and 1 for the table's worst or for none within."""
        value, other = (self.frame[name].to_numpy() for name in self.outcomes)
        worth = np.where(other <= self.bound if self.at_most else other >= self.bound, value - value.min(), 0)
        return 1 - np.maximum.accumulate(worth[runs], 1)[:, INITIAL:] / worth.max()

    def ours(self) -> list[list[int]]:
        """The rows that the default agent runs from each start."""
        runs, limit = [], f"{self.outcomes[1]}{'<=' if self.at_most else '>='}{self.bound}"
        for start in range(STARTS):
            rows = first_rows(len(self.frame), start)
            experiment = begun(self.frame, self.outcomes, rows, require=limit)
            for _ in range(self.picks):
                rows.append(experiment.ask()[0].row)
                experiment.tell(rows[-1], self.frame.loc[rows[-1], self.outcomes].to_dict())
            runs.append(rows)
        return runs

    def botorch(self) -> list[list[int]]:
        """The same for constrained log EI."""
        table = Table(self.frame)
        x = torch.tensor(Encoding.fit(table, self.outcomes, keep="*")[0].designs(table)).double()
        x, y = x / x.amax(0), torch.tensor(self.frame[self.outcomes].to_numpy().copy())
        rows = torch.tensor([first_rows(len(x), start) for start in range(STARTS)])
        limit = (None, self.bound) if self.at_most else (self.bound, None)
        torch.manual_seed(0)
        for _ in range(self.picks):
            rows = torch.cat([rows, peers.constrained_picks(x, y, rows, limit)[:, None]], 1)
        return rows.tolist()

    def random(self) -> list[list[int]]:
        """The same at random."""
        runs = []
        for start in range(STARTS):
            rows = first_rows(len(self.frame), start)
            others = np.random.default_rng([start, 1]).permutation(self.frame.index.difference(rows))
            runs.append(rows + others[: self.picks].tolist())
        return runs


def limited_tables(data: Path) -> dict[str, Limited]:
    """lnp3 and the four Suzuki campaigns."""
    outcomes = ["drug_loading", "particle_diameter"]
    tables = {
        "lnp3": Limited(measured(data / "campaigns/lnp3.csv.gz", outcomes, ("encap_efficiency",)), outcomes, True, 25)
    }
    for name in ("suzuki_i", "suzuki_ii", "suzuki_iii", "suzuki_iv"):
        outcomes = ["turnover", "yield"]
        tables[name] = Limited(measured(data / f"campaigns/{name}.csv.gz", outcomes), outcomes, False, 15)
    return tables


def limits(data: Path) -> list[str]:
    """Regret under a limit after the last pick, over all the tables."""
    regrets = [
        [table.regrets(kept(f"limits-{name}-{agent}", getattr(table, agent)))[:, -1] for agent in AGENTS]
        for name, table in limited_tables(data).items()
    ]
    return _compared("lnp3 and four Suzuki campaigns, with a limit", np.mean(regrets, 0))


def _compared(label: str, regrets: Sequence[np.ndarray]) -> list[str]:
    ours, peer, random = regrets
    return [label, f"{ours.mean():.3f}", f"{random.mean():.3f}", with_interval(estimate(ours - peer))]


@dataclass(frozen=True)
class Ranged:
    """A test function to minimise, plus a label that adds 0, 1 or 2 times `step`. Each start shuffles the labels."""

    function: SyntheticTestFunction
    step: float

    @property
    def space(self) -> dict[str, object]:
        """The factors."""
        bounds = self.function.bounds.T.tolist()
        return {f"x{i}": {"low": low, "high": high} for i, (low, high) in enumerate(bounds)} | {"kind": list(KINDS)}

    def regret(self, run: Mapping[str, object], start: int) -> float:
        """A run's value above the optimum."""
        x = torch.tensor([[float(run[f"x{i}"]) for i in range(self.function.dim)]], dtype=torch.float64)
        extra = self.step * np.random.default_rng(start).permutation(len(KINDS))[KINDS.index(run["kind"])]
        return float(self.function(x.clamp(*self.function.bounds))) - self.function.optimal_value + float(extra)

    def begun(self, start: int) -> Experiment:
        """An experiment after its first plan, from which every agent goes on."""
        experiment = Experiment(None, "y", space=self.space, minimize=True, seed=start)
        for run in experiment.ask(plan_size(experiment.setup.space)):
            experiment.tell(run, self.regret(run.values, start))
        return experiment

    def ours(self, starts: range) -> list[list[float]]:
        """Each start's results."""
        experiments = [self.begun(start) for start in starts]
        for start, experiment in zip(starts, experiments, strict=True):
            while len(experiment.y) < RESULTS:
                (run,) = experiment.ask()
                experiment.tell(run, self.regret(run.values, start))
        return [experiment.y.tolist() for experiment in experiments]

    def botorch(self, starts: range) -> list[list[float]]:
        """The same for log EI."""
        experiments, (low, high) = [self.begun(start) for start in starts], self.function.bounds
        x = torch.stack([torch.tensor(each.pool.rows.x) for each in experiments]).double()
        x[..., -len(KINDS) :], y = (
            x[..., -len(KINDS) :].round(),
            torch.tensor(np.array([each.y for each in experiments])),
        )
        torch.manual_seed(0)
        while y.shape[1] < RESULTS:
            picks = peers.continuous_picks(x, -y, len(KINDS))
            numbers, kinds = low + (high - low) * picks[:, : -len(KINDS)], picks[:, -len(KINDS) :].argmax(1)
            runs = [
                dict(zip(self.space, [*row, KINDS[kind]], strict=True))
                for row, kind in zip(numbers, kinds, strict=True)
            ]
            results = y.new_tensor([self.regret(run, start) for start, run in zip(starts, runs, strict=True)])
            x, y = torch.cat([x, picks[:, None]], 1), torch.cat([y, results[:, None]], 1)
        return y.tolist()

    def random(self, starts: range) -> list[list[float]]:
        """The same for uniform points."""
        results = []
        for start in starts:
            experiment, rng = self.begun(start), np.random.default_rng([start, 1])
            space = experiment.setup.space
            points = space.draw(rng.random((RESULTS - len(experiment.y), len(space.names))), {})
            results.append([*experiment.y, *(self.regret(space.record(point), start) for point in points)])
        return results


RANGED = {"Branin": Ranged(Branin(), 5.0), "Hartmann-6": Ranged(Hartmann(6), 0.3)}


def ranges(name: str) -> list[str]:
    """The regret of the best of 30 results."""
    results = [in_blocks(f"ranges-{name}-{agent}", getattr(RANGED[name], agent), STARTS) for agent in AGENTS]
    return _compared(f"{name}, with a label", np.min(results, 2))


def redraw(data: Path) -> None:
    """One table for both."""
    page.table("campaigns", ["Regret", "`Experiment`", "Random", "Minus BoTorch"], [limits(data), *map(ranges, RANGED)])
