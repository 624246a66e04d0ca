"""`moe-convert --dry-run`: will it run here, and how fast? From config and headers alone."""

import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from moe_converter.forecast import SPREAD, Machine, operations
from moe_infinity.checkpoint.headers import bytes_to_download, headers_of, spans_of
from moe_infinity.checkpoint.locate import Checkpoint, find, from_hub_url, quantisations
from moe_infinity.config import Config
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import CheckpointError, MoEError
from moe_infinity.hf.load.skeleton import Skeleton, build_skeleton
from moe_infinity.kernels.native import best_kernels, narrowing
from moe_infinity.loading.model import computing
from moe_infinity.loading.plan import Plan
from moe_infinity.loading.preflight import check_text
from moe_infinity.loading.rehearsal import rehearse
from moe_infinity.loading.stores import store_paths
from moe_infinity.memory.budget import enough
from moe_infinity.memory.units import MIB, mib
from moe_infinity.storage.bandwidth import disk_bandwidth, memory_bandwidth

_PROMPT = 8000  # tokens, as a coding agent's first request has
_GOOD_BITS, _AMPLE_BITS = 4, 9  # a weight: answers suffer with fewer, and gain nothing with more


@dataclass(frozen=True)
class Candidate:
    """A model that would run."""

    checkpoint: Checkpoint
    skeleton: Skeleton
    plan: Plan
    size: int
    missing: int  # bytes to download

    @classmethod
    def of(cls, model: str, config: Config) -> Self:
        checkpoint = find(model, config.revision, with_code=config.trust_remote_code)
        headers = headers_of(checkpoint)
        skeleton = build_skeleton(checkpoint, headers, config.trust_remote_code)
        store = None if checkpoint.is_gguf else store_paths(checkpoint, config, Ranks())[0]
        plan = Plan.of(skeleton, config, Ranks(), store)
        plan.check()
        if checkpoint.missing:
            check_text(checkpoint, headers, config)
        size = sum(span.size for span in spans_of(headers))
        return cls(checkpoint, skeleton, plan, size, bytes_to_download(headers))


@dataclass(frozen=True)
class Option:
    """One quantisation among several."""

    name: str
    bits: float  # a weight
    is_resident: bool


def describe(model: str, config: Config) -> None:
    """Print the plan that `moe-serve` would follow, or raise if there is none."""
    model, revision = from_hub_url(model, config.revision)
    config = config if revision == config.revision else Config.parse(config, revision=revision)
    with computing(config.num_threads or Ranks().cores, None):
        if len(names := quantisations(model, config.revision)) > 1:
            model = _compare(names, config)
        _report(model, Candidate.of(model, config), config)


def recommended(options: Sequence[Option]) -> Option:
    """The finest that is all in memory; else the smallest of 4 bits or more; else the finest."""
    good = sorted((x for x in options if x.bits >= _GOOD_BITS), key=lambda x: x.bits)
    resident = [x for x in good if x.is_resident and x.bits <= _AMPLE_BITS]
    return (resident[-1:] or good or [max(options, key=lambda x: x.bits)])[0]


def _compare(names: Sequence[str], config: Config) -> str:
    options, machine, width = [], None, max(map(len, names)) + 2
    print(f"{'':{width}}{'size':>11}  bits  tokens/s")
    for name in names:
        try:
            found = Candidate.of(name, config)
        except MoEError as error:
            print(f"{name:{width}}would not run: {error}")
            continue
        plan, machine = found.plan, machine or _measure(found.checkpoint)
        units, fits = plan.inventory.units, found.missing <= _free_disk(found.checkpoint)
        bits = 16 * sum(unit.size for unit in units) / sum(map(operations, units))
        speed = _about(machine.decode_rate(plan)) + ", but the disk has no room" * (not fits)
        print(f"{name:{width}}{mib(found.size):>11}  {bits:4.1f}  {speed}", flush=True)
        options += [Option(name, bits, plan.slots(plan.fixed) == plan.unit_count)] * fits
        del found, plan  # or the next plan would count their memory
    if not options:
        raise CheckpointError("none of these would run here")
    best = recommended(options)
    print(f"\nRecommended: {best.name}\n")
    return best.name


def _report(model: str, found: Candidate, config: Config) -> None:
    plan, machine = found.plan, _measure(found.checkpoint)
    stores = store_paths(found.checkpoint, config, Ranks())
    unbuilt = sum(not path.exists() for path in stores) * plan.stored
    store = unbuilt * sum(unit.stored_size for unit in plan.inventory.units)
    built = ", which is built" * (plan.stored and not unbuilt)
    experts = sum(unit.size for moe in plan.inventory.expert_layers for unit in moe.units)
    least = min(plan.streaming().least_limit, plan.least_limit)
    blocks, footprint = rehearse(found.skeleton, plan)
    context, most = plan.longest_context(footprint), plan.shapes.context
    prompt = min(_PROMPT, context)
    with narrowing(config.dtype != "float32"):
        seconds = machine.prefill_seconds(plan, footprint, prompt)
    others = [
        f"{name} ({' or '.join(slow)})"
        for name, backends in blocks.items()
        if (slow := [how for how in backends if how != "native"])
    ]
    rows = {
        "checkpoint": f"{mib(experts)} of experts, {mib(found.size - experts)} dense",
        "least memory": f"{mib(enough(plan.least_limit))} as planned, "
        f"{mib(enough(least))} at the very least",
        "disk needed": f"{mib(found.missing)} to download, {mib(store)} for the store{built}",
        "context": f"{context:,} tokens fit" + (f", of the model's {most:,}" if most else ""),
        "not native": ", ".join(others) or "nothing",
        "measured here": f"disk {machine.disk / 1e9:.1f} GB/s, "
        f"memory {machine.memory / 1e9:.1f} GB/s",
        "one stream": f"{_about(machine.decode_rate(plan))} tokens/s, on the {best_kernels().name}",
        "prefill": f"{_about(prompt / seconds)} tokens/s",
        "first token": f"{_about(seconds)} s after a prompt of {prompt:,} tokens",
    }
    print(f"{model} would run on this CPU:\n{plan.describe(plan.fixed)}")
    print("\n".join(f"  {name:16}{value}" for name, value in rows.items()))


def _about(value: float) -> str:
    return " to ".join(f"{float(f'{x:.3g}'):g}" for x in (value / SPREAD, value * SPREAD))


def _free_disk(checkpoint: Checkpoint) -> int:
    return shutil.disk_usage(checkpoint.folder).free


def _measure(checkpoint: Checkpoint) -> Machine:
    """The disk on the weights, or on a scratch file where they would be downloaded to. Memory is
    measured before and after, as a shared machine has moments in which it is far faster."""
    weights, before = checkpoint.files[0], memory_bandwidth()
    scratch = checkpoint.folder.parents[2] if checkpoint.missing else None
    disk = _scratch_speed(scratch) if scratch else disk_bandwidth(weights)
    return Machine(disk, min(before, memory_bandwidth()))


@functools.cache
def _scratch_speed(folder: Path) -> float:
    with tempfile.NamedTemporaryFile(dir=folder) as scratch:
        block = os.urandom(MIB)
        scratch.writelines(block for _ in range(256))
        scratch.flush()
        os.fsync(scratch.fileno())
        return disk_bandwidth(Path(scratch.name))
