"""A `Live` study's answer as `bed-suggest` prints it: as text, or as JSON."""

import json
import math
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from bed_agents.experiment.answers import GO_ON, STOP
from bed_agents.experiment.report.live_wording import outlook, priced_worth
from bed_agents.experiment.report.next_runs import NextRuns
from bed_agents.experiment.report.phrases import note_lines
from bed_envs.support.errors import BedError
from bed_envs.support.numbers import format_number

if TYPE_CHECKING:
    from bed_agents.experiment.live.live import Live

_MAX_UNKNOWNS = 20  # in the text
_MAX_OPTIONS = 20  # in the text and on the page


def as_text(live: "Live", runs: NextRuns, notes: list[str]) -> str:
    """The `outlook`, the options, the posterior and the notes."""
    posterior = live.posterior()
    if len(posterior) > _MAX_UNKNOWNS:
        more = f"These are the {_MAX_UNKNOWNS} largest of {len(posterior):,} unknowns. --json lists them all."
        posterior, notes = posterior.nlargest(_MAX_UNKNOWNS, "mean"), [*notes, more]
    lines = outlook(live, runs)
    options, n_unlisted = leading_options(live)
    if n_unlisted:
        notes = [*notes, f"{n_unlisted:,} more options are not shown. --json lists them all."]
    for title, table in ("options", options), ("posterior", posterior):
        if len(table):
            text = table.to_string(float_format=partial(format_number, digits=4))
            lines += ["", f"The {title}, with 95% intervals:", text]
    return "\n".join(lines + note_lines(notes))


def as_json(live: "Live", runs: NextRuns, notes: list[str]) -> str:
    """The next and the pending designs, the fields of the `Verdict`, the worth, the two tables and the notes."""
    verdict = asdict(live.decide())
    if verdict["advice"] and runs.size > 1:
        verdict["advice"] = GO_ON if runs.designs else STOP
    if math.isnan(verdict["expected_utility"]):
        verdict["expected_utility"] = None
    posterior, worth = live.posterior().rename(index=str).to_dict("index"), priced_worth(live)
    going_on = {"worth": worth, "worth_se": None if worth is None else live.worth_se()}
    table = _options(live)
    options = [{"name": name, **row} for name, row in zip(table.index.tolist(), table.to_dict("records"), strict=True)]
    tables = {"options": options, "posterior": posterior}
    subjects = {"covariates": list(runs.subjects)} if live.codec.covariate_columns else {}
    return json.dumps(
        {"next": runs.designs, **subjects, "pending": live.pending, **verdict, **going_on, **tables, "notes": notes}
    )


def leading_options(live: "Live") -> tuple[pd.DataFrame, int]:
    """The options to show, the best first, and how many more there are. None that the posterior's table repeats."""
    options = _options(live)
    if "chance_best" in options:
        options = options.sort_values("expected_utility", ascending=False, kind="stable")
    elif options.equals(live.posterior()):
        options = options[:0]
    return options[:_MAX_OPTIONS], max(len(options) - _MAX_OPTIONS, 0)


def _options(live: "Live") -> pd.DataFrame:
    """The options; or no rows, if a user's own utility can't list them."""
    with suppress(BedError):
        return live.options()
    return pd.DataFrame()
