"""`moe-convert --dry-run`: will it run here, and how fast? From config and headers alone."""

import math
import os
import tempfile
from pathlib import Path

from moe_infinity.checkpoint.headers import bytes_to_download, headers_of, spans_of
from moe_infinity.checkpoint.locate import find
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.hf.load.skeleton import build_skeleton
from moe_infinity.kernels.native import best_kernels
from moe_infinity.loading.inventory import ExpertLayer
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.stores import store_paths
from moe_infinity.memory.budget import enough
from moe_infinity.memory.units import MIB, mib
from moe_infinity.storage.bandwidth import disk_bandwidth, memory_bandwidth

# Fitted to decoding with Granite's and Qwen3-30B's routing.
_LAYER_SECONDS = 0.5e-3  # of Python
_STREAMING_COST, _READING_COST = 1.25, 0.85  # times the bytes over the bandwidth
_REUSE = 0.3  # each token's worth of slots leaves e to the minus this of the misses
_SPREAD = 1.4  # either way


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
    """The likely range, in tokens/s."""
    active = sum(
        plan.shapes.top_k if isinstance(layer, ExpertLayer) else len(layer.units)
        for layer in plan.paged
    )
    slots, size = plan.slots(plan.fixed), plan.mean_slot_size
    absent = 1 - slots / max(1, plan.unit_count)
    misses = active * absent * math.exp(-_REUSE * slots / max(1, active))
    layers = max(len(plan.inventory.expert_layers), len(plan.inventory.dense_layers) // 7)
    seconds = _STREAMING_COST * (plan.dense_bytes + active * size) / memory
    seconds += layers * _LAYER_SECONDS + _READING_COST * misses * size / disk
    return 1 / seconds / _SPREAD, _SPREAD / seconds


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
