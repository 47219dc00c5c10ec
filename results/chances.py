"""Whether the chances that `Experiment` states come true: of the best row, of meeting a limit, of the best treatment.

A campaign is played once, and kept as its runs in order. Each answer is then that of an experiment which has been told
the first so many of them. No constant was fitted on these tables.
"""

import io
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bed_agents import Experiment
from bed_envs.data import hpob
from bed_envs.support.files import read_bytes
from results import page, real_tables, stopping
from results.campaigns import INITIAL, RANGED, Ranged, begun, first_rows, kept, measured

BANDS = (0, 0.3, 0.5, 0.7, 0.85, 0.95, 1)
SURE = 0.85  # the stated chances from here up are shown on their own
COUNTS = (10, 20, 30, 40)  # the numbers of results after which the other questions are asked
STARTS, PRICE = 10, 0.005
MANY_TABLES = 8  # with fewer, an interval resamples campaigns
MOST_ROWS = 1000  # of a further table
RESAMPLES = 10_000
Tables = Mapping[str, pd.DataFrame]
Campaigns = Mapping[str, list[list[int]]]  # for each table and start, the rows in the order of their runs


class Answer(NamedTuple):
    """A stated chance, and whether it came true."""

    table: str
    start: int
    runs: int
    stated: float
    right: bool


def played(
    frame: pd.DataFrame, outcomes: list[str], starts: int = STARTS, runs: int = max(COUNTS), **options: Any
) -> list[list[int]]:
    """Each start's rows: five at random, and then the suggested plates of five."""
    campaigns = []
    for start in range(starts):
        rows = first_rows(len(frame), start)
        experiment = begun(frame, outcomes, rows, **options)
        while len(rows) < runs:
            for run in experiment.ask(INITIAL):
                experiment.tell(run, frame.loc[run.row, outcomes].to_dict())
                rows.append(int(run.row))
        campaigns.append(rows)
    return campaigns


def of_rankings(tables: Tables, campaigns: Campaigns, counts: Any = COUNTS, **options: Any) -> Iterator[Answer]:
    """The chance that the named rows are within the tolerance of the best. A count of None is the whole campaign."""
    for name, frame in tables.items():
        y = frame["result"].to_numpy()
        for start, rows in enumerate(campaigns[name]):
            for count in counts:
                decision = begun(frame, ["result"], rows[:count], budget=1, **options).decide()
                if prospect := decision.prospect:
                    regret = np.sort(y)[-len(decision.rows) :].sum() - np.sort(y[decision.rows]).sum()
                    yield Answer(name, start, count or 0, prospect.probability_right, regret <= prospect.tolerance)


def of_limits(name: str, frame: pd.DataFrame, outcomes: list[str], share: float) -> tuple[list[Answer], list[Answer]]:
    """With an upper limit that a `share` of the rows meet: the decision's chance, and each next run's of meeting it."""
    y, other = (frame[each].to_numpy() for each in outcomes)
    bound = np.quantile(other, share)
    within, limit = other <= bound, f"{outcomes[1]}<={bound}"
    decisions, runs = [], []
    for start, rows in enumerate(kept(f"chances-limit-{name}", partial(played, frame, outcomes, require=limit))):
        for count in range(INITIAL, max(COUNTS), INITIAL):
            experiment = begun(frame, outcomes, rows[:count], require=limit, budget=1)
            decision, plate = experiment.decide(), rows[count : count + INITIAL]
            if prospect := decision.prospect:
                row = decision.rows[0]
                right = within[row] and y[within].max() - y[row] <= prospect.tolerance
                decisions.append(Answer(name, start, count, prospect.probability_right, right))
                stated = experiment.predict(frame.iloc[plate])["probability_feasible"]
                runs += [Answer(name, start, count, *each) for each in zip(stated, within[plate], strict=True)]
    return decisions, runs


def played_in_space(ranged: Ranged, starts: int) -> list[list[dict[str, Any]]]:
    """Each start's runs with their regrets `y`: a first plan of ten, and then the suggested plates of five."""
    campaigns = []
    for start in range(starts):
        experiment, runs = Experiment(None, "y", space=ranged.space, minimize=True, seed=start), []
        while len(runs) < max(COUNTS):
            for run in experiment.ask(INITIAL if runs else min(COUNTS)):
                runs.append(run.values | {"y": ranged.regret(run.values, start)})
                experiment.tell(run, runs[-1]["y"])
        campaigns.append(runs)
    return campaigns


def of_spaces(functions: Mapping[str, Ranged], starts: int = STARTS) -> Iterator[Answer]:
    """The chance that the named run is within the tolerance of a function's optimum."""
    for name, ranged in functions.items():
        for start, runs in enumerate(kept(f"chances-space-{name}", partial(played_in_space, ranged, starts))):
            for count in COUNTS:
                table = pd.DataFrame(runs[:count])
                decision = Experiment(table, "y", space=ranged.space, minimize=True, budget=1).decide()
                if prospect := decision.prospect:
                    right = table["y"][decision.rows[0]] <= prospect.tolerance
                    yield Answer(name, start, count, prospect.probability_right, right)


def of_treatments(name: str, frame: pd.DataFrame, treatment: str, cases: int = 25) -> Iterator[Answer]:
    """The chance that the named level of a column is best for a held-out case that was measured under every level."""
    others = [column for column in frame if column not in (treatment, "result")]
    truths = frame.pivot(index=others, columns=treatment, values="result").dropna()
    for start, (case, truth) in enumerate(truths.sample(cases, random_state=0).iterrows()):
        target = dict(zip(others, case, strict=True))
        rest = frame[(frame[others] != pd.Series(target)).any(axis=1)].sample(frac=1, random_state=start)
        for count in 2 * np.array(COUNTS):
            table = rest.assign(result=rest["result"].where(np.arange(len(rest)) < count))
            options = {"decision": treatment, "target": target, "keep": others, "budget": 0}
            choice = Experiment(table, "result", **options).decide().choices[0]
            yield Answer(name, start, count, choice.probability_best, truth[choice.treatment] == truth.max())


def further_tables(data: Path) -> dict[str, pd.DataFrame]:
    """Tables outside the table model's benchmark: two of each HPO-B space, and a robot's pushes."""
    tables = {}
    for label, space in hpob.SPACES.items():
        for pool in hpob.read_split(data / "hpob", space, "test")[:2]:
            tables[f"{label}-{pool.name}"] = pd.DataFrame(pool.x).add_prefix("x").assign(result=pool.y.astype(float))
    read_bytes(data / "grids/robotpush3.csv")  # a missing file skips the section
    pushes = pd.read_csv(data / "grids/robotpush3.csv", names=["x0", "x1", "x2", "result"]).dropna()
    tables["robotpush3"] = pushes.assign(result=-pushes["result"])
    distinct = {name: each.groupby(list(each)[:-1], as_index=False).mean() for name, each in tables.items()}
    return {name: each.sample(frac=1, random_state=0, ignore_index=True)[:MOST_ROWS] for name, each in distinct.items()}


def unseen_tables(data: Path, name: str) -> dict[str, pd.DataFrame]:
    """Each campaign of a history, whose first column names it and whose last is to be maximised."""
    path = data / f"history/{name}.csv.gz"
    rows = pd.read_csv(io.BytesIO(read_bytes(path)), compression="gzip").dropna()
    campaign, *inputs, outcome = rows
    rows = rows.rename(columns={outcome: "result"})
    return {key: each.groupby(inputs, as_index=False)["result"].mean() for key, each in rows.groupby(campaign)}


def of_unseen(data: Path, name: str, starts: int, counts: tuple[int, ...]) -> list[Answer]:
    """The default chance in the campaigns of a history."""
    tables, play = unseen_tables(data, name), partial(played, outcomes=["result"], starts=starts, runs=max(counts))
    campaigns = {key: kept(f"chances-{name}-{key}", partial(play, frame)) for key, frame in tables.items()}
    return list(of_rankings(tables, campaigns, counts))


def questions(data: Path) -> Iterator[tuple[str, list[Answer]]]:
    """Each kind of stated chance, with its answers. The first is the default one on the reporting tables."""
    tables = {name: real_tables.read(data, name) for name in real_tables.REPORTING}
    replays = stopping.replayed(data, tuple(tables))
    last = replays[replays["runs"] == replays["runs"].max()]
    suggested = {name: list(each["rows"]) for name, each in last.groupby("table")}
    yield "The best row, within the default tolerance", list(of_rankings(tables, suggested, stopping.RUNS.tolist()))

    stops = dict(zip(tables, stopping.RUNS[stopping.plates_as_told(replays, PRICE)], strict=True))
    stopped = {name: [rows[:n] for rows, n in zip(suggested[name], stops[name], strict=True)] for name in tables}
    yield f"The same on being told to stop, at a price of {PRICE}", list(of_rankings(tables, stopped, [None]))

    half = {name: each[: STARTS // 2] for name, each in suggested.items()}
    yield "The very best row", list(of_rankings(tables, half, tolerance=0))
    yield "The best three rows", list(of_rankings(tables, half, top=3))

    rng = np.random.default_rng(0)
    shuffled = {name: [rng.permutation(len(tables[name])).tolist() for _ in half[name]] for name in tables}
    yield "The best row, after random runs", list(of_rankings(tables, shuffled))

    further = further_tables(data)
    play = partial(played, outcomes=["result"], starts=STARTS // 2)
    campaigns = {name: kept(f"chances-{name}", partial(play, frame)) for name, frame in further.items()}
    yield "The best row, on nine further tables", list(of_rankings(further, campaigns))
    yield "The best row, on 11 unseen DeepAR tables", of_unseen(data, "deepar", STARTS // 2, COUNTS)
    yield "The best row, on 37 unseen plates of 20 reactions", of_unseen(data, "deoxyfluorination", 2, (5, 10, 15))

    sizes = ["drug_loading", "particle_diameter"]
    lnp3 = of_limits("lnp3", measured(data / "campaigns/lnp3.csv.gz", sizes, ("encap_efficiency",)), sizes, 0.25)
    cofs = of_limits("cofs", measured(data / "screening/cofs.csv", ["HF", "LF"]), ["HF", "LF"], 0.75)
    yield "The best row within a limit (lnp3, cofs)", lnp3[0] + cofs[0]
    yield "A suggested run meets that limit", lnp3[1] + cofs[1]
    yield "The optimum of a space (Branin, Hartmann-6)", list(of_spaces(RANGED))

    columns = ("lnp3", "solid_lipid"), ("perovskites", "cation"), ("perovskites", "anion")
    answers = [each for name, column in columns for each in of_treatments(column, tables[name], column)]
    yield "The best treatment (lnp3, perovskites)", answers


def mean_with_interval(answers: pd.DataFrame, values: pd.Series, by: list[str], form: str) -> str:
    """The mean of a value for each answer, and a 95% interval that resamples whole groups `by` these columns."""
    groups = values.groupby([answers[column] for column in by]).agg(["sum", "size"]).to_numpy()
    drawn = np.random.default_rng(0).integers(len(groups), size=(RESAMPLES, len(groups)))
    total, count = groups[drawn].sum(1).T
    low, high = np.quantile(total / count, [0.025, 0.975])
    return f"{values.mean():{form}} [{low:{form}}, {high:{form}}]"


def groups_of(answers: pd.DataFrame) -> list[str]:
    """The columns that tell independent answers apart: the table, or else the campaign."""
    return ["table"] if answers["table"].nunique() >= MANY_TABLES else ["table", "start"]


def sureness(answers: pd.DataFrame, by: list[str]) -> list[object]:
    """How many answers there are, their mean stated chance, and how often they were right."""
    if answers.empty:
        return [0, "", ""]
    return [len(answers), f"{answers['stated'].mean():.0%}", mean_with_interval(answers, answers["right"], by, ".0%")]


def band_rows(answers: pd.DataFrame) -> list[list[object]]:
    """`sureness` in each band of stated chance."""
    bands = answers.groupby(pd.cut(answers["stated"], BANDS, include_lowest=True), observed=True)
    return [[f"{max(band.left, 0):.0%} to {band.right:.0%}", *sureness(each, ["table"])] for band, each in bands]


def question_row(label: str, answers: pd.DataFrame) -> list[object]:
    """All the answers, the sure ones, and the Brier score beside that of the hit rate after as many results."""
    by, right = groups_of(answers), answers["right"].astype(float)
    brier = (answers["stated"] - right) ** 2
    rival = (right.groupby(answers["runs"]).transform("mean") - right) ** 2
    overall = f"{answers['stated'].mean():.0%}, {right.mean():.0%}"
    scores = f"{brier.mean():.3f}", mean_with_interval(answers, brier - rival, by, "+.3f")
    return [label, overall, *sureness(answers[answers["stated"] >= SURE], by), *scores]


def redraw(data: Path) -> None:
    """The bands of the default chance, and a row for each kind."""
    asked = {label: pd.DataFrame(answers) for label, answers in questions(data)}
    page.table("sureness", ["Stated chance", "Answers", "Their mean", "Right"], band_rows(next(iter(asked.values()))))
    header = ["The chance of", "All: stated, right", f"Answers from {SURE:.0%}", "Their mean", "Right", "Brier"]
    page.table("chances", [*header, "Minus the hit rate's"], [question_row(*each) for each in asked.items()])
