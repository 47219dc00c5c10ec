"""Replays through `Experiment` that test its prospect: the stated chances and gains, and the advice to stop."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bed_agents.experiment.answers import Prospect
from bed_eval.statistics import estimate
from bed_eval.tables import with_interval
from results import page, real_tables
from results.campaigns import INITIAL, begun, first_rows, in_blocks

PLATES, STARTS = 8, 10
PRICES = (0.002, 0.005, 0.01, 0.02)  # shares of the gap from a table's median row to its best
BANDS = (0, 0.3, 0.5, 0.7, 0.85, 0.95, 1)
RUNS = INITIAL * np.arange(1, PLATES + 1)


def plates(frame: pd.DataFrame, starts: range) -> list[list[dict]]:
    """For each start and after each plate, the decision's regret and its prospect, in units of that gap."""
    y, replays = frame["result"].to_numpy(), []
    y = (y - y.max()) / (y.max() - np.median(y))
    for start in starts:
        experiment, answers = begun(frame.assign(result=y), ["result"], first_rows(len(y), start)), []
        for plate in range(PLATES):
            for run in experiment.ask(INITIAL) if plate else []:
                experiment.tell(run, y[run.row])
            decision = experiment.decide()
            prospect = decision.prospect and asdict(decision.prospect)
            answers.append({"regret": -y[decision.rows[0]], "prospect": prospect})
        replays.append(answers)
    return replays


def replayed(data: Path, names: list[str], starts: int = STARTS) -> pd.DataFrame:
    """One row for each table, start and plate."""
    rows = []
    for name in names:
        replays = in_blocks(f"stopping-{name}", partial(plates, real_tables.read(data, name)), starts)
        for start, answers in enumerate(replays):
            rows += [{"table": name, "start": start, "runs": n, **each} for n, each in zip(RUNS, answers, strict=True)]
    return pd.DataFrame(rows)


def _by_start(answers: pd.DataFrame, values: object) -> np.ndarray:
    """A value for each answer, as `(tables, starts, plates)`."""
    return np.reshape(values, (answers["table"].nunique(), -1, PLATES))


def stopping_rows(answers: pd.DataFrame) -> list[list[object]]:
    """Stopping when told, against the fixed number of runs that is best on the other tables."""
    regrets, rows = _by_start(answers, answers["regret"]), []
    for price in PRICES:
        goes_on = [not each or Prospect(**each | {"price": price}).worthwhile_runs for each in answers["prospect"]]
        stops = _by_start(answers, goes_on)[..., :-1].astype(bool).cumprod(2).sum(2)
        net = -regrets - price * RUNS
        chosen = (net.sum((0, 1)) - net.sum(1)).argmax(1)
        told, fixed = np.take_along_axis(net, stops[..., None], 2)[..., 0], net[np.arange(len(net)), :, chosen]
        gaps = (with_interval(estimate((told - fixed).mean(axis))) for axis in (0, 1))
        rows.append([price, f"{RUNS[stops].mean():.0f}", f"{RUNS[chosen].mean():.0f}", f"{told.mean():.3f}", *gaps])
    return rows


def sureness_rows(answers: pd.DataFrame) -> list[list[object]]:
    """For each band of stated chance, how often the decision was right. The interval resamples whole tables."""
    answers = answers.dropna(subset="prospect")
    stated = pd.DataFrame(list(answers["prospect"]), index=answers.index)
    answers = answers.assign(said=stated["probability_right"], right=answers["regret"] <= stated["tolerance"])
    rows, rng = [], np.random.default_rng(0)
    for band, each in answers.groupby(pd.cut(answers["said"], BANDS, include_lowest=True), observed=True):
        counts = each.groupby("table")["right"].agg(["sum", "size"]).to_numpy()
        right, total = counts[rng.integers(len(counts), size=(10_000, len(counts)))].sum(1).T
        low, high = np.quantile(right / total, [0.025, 0.975])
        found = f"{each['right'].mean():.0%} [{low:.0%}, {high:.0%}]"
        rows.append([f"{max(band.left, 0):.0%} to {band.right:.0%}", len(each), f"{each['said'].mean():.0%}", found])
    return rows


def gain_rows(answers: pd.DataFrame) -> list[list[object]]:
    """The stated gain of 10 more runs beside the real one, as medians over the tables."""
    stated = _by_start(answers, [each["gains"][9] if each else np.nan for each in answers["prospect"]])
    regrets = _by_start(answers, answers["regret"])
    gains = {"Stated": np.nanmean(stated, 1)[:, :-2], "Real": (regrets[..., :-2] - regrets[..., 2:]).mean(1)}
    return [[name, *(f"{each:.3f}" for each in np.median(means, 0))] for name, means in gains.items()]


def redraw(data: Path) -> None:
    """On the reporting tables."""
    answers = replayed(data, list(real_tables.REPORTING))
    page.table("sureness", ["Stated chance", "Answers", "Their mean", "Right"], sureness_rows(answers))
    page.table("gains", ["Results so far", *RUNS[:-2]], gain_rows(answers))
    header = ["Price", "Runs, as told", "Fixed runs", "Net utility", "Minus fixed, over starts", "Over tables"]
    page.table("stopping", header, stopping_rows(answers))
