"""Embedding tables, which stay on disk."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.checkpoint.tensors import StoredTensor
from moe_infinity.errors import RequestError
from moe_infinity.kernels.encodings import SCALED_WHOLE
from moe_infinity.kernels.native import RowDecoder
from moe_infinity.storage.source import CheckpointSource


def can_look_up(shards: Sequence[DiskMatrix]) -> bool:
    """Whether each row lies in one piece, and all are decoded alike."""
    first = shards[0].matrix
    has_one_scale = first.encoding in SCALED_WHOLE and first.part_sizes()[1] <= 4
    kinds = {(x.matrix.encoding, x.matrix.cols, x.parts[1:]) for x in shards}
    return len(kinds) == 1 and not first.transposed and (len(shards[0].parts) == 1 or has_one_scale)


class DiskTable:
    """A step needs a few rows of it, so it is never loaded. Its shards lie one below another."""

    def __init__(self, source: CheckpointSource, shards: Sequence[DiskMatrix]) -> None:
        self._source, self._shards = source, shards
        self._firsts = list(itertools.accumulate((x.matrix.rows for x in shards), initial=0))
        self.width, self.row_bytes = shards[0].matrix.cols, shards[0].matrix.row_bytes

    @functools.cached_property
    def _decoder(self) -> RowDecoder:
        with self._source.reading():
            scales = [
                StoredTensor(torch.uint8, (x.size,), x).read() for x in self._shards[0].parts[1:]
            ]
        return RowDecoder(self._shards[0].matrix, *scales)

    @property
    def described(self) -> dict[str, Any]:
        """The C core's `matrix`, for its rows wherever they lie."""
        return self._decoder.fields

    def read_rows(self, ids: Sequence[int]) -> Tensor:
        """As they are stored: a uint8 [len(ids), bytes in a row]."""
        rows, size = sorted(set(ids)), self._firsts[-1]
        for row in rows[:1] + rows[-1:]:
            if not 0 <= row < size:
                raise RequestError(f"token id {row} is outside the vocabulary of {size}")
        data, done = torch.empty(len(rows), self.row_bytes, dtype=torch.uint8), 0
        for at, group in itertools.groupby(rows, lambda row: bisect.bisect(self._firsts, row) - 1):
            own = [row - self._firsts[at] for row in group]
            self._source.read_rows(self._shards[at].parts[0], own, data[done : done + len(own)])
            done += len(own)
        index = {row: at for at, row in enumerate(rows)}
        return data if len(ids) == 1 else data[[index[row] for row in ids]]

    def lookup(self, ids: Sequence[int]) -> Tensor:
        return self._decoder(self.read_rows(ids))

    def embed(self, device: torch.device, dtype: torch.dtype, input: Tensor) -> Tensor:
        return self.lookup(input.flatten().tolist()).view(*input.shape, -1).to(device, dtype)

    def matrix(self) -> Tensor:
        with self._source.reading():
            return torch.cat([shard.read() for shard in self._shards])
