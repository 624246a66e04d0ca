"""Which weights each key of the cache stands for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from moe_infinity.storage.source import LoadUnit


@dataclass(frozen=True)
class PagedLayer:
    """The units that one module pages in: its experts, or the pieces of its one matrix."""

    units: tuple[LoadUnit, ...]
    routed: bool  # only some are needed at each step
    first: int = 0  # the number of its first expert; other ranks have those before


class Directory:
    """A layer is an index into `layers`, and its units have consecutive keys."""

    def __init__(self, layers: Sequence[PagedLayer]) -> None:
        self.units = [unit for layer in layers for unit in layer.units]
        ends = itertools.accumulate((len(layer.units) for layer in layers), initial=0)
        self.keys = [range(*pair) for pair in itertools.pairwise(ends)]
        # Added to an expert's number, this gives its key.
        self.offsets = [keys.start - x.first for keys, x in zip(self.keys, layers, strict=True)]
        self.layer_of = [layer for layer, keys in enumerate(self.keys) for _ in keys]
        routed = [at for at, layer in enumerate(layers) if layer.routed]
        self.trace_rows = {layer: row for row, layer in enumerate(routed)}  # of routed layers only

    def __len__(self) -> int:
        return len(self.units)
