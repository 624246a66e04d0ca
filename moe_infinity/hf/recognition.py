"""Replace runs of small torch operations with one native call, where it is known to be the same.

At one token a step these cost more in Python than in arithmetic. A module that is not recognised
keeps its own code.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.granitemoe import modeling_granitemoe as granite
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

from moe_infinity.kernels import native
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.paged import AttentionBlock
from moe_infinity.layers.linear import Resident, Sharded

# Layers that are norm, attention, residual, norm, feed-forward, residual: the names of their
# feed-forward module and of their residual's multiplier.
_LAYERS: dict[type, tuple[str, str | None]] = {
    llama.LlamaDecoderLayer: ("mlp", None),
    mixtral.MixtralDecoderLayer: ("mlp", None),
    granite.GraniteMoeDecoderLayer: ("block_sparse_moe", "residual_multiplier"),
}
# Blocks whose router is a softmax over its top k: the router's name, and its kind.
_BLOCKS: dict[type, tuple[str, type]] = {
    granite.GraniteMoeMoE: ("router", granite.GraniteMoeTopKRouter),
    mixtral.MixtralSparseMoeBlock: ("gate", mixtral.MixtralTopKRouter),
    qwen3.Qwen3MoeSparseMoeBlock: ("gate", qwen3.Qwen3MoeTopKRouter),
}
_PLAIN_ATTENTIONS = llama.LlamaAttention, mixtral.MixtralAttention, Qwen2Attention


def fuse(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if _is_like(module, llama.LlamaRMSNorm):
            weight, eps = module.weight.contiguous(), module.variance_epsilon
            module.forward = functools.partial(native.rms_norm, weight=weight, eps=eps)
        for layer, (feed_forward, multiplier) in _LAYERS.items():
            if _is_like(module, layer):
                scale = getattr(module, multiplier) if multiplier else 1.0
                if block := _attention_block(module, scale):
                    module.forward = FusedLayer(
                        module, block, _routed(getattr(module, feed_forward))
                    )
                break


def _same_code(ours: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    """transformers generates most families' files from a few, so the code is often identical."""
    a, b = (inspect.unwrap(function).__code__ for function in (ours, theirs))
    return (a.co_code, a.co_names, a.co_consts[1:]) == (b.co_code, b.co_names, b.co_consts[1:])


def _is_like(module: nn.Module, kind: Any) -> bool:
    return _same_code(type(module).forward, kind.forward)


def _rotates_like_llama(attention: Any) -> bool:
    """Families differ in which features they pair up, behind one function name."""
    rotate = inspect.unwrap(type(attention).forward).__globals__["apply_rotary_pos_emb"]
    q, k, cos, sin = torch.arange(32.0).view(4, 1, 1, 1, 8)
    ours, llamas = (f(q, k, cos[0], sin[0]) for f in (rotate, llama.apply_rotary_pos_emb))
    return torch.equal(torch.cat(ours), torch.cat(llamas))


def _attention_block(layer: Any, residual_scale: float) -> AttentionBlock | None:
    attention, norms = layer.self_attn, [layer.input_layernorm, layer.post_attention_layernorm]
    if _is_like(attention, Qwen3Attention):
        norms += [attention.q_norm, attention.k_norm]
    elif not any(_is_like(attention, kind) for kind in _PLAIN_ATTENTIONS):
        return None
    linears = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    backings: list[Any] = [getattr(linear.weight, "backing", None) for linear in linears]
    biases = [linear.bias for linear in linears]
    keeps_input = True
    if isinstance(backings[3], Sharded):  # the sum over ranks must count the input once
        keeps_input = backings[3].ranks.index == 0
        biases = [backing.own_bias(bias) for backing, bias in zip(backings, biases, strict=True)]
        backings = [backing.part for backing in backings]
    *biases, output_bias = biases
    biases = [bias for bias in biases if bias is not None]
    if not (
        all(_is_like(norm, llama.LlamaRMSNorm) for norm in norms)
        and len({norm.variance_epsilon for norm in norms}) == 1
        and _rotates_like_llama(attention)
        and all(isinstance(backing, Resident) for backing in backings)
        and len(biases) in (0, 3)
    ):
        return None
    q, k, v, output = (backing.weights for backing in backings)
    weights = [norm.weight for norm in norms] + [None, None]
    return AttentionBlock(
        WeightBuffer(q.buffer, q.placed + k.placed + v.placed),
        output,
        weights[0],
        weights[1],
        torch.cat(biases) if biases else None,
        output_bias,
        weights[2],
        weights[3],
        heads=q.outputs // attention.head_dim,
        width=attention.head_dim,
        eps=norms[0].variance_epsilon,
        scale=attention.scaling,
        residual_scale=residual_scale,
        input_scale=float(keeps_input),
    )


def _routed(block: Any) -> Callable[[Tensor], Tensor]:
    """A feed-forward block, with a native router if its own is recognised."""
    for kind, (name, router_kind) in _BLOCKS.items():
        router: Any = getattr(block, name, None)
        if router is not None and _is_like(block, kind) and _is_like(router, router_kind):
            break
    else:
        return block  # type: ignore[no-any-return]
    weight, top_k, experts = router.weight, router.top_k, block.experts.forward
    hooks = router._forward_hooks  # transformers collects router logits through one

    def forward(x: Tensor) -> Any:
        if hooks:
            return block(x)
        rows = x.view(-1, x.shape[-1])
        return experts(rows, *native.route(rows, weight, top_k)).view_as(x)

    return forward if getattr(router, "norm_topk_prob", True) else block


class FusedLayer:
    """A layer's `forward`. When every sequence adds one token, a cache with a `decode_into` method
    says where, and all that comes before the feed-forward is one call. Other steps are the stock's.
    """

    def __init__(
        self, layer: Any, block: AttentionBlock, feed_forward: Callable[[Tensor], Tensor]
    ) -> None:
        self._stock, self._block, self._feed_forward = layer.forward, block, feed_forward
        output = layer.self_attn.o_proj.weight.backing
        self._ranks = output.ranks if isinstance(output, Sharded) else None
        self._index, self._head_size = layer.self_attn.layer_idx, layer.self_attn.head_dim

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        decode_into = getattr(kwargs.get("cache"), "decode_into", None)
        if decode_into and not args and not kwargs.get("output_attentions"):
            cos, sin = kwargs["position_embeddings"]
            mask, whole_heads = kwargs.get("attention_mask"), cos.shape[-1] == self._head_size
            if whole_heads and (place := decode_into(self._index, hidden_states, mask)):
                cos, sin = (x.expand(*hidden_states.shape[:2], -1) for x in (cos, sin))
                total, normed = self._block.decode(hidden_states, cos, sin, *place)
                if self._ranks is not None:
                    normed = native.rms_norm(
                        self._ranks.add_up(total), self._block.output_norm, self._block.eps
                    )
                return total.add_(self._feed_forward(normed), alpha=self._block.residual_scale)
        return self._stock(hidden_states, *args, **kwargs)
