"""What a workbook shows and calamine doesn't tell: percentages, errors, formulas with no value, and merged cells."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, fromstring

from bed_envs.core.layout import MAX_CELLS
from bed_envs.support.errors import BedError

UNCOMPUTED = "#FORMULA!"  # stands for a formula whose value was never stored
MAX_UNPACKED = 1_000_000_000
Cell = tuple[int, int]  # a row and a column, from 0
_FORMULA_OR_ERROR = re.compile(rb'<(?:\w+:)?f[ >/]|t="e"')
_FAR_CELL = re.compile(rb'c r="([A-Z]{3}\d+|[A-Z]+\d{6,})"[^>/]*>')
_LITERAL = re.compile(r'"[^"]*"|\\.')  # in a number format, as is the padding
_PADDING = re.compile(r"[_*].|\[[^\]]*\]")
_BUILT_IN_FORMATS = {9: "0%", 10: "0.00%"}
_TABLE, _OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office"))
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


@dataclass(frozen=True)
class Appearance:
    """Of one sheet.

    Attributes:
        texts: the cells that calamine gives as blank or as 0, with what they show.
        percents: the cells shown with a percent sign, and the factor by which the number is multiplied: 100 or 1.
        merges: the first and last cell of each merged range.
    """

    texts: dict[Cell, str] = field(default_factory=dict)
    percents: dict[Cell, int] = field(default_factory=dict)
    merges: list[tuple[Cell, Cell]] = field(default_factory=list)


def percent_factor(number_format: str) -> int:
    """100 if a format shows 0.08 as 8%, 1 if it only writes the sign after 8, and otherwise 0."""
    shown = _PADDING.sub("", _LITERAL.sub(lambda text: "\0" * ("%" in text[0]), number_format))
    return 100 if "%" in shown else int("\0" in shown)


def of_xlsx(content: bytes) -> dict[str, Appearance]:
    """By the sheets' titles."""
    with _unzipped(content) as archive:
        book = fromstring(archive.read("xl/workbook.xml"))
        links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.get("Target", "").removeprefix("/xl/") for link in links}
        never_computed = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        factors, found = _percent_styles(archive), {}
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            xml = archive.read(f"xl/{targets[link]}")
            _check_extent([_place(name.decode()) for name in _FAR_CELL.findall(xml)])
            appearance = found[sheet.attrib["name"]] = Appearance()
            for place, cell in _xlsx_cells(xml) if factors or _FORMULA_OR_ERROR.search(xml) else ():
                if text := _false_blank(cell, never_computed):
                    appearance.texts[place] = text
                elif factor := factors.get(cell.get("s", "0")):
                    appearance.percents[place] = factor
    return found


def of_ods(content: bytes) -> dict[str, Appearance]:
    """By the sheets' titles."""
    with _unzipped(content) as archive:
        document = fromstring(archive.read("content.xml"))
    found = {}
    for sheet in document.iter(f"{_TABLE}table"):
        appearance = found[sheet.get(f"{_TABLE}name", "")] = Appearance()
        for (row, column), cell in _ods_cells(sheet):
            kind = cell.get(f"{_OFFICE}value-type")
            if cell.get(f"{_CALC}value-type") == "error":
                appearance.texts[row, column] = "".join(cell.itertext()).strip()
            elif kind is None and cell.get(f"{_TABLE}formula") and not len(cell):
                appearance.texts[row, column] = UNCOMPUTED
            elif kind == "percentage":
                appearance.percents[row, column] = 100
            height, width = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
            if height * width > 1:
                appearance.merges.append(((row, column), (row + height - 1, column + width - 1)))
    return found


def _unzipped(content: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
        raise BedError(f"it unpacks to more than {MAX_UNPACKED // 10**6:,} MB. Keep fewer rows or columns.")
    return archive


def _check_extent(cells: list[Cell]) -> None:
    """Refuse a stray value far from the table: calamine would allocate every cell up to it."""
    lines, places = (max(each) + 1 for each in zip((0, 0), *cells, strict=True))
    if lines * places > MAX_CELLS:
        raise BedError(
            f"it has values as far as line {lines:,} and column {places:,}, above the limit of "
            f"{MAX_CELLS:,} cells. Delete those outside the table."
        )


def _place(name: str) -> Cell:
    """The cell that is called, say, "B7". Only a workbook pays for the import."""
    from openpyxl.utils.cell import coordinate_to_tuple

    line, column = coordinate_to_tuple(name)
    return line - 1, column - 1


def _xlsx_cells(xml: bytes) -> Iterator[tuple[Cell, Element]]:
    """A row or a cell that doesn't give its place follows the one before."""
    row = -1
    for line in fromstring(xml).iterfind("{*}sheetData/{*}row"):
        row, column = int(line.get("r", row + 2)) - 1, -1
        for cell in line.iterfind("{*}c"):
            row, column = _place(cell.attrib["r"]) if "r" in cell.attrib else (row, column + 1)
            yield (row, column), cell


def _false_blank(cell: Element, never_computed: bool) -> str:
    """What stands for an error, or for a formula with no stored value; "" for any other cell."""
    kind, stored = cell.get("t"), cell.findtext("{*}v")
    if kind == "e":
        return stored or "#VALUE!"
    absent = stored is None or (stored == "" and kind != "str")  # a formula may well give empty text
    placeholder = never_computed and stored == "0"  # what XlsxWriter stores for every formula
    return UNCOMPUTED if (absent or placeholder) and cell.find("{*}f") is not None else ""


def _percent_styles(archive: zipfile.ZipFile) -> dict[str, int]:
    """The `percent_factor` of each cell style that has one, by the style's number."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = fromstring(archive.read("xl/styles.xml"))
    own = {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
    formats = _BUILT_IN_FORMATS | own
    used = [formats.get(int(style.get("numFmtId", 0)), "") for style in styles.iterfind("{*}cellXfs/{*}xf")]
    return {str(number): factor for number, factor in enumerate(map(percent_factor, used)) if factor}


def _ods_cells(sheet: Element) -> Iterator[tuple[Cell, Element]]:
    """The cells that hold something. The file writes a run of equal rows or cells once, with a count."""
    top, corner = 0, (0, 0)
    for line in sheet.iter(f"{_TABLE}table-row"):
        left, bottom = 0, top + _count(line, "rows-repeated")
        for cell in line:
            right = left + _count(cell, "columns-repeated")
            if cell.get(f"{_OFFICE}value-type") or cell.get(f"{_TABLE}formula"):
                corner = bottom - 1, max(corner[1], right - 1)
                _check_extent([corner])
                yield from (((row, column), cell) for row in range(top, bottom) for column in range(left, right))
            left = right
        top = bottom


def _count(element: Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
