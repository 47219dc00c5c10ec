"""What past campaigns are worth to a new one: on real histories, and with a useless or a reversed past.

The model's constants were chosen on the campaigns at even places in sorted order, so the others are also shown alone.
"""

import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bed_agents import Experiment
from bed_agents.experiment.advice.backtest import regrets, replay
from bed_agents.experiment.report.charts import save_backtest
from bed_envs.data import hpob
from bed_envs.predictors.gaussian.history import HistoryGP, PastCampaign
from bed_eval.statistics import Estimate, estimate
from bed_eval.tables import with_error, with_interval
from results import page
from results.history_advice import advice_tables
from results.history_replays import (
    PICKS,
    SETS,
    Episode,
    Family,
    episodes,
    fixed_order,
    misplaced_past,
    no_past,
    read_family,
    read_rows,
    reversed_past,
    sample,
    unrelated_past,
    with_past,
)
from results.history_spaces import space_table
from results.history_table_task import table_task_table
from results.replays import cached

OBOE_FOLDS, OBOE_STEPS = 4, (1, 3, 5, 10)
BACKTESTED = 24
TIMED_CAMPAIGNS, TIMED_ROWS = (50, 500), 200


def played(name: str, cases: Sequence[Episode], rule: Callable[[Episode], list[int]], picks: int = PICKS) -> np.ndarray:
    """The regrets `(episodes, picks)` of a rule."""
    chosen = cached(f"history-{name}-{rule.__name__}", lambda: [rule(case) for case in cases])
    return np.array([regrets(case.new.y, rows, picks) for case, rows in zip(cases, chosen, strict=True)])


class Replays:
    """The episodes of one set, and the estimates of their means, clustered by campaign."""

    def __init__(self, name: str, cases: Iterator[Episode]) -> None:
        self.name, self.cases = name, list(cases)
        self.places = np.array([case.place for case in self.cases])
        self._regrets: dict[str, np.ndarray] = {}

    def regrets(self, rule: Callable[[Episode], list[int]], picks: int = PICKS) -> np.ndarray:
        """A rule's regrets `(episodes, picks)`. Each rule is played once."""
        if rule.__name__ not in self._regrets:
            self._regrets[rule.__name__] = played(self.name, self.cases, rule, picks)
        return self._regrets[rule.__name__]

    def means(self, rule: Callable[[Episode], list[int]]) -> np.ndarray:
        """Each episode's regret, averaged over the picks."""
        return self.regrets(rule).mean(1)

    def estimate(self, values: np.ndarray) -> Estimate:
        """The mean of one value for each episode."""
        return estimate(values, self.places)


def ratio(sets: Sequence[Replays], rule: Callable[[Episode], list[int]], untuned: bool = False) -> str:
    """A rule's mean regret over the sets, as a multiple of that with no past. The interval resamples campaigns."""
    rng, totals, draws = np.random.default_rng(0), np.zeros(2), np.zeros((10_000, 2))
    for each in sets:
        frame = pd.DataFrame({"rule": each.means(rule), "none": each.means(no_past)}).groupby(each.places).mean()
        values = (frame[frame.index % 2 == 1] if untuned else frame).to_numpy()
        totals += values.mean(0)
        draws += values[rng.integers(len(values), size=(len(draws), len(values)))].mean(1)
    low, high = np.quantile(draws[:, 0] / draws[:, 1], [0.025, 0.975])
    return f"{totals[0] / totals[1]:.2f} [{low:.2f}, {high:.2f}]"


def regret_row(label: str, replays: Replays) -> list[str]:
    """The regret with no past, by the fixed order and with the history, and the last one's paired differences."""
    none, order, history = (replays.means(rule) for rule in (no_past, fixed_order, with_past))
    means = [with_error(replays.estimate(each)) for each in (none, order, history)]
    return [label, *means, *(with_interval(replays.estimate(history - rival)) for rival in (none, order))]


def regret_tables(data: Path) -> None:
    """The tables of regret with a real past, an unrelated one and a reversed one."""
    families = {name: read_family(data, name) for name in SETS}
    sets = [Replays(name, episodes(family)) for name, family in families.items()]
    rows = [regret_row(f"{each.name} ({len(set(each.places))})", each) for each in sets]
    for name, family in families.items():
        rows.append(regret_row(f"{name}, one past campaign", Replays(f"{name}-one", episodes(family, 30, n_past=1))))
    for name in hpob.SPACES:
        replays = Replays(name, episodes(read_family(data, name), 18))
        rows.append(regret_row(f"HPO-B's {name} ({len(set(replays.places))})", replays))
    header = ["Set (campaigns)", "No past", "Fixed order", "History", "Minus no past", "Minus the order"]
    page.table("history-regret", header, rows)

    rules = {"The fixed order": fixed_order, "History": with_past}
    rules |= {"History, shuffled": unrelated_past, "History of another problem": misplaced_past}
    rows = [[label, ratio(sets, rule), ratio(sets, rule, untuned=True)] for label, rule in rules.items()]
    page.table("history-ratios", ["Regret over that with no past", "All campaigns", "Those not tuned on"], rows)

    rows = []
    for each in sets[2:]:
        none, misled = each.regrets(no_past)[:, -1], each.regrets(reversed_past, 2 * PICKS)
        means = [with_error(each.estimate(values)) for values in (none, misled[:, PICKS - 1], misled[:, -1])]
        rows.append([each.name, *means, with_interval(each.estimate(misled[:, -1] - none))])
    header = ["Regret", "No past, after 10", "Reversed, after 10", "Reversed, after 20", "The last minus the first"]
    page.table("history-reversed", header, rows)


def greedy_list(past: Sequence[PastCampaign]) -> np.ndarray:
    """The designs `(PICKS, D)` that, in turn, most raise the past campaigns' mean best result. Gaps count as worst."""
    designs, design_of = np.unique(np.vstack([each.x for each in past]), axis=0, return_inverse=True)
    results = np.array([np.full(len(designs), each.y.min()) for each in past])
    campaign_of = np.repeat(np.arange(len(past)), [len(each.y) for each in past])
    results[campaign_of, design_of.ravel()] = np.concatenate([each.y for each in past])
    best, chosen = results.min(1, keepdims=True), []
    for _ in range(PICKS):
        chosen.append(np.maximum(results, best).mean(0).argmax())
        best = np.maximum(best, results[:, chosen[-1:]])
    return designs[chosen]


def oboe_regrets(family: Family) -> dict[str, list[list[float]]]:
    """Each rule's regrets in error points, on every data set. Those of the other folds are its past, whole."""
    rng, found = np.random.default_rng(0), dict[str, list[list[float]]]()
    folds = rng.permutation(len(family.campaigns)) % OBOE_FOLDS
    for fold in range(OBOE_FOLDS):
        past = [each for each, own in zip(family.campaigns, folds, strict=True) if own != fold and np.ptp(each.y)]
        predictor, listed = HistoryGP.of(past, family.widths), greedy_list(past)
        for index in np.flatnonzero(folds == fold):
            new = sample(family.campaigns[index], len(family.campaigns[index].y), rng)
            results = {
                "Random": new.y[:PICKS],
                "The fixed greedy list": [new.y[(new.x == x).all(1)].max(initial=new.y.min()) for x in listed],
                "History": new.y[replay(predictor, new, PICKS)],
            }
            for label, y in results.items():
                found.setdefault(label, []).append((100 * (new.y.max() - np.maximum.accumulate(y))).tolist())
    return found


def oboe_table(data: Path) -> None:
    """The table of regret on oboe, beside the fixed greedy list."""
    found = cached("history-oboe", partial(oboe_regrets, read_family(data, "oboe")))
    curves = {label: np.array(each)[:, np.array(OBOE_STEPS) - 1] for label, each in found.items()}
    rows = [[label, *(with_error(estimate(each)) for each in curve.T)] for label, curve in curves.items()]
    differences = curves["History"] - curves["The fixed greedy list"]
    rows.append(["History minus the list", *(with_interval(estimate(each)) for each in differences.T)])
    page.table("history-oboe", ["Models tried", *OBOE_STEPS], rows)


def backtest_figure(data: Path) -> None:
    """What `--backtest` draws for the first `BACKTESTED` arylations."""
    rows = read_rows(data, "arylation")
    past = rows[rows["substrate"].isin(rows["substrate"].unique()[:BACKTESTED])]
    new = past[["ligand"]].drop_duplicates().assign(**{"yield": np.nan})
    backtest = Experiment(new, "yield", history=past, campaign="substrate").backtest(PICKS)
    save_backtest(backtest, page.ROOT / "docs" / "figures" / "backtest.png")


def timed(n_campaigns: int) -> list[str]:
    """The CPU seconds of the first suggestion and of the slowest of nine more, and this process's peak memory."""
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)

    def campaign(name: int) -> pd.DataFrame:
        x, labels = rng.random((TIMED_ROWS, 5)), rng.integers(8, size=TIMED_ROWS)
        y = np.sin(labels) - 4 * np.square(x - rng.normal(0.5, 0.1, 5)).sum(1) + rng.normal(0, 0.1, TIMED_ROWS)
        return pd.DataFrame(x).add_prefix("x").assign(label=[f"L{each}" for each in labels], y=y, campaign=name)

    past, new = pd.concat(map(campaign, range(n_campaigns))), campaign(-1).drop(columns="campaign")
    clock = [time.process_time()]
    experiment = Experiment(new.assign(y=np.nan), "y", history=past, campaign="campaign")
    for _ in range(PICKS):
        (run,) = experiment.ask()
        experiment.tell(run, new["y"][run.row])
        clock.append(time.process_time())
    first, *later = np.diff(clock)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [f"{n_campaigns} of {TIMED_ROWS} rows", f"{first:.1f} s", f"{max(later):.2f} s", f"{peak:,.0f} MB"]


def speed_table() -> None:
    """The table of time and memory, each row from a new process."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(timed, TIMED_CAMPAIGNS))
    page.table("history-speed", ["Past campaigns", "First suggestion", "Each later one", "Peak memory"], rows)


def redraw(data: Path) -> None:
    """Publish the tables and the figure of docs/history.md."""
    speed_table()
    regret_tables(data)
    space_table(data)
    oboe_table(data)
    advice_tables(data)
    table_task_table(data)
    backtest_figure(data)
