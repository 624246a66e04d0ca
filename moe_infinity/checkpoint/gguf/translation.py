"""Find a model's parameters in a GGUF file, and undo what llama.cpp's converter did to them.

No large weight is decoded. Rows are put back in order as they are read, and a layer that was split
is its pieces side by side.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.gguf.adapt import ROPE_FACTORS, ROPE_FREQUENCIES
from moe_infinity.checkpoint.gguf.file import Gguf, GgufTensor
from moe_infinity.checkpoint.gguf.tensor_names import names_of
from moe_infinity.checkpoint.matrices import CheckpointWeight, Computed, DiskMatrix, Joined
from moe_infinity.errors import CheckpointError

_ROTATES_NEIGHBOURS = "llama", "granite", "granitemoe"  # where transformers turns halves
_QWEN_3_5 = "qwen35", "qwen35moe"  # whose value heads are tiled, where transformers groups them
_HYBRIDS = "qwen3next", *_QWEN_3_5  # whose norms have had one added
# Layers whose rows one tensor may hold, in order.
_MERGED = ("q_proj", "k_proj", "v_proj"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")


def _transposition(rows: int, columns: int, width: int = 1) -> Tensor:
    """For each place in a [rows, columns, width], its place in [columns, rows, width]."""
    return torch.arange(rows * columns * width).view(columns, rows, width).transpose(0, 1).flatten()


class Translation:
    def __init__(self, file: Gguf, model: Any) -> None:
        self._file, self._config, self._kind = file, model.config, file.architecture
        self._shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
        self._used = {ROPE_FACTORS} if self._kind in ROPE_FREQUENCIES else set()
        for key in (key for key in file.metadata if "hadamard" in key):
            raise CheckpointError(f"its weights are rotated ({key}), which is not supported")
        if self._kind == "gemma4" and ROPE_FACTORS not in file.tensors:
            raise CheckpointError(f"it lacks the tensor {ROPE_FACTORS}")

    def unused(self) -> list[str]:
        """Leaving out those of drafting layers, and of layers that reuse another's keys."""
        layers, blocks = self._config.num_hidden_layers, self._file["block_count"]
        sharing = layers - getattr(self._config, "num_kv_shared_layers", 0)

        def matters(name: str) -> bool:
            layer = int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else -1
            return not (sharing if re.search(r"attn_[kv][._]", name) else layers) <= layer < blocks

        return [name for name in self._file.tensors if name not in self._used and matters(name)]

    def weights(self, parameter: str) -> dict[str, CheckpointWeight]:
        """One; or for experts, those that lie side by side."""
        shape = self._shapes[parameter]
        if parameter.endswith("correction_bias") and getattr(self._config, "mistral_router", False):
            return {parameter: Computed(shape, None, None, lambda: torch.zeros(shape))}  # unused
        tensors = self._find(parameter)
        if ".experts." in parameter:
            return self._experts(parameter, tensors)
        if len(shape) == 2:
            return {parameter: self._matrix(parameter, tensors)}
        change = self._undoing(parameter)
        weight = self._part_of_merged(parameter, tensors[0])
        if math.prod(weight.shape) != math.prod(shape):
            raise CheckpointError(
                f"{parameter} should be {list(shape)}, and is {list(weight.shape)}"
            )
        return {parameter: Computed(shape, None, None, lambda: change(weight.read().float()))}

    def _find(self, parameter: str) -> list[GgufTensor]:
        options = names_of(parameter)
        for names in options:
            if all(name in self._file.tensors for name in names):
                self._used.update(names)
                return [self._file.tensors[name] for name in names]
        raise CheckpointError(
            f"it lacks the tensor {options[0][0] if options else f'for {parameter}'}"
        )

    def _experts(self, parameter: str, tensors: list[GgufTensor]) -> dict[str, CheckpointWeight]:
        weights = [tensor.weight() for tensor in tensors]
        if parameter.endswith("bias"):

            def joined() -> Tensor:
                return torch.cat([weight.read() for weight in weights], dim=-1)

            return {parameter: Computed(self._shapes[parameter], None, None, joined)}
        if self._kind == "gpt-oss":  # transformers has its experts as [inputs, outputs]
            weights = [replace(w, plain=None, stack=w.stack and w.stack.flipped()) for w in weights]
        return {f"{parameter}[{at}]": weight for at, weight in enumerate(weights)}

    def _part_of_merged(self, parameter: str, tensor: GgufTensor) -> CheckpointWeight:
        *owner, layer, leaf = parameter.split(".")
        merged = next((names for names in _MERGED if layer in names), ())
        siblings = [".".join([*owner, name, leaf]) for name in merged]
        sizes = [self._shapes.get(name, (0,))[0] for name in siblings]
        if sum(sizes) != tensor.shape[0]:
            return tensor.weight()
        at = siblings.index(parameter)
        each, skipped = tensor.span.size // tensor.shape[0], sum(sizes[:at])
        span = replace(
            tensor.span, offset=tensor.span.offset + skipped * each, size=sizes[at] * each
        )
        return GgufTensor(tensor.encoding, (sizes[at], *tensor.shape[1:]), span).weight()

    def _matrix(self, parameter: str, tensors: list[GgufTensor]) -> CheckpointWeight:
        layer, shape = parameter.split(".")[-2], self._shapes[parameter]
        if len(tensors) > 1:
            join: dict[str, Any] = {
                "kv_b_proj": self._latent_heads,
                "in_proj_qkvz": self._key_head_groups,
            }
            stored = [tensor.weight() for tensor in tensors]
            return Joined.side_by_side(
                join[layer](*stored) if layer in join else map(CheckpointWeight.matrix, stored)
            )
        if tensors[0].shape == shape[1:]:
            return tensors[0].weight((1, *shape[1:]))
        weight = self._part_of_merged(parameter, tensors[0])
        if weight.shape != shape:
            return weight  # which the skeleton will refuse
        if self._kind in _ROTATES_NEIGHBOURS and layer in ("q_proj", "k_proj"):
            return _shuffled(weight.matrix(), self._halves())
        if self._kind in _QWEN_3_5 and ".linear_attn." in parameter:
            return self._grouped_by_key_head(layer, weight.matrix())
        return weight

    def _halves(self) -> Tensor:
        return _transposition(2, self._config.head_dim // 2)

    def _value_heads(self, width: int = 1) -> Tensor:
        keys = self._config.linear_num_key_heads
        return _transposition(keys, self._config.linear_num_value_heads // keys, width)

    def _grouped_by_key_head(self, layer: str, stored: DiskMatrix) -> CheckpointWeight:
        heads, width = self._value_heads(), self._config.linear_value_head_dim
        if layer == "out_proj":
            return Joined.side_by_side([stored], inputs=self._value_heads(width).argsort())
        if layer in ("in_proj_a", "in_proj_b"):
            return _shuffled(stored, heads)
        first = stored.matrix.rows - len(heads) * width  # queries and keys come before
        values = (stored.rows(at, at + width) for at in (first + heads * width).tolist())
        return Joined.side_by_side([*[stored.rows(0, first)] * (first > 0), *values])

    def _latent_heads(
        self, keys: CheckpointWeight, values: CheckpointWeight, *_: object
    ) -> Iterator[DiskMatrix]:
        for head in range(keys.shape[0]):
            yield from (keys.matrix(head).flipped(), values.matrix(head))

    def _key_head_groups(
        self, qkv: CheckpointWeight, gates: CheckpointWeight
    ) -> Iterator[DiskMatrix]:
        heads, key = self._config.linear_num_key_heads, self._config.linear_key_head_dim
        value = gates.shape[0] // heads
        parts = (
            (qkv, 0, key),
            (qkv, heads * key, key),
            (qkv, 2 * heads * key, value),
            (gates, 0, value),
        )
        for head in range(heads):
            for weight, first, width in parts:
                yield weight.matrix().rows(first + head * width, first + (head + 1) * width)

    def _undoing(self, parameter: str) -> Callable[[Tensor], Tensor]:
        """For a small parameter."""
        if self._kind in _ROTATES_NEIGHBOURS and parameter.endswith(("q_proj.bias", "k_proj.bias")):
            return lambda x: x.view(-1, self._config.head_dim)[:, self._halves()]
        if self._kind not in _HYBRIDS or parameter.endswith("linear_attn.norm.weight"):
            return lambda x: x
        if parameter.endswith("norm.weight"):
            return lambda x: x - 1

        def undo(x: Tensor) -> Tensor:
            if self._kind in _QWEN_3_5:
                order = self._value_heads(self._config.linear_value_head_dim if x.ndim > 1 else 1)
                x = torch.cat([x[: len(x) - len(order)], x[len(x) - len(order) :][order]])
            return x.neg().log() if parameter.endswith("A_log") else x

        return undo if ".linear_attn." in parameter else lambda x: x


def _shuffled(stored: DiskMatrix, order: Tensor) -> CheckpointWeight:
    return Joined.side_by_side([replace(stored, shuffle=tuple(order.tolist()))])
