"""The C core for other CPUs and under sanitizers."""

import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from harness import ROOT, assert_close, run
from matrices import place, random_matrix
from moe_infinity.kernels.matrix import Encoding
from moe_infinity.kernels.reference import Kernels

CSRC = ROOT / "moe_infinity" / "kernels" / "csrc"


def compile_core(folder, compiler, flags, *linking):
    def compile_one(source):
        command = [
            compiler,
            "-std=gnu11",
            "-fPIC",
            *flags,
            "-c",
            source,
            "-o",
            folder / f"{source.stem}.o",
        ]
        subprocess.run(command, check=True)
        return command[-1]

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, sorted(CSRC.glob("*.c"))))
    subprocess.run(
        [compiler, *flags, f"-I{CSRC}", *objects, *linking, "-lm", "-o", folder / "core"],
        check=True,
    )
    return folder / "core"


@pytest.mark.parametrize(
    ("name", "compiler", "flags", "emulator"),
    [
        ("neon", "aarch64-linux-gnu-gcc", ["-O1", "-static"], ["qemu-aarch64"]),
        (
            "avx512",
            "gcc",
            ["-O0", "-DEMULATE_AVX512", "-Wno-psabi", f"-I{ROOT}/tests/kernels", f"-I{CSRC}"],
            [],
        ),
    ],
    ids=["neon", "avx512"],
)
def test_other_instruction_sets(tmp_path, name, compiler, flags, emulator):
    program = compile_core(
        tmp_path, compiler, flags, ROOT / "tests" / "kernels" / "replay_linear.c"
    )
    torch.manual_seed(0)
    cases = [
        (weights, torch.randn(tokens, weights.inputs) / 50)
        for encoding in list(Encoding)[:-1]
        for rows, cols, tokens, flip in [
            (37, 128, 1, 0),
            (8, 192, 2, 0),
            (8, 128, 7, 0),
            (6, 1101, 15, 0),
            (9, 150, 3, 1),
        ]
        for weights in [place(random_matrix(encoding, rows, cols, bool(flip)))]
    ]
    data = b"".join(
        struct.pack("2q", len(x), len(w.buffer))
        + w.placed[0].describe(0)
        + w.buffer.numpy().tobytes()
        + x.numpy().tobytes()
        for w, x in cases
    )
    done = subprocess.run(
        [*emulator, program], input=data, capture_output=True, check=True, timeout=120
    )
    assert done.stderr.decode() == name
    results = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)
    for (weights, x), found in zip(
        cases, results.split([4 * len(x) * w.outputs for w, x in cases]), strict=True
    ):
        y = Kernels().linear(x, weights).flatten()
        expected = y, F.silu(y) * y, (y - y.max()).exp(), F.rms_norm(y, y.shape, y, 1e-6)
        for ours, reference in zip(found.view(4, -1), expected, strict=True):
            assert_close(ours, reference, 1e-4)


def test_the_core_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O0", "-fopenmp", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    library = compile_core(tmp_path, "gcc", flags, "-shared")
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    script = (
        "import sys, pytest; from moe_infinity.kernels import native; "
        "core = native.Core(sys.argv[1]); native.core = lambda: core; "
        "sys.exit(pytest.main(sys.argv[2:]))"
    )
    tests = (
        "tests/kernels/test_kernels.py",
        "tests/storage/test_fuzz.py",
        "tests/engine/test_engine.py::test_eos_min_tokens_and_stop_tokens",
    )
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    done = run(
        "python",
        "-c",
        script,
        library,
        "-q",
        "-s",
        "-p",
        "no:cacheprovider",
        *tests,
        env=environment,
        cwd=ROOT,
    )
    assert " passed" in done.stdout
