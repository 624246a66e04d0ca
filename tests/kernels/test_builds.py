"""The C core for other CPUs and under sanitizers."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from harness import CSRC, ROOT, assert_close
from matrices import place, random_matrix
from moe_infinity.kernels.abi import ffi, pointer
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.kernels.reference import Kernels


def compile_core(folder, compiler, flags, *linking):
    def compile_one(source):
        command = [
            compiler,
            "-std=gnu11",
            "-fPIC",
            f"-I{CSRC}",
            *flags,
            "-c",
            source,
            "-o",
            folder / f"{source.stem}.o",
        ]
        subprocess.run(command, check=True)
        return command[-1]

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, sorted(CSRC.rglob("*.c"))))
    subprocess.run(
        [compiler, *flags, f"-I{CSRC}", *objects, *linking, "-lm", "-o", folder / "core"],
        check=True,
    )
    return folder / "core"


X86 = ["avx2", "avx2+vnni", "avx512", "avx512+vnni", "avx512+bf16", "avx512+amx"]
SHAPES = [
    (37, 128, 1, False),
    (8, 192, 2, False),
    (66, 320, 17, False),
    (6, 101, 15, False),
    (9, 150, 3, True),
]


def unrounded(tokens, inputs):
    """Activations that every narrow type holds exactly."""
    x = torch.randint(-127, 128, (tokens, inputs)).float()
    x[:, ::16] = 127
    return x / 4096


def recorded(weights, x, narrow):
    """One case for replay_linear.c. A grid or an implied scale goes after the weights."""
    (placed,), buffer = weights.placed, weights.buffer.numpy().tobytes()
    matrix = ffi.new("matrix *", placed.describe(0))
    if (constant := placed._constant) is not None:
        matrix.scales, buffer = pointer(len(buffer)), buffer + constant.numpy().tobytes()
    head = struct.pack("3q", len(x), len(buffer), narrow)
    return head + bytes(ffi.buffer(matrix)) + buffer + x.numpy().tobytes()


@pytest.mark.parametrize(
    ("names", "compiler", "flags", "emulator"),
    [
        (
            ["neon", "neon+dotprod", "neon+i8mm"],
            "aarch64-linux-gnu-gcc",
            ["-O0", "-static"],
            ["qemu-aarch64", "-cpu", "max"],
        ),
        (
            X86,
            "gcc",
            ["-O0", "-DEMULATE", "-Wno-psabi", f"-I{ROOT}/tests/kernels", f"-I{CSRC}"],
            [],
        ),
    ],
    ids=["arm", "x86"],
)
def test_other_instruction_sets(tmp_path, names, compiler, flags, emulator):
    replay = ROOT / "tests" / "kernels" / "replay_linear.c"
    program = compile_core(tmp_path, compiler, flags, replay)
    torch.manual_seed(0)
    cases = [
        (weights, unrounded(tokens, weights.inputs), narrow)
        for encoding in Encoding
        if encoding is not Encoding.E8M0
        for rows, cols, tokens, flip in SHAPES
        for weights in [place(random_matrix(encoding, rows, cols, flip))]
        for narrow in (False, True)
    ]
    data = b"".join(recorded(*case) for case in cases)
    for name in names:
        command = [*emulator, program, name]
        done = subprocess.run(command, input=data, capture_output=True, check=True, timeout=120)
        results = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)
        each = results.split([4 * len(x) * w.outputs for w, x, _ in cases])
        for (weights, x, _), found in zip(cases, each, strict=True):
            y = Kernels().linear(x, weights).flatten()
            expected = y, F.silu(y) * y, y.softmax(0), F.rms_norm(y, y.shape, y, 1e-6)
            for ours, reference in zip(found.view(4, -1), expected, strict=True):
                assert_close(ours, reference, 1e-4)


EVERY_OP = ("tests/runtime/test_programs.py::test_the_c_core_equals_the_torch_executor",)
KERNELS = (
    "tests/kernels/test_kernels.py",
    "tests/kernels/test_recurrent.py",
    "tests/storage/test_fuzz.py",
    "tests/engine/test_engine.py::test_eos_min_tokens_and_stop_tokens",
)


@pytest.mark.parametrize(
    ("sanitizers", "runtime", "tests"),
    [
        ("address,undefined", "libasan.so", (*EVERY_OP, *KERNELS)),
        ("thread", "libtsan.so", EVERY_OP),
    ],
    ids=["address", "thread"],
)
def test_the_core_under_a_sanitizer(tmp_path, sanitizers, runtime, tests):
    flags = ["-O0", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    library = compile_core(tmp_path, "gcc", [*flags, "-fopenmp"], "-shared")
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    script = (
        "import sys, pytest; from moe_infinity.kernels import native; "
        "core = native.open_core(sys.argv[1]); native.core = lambda: core; "
        "best = native.instruction_sets()[:1]; native.instruction_sets = lambda: best; "
        "sys.exit(pytest.main(sys.argv[2:]))"
    )
    settings = [f"LD_PRELOAD={' '.join(runtimes)}", "ASAN_OPTIONS=detect_leaks=0"]
    settings.append("TSAN_OPTIONS=halt_on_error=1 ignore_noninstrumented_modules=1")
    if sanitizers == "thread":  # it cannot see libgomp's barriers; our own threads still run
        settings.append("OMP_THREAD_LIMIT=1")
    options = "-q", "-s", "-p", "no:cacheprovider", "-k", "not (200-320 or 17-1088)"
    # ThreadSanitizer cannot map its memory under the randomisation of newer kernels.
    command = "setarch", "-R", "env", *settings, sys.executable, "-c", script, library
    done = subprocess.run(
        [*command, *options, *tests], capture_output=True, text=True, cwd=ROOT, timeout=400
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    assert " passed" in done.stdout
