"""Each model that reads GP features, beside its untrained control. Untrained, such a network is the GP's own rule."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bed_agents import make_agent
from bed_agents.tndp.pretrained import FOLDER
from bed_envs import Simulator, Task, make_task
from bed_envs.data.hpob import SPACES
from bed_envs.support.seeding import stream
from bed_eval.playing import batch_size
from bed_eval.statistics import Estimate, estimate
from bed_eval.tables import with_interval
from results import page

STEP = 10


class Setting(NamedTuple):
    """A model, and the task and problems on which it is evaluated."""

    model: Path
    env_id: str
    options: dict[str, Any]
    episodes: int | None = None  # by default, the task's own evaluation set


def settings(data: Path) -> Iterator[Setting]:
    """Every model with `gp_features` whose results are published."""
    yield Setting(FOLDER / "routes", "TopKRoutes-v0", {"data": data / "routes", "split": "test"})
    yields = {"outcome": "yield", "data": data / "reactions/buchwald_hartwig.csv"}
    halides = yields | {"task_column": "Aryl_halide_SMILES", "split": "test"}
    yield Setting(page.EXTRA / "buchwald-hartwig", "Table-v0", halides, 100)
    arylation = yields | {"data": data / "reactions/direct_arylation.csv"}
    yield Setting(FOLDER / "general", "Table-v0", arylation, 50)
    yield Setting(FOLDER / "decision-al-dim5", "DecisionAL-v0", {"dim": 5}, 300)
    for model in ("top-k", "top-k-myopic"):
        yield Setting(FOLDER / model, "TopK-v0", {}, 200)
    for space in SPACES:
        yield Setting(FOLDER / f"hpo-{space}", "TopKHPO-v0", hpob(data, space))


def hpob(data: Path, space: str) -> dict[str, Any]:
    """The options of TopKHPO-v0 for one space's test tasks."""
    return {"data": data / "hpob", "space": space, "split": "test"}


class Paired:
    """The same evaluation problems for any agent, played only as far as `step`."""

    def __init__(self, task: Task, episodes: int | None = None, step: int = STEP) -> None:
        count, size = episodes or task.n_cases or len(task.groups), batch_size(task.layout)
        self.task, self.step = task, step
        self.batches = [
            task.cases(start, min(size, count - start), stream(0, "evaluation", start))
            for start in range(0, count, size)
        ]
        self.groups = torch.cat([batch.truth.group for batch in self.batches]).numpy()

    @torch.no_grad()
    def utility(self, name: str) -> np.ndarray:
        """The realised utility `(episodes,)`, with the agent's own predictor deciding."""
        agent, scores = make_agent(name, self.task), []
        for batch in self.batches:
            simulator = Simulator(self.task, batch)
            for _ in range(self.step):
                simulator.step(agent.act(simulator.state, deterministic=True))
            deciding = Simulator(self.task, batch._replace(state=simulator.state), agent.predictor)
            scores.append(deciding.scores()["utility"])
        return torch.cat(scores).double().numpy()

    def difference(self, first: np.ndarray, second: np.ndarray) -> Estimate:
        """The paired difference of two agents' utilities, with its error clustered by data set."""
        return estimate(first - second, self.groups)


def row(setting: Setting) -> list[object]:
    """A model's row of the table: its utility, trained minus untrained."""
    paired = Paired(make_task(setting.env_id, **setting.options), setting.episodes)
    trained, untrained = (paired.utility(f"{name}:path={setting.model}") for name in ("tndp", "tndp-untrained"))
    return [f"`{setting.model.name}`", len(trained), with_interval(paired.difference(trained, untrained))]


def redraw(data: Path) -> None:
    """Rewrite the table of trained models against their untrained controls."""
    page.table("controls", ["Model", "Problems", "Trained minus untrained"], map(row, settings(data)))
