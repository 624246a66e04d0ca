"""Put our weights and kernels in the places of a model's hollow parameters."""

import copy
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from moe_infinity.cache.pager import Pager
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.distributed.sharding import adapt_bloom
from moe_infinity.gpu.tiers import TieredPager
from moe_infinity.hf.hollow import Backing, HollowWeight, OnDisk
from moe_infinity.kernels import native
from moe_infinity.kernels.matrix import WeightBuffer
from moe_infinity.kernels.reference import Kernels
from moe_infinity.kernels.router import Router
from moe_infinity.layers.device_experts import DeviceExperts
from moe_infinity.layers.embedding import DiskTable
from moe_infinity.layers.experts import Experts, ExpertsFunction, RowChoice, all_rows
from moe_infinity.layers.linear import Projection, Reordered, Resident, Sharded, Streamed
from moe_infinity.loading.inventory import DenseLayer, ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.sizing import without_experts
from moe_infinity.storage.source import CheckpointSource

# Their input has outlier channels, and on Granite they make half of the error of int8 activations.
# They are a small share of the weights, so they are multiplied twice.
_SENSITIVE = ".q_proj", ".k_proj", ".v_proj"


class Attachment:
    """In two stages, so that the rest of the model can be tried before it has experts to read."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        pager: Pager,
        kernels: Kernels,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        """`model` has its small parameters, on the CPU. Afterwards it runs on `device`."""
        self._model, self._plan, self._pager = model, plan, pager
        self._kernels, self._ranks, self._device = kernels, ranks, device
        self._expert_layers = {
            at: layer for at, layer in enumerate(plan.paged) if isinstance(layer, ExpertLayer)
        }
        self._host_modules = {
            at: copy.deepcopy(model.get_submodule(moe.path))
            for at, moe in self._expert_layers.items()
            if device.type != "cpu"
        }

    def dense(self, resident: Sequence[WeightBuffer], origin: CheckpointSource) -> None:
        """`resident` has the weights of the plan's resident layers. Experts give zeros, for now."""
        model, inventory, device = self._model, self._plan.inventory, self._device
        if device.type != "cpu":
            _move_parameters(model, inventory.hollow, device)
        adapt_bloom(model, inventory.cuts, self._ranks)
        for path, projection in self._projections(resident).items():
            module: Any = model.get_submodule(path)
            _hollow(module, "weight", device, projection)
            if type(module).forward in (nn.Linear.forward, Conv1D.forward):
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

    def _projections(self, resident: Sequence[WeightBuffer]) -> dict[str, Projection]:
        found: dict[str, Projection] = {
            linear.path: Resident(
                self._kernels,
                weights.as_sensitive() if linear.path.endswith(_SENSITIVE) else weights,
            )
            for linear, weights in zip(self._plan.resident, resident, strict=True)
        }
        for at, layer in enumerate(self._plan.paged):
            if isinstance(layer, DenseLayer):
                sensitive = layer.path.endswith(_SENSITIVE)
                found[layer.path] = Streamed(self._kernels, self._pager, at, sensitive)
        for path, order in self._plan.inventory.input_orders.items():
            found[path] = Reordered(found[path], torch.tensor(order, device=self._device))
        for path, cut in self._plan.inventory.cuts.items():
            outputs = len(self._model.get_parameter(f"{path}.weight"))
            found[path] = Sharded(found[path], cut, self._ranks, outputs)
        return found

    def experts(
        self, recorder: RouteRecorder, described: Mapping[str, Router], last_rows: RowChoice
    ) -> None:
        """Where a layer's router is not `described`, lookahead ranks by its logits. The last layer
        computes only `last_rows`."""
        model, pager, ranks = self._model, self._pager, self._ranks
        routers = {
            moe.path: described.get(moe.path)
            or Router(
                model.get_parameter(moe.router),
                moe.experts,
                min(self._plan.shapes.top_k, moe.experts),
            )
            for moe in self._expert_layers.values()
            if moe.router
        }
        for layer, moe in self._expert_layers.items():
            common = (
                layer,
                self._kernels,
                moe.family.spec(model.get_submodule(moe.path)),
                functools.partial(recorder.note, pager.directory.trace_rows[layer]),
                _next_router(self._expert_layers, routers, layer),
                last_rows if layer == max(self._expert_layers) else all_rows,
            )
            if isinstance(pager, TieredPager):
                on_host = native.best_kernels(), moe.family.spec(self._host_modules[layer])
                experts: Experts = DeviceExperts(pager, *common, on_host)
            else:
                experts = Experts(pager, *common)
            moe.attach(model, experts if ranks.size == 1 else _summed(experts, ranks))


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


def _next_router(
    expert_layers: Mapping[int, ExpertLayer], routers: Mapping[str, Router], layer: int
) -> tuple[int, Router] | None:
    """The next layer of experts whose router can be asked with this layer's input."""
    width = expert_layers[layer].units[0].matrices[0].matrix.inputs
    for at, moe in expert_layers.items():
        if at > layer and moe.router and _stack(moe) == _stack(expert_layers[layer]):
            router = routers[moe.path]
            if router.weight.shape[1] == width:
                return at, router
    return None


def _summed(experts: Experts, ranks: Ranks) -> ExpertsFunction:
    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ranks.add_up(experts(hidden_states, top_k_index, top_k_weights))

    return forward


def _stack(moe: ExpertLayer) -> str:
    """An encoder's hidden states say nothing about a decoder's routing."""
    return next((part for part in moe.path.split(".") if part in ("encoder", "decoder")), "")
