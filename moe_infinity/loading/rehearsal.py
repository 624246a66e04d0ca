"""Which blocks would run natively? Loading's own trials, on random weights."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe_infinity.cache.pager import Pager, host_cache
from moe_infinity.cache.routes import RouteRecorder
from moe_infinity.checkpoint.matrices import DiskMatrix
from moe_infinity.checkpoint.tensors import Span
from moe_infinity.hf.fallback.trial import NotFlatError, flatten, layer_of, noise
from moe_infinity.hf.load.skeleton import Skeleton
from moe_infinity.kernels.encodings import Encoding
from moe_infinity.kernels.matrix import BufferMatrix, MatrixFormat, WeightBuffer
from moe_infinity.kernels.native import best_kernels
from moe_infinity.loading.attach import attach_weights
from moe_infinity.loading.blocks import Blocks, install_programs
from moe_infinity.loading.inventory import Inventory
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.weights import directory_of
from moe_infinity.memory.footprint import Footprint
from moe_infinity.runtime.native import NativeProgram
from moe_infinity.runtime.program import Paged, Runtime
from moe_infinity.storage.source import ReadPlan, layout_in_place

_CPU = torch.device("cpu")
_SPREAD, _PERIOD = 0.03, 100_003  # of the random values, which repeat


def rehearse(skeleton: Skeleton, plan: Plan) -> tuple[Blocks, Footprint]:
    """`stats()["blocks"]` of the first layers, as many as show every kind; and a step's memory."""
    model = copy.deepcopy(skeleton.model).float().eval().requires_grad_(False)
    inventory = _keep_first_layers(model, plan.inventory)
    _fill(model, inventory)
    dense = inventory.dense_layers
    plan = replace(
        plan, inventory=inventory, paged=tuple(inventory.expert_layers), resident=tuple(dense)
    )
    shapes = [[_in_bfloat16(unit.shapes[0]) for unit in layer.units] for layer in dense]
    largest = max(x.rows * x.cols for each in shapes for x in each)
    pool = _noise(_PERIOD).bfloat16().repeat(largest // _PERIOD + 1).view(torch.uint8)
    resident = [
        WeightBuffer(pool, tuple(BufferMatrix(x, (0,), x.part_sizes()) for x in each))
        for each in shapes
    ]
    source: Any = _RandomSource()
    directory = directory_of(plan)
    with contextlib.closing(host_cache(directory, source, plan.slot_size, False)) as cache:
        experts = max((layer.experts for layer in inventory.expert_layers), default=0)
        paged = Paged(Pager(directory, cache), RouteRecorder(directory, experts))
        runtime = Runtime(best_kernels(), paged)
        attach_weights(model, plan, resident, source, runtime, _CPU)
        flat = None
        with contextlib.suppress(NotFlatError):
            flat = flatten(model, plan.shapes, None)
        programs = install_programs(model, plan, flat, runtime, _CPU, {})
    padded = {} if flat else {"the whole model": {"stock, in padded batches": 1}}
    planned = programs.whole.step_bytes if isinstance(programs.whole, NativeProgram) else None
    return padded | programs.blocks, replace(plan.footprints.flat, planned=planned)


def _noise(*shape: int) -> Tensor:
    return _SPREAD * noise(*shape)


def _in_bfloat16(matrix: MatrixFormat) -> MatrixFormat:
    return MatrixFormat(Encoding.BF16, matrix.rows, matrix.cols, matrix.transposed)


def _keep_first_layers(model: Any, whole: Inventory) -> Inventory:
    """Returns what is left of the inventory, with tables of random rows."""
    if whole.expert_layers and not model.config.is_encoder_decoder:
        layers = model.get_submodule(layer_of(whole.expert_layers[0].path).rpartition(".")[0])
        types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(layers)
        kinds = [
            (kind, *(name for name, _ in layer.named_parameters()))
            for layer, kind in zip(layers, types, strict=False)
        ]
        del layers[max(map(kinds.index, kinds)) + 1 :]
    paths = dict(model.named_modules(remove_duplicate=False))

    def left(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: value for path, value in by_path.items() if path in paths}

    tables = {
        path: tuple(DiskMatrix(_in_bfloat16(x.matrix), x.parts[:1]) for x in shards)
        for path, shards in left(whole.tables).items()
    }
    return replace(
        whole,
        layers=[layer for layer in whole.layers if layer.path in paths],
        tables=tables,
        groups=left(whole.groups),
        input_orders=left(whole.input_orders),
    )


def _fill(model: Any, inventory: Inventory) -> None:
    for path, module in model.named_modules():
        for name, buffer in [*module.named_buffers(recurse=False, remove_duplicate=False)]:
            module._buffers[name] = torch.zeros_like(buffer, device=_CPU)
        if module._buffers:
            _model_around(model, path)._init_weights(module)
        for name, x in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
            if f"{path}.{name}" in inventory.hollow:
                values = torch.zeros(1).expand(x.shape)
            else:
                values = _noise(*x.shape) + (x.ndim < 2 and "bias" not in name)
            module._parameters[name] = nn.Parameter(values, requires_grad=False)


def _model_around(model: Any, path: str) -> Any:
    while not hasattr(module := model.get_submodule(path), "_init_weights"):
        path = path.rpartition(".")[0]
    return module


class _RandomSource:
    """Gives the rows of any table. No trial reads an expert."""

    layout, reading = staticmethod(layout_in_place), contextlib.nullcontext

    def plan(self, _: object) -> ReadPlan:
        return ReadPlan()

    def open_files(self) -> dict[Path, Any]:
        return {}

    def also_read(self, _: object) -> None:
        pass

    def read_rows(self, _: Span, rows: Sequence[int], buffer: Tensor) -> None:
        for row, target in zip(rows, buffer.view(torch.bfloat16), strict=True):
            target.normal_(generator=torch.Generator().manual_seed(row))
