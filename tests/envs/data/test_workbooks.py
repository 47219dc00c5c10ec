"""Workbooks as labs keep them."""

import zipfile
from pathlib import Path
from struct import pack

import pandas as pd
import pytest
from openpyxl import Workbook

from bed_envs import BedError
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Table


@pytest.fixture
def xlsx(tmp_path):
    def xlsx(rows, formats=(), merges=()):
        book = Workbook()
        for row in rows:
            book.active.append(row)
        for cell, shown in dict(formats).items():
            book.active[cell].number_format = shown
        for cells in merges:
            book.active.merge_cells(cells)
        book.save(tmp_path / "t.xlsx")
        return Table.read(tmp_path / "t.xlsx", ["y"])

    return xlsx


@pytest.fixture
def ods(tmp_path):
    def ods(*rows):
        spaces = [f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")]
        spaces.append('xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"')
        header = "".join(cell(name, "string", text=name) for name in "ay")
        body = "".join(
            row if "table-row" in row else f"<table:table-row>{row}</table:table-row>" for row in (header, *rows)
        )
        with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest/>")
            archive.writestr(
                "content.xml",
                f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
                f'<table:table table:name="runs">{body}</table:table>'
                "</office:spreadsheet></office:body></office:document-content>",
            )
        return Table.read(tmp_path / "t.ods", ["y"])

    return ods


def cell(value, kind="float", more="", text=""):
    held = "" if kind == "string" else f'office:value="{value}"'
    return f'<table:table-cell office:value-type="{kind}" {held} {more}><text:p>{text}</text:p></table:table-cell>'


def repeated(row, count):
    return f'<table:table-row table:number-rows-repeated="{count}">{row}</table:table-row>'


def inputs(table):
    return [column.name for column in Encoding.fit(table, ["y"])[0].inputs]


@pytest.mark.parametrize(
    ("shown", "value"),
    [
        *[
            (each, 80)
            for each in ["0%", "0.0\\ %", "0.0%_)", "0.#%", "0.0%;\\-0.0%;\\-", "[Red]#,##0.0 %", '%0" of it"']
        ],
        *[(each, 0.8) for each in ["0.0\\%", '0.0"%"', "0.0_%", "0.00"]],
    ],
)
def test_a_percentage_beside_plain_numbers_is_what_the_user_sees(xlsx, shown, value):
    table = xlsx([["a", "y"], [1, 31.5], [2, 0.8]], {"B3": shown})
    assert table.outcomes("y").tolist() == [31.5, value]


def test_a_column_says_what_its_user_sees_as_a_whole(xlsx):
    rows = [["target", 0.9], ["a", "b", "c", "y"], [0.5, "8%", 0.1, 0.08], [0.7, 0.09, 0.2, 0.12]]
    table = xlsx(rows, dict.fromkeys(["B1", "B4", "D3", "D4"], "0%")).with_rows([{"y": "0.5"}])
    assert [field.percent for field in table.fields.values()] == [None, 100, None, 1]
    assert table.numbers("b")[:2].tolist() == [8, 9] and table.outcomes("y").tolist() == [0.08, 0.12, 0.5]


def test_merged_cells_and_captions(xlsx):
    rows = [["Conditions", None, "Results"], ["a", "b", "z", "y"], ["Plate 1"], [20, 1, 5, 6], [None, 2, "clogged"]]
    table = xlsx(rows, merges=["A1:B1", "C1:D1", "A3:D3", "A4:A5", "C5:D5"])
    assert table.cells.to_numpy().tolist() == [["20", "1", "5", "6"], ["20", "2", "clogged", "clogged"]]
    assert "Line 3 is a caption" in table.notes[0]


def test_stray_marks_are_no_inputs_and_no_rows(xlsx, tmp_path):
    rows = [[None, "a", "y", None], ["*", 1.5, 1, None], [None, 2.5, 2, "x"], [None, 0.5, 3, None], [None] * 3 + ["?"]]
    pd.DataFrame(rows, dtype=object).to_csv(tmp_path / "t.csv", header=False, index=False)
    for table in xlsx(rows), Table.read(tmp_path / "t.csv", ["y"]):
        assert inputs(table) == ["a"] and table.outcomes("y").tolist() == [1, 2, 3]
    (tmp_path / "t.csv").write_text("a,y,\n1,2,\n3,4,5,\n")
    with pytest.raises(BedError, match="more cells than the header"):
        Table.read(tmp_path / "t.csv", ["y"])


@pytest.mark.parametrize(
    ("name", "values", "used"),
    [
        *[(name, [1, 2, 3, 4], False) for name in ["Trial Number", "RunOrder", "number", "Batch", "Exp. No"]],
        ("trial", [11, 12, 14, 15], False),
        ("hours", [1, 2, 3, 4], True),
        ("Reynolds number", [100, 200, 400, 800], True),
    ],
)
def test_a_short_count_of_the_runs_is_no_input(name, values, used):
    assert (name in inputs(Table(pd.DataFrame({name: values, "a": [2.5, 1, 4, 3], "y": 0})))) == used


def test_a_sheet_can_be_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        for title, value in ("March", 1), ("2024", 2):
            pd.DataFrame({"a": [0], "y": [value]}).to_excel(book, sheet_name=title, index=False)
    assert [Table.read(path, ["y"], sheet=title).outcomes("y")[0] for title in ("march", 2024)] == [1, 2]
    for source, sheet, message in (
        (path, None, "--sheet"),
        (path, "Marhc", "'March'"),
        (pd.DataFrame(), "a", "no sheet"),
    ):
        with pytest.raises(BedError, match=message):
            Table.read(source, ["y"], sheet=sheet)


def test_an_ods_file_is_read_as_it_is_shown(ods):
    table = ods(
        repeated(cell(0.5, "percentage", 'table:number-columns-repeated="2"'), 2),
        cell(0.2, "percentage", 'table:number-rows-spanned="2"') + cell(31.5),
        "<table:covered-table-cell/>" + cell(12),
        repeated('<table:table-cell table:number-columns-repeated="1024"/>', 1_000_000),
    )
    assert table.numbers("a").tolist() == [0.5, 0.5, 0.2, 0.2] and table.shown_as_percent == ["a"]
    assert table.outcomes("y").tolist() == [50, 50, 31.5, 12]


def test_an_error_or_a_far_cell_in_an_ods_file_is_named(ods):
    error = cell("", "string", 'office:string-value="" calcext:value-type="error"', "#DIV/0!")
    with pytest.raises(BedError, match="'#DIV/0!' is not a number"):
        ods(cell(1) + cell(2), cell(3) + error).outcomes("y")
    with pytest.raises(BedError, match="limit"):
        ods(repeated(cell(1, more='table:number-columns-repeated="1024"'), 1_000_000))


def write_xlsb(path):
    """The table of samples/runs.xls, which xlwt wrote. Calamine checks these records by reading their values."""

    def record(kind, body=b""):
        return bytes([kind] if kind < 128 else [kind % 128 + 128, kind // 128]) + bytes([len(body)]) + body

    def text(string):
        return pack("<I", len(string)) + string.encode("utf-16-le")

    def row(number, *cells):
        return record(0, pack("<I", number) + bytes(13)) + b"".join(cells)

    def number(column, value, style=0):
        return record(5, pack("<2Id", column, style, value))

    styles = record(615, pack("<I", 1)) + record(44, pack("<H", 164) + text("0.0\\ %")) + record(47, bytes(16))
    styles += record(617, pack("<I", 2)) + b"".join(record(47, pack("<2H12x", 0, each)) for each in (0, 164))
    sheet = record(148, pack("<4I", 0, 2, 0, 2)) + record(145)
    sheet += row(0, *(record(6, pack("<2I", column, 0) + text(name)) for column, name in enumerate("azy")))
    sheet += row(1, number(0, 20), number(1, 1), number(2, 31.5))
    sheet += row(2, record(3, pack("<2IB", 1, 0, 7)), number(2, 0.8, 1)) + record(146)
    book = record(156, bytes(8) + text("r1") + text("runs")) + record(144) + record(157) + record(132)
    link = '<Relationships><Relationship Id="r1" Target="worksheets/sheet1.bin"/></Relationships>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.bin", book)
        archive.writestr("xl/_rels/workbook.bin.rels", link)
        archive.writestr("xl/styles.bin", styles)
        archive.writestr("xl/worksheets/sheet1.bin", sheet + record(176, pack("<4I", 1, 2, 0, 0)))
    return path


def test_binary_workbooks_are_read_as_they_are_shown(tmp_path):
    for path in Path(__file__).with_name("samples") / "runs.xls", write_xlsb(tmp_path / "runs.xlsb"):
        assert Table.read(path, ["y"]).cells.to_numpy().tolist() == [["20", "1", "31.5"], ["20", "#DIV/0!", "80%"]]
        (cut := tmp_path / f"cut{path.suffix}").write_bytes(path.read_bytes()[:700])
        with pytest.raises(BedError, match="not a readable"):
            Table.read(cut, ["y"])
