"""What past campaigns are worth in a space of ranges. A forest of the new campaign's runs stands in for the lab."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

from bed_agents import Experiment
from bed_agents.experiment.advice.backtest import MAX_REGRET
from bed_envs.data.space.space import Space
from bed_envs.data.tables import Table
from bed_envs.predictors.gaussian.history import PastCampaign
from bed_eval.statistics import estimate
from bed_eval.tables import with_error, with_interval
from results import page
from results.history_replays import MIN_EPISODES, N_PAST, PICKS, SHOWN, Episode, fixed_order, read_rows
from results.replays import cached, read_measured

RANDOM_POINTS = 1000  # of the space. They give its median, and the fixed order ranks them.
SUZUKI_CASES = ("i", "ii", "iii", "iv")
RIVALS = ("No past", "Fixed order", "The past's best runs")


def read_sets(data: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each set's runs. The first column is "campaign", and the last "result"."""
    deepar = read_rows(data, "deepar")
    yield "deepar", deepar.set_axis(["campaign", *deepar.columns[1:-1], "result"], axis=1)
    paths = {case: data / f"campaigns/suzuki_{case}.csv.gz" for case in SUZUKI_CASES}
    suzuki = pd.concat({case: read_measured(path, ["yield"], ("turnover",)) for case, path in paths.items()})
    yield "suzuki", suzuki.droplevel(1).reset_index(names="campaign").rename(columns={"yield": "result"})


def factors_of(inputs: pd.DataFrame) -> dict[str, Any]:
    """The smallest space that holds these runs: a range for each number, and the levels of each label."""
    numbers = inputs.select_dtypes("number")
    ranges = {name: {"low": float(values.min()), "high": float(values.max())} for name, values in numbers.items()}
    return ranges | {name: sorted(set(labels)) for name, labels in inputs.items() if name not in ranges}


class Emulator:
    """A campaign's result anywhere in the space, by extremely randomised trees, which pass through its own runs."""

    def __init__(self, factors: dict[str, Any], runs: pd.DataFrame) -> None:
        self.factors, self.space = factors, Space.read(factors)
        self.forest = ExtraTreesRegressor(50, random_state=0).fit(self.designs(runs), runs["result"])
        self.random_designs = self.space.encode(self.space.sample(RANDOM_POINTS, np.random.default_rng(0), {}))
        self.best, self.median = runs["result"].max(), np.median(self.forest.predict(self.random_designs))

    def designs(self, runs: pd.DataFrame) -> np.ndarray:
        """Runs as the forest sees them, `(n, D)`."""
        return self.space.encode(self.space.points(Table(runs[list(self.factors)])))

    def regret(self, designs: np.ndarray) -> float:
        """The regret of the best so far, averaged over the `designs (PICKS, D)`: 0 at the best, 1 at the median."""
        found = np.maximum.accumulate(self.forest.predict(designs))
        return float(((self.best - found) / (self.best - self.median)).clip(max=MAX_REGRET).mean())

    def suggested(self, **options: Any) -> np.ndarray:
        """The designs `(PICKS, D)` that an `Experiment` with these options asks for, one by one."""
        experiment, designs = Experiment(None, "result", space=self.factors, **options), []
        for _ in range(PICKS):
            (run,) = experiment.ask()
            designs.append(self.designs(pd.DataFrame([run.values])))
            experiment.tell(run, float(self.forest.predict(designs[-1])[0]))
        return np.vstack(designs)

    def in_fixed_order(self, past: pd.DataFrame) -> np.ndarray:
        """The random designs `(PICKS, D)` that the past's order of merit puts first."""
        groups = past.groupby("campaign")
        campaigns = [PastCampaign(str(name), self.designs(each), each["result"].to_numpy()) for name, each in groups]
        pool = PastCampaign("new", self.random_designs, np.zeros(RANDOM_POINTS))
        return self.random_designs[fixed_order(Episode(0, pool, campaigns, ()))]

    def best_runs(self, past: pd.DataFrame) -> np.ndarray:
        """The designs `(PICKS, D)` of each past campaign's best run, and then of each one's second best, and so on."""
        ranks = past.groupby("campaign")["result"].rank(method="first", ascending=False)
        return self.designs(past.iloc[ranks.argsort(kind="stable")[:PICKS]])


def space_regrets(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Each episode's campaign, and its regret under each rule. Every campaign is the new one equally often."""
    rng, groups, found = np.random.default_rng(0), dict(list(rows.groupby("campaign"))), []
    factors = factors_of(rows.iloc[:, 1:-1])
    for seed, name in enumerate(list(groups) * -(-MIN_EPISODES // len(groups))):
        others = rng.permutation([other for other in groups if other != name])[:N_PAST]
        past = pd.concat([groups[other].sample(SHOWN, random_state=rng) for other in others], ignore_index=True)
        lab = Emulator(factors, groups[name])
        picks = [lab.suggested(seed=seed), lab.in_fixed_order(past), lab.best_runs(past)]
        regrets = dict(zip(RIVALS, map(lab.regret, picks), strict=True))
        regrets["History"] = lab.regret(lab.suggested(seed=seed, history=past, campaign="campaign"))
        found.append({"campaign": name, **regrets})
    return found


def space_table(data: Path) -> None:
    """The table of regret in a space."""
    rows = []
    for name, runs in read_sets(data):
        regrets = pd.DataFrame(cached(f"history-space-{name}", partial(space_regrets, runs)))
        campaigns = regrets.pop("campaign").to_numpy()
        means = [with_error(estimate(each.to_numpy(), campaigns)) for _, each in regrets.items()]
        rivals = RIVALS[0], min(RIVALS[1:], key=lambda rival: regrets[rival].mean())
        gaps = [with_interval(estimate((regrets["History"] - regrets[each]).to_numpy(), campaigns)) for each in rivals]
        rows.append([f"{name} ({len(set(campaigns))})", *means, *gaps])
    page.table("history-space", ["Set (campaigns)", *RIVALS, "History", "Minus no past", "Minus the better rule"], rows)
