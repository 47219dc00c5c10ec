"""What the commands share: KEY=VALUE options, and errors without tracebacks. It imports nothing heavy."""

import argparse
import ctypes
import json
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bed_envs.support.errors import BedError


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE words as a dictionary. A value is JSON if it parses as JSON, and text otherwise."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key:
            raise BedError(f"Expected KEY=VALUE, such as dim=5, not {pair!r}.")
        try:
            options[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            options[key] = text
    return options


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that name a task, a seed, a device and the threads."""
    parser.add_argument("env_id", metavar="ENV_ID", help="such as DecisionAL-v0, or module:Id-v0 for your own task")
    parser.add_argument(
        "--env-kwargs", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="task options"
    )
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N; default: %(default)s")
    parser.add_argument("--threads", type=int, help="CPU threads; default: torch's own choice")


def keep_heap() -> None:
    """Stop glibc from returning each freed tensor to the kernel, and then faulting its pages back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)


def run_command(
    parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], int], argv: Sequence[str] | None
) -> int:
    """Parse, run, and return the exit status: 2 for bad input and 130 for Ctrl-C."""
    arguments = parser.parse_args(argv)
    sys.path.append(os.getcwd())  # so that module:name finds the user's own files
    keep_heap()
    warnings.formatwarning = lambda message, *_, **__: f"{parser.prog}: note: {message}\n"
    try:
        return command(arguments)
    except BedError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted.", file=sys.stderr)
        return 130
