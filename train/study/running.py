"""`run_study`: the cells of a grid on an executor, and their results in a folder."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import loky

from bed_envs.support.commands import keep_heap
from bed_envs.support.errors import BedError, check_int, require
from bed_envs.support.files import PathLike, claim, holds_files, read_bytes, to_json, write_atomically
from bed_envs.support.importing import import_object
from bed_eval.evaluation import error_message
from bed_train.study.cells import Cell, CellResult
from bed_train.study.folders import KIND, RECORD, VERSION
from bed_train.study.grid import Place, read_grid
from bed_train.study.planning import plan_cells
from bed_train.study.results import StudyResults
from bed_train.study.standings import SuiteResults
from bed_train.study.stored import check_anchors
from bed_train.study.suites import suite_named
from bed_train.study.worker import start_worker

_CANCELLED = "It was cancelled, as when a cluster closes. Run the study again to go on."
CellResults = Iterator[tuple[Cell, bytes | str]]  # each cell with its result file's content, or why it failed


def run_study(
    study: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    workers: int | None = None,
    dask: str | None = None,
    executor: Executor | None = None,
    stored: Mapping[tuple[str, str, int], PathLike] | None = None,
    progress: Callable[[str], object] = lambda line: None,
) -> StudyResults:
    """Train and evaluate every cell that `out` doesn't hold yet, and write the tables and figures there.

    A cell that fails is named in `failures`, and is tried again by the next call.

    Args:
        study: a TOML file, or a dictionary with the same content.
        out: a new folder, or one that holds this study. The study may have changed since.
        workers: the number of local processes; by default one for each core. With 0, cells run in this process.
        dask: the address of a Dask scheduler, whose workers run the cells instead.
        executor: any other `concurrent.futures` executor, which is left running.
        stored: run folders by (env, agent, seed), to evaluate in place of training those cells.
        progress: is given a line for each cell that ends.
    """
    if sum(option is not None for option in (workers, dask, executor)) > 1:
        raise BedError("Give one of workers, dask and executor.")
    grid, folder = read_grid(study), Path(out).expanduser().absolute()
    workers = max(loky.cpu_count() // grid.threads, 1) if workers is None else check_int("workers", workers, 0, 1024)
    search_paths = [os.getcwd()]
    if not isinstance(study, Mapping):
        search_paths.append(str(Path(study).expanduser().absolute().parent))
    sys.path += [each for each in search_paths if each not in sys.path]
    for module in grid.imports:
        import_object(module)
    if grid.suite is not None:
        check_anchors(suite_named(grid.suite), grid.envs)
    cells, failures = plan_cells(grid, folder, search_paths, stored or {})
    if not cells:
        raise BedError(" ".join(dict.fromkeys(failures.values())))
    for place, reason in failures.items():
        progress(f"FAILED {place}: {reason}")
    with claim(folder):
        is_ours = (folder / RECORD).is_file() and KIND.encode() in read_bytes(folder / RECORD)
        if not is_ours and holds_files(folder):
            raise BedError(f"{out} is not empty, and holds no study. Choose a new folder.")
        for cell in cells:  # one that 0.2.0 made is known only by the record, which is replaced next
            if cell.result.parent.exists():
                cell.origin.mark(cell.result.parent)
        write_atomically(folder / RECORD, to_json(KIND, VERSION, {"study": grid.model_dump(exclude_unset=True)}))
        outcomes: dict[Place, CellResult | None] = {cell.place: CellResult.read(cell.result) for cell in cells}
        pending = [cell for cell in cells if outcomes[cell.place] is None]
        pending.sort(key=lambda cell: isinstance(cell.agent, str))  # the long ones first
        progress(f"{len(cells) - len(pending)} of {len(cells)} cells are finished already.")
        with closing(_run_cells(pending, workers, dask, executor)) as cell_results:  # type: ignore[type-var]
            for count, (cell, result) in enumerate(cell_results, len(cells) - len(pending) + 1):
                if isinstance(result, str):
                    failures[cell.place] = result
                    progress(f"[{count}/{len(cells)}] FAILED {cell.place}: {result} (see {cell.result.parent})")
                    continue
                write_atomically(cell.result, result)
                outcomes[cell.place] = CellResult.read(cell.result)
                progress(f"[{count}/{len(cells)}] {cell.place}")
        finished = {place: each for place, each in outcomes.items() if each}
        results = (StudyResults if grid.suite is None else SuiteResults)(grid, finished, failures)
        results.save(folder)
    return results


def _run_cells(cells: list[Cell], workers: int, dask: str | None, executor: Executor | None) -> CellResults:
    if not cells:
        return
    if executor is not None:
        yield from _run_on_executor(executor, cells)
    elif dask is not None:
        with _cluster(dask) as cluster:
            yield from _run_on_executor(cluster, cells)
    elif workers:
        yield from _run_on_processes(cells, workers)
    else:
        yield from ((cell, cell.run()) for cell in cells)


def _run_on_executor(executor: Executor, cells: list[Cell], lost: list[Cell] | None = None) -> CellResults:
    """Yield each cell's result as it comes. Cells that a broken executor drops go to `lost`, if it is given."""
    futures = {_submit(executor, cell): cell for cell in cells}
    try:
        for future in as_completed(futures):
            if future.cancelled():
                yield futures[future], _CANCELLED
                continue
            error = future.exception()
            if isinstance(error, BrokenExecutor) and lost is not None:
                lost.append(futures[future])
            else:
                yield futures[future], future.result() if error is None else error_message(error)
    finally:
        for future in futures:
            future.cancel()


def _submit(executor: Executor, cell: Cell) -> Future[bytes | str]:
    """The cell's future, which holds the error if the executor has closed or the cell can't be sent."""
    try:
        return executor.submit(_run_pickled_cell, cell.search_paths, cloudpickle.dumps(cell))
    except Exception as error:
        refused: Future[bytes | str] = Future()
        refused.set_exception(error)
        return refused


def _run_on_processes(cells: list[Cell], workers: int) -> CellResults:
    """Run the cells on a pool of local processes.

    A process that dies takes its pool down. Each cell that was running then runs alone, to find the one at fault.
    """
    while cells:
        lost: list[Cell] = []
        with _pool(min(workers, len(cells)), cells[0].threads) as pool:
            yield from _run_on_executor(pool, cells, lost)
        lost.sort(key=cells.index)
        for suspect in lost[:workers]:
            died: list[Cell] = []
            with _pool(1, suspect.threads) as pool:
                yield from _run_on_executor(pool, [suspect], died)
            if died:
                yield suspect, "Its process died. It may have run out of memory."
        cells = lost[workers:]


@contextmanager
def _pool(workers: int, threads: int) -> Iterator[Executor]:
    limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    # loky renews a worker that a large cell has grown. That loses nothing, and is no sign of a leak.
    warnings.filterwarnings("ignore", "A worker was restarted", UserWarning, "loky")
    pool = loky.ProcessPoolExecutor(workers, initializer=start_worker, initargs=(os.getpid(),), env=limits)
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    require("distributed", extra="dask")
    from distributed import Client

    try:
        client = Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise BedError(f"No Dask scheduler answers at {address} ({error}). Check the address.") from error
    with client:
        yield client.get_executor(pure=False)


def _run_pickled_cell(search_paths: list[str], pickled: bytes) -> bytes | str:
    """Run a cell, which may name the user's modules and so is unpickled only once they can be found."""
    sys.path += [each for each in search_paths if each not in sys.path]
    keep_heap()
    return cloudpickle.loads(pickled).run()
