"""Put our weights and kernels in the places of a model's hollow parameters."""

import copy
import functools
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from moe_infinity.cache.pager import Pager
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.distributed.sharding import adapt_bloom
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.hf.recognition import fuse
from moe_infinity.kernels import native
from moe_infinity.kernels.reference import Kernels
from moe_infinity.layers.device_experts import DeviceExperts
from moe_infinity.layers.experts import Experts, ExpertsFunction
from moe_infinity.layers.linear import (
    DiskTable,
    HollowWeight,
    Projection,
    Resident,
    Sharded,
    Streamed,
    load_resident,
)
from moe_infinity.loading.inventory import DenseLayer, ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.storage.source import CheckpointSource, Source


def attach(
    model: nn.Module,
    plan: Plan,
    origin: CheckpointSource,
    source: Source,
    pager: Pager,
    kernels: Kernels,
    ranks: Ranks,
    device: torch.device,
) -> None:
    """`model` has its small parameters, on the CPU. Afterwards it runs on `device`."""
    expert_layers = {
        at: layer for at, layer in enumerate(plan.paged) if isinstance(layer, ExpertLayer)
    }
    host_modules = {}
    if device.type != "cpu":
        host_modules = {
            at: copy.deepcopy(model.get_submodule(b.path)) for at, b in expert_layers.items()
        }
        _move_parameters(model, plan.inventory.hollow, device)

    linears = _projections(plan, source, pager, kernels, device)
    for path, cut in plan.inventory.cuts.items():
        linears[path] = Sharded(
            linears[path], cut, ranks, len(model.get_parameter(f"{path}.weight"))
        )
    adapt_bloom(model, plan.inventory.cuts, ranks)
    for path, projection in linears.items():
        module: Any = model.get_submodule(path)
        _hollow(module, "weight", device, projection)
        if type(module).forward in (nn.Linear.forward, Conv1D.forward):
            module.forward = functools.partial(projection, bias=module.bias)
    for path, table in plan.inventory.tables.items():
        _hollow(model, f"{path}.weight", device, DiskTable(origin, table))

    for layer, moe in expert_layers.items():
        module, block = map(model.get_submodule, (moe.path, moe.path.rpartition(".")[0]))
        common = layer, kernels, moe.family.spec(module), _next_router(model, expert_layers, layer)
        if isinstance(pager, TieredPager):
            on_host = native.best_kernels(), moe.family.spec(host_modules[layer])
            experts: Experts = DeviceExperts(pager, *common, on_host)
        else:
            experts = Experts(pager, *common)
        moe.family.attach(module, block, experts if ranks.size == 1 else _summed(experts, ranks))
        for name in moe.family.parameters(module):
            _hollow(module, name, device, None)
    if isinstance(kernels, native.NativeKernels):
        fuse(model)


def _projections(
    plan: Plan, source: Source, pager: Pager, kernels: Kernels, device: torch.device
) -> dict[str, Projection]:
    loaded = load_resident([linear.units for linear in plan.resident], source, device)
    found: dict[str, Projection] = {
        linear.path: Resident(kernels, weights)
        for linear, weights in zip(plan.resident, loaded, strict=True)
    }
    for at, layer in enumerate(plan.paged):
        if isinstance(layer, DenseLayer):
            found[layer.path] = Streamed(kernels, pager, at)
    return found


def _move_parameters(model: nn.Module, hollow: Container[str], device: torch.device) -> None:
    """As `model.to` would, but that would fill in the placeholders."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = buffer.to(device)
        for name, small in module.named_parameters(recurse=False, remove_duplicate=False):
            if f"{path}.{name}" not in hollow:
                module._parameters[name] = nn.Parameter(small.to(device), requires_grad=False)


def _hollow(
    module: nn.Module, name: str, device: torch.device, backing: Projection | DiskTable | None
) -> None:
    path, _, leaf = name.rpartition(".")
    owner: Any = module.get_submodule(path)
    like = owner._parameters[leaf]
    owner._parameters[leaf] = HollowWeight(like, device, backing, isinstance(owner, Conv1D))


def _next_router(
    model: nn.Module, expert_layers: Mapping[int, ExpertLayer], layer: int
) -> tuple[int, Tensor] | None:
    """The next layer of experts whose router can be asked with this layer's input."""
    width = expert_layers[layer].units[0].matrices[0].matrix.inputs
    for at, moe in expert_layers.items():
        if at > layer and moe.router and _stack(moe) == _stack(expert_layers[layer]):
            router = model.get_parameter(moe.router)
            if router.shape[1] == width:
                return at, router
    return None


def _summed(experts: Experts, ranks: Ranks) -> ExpertsFunction:
    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ranks.add_up(experts(hidden_states, top_k_index, top_k_weights))

    return forward


def _stack(moe: ExpertLayer) -> str:
    """An encoder's hidden states say nothing about a decoder's routing."""
    return next((part for part in moe.path.split(".") if part in ("encoder", "decoder")), "")
