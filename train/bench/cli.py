"""The arguments and the report of `bed-bench`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bed_envs.support.commands import run_command
from bed_envs.support.errors import BedError
from bed_envs.support.files import to_json, write_atomically

PARTS = ["updates", "learning", "envs", "designs", "binoculars"]


def main(argv: Sequence[str] | None = None) -> int:
    """Measure speed and memory on this machine."""
    parser = argparse.ArgumentParser("bed-bench", description="Measure speed and memory. Run nothing else meanwhile.")
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all, in about 10 minutes")
    add("--quick", action="store_true", help="tiny sizes, to check that it runs; the figures mean little")
    add("--preset", default="default", help="the preset to measure beside paper; default: %(default)s")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=int, help="CPU threads; default: torch's own choice")
    add("--out", type=Path, metavar="FILE", help="also write the figures to this new JSON file")
    return run_command(parser, _bench, argv)


def _bench(arguments: argparse.Namespace) -> int:
    from bed_envs.support.devices import resolve_device, set_threads
    from bed_train.bench.timing import hardware

    if arguments.out and arguments.out.exists():
        raise BedError(f"{arguments.out} exists. Name a new file.")
    set_threads(arguments.threads)
    report: dict[str, Any] = {"hardware": hardware(resolve_device(arguments.device)), "figures": {}}
    print(report["hardware"])
    for title, figures in _measure(arguments):
        report["figures"][title] = figures
        print(
            f"\n{title}",
            *(f"  {name.replace('_', ' '):30}{_show(value)}" for name, value in figures.items()),
            sep="\n",
            flush=True,
        )
        if arguments.out:
            write_atomically(arguments.out, to_json("bed-envs benchmark", 1, report))
    return 0


def _measure(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    from bed_train.bench import batches, serving, training

    quick, only, device, preset = arguments.quick, arguments.only, arguments.device, arguments.preset
    if "updates" in only:
        for each in dict.fromkeys([preset] if quick else [preset, "paper"]):
            yield f"Training, preset {each}", training.updates(each, device, 0 if quick else 3)
    if "learning" in only:
        yield "From scratch", training.learning(preset, device, *((1, 500, 20) if quick else (3, 300_000, 2000)))
    if "envs" in only:
        yield "Env steps a second", serving.env_steps(4 if quick else 256, device, 0 if quick else 2)
    if "designs" in only:
        for agent, env_id in serving.DESIGNS[-1 if quick else 0 :]:
            for pool in [300] if quick else [300, 10_000, 100_000]:
                yield f"{agent} on {env_id}, {pool:,} candidates", serving.design(agent, env_id, pool, device, 0.7)
    if "binoculars" in only:
        yield "BINOCULARS at q = 12", batches.against_cold_start(1 if quick else 10)


def _show(value: Any) -> str:
    return ", ".join(map(_show, value)) if isinstance(value, list) else f"{value:,.{0 if value >= 100 else 2}f}"
