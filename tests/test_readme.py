"""The README's examples, as they stand, and the dry run that it starts with."""

import os
import re
import shlex

import openpyxl

from harness import GRANITE, ROOT, run
from moe_infinity.config import Config
from serving import serve

README = (ROOT / "README.md").read_text()


def command(name):
    return shlex.split(re.search(rf"^{name} .*", README, re.MULTILINE)[0], comments=True)


def test_the_examples_run(tmp_path):
    in_process, *against_a_server = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    assert "Paris" in run("python", "-c", in_process).stdout
    flags = command("moe-serve")[1:]
    with serve(GRANITE, *flags, openai=True) as served:
        for example in against_a_server:
            here = example.replace("localhost:8001", served.url).replace(
                "9000", str(served.openai_port)
            )
            assert "Paris" in run("python", "-c", here).stdout
        (tmp_path / "reviews.csv").write_text("review\nI love it!\nIt broke. Awful.\n")
        run(*command("moe-client"), "--url", served.url, cwd=tmp_path)
        table = openpyxl.load_workbook(tmp_path / "answers.xlsx").active
        assert [row[1] for row in table.values] == ["answer", "positive", "negative"]


def test_the_dry_run_downloads_no_weights(tmp_path):
    report = run(
        *command("moe-convert"), env=os.environ | {"HF_HOME": str(tmp_path)}, cwd=tmp_path
    ).stdout
    assert "2304 MiB of experts" in report
    assert "2546 MiB to download" in report
    slowest, fastest = map(float, re.search(r"([\d.]+) to ([\d.]+) tokens/s", report).groups())
    assert 0 < slowest < fastest <= 2 * slowest
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 20e6


def test_every_config_key_and_page_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in Config.model_fields if f"`{key}`" not in page] == []
    for source in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([^)#]+)", source.read_text()):
            assert (source.parent / target).exists(), (source, target)
