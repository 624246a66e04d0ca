"""`moe-convert --dry-run`, on tiny models and on the headers of a very large one."""

import re

import pytest
from gguf import GGMLQuantizationType as Type
from typer.testing import CliRunner

from harness import run
from huge import write_huge
from moe_converter import cli
from moe_converter.dry_run import Candidate, Option, recommended
from moe_infinity import MoE, MoEError
from moe_infinity.config import Config
from moe_infinity.memory.host import resident_bytes
from tiny import save_tiny

GIB = 1 << 30


def report(*words):
    result = CliRunner().invoke(cli.app, [*map(str, words), "--dry-run"])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_names_what_is_not_native_and_gives_the_first_token(tmp_path):
    text = report(save_tiny(tmp_path, "jamba"))
    assert re.search(r"not native +JambaMambaMixer \(stock, token by token\)", text)
    assert re.search(r"context +512 tokens fit, of the model's 512", text)
    slow, fast = map(float, re.search(r"prefill +([\d.e+]+) to ([\d.e+]+) tokens/s", text).groups())
    assert float(re.search(r"first token +([\d.e-]+) to", text)[1]) == pytest.approx(
        512 / fast, 0.02
    )
    assert slow < fast


def test_it_compares_quantisations_and_recommends_one(tmp_path):
    for kind in (Type.Q2_K, Type.Q4_K, Type.Q8_0):
        write_huge(tmp_path / f"m-{kind.name}.gguf", 4, kind)
    (tmp_path / "m-cut.gguf").write_bytes(b"GGUF")
    text = report(tmp_path, "--memory-limit", resident_bytes() + 4 * GIB)
    rows = re.findall(r"m-(Q\w+)\.gguf +(\d+) MiB +([\d.]+) +([\d.]+) to", text)
    names, sizes, bits, speeds = zip(*rows, strict=True)
    assert (names, bits) == (("Q2_K", "Q4_K", "Q8_0"), ("2.6", "4.5", "8.5"))
    assert sorted(sizes, key=int) == sorted(sizes, key=lambda x: -float(speeds[sizes.index(x)]))
    assert re.search(r"m-cut.gguf +would not run", text)
    assert f"Recommended: {tmp_path}/m-Q4_K.gguf" in text
    assert re.search("not native +nothing", text)


@pytest.mark.parametrize(
    ("bits", "resident", "best"),
    [([2.6, 4.5, 6.6, 8.5, 16], 16, 8.5), ([2.6, 4.5, 8.5], 2.6, 4.5), ([1.6, 2.6], 0, 2.6)],
)
def test_the_recommendation(bits, resident, best):
    assert recommended([Option("", each, each <= resident) for each in bits]).bits == best


def test_a_model_of_400_gb_is_refused_with_a_limit_that_would_do(tmp_path):
    path = write_huge(tmp_path / "m.gguf")
    assert path.stat().st_size > 400e9
    with pytest.raises(MoEError, match="would do") as refusal:
        MoE(path, {"memory_limit": resident_bytes()})
    enough = int(re.search(r"(\d+) MiB would do", str(refusal.value))[1]) << 20
    plan = Candidate.of(str(path), Config.parse(memory_limit=enough + GIB)).plan
    assert sum(layer.experts for layer in plan.inventory.expert_layers) == 19200


def test_the_context_that_it_promises_can_be_asked_for(tmp_path):
    folder = save_tiny(tmp_path, "glm_moe_dsa", max_position_embeddings=1 << 24)
    limit = "--memory-limit", "900MiB"
    text = run("moe-convert", folder, "--dry-run", *limit).stdout
    context = int(re.search(r"([\d,]+) tokens fit", text)[1].replace(",", ""))
    assert context > 100_000
    for share, fits in ((0.85, True), (1.3, False)):
        config = {"memory_limit": limit[1], "max_model_len": int(share * context)}
        code = f"import moe_infinity; moe_infinity.MoE({str(folder)!r}, {config})"
        assert ("is too small" not in run("python", "-c", code, check=fits).stderr) == fits
