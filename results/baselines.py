"""Run whatever the suites' stored baselines lack, tuning included: python -m results.baselines

Each finished run is written under results/board or train/study/baselines, and the leaderboard is drawn again. Commit
those, and any clone goes on from there. A process uses one thread: start one for each core, and they share the work.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack

import torch
from threadpoolctl import threadpool_limits

from bed_envs.support.commands import keep_heap
from bed_envs.support.errors import BedError
from bed_envs.support.files import claim
from bed_eval.identity import digest
from results import leaderboard
from results.board import cells, tuning
from results.board.rows import ROWS, Row

Job = tuning.Try | cells.Run


def missing(rows: Sequence[Row], tasks: Sequence[str] = ()) -> Iterator[Job]:
    """The tries and the runs that these rows lack, in order: on the `tasks`, or else on all."""
    tried = tuning.recorded()
    for row in rows:
        jobs = [*(each for each in tuning.tries(row) if each.key not in tried), *cells.missing_runs(row)]
        yield from (job for job in jobs if job.task in tasks or not tasks)


def run_missing(rows: Sequence[Row], tasks: Sequence[str] = (), minutes: float = float("inf")) -> list[Job]:
    """Do the missing jobs that no other process has, and start none after so many `minutes`. Returns the failed."""
    deadline, failed = time.monotonic() + 60 * minutes, []
    with _writing():
        for row in rows:  # a process may have been killed before it stored them, or they were run in two clones
            cells.store_finished(row)
    while time.monotonic() < deadline:
        with ExitStack() as held:
            with _writing():
                jobs = (job for job in missing(rows, tasks) if job not in failed and _is_ready(job))
                job = next((job for job in jobs if _take(job, held)), None)
            if job is None:
                break
            try:
                _do(job)
            except Exception:
                print(f"FAILED {job}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                failed.append(job)
    return failed


def _is_ready(job: Job) -> bool:
    """Whether the tuning that a job rests on is done."""
    return isinstance(job, tuning.Try) or tuning.best_setting(job.row, job.task) is not None


def _take(job: Job, held: ExitStack) -> bool:
    """Lock a job until `held` closes, unless another process has it."""
    try:
        held.enter_context(claim(cells.WORK / "locks" / digest(str(job))))
    except BedError:
        return False
    return True


def _writing() -> AbstractContextManager[object]:
    """The lock on the stored results."""
    return claim(cells.WORK / "locks" / "writing", wait=True)


def _do(job: Job) -> None:
    started = time.process_time()
    result = job.run()
    with _writing():
        job.keep(result)
    print(f"{job}: {time.process_time() - started:.0f} CPU seconds", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 1 if a run failed."""
    parser = argparse.ArgumentParser("python -m results.baselines", description=__doc__)
    suites, names = (
        list(dict.fromkeys(each)) for each in zip(*((row.suite.name, row.name) for row in ROWS), strict=True)
    )
    tasks = list(dict.fromkeys(task for row in ROWS for task in row.suite.tasks))
    parser.add_argument("--suites", nargs="+", default=suites, choices=suites, metavar="NAME", help="default: all")
    parser.add_argument("--rows", nargs="+", default=names, choices=names, metavar="NAME", help="default: all")
    parser.add_argument("--tasks", nargs="+", default=(), choices=tasks, metavar="NAME", help="default: all")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no run after so long")
    parser.add_argument("--list", action="store_true", help="only say how much is missing")
    arguments = parser.parse_args(argv)
    rows = [row for row in ROWS if row.suite.name in arguments.suites and row.name in arguments.rows]

    failed = []
    if not arguments.list:
        keep_heap()
        torch.set_num_threads(1)
        with threadpool_limits(1):
            failed = run_missing(rows, arguments.tasks, arguments.minutes)
        with _writing():
            leaderboard.redraw()
    for row in rows:
        if jobs := list(missing([row], arguments.tasks)):
            n_tries = sum(isinstance(job, tuning.Try) for job in jobs)
            print(f"{row.suite.name} {row.name} lacks {n_tries} tries and {len(jobs) - n_tries} runs")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
