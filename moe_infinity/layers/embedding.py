"""Embedding tables, which stay on disk."""

import functools
from collections.abc import Callable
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

    def lookup(self, ids: Tensor) -> Tensor:
        table, wanted = self.stored.matrix, ids.flatten().tolist()
        index = {row: at for at, row in enumerate(dict.fromkeys(wanted))}
        for row in index:
            if not 0 <= row < table.rows:
                raise RequestError(f"token id {row} is outside the vocabulary of {table.rows}")
        data = torch.empty(len(index), table.row_bytes, dtype=torch.uint8)
        self.source.read_rows(self.stored.parts[0], list(index), data)
        rows = self._decode(data)
        if len(index) < len(wanted):
            rows = rows[[index[row] for row in wanted]]
        return rows.view(*ids.shape, table.cols)

    def embed(self, device: torch.device, dtype: torch.dtype, input: Tensor) -> Tensor:
        return self.lookup(input).to(device, dtype)

    def matrix(self) -> Tensor:
        with self.source.reading():
            return self.stored.read()
