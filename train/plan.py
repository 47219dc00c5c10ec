"""What a run is asked to do, as stored in its run.json."""

import json
import platform
import shlex
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import read_document, to_json, write_atomically

KIND, VERSION, RECORD = "bed-envs run", 1, "run.json"
_PACKAGES = ["bed-envs", "torch", "gymnasium", "stable-baselines3", "numpy"]


@dataclass(frozen=True)
class Plan:
    """A task, a budget and TNDP's settings. None means the default or, when resuming, what the run had."""

    __pydantic_config__ = ConfigDict(extra="forbid")  # in run.json, a misspelt budget must not pass for none

    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    steps: int | None = None
    minutes: float | None = None
    preset: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.minutes is not None:
            raise BedError("Give a budget in steps or in minutes, not both.")
        if self.steps is not None:
            check_int("steps", self.steps, 1)
        if self.minutes is not None:
            check_number("minutes", self.minutes, 1e-3)

    def command(self) -> str:
        """The command that carries out this plan."""

        def pairs(options: dict[str, Any]) -> list[str]:
            return [f"{k}={v if isinstance(v, str) else json.dumps(v, default=str)}" for k, v in options.items()]

        words = ["bed-train", self.env_id, "--out", "DIR"]
        for name in ("steps", "minutes", "preset", "seed", "threads"):
            words += [] if getattr(self, name) in (None, "default") else [f"--{name}", str(getattr(self, name))]
        for flag, options in (("--env-kwargs", self.env_kwargs), ("--set", self.settings)):
            words += [flag, *pairs(options)] if options else []
        return shlex.join(words)

    def write(self, folder: Path, **extra: Any) -> None:
        """Record the plan, with the versions of what runs it."""
        versions = {name: version(name) for name in _PACKAGES} | {"python": platform.python_version()}
        write_atomically(folder / RECORD, to_json(KIND, VERSION, {"plan": asdict(self), "versions": versions, **extra}))

    def resumed(self, folder: Path) -> "Plan":
        """The plan stored in `folder`, after checking that this one asks for nothing different."""
        stored = read_document(folder / RECORD, KIND, VERSION, _Record)
        before, asked = stored.plan, json.loads(to_json(KIND, VERSION, asdict(self)))
        had = asdict(before) | {"settings": before.settings | stored.settings}
        for name in (each.name for each in fields(self) if each.name != "threads"):
            old, new = had[name], asked[name]
            if old | new != old if isinstance(new, dict) else new not in (None, old):
                raise BedError(
                    f"{folder} was started with other {name}: `{before.command()}`. "
                    "Resume it with those options or with none, or start a new run in another folder."
                )
        return replace(before, env_kwargs=before.env_kwargs | self.env_kwargs, threads=self.threads or before.threads)


class _Record(BaseModel):
    """What resuming needs of run.json."""

    plan: Plan
    settings: dict[str, Any]
