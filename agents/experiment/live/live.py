"""Running a task for real: ask for a design, tell its result, and decide."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from bed_agents.core.registry import make_agent
from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.ledger.base import check_result_count
from bed_agents.experiment.ledger.sequence import SKIPPED
from bed_agents.experiment.live import start
from bed_agents.experiment.live.agent import LiveAgent
from bed_agents.experiment.live.codec import Codec
from bed_agents.experiment.live.derived import Quantities, marginals_of, prior_and_posterior
from bed_agents.experiment.live.logbook import Logbook
from bed_agents.experiment.live.options import options_table
from bed_agents.experiment.live.progress import HistoryRow, Progress
from bed_agents.experiment.storage import live_format
from bed_agents.experiment.storage.live_store import LiveStore
from bed_agents.experiment.storage.live_task import TaskSource, rebuild_task
from bed_agents.experiment.storage.paths import portable_agent_name
from bed_envs.adapters.registry import make_task, task_of
from bed_envs.core.state import State
from bed_envs.support.errors import BedError, check_int, check_number
from bed_envs.support.files import PathLike, read_bytes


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
        check_result_count(len(known))
        codec = Codec(make_task(env, **options) if isinstance(env, str) else task_of(env))
        self._start(codec, env, agent, known, check_int("seed", seed, 0), start.seed_of_episode(env, codec))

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
        if free := self.progress.free_designs:
            return free[0]
        try:
            action = self._agent.next_action(self.progress)
        except BedError as error:
            raise BedError(f"Row {len(self.progress.steps)} of the study: {error}") from error
        return None if action is None else self.codec.decode_design(action)

    def tell(self, design: Any, result: Any) -> int:
        """Record a result, and return its row. What was really run counts, whether or not it was asked for."""
        return self._logbook.tell(design, result)

    def skip(self, design: Any) -> int:
        """Record that a design of a pool can't be run, so that it is not asked for again. Returns its row."""
        return self.tell(design, SKIPPED)

    def correct(self, row: int, result: Any, design: Any = None) -> None:
        """Replace a row's result, and its design if one is given. A result of None removes the row; -1 is the last."""
        self._logbook.correct(row, design, result)

    def decide(self) -> Verdict:
        """The best decision on the results so far, and with a price whether to go on."""
        course, layout = self.progress.now, self.task.layout
        decision, expected_utility = self.codec.decode_decision(course)
        return Verdict(
            decision=decision,
            expected_utility=expected_utility,
            spent=float(course.spent if layout.costed else course.n_runs),
            advice=(STOP if self.ask() is None else GO_ON) if layout.can_stop else None,
        )

    def worth(self) -> float:
        """What going on is expected to gain over deciding now, less its price and harm.

        It is the worth of the best plan that the agent finds if it plans, and otherwise that `lookahead` finds.
        """
        return self._agent.worth(self.progress.now).value

    def worth_se(self) -> float:
        """The Monte Carlo standard error of `worth()`, which is 0 where that is exact."""
        return self._agent.worth(self.progress.now).standard_error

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
        """Each row's `design` and `result`, with the `decision` and its `expected_utility` after it."""
        return pd.DataFrame(self._logbook.history(), columns=HistoryRow._fields)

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
