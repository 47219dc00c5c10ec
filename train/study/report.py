"""A study's tables as Markdown and LaTeX."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.ticker import EngFormatter

from bed_eval.tables import number

_HEADINGS = {
    "env": "Task",
    "agent": "Agent",
    "other": "Other",
    "runs": "Runs",
    "mean": "Mean",
    "iqm": "Interquartile mean",
    "difference": "Mean difference (agent minus other)",
    "improvement": "Probability of improvement (agent over other)",
}
_LATEX_ESCAPES = {sign: rf"\{sign}" for sign in "&%$#_{}"} | {'"': r'\texttt{"}'}
_LATEX_ESCAPES |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


def markdown(note: str, tables: Sequence[pd.DataFrame], failures: Mapping[str, str]) -> str:
    """A Markdown report of a `note`, tables of text and the failures. Users' names are escaped."""
    failed = [f"- FAILED {_markdown_text(cell)}: {_markdown_text(reason)}" for cell, reason in failures.items()]
    shown = [_markdown_table(table) for table in tables if len(table)]
    return "\n\n".join(filter(None, [note, *shown, "\n".join(failed)])) + "\n"


def latex(tables: Sequence[pd.DataFrame]) -> str:
    """Tables of text as LaTeX, for the booktabs package."""
    escaped = [table.map(_latex_text).rename(columns=_latex_text) for table in tables if len(table)]
    return "\n".join(table.to_latex(index=False) for table in escaped)


def count(value: float) -> str:
    """A count or a mean of counts as short text, such as 0, 4.5, 1.2k or 3M."""
    return EngFormatter(sep="")(float(f"{value:.2g}")) if value >= 1 else f"{value:.2g}"


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """A table of text, in which an estimate and its interval share a column."""
    columns = {}
    for name in (name for name in table if name in _HEADINGS):
        if f"{name}_low" in table:
            estimates = table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            sign = "+" * (name == "difference")
            cells = ["{} [{}, {}]".format(*(number(part, sign) for part in row)) for row in estimates]
            cells = [cell.removesuffix(" [-, -]") for cell in cells]
        else:
            cells = list(map(str, table[name]))
        columns[_HEADINGS[name]] = cells
    return pd.DataFrame(columns)


def _markdown_table(table: pd.DataFrame) -> str:
    """Columns are padded, so that the table reads well in a terminal too."""
    rows = [list(table), *([_markdown_text(cell) for cell in row] for row in table.to_numpy())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*|<>&$~]|\b_|_\b|(?<=\])[(\[]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    """Text escaped for LaTeX, where a row's first [ or * would join the line before, and -- would be a dash."""
    escaped = "".join(_LATEX_ESCAPES.get(sign, sign) for sign in " ".join(text.split()))
    return re.sub(r"^(?=[\[*])|(?<=([-',]))(?=\1)", "{}", escaped)
