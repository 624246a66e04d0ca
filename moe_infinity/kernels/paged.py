"""The binding to the C core's attention over paged KV memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.encodings import FLOAT_ENCODINGS
from moe_infinity.kernels.native import address, allocated, core, floats, require, rows_of

PAGE_SIZE = 16  # as in csrc/ops/attention.h


class Pages:
    """One layer's keys or values, [pages, heads, page size, D], as the C core sees them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _, self.heads, self.page_size, self.width = tensor.shape
        require(self.page_size == PAGE_SIZE and tensor.stride(3) == 1, "whole pages of rows")

    @cached_property
    def struct(self) -> Any:
        x = self.tensor
        page, head, position = (stride * x.element_size() for stride in x.stride()[:3])
        return abi.Pages(
            data=x.data_ptr(),
            type=FLOAT_ENCODINGS[x.dtype],
            heads=self.heads,
            width=self.width,
            page_stride=page,
            head_stride=head,
            position_stride=position,
        )

    @cached_property
    def described(self) -> bytes:
        return bytes(self.struct)


@dataclass(frozen=True)
class Reach:
    """What the T tokens of S sequences see. Positions count from the start of a table."""

    tables: Tensor  # int64 [S, pages]: each one's pages, in order
    bounds: Tensor  # int64 [S + 1]: where each one's tokens begin
    starts: Tensor  # int64 [T]: the first position that a token sees
    ends: Tensor  # int64 [T]: one past its own

    @cached_property
    def tokens(self) -> int:
        return len(self.ends)

    @cached_property
    def described(self) -> bytes:
        pointers = {x: getattr(self, x).data_ptr() for x in ("tables", "bounds", "starts", "ends")}
        sequences, most_pages = self.tables.shape
        return bytes(abi.Reach(**pointers, table_stride=most_pages, sequences=sequences))


def store(pages: Pages, x: Tensor, places: Tensor) -> None:
    """Write x[1, heads, T, D] to the int64 `places`: each a page times its size plus a position."""
    x, tokens = rows_of(x), places.numel()
    require(x.shape == (1, pages.heads, tokens, pages.width), "one place per token")
    core().store(
        pages=pages.described,
        x=x.data_ptr(),
        head_stride=x.stride(1),
        token_stride=x.stride(2),
        places=places.data_ptr(),
        tokens=tokens,
    )


def attend(
    query: Tensor,  # [1, heads, T, D]
    keys: Pages,
    values: Pages,
    reach: Reach,
    scale: float,
    sinks: Tensor | None = None,  # [heads]
    softcap: float | None = None,
    shared_keys: Pages | None = None,  # of one head: the rest of every head's keys
) -> Tensor:
    """[1, T, heads, D]"""
    query = rows_of(query)
    _, heads, tokens, width = query.shape
    key_width = keys.width + (shared_keys.width if shared_keys else 0)
    require(width == key_width and tokens == reach.tokens, "a query per token, as wide as a key")
    require(keys.heads == values.heads and heads % keys.heads == 0, "whole groups of heads")
    if sinks is not None:
        sinks = floats(sinks)
        require(sinks.numel() == heads, "one sink per head")
    attention = abi.Attention(
        keys=keys.struct,
        shared_keys=shared_keys.struct if shared_keys else abi.Pages(),
        values=values.struct,
        queries=query.data_ptr(),
        sinks=address(sinks),
        heads=heads,
        head_stride=query.stride(1),
        token_stride=query.stride(2),
        scale=scale,
        softcap=softcap or 0,
    )
    out = query.new_empty(1, tokens, heads, values.width)
    allocated(core().attend(attention=bytes(attention), reach=reach.described, out=out.data_ptr()))
    return out
