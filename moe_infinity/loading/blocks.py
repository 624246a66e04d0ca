"""Find the fastest right way to run each of a model's blocks, and say which it was."""

from collections import Counter, defaultdict
from typing import Any

from moe_infinity.distributed.ranks import Ranks
from moe_infinity.hf.flat import FlatModel
from moe_infinity.hf.native_blocks import NativeLayer, NativeMoE, NativeNorm
from moe_infinity.hf.recognition import recognise_layers, recognise_norms
from moe_infinity.hf.routing import recognise_block
from moe_infinity.hf.shapes import Shapes
from moe_infinity.kernels.router import Router
from moe_infinity.loading.inventory import Inventory

Blocks = dict[str, dict[str, int]]  # by class: how many of its modules run in each way


def recognise(
    model: Any, inventory: Inventory, flat: FlatModel | None, shapes: Shapes, ranks: Ranks
) -> dict[str, Router]:
    """Returns the routers that could be described, by the path of their experts."""
    recognise_norms(model)
    routers = {}
    for moe in inventory.expert_layers:
        if moe.router:
            paths = moe.block, moe.path, moe.router.rpartition(".")[0]
            block, experts, owner = map(model.get_submodule, paths)
            weight, spec = model.get_parameter(moe.router), moe.family.spec(experts)
            if router := recognise_block(block, experts, owner, weight, spec, ranks.size == 1):
                routers[moe.path] = router
    if flat is not None:
        recognise_layers(model, flat, shapes)
    return routers


def count_blocks(
    model: Any, inventory: Inventory, flat: FlatModel | None, native_kernels: bool
) -> Blocks:
    ways: dict[str, str] = {}

    def runs_as(path: str, kind: type) -> bool:
        return isinstance(model.get_submodule(path).forward, kind)

    for path, way in flat.ways.items() if flat else ():
        ways[path] = "native" if runs_as(path.rpartition(".")[0], NativeLayer) else str(way)
    for moe in inventory.expert_layers:
        fused = native_kernels and moe.family.spec(model.get_submodule(moe.path)).is_described
        ways[moe.block] = "native" if runs_as(moe.block, NativeMoE) else "stock"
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
