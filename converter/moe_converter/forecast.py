"""`moe-convert --dry-run`: will it run here, and how fast? From config and headers alone."""

import os
import tempfile
from pathlib import Path

from moe_infinity.checkpoint.headers import bytes_to_download, headers_of, spans_of
from moe_infinity.checkpoint.locate import find
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.kernels.native import best_kernels
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.skeleton import build_skeleton
from moe_infinity.loading.stores import store_paths
from moe_infinity.memory.budget import enough
from moe_infinity.memory.units import MIB, mib
from moe_infinity.storage.bandwidth import disk_bandwidth, memory_bandwidth

# Seconds of Python, at best and at worst: for a layer, and for an expert that has to be read.
_LAYER_SECONDS = 0.2e-3, 0.7e-3
_READ_SECONDS = 0.05e-3, 0.3e-3


def describe(model: str, config: Config) -> None:
    """Print the plan that `moe-serve` would follow, or raise if there is none."""
    checkpoint = find(model, config.revision, with_code=config.trust_remote_code)
    headers = headers_of(checkpoint)
    skeleton = build_skeleton(checkpoint, headers, config.trust_remote_code)
    stores = store_paths(checkpoint, config, Ranks())
    plan = Plan.of(skeleton, config, Ranks(), None if checkpoint.is_gguf else stores[0])
    plan.check()
    disk, memory = _disk_speed(checkpoint.files[0], checkpoint.folder), memory_bandwidth()
    slowest, fastest = decode_rates(plan, disk, memory)
    missing = bytes_to_download(headers)
    unbuilt = sum(not path.exists() for path in stores) * plan.stored
    store = unbuilt * sum(unit.stored_size for unit in plan.inventory.units)
    built = ", which is built" * (plan.stored and not unbuilt)
    experts = sum(unit.size for moe in plan.inventory.expert_layers for unit in moe.units)
    dense = sum(span.size for span in spans_of(headers)) - experts
    streaming = plan.streaming().least_limit
    rows = {
        "checkpoint": f"{mib(experts)} of experts, {mib(dense)} dense",
        "least memory": f"{mib(enough(plan.least_limit))} as planned, "
        f"{mib(enough(min(streaming, plan.least_limit)))} at the very least",
        "disk needed": f"{mib(missing)} to download, {mib(store)} for the store{built}",
        "measured here": f"disk {disk / 1e9:.1f} GB/s, memory {memory / 1e9:.1f} GB/s",
        "one stream": f"{slowest:.3g} to {fastest:.3g} tokens/s, on the {best_kernels().name}",
    }
    print(f"{model} would run on this CPU:\n{plan.describe(plan.fixed)}")
    print("\n".join(f"  {name:16}{value}" for name, value in rows.items()))


def decode_rates(plan: Plan, disk: float, memory: float) -> tuple[float, float]:
    """At worst, routing is uniform and nothing overlaps. At best, it is as skewed as in trained
    models and reads hide behind the arithmetic."""
    active = sum(
        plan.shapes.top_k if isinstance(layer, ExpertLayer) else len(layer.units)
        for layer in plan.paged
    )
    cached = plan.slots(plan.fixed) / max(1, plan.pieces)
    streaming = (plan.dense_bytes + active * plan.slot_size) / memory
    layers = max(len(plan.inventory.expert_layers), len(plan.inventory.dense_layers) // 7)
    few, many = active * (1 - cached**0.35), active * (1 - cached)
    best = max(
        streaming + layers * _LAYER_SECONDS[0] + few * _READ_SECONDS[0], few * plan.slot_size / disk
    )
    worst = 1.5 * streaming + layers * _LAYER_SECONDS[1]
    worst += many * (_READ_SECONDS[1] + plan.slot_size / disk)
    return 1 / worst, 1 / best


def _disk_speed(weights: Path, folder: Path) -> float:
    """On the weights, or on a scratch file where they would be downloaded to."""
    if weights.exists():
        return disk_bandwidth(weights)
    with tempfile.NamedTemporaryFile(dir=folder.parents[2]) as scratch:
        block = os.urandom(MIB)
        scratch.writelines(block for _ in range(256))
        scratch.flush()
        os.fsync(scratch.fileno())
        return disk_bandwidth(Path(scratch.name))
