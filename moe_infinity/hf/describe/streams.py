"""The parts of a model whose residual has several streams, as ops."""

from typing import Any

import torch

from moe_infinity.hf.describe.parts import Parts, parts_of, require
from moe_infinity.model import ops
from moe_infinity.runtime.embedding import DiskTable

NGRAM_PARTS = {"ple_embedding", "key_proj", "value_proj", "conv1d"}
NGRAM_PARTS |= {"norm_key", "norm_query", "norm_conv"}


def mixes_streams(module: object) -> bool:
    return type(module).__name__.endswith(("HyperConnection", "HyperHead", "GatedResidual"))


def mixing(parts: Parts, module: Any, streams: int) -> ops.HyperConnection | ops.GatedResidual:
    if not parts_of(module):
        return ops.HyperConnection(streams)
    if "hc_norm" in parts_of(module):
        downs = filter(None, (module.input_mix_weight_down, module.block_inject_weight))
        down, up = parts.whole_linear(*downs), parts.whole_linear(module.input_mix_weight_up)
        rank = module.input_mix_weight_up.in_features
        return ops.GatedResidual(streams, parts.norm(module.hc_norm), down, up, rank)
    own = {name.removeprefix("hc_"): x for name, x in module.named_parameters()}
    require(own.keys() == {"fn", "base", "scale"}, "a hyper-connection's parts")
    counts = torch.tensor([streams, streams, streams**2][: len(own["scale"])], device=parts.device)
    return ops.HyperConnection(
        streams,
        parts.name(module, "fn", own["fn"]),
        parts.name(module, "scale", own["scale"].repeat_interleave(counts)),
        parts.name(module, "base", own["base"]),
        norm_eps=module.input_norm.variance_epsilon,
        eps=getattr(module, "hc_eps", None) or module.eps,
        iterations=getattr(module, "hc_sinkhorn_iters", 0),
    )


def ngrams(parts: Parts, module: Any) -> list[ops.Op]:
    """Qwen's per-layer embedding, which is added before the layer's blocks."""
    hashing, embedding = module.ple_embedding, module.ple_embedding.ngram_embedding
    require(isinstance(embedding.weight.backing, DiskTable), "a table on disk")
    parts.weights[table := parts.paths[embedding]] = embedding.weight.backing
    numbers = (
        hashing.layer_multipliers,
        hashing.ngram_heads_vocab_sizes,
        hashing.ngram_heads_offsets,
    )
    multipliers, sizes, offsets = (tuple(each.tolist()) for each in numbers)
    norms = module.norm_key, module.norm_query, module.norm_conv
    key_norm, query_norm, conv_norm = map(parts.norm, norms)
    layer, width, taps = module.layer_idx, embedding.embedding_dim, module.conv1d.weight[:, 0].T
    conv = parts.name(module, "conv_weights", taps), module.conv1d.dilation[0]
    return [
        ops.EmbedNgrams(layer, table, width, multipliers, sizes, offsets, hashing.eos_token_id),
        *parts.linear(module.key_proj, module.value_proj),
        ops.GateNgrams(layer, module.hc_count, key_norm, query_norm, conv_norm, *conv),
        ops.Add(),
    ]
