"""The arguments of `bed-suggest`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bed_envs.support.commands import run_command
from bed_envs.support.errors import BedError


def main(argv: Sequence[str] | None = None) -> int:
    """Suggest the next experiments from a table. The status is 2 for bad input."""
    parser = argparse.ArgumentParser(
        "bed-suggest",
        description="Print the next experiment and the decision as it stands. Rows with an outcome are the history, "
        "and blank ones are candidates. The table is never changed.",
    )
    add = parser.add_argument
    add("table", type=Path, metavar="TABLE", help="a .csv, .tsv or .xlsx file, of at most 200,000 rows")
    add("--outcome", required=True, metavar="COLUMN", help="the column of results")
    add("--top", type=int, default=1, metavar="K", help="how many best rows you will take forward; default: 1")
    add("--minimize", action="store_true", help="smaller outcomes are better")
    add("--n", type=int, default=1, help="how many different rows to suggest; default: 1")
    add("--budget", type=int, metavar="T", help="the experiments left, for agents that look ahead")
    add("--agent", metavar="NAME", help="such as ei or binoculars, or a run folder trained on Table-v0")
    add("--decision", metavar="COLUMN", help="a column of treatments: choose one for the case in --target")
    add("--target", type=Path, metavar="FILE", help="a table with one row, the new case")
    for flag, meaning in (
        ("ignore", "that are not inputs"),
        ("keep", "to use although they look like ids"),
        ("categorical", "whose numbers are labels"),
    ):
        add(f"--{flag}", nargs="+", action="extend", default=[], metavar="COLUMN", help=f"columns {meaning}")
    add("--failed", metavar="WORD", help="this word in the outcome column marks a failed run")
    add("--plot", type=Path, nargs="?", const=Path("suggestion.png"), metavar="FILE", help="draw a .png, .pdf or .svg")
    add("--overwrite", action="store_true", help="let --plot replace its file")
    add("--json", action="store_true", help='print {"next": [{"row": ...}], "decision": ...}; rows count from 0')
    return run_command(parser, _suggest, argv)


def _suggest(arguments: argparse.Namespace) -> int:
    if arguments.plot and arguments.plot.exists() and not arguments.overwrite:
        raise BedError(f"{arguments.plot} exists. Name another file for --plot, or pass --overwrite.")

    from bed_agents.experiment import report
    from bed_agents.experiment.experiment import Experiment

    names = ["top", "minimize", "budget", "agent", "decision", "target", "ignore", "keep", "categorical", "failed"]
    experiment = Experiment(arguments.table, arguments.outcome, **{name: getattr(arguments, name) for name in names})
    answer = experiment, experiment.ask(arguments.n), experiment.decide()
    if arguments.plot:
        report.plot(*answer, arguments.plot)
        print(f"Drew {arguments.plot}", file=sys.stderr)
    print((report.as_json if arguments.json else report.as_text)(*answer))
    return 0
