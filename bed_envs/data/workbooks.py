"""Reading a workbook's cells as text. Calamine gives the values, and the file's own XML says which blanks are false."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from openpyxl.utils.cell import coordinate_to_tuple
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
        hidden = _false_blanks(path, 5 * max_bytes) if is_xml else {}
        with CalamineWorkbook.from_path(path) as book:
            shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            titles = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
            sheets = {title: _rows(book.get_sheet_by_name(title), hidden.get(title, {})) for title in titles}
    except (CalamineError, zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError) as error:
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


def _false_blanks(path: Path, max_bytes: int) -> dict[str, dict[tuple[int, int], str]]:
    """By sheet, line and column: the errors, and the formulas with no stored value. Calamine gives both as blank."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise BedError(f"{path} unpacks to more than {max_bytes // 10**6:,} MB. Keep fewer rows or columns.")
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.get("Target", "").removeprefix("/xl/") for link in links}
        never_computed = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        found = {}
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            content = archive.read(f"xl/{targets[link]}")
            _check_extent(path, content)
            if _FORMULA_OR_ERROR.search(content):
                found[sheet.attrib["name"]] = dict(_unshown(content, never_computed))
    return found


def _check_extent(path: Path, content: bytes) -> None:
    """Refuse a stray value far from the table: calamine would allocate every cell up to it."""
    corners = [coordinate_to_tuple(name.decode()) for name in _FAR_CELL.findall(content)]
    lines, places = (max(each) for each in zip((1, 1), *corners, strict=True))
    if lines * places > MAX_CELLS:
        raise BedError(
            f"{path} has values as far as line {lines:,} and column {places:,}, above the limit of "
            f"{MAX_CELLS:,} cells. Delete those outside the table."
        )


def _unshown(content: bytes, never_computed: bool) -> Iterator[tuple[tuple[int, int], str]]:
    for cell in ElementTree.fromstring(content).iterfind("{*}sheetData/{*}row/{*}c"):
        kind, stored = cell.get("t"), cell.findtext("{*}v")
        absent = stored is None or (stored == "" and kind != "str")  # a formula may well give empty text
        placeholder = never_computed and stored == "0"  # what XlsxWriter stores for every formula
        if kind == "e":
            yield coordinate_to_tuple(cell.attrib["r"]), stored or "#VALUE!"
        elif (absent or placeholder) and cell.find("{*}f") is not None:
            yield coordinate_to_tuple(cell.attrib["r"]), UNCOMPUTED
