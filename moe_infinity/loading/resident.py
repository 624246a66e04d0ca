"""Read the dense weights that stay in memory."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.memory.arena import Arena
from moe_infinity.progress import tracking
from moe_infinity.storage.source import LoadUnit, Source

_READERS = 4


def load_resident(
    layers: Sequence[Sequence[LoadUnit]], source: Source, device: torch.device
) -> list[WeightBuffer]:
    """Read each layer's pieces into one shared buffer. On the way to a GPU, one at a time."""
    units = [unit for layer in layers for unit in layer]
    layouts = [source.layout(unit) for unit in units]
    sizes = [layout.size for layout in layouts]
    on_host = device.type == "cpu"
    host = Arena(sum(sizes) if on_host else max(sizes, default=0)).bytes
    buffer = host if on_host else host.new_empty(sum(sizes), device=device)

    def upload(unit: LoadUnit, target: Tensor) -> None:
        source.read(unit, host[: len(target)])
        target.copy_(host[: len(target)])

    with (
        ThreadPoolExecutor(_READERS) as pool,
        tracking("Reading dense weights", sum(sizes)) as show,
    ):
        pieces = _pieces(buffer, sizes)
        reads = pool.map(source.read, units, pieces) if on_host else map(upload, units, pieces)
        for _, done in zip(reads, itertools.accumulate(sizes), strict=True):
            show(done)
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
