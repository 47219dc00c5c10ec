"""Tables as a data frame, a chat or an accountant's spreadsheet gives them."""

import pytest

from bed_envs import BedError
from bed_envs.data.items import read_items
from bed_envs.data.tables import Table

BANK = "item_id,a,b\n101,1.1,-1.2\n102,1.5,0.1\n"


@pytest.mark.parametrize("text", [BANK.replace("101", "101.0").replace("102", "102.0"), f"```csv\n{BANK}```\n"])
def test_ids_with_a_point_and_a_code_fence_change_nothing(text, tmp_path):
    (tmp_path / "bank.csv").write_text(text)
    bank, names, _ = read_items(tmp_path / "bank.csv", None, None)
    assert bank[:, :2].ravel() == pytest.approx([1.1, -1.2, 1.5, 0.1])
    assert list(map(float, names["item_id"])) == [101, 102]


def test_a_first_row_of_negatives_in_brackets_is_not_dropped_as_units(tmp_path):
    (tmp_path / "log.csv").write_text("dose,result\n(20.25),(1.5)\n3.5,0.75\n4,2\n")
    with pytest.raises(BedError, match=r"Row 0.*\(1\.5\)"):
        Table.read(tmp_path / "log.csv", ["result"]).results("result")
