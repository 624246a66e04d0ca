"""`make gpu`, on a copy of the checkout, where no network can be reached."""

import json
import os
import subprocess
import sys

import pytest

from harness import copy_of_checkout


@pytest.mark.ci_only
def test_it_needs_no_network(tmp_path):
    source, few = copy_of_checkout(tmp_path / "source"), "tests/gpu/test_steps.py -k borrows"
    command = "make", "gpu", f"PYTHON={sys.executable}", f"GPU_TESTS={few} -n 0"
    done = subprocess.run(
        ["unshare", "--map-root-user", "--net", *command],
        cwd=source,
        env=os.environ
        | {
            "CFLAGS": "-O0",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HOME": str(tmp_path),
            "PYTHONPATH": os.pathsep.join(x for x in sys.path if "triton-language" in x),
        },
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.index("1 passed") < done.stdout.index("This is a rehearsal")
    report = json.loads((source / "results" / "rehearsal" / "gpu.json").read_text())
    for model, peer in (("Qwen3-30B", "CPU"), ("Granite", "Accelerate")):
        ours, theirs = report[model]["GPU"], report[model][peer]
        assert ours["tokens/s"].keys() == theirs["tokens/s"].keys()
        assert ours["stats"]["device"]["hits"] > 0
