"""The binding to the GPU's programs. Nothing here waits for the device."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from gguf.quants import IQ4_NL
from torch import Tensor

from moe_infinity.kernels.device import products
from moe_infinity.kernels.device.products import Job
from moe_infinity.kernels.encodings import TRAITS, Encoding, grid_of
from moe_infinity.kernels.matrix import PARTS, BufferMatrix, WeightBuffer, ceil_div
from moe_infinity.kernels.native import floats, require
from moe_infinity.kernels.paged import AttentionMetadata, Pages
from moe_infinity.kernels.reference import Kernels

_TILE = 64


class Variant(NamedTuple):
    """What a program is compiled for. Matrices that agree in it share a launch."""

    encoding: int
    transposed: bool
    scale_type: int
    reordered: bool
    aligned: bool

    @classmethod
    def of(cls, placed: BufferMatrix, start: int) -> "Variant":
        m, aligned = placed.matrix, all((start + at) % 4 == 0 for at in placed.offsets)
        return cls(
            m.encoding.value, m.transposed, m.scale_type.value, len(placed.sizes) == 4, aligned
        )


def _parts(placed: BufferMatrix, start: int) -> dict[str, int]:
    return {name: start + at for name, at in zip(PARTS, placed.offsets, strict=False)}


@functools.cache
def _grid(encoding: int, device: torch.device) -> Tensor:
    """The table that an IQ encoding looks its quants up in. The others ignore it."""
    own = grid_of(Encoding(encoding))
    table = torch.tensor(IQ4_NL.kvalues, dtype=torch.int8) if own is None else own
    return table.view(torch.uint8).to(device)


class DeviceKernels(Kernels):
    name = "Triton-language kernels"

    def linear(self, x: Tensor, weights: WeightBuffer, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = self.grouped(rows, [weights], [len(rows)]).view(*x.shape[:-1], weights.outputs)
        return y if bias is None else y.add_(bias)

    def grouped(self, x: Tensor, weights: Sequence[WeightBuffer], counts: Sequence[int]) -> Tensor:
        """The weights' buffers are all views of one tensor."""
        x, base, width = floats(x), weights[0].buffer, weights[0].outputs
        require(x.shape == (sum(counts), weights[0].inputs), "as many inputs as the matrix has")
        launches: dict[Variant, list[Job]] = defaultdict(list)
        for each, count, end in zip(weights, counts, itertools.accumulate(counts), strict=True):
            require((each.inputs, each.outputs) == (x.shape[1], width), "experts of one shape")
            start, column = int(each.buffer.storage_offset()), 0
            for placed in each.placed:
                m = placed.matrix
                job = Job(
                    first_token=end - count,
                    tokens=count,
                    first_output=column,
                    rows=m.rows,
                    cols=m.cols,
                    scale_rows=m.scale_rows,
                    scale_cols=m.scale_cols,
                    zero_offset=m.zero_offset,
                    block_bytes=TRAITS[m.encoding].size,
                    row_bytes=m.row_bytes,
                    size=placed.sizes[0],
                    **_parts(placed, start - int(base.storage_offset())),
                )
                launches[Variant.of(placed, start)].append(job)
                column += m.outputs
        y, tokens = x.new_empty(len(x), width), 16 if max(counts) <= 32 else 64
        for variant, jobs in launches.items() if len(x) else ():
            widest = max(job.cols if variant.transposed else job.rows for job in jobs)
            launch = ceil_div(widest, _TILE), ceil_div(max(counts), tokens), len(jobs)
            table = torch.tensor(jobs).to(x.device, non_blocking=True)
            grid = _grid(variant.encoding, x.device)
            products.multiply[launch](
                x, y, base, grid, table, x.shape[1], width, *variant, tokens, _TILE
            )
        return y

    def attend(
        self,
        query: Tensor,
        keys: Pages,
        values: Pages,
        metadata: AttentionMetadata,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """As `paged.attend`, for sequences that each add one token."""
        (sequences, most_pages), heads = metadata.tables.shape, query.shape[1]
        query = floats(query[0, :, :sequences].transpose(0, 1))
        require(query.shape == (sequences, heads, keys.width), "a query for each sequence")
        require(keys.tensor.stride(0) == values.tensor.stride(0), "keys and values in one page")
        out = query.new_empty(1, sequences, heads, values.width)
        products.attend[sequences, heads](
            query=query,
            keys=keys.tensor,
            values=values.tensor,
            tables=metadata.tables,
            starts=metadata.starts,
            ends=metadata.ends,
            sinks=query.new_full((heads,), -torch.inf) if sinks is None else floats(sinks),
            out=out,
            most_pages=most_pages,
            page_stride=keys.tensor.stride(0),
            scale=scale,
            GROUP=heads // keys.heads,
            KEY=keys.width,
            VALUE=values.width,
            WIDTH=1 << (max(keys.width, values.width) - 1).bit_length(),
            PAGE=keys.page_size,
        )
        return out
