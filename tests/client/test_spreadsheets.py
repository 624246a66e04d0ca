"""Outputs that are tables."""

import csv
import datetime
import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pytest
from relay import relay_to
from typer.testing import CliRunner

from harness import BIN, ROOT, run, wait_for
from moe_client.batch import spreadsheet
from moe_client.batch.rows import RowFile
from moe_client.batch.writers import MOST_CELL, WRITERS
from moe_client.cli import app

SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["=good", "007"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["mood", "stars"],
}
RISKY = ["=1+1", " @SUM(A1)", "+cmd|' /C x'!A0", "-2+3", "\t=A1", "\uff1d1"]
PLAIN = ["007", "-5", "+3.5", "1e5", "#N/A", "<r>a</r>", 'a,"b"\nc;=1', "é\x07😀", "_x0041_", "1/2"]


@pytest.fixture
def relay(server):
    with relay_to(server.url) as made:
        yield made


@pytest.fixture
def batch(relay, tmp_path, monkeypatch):
    """Runs in a folder that has in.csv, and gives the status and standard error."""

    def client(*flags, source="in.csv", output="out.csv"):
        flags = "--url", relay.url, "--file", source, "--output", output, "--column=review", *flags
        done = CliRunner().invoke(app, list(map(str, flags)), catch_exceptions=False)
        return done.exit_code, done.stderr

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(
        "id,review,answer\n" + "".join(f"00{n},Row {n},mine\n" for n in range(9))
    )
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    return client


def table(path):
    if str(path).endswith(".xlsx"):
        return [
            ["" if x is None else x for x in row]
            for row in openpyxl.load_workbook(path).active.values
        ]
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if str(path).endswith(".tsv") else ","))


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_first_rows_and_then_the_rest(batch, relay, suffix):
    flags, output = ("Is it good?", "--choices", 'yes, "no, never"'), f"out{suffix}"
    status, said = batch(*flags, "--limit", 3, output=output)
    assert (status, "goes on to all 9 rows" in said, len(tried := table(output))) == (0, True, 4)
    assert batch(*flags, output=output)[0] == 0
    header, *rows = table(output)
    assert header == ["id", "review", "answer", "model_answer", "error"]
    assert [row[:3] + row[4:] for row in rows] == [
        [f"00{n}", f"Row {n}", "mine", ""] for n in range(9)
    ]
    assert {row[3] for row in rows} <= {"yes", "no, never"}
    assert rows[:3] == tried[1:]
    prompts = [f"Is it good?\nAnswer with one of: yes, no, never.\n\nRow {n}" for n in range(9)]
    assert sorted(prompt for prompt, _ in relay.sent) == prompts


def test_a_thousand_reviews_killed_twice(server, tmp_path):
    source, output, schema = tmp_path / "in.csv", tmp_path / "out.xlsx", tmp_path / "schema.json"
    reviews = [[f"{n:04}", f"Review {n}, with a comma"] for n in range(1000)]
    with source.open("w", newline="") as file:
        csv.writer(file).writerows([["id", "review"], *reviews])
    schema.write_text(json.dumps(SCHEMA))
    flags = [
        "--url",
        server.url,
        "--file",
        source,
        "--column=review",
        "--schema",
        schema,
        "--output",
        output,
    ]
    records = tmp_path / "out.xlsx.resume" / "records.jsonl"
    eager = "from moe_client.batch import spreadsheet as s; s._LEAST_SECONDS, s._REST = 0.1, 1\n"
    eager += "import moe_client.__main__"
    for lines in (100, 300):
        with subprocess.Popen(
            [BIN / "python", "-c", eager, *flags], stderr=subprocess.DEVNULL
        ) as process:
            try:
                wait_for(
                    lambda n=lines: output.exists() and records.read_bytes().count(b"\n") > n, 200
                )
            finally:
                process.kill()
        assert [row[:2] for row in table(output)[1:]] == reviews
        assert table(output)[-1][2:] == ["", "", "not answered yet"]
    run("moe-client", *flags)
    header, *rows = table(output)
    assert header == ["id", "review", "mood", "stars", "error"]
    assert [row[:2] for row in rows] == reviews
    assert all(x[2] in ("=good", "007") and x[3] in range(1, 6) and not x[4] for x in rows)
    assert records.read_bytes().count(b"\n") == 1000


def test_a_workbook_s_text_stays_text(tmp_path):
    WRITERS[".xlsx"](path := tmp_path / "a.xlsx", [["=review"], *([x] for x in (*RISKY, *PLAIN))])
    assert {cell.data_type for (cell,) in openpyxl.load_workbook(path).active} == {"s"}
    found = [row.value["=review"] for row in RowFile(path, "a", headings=["=review"])]
    assert found == [text.strip() for text in (*RISKY, *PLAIN)]
    WRITERS[".xlsx"](path, [["a"], [10**17, 0.5, True, [1], float("nan"), "😀" * MOST_CELL]])
    *values, long = table(path)[1]
    assert values == ["100000000000000000", 0.5, True, "[1]", "NaN"]
    assert len(long.encode("utf-16-le")) <= 2 * MOST_CELL
    assert long.endswith("😀 [cut at Excel's limit]")


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_no_formula_is_left_in_a_text_file(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"a{suffix}", [RISKY, PLAIN, ["a;=1"]])
    assert table(path) == [[f"'{text}" for text in RISKY], PLAIN, ["a;=1"]]
    assert path.read_bytes().endswith(b'"a;=1"\r\n')


def test_a_workbook_s_numbers_and_dates_come_through(batch):
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 2, 1)
    for row in (["zip", "day", "review"], [7, day, "Fine"]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save("in.xlsx")
    for output, cells in {"out.xlsx": [7, day], "out.csv": ["007", "2026-02-01"]}.items():
        assert batch("--choices=a,b", source="in.xlsx", output=output)[0] == 0
        assert table(output)[1][:2] == cells
    assert openpyxl.load_workbook("out.xlsx").active["A2"].number_format == "000"


def test_rows_that_fail_keep_their_place_and_cells(batch, tmp_path):
    (tmp_path / "in.csv").write_text("id,review,\n1,Fine,\n2,,\n3,Fine,note\n4,Fine,,beyond\n")
    assert batch("--schema=schema.json", "--max-tokens=3")[0] == 1
    header, *rows = table("out.csv")
    assert header == ["id", "review", "column 3", "column 4", "mood", "stars", "error"]
    assert [row[:4] for row in rows[1:]] == [
        ["2", "", "", ""],
        ["3", "Fine", "note", ""],
        ["4", "Fine", "", "beyond"],
    ]
    assert rows[0][-1].startswith("cut off after 3 tokens: {")
    assert [rows[1][-1], rows[3][-1]] == [
        "line 3: the prompt is empty",
        "line 5: 4 cells under 3 headings",
    ]


def test_only_a_table_as_we_wrote_it_is_replaced(batch, relay, tmp_path):
    output = tmp_path / "out.csv"
    output.write_text("precious")
    assert "is in the way" in batch("--choices=a,b")[1]
    assert (output.read_text(), (tmp_path / "out.csv.resume").exists()) == ("precious", False)
    output.unlink()
    batch("--choices=a,b", "--limit=2")
    output.write_bytes(edited := output.read_bytes() + b"my note")
    assert "was edited" in batch("--choices=a,b")[1]
    assert output.read_bytes() == edited
    output.rename("kept.csv")
    assert "remove out.csv and out.csv.resume to start again" in batch("--choices=a,c")[1]
    assert (batch("--choices=a,b")[0], len(table(output)), len(relay.sent)) == (0, 10, 9)


@pytest.mark.parametrize("renames", [0, 1])
def test_a_kill_between_the_renames_leaves_a_table_that_is_known(batch, monkeypatch, renames):
    batch("--choices=a,b", "--limit=2")
    allowed = [spreadsheet._replace] * renames
    with monkeypatch.context() as patch:
        patch.setattr(spreadsheet, "_replace", lambda *paths: allowed.pop()(*paths))
        with pytest.raises(IndexError):
            batch("--choices=a,b")
    assert len(table("out.csv")) == 3
    assert (batch("--choices=a,b")[0], len(table("out.csv"))) == (0, 10)


def test_records_under_a_table_s_name_become_that_table(batch, relay):
    batch("--max-tokens=3", "--limit=4", output="out.jsonl")
    shutil.copy("out.jsonl", "out.csv")
    assert "belongs to another input" in batch("--max-tokens=4")[1]
    assert Path("out.csv").read_bytes() == Path("out.jsonl").read_bytes()
    assert (batch("--max-tokens=3")[0], len(table("out.csv")), len(relay.sent)) == (0, 10, 9)


def test_a_table_of_version_1_resumes(batch, relay, tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "formats" / "spreadsheet1.zip") as archive:
        archive.extractall(tmp_path)
    relay.parameters = {"checkpoint": "sample/model"}
    before = table("out.xlsx")
    assert batch("--choices=a,b", output="out.xlsx")[0] == 0
    assert (table("out.xlsx")[:5], len(table("out.xlsx")), len(relay.sent)) == (before, 10, 5)


@pytest.mark.parametrize(
    ("flags", "schema", "cause"),
    [
        (["--choices=a"], {}, "two or more"),
        (["--choices=a,b", "--schema=s"], SCHEMA, "not both"),
        (["--schema=s"], {"mood": "good"}, "not a JSON schema"),
        (["--schema=s"], {"type": "array", "uniqueItems": True}, "--schema: .*uniqueItems"),
        (["--output=out.xls"], {}, r"\.xls is not written"),
        (["--output=no/out.csv"], {}, "cannot write"),
    ],
)
def test_mistakes_are_refused_before_any_row(batch, relay, tmp_path, flags, schema, cause):
    (tmp_path / "s").write_text(json.dumps(schema))
    status, said = batch(*flags)
    assert (status, relay.sent, list(tmp_path.glob("out*"))) == (1, [], [])
    assert re.search(cause, said)
