"""An hour of training with no aid, against each shipped model that is only level with its untrained control.

`python -m results.unaided MODEL ...` runs those alone, on one thread each. A run that was stopped goes on from runs/.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bed_agents.tndp.pretrained import FOLDER
from bed_envs import make_task
from bed_envs.support.commands import keep_heap
from bed_eval.statistics import estimate
from bed_eval.tables import with_interval
from bed_train import Plan, train
from results import page, stored
from results.controls import STEP, Paired, Setting, hpob

MINUTES = 60.0


class Attempt(NamedTuple):
    """A shipped model on its test problems, how the task's options differ in training, and the step that is scored."""

    setting: Setting
    in_training: dict[str, Any]
    step: int = STEP


def attempts(data: Path) -> Iterator[Attempt]:
    """One for each such model but the myopic twins and `general`, which needs an aid to fit any number of columns."""
    yield Attempt(Setting(FOLDER / "decision-al-dim5", "DecisionAL-v0", {"dim": 5}, 4000), {})
    yield Attempt(Setting(FOLDER / "top-k", "TopK-v0", {}, 2000), {})
    routes = {"data": data / "routes", "split": "test"}
    yield Attempt(Setting(FOLDER / "routes", "TopKRoutes-v0", routes), {"split": "train"})
    for space in ("rpart", "svm", "ranger"):
        yield Attempt(Setting(FOLDER / f"hpo-{space}", "TopKHPO-v0", hpob(data, space)), {"split": "train+validation"})
    yield Attempt(Setting(FOLDER / "search", "Search-v0", {}, 256), {}, step=50)


def measure(attempt: Attempt) -> stored.Scores:
    """Train the default network that has no aid, and score it and the shipped one."""
    model, env_id, options, episodes = attempt.setting
    folder = page.ROOT / "runs" / "results" / f"unaided-{model.name}"
    plain = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    plan = Plan(env_id, plain | attempt.in_training, minutes=MINUTES, settings={"aids": False}, threads=1)
    agent = train(plan, folder, resume=True, device="cpu", validation_episodes=0)
    paired = Paired(make_task(env_id, **options), episodes, attempt.step)
    scores = {name: paired.utility(f"tndp:path={path}") for name, path in (("unaided", folder), ("shipped", model))}
    notes = {"groups": paired.groups.tolist(), "steps": agent.num_timesteps}
    return {name: values.round(4).tolist() for name, values in scores.items()} | notes


def publish(data: Path) -> None:
    """Rewrite the table of docs/models.md from the stored scores."""
    rows = []
    for name in (attempt.setting.model.name for attempt in attempts(data)):
        if (stored.FOLDER / f"unaided-{name}.json").exists():
            run = stored.stored(f"unaided-{name}")
            difference = estimate(np.array(run["unaided"]) - run["shipped"], np.array(run["groups"]))
            rows.append([f"`{name}`", f"{len(run['groups']):,}", f"{run['steps']:,}", with_interval(difference)])
    page.table("unaided-hour", ["Model", "Problems", "Steps with no aid", "Minus the model"], rows)


def redraw(data: Path, models: list[str] | None = None) -> None:
    """Train and score each, or only these `models`, and rewrite the table."""
    for attempt in attempts(data):
        if models is None or attempt.setting.model.name in models:
            stored.stored(f"unaided-{attempt.setting.model.name}", partial(measure, attempt))
            publish(data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m results.unaided", description=__doc__)
    parser.add_argument("models", nargs="+", choices=[attempt.setting.model.name for attempt in attempts(Path())])
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of data sets; see docs/data.md")
    arguments = parser.parse_args()
    keep_heap()
    redraw(arguments.data, arguments.models)
