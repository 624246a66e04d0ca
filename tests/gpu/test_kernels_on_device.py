"""The Triton-language kernels equal the reference: on a GPU, or else in Triton's interpreter."""

import itertools
import os
import sys
from pathlib import Path

import pytest
import torch

from harness import assert_close, run
from matrices import place, random_matrix
from moe_infinity.kernels import paged
from moe_infinity.kernels.device.launches import DeviceKernels
from moe_infinity.kernels.encodings import TRAITS, Encoding
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels

ENCODINGS = list(TRAITS)
WHERE = "cuda" if torch.cuda.is_available() else "cpu"


def in_one_arena(experts, aligned):
    """`place` starts each expert's parts at an odd byte."""
    pieces, spans = [], []
    for weights in experts:
        pieces.append(
            torch.zeros((3 - sum(map(len, pieces))) % 4 if aligned else 0, dtype=torch.uint8)
        )
        spans.append((sum(map(len, pieces)), len(weights.buffer)))
        pieces.append(weights.buffer)
    arena = torch.cat(pieces).to(WHERE)
    return [
        WeightBuffer(arena.narrow(0, *span), w.placed)
        for span, w in zip(spans, experts, strict=True)
    ]


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)
def test_grouped_gemm(encoding):
    torch.manual_seed(0)
    cases = [(37, 150, [1, 19, 2], False), (72, 128, [70, 1], True)]
    turns = (False, True)
    if encoding >= Encoding.Q8_0:  # the interpreter is slow on these, which no file transposes
        cases, turns = [(9, 512, [3], False)], (False,)
    for (rows, cols, counts, aligned), transposed in itertools.product(cases, turns):
        experts = [
            place(*(random_matrix(encoding, rows, cols, transposed) for _ in range(2)))
            for _ in counts
        ]
        x = torch.randn(sum(counts), experts[0].inputs)
        ours = DeviceKernels().grouped(x.to(WHERE), in_one_arena(experts, aligned), counts)
        assert_close(ours.cpu(), Kernels().grouped(x, experts, counts), 1e-5)


def test_experts_of_different_encodings_in_one_call():
    kinds = Encoding.PACKED, Encoding.BF16, Encoding.PACKED
    experts, x = [place(random_matrix(kind, 9, 64)) for kind in kinds], torch.randn(6, 64)
    ours = DeviceKernels().grouped(x.to(WHERE), in_one_arena(experts, True), [2, 3, 1])
    assert_close(ours.cpu(), Kernels().grouped(x, experts, [2, 3, 1]), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("window", "has_sinks"), [(0, False), (7, True)])
def test_paged_attention(dtype, window, has_sinks):
    torch.manual_seed(0)
    memory, query = torch.randn(6, 2 * 16 * (22 + 10)).to(dtype), torch.randn(1, 4, 3, 22)
    tables, lengths = torch.tensor([[4, 1, 5], [2, 0, 0], [3, 0, 0]]), torch.tensor([37, 1, 16])
    starts = (lengths - (window or lengths)).clamp(min=0)

    def attend(function, where):
        parts = memory.to(where).split([2 * 16 * 22, 2 * 16 * 10], dim=1)
        keys, values = (paged.Pages(part.view(6, 2, 16, -1)) for part in parts)
        metadata = paged.AttentionMetadata(
            *(x.to(where) for x in (tables, torch.arange(4), starts, lengths))
        )
        sinks = torch.arange(4.0, device=where) if has_sinks else None
        return function(query.to(where), keys, values, metadata, 0.3, sinks).cpu()

    assert_close(attend(DeviceKernels().attend, WHERE), attend(paged.attend, "cpu"), 1e-5)


def test_the_programs_compile_for_a_gpu(tmp_path):
    """The interpreter accepts much that the compiler does not."""
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = run("python", Path(__file__).with_name("compile_kernels.py"), env=environment)
    assert done.stdout.count("bytes of machine code") == len(ENCODINGS) + 3
