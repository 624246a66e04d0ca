"""Decode on each rank, with one thread and one limit apiece."""

import os
import statistics
import subprocess
import sys

from transformers import AutoTokenizer

from moe_infinity.config import Config, default_stores
from moe_perf.systems import Setup
from moe_perf.systems.generate import Ours
from moe_perf.workloads import DEFAULT_MODEL, WORKLOADS


def main(count: int = 2, model: str = DEFAULT_MODEL, limit: str = "1024MiB") -> None:
    """Decode on so many ranks, and the time that each spends in collectives."""
    if "RANK" in os.environ:
        _decode(model, limit)
        return
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"
    again = sys.executable, sys.argv[0], "ranks", f"--model={model}", f"--limit={limit}"
    sys.exit(subprocess.run([*torchrun, f"--nproc-per-node={count}", *again]).returncode)


def _decode(model: str, limit: str) -> None:
    workload, size = WORKLOADS["decode"], int(os.environ["WORLD_SIZE"])
    batches = workload.batches(AutoTokenizer.from_pretrained(model))
    options = {"tensor_parallel_size": size, "offload_path": default_stores()}
    system = Ours(Setup(model, 1, Config.parse(memory_limit=limit).memory_limit, 1, 0, "", options))
    timings = [system.run(batch, workload.new_tokens) for batch in batches]
    stats = system.close()
    seconds = sum(times[-1] for times in timings)
    sys.stdout.write(  # at once, so that the ranks' lines do not mix
        f"rank {os.environ['RANK']} of {size}: "
        f"{statistics.median(workload.rates(timings)):.1f} tokens/s, "
        f"{stats['bytes_read'] / 1e9:.1f} GB read, hit rate {stats['hit_rate']:.2f}; "
        f"of {seconds:.1f} s, {stats['collective_seconds']:.1f} in collectives "
        f"and {stats['stall_seconds']:.1f} waiting for the disk\n"
    )
