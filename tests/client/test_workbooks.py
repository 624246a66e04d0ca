"""Rows from Excel's workbooks."""

import datetime
import zipfile

import openpyxl
import pytest

from moe_client import ClientError
from moe_client.batch import workbooks
from moe_client.batch.rows import RowFile

ROWS = [["id", "review"], [1, "Good"], [2, "Bad"]]


def saved(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def read(path, **options):
    return [row.value for row in RowFile(path, path.name, headings=["review"], **options)]


def patched(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(old, new))
    return path


@pytest.mark.parametrize(
    "sheets",
    [
        {"a": ROWS},
        {
            "a": [
                ["Reviews of 2026"],
                [],
                [None, *ROWS[0]],
                [None, *ROWS[1]],
                [],
                [None, 2, " Bad "],
            ]
        },
        {"notes": [["Read me"]], "a": ROWS, "empty": [], "hidden": ROWS[:2]},
    ],
)
def test_titles_gaps_and_other_sheets_change_nothing(tmp_path, sheets):
    expected = [{"id": "1", "review": "Good"}, {"id": "2", "review": "Bad"}]
    assert read(saved(tmp_path / "no suffix", **sheets)) == expected


def test_a_sheet_that_understates_its_size_is_read_whole(tmp_path):
    assert len(read(patched(saved(tmp_path / "a.xlsx", a=ROWS), b'ref="A1:B3"', b'ref="A1"'))) == 2


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7, "000", "007"),
        (0.1 + 0.2, "General", "0.3"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 2, 1), "dd/mm/yyyy", "2026-02-01"),
        (datetime.datetime(2026, 2, 1, 9, 30), "m/d/yy h:mm", "2026-02-01 09:30:00"),
        ("a_x000D_\nb", "@", "a\nb"),
    ],
)
def test_a_cell_s_text(tmp_path, value, number_format, text):
    book = openpyxl.load_workbook(path := saved(tmp_path / "a.xlsx", a=[["review"], [value]]))
    book.active["A2"].number_format = number_format
    book.save(path)
    assert read(path) == [{"review": text}]


def test_a_formula_gives_its_result_and_is_refused_without_one(tmp_path):
    path = saved(tmp_path / "a.xlsx", a=[*ROWS, ["=A3+1", "So so"]])
    with pytest.raises(ClientError, match="line 4: A4 has a formula with no result"):
        read(path)
    assert read(patched(path, b"<v />", b"<v>3</v>"))[2]["id"] == "3"


def test_what_is_in_doubt_is_refused_by_name(tmp_path, monkeypatch):
    path = saved(
        tmp_path / "a.xlsx", May=ROWS, June=ROWS[:2], Other=[["a", "b"]], Twice=[["review"] * 2]
    )
    assert len(read(path, sheet="june")) == 1
    for sheet, cause in {
        None: "in 'May', 'June', 'Twice'; choose one with --sheet",
        "July": "no sheet 'July', only 'May'",
        "Other": "no heading review in 'a, b'",
        "Twice": "two columns are named 'review'",
    }.items():
        with pytest.raises(ClientError, match=cause):
            read(path, sheet=sheet)
    monkeypatch.setattr(workbooks, "MOST_UNPACKED_BYTES", 1000)
    with pytest.raises(ClientError, match="unpacks to more than 1000"):
        read(path)
    for data, cause in {
        path.read_bytes()[:999]: "cannot be read",
        b"\xd0\xcf\x11\xe0": r"\.xls ",
        b"a,b": "not an",
    }.items():
        path.write_bytes(data)
        with pytest.raises(ClientError, match=cause):
            read(path)
