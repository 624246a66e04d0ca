"""How weights may be encoded. csrc/kernels has their kernels, and decode.py their reference."""

import functools
import importlib
from dataclasses import dataclass
from enum import IntEnum

import torch

BLOCK = 64  # weights of a row that are decoded together
GROUP = 4  # rows of a packed matrix that share a list of exceptions
STRIP = 16  # rows of an integer encoding that the C core interleaves
SCALE_GROUP = 32  # weights that share a scale in int8, int4 and MXFP4


class Encoding(IntEnum):
    """The numbers are those of csrc/core.h. Stores hold the names."""

    F32 = 0
    BF16 = 1
    F16 = 2
    PACKED = 3
    INT8 = 4
    INT4 = 5
    FP8 = 6
    MXFP4 = 7
    GPTQ = 8
    E8M0 = 9  # a power of two in one byte; only ever a scale
    UINT4 = 10  # compressed-tensors' packed int4
    NVFP4 = 11
    AWQ = 12
    # The rest are GGUF's.
    Q8_0 = 13
    Q4_0 = 14
    Q4_1 = 15
    Q5_0 = 16
    Q5_1 = 17
    IQ4_NL = 18
    GGML_MXFP4 = 19
    GGML_NVFP4 = 20
    Q1_0 = 21
    Q2_0 = 22
    Q2_K = 23
    Q3_K = 24
    Q4_K = 25
    Q5_K = 26
    Q6_K = 27
    IQ4_XS = 28
    TQ1_0 = 29
    TQ2_0 = 30
    IQ2_XXS = 31
    IQ2_XS = 32
    IQ2_S = 33
    IQ3_XXS = 34
    IQ3_S = 35
    IQ1_S = 36
    IQ1_M = 37


@dataclass(frozen=True)
class Traits:
    cols: int  # weights in a block; a row has whole blocks
    size: int  # a block's bytes in the first part
    rows: int = 1  # a matrix has a multiple of so many
    ggml_type: int | None = None  # its number in a GGUF file
    head: range = range(0)  # the bytes of a block that lie outside its whole words


TRAITS = {
    Encoding.F32: Traits(1, 4, ggml_type=0),
    Encoding.BF16: Traits(1, 2, ggml_type=30),
    Encoding.F16: Traits(1, 2, ggml_type=1),
    Encoding.PACKED: Traits(BLOCK, 96),
    Encoding.INT8: Traits(BLOCK, 64),
    Encoding.INT4: Traits(BLOCK, 32),
    Encoding.FP8: Traits(1, 1, ggml_type=43),
    Encoding.MXFP4: Traits(32, 16),
    Encoding.GPTQ: Traits(8, 4, rows=8),
    Encoding.UINT4: Traits(BLOCK, 32),
    Encoding.NVFP4: Traits(BLOCK, 32),
    Encoding.AWQ: Traits(8, 4),
    Encoding.Q8_0: Traits(32, 34, ggml_type=8, head=range(2)),
    Encoding.Q4_0: Traits(32, 18, ggml_type=2, head=range(2)),
    Encoding.Q4_1: Traits(32, 20, ggml_type=3),
    Encoding.Q5_0: Traits(32, 22, ggml_type=6, head=range(2)),
    Encoding.Q5_1: Traits(32, 24, ggml_type=7),
    Encoding.IQ4_NL: Traits(32, 18, ggml_type=20, head=range(2)),
    Encoding.GGML_MXFP4: Traits(32, 17, ggml_type=39, head=range(1)),
    Encoding.GGML_NVFP4: Traits(64, 36, ggml_type=40),
    Encoding.Q1_0: Traits(128, 18, ggml_type=41, head=range(2)),
    Encoding.Q2_0: Traits(64, 18, ggml_type=42, head=range(2)),
    Encoding.Q2_K: Traits(256, 84, ggml_type=10),
    Encoding.Q3_K: Traits(256, 110, ggml_type=11, head=range(108, 110)),
    Encoding.Q4_K: Traits(256, 144, ggml_type=12),
    Encoding.Q5_K: Traits(256, 176, ggml_type=13),
    Encoding.Q6_K: Traits(256, 210, ggml_type=14, head=range(208, 210)),
    Encoding.IQ4_XS: Traits(256, 136, ggml_type=23),
    Encoding.TQ1_0: Traits(256, 54, ggml_type=34, head=range(52, 54)),
    Encoding.TQ2_0: Traits(256, 66, ggml_type=35, head=range(64, 66)),
    Encoding.IQ2_XXS: Traits(256, 66, ggml_type=16, head=range(2)),
    Encoding.IQ2_XS: Traits(256, 74, ggml_type=17, head=range(2)),
    Encoding.IQ2_S: Traits(256, 82, ggml_type=22, head=range(2)),
    Encoding.IQ3_XXS: Traits(256, 98, ggml_type=18, head=range(2)),
    Encoding.IQ3_S: Traits(256, 110, ggml_type=21, head=range(2)),
    Encoding.IQ1_S: Traits(256, 50, ggml_type=19, head=range(2)),
    Encoding.IQ1_M: Traits(256, 56, ggml_type=29),
}
FLOAT_TYPES = {
    Encoding.F32: torch.float32,
    Encoding.BF16: torch.bfloat16,
    Encoding.F16: torch.float16,
}
FLOAT_ENCODINGS = {dtype: encoding for encoding, dtype in FLOAT_TYPES.items()}
# In GGUF these may have a float32 scale for each matrix, as a second part. Without it, that is 1.
SCALED_WHOLE = Encoding.FP8, Encoding.GGML_NVFP4
# Those whose quants the C core multiplies as integers.
INTEGER_ENCODINGS = TRAITS.keys() - {
    *FLOAT_TYPES,
    *(Encoding.PACKED, Encoding.FP8, Encoding.GPTQ, Encoding.AWQ),
}


@functools.cache
def grid_of(encoding: Encoding) -> torch.Tensor | None:
    """The table that one of GGUF's smallest encodings looks its weights up in, as bytes."""
    if encoding < Encoding.IQ2_XXS:
        return None
    kind = getattr(importlib.import_module("gguf.quants"), encoding.name)
    kind.init_grid()
    grid = torch.tensor(kind.grid)
    return (8 * (grid + 1) if encoding >= Encoding.IQ1_S else grid).to(torch.uint8)


@functools.cache
def ranked_grid_of(encoding: Encoding) -> torch.Tensor | None:
    """The same in the C core's two forms, which csrc/kernels/quants/grids.h describes."""
    if (grid := grid_of(encoding)) is None:
        return None
    ranks = grid.flatten(end_dim=-2).unique(return_inverse=True)[1]
    first, second = ranks[:, :4], ranks[:, 4:]
    wide, nibbles = (
        (first | second << 4, first | second << 2) if second.numel() else (first, 2 * first)
    )
    packed = (nibbles << torch.tensor([0, 8, 4, 12])).sum(dim=1).to(torch.int16)
    return torch.cat([(2 * wide).byte().flatten(), packed.view(torch.uint8)])
