"""A table's data stays data: no row is merged or dropped, and no column is confused or lost."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from relay import relay_to

from moe_client.apis.base import ApiError
from moe_client.batch.job import Job
from moe_client.batch.recipe import SETTINGS, Recipe
from moe_client.batch.rows import RowFile
from moe_client.batch.tasks import RESULTS
from moe_client.errors import ClientError

USUAL = {"max_tokens": 6, "temperature": 0, "output_format": "json"}


@pytest.fixture
def ask(server, tmp_path):
    """Standard error, what was sent, and the records."""

    def run(name, text, *flags):
        (tmp_path / name).write_text(text)
        (tmp_path / f"{name}.out").unlink(missing_ok=True)
        with relay_to(server.url) as relay:
            _, said, found = relay.client(tmp_path / name, *flags)
        return (
            said,
            {k: {x: y for x, y in v.items() if y is not None} for k, v in relay.sent},
            found,
        )

    return run


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_quotes_that_are_text_merge_no_rows(ask, name, delimiter):
    prompts = ['"Rather nice', "dull", "so so", 'a frame of 19"']
    text = "".join(f"{at or 'id'}{delimiter}{x}\n" for at, x in enumerate(["prompt", *prompts]))
    said, sent, _ = ask(name, text)
    assert (sent, "line 2: its quotes" in said, "--no-quotes" in said) == ({}, True, True)
    assert set(ask(name, text, "--no-quotes")[1]) == set(prompts)
    assert len(ask(name, text, "--quotes")[1]) == 1


def test_a_row_may_equal_its_heading(ask):
    assert set(ask("a.csv", "term\nsky\nterm\nsea\n", "--column", "term")[1]) == {
        "sky",
        "term",
        "sea",
    }


def test_the_only_column_beside_the_id_is_named_as_the_prompt(ask):
    said, sent, _ = ask("a.csv", "id,system\n1,metric\n")
    assert (set(sent), "so system is the prompt" in said) == ({"metric"}, True)


def test_columns_that_differ_in_case_are_two(ask):
    text = "ID,id,Memo,memo\nB2,1,upper,lower\n"
    _, sent, (record,) = ask("a.csv", text, "--column", "Memo")
    assert (set(sent), record["id"], record["ID"], record["memo"]) == (
        {"upper"},
        "1",
        "B2",
        "lower",
    )
    assert "may be Memo or memo" in ask("a.csv", text, "--column", "MEMO")[0]


def test_a_column_is_a_setting_only_when_it_is_named(ask):
    data = {"temperature": "19", "seed": "4", "system": "metric", "prompt": "sent in June"}
    text = f"town,{','.join(data)}\nBodø,{','.join(data.values())}\n"
    said, sent, (record,) = ask("a.csv", text, "--column", "town")
    assert (sent, data.items() <= record.items()) == ({"Bodø": USUAL}, True)
    assert "--settings names them: seed,system,temperature" in said
    _, sent, (record,) = ask("a.csv", text, "--column", "town", "--settings", "seed, system")
    assert (sent, data.items() <= record.items()) == ({"metric|Bodø": USUAL | {"seed": "4"}}, True)
    assert "no `top_p` among" in ask("a.csv", text, "--settings", "top_p")[0]


def test_json_rows_keep_their_keys(ask):
    data = {"seed": 4, "Temperature": 19, "prompt": "sent in June"}
    _, sent, (record,) = ask("a.jsonl", json.dumps({"town": "Bodø"} | data), "--column", "town")
    assert (sent, data.items() <= record.items()) == ({"Bodø": USUAL | {"seed": 4}}, True)


def test_logprobs_are_the_gateway_s(ask, server):
    asked = {"prompt": "né 東", "logprobs": 20, "temperature": 1.5, "seed": 1, "max_tokens": 6}
    (record,) = ask("a.jsonl", json.dumps(asked | {"prompt_logprobs": 20}), "--raw")[2]
    _, answer = server.post("/v1/completions", asked | {"model": "tiny", "echo": True})
    expected = answer["choices"][0]["logprobs"]
    assert min(map(len, record["logprobs"])) < 20  # some are spelled alike
    steps = record["prompt_logprobs"] + record["logprobs"]
    assert steps == [pytest.approx(step, abs=1e-4) for step in expected["top_logprobs"][1:]]
    own = record["prompt_token_logprobs"] + record["token_logprobs"]
    assert own == pytest.approx(expected["token_logprobs"][1:], abs=1e-4)


def test_options_are_honoured_or_refused(ask):
    rows = [
        {"custom_id": x, "url": "/v1/completions", "body": {"prompt": x, **own}}
        for x, own in (("open", {}), ("own", {"max_tokens": 2}))
    ]
    _, sent, _ = ask("a.json", json.dumps(rows), "--seed", 3)
    assert {k: (v["max_tokens"], v["seed"]) for k, v in sent.items()} == {
        "open": (6, 3),
        "own": (2, 3),
    }
    assert "only its bodies" in ask("a.json", json.dumps(rows), "--raw")[0]
    assert "no place for a system" in ask("a.txt", "one", "--raw", "--system", "Be brief")[0]


NAMES = sorted({*SETTINGS, *RESULTS} - {"id"})
HEADINGS = ["prompt", "messages", "Note", "NOTE", "input_text", "Top P", "column 2", "x\ny", *NAMES]
CELLS = st.lists(st.sampled_from([*'a1",;\t\n', "note", "seed"]), min_size=1, max_size=5)


@st.composite
def tables(draw):
    others = draw(st.lists(st.sampled_from(HEADINGS), max_size=5, unique=True))
    names = draw(st.permutations(["note", *others]))
    cells = CELLS.map("".join).map(str.strip).filter(bool)
    rows = st.lists(cells, min_size=len(names), max_size=len(names))
    return names, draw(st.lists(rows, min_size=1, max_size=4))


def assert_read_whole(path, names, rows, quotes):
    job = Job(
        RowFile(path, "it", headings=["note"], quotes=quotes),
        "it",
        Recipe({}, raw=True, column="note"),
    )
    for item, cells in zip(job.items(), rows, strict=True):
        data = dict(zip(names, cells, strict=True))
        assert item.task.request()[:2] == (
            [data.pop("note")],
            {"max_tokens": None, "temperature": 0},
        )
        carried = list(item.task.failure("", ApiError(400, "")).items())[3:]
        assert [value for _, value in carried] == list(data.values())
        for (name, _), heading in zip(carried, data, strict=True):
            assert name == heading or (heading in RESULTS and name.endswith(f"input_{heading}"))


@settings(max_examples=200)
@given(tables(), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_quoted_table_is_read_whole(tmp_path, table, delimiter, quoting):
    (names, rows), path = table, tmp_path / "a.csv"
    rows = [row for row in rows if len(names) == 1 or row != names]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([names, *rows])
    assert_read_whole(path, names, rows, quotes=True)


@settings(max_examples=200)
@given(st.integers(1, 3), st.lists(st.sampled_from(['"a', 'b"', "c", 'd"e', '"f" g']), max_size=12))
def test_any_unquoted_tsv_is_read_whole_or_refused_with_its_line(tmp_path, width, cells):
    names, path = ["note", "seed", "text"][:width], tmp_path / "a.tsv"
    rows = [cells[at : at + width] for at in range(0, len(cells) - width + 1, width)]
    path.write_text("\n".join(map("\t".join, [names, *rows])))
    assert_read_whole(path, names, rows, quotes=False)
    try:
        assert_read_whole(path, names, rows, quotes=None)
    except ClientError:
        with pytest.raises(ClientError, match=r"line \d+: its quotes.*--no-quotes"):
            list(RowFile(path, "it", headings=["note"]))
