"""Replays through `Experiment` that test its prospect: the stated gains, and the advice to stop."""

from dataclasses import asdict
from functools import cache, partial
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
RUNS = INITIAL * np.arange(1, PLATES + 1)


def plates(frame: pd.DataFrame, starts: range) -> list[list[dict]]:
    """For each start and after each plate: the rows run, and the regret and the prospect in units of that gap."""
    y, replays = frame["result"].to_numpy(), []
    y = (y - y.max()) / (y.max() - np.median(y))
    for start in starts:
        rows, answers = first_rows(len(y), start), []
        experiment = begun(frame.assign(result=y), ["result"], rows)
        for plate in range(PLATES):
            for run in experiment.ask(INITIAL) if plate else []:
                experiment.tell(run, y[run.row])
                rows.append(int(run.row))
            decision = experiment.decide()
            prospect = decision.prospect and asdict(decision.prospect)
            answers.append({"regret": -y[decision.rows[0]], "prospect": prospect, "rows": list(rows)})
        replays.append(answers)
    return replays


@cache
def replayed(data: Path, names: tuple[str, ...], starts: int = STARTS) -> pd.DataFrame:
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


def plates_as_told(answers: pd.DataFrame, price: float) -> np.ndarray:
    """How many suggested plates each campaign `(tables, starts)` runs before it is told to stop."""
    goes_on = [not each or Prospect(**each | {"price": price}).worthwhile_runs for each in answers["prospect"]]
    return _by_start(answers, goes_on)[..., :-1].astype(bool).cumprod(2).sum(2)


def stopping_rows(answers: pd.DataFrame) -> list[list[object]]:
    """Stopping when told, against the fixed number of runs that is best on the other tables."""
    regrets, rows = _by_start(answers, answers["regret"]), []
    for price in PRICES:
        stops = plates_as_told(answers, price)
        net = -regrets - price * RUNS
        chosen = (net.sum((0, 1)) - net.sum(1)).argmax(1)
        told, fixed = np.take_along_axis(net, stops[..., None], 2)[..., 0], net[np.arange(len(net)), :, chosen]
        gaps = (with_interval(estimate((told - fixed).mean(axis))) for axis in (0, 1))
        rows.append([price, f"{RUNS[stops].mean():.0f}", f"{RUNS[chosen].mean():.0f}", f"{told.mean():.3f}", *gaps])
    return rows


def gain_rows(answers: pd.DataFrame) -> list[list[object]]:
    """The stated gain of 10 more runs beside the real one, as medians over the tables."""
    stated = _by_start(answers, [each["gains"][9] if each else np.nan for each in answers["prospect"]])
    regrets = _by_start(answers, answers["regret"])
    gains = {"Stated": np.nanmean(stated, 1)[:, :-2], "Real": (regrets[..., :-2] - regrets[..., 2:]).mean(1)}
    return [[name, *(f"{each:.3f}" for each in np.median(means, 0))] for name, means in gains.items()]


def redraw(data: Path) -> None:
    """On the reporting tables."""
    answers = replayed(data, tuple(real_tables.REPORTING))
    page.table("gains", ["Results so far", *RUNS[:-2]], gain_rows(answers))
    header = ["Price", "Runs, as told", "Fixed runs", "Net utility", "Minus fixed, over starts", "Over tables"]
    page.table("stopping", header, stopping_rows(answers))
