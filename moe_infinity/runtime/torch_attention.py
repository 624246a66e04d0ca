"""The attention ops in torch."""

import torch
from torch import Tensor

from moe_infinity.model import ops
from moe_infinity.runtime.attention import Scoring, allowed_by, attend, attend_absorbed
from moe_infinity.runtime.projections import Resident
from moe_infinity.runtime.torch_sparse import whole_entries
from moe_infinity.runtime.torch_step import TorchStep
from moe_infinity.state.kinds import ENTRIES, KEYS


def run_attention(op: ops.Attention, x: Tensor, step: TorchStep) -> Tensor:
    size, first_key = op.head_size, op.head_size * op.heads << op.gated
    keys, rest = x[:, first_key:].tensor_split([op.kv_heads * size], dim=1)
    values = keys if op.values_are_keys else rest[:, : op.kv_heads * op.value_size]
    values = step.norm(op.v_norm, values).unflatten(1, (op.kv_heads, -1))
    values = values if op.value_scale == 1 else values * op.value_scale
    first = x[:, :first_key].unflatten(1, (op.heads, -1))
    queries, *gates = (each.flatten(1) for each in first.split(size, 2))
    queries, keys = (
        step.heads(norm, op.rope, each, size)
        for norm, each in ((op.q_norm, queries), (op.k_norm, keys))
    )
    step.batch.store(op.layer, heads_first(keys), heads_first(values))
    how = Scoring(op.scale, step.weights[op.sinks] if op.sinks else None)
    queries = heads_first(_with_temperature(op.temperature, queries, step))
    y = attend(step.batch, op.layer, queries, how, chosen=step.chosen if op.most_seen else None)
    y = y[0].flatten(1)
    return y * gates[0].sigmoid() if gates else y


def run_latent_attention(op: ops.LatentAttention, x: Tensor, step: TorchStep) -> Tensor:
    def expand(latents: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        both = step.weights[op.expansion](latents[0, 0]).unflatten(1, (op.heads, -1))
        keys, values = heads_first(both).split([op.key_size, op.value_size], dim=-1)
        return torch.cat([keys, rotary.expand(-1, op.heads, -1, -1)], dim=-1), values

    sizes = [len(step.weights[op.latent_norm.weight]), op.rotary_size]
    latents, rotary = x[:, -sum(sizes) :].split(sizes, dim=1)
    queries = x[:, : op.heads * (op.key_size + op.rotary_size)].unflatten(1, (op.heads, -1))
    plain, turned = queries.split([op.key_size, op.rotary_size], dim=-1)
    queries = torch.cat([plain, step.rotate(op.rope, turned)], dim=-1)
    queries = heads_first(_with_temperature(op.temperature, queries, step))
    rotary = heads_first(step.rotate(op.rope, rotary[:, None]))
    step.batch.store(op.layer, step.norm(op.latent_norm, latents)[None, None], rotary)
    chosen, how, y = step.chosen if op.most_seen else None, Scoring(op.scale), None
    if step.gpu and isinstance(expansion := step.weights[op.expansion], Resident):
        y = attend_absorbed(step.batch, op.layer, queries, how, expansion.weights, chosen)
    y = attend(step.batch, op.layer, queries, how, expand, chosen) if y is None else y
    return y[0].flatten(1)


def run_compressed_attention(op: ops.CompressedAttention, x: Tensor, step: TorchStep) -> Tensor:
    batch, size, outputs = step.batch, op.head_size, []
    queries, own = (
        heads_first(step.rotate(op.rope, step.norm(norm, each).unflatten(1, (-1, size))))
        for norm, each in ((op.q_norm, x[:, : op.heads * size]), (op.kv_norm, x[:, -size:]))
    )
    batch.store(op.layer, own, own)
    how, window = Scoring(op.scale, step.weights[op.sinks]), batch.paging(op.layer)
    for index, segment in enumerate(batch.segments):
        keys = batch.read(segment, op.layer, KEYS, window.first_seen(segment.begin), segment.end)
        allowed = allowed_by(window, segment.begin, segment.end, x.device)
        if op.has_entries:
            entries, seen = whole_entries(batch, segment, op.layer, ENTRIES[False])
            seen = step.chosen[index] if op.most_seen and step.chosen else seen
            keys, allowed = torch.cat([keys, entries[None, None]], 2), torch.cat([allowed, seen], 1)
        query = queries[:, :, batch.bounds[index] : batch.bounds[index + 1]]
        outputs.append(how.attend(query, keys, keys, allowed)[0].transpose(0, 1))
    cos, sin = step.angles(op.rope)
    return step.rotate(op.rope, torch.cat(outputs), (cos, -sin)).flatten(1)


def _with_temperature(how: ops.Temperature | None, queries: Tensor, step: TorchStep) -> Tensor:
    if how is None:
        return queries
    periods = (step.batch.position_ids.view(-1, 1, 1) + how.offset) // how.length
    return queries * (1 + how.scale * periods.log1p())


def heads_first(x: Tensor) -> Tensor:
    """[T, heads, D] -> [1, heads, T, D]"""
    return x.transpose(0, 1)[None]
