"""Running a task for real: ask for a design, tell its result, and decide."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from bed_agents.core.registry import agent_names, make_agent
from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.live import saved
from bed_agents.experiment.live.adviser import Adviser
from bed_agents.experiment.live.progress import SKIPPED, Progress, Row
from bed_agents.experiment.live.start import first_state, seed_of_episode
from bed_agents.experiment.live.translator import Translator, summary
from bed_agents.experiment.records.sheets import check_new
from bed_envs.adapters.registry import make_task, predictor_of, task_of
from bed_envs.core.course import Course
from bed_envs.core.fingerprint import fingerprint
from bed_envs.core.model import Mechanistic
from bed_envs.core.state import State
from bed_envs.core.task import Task, predictor_for
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import PathLike, real_path, write_atomically


@dataclass(frozen=True)
class Verdict:
    """The decision on the results so far.

    Attributes:
        decision: one of the task's decisions, or the estimate. None if it must name more results than there are.
        expected_utility: what it is expected to earn, before any price or harm.
        spent: the cost of the experiments so far.
        advice: with a price, whether the agent would "go on" or "stop"; otherwise None.
    """

    decision: Any
    expected_utility: float
    spent: float
    advice: str | None


class Live:
    """A real study of a task, in the user's own units. Its rows count from 0. After an error it is as it was.

    Args:
        env: an env, a task, or an id such as "Trial-v0" or "module:Id-v0".
        agent: a name or a run folder as in `make_agent`, or any object with Stable-Baselines3's `predict`.
        known: results that were there before the study, such as `{"age": 63}` on Workup-v0 or hits on Search-v0.
        seed: of the agent, and of the pool of a task that draws one.
        options: the task's, as in `gym.make`, if `env` is an id.
    """

    progress: Progress
    _start: Progress
    _on_disk: saved.Saved | None  # the file as this study last read or wrote it

    def __init__(
        self,
        env: Any,
        agent: Any = "lookahead",
        *,
        known: Mapping[Any, Any] | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if options and not isinstance(env, str):
            raise BedError(f"{min(options)}= is an option of a task's id. Give the id, or pass it to gym.make.")
        translator = Translator(make_task(env, **options) if isinstance(env, str) else task_of(env))
        self._open(translator, env, agent, known or {}, check_int("seed", seed, 0), seed_of_episode(env, translator))

    @property
    def state(self) -> State:
        """What the agent sees, as a batch of 1."""
        return self.progress.now.state

    def ask(self) -> Any:
        """The next design, or None when it is time to stop. Asking again gives the same until a result is told."""
        if unasked := self.progress.unasked:
            return unasked[0]
        try:
            action = self._adviser.next_design([course.state for course in self.progress.courses])
        except BedError as error:
            raise BedError(f"Row {len(self.progress.rows)} of the study: {error}") from error
        return None if action is None else self.translator.design(action)

    def tell(self, design: Any, result: Any) -> int:
        """Record a result, and return its row. What was really run counts, whether or not it was asked for."""
        self.progress = self.progress.told(design, result)
        return len(self.progress.rows) - 1

    def skip(self, design: Any) -> int:
        """Record that a design of a pool can't be run, so that it is not asked for again. Returns its row."""
        return self.tell(design, SKIPPED)

    def correct(self, row: int, result: Any, design: Any = None) -> None:
        """Replace a row's result, and its design if one is given. A result of None removes the row; -1 is the last."""
        told = self._told()
        if not -len(told) <= check_int("row", row, -(2**62)) < len(told):
            raise BedError(f"The study has no row {row}. It has {len(told)} rows, which count from 0.")
        told[row] = told[row][0] if design is None else design, result
        self._replay(pair for pair in told if pair[1] is not None)

    def decide(self) -> Verdict:
        """The best decision on the results so far, and with a price whether to go on."""
        progress, layout = self.progress, self.task.layout
        decision, expected_utility = self.translator.standing(progress.now)
        return Verdict(
            decision=decision,
            expected_utility=expected_utility,
            spent=float(progress.now.spent if layout.costed else len(progress.courses) - 1),
            advice=(STOP if self.ask() is None else GO_ON) if layout.can_stop else None,
        )

    def worth(self) -> float:
        """What going on is expected to gain over deciding now, less its price and harm.

        It is the agent's own estimate if the agent has one, and otherwise that of `lookahead`.
        """
        return self._adviser.worth(self.state)

    def posterior(self, level: float = 0.95) -> pd.DataFrame:
        """Each unknown's `mean` and `sd`, and the central interval from `low` to `high` that holds `level` of it."""
        return summary(self.translator.unknowns(self.progress.now), check_number("level", level, 0, 1))

    def frame(self) -> pd.DataFrame:
        """Each row's `design` and `result`, with the `decision` and its `expected_utility` after it."""
        return pd.DataFrame(list(self.progress.rows), columns=Row._fields)

    def report(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, which draws the prior, the posterior and the decision so far."""
        from bed_agents.experiment.live.page import render

        check_new(path, [".html", ".htm"], overwrite)
        write_atomically(path, render(self, self._start.now))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the study as JSON, atomically. Without `overwrite`, no result in an existing file is ever lost."""
        options = saved.as_json(self.task.options)
        has_name = self._env_id is not None and options is not None
        study = saved.Saved(
            task=self._env_id if has_name else None,
            options=options or {},
            fingerprint=saved.Fingerprint(**fingerprint(self.task)) if has_name else None,
            agent=self._agent_name,
            seed=self.seed,
            replayed=self._replayed,
            known=list(self._start.known.items()),
            rows=self._told(),
        )
        saved.write(path, study, self._on_disk, overwrite)
        self._on_disk = study

    @classmethod
    def load(cls, path: PathLike, env: Any = None, agent: Any = None) -> Self:
        """Read what `save` wrote. An `env` or an `agent` replaces the saved one, and is needed if that had no name."""
        study, live = saved.read(path), cls.__new__(cls)
        for name, given, stored in (("env", env, study.task), ("agent", agent, study.agent)):
            if given is None and stored is None:
                raise BedError(f"{path} was run with an {name} that a file can't hold. Pass it again as {name}=.")
        task = saved.task_in(study, path) if env is None else task_of(env)
        env, agent = study.task if env is None else env, study.agent if agent is None else agent
        live._open(Translator(task), env, agent, dict(study.known), study.seed, study.replayed)
        live._replay(study.rows)
        live._on_disk = study
        return live

    def _open(
        self, translator: Translator, env: Any, agent: Any, known: Mapping[Any, Any], seed: int, replayed: int | None
    ) -> None:
        self.translator, self.task = translator, translator.task
        self.seed, self._replayed = seed, replayed
        if self.task.layout.price_range:
            raise BedError(f"A real study has one price, not the range {self.task.layout.price}. Give it one.")
        self._env_id, self._agent_name = _id_of(env, self.task), _name_of(agent)
        if self._agent_name is not None:
            agent = make_agent(agent, self.task if isinstance(env, str) else env, seed)
        self._adviser = Adviser(agent, self.task)

        predictor = predictor_of(env)
        if predictor is None and isinstance(self.task, Mechanistic) and self.task.model.likelihood is None:
            predictor = predictor_for(self.task, self._adviser.agent.predictor)  # only a trained head has a posterior
        known = translator.known(known)
        first = Course(self.task, first_state(translator, known, seed, replayed), predictor)
        self._start = self.progress = Progress(translator, (first,), known)
        self._on_disk = None

    def _told(self) -> list[tuple[Any, Any]]:
        return [(row.design, row.result) for row in self.progress.rows]

    def _replay(self, told: Iterable[tuple[Any, Any]]) -> None:
        progress = self._start
        for design, result in told:
            progress = progress.told(design, result)
        self.progress = progress


def _id_of(env: Any, task: Task) -> str | None:
    """The id that gives this env again, if there is one."""
    if isinstance(env, str):
        return env
    return None if predictor_of(env) is not None or task.env_id == Task.env_id else task.env_id


def _name_of(agent: Any) -> str | None:
    """What gives this agent again, from any folder; or None for an object."""
    if not isinstance(agent, str | os.PathLike):
        return None
    is_path = os.path.exists(agent) and agent not in agent_names()
    return str(real_path(agent) if is_path else agent)
