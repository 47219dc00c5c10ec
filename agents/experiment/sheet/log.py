"""Reading a live study's log: a spreadsheet with a row for each experiment, in the order in which they were run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bed_agents.experiment.ledger.sequence import SKIPPED, is_skip
from bed_agents.experiment.sheet.headings import match_headings
from bed_agents.experiment.sheet.plan import Plan, empty_table, is_unstarted
from bed_envs.data.measurements import measurements_in
from bed_envs.data.numerals import spelled
from bed_envs.data.sheets import MissingHeader
from bed_envs.data.tables import Table, plain
from bed_envs.data.words import NO_LABEL
from bed_envs.support.errors import BedError
from bed_envs.support.files import PathLike

if TYPE_CHECKING:
    from bed_agents.experiment.live.codec import Codec


class LogRow(NamedTuple):
    """A row of the log, as `Live.tell` takes it."""

    number: int  # in the table, from 0
    design: Any  # None if the row waits for one, with a subject or with no more than an id or a remark
    result: Any  # None if it is still to come
    covariates: Any = None


class Log:
    """The log at `path`, which is empty if there is no file.

    Its columns are those that the user names in `design`, `result` and `covariates`, or else those that the task does.
    A table with just as many columns as are needed, beside ids, dates and remarks, may call them anything: the design
    then comes before the result. A covariate is never known by its place.

    Attributes:
        design: the table's columns that hold the design; `covariates` and `result` likewise.
        notes: on how the table was read.
    """

    def __init__(
        self,
        path: PathLike,
        codec: "Codec",
        design: Sequence[str],
        result: Sequence[str],
        sheet: str | None,
        covariates: Sequence[str] = (),
    ) -> None:
        self.path, self.codec = path, codec
        self.notes: list[str] = []
        names, width = _column_names(codec, design, covariates, result), len(codec.design_columns)
        n_inputs = width + len(codec.covariate_columns)
        labels = [str(row) for row in codec.rows] if codec.has_labels else []
        if is_unstarted(path):
            self.table = empty_table([*names[width:n_inputs], *names], names[:width] if labels else [], labels)
        else:
            names = self._headings_for(
                names, [*design, *covariates, *result], _read_any_header(path, names, sheet, labels)
            )
            as_text = names[:width] if labels else []
            self.table = Table.read(path, names[-1:], as_text, allow_empty=True, sheet=sheet, labels=labels)
        columns = [self.table.find(name) for name in names]
        self.design, self.covariates, self.result = columns[:width], columns[width:n_inputs], columns[n_inputs:]
        self.notes += self.table.notes
        self.notes += [f"Column {name!r} {note}." for name in columns if (note := self.table.fields[name].note)]

    def rows(self) -> Iterator[LogRow]:
        """Each row. One that has a result must be complete, and so must a subject."""
        columns = {name: self._cells(name) for name in [*self.design, *self.covariates, *self.result]}
        for row in range(len(self.table)):
            cells = {name: column[row] for name, column in columns.items()}
            design, covariates, result = ([cells[name] for name in names] for names in self._parts)
            has_design, has_subject, has_result = (_has_any(part) for part in (design, covariates, result))
            if any(map(is_skip, result)):
                self._check_filled(row, cells, self.design, "a result")
                yield LogRow(row, self._as_design(design), SKIPPED, covariates if has_subject else None)
            elif has_result:
                self._check_filled(row, cells, columns, "a result")
                yield LogRow(row, self._as_design(design), _one_or_all(result), covariates or None)
            elif None not in design or (has_design and has_subject):
                self._check_filled(row, cells, [*self.design, *self.covariates], "a design")
                yield LogRow(row, self._as_design(design), None, covariates or None)
            elif has_subject:
                self._check_filled(row, cells, self.covariates, "a subject")
                yield LogRow(row, None, None, covariates)
            elif not has_design:
                yield LogRow(row, None, None)

    def plan(self, designs: Sequence[Mapping[str, Any]]) -> Plan:
        """Designs as new rows of the log. A number keeps all its digits, so that it gives the same point again."""
        return Plan(self.table, [{name: _as_cell(part) for name, part in design.items()} for design in designs])

    @property
    def _parts(self) -> tuple[list[str], ...]:
        return self.design, self.covariates, self.result

    def _check_filled(self, row: int, cells: Mapping[str, Any], needed: Iterable[str], what: str) -> None:
        """Refuse a row that lacks one of the `needed` cells, which it needs since it has `what`."""
        for name in needed:
            if cells[name] is None:
                text = self.table.fields[name].text[row]
                gap = f"says {text!r}" if text else "is blank"
                raise self.table.fault(row, name, f"the cell {gap}, though the row has {what}. Fill it in.")

    def _headings_for(self, names: list[str], chosen: list[str], table: Table) -> list[str]:
        """The table's heading for each of `names`. One that the user has `chosen` must be there as it is."""
        headings, width = list(table.fields), len(self.codec.design_columns)
        absent = [name for name in names if plain(name) not in map(plain, headings)]
        alias = next(filter(self.codec.is_alias, headings), None) if names[0] in absent else None
        n_inputs = width + len(self.codec.covariate_columns)
        design, covariates = [alias] if alias else names[:width], names[width:n_inputs]
        found = match_headings(table, [*design, *covariates], names[n_inputs:], self.codec.has_labels)
        by_place = {name for name, heading in (found or {}).items() if not plain(heading).startswith(plain(name))}
        if found is None or set(absent) & set(chosen) or by_place & set(covariates):
            raise BedError(
                f"{self.path} has the columns {headings}, and lacks {absent}. Rename yours, or name them with --design"
                f"{', --covariates' * bool(covariates)} and --outcome."
            )
        if alias:
            found[names[0]] = alias
        self.notes += [f"Column {heading!r} is read as {name!r}." for name, heading in found.items()]
        return [found.get(name, name) for name in names]

    def _as_design(self, cells: list[Any]) -> Any:
        heading = self.design[0]
        return {heading: cells[0]} if self.codec.is_alias(heading) else _one_or_all(cells)

    def _cells(self, name: str) -> list[Any]:
        """A column's numbers and its other text, with None where there is nothing."""
        field = self.table.fields[name]
        if field.as_text:
            return [cell or None for cell in field.text]
        if name in self.result and self.codec.vocabulary.measure:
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
                number = spelled(found.number, ".", unambiguous=True)
                cells[row] = str(found._replace(number=number)) if found.bound or found.unit else float(number)
        return cells


def _column_names(codec: "Codec", design: Sequence[str], covariates: Sequence[str], result: Sequence[str]) -> list[str]:
    """The columns of the design, the covariates and the result: as the user names them, or else as the task does."""
    names: list[str] = []
    for flag, given, own in (
        ("--design", design, codec.design_columns),
        ("--covariates", covariates, codec.covariate_columns),
        ("--outcome", result, codec.result_columns),
    ):
        if given and len(given) != len(own):
            raise BedError(f"{flag} names {len(given)} columns, and this task needs {len(own)}: {own}.")
        names += given or own
    if len(set(map(plain, names))) < len(names):
        raise BedError(f"The design and the result each need columns of their own, not {names}.")
    return names


def _read_any_header(path: PathLike, names: list[str], sheet: str | None, labels: list[str]) -> Table:
    """The table whose header has one of `names`, or else the one whose header has none."""
    try:
        return Table.read(path, names, allow_empty=True, sheet=sheet, labels=labels)
    except MissingHeader:
        return Table.read(path, ["*"], allow_empty=True, sheet=sheet, labels=labels)


def _has_any(cells: list[Any]) -> bool:
    return any(cell is not None for cell in cells)


def _one_or_all(cells: list[Any]) -> Any:
    return cells[0] if len(cells) == 1 else cells


def _as_cell(value: Any) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
