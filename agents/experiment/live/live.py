"""Running a task for real: ask for a design, tell its result, and decide."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import pandas as pd

from bed_agents.core.registry import make_agent
from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.ledger.base import check_result_count
from bed_agents.experiment.ledger.sequence import SKIPPED
from bed_agents.experiment.live import start
from bed_agents.experiment.live.agent import LiveAgent
from bed_agents.experiment.live.codec import Codec
from bed_agents.experiment.live.course import LiveCourse
from bed_agents.experiment.live.derived import Quantities, marginals_of, prior_and_posterior
from bed_agents.experiment.live.logbook import Logbook
from bed_agents.experiment.live.options import options_table
from bed_agents.experiment.live.pending import Started
from bed_agents.experiment.live.progress import HistoryRow, Progress
from bed_agents.experiment.live.subjects import Subject, read_subject, read_subjects
from bed_agents.experiment.storage import live_format
from bed_agents.experiment.storage.live_store import LiveStore
from bed_agents.experiment.storage.live_task import TaskSource, rebuild_task
from bed_agents.experiment.storage.paths import portable_agent_name
from bed_envs.adapters.registry import make_task, task_of
from bed_envs.core.limits import MAX_HISTORY
from bed_envs.core.state import State
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import PathLike, read_bytes


@dataclass(frozen=True)
class Verdict:
    """The decision on the results so far.

    Attributes:
        decision: one of the task's decisions, or the estimate. None if it must name more results than there are.
        expected_utility: what it is expected to earn, before any price or harm.
        spent: the cost of the experiments so far, the pending ones included.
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
        check_result_count(len(known))
        codec = Codec(make_task(env, **options) if isinstance(env, str) else task_of(env))
        self._start(codec, env, agent, known, check_int("seed", seed, 0), start.seed_of_episode(env, codec))

    @property
    def progress(self) -> Progress:
        """The study after its last row."""
        return self._logbook.progress

    @property
    def course(self) -> LiveCourse:
        """The same, with the pending designs."""
        return self._logbook.course

    @property
    def state(self) -> State:
        """What the agent sees, as a batch of 1."""
        return self.course.state

    @property
    def pending(self) -> list[Any]:
        """The designs that were started and have no result yet, oldest first."""
        return deepcopy([each.design for each in self._logbook.pending.designs.values()])

    @property
    def pending_covariates(self) -> list[Any]:
        """The covariates of each of those, or None for each if the task has none."""
        return deepcopy([each.covariates for each in self._logbook.pending.designs.values()])

    @property
    def free_designs(self) -> list[str]:
        """The designs that cost nothing, such as a patient's age, and are neither told nor pending. They come first."""
        return [name for name in self.progress.free_designs if name not in self.pending]

    def ask(self, n: int | None = None, covariates: Any = None) -> Any:
        """The next design, or None when it is time to stop. Asking again gives the same until the study changes.

        With `n`, it gives the list of `propose`, and those designs are then pending. `covariates` are the subject's.
        """
        if n is not None:
            started = self._next_batch(n, covariates)
            self._logbook.start(started)
            return deepcopy([each.design for each in started])
        if free := self.free_designs:
            return free[0]
        with self._naming_next_row():
            course = self._course_for(read_subject(self.codec, covariates))
            action = self._agent.next_action(self.progress, course)
        return None if action is None else self.codec.decode_design(action)

    def propose(self, n: int, covariates: Any = None) -> list[Any]:
        """`n` designs that are chosen together, beside those that are pending; or none when it is time to stop.

        It changes nothing. `covariates` has each subject's, as a list or a table.
        """
        return [each.design for each in self._next_batch(n, covariates)]

    def add_pending(self, design: Any, covariates: Any = None) -> None:
        """Record that a design of your own choice was started, and has no result yet."""
        with self._naming_next_row():
            started = Started.read(self.codec, design, covariates)
            self._logbook.pending.check_new(self.progress, started)
            self._logbook.start([started])

    def withdraw(self, design: Any, covariates: Any = None) -> None:
        """Take back a pending design, which then costs nothing. `covariates` say whose, if several subjects have it."""
        try:
            self._logbook.withdraw(design, covariates)
        except BedError as error:
            raise BedError(f"Nothing was withdrawn: {error}") from error

    def tell(self, design: Any, result: Any, covariates: Any = None) -> int:
        """Record a result, and return its row. What was really run counts, whether or not it was asked for.

        If the design is pending for this subject, this is its result.
        """
        return self._logbook.tell(design, result, covariates)

    def skip(self, design: Any) -> int:
        """Record that a design of a pool can't be run, so that it is not asked for again. Returns its row."""
        return self.tell(design, SKIPPED)

    def correct(self, row: int, result: Any, design: Any = None, covariates: Any = None) -> None:
        """Replace a row's result, and its design or covariates if given. None removes the row; -1 is the last."""
        self._logbook.correct(row, design, result, covariates)

    def decide(self) -> Verdict:
        """The best decision on the results so far, and with a price whether to go on."""
        course, layout = self.course, self.task.layout
        decision, expected_utility = self.codec.decode_decision(self.progress.now)
        return Verdict(
            decision=decision,
            expected_utility=expected_utility,
            spent=float(course.spent if layout.costed else course.n_runs + course.state.n_pending()),
            advice=(GO_ON if self._goes_on() else STOP) if layout.can_stop else None,
        )

    def worth(self) -> float:
        """What going on is expected to gain over stopping now, less its price and harm.

        It is the worth of the best plan that the agent finds if it plans, and otherwise that `lookahead` finds.
        Pending results come in either case.
        """
        return self._agent.worth(self.course).value

    def worth_se(self) -> float:
        """The Monte Carlo standard error of `worth()`, which is 0 where that is exact."""
        return self._agent.worth(self.course).standard_error

    def steps_valued(self) -> int | None:
        """How many further steps `worth()` looks at, if that is fewer than the horizon leaves."""
        return self._agent.steps_valued(self.course)

    def options(self, level: float = 0.95) -> pd.DataFrame:
        """The decisions side by side, by their names.

        Each has its `expected_utility`, the `sd` of its utility, the central interval from `low` to `high` that holds
        `level` of it, and its `chance_best`. A ranking has a row for each candidate, and an estimate has each
        quantity's `mean`, `sd`, `low` and `high`.
        """
        return options_table(self.progress, check_number("level", level, 0, 1))

    def posterior(self, level: float = 0.95, of: Quantities | None = None) -> pd.DataFrame:
        """Each unknown's `mean` and `sd`, and the central interval from `low` to `high` that holds `level` of it.

        With `of`, it gives those of a derived quantity instead: `of=lambda theta: theta["new"] - theta["old"]`, or a
        dict of such functions by name. The mean of a condition is its chance.
        """
        return marginals_of(self.progress, of).summary(check_number("level", level, 0, 1))

    def frame(self) -> pd.DataFrame:
        """Each row's `design`, `result` and any `covariates`, and the `decision` and `expected_utility` after it."""
        frame = pd.DataFrame(self._logbook.history(), columns=HistoryRow._fields)
        if self.codec.covariate_columns:
            frame.insert(0, "covariates", [step.covariates for step in self.progress.steps])
        return frame

    def report(self, path: PathLike, overwrite: bool = False, of: Quantities | None = None) -> None:
        """Write one self-contained HTML page: the options, the value of going on, the posterior and the rows.

        `of` adds derived quantities, as in `posterior`.
        """
        from bed_agents.experiment.report import live_page, page  # they load matplotlib

        def build() -> page.Block:
            return live_page.build(self, None if of is None else prior_and_posterior(self.progress, of))

        page.write_page(path, overwrite, build)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the study as JSON, atomically.

        What another copy has saved there since is taken in first. If it can't be, or the file holds results of another
        study, nothing is saved. `overwrite` replaces the file whatever it holds.
        """
        self._store.save(path, overwrite)

    @classmethod
    def load(cls, path: PathLike, env: Any = None, agent: Any = None) -> Self:
        """Read what `save` wrote. An `env` or an `agent` replaces the saved one, and is needed if that had no name."""
        content = read_bytes(path)
        saved = live_format.parse(content, path)
        for name, given, stored in (("env", env, saved.task), ("agent", agent, saved.agent)):
            if given is None and stored is None:
                raise BedError(f"{path} was run with an {name} that a file can't hold. Pass it again as {name}=.")
        codec = Codec(rebuild_task(saved, path) if env is None else task_of(env))
        if saved.is_of_version_1 and getattr(codec.task, "learns_prior", False):
            warnings.warn(
                f"{path} took its table's rows as the only possible truths. Its results are now replayed under a prior "
                "learned from that table, so its posterior may differ. For the earlier reading, give ModelTask "
                "enumerate_prior=True.",
                stacklevel=2,
            )
        env = saved.task if env is None else env
        agent = saved.locate_agent(path) if agent is None else agent
        live = cls.__new__(cls)
        live._start(codec, env, agent, saved.known_results(), saved.seed, saved.replayed)
        live._store.loaded_from(path, content, saved)
        return live

    def __copy__(self) -> Self:
        """A copy with rows of its own, as for trying what a result would change. It shares what never changes."""
        shared = self.task, self.codec, self.progress, self._store.task
        return deepcopy(self, {id(each): each for each in shared})

    def _next_batch(self, n: int, covariates: Any) -> list[Started]:
        """The free designs, and then the agent's batch. A study that is over, with nothing pending, gets none."""
        size = check_int("the number of designs", n, 1, MAX_HISTORY)
        with _naming("The next batch"):
            subjects = read_subjects(self.codec, covariates, size)
            free = [Started.read(self.codec, name, None) for name in self.free_designs[:size]]
            if len(free) == size or (self.course.is_over and not self.pending):
                return free
            for subject in subjects or ():
                self._course_for(subject)
            actions = self._agent.next_batch(self.course, size - len(free), subjects)
        designs = map(self.codec.decode_design, actions)
        each_covariates = repeat(None) if subjects is None else (subject.covariates for subject in subjects)
        return free + [Started.read(self.codec, *pair) for pair in zip(designs, each_covariates, strict=False)]

    def _course_for(self, subject: Subject | None) -> LiveCourse:
        """The study with this next `subject`, who is refused if there are designs only for others."""
        course = self.course.for_subject(subject)
        if subject is not None and course.is_exhausted() and not self.course.is_over:
            raise BedError(f"the rule and the budget leave no design for the covariates {subject.covariates!r}.")
        return course

    def _goes_on(self) -> bool:
        with self._naming_next_row():
            return bool(self.free_designs) or self._agent.goes_on(self.progress, self.course)

    def _naming_next_row(self) -> AbstractContextManager[None]:
        return _naming(f"Row {len(self.progress.steps)} of the study")

    def _start(
        self, codec: Codec, env: Any, agent: Any, known: Mapping[Any, Any], seed: int, episode_seed: int | None
    ) -> None:
        """Set up a study with no rows. `episode_seed` is that of the simulated episode which it takes over, if any."""
        self.codec, self.task, self.seed = codec, codec.task, seed
        if self.task.layout.price_range:
            raise BedError(f"A real study has one price, not the range {self.task.layout.price}. Give it one.")
        agent_name = portable_agent_name(agent)
        if agent_name is not None:
            agent = make_agent(agent, self.task if isinstance(env, str) else env, seed)
        self._agent = LiveAgent(agent, self.task)
        codec.use_agents_rule(self._agent.agent.predictor)
        predictor = start.choose_predictor(env, self.task, self._agent.agent.predictor)
        self._logbook = Logbook(start.empty_study(codec, predictor, known, seed, episode_seed))
        self._store = LiveStore(self._logbook, TaskSource(env, self.task), agent_name, seed, episode_seed)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    """Say where an error inside arose."""
    try:
        yield
    except BedError as error:
        raise BedError(f"{place}: {error}") from error
