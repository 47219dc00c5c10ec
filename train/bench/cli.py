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
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all, in about 15 minutes")
    add("--quick", action="store_true", help="tiny sizes, to check that it runs; the figures mean little")
    add("--preset", default="default", help="the preset to measure beside paper; default: %(default)s")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=int, help="CPU threads; default: torch's own choice, or 1 on two cores")
    add("--out", type=Path, metavar="FILE", help="also write the figures to this new JSON file")
    return run_command(parser, _bench, argv)


def _bench(arguments: argparse.Namespace) -> int:
    from bed_envs.support.devices import resolve_device, set_threads
    from bed_train.bench.timing import hardware

    if arguments.out and arguments.out.exists():
        raise BedError(f"{arguments.out} exists. Name a new file.")
    set_threads(arguments.threads)
    report: dict[str, Any] = {"hardware": hardware(resolve_device(arguments.device)), "figures": {}, "ran_on": {}}
    print(report["hardware"])
    for title, place, figures in _measure(arguments, str(resolve_device(arguments.device))):
        report["figures"][title], report["ran_on"][title] = figures, place
        print(
            f"\n{title} (on {place})",
            *(f"  {name.replace('_', ' '):30}{_show(value)}" for name, value in figures.items()),
            sep="\n",
            flush=True,
        )
        if arguments.out:
            write_atomically(arguments.out, to_json("bed-envs benchmark", 1, report))
    return 0


def _measure(arguments: argparse.Namespace, device: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each part's title, where it ran, and its figures."""
    from bed_train.bench import batches, serving, training

    quick, only, preset = arguments.quick, arguments.only, arguments.preset
    if "updates" in only:
        for each in dict.fromkeys([preset] if quick else [preset, "paper"]):
            yield f"Training, preset {each}", device, training.updates(each, device, 0 if quick else 3)
    if "learning" in only:
        steps = 6_000_000 if preset == "gpu" else 150_000  # the GPU preset has a far larger batch
        yield "From scratch", device, training.learning(preset, device, *((1, 500, 20) if quick else (5, steps, 2000)))
    if "envs" in only:
        place = device if device == "cpu" else f"{device} when batched, and otherwise cpu"
        yield "Env steps a second", place, serving.env_steps(4 if quick else 256, device, 0 if quick else 2)
        yield "Trial-v0 steps a second", device, serving.trial_steps(4 if quick else 4096, device, 0 if quick else 2)
    if "designs" in only:
        for agent, env_id in serving.DESIGNS[-1 if quick else 0 :]:
            place = device if agent == "tndp" else "cpu"  # a rule computes where the observation is
            for pool in [300] if quick else [300, 10_000, 100_000]:
                title = f"{agent} on {env_id}, {pool:,} candidates"
                yield title, place, serving.design(agent, env_id, pool, place, 0.7)
    if "binoculars" in only:
        yield "BINOCULARS at q = 12", "cpu", batches.against_cold_start(1 if quick else 10)


def _show(value: Any) -> str:
    return ", ".join(map(_show, value)) if isinstance(value, list) else f"{value:,.{0 if value >= 100 else 2}f}"
