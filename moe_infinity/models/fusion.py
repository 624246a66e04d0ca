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
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral
from transformers.models.qwen2 import modeling_qwen2

from moe_infinity.kernels import native
from moe_infinity.kernels.matrix import Weights
from moe_infinity.models.dense import Resident
from moe_infinity.models.narrow_cache import NarrowLayer


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        forward = _fused_norm(module) or _fused_attention(module)
        if forward is not None:
            module.forward = forward


def _same_code(ours: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    """transformers generates most families' files from Llama's, so the code is often identical."""
    a, b = (inspect.unwrap(getattr(f, "forward", f)).__code__ for f in (ours, theirs))
    constants = [[c for c in code.co_consts[1:] if not inspect.iscode(c)] for code in (a, b)]
    return (a.co_code, a.co_names, constants[0]) == (b.co_code, b.co_names, constants[1])


def _fused_norm(module: Any) -> Callable[..., Any] | None:
    if not _same_code(type(module), modeling_llama.LlamaRMSNorm):
        return None
    weight = module.weight.detach().float().contiguous()
    return functools.partial(native.rms_norm, weight=weight, eps=module.variance_epsilon)


def _fused_attention(module: Any) -> Callable[..., Any] | None:
    known = modeling_llama.LlamaAttention, modeling_mixtral.MixtralAttention, modeling_qwen2.Qwen2Attention  # fmt: skip
    if not any(_same_code(type(module), attention) for attention in known):
        return None
    scope = inspect.unwrap(type(module).forward).__globals__
    if not all(
        name in scope and _same_code(scope[name], getattr(modeling_llama, name))
        for name in ("apply_rotary_pos_emb", "rotate_half")
    ):
        return None
    linears = [module.q_proj, module.k_proj, module.v_proj]
    if len({linear.bias is None for linear in linears}) > 1 or not all(
        isinstance(getattr(linear.weight, "backing", None), Resident) for linear in linears
    ):
        return None
    return FusedAttention(module, linears, scope["eager_attention_forward"])


class FusedAttention:
    """Llama's attention, with one product for Q, K and V, rotated in place."""

    def __init__(self, module: Any, linears: list[Any], eager: Callable[..., Any]) -> None:
        parts = [linear.weight.backing for linear in linears]
        placed = tuple(p for part in parts for p in part.weights.placed)
        self._project = Resident(parts[0].kernels, Weights(parts[0].weights.buffer, placed))
        self._bias = None if linears[0].bias is None else torch.cat([x.bias for x in linears])
        self._heads = [part.weights.outputs // module.head_dim for part in parts]
        self._module, self._eager, self._output = module, eager, module.o_proj.forward

    def __call__(
        self,
        hidden_states: Tensor,  # [B, T, H]
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        module, (rows, tokens, _) = self._module, hidden_states.shape
        qkv = self._project(hidden_states, self._bias).view(rows, tokens, -1, module.head_dim)
        native.rotate(qkv, self._heads[0] + self._heads[1], *position_embeddings)
        query, key, value = qkv.transpose(1, 2).split_with_sizes(self._heads, 1)

        layers = getattr(cache, "layers", ())
        layer = layers[module.layer_idx] if module.layer_idx < len(layers) else None
        if tokens == 1 and attention_mask is None and isinstance(layer, NarrowLayer):
            keys, values = layer.append(key, value)
            tables, lengths = _one_page_each(rows, keys.shape[2])
            pages = native.Pages(keys), native.Pages(values)
            out = native.attend(query.transpose(0, 2), *pages, tables, lengths, module.scaling)
            return self._output(out.view(rows, 1, -1)), None

        if cache is not None:
            key, value = cache.update(key, value, module.layer_idx, kwargs=kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            module.config._attn_implementation, self._eager
        )
        out, scores = attend(
            module, query, key, value, attention_mask, dropout=0.0, scaling=module.scaling, **kwargs
        )
        return self._output(out.reshape(rows, tokens, -1)), scores


@functools.lru_cache(maxsize=1)
def _one_page_each(rows: int, length: int) -> tuple[Tensor, Tensor]:
    """Page tables and lengths under which a contiguous [B, heads, length, D] is B pages."""
    return torch.arange(rows)[:, None], torch.full((rows,), length)
