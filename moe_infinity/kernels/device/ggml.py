"""GGUF's encodings on a GPU. Each function takes weight j of the block at p, for a whole tile.

csrc/kernels/quants lists each block's fields. `grid` has the table, if there is one.
"""

import triton
import triton.language as tl

from moe_infinity.kernels.device.loads import (
    E8M0,
    constants,
    from_fp4,
    from_fp8,
    from_half,
    load_bits,
    load_byte,
    load_floats,
    load_nibble,
)

Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL = constants("Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 IQ4_NL")
Q2_K, Q3_K, Q5_K, Q6_K, IQ4_XS = constants("Q2_K Q3_K Q5_K Q6_K IQ4_XS")
IQ2_XXS, IQ2_XS, IQ2_S = constants("IQ2_XXS IQ2_XS IQ2_S")
GGML_NVFP4, Q1_0, Q2_0, TQ1_0, TQ2_0 = constants("GGML_NVFP4 Q1_0 Q2_0 TQ1_0 TQ2_0")
IQ3_XXS, IQ1_S = constants("IQ3_XXS IQ1_S")


@triton.jit
def _u16(p: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_bits(p, 0, mask, 2, False)


@triton.jit
def _f16(p: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return from_half(_u16(p, mask))


@triton.jit
def _signed(p: tl.tensor, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_byte(p, i, mask) << 24 >> 24


@triton.jit
def _bit(p: tl.tensor, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_byte(p, i // 8, mask) >> i % 8 & 1


@triton.jit
def _two_bits(p: tl.tensor, j: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_byte(p, j // 128 * 32 + j % 32, mask) >> j // 32 % 4 * 2 & 3


@triton.jit
def _of_32(p: tl.tensor, j: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each 32 weights' nibbles lie in 16 bytes, the low ones first."""
    return load_nibble(p, j // 32 * 16 + j % 16, j // 16 % 2, mask)


@triton.jit
def _small_block(
    p: tl.tensor, j: tl.tensor, mask: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    if TYPE == Q8_0:
        w = _f16(p, mask) * _signed(p + 2, j, mask)
    elif TYPE == Q4_0:
        w = _f16(p, mask) * (_of_32(p + 2, j, mask) - 8)
    elif TYPE == Q4_1:
        w = _f16(p, mask) * _of_32(p + 4, j, mask) + _f16(p + 2, mask)
    elif TYPE == Q5_0:
        w = _f16(p, mask) * (_of_32(p + 6, j, mask) + 16 * _bit(p + 2, j, mask) - 16)
    elif TYPE == Q5_1:
        quant = _of_32(p + 8, j, mask) + 16 * _bit(p + 4, j, mask)
        w = _f16(p, mask) * quant + _f16(p + 2, mask)
    elif TYPE == IQ4_NL:
        w = _f16(p, mask) * _signed(grid, _of_32(p + 2, j, mask), mask)
    elif TYPE == GGML_NVFP4:
        scale = load_byte(p, j // 16, mask) & 127
        w = from_fp4(load_nibble(p + 4, j // 16 * 8 + j % 8, j // 8 % 2, mask))
        w *= from_fp8(tl.where(scale == 127, 0, scale))
    elif TYPE == Q1_0:
        w = _f16(p, mask) * (2 * _bit(p + 2, j, mask) - 1)
    elif TYPE == Q2_0:
        w = _f16(p, mask) * ((load_byte(p + 2, j // 4, mask) >> j % 4 * 2 & 3) - 1)
    else:
        w = load_floats(p, 0, mask, E8M0, False) * from_fp4(_of_32(p + 1, j, mask))
    return w


@triton.jit
def _super_block(
    p: tl.tensor, j: tl.tensor, mask: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    g, h = j // 32, j // 16
    if TYPE == Q2_K:
        both = load_byte(p, h, mask)
        w = _f16(p + 80, mask) * (both & 15) * _two_bits(p + 16, j, mask)
        w -= _f16(p + 82, mask) * (both >> 4)
    elif TYPE == Q3_K:
        upper = load_byte(p + 104, h % 4, mask) >> h // 4 * 2 & 3
        scale = load_nibble(p + 96, h % 8, h // 8, mask) + 16 * upper - 32
        quant = _two_bits(p + 32, j, mask) + 4 * _bit(p, j % 32 * 8 + g, mask) - 4
        w = _f16(p + 108, mask) * scale * quant
    elif TYPE == Q6_K:
        low = load_nibble(p, j // 128 * 64 + j % 64, j // 64 % 2, mask)
        quant = low + 16 * _two_bits(p + 128, j, mask) - 32
        w = _f16(p + 208, mask) * _signed(p + 192, h, mask) * quant
    elif TYPE == IQ4_XS:
        upper = _u16(p + 2, mask) >> 2 * g & 3
        scale = load_nibble(p + 4, g // 2, g % 2, mask) + 16 * upper - 32
        w = _f16(p, mask) * scale * _signed(grid, _of_32(p + 8, j, mask), mask)
    elif TYPE == TQ1_0:
        at = tl.where(j < 160, j % 32, tl.where(j < 240, 32 + j % 16, 48 + j % 4))
        digit = tl.where(j < 160, g, tl.where(j < 240, h - 10, j // 4 - 60))
        power = tl.where(digit == 4, 81, 0x1B090301 >> digit % 4 * 8 & 255)
        w = _f16(p + 52, mask) * (((load_byte(p, at, mask) * power & 255) * 3 >> 8) - 1)
    elif TYPE == TQ2_0:
        w = _f16(p + 64, mask) * (_two_bits(p, j, mask) - 1)
    else:
        a, b = load_byte(p + 4, g % 4, mask), load_byte(p + 8, g % 4, mask)
        rest = load_byte(p + 12, g % 4, mask)
        scale = tl.where(g < 4, a & 63, (rest & 15) + 16 * (a >> 6))
        least = tl.where(g < 4, b & 63, (rest >> 4) + 16 * (b >> 6))
        if TYPE == Q5_K:
            quant = load_nibble(p + 48, j // 64 * 32 + j % 32, g % 2, mask)
            quant += 16 * _bit(p + 16, j % 32 * 8 + g, mask)
        else:
            quant = load_nibble(p + 16, j // 64 * 32 + j % 32, g % 2, mask)
        w = _f16(p, mask) * scale * quant - _f16(p + 2, mask) * least
    return w


@triton.jit
def _even_sign(seven: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The eighth sign makes the negative ones even in number."""
    parity = 0x6996 >> ((seven ^ seven >> 4) & 15) & 1
    return (seven | parity << 7) >> j % 8 & 1


@triton.jit
def _signed_grid(
    p: tl.tensor, j: tl.tensor, mask: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """IQ2's and IQ3's grids hold sizes, eight or four in an entry."""
    g, eight, four = j // 32, j // 8, j // 4
    if TYPE == IQ2_XXS:
        word = load_bits(p + 6, 2 * g, mask, 4, False)
        at = 8 * load_byte(p + 2, 8 * g + eight % 4, mask) + j % 8
        scale, negative = word >> 28 & 15, _even_sign(word >> eight % 4 * 7 & 127, j)
    elif TYPE == IQ2_XS:
        entry = _u16(p + 2 + 2 * eight, mask)
        at = 8 * (entry & 511) + j % 8
        scale, negative = load_nibble(p + 66, g, j // 16 % 2, mask), _even_sign(entry >> 9, j)
    elif TYPE == IQ2_S:
        upper = load_byte(p + 66, g, mask) >> eight % 4 * 2 & 3
        at = 8 * (load_byte(p + 2, eight, mask) + 256 * upper) + j % 8
        scale, negative = load_nibble(p + 74, g, j // 16 % 2, mask), _bit(p + 34, j, mask)
    elif TYPE == IQ3_XXS:
        word = load_bits(p + 66, g, mask, 4, False)
        at = 4 * load_byte(p + 2, four, mask) + j % 4
        scale, negative = word >> 28 & 15, _even_sign(word >> eight % 4 * 7 & 127, j)
    else:
        at = 4 * (load_byte(p + 2, four, mask) + 256 * _bit(p + 66, four, mask)) + j % 4
        scale, negative = load_nibble(p + 106, g // 2, g % 2, mask), _bit(p + 74, j, mask)
    unit = 0.125 if TYPE < IQ3_XXS else 0.25 if TYPE == IQ3_XXS else 1.0
    return _f16(p, mask) * unit * (2 * scale + 1) * (1 - 2 * negative) * load_byte(grid, at, mask)


@triton.jit
def _shifted_grid(
    p: tl.tensor, j: tl.tensor, mask: tl.tensor, grid: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """IQ1's grid holds 0, 8 or 16, for -1, 0 or 1. A weight is an eighth above that, or below."""
    eight = j // 8
    if TYPE == IQ1_S:
        word = _u16(p + 34 + j // 32 * 2, mask)
        entry = load_byte(p + 2, eight, mask) + 256 * (word >> eight % 4 * 3 & 7)
        d, scale, below = _f16(p, mask), word >> 12 & 7, word >> 15
    else:
        upper = load_nibble(p + 32, eight // 2, eight % 2, mask)
        entry = load_byte(p, eight, mask) + 256 * (upper & 7)
        bits = load_byte(p, 49, mask) >> 4
        for k in tl.static_range(1, 4):
            bits |= load_byte(p, 49 + 2 * k, mask) >> 4 << 4 * k
        scale = _u16(p + 48 + j // 64 * 2, mask) >> j // 16 % 4 * 3 & 7
        d, below = from_half(bits), upper >> 3
    return d * 0.125 * (2 * scale + 1) * (load_byte(grid, 8 * entry + j % 8, mask) - 7 - 2 * below)


@triton.jit
def decode_ggml(
    rows: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
    grid: tl.tensor,
    size: tl.tensor,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """A tile, from pointers to its rows, whose blocks have `size` bytes."""
    small: tl.constexpr = 32 if TYPE < GGML_NVFP4 else 128 if TYPE == Q1_0 else 64
    weights: tl.constexpr = small if TYPE < Q2_K else 256
    p, j = rows + col // weights * size, (col % weights).to(tl.int32)
    if TYPE < Q2_K:
        w = _small_block(p, j, mask, grid, TYPE)
    elif TYPE < IQ2_XXS:
        w = _super_block(p, j, mask, grid, TYPE)
    elif TYPE < IQ1_S:
        w = _signed_grid(p, j, mask, grid, TYPE)
    else:
        w = _shifted_grid(p, j, mask, grid, TYPE)
    return w
