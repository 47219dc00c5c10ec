"""`bed-suggest LOG --task ID`: a live study whose only state is its spreadsheet."""

import argparse
import json
import math
import sys
from dataclasses import asdict
from functools import partial
from typing import Any

from bed_agents.experiment.live import wording
from bed_agents.experiment.live.live import Live
from bed_agents.experiment.live.log import Log
from bed_agents.experiment.records.sheets import append_runs, write_runs
from bed_envs.adapters.registry import make_task
from bed_envs.data import workbooks
from bed_envs.support.commands import parse_options
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import written

FLAGS = ["env_kwargs", "price", "agent", "seed", "design", "outcome", "sheet", "json", "append", "report", "overwrite"]
_LISTED = 20  # unknowns, at most


def suggest(arguments: argparse.Namespace) -> int:
    """Print the next design, the decision and the posterior. A log that doesn't exist is started."""
    live, path = _opened(arguments), arguments.table
    outcomes = [arguments.outcome] if arguments.outcome else []
    if outcomes and len(live.translator.result_columns) > 1:
        outcomes = arguments.outcome.split(",")
    log = Log(path, live.translator, arguments.design, outcomes, arguments.sheet)
    if arguments.append and path.suffix.lower() in workbooks.SUFFIXES:
        raise BedError(f"--append adds to a .csv or .tsv file. Leave it out, and type the next design into {path}.")
    waiting = log.tell(live)
    notes = log.notes + [f"{log.place(row)} has no result yet, so it is not used." for row in waiting[:10]]

    designs = live.progress.unasked or [live.ask()]
    runs = [wording.by_column(design, log.design) for design in designs if design is not None]
    answer = _as_json(live, runs, notes) if arguments.json else _as_text(live, log, notes)
    cells, done = [{name: wording.as_cell(part) for name, part in run.items()} for run in runs], []
    if log.is_new:
        write_runs(path, log.table, cells, False)
        done.append(f"Started {path}. Enter each result there, and run this again.")
    elif arguments.append and waiting:
        done.append(f"Added nothing to {path}, since row {waiting[0]} still waits for its result.")
    elif arguments.append and runs:
        append_runs(path, log.table, cells)
        done.append(f"Added the next design to {path}.")
    if arguments.report:
        live.report(arguments.report, arguments.overwrite)
        done.append(f"Wrote {arguments.report}")
    print(answer, flush=True)
    for line in done:
        print(line, file=sys.stderr)
    return 0


def _opened(arguments: argparse.Namespace) -> Live:
    """The study before its first result."""
    options = parse_options(arguments.env_kwargs)
    if arguments.price is not None and options.setdefault("price", arguments.price) != arguments.price:
        raise BedError("--price and --env-kwargs give two prices. Give one.")
    return Live(make_task(arguments.task, **options), arguments.agent or "lookahead", seed=arguments.seed)


def _as_text(live: Live, log: Log, notes: list[str]) -> str:
    posterior = live.posterior()
    if len(posterior) > _LISTED:
        notes = [*notes, f"These are the {_LISTED} largest of {len(posterior):,} unknowns. --json lists them all."]
        posterior = posterior.nlargest(_LISTED, "mean")
    lines = wording.answer(live, log.design)
    if len(posterior):
        lines += [
            "",
            "The posterior, with 95% intervals:",
            posterior.to_string(float_format=partial(written, digits=4)),
        ]
    return "\n".join([*lines, *(f"Note: {note}" for note in notes)])


def _as_json(live: Live, runs: list[dict[str, Any]], notes: list[str]) -> str:
    verdict, posterior = live.decide(), live.posterior().rename(index=str).to_dict("index")
    worth = wording.worth_of(live)
    standing = asdict(verdict) | ({"expected_utility": None} if math.isnan(verdict.expected_utility) else {})
    going_on = {"worth": worth, "worth_se": None if worth is None else live.worth_se()}
    return json.dumps({"next": runs, **standing, **going_on, "posterior": posterior, "notes": notes})
