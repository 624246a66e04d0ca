"""What the kernels compile to. The interpreter accepts much that the compiler does not."""

import json
import os
import sys
from pathlib import Path

import pytest

from harness import run
from moe_infinity.kernels.encodings import TRAITS

_SHARED_MEMORY = 99 << 10  # of a block, on consumer cards


@pytest.mark.ci_only
@pytest.mark.parametrize("architecture", [86, 89, 90])
def test_prefill_is_on_tensor_cores_and_nothing_spills(tmp_path, architecture):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = run(
        "python",
        Path(__file__).with_name("compile_kernels.py"),
        architecture,
        env=environment,
        timeout=400,
    )
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    def those(condition):
        return [each["what"] for each in kernels if condition(each)]

    assert not those(lambda x: x["spilled"] or x["long divisions"] or x["shared"] > _SHARED_MEMORY)
    narrow = those(
        lambda x: x["what"].startswith(("multiply,", "attend")) and "narrow" in x["what"]
    )
    assert those(lambda x: x["mma"]) == narrow
    assert {f"multiply, {x.name}" for x in TRAITS} <= {" ".join(x.split()[:2]) for x in narrow}
