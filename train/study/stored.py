"""The baselines that ship with the suites: each one's score on every test problem, so that nobody need run it again."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bed_envs.adapters.registry import make_task
from bed_envs.core.fingerprint import changed
from bed_envs.support.errors import BedError
from bed_envs.support.files import from_json, read_bytes, to_json, write_atomically
from bed_train.study.suites import Suite

FOLDER = Path(__file__).parent / "baselines"
KIND, VERSION = "bed-envs baseline", 1


@dataclass
class Baseline:
    """One agent on the tasks of a suite that it has been run on.

    Attributes:
        scores: by task, the final net utility `(seeds, problems)`. An agent that is not trained has one row.
        runs: by task, the `agent` that played, which is a name or training options, and the task's `fingerprint`.
            Later suites add, for each seed, its `access`, its `learning` curve and its `realised` mean score; and, for
            an anchor, its `validation` score.
        cant_play: the tasks that the agent can't play, with the reason.
    """

    scores: dict[str, np.ndarray] = field(default_factory=dict)
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    cant_play: dict[str, str] = field(default_factory=dict)

    def is_complete(self, suite: Suite) -> bool:
        """Whether it has a score on every task of the suite that it can play."""
        return self.scores.keys() | self.cant_play.keys() == suite.tasks.keys()

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        """Read a baseline's file."""
        with np.load(io.BytesIO(read_bytes(path))) as saved:
            about = from_json(saved["about"].tobytes(), KIND, VERSION, path)
            return cls({task: saved[task] for task in about["runs"]}, about["runs"], about.get("cant_play", {}))

    def write(self, path: Path) -> None:
        """Write a baseline's file, with the scores in float32."""
        text = to_json(KIND, VERSION, {"runs": self.runs, "cant_play": self.cant_play})
        about = np.frombuffer(text.encode(), np.uint8)
        arrays: dict[str, Any] = {task: scores.astype(np.float32) for task, scores in self.scores.items()}
        np.savez_compressed(buffer := io.BytesIO(), about=about, **arrays)
        write_atomically(path, buffer.getvalue())


def path_of(suite: Suite, name: str) -> Path:
    """The file of a baseline."""
    return FOLDER / f"{suite.name}.{name}.npz"


def stored_baselines(suite: Suite) -> dict[str, Baseline]:
    """A suite's baselines, by name."""
    paths = sorted(FOLDER.glob(path_of(suite, "*").name))
    return {path.stem.removeprefix(f"{suite.name}."): Baseline.read(path) for path in paths}


def validation_scale(suite: Suite, task: str, episodes: int) -> tuple[float, float]:
    """The validation scores that count as 0 and 1.

    They are the anchors' on the same problems where those are stored, and else on the test problems.
    """
    anchors = [Baseline.read(path_of(suite, name)) for name in (suite.zero, suite.tasks[task].best)]
    is_paired = episodes == suite.validation_episodes and all("validation" in each.runs[task] for each in anchors)
    zero, one = (
        each.runs[task]["validation"] if is_paired else each.scores[task].mean(dtype=float) for each in anchors
    )
    return zero, one


def check_anchors(suite: Suite, names: Iterable[str]) -> None:
    """Refuse to run a suite whose tasks draw other problems here than its stored baselines played."""
    runs = Baseline.read(path_of(suite, suite.zero)).runs
    for name in names:
        task = suite.tasks[name]
        if part := changed(runs[name]["fingerprint"], make_task(task.id, **task.env_kwargs)):
            raise BedError(
                f"Here {task.id} has other {part} than the baselines of {suite.name} met, so no score would compare. "
                "Use the task as it is shipped, with the version of torch in constraints.txt."
            )
