"""Measure each system in its own process, under a real memory limit, from a cold page cache."""

import contextlib
import dataclasses
import json
import logging
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_infinity.checkpoint.locate import Checkpoint
from moe_infinity.config import Config, cache_folder, default_stores
from moe_infinity.distributed.ranks import Ranks
from moe_infinity.errors import ConfigError, MoEError
from moe_infinity.gpu.device import Gpu, wants_gpu
from moe_infinity.hf.tokenizer import load_tokenizer
from moe_infinity.loading.load import load_checkpoint
from moe_infinity.loading.stores import store_paths
from moe_infinity.storage.reader import advise
from moe_perf import llama_bench, llama_build
from moe_perf.cgroup import memory_cgroup
from moe_perf.limits import Demand
from moe_perf.systems import Setup
from moe_perf.workloads import WORKLOADS, Batch, long_prompt

log = logging.getLogger(__name__)

_MOST_SECONDS = 3600

Run = tuple[list[Batch], int]  # batches, one after another, and each one's new tokens


class RunError(MoEError):
    """Says why a system gave no figures."""


@dataclass(frozen=True)
class Contender:
    system: str  # a module of moe_perf.systems, and a class in it
    options: dict[str, Any] = field(default_factory=dict)  # our config keys, or a peer's own
    gguf: str | None = None
    command: tuple[str, ...] = ()  # a `llama-bench` or a `llama-cli`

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
    # Lossy.
    "ours-int8": Contender("ours.InProcess", {"quantize": "int8"}),
    "ours-int4": Contender("ours.InProcess", {"quantize": "int4"}),
    "ours-generate-int8": Contender("generate.Ours", {"quantize": "int8"}),
    "ours-generate-int4": Contender("generate.Ours", {"quantize": "int4"}),
    "llama.cpp-q8": Contender("llama.LlamaCpp", gguf="Q8_0"),
    "llama.cpp-q4": Contender("llama.LlamaCpp", gguf="Q4_K_M"),
}


def ik_contenders(tree: Path | None) -> dict[str, Contender]:
    if tree is None:
        return {}
    if not (library := tree.expanduser() / "build/src/libllama.so").exists():
        raise ConfigError(f"{library} is missing; build ik_llama.cpp with `cmake -B build` first")
    return {"ik": Contender("ik.IkLlama", {"tree": str(tree.expanduser().resolve())}, "BF16")}


def bench_contenders(given: Iterable[str]) -> dict[str, Contender]:
    """Each NAME=COMMAND gives the systems NAME, NAME-q8 and NAME-q4."""
    found = {}
    for name, _, command in (text.partition("=") for text in given):
        words = tuple(shlex.split(command))
        if not words or not (program := shutil.which(words[0])):
            raise ConfigError(f"a peer is NAME=COMMAND, and {command!r} is no program")
        words = os.path.abspath(program), *words[1:]
        for suffix, kind in (("", "BF16"), ("-q8", "Q8_0"), ("-q4", "Q4_K_M")):
            found[name + suffix] = Contender("llama_cli.LlamaCli", gguf=kind, command=words)
    return found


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
    def __init__(
        self,
        checkpoint: Checkpoint,
        threads: int,
        gpu_memory: int | None = None,
        contenders: Mapping[str, Contender] = CONTENDERS,
        offload_paths: Sequence[Path] = (),
    ) -> None:
        self.contenders = contenders
        self._device: dict[str, Any] = {"device": "cpu"}
        if gpu_memory and wants_gpu(Config(device="cuda")):
            ratio = min(1, gpu_memory / Gpu(0).free_bytes())
            self._device = {"device": "cuda", "device_memory_ratio": ratio}
        self.checkpoint, self.threads = checkpoint, threads
        self.tokenizer = load_tokenizer(checkpoint)
        self._stores = [*offload_paths] or [default_stores()] * (not checkpoint.is_gguf)
        self._prepared: dict[str, Path] = {}
        self.demands: dict[str, Demand] = {}  # of our own systems

    def options(self, name: str) -> dict[str, Any]:
        store = {"offload_path": list(map(str, self._stores))} if self._stores else {}
        return store | self._device | self.contenders[name].options

    def prepare(self, name: str) -> Path:
        """Build what a system reads, outside any measurement. Returns what to give it."""
        contender = self.contenders[name]
        if name not in self._prepared:
            files, folder = self.checkpoint.files, self.checkpoint.folder
            self._prepared[name] = files[0] if self.checkpoint.is_gguf else folder
            if contender.gguf:
                self._prepared[name] = llama_build.gguf(self.checkpoint, contender.gguf)
            elif contender.is_ours:
                config = Config.parse(self.options(name) | {"prefetch": False})
                loaded = load_checkpoint(self.checkpoint, config)
                with contextlib.closing(loaded):
                    self.demands[name] = Demand.of(loaded.plan)
        return self._prepared[name]

    def weights(self, name: str) -> Path:
        """The same, where a GGUF file leaves nothing to build for ours."""
        is_ready = self.checkpoint.is_gguf and not self.contenders[name].gguf
        return self.checkpoint.files[0] if is_ready else self.prepare(name)

    def disks(self, name: str) -> list[Path]:
        """A file on each disk that a system reads its experts from."""
        weights = self.weights(name)
        if self.contenders[name].is_ours:
            config = Config.parse(self.options(name))
            if config.offload_path or config.quantize:
                return store_paths(self.checkpoint, config, Ranks())
        return [weights if weights.is_file() else self.checkpoint.files[0]]

    def prompts(self, kind: str) -> list[Batch]:
        return WORKLOADS[kind].batches(self.tokenizer)

    def measure(self, name: str, workloads: Sequence[str], limit: int | None) -> list[Result]:
        """Under a limit each workload starts cold. Resident ones share a process."""
        if self.contenders[name].command:
            return [self._by_command(name, kind, limit) for kind in workloads]
        groups = [[kind] for kind in workloads] if limit else [list(workloads)]
        return [result for kinds in groups for result in self._in_process(name, kinds, limit)]

    def _by_command(self, name: str, kind: str, limit: int | None) -> Result:
        weights, words = self.prepare(name), self.contenders[name].command
        command = llama_bench.command_for(words, weights, self.threads, WORKLOADS[kind])
        if command is None:
            return Result(name, kind, limit, None, failure="not measured")
        drop_page_cache([weights] if limit else [])
        output, failure = _run(command, limit)
        if failure is not None:
            return Result(name, kind, limit, None, failure=failure)
        rates = llama_bench.rates(output, WORKLOADS[kind])
        return Result(name, kind, limit, statistics.median(rates), rates)

    def _in_process(self, name: str, kinds: list[str], limit: int | None) -> list[Result]:
        asked = {k: (self.prompts(k), WORKLOADS[k].new_tokens) for k in kinds}
        runs = [run for at, run in enumerate(asked.values()) if run not in [*asked.values()][:at]]
        # Resident systems first see enough text to have touched their experts.
        warm_up = [] if limit else [[long_prompt(self.tokenizer, 256, seed=-100)]]
        try:
            found = self.run(name, runs, limit, warm_up)
        except RunError as failure:
            return [Result(name, kind, limit, None, failure=str(failure)) for kind in kinds]

        def result(kind: str) -> Result:
            timings = found["timings"][runs.index(asked[kind])]
            rates, seconds = WORKLOADS[kind].rates(timings), sum(times[-1] for times in timings)
            figures = statistics.median(rates), rates, found["peak_bytes"], seconds
            return Result(name, kind, limit, *figures, stats=found["stats"])

        return [result(kind) for kind in kinds]

    def run(
        self,
        name: str,
        runs: Sequence[Run],
        limit: int | None,
        warm_up: Sequence[Batch] = (),
        options: Mapping[str, Any] = {},
    ) -> dict[str, Any]:
        """In a process of its own. moe_perf.systems.__main__ has the result's keys."""
        contender, weights = self.contenders[name], self.weights(name)
        batches = [(batch, new) for each, new in [*runs, (warm_up, 2)] for batch in each]
        context = max(len(batch) * (max(map(len, batch)) + new) for batch, new in batches)
        streams = max(len(batch) for batch, _ in batches)
        options = self.options(name) | dict(options)
        options |= {"command": contender.command} if contender.command else {}
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            setup = Setup(str(weights), self.threads, limit, streams, context, scratch, options)
            job = {"system": contender.system, "setup": dataclasses.asdict(setup)}
            job_file = Path(scratch) / "job.json"
            job_file.write_text(json.dumps(job | {"warm_up": warm_up, "runs": runs}))
            drop_page_cache({*self.checkpoint.files, *self.disks(name)})
            # Triton's own processes are not the engine's: there, only `memory_limit` binds.
            command = [sys.executable, "-m", "moe_perf.systems", str(job_file)]
            _, failure = _run(command, None if name == "ours-triton" else limit)
            if failure is not None:
                raise RunError(failure)
            found: dict[str, Any] = json.loads(job_file.with_name("result.json").read_bytes())
        return found


def _run(command: list[str], limit: int | None) -> tuple[str, str | None]:
    """Its output, and why it failed, if it did."""
    path = [str(llama_build.home() / "site"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    with memory_cgroup(limit) if limit else contextlib.nullcontext() as group:
        try:
            done = subprocess.run(
                group.command(command) if group else command,
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                timeout=_MOST_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return "", "timed out"
        if group and group.kills():
            return "", "killed for memory"
    last_words = done.stderr.strip().rpartition("\n")[2]
    return (
        done.stdout + done.stderr,
        f"status {done.returncode}: {last_words}" if done.returncode else None,
    )
