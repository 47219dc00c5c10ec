"""A live study's log: a spreadsheet with a row for each experiment, in the order in which they were run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bed_agents.experiment.live.translator import Translator
from bed_envs.data.sheets import plain, read_sheet
from bed_envs.data.tables import NOT_MEASURED, Table
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike, real_path


class Entry(NamedTuple):
    """A row of the log. Its `result` is None until it has been entered."""

    row: int
    design: Any
    result: Any


class Log:
    """The table at `path`, which is empty if there is no file.

    Its columns are those that the user names, or else those that the task does. A table with just as many columns as
    are needed may call them anything: the design then comes before the result.

    Attributes:
        design: the table's columns that hold the design; `result` likewise.
    """

    def __init__(
        self, path: PathLike, translator: Translator, design: Sequence[str], result: Sequence[str], sheet: str | None
    ) -> None:
        self.translator, self.notes = translator, list[str]()
        due = translator.design_columns, translator.result_columns
        for flag, given, own in zip(("--design", "--outcome"), (design, result), due, strict=True):
            if given and len(given) != len(own):
                raise BedError(f"{flag} names {len(given)} columns, and this task needs {len(own)}: {own}.")
        names, width = [*(design or due[0]), *(result or due[1])], len(due[0])
        if len(set(map(plain, names))) < len(names):
            raise BedError(f"The design and the result each need columns of their own, not {names}.")
        if real_path(path).exists():
            names = self._in_the_header(path, names, [*design, *result], sheet)
            labels = names[:width] if translator.has_labels else []
            self.table = Table.read(path, names[-1:], labels, allow_empty=True, sheet=sheet)
        else:
            self.table = Table(pd.DataFrame(columns=names), as_text=names[:width] if translator.has_labels else [])
        found = [self.table.find(name) for name in names]
        self.design, self.result = found[:width], found[width:]
        self.notes += self.table.notes

    def entries(self) -> list[Entry]:
        """The rows that have a design or a result."""
        designs, results = (list(zip(*map(self._cells, names), strict=True)) for names in (self.design, self.result))
        entries = []
        for row, (design, result) in enumerate(zip(designs, results, strict=True)):
            has_result = any(cell is not None for cell in result)
            cells = dict(zip([*self.design, *self.result], [*design, *result], strict=True))
            for name in [name for name, cell in cells.items() if cell is None and has_result]:
                raise self.table.fault(row, name, "the cell is blank, though the row has a result. Fill it in.")
            if None not in design:
                entries.append(Entry(row, _single(design), _single(result) if has_result else None))
        return entries

    def _in_the_header(self, path: PathLike, names: list[str], chosen: list[str], sheet: str | None) -> list[str]:
        """`names`, of which those that the user has not `chosen` may give way to the table's own."""
        try:
            headings = list(read_sheet(path, names, sheet).frame.columns)
        except BedError:
            headings = list(read_sheet(path, [0], sheet).frame.iloc[0].str.strip())
        absent = [name for name in names if plain(name) not in map(plain, headings)]
        others = [heading for heading in headings if plain(heading) not in map(plain, names)]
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
        nothing = field.says(NOT_MEASURED - {"none", "-"} if is_mixed else NOT_MEASURED)
        cells = zip(nothing, field.text, values.tolist(), strict=True)
        return [None if blank else value if np.isfinite(value) else text for blank, text, value in cells]


def _single(cells: tuple[Any, ...]) -> Any:
    return cells[0] if len(cells) == 1 else list(cells)


def _is_number(heading: str) -> bool:
    return not np.isnan(pd.to_numeric(heading, errors="coerce"))
