"""How kernels read numbers from a matrix's bytes. Every load gives int32 or float32."""

import triton
import triton.language as tl

from moe_infinity.kernels.encodings import Encoding


def constants(names: str) -> list[tl.constexpr]:
    """These encodings, in the form that a kernel may name."""
    return [tl.constexpr(Encoding[name].value) for name in names.split()]


F32, BF16, F16, E8M0 = constants("F32 BF16 F16 E8M0")


@triton.jit
def load_bits(
    p: tl.tensor, i: tl.tensor, SIZE: tl.constexpr, ALIGNED: tl.constexpr, mask: tl.tensor = None
) -> tl.tensor:
    """Elements of SIZE bytes. A checkpoint promises no alignment, and a GPU needs it."""
    zero: tl.constexpr = None if mask is None else 0
    if ALIGNED and SIZE == 4:
        bits = tl.load(p.to(tl.pointer_type(tl.int32)) + i, mask, zero)
    elif ALIGNED and SIZE == 2:
        bits = tl.load(p.to(tl.pointer_type(tl.uint16)) + i, mask, zero).to(tl.int32)
    else:
        bits = tl.load(p + i * SIZE, mask, zero).to(tl.int32)
        for at in tl.static_range(1, SIZE):
            bits |= tl.load(p + i * SIZE + at, mask, zero).to(tl.int32) << 8 * at
    return bits


@triton.jit
def load_byte(p: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    return load_bits(p, 0, 1, False, mask)


@triton.jit
def load_signed(p: tl.tensor) -> tl.tensor:
    return tl.load(p).to(tl.int8, bitcast=True).to(tl.int32)


@triton.jit
def load_nibble(p: tl.tensor, high: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    return load_byte(p, mask) >> high * 4 & 15


@triton.jit
def less(quant: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """A quant minus ZERO, as float32. Converting an integer would take four times as long."""
    return (quant | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def from_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_fp8(b: tl.tensor) -> tl.tensor:
    """It is float16 with bits left out, but for the exponent's bias; FP4 too."""
    return from_half((b & 128) << 8 | (b & 127) << 7) * 256.0


@triton.jit
def from_fp4(b: tl.tensor) -> tl.tensor:
    return from_half((b & 8) << 12 | (b & 7) << 9) * 16384.0


@triton.jit
def load_floats(
    p: tl.tensor, i: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr, mask: tl.tensor = None
) -> tl.tensor:
    if TYPE == F32:
        values = load_bits(p, i, 4, ALIGNED, mask).to(tl.float32, bitcast=True)
    elif TYPE == BF16:
        values = (load_bits(p, i, 2, ALIGNED, mask) << 16).to(tl.float32, bitcast=True)
    elif TYPE == F16:
        values = from_half(load_bits(p, i, 2, ALIGNED, mask))
    else:
        values = tl.maximum(load_byte(p + i, mask) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return values
