"""Find a model's parameters in a GGUF file. A layer that was split is its pieces side by side."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moe_infinity.checkpoint.gguf.file import Gguf, GgufTensor
from moe_infinity.checkpoint.gguf.rope import ROPE_FACTORS
from moe_infinity.checkpoint.gguf.settings import architecture_of
from moe_infinity.checkpoint.gguf.tensor_names import names_of
from moe_infinity.checkpoint.matrices import CheckpointWeight, Computed, DiskMatrix, Joined
from moe_infinity.errors import CheckpointError

# Layers whose rows one tensor may hold, in order.
_MERGED = (
    ("q_proj", "k_proj", "v_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("v_proj_current", "v_proj_delayed"),
    ("input_mix_weight_down", "block_inject_weight"),
)


class Translation:
    def __init__(self, file: Gguf, model: Any) -> None:
        self._file, self._model, self._config = file, model, model.config.get_text_config()
        self._architecture = architecture = architecture_of(file)
        self._shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()}
        self._used = {ROPE_FACTORS} if architecture.rope_factors else set()
        if architecture.spare:
            self._used |= {x for x in file.tensors if re.search(f"{architecture.spare}$", x)}
        for key in (key for key in file.metadata if "hadamard" in key):
            raise CheckpointError(f"its weights are rotated ({key}), which is not supported")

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
        if (implied := self._implied(parameter)) is not None:
            return {parameter: Computed(shape, None, None, implied.clone)}
        tensors = self._find(parameter)
        if ".experts." in parameter and len(tensors[0].shape) == 3:
            each = enumerate(self._undone(parameter, tensor.weight()) for tensor in tensors)
            return {f"{parameter}[{at}]": weight for at, weight in each}
        if len(shape) == 2 and ".experts." not in parameter:
            return {parameter: self._matrix(parameter, tensors)}
        return {parameter: self._small(parameter, tensors)}

    def _implied(self, parameter: str) -> Tensor | None:
        owner, _, name = parameter.rpartition(".")
        for pattern, value in self._architecture.implied.items():
            if re.search(f"{pattern}$", parameter):
                return value(self._model.get_submodule(owner), name, self._config)
        return None

    def _find(self, parameter: str) -> list[GgufTensor]:
        options = names_of(parameter, self._architecture.names)
        for names in options:
            if all(name in self._file.tensors for name in names):
                self._used.update(names)
                return [self._file.tensors[name] for name in names]
        raise CheckpointError(
            f"it lacks the tensor {options[0][0] if options else f'for {parameter}'}"
        )

    def _undone(self, parameter: str, weight: CheckpointWeight) -> CheckpointWeight:
        for pattern, change in self._architecture.changes.items():
            if re.search(f"{pattern}$", parameter):
                weight = change(weight, self._config)
        return weight

    def _small(self, parameter: str, tensors: list[GgufTensor]) -> CheckpointWeight:
        """Only its values count, and their order."""
        shape, weights = (
            self._shapes[parameter],
            [self._part_of_merged(parameter, x) for x in tensors],
        )
        if sum(math.prod(weight.shape) for weight in weights) != math.prod(shape):
            raise CheckpointError(
                f"{parameter} should be {list(shape)}, and is {list(weights[0].shape)}"
            )

        def joined() -> Tensor:
            rows = shape[0] if ".experts." in parameter else 1
            return torch.cat([weight.read().float().view(rows, -1) for weight in weights], dim=1)

        return self._undone(parameter, Computed(shape, None, None, joined))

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
        return replace(tensor, shape=(sizes[at], *tensor.shape[1:]), span=span).weight()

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
        return self._undone(parameter, self._part_of_merged(parameter, tensors[0]))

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
