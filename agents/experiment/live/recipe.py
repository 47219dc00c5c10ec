"""The names and options that give a live study's task and agent again, from any folder."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from bed_agents.core.registry import agent_names
from bed_agents.experiment.live.pinning import pinned
from bed_agents.experiment.live.saved import Model
from bed_envs.adapters.registry import predictor_of
from bed_envs.core.fingerprint import Fingerprint, changed, fingerprint, is_costly
from bed_envs.core.task import Task
from bed_envs.support.files import real_path
from bed_envs.support.values import FileName, NotStorable, encode

_OPTION = re.compile(r"(\w+)=([^,]+)")  # of an agent's name, as in "static:path=plan.safetensors"


class Recipe:
    """What a file says of a study's task.

    Attributes:
        env_id: the id that gives the env again, or None.
        options: the task's options, as they were when the study began.
    """

    def __init__(self, env: Any, task: Task) -> None:
        has_id = predictor_of(env) is None and task.env_id != Task.env_id
        self.env_id = env if isinstance(env, str) else task.env_id if has_id else None
        self.task, self.options = task, pinned(task.options)
        self._last: tuple[Path, Model] | None = None  # a table among the options is slow to encode

    def model(self, folder: Path) -> Model:
        """For a file in `folder`. It has no task if an option is an object that no file can hold."""
        if self._last is None or self._last[0] != folder:
            self._last = folder, self._encoded(folder)
        return self._last[1]

    def fits(self, model: Model, folder: Path) -> bool:
        """Whether the `model` of a file in `folder` is this task, though another machine may have rounded it."""
        own = self.model(folder)
        if own == model:
            return True
        if (own.task, own.options) != (model.task, model.options):
            return False
        return model.fingerprint is None or not changed(model.fingerprint.model_dump(), self.task)

    def _encoded(self, folder: Path) -> Model:
        if self.env_id is None:
            return Model()
        try:
            options = encode(self.options, folder)
        except NotStorable:
            return Model()
        return Model.model_validate({"task": self.env_id, "options": options, "fingerprint": self._fingerprint})

    @cached_property
    def _fingerprint(self) -> Fingerprint | None:
        return None if is_costly(self.task) else fingerprint(self.task)


def agent_name(agent: Any) -> str | None:
    """What gives this agent again, from any folder; or None for an object."""
    if not isinstance(agent, str | os.PathLike):
        return None
    for path in [] if agent in agent_names() else [real_path(agent), real_path(f"{os.fspath(agent)}.zip")]:
        if os.path.exists(path):
            return FileName(path)
    return _OPTION.sub(lambda option: f"{option[1]}={pinned(option[2], option[1])}", str(agent))
