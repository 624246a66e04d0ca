"""The binding to the C core's attention over paged KV memory."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moe_infinity.kernels import abi
from moe_infinity.kernels.matrix import FLOAT_ENCODINGS, WeightBuffer
from moe_infinity.kernels.native import address, allocated, core, floats, require


class Pages:
    """One layer's keys or values, [pages, heads, page size, D], as the C core sees them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _, self.heads, self.page_size, self.width = tensor.shape
        require(tensor[0, 0].is_contiguous(), "each head's page in one piece")

    @cached_property
    def described(self) -> bytes:
        x = self.tensor
        pages = abi.Pages(
            data=x.data_ptr(),
            type=FLOAT_ENCODINGS[x.dtype],
            heads=self.heads,
            page_size=self.page_size,
            width=self.width,
            page_stride=x.stride(0) * x.element_size(),
            head_stride=x.stride(1) * x.element_size(),
        )
        return bytes(pages)


@dataclass(frozen=True)
class Decoding:
    """S sequences that each add one token. Positions count from the start of a sequence's table."""

    tables: Tensor  # int64 [S, pages]: each one's pages, in order
    starts: Tensor  # int64 [S]: the first position that the new token sees
    ends: Tensor  # int64 [S]: one past the new token

    @cached_property
    def sequences(self) -> int:
        return len(self.ends)

    @cached_property
    def described(self) -> bytes:
        decoding = abi.Decoding(
            tables=self.tables.data_ptr(),
            starts=self.starts.data_ptr(),
            ends=self.ends.data_ptr(),
            table_stride=self.tables.stride(0),
            sequences=self.sequences,
        )
        return bytes(decoding)


def _heads(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 and x.stride(3) == 1 else floats(x)


def store(pages: Pages, x: Tensor, places: Tensor) -> None:
    """Write x[1, heads, T, D] to the int64 `places`: each a page times its size plus a position."""
    x, tokens = _heads(x), places.numel()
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
    query: Tensor,  # [1, heads, T, D]; its first S tokens are used
    keys: Pages,
    values: Pages,
    decoding: Decoding,
    scale: float,
    sinks: Tensor | None = None,  # [heads]
) -> Tensor:
    """Attention for S sequences that each add one token: [1, S, heads, D]."""
    query, sequences = _heads(query), decoding.sequences
    _, heads, tokens, width = query.shape
    require(width == keys.width and tokens >= sequences, "a query per sequence, as wide as a key")
    require(keys.heads == values.heads and heads % keys.heads == 0, "whole groups of heads")
    if sinks is not None:
        sinks = floats(sinks)
        require(sinks.numel() == heads, "one sink per head")
    out = query.new_empty(1, sequences, heads, values.width)
    status = core().attend(
        keys=keys.described,
        values=values.described,
        decoding=decoding.described,
        q=query.data_ptr(),
        heads=heads,
        head_stride=query.stride(1),
        token_stride=query.stride(2),
        scale=scale,
        sinks=address(sinks),
        out=out.data_ptr(),
        threads=torch.get_num_threads(),
    )
    allocated(status)
    return out


@dataclass(frozen=True)
class AttentionBlock:
    """The first half of a Llama-style layer: `project`, attention, `finish`. When every sequence
    adds one token, `decode` is all three in one call. Its tensors are contiguous float32."""

    qkv: WeightBuffer
    output: WeightBuffer
    input_norm: Tensor
    output_norm: Tensor
    qkv_bias: Tensor | None
    output_bias: Tensor | None
    q_norm: Tensor | None  # of each head
    k_norm: Tensor | None
    heads: int
    width: int  # of a head
    eps: float
    scale: float
    residual_scale: float
    input_scale: float  # of x in the sum: 1, or 0 on all ranks but one

    @cached_property
    def _described(self) -> bytes:
        block = abi.Block(
            qkv=self.qkv.described,
            output=self.output.described,
            input_norm=address(self.input_norm),
            output_norm=address(self.output_norm),
            qkv_bias=address(self.qkv_bias),
            output_bias=address(self.output_bias),
            q_norm=address(self.q_norm),
            k_norm=address(self.k_norm),
            qkv_count=len(self.qkv.placed),
            output_count=len(self.output.placed),
            hidden=self.qkv.inputs,
            heads=self.heads,
            width=self.width,
            eps=self.eps,
            scale=self.scale,
            residual_scale=self.residual_scale,
            input_scale=self.input_scale,
        )
        return bytes(block)

    def _check(self, x: Tensor, cos: Tensor, keys: Pages, values: Pages, tokens: int) -> None:
        require(x.numel() == tokens * self.qkv.inputs, "one place for each token")
        require(cos.numel() == tokens * self.width, "an angle for each feature of a head")
        require(keys.width == values.width == self.width, "pages of its own")
        heads = self.heads + keys.heads + values.heads
        require(heads * self.width == self.qkv.outputs, "pages of its own")

    def project(
        self, x: Tensor, cos: Tensor, sin: Tensor, keys: Pages, values: Pages, places: Tensor
    ) -> Tensor:
        """Store the keys and values of x[1, T, H], and return its queries, [1, heads, T, D]."""
        x, cos, sin, tokens = floats(x), floats(cos), floats(sin), places.numel()
        self._check(x, cos, keys, values, tokens)
        qkv = x.new_empty(1, tokens, self.qkv.outputs // self.width, self.width)
        status = core().block_project(
            block=self._described,
            x=x.data_ptr(),
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
            keys=keys.described,
            values=values.described,
            places=places.data_ptr(),
            tokens=tokens,
            qkv=qkv.data_ptr(),
            threads=torch.get_num_threads(),
        )
        allocated(status)
        return qkv[:, :, : self.heads].transpose(1, 2)

    def finish(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """From attention's [1, T, heads, D]: x plus its projection, and that sum's norm."""
        x, attended, tokens = floats(x), floats(attended), x.numel() // self.qkv.inputs
        require(attended.numel() == tokens * self.output.inputs, "attention for each token")
        total, normed = torch.empty_like(x), torch.empty_like(x)
        status = core().block_finish(
            block=self._described,
            x=x.data_ptr(),
            attended=attended.data_ptr(),
            tokens=tokens,
            total=total.data_ptr(),
            normed=normed.data_ptr(),
            threads=torch.get_num_threads(),
        )
        allocated(status)
        return total, normed

    def decode(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Pages,
        values: Pages,
        places: Tensor,
        decoding: Decoding,
    ) -> tuple[Tensor, Tensor]:
        x, cos, sin = floats(x), floats(cos), floats(sin)
        self._check(x, cos, keys, values, decoding.sequences)
        total, normed = torch.empty_like(x), torch.empty_like(x)
        status = core().block_decode(
            block=self._described,
            x=x.data_ptr(),
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
            keys=keys.described,
            values=values.described,
            places=places.data_ptr(),
            decoding=decoding.described,
            total=total.data_ptr(),
            normed=normed.data_ptr(),
            threads=torch.get_num_threads(),
        )
        allocated(status)
        return total, normed
