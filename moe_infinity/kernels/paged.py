"""The binding to the C core's attention over paged KV memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.encodings import FLOAT_ENCODINGS
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.native import address, allocated, core, floats, require, rows_of

PAGE_SIZE = 16  # as in csrc/attention.h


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


@dataclass(frozen=True)
class AttentionBlock:
    """The first half of a Llama-style layer. Its tensors are contiguous float32."""

    qkv: WeightBuffer
    output: WeightBuffer
    input_norm: Tensor
    output_norm: Tensor
    qkv_bias: Tensor | None
    output_bias: Tensor | None
    q_norm: Tensor | None  # of each head
    k_norm: Tensor | None
    sinks: Tensor | None
    heads: int
    width: int  # of a head
    gated: bool  # each head's query is followed by a gate for its output
    eps: float
    scale: float
    residual_scale: float
    input_scale: float  # of x in the sum: 1, or 0 on all ranks but one
    pairs_per_angle: float = 0.5  # that are rotated: 1 if a pair's features share their angle

    @cached_property
    def described(self) -> bytes:
        tensors = "input_norm", "output_norm", "q_norm", "k_norm", "sinks"
        numbers = "heads", "width", "gated", "eps", "scale", "residual_scale", "input_scale"
        block = abi.Block(
            qkv=self.qkv.as_linear(self.qkv_bias),
            output=self.output.as_linear(self.output_bias),
            **{name: address(getattr(self, name)) for name in tensors},
            **{name: getattr(self, name) for name in numbers},
        )
        return bytes(block)

    def rotation(self, cos: Tensor, sin: Tensor, tokens: int) -> bytes:
        """The C core's struct, which points into these contiguous float32 tensors."""
        angles = cos.shape[-1]
        pairs = int(angles * self.pairs_per_angle)
        require(cos.numel() == tokens * angles and 2 * pairs <= self.width, "each token's angles")
        turn = abi.Rotation(cos=cos.data_ptr(), sin=sin.data_ptr(), angles=angles, pairs=pairs)
        return bytes(turn)

    def __call__(
        self,
        x: Tensor,  # [1, T, H]
        cos: Tensor,
        sin: Tensor,
        pages: tuple[Pages, Pages],
        places: Tensor,
        reach: Reach,
    ) -> tuple[Tensor, Tensor]:
        """x plus its attention, and that sum's norm. Its keys and values go to `places`."""
        (keys, values), x, cos, sin = pages, floats(x), floats(cos), floats(sin)
        heads = self.heads << self.gated
        require(x.numel() == reach.tokens * self.qkv.inputs, "one place for each token")
        require(keys.width == values.width == self.width, "pages of its own")
        require((heads + 2 * keys.heads) * self.width == self.qkv.outputs, "pages of its own")
        total, normed = torch.empty_like(x), torch.empty_like(x)
        status = core().block(
            block=self.described,
            x=x.data_ptr(),
            rotation=self.rotation(cos, sin, reach.tokens),
            keys=keys.described,
            values=values.described,
            places=places.data_ptr(),
            reach=reach.described,
            total=total.data_ptr(),
            normed=normed.data_ptr(),
        )
        allocated(status)
        return total, normed
