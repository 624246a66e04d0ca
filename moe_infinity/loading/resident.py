"""Read the dense weights that stay in memory."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.memory.arena import Arena
from moe_infinity.storage.source import LoadUnit, Source


def load_resident(
    layers: Sequence[Sequence[LoadUnit]], source: Source, device: torch.device
) -> list[WeightBuffer]:
    """Read each layer's pieces into one shared buffer. On the way to a GPU, one at a time."""
    sizes = [source.layout(unit).size for units in layers for unit in units]
    staging = None if device.type == "cpu" else Arena(max(sizes, default=0)).bytes
    buffer = (
        Arena(sum(sizes)).bytes if staging is None else staging.new_empty(sum(sizes), device=device)
    )
    at, loaded = 0, []
    for units in layers:
        placed = []
        for unit in units:
            layout = source.layout(unit)
            target = buffer[at : at + layout.size]
            source.read(unit, target if staging is None else staging[: layout.size])
            if staging is not None:
                target.copy_(staging[: layout.size])
            placed += [replace(p, offsets=tuple(at + o for o in p.offsets)) for p in layout.placed]
            at += layout.size
        loaded.append(WeightBuffer(buffer, tuple(placed)))
    return loaded
