"""Compile each encoding's GEMM, and attention, for an H100. This needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from moe_infinity.kernels.device import products
from moe_infinity.kernels.encodings import TRAITS, Encoding

GEMM = "*fp32 *fp32 *u8 *u8 *i64 i32 i32"


def build(program, types, *constants):
    names, types = program.arg_names, types.split()
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(program, signature, dict(zip(names[len(types) :], constants, strict=True)))
    code = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
    print(program.__name__, constants, len(code), "bytes of machine code")


for encoding in TRAITS:
    transposed = encoding in (Encoding.GPTQ, Encoding.AWQ, Encoding.F16)
    variant = (
        encoding.value,
        transposed,
        Encoding.F16.value,
        encoding is Encoding.GPTQ,
        encoding != Encoding.F32,
    )
    tile = 64 if encoding <= Encoding.PACKED else 16  # which compiles much sooner
    build(products.multiply, GEMM, *variant, 16, tile)
build(products.multiply, GEMM, Encoding.PACKED.value, True, 0, False, True, 64, 64)
for kind in ("bf16", "fp32"):
    types = f"*fp32 *{kind} *{kind} *i64 *i64 *i64 *fp32 *fp32 i32 i32 fp32"
    build(products.attend, types, 2, 22, 10, 32, 16)
