"""`bed-suggest LOG --task ID`: a live study whose only state is its spreadsheet."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from bed_agents.experiment.live import wording
from bed_agents.experiment.live.live import Live
from bed_agents.experiment.live.log import Entry, Log
from bed_agents.experiment.live.translator import Translator
from bed_agents.experiment.records.sheets import append_runs, write_runs
from bed_envs.adapters.registry import make_task
from bed_envs.data.tables import plain
from bed_envs.support.commands import parse_options
from bed_envs.support.errors import BedError
from bed_envs.support.files import real_path

FLAGS = ["env_kwargs", "price", "agent", "seed", "design", "outcome", "sheet", "json", "append", "report", "overwrite"]
_LISTED = 20  # unknowns, at most


def suggest(arguments: argparse.Namespace) -> int:
    """Print the next design, the decision and the posterior. A log that doesn't exist is started."""
    options = parse_options(arguments.env_kwargs) | ({} if arguments.price is None else {"price": arguments.price})
    task, path = make_task(arguments.task, **options), arguments.table
    translator = Translator(task)
    outcomes = [arguments.outcome] if arguments.outcome else []
    outcomes = arguments.outcome.split(",") if outcomes and len(translator.result_columns) > 1 else outcomes
    log, free = Log(path, translator, arguments.design, outcomes, arguments.sheet), translator.words.free
    is_new = not real_path(path).exists()
    if is_new and free:
        write_runs(path, log.table, [{log.design[0]: name} for name in free], False)
        print(f"Wrote {path}. Enter there what is known at the start, and run this again.", file=sys.stderr)
        return 0

    entries = log.entries()
    live = _replayed(task, log, [entry for entry in entries if entry.result is not None], arguments)
    waiting = [entry.row for entry in entries if entry.result is None]
    notes = log.notes + [f"Row {row} has no result yet, so it is not used." for row in waiting[:10]]
    design = live.ask()
    runs = [] if design is None else [wording.by_column(design, log.design)]
    answer = _as_json(live, runs, notes) if arguments.json else _as_text(live, log, notes)
    cells, done = [{name: wording.shown(part) for name, part in run.items()} for run in runs], []
    if is_new:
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


def _replayed(task: Any, log: Log, entries: list[Entry], arguments: argparse.Namespace) -> Live:
    """The study after these entries. The first of each name that is free is known from the start."""
    free, known, told = {*map(plain, log.translator.words.free)}, {}, []
    for entry in entries:
        if plain(entry.design) in free - known.keys():
            known[plain(entry.design)] = entry.result
        else:
            told.append(entry)
    live = Live(task, arguments.agent or "lookahead", known=known, seed=arguments.seed)
    for entry in told:
        try:
            live.tell(entry.design, entry.result)
        except BedError as error:  # the log's rows are not the study's, if some are waiting
            line = f" (line {log.table.lines[entry.row]})" if log.table.lines else ""
            raise BedError(f"Row {entry.row}{line} of {arguments.table}: {error.__cause__}") from error
    return live


def _as_text(live: Live, log: Log, notes: list[str]) -> str:
    posterior = live.posterior()
    if len(posterior) > _LISTED:
        notes = [*notes, f"These are the {_LISTED} largest of {len(posterior):,} unknowns. --json lists them all."]
        posterior = posterior.nlargest(_LISTED, "mean")
    table = ["", "The posterior, with 95% intervals:", posterior.to_string(float_format="{:.4g}".format)]
    return "\n".join(
        [*wording.answer(live, log.design), *table * (len(posterior) > 0), *(f"Note: {each}" for each in notes)]
    )


def _as_json(live: Live, runs: list[dict[str, Any]], notes: list[str]) -> str:
    verdict, posterior = live.decide(), live.posterior().rename(index=str).to_dict("index")
    worth = live.worth() if verdict.advice else None
    return json.dumps({"next": runs, **asdict(verdict), "worth": worth, "posterior": posterior, "notes": notes})
