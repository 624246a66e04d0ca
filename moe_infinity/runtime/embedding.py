"""Embedding tables, which stay on disk."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.errors import RequestError
from moe_infinity.kernels.native import row_decoder
from moe_infinity.storage.source import CheckpointSource


@dataclass(frozen=True)
class DiskTable:
    """An embedding table. A step needs a few rows of it, so it is never loaded."""

    source: CheckpointSource
    stored: DiskMatrix

    @functools.cached_property
    def _decode(self) -> Callable[[Tensor], Tensor]:
        return row_decoder(self.stored.matrix)

    def read_rows(self, ids: Sequence[int]) -> Tensor:
        """As they are stored: a uint8 [len(ids), bytes in a row]."""
        table, index = self.stored.matrix, {row: at for at, row in enumerate(dict.fromkeys(ids))}
        for row in index:
            if not 0 <= row < table.rows:
                raise RequestError(f"token id {row} is outside the vocabulary of {table.rows}")
        data = torch.empty(len(index), table.row_bytes, dtype=torch.uint8)
        self.source.read_rows(self.stored.parts[0], list(index), data)
        return data if len(index) == len(ids) else data[[index[row] for row in ids]]

    def lookup(self, ids: Sequence[int]) -> Tensor:
        return self._decode(self.read_rows(ids))

    def embed(self, device: torch.device, dtype: torch.dtype, input: Tensor) -> Tensor:
        return self.lookup(input.flatten().tolist()).view(*input.shape, -1).to(device, dtype)

    def matrix(self) -> Tensor:
        with self.source.reading():
            return self.stored.read()
