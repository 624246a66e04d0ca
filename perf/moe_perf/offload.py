"""Offloading at a real model's size: replayed routing, beside the peers and both limits."""

import dataclasses
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from moe_client import Client
from moe_infinity.config import Config, cache_folder
from moe_infinity.memory.units import MIB, mib
from moe_perf.compare import Bench, Result, drop_page_cache
from moe_perf.policies import Belady
from moe_perf.replayed import Routes, token_for
from moe_perf.systems.served import serving
from moe_perf.workloads import WORKLOADS, Batch

_WORKING_BYTES = 8 * MIB  # for one stream's KV and activations


class ReplayBench(Bench):
    """Each stream starts at another point of the recording."""

    routes: Routes

    def prompts(self, kind: str) -> list[Batch]:
        steps, batches = len(self.routes), super().prompts(kind)
        if WORKLOADS[kind].is_prefill:
            return batches
        starts = (steps * row // WORKLOADS[kind].streams for row in itertools.count())
        return [
            [[token_for(next(starts) + run, steps)] for _ in x] for run, x in enumerate(batches)
        ]


def first_answer(bench: ReplayBench, limit: int, with_store: bool) -> float:
    """Seconds from a server's start to the end of its first answer, with no store built yet."""
    drop_page_cache(bench.checkpoint.files)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as stores:
        config = Config.parse(memory_limit=limit, offload_path=stores if with_store else None)
        start, model = time.perf_counter(), str(bench.checkpoint.folder)
        with serving(model, config, settled=False) as server, Client(server.url) as client:
            client.generate(bench.prompts("decode")[0][0], max_tokens=64, temperature=0)
            return time.perf_counter() - start


def belady_reads(routes: Routes, slots: int) -> float:
    """The fewest experts that any policy could read for each token, from an empty cache."""
    width = int(routes.max()) + 1
    visits = [
        [layer * width + e for e in row]
        for step in routes.tolist()
        for layer, row in enumerate(step)
    ]
    policy, cached, reads = Belady(visits), set[int](), 0
    for keys in visits:
        policy.observe(0, dict.fromkeys(keys, 1), 1)
        for key in set(keys) - cached:
            if len(cached) >= slots and (evicted := policy.evict(keys)) is not None:
                cached.remove(evicted)
            cached.add(key)
            policy.add(key)
            reads += 1
    return reads / len(routes)


@dataclasses.dataclass(frozen=True)
class Resident:
    """Our own run with every expert in memory."""

    rate: float
    budget: dict[str, int]

    def limit_for(self, share: float) -> int:
        cache = int(share * self.budget["experts"]) * self.budget["slot_size"]
        return self.budget["fixed"] + _WORKING_BYTES + cache


def rows_of(
    results: Sequence[Result], resident: Resident, routes: Routes, disk: float
) -> Iterator[list[Any]]:
    """One limit's and one workload's. Ours is first."""
    for result in results:
        rate, ours = result.rate or 0, results[0].rate or 0
        row = [WORKLOADS[result.workload].title, mib(result.limit or 0), result.system]
        row.append(
            result.failure or f"{rate:.1f}" + f" ({ours / rate:.2f}x)" * (result is not results[0])
        )
        yield [*row, *(_account(result, resident, routes, disk) if "hits" in result.stats else ())]


def _account(result: Result, resident: Resident, routes: Routes, disk: float) -> list[str]:
    stats, workload, rate = result.stats, WORKLOADS[result.workload], result.rate or 0
    size, seconds = stats["budget"]["slot_size"], result.seconds or 0
    spent = (
        f"{stats['stall_seconds']:.1f} s of {seconds:.1f} stalled; "
        f"disk {stats['bytes_read'] / disk / seconds:.0%} busy; hit rate {stats['hit_rate']:.2f}; "
        f"{stats['prefetches_wasted']} of {stats['prefetches']} prefetches wasted"
    )
    if workload.is_prefill:
        used = sum(len(set(layer.ravel())) for layer in routes.swapaxes(0, 1))
        return [
            "",
            "",
            f"{stats['bytes_read'] / size / used:.2f} reads of each expert in use; {spent}",
        ]
    if workload.streams > 1:
        return ["", "", spent]
    belady = disk / size / belady_reads(routes, stats["budget"]["slots"])
    computing = seconds - stats["stall_seconds"]
    spent += (
        f"; the rest took {computing:.1f} s, and {workload.new_tokens / resident.rate:.1f} resident"
    )
    return [*(f"{rate / limit:.0%} of {limit:.1f}" for limit in (resident.rate, belady)), spent]
