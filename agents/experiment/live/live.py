"""Running a task for real: ask for a design, tell its result, and decide."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pandas as pd

from bed_agents.core.registry import make_agent
from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.live import saved
from bed_agents.experiment.live.adviser import Adviser
from bed_agents.experiment.live.logbook import Logbook
from bed_agents.experiment.live.progress import SKIPPED, Listed, Progress, Told, check_room
from bed_agents.experiment.live.recipe import Recipe, agent_name
from bed_agents.experiment.live.replay import LiveCourse
from bed_agents.experiment.live.start import first_state, seed_of_episode
from bed_agents.experiment.live.translator import Translator, summary
from bed_agents.experiment.records.merging import NOT_SAVED, SharedFiles
from bed_agents.experiment.records.sheets import check_new
from bed_envs.adapters.registry import make_task, predictor_of, task_of
from bed_envs.core.model import Mechanistic
from bed_envs.core.state import State
from bed_envs.core.task import predictor_for
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import PathLike, read_bytes, real_path, write_atomically
from bed_envs.support.values import decode, encode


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
        known = {} if known is None else dict(known)
        check_room(len(known))
        translator = Translator(make_task(env, **options) if isinstance(env, str) else task_of(env))
        self._open(translator, env, agent, known, check_int("seed", seed, 0), seed_of_episode(env, translator))

    @property
    def progress(self) -> Progress:
        """The study after its last row."""
        return self._logbook.progress

    @property
    def state(self) -> State:
        """What the agent sees, as a batch of 1."""
        return self.progress.now.state

    def ask(self) -> Any:
        """The next design, or None when it is time to stop. Asking again gives the same until a result is told."""
        if unasked := self.progress.unasked:
            return unasked[0]
        try:
            action = self._adviser.next_design(self.progress)
        except BedError as error:
            raise BedError(f"Row {len(self.progress.steps)} of the study: {error}") from error
        return None if action is None else self.translator.design(action)

    def tell(self, design: Any, result: Any) -> int:
        """Record a result, and return its row. What was really run counts, whether or not it was asked for."""
        return self._logbook.tell(Told(design, result))

    def skip(self, design: Any) -> int:
        """Record that a design of a pool can't be run, so that it is not asked for again. Returns its row."""
        return self.tell(design, SKIPPED)

    def correct(self, row: int, result: Any, design: Any = None) -> None:
        """Replace a row's result, and its design if one is given. A result of None removes the row; -1 is the last."""
        self._logbook.correct(row, design, result)

    def decide(self) -> Verdict:
        """The best decision on the results so far, and with a price whether to go on."""
        progress, layout = self.progress, self.task.layout
        decision, expected_utility = self.translator.standing(progress.now)
        return Verdict(
            decision=decision,
            expected_utility=expected_utility,
            spent=float(progress.now.spent if layout.costed else progress.now.runs),
            advice=(STOP if self.ask() is None else GO_ON) if layout.can_stop else None,
        )

    def worth(self) -> float:
        """What going on is expected to gain over deciding now, less its price and harm.

        It is the worth of the best plan that the agent finds if it plans, and otherwise that `lookahead` finds.
        """
        return self._adviser.worth(self.state)[0]

    def worth_se(self) -> float:
        """The Monte Carlo standard error of `worth()`, which is 0 where that is exact."""
        return self._adviser.worth(self.state)[1]

    def posterior(self, level: float = 0.95) -> pd.DataFrame:
        """Each unknown's `mean` and `sd`, and the central interval from `low` to `high` that holds `level` of it."""
        return summary(self.translator.unknowns(self.progress.now), check_number("level", level, 0, 1))

    def frame(self) -> pd.DataFrame:
        """Each row's `design` and `result`, with the `decision` and its `expected_utility` after it."""
        return pd.DataFrame(self._logbook.listed(), columns=Listed._fields)

    def report(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one self-contained HTML page, which draws the prior, the posterior and the decision so far."""
        from bed_agents.experiment.live.page import render

        check_new(path, [".html", ".htm"], overwrite)
        write_atomically(path, render(self, self.progress.start.now))

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the study as JSON, atomically.

        What another copy has saved there since is taken in first. If it can't be, or the file holds results of another
        study, nothing is saved. `overwrite` replaces the file whatever it holds.
        """
        self._logbook.check_storable()
        self._files.save(path, None if overwrite else partial(self._take_in, path), partial(self._serialise, path))

    @classmethod
    def load(cls, path: PathLike, env: Any = None, agent: Any = None) -> Self:
        """Read what `save` wrote. An `env` or an `agent` replaces the saved one, and is needed if that had no name."""
        content, live = read_bytes(path), cls.__new__(cls)
        study = saved.parse(content, path)
        for name, given, stored in (("env", env, study.task), ("agent", agent, study.agent)):
            if given is None and stored is None:
                raise BedError(f"{path} was run with an {name} that a file can't hold. Pass it again as {name}=.")
        translator = Translator(saved.task_in(study, path) if env is None else task_of(env))
        if study.is_of_version_1 and getattr(translator.task, "learns_prior", False):
            warnings.warn(
                f"{path} took its table's rows as the only possible truths. Its results are now replayed under a prior "
                "learned from that table, so its posterior may differ. For the earlier reading, give ModelTask "
                "enumerate_prior=True.",
                stacklevel=2,
            )
        env, saved_agent = study.task if env is None else env, saved.agent_in(study, path)
        known = {tuple(name) if isinstance(name, list) else name: value for name, value in decode(study.known)}
        live._open(translator, env, saved_agent if agent is None else agent, known, study.seed, study.replayed)
        live._logbook.adopt(study.ledger(translator))
        live._files.remember(path, content)
        live._saved_model, live._saved_agent = study.model, agent_name(saved_agent)
        return live

    def _open(
        self, translator: Translator, env: Any, agent: Any, known: Mapping[Any, Any], seed: int, replayed: int | None
    ) -> None:
        self.translator, self.task = translator, translator.task
        self.seed, self._replayed = seed, replayed
        if self.task.layout.price_range:
            raise BedError(f"A real study has one price, not the range {self.task.layout.price}. Give it one.")
        self._recipe, self._agent_name = Recipe(env, self.task), agent_name(agent)
        if self._agent_name is not None:
            agent = make_agent(agent, self.task if isinstance(env, str) else env, seed)
        self._adviser = Adviser(agent, self.task)
        translator.adopt_rule(self._adviser.agent.predictor)

        predictor = predictor_of(env)
        if predictor is None and isinstance(self.task, Mechanistic) and self.task.model.likelihood is None:
            predictor = predictor_for(self.task, self._adviser.agent.predictor)  # only a trained head has a posterior
        known = translator.known(known)
        first = LiveCourse(self.task, first_state(translator, known, seed, replayed), predictor)
        self._logbook, self._files = Logbook(Progress(translator, first, first, known)), SharedFiles()
        self._saved_model: saved.Model | None = None  # what the file said of the task, if the study was loaded
        self._saved_agent = self._agent_name

    def _serialise(self, path: PathLike) -> bytes:
        folder = real_path(path).parent
        return saved.serialise(
            self._logbook.ledger,
            **self._recipe.model(folder).model_dump(),
            agent=encode(self._agent_name, folder),
            folders=[str(folder)],
            seed=self.seed,
            replayed=self._replayed,
            known=self._logbook.known(),
        )

    def _take_in(self, path: PathLike, content: bytes) -> None:
        """Merge with the file. The agent that it names stays, unless this copy was given another."""
        found = saved.parse(content, path)
        ledger = found.ledger(self.translator)
        if not self._logbook.ledger.is_copy_of(ledger):
            if (found.rows or found.known) and not self._may_repeat(found, path):
                raise BedError(f"{path} holds results of another study, which would be lost. {NOT_SAVED}")
            self._logbook.take_in(ledger, path)
            return
        if found.model != self._saved_model and not self._recipe.fits(found.model, real_path(path).parent):
            raise BedError(f"Another copy has saved {path} with another task or other options. {NOT_SAVED}")
        self._logbook.take_in(ledger, path)
        if self._agent_name == self._saved_agent:
            self._agent_name = self._saved_agent = agent_name(saved.agent_in(found, path))

    def _may_repeat(self, found: saved.Saved, path: PathLike) -> bool:
        """Whether this study may be a new run of the script that wrote `found`, whose equal rows are then the same."""
        ids = {name.rpartition(":")[2] for name in (found.task, self._recipe.env_id) if name is not None}
        return len(ids) < 2 and found.known == self._logbook.known() and not self._files.has_seen(path)
