"""Put our weights and kernels in the places of a model's hollow parameters."""

import copy
import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from moe_infinity.distributed.sharding import adapt_bloom
from moe_infinity.hf.load.hollow import Backing, HollowWeight, OnDisk
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.loading.inventory import DenseLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.sizing import without_experts
from moe_infinity.runtime.embedding import DiskTable
from moe_infinity.runtime.program import Runtime
from moe_infinity.runtime.projections import (
    Grouped,
    Projection,
    Reordered,
    Resident,
    Sharded,
    Streamed,
)
from moe_infinity.storage.source import CheckpointSource

# Their input has outlier channels, and on Granite they make half of the error of int8 activations.
# They are a small share of the weights, so 8-bit ones are multiplied twice.
_SENSITIVE = ".q_proj", ".k_proj", ".v_proj"


def copy_expert_modules(model: nn.Module, plan: Plan) -> dict[str, nn.Module]:
    """Before the model moves to a GPU, for the experts that the CPU computes. Placeholders are
    shared, as a copy of one would take all of its weight's size in float32."""
    shared = {id(x): x for x in map(model.get_parameter, plan.inventory.hollow)}
    paths = (moe.path for moe in plan.inventory.expert_layers)
    return {path: copy.deepcopy(model.get_submodule(path), dict(shared)) for path in paths}


def attach_weights(
    model: nn.Module,
    plan: Plan,
    resident: Sequence[WeightBuffer],
    origin: CheckpointSource,
    runtime: Runtime,
    device: torch.device,
) -> None:
    """`model` has its small parameters, on the CPU, and afterwards runs on `device`. Its experts
    give zeros for now, so that the rest can be tried without reading any."""
    inventory = plan.inventory
    if device.type != "cpu":
        _move_parameters(model, inventory.hollow, device)
    adapt_bloom(model, inventory.cuts, runtime.ranks)
    for path, projection in _projections(model, plan, resident, runtime, device).items():
        module: Any = model.get_submodule(path)
        _hollow(module, "weight", device, projection)
        if type(module).forward in (nn.Linear.forward, Conv1D.forward) or path in inventory.groups:
            module.forward = functools.partial(projection, bias=module.bias)
    for path, table in inventory.tables.items():
        module, on_disk = model.get_submodule(path), DiskTable(origin, table)
        _hollow(module, "weight", device, on_disk)
        if type(module).forward is nn.Embedding.forward:
            module.forward = functools.partial(on_disk.embed, device, module.weight.dtype)
    for name, weight in inventory.towers.items():
        _hollow(model, name, device, OnDisk(weight, origin))
    for moe in inventory.expert_layers:
        module = model.get_submodule(moe.path)
        for name in moe.family.parameters(module):
            _hollow(module, name, device, None)
    without_experts(model, inventory)


def _projections(
    model: nn.Module,
    plan: Plan,
    resident: Sequence[WeightBuffer],
    runtime: Runtime,
    device: torch.device,
) -> dict[str, Projection]:
    assert runtime.paged
    kernels, found = runtime.kernels, dict[str, Projection]()
    for linear, weights in zip(plan.resident, resident, strict=True):
        is_sensitive = linear.path.endswith(_SENSITIVE)
        found[linear.path] = Resident(kernels, weights.as_sensitive() if is_sensitive else weights)
    for at, layer in enumerate(plan.paged):
        if isinstance(layer, DenseLayer):
            is_sensitive = layer.path.endswith(_SENSITIVE)
            found[layer.path] = Streamed(kernels, runtime.paged.pager, at, is_sensitive)
    for path in plan.inventory.groups:
        stored: Any = found[path]
        found[path] = Grouped(stored)
    for path, order in plan.inventory.input_orders.items():
        found[path] = Reordered(found[path], torch.tensor(order, device=device))
    for path, cut in plan.inventory.cuts.items():
        outputs = len(model.get_parameter(f"{path}.weight"))
        found[path] = Sharded(found[path], cut, runtime.ranks, outputs)
    return found


def _move_parameters(model: nn.Module, hollow: Container[str], device: torch.device) -> None:
    """As `model.to` would, but that would fill in the placeholders."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = buffer.to(device)
        for name, small in module.named_parameters(recurse=False, remove_duplicate=False):
            if f"{path}.{name}" not in hollow:
                module._parameters[name] = nn.Parameter(small.to(device), requires_grad=False)


def _hollow(module: nn.Module, name: str, device: torch.device, backing: Backing | None) -> None:
    path, _, leaf = name.rpartition(".")
    owner: Any = module.get_submodule(path)
    like = owner._parameters[leaf]
    owner._parameters[leaf] = HollowWeight(like, device, backing, isinstance(owner, Conv1D))
