"""Reading a workbook's cells as text. Calamine gives the values, and the file's own XML says which of them mislead."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from bed_envs.core.layout import MAX_CELLS
from bed_envs.support.errors import BedError

SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
UNCOMPUTED = "#FORMULA!"  # stands for a formula whose value was never stored
ERRORS = frozenset({"#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#n/a", "#spill!", "#formula!"})
_FORMULA_OR_ERROR = re.compile(rb'<(?:\w+:)?f[ >/]|t="e"')
_FAR_CELL = re.compile(rb'c r="([A-Z]{3}\d+|[A-Z]+\d{6,})"[^>/]*>')


def read_workbook(path: Path, max_bytes: int) -> tuple[dict[str, Sequence[Sequence[str]]], tuple[str, ...]]:
    """The rows of each visible sheet, by its title, and remarks for the user."""
    is_xml = path.suffix.lower() in (".xlsx", ".xlsm")
    try:
        hidden = _misleading_cells(path, 5 * max_bytes) if is_xml else {}
        with CalamineWorkbook.from_path(path) as book:
            shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            titles = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
            sheets = {title: _rows(book.get_sheet_by_name(title), hidden.get(title, {})) for title in titles}
    except BedError:
        raise
    except (CalamineError, zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError) as error:
        raise BedError(f"{path} is not a readable {path.suffix} workbook ({error}). Save it again.") from error
    note = f"In a {path.suffix} file, an error such as #DIV/0! reads as a blank cell. In .xlsx it is named."
    return dict(sheets), () if is_xml else (note,)


def _rows(sheet: CalamineSheet, hidden: dict[tuple[int, int], str]) -> list[list[str]]:
    """A sheet's cells from A1 on. Cells merged down a column all get the value, and `hidden` replaces others."""
    rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (line, place), text in hidden.items():
        rows += [[] for _ in range(line - len(rows))]
        row = rows[line - 1]
        row += [""] * (place - len(row))
        row[place - 1] = text
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).replace("\0", "")


def _place(cell: str) -> tuple[int, int]:
    """The line and the column of a cell such as "B7". Only a workbook pays for the import."""
    from openpyxl.utils.cell import coordinate_to_tuple

    return coordinate_to_tuple(cell)


def _misleading_cells(path: Path, max_bytes: int) -> dict[str, dict[tuple[int, int], str]]:
    """By sheet, line and column: the text that a spreadsheet shows, where calamine's value would mislead."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise BedError(f"{path} unpacks to more than {max_bytes // 10**6:,} MB. Keep fewer rows or columns.")
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.get("Target", "").removeprefix("/xl/") for link in links}
        never_computed = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        percent, found = _percent_styles(archive), {}
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            content = archive.read(f"xl/{targets[link]}")
            _check_extent(path, content)
            if percent or _FORMULA_OR_ERROR.search(content):
                cells = ElementTree.fromstring(content).findall("{*}sheetData/{*}row/{*}c[@r]")
                found[sheet.attrib["name"]] = _percentages(cells, percent) | dict(_false_blanks(cells, never_computed))
    return found


def _check_extent(path: Path, content: bytes) -> None:
    """Refuse a stray value far from the table: calamine would allocate every cell up to it."""
    corners = [_place(name.decode()) for name in _FAR_CELL.findall(content)]
    lines, places = (max(each) for each in zip((1, 1), *corners, strict=True))
    if lines * places > MAX_CELLS:
        raise BedError(
            f"{path} has values as far as line {lines:,} and column {places:,}, above the limit of "
            f"{MAX_CELLS:,} cells. Delete those outside the table."
        )


def _false_blanks(cells: list[ElementTree.Element], never_computed: bool) -> Iterator[tuple[tuple[int, int], str]]:
    """The errors, and the formulas with no stored value. Calamine gives both as blank."""
    for cell in cells:
        kind, stored = cell.get("t"), cell.findtext("{*}v")
        absent = stored is None or (stored == "" and kind != "str")  # a formula may well give empty text
        placeholder = never_computed and stored == "0"  # what XlsxWriter stores for every formula
        if kind == "e":
            yield _place(cell.attrib["r"]), stored or "#VALUE!"
        elif (absent or placeholder) and cell.find("{*}f") is not None:
            yield _place(cell.attrib["r"]), UNCOMPUTED


def _percent_styles(archive: zipfile.ZipFile) -> set[str]:
    """The numbers of the cell styles that show 0.08 as 8%."""
    if "xl/styles.xml" not in archive.namelist():
        return set()
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    own = styles.iterfind("{*}numFmts/{*}numFmt")
    formats = {"9", "10", *(each.get("numFmtId") for each in own if each.get("formatCode", "").endswith("0%"))}
    used = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(number) for number, style in used if style.get("numFmtId") in formats}


def _percentages(cells: list[ElementTree.Element], percent: set[str]) -> dict[tuple[int, int], str]:
    """The cells shown as percentages in a column that also has a plain number above 1, such as 8% beside 31.5."""
    shown, mixed = {}, set()
    for cell in cells if percent else []:
        if cell.get("t", "n") == "n" and (stored := cell.findtext("{*}v")):
            line, place = _place(cell.attrib["r"])
            if cell.get("s") in percent:
                shown[line, place] = f"{100 * float(stored):.15g}%"
            elif abs(float(stored)) > 1:
                mixed.add(place)
    return {(line, place): text for (line, place), text in shown.items() if place in mixed}
