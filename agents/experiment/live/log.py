"""A live study's log: a spreadsheet with a row for each experiment, in the order in which they were run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.live.headings import stand_ins
from bed_agents.experiment.live.live import Live
from bed_agents.experiment.live.progress import SKIPPED, is_skip
from bed_agents.experiment.live.translator import Translator
from bed_envs.data.measurements import measurements_in
from bed_envs.data.numerals import spelled
from bed_envs.data.sheets import MissingHeader
from bed_envs.data.tables import Table, plain
from bed_envs.data.words import NO_LABEL
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, real_path


class Log:
    """The table at `path`, which is empty if there is no file.

    Its columns are those that the user names, or else those that the task does. A table with just as many columns as
    are needed, beside ids, dates and remarks, may call them anything: the design then comes before the result.

    Attributes:
        design: the table's columns that hold the design; `result` likewise.
    """

    def __init__(
        self, path: PathLike, translator: Translator, design: Sequence[str], result: Sequence[str], sheet: str | None
    ) -> None:
        self.path, self.is_new = path, not real_path(path).exists()
        self.translator, self.notes = translator, list[str]()
        due = translator.design_columns, translator.result_columns
        for flag, given, own in zip(("--design", "--outcome"), (design, result), due, strict=True):
            if given and len(given) != len(own):
                raise BedError(f"{flag} names {len(given)} columns, and this task needs {len(own)}: {own}.")
        names, width = [*(design or due[0]), *(result or due[1])], len(due[0])
        if len(set(map(plain, names))) < len(names):
            raise BedError(f"The design and the result each need columns of their own, not {names}.")
        labels = [str(row) for row in translator.rows] if translator.has_labels else []
        if self.is_new:
            self.table = Table(pd.DataFrame(columns=names), as_text=names[:width] if labels else [], labels=labels)
        else:
            names = self._in_the_header(_read_any_header(path, names, sheet, labels), names, [*design, *result])
            as_text = names[:width] if labels else []
            self.table = Table.read(path, names[-1:], as_text, allow_empty=True, sheet=sheet, labels=labels)
        found = [self.table.find(name) for name in names]
        self.design, self.result = found[:width], found[width:]
        self.notes += self.table.notes
        self.notes += [f"Column {name!r} {note}." for name in found if (note := self.table.fields[name].note)]

    def tell(self, live: Live) -> list[int]:
        """Tell the study each row that has a result. Returns those that have only a design."""
        columns, waiting = {name: self._cells(name) for name in [*self.design, *self.result]}, []
        for row in range(len(self.table)):
            design, result = ([columns[name][row] for name in names] for names in (self.design, self.result))
            if all(cell is None for cell in result):
                waiting += [row] if None not in design else []
                continue
            is_skipped = any(map(is_skip, result))
            for name in self.design if is_skipped else columns:
                if columns[name][row] is None:
                    raise self.table.fault(row, name, "the cell is blank, though the row has a result. Fill it in.")
            try:
                live.tell(self._design(design), SKIPPED if is_skipped else _single(result))
            except BedError as error:  # the log's rows are not the study's, if some are waiting
                raise BedError(f"{self.place(row)} of {self.path}: {error.__cause__}") from error
        return waiting

    def place(self, row: int) -> str:
        """A row, and its line in the file."""
        return f"Row {row} (line {self.table.lines[row]})" if self.table.lines else f"Row {row}"

    def _in_the_header(self, table: Table, names: list[str], chosen: list[str]) -> list[str]:
        """`names`, of which those that the user has not `chosen` may give way to the table's own."""
        headings, width = list(table.fields), len(self.translator.design_columns)
        absent = [name for name in names if plain(name) not in map(plain, headings)]
        own_ids = [heading for heading in headings if self._is_alias(heading)][:1] if names[0] in absent else []
        found = stand_ins(table, own_ids or names[:width], names[width:], self.translator.has_labels)
        if found is None or set(absent) & set(chosen):
            raise BedError(
                f"{self.path} has the columns {headings}, and lacks {absent}. Rename yours, or name them with --design "
                "and --outcome."
            )
        found |= dict(zip(names, own_ids, strict=False))
        self.notes += [f"Column {heading!r} is read as {name!r}." for name, heading in found.items()]
        return [found.get(name, name) for name in names]

    def _is_alias(self, heading: str) -> bool:
        """Whether the task's own table names its rows under this heading."""
        return plain(heading) in map(plain, self.translator.words.aliases)

    def _design(self, cells: list[Any]) -> Any:
        return {self.design[0]: cells[0]} if self._is_alias(self.design[0]) else _single(cells)

    def _cells(self, name: str) -> list[Any]:
        """A column's numbers and its other text, with None where there is nothing."""
        field = self.table.fields[name]
        if field.as_text:
            return [cell or None for cell in field.text]
        if name in self.result and self.translator.words.measure:
            cells = self._measurements(name)
        else:
            values = self.table.numbers(name).tolist()
            cells = [value if np.isfinite(value) else text for text, value in zip(field.text, values, strict=True)]
        return [None if is_blank else cell for is_blank, cell in zip(field.says(NO_LABEL), cells, strict=True)]

    def _measurements(self, name: str) -> list[Any]:
        """The results of different tests, each in its own unit, with the decimal marks that the whole log settles."""
        cells = self.table.fields[name].typed.tolist()
        for row, found in enumerate(measurements_in(self.table, name)):
            if found:
                number = spelled(found.number, ".", beyond_doubt=True)
                cells[row] = str(found._replace(number=number)) if found.bound or found.unit else float(number)
        return cells


def _read_any_header(path: PathLike, names: list[str], sheet: str | None, labels: list[str]) -> Table:
    """The table whose header has one of `names`, or else the one whose header has none."""
    try:
        return Table.read(path, names, allow_empty=True, sheet=sheet, labels=labels)
    except MissingHeader:
        return Table.read(path, ["*"], allow_empty=True, sheet=sheet, labels=labels)


def _single(cells: list[Any]) -> Any:
    return cells[0] if len(cells) == 1 else cells
