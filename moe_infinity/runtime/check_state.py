"""The C core trusts a step's state memory, so it is checked against the ops first."""

from collections.abc import Iterator

from moe_infinity.kernels.native import require
from moe_infinity.model import ops
from moe_infinity.model.spec import ModelSpec
from moe_infinity.runtime.program import Weights
from moe_infinity.state import kinds
from moe_infinity.state.kinds import ENTRIES, KEYS, TAILS, VALUES
from moe_infinity.state.layout import StateLayout
from moe_infinity.state.paging import PAGE_SIZE


def pools_used(spec: ModelSpec, weights: Weights, layout: StateLayout) -> set[int]:
    """Raises ValueError unless the ops would stay inside their pages and slots."""
    pools, choices = set(), 1
    for op in spec.ops:
        choices = op.choices if isinstance(op, ops.Indexer) else choices
        if getattr(op, "most_seen", 0):
            require(choices in (1, getattr(op, "kv_heads", 1)), "a choice for each KV head")
        for name, shape in _states(op, weights):
            location = layout.locations.get((getattr(op, "layer", 0), name))
            require(bool(location and location.field.shape == shape), f"{name} of its shape")
            assert location
            paging = layout.pools[location.pool].paging
            if isinstance(op, ops.Compress) and not paging.in_place:
                require(paging.group == op.group, "an entry for each group")
            if isinstance(op, ops.Indexer):
                require(op.spread in (1, paging.group), "entries that stand for their groups")
            pools.add(location.pool)
    return pools


def _states(op: ops.Op, weights: Weights) -> Iterator[tuple[str, tuple[int, ...]]]:
    match op:
        case ops.Attention():
            yield KEYS, (op.kv_heads, PAGE_SIZE, op.head_size)
            yield VALUES, (op.kv_heads, PAGE_SIZE, op.value_size)
        case ops.LatentAttention():
            yield KEYS, (1, PAGE_SIZE, len(weights[op.latent_norm.weight]))
            yield VALUES, (1, PAGE_SIZE, op.rotary_size)
        case ops.CompressedAttention():
            names = KEYS, VALUES, *[ENTRIES[False]] * op.has_entries
            yield from ((name, (1, PAGE_SIZE, op.head_size)) for name in names)
        case ops.Compress():
            yield ENTRIES[op.for_indexer], (1, PAGE_SIZE, op.width)
            angles = 4 * len(weights[op.rope.frequencies]) if op.rope else 0
            row = (
                op.width + angles if op.pooling is ops.Pooling.MEAN else 2 * op.width << op.overlaps
            )
            if op.pooling is not ops.Pooling.NONE:
                yield TAILS[op.for_indexer], (op.group << op.overlaps, row)
        case ops.Indexer():
            yield ENTRIES[True], (1, PAGE_SIZE, op.width)
        case ops.Scan():
            sizes = (op.key_width, op.value_width)[:: -1 if op.rule is ops.Rule.MAMBA_2 else 1]
            yield kinds.CONV_STATE, tuple(weights[op.conv_weights].shape[::-1])
            yield kinds.SCAN_STATE, (op.heads, *sizes)
        case ops.GateNgrams():
            taps, channels = weights[op.conv_weights].shape
            yield kinds.NGRAM_CONV, (channels, (taps - 1) * op.dilation)
