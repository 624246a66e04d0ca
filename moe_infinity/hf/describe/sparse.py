"""What a mixer with an indexer or a compressor might be. Their projections lie beside its own."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from moe_infinity.hf.describe.parts import Parts, parts_of, require
from moe_infinity.model import ops

_DEEPSEEK = {"wq_b", "wk", "k_norm", "weights_proj"}
_POOLING = {"index_kpool_compress_ape", "index_kpool_compress_gate"}
_QWEN = {"index_qk_proj", "q_layernorm", "k_layernorm"}
_MINIMAX = {"q_proj", "k_proj", "q_norm", "k_norm"}
COMPRESSED_PARTS = {"q_a_proj", "q_a_norm", "q_b_proj", "kv_proj", "kv_norm", "sinks"}
COMPRESSED_PARTS |= {"o_a_proj", "o_b_proj"}

Ropes = Sequence[ops.Rope | None]


@dataclass(frozen=True)
class Indexing:
    """What a mixer's indexer adds to it."""

    of_input: tuple[Any, ...] = ()  # linear layers
    of_query: tuple[Any, ...] = ()  # those that take the query's low rank
    most_seen: int = 0
    indexer: Any = None

    def candidates(
        self, parts: Parts, column: int, rope: ops.Rope | None
    ) -> Iterator[list[ops.Op]]:
        """Its projections' outputs begin at `column`. `rope` is the mixer's own."""
        if self.indexer is None:
            yield []
        elif parts_of(self.indexer) == _QWEN:
            yield _qwen(parts, self.indexer, column, rope)
        elif parts_of(self.indexer) == _MINIMAX:
            yield _minimax(parts, self.indexer, column, rope)
        elif rope is None:
            yield _deepseek(parts, self.indexer, column, None)
        else:
            for pairing in dict.fromkeys((rope.pairing, *ops.Pairing)):
                yield _deepseek(parts, self.indexer, column, replace(rope, pairing=pairing))


def indexing_of(parts: Parts, mixer: Any) -> Indexing:
    indexer = getattr(mixer, "indexer", None)
    if indexer is None:
        if not getattr(mixer, "skip_topk", False):
            return Indexing()
        return Indexing(most_seen=mixer.config.index_topk + mixer.config.index_group_size - 1)
    if parts_of(indexer) == _QWEN:
        most = indexer.token_budget + indexer.compress_ratio - 1
        return Indexing((indexer.index_qk_proj,), (), most, indexer)
    if parts_of(indexer) == _MINIMAX:
        most = indexer.topk_blocks * indexer.block_size
        return Indexing((indexer.q_proj, indexer.k_proj), (), most, indexer)
    require(parts_of(indexer) in (_DEEPSEEK, _DEEPSEEK | _POOLING), "a known indexer")
    require(
        getattr(indexer, "index_kpool_always_select_tail", True), "one that sees the last tokens"
    )
    gates = (
        [parts.as_linear(indexer, "index_kpool_compress_gate")]
        if parts_of(indexer) > _POOLING
        else []
    )
    most = indexer.index_topk + getattr(indexer, "index_kpool", 1) - 1
    return Indexing((indexer.weights_proj, indexer.wk, *gates), (indexer.wq_b,), most, indexer)


def _deepseek(parts: Parts, module: Any, column: int, rope: ops.Rope | None) -> list[ops.Op]:
    """Queries, their weights, a key, and any gates for it."""
    layer, heads, width, norm = module.layer_idx, module.n_heads, module.head_dim, module.k_norm
    weights, group = column + heads * width, getattr(module, "index_kpool", 1)
    require(type(norm) is nn.LayerNorm, "a LayerNorm")
    weight, bias = (parts.name(norm, name, getattr(norm, name)) for name in ("weight", "bias"))
    key_norm = ops.LayerNorm(weight, bias, norm.eps)
    compress = ops.Compress(layer, weights + heads, width, key_norm=key_norm, rope=rope)
    if parts_of(module) > _POOLING:
        bias = parts.name(module, "position_bias", module.index_kpool_compress_ape)
        compress = replace(compress, pooling=ops.Pooling.GATED, group=group, position_bias=bias)
    budget = module.index_topk // group
    return [compress, ops.Indexer(layer, column, heads, width, budget, weights, None, rope, group)]


def _qwen(parts: Parts, module: Any, column: int, rope: ops.Rope | None) -> list[ops.Op]:
    """Queries, and a key."""
    layer, heads, width = module.layer_idx, module.index_n_heads, module.index_head_dim
    group, q_norm, k_norm = (
        module.compress_ratio,
        *map(parts.norm, (module.q_layernorm, module.k_layernorm)),
    )
    compress = ops.Compress(
        layer, column + heads * width, width, pooling=ops.Pooling.MEAN, group=group
    )
    budget = module.token_budget // group
    return [
        replace(compress, entry_norm=k_norm, rope=rope),
        ops.Indexer(layer, column, heads, width, budget, norm=q_norm, rope=rope, spread=group),
    ]


def _minimax(parts: Parts, module: Any, column: int, rope: ops.Rope | None) -> list[ops.Op]:
    """Queries, and a key."""
    layer, heads, width = module.layer_idx, module.num_heads, module.head_dim
    q_norm, k_norm = map(parts.norm, (module.q_norm, module.k_norm))
    indexer = ops.Indexer(layer, column, heads, width, module.topk_blocks, norm=q_norm, rope=rope)
    return [
        ops.Compress(layer, column + heads * width, width, entry_norm=k_norm, rope=rope),
        replace(indexer, block=module.block_size, last_blocks=module.local_blocks),
    ]


def compressed(parts: Parts, mixer: Any, ropes: Ropes) -> Iterator[list[ops.Op]]:
    """DeepSeek-V4's. Its input has queries; the indexer's, and their weights; each compressor's
    keys and gates; and its own head."""
    indexer = getattr(mixer.compressor, "indexer", None)
    compressors = [each for each in (mixer.compressor, indexer) if each is not None]
    pooled = [x for each in compressors for x in (each.kv_proj, each.gate_proj)]
    of_query, weights = ([indexer.q_b_proj], [indexer.scorer.weights_proj]) if indexer else ([], [])
    query = parts.whole_linear(mixer.q_b_proj, *of_query)
    projections = [
        *parts.linear(mixer.q_a_proj, *weights, *pooled, mixer.kv_proj),
        ops.LowRank(0, mixer.q_a_proj.out_features, query, parts.norm(mixer.q_a_norm)),
    ]
    widths = [
        query.outputs + sum(x.out_features for x in weights),
        *(x.out_features for x in pooled),
    ]
    columns, size = [*itertools.accumulate(widths)][::2], mixer.head_dim
    output = [*parts.linear(mixer.o_a_proj), *parts.linear(mixer.o_b_proj)]
    for rope in (
        replace(x, trailing=True) for x in ropes if x and x.pairing is ops.Pairing.NEIGHBOURS
    ):
        indexing: list[ops.Op] = [
            _compress(parts, each, column, each is indexer, rope)
            for each, column in zip(compressors, columns, strict=False)
        ]
        if indexer:
            sizes = indexer.num_heads, indexer.head_dim, indexer.index_topk
            first = mixer.q_b_proj.out_features
            indexing.append(ops.Indexer(mixer.layer_idx, first, *sizes, query.outputs, rope=rope))
        attention = ops.CompressedAttention(
            layer=mixer.layer_idx,
            heads=mixer.num_heads,
            head_size=size,
            scale=mixer.scaling,
            rope=rope,
            q_norm=parts.norm(mixer.q_b_norm, size),
            kv_norm=parts.norm(mixer.kv_norm),
            sinks=parts.name(mixer, "sinks", mixer.sinks),
            has_entries=bool(compressors),
            most_seen=indexer.index_topk if indexer else 0,
        )
        yield [*projections, *indexing, attention, *output]


def _compress(
    parts: Parts, module: Any, column: int, for_indexer: bool, rope: ops.Rope
) -> ops.Compress:
    return ops.Compress(
        layer=module.layer_idx,
        column=column,
        width=module.head_dim,
        for_indexer=for_indexer,
        pooling=ops.Pooling.GATED,
        group=module.compress_rate,
        overlaps=module.kv_proj.out_features > module.head_dim,
        position_bias=parts.name(module, "position_bias", module.position_bias),
        entry_norm=parts.norm(module.kv_norm),
        rope=rope,
    )


@contextlib.contextmanager
def choosing_one(mixer: nn.Module, sequence: list[ops.Op]) -> Iterator[list[ops.Op]]:
    """A trial is far shorter than an indexer's budget. Inside, the mixer's indexer chooses one
    entry, and so do the ops that this gives."""
    (op,) = (op for op in sequence if isinstance(op, ops.Indexer))
    (module,) = (x for path, x in mixer.named_modules() if path.endswith("indexer"))
    settings = {"token_budget" if parts_of(module) == _QWEN else "index_topk": op.spread}
    choosy = replace(op, budget=1)
    if op.block:
        choosy = replace(op, budget=1 + op.last_blocks, block=2)
        settings = {"topk_blocks": choosy.budget, "block_size": choosy.block}
    usual = {name: getattr(module, name) for name in settings}
    vars(module).update(settings)
    try:
        yield [choosy if each is op else each for each in sequence]
    finally:
        vars(module).update(usual)
