"""Write Q4_K and Q6_K, for which the `gguf` package has no quantiser. Scales are plain ranges."""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


def quantise(x: Floats, kind: Type) -> NDArray[np.uint8]:
    fields = {Type.Q4_K: _q4_k, Type.Q6_K: _q6_k}[kind](x.reshape(-1, 256))
    blocks = np.hstack([field.reshape(len(field), -1).view(np.uint8) for field in fields])
    return blocks.reshape(len(x), -1)


def _steps(x: Floats, unit: Floats, least: int, most: int) -> NDArray[np.int8]:
    steps: Floats = np.rint(x / np.where(unit == 0, 1, unit))
    return steps.clip(least, most).astype(np.int8)


def _scales(each: Floats, most: int) -> tuple[Floats, NDArray[np.int8], Floats]:
    """A block's own scale, each group's multiple of it, and what the two make."""
    whole = (each.max(axis=1, keepdims=True) / most).astype(np.float16)
    multiples = _steps(each, whole.astype(np.float32), 0, most)
    return whole, multiples, (whole.astype(np.float32) * multiples)[..., None]


def _q4_k(blocks: Floats) -> list[NDArray[Any]]:
    groups = blocks.reshape(-1, 8, 32)
    below = np.maximum(0, -groups.min(axis=2))
    d, scales, unit = _scales((groups.max(axis=2) + below) / 15, 63)
    least, mins, offset = _scales(below, 63)
    quants = _steps(groups + offset, unit, 0, 15)
    six_bits = [x[:, :4] | x[:, 4:] >> 4 << 6 for x in (scales, mins)]
    rest = scales[:, 4:] & 15 | mins[:, 4:] << 4
    return [d, least, *six_bits, rest, quants[:, ::2] | quants[:, 1::2] << 4]


def _q6_k(blocks: Floats) -> list[NDArray[Any]]:
    groups = blocks.reshape(-1, 16, 16)
    d, scales, unit = _scales(np.abs(groups).max(axis=2) / 31, 127)
    quants = (_steps(groups, unit, -32, 31) + 32).reshape(-1, 2, 4, 32)
    low = quants[:, :, :2] & 15 | quants[:, :, 2:] << 4
    high = np.bitwise_or.reduce(quants >> 4 << np.arange(0, 8, 2, np.int8)[:, None], axis=2)
    return [low, high, scales, d]
