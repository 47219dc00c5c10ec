"""The `bed-study` command."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bed_envs.support.commands import run_command
from bed_envs.support.errors import BedError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a study. The status is 1 if a cell failed, 2 for bad input, and 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        "bed-study",
        description="Train and evaluate a grid of tasks, agents, settings and seeds. Run it again to resume.",
    )
    add, add_exclusive = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add(
        "file",
        type=Path,
        nargs="?",
        metavar="FILE.toml",
        help="the study: envs or a suite, agents, seeds, and a [train.NAME] for each to train",
    )
    add("--suite", metavar="NAME", help="in place of a file: a benchmark suite, such as planning-v2 or design-v1")
    add("--function", action="append", default=[], metavar="MODULE:NAME", help="with --suite: your training function")
    add("--agent", action="append", default=[], metavar="NAME", help="with --suite: a ready agent, such as random")
    add("--out", type=Path, required=True, metavar="DIR", help="for the cells, tables and figures")
    add_exclusive(
        "--workers", type=int, metavar="N", help="local processes, or 0 for this one; default: one for each core"
    )
    add_exclusive("--dask", metavar="ADDRESS", help="a Dask scheduler, such as tcp://127.0.0.1:8786")
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> int:
    study = _study_of(arguments)
    from bed_train.study.running import run_study

    progress = partial(print, file=sys.stderr, flush=True)
    results = run_study(study, arguments.out, workers=arguments.workers, dask=arguments.dask, progress=progress)
    print(f"{results}\nTables and figures are in {arguments.out}")
    return 1 if results.failures else 0


def _study_of(arguments: argparse.Namespace) -> Path | dict[str, Any]:
    """The study's file, or the content of one that the flags stand for."""
    agents = [*arguments.function, *arguments.agent]
    if arguments.file is not None and not (arguments.suite or agents):
        return arguments.file
    if arguments.file is not None or not (arguments.suite and agents):
        raise BedError("Give either a study's file, or --suite with a --function or an --agent.")
    return {
        "suite": arguments.suite,
        "agents": agents,
        "train": {name: {"function": name} for name in arguments.function},
    }
