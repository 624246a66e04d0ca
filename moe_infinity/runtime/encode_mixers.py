"""The fields of the C core's mixers. `inputs` is the width of an op's input."""

import torch

from moe_infinity.kernels.heads import LatentHeads
from moe_infinity.kernels.native import require
from moe_infinity.model import ops
from moe_infinity.runtime.fields import Fields, WeightFields, own

_SCORED_TOGETHER = 256  # an indexer's entries


def attention(op: ops.Attention, inputs: int, c: WeightFields) -> Fields:
    size, values = op.head_size, op.kv_heads * op.value_size * (not op.values_are_keys)
    keys_end = ((op.heads << op.gated) + op.kv_heads) * size
    require(inputs >= keys_end + values, "inputs for each head")
    require(not op.heads % op.kv_heads, "whole groups of heads")
    is_plain = not (op.gated or op.values_are_keys or op.v_norm)
    require(is_plain or op.value_size == size, "values as wide as keys")
    sizes = "layer", "heads", "kv_heads", "head_size", "value_size", "most_seen"
    fields = own(op, *sizes, "gated", "values_are_keys", "scale", "value_scale")
    if norms := [norm for norm in (op.q_norm, op.k_norm, op.v_norm) if norm]:
        require(len({norm.eps for norm in norms}) == 1, "norms that are alike")
        each = len(c.weights[norms[0].weight]) == size
        require(each or not (op.gated or op.values_are_keys), "a norm for each head")
        heads = {
            "q_norm": 1 if each else op.heads,
            "k_norm": 1 if each else op.kv_heads,
            "v_norm": 1,
        }
        for name, count in heads.items():
            fields[name] = c.floats(getattr(getattr(op, name), "weight", None), count * size)
        fields |= {"norms_heads": each, "eps": norms[0].eps}
    return fields | {
        "sinks": c.floats(op.sinks, op.heads),
        "rope": c.rope(op.rope, size),
        "temperature": _temperature(op.temperature),
    }


def _temperature(op: ops.Temperature | None) -> Fields:
    require(op is None or op.length > 0, "a temperature's length")
    return vars(op) if op else {}


def latent_attention(op: ops.LatentAttention, inputs: int, c: WeightFields) -> Fields:
    c.kept.append(heads := LatentHeads(c.weights[op.expansion].weights, op.heads, op.key_size))
    queries = op.heads * (op.key_size + op.rotary_size)
    require(heads.value_size == op.value_size, "a value for each head")
    require(inputs >= queries + heads.rank + op.rotary_size, "each head's query")
    return {
        "layer": op.layer,
        "heads": heads.fields | own(op, "rotary_size", "scale", "most_seen"),
        "latent_norm": c.norm(op.latent_norm, heads.rank),
        "rope": c.rope(op.rope, op.rotary_size),
        "temperature": _temperature(op.temperature),
    }


def compressed_attention(op: ops.CompressedAttention, inputs: int, c: WeightFields) -> Fields:
    require(inputs >= (op.heads + 1) * op.head_size, "inputs for each head")
    return vars(op) | {
        "q_norm": c.norm(op.q_norm, op.head_size),
        "kv_norm": c.norm(op.kv_norm, op.head_size),
        "sinks": c.floats(op.sinks, op.heads),
        "rope": c.rope(op.rope, op.head_size),
    }


def compress(op: ops.Compress, inputs: int, c: WeightFields) -> Fields:
    is_gated, key_width = op.pooling is ops.Pooling.GATED, op.width << op.overlaps
    require(op.column + (key_width << is_gated) <= inputs, "columns of its input")
    require(is_gated == bool(op.position_bias) >= op.overlaps, "a position bias with gates")
    fields = vars(op) | {
        "position_bias": c.floats(op.position_bias, op.group * key_width),
        "entry_norm": c.norm(op.entry_norm, op.width),
        "rope": c.rope(op.rope, op.width),
        "key_norm": {},
    }
    if norm := op.key_norm:
        fields["key_norm"] = c.floats(norm.weight, key_width), norm.eps
        fields["key_norm_bias"] = c.floats(norm.bias, op.width)
    return fields


def indexer(op: ops.Indexer, inputs: int, c: WeightFields) -> Fields:
    last = max(op.column + op.heads * op.width, op.weights_column + op.heads)
    require(last <= inputs and op.budget > 0, "columns of its input, and a budget")
    require(not op.block or (op.spread == 1 and not _SCORED_TOGETHER % op.block), "even blocks")
    return vars(op) | {"norm": c.norm(op.norm, op.width), "rope": c.rope(op.rope, op.width)}


def scan(op: ops.Scan, inputs: int, c: WeightFields) -> Fields:
    (taps, channels), width = c.weights[op.conv_weights].shape, op.heads * op.value_width
    runs = len(c.weights[op.run_columns])
    require(channels == width + 2 * op.groups * op.key_width, "channels for every head")
    require(not (op.heads % op.groups or width % op.norm_width or channels % runs), "whole groups")
    fields = vars(op) | {"taps": taps, "channels": channels, "run": channels // runs}
    steps = op.key_width if op.rule is ops.Rule.DELTA_BY_CHANNEL else 1
    spans = {"run": channels // runs, "gate": op.value_width, "step": steps, "beta": 1}
    for name, span in spans.items():
        columns = c.weights.get(fields[f"{name}_columns"])
        require(columns is None or int(columns.max()) + span <= inputs, "columns of its input")
        count = runs if name == "run" else op.heads
        fields[f"{name}_columns"] = c.pointer(columns, count, torch.int64)
    counts = {"conv_weights": taps * channels, "conv_bias": channels, "norm_weights": width}
    counts |= {"step_bias": op.heads * steps, "rates": op.heads, "skips": op.heads}
    return fields | {name: c.floats(fields[name], n) for name, n in counts.items()}
