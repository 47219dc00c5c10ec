"""A live study's log: a spreadsheet with a row for each experiment, in the order in which they were run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bed_agents.experiment.live.live import Live
from bed_agents.experiment.live.progress import SKIPPED, is_skip
from bed_agents.experiment.live.translator import Translator
from bed_envs.data.inputs import has_count_name, has_record_name
from bed_envs.data.numerals import NO_VALUE
from bed_envs.data.sheets import plain, read_sheet
from bed_envs.data.tables import Table
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, real_path, unguard_text

_NOTHING = NO_VALUE | {"?", "missing"}  # "none" or a dash may be a finding, such as no toxicity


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
        if not self.is_new:
            names = self._in_the_header(path, names, [*design, *result], sheet)
            labels = names[:width] if translator.has_labels else []
            self.table = Table.read(path, names[-1:], labels, allow_empty=True, sheet=sheet)
        else:
            self.table = Table(pd.DataFrame(columns=names), as_text=names[:width] if translator.has_labels else [])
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
                live.tell(_single(design), SKIPPED if is_skipped else _single(result))
            except BedError as error:  # the log's rows are not the study's, if some are waiting
                raise BedError(f"{self.place(row)} of {self.path}: {error.__cause__}") from error
        return waiting

    def place(self, row: int) -> str:
        """A row, and its line in the file."""
        return f"Row {row} (line {self.table.lines[row]})" if self.table.lines else f"Row {row}"

    def _in_the_header(self, path: PathLike, names: list[str], chosen: list[str], sheet: str | None) -> list[str]:
        """`names`, of which those that the user has not `chosen` may give way to the table's own."""
        try:
            headings = list(map(unguard_text, read_sheet(path, names, sheet).frame.columns))
        except BedError:
            headings = list(read_sheet(path, [0], sheet).frame.iloc[0].str.strip())
        absent = [name for name in names if plain(name) not in map(plain, headings)]
        others = [heading for heading in headings if plain(heading) not in map(plain, names)]
        for is_aside in (has_record_name, has_count_name):
            if len(others) > len(absent):
                others = [heading for heading in others if not is_aside(heading)]
        if absent and (len(others) != len(absent) or set(absent) & set(chosen) or any(map(_is_number, others))):
            raise BedError(
                f"{path} has the columns {headings}, and lacks {absent}. Rename yours, or name them with --design "
                "and --outcome."
            )
        stand_ins = dict(zip(absent, others, strict=False))
        self.notes += [f"Column {heading!r} is read as {name!r}." for name, heading in stand_ins.items()]
        return [stand_ins.get(name, name) for name in names]

    def _cells(self, name: str) -> list[Any]:
        """A column's numbers and its other text, with None where there is nothing."""
        field, translator = self.table.fields[name], self.translator
        if field.as_text:
            return [cell or None for cell in field.text]
        is_mixed = name in self.result and translator.words.measure  # each row is of another test, in its own unit
        values = np.full(len(self.table), np.nan) if is_mixed and field.fault else self.table.numbers(name)
        nothing = field.says(_NOTHING)
        cells = zip(nothing, field.text, values.tolist(), strict=True)
        return [None if blank else value if np.isfinite(value) else text for blank, text, value in cells]


def _single(cells: list[Any]) -> Any:
    return cells[0] if len(cells) == 1 else cells


def _is_number(heading: str) -> bool:
    return not np.isnan(pd.to_numeric(heading, errors="coerce"))
