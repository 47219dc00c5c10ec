"""`bed-suggest`: its arguments, the choice of a mode, and the writing of what that mode replies."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from bed_agents.experiment.commands.reply import Reply
from bed_agents.experiment.new_files import PAGE_SUFFIXES, PLAN_SUFFIXES, PLOT_SUFFIXES, check_new
from bed_envs.support.commands import run_command
from bed_envs.support.errors import BedError
from bed_envs.support.files import real_path


class _Output(NamedTuple):
    """A flag that names a file to write."""

    suffixes: list[str]
    verb: str  # with which it is reported


_OUTPUTS = {
    "write": _Output(PLAN_SUFFIXES, "Wrote"),
    "report": _Output(PAGE_SUFFIXES, "Wrote"),
    "plot": _Output(PLOT_SUFFIXES, "Drew"),
    "backtest": _Output(PLOT_SUFFIXES, "Drew"),
}
_MODES = {"task": "live", "hits": "hits"}  # the module in commands/ that a flag selects; with none, it is "table"


class _StoreOnce(argparse.Action):
    """Stores a value. A second one would replace the first in silence, so it is refused."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        given = vars(namespace).setdefault("given", {})
        if given.setdefault(self.dest, values) != values:
            hint = " Name other outcomes under --require or --weigh." if self.dest == "outcome" else ""
            parser.error(f"{option_string} is given twice, and takes one value.{hint}")
        setattr(namespace, self.dest, values)


def main(argv: Sequence[str] | None = None) -> int:
    """Suggest the next experiments from a table. The status is 2 for bad input."""
    parser = argparse.ArgumentParser(
        "bed-suggest",
        description="Print the next experiments, the decision as it stands, and how sure it is. Rows with an outcome "
        "have been run, and blank ones are candidates. Only --append changes a table.",
    )
    parser.register("action", None, _StoreOnce)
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
    add(
        "--top",
        type=int,
        default=1,
        metavar="K",
        help="how many best rows you will take forward; with --task, the size of the next batch; default: 1",
    )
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

    add = parser.add_argument_group("past campaigns").add_argument
    add("--history", **several, type=Path, metavar="FILE", help="their results; each file or sheet is a campaign")
    add("--campaign", metavar="COLUMN", help="the column that names them, where a file or sheet holds several")
    add(
        "--backtest",
        type=Path,
        nargs="?",
        const=Path("backtest.png"),
        metavar="FILE",
        help="replay each as the new one, say how many runs to plan, and draw it; default: backtest.png",
    )

    add = parser.add_argument_group("other modes").add_argument
    add("--task", metavar="ENV_ID", help="TABLE is the log of a live study of this task, such as module:Id-v0")
    add("--env-kwargs", **several, metavar="KEY=VALUE", help="the options of that task")
    add("--design", **several, metavar="COLUMN", help="the log's columns that hold that task's design")
    add("--covariates", **several, metavar="COLUMN", help="likewise for its subjects' covariates")
    add("--hits", action="store_true", help="the outcome is 1 for a hit and 0 for a miss: find as many hits as can be")

    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help='print {"next": [{"row": ...}], "decision": ...}; rows count from 0')
    add("--write", type=Path, metavar="FILE", help="write the runs as a .csv, .tsv or .xlsx file")
    add("--append", action="store_true", help="with --space or --task, add the new runs to TABLE")
    add("--report", type=Path, metavar="FILE", help="write one .html page on the campaign")
    add("--plot", type=Path, nargs="?", const=Path("suggestion.png"), metavar="FILE", help="draw a .png, .pdf or .svg")
    add("--overwrite", action="store_true", help="let the flags that write a file replace it")
    return run_command(parser, partial(_run, parser), argv)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    """Get the mode's reply, write its files, and print it. Bad flags and paths are refused before any work is done."""
    mode = _checked_mode(parser, arguments)
    outputs = {flag: path for flag in _OUTPUTS if (path := getattr(arguments, flag))}
    _check_outputs(outputs, arguments)
    reply: Reply = mode.suggest(arguments)
    done = [reply.update_table()]
    for flag, path in outputs.items():
        reply.writers[flag](path)
        done.append(f"{_OUTPUTS[flag].verb} {path}")
    print(reply.printed, flush=True)
    for line in filter(None, done):
        print(line, file=sys.stderr)
    return 0


def _checked_mode(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> ModuleType:
    """The module of the mode that the flags ask for. A flag that it doesn't take is refused."""
    given = [name for name, value in vars(arguments).items() if name != "given" and value != parser.get_default(name)]
    flag = next((name for name in _MODES if name in given), None)
    if flag != "task" and arguments.outcome is None:
        raise BedError("Name the column of results with --outcome.")
    mode = import_module(f"bed_agents.experiment.commands.{_MODES[flag] if flag else 'table'}")
    for name in given:
        if name != "table" and name not in mode.FLAGS:
            where = f"with --{flag}" if flag else "without --task"
            raise BedError(f"--{name.replace('_', '-')} has no effect {where}. Leave it out.")
    return mode


def _check_outputs(outputs: dict[str, Path], arguments: argparse.Namespace) -> None:
    inputs = {
        real_path(path) for path in (arguments.table, arguments.space, arguments.target, *arguments.history) if path
    }
    for flag, path in outputs.items():
        if real_path(path) in inputs:
            raise BedError(f"--{flag} would replace {path}, which holds your data. Name another file.")
        if sum(real_path(path) == real_path(other) for other in outputs.values()) > 1:
            raise BedError(f"--{flag} and another flag would both write {path}. Name a file for each.")
        check_new(path, _OUTPUTS[flag].suffixes, arguments.overwrite)


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value
