"""Find the fastest right way to run each of a model's blocks, and say which it was."""

from collections import Counter, defaultdict
from typing import Any

from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.native_blocks import NativeLayer, NativeNorm, NativeRouter
from moe_infinity.hf.recognition import recognise_layers, recognise_norms, recognise_router
from moe_infinity.hf.shapes import Shapes
from moe_infinity.loading.inventory import Inventory

Blocks = dict[str, dict[str, int]]  # by class: how many of its modules run in each way


def recognise(model: Any, inventory: Inventory, flat: FlatModel | None, shapes: Shapes) -> None:
    recognise_norms(model)
    for moe in inventory.expert_layers:
        recognise_router(model.get_submodule(moe.block), model.get_submodule(moe.path))
    if flat is not None:
        recognise_layers(model, flat, shapes)


def count_blocks(
    model: Any, inventory: Inventory, flat: FlatModel | None, native_kernels: bool
) -> Blocks:
    ways: dict[str, str] = {}

    def runs_as(path: str, kind: type) -> bool:
        return isinstance(model.get_submodule(path).forward, kind)

    for path, way in flat.ways.items() if flat else ():
        ways[path] = "native" if runs_as(path.rpartition(".")[0], NativeLayer) else str(way)
    for moe in inventory.expert_layers:
        fused = native_kernels and moe.family.spec(model.get_submodule(moe.path)).activate is None
        ways[moe.block] = "native" if runs_as(moe.block, NativeRouter) else "stock"
        ways[moe.path] = "native" if fused else "one by one"
    for path, module in model.named_modules():
        if "Norm" in type(module).__name__:
            ways.setdefault(path, "native" if runs_as(path, NativeNorm) else "stock")
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for path, how in ways.items():
        counts[type(model.get_submodule(path)).__name__][how] += 1
    return {name: dict(each) for name, each in counts.items()}


def describe(blocks: Blocks) -> str:
    lines = (
        f"  {name}: " + ", ".join(f"{count} {how}" for how, count in ways.items())
        for name, ways in blocks.items()
    )
    return "\n".join(lines)
