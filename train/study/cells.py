"""One cell of a study: what a worker does for it, and the file that holds its result."""

import io
import socket
import threading
import traceback
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bed_agents.core.registry import make_agent
from bed_envs.adapters.registry import env_ids, make_env, register_task, task_of
from bed_envs.support.errors import BedError
from bed_envs.support.files import claim, from_json, to_json
from bed_envs.support.importing import import_object
from bed_eval.comparing import compare
from bed_eval.comparison import AgentResult, Comparison
from bed_eval.evaluation import Evaluation, error_message
from bed_eval.playing import Curves, Record, join
from bed_eval.scenarios import Scenarios
from bed_train.study.access import Access, metered
from bed_train.study.folders import Origin
from bed_train.study.grid import Place
from bed_train.study.learners import Training
from bed_train.study.suites import PROBLEM_SEED, SuiteTask

KIND, VERSION = "bed-envs study cell", 1
_CELL_LOCK = threading.Lock()  # cells seed the global generators, so a worker's threads take turns
_MAX_WORKERS = 1024  # on one machine


class CellResult(NamedTuple):
    """A finished cell: a comparison of its one agent, its validation score by steps, and its use of the model."""

    comparison: Comparison
    learning: list[tuple[int, float]]
    access: Access | None = None  # outside a suite, nothing is counted

    def packed(self) -> bytes:
        """The content of a result file."""
        ((name, result),) = self.comparison.agents.items()
        assert result.record is not None
        metadata: dict[str, Any] = {
            "agent": name,
            "settings": self.comparison.settings,
            "data_sets": self.comparison.data_sets,
            "predictor": result.predictor,
            "design_seconds": result.design_seconds,
            "learning": self.learning,
            "access": None if self.access is None else self.access.model_dump(),
        }
        text = np.frombuffer(to_json(KIND, VERSION, metadata).encode(), np.uint8)
        arrays: dict[str, Any] = {"about": text, **result.curves, **result.record.arrays()}
        np.savez_compressed(buffer := io.BytesIO(), **arrays)
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path) -> "CellResult | None":
        """What a result file holds, or None if it is missing or damaged and the cell must run again."""
        with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            with np.load(path) as saved:
                arrays = dict(saved)
            metadata = from_json(arrays.pop("about").tobytes(), KIND, VERSION, path)
            record = Record.taken_from(arrays)
            agents = {metadata["agent"]: AgentResult(arrays, metadata["predictor"], metadata["design_seconds"], record)}
            access = Access(**metadata["access"]) if metadata.get("access") else None
            return cls(Comparison(metadata["settings"], metadata["data_sets"], agents), metadata["learning"], access)
        return None


@dataclass(frozen=True)
class Cell:
    """One task, agent and seed of a study, with all that a worker needs to run it on this machine or another.

    The folder belongs to the `origin` of its agent, and the result's name holds a digest of the evaluation, so a
    changed study never takes a stale result, and more episodes don't train again.
    """

    place: Place
    agent: str | Training
    env_id: str
    env_kwargs: dict[str, Any]
    factory: Callable[..., Any]  # the task, for a worker that has not registered it
    evaluation: dict[str, Any]  # the keywords of `compare`
    in_suite: bool
    by_posterior: bool  # whether the learning curve is of the utility that the task's posterior expects
    threads: int
    imports: list[str]
    search_paths: list[str]  # the folder that relative paths start from, and then others that hold the user's modules
    origin: Origin
    result: Path
    gpu_locks: Path | None  # where the workers of a study on "cuda" share out the GPUs

    def run(self) -> bytes | str:
        """Train and evaluate. Returns the content of the result file, or else why it failed."""
        folder = self.result.parent
        try:
            with _CELL_LOCK, claim(folder, wait=True), (folder / "log.txt").open("a", encoding="utf-8") as log:
                self.origin.mark(folder)
                try:
                    with redirect_stdout(log), self._in_users_context(), on_a_free_gpu(self.gpu_locks):
                        return self._train_and_evaluate().packed()
                except (Exception, SystemExit):
                    traceback.print_exc(file=log)
                    raise
        except (Exception, SystemExit) as error:
            return error_message(error)

    @contextmanager
    def _in_users_context(self) -> Iterator[None]:
        """Use the study's threads, working folder, imports and task, which a worker may not have."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with chdir(self.search_paths[0]):
                for module in self.imports:
                    import_object(module)
                if ":" not in self.env_id and self.env_id not in env_ids():
                    register_task(self.env_id, self.factory)
                yield
        finally:
            torch.set_num_threads(threads)

    def _train_and_evaluate(self) -> CellResult:
        agent: Any = self.agent
        learning: list[tuple[int, float]] = []
        access, env_kwargs = Access(), self.env_kwargs
        if isinstance(self.agent, Training):
            folder = self.result.parent / "run"
            agent, learning = self.agent.run(folder, self.by_posterior)
            access = Access.kept_in(folder)
            if access.reads_belief or self.agent.env_kwargs.get("belief"):
                env_kwargs = env_kwargs | {"belief": True}
        env = make_env(self.env_id, default_split="test", **env_kwargs)
        if not self.in_suite:
            return CellResult(play_once(env, {self.place.agent: agent}, self.evaluation), learning)

        if isinstance(agent, str):  # a rule that tunes itself does so now, which is its training
            with metered(task_of(env)) as meter:
                agent = make_agent(agent, env, self.evaluation["seed"])
            access = meter.as_training()
        with metered(task_of(env)) as meter:
            comparison = play_once(env, {self.place.agent: agent}, self.evaluation)
        access |= meter.as_playing(self.evaluation["episodes"]) | Access.of_agent(agent)
        return CellResult(comparison, learning, access)


def play_once(env: Any, agents: dict[str, Any], evaluation: dict[str, Any]) -> Comparison:
    """`compare` with the keywords `evaluation`, which hold at most one scenario. An agent that fails raises."""
    result = compare(env, agents, **evaluation)
    comparison = next(iter(result.values())) if isinstance(result, Scenarios) else result
    if comparison.failures:
        raise BedError(" ".join(comparison.failures.values()))
    return comparison


def play_batches(env: Any, agent: Any, task: SuiteTask, starts: list[int]) -> Curves:
    """An agent on a part of a suite's test problems: the batches that begin at the numbers `starts`."""
    evaluation = Evaluation(
        env, task.episodes, PROBLEM_SEED, batch=task.batch, device="cpu", predictor="env", contrastive=None
    )
    evaluation.add_agents([agent])
    (prepared,) = evaluation.agents.values()
    return join([evaluation.play_batch(prepared, evaluation.problem(start, task.shift), start) for start in starts])


@contextmanager
def on_a_free_gpu(gpu_locks: Path | None) -> Iterator[None]:
    """Make "cuda" mean this worker's GPU, on any executor.

    A worker takes the first free lock in the folder `gpu_locks`, and the locks go round the GPUs.
    """
    with ExitStack() as stack:
        if gpu_locks is not None and (gpus := torch.cuda.device_count()) > 1:
            for slot in range(_MAX_WORKERS):
                with suppress(BedError):  # another worker has it
                    stack.enter_context(claim(gpu_locks / f"{socket.gethostname()}-{slot}"))
                    stack.enter_context(torch.cuda.device(slot % gpus))
                    break
        yield
