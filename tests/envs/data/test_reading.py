"""Each way of saving a table gives the right values, or an error that names the cause."""

import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from bed_envs import BedError
from bed_envs.data.assays import read_assays
from bed_envs.data.encoding import Encoding
from bed_envs.data.tables import Table

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return Table.read(tmp_path / "t.csv", ["y"], **options)

    return read


@pytest.fixture
def workbook(tmp_path):
    def workbook(rows, *edits, merge=None):
        book = Workbook()
        for row in rows:
            book.active.append(row)
        if merge:
            book.active.merge_cells(merge)
        book.save(tmp_path / "first.xlsx")
        with zipfile.ZipFile(tmp_path / "first.xlsx") as old, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as new:
            for name in old.namelist():
                content = old.read(name).decode()
                for pattern, replacement in edits:
                    content = re.sub(pattern, replacement, content)
                new.writestr(name, content)
        return Table.read(tmp_path / "t.xlsx", ["y"])

    return workbook


def inputs(table, **options):
    encoding, notes = Encoding.fit(table, ["y"], **options)
    encoding.designs(table)
    return {column.name: column.levels or (column.low, column.high) for column in encoding.inputs}, " ".join(notes)


def column(cells, separator="\t", beside="1"):
    return f"a{separator}y\n" + "".join(f'{beside}{separator}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (column(["1,234.5", "980", "1,250"]), [1234.5, 980, 1250]),
        (column(["1.234,5", "980", "1.250"], ";"), [1234.5, 980, 1250]),
        (column(["1,234,567", "1,250"]), [1234567, 1250]),
        (column(["1 234,5", "12\u202f000", "1'250"], ";"), [1234.5, 12000, 1250]),
        (column(["1,250", "980"], ",", "0.5"), [1250, 980]),
        (column(["1,250", "0,5"]), [1.25, 0.5]),
        (column(["1,250", "2,125"], ";"), [1.25, 2.125]),
        (column(["1.250", "2.125"], ","), [1.25, 2.125]),
        (column(["\N{MINUS SIGN}2", "+3", "1,5E-03", ",5"], ";"), [-2, 3, 0.0015, 0.5]),
        (column(["8.0%", "31.5 %", "45", "0"]), [8, 31.5, 45, 0]),
        (column(["$1,200.50", "$3"]), [1200.5, 3]),
        (column(["12,5 €", "3 €"], ";"), [12.5, 3]),
        (column(["'-3", "\u200b4", "\xa05"]), [-3, 4, 5]),
        (column(["1", "NA", "n/a", "NaN", "PENDING", "-", "#N/A"]), [1, *[NAN] * 6]),
    ],
)
def test_numbers(read, text, values):
    table = read(text)
    np.testing.assert_array_equal(table.outcomes("y"), values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (column(["980", "1,250"], beside="1,2"), "Row 1.*thousands"),
        (column(["980", "1,250"], ";"), "thousands"),
        (column(["1,250", "2,500"]), "thousands"),
        (column(["1.250", "2.500"], beside="0,5"), "thousands"),
        (column(["2,5", "1.234"], ";"), "thousands"),
        (column(["1,234.5", "1.234,5"]), "one decimal mark"),
        (column(["8%", "0.3"]), "share or a percentage"),
        (column(["30 min", "2 h"]), "another unit"),
        (column(["3 mM", "2 mm"]), "another unit"),
        (column(["1", "<5"]), "'<5' is not a number"),
        (column(["1", "n.d."]), "not a number"),
        (column(["1", "1_000"]), "not a number"),
        (column(["1", "-Inf"]), "not finite"),
        (column(["1", "1e999"]), "not finite"),
    ],
)
def test_doubtful_numbers(read, text, message):
    with pytest.raises(BedError, match=message):
        read(text).outcomes("y")


def test_several_words_for_a_failure(read):
    results = read(column(["1", "-999.0", "Clogged", "inf", "NA", ""])).results("y", [-999, "clogged", "INF"])
    assert results.failed.tolist() == [False, True, True, True, False, False]
    assert np.isnan(results.values[1:]).all() and "'NA' is read as not measured" in results.notes[0]
    assert read(column(["1", "NA"])).results("y", "na").failed.tolist() == [False, True]


def test_looking_at_a_table_changes_nothing(read):
    table = read("a;wells;y\n0,5;1,2;3\n1,5;3,4;4", as_text="wells")
    before = table.cells.copy()
    table.numbers("a")[:] = 0
    assert inputs(table, categorical="wells")[0] == {"a": (0.5, 1.5), "wells": ["1,2", "3,4"]}
    assert table.cells.equals(before) and table.record(0) == {"a": "0.5", "wells": "1,2", "y": "3"}


def test_a_saved_table_keeps_its_meaning(read):
    table = read("a;wells;y\n0,125 M;1,2;3\n1,125 M;3,4;4", as_text="wells")
    encoding = Encoding.from_dict(Encoding.fit(table, ["y"], categorical="wells")[0].to_dict())
    np.testing.assert_array_equal(encoding.designs(Table(table.cells)), encoding.designs(table))


@pytest.mark.parametrize("cell", ["{} equiv", "{}°C", "{} mol%", "{}mL", "${}", "{} mL/min", "{} layers"])
def test_amounts_with_a_unit(cell):
    table = Table(pd.DataFrame({"a": [cell.format(amount) for amount in (1, 2.5, 10, 3, 4)], "y": 0}))
    found, notes = inputs(table)
    assert found == {"a": (1, 10)} and "amounts in" in notes
    assert table.with_rows([{"a": "7"}]).record(5) == {"a": cell.format(7), "y": ""}
    with pytest.raises(BedError, match="is not a number in"):
        Encoding.fit(table, ["y"])[0].designs(Table(pd.DataFrame({"a": ["2 h"]})))


@pytest.mark.parametrize(
    "labels", [["1a", "2a", "3g"], ["1,4-dioxane", "2-MeTHF"], ["1 butanol", "2 propanol"], ["K", "Na", "None"]]
)
def test_labels_stay_labels(labels):
    assert inputs(Table(pd.DataFrame({"a": labels * 2, "y": 0})))[0] == {"a": labels}


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("NAME,a,y,strategy\nTYPE,DATA,DATA,METADATA\n0,1.5,2,LHS\n1,2.5,4,GP\n2,3.5,,GP", "row of types"),
        ("a,y\n°C,%\n1.5,2\n2.5,4\n3.5,", "row of units"),
        ("a,y\n1.5,2\na,y\n2.5,4\n3.5,", "header again"),
        ("a,y\n1.5,2\n# second plate\n2.5,4\n3.5,", "comment"),
        ("id,a,y\nr1,1.5,2\nr2,2.5,4\nr3,3.5,\nMean,2.5,3\nTotal,7.5,6", "Line 5 is a summary"),
        ("id,a,y\nr1,1.5,2\nr2,2.5,4\nr3,3.5,\nAverage A:,2.5,", "Line 5 is a summary"),
        ("a,y,cost,priority\n1.5,2,7,-1\n2.5,4,8,-1\n3.5,PENDING,PENDING,1", "'cost' holds results"),
        ("a,y,Comments\n1.5,2,ok\n2.5,4,ok\n3.5,,redo", "remarks"),
        ("a,y,date\n1.5,2,2024-03-01\n2.5,4,2024-03-01\n3.5,,", "remarks"),
        ("a,y,seen\n1.5,2,went cloudy\n2.5,4,\n3.5,,", "remarks"),
    ],
)
def test_what_is_not_data_is_left_out_with_a_note(read, text, note):
    table = read(text)
    found, notes = inputs(table)
    assert found == {"a": (1.5, 3.5)} and note in notes
    np.testing.assert_array_equal(table.outcomes("y"), [2, 4, NAN])


def test_what_may_be_data_stays(read):
    assert len(read("pooling,y\nmax,1\nmax,2\nnone,3\nmean,4")) == 4
    with pytest.raises(BedError, match="'additive': the cell is blank"):
        inputs(read("a,additive,y\n1.5,LiCl,1\n2.5,,2\n3.5,,3"))
    with pytest.raises(BedError, match="spreadsheet's error"):
        inputs(read("a,y\nwater,1\nwater,2\n#REF!,3"))


def test_a_dataframe_keeps_its_labels_and_categories():
    frame = pd.DataFrame({"a": pd.Categorical([7, 1, 7]), "b": pd.array([1, 2, 4], "Int64"), "y": [1, None, 3]})
    assert Table(frame).index is None
    table = Table(frame.set_axis(pd.Index(["p", "q", "r"], name="plate")))
    found, notes = inputs(table)
    assert found == {"a": ["1", "7"], "b": (1, 4)} and "reset_index" in notes
    assert table.with_rows([{"a": "1"}]).index == ["p", "q", "r", None]
    summit = frame.set_axis(pd.MultiIndex.from_tuples([("a", "METADATA"), ("b", "DATA"), ("y", "DATA")]), axis=1)
    assert inputs(Table(summit))[0] == {"b": (1, 4)}


def test_a_workbook_with_a_stale_size_and_merged_cells(workbook):
    rows = [["s", "y"], ["water", 1], [None, 2], ["oil", None], ["oil", 4.5]]
    table = workbook(rows, ('<dimension ref="[^"]*"', '<dimension ref="A1:A2"'), merge="A2:A3")
    assert table.cells.to_dict("list") == {"s": ["water", "water", "oil", "oil"], "y": ["1", "2", "", "4.5"]}


FORMULA, NO_VALUE = [["a", "y"], [1, 1], [2, "=A3*2"]], r"</f><v ?/>|</f><v></v>"


@pytest.mark.parametrize("edits", [[], [(NO_VALUE, "</f><v>0</v>")]], ids=["openpyxl", "xlsxwriter"])
def test_a_formula_that_was_never_computed_is_named(workbook, edits):
    with pytest.raises(BedError, match=r"Row 1 \(line 3\).*formula"):
        workbook(FORMULA, *edits).outcomes("y")
    with pytest.raises(BedError, match=r"'b'.*formula"):
        inputs(workbook([["a", "b", "y"], [1.5, "=A2", 1], [2.5, "=A3", 2]], *edits))


@pytest.mark.parametrize(
    ("edits", "value"),
    [
        ([(NO_VALUE, "</f><v>4</v>")], 4),
        ([(NO_VALUE, "</f><v>0</v>"), (' fullCalcOnLoad="1"', "")], 0),
        ([('<c r="B3"', '<c r="B3" t="str"')], NAN),
    ],
)
def test_a_computed_formula_is_its_value(workbook, edits, value):
    np.testing.assert_array_equal(workbook(FORMULA, *edits).outcomes("y"), [1, value])


@pytest.mark.parametrize(("other", "values"), [(0.315, [0.08, 0.315]), (31.5, [8, 31.5])])
def test_a_cell_shown_as_a_percentage_agrees_with_its_column(tmp_path, other, values):
    book = Workbook()
    for row in (["a", "y"], [5, 0.08], [6, other]):
        book.active.append(row)
    book.active["B2"].number_format = "0.0%"
    book.save(tmp_path / "t.xlsx")
    assert Table.read(tmp_path / "t.xlsx", ["y"]).outcomes("y").tolist() == values


def test_a_far_stray_cell_and_a_damaged_workbook_are_refused(workbook):
    with pytest.raises(BedError, match="limit"):
        workbook([["a", "y"], [1, 1]], ('r="B2"', 'r="XFD1048576"'))
    with pytest.raises(BedError, match="not a readable"):
        workbook([["a", "y"], [1, 1]], ("</sheetData>.*", "<row><c"))


@pytest.mark.parametrize(("cell", "message"), [("", "missing"), ("NA", "missing"), ("-1", "negative"), ("x", "not a")])
def test_every_row_needs_a_cost(read, cell, message):
    with pytest.raises(BedError, match=f"Row 1.*{message}"):
        read(f"cost,y\n2,1\n{cell},1").costs("cost")


def test_two_assays():
    frame = pd.DataFrame({"size": [3.5, 1.5, 2.5, 2.0], "LF": [3, 1, 2, NAN], "HF": [30, 10, 20, 15]})
    with pytest.warns(UserWarning, match="Left out 1 rows"):
        x, cheap, dear = read_assays(frame, "lf", "HF")
    assert (x.tolist(), cheap.tolist(), dear.tolist()) == ([[0], [0.5], [1]], [1, 2, 3], [10, 20, 30])


def test_molecules_become_descriptors():
    pytest.importorskip("rdkit")
    frame = pd.DataFrame({"SMILES": ["CCC", "C", "CC"], "LF": [3, 1, 2], "HF": [3, 1, 2]})
    x, cheap, _ = read_assays(frame, "LF", "HF")
    assert cheap.tolist() == [1, 2, 3] and x[:, 0] == pytest.approx([0, 0.5, 1])  # the weights of alkanes
    with pytest.warns(UserWarning, match=r"Row 1.*does not parse"):
        x, cheap, _ = read_assays(frame.drop(columns="SMILES").assign(smiles_1=["C", "C(", "CC"]), "LF", "HF")
    assert cheap.tolist() == [3, 2] and x[:, 0].tolist() == [0, 1]
    with pytest.raises(BedError, match=r"Row 1.*does not parse"):
        read_assays(frame.assign(SMILES=["C", "C(", "C)"]), "LF", "HF")


def test_spellings_of_a_word_are_one_level_and_formulas_are_not():
    table = Table(
        pd.DataFrame({"a": ["water", "Water", "water", "THF", "thf.", "THF", "Co", "CO", "CoO", "COO"], "y": 0})
    )
    assert inputs(table)[0] == {"a": ["CO", "COO", "Co", "CoO", "THF", "water"]}
    assert Encoding.fit(table, ["y"])[0].designs(table).argmax(1).tolist() == [5, 5, 5, 4, 4, 4, 2, 0, 3, 1]


@pytest.mark.parametrize("cells", [["0.5", "(1.5)", "(2.5)", "(3)", "(4)"], ["0.5", "1.5", "PENDING", "3", "4"]])
def test_an_input_with_odd_cells_is_named_and_not_dropped(cells):
    with pytest.raises(BedError, match=r"column 'a'.*is not a number"):
        inputs(Table(pd.DataFrame({"a": cells, "b": [1, 5, 2, 1, 2], "y": [1, 2, 3, None, None]})))
