"""Measure each system in its own process, under a real memory limit, from a cold page cache."""

import contextlib
import dataclasses
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config, cache_folder, default_stores
from moe_infinity.errors import ConfigError
from moe_infinity.gpu.device import Gpu, wants_gpu
from moe_infinity.loading.load import load_checkpoint
from moe_infinity.storage.reader import advise
from moe_perf import llama_build
from moe_perf.cgroup import memory_cgroup
from moe_perf.systems import Setup
from moe_perf.workloads import WORKLOADS, long_prompt

log = logging.getLogger(__name__)

_MOST_SECONDS = 3600


@dataclass(frozen=True)
class Contender:
    system: str  # a module of moe_perf.systems, and a class in it
    options: dict[str, Any] = field(default_factory=dict)  # our config keys
    gguf: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.system.startswith(("ours", "served")) or self.system.endswith("Ours")


CONTENDERS = {
    "ours": Contender("ours.InProcess"),
    "ours-generate": Contender("generate.Ours"),
    "ours-triton": Contender("served.Triton"),
    "llama.cpp": Contender("llama.LlamaCpp", gguf="BF16"),
    "transformers": Contender("generate.Transformers"),
    "accelerate": Contender("generate.Accelerate"),
    # What each part gives.
    "ours-no-prefetch": Contender("ours.InProcess", {"prefetch": False}),
    "ours-no-store": Contender("ours.InProcess", {"offload_path": None}),
    "ours-lru": Contender("ours.WithLru"),
    # Lossy.
    "ours-int8": Contender("ours.InProcess", {"quantize": "int8"}),
    "ours-int4": Contender("ours.InProcess", {"quantize": "int4"}),
    "llama.cpp-q8": Contender("llama.LlamaCpp", gguf="Q8_0"),
    "llama.cpp-q4": Contender("llama.LlamaCpp", gguf="Q4_K_M"),
}


@dataclass(frozen=True)
class Result:
    system: str
    workload: str
    limit: int | None  # None: everything is resident
    rate: float | None  # median tokens/s; None if it failed
    rates: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    seconds: float | None = None  # of the last round's runs
    failure: str | None = None
    stats: dict[str, Any] = field(default_factory=dict)  # of the last round

    def after(self, earlier: "Result | None") -> "Result":
        """With the runs of earlier rounds counted in. A failure in any round stands."""
        if earlier is None or self.failure:
            return self
        if earlier.failure:
            return earlier
        rates, peak = earlier.rates + self.rates, max(earlier.peak_bytes or 0, self.peak_bytes or 0)
        return dataclasses.replace(
            self, rate=statistics.median(rates), rates=rates, peak_bytes=peak
        )


def check_names(names: Iterable[str], known: Iterable[str], kind: str) -> None:
    for name in set(names).difference(known):
        raise ConfigError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")


def drop_page_cache(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            advise(file.fileno(), "DONTNEED")


class Bench:
    def __init__(self, checkpoint: Checkpoint, threads: int, gpu_memory: int | None = None) -> None:
        self._device: dict[str, Any] = {"device": "cpu"}
        if gpu_memory and wants_gpu(Config(device="cuda")):
            ratio = min(1, gpu_memory / Gpu(0).free_bytes())
            self._device = {"device": "cuda", "device_memory_ratio": ratio}
        self.checkpoint, self.threads = checkpoint, threads
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
        self._stores = default_stores()
        self._prepared: dict[str, Path] = {}

    def options(self, name: str) -> dict[str, Any]:
        return {"offload_path": str(self._stores)} | self._device | CONTENDERS[name].options

    def prepare(self, name: str) -> Path:
        """Build what a system reads, outside any measurement. Returns what to give it."""
        contender = CONTENDERS[name]
        if name not in self._prepared:
            self._prepared[name] = self.checkpoint.folder
            if contender.gguf:
                self._prepared[name] = llama_build.gguf(self.checkpoint, contender.gguf)
            elif contender.is_ours:
                load_checkpoint(self.checkpoint, Config.parse(self.options(name))).close()
        return self._prepared[name]

    def measure(self, name: str, workload_name: str, limit: int | None) -> Result:
        contender, workload, weights = (
            CONTENDERS[name],
            WORKLOADS[workload_name],
            self.prepare(name),
        )
        batches = workload.batches(self._tokenizer)
        # Resident systems first see enough text to have touched their experts.
        warm_up = [] if limit else [[long_prompt(self._tokenizer, 256, seed=-100)]]
        longest = max(len(prompt) for batch in batches + warm_up for prompt in batch)
        context = max(len(p) for batch in batches for p in batch) + workload.new_tokens
        context = max(context, -(-(longest + 2) // workload.streams))
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            setup = Setup(
                str(weights),
                self.threads,
                limit,
                workload.streams,
                context,
                scratch,
                self.options(name),
            )
            job = {
                "system": contender.system,
                "setup": dataclasses.asdict(setup),
                "warm_up": warm_up,
                "batches": batches,
                "new_tokens": workload.new_tokens,
            }
            (Path(scratch) / "job.json").write_text(json.dumps(job))
            drop_page_cache([*self.checkpoint.files, *self._stores.glob("*.store")])
            drop_page_cache([weights] if contender.gguf else [])
            # Triton's own processes are not the engine's: there, only `memory_limit` binds.
            failure = _run(Path(scratch) / "job.json", None if name == "ours-triton" else limit)
            if failure is not None:
                return Result(name, workload_name, limit, None, failure=failure)
            found = json.loads((Path(scratch) / "result.json").read_bytes())
        timings = found["timings"]
        return Result(
            name,
            workload_name,
            limit,
            workload.rate(timings),
            workload.rates(timings),
            found["peak_bytes"],
            sum(times[-1] for times in timings),
            stats=found["stats"],
        )


def _run(job: Path, limit: int | None) -> str | None:
    """Returns why it failed, if it did."""
    command = [sys.executable, "-m", "moe_perf.systems", str(job)]
    path = [str(llama_build.home() / "site"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    with memory_cgroup(limit) if limit else contextlib.nullcontext() as group:
        try:
            done = subprocess.run(
                group.command(command) if group else command,
                env=environment,
                capture_output=True,
                text=True,
                timeout=_MOST_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return "timed out"
        if group and group.kills():
            return "killed for memory"
    last_words = done.stderr.strip().rpartition("\n")[2]
    return f"status {done.returncode}: {last_words}" if done.returncode else None
