"""How a flat batch enters a reference model: through three of transformers' seams.

The cache writes to our pages, the attention function reads them, and the mask function only notes
what mask was asked for.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from moe_infinity.hf.fallback.chunk_cache import Chunk, ChunkCache
from moe_infinity.kernels.heads import LatentHeads, can_cut
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.paged import attend_latent
from moe_infinity.runtime.attention import Scoring, attend, attend_absorbed
from moe_infinity.runtime.projections import Resident, Sharded
from moe_infinity.state.batch import Batch, Segment
from moe_infinity.state.paging import Paging

FLAT = "moe_infinity_flat"  # the name of this attention implementation
_STORED_AS = "stored_as"  # set on keys that are in the pages: their batch and layer


@dataclass(frozen=True, slots=True)
class MaskRequest:
    """Passed where a mask would be: the arguments that transformers would have built it from."""

    arguments: dict[str, Any]

    @property
    def window(self) -> int:
        return self.arguments.get("local_size") or 0


class FlatCache:
    """The `cache` of a flat forward pass."""

    layers = ()

    def __init__(self, batch: Batch, chunk_tokens: int) -> None:
        self.batch, self._chunk_tokens = batch, chunk_tokens
        self.shared: dict[int, Any] = {}  # by `Chunk.at`: keys and values that layers pass on

    def get_seq_length(self, *_: object, **__: object) -> int:
        return 0

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: object) -> tuple[int, int]:
        """Bloom makes its ALiBi slopes this long."""
        return max(segment.end for segment in self.batch.segments), 0

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        self.batch.store(layer, keys, values)
        setattr(keys, _STORED_AS, (self.batch, layer))
        return keys, values

    @functools.cached_property
    def chunks(self) -> list[Chunk]:
        """The segments, cut where a snapshot is due, and to bound a reference mixer's memory."""
        chunks = []
        for segment, at in zip(self.batch.segments, self.batch.bounds, strict=False):
            cuts = sorted({segment.begin, *segment.snapshots, segment.end})
            for first, last in itertools.pairwise(cuts):
                for begin in range(first, last, self._chunk_tokens):
                    end = min(begin + self._chunk_tokens, last)
                    chunks.append(Chunk(segment, begin, end, at + begin - segment.begin))
        return chunks


class UnreadChunkCache(ChunkCache):
    """It leaves keys and values in their pages, and gives the mixer only their shapes."""

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        chunk, length = self._chunks[0], self.get_mask_sizes(0, layer_idx)[0]
        tokens = self._batch.tokens[chunk.at : chunk.at + chunk.end - chunk.begin]
        batch = Batch([Segment(tokens, chunk.begin, chunk.segment.spans)], self._batch.memory)
        batch.store(layer_idx, keys, values)
        keys, values = (x[:, :, :1].expand(-1, -1, length, -1) for x in (keys, values))
        setattr(keys, _STORED_AS, (batch, layer_idx))
        return keys, values


class Expansion:
    """In place of MLA's `expand_kv`: in a flat batch, it leaves the expanding to attention."""

    def __init__(self, module: Any) -> None:
        self.reference, self._layer = module.expand_kv, getattr(module, "kv_b_proj", None)
        self._kept: LatentHeads | None = None
        # What the C core allocates: a base, and bytes for each position of a prefill.
        self.scratch: tuple[int, int] | None = None

    def __call__(self, latent: Tensor, rotary: Tensor) -> Any:
        return (latent, rotary) if hasattr(latent, _STORED_AS) else self.reference(latent, rotary)

    def attend(
        self, batch: Batch, layer: int, query: Tensor, how: Scoring, chosen: Tensor | None
    ) -> Tensor:
        latents, rotary = batch.memory.attention[layer]
        heads = batch.native and self._heads(query.shape[1], query.shape[3] - rotary.width)
        if not heads:
            marks, y = None if chosen is None else [chosen], None
            if batch.memory.gpu and (weights := self._resident()):
                y = attend_absorbed(batch, layer, query, how, weights, marks)
            return attend(batch, layer, query, how, self.reference, marks) if y is None else y
        self.scratch = self.scratch or heads.scratch_bytes(rotary.width)
        scoring = how.scale, how.sinks, how.softcap
        return attend_latent(query, heads, latents, rotary, batch.metadata(layer), *scoring, chosen)

    def _resident(self) -> WeightBuffer | None:
        if self._layer is None or self._layer.bias is not None:
            return None
        backing = getattr(self._layer.weight, "backing", None)
        return backing.weights if isinstance(backing, Resident) else None

    def _heads(self, heads: int, key_width: int) -> LatentHeads | None:
        """Weights whose heads cannot be told apart where they lie are copied for each call."""
        if self._kept or self._layer is None or self._layer.bias is not None:
            return self._kept
        if (weights := self._resident()) and can_cut(weights, heads, key_width):
            self._kept = LatentHeads(weights, heads, key_width)
            return self._kept
        if isinstance(getattr(self._layer.weight, "backing", None), Sharded):
            return None
        return LatentHeads(WeightBuffer.of(self._layer.weight.clone()), heads, key_width)


def _flat_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRequest | Tensor,
    *,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    batch, layer = getattr(key, _STORED_AS)  # fails if the layer changed its keys after caching
    chosen = None
    if isinstance(attention_mask, Tensor):  # an indexer's, with zeros for what a token sees
        ((chosen,),) = attention_mask == 0
        is_right = hasattr(module, "expand_kv") and batch.paging(layer) == Paging()
    else:
        is_plain = not attention_mask.arguments.get("use_vmap")
        is_right = is_plain and attention_mask.window == getattr(batch.paging(layer), "size", 0)
    if not is_right:
        raise NotImplementedError("a layer's mask is not that of its cache")
    how = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, s_aux, softcap)
    if (expansion := getattr(module, "expand_kv", None)) is None:
        return attend(batch, layer, query, how), None
    return expansion.attend(batch, layer, query, how, chosen), None


def _flat_mask(**arguments: Any) -> MaskRequest:
    return MaskRequest(arguments)


AttentionInterface.register(FLAT, _flat_attention)
AttentionMaskInterface.register(FLAT, _flat_mask)


def switch_attention(config: Any, name: str) -> str:
    """Returns the implementation that was in use. The config's own setter is slow, and recurses."""
    values = vars(config)
    before: str = values["_attn_implementation_internal"]
    values["_attn_implementation_internal"] = name
    return before
