"""GGUF's encodings. Each function gives weight i of run h in the block at p; a run is 16 weights.

What depends only on p and h is computed once for a run. csrc/kernels/quants lists each block's
fields. `grid` has the table, if there is one.
"""

import triton
import triton.language as tl

from moe_infinity.kernels.device.loads import (
    E8M0,
    constants,
    from_fp4,
    from_fp8,
    from_half,
    less,
    load_bits,
    load_byte,
    load_floats,
    load_nibble,
    load_signed,
)

Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL = constants("Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL")
Q2_K, Q3_K, Q5_K, Q6_K, IQ4_XS = constants("Q2_K Q3_K Q5_K Q6_K IQ4_XS")
IQ2_XXS, IQ2_XS, IQ2_S = constants("IQ2_XXS IQ2_XS IQ2_S")
GGML_NVFP4, Q1_0, Q2_0, TQ1_0, TQ2_0 = constants("GGML_NVFP4 Q1_0 Q2_0 TQ1_0 TQ2_0")
IQ3_XXS, IQ1_S = constants("IQ3_XXS IQ1_S")


@triton.jit
def _u16(p: tl.tensor) -> tl.tensor:
    return load_bits(p, 0, 2, False)


@triton.jit
def _u32(p: tl.tensor) -> tl.tensor:
    return load_bits(p, 0, 4, False)


@triton.jit
def _f16(p: tl.tensor) -> tl.tensor:
    return from_half(_u16(p))


@triton.jit
def _bit(p: tl.tensor, h: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Each weight has one, in order."""
    return _u16(p + 2 * h) >> i & 1


@triton.jit
def _plane_bit(p: tl.tensor, h: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Each 32 weights have one bit of the same 32 bytes."""
    return load_byte(p + h % 2 * 16 + i) >> h // 2 & 1


@triton.jit
def _two_bits(p: tl.tensor, h: tl.tensor, i: tl.tensor) -> tl.tensor:
    return load_byte(p + h // 8 * 32 + h % 2 * 16 + i) >> h // 2 % 4 * 2 & 3


@triton.jit
def _nibble(p: tl.tensor, h: tl.tensor, i: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """So many runs have the low nibbles of some bytes, and the next as many the high ones."""
    return load_nibble(p + (h // (2 * RUNS) * RUNS + h % RUNS) * 16 + i, h // RUNS % 2)


@triton.jit
def _small_block(
    p: tl.tensor, h: tl.tensor, i: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    if TYPE == Q8_0:
        w = _f16(p) * less(load_byte(p + 2 + 16 * h + i) ^ 128, 128)
    elif TYPE == Q4_0:
        w = _f16(p) * less(_nibble(p + 2, h, i, 1), 8)
    elif TYPE == Q4_1:
        w = _f16(p) * less(_nibble(p + 4, h, i, 1), 0) + _f16(p + 2)
    elif TYPE == Q5_0:
        w = _f16(p) * less(_nibble(p + 6, h, i, 1) + 16 * _bit(p + 2, h, i), 16)
    elif TYPE == Q5_1:
        w = _f16(p) * less(_nibble(p + 8, h, i, 1) + 16 * _bit(p + 4, h, i), 0) + _f16(p + 2)
    elif TYPE == IQ4_NL:
        w = _f16(p) * load_signed(grid + _nibble(p + 2, h, i, 1))
    elif TYPE == GGML_NVFP4:
        scale = load_byte(p + h) & 127
        w = from_fp4(load_nibble(p + 4 + h * 8 + i % 8, i // 8))
        w *= from_fp8(tl.where(scale == 127, 0, scale))
    elif TYPE == Q1_0:
        w = _f16(p) * (2 * _bit(p + 2, h, i) - 1)
    elif TYPE == Q2_0:
        w = _f16(p) * ((_u32(p + 2 + 4 * h) >> 2 * i & 3) - 1)
    else:
        w = load_floats(p, 0, E8M0, False) * from_fp4(_nibble(p + 1, h, i, 1))
    return w


@triton.jit
def _super_block(
    p: tl.tensor, h: tl.tensor, i: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    g = h // 2
    if TYPE == Q2_K:
        both = load_byte(p + h)
        w = _f16(p + 80) * (both & 15) * less(_two_bits(p + 16, h, i), 0) - _f16(p + 82) * (
            both >> 4
        )
    elif TYPE == Q3_K:
        upper = load_byte(p + 104 + h % 4) >> h // 4 * 2 & 3
        scale = load_nibble(p + 96 + h % 8, h // 8) + 16 * upper - 32
        w = _f16(p + 108) * scale * less(_two_bits(p + 32, h, i) + 4 * _plane_bit(p, h, i), 4)
    elif TYPE == Q6_K:
        quant = less(_nibble(p, h, i, 4) + 16 * _two_bits(p + 128, h, i), 32)
        w = _f16(p + 208) * load_signed(p + 192 + h) * quant
    elif TYPE == IQ4_XS:
        scale = load_nibble(p + 4 + g // 2, g % 2) + 16 * (_u16(p + 2) >> 2 * g & 3) - 32
        w = _f16(p) * scale * load_signed(grid + _nibble(p + 8, h, i, 1))
    elif TYPE == TQ1_0:
        at = tl.where(h < 10, h % 2 * 16 + i, tl.where(h < 15, 32 + i, 48 + i % 4))
        digit = tl.where(h < 15, tl.where(h < 10, g, h - 10), i // 4)
        power = tl.where(digit == 4, 81, 0x1B090301 >> digit % 4 * 8 & 255)
        w = _f16(p + 52) * (((load_byte(p + at) * power & 255) * 3 >> 8) - 1)
    elif TYPE == TQ2_0:
        w = _f16(p + 64) * (_two_bits(p, h, i) - 1)
    else:
        a, b, rest = load_byte(p + 4 + g % 4), load_byte(p + 8 + g % 4), load_byte(p + 12 + g % 4)
        scale = tl.where(g < 4, a & 63, (rest & 15) + 16 * (a >> 6))
        least = tl.where(g < 4, b & 63, (rest >> 4) + 16 * (b >> 6))
        if TYPE == Q5_K:
            quant = _nibble(p + 48, h, i, 2) + 16 * _plane_bit(p + 16, h, i)
        else:
            quant = _nibble(p + 16, h, i, 2)
        w = _f16(p) * scale * less(quant, 0) - _f16(p + 2) * least
    return w


@triton.jit
def _even_sign(seven: tl.tensor, i: tl.tensor) -> tl.tensor:
    """The eighth sign makes the negative ones even in number."""
    parity = 0x6996 >> ((seven ^ seven >> 4) & 15) & 1
    return (seven | parity << 7) >> i % 8 & 1


@triton.jit
def _signed_grid(
    p: tl.tensor, h: tl.tensor, i: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """IQ2's and IQ3's grids hold sizes, eight or four in an entry."""
    g, eight = h // 2, h % 2 * 2 + i // 8  # of 32 weights, and which eight of those
    if TYPE == IQ2_XXS:
        word = _u32(p + 6 + 8 * g)
        at = 8 * (_u32(p + 2 + 8 * g) >> 8 * eight & 255) + i % 8
        scale, negative = word >> 28 & 15, _even_sign(word >> eight * 7 & 127, i)
    elif TYPE == IQ2_XS:
        entry = _u32(p + 2 + 4 * h) >> i // 8 * 16 & 0xFFFF
        at = 8 * (entry & 511) + i % 8
        scale, negative = load_nibble(p + 66 + g, h % 2), _even_sign(entry >> 9, i)
    elif TYPE == IQ2_S:
        upper = load_byte(p + 66 + g) >> eight * 2 & 3
        at = 8 * ((_u16(p + 2 + 2 * h) >> i // 8 * 8 & 255) + 256 * upper) + i % 8
        scale, negative = load_nibble(p + 74 + g, h % 2), _bit(p + 34, h, i)
    else:
        at = 4 * (_u32(p + 2 + 4 * h) >> i // 4 * 8 & 255) + i % 4
        if TYPE == IQ3_XXS:
            word = _u32(p + 66 + 4 * g)
            scale, negative = word >> 28 & 15, _even_sign(word >> eight * 7 & 127, i)
        else:
            at += 1024 * (load_nibble(p + 66 + g, h % 2) >> i // 4 & 1)
            scale, negative = load_nibble(p + 106 + g // 2, g % 2), _bit(p + 74, h, i)
    unit = 0.125 if TYPE < IQ3_XXS else 0.25 if TYPE == IQ3_XXS else 1.0
    return _f16(p) * unit * (2 * scale + 1) * ((1 - 2 * negative) * load_byte(grid + at))


@triton.jit
def _shifted_grid(
    p: tl.tensor, h: tl.tensor, i: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """IQ1's grid holds 0, 8 or 16, for -1, 0 or 1. A weight is an eighth above that, or below."""
    if TYPE == IQ1_S:
        word = _u16(p + 34 + h // 2 * 2)
        low, upper = _u16(p + 2 + 2 * h), word >> (h % 2 * 2 + i // 8) * 3
        d, scale, below = _f16(p), word >> 12 & 7, word >> 15
    else:
        low, upper = _u16(p + 2 * h), load_nibble(p + 32 + h, i // 8)
        bits = load_byte(p + 49) >> 4
        for k in tl.static_range(1, 4):
            bits |= load_byte(p + 49 + 2 * k) >> 4 << 4 * k
        d, scale, below = from_half(bits), _u16(p + 48 + h // 4 * 2) >> h % 4 * 3 & 7, upper >> 3
    entry = (low >> i // 8 * 8 & 255) + 256 * (upper & 7)
    return d * 0.125 * (2 * scale + 1) * (load_byte(grid + 8 * entry + i % 8) - 7 - 2 * below)


@triton.jit
def decode_ggml(
    p: tl.tensor, h: tl.tensor, i: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    if TYPE < Q2_K:
        w = _small_block(p, h, i, grid, TYPE)
    elif TYPE < IQ2_XXS:
        w = _super_block(p, h, i, grid, TYPE)
    elif TYPE < IQ1_S:
        w = _signed_grid(p, h, i, grid, TYPE)
    else:
        w = _shifted_grid(p, h, i, grid, TYPE)
    return w
