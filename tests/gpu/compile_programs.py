"""Compile each encoding's GEMM, and attention, for an H100. This needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from moe_infinity.kernels import programs
from moe_infinity.kernels.encodings import TRAITS, Encoding


def build(program, types, *constants):
    names, types = program.arg_names, types.split()
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(program, signature, dict(zip(names[len(types) :], constants, strict=True)))
    code = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
    print(program.__name__, constants, len(code), "bytes of machine code")


for encoding in (each for each, traits in TRAITS.items() if traits.on_gpu):
    transposed = encoding in (Encoding.GPTQ, Encoding.F16)
    variant = (
        encoding.value,
        transposed,
        Encoding.F16.value,
        encoding is Encoding.GPTQ,
        encoding != Encoding.F32,
    )
    build(programs.multiply, "*fp32 *fp32 *u8 *i64 i32 i32", *variant, 16, 64)
build(
    programs.multiply,
    "*fp32 *fp32 *u8 *i64 i32 i32",
    Encoding.PACKED.value,
    True,
    0,
    False,
    True,
    64,
    64,
)
for kind in ("bf16", "fp32"):
    types = f"*fp32 *{kind} *{kind} *i64 *i64 *i64 *fp32 *fp32 i32 i32 fp32"
    build(programs.attend, types, 2, 22, 10, 32, 16)
