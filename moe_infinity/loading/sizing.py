"""Find a model's footprints before any weight is read, by running a copy that has none."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from moe_infinity.hf.fallback.flat import FlatModel, layout_in
from moe_infinity.hf.fallback.mixers import Backend, backends_for
from moe_infinity.hf.fallback.probe import probe_model
from moe_infinity.hf.fallback.scratch import measure
from moe_infinity.hf.fallback.trial import PROMPTS, failure_is_an_answer
from moe_infinity.hf.shapes import Shapes
from moe_infinity.kernels import native
from moe_infinity.loading.inventory import Inventory
from moe_infinity.memory.footprint import Footprint, MixerBytes
from moe_infinity.state.kinds import FullAttention
from moe_infinity.state.layout import StateLayout

_TOKENS_PER_EXPERT = 128  # in a prefill chunk: enough arithmetic to hide each expert's read
_SLACK = 1.5  # the allocator keeps freed blocks, and some operations have buffers of their own


@dataclass(frozen=True)
class Footprints:
    flat: Footprint  # the same as `reference`, for a model that cannot run flat
    reference: Footprint  # transformers' own forward pass, with its own cache in float32
    backends: Mapping[str, Backend]  # those that `flat` was measured for


def size_up(
    skeleton: nn.Module,
    inventory: Inventory,
    shapes: Shapes,
    on_gpu: bool,
    backends: Mapping[str, Backend] | None = None,
) -> Footprints:
    """Without `backends`, each mixer is taken to pass the trial in its fastest one."""
    reference = _estimate(inventory, shapes)
    with failure_is_an_answer(), torch.no_grad():
        if not shapes.encoder_decoder:
            return _measured(
                _blank(skeleton, inventory), inventory, shapes, reference, on_gpu, backends
            )
    return Footprints(reference, reference, {})


def _measured(
    model: Any,
    inventory: Inventory,
    shapes: Shapes,
    reference: Footprint,
    on_gpu: bool,
    backends: Mapping[str, Backend] | None,
) -> Footprints:
    probe = probe_model(model, PROMPTS[0][:3], torch.device("cpu"))
    layout, in_c = layout_in(shapes.dtype, probe.states), native.available() and not on_gpu

    def fastest(in_c: bool, on_gpu: bool = False) -> dict[str, Backend]:
        each = probe.mixers.items()
        return {
            path: backends_for(model.get_submodule(path), x, in_c, on_gpu)[0] for path, x in each
        }

    def sizes(backends: Mapping[str, Backend]) -> tuple[int, tuple[MixerBytes, ...]]:
        flat = FlatModel(model, probe, backends, shapes.mixer_chunk)
        token_bytes, mixers = measure(model, flat, layout, shapes.mixer_chunk, in_c)
        flat.undo()
        token_bytes = int(_SLACK * (token_bytes + _experts_bytes(inventory, shapes, in_c)))
        return token_bytes, tuple(mixer.scaled(_SLACK) for mixer in mixers)

    backends = backends or fastest(in_c, on_gpu)
    token_bytes, mixers = sizes(backends)
    reference_mixers = (
        sizes(fastest(False))[1] if any(x.native for x in backends.values()) else mixers
    )
    unchunked = max(mixer.prefill // shapes.mixer_chunk for mixer in reference_mixers)
    return Footprints(
        dataclasses.replace(reference, state=layout, token_bytes=token_bytes, mixers=mixers),
        dataclasses.replace(
            reference,
            state=StateLayout(probe.states),
            token_bytes=max(reference.token_bytes, token_bytes + unchunked),
            mixers=(*reference.mixers, *reference_mixers),
        ),
        backends,
    )


def _experts_bytes(inventory: Inventory, shapes: Shapes, in_c: bool = False) -> int:
    """For each token; they are not measured. The C core takes one expert's tokens at a time
    between the projections, once those are many."""
    inner = (moe.units[0].matrices[-1].matrix.inputs for moe in inventory.expert_layers)
    at_once = 2 if in_c else shapes.top_k  # the second is for what the narrowed copies take
    return max((4 * (shapes.top_k * shapes.hidden + at_once * 2 * x) for x in inner), default=0)


def _estimate(inventory: Inventory, shapes: Shapes) -> Footprint:
    """From the config alone."""
    widths = (sum(u.matrices[0].matrix.outputs for u in x.units) for x in inventory.dense_layers)
    widest = max((w for w in widths if w < shapes.vocabulary), default=4 * shapes.hidden)
    experts = max((moe.experts for moe in inventory.expert_layers), default=0)
    chunk = _TOKENS_PER_EXPERT * experts // shapes.top_k if experts else 512
    head, repeated = (shapes.kv_heads, shapes.head_size), 4 * 3 * shapes.heads * shapes.head_size
    score = 4 * 3 * shapes.heads if shapes.scores_in_memory else 6
    attention = MixerBytes(
        decode_position=repeated + score, prefill_position=repeated, score=score, adds_up=True
    )
    activations = _experts_bytes(inventory, shapes) + 4 * (8 * shapes.hidden + 4 * widest)
    return Footprint(
        StateLayout([FullAttention(at, head, head, torch.float32) for at in range(shapes.layers)]),
        token_bytes=int(_SLACK * activations),
        logit_bytes=4 * 3 * shapes.vocabulary,
        mixers=(attention,),
        prefill_tokens=min(max(chunk, 256), 4096),
    )


def without_experts(model: nn.Module, inventory: Inventory) -> None:
    """Until they are attached, all experts give zeros."""

    def zeros(hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        return torch.zeros_like(hidden_states)

    for moe in inventory.expert_layers:
        moe.attach(model, zeros)


def _blank(skeleton: nn.Module, inventory: Inventory) -> nn.Module:
    """A copy in which every weight is one number, repeated, and linear layers only allocate."""
    model = copy.deepcopy(skeleton).eval()
    for path, module in model.named_modules():
        tensors: Any
        for tensors, value in ((module._parameters, 0), (module._buffers, 1)):
            for name, x in tensors.items():
                if x is not None:
                    dtype = torch.float32 if x.is_floating_point() else x.dtype
                    tensors[name] = torch.full((), value, dtype=dtype).expand(x.shape)
        if type(module).forward in (nn.Linear.forward, Conv1D.forward) or path in inventory.groups:
            outputs = module.nf if isinstance(module, Conv1D) else module.out_features
            module.forward = functools.partial(_zeros, outputs // inventory.groups.get(path, 1))
    without_experts(model, inventory)
    return model


def _zeros(outputs: Any, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], outputs)
