"""A general TNDP on the table model, beside its untrained control: on the reporting tables, and on HPO-B."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from bed_envs import make_task
from bed_envs.data.hpob import SPACES
from bed_envs.support.files import write_atomically
from bed_eval.statistics import estimate
from bed_eval.tables import with_error, with_interval
from results import board, page
from results.controls import Paired, hpob
from results.real_tables import DEFAULT, REPORTING, TUNING, WIDE, read, replays

MODEL = page.EXTRA / "general-tables"  # not shipped, since it is no better than its control
AGENTS = {name: f"{name}:path={MODEL}" for name in ("tndp", "tndp-untrained")}
TOO_WIDE = ("dye_lasers", "buchwald_hartwig", "direct_arylation")  # for the 12 columns that it was trained with


def write_training_tables(data: Path) -> None:
    """The tuning tables, as the folder `data/tuning` that TopKMixed-v1 reads."""
    (data / "tuning").mkdir(exist_ok=True)
    for name in TUNING.keys() - TOO_WIDE:
        write_atomically(data / "tuning" / f"{name}.csv", read(data, name).to_csv(index=False))


def on_tables(data: Path) -> None:
    """Against the control and the default agent."""
    tables = list(replays(data, (name for name in REPORTING if name != WIDE)))
    agents = AGENTS | {DEFAULT: DEFAULT}
    runs = {name: np.stack([each.regret(name, agent).mean(1) for each in tables]) for name, agent in agents.items()}
    lines = []
    for name, regret in runs.items():
        gap = regret - runs["tndp-untrained"]
        intervals = [with_interval(estimate(gap.mean(axis))) if gap.any() else "" for axis in (0, 1)]
        lines.append([f"`{name}`", with_error(estimate(regret.mean(0))), *intervals])
    page.table("general-tables", ["Agent", "Regret", "Minus untrained, over starts", "Over tables"], lines)


def on_hpob(data: Path) -> None:
    """At step 10, from one initial set for each test task."""
    agents = AGENTS | {"ei": "ei"}
    lines = []
    for space in SPACES:
        task = make_task("TopKHPO-v0", **hpob(data, space))
        paired = Paired(task, len(task.groups))
        utility = {name: paired.utility(agent) for name, agent in agents.items()}
        scores = (f"{values.mean():.4f}" for values in utility.values())
        gaps = (with_interval(paired.difference(utility["tndp"], utility[name])) for name in list(agents)[1:])
        lines.append([space, *scores, *gaps])
    page.table("general-hpo", ["Step 10", "TNDP", "untrained", "`ei`", "Minus untrained", "Minus `ei`"], lines)


def for_the_board(data: Path) -> None:
    """Table-v1 as it comes, on one reporting table."""
    options = {"data": "campaigns/suzuki.csv.gz", "outcome": "yield", "horizon": 10}
    roles = {"random": "random", "myopic": DEFAULT, "tndp": "tndp"}
    env = gym.make("Table-v1", **options | {"data": data / str(options["data"])})
    comparison = page.run("table-v1", env, list(roles.values()), 30)
    board.store_comparison("Table-v1", comparison, "regret", roles, options=options)


def redraw(data: Path) -> None:
    """Tables, then HPO-B."""
    on_tables(data)
    for_the_board(data)
    on_hpob(data)


if __name__ == "__main__":
    write_training_tables(Path("data"))
