"""On Table-v0's held-out campaigns: the rules that learn from the training campaigns, beside TNDP trained on them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from bed_agents import TNDP, make_agent
from bed_envs.adapters.registry import make_env
from bed_eval.statistics import Estimate, estimate
from bed_eval.tables import with_error, with_interval
from results import page
from results.cards import aids
from results.history_replays import PICKS, read_rows
from results.replays import cached

SETS = ("arylation", "buchwald")
SEEDS, TRAINING_STEPS = range(3), 100_000


class Contest:
    """One set as Table-v0. An agent's score is the best yield so far, averaged over nine picks after a random row."""

    def __init__(self, data: Path, name: str) -> None:
        options = {"outcome": "yield", "task_column": "substrate", "k": 1, "recommend": "observed"}
        self.name = name
        self.make = partial(make_env, "Table-v0", data=read_rows(data, name), n_initial=1, horizon=PICKS - 1, **options)

    def new_tndp(self, seed: int) -> TNDP:
        """An untrained TNDP with the default settings, on the training campaigns."""
        return TNDP("TNDPPolicy", self.make(split="train"), seed=seed, device="cpu")

    def scores(self, label: str, build: Callable[[], Any]) -> pd.Series:
        """The score in each held-out episode, indexed by its campaign, of the agent that `build` gives."""

        def play() -> list[list[Any]]:
            comparison = page.run(f"history-{self.name}-{label}", self.make(split="test"), {label: build()})
            return [comparison.data_sets, comparison.values(label, "utility")[:, 1:].mean(1).tolist()]

        campaigns, scores = cached(f"history-table-{self.name}-{label}", play)
        return pd.Series(scores, campaigns)

    def rule(self, name: str, history: bool = False) -> pd.Series:
        """The `scores` of a rule."""
        label = f"{name}-history" if history else name
        return self.scores(label, lambda: make_agent(name, self.make(split="test", history=history)))

    def tndp(self, seed: int, steps: int) -> pd.Series:
        """The `scores` of a TNDP that has trained for so many `steps`."""
        new = partial(self.new_tndp, seed)
        return self.scores(f"tndp-{seed}-{steps}", lambda: new().learn(steps) if steps else new())

    def column(self) -> dict[str, str]:
        """The set's cells of the table, by their rows' headings."""
        untrained, trained = self.tndp(SEEDS[0], 0), [self.tndp(seed, TRAINING_STEPS) for seed in SEEDS]
        of_seeds, informed = sum(trained) / len(trained), self.rule("table-ei", history=True)
        return {
            "Held-out campaigns": str(informed.index.nunique()),
            "`random`": with_error(mean(self.rule("random"))),
            "`table-ei`": with_error(mean(self.rule("table-ei"))),
            "`tndp`, untrained": with_error(mean(untrained)),
            "`tndp`, each seed": ", ".join(f"{each.mean():.3f}" for each in trained),
            "Its aids": aids(self.new_tndp(SEEDS[0]).card),
            "`ei`, history": with_error(mean(self.rule("ei", history=True))),
            "`table-ei`, history": with_error(mean(informed)),
            "The seeds' mean minus untrained": with_interval(mean(of_seeds - untrained)),
            "`table-ei`, history, minus the seeds' mean": with_interval(mean(informed - of_seeds)),
        }


def mean(scores: pd.Series) -> Estimate:
    """The mean of `scores`, with its error clustered by campaign."""
    return estimate(scores.to_numpy(), scores.index.to_numpy())


def table_task_table(data: Path) -> None:
    """The table of Table-v0."""
    columns = [Contest(data, name).column() for name in SETS]
    rows = [[heading, *(column[heading] for column in columns)] for heading in columns[0]]
    page.table("history-table", ["Best yield", *SETS], rows)
