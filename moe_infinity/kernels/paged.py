"""The binding to the C core's attention over paged KV memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from moe_infinity.kernels.abi import ffi, pointer
from moe_infinity.kernels.encodings import FLOAT_ENCODINGS
from moe_infinity.kernels.heads import LatentHeads
from moe_infinity.kernels.matrix import ceil_div
from moe_infinity.kernels.native import allocated, core, floats, require, rows_of

PAGE_SIZE = 16  # as in csrc/ops/attention.h


class Pages:
    """One layer's keys or values, [pages, heads, page size, D], as the C core sees them."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        _, self.heads, self.page_size, self.width = tensor.shape
        require(self.page_size == PAGE_SIZE and tensor.stride(3) == 1, "whole pages of rows")

    @cached_property
    def described(self) -> dict[str, Any]:
        x = self.tensor
        page, head, position = (stride * x.element_size() for stride in x.stride()[:3])
        return {
            "data": pointer(x),
            "type": FLOAT_ENCODINGS[x.dtype],
            "heads": self.heads,
            "width": self.width,
            "page_stride": page,
            "head_stride": head,
            "position_stride": position,
        }


@dataclass(frozen=True)
class AttentionMetadata:
    """What the T tokens of S sequences see. Positions count from the start of a table."""

    tables: Tensor  # int64 [S, pages]: each one's pages, in order
    bounds: Tensor  # int64 [S + 1]: where each one's tokens begin
    starts: Tensor  # int64 [T]: the first position that a token sees
    ends: Tensor  # int64 [T]: one past its own

    def describe(self) -> dict[str, Any]:
        """The C core's `attention_metadata`, without its `places`."""
        pointers = {x: pointer(getattr(self, x)) for x in ("tables", "bounds", "starts", "ends")}
        return pointers | {"table_stride": self.tables.shape[1]}

    def as_arguments(self) -> tuple[Any, dict[str, int]]:
        """That, and the C core's `step_size`."""
        (sequences, pages), tokens = self.tables.shape, len(self.ends)
        size = {"tokens": tokens, "sequences": sequences, "context": pages * PAGE_SIZE}
        size["prefill_context"] = size["context"] * (tokens > sequences)
        return ffi.new("attention_metadata *", self.describe()), size


def store(pages: Pages, x: Tensor, places: Tensor) -> None:
    """Write x[1, heads, T, D] to the int64 `places`: each a page times its size plus a position."""
    x, tokens, target = rows_of(x), places.numel(), ffi.new("pages *", pages.described)
    require(x.shape == (1, pages.heads, tokens, pages.width), "one place per token")
    core().moe_store(target, pointer(x), x.stride(1), x.stride(2), pointer(places), tokens)


def _sinks(sinks: Tensor | None, heads: int) -> Tensor | None:
    require(sinks is None or sinks.numel() == heads, "one sink per head")
    return None if sinks is None else floats(sinks)


def attend(
    query: Tensor,  # [1, heads, T, D]
    keys: Pages,
    values: Pages,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None = None,  # [heads]
    softcap: float | None = None,
    shared_keys: Pages | None = None,  # of one head: the rest of every head's keys
) -> Tensor:
    """[1, T, heads, D]"""
    query = rows_of(query)
    _, heads, tokens, width = query.shape
    key_width, sinks = keys.width + (shared_keys.width if shared_keys else 0), _sinks(sinks, heads)
    require(
        width == key_width and tokens == len(metadata.ends), "a query per token, as wide as a key"
    )
    require(keys.heads == values.heads and heads % keys.heads == 0, "whole groups of heads")
    out = query.new_empty(1, tokens, heads, values.width)
    fields = {
        "keys": keys.described,
        "shared_keys": shared_keys.described if shared_keys else {},
        "values": values.described,
        "queries": pointer(query),
        "sinks": pointer(sinks),
        "heads": heads,
        "head_stride": query.stride(1),
        "token_stride": query.stride(2),
        "out_stride": heads * values.width,
        "scale": scale,
        "softcap": softcap or 0,
    }
    attention = ffi.new("attention *", fields)
    allocated(core().moe_attend(attention, *metadata.as_arguments(), pointer(out)))
    return out


def attend_latent(
    query: Tensor,
    matrices: LatentHeads,
    latents: Pages,
    rotary: Pages,
    metadata: AttentionMetadata,
    scale: float,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    chosen: Tensor | None = None,  # bool [T, positions]: a token sees only those
) -> Tensor:
    """The same, where `matrices` make the keys and values. A key ends in its `rotary` part."""
    queries = floats(query[0].transpose(0, 1))
    tokens, heads, width = queries.shape
    shape = len(metadata.ends), matrices.heads, matrices.key_size + rotary.width
    require((tokens, heads, width) == shape, "a query per token, as wide as a key")
    require(
        (latents.heads, latents.width, rotary.heads) == (1, matrices.rank, 1), "pages of latents"
    )
    sinks, out = _sinks(sinks, heads), queries.new_empty(1, tokens, heads, matrices.value_size)
    scoring = {"sinks": pointer(sinks), "scale": scale, "softcap": softcap or 0}
    described = ffi.new("latent_heads *", matrices.fields | scoring | {"rotary_size": rotary.width})
    seen, size = metadata.as_arguments()
    if chosen is not None:
        words = ceil_div(size["context"], 64)
        bits = np.packbits(
            F.pad(chosen, (0, 64 * words - chosen.shape[1])).numpy(), bitorder="little"
        )
        seen.chosen, seen.chosen_stride = ffi.from_buffer("uint64_t[]", bits), words
        described.most_seen = max(1, int(chosen.sum(dim=1).max()))
    state = ffi.new("layer_state *", [latents.described, rotary.described])
    step = seen, size, pointer(queries), pointer(out)
    allocated(core().moe_attend_latent(described, state, *step))
    return out
