"""The arguments of `bed-suggest`."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from bed_envs.support.commands import run_command
from bed_envs.support.errors import BedError
from bed_envs.support.files import real_path

_OPTIONS = (
    "top minimize budget agent decision target ignore keep categorical failed seed "
    "space require cost price tolerance same cheap cheap_cost sheet"
)
_OUTPUTS = {"plot": [".png", ".pdf", ".svg"], "report": [".html", ".htm"], "write": [".csv", ".tsv", ".xlsx"]}
_FLAGS = [*_OPTIONS.split(), *_OUTPUTS, "outcome", "weigh", "n", "json", "append", "overwrite"]
# The other modes, by their flag. Each module has `FLAGS` and `suggest(arguments)`, which returns the exit status.
_MODES = {"task": "bed_agents.experiment.live.command", "hits": "bed_agents.experiment.hits"}


class _Once(argparse.Action):
    """Stores a value. A second one would replace the first in silence, so it is refused."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.setdefault(self.dest, values) != values:
            hint = " Name other outcomes under --require or --weigh." * (self.dest == "outcome")
            parser.error(f"{option_string} is given twice, and takes one value.{hint}")
        setattr(namespace, self.dest, values)


def main(argv: Sequence[str] | None = None) -> int:
    """Suggest the next experiments from a table. The status is 2 for bad input."""
    parser = argparse.ArgumentParser(
        "bed-suggest",
        description="Print the next experiments, the decision as it stands, and how sure it is. Rows with an outcome "
        "are the history, and blank ones are candidates. Only --append changes a table.",
    )
    parser.register("action", None, _Once)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    add = parser.add_argument_group("the table").add_argument
    add("table", type=Path, metavar="TABLE", help="a .csv, .tsv or .xlsx file, of at most 200,000 rows")
    add("--sheet", metavar="NAME", help="the sheet of a workbook; default: the one that has the outcome")
    add("--space", type=Path, metavar="FILE", help="factors in TOML. A TABLE that doesn't exist gets the first plan")
    add("--ignore", **several, metavar="COLUMN", help="columns that are not inputs")
    add("--keep", **several, metavar="COLUMN", help="columns to use although they look like ids")
    add("--categorical", **several, metavar="COLUMN", help="columns whose numbers are labels")
    add("--failed", action="append", metavar="WORD", help="this word as a result marks a failed run; may be repeated")

    add = parser.add_argument_group("the decision").add_argument
    add("--outcome", metavar="COLUMN", help="the column of results")
    add("--minimize", action="store_true", help="smaller outcomes are better")
    add("--top", type=int, default=1, metavar="K", help="how many best rows you will take forward; default: 1")
    add("--require", **several, metavar="LIMIT", help='limits on outcomes or conditions, such as "diameter<=120"')
    add("--weigh", **several, metavar="COLUMN=WEIGHT", help="other columns, to add to the outcome times these weights")
    add("--decision", metavar="COLUMN", help="a column of treatments: choose one for the case in --target")
    add("--target", type=Path, metavar="FILE", help="a table with one row, the new case")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="this near to the best is right; default: 5%% of the results' range",
    )

    add = parser.add_argument_group("the runs").add_argument
    add("--n", type=int, help="how many different runs to suggest; default: 1, or a whole first plan")
    add("--same", **several, metavar="COLUMN", help="columns whose setting the runs share, as on one plate")
    add("--budget", type=_number, metavar="T", help="what is left to spend: runs, or money with --cost or --cheap")
    add("--cost", metavar="COLUMN", help="the column of each run's cost")
    add("--price", type=float, metavar="P", help="a run, or a unit of cost, is worth this much outcome: stop or go on?")
    add("--cheap", metavar="COLUMN", help="the results of a cheap assay, which may be run in place of the outcome")
    add("--cheap-cost", type=float, metavar="C", help="what that costs, where the outcome costs its --cost, or 1")
    add("--agent", metavar="NAME", help="such as ei or binoculars, or a run folder trained on Table-v0")
    add("--seed", type=int, default=0, help="of a space's plans, and of agents that draw at random; default: 0")

    add = parser.add_argument_group("other modes").add_argument
    add("--task", metavar="ENV_ID", help="TABLE is the log of a live study of this task, such as module:Id-v0")
    add("--env-kwargs", **several, metavar="KEY=VALUE", help="the options of that task")
    add("--design", **several, metavar="COLUMN", help="the log's columns that hold that task's design")
    add("--hits", action="store_true", help="the outcome is 1 for a hit and 0 for a miss: find as many hits as can be")

    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help='print {"next": [{"row": ...}], "decision": ...}; rows count from 0')
    add("--write", type=Path, metavar="FILE", help="write the runs as a .csv, .tsv or .xlsx file")
    add("--append", action="store_true", help="with --space, add the new runs to the end of TABLE")
    add("--report", type=Path, metavar="FILE", help="write one .html page on the campaign")
    add("--plot", type=Path, nargs="?", const=Path("suggestion.png"), metavar="FILE", help="draw a .png, .pdf or .svg")
    add("--overwrite", action="store_true", help="let --write, --report and --plot replace their files")
    return run_command(parser, partial(_hand_over, parser), argv)


def _hand_over(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Run the mode that the flags ask for. Each lists the flags that it takes, and any other is refused."""
    given = [name for name, value in vars(arguments).items() if name != "given" and value != parser.get_default(name)]
    flag = next((name for name in _MODES if name in given), None)
    if flag != "task" and arguments.outcome is None:
        raise BedError("Name the column of results with --outcome.")
    suggest, takes = _suggest, _FLAGS
    if flag:
        mode = import_module(_MODES[flag])
        suggest, takes = mode.suggest, [flag, *mode.FLAGS]
    for name in given:
        if name != "table" and name not in takes:
            where = f"with --{flag}" if flag else "without --task"
            raise BedError(f"--{name.replace('_', '-')} has no effect {where}. Leave it out.")
    _check_outputs(arguments)
    return suggest(arguments)


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _weights(pairs: list[str]) -> dict[str, float]:
    try:
        weights = {name: float(weight) for name, weight in (pair.rsplit("=", 1) for pair in pairs)}
    except ValueError as error:
        raise BedError(f"--weigh takes COLUMN=WEIGHT, such as impurity=-2, not {' '.join(pairs)!r}.") from error
    if len(weights) < len(pairs):
        raise BedError("--weigh names a column twice. Give each one weight.")
    return weights


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse before any work is done, and before any file is written."""
    from bed_agents.experiment.records.sheets import check_new

    inputs = {real_path(path) for path in (arguments.table, arguments.space, arguments.target) if path}
    for flag, suffixes in _OUTPUTS.items():
        if path := getattr(arguments, flag):
            if real_path(path) in inputs:
                raise BedError(f"--{flag} would replace {path}, which holds your data. Name another file.")
            check_new(path, suffixes, arguments.overwrite)


def _suggest(arguments: argparse.Namespace) -> int:
    from bed_agents.experiment.experiment import Experiment
    from bed_agents.experiment.output import console
    from bed_agents.experiment.records import sheets
    from bed_envs.data.space.search import plan_size

    if arguments.append and not arguments.space:
        raise BedError("--append adds the new runs of a --space. Without one, each run is in the table already.")
    options = {name: getattr(arguments, name) for name in _OPTIONS.split()}
    experiment = Experiment(arguments.table, arguments.outcome, weigh=_weights(arguments.weigh), **options)
    table, space = experiment.table, experiment.setup.space
    usual = plan_size(space) if space and not len(table) else 1
    runs = experiment.ask(usual if arguments.n is None else arguments.n)
    answer, done = (experiment, runs, experiment.decide()), []
    if not real_path(arguments.table).exists():
        experiment.write(arguments.table, runs)
        done.append(f"Wrote the first plan to {arguments.table}. Enter the results there, and run this again.")
    elif arguments.append:
        new = [each.values for each in runs if each.row >= len(table)]
        sheets.append_runs(arguments.table, table, new)
        done.append(f"Added {len(new)} new runs to {arguments.table}.")
    if arguments.write:
        experiment.write(arguments.write, runs, arguments.overwrite)
        done.append(f"Wrote {arguments.write}")
    if arguments.report:
        experiment.report(arguments.report, runs, arguments.overwrite)
        done.append(f"Wrote {arguments.report}")
    if arguments.plot:
        console.plot(*answer, arguments.plot)
        done.append(f"Drew {arguments.plot}")
    print((console.as_json if arguments.json else console.as_text)(*answer), flush=True)
    for line in done:
        print(line, file=sys.stderr)
    return 0
