"""Files as people, Windows and spreadsheets save them."""

import json
import tracemalloc

import pytest

from moe_client.batch.job import Job
from moe_client.batch.recipe import DEFAULTS, SAMPLING, Recipe
from moe_client.batch.rows import RowFile
from moe_client.errors import ClientError
from moe_infinity import SamplingParams

REVIEWS = ["Arrived late.\nStill works; no, really.", 'Très "bon" café']
TABLE = 'id;review\n7;"Arrived late.\nStill works; no, really."\n\n8;"Très ""bon"" café"\n'
OBJECTS = [{"id": at, "prompt": text} for at, text in zip("78", REVIEWS, strict=True)]


def job_for(path, **recipe):
    recipe = Recipe({}, raw=True, **recipe)
    return Job(RowFile(path, "it", headings=recipe.headings), "it", recipe)


def requests(path, **recipe):
    job = job_for(path, **recipe)
    job.survey(None)
    return [item.task.request()[:2] for item in job.items()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", TABLE),
        (
            "a.CSV",
            "sep=;\nAll reviews;\n;\n" + TABLE.replace("id;review", '"ID"; Review ;') + ";;\n",
        ),
        ("a.csv", TABLE.replace(';"', ',"').replace("id;", "id,")),
        ("a.tsv", TABLE.replace(';"', '\t"').replace("id;", "id\t")),
        ("a.jsonl", "\n\n".join(json.dumps(x, ensure_ascii=False) for x in OBJECTS)),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.json", json.dumps(REVIEWS)),
        ("a.jsonl", "\n".join(json.dumps(x, indent=2) for x in OBJECTS)),
        ("a", json.dumps(OBJECTS)),
    ],
    ids=lambda value: value[:7],
)
def test_every_form_gives_the_same_prompts(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert requests(tmp_path / name) == [([review], DEFAULTS) for review in REVIEWS]


def test_text_and_single_columns_keep_their_commas(tmp_path):
    (tmp_path / "a.txt").write_text('{"a"}, b\n\n  \nc;d\u2028é ', "utf-8-sig", newline="\r\n")
    assert [x for (x,), _ in requests(tmp_path / "a.txt")] == ['{"a"}, b', "c;d\u2028é"]
    (tmp_path / "a.csv").write_text('prompt\na, b\n"c,\nd"\n')
    assert [x for (x,), _ in requests(tmp_path / "a.csv")] == ["a, b", "c,\nd"]
    (tmp_path / "a.tsv").write_text('id\tprompt\n1\t"a\tb"\n')
    assert [x for (x,), _ in requests(tmp_path / "a.tsv")] == ["a\tb"]


def test_columns_fill_a_template_or_are_parameters(tmp_path):
    (tmp_path / "a.csv").write_text('City;n;Top P;stop\n{n};3;0,5;"[""a""]"\n')
    recipe = {"template": '{city}: {n} as {"a": 1}', "settings": ("top_p", "stop")}
    assert requests(tmp_path / "a.csv", instruction="Say", **recipe) == [
        (['Say\n\n{n}: 3 as {"a": 1}'], DEFAULTS | {"top_p": "0.5", "stop": ["a"]})
    ]
    (tmp_path / "a.csv").write_text("prompt;max_tokens\na;1.000\n")
    with pytest.raises(ClientError, match=r"line 2: max_tokens 1\.000 would be read as a fraction"):
        requests(tmp_path / "a.csv", settings=("max_tokens",))
    assert set(SamplingParams.model_fields) <= set(SAMPLING)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "café".encode("cp1252"), "--encoding cp1252"),
        ("a.txt", b"\n", "no prompts"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv", b"Name a tree.\nName a dog.", "no heading.*--format text"),
        ("a.csv", b"id,q,a\n1,2,3", "line 2: no `prompt` among id, q, a.*--column"),
        ("a.csv", b"prompt,prompt\n1,2", "two columns"),
        ("a.csv", b'id,prompt\n1,a\n2,"b\n3,c', "line 3: its quotes"),
        ("a.csv", b"id,prompt\n1,a\nid,prompt\n2,b", "line 3: it repeats the header"),
        ("a.csv", b"term\nsun\nprompt\nmoon", "line 2: this looks like a row"),
        ("a.csv", b"```csv\nprompt,id\na,1\n```", "Markdown fence"),
        ("a.txt", b"long enough\na\0b", "line 2: it holds a NUL"),
        ("a.tsv", b'id\tprompt\tsize\n1\t"a\t7"', "line 2: its quotes hold"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' has two values"),
        ("a.json", b'["a",\n"b"', "line 2: the array is cut off"),
        ("a.json", b'["a",\n\n{"prompt"}]', "line 3: not JSON"),
    ],
)
def test_doubt_is_named(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ClientError, match=cause):
        requests(tmp_path / name)


@pytest.mark.parametrize(("name", "row"), [("a.json", '"{}",\n'), ("a.csv", "{}\n")])
def test_memory_does_not_grow_with_the_rows(tmp_path, name, row):
    def peak(count):
        body = "".join(row.format(f"{at} " + "word " * 40) for at in range(count))
        (tmp_path / name).write_text(f"[{body}]" if "json" in name else f"prompt\n{body}")
        tracemalloc.start()
        assert job_for(tmp_path / name).survey(None).rows == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(10_000) < 1.2 * peak(1000)
