"""Reading the files, sheets and DataFrames of past campaigns, and telling their campaigns apart."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from bed_agents.experiment.campaign.history import check_size
from bed_agents.experiment.campaign.spelling import respellings
from bed_envs.data.encoding import Column
from bed_envs.data.inputs import loose_spelling
from bed_envs.data.sheets import read_sheets
from bed_envs.data.tables import Results, Table, plain
from bed_envs.support.errors import BedError, unknown_name_message
from bed_envs.support.files import PathLike

Source: TypeAlias = pd.DataFrame | PathLike
Sources: TypeAlias = Source | Iterable[Source] | Mapping[str, Source]
_SOURCE_TYPES = pd.DataFrame, str, os.PathLike


class PastTable(NamedTuple):
    """One table of past runs, of which only the `rows` with a result or a failure count."""

    title: str  # of its file or its sheet
    table: Table
    rows: np.ndarray
    campaigns: np.ndarray  # the name of each of those rows' campaign
    notes: Sequence[str] = ()  # on how it was read
    given_names: Mapping[str, str] = {}  # each campaign's name in its table, such as "A" for "A (2)"

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name; None if it has no such column."""
        if plain(name) in map(plain, self.table.fields):
            return self.table.find(name)
        return respellings([str(name)], self.table.fields).get(str(name))


@contextmanager
def blaming_history(title: str) -> Iterator[None]:
    """Let an error say which table of the history it is about, since it would else seem to be the new one's."""
    try:
        yield
    except BedError as error:
        raise type(error)(f"In the history, {title}: {error}") from error


def read_past_tables(sources: Sources, outcome: str, campaign: str | None, failed: list[Any]) -> list[PastTable]:
    """Every table that has the `outcome`. One without the column `campaign` is a single campaign, under its title."""
    tables: list[PastTable] = []
    n_campaigns = n_runs = 0
    for title, table, notes in _titled_tables(sources, outcome):
        with blaming_history(title):
            past = _past_table(title, table, table.results(table.find(outcome), failed), campaign)
        tables.append(past._replace(notes=[*notes, *past.notes]))
        n_campaigns += len(set(tables[-1].campaigns))
        n_runs += len(tables[-1].rows)
        check_size(n_campaigns, n_runs)
    if not n_runs:
        raise BedError(f"The history has no result of {outcome!r}. Give past campaigns with their results.")
    if campaign is not None and not any(each.find(campaign) for each in tables):
        raise BedError("In the history: " + unknown_name_message("column", campaign, tables[0].table.fields))
    return _named_apart(tables)


def _titled_tables(sources: Sources, outcome: str) -> Iterator[tuple[str, Table, list[str]]]:
    """Each table with its title. A workbook's first has a note on the sheets that are passed over."""
    for name, source in _named_sources(sources):
        notes = []
        with blaming_history(name):
            if isinstance(source, pd.DataFrame):
                tables = {"": Table(source)}
            else:
                sheets, others = read_sheets(source, [outcome])
                tables = {title: Table.of_sheet(sheet) for title, sheet in sheets.items()}
                if others:
                    notes.append(f"The workbook's sheets {others} have no column {outcome!r}, so they are not used.")
        for index, (title, table) in enumerate(tables.items()):
            yield title if len(tables) > 1 else name, table, notes if index == 0 else []


def _named_sources(sources: Sources) -> list[tuple[str, Source]]:
    """Each source with its name: the key that it was given under, its file's, or else its number."""
    if isinstance(sources, Mapping):
        named = [(str(name), source) for name, source in sources.items()]
    else:
        is_several = isinstance(sources, Iterable) and not isinstance(sources, _SOURCE_TYPES)
        listed = list(sources) if is_several else [sources]  # type: ignore[arg-type]
        named = [(_name_of(source, number), source) for number, source in enumerate(listed, 1)]
    check_size(len(named), 0)
    for _, source in named:
        if not isinstance(source, _SOURCE_TYPES):
            raise BedError(f"history takes a DataFrame or a path, or a list or a dict of them, not {source!r:.80}.")
    return named


def _name_of(source: object, number: int) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else f"table {number}"


def _past_table(title: str, table: Table, results: Results, campaign: str | None) -> PastTable:
    rows = np.flatnonzero(~np.isnan(results.values) | results.failed)
    past = PastTable(title, table, rows, np.full(len(rows), title, object), table.notes + results.notes)
    name = None if campaign is None else past.find(campaign)
    if name is None or not len(rows):
        return past
    cells = table.fields[name]
    for row in rows[cells.text[rows] == ""]:
        raise table.fault(row, name, "the cell is blank. Name the row's campaign.")
    column = Column.fit(name, cells, categorical=cells.numeric or cells.has_odd_numbers)
    past = past._replace(campaigns=np.array(column.levels, object)[column.codes(cells)[rows]])
    if len(set(map(loose_spelling, column.levels))) < len(column.levels):
        note = f"Column {name!r} has names that differ only in letter case or spaces. They count as different."
        return past._replace(notes=[*past.notes, note])
    return past


def _named_apart(tables: list[PastTable]) -> list[PastTable]:
    """The tables, in which a name that an earlier table has used gets a number that none has, as in "A (2)"."""
    given = {name for each in tables for name in each.campaigns}
    used, renamed = set[str](), []
    for each in tables:
        new_names = {name: _numbered(name, given | used) if name in used else name for name in set(each.campaigns)}
        used.update(new_names.values())
        campaigns = np.array([new_names[name] for name in each.campaigns], object)
        renamed.append(each._replace(campaigns=campaigns, given_names={new: old for old, new in new_names.items()}))
    return renamed


def _numbered(name: str, taken: set[str]) -> str:
    """The first of "A (2)", "A (3)" and so on that is not `taken`."""
    return next(numbered for number in count(2) if (numbered := f"{name} ({number})") not in taken)
