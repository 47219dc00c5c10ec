"""`bed-suggest LOG --task ID`: a `Live` study whose only state is its spreadsheet."""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from bed_agents.experiment.commands.reply import Reply
from bed_agents.experiment.ledger.sequence import is_skip
from bed_agents.experiment.live.live import Live
from bed_agents.experiment.report.live_text import as_json, as_text
from bed_agents.experiment.report.next_runs import NextRuns
from bed_agents.experiment.report.phrases import counted, row_and_line
from bed_agents.experiment.sheet.log import Log, LogRow
from bed_agents.experiment.sheet.plan import Plan, is_unstarted
from bed_envs.adapters.registry import make_task
from bed_envs.data import workbooks
from bed_envs.support.commands import parse_options
from bed_envs.support.errors import BedError, check_int

FLAGS = [
    *("task", "env_kwargs", "price", "agent", "seed"),
    *("design", "covariates", "outcome", "sheet", "top", "n"),
    *("json", "append", "report", "overwrite"),
]
_MAX_NOTES = 10  # of one kind


def suggest(arguments: argparse.Namespace) -> Reply:
    """The next designs, the decision and the posterior. A log that doesn't exist is started."""
    live, path = _new_study(arguments), arguments.table
    outcomes = [arguments.outcome] if arguments.outcome else []
    if outcomes and len(live.codec.result_columns) > 1:
        outcomes = arguments.outcome.split(",")
    log = Log(path, live.codec, arguments.design, outcomes, arguments.sheet, arguments.covariates)
    if arguments.append and path.suffix.lower() in workbooks.SUFFIXES:
        raise BedError(f"--append adds to a .csv or .tsv file. Leave it out, and type the next design into {path}.")
    rows = list(log.rows())
    pending = [row for row in rows if row.design is not None and row.result is None]
    _tell(live, log, [*(row for row in rows if row.result is not None), *pending])
    notes = log.notes + _row_notes(log, rows)
    size, waiting = _batch_size(arguments), [row for row in rows if row.design is None and row.covariates]
    if size is not None and 0 < len(waiting) < size:
        raise BedError(f"A batch of {size} needs {size} rows with covariates and no design. {path} has {len(waiting)}.")
    waiting = waiting[:size]
    subjects = [dict(zip(log.covariates, row.covariates, strict=True)) for row in waiting]
    runs = NextRuns.of(live, log.design, len(waiting) or size, subjects)
    blocking = pending if size is None and not log.covariates else []  # so that running it twice adds nothing
    blank = [] if log.covariates else list(takewhile(lambda row: row.design is None, reversed(rows)))[::-1]
    to_fill = blank if len(blank) >= len(runs.designs) and blank else waiting
    return Reply(
        printed=(as_json if arguments.json else as_text)(live, runs, notes),
        writers={"report": partial(_write_report, live, runs, arguments.overwrite)},
        update_table=partial(_update_log, arguments, log.plan(runs.designs), to_fill, blocking),
    )


def _row_notes(log: Log, rows: Sequence[LogRow]) -> list[str]:
    """What was made of the rows that are no plain results: the first few of each kind."""
    kinds = {
        "has no result yet, so it is pending": [row for row in rows if row.design is not None and row.result is None],
        "closes its design for the rest of the study": [row for row in rows if is_skip(row.result)],
        "has no covariates, so it gets no design": [
            row for row in rows if log.covariates and row.design is None and not row.covariates
        ],
    }
    return [
        f"Row {row_and_line(log.table, row.number)} {what}."
        for what, found in kinds.items()
        for row in found[:_MAX_NOTES]
    ]


def _new_study(arguments: argparse.Namespace) -> Live:
    options = parse_options(arguments.env_kwargs)
    if arguments.price is not None and options.setdefault("price", arguments.price) != arguments.price:
        raise BedError("--price and --env-kwargs give two prices. Give one.")
    return Live(make_task(arguments.task, **options), arguments.agent or "lookahead", seed=arguments.seed)


def _batch_size(arguments: argparse.Namespace) -> int | None:
    """What --top or --n asks for; None if neither was given."""
    given = vars(arguments).get("given", {})
    sizes = {check_int(f"--{flag}", given[flag], 1) for flag in ("top", "n") if flag in given}
    if len(sizes) > 1:
        raise BedError("With --task, --top and --n both give the size of the next batch. Give one.")
    return min(sizes, default=None)


def _tell(live: Live, log: Log, rows: Sequence[LogRow]) -> None:
    """Tell the study some rows of the log. Pending ones must come last, or a later result would answer them."""
    for row in rows:
        try:
            if row.result is None:
                live.add_pending(row.design, row.covariates)
            else:
                live.tell(row.design, row.result, row.covariates)
        except BedError as error:  # it names a row of the study, which doesn't count those that are pending
            cause = error.__cause__ or error
            raise BedError(f"Row {row_and_line(log.table, row.number)} of {log.path}: {cause}") from error


def _write_report(live: Live, runs: NextRuns, overwrite: bool, path: Path) -> None:
    from bed_agents.experiment.report import live_page, page  # they load matplotlib

    page.write_page(path, overwrite, partial(live_page.build, live, runs=runs))


def _update_log(
    arguments: argparse.Namespace, plan: Plan, waiting: Sequence[LogRow], blocking: Sequence[LogRow]
) -> str:
    """Start the log, or write the `plan` into the `waiting` rows or after the last. Returns what to say."""
    path = arguments.table
    if is_unstarted(path):
        plan.write(path)
        return f"Started {path}. Enter each {'result' if plan.runs else 'subject'} there, and run this again."
    if arguments.append and blocking:
        return f"Added nothing to {path}, since row {blocking[0].number} still waits for its result. --top 1 adds one."
    if not (arguments.append and plan.runs):
        return ""
    if waiting:
        plan.fill(path, [row.number for row in waiting[: len(plan.runs)]])
    else:
        plan.append(path)
    return f"Added {'the next design' if len(plan.runs) == 1 else counted(len(plan.runs), 'design')} to {path}."
