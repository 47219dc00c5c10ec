"""The results of a comparison, and the files that hold them."""

import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from bed_envs.support.errors import BedError, check_choice
from bed_envs.support.files import PathLike, from_json, read_bytes, to_json, write_atomically
from bed_eval.playing import Curves
from bed_eval.statistics import Estimate, estimate

KIND, VERSION = "bed-envs results", 1
SUMMARY, EPISODES = "results.json", "episodes.csv"
_KEYS = ["agent", "episode", "data_set", "step"]


@dataclass
class AgentResult:
    """One agent's scores `(episodes, T + 1)`, the predictor that made its decisions, and its time for one design."""

    curves: Curves
    predictor: str
    design_seconds: float


@dataclass
class Comparison:
    """Agents on the same problems. Printing it gives the table.

    Attributes:
        settings: the env id and options, the seed, and the number of episodes.
        data_sets: each episode's data set, or "" for a synthetic problem.
        agents: the results, by name.
        failures: the error of each agent that failed, by name.
    """

    settings: dict[str, Any]
    data_sets: list[str]
    agents: dict[str, AgentResult] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def values(self, agent: str, metric: str = "utility") -> np.ndarray:
        """A score for each episode and step, `(episodes, T + 1)`."""
        check_choice("agent", agent, self.agents)
        check_choice("metric", metric, self.agents[agent].curves)
        return self.agents[agent].curves[metric]

    def estimate(self, values: np.ndarray) -> Estimate:
        """The mean of `values (episodes, ...)`, with its error clustered by data set."""
        return estimate(values, np.array(self.data_sets))

    def curve(self, agent: str, metric: str = "utility") -> Estimate:
        """The mean score at each step, `(T + 1,)`."""
        return self.estimate(self.values(agent, metric))

    def difference(self, agent: str, other: str, step: int | None = -1, metric: str = "utility") -> Estimate:
        """The paired difference, `agent` minus `other`, at a step; for None, in the mean over steps 1 to T."""
        gap = self.values(agent, metric) - self.values(other, metric)
        return self.estimate(gap[:, 1:].mean(1) if step is None else gap[:, step])

    def summary(self) -> dict[str, Any]:
        """The content of results.json."""

        def plain(value: Estimate) -> dict[str, Any]:
            return {
                name: np.where(np.isfinite(part), part, np.array(None)).tolist()
                for name, part in value._asdict().items()
            }

        agents = {
            name: {
                "predictor": result.predictor,
                "design_seconds": result.design_seconds,
                "repeated_share": result.curves["repeated"][:, 1:].mean(),
                "mean_utility_over_steps": plain(self.estimate(result.curves["utility"][:, 1:].mean(1))),
                **{metric: plain(self.curve(name, metric)) for metric in result.curves if metric != "repeated"},
            }
            for name, result in self.agents.items()
        }
        differences = [
            {
                "agent": a,
                "minus": b,
                "final": plain(self.difference(a, b)),
                "over_steps": plain(self.difference(a, b, None)),
            }
            for a, b in permutations(self.agents, 2)
        ]
        return {"settings": self.settings, "agents": agents, "differences": differences, "failures": self.failures}

    def save(self, folder: PathLike) -> None:
        """Write results.json, episodes.csv and the figures, replacing any that are there."""
        from bed_eval.figures import write_figures

        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(self._rows())
        write_atomically(Path(folder, EPISODES), text.getvalue())
        write_atomically(Path(folder, SUMMARY), to_json(KIND, VERSION, self.summary()))
        write_figures(self, Path(folder))

    @classmethod
    def load(cls, folder: PathLike) -> "Comparison":
        """Read what `save` wrote."""
        import pandas as pd

        summary = from_json(read_bytes(Path(folder, SUMMARY)), KIND, VERSION, Path(folder, SUMMARY))
        content, comparison = (
            read_bytes(Path(folder, EPISODES)),
            cls(summary["settings"], [], failures=summary["failures"]),
        )
        try:
            table = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False)
            table[["agent", "data_set"]] = table[["agent", "data_set"]].map(_unguard)
            for name, entry in summary["agents"].items():
                rows, shape = table[table["agent"] == name], (summary["settings"]["episodes"], -1)
                curves = {
                    metric: rows[metric].replace("", "nan").to_numpy(float).reshape(shape)
                    for metric in table.columns[len(_KEYS) :]
                }
                comparison.agents[name] = AgentResult(curves, entry["predictor"], entry["design_seconds"])
                comparison.data_sets = list(rows["data_set"][rows["step"] == "0"])
        except (ValueError, KeyError) as error:
            raise BedError(f"{Path(folder, EPISODES)} is damaged ({error}). Run the comparison again.") from error
        return comparison

    def __str__(self) -> str:
        from bed_eval.tables import as_text

        return as_text(self)

    def _rows(self) -> Iterator[list[Any]]:
        metrics = next((list(result.curves) for result in self.agents.values()), [])
        yield _KEYS + metrics
        for name, result in self.agents.items():
            for episode, steps in enumerate(np.stack([result.curves[metric] for metric in metrics], 2).tolist()):
                for step, scores in enumerate(steps):
                    numbers = ["" if score != score else f"{score:.9g}" for score in scores]
                    yield [_guard(name), episode, _guard(self.data_sets[episode]), step, *numbers]


def _guard(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else text


def _unguard(text: str) -> str:
    return text.removeprefix("'")
