"""Running a task for real: ask for a design, tell its result, and decide."""

import os
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bed_agents.core.registry import make_agent
from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.live import saved
from bed_agents.experiment.live.adviser import Adviser
from bed_agents.experiment.live.translator import Translator, summary
from bed_agents.experiment.records.sheets import check_new
from bed_envs.adapters.episodes import Episodes
from bed_envs.adapters.registry import make_env, predictor_of, task_of
from bed_envs.core.course import Course
from bed_envs.core.fingerprint import changed, fingerprint
from bed_envs.core.model import Mechanistic
from bed_envs.core.state import State
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import PathLike, real_path, write_atomically


@dataclass(frozen=True)
class Verdict:
    """The decision on the results so far.

    Attributes:
        decision: one of the task's decisions, or the estimate.
        expected_utility: what it is expected to earn, before any price or harm.
        spent: the cost of the experiments so far.
        advice: with a price, whether the agent would "go on" or "stop"; otherwise None.
    """

    decision: Any
    expected_utility: float
    spent: float
    advice: str | None


class _Row(NamedTuple):
    """An experiment in the user's terms, and where the study stood after it."""

    design: Any
    result: Any
    state: State
    decision: Any
    expected_utility: float


@runtime_checkable
class _Appraises(Protocol):
    def worth(self, state: State) -> Tensor: ...


class Live:
    """A real study of a task, in the user's own units. Its rows count from 0. After an error it is as it was.

    Args:
        env: an env, a task, or an id such as "Trial-v0" or "module:Id-v0".
        agent: a name or a run folder as in `make_agent`, or any object with Stable-Baselines3's `predict`.
        known: what is known at no cost before the study, such as `{"age": 63}` on Workup-v0.
        seed: the agent's. A task that draws its pool starts as `env.reset` did with the env's seed, or with this one.
    """

    def __init__(
        self, env: Any, agent: Any = "lookahead", *, known: Mapping[Any, Any] | None = None, seed: int = 0
    ) -> None:
        was_reset = getattr(env, "get_wrapper_attr", None) and env.get_wrapper_attr("has_reset")
        problem_seed = env.np_random_seed if was_reset and env.np_random_seed >= 0 else seed
        self._open(env, agent, dict(known or {}), check_int("seed", seed, 0), problem_seed)

    def ask(self) -> Any:
        """The next design, or None when it is time to stop. Asking again gives the same until a result is told."""
        action = self._adviser.next_design([self._first.state, *(row.state for row in self._rows)])
        return None if action is None else self.translator.design(action)

    def tell(self, design: Any, result: Any) -> int:
        """Record a result, and return its row. What was really run counts, whether or not it was asked for."""
        self._course, self._rows = self._after(self._course, self._rows, [(design, result)])
        return len(self._rows) - 1

    def correct(self, row: int, result: Any, design: Any = None) -> None:
        """Replace a row's result, and its design if one is given. A result of None removes the row; -1 is the last."""
        told = [(each.design, each.result) for each in self._rows]
        if not -len(told) <= check_int("row", row, -(2**62)) < len(told):
            raise BedError(f"The study has no row {row}. It has {len(told)} rows, which count from 0.")
        told[row] = told[row][0] if design is None else design, result
        self._course, self._rows = self._after(self._first, [], [pair for pair in told if pair[1] is not None])
        self._adviser.forget()

    def decide(self) -> Verdict:
        """The best decision on the results so far, and with a price whether to go on."""
        course, layout = self._course, self.task.layout
        return Verdict(
            decision=self.translator.decision(course.decision[0]),
            expected_utility=float(course.expected_utility),
            spent=float(course.spent) if layout.costed else float(len(self._rows)),
            advice=None if not layout.can_stop else STOP if self.ask() is None else GO_ON,
        )

    @torch.no_grad()
    def worth(self) -> float:
        """What going on is expected to gain over deciding now, less its price and harm.

        It is the agent's own estimate if the agent has one, and otherwise that of `lookahead`.
        """
        if self._course.ended[0]:
            return 0.0
        own = self._adviser.agent
        judge = own if isinstance(own, _Appraises) else make_agent("lookahead", self.task, self.seed)
        return float(judge.worth(self._course.state))

    def posterior(self, level: float = 0.95) -> pd.DataFrame:
        """Each unknown's `mean` and `sd`, and the central interval from `low` to `high` that holds `level` of it."""
        unknowns = self.translator.unknowns(self._course.state, self._course.belief)
        return summary(unknowns, check_number("level", level, 0, 1))

    def frame(self) -> pd.DataFrame:
        """Each row's `design` and `result`, with the `decision` and its `expected_utility` after it."""
        return pd.DataFrame(self._rows, columns=_Row._fields).drop(columns="state")

    def report(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, which draws the prior, the posterior and the decision so far."""
        from bed_agents.experiment.live.page import render

        check_new(path, [".html", ".htm"], overwrite)
        prior, posterior = (self.translator.unknowns(at.state, at.belief) for at in (self._first, self._course))
        write_atomically(path, render(self, prior, posterior, float(self._first.expected_utility)))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the study as JSON, atomically. Without `overwrite`, no result in an existing file is ever lost."""
        options = saved.as_json(self.task.options)
        study = saved.Saved(
            task=None if options is None else self._env_id,
            options=options or {},
            fingerprint=fingerprint(self.task),
            agent=self._agent_name,
            seed=self.seed,
            problem_seed=self._problem_seed,
            known=list(self.known.items()),
            rows=[(row.design, row.result) for row in self._rows],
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
        if is_rebuilt := env is None:
            env = make_env(str(study.task), **study.options)
            if part := changed(study.fingerprint.model_dump(), task_of(env)):
                raise BedError(f"{study.task} has other {part} than when {path} was saved. To go on so, pass env=.")
        live._open(env, study.agent if agent is None else agent, dict(study.known), study.seed, study.problem_seed)
        live._course, live._rows = live._after(live._first, [], study.rows)
        live._env_id, live._on_disk = study.task if is_rebuilt else live._env_id, study
        return live

    def _open(self, env: Any, agent: Any, known: dict[Any, Any], seed: int, problem_seed: int) -> None:
        self.task = task = task_of(env)
        if task.layout.price_range:
            raise BedError(f"A real study has one price, not the range {task.layout.price}. Make the env with one.")
        self.translator, self.seed, self._problem_seed = Translator(task), seed, problem_seed
        self.known, predictor = self.translator.known(known), predictor_of(env)
        is_named = isinstance(agent, str | os.PathLike)
        built = make_agent(agent, task if isinstance(env, str) else env, seed) if is_named else agent
        self._adviser = Adviser(built, task)
        self._agent_name = None if not is_named else str(real_path(agent) if os.path.exists(agent) else agent)
        self._env_id = env if isinstance(env, str) else task.env_id
        if predictor is not None or task.env_id == type(task).env_id:
            self._env_id = None
        if predictor is None and isinstance(task, Mechanistic) and task.model.likelihood is None:
            predictor = self._adviser.agent.predictor  # only a trained head knows this model's posterior
        episodes = Episodes(task, 1, predictor, None)
        if start := self.translator.words.start:
            state = start(self.known)
        else:
            episodes.reset(np.random.default_rng(problem_seed))
            state = episodes.simulator.state
        self._first = self._course = Course(task, state, episodes.predictor)
        self._rows: list[_Row] = []
        self._on_disk: saved.Saved | None = None

    def _after(self, course: Course, rows: list[_Row], told: Iterable[tuple[Any, Any]]) -> tuple[Course, list[_Row]]:
        """The study once these designs and results are taken in. The arguments stay as they are."""
        course, rows, translator = copy(course), list(rows), self.translator
        for design, result in told:
            try:
                action = translator.action(design, course.state.history_row[0].tolist())
                result, number = translator.result(action, result)
                course.record(action[None], number[None])
            except BedError as error:
                raise BedError(f"Row {len(rows)} of the study: {error}") from error
            decision = translator.decision(course.decision[0])
            rows.append(_Row(translator.design(action), result, course.state, decision, float(course.expected_utility)))
        return course, rows
