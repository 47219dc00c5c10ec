"""A study's tables as Markdown and LaTeX."""

import re
from collections.abc import Mapping

import pandas as pd

from bed_eval.tables import number

_HEADINGS = {
    "env": "Task",
    "agent": "Agent",
    "other": "Against",
    "runs": "Runs",
    "mean": "Mean",
    "iqm": "Interquartile mean",
    "difference": "Difference",
    "improvement": "Probability of improvement",
}
_NOTE = (
    "A score is the mean final net utility. Brackets hold 95% intervals over seeds and problems; "
    "for one run on a task, they cover the problems alone."
)


def markdown(summary: pd.DataFrame, pairs: pd.DataFrame, failures: Mapping[str, str]) -> str:
    """The report. Users' names stay text."""
    failed = [f"- FAILED {_literal(cell)}: {_literal(reason)}" for cell, reason in failures.items()]
    tables = [_markdown_table(_readable(table)) for table in (summary, pairs) if len(table)]
    return "\n\n".join(filter(None, [_NOTE, *tables, "\n".join(failed)])) + "\n"


def latex(summary: pd.DataFrame, pairs: pd.DataFrame) -> str:
    """The same tables, for the booktabs package."""
    tables = [_readable(table) for table in (summary, pairs) if len(table)]
    return "\n".join(table.to_latex(index=False, escape=True) for table in tables)


def _readable(table: pd.DataFrame) -> pd.DataFrame:
    """A table of text, in which an estimate and its interval share a column."""
    columns = {}
    for name in (name for name in table if name in _HEADINGS):
        if f"{name}_low" in table:
            estimates = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            sign = "+" * (name == "difference")
            cells = ["{} [{}, {}]".format(*(number(part, sign) for part in row)) for row in estimates]
        else:
            cells = list(map(str, table[name]))
        columns[_HEADINGS[name]] = cells
    return pd.DataFrame(columns)


def _markdown_table(table: pd.DataFrame) -> str:
    """Columns are padded, so that the table reads well in a terminal too."""
    rows = [list(table), *([_literal(cell) for cell in row] for row in table.to_numpy())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*|<>&$~]|\b_|_\b|(?<=\])[(\[]", r"\\\g<0>", " ".join(text.split()))
