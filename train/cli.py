"""The `bed-train` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from bed_envs.support.commands import add_env_arguments, parse_options, run_command
from bed_train.plan import Plan


def main(argv: Sequence[str] | None = None) -> int:
    """Train a TNDP. The status is 2 for bad input, and 130 after Ctrl-C."""
    parser = argparse.ArgumentParser("bed-train", description="Train a TNDP, with validation and checkpoints.")
    add_env_arguments(parser)
    add, budget = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the run folder")
    budget("--minutes", type=float, metavar="M", help="train for this long; default: 3")
    budget("--steps", type=int, metavar="N", help="train on this many states, reproducibly")
    add("--algo", choices=["reinforce", "ppo", "q", "greedy"], help="default: the one that suits the task")
    add("--gamma", type=float, metavar="G", help="the discount; 0 is myopic; default: 0.99")
    add("--preset", metavar="NAME", help="default, paper or gpu")
    add(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="any other setting, such as width=64"
    )
    add("--resume", action="store_true", help="go on from the checkpoint in DIR")
    add("--checkpoint-seconds", type=float, default=20.0, metavar="S", help="time between checkpoints; default: 20")
    add("--validation-episodes", type=int, metavar="N", help="0 turns validation off")
    return run_command(parser, _train, argv)


def _train(arguments: argparse.Namespace) -> int:
    from bed_train.run import train

    flags = {name: value for name in ("algo", "gamma") if (value := getattr(arguments, name)) is not None}
    plan = Plan(
        arguments.env_id,
        parse_options(arguments.env_kwargs),
        settings=flags | parse_options(arguments.set),
        **{name: getattr(arguments, name) for name in ("steps", "minutes", "preset", "seed", "threads")},
    )
    options = {
        name: getattr(arguments, name) for name in ("resume", "device", "checkpoint_seconds", "validation_episodes")
    }
    try:
        agent = train(plan, arguments.out, **options)
    except KeyboardInterrupt:
        print(f"Stopped. To go on: bed-train {arguments.env_id} --out {arguments.out} --resume", file=sys.stderr)
        return 130
    if os.environ.get("RANK", "0") == "0":
        aids = f"aided by {', '.join(agent.card['aids'])}" if agent.card["aids"] else "with no aid"
        print(f"The model is in {arguments.out}")
        print(f"Trained on {agent.num_timesteps:,} steps in {agent.seconds:.0f} s, {aids}.")
    return 0
