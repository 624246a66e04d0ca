"""Read the dense weights that stay in memory."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import LoadUnit, Source

_READERS = 4


def load_resident(
    layers: Sequence[Sequence[LoadUnit]], source: Source, device: torch.device
) -> list[WeightBuffer]:
    """Read each layer's pieces into one shared buffer. On the way to a GPU, one at a time."""
    units = [unit for layer in layers for unit in layer]
    layouts = [source.layout(unit) for unit in units]
    sizes = [layout.size for layout in layouts]
    if device.type == "cpu":
        buffer = Arena(sum(sizes)).bytes
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(source.read, units, _pieces(buffer, sizes)))
    else:
        staging = Arena(max(sizes, default=0)).bytes
        buffer = staging.new_empty(sum(sizes), device=device)
        for unit, target in zip(units, _pieces(buffer, sizes), strict=True):
            source.read(unit, staging[: len(target)])
            target.copy_(staging[: len(target)])
    placed = (
        [replace(p, offsets=tuple(at + offset for offset in p.offsets)) for p in layout.placed]
        for layout, at in zip(layouts, itertools.accumulate(sizes, initial=0), strict=False)
    )
    return [
        WeightBuffer(
            buffer, tuple(p for each in itertools.islice(placed, len(layer)) for p in each)
        )
        for layer in layers
    ]


def _pieces(buffer: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return torch.split(buffer, list(sizes)) if sizes else ()
